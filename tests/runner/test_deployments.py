"""With --follow-ddl a deployment needs no hand on the target: when `wait` returns, the dumps are the same."""

import shlex

import psycopg
import pytest
from lab import until
from schema.test_schema import as_plain_role

pytestmark = pytest.mark.long

SHOP = """
    CREATE DOMAIN price AS numeric CHECK (VALUE < 100); CREATE TYPE place AS (city text);
    CREATE TYPE mood AS ENUM ('up', 'down');
    CREATE TABLE item (id int PRIMARY KEY, name text, cost price, made place, mood mood);
    INSERT INTO item VALUES (1, 'a', 5, ROW('Oslo'), 'up'); CREATE VIEW names AS SELECT id, name FROM item;
    CREATE TABLE log (day int PRIMARY KEY, line text) PARTITION BY RANGE (day);
    CREATE TABLE log_1 PARTITION OF log FOR VALUES FROM (0) TO (9); INSERT INTO log VALUES (1, 'x')"""
# None of these needs a table to be copied again, where event triggers tell of them.
IN_PLACE = [
    """CREATE FUNCTION shout() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN NEW.name := NEW.name || ''!''; RETURN NEW; END';
       CREATE TRIGGER shout BEFORE INSERT ON item FOR EACH ROW EXECUTE FUNCTION shout();
       CREATE OR REPLACE VIEW names AS SELECT id, name, cost FROM item; INSERT INTO item VALUES (2, 'b')""",
    """CREATE FUNCTION short(text) RETURNS boolean IMMUTABLE RETURN length($1) < 9;
       ALTER TABLE item ADD CHECK (short(name)); INSERT INTO item VALUES (3, 'c')""",
    "CREATE EXTENSION citext; ALTER TABLE item ADD mail citext UNIQUE; UPDATE item SET mail = id || '@example.org'",
    "ALTER DOMAIN price DROP CONSTRAINT price_check; UPDATE item SET cost = 500",
    "ALTER TYPE place ADD ATTRIBUTE zip int; INSERT INTO item (id, made) VALUES (4, ('Bern', 3000))",
    """ALTER TYPE mood RENAME VALUE 'up' TO 'x'; ALTER TYPE mood RENAME VALUE 'down' TO 'up';
       ALTER TYPE mood RENAME VALUE 'x' TO 'down'; UPDATE item SET mood = 'up' WHERE id = 2""",
    """ALTER TABLE item OWNER TO pg_monitor; GRANT SELECT (name) ON item TO PUBLIC; COMMENT ON COLUMN item.name IS 'shown';
       ALTER TABLE item ENABLE ROW LEVEL SECURITY; CREATE POLICY cheap ON item USING (cost < 9);
       ALTER DEFAULT PRIVILEGES GRANT SELECT ON TABLES TO pg_monitor""",
    """ALTER TABLE item SET (fillfactor = 80), ALTER name SET STATISTICS 500, ALTER name SET STORAGE MAIN;
       CREATE STATISTICS together ON name, cost FROM item; ALTER TABLE item CLUSTER ON item_pkey""",
    """CREATE UNLOGGED TABLE cache (id serial); CREATE MATERIALIZED VIEW total AS SELECT count(*) FROM item;
       CREATE TABLE later (id int PRIMARY KEY) PARTITION BY HASH (id)""",
    """CREATE INDEX log_line ON ONLY log (line); CREATE INDEX log_1_line ON log_1 (line);
       ALTER INDEX log_line ATTACH PARTITION log_1_line; INSERT INTO log VALUES (2, 'y')""",
    "CREATE TABLE named (name text); ALTER TABLE named REPLICA IDENTITY FULL; ALTER TABLE item INHERIT named; UPDATE named SET name = 'c'",
]
AFTERWARDS = [
    "CREATE OR REPLACE FUNCTION short(text) RETURNS boolean IMMUTABLE RETURN length($1) < 99; UPDATE item SET name = 'a much longer name'",
    """ALTER TABLE item RENAME TO ware; DROP TRIGGER shout ON ware; DROP POLICY cheap ON ware; DROP FUNCTION shout;
       COMMENT ON COLUMN ware.name IS NULL; ALTER TABLE ware NO INHERIT named; ALTER TABLE ware RENAME TO thing""",
    """ALTER TABLE log ADD up text; ALTER TABLE log ALTER up SET DEFAULT upper('x');
       CREATE FUNCTION slug(text) RETURNS text IMMUTABLE RETURN upper($1);
       ALTER TABLE log ADD slug text GENERATED ALWAYS AS (slug(line)) STORED; INSERT INTO log VALUES (3, 'z');
       ALTER TABLE log ALTER slug DROP EXPRESSION; DROP FUNCTION slug""",
    """DROP VIEW names; ALTER TABLE thing ALTER id TYPE bigint; CREATE VIEW names AS SELECT id FROM thing;
       INSERT INTO thing VALUES (5000000000)""",
    """CREATE TABLE twin (LIKE thing INCLUDING ALL); INSERT INTO twin TABLE thing; ALTER TABLE thing RENAME TO old;
       ALTER TABLE twin RENAME TO thing; CREATE OR REPLACE VIEW names AS SELECT id FROM thing; DROP TABLE old CASCADE;
       UPDATE thing SET name = 'd'""",
    "DROP TABLE cache, later; DROP EXTENSION citext CASCADE",
]


