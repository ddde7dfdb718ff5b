"""`verify` is exact under live writes."""

import signal
import subprocess

import pytest
from lab import until

from pgsub.sandbox import processes

pytestmark = pytest.mark.long

TABLES = """
CREATE TABLE a (id int PRIMARY KEY, n numeric, at timestamptz, note text);
INSERT INTO a SELECT g, 1.0, now(), NULL FROM generate_series(1, 3000) g;
CREATE INDEX a_at ON a (at);
CREATE TABLE b (code text COLLATE "und-x-icu", part int, v json, PRIMARY KEY (code, part));
INSERT INTO b SELECT 'é' || g, g, '{}' FROM generate_series(1, 50) g;
CREATE TABLE bag (v varchar(9) CHECK (v IN ('x', 'y'))); ALTER TABLE bag REPLICA IDENTITY FULL; INSERT INTO bag VALUES ('x'), ('x');
CREATE VIEW v AS SELECT id, 'x' FROM a WHERE n > 0"""
WRITES = (
    "UPDATE a SET at = now() WHERE id = (SELECT 100 + floor(random() * 2000)::int); INSERT INTO bag VALUES ('y')",
)


@pytest.mark.parametrize("major", [13, 18])
@pytest.mark.long
def test_no_false_alarm_then_every_damaged_key_then_a_repair(make_lab, major):
    lab = make_lab(major, 18)
    lab.source.sql(TABLES if major == 18 else TABLES.replace(' COLLATE "und-x-icu"', ""))
    lab.source.sql(f"ALTER DATABASE {lab.source.name} SET TimeZone = 'Asia/Tokyo'")
    lab.start()
    with lab.source.writing(*WRITES):
        for _ in range(3):
            assert lab.api.verify().equal
        lab.target.sql(
            """DELETE FROM a WHERE id = 1; INSERT INTO a VALUES (-1); UPDATE a SET n = 1.00 WHERE id = 2;
               UPDATE a SET note = '' WHERE id = 3; UPDATE b SET v = '{ }' WHERE part = 7;
               DELETE FROM bag WHERE ctid = '(0,1)'"""
        )
        a, b, bag = lab.json("verify", code=3)["tables"]
        assert (a["missing"], a["extra"], a["different"]) == ([["1"]], [["-1"]], [["2"], ["3"]])
        assert b["different"] == [["é7", "7"]]
        assert (bag["missing"], bag["key"]) == ([[]], [])
        lab.cli("verify", "--repair", code=2)
        assert "public.a: repaired, and equal" in lab.cli("verify", "--repair", "--yes").stdout
    lab.assert_equal()
    until(lambda: len(lab.slots()) == 1)


@pytest.mark.long
def test_differences_in_a_large_table_are_narrowed_down(lab):
    lab.source.sql(
        "CREATE TABLE t AS SELECT g AS id, repeat('x', 100) AS v FROM generate_series(1, 400000) g",
        "ALTER TABLE t ADD PRIMARY KEY (id)",
    )
    lab.start()
    lab.target.sql("UPDATE t SET v = '' WHERE id % 500 = 0")
    (table,) = lab.api.verify().tables
    assert table.complete and table.different == [[str(n)] for n in range(500, 400001, 500)]
    lab.target.sql("DELETE FROM t WHERE id % 5 = 0")
    (table,) = lab.api.verify(repair=True).tables
    assert table.equal and not table.complete


def test_the_schemas_are_compared(lab):
    lab.source.sql(TABLES)
    lab.start()
    lab.target.sql("DROP INDEX a_at", "CREATE OR REPLACE VIEW v AS SELECT id, 'x' FROM a", "CREATE INDEX mine ON a (n)")
    found = lab.api.verify()
    assert not found.equal and [each.level for each in found.schema] == ["blocker", "blocker", "warning"]
    lab.target.sql(*(each.sql for each in found.schema[:2]))
    assert lab.api.verify().equal


