-- A runner that knows only format 1 may be at work while this runs, and until it is restarted. So nothing here changes
-- what it reads or writes, and pgsub.rel is not altered: a copy keeps that table locked until it commits.

ALTER TABLE pgsub.progress
    ADD trace int8[],                      -- what the stream held last, by which a source proves its history
    ADD source_started timestamptz;        -- when the server that last did so had been started

CREATE TABLE pgsub.rel_trace (             -- the same for what a tablesync worker has applied
    subscription text,
    relid oid,
    trace int8[] NOT NULL,
    PRIMARY KEY (subscription, relid)
);

CREATE TABLE pgsub.horizon (               -- no xid of the source before it has changed rows without sending them
    subscription text PRIMARY KEY,
    xid int8 NOT NULL
);

CREATE TABLE pgsub.truncation (            -- the last TRUNCATE in the stream, of a table published through its root
    subscription text,
    relid oid,
    xid int8 NOT NULL,
    PRIMARY KEY (subscription, relid)
);

CREATE TABLE pgsub.left_behind (           -- rows that stayed when their table was removed or its subscription dropped
    source_system text,
    source_database text,
    table_name text,
    target_oid regclass,
    PRIMARY KEY (source_system, source_database, table_name, target_oid)
);

CREATE TABLE pgsub.unlogged (              -- subscribed tables that have been found unlogged on the target
    subscription text,
    relid oid,
    emptied bool NOT NULL,                 -- by a crash
    PRIMARY KEY (subscription, relid)
);

CREATE UNLOGGED TABLE pgsub.canary (       -- loses its rows whenever those tables do
    subscription text PRIMARY KEY
);

CREATE TABLE pgsub.dumper (                -- the database's owner, while pgsub lets it read this schema
    role regrole PRIMARY KEY
);

CREATE TABLE pgsub.object (                -- objects that pgsub has restored, or has found equal on both sides
    subscription text,
    key text,                              -- a hash of its kind and name
    catalog oid NOT NULL,                  -- with `oid`, what it is on the source under any name
    oid oid NOT NULL,
    digest text NOT NULL,                  -- of its SQL on the source, when last seen
    checks text[] NOT NULL,                -- those that a table or a domain has had on the source
    accepted bool NOT NULL,                -- it is not the same on the target, and stays so while the digest does
    unspelled bool NOT NULL,               -- restored, and not read back since
    identity text NOT NULL,                -- as pg_identify_object gives it. For a comment or the like, its object's.
    anchor text NOT NULL,                  -- that object's address on the target, once a rename may have outdated both
    PRIMARY KEY (subscription, key)
);

CREATE TABLE pgsub.spelling (              -- a restore writes some expressions anew
    subscription text,
    digest text,
    spelled text,                          -- the digest of the restored object
    PRIMARY KEY (subscription, digest, spelled)
);

CREATE TABLE pgsub.comparison (            -- the last one that --follow-ddl has acted on
    subscription text PRIMARY KEY,
    source text NOT NULL,                  -- the fingerprints of the two schemas
    target text NOT NULL,
    findings json NOT NULL,                -- the differences that remain
    began timestamptz NOT NULL
);

CREATE TABLE pgsub.recopy (                -- tables that --follow-ddl has added, or has returned to INIT
    subscription text,
    relid oid,
    reason text,                           -- why it is copied again
    waits bool NOT NULL,                   -- for the target to get its schema
    PRIMARY KEY (subscription, relid)
);

ALTER TABLE pgsub.todo ADD owner oid;      -- the role to run it as, if it may evaluate that role's code

CREATE TABLE pgsub.role (                  -- the source's roles, for --roles and --all-databases
    subscription text,
    source_oid oid,
    name text NOT NULL,
    kept bool NOT NULL,                    -- pgsub has not created it here, so it does not follow the source's
    digest text NOT NULL,
    PRIMARY KEY (subscription, source_oid)
);

ALTER TABLE pgsub.subscription
    ADD carried_slots text[],              -- the slots that its cutover has made on the target, for --carry-slot
    ADD leftover_slots text[],             -- those of an adopted subscription, which the source is still to drop
    ADD verified bool,                     -- whether verify has last found a clone's rows equal
    ADD passes text,                       -- for a second attempt, the id of the subscription whose fence it passes
    ADD target_major int;                  -- the target's version at the last start, which pg_upgrade changes