def assert_same(lab):
    lab.wait()
    lab.assert_same_database()
    assert lab.problems() == ""


def without_triggers(lab, role):
    as_plain_role(lab, role)
    lab.both(f"GRANT SET ON PARAMETER session_replication_role TO {role}")
    return role


@pytest.mark.parametrize(("runner", "major"), [("up", 18), ("down", 14)])
@pytest.mark.long
def test_deployments_of_every_kind(make_lab, runner, major):
    lab = make_lab(major, 18)
    lab.source.sql(SHOP)
    lab.start("--follow-ddl")
    for deployments in (IN_PLACE, AFTERWARDS):
        if runner == "down":
            lab.stop()
        lab.source.sql(*deployments)
        if runner == "down":
            lab.run()
        assert_same(lab)
        assert ("copied again" in lab.log) == (deployments is AFTERWARDS)
    reasons = {table["name"]: table["recopy_reason"] for table in lab.json("status")["tables"]}
    assert "slug" in reasons["public.log_1"] or "rewritten" in reasons["public.log_1"]
    assert reasons["public.named"] is None


def test_without_event_triggers_a_table_is_copied_again_only_where_nothing_can_be_proven(lab):
    role = without_triggers(lab, "plain_deployer")
    tables = ("added", "swapped", "replaced", "rewritten", "loosened", "unsent")
    lab.source.sql(
        *(
            f"CREATE TABLE {t} (id int PRIMARY KEY, a int NOT NULL UNIQUE, b int); INSERT INTO {t} VALUES (1, 2, 3)"
            for t in tables
        ),
        "CREATE TYPE mood AS ENUM ('up'); ALTER TABLE loosened ADD mood mood",
        "CREATE DOMAIN required AS int NOT NULL; ALTER TABLE unsent ALTER b TYPE required",
        user=role,
    )
    lab.start("--follow-ddl")
    lab.stop()
    lab.source.sql(
        "INSERT INTO added VALUES (2, 3); ALTER TABLE added ADD c int DEFAULT 3; INSERT INTO added VALUES (3, 4, 5, 6)",
        "ALTER TABLE added ADD d int DEFAULT 7; ALTER TABLE added ALTER d SET DEFAULT 8; INSERT INTO added VALUES (4, 5)",
        "ALTER TABLE added RENAME b TO e; ALTER TABLE added RENAME TO more; UPDATE more SET e = 9 WHERE id = 1",
        "ALTER TABLE swapped RENAME a TO x; ALTER TABLE swapped RENAME b TO a; ALTER TABLE swapped RENAME x TO b",
        "INSERT INTO swapped VALUES (2, 5, 6)",
        "ALTER TABLE replaced DROP b; ALTER TABLE replaced ADD b int; INSERT INTO replaced VALUES (2, 5, 6)",
        "ALTER TABLE unsent DROP b; INSERT INTO unsent VALUES (2, 5)",
        "ALTER TABLE rewritten ALTER b TYPE int USING b + 1",
        "ALTER TABLE loosened DROP CONSTRAINT loosened_a_key, ALTER a DROP NOT NULL; ALTER TYPE mood ADD VALUE 'down'",
        "INSERT INTO loosened VALUES (2, 2, 0, 'down'), (3, NULL, 0, 'up')",
        user=role,
    )
    lab.run()
    assert_same(lab)
    assert [t.name for t in lab.api.status().tables if t.recopy_reason] == [
        "public.replaced",
        "public.rewritten",
        "public.unsent",
    ]


def test_a_conflict_is_not_taken_for_a_schema_change(lab):
    lab.source.sql("CREATE TABLE t (id int PRIMARY KEY, v int)")
    lab.start("--follow-ddl")
    lab.stop()
    lab.target.sql("INSERT INTO t VALUES (1, 0); ALTER TABLE t ADD CONSTRAINT mine CHECK (v < 5)")
    lab.source.sql("INSERT INTO t VALUES (1, 1)", "INSERT INTO t VALUES (2, 7)", "CREATE VIEW v AS TABLE t")
    lab.run()
    assert "conflict on public.t" in lab.blocked().message
    lab.target.sql("DELETE FROM t")
    assert '"mine"' in lab.blocked().message
    assert "to be copied again" not in lab.log