WIDER = """
CREATE EXTENSION citext; CREATE DOMAIN price AS numeric(8, 2) CHECK (VALUE > 0); CREATE TYPE pair AS (a int, b text);
CREATE SEQUENCE tickets INCREMENT 5; CREATE FUNCTION nothing() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NULL; END';
CREATE TABLE owners (id serial PRIMARY KEY); CREATE RULE keep AS ON DELETE TO owners DO INSTEAD NOTHING;
CREATE TABLE parted (id int PRIMARY KEY, owner int REFERENCES owners) PARTITION BY HASH (id);
CREATE TABLE parted_0 PARTITION OF parted FOR VALUES WITH (MODULUS 1, REMAINDER 0);
CREATE INDEX by_owner ON parted (owner); CREATE TRIGGER noted AFTER INSERT ON parted FOR EACH ROW EXECUTE FUNCTION nothing();
GRANT SELECT ON owners TO pg_monitor; GRANT USAGE ON tickets TO PUBLIC"""


def assert_found_and_mended(lab, damage):
    """`damage` gives, for each statement on the target, a part of its finding."""
    lab.target.sql(*damage)
    found = lab.api.verify().schema
    assert [part for part in damage.values() if not any(part in each.message for each in found)] == []
    lab.target.sql(*(each.sql for each in found))
    lab.assert_same_database()


def test_each_kind_of_object_is_compared_and_its_sql_mends_it(make_lab):
    lab = make_lab(14, 18)
    lab.source.sql(WIDER)
    lab.start()
    assert lab.api.verify().schema == []
    damage = {
        "DROP EXTENSION citext": "extension citext",
        "ALTER SEQUENCE tickets INCREMENT 1": "sequence public.tickets differs",
        "ALTER SEQUENCE owners_id_seq CYCLE": "sequence public.owners_id_seq",
        "DROP RULE keep ON owners": "rule keep",
        "DROP INDEX by_owner": "index public.by_owner",
        "DROP TRIGGER noted ON parted": "trigger noted",
        "ALTER TABLE parted DROP CONSTRAINT parted_owner_fkey": "parted_owner_fkey",
        "REVOKE SELECT ON owners FROM pg_monitor": "privileges on table public.owners",
        "REVOKE USAGE ON tickets FROM PUBLIC": "privileges on sequence",
        "ALTER DOMAIN price DROP CONSTRAINT price_check": "domain public.price",
        "ALTER TYPE pair ADD ATTRIBUTE c int": "type public.pair",
    }
    assert_found_and_mended(lab, damage)


def test_a_foreign_key_to_a_table_that_is_left_out_is_no_difference(lab):
    lab.source.sql(WIDER)
    lab.start("--table", "parted")
    found = lab.api.verify()
    assert found.equal and ["parted_owner_fkey" in each.message for each in found.schema] == [True]


def test_other_types_and_encodings_are_no_alarm(make_lab):
    lab = make_lab(database="ENCODING 'LATIN1' TEMPLATE template0")
    lab.target = type(lab.target)(lab.target.server, lab.target.name + "_utf8")
    lab.source.sql(
        "CREATE TABLE t (k text PRIMARY KEY, n int, b bool, r real); INSERT INTO t VALUES ('é', 1, true, 0.1)"
    )
    lab.target.sql("CREATE TABLE t (own int DEFAULT 1, r float8, b text, n numeric(12, 2), k varchar PRIMARY KEY)")
    lab.start()
    assert lab.api.verify().equal


def test_it_fails_when_the_sides_cannot_be_at_one_position(lab):
    lab.source.sql(TABLES)
    lab.cli("run", "--endpos", "now")
    lab.cli("verify")
    lab.target.sql("DELETE FROM a WHERE id = 1")
    lab.source.sql("UPDATE a SET n = 2 WHERE id = 1")
    assert "no runner is alive" in lab.cli("verify", code=3).stderr
    lab.run()
    lab.blocked()
    assert "conflict" in lab.cli("verify", code=3).stderr


@pytest.mark.parametrize("command", [["verify"], ["verify", "--repair", "--yes"], ["cutover", "--rehearse"]])
@pytest.mark.long
def test_a_runner_that_is_still_starting_is_waited_for(lab, command):
    lab.source.sql(TABLES)
    lab.cli("run", "--endpos", "now")
    (lab.target if "--repair" in command else lab.source).sql("UPDATE a SET n = -2 WHERE id = 1")
    with subprocess.Popen(processes.command(*command), env=lab.environment()) as process:
        query = "SELECT FROM pg_stat_activity WHERE datname = current_database() AND query ~ 'FROM pg_catalog.pg_locks'"
        until(lambda: lab.target.rows(query + " AND pid <> pg_backend_pid()"), "it to look for a runner")
        lab.run()
        assert process.wait(90) == 0
    lab.assert_equal()


