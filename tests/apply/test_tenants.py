"""--tenant brings one tenant's rows, and touches no other's."""

import random

import pytest
from lab import until

SCHEMA = """CREATE TABLE plan (id int PRIMARY KEY, name text);
CREATE TABLE project (id int PRIMARY KEY, org int, plan int REFERENCES plan, n int, body text);
ALTER TABLE project ALTER body SET STORAGE EXTERNAL;
CREATE TABLE task (org int, id int, n int, PRIMARY KEY (org, id));
CREATE TABLE visit (org int, page text); ALTER TABLE visit REPLICA IDENTITY FULL;
INSERT INTO plan VALUES (1, 'free')"""
ROWS = """INSERT INTO project SELECT g, g % 3, 1, 0, repeat(md5(g::text), 100) FROM generate_series(1, 30) g;
INSERT INTO task SELECT org, id, 0 FROM project; INSERT INTO visit SELECT org, 'home' FROM project"""
OTHERS = (
    "INSERT INTO project VALUES (2, 9), (500, 9); INSERT INTO task VALUES (9, 1); INSERT INTO visit VALUES (9, 'home')"
)
ONE = "--tenant", "org=1"


def rows(db, where="true", tables=("project", "task", "visit")):
    return [db.column(f"SELECT md5(t::text) FROM {table} t WHERE {where} ORDER BY 1") for table in tables]


def random_changes(seed, count):
    pick = random.Random(seed)
    for number in range(count):
        table, key, org = pick.choice(["project", "task"]), pick.randrange(3, 40), pick.choice([0, 1, 1, 2])
        yield pick.choice(
            [
                f"UPDATE {table} SET n = n + 1 WHERE id = {key}",
                f"UPDATE {table} SET org = {org} WHERE id = {key}",
                f"UPDATE {table} SET org = {org}, id = {key % 37 + 3} WHERE id = {key} AND {key % 37 + 3} NOT IN (SELECT id FROM {table})",
                f"UPDATE project SET body = repeat(md5('{number}'), 100) WHERE id = {key}",
                f"UPDATE project SET org = NULL WHERE id = {key}",
                f"DELETE FROM {table} WHERE id = {key}",
                f"INSERT INTO {table} (id, org, n) SELECT {key}, {org}, 0 WHERE {key} NOT IN (SELECT id FROM {table})",
                f"UPDATE visit SET org = {org}, page = '{key}' WHERE ctid = (SELECT ctid FROM visit OFFSET {key} LIMIT 1)",
                f"INSERT INTO visit VALUES ({org}, 'home')",
            ]
        )


@pytest.mark.parametrize(("major", "owner"), [(18, "postgres"), (13, "postgres"), (18, "pg_monitor")])
def test_rows_join_and_leave_beside_the_targets_own_tenants(make_lab, major, owner):
    lab = make_lab(major, 18)
    lab.source.sql(SCHEMA, ROWS)
    lab.target.sql(SCHEMA, OTHERS)
    if owner != "postgres":  # whose check makes pgsub write as that role
        lab.target.sql(
            "CREATE FUNCTION fine() RETURNS bool IMMUTABLE LANGUAGE plpgsql AS 'BEGIN RETURN true; END'",
            f"ALTER TABLE project ADD CHECK (fine()), OWNER TO {owner}; ALTER FUNCTION fine OWNER TO {owner}",
        )
    others = rows(lab.target)
    lab.cli("run", "--endpos", "now", *ONE)
    lab.source.sql(*random_changes(1, 400))  # a backlog, so the source's rows are far ahead when one joins
    lab.start()
    lab.source.sql(*random_changes(2, 200), "UPDATE project SET n = 7 WHERE id = 2", "DELETE FROM project WHERE id = 2")
    lab.wait()
    assert rows(lab.target, "org IS DISTINCT FROM 9") == rows(lab.source, "org = 1")
    assert not lab.target.value("SELECT count(*) FROM pgsub.conflict")
    lab.source.sql("TRUNCATE task, visit RESTART IDENTITY")
    lab.target.sql(
        "UPDATE project SET n = -1 WHERE org = 1; INSERT INTO plan VALUES (7, 'theirs'); UPDATE plan SET name = '' WHERE id = 1"
    )
    lab.api.resync("project", "plan")
    lab.wait()
    assert rows(lab.target, "org = 9") == others
    assert rows(lab.target, "org IS DISTINCT FROM 9") == rows(lab.source, "org = 1")
    assert lab.target.column("SELECT name FROM plan ORDER BY id") == ["free", "theirs"]
    lab.target.sql("DELETE FROM project WHERE id = (SELECT min(id) FROM project WHERE org = 1)")
    assert all(table.equal for table in lab.api.verify(repair=True).tables)
    assert rows(lab.target, "org = 9") == others
    assert lab.target.value("SELECT count(*) FROM plan") == 2


@pytest.mark.parametrize("policy", ["stop", "source"])
def test_a_key_that_another_tenant_has_stops_the_stream(lab, policy):
    lab.source.sql(SCHEMA, ROWS)
    lab.target.sql(SCHEMA, OTHERS)
    others = rows(lab.target)
    lab.start(*ONE, "--on-conflict", policy)
    lab.target.sql("INSERT INTO plan VALUES (2, 'paid')")
    lab.source.sql("INSERT INTO plan VALUES (2, 'paid')", "UPDATE project SET org = 1 WHERE id = 2")
    assert "project" in lab.blocked().message
    assert rows(lab.target, "org = 9") == others