@pytest.mark.parametrize(
    ("own", "named"),
    [
        ("CREATE TABLE archive (old note)", "table public.archive"),
        ("CREATE INDEX mine ON note (id)", "index public.mine"),
        ("ALTER TABLE note ADD remark text", "column remark"),
    ],
)
@pytest.mark.long
def test_a_dropped_table_takes_nothing_along_that_only_the_target_has(lab, own, named):
    lab.source.sql("CREATE TABLE note (id int PRIMARY KEY); INSERT INTO note VALUES (1)")
    lab.start("--follow-ddl")
    lab.target.sql(own)
    lab.source.sql("DROP TABLE note")
    assert named in lab.blocked().message
    assert lab.target.value("SELECT count(*) FROM note") == 1


def test_a_rewrite_waits_for_consent_to_empty_a_column_that_only_the_target_has(lab):
    lab.source.sql("CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (1)")
    lab.start("--follow-ddl")
    lab.target.sql("ALTER TABLE t ADD remark text; UPDATE t SET remark = 'mine'")
    lab.source.sql("ALTER TABLE t ADD r int DEFAULT random() * 0 + 7")
    assert "column remark" in lab.blocked().message
    assert lab.target.rows("TABLE t") == [(1, "mine")]
    lab.api.resync("t")
    lab.wait()
    assert lab.target.rows("TABLE t") == [(1, None, 7)]


def test_changes_whose_meaning_their_statements_do_not_show(lab):
    lab.source.sql(
        f"ALTER DATABASE {lab.source.name} SET timezone = 'Europe/Berlin'",
        """CREATE TYPE e AS ENUM ('a'); CREATE TABLE t (id int PRIMARY KEY, at timestamp, e e);
           INSERT INTO t VALUES (1, '2030-01-01', 'a'); CREATE TABLE u (id int PRIMARY KEY, a int); INSERT INTO u VALUES (1)""",
    )
    lab.start("--follow-ddl")
    lab.source.sql(
        "SET timezone = UTC; ALTER TABLE t ALTER at TYPE timestamptz",
        "ALTER TYPE e RENAME VALUE 'a' TO 'old'; ALTER TYPE e ADD VALUE 'a'",
    )
    with lab.source.holding("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; SELECT") as outdated:
        lab.source.sql("ALTER TABLE u RENAME a TO b")
        outdated.execute("CREATE INDEX ON u (id); UPDATE u SET b = 1")
    assert_same(lab)
    assert "public.t: to be" not in lab.log
    lab.source.sql(f"REVOKE CONNECT ON DATABASE {lab.source.name} FROM PUBLIC")
    lab.wait()
    assert not lab.target.value("SELECT has_database_privilege('pg_monitor', current_database(), 'CONNECT')")


def test_a_rewrite_spares_a_partition_that_only_the_target_has(lab):
    lab.both("CREATE TABLE p (id int PRIMARY KEY, n int) PARTITION BY RANGE (id)")
    lab.source.sql("CREATE TABLE p1 PARTITION OF p FOR VALUES FROM (0) TO (9); INSERT INTO p VALUES (1, 1)")
    lab.target.sql("CREATE TABLE rest PARTITION OF p DEFAULT; INSERT INTO p VALUES (-5, 5)")
    lab.start("--follow-ddl")
    lab.source.sql("ALTER TABLE p ALTER n TYPE bigint USING n + 1")
    lab.wait()
    assert lab.target.rows("TABLE p ORDER BY 1") == [(-5, 5), (1, 2)]


def test_a_policy_that_is_in_the_way_takes_the_permissive_ones_along_until_it_is_back(lab):
    lab.source.sql(
        """CREATE TABLE t (id int PRIMARY KEY, tenant varchar(5)); INSERT INTO t VALUES (1, 'a'); GRANT SELECT ON t TO pg_monitor;
           ALTER TABLE t ENABLE ROW LEVEL SECURITY; CREATE POLICY everyone ON t USING (true)""",
        limit := "CREATE POLICY own ON t AS RESTRICTIVE USING (tenant = 'b')",
    )
    lab.start("--follow-ddl")
    with lab.target.writing("SET ROLE pg_monitor; SELECT 1 / (count(*) = 0)::int FROM t"):
        lab.source.sql(f"DROP POLICY own ON t; ALTER TABLE t ALTER tenant TYPE varchar(9); {limit}")
        assert_same(lab)


