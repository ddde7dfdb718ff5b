"""--map-schema creates and follows the objects under their new names, beside the target's own of the old names."""

import re
import subprocess
from collections import Counter

import pytest
from lab import Db, Lab

pytestmark = pytest.mark.long

SHOP = """
    CREATE TYPE mood AS ENUM ('low', 'high');
    CREATE DOMAIN price AS numeric CHECK (VALUE >= 0);
    CREATE TYPE span AS RANGE (subtype = float8);
    CREATE FUNCTION twice(n int) RETURNS int IMMUTABLE LANGUAGE sql AS 'SELECT 2 * n';
    CREATE FUNCTION is_high(m mood) RETURNS bool IMMUTABLE LANGUAGE sql AS $$SELECT m::text = 'high'$$;
    CREATE FUNCTION touch() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NEW; END';
    CREATE TABLE t (id serial PRIMARY KEY, m mood DEFAULT 'low', cost price, during span, CHECK (twice(id) > 0));
    CREATE TABLE line (id int GENERATED ALWAYS AS IDENTITY PRIMARY KEY, t int REFERENCES t);
    CREATE TABLE p (id int PRIMARY KEY) PARTITION BY RANGE (id);
    CREATE TABLE p1 PARTITION OF p FOR VALUES FROM (0) TO (10);
    CREATE INDEX ON t (twice(id)) WHERE is_high(m);
    CREATE STATISTICS together ON id, cost FROM t;
    CREATE TRIGGER touch BEFORE UPDATE ON t FOR EACH ROW EXECUTE FUNCTION touch();
    CREATE VIEW v AS SELECT id, m FROM t;
    CREATE MATERIALIZED VIEW total AS SELECT count(*) FROM t;
    CREATE SEQUENCE tickets;
    COMMENT ON FUNCTION is_high IS 'whether';
    GRANT SELECT ON t, v, p TO PUBLIC;
    ALTER TABLE line ENABLE ROW LEVEL SECURITY;
    CREATE POLICY known ON line USING (t IN (SELECT id FROM t));
    INSERT INTO t (cost) VALUES (1), (2); INSERT INTO line (t) VALUES (1); INSERT INTO p VALUES (1);
    SELECT nextval('tickets')"""
EAST = ("--map-schema", "public=east")


def dump(lab, db, schema, *options):
    """The statements of a schema's objects, with that schema's name taken out."""
    command = [lab.target.server.bin / "pg_dump", "-n", schema, "--no-publications", *options, db.conninfo]
    lines = subprocess.run(command, text=True, capture_output=True, check=True).stdout.splitlines()
    kept = (line for line in lines if not re.match(r"--|\\|$|.*(pgsub_|SCHEMA|multirange_type_name)", line))
    return sorted(
        re.sub(rf"\b({schema}|t)\.|,$", "", line) for line in kept
    )  # an old server qualifies a view's columns


def assert_carried(lab, source=None, schema="east"):
    source = source or lab.source
    expected, found = Counter(dump(lab, source, "public", "-s")), Counter(dump(lab, lab.target, schema, "-s"))
    assert expected == found, f"the target lacks {list(expected - found)}, and has {list(found - expected)}"
    for table in source.column("SELECT tablename FROM pg_tables WHERE schemaname = 'public'"):
        assert lab.target.rows(f"TABLE {schema}.{table} ORDER BY 1") == source.rows(f"TABLE {table} ORDER BY 1")


@pytest.fixture
def shops(lab):
    """The target's own `public` has the same objects as the source's, and must stay as it is."""
    lab.both(SHOP)
    before = dump(lab, lab.target, "public")
    yield lab
    assert dump(lab, lab.target, "public") == before


def test_two_sources_become_a_schema_each(shops):
    lab = shops
    other = Lab(Db(lab.source.server, lab.source.name + "_b"), lab.target, lab.folder)
    other.source.sql(SHOP, "INSERT INTO t (cost) VALUES (3)")
    lab.cli("check", *EAST, "--accept-differences")
    assert lab.target.value("SELECT to_regnamespace('east')") is None
    lab.start(*EAST)
    other.cli("migrate", "--name", "west", "--map-schema", "public=west", "--yes", "--accept-differences")
    lab.wait()
    assert_carried(lab)
    assert_carried(lab, other.source, "west")
    assert lab.api.verify().equal
    assert lab.target.rows("SELECT nextval('west.t_id_seq'), nextval('west.tickets'), * FROM west.total") == [(4, 2, 3)]
    assert lab.target.value("SELECT has_schema_privilege('public', 'east', 'USAGE')")