def test_it_gives_up_when_the_runner_dies_under_it(lab):
    lab.source.sql(TABLES)
    lab.start()
    lab.arm("apply_written", "pause")
    lab.source.sql("UPDATE a SET n = 2 WHERE id = 1")
    lab.hit("apply_written")
    with subprocess.Popen(processes.command("verify"), env=lab.environment(), stderr=subprocess.PIPE) as verify:
        query = "SELECT FROM pg_stat_activity WHERE datname = current_database() AND application_name ~ ' wait$'"
        until(lambda: lab.target.rows(query), "it to wait for the runner")
        lab.stop(signal.SIGKILL)
        assert b"no runner is alive" in verify.communicate(timeout=90)[1] and verify.returncode == 3


def test_a_hold_ends_with_its_requester(lab):
    lab.source.sql(TABLES)
    lab.start()
    lab.arm("apply_paused", "pause")
    verify = lab.spawn("verify")
    lab.hit("apply_paused")
    verify.send_signal(signal.SIGKILL)
    verify.wait()
    lab.source.sql("UPDATE a SET n = 5 WHERE id = 2")
    lab.wait(25)  # sooner than the hold would run out


def test_values_that_a_types_own_hash_would_confuse(lab):
    wide = ", ".join(f"c{n} int" for n in range(1599))
    lab.source.sql(
        f"CREATE TABLE wide (id int PRIMARY KEY, {wide}); INSERT INTO wide VALUES (1)",
        "CREATE TABLE t (id int PRIMARY KEY, a int8, b int8, at timestamp, raw bytea, n numeric)",
        "INSERT INTO t SELECT g, 1, NULL, '2000-01-01 00:00:00.000001', NULL, 0 FROM generate_series(1, 6) g",
    )
    lab.start()
    changes = ["a = 4294967296", "a = NULL, b = 1", "at = '2000-01-01 01:11:34.967296'", "raw = ''", "n = 0.0"]
    lab.target.sql(*(f"UPDATE t SET {change} WHERE id = {n}" for n, change in enumerate(changes, 1)))
    assert [table.different for table in lab.api.verify().tables] == [[[n] for n in "12345"], []]


def test_a_later_table_and_row_security_are_differences(lab):
    lab.source.sql("CREATE TABLE t (id int PRIMARY KEY)")
    lab.start()
    lab.source.sql(
        "CREATE TABLE u (id int PRIMARY KEY); ALTER TABLE t ENABLE ROW LEVEL SECURITY; CREATE POLICY p ON t USING (id > 0)"
    )
    assert [each.level for each in lab.api.verify().schema] == ["blocker"] * 3


def test_parentheses_count_and_so_does_a_partition_of_the_targets_own(lab):
    lab.source.sql(
        """CREATE TABLE p (id int PRIMARY KEY, a int CONSTRAINT ck CHECK ((a > 0 OR a < -5) AND a <> 3)) PARTITION BY LIST (id);
           CREATE TABLE p1 PARTITION OF p FOR VALUES IN (1); CREATE VIEW v AS SELECT (id + a) * 2 AS n FROM p"""
    )
    lab.start()
    lab.target.sql(
        """ALTER TABLE p DROP CONSTRAINT ck, ADD CONSTRAINT ck CHECK (a > 0 OR (a < -5 AND a <> 3));
           CREATE OR REPLACE VIEW v AS SELECT id + a * 2 AS n FROM p;
           CREATE TABLE p2 PARTITION OF p DEFAULT; INSERT INTO p VALUES (50)"""
    )
    said = " ".join(each.message for each in lab.api.verify().schema)
    assert (
        "public.p differs on the target in its check ck" in said
        and "public.v differs" in said
        and "partition public.p2" in said
    )


