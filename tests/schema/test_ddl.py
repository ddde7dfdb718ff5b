"""--follow-ddl, beyond the cases in ddl/."""

import re

import psycopg
import pytest
import sqlalchemy as sa
from alembic.migration import MigrationContext
from alembic.operations import Operations
from lab import codes, until
from schema.test_schema import as_plain_role

pytestmark = pytest.mark.long

TABLE = "CREATE TABLE t (id int PRIMARY KEY, a int, b text); INSERT INTO t VALUES (1, 1, 'x')"


def assert_same(lab):
    lab.wait(180)
    lab.assert_same_database()
    assert lab.target.digests().keys() == lab.source.digests().keys()
    assert lab.problems() == ""


@pytest.mark.long
def test_a_long_series_of_changes(lab):
    lab.source.sql(
        TABLE,
        "CREATE TABLE p (id int PRIMARY KEY, v text) PARTITION BY RANGE (id); CREATE TABLE p1 PARTITION OF p FOR VALUES FROM (0) TO (10)",
        "INSERT INTO p VALUES (1, 'a'); CREATE VIEW seen AS SELECT a FROM t",
    )
    lab.start("--follow-ddl")
    for step in (
        "CREATE SCHEMA s; CREATE TYPE s.e AS ENUM ('a'); CREATE DOMAIN s.d AS int CHECK (VALUE > 0); ALTER TABLE t ADD e s.e[], ADD d s.d",
        "ALTER TABLE t ADD n serial, ADD i int GENERATED ALWAYS AS IDENTITY, ADD g int GENERATED ALWAYS AS (id * 2) STORED",
        "DROP VIEW seen; ALTER TABLE t ALTER a TYPE bigint, ALTER b TYPE varchar(9), ALTER b SET NOT NULL",
        "DROP DOMAIN s.d CASCADE; ALTER TYPE s.e RENAME TO f; UPDATE t SET e = '{a}'",
        "ALTER TABLE t SET SCHEMA s; ALTER SCHEMA s RENAME TO z; UPDATE z.t SET a = 2",
        "ALTER TABLE p ADD w int DEFAULT 7; ALTER TABLE p RENAME v TO u; CREATE INDEX ON p (w); INSERT INTO p VALUES (2)",
        "CREATE TABLE p2 (LIKE p INCLUDING ALL); INSERT INTO p2 VALUES (11)",
        "ALTER TABLE p ATTACH PARTITION p2 FOR VALUES FROM (10) TO (20); ALTER TABLE p DETACH PARTITION p1; UPDATE p SET w = 1",
        "CREATE TABLE k (id int PRIMARY KEY); INSERT INTO k VALUES (2); ALTER TABLE z.t ADD FOREIGN KEY (a) REFERENCES k",
        "CREATE INDEX ta ON z.t (a); ALTER INDEX z.ta RENAME TO tb; ALTER TABLE z.t RENAME CONSTRAINT t_pkey TO pk",
        "DROP INDEX z.tb; DROP TABLE k, p1 CASCADE; ALTER TABLE z.t DROP b, ADD b text DEFAULT 'new'",
    ):
        lab.source.sql(step)
        lab.assert_equal()
    assert_same(lab)
    lab.api.drop()
    assert lab.source.value("SELECT count(*) FROM pg_event_trigger") == 0