CHANGES = (
    "ALTER TYPE mood ADD VALUE 'flat'",
    "CREATE TYPE size AS ENUM ('s', 'l'); ALTER TABLE t ADD sizes size[], ADD size size DEFAULT 's'",
    "INSERT INTO t (m, size) VALUES ('flat', 'l')",
    "ALTER TABLE line RENAME TO item",
    "CREATE TABLE p2 PARTITION OF p FOR VALUES FROM (10) TO (20); INSERT INTO p VALUES (11)",
    "CREATE TABLE fresh (id serial PRIMARY KEY, m mood); INSERT INTO fresh (m) VALUES ('high')",
    "CREATE OR REPLACE VIEW v AS SELECT id, m, size FROM t; DROP SEQUENCE tickets; CREATE INDEX ON t (size)",
    "ALTER TABLE t ALTER m SET DEFAULT 'high', ADD CHECK (twice(id) < 99); REVOKE SELECT ON p FROM PUBLIC",
)


def test_a_cutover_carries_the_changes_and_a_rollback_brings_later_ones_back(shops):
    lab = shops
    lab.start(*EAST)
    lab.source.sql(*CHANGES)
    lab.cli("cutover", "--reverse", "--yes", "--accept-differences")
    assert_carried(lab)
    lab.target.sql("INSERT INTO east.t (cost) VALUES (7)", "CREATE VIEW east.later AS SELECT m FROM east.t")
    lab.cli("rollback", "--yes")
    assert_carried(lab)


def test_changes_are_followed(shops):
    lab = shops
    lab.start(*EAST, "--follow-ddl")
    file = "SELECT pg_relation_filenode('east.t')"
    before = lab.target.value(file)
    lab.source.sql(*CHANGES)
    lab.wait()
    assert_carried(lab)
    assert lab.target.value(file) == before, "it has been copied again"
    lab.source.sql(
        "DROP TABLE p; ALTER TYPE mood RENAME TO temper",
        "CREATE DOMAIN good AS temper; ALTER TABLE fresh ADD g good",
        "ALTER TABLE item ADD double int GENERATED ALWAYS AS (twice(t)) STORED; INSERT INTO item (t) VALUES (2)",
    )
    lab.wait()
    assert_carried(lab)
    lab.cli("cutover", "--reverse", "--yes", "--accept-differences")
    lab.target.sql("ALTER TABLE east.t ADD back east.temper DEFAULT 'low'", "INSERT INTO east.t (cost) VALUES (7)")
    lab.cli("rollback", "--yes")
    assert_carried(lab)


def test_access_closes_on_the_new_names(shops):
    lab = shops
    lab.start(*EAST)
    lab.source.sql("REVOKE SELECT ON p FROM PUBLIC", "INSERT INTO p VALUES (2)")
    lab.wait()
    assert not lab.target.value("SELECT has_table_privilege('public', 'east.p', 'SELECT')")
    lab.source.sql("ALTER TABLE t ADD other mood")
    assert "east.mood" in lab.cli("status", code=3).stdout


def test_a_function_that_names_the_old_schema_stops_the_cutover_until_it_is_adapted(lab):
    counter = "CREATE OR REPLACE FUNCTION {0}.n() RETURNS int8 LANGUAGE sql AS 'SELECT count(*) FROM {0}.t'"
    lab.source.sql(
        "CREATE TABLE t (id int PRIMARY KEY, origin text DEFAULT 'public.t')",
        counter.format("public"),
        "CREATE FUNCTION pathed() RETURNS int LANGUAGE sql SET search_path = public AS 'SELECT 1'",
    )
    report = lab.cli("check", *EAST, code=3).stdout
    assert "east.n() names the schema public in its body" in report
    assert "east.pathed() names the schema public in its search_path" in report
    assert "a literal that seems to name an old schema" in report
    lab.start(*EAST)
    assert "in its body" in lab.cli("cutover", "--yes", code=3).stderr
    lab.target.sql(counter.format("east"), "ALTER FUNCTION east.pathed SET search_path = east")
    lab.cli("cutover", "--yes")
    assert lab.target.value("SELECT east.n()") == 0


