"""Seeded runs of random DDL of every kind, under writes and kills, from the first copy on. SEEDS=20 runs more."""

import os
import random
import signal
from contextlib import suppress

import psycopg
import pytest
from lab import until
from schema.test_schema import as_plain_role

START = """
    CREATE TYPE e0 AS ENUM ('l0'); CREATE TYPE p0 AS (a0 int); CREATE DOMAIN d0 AS int CHECK (VALUE < 100000);
    CREATE FUNCTION f0(int) RETURNS int IMMUTABLE RETURN $1; CREATE SCHEMA s0;
    CREATE FUNCTION touch() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NEW; END';
    CREATE TABLE t_a (id int PRIMARY KEY, c0 int); CREATE TABLE t_b (id int PRIMARY KEY, c0 int, e e0, p p0, d d0);
    CREATE TABLE t_heir (PRIMARY KEY (id)) INHERITS (t_a); CREATE VIEW v0 AS SELECT id, c0 FROM t_b;
    CREATE TABLE t_parted (id int PRIMARY KEY, c0 int) PARTITION BY RANGE (id);
    CREATE TABLE low PARTITION OF t_parted FOR VALUES FROM (-99) TO (25); CREATE TABLE high PARTITION OF t_parted DEFAULT;
    INSERT INTO t_a SELECT generate_series(1, 50), 0; INSERT INTO t_heir SELECT generate_series(51, 60), 1;
    INSERT INTO t_b SELECT g, g, 'l0', ROW(g)::p0, g FROM generate_series(1, 50) g;
    INSERT INTO t_parted SELECT generate_series(1, 50), 0"""

