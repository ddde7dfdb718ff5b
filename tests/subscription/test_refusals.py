"""What `run` refuses, before it changes anything."""

import pytest

TABLE = "CREATE TABLE t (id int PRIMARY KEY)"


def refused(lab, *flags, code=3):
    said = lab.cli("run", *flags, code=code).stderr
    assert lab.slots() == []
    assert lab.source.value("SELECT count(*) FROM pg_publication WHERE pubname LIKE 'pgsub%'") == 0
    assert lab.target.value("SELECT to_regnamespace('pgsub')") is None
    return said


@pytest.mark.parametrize(
    ("schema", "fix"),
    [
        ("CREATE TABLE t (a int)", "ALTER TABLE public.t REPLICA IDENTITY FULL;"),
        ("CREATE TABLE t (a int PRIMARY KEY DEFERRABLE)", "ALTER TABLE public.t REPLICA IDENTITY FULL;"),
        ("CREATE TABLE t (a int NOT NULL UNIQUE)", 'ALTER TABLE public.t REPLICA IDENTITY USING INDEX "t_a_key";'),
        (
            "CREATE TABLE p (a int) PARTITION BY LIST (a); ALTER TABLE p REPLICA IDENTITY FULL;"
            "CREATE TABLE t PARTITION OF p DEFAULT",
            "ALTER TABLE public.t REPLICA IDENTITY FULL;",
        ),
    ],
)
def test_no_replica_identity(lab, schema, fix):
    lab.source.sql(schema, "INSERT INTO t VALUES (1)")
    assert fix in refused(lab)
    lab.start("--set-replica-identity")
    lab.source.sql("UPDATE t SET a = 2")
    lab.assert_equal()


def test_partitions_of_a_published_root_differ_in_identity(lab):
    lab.source.sql(
        "CREATE TABLE p (a int NOT NULL, b int NOT NULL) PARTITION BY LIST (a)",
        "CREATE TABLE one PARTITION OF p (PRIMARY KEY (a)) FOR VALUES IN (1)",
        "CREATE TABLE other PARTITION OF p (PRIMARY KEY (b)) DEFAULT",
        "CREATE PUBLICATION roots FOR TABLE p WITH (publish_via_partition_root)",
    )
    assert "differ in replica identity" in refused(lab, "--publication", "roots")


def test_full_identity_with_a_virtual_column(lab):
    lab.source.sql("CREATE TABLE t (a int, b int GENERATED ALWAYS AS (a) VIRTUAL)")
    assert "virtual generated column b" in refused(lab, "--set-replica-identity")


@pytest.mark.parametrize(
    ("settings", "fix"),
    [
        ({"wal_level": "replica"}, "ALTER SYSTEM SET wal_level = logical;"),
        ({"max_replication_slots": 1}, "ALTER SYSTEM SET max_replication_slots"),
        ({"max_wal_senders": 1}, "ALTER SYSTEM SET max_wal_senders"),
        ({"synchronous_standby_names": "ANY 1 (a, *)", "synchronous_commit": "local"}, "List the real standbys"),
    ],
)
def test_server_settings(make_lab, own_server, settings, fix):
    lab = make_lab(own_server(**settings))
    lab.source.sql(TABLE)
    assert fix in refused(lab)


def test_same_database(lab):
    lab.source.sql(TABLE)
    assert "same database" in refused(lab, "--target", lab.source.conninfo.replace("127.0.0.1", "localhost"))


def test_two_databases_of_one_server_are_not_the_same(make_lab, shared_server):
    lab = make_lab(18, shared_server("source", 18))
    lab.source.sql(TABLE, "INSERT INTO t VALUES (1)")
    lab.start()
    lab.source.sql("INSERT INTO t VALUES (2)")
    lab.assert_equal()