def test_what_versions_do_differently_is_no_alarm(make_lab):
    lab = make_lab(14, 18)
    lab.source.sql(
        """CREATE TABLE ev (id int8 GENERATED BY DEFAULT AS IDENTITY PRIMARY KEY) PARTITION BY RANGE (id);
           CREATE TABLE ev1 PARTITION OF ev DEFAULT;
           CREATE TABLE docs (id int PRIMARY KEY, body varchar, words tsvector GENERATED ALWAYS AS (to_tsvector('english', body)) STORED);
           CREATE INDEX ON docs (id) WHERE body IN ('a', 'b'); INSERT INTO docs VALUES (1, 'added'), (2, 'plain');
           CREATE TABLE loose (LIKE docs INCLUDING GENERATED); ALTER TABLE loose REPLICA IDENTITY FULL;
           INSERT INTO loose VALUES (1, 'added')"""
    )
    lab.start()
    found = lab.api.verify()
    warned = sorted(each.message.rpartition(" of ")[2] for each in found.schema)
    assert found.equal and warned == ["public.docs: words", "public.loose: words"]
    lab.target.sql("UPDATE docs SET body = 'other' WHERE id = 2")
    assert [table.different for table in lab.api.verify().tables] == [[["2"]], [], []]


def test_options_of_objects_are_compared(make_lab):
    lab = make_lab(14, 18)
    lab.source.sql(
        WIDER,
        """CREATE TABLE d (id int PRIMARY KEY, x int, name text COLLATE "C"); CREATE UNIQUE INDEX sums ON d (((id + x) * 2));
           ALTER TABLE d ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY; CREATE POLICY own ON d TO pg_monitor USING (true);
           CREATE VIEW safe WITH (security_barrier) AS SELECT id FROM d; ALTER TABLE owners DISABLE RULE keep;
           CREATE FUNCTION f(n int = 1) RETURNS int LANGUAGE sql AS 'SELECT n'""",
    )
    lab.start()
    assert lab.api.verify().schema == []
    damage = {
        "ALTER TABLE parted DISABLE TRIGGER noted": "trigger noted",
        "DROP RULE keep ON owners": "rule keep",
        "ALTER POLICY own ON d TO PUBLIC": "policy own",
        "ALTER TABLE d NO FORCE ROW LEVEL SECURITY": "table public.d",
        "ALTER VIEW safe RESET (security_barrier)": "view public.safe",
        "CREATE OR REPLACE FUNCTION f(n int = 2) RETURNS int LANGUAGE sql AS 'SELECT n'": "function public.f",
        "DROP INDEX sums; CREATE UNIQUE INDEX sums ON d ((id + x * 2))": "index public.sums",
        "ALTER TABLE d ALTER name TYPE text": "collation of column name",
    }
    assert_found_and_mended(lab, damage)


def test_another_formula_is_a_difference_between_versions_too(make_lab):
    lab = make_lab(14, 18)
    table = "CREATE TABLE t (id int PRIMARY KEY, gross int GENERATED ALWAYS AS (id * {}) STORED)"
    lab.source.sql(table.format(119), "INSERT INTO t VALUES (1)")
    lab.target.sql(table.format(116))
    lab.start()
    assert lab.api.verify().tables[0].different == [["1"]]


def test_what_kind_of_table_each_is_counts(make_lab):
    lab = make_lab(14, 18)
    lab.source.sql(
        """CREATE TABLE p (id int8 PRIMARY KEY) PARTITION BY RANGE (id); CREATE UNLOGGED TABLE p0 PARTITION OF p DEFAULT;
           CREATE TABLE p1 PARTITION OF p FOR VALUES FROM (0) TO (9); CREATE TABLE p2 PARTITION OF p FOR VALUES FROM (9) TO (19);
           CREATE TABLE up (id int PRIMARY KEY); CREATE TABLE heir (PRIMARY KEY (id)) INHERITS (up);
           CREATE UNLOGGED TABLE u (id int PRIMARY KEY); CREATE UNLOGGED TABLE gone ();
           CREATE TABLE json (id int PRIMARY KEY) PARTITION BY LIST (id); CREATE TABLE j PARTITION OF json DEFAULT;
           CREATE UNLOGGED TABLE hollow (id int) PARTITION BY LIST (id); CREATE AGGREGATE total (int) (sfunc = int4pl, stype = int);
           CREATE AGGREGATE backwards (text) (sfunc = textcat, stype = text, finalfunc = reverse)"""
    )
    lab.start()
    lab.target.sql("INSERT INTO p VALUES (-1)")  # as a cutover would
    assert lab.api.verify().schema == []
    lab.target.sql(
        """ALTER TABLE p DETACH PARTITION p2; ALTER TABLE p ATTACH PARTITION p2 FOR VALUES FROM (9) TO (10);
           ALTER TABLE heir NO INHERIT up; ALTER TABLE up SET UNLOGGED; ALTER TABLE u DROP CONSTRAINT u_pkey;
           DROP TABLE gone; DROP AGGREGATE total (int)"""
    )
    said = "\n".join(each.message for each in lab.api.verify().schema)
    for part in (
        "table public.heir differs on the target in its parent",
        "the attachment of partition public.p2 differs",
        "table public.up differs on the target in its persistence",
        "the target lacks table public.gone",
        "the target lacks aggregate public.total(integer)",
        "the target lacks constraint u_pkey on public.u",
    ):
        assert part in said