RECIPES = {
    "a key's column is swapped": """ALTER TABLE s ADD id2 bigint; ALTER TABLE s ALTER id2 SET DEFAULT nextval('s_id_seq');
        ALTER SEQUENCE s_id_seq OWNED BY s.id2; ALTER TABLE s DROP id; ALTER TABLE s RENAME id2 TO id; ALTER TABLE s ADD PRIMARY KEY (id)""",
    "a referenced index becomes a key": "ALTER TABLE t ADD CONSTRAINT key UNIQUE USING INDEX ta",
    "a domain's default is overridden": "CREATE DOMAIN d AS int DEFAULT 5; ALTER TABLE t ADD y d DEFAULT NULL",
    "an expression changes with its type": "ALTER TABLE t ALTER g TYPE bigint, ALTER g SET EXPRESSION AS (id * 3)",
    "a check is replaced in a retype": """ALTER TABLE t DROP CONSTRAINT ck, ALTER b TYPE varchar(20), ADD CONSTRAINT ck CHECK (length(b) < 9);
        UPDATE t SET b = 'longer'""",
    "a new label is renamed": "ALTER TYPE e ADD VALUE 'x'; ALTER TYPE e RENAME VALUE 'x' TO 'y'",
    "a root and its partition get a default": "ALTER TABLE p ALTER v SET DEFAULT 'b'",
    "only the root gets one": "ALTER TABLE ONLY p ALTER v SET DEFAULT 'c'",
    "the last partition goes": "DROP TABLE p1",
    "and then its root": "DROP TABLE p",
    "a foreign key becomes deferrable": "ALTER TABLE s ALTER CONSTRAINT s_a_fkey DEFERRABLE INITIALLY DEFERRED",
    "a unique column is dropped and added again": "ALTER TABLE t DROP u, ADD u text UNIQUE",
    "a column goes with its generated one": "ALTER TABLE t ADD x int, ADD gx int GENERATED ALWAYS AS (x) STORED; ALTER TABLE t DROP gx, DROP x",
    "a referenced key is replaced": """ALTER TABLE t DROP CONSTRAINT key CASCADE; ALTER TABLE t ADD UNIQUE (a) INCLUDE (b);
        ALTER TABLE s ADD FOREIGN KEY (a) REFERENCES t (a) DEFERRABLE INITIALLY DEFERRED""",
    "a foreign key is no longer enforced": "ALTER TABLE s ALTER CONSTRAINT s_a_fkey NOT ENFORCED",
    "a sequence moves with its table": "CREATE SCHEMA m; ALTER TABLE s SET SCHEMA m; ALTER SEQUENCE m.s_id_seq RENAME TO moved",
    "a partitioned table has no partition yet": "CREATE TABLE hollow (id int PRIMARY KEY) PARTITION BY LIST (id)",
    "a table becomes a partition of a new one": """ALTER TABLE hollow RENAME TO other; ALTER TABLE plain RENAME TO plain_old;
        CREATE TABLE plain (LIKE plain_old INCLUDING ALL) PARTITION BY RANGE (id); ALTER TABLE plain ATTACH PARTITION plain_old DEFAULT""",
    "a default uses a new table's sequence": "CREATE TABLE n (id serial PRIMARY KEY); ALTER TABLE t ALTER a SET DEFAULT nextval('n_id_seq')",
}


@pytest.mark.long
def test_recipes_of_migrations(lab):
    lab.source.sql(
        TABLE,
        """ALTER TABLE t ADD g int GENERATED ALWAYS AS (id * 2) STORED, ADD CONSTRAINT ck CHECK (length(b) < 2);
           CREATE UNIQUE INDEX ta ON t (a); CREATE TABLE s (id serial PRIMARY KEY, a int REFERENCES t (a));
           CREATE TYPE e AS ENUM ('a'); CREATE TABLE p (id int PRIMARY KEY, v text DEFAULT 'a') PARTITION BY LIST (id);
           CREATE TABLE p1 PARTITION OF p DEFAULT; ALTER TABLE t ADD u text UNIQUE;
           CREATE TABLE plain (id int PRIMARY KEY); INSERT INTO plain VALUES (1)""",
    )
    lab.start("--follow-ddl")
    for recipe, statements in RECIPES.items():
        print(recipe)
        lab.source.sql(statements)
        lab.assert_equal()
    assert_same(lab)
    assert "created and copied again" not in lab.log


