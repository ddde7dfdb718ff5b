"""`status` never says healthy while something is wrong."""

import json
import os
import re
import signal
import subprocess

import pytest
from lab import until

from pgsub.sandbox import processes

pytestmark = pytest.mark.long


@pytest.fixture
def lab(lab):
    lab.source.sql("CREATE TABLE t (id int PRIMARY KEY, a int, b numeric(6, 2)); INSERT INTO t VALUES (1, 1, 1)")
    return lab


def test_healthy_then_dead_with_lag(lab):
    lab.start()
    status = lab.json("status")
    assert status["healthy"] and status["runner"]["pid"] == lab.runners[0].pid
    assert [(table["name"], table["state"], table["copied_rows"]) for table in status["tables"]] == [
        ("public.t", "r", 1)
    ]
    lab.stop(signal.SIGKILL)
    lab.source.sql("INSERT INTO t SELECT generate_series(2, 9999)")
    until(lambda: "no runner is alive" in lab.problems())
    status = lab.json("status", code=3)
    assert (
        status["lag_bytes"] > 500_000 and status["lag_seconds"] > 0 and status["slots"][0]["retained_bytes"] > 500_000
    )


def test_watch_prints_until_it_is_interrupted(lab):
    lab.start()
    with subprocess.Popen(
        processes.command("status", "--watch", "--json"), env=lab.environment(), stdout=subprocess.PIPE
    ) as watch:
        assert all(json.loads(watch.stdout.readline())["healthy"] for _ in range(2))
        watch.terminate()
        assert watch.wait() == 0


def test_a_suspended_runner_or_a_stuck_writer_is_unhealthy(lab):
    lab.start()
    with lab.target.holding("LOCK t") as holder:
        lab.source.sql("UPDATE t SET a = 2")
        until(lambda: lab.target.value("SELECT count(*) FROM pg_locks WHERE NOT granted"))
        os.killpg(lab.runners[0].pid, signal.SIGSTOP)
        until(lambda: "silent" in lab.problems() and f"lock of pid {holder.info.backend_pid}" in lab.problems())


def test_slot_creation_says_what_it_waits_for_and_blocks_nobody(make_lab, own_server):
    lab = make_lab(own_server())
    lab.source.sql("CREATE TABLE t (id int PRIMARY KEY)")
    with lab.source.holding("INSERT INTO t VALUES (1)") as holder:
        lab.run()
        until(lab.states)
        until(
            lambda: any(f"pid {holder.info.backend_pid}" in (slot.waiting_for or "") for slot in lab.api.status().slots)
        )
        lab.source.sql("INSERT INTO t VALUES (2)")
    lab.assert_equal()


@pytest.mark.parametrize(
    ("harm", "said"),
    [
        ("SELECT pg_drop_replication_slot('{}')", "is missing"),
        ("SELECT pg_replication_slot_advance('{}', pg_current_wal_flush_lsn())", "was moved"),
        ("DROP PUBLICATION {}", "publication"),
    ],
)
def test_a_slot_that_cannot_continue_stops_the_run(lab, harm, said):
    lab.cli("run", "--endpos", "now")
    (slot,) = lab.slots()
    until(lambda: not lab.source.value("SELECT active FROM pg_replication_slots WHERE slot_name = %s", slot))
    lab.source.sql("UPDATE t SET a = 2", harm.format(slot))
    assert said in lab.problems()
    assert said in lab.cli("run", code=3).stderr
    assert lab.slots() == ([] if said == "is missing" else [slot])
    lab.cli("drop", "--yes")
    assert lab.slots() == []


def test_an_invalidated_slot_is_lost(make_lab, own_server):
    lab = make_lab(own_server(max_slot_wal_keep_size="1MB"))
    lab.source.sql("CREATE TABLE t (id int)", "ALTER TABLE t REPLICA IDENTITY FULL")
    lab.cli("run", "--endpos", "now")
    lab.source.sql(*["INSERT INTO t VALUES (1)", "SELECT pg_switch_wal()", "CHECKPOINT"] * 4)
    assert "is lost" in lab.problems()
    assert "is lost" in lab.cli("run", code=3).stderr


@pytest.mark.parametrize(
    "column", ["c text", "c text NOT NULL DEFAULT 'it''s'", '"C c" timestamptz DEFAULT now()', "c int[] DEFAULT '{1}'"]
)
@pytest.mark.long
def test_a_new_column_stops_the_stream_with_the_alter_that_lets_it_go_on(lab, column):
    lab.start()
    lab.source.sql(f"ALTER TABLE t ADD {column}")
    assert "ADD COLUMN" in lab.problems()  # though the stream has said nothing yet
    lab.source.sql("INSERT INTO t VALUES (2)")
    lab.target.sql(re.search("ALTER TABLE.*;", lab.blocked().hint)[0])
    until(lambda: lab.target.value("SELECT count(*) FROM t") == 2)
    lab.assert_equal()
    assert lab.api.status().healthy