def test_schemas_trade_names_or_merge_and_an_extension_stays(lab):
    lab.source.sql(
        "CREATE SCHEMA a; CREATE SCHEMA b; CREATE EXTENSION citext; COMMENT ON SCHEMA a IS 'first'",
        "CREATE TABLE a.t (id citext PRIMARY KEY); CREATE TABLE b.t (n int PRIMARY KEY, a citext REFERENCES a.t)",
        "CREATE TABLE u (id citext PRIMARY KEY); INSERT INTO a.t VALUES ('x'); INSERT INTO b.t VALUES (1, 'X')",
    )
    assert "cannot move" in lab.cli("check", "--map-schema", "a=c", "--map-schema", "b=c", code=3).stdout
    lab.start("--map-schema", "a=b", "--map-schema", "b=a", "--map-schema", 'public="New One"')
    assert lab.target.rows('SELECT *, (SELECT count(*) FROM "New One".u) FROM a.t, b.t') == [(1, "X", "x", 0)]
    assert (
        lab.target.value("SELECT extnamespace::regnamespace::text FROM pg_extension WHERE extname = 'citext'")
        == "public"
    )
    assert lab.target.value("SELECT obj_description('b'::regnamespace)") == "first"
    assert lab.api.verify().equal


def test_a_plain_role_moves_an_old_source_with_its_owners_and_roles(make_lab, own_server):
    lab = make_lab(own_server(13), own_server(18))
    lab.both("CREATE ROLE app", "CREATE ROLE mover LOGIN REPLICATION BYPASSRLS IN ROLE app")
    lab.source.sql("CREATE ROLE reader", f"SET ROLE app; {SHOP}; CREATE UNLOGGED TABLE cache AS SELECT 1 AS n")
    lab.source.sql(
        "CREATE POLICY few ON line AS RESTRICTIVE TO reader USING (id < 5)",
        "ALTER DEFAULT PRIVILEGES FOR ROLE app IN SCHEMA public GRANT SELECT ON TABLES TO reader",
    )
    lab.target.sql(f"GRANT CREATE ON DATABASE {lab.target.name} TO mover")
    plain = ("--target", f"{lab.target.conninfo} user=mover")
    assert "CREATEDB" in lab.cli("check", *EAST, *plain, code=3).stdout
    lab.target.sql("ALTER ROLE mover CREATEDB")
    assert "lacks the role reader" in lab.cli("check", *EAST, *plain, code=3).stdout
    lab.target.sql("CREATE ROLE reader")
    lab.run(*EAST, *plain)
    lab.cli("wait", *plain)
    lab.source.sql("SET ROLE app; CREATE TABLE more (id int PRIMARY KEY, m mood); INSERT INTO more VALUES (1)")
    lab.cli("refresh", *plain)
    lab.cli("cutover", "--yes", "--accept-differences", *plain)
    assert_carried(lab)
    defaults = "SELECT defaclnamespace::regnamespace::text FROM pg_default_acl"
    assert lab.target.column(defaults) == ["east"]
    assert not lab.target.column("SELECT datname FROM pg_database WHERE datname ~ '^pgsub_scratch'")


def test_following_is_turned_on_later_and_outlasts_a_renamed_schema(shops):
    lab = shops
    lab.source.sql(
        "CREATE SCHEMA app; CREATE TABLE app.k (id serial PRIMARY KEY, m mood); INSERT INTO app.k VALUES (1)"
    )
    mapping = (*EAST, "--map-schema", "app=east_app")
    lab.start(*mapping)
    lab.stop()
    lab.source.sql(*CHANGES)
    lab.start("--follow-ddl")
    assert_carried(lab)
    lab.source.sql("ALTER SCHEMA app RENAME TO books", "INSERT INTO books.k VALUES (2)")
    lab.wait()
    assert lab.target.column("SELECT id FROM books.k ORDER BY 1") == [1, 2]
    lab.source.sql("ALTER TABLE books.k SET SCHEMA public; DROP SCHEMA books", "INSERT INTO k VALUES (3)")
    lab.wait()
    assert_carried(lab)


def test_keys_are_widened_under_the_new_names(shops):
    lab = shops
    lab.source.sql("ALTER TABLE t DROP CONSTRAINT t_id_check; DROP INDEX t_twice_idx")
    lab.start(*EAST, "--widen-keys")
    lab.source.sql("ALTER TABLE t ALTER cost SET NOT NULL")
    lab.cli("cutover", "--reverse", "--yes", "--accept-differences")
    lab.target.sql("INSERT INTO east.t (cost) VALUES (7)")
    lab.cli("rollback", "--yes")
    types = "SELECT pg_typeof(t)::text, pg_typeof(v.id)::text FROM {0}.line, {0}.v WHERE v.id = 3"
    assert lab.target.rows(types.format("east")) == [("bigint", "bigint")]
    assert lab.source.rows(types.format("public")) == [("integer", "integer")]