def test_a_column_brings_the_types_that_its_type_is_made_of(make_lab):
    lab = make_lab(14, 18)
    lab.source.sql(TABLE)
    lab.start("--follow-ddl", "--table", "t", "--table", "t*")
    lab.source.sql(
        """CREATE TYPE e AS ENUM ('a'); CREATE DOMAIN es AS e[]; CREATE DOMAIN word AS text COLLATE "POSIX";
           CREATE TYPE span AS RANGE (subtype = float8, subtype_diff = float8mi);
           CREATE TYPE whole AS (x es, y text COLLATE "C", z span, w word); ALTER TABLE t ADD c whole;
           UPDATE t SET c = ('{a}', 'y', '[1,2)', 'w')""",
        "CREATE SEQUENCE s; CREATE TABLE t2 (id int PRIMARY KEY DEFAULT nextval('s')); ALTER SEQUENCE s OWNED BY t2.id",
    )
    assert_same(lab)
    facts = "SELECT collation for ((c).y), collation for ((c).w), pg_get_serial_sequence('t2', 'id') FROM t"
    assert lab.target.rows(facts) == [('"C"', '"POSIX"', "public.s")]


@pytest.mark.parametrize("selection", [("--table", "a.p"), ("--schema", "a")])
def test_what_is_selected_stays_so_under_a_new_name(lab, selection):
    lab.source.sql(
        """CREATE SCHEMA a; CREATE TABLE a.p (id int PRIMARY KEY) PARTITION BY LIST (id);
           CREATE TABLE a.p1 PARTITION OF a.p FOR VALUES IN (1)"""
    )
    lab.start("--follow-ddl", *selection)
    lab.source.sql(
        "ALTER TABLE a.p RENAME TO q; ALTER SCHEMA a RENAME TO b",
        "CREATE TABLE b.p2 PARTITION OF b.q FOR VALUES IN (2); INSERT INTO b.q VALUES (1), (2)",
    )
    assert_same(lab)


@pytest.mark.parametrize(
    "first", ["ALTER INDEX ta RENAME TO tb", "SET TRANSACTION ISOLATION LEVEL SERIALIZABLE; SELECT"]
)
def test_a_change_does_not_undo_one_that_overlaps_it(lab, first):
    lab.source.sql(TABLE, "CREATE INDEX ta ON t (a)")
    lab.start("--follow-ddl")
    with lab.source.holding(first) as session:
        lab.source.sql("ALTER TABLE t ADD n int", "UPDATE t SET n = 7")
        session.execute("ALTER TABLE t ADD m int")
    assert_same(lab)


def test_renaming_an_index_still_waits_for_no_table(lab):
    lab.source.sql(TABLE, "CREATE INDEX ta ON t (a); CREATE TABLE u (id int PRIMARY KEY)")
    lab.start("--follow-ddl")
    with lab.source.holding("LOCK TABLE t"):
        lab.source.sql("SET lock_timeout = '1s'; ALTER INDEX ta RENAME TO tb; ALTER INDEX t_pkey RENAME TO pk")
        lab.source.sql("ALTER TABLE u ADD CONSTRAINT ta UNIQUE (id)")
    assert_same(lab)


def test_a_drop_takes_nothing_along_that_only_the_target_has(lab):
    lab.source.sql(
        TABLE, "CREATE TABLE p (id int PRIMARY KEY) PARTITION BY LIST (id); CREATE TABLE p1 PARTITION OF p DEFAULT"
    )
    lab.start("--follow-ddl")
    for own, change, name, way_on in (
        ("CREATE MATERIALIZED VIEW m AS SELECT b FROM t", "ALTER TABLE t DROP b", "public.m", "DROP MATERIALIZED VIEW m"),
        ("CREATE TABLE notes (id int REFERENCES t)", "ALTER TABLE t DROP CONSTRAINT t_pkey, ADD PRIMARY KEY (id, a)",
         "notes_id_fkey", "DROP TABLE notes"),
        ("ALTER TABLE t ADD g int GENERATED ALWAYS AS (a) STORED", "ALTER TABLE t DROP a, ADD PRIMARY KEY (id)", "column g",
         "ALTER TABLE t DROP g"),
        ("CREATE TABLE old PARTITION OF p FOR VALUES IN (0)", "DROP TABLE p", "public.old", "DROP TABLE old"),
    ):  # fmt: skip
        lab.target.sql(own)
        lab.source.sql(change)
        assert name in lab.blocked().message
        lab.target.sql(way_on)
        assert_same(lab)