@pytest.mark.parametrize(
    ("ddl", "resync"),
    [
        ("ALTER TABLE t DROP a", False),
        ("ALTER TABLE t RENAME a TO z", False),
        ("ALTER TABLE t RENAME TO u", False),
        ("ALTER TABLE t ALTER b TYPE numeric(9, 2)", False),
        ("ALTER TABLE t ALTER b TYPE numeric(9, 4)", True),
        ("ALTER TABLE t ALTER a TYPE int USING a + 1", True),
        ("ALTER TABLE t ADD r float8 DEFAULT random()", True),
        ("ALTER TABLE t DROP b, ADD b numeric(6, 2)", True),
        ("ALTER PUBLICATION {0} DROP TABLE t; UPDATE t SET a = 9; ALTER PUBLICATION {0} ADD TABLE t", True),
    ],
)
@pytest.mark.long
def test_drift_is_unhealthy_until_its_fix_has_run(lab, ddl, resync):
    lab.start()
    lab.source.sql(ddl.format(*lab.slots()))
    hint = lab.blocked().hint
    lab.cli("status", code=3)
    lab.target.sql(*re.findall("ALTER TABLE.*;", hint))
    assert ("pgsub resync public.t" in hint) == resync
    if resync:
        lab.api.resync("t")
    lab.wait()
    lab.source.sql(f"INSERT INTO {'u' if 'TO u' in ddl else 't'} VALUES (2)")
    lab.assert_equal()
    assert lab.problems() == ""


def test_maintenance_is_no_drift(lab):
    lab.start()
    lab.both("ALTER TABLE t ADD c int DEFAULT 1")
    for statement in (
        "VACUUM FULL t",
        "CLUSTER t USING t_pkey",
        "CREATE INDEX ON t (a)",
        "ALTER TABLE t ALTER a SET DEFAULT 1",
        "TRUNCATE t",
    ):
        until(lambda: lab.wait() and lab.target.value("SELECT description::text LIKE '%\"c\"%' FROM pgsub.rel"))
        lab.source.sql(statement)
        assert lab.problems() == ""


def test_a_new_partition_is_picked_up(lab):
    lab.source.sql(
        "CREATE TABLE p (id int PRIMARY KEY, t int REFERENCES t) PARTITION BY LIST (id); CREATE INDEX ON p (t)",
        "CREATE TABLE p1 PARTITION OF p FOR VALUES IN (1)",
    )
    lab.start()
    lab.source.sql("CREATE TABLE p2 PARTITION OF p FOR VALUES IN (2); INSERT INTO p VALUES (2, 1)")
    lab.reaches("p2", "r")
    lab.source.sql("CREATE TABLE p3 PARTITION OF p FOR VALUES IN (3); INSERT INTO p VALUES (3, 1)")
    lab.assert_equal()
    assert lab.target.schema(lab.target.server.bin) == lab.source.schema(lab.target.server.bin)


@pytest.mark.long
def test_an_apply_worker_that_stands_still_is_unhealthy(lab):
    lab.start()
    lab.arm("apply_written", "pause")
    lab.source.sql("INSERT INTO t VALUES (2)")
    until(lambda: lab.target.value("SELECT (SELECT count(*) FROM pgsub.error), pg_sleep(0.5)"))
    assert "has written nothing" in lab.problems()
    lab.release("apply_written")
    lab.assert_equal()
    assert lab.problems() == ""


@pytest.mark.parametrize("ddl", ["RENAME TO u", "DROP a"])
def test_a_change_between_the_schema_and_the_copy_is_drift_too(lab, ddl):
    lab.arm("datasync_stored", "pause")
    lab.run()
    lab.hit("datasync_stored")
    lab.source.sql(f"ALTER TABLE t {ddl}")
    lab.release("datasync_stored")
    lab.target.sql(*re.findall("ALTER TABLE.*;", lab.blocked().hint))
    lab.assert_equal()
    assert lab.api.verify().schema == []