def test_a_type_that_would_round(lab):
    lab.source.sql("CREATE TABLE t (id int PRIMARY KEY, n numeric(8, 4), at timestamptz)")
    lab.target.sql("CREATE TABLE t (id int PRIMARY KEY, n numeric(8, 2), at timestamptz(0))")
    said = refused(lab)
    assert "ALTER COLUMN n TYPE numeric(8,4);" in said and "ALTER COLUMN at TYPE timestamp with time zone;" in said


def test_a_missing_role_or_a_failing_object_leaves_no_schema_behind(lab):
    lab.source.sql(TABLE, "CREATE ROLE only_here", "GRANT SELECT ON t TO only_here")
    assert "CREATE ROLE only_here;" in refused(lab)
    lab.source.sql(
        "DROP OWNED BY only_here", "DROP ROLE only_here", "CREATE TYPE u AS ENUM ()", "CREATE TABLE z (u u PRIMARY KEY)"
    )
    lab.source.sql("CREATE VIEW v AS SELECT id FROM t")
    lab.target.sql("CREATE TYPE v AS ENUM ()")
    assert "cannot restore view public.v" in refused(lab)
    assert lab.target.value("SELECT to_regclass('t')") is None


@pytest.mark.parametrize(
    "flags",
    [
        ("--table", "nothing"),
        ("--table", "a.b.c"),
        ("--name", "Bad-Name"),
        ("--jobs", "0"),
        ("--endpos", "x"),
        ("--what",),
    ],
)
def test_wrong_usage(lab, flags):
    lab.source.sql(TABLE)
    assert refused(lab, *flags, code=2).startswith("pgsub: error:")


@pytest.mark.parametrize(
    ("source", "code"),
    [
        ("postgresql://postgres:s3cret@127.0.0.1:1/x", 1),
        ("host=127.0.0.1 port={port} user=nobody password=s3cret", 1),
        ("postgresql://postgres:x@s3cret@127.0.0.1/x", 2),
        ("postgresql://postgres:s3cret/x@127.0.0.1/x", 2),
        ("postgresql://postgres:%s3cret@127.0.0.1/x", 2),
        ("host=127.0.0.1 password=a s3cret", 2),
        ("host=127.0.0.1 port={port} user=postgres dbname=postgresql://u:s3cret@127.0.0.1/x", 1),
        ("host=127.0.0.1 port={port} user=postgres dbname=x;Password=s3cret", 1),
        ("postgres/s3cret@127.0.0.1/x", 2),
    ],
)
def test_a_wrong_address_is_one_line_with_no_password(lab, source, code):
    said = refused(lab, "--source", source.replace("{port}", str(lab.source.server.port)), code=code)
    assert "s3cret" not in said and "source" in said
    assert len(said.splitlines()) == code  # a malformed string gets a hint too


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("host=127.0.0.1 database=x", "database="),
        ("postgresql+psycopg://127.0.0.1/x", "postgresql+psycopg://"),
        ("host=127.0.0.1 port=1 sslmode=required", "sslmode"),
        ("host=127.0.0.1 port=1 connect_timeout=5s", "connect_timeout"),
        ("service=nowhere", '"nowhere" not found'),
    ],
)
def test_a_mistake_in_an_address_is_named(lab, source, cause):
    assert cause in refused(lab, "--source", source, code=2)


def test_a_misplaced_connection_string_is_not_echoed(lab):
    assert "s3cret" not in lab.cli("run", "postgresql://u:s3cret@127.0.0.1/x", code=2).stderr


def test_a_later_run_may_omit_the_definition_and_not_contradict_it(lab):
    lab.source.sql(TABLE, "CREATE TABLE other (id int PRIMARY KEY)")
    lab.cli("run", "--table", "t", "--endpos", "now")
    assert "created with --table t" in lab.cli("run", "--table", "other", code=3).stderr
    assert "not the source" in lab.cli("run", "--source", lab.source.server.conninfo(), code=3).stderr
    lab.start()
    assert lab.states() == {"public.t": "r"}
    assert lab.stop() == 0
