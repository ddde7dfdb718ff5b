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

ALTER TABLE pgsub.large_object ADD version text;  -- of the source's object, when it was copied