def test_names_that_are_traded_or_that_the_stream_never_says_are_drift(lab):
    lab.source.sql(
        "CREATE TABLE u (LIKE t INCLUDING ALL); INSERT INTO u VALUES (2)",
        "CREATE TABLE p (id int PRIMARY KEY) PARTITION BY LIST (id); CREATE TABLE p1 PARTITION OF p DEFAULT",
    )
    lab.start()
    for renames, said in (
        ("ALTER TABLE t RENAME TO x; ALTER TABLE u RENAME TO t; ALTER TABLE x RENAME TO u", "renamed to public.u"),
        ("ALTER TABLE p RENAME TO q", "public.p is public.q on the source"),
    ):
        lab.source.sql(renames)
        assert said in lab.blocked().message
        lab.target.sql(renames)
        lab.source.sql("INSERT INTO t SELECT max(id) + 1 FROM t")  # before the runner has compared the catalogs again
        lab.assert_equal()


def test_the_fix_of_a_dropped_column_spares_a_table_that_has_kept_it(lab):
    lab.source.sql("CREATE TABLE heir (PRIMARY KEY (id)) INHERITS (t); INSERT INTO heir VALUES (2, 2, 2)")
    lab.start()
    for change in ("ONLY t DROP a", "t DROP b"):
        lab.source.sql(f"ALTER TABLE {change}")
        lab.target.sql(*(each.sql for each in lab.api.check().findings if each.level == "blocker"))
        lab.assert_equal()


@pytest.mark.long
def test_a_hang_on_the_target_is_unhealthy_and_slow_work_is_not(make_lab):
    """Side by side, since each takes as long as pgsub's patience."""
    table = "CREATE TABLE t (id int PRIMARY KEY)"
    trigger = """CREATE FUNCTION slow() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN {}; RETURN NEW; END';
                 CREATE TRIGGER slow BEFORE INSERT ON t FOR EACH ROW EXECUTE FUNCTION slow(); ALTER TABLE t ENABLE ALWAYS TRIGGER slow"""
    endless = trigger.format("LOOP PERFORM pg_sleep(0.5); END LOOP")
    pause = "CREATE FUNCTION pause(int) RETURNS int IMMUTABLE LANGUAGE sql AS 'SELECT $1 FROM pg_sleep({})'"
    rows = "INSERT INTO t SELECT generate_series(1, 20000)"
    slow_write, slow_index, in_apply, in_copy, in_catch_up = labs = [make_lab() for _ in range(5)]
    for lab in labs:
        lab.source.sql(table)

    slow_write.target.sql(table, trigger.format("PERFORM pg_sleep(0.2)"))
    slow_write.start()
    slow_write.source.sql(rows)

    slow_index.source.sql(rows, pause.format(0), "CREATE INDEX ON t (pause(id))")
    slow_index.arm("finishedcopy_stored", "pause")
    slow_index.run()
    slow_index.hit("finishedcopy_stored")
    slow_index.target.sql(pause.format(0.02).replace("CREATE", "CREATE OR REPLACE"))
    slow_index.release("finishedcopy_stored")

    in_apply.target.sql(table, endless)
    in_apply.start()
    in_apply.source.sql("INSERT INTO t VALUES (1)")

    in_copy.target.sql(table, endless)
    in_copy.source.sql("INSERT INTO t VALUES (1)")
    in_copy.run()

    in_catch_up.arm("catchup_written", "pause")
    in_catch_up.arm("finishedcopy_stored", "pause")
    in_catch_up.run()
    in_catch_up.hit("finishedcopy_stored")
    in_catch_up.source.sql("INSERT INTO t VALUES (1)")
    in_catch_up.release("finishedcopy_stored")
    in_catch_up.hit("catchup_written")
    stopped = in_catch_up.target.value(
        "SELECT pid FROM pg_stat_activity WHERE datname = current_database() AND application_name ~ ' sync$'"
    )
    os.kill(stopped, signal.SIGSTOP)
    try:
        in_catch_up.release("catchup_written")
        for lab, said in (
            (in_apply, "a statement of the apply connection"),
            (in_copy, "a statement of the sync connection"),
            (in_catch_up, "the tablesync worker of public.t has written nothing"),
        ):
            until(lambda lab=lab: lab.target.value("SELECT (SELECT count(*) FROM pgsub.error), pg_sleep(0.5)"))
            assert said in lab.problems()
    finally:
        os.kill(stopped, signal.SIGCONT)
    in_catch_up.assert_equal()
    until(lambda: in_catch_up.problems() == "")
    for lab in (slow_write, slow_index):
        assert lab.problems() == "" and "ERROR" not in lab.log
    assert slow_index.target.rows("SELECT FROM pg_stat_progress_create_index WHERE datname = current_database()")