# A name in braces stands for a random object of that kind. A statement that the source refuses is passed over.
CHANGES = [
    "ALTER TABLE {table} ADD c{n} int DEFAULT {n}",
    "ALTER TABLE {table} ADD c{n} int",
    "ALTER TABLE {table} ADD c{n} int DEFAULT random() * 100",
    "ALTER TABLE {table} ADD c{n} serial",
    "ALTER TABLE {table} ADD c{n} {domain} DEFAULT 1",
    "ALTER TABLE {table} ADD e{n} {enum}, ADD p{n} {composite}",
    "ALTER TABLE {table} ADD g{n} int GENERATED ALWAYS AS ({function}(id)) STORED",
    "ALTER TABLE {table} ADD up{n} int REFERENCES {other}",
    "ALTER TABLE {table} DROP {column} CASCADE",
    "ALTER TABLE {table} DROP {column} CASCADE; ALTER TABLE {table} ADD {column} int DEFAULT {n}",
    "ALTER TABLE {table} RENAME {column} TO c{n}",
    "ALTER TABLE {table} RENAME {column} TO x; ALTER TABLE {table} RENAME c0 TO {column}; ALTER TABLE {table} RENAME x TO c0",
    "DROP VIEW IF EXISTS {view} CASCADE; ALTER TABLE {table} ALTER {column} TYPE bigint",
    "ALTER TABLE {table} ALTER {column} TYPE int USING {column} + 1",
    "ALTER TABLE {table} ALTER {column} SET DEFAULT {function}({n})",
    "ALTER TABLE {table} ALTER {column} SET STATISTICS {n}, SET (autovacuum_vacuum_threshold = {n})",
    "ALTER TABLE {table} RENAME TO t{n}",
    "ALTER TABLE {table} SET SCHEMA {schema}",
    "ALTER TABLE {table} ADD CONSTRAINT k{n} CHECK ({function}(id) <> 7777)",
    "ALTER TABLE {table} ADD CONSTRAINT k{n} UNIQUE (id, {column})",
    "ALTER TABLE {table} DROP CONSTRAINT {constraint} CASCADE",
    "ALTER TABLE {table} NO INHERIT {parent}",
    "ALTER TABLE {table} INHERIT {other}",
    "ALTER TABLE {root} DETACH PARTITION low",
    "ALTER TABLE {root} ATTACH PARTITION low FOR VALUES FROM (-99) TO (25)",
    "CREATE TABLE part{n} PARTITION OF {root} FOR VALUES FROM ({n}00000) TO ({n}00009); INSERT INTO part{n} (id) VALUES ({n}00000)",
    "CREATE TABLE t{n} (id int PRIMARY KEY, c0 int); INSERT INTO t{n} VALUES (0, 0)",
    "CREATE TABLE t{n} (LIKE {table} INCLUDING ALL); INSERT INTO t{n} (id) VALUES (1)",
    "CREATE UNLOGGED TABLE u{n} (id serial PRIMARY KEY)",
    "ALTER TABLE {unlogged} SET LOGGED",
    "DROP TABLE {newer} CASCADE",
    "CREATE INDEX i{n} ON {table} ({column})",
    "ALTER INDEX {index} RENAME TO i{n}",
    "DROP INDEX {index}",
    "CREATE VIEW v{n} AS SELECT id, {column} FROM {table}",
    "CREATE VIEW v{n} AS SELECT id FROM {view}",
    "ALTER VIEW {view} RENAME TO v{n}",
    "CREATE MATERIALIZED VIEW m{n} AS SELECT {column} FROM {table} WITH NO DATA",
    "CREATE FUNCTION f{n}(int) RETURNS int IMMUTABLE RETURN $1 + 0",
    "ALTER FUNCTION {function} RENAME TO f{n}",
    "DROP FUNCTION {function} CASCADE; CREATE FUNCTION f{n}(int) RETURNS int IMMUTABLE RETURN $1",
    "CREATE TRIGGER g{n} BEFORE UPDATE OF {column} ON {table} FOR EACH ROW EXECUTE FUNCTION touch()",
    "DROP TRIGGER {trigger} ON {table}",
    "CREATE POLICY o{n} ON {table} AS RESTRICTIVE USING ({column} > 0); ALTER TABLE {table} ENABLE ROW LEVEL SECURITY",
    "CREATE POLICY o{n} ON {table} USING (true)",
    "DROP POLICY {policy} ON {table}",
    "GRANT SELECT ON {table} TO pg_monitor",
    "REVOKE ALL ON {table} FROM pg_monitor",
    "COMMENT ON COLUMN {table}.{column} IS '{n}'",
    "COMMENT ON TABLE {table} IS NULL; COMMENT ON VIEW {view} IS '{n}'",
    "ALTER TYPE {enum} ADD VALUE 'l{n}'",
    "ALTER TYPE {enum} RENAME VALUE {label} TO 'l{n}'",
    "ALTER TYPE {enum} RENAME TO e{n}",
    "ALTER TYPE {composite} ADD ATTRIBUTE a{n} int",
    "ALTER TYPE {composite} DROP ATTRIBUTE {attribute}, ADD ATTRIBUTE a{n} int",
    "ALTER DOMAIN {domain} ADD CONSTRAINT k{n} CHECK (VALUE <> -{n})",
    "DROP DOMAIN {domain} CASCADE; CREATE DOMAIN d{n} AS int",
    "ALTER SCHEMA {schema} RENAME TO s{n}",
    "CREATE EXTENSION IF NOT EXISTS citext; ALTER TABLE {table} ADD x{n} citext DEFAULT 'A'",
]
_RELATIONS = (
    "SELECT oid::regclass::text FROM pg_class WHERE relnamespace::regnamespace::text ~ '^(public|s[0-9]+)$' AND "
)
_OBJECTS = {
    "table": _RELATIONS + "relkind IN ('r', 'p') AND relname ~ '^t'",
    "other": _RELATIONS + "relkind IN ('r', 'p') AND relname ~ '^t'",
    "newer": _RELATIONS + "relkind = 'r' AND relname ~ '^(t|u|part)[0-9]'",
    "root": _RELATIONS + "relkind = 'p'",
    "unlogged": _RELATIONS + "relkind = 'r' AND relpersistence = 'u'",
    "view": _RELATIONS + "relkind = 'v'",
    "index": _RELATIONS + "relkind IN ('i', 'I')",
    "schema": "SELECT nspname FROM pg_namespace WHERE nspname ~ '^s[0-9]'",
    "function": "SELECT proname FROM pg_proc WHERE proname ~ '^f[0-9]+$'",
    "enum": "SELECT typname FROM pg_type WHERE typtype = 'e'",
    "label": "SELECT quote_literal(enumlabel) FROM pg_enum",
    "composite": "SELECT typname FROM pg_type WHERE typname ~ '^p[0-9]+$'",
    "attribute": "SELECT attname FROM pg_attribute WHERE attname ~ '^a[0-9]+$'",
    "domain": "SELECT typname FROM pg_type WHERE typname ~ '^d[0-9]+$'",
    "column": "SELECT attname FROM pg_attribute WHERE attrelid = to_regclass('{table}') AND attname ~ '^c[0-9]'",
    "constraint": "SELECT conname FROM pg_constraint WHERE conrelid = to_regclass('{table}') AND contype IN ('c', 'f', 'u')",
    "trigger": "SELECT tgname FROM pg_trigger WHERE tgrelid = to_regclass('{table}') AND NOT tgisinternal",
    "policy": "SELECT polname FROM pg_policy WHERE polrelid = to_regclass('{table}')",
    "parent": "SELECT inhparent::regclass::text FROM pg_inherits WHERE inhrelid = to_regclass('{table}')",
}
# Gives each column of a new row a value of its own, so that one in the wrong column shows.
WRITE = """
    DO $$ DECLARE c record; t regclass := '{table}'; BEGIN
        EXECUTE format('INSERT INTO %s (id) VALUES (1000 + {n}) ON CONFLICT DO NOTHING', t);
        FOR c IN SELECT attname, attnum, typtype, atttypid, typrelid FROM pg_attribute JOIN pg_type y ON y.oid = atttypid
                 WHERE attrelid = t AND attname ~ '^[cep][0-9]*$' LOOP
            EXECUTE format('UPDATE %s SET %I = %L WHERE id IN (1000 + {n}, {n})', t, c.attname, CASE c.typtype
                WHEN 'e' THEN (SELECT max(enumlabel::text) FROM pg_enum WHERE enumtypid = c.atttypid)
                WHEN 'c' THEN (SELECT '(' || string_agg(attnum::text, ',') || ')' FROM pg_attribute
                               WHERE attrelid = c.typrelid AND NOT attisdropped)
                ELSE (c.attnum * 100 + {n})::text END);
        END LOOP;
    END $$"""