def test_a_partition_that_pgsub_has_added_does_not_make_a_users_table_its_own(lab):
    lab.both(
        """CREATE TABLE p (id int PRIMARY KEY, v text) PARTITION BY LIST (id); CREATE TABLE p1 PARTITION OF p FOR VALUES IN (1);
           CREATE VIEW v AS SELECT 1"""
    )
    lab.start("--follow-ddl")
    lab.source.sql("CREATE TABLE p2 PARTITION OF p DEFAULT; INSERT INTO p VALUES (1, 'kept')")
    lab.wait()
    lab.source.sql("ALTER TABLE p DROP v", "DROP TABLE p; DROP VIEW v")
    lab.wait()
    assert (
        lab.target.rows("SELECT *, to_regclass('v') FROM p") == [(1, "kept", None)]
        and "kept on the target" in lab.problems()
    )


def test_the_name_of_something_kept_is_used_again(lab):
    lab.both("CREATE TABLE t (id int PRIMARY KEY, a int); CREATE TABLE u (id int PRIMARY KEY)")
    lab.source.sql("INSERT INTO u VALUES (1)")
    lab.start("--follow-ddl")
    lab.source.sql(
        "ALTER TABLE t ADD a2 bigint; ALTER TABLE t DROP a; ALTER TABLE t RENAME a2 TO a",
        "DROP TABLE u; CREATE TABLE u (id int PRIMARY KEY); INSERT INTO u VALUES (7)",
    )
    assert "has kept a dropped one" in lab.blocked().message
    lab.target.sql("DROP TABLE u")
    assert_same(lab)


def test_an_index_that_was_rebuilt_concurrently_is_dropped(make_lab):
    lab = make_lab(14, 18)
    lab.source.sql(TABLE, "CREATE UNIQUE INDEX tb ON t (b)")
    lab.cli("run", "--follow-ddl", "--endpos", "now")
    lab.source.sql("REINDEX INDEX CONCURRENTLY tb", "DROP INDEX tb", "INSERT INTO t VALUES (2, 2, 'x')")
    lab.start()
    assert_same(lab)


def test_a_virtual_column_that_fails_the_applications_updates_is_reported(lab):
    lab.source.sql(TABLE, "ALTER TABLE t REPLICA IDENTITY FULL")
    lab.start("--follow-ddl")
    lab.source.sql("ALTER TABLE t ADD h int GENERATED ALWAYS AS (a * 2)")
    assert "virtual generated column h" in lab.problems()


def test_a_table_with_no_identity_waits_unpublished(lab):
    lab.source.sql(TABLE)
    lab.start("--follow-ddl")
    lab.source.sql("CREATE TABLE bare AS SELECT 1 AS id")
    until(lambda: "public.bare has no replica identity" in lab.problems())
    lab.source.sql("UPDATE bare SET id = 2", "ALTER TABLE bare ADD PRIMARY KEY (id)")
    assert_same(lab)


def test_a_table_that_was_added_by_hand_is_followed_from_then_on(lab):
    lab.source.sql(TABLE, "CREATE TABLE u (id int PRIMARY KEY); INSERT INTO u VALUES (1)")
    lab.cli("run", "--follow-ddl", "--table", "t", "--endpos", "now")
    lab.source.sql("ALTER TABLE u ADD a int", "ALTER TABLE u RENAME a TO b")
    lab.api.add("u")
    lab.source.sql("ALTER TABLE u ADD a int DEFAULT 3", "ALTER TABLE u RENAME TO v", "INSERT INTO v VALUES (2)")
    lab.start()
    assert_same(lab)


