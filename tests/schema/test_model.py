"""Schema changes that the stream does not show, or that must be made at their place in it."""

import pytest
from lab import until

pytestmark = pytest.mark.long

T = "CREATE TABLE t (id int PRIMARY KEY, n int); INSERT INTO t VALUES (1, 5);"
PARTS = """CREATE TABLE t (id int PRIMARY KEY, n int) PARTITION BY LIST (id);
           CREATE TABLE one PARTITION OF t FOR VALUES IN (1, 3); CREATE TABLE two PARTITION OF t FOR VALUES IN (2);
           INSERT INTO t VALUES (1, 5), (2, 6)"""
ROWS = "SELECT * FROM t ORDER BY id"


def test_a_rewrite_is_seen_though_the_event_triggers_were_off(lab):
    lab.source.sql(T)
    lab.start("--follow-ddl")
    lab.source.sql("SET event_triggers = off; ALTER TABLE t ALTER n TYPE int USING n * 100")
    lab.wait()
    assert lab.target.rows(ROWS) == [(1, 500)]


@pytest.mark.parametrize("later", ["ADD m int", "ALTER n SET NOT NULL"])
@pytest.mark.parametrize("table", [T, PARTS], ids=["plain", "partitioned"])
def test_an_unseen_rewrite_is_not_hidden_by_a_later_description(lab, table, later):
    lab.source.sql(table)
    lab.start("--follow-ddl")
    lab.stop()
    lab.source.sql("SET event_triggers = off; ALTER TABLE t ALTER n TYPE int USING n * 100")
    lab.source.sql(f"SET event_triggers = on; ALTER TABLE t {later}")
    lab.start()
    assert lab.target.value("SELECT n FROM t WHERE id = 1") == 500


def test_a_column_is_dropped_only_after_its_last_write(lab):
    lab.source.sql("CREATE TABLE t (id int PRIMARY KEY, v text); INSERT INTO t VALUES (1, 'abc'), (2, 'de')")
    lab.start()
    lab.stop()
    lab.source.sql("ALTER TABLE t ADD n int; UPDATE t SET n = length(v); ALTER TABLE t DROP v; UPDATE t SET n = n + 1")
    lab.cli("migrate", "--yes")
    assert lab.target.rows(ROWS) == [(1, 4), (2, 3)]
    assert "copied again" not in lab.log


@pytest.mark.parametrize("noticed", [False, True])
def test_a_cutover_carries_a_partition_that_was_split(lab, noticed):
    lab.source.sql(
        """CREATE TABLE t (id int PRIMARY KEY) PARTITION BY RANGE (id);
           CREATE TABLE whole PARTITION OF t FOR VALUES FROM (0) TO (20); INSERT INTO t VALUES (3), (13)"""
    )
    lab.start()
    lab.source.sql(
        """ALTER TABLE t DETACH PARTITION whole; CREATE TABLE low PARTITION OF t FOR VALUES FROM (0) TO (10);
           CREATE TABLE high PARTITION OF t FOR VALUES FROM (10) TO (20); INSERT INTO t TABLE whole; DROP TABLE whole"""
    )
    if noticed:
        until(lambda: "cannot add a new partition" in lab.log)
    lab.cli("cutover", "--yes")
    assert lab.target.rows("SELECT tableoid::regclass::text, id FROM t ORDER BY id") == [("low", 3), ("high", 13)]


@pytest.mark.parametrize("leaving", ["DROP TABLE two", "ALTER TABLE t DETACH PARTITION two"])
@pytest.mark.long
def test_a_cutover_drops_a_column_after_a_partition_has_left(lab, leaving):
    lab.source.sql(PARTS)
    lab.start()
    lab.stop()
    lab.source.sql(leaving, "ALTER TABLE t DROP n; INSERT INTO t VALUES (3)")
    lab.cli("migrate", "--yes")
    assert lab.target.rows(ROWS) == [(1,), (3,)]
    assert "copied again" not in lab.log


@pytest.mark.long
def test_a_rollback_carries_columns_and_partitions_back(lab):
    lab.source.sql(PARTS)
    lab.cli("migrate", "--yes", "--reverse")
    lab.target.sql(
        "ALTER TABLE t ADD m text; UPDATE t SET m = n; ALTER TABLE t DROP n",
        """ALTER TABLE t DETACH PARTITION one; CREATE TABLE low PARTITION OF t FOR VALUES IN (1);
           CREATE TABLE high PARTITION OF t FOR VALUES IN (3); INSERT INTO t TABLE one; DROP TABLE one""",
    )
    lab.cli("rollback", "--yes")
    assert lab.source.rows("SELECT tableoid::regclass::text, * FROM t ORDER BY id") == [
        ("low", 1, "5"),
        ("two", 2, "6"),
    ]


