CREATE TABLE pgsub.pause (                 -- the last pause of a cutover, with all that another process needs to end it
    subscription text PRIMARY KEY,
    began timestamptz NOT NULL,
    ended timestamptz,                     -- NULL until the application is known to have a database again
    max_seconds float8 NOT NULL,
    backends int[] NOT NULL,               -- of the process that is to end it
    overdue_at timestamptz NOT NULL,       -- from when on another process may end those backends, and take over
    switched_by text,                      -- pgbouncer or command, if the cutover moves the clients
    remainder json NOT NULL,               -- what the target's last transaction must know of the preparation
    has_switched bool NOT NULL DEFAULT false  -- whether the clients have been sent to the target, after `done`
);

CREATE TABLE pgsub.sequence (              -- the values that a cutover has given the target's sequences
    subscription text,
    oid oid,
    last_value int8 NOT NULL,
    is_called bool NOT NULL,
    PRIMARY KEY (subscription, oid)
);

CREATE TABLE pgsub.share (                 -- what several writers have committed of a batch, until its position is stored
    subscription text,
    lsn pg_lsn,                            -- the batch's end
    number int,
    writers int NOT NULL,
    rules json NOT NULL,                   -- how each table's changes were dealt out
    trace int8[] NOT NULL,
    PRIMARY KEY (subscription, lsn, number)
);

CREATE TABLE pgsub.access (                -- who could read each of the source's tables at the last look
    subscription text,
    relid oid,
    access json NOT NULL,
    closed text[],                         -- while the table is closed, the policies to replace when it is opened
    PRIMARY KEY (subscription, relid)
);

CREATE TABLE pgsub.changed_keys (          -- those whose rows a long copy must read again
    subscription text,
    relid oid,
    number bigint GENERATED ALWAYS AS IDENTITY,
    keys bytea[][] NOT NULL,
    PRIMARY KEY (subscription, relid, number)
);

ALTER TABLE pgsub.subscription
    ADD max_rate float8 NOT NULL DEFAULT 'Infinity',  -- bytes a second, for the copy and verify
    ADD throttled_at timestamptz,          -- when `pgsub throttle` has last set it
    ADD rate_from_run text;                -- the last run that has stored its --max-rate

CREATE TABLE pgsub.verified (              -- what verify has found equal
    subscription text,
    relid oid,
    stamp text NOT NULL,                   -- of the table's copy, conflicts and definitions at that time
    through json,                          -- the last key that has been compared, or NULL for the whole table
    rows int8 NOT NULL,
    recomputed json NOT NULL,              -- generated columns that the two versions compute differently
    finished bool NOT NULL DEFAULT false,  -- whether that verify has come to its end
    at timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (subscription, relid)
);

CREATE TABLE pgsub.leaf (                  -- the partitions that have sent rows through a published root
    subscription text,
    relid oid,
    leaf oid,
    PRIMARY KEY (subscription, relid, leaf)
);

-- A cutover has asked the runner to follow the schema changes that are left.
ALTER TABLE pgsub.subscription ADD carrying bool NOT NULL DEFAULT false;

ALTER TABLE pgsub.todo ADD kind text NOT NULL DEFAULT '';  -- as the archive calls its object
UPDATE pgsub.todo SET kind = CASE
    WHEN title = identity AND title ~ '^(table|domain) constraint ' THEN 'CHECK CONSTRAINT'
    WHEN title ~ '^(index|(fk )?constraint) ' AND statement !~ ' USING INDEX '
        THEN pg_catalog.upper(pg_catalog.substring(title, '^(index|fk constraint|constraint)'))
    WHEN title ~* '^((comment|security label) on )?event trigger ' THEN 'EVENT TRIGGER'
    ELSE '' END;

-- Format 1 knew the source's views by their shapes. They get the records that later formats know them by.
INSERT INTO pgsub.object
SELECT subscription, pg_catalog.md5(identity), 'pg_catalog.pg_class'::regclass, oid, '', '{}', false, false, identity, ''
FROM pgsub.shape, pg_catalog.concat(pg_catalog.lower(shape ->> 'kind'), ' ', shape ->> 'label') identity
WHERE shape ->> 'what' IN ('view', 'sequence') ON CONFLICT DO NOTHING;

ALTER TABLE pgsub.large_object ADD version text;  -- of the source's object, when it was copied

CREATE TABLE pgsub.other_write (           -- what someone else has written to a table, since it was last found equal
    subscription text,
    relid oid,
    rows int8 NOT NULL,
    PRIMARY KEY (subscription, relid)
);

ALTER TABLE pgsub.subscription ADD repairs int NOT NULL DEFAULT 0;  -- how many `verify --repair` has begun
