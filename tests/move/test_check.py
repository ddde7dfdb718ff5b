"""`check` reports everything in one pass and changes nothing."""

import re

import pytest
from lab import Db, until
from schema.test_schema import as_plain_role

from pgsub.pg.sessions import Session


def test_one_pass_finds_it_all_and_its_sql_mends_it(make_lab, own_server):
    lab = make_lab(18, own_server(wal_level="replica"))
    lab.source.sql(
        """CREATE TABLE bare (a int); CREATE TABLE coded (a int NOT NULL UNIQUE); CREATE UNLOGGED TABLE scratch (a int);
           CREATE TABLE mine (id serial PRIMARY KEY, price numeric(8, 4), note text, added int DEFAULT 1);
           CREATE ROLE clerk; GRANT SELECT ON bare TO clerk; CREATE MATERIALIZED VIEW m AS SELECT 1; SELECT lo_create(0)"""
    )
    lab.target.sql(
        "CREATE TABLE mine (id int PRIMARY KEY, price numeric(8, 2), note varchar(5)); INSERT INTO mine VALUES (1)"
    )
    before = [db.schema(db.server.bin) for db in (lab.source, lab.target)]
    found = lab.json("check", code=3)
    said = {
        level: " ".join(f["message"] for f in found["findings"] if f["level"] == level)
        for level in ("blocker", "warning")
    }
    for part in ("public.bare", "public.coded", "column price", "column added", "role clerk"):
        assert part in said["blocker"]
    for part in (
        "column note",
        "not empty",
        "unlogged",
        "sequences",
        "materialized",
        "large objects",
        "keep_size",
        "no reverse subscription",
    ):
        assert part in said["warning"]
    assert [db.schema(db.server.bin) for db in (lab.source, lab.target)] == before

    on_source, on_target = lab.cli("check", "--sql", code=3).stdout.split("-- On the target:")
    lab.source.psql(on_source)
    lab.target.psql(on_target)
    assert "0 blockers" in lab.cli("check").stdout
    lab.start()
    assert lab.api.check().ok


def test_privileges_encodings_and_pg_dump(make_lab):
    lab = make_lab()
    lab.both("CREATE ROLE visitor LOGIN")
    lab.source.sql("CREATE TABLE t (id int PRIMARY KEY)")
    lab.target = Db(lab.target.server, lab.target.name + "_latin", "ENCODING 'LATIN1' TEMPLATE template0")
    lab.source.user = lab.target.user = "visitor"
    said = lab.cli("check", code=3).stdout
    for fix in ("ALTER ROLE visitor REPLICATION;", "GRANT CREATE ON DATABASE source", "GRANT CREATE ON DATABASE target",
                "GRANT postgres TO visitor;", "GRANT SELECT ON public.t TO visitor;", "ENCODING 'UTF8'"):  # fmt: skip
        assert fix in said


def test_what_only_cutover_needs_is_a_blocker_with_its_fix(lab):
    as_plain_role(lab, "early")
    lab.source.sql("SELECT lo_create(20000); CREATE UNLOGGED TABLE u (n int); CREATE SEQUENCE s")
    lab.both("CREATE SCHEMA closed; CREATE UNLOGGED TABLE closed.v (n int)")
    lab.source.sql("ALTER SCHEMA closed OWNER TO early; ALTER TABLE closed.v OWNER TO early")
    lab.source.sql("ALTER TABLE u OWNER TO early")
    found = [each for each in lab.api.check().findings if each.code == "privilege"]
    assert [(each.level, each.side) for each in found] == [("blocker", "target"), *[("blocker", "source")] * 2]
    for each in found:
        (lab.source if each.side == "source" else lab.target).sql(each.sql)
    assert "privilege" not in [each.code for each in lab.api.check().findings]