def test_a_difference_that_needs_a_person_stops_no_row(lab):
    lab.source.sql("CREATE TABLE t (id int PRIMARY KEY)")
    lab.start("--follow-ddl")
    lab.source.sql("CREATE ROLE newcomer; GRANT SELECT ON t TO newcomer; INSERT INTO t VALUES (1)")
    assert "CREATE ROLE" in lab.blocked().hint and "newcomer" in lab.problems()
    assert lab.target.column("TABLE t") == [1]
    lab.target.sql("CREATE ROLE newcomer")
    assert_same(lab)


def test_a_large_tables_index_is_built_beside_the_stream(lab):
    lab.source.sql(
        """CREATE TABLE t (id int PRIMARY KEY, pad text) WITH (fillfactor = 10);
           INSERT INTO t SELECT g, repeat('x', 500) FROM generate_series(1, 2500) g"""
    )
    lab.start("--follow-ddl")
    with lab.target.holding("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; SELECT 1"):  # which the build waits for
        lab.source.sql("CREATE INDEX wide ON t (pad); COMMENT ON INDEX wide IS 'later'")
        until(lambda: lab.target.rows("SELECT FROM pg_index WHERE NOT indisvalid"))
        lab.source.sql("INSERT INTO t VALUES (0)")
        until(lambda: lab.target.rows("SELECT FROM t WHERE id = 0"))
    assert_same(lab)


def test_partitions_come_and_go_below_a_published_root(lab):
    lab.source.sql(
        """CREATE TABLE p (id int PRIMARY KEY) PARTITION BY LIST (id); CREATE TABLE p1 PARTITION OF p FOR VALUES IN (1);
           INSERT INTO p VALUES (1); CREATE PUBLICATION mine FOR ALL TABLES WITH (publish_via_partition_root)"""
    )
    lab.start("--follow-ddl", "--publication", "mine")
    lab.source.sql("CREATE TABLE p2 PARTITION OF p FOR VALUES IN (2); INSERT INTO p VALUES (2)")
    assert_same(lab)
    lab.source.sql(
        "DROP TABLE p1",
        "CREATE TABLE p3 AS SELECT 3 AS id; ALTER TABLE p3 ADD PRIMARY KEY (id); ALTER TABLE p ATTACH PARTITION p3 DEFAULT",
    )
    assert_same(lab)


@pytest.mark.parametrize("triggers", [True, False])
@pytest.mark.long
def test_following_is_turned_on_for_a_subscription_that_has_drifted(lab, triggers):
    role = "postgres" if triggers else without_triggers(lab, "latecomer")
    lab.source.sql(SHOP, "CREATE TABLE gone (id int PRIMARY KEY)", user=role)
    lab.start()
    lab.source.sql(
        "ALTER TABLE log ADD level int DEFAULT 2; INSERT INTO log VALUES (2); DROP TABLE gone",
        "ALTER TABLE item RENAME name TO title; ALTER TYPE mood RENAME VALUE 'up' TO 'fine'; UPDATE item SET cost = 6",
        user=role,
    )
    lab.blocked()
    lab.stop()
    lab.run("--follow-ddl")
    until(lambda: lab.target.rows("SELECT FROM log WHERE day = 2"))
    assert_same(lab)
    assert "to be copied again" not in lab.log
    if triggers:
        until(lambda: "followed through event triggers" in lab.log)
    lab.source.sql("ALTER TABLE item ADD more int; UPDATE item SET more = 1", user=role)
    assert_same(lab)


def test_a_short_run_ends_with_the_schema_followed(lab):
    lab.source.sql(SHOP)
    lab.cli("run", "--follow-ddl", "--endpos", "now")
    lab.source.sql(
        IN_PLACE[0], "ALTER TABLE item ADD r float8 DEFAULT random(); CREATE TABLE more (id int PRIMARY KEY)"
    )
    lab.cli("run", "--endpos", "now")
    lab.assert_same_database()


def test_the_reverse_subscription_follows_and_fails_over_too(lab):
    lab.source.sql(SHOP)
    lab.start("--follow-ddl", "--failover")
    command = lab.json("cutover", "--yes", "--reverse")["reverse_command"]
    assert lab.target.column("SELECT failover FROM pg_replication_slots WHERE database = current_database()") == [True]
    lab.target.sql(
        *IN_PLACE[:5],
        "ALTER TABLE item DROP made; DROP TABLE log; CREATE TABLE more AS SELECT 1 AS id; ALTER TABLE more ADD PRIMARY KEY (id)",
    )
    lab.run(*shlex.split(command)[2:])
    lab.cli("wait", *shlex.split(command)[2:])
    assert lab.source.digests() == lab.target.digests()
    with pytest.raises(psycopg.errors.ReadOnlySqlTransaction):
        lab.source.sql("INSERT INTO more VALUES (2)")
    lab.cli("rollback", "--yes")
    lab.assert_same_database()