def test_a_users_table_loses_nothing_and_it_is_reported(lab):
    lab.both("CREATE TABLE t (id int PRIMARY KEY, a int); CREATE TABLE u (id int PRIMARY KEY)")
    lab.source.sql("INSERT INTO t VALUES (1, 1)")
    lab.start("--follow-ddl")
    lab.source.sql("ALTER TABLE t DROP a; DROP TABLE u; INSERT INTO t VALUES (2)")
    lab.wait()
    assert lab.target.rows("SELECT id, a FROM t ORDER BY 1") == [(1, 1), (2, None)]
    fixes = re.findall("(?:ALTER|DROP) TABLE.*?;", lab.problems())
    assert len(fixes) == 2
    lab.target.sql(*fixes)
    assert_same(lab)


@pytest.mark.parametrize("administrator", [False, True])
def test_a_role_that_cannot_create_event_triggers(lab, administrator):
    as_plain_role(lab, role := f"follower{int(administrator)}")
    lab.source.sql(TABLE, user=role)
    script = lab.cli("check", "--follow-ddl", "--sql").stdout
    if administrator:
        lab.source.psql(script)
    lab.start("--follow-ddl")
    lab.source.sql("ALTER TABLE t ADD c int; INSERT INTO t VALUES (2)", user=role)
    assert_same(lab)
    if administrator:
        with pytest.raises(psycopg.errors.InsufficientPrivilege):
            lab.source.sql("INSERT INTO pgsub_ddl_default.changes (description) VALUES ('{}')", user=role)
        assert "DROP SCHEMA IF EXISTS pgsub_ddl_default" in lab.cli("drop", "--yes").stderr


@pytest.mark.parametrize("major", [14, 18])
def test_event_triggers_that_come_after_the_first_run(make_lab, major):
    lab = make_lab(major)
    as_plain_role(lab, role := f"late{major}")
    lab.source.sql(TABLE, user=role)
    lab.start("--follow-ddl")
    lab.source.sql("ALTER TABLE t ADD c int; INSERT INTO t VALUES (2)", user=role)
    lab.wait()
    with lab.source.holding("INSERT INTO t VALUES (3)"):  # which the triggers' publication could not decode
        lab.source.psql(lab.cli("check", "--sql").stdout)
        lab.wait()
        lab.stop()
        lab.start()
        assert "followed through event triggers" not in lab.log
    until(lambda: "followed through event triggers" in lab.log)
    lab.source.sql("ALTER TABLE t ADD d float8 DEFAULT random(); CREATE TABLE u (id int PRIMARY KEY)", user=role)
    assert_same(lab)


def test_a_failing_recorder_fails_no_ddl_and_the_comparison_backs_it_up(lab):
    lab.source.sql(TABLE)
    lab.start("--follow-ddl")
    lab.source.sql(
        "ALTER TABLE pgsub_ddl_default.changes ADD CHECK (false) NOT VALID",
        "ALTER TABLE t ADD r float8 DEFAULT random()",
    )
    assert_same(lab)