def test_a_shared_row_that_differs_stops_the_copy(lab):
    lab.source.sql(SCHEMA, ROWS)
    lab.target.sql(SCHEMA, "UPDATE plan SET name = 'theirs'")
    assert "plan" in lab.cli("run", "--no-loop", "--endpos", "now", *ONE, code=3).stderr
    assert lab.target.column("SELECT name FROM plan") == ["theirs"]


@pytest.mark.parametrize(
    ("schema", "option", "code", "words"),
    [
        ("", "orgg=1", 3, "no selected table"),
        ("", "org", 2, "COLUMN=VALUE"),
        ("", "org=acme", 2, "no value of"),
        ("CREATE TABLE remark (project int PRIMARY KEY REFERENCES project)", "org=1", 3, "remark"),
        ("CREATE TABLE price (org numeric PRIMARY KEY)", "org=1", 3, "numeric"),
    ],
)
def test_what_would_hand_over_other_tenants_is_refused(lab, schema, option, code, words):
    lab.source.sql(SCHEMA, ROWS, schema or "SELECT")
    assert words in lab.cli("run", "--no-loop", "--endpos", "now", "--tenant", option, code=code).stderr
    assert lab.target.value("SELECT to_regclass('project')") is None


def test_several_values_a_tables_own_column_and_partitions(lab):
    first, second = "a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11", "b0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11"
    lab.source.sql(
        """CREATE TABLE org (id uuid PRIMARY KEY); CREATE TABLE doc (id int PRIMARY KEY, "Org" uuid REFERENCES org) PARTITION BY HASH (id);
           CREATE TABLE doc_0 PARTITION OF doc FOR VALUES WITH (MODULUS 2, REMAINDER 0);
           CREATE TABLE doc_1 PARTITION OF doc FOR VALUES WITH (MODULUS 2, REMAINDER 1)""",
        f"INSERT INTO org VALUES ('{first}'), ('{second}'), (gen_random_uuid()); INSERT INTO doc SELECT row_number() OVER (), id FROM org",
    )
    lab.start(
        *(
            word
            for value in (first.upper(), second)
            for name in ('"Org"', "ORG.id")
            for word in ("--tenant", f"{name} = {value}")
        )
    )
    lab.source.sql("UPDATE doc SET id = id + 10; INSERT INTO org VALUES (gen_random_uuid())")
    lab.wait()
    assert lab.target.column("SELECT id FROM doc ORDER BY 1") == [11, 12]
    assert lab.target.column("SELECT id::text FROM org ORDER BY 1") == [first, second]


@pytest.mark.parametrize("flags", [(), ("--follow-ddl",)])
def test_a_table_that_loses_the_column_is_not_taken_for_a_shared_one(lab, flags):
    lab.source.sql(SCHEMA, ROWS)
    lab.start(*ONE, *flags)
    lab.source.sql("ALTER TABLE project RENAME org TO company", "INSERT INTO project VALUES (100, 2)")
    assert "tenant's column" in str(lab.blocked())
    lab.api.resync("project")
    until(lambda: "tenant's column" in lab.problems() and lab.states()["public.project"] != "r")
    lab.blocked()
    assert lab.target.value("SELECT count(*) FROM project") <= 10


def test_followed_tables_are_filtered_too(lab):
    lab.source.sql(SCHEMA, ROWS)
    lab.start(*ONE, "--follow-ddl")
    lab.source.sql(
        "CREATE TABLE note (id int PRIMARY KEY, org int); INSERT INTO note VALUES (1, 1), (2, 2)",
        "CREATE TABLE late (id int PRIMARY KEY); ALTER TABLE late ADD org int; INSERT INTO late VALUES (1, 1), (2, 2)",
        "ALTER TABLE project ADD extra int DEFAULT 5, ALTER org TYPE bigint; UPDATE project SET n = 1",
        "INSERT INTO note VALUES (3, 1), (4, 2); INSERT INTO late TABLE note ON CONFLICT DO NOTHING",
    )
    lab.wait()
    tables = ("project", "note", "late")
    assert rows(lab.target, tables=tables) == rows(lab.source, "org = 1", tables)


def test_keys_that_look_like_syntax_are_streamed_and_repaired(lab):
    lab.source.sql(
        r"""CREATE TABLE person (name text PRIMARY KEY, org int, n int);
            INSERT INTO person SELECT name || n, 1, n FROM unnest(ARRAY['O''Brien', '\"{ä,%s']) name, generate_series(1, 3) n"""
    )
    lab.start(*ONE)
    lab.source.sql("DELETE FROM person WHERE n = 1", "UPDATE person SET n = 9 WHERE n = 2")
    lab.assert_equal()
    lab.target.sql("UPDATE person SET n = 0")
    lab.cli("verify", "--repair", "--yes")
    lab.assert_equal()


@pytest.mark.long
def test_rows_from_before_a_table_got_the_column_stop_the_move(lab):
    lab.source.sql(SCHEMA, ROWS, "CREATE TABLE late (id int PRIMARY KEY); INSERT INTO late VALUES (1), (2)")
    lab.start(*ONE, "--follow-ddl")
    lab.source.sql("ALTER TABLE late ADD org int", "UPDATE late SET org = id")
    until(
        lambda: lab.target.value(
            "SELECT count(*) FROM pg_attribute WHERE attrelid = 'late'::regclass AND attname = 'org'"
        )
    )
    lab.api.resync("late")
    until(lambda: "was copied whole" in lab.problems())
    assert "was copied whole" in lab.cli("cutover", "--yes", code=3).stderr
    lab.target.sql("DELETE FROM late WHERE (org = 1) IS NOT TRUE")
    until(lambda: lab.api.status().healthy)
    lab.cli("cutover", "--yes")
    assert lab.target.rows("TABLE late") == [(1, 1)]