def test_following_ends_with_a_cutover_that_is_refused(lab):
    lab.source.sql(T)
    lab.start()
    lab.source.sql("ALTER TABLE t ADD m int; CREATE FUNCTION f() RETURNS int LANGUAGE sql AS 'SELECT 1'")
    lab.target.sql("CREATE FUNCTION f() RETURNS int LANGUAGE sql AS 'SELECT 2'")
    lab.cli("cutover", "--yes", code=3)
    lab.source.sql("ALTER TABLE t ADD later int")
    assert "lacks column later" in lab.cli("wait", code=3).stderr


def test_a_partition_that_came_and_went_is_drift(lab):
    lab.source.sql(
        """CREATE TABLE t (id int PRIMARY KEY) PARTITION BY LIST (id); CREATE TABLE one PARTITION OF t FOR VALUES IN (1);
           CREATE PUBLICATION mine FOR TABLE t WITH (publish_via_partition_root)"""
    )
    lab.target.sql("CREATE TABLE t (id int PRIMARY KEY)")
    lab.start("--publication", "mine")
    lab.source.sql("CREATE TABLE two PARTITION OF t FOR VALUES IN (2); INSERT INTO t VALUES (1), (2); DROP TABLE two")
    assert "come and gone" in lab.cli("wait").stderr
    assert "come and gone" in lab.problems()
    assert "come and gone" in lab.cli("cutover", "--yes", code=3).stderr
    lab.cli("resync", "t", "--yes")
    lab.wait()
    assert lab.target.rows(ROWS) == [(1,)]


@pytest.mark.parametrize("later", ["VIEW later AS SELECT 1", "TABLE later (id int PRIMARY KEY)", "SEQUENCE later"])
def test_a_row_may_name_an_object_that_comes_later(lab, later):
    lab.source.sql("CREATE TABLE t (id int PRIMARY KEY, what regclass)")
    lab.start("--follow-ddl")
    lab.source.sql(f"CREATE {later}; INSERT INTO t VALUES (1, 'later')")
    lab.wait()
    assert lab.target.column("SELECT what::text FROM t") == ["later"]


def test_the_comment_on_an_event_trigger_arrives(lab):
    lab.source.sql(
        T + "CREATE FUNCTION quiet() RETURNS event_trigger LANGUAGE plpgsql AS 'BEGIN END'",
        "CREATE EVENT TRIGGER audit ON ddl_command_end EXECUTE FUNCTION quiet(); COMMENT ON EVENT TRIGGER audit IS 'why'",
    )
    lab.cli("migrate", "--yes")
    assert lab.target.column("SELECT obj_description(oid, 'pg_event_trigger') FROM pg_event_trigger") == ["why"]


def test_names_of_newer_catalogs_are_left_alone_on_an_old_source(make_lab):
    lab = make_lab(source=10)
    lab.source.sql("CREATE SEQUENCE wal_status; CREATE TABLE t (id int PRIMARY KEY, attgenerated int8)")
    lab.source.sql("INSERT INTO t VALUES (1, 9007199254740993); SELECT setval('wal_status', 7)")
    lab.cli("migrate", "--yes")
    assert lab.target.rows("SELECT attgenerated, nextval('wal_status') FROM t") == [(9007199254740993, 8)]


def test_the_attachment_of_a_partitions_index_waits_for_no_other_partition(lab):
    lab.source.sql("CREATE TABLE t (id int PRIMARY KEY, n int) PARTITION BY LIST (id); CREATE INDEX ON t (n)")
    lab.source.sql(*(f"CREATE TABLE t{n} PARTITION OF t FOR VALUES IN ({n})" for n in range(5)))
    lab.arm("subscription_stored", "pause")
    lab.run()
    lab.hit("subscription_stored")
    assert lab.target.value("SELECT max(cardinality(needs)) FROM pgsub.todo") == 1
    lab.release("subscription_stored")
    lab.wait()
    assert lab.target.value("SELECT count(*) FROM pg_index WHERE NOT indisvalid") == 0


def test_a_child_that_is_locked_for_a_moment_does_not_end_a_run(lab):
    lab.source.sql(T + "CREATE TABLE heir (PRIMARY KEY (id)) INHERITS (t); ALTER TABLE t ADD CHECK (n > 9) NOT VALID")
    lab.arm("main_slot_created", "pause")
    runner = lab.run("--no-loop", "--endpos", "now")
    lab.hit("main_slot_created")
    with lab.target.holding("LOCK heir IN ROW EXCLUSIVE MODE"):  # as a worker does that copies it
        lab.release("main_slot_created")
        until(lambda: "lock timeout" in lab.log)
    assert runner.wait(60) == 0
    assert lab.target.rows(ROWS) == [(1, 5)]