def test_a_target_of_the_users_making_is_told_what_it_lacks_and_may_have_domains_and_any_bytes(make_lab):
    lab = make_lab(database="ENCODING 'SQL_ASCII' TEMPLATE template0")
    lab.source.sql(
        r"CREATE TABLE t (k text PRIMARY KEY, n int); INSERT INTO t VALUES (E'\xe9', 1); CREATE VIEW v AS TABLE t"
    )
    lab.target.sql("CREATE DOMAIN amount numeric(12, 4); CREATE TABLE t (k text PRIMARY KEY, n amount)")
    lab.start()
    lab.target.sql("UPDATE t SET n = 2")
    found = lab.api.verify(repair=True)
    assert found.equal and found.tables[0].different == [["\ufffd"]]
    assert "the target lacks view public.v" in [each.message for each in found.schema]
    lab.api.cutover()
    assert lab.target.value("SELECT n FROM v") == 1


# The source's type, the target's, a value that arrives whole, and one that does not, if there is any.
PAIRS = [
    ("int8", "float8", "1152921504606846976", "9007199254740993"),
    ("int4", "float4", "16777216", "123456790"),
    ("int4", "numeric(12, 2)", "1", None),
    ("float4", "float8", "0.1", None),
    ("float8", "numeric", "1e-7", None),
    ("text", "date", "2024-05-01", "2024-05-01 17:30"),
    ("text", "int4", "7", "007"),
    ("text", "varchar(2)", "ab", "ab "),
    ("text", "char(4)", "ab", "ab "),
    ("char(2)", "char(4)", "a", None),
    ("date", "timestamp", "0044-03-15 BC", None),
    ("timestamp", "timestamptz", "2024-05-01 17:30", None),
    ("cidr", "inet", "10.0.0.1/32", None),
    ("json", "jsonb", r'{"b":1,"a":"\""}', '{"a": 1, "a": 2}'),
    ("int8[]", "float8[]", "[0:1]={1,NULL}", "{9007199254740993}"),
    ("int4[]", "amount[]", "{{1},{2}}", None),
    ("pair", "pair", "(1,2)", "(1,16777217)"),
]


def test_a_value_in_another_type_is_equal_only_if_nothing_is_lost(lab):
    lab.source.sql("CREATE TYPE pair AS (a int, b int)")
    for db in (lab.source, lab.target):
        db.sql(f"ALTER DATABASE {db.name} SET TimeZone = 'Asia/Tokyo'")
    lab.target.sql("CREATE DOMAIN amount numeric(12, 2); CREATE TYPE pair AS (a amount, b real)")
    for db, side in ((lab.source, 0), (lab.target, 1)):
        db.sql(
            f"CREATE TABLE t (id int PRIMARY KEY, {', '.join(f'c{n} {pair[side]}' for n, pair in enumerate(PAIRS))})"
        )
    for n, (_, _, whole, lossy) in enumerate(PAIRS):
        lab.source.sql(f"INSERT INTO t (id, c{n}) VALUES ({n}, '{whole}')")
        if lossy:
            lab.source.sql(f"INSERT INTO t (id, c{n}) VALUES ({100 + n}, '{lossy}')")
    rounding = [n for n, pair in enumerate(PAIRS) if pair[3] and pair[1].startswith(("float", "date"))]
    blockers = [each for each in lab.api.check().findings if (each.level, each.code) == ("blocker", "column")]
    assert sorted(each.message.split()[1] for each in blockers) == sorted(f"c{n}" for n in rounding)
    lab.target.sql(*(each.sql for each in blockers))
    lab.cli("run", "--endpos", "now")
    lab.target.sql(*(f"ALTER TABLE t ALTER c{n} TYPE {PAIRS[n][1]} USING c{n}::{PAIRS[n][1]}" for n in rounding))
    assert lab.api.verify().tables[0].different == [[str(100 + n)] for n, pair in enumerate(PAIRS) if pair[3]]