@pytest.mark.long
def test_alembic_migrates_a_live_source(lab):
    lab.source.sql("CREATE TABLE visits (id serial PRIMARY KEY)")
    lab.start("--follow-ddl")
    plan = sa.Enum("free", "paid", name="plan")
    migrations = [
        lambda op: op.create_table(
            "users", sa.Column("id", sa.Integer, primary_key=True), sa.Column("name", sa.String(20))
        ),
        lambda op: op.execute("INSERT INTO users (name) SELECT 'user' || g FROM generate_series(1, 100) g"),
        lambda op: (
            plan.create(op.get_bind()),
            op.add_column("users", sa.Column("plan", plan, server_default="free", nullable=False)),
        ),
        lambda op: op.add_column(
            "visits", sa.Column("user_id", sa.Integer, sa.ForeignKey("users.id"), server_default="1")
        ),
        lambda op: op.create_index("visits_user", "visits", ["user_id"]),
        lambda op: op.alter_column("users", "name", new_column_name="login", type_=sa.Text, nullable=False),
        lambda op: op.create_unique_constraint("users_login", "users", ["login"]),
        lambda op: op.alter_column("visits", "id", type_=sa.BigInteger),
        lambda op: (op.rename_table("users", "accounts"), op.drop_column("accounts", "plan"), plan.drop(op.get_bind())),
    ]
    engine = sa.create_engine("postgresql+psycopg://", creator=lambda: psycopg.connect(lab.source.conninfo))
    with lab.source.writing("INSERT INTO visits DEFAULT VALUES"):
        for migration in migrations:
            with engine.begin() as conn:
                migration(Operations(MigrationContext.configure(conn)))
            lab.wait()
        assert lab.api.verify().equal
    engine.dispose()
    assert_same(lab)


@pytest.mark.parametrize("user_made", [False, True])
def test_a_view_that_the_source_has_had_does_not_stop_a_drop(lab, user_made):
    (lab.both if user_made else lab.source.sql)(
        """CREATE TABLE t (id int PRIMARY KEY, a int NOT NULL, b int NOT NULL, c int NOT NULL);
           CREATE VIEW va AS SELECT a FROM t; CREATE VIEW vb AS SELECT b FROM t; CREATE VIEW vc AS SELECT c FROM t"""
    )
    lab.start("--follow-ddl")
    lab.stop()
    lab.source.sql(
        "DROP VIEW va",
        "ALTER TABLE t DROP a",
        "ALTER VIEW vb RENAME TO old; CREATE TABLE vb (id int PRIMARY KEY)",
        "ALTER TABLE t DROP b CASCADE",
        "CREATE OR REPLACE VIEW vc AS SELECT 1 AS c",
        "ALTER TABLE t DROP c",
        "DROP VIEW vc",
    )
    lab.run()
    assert_same(lab)


def test_a_view_on_pgsubs_table_makes_way_for_a_retype_beside_a_users_table(lab):
    lab.both("CREATE TABLE mine (id int PRIMARY KEY)")
    lab.source.sql(TABLE, "CREATE VIEW v AS SELECT a FROM t")
    lab.start("--follow-ddl")
    lab.source.sql("DROP VIEW v; ALTER TABLE t ALTER a TYPE bigint")
    assert_same(lab)


def test_what_a_user_has_made_otherwise_or_beforehand(lab):
    parted = """CREATE TABLE p (id int NOT NULL) PARTITION BY LIST (id); CREATE TABLE p1 PARTITION OF p DEFAULT;
                ALTER TABLE p1 REPLICA IDENTITY FULL"""
    lab.source.sql(TABLE, parted)
    lab.target.sql(
        "CREATE TABLE t (id int PRIMARY KEY, a int, b text) PARTITION BY LIST (id); CREATE TABLE t0 PARTITION OF t DEFAULT",
        parted,
        "ALTER TABLE t OWNER TO pg_monitor; ALTER TABLE t0 OWNER TO pg_monitor",
    )
    lab.start("--follow-ddl")
    lab.target.sql("ALTER TABLE t ADD c int")
    lab.source.sql("ALTER TABLE t ADD c int DEFAULT 5", "CREATE INDEX ta ON t (a)")
    lab.target.sql(re.search("ALTER TABLE.*;", lab.blocked().hint)[0])
    lab.wait()
    assert lab.target.rows("SELECT c, to_regclass('ta')::text FROM t") == [(5, "ta")]
    lab.source.sql(
        "ALTER TABLE t ADD s serial",
        "ALTER TABLE ONLY p ADD PRIMARY KEY (id)",
        "CREATE UNIQUE INDEX pk ON p1 (id)",
        "ALTER TABLE p1 ADD PRIMARY KEY USING INDEX pk",
        "ALTER INDEX p_pkey ATTACH PARTITION pk",
    )
    lab.wait()
    assert lab.target.value("SELECT has_sequence_privilege('pg_monitor', pg_get_serial_sequence('t', 's'), 'USAGE')")
    keys = "SELECT indisprimary AND indisvalid FROM pg_index WHERE indrelid IN ('p'::regclass, 'p1'::regclass)"
    assert lab.target.column(keys) == [True, True]