def names(draw, conn, number):
    found = {"n": number}
    for kind, query in _OBJECTS.items():
        found[kind] = draw.choice(sorted(row[0] for row in conn.execute(query.format_map(found))) or ["absent"])
    return found


@pytest.mark.parametrize("triggers", [True, False])
@pytest.mark.parametrize("seed", range(int(os.environ.get("FIRST_SEED", 0)), int(os.environ.get("SEEDS", 1))))
@pytest.mark.long
def test_random_changes_end_in_equal_dumps(lab, seed, triggers):
    draw, role = random.Random(seed), "postgres"
    if not triggers:
        as_plain_role(lab, role := f"deployer{seed}")
        lab.both(f"ALTER ROLE {role} BYPASSRLS; GRANT SET ON PARAMETER session_replication_role TO {role}")
    lab.source.sql(START, user=role)
    lab.run("--follow-ddl")
    until(lab.states)
    with lab.source.connect(role) as conn:
        for number in range(1, 81):
            statement = draw.choice(CHANGES).format_map(names(draw, conn, number))
            with suppress(
                psycopg.ProgrammingError,
                psycopg.IntegrityError,
                psycopg.InternalError,
                psycopg.NotSupportedError,
                psycopg.DataError,
            ):
                conn.execute(statement)
                print(f"{statement};")
            conn.execute(WRITE.format_map(names(draw, conn, number)))
            conn.execute("SELECT pg_sleep(%s)", [draw.choice([0, 0, 0, 0.05, 0.2])])
            if draw.random() < 0.06:
                with suppress(ProcessLookupError, IndexError):
                    os.kill(random.choice(list(lab.workers().values())), signal.SIGKILL)
            if draw.random() < 0.06:
                print("-- wait")
                lab.wait(180)
    lab.wait(180)
    lab.assert_same_database()
    assert lab.problems() == ""