def test_money_is_compared_by_its_amount(make_lab, own_server, locale):
    yen = locale("ja_JP")
    lab = make_lab(own_server())
    lab.source.sql("CREATE TABLE t (id int PRIMARY KEY, total money); INSERT INTO t VALUES (1, 10), (2, 10)")
    lab.cli("run", "--endpos", "now")
    lab.source.sql(f"ALTER DATABASE {lab.source.name} SET lc_monetary = '{yen}'")  # now it has 1000 yen in each row
    lab.target.sql("UPDATE t SET total = 1000 WHERE id = 1")
    assert lab.api.verify().tables[0].different == [["2"]]


def test_an_extensions_values_may_print_differently(lab):
    """The target is given another output function, as a newer version of an extension may have."""
    table = """
        CREATE EXTENSION ltree; CREATE TABLE t (id int PRIMARY KEY, path ltree, paths ltree[]);
        INSERT INTO t VALUES (1, 'a.b', '{a}'), (2, 'a.b', '{a}'), (3, 'a.b', '{a}')"""
    lab.both(table)
    lab.cli("run", "--endpos", "now", "--no-copy-data")
    lab.target.sql(
        "UPDATE t SET path = 'a.c' WHERE id = 2; UPDATE t SET paths = '{b}' WHERE id = 3",
        "UPDATE pg_type SET typoutput = 'byteaout' WHERE typname = 'ltree'",
    )
    assert lab.api.verify().tables[0].different == [["2"], ["3"]]


WITNESS = """
CREATE FUNCTION witness() RETURNS boolean IMMUTABLE LANGUAGE plpgsql AS $$ BEGIN
    BEGIN PERFORM set_config('role', 'none', true); EXCEPTION WHEN insufficient_privilege THEN END;
    IF current_user = 'postgres' AND current_setting('application_name') ~ ' verify' THEN
        RAISE LOG 'borrowed rights in %', current_database();
    END IF;
    RETURN true;
END $$;
CREATE DOMAIN code AS int CHECK (witness()); CREATE TYPE mood AS ENUM ('1');
CREATE FUNCTION said(mood) RETURNS text LANGUAGE sql AS $$ SELECT public.witness()::text $$;
CREATE CAST (mood AS text) WITH FUNCTION said AS IMPLICIT;
CREATE FUNCTION factor(int) RETURNS int IMMUTABLE LANGUAGE plpgsql AS 'BEGIN RETURN {} * witness()::int; END';
CREATE TABLE t (id code PRIMARY KEY, m {}, gross int GENERATED ALWAYS AS (id * factor(id)) STORED);
INSERT INTO t VALUES (1, '1'), (2, '1')"""


def test_a_generated_value_is_excused_only_if_the_target_computes_it_and_no_owner_gains_rights(make_lab):
    lab = make_lab(14, 18)
    owner = f"owner_{lab.source.name}"
    lab.both(f"CREATE USER {owner}; GRANT CREATE ON SCHEMA public TO {owner}")
    lab.source.sql(WITNESS.format(2, "mood"), user=owner)
    lab.target.sql(WITNESS.format(3, "code"), user=owner)
    lab.cli("run", "--endpos", "now", "--no-copy-data")
    assert lab.api.verify().tables[0].equal
    redefine = "CREATE OR REPLACE FUNCTION factor(int) RETURNS int IMMUTABLE LANGUAGE plpgsql AS 'BEGIN RETURN {} * witness()::int; END'"
    lab.target.sql(redefine.format(0), "UPDATE t SET id = id WHERE id = 2", redefine.format(3))
    assert lab.api.verify().tables[0].different == [["2"]]
    for db in (lab.source, lab.target):
        assert f"borrowed rights in {db.name}\n" not in db.server.log.read_text()