@pytest.mark.long
def test_a_columns_fix_runs_under_a_parent_and_brings_what_it_needs(lab):
    tables = """CREATE TABLE p (id int PRIMARY KEY, {0}) PARTITION BY HASH (id);
        CREATE TABLE p0 PARTITION OF p FOR VALUES WITH (modulus 2, remainder 0);
        CREATE TABLE p1 PARTITION OF p FOR VALUES WITH (modulus 2, remainder 1);
        CREATE TABLE up (id int PRIMARY KEY, {0}); CREATE TABLE heir (PRIMARY KEY (id), own int) INHERITS (up);
        CREATE TABLE last (PRIMARY KEY (id)) INHERITS (heir);
        CREATE TABLE t (id int PRIMARY KEY, {1})"""
    more = "at timestamptz, s serial, i int GENERATED ALWAYS AS IDENTITY"
    lab.source.sql(tables.format("price numeric(8, 4), note text", more), "INSERT INTO t VALUES (1, now())")
    lab.target.sql(tables.format("price numeric(8, 2)", "at date"))
    lab.target.psql(lab.cli("check", "--sql", code=3).stdout)
    lab.start()
    for change in ("ADD later int; INSERT INTO p VALUES (1), (3)", "RENAME note TO words", "DROP price"):
        lab.source.sql(f"ALTER TABLE p {change}")
        error = lab.blocked()
        lab.target.sql(*re.findall("ALTER TABLE.*;", f"{error.message} {error.hint}"))
    for change in ("heir RENAME own TO mine", "t ADD z serial"):
        lab.source.sql(f"ALTER TABLE {change}")
        lab.target.sql(*(each.sql for each in lab.api.check().findings if each.level == "blocker"))
    lab.api.resync("t")
    lab.assert_equal()
    lab.api.cutover()
    assert lab.target.rows("INSERT INTO t VALUES (2) RETURNING s, i, z") == [(2, 2, 2)]


def test_what_would_bar_or_break_the_way_back_is_foreseen(make_lab):
    lab = make_lab(database="ENCODING 'LATIN1' TEMPLATE template0")
    lab.target = Db(lab.target.server, lab.target.name + "_utf8")
    lab.source.sql(
        "CREATE TABLE t (id int PRIMARY KEY, n numeric(8, 2)); CREATE PUBLICATION warehouse FOR ALL TABLES",
        "SELECT pg_create_logical_replication_slot('warehouse', 'pgoutput')",
    )
    lab.target.sql("CREATE TABLE t (id int PRIMARY KEY, n numeric(12, 4), own text)")
    foreseen = " ".join(each.message for each in lab.api.check().findings if "reverse subscription" in each.message)
    lab.start()
    refused = lab.cli("cutover", "--reverse", "--yes", code=3).stderr
    for part in ("publication warehouse on the source is FOR ALL TABLES", "column n", "the target lacks column own"):
        assert part in foreseen and part in refused
    assert "encoding LATIN1 lacks" in foreseen
    assert lab.source.value("SELECT to_regnamespace('pgsub')") is None
    lab.source.sql("CREATE PUBLICATION listed FOR TABLE t")
    with Session(lab.source.conninfo, "source", "warehouse", replication="database") as reader:
        reader.start_copy(
            "START_REPLICATION SLOT warehouse LOGICAL 0/0 (proto_version '1', publication_names 'listed')"
        )
        assert not any("ALL TABLES" in each.message for each in lab.api.check().findings)


def test_a_role_that_becomes_another_cannot_use_slots(lab):
    lab.both("CREATE ROLE assumed", "CREATE ROLE assuming LOGIN REPLICATION IN ROLE assumed")
    for db in (lab.source, lab.target):
        db.sql(f"ALTER DATABASE {db.name} OWNER TO assumed", "ALTER ROLE assuming SET role = assumed")
        db.user = "assuming"
    lab.source.sql("CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (1)", user="assuming")
    (found,) = [each for each in lab.api.check().findings if each.level == "blocker"]
    assert "becomes assumed" in found.message
    lab.source.sql(found.sql)
    lab.start()
    lab.assert_equal()


@pytest.mark.long
def test_no_fix_turns_off_the_applications_foreign_keys(make_lab):
    lab = make_lab(14, 18)
    as_plain_role(lab, role := "shared_with_the_application")
    lab.source.sql("CREATE TABLE t (id int PRIMARY KEY, up int REFERENCES t)", user=role)
    (found,) = (each for each in lab.api.check().findings if "cannot silence" in each.message)
    assert not found.sql
    assert "a role that only pgsub uses" in found.hint
    lab.source.sql("CREATE TABLE child (id int PRIMARY KEY REFERENCES t)", user=role)
    assert lab.cli("migrate", "--yes", "--reverse", code=3).stderr.count("a role that only pgsub uses") == 1
    lab.source.sql(f"ALTER ROLE {role} IN DATABASE {lab.source.name} SET session_replication_role = replica")
    words = "other programs than pgsub"
    with lab.source.connect(role):
        assert words in lab.cli("check", "--accept-differences").stdout
    until(lambda: words not in lab.cli("check", "--accept-differences").stdout)