def test_a_plain_role_follows_deferred_checks_and_the_foreign_keys_that_it_holds_back(lab):
    as_plain_role(lab, "holder")
    for db in (lab.source, lab.target):
        db.sql(
            "CREATE TABLE t (id int PRIMARY KEY, up int, place int UNIQUE DEFERRABLE INITIALLY DEFERRED)", user="holder"
        )
    lab.source.psql(lab.cli("check", "--follow-ddl", "--sql").stdout)
    lab.source.sql("INSERT INTO t VALUES (1, 1, 1), (2, 1, 2)")
    lab.start("--follow-ddl")
    lab.source.sql(
        "UPDATE t SET place = 3 - place; SET CONSTRAINTS ALL IMMEDIATE; ALTER TABLE t ALTER place SET NOT NULL",
        "ALTER TABLE t ADD CONSTRAINT f FOREIGN KEY (up) REFERENCES t",
        "ALTER TABLE t DROP CONSTRAINT f, ADD CONSTRAINT f FOREIGN KEY (up) REFERENCES t ON DELETE CASCADE",
        "ALTER TABLE t RENAME up TO parent",
        "ALTER TABLE t RENAME TO tree",
    )
    assert codes(lab.api.cutover().warnings) == ["open_sessions"]
    keys = "SELECT pg_get_constraintdef(oid) FROM pg_constraint WHERE contype = 'f'"
    assert lab.target.rows(keys) == lab.source.rows(keys)


def test_a_foreign_key_is_made_again_only_if_it_must_be(lab):
    lab.source.sql(TABLE, "CREATE TABLE c (id int PRIMARY KEY REFERENCES t); INSERT INTO c VALUES (1)")
    lab.start("--follow-ddl")
    key = lab.target.value(query := "SELECT oid FROM pg_constraint WHERE contype = 'f'")
    lab.source.sql("ALTER TABLE t ALTER a TYPE bigint")
    lab.wait()
    assert lab.target.value(query) == key
    lab.target.sql("CREATE VIEW in_the_way AS SELECT id FROM t")
    lab.source.sql("ALTER TABLE t ALTER id TYPE bigint")
    assert "view public.in_the_way" in lab.blocked().message
    lab.target.sql("DROP VIEW in_the_way")
    assert_same(lab)


def test_a_leaf_that_went_through_the_root_gets_its_own_rows_once_it_is_detached(lab):
    lab.both(
        "CREATE TABLE p (id int PRIMARY KEY) PARTITION BY LIST (id); CREATE TABLE p1 PARTITION OF p FOR VALUES IN (1)"
    )
    lab.source.sql("CREATE TABLE p2 PARTITION OF p FOR VALUES IN (2); INSERT INTO p VALUES (1), (2)")
    lab.target.sql("CREATE TABLE rest PARTITION OF p DEFAULT")
    lab.start("--follow-ddl")
    lab.source.sql("ALTER TABLE p DETACH PARTITION p1; INSERT INTO p1 VALUES (3)", "UPDATE p1 SET id = id + 10")
    lab.wait()
    assert (lab.target.column("TABLE p1 ORDER BY 1"), lab.target.column("TABLE p")) == ([11, 13], [2])
