"""A table's way from INIT to READY."""

import os
import signal

from lab import until

TABLES = "CREATE TABLE a (id int PRIMARY KEY, v int); CREATE TABLE b (id int PRIMARY KEY, v int)"
# With no key on the target, a change that is applied twice shows as a second row.
LEDGER = "CREATE TABLE ledger (n int); ALTER TABLE ledger REPLICA IDENTITY FULL"


def applied(lab):
    return lab.target.value("SELECT lsn - '0/0' FROM pgsub.progress")


def position_of(lab, table):
    return lab.target.value("SELECT lsn - '0/0' FROM pgsub.subscription_rel WHERE table_name = %s", f"public.{table}")


def start_with_ledger_added(lab, pause_at):
    lab.both(TABLES)
    lab.start()
    lab.both(LEDGER)
    lab.source.sql("INSERT INTO ledger VALUES (1)")
    lab.arm(pause_at, "pause")
    lab.api.add("ledger")
    lab.hit(pause_at)


def test_all_seven_states_are_visible_and_workers_have_titles(lab):
    lab.source.sql(LEDGER, "INSERT INTO ledger VALUES (1)")
    points = ["main_slot_created", "sync_slot_created", "finishedcopy_stored", "syncwait", "catchup", "syncdone_stored"]
    for point in points:
        lab.arm(point, "pause")
    lab.run()
    for point, state in zip(points, "idfwcs", strict=True):
        lab.hit(point)
        assert lab.states() == {"public.ledger": state}
        if state == "f":
            assert set(lab.workers()) == {"pgsub: default apply", "pgsub: default sync public.ledger"}
            main, sync = sorted(lab.slots())
            assert sync == f"{main}_sync_{lab.source.value('SELECT %s::regclass::oid', 'ledger')}"
        lab.release(point)
    lab.assert_equal()
    assert lab.states() == {"public.ledger": "r"}
    assert len(lab.slots()) == 1


def test_apply_ahead(lab):
    start_with_ledger_added(lab, "syncwait")
    asked_at = position_of(lab, "ledger")
    lab.source.sql("INSERT INTO ledger VALUES (2); INSERT INTO a VALUES (1, 1)")
    until(lambda: lab.target.value("SELECT count(*) FROM a"))
    assert applied(lab) > asked_at
    assert lab.target.column("SELECT n FROM ledger") == [1]
    lab.release("syncwait")
    lab.reaches("ledger", "r")
    lab.source.sql("INSERT INTO ledger VALUES (3)")
    lab.assert_equal()


def test_tablesync_ahead(lab):
    start_with_ledger_added(lab, "finishedcopy_stored")
    lab.target.sql("INSERT INTO a VALUES (1, 0)")
    lab.source.sql("INSERT INTO a VALUES (1, 1)", "INSERT INTO ledger VALUES (2)")
    until(lambda: "conflict" in lab.problems())  # which keeps apply behind
    lab.release("finishedcopy_stored")
    lab.reaches("ledger", "s")
    assert applied(lab) < position_of(lab, "ledger")
    lab.source.sql("INSERT INTO ledger VALUES (3)")
    assert lab.target.column("SELECT n FROM ledger ORDER BY n") == [1, 2]
    lab.target.sql("DELETE FROM a")
    lab.assert_equal()


def test_a_commit_exactly_at_s_is_applied_once(make_lab, own_server):
    lab = make_lab(own_server())
    start_with_ledger_added(lab, "finishedcopy_stored")
    lab.target.sql("INSERT INTO a VALUES (1, 0)")
    lab.source.sql("INSERT INTO a VALUES (1, 1)")
    until(lambda: "conflict" in lab.problems())
    lab.source.sql("CREATE EXTENSION pg_walinspect")
    with lab.source.holding("INSERT INTO ledger VALUES (2)"):
        lab.source.sql("INSERT INTO b VALUES (1, 1)")  # which flushes the WAL up to where the next commit will start
        lab.release("finishedcopy_stored")
        lab.reaches("ledger", "s")
    s = lab.target.value("SELECT lsn FROM pgsub.subscription_rel WHERE table_name = 'public.ledger'")
    assert lab.source.value("SELECT record_type FROM pg_get_wal_record_info(%s) WHERE start_lsn = %s", s, s) == "COMMIT"
    lab.target.sql("DELETE FROM a")
    lab.assert_equal()


def test_a_key_conflict_in_the_copy_holds_up_only_its_table_until_it_is_fixed(lab):
    lab.both(TABLES)
    lab.source.sql("INSERT INTO a VALUES (1, 1), (2, 2)")
    lab.target.sql("INSERT INTO a VALUES (2, 0)")
    lab.run()
    error = lab.blocked()
    assert "public.a" in error.message and "(id)=(2)" in error.detail
    lab.source.sql("INSERT INTO b VALUES (1, 1)")
    until(lambda: lab.target.value("SELECT count(*) FROM b"))
    until(lambda: len(lab.slots()) == 1, "the failed table's slot to be dropped")
    lab.target.sql("DELETE FROM a")
    lab.assert_equal()
    assert lab.api.status().healthy


def test_a_failure_in_catch_up_resumes_with_no_second_copy(lab):
    lab.both("CREATE TABLE a (id int PRIMARY KEY, v int)")
    lab.source.sql("INSERT INTO a VALUES (1, 1)")
    lab.target.sql("ALTER TABLE a ADD CONSTRAINT small CHECK (v < 10)")
    lab.arm("finishedcopy_stored", "pause")
    lab.run()
    lab.hit("finishedcopy_stored")
    copied_by = lab.target.value("SELECT xmin::text FROM a")
    lab.source.sql("INSERT INTO a VALUES (2, 2)", "INSERT INTO a VALUES (3, 987654)")
    lab.release("finishedcopy_stored")
    assert '"small"' in lab.blocked().message
    assert lab.states() == {"public.a": "f"}
    assert lab.target.column("SELECT id FROM a ORDER BY id") == [1, 2]  # catch-up commits as it goes
    lab.target.sql("ALTER TABLE a DROP CONSTRAINT small")
    lab.assert_equal()
    assert lab.target.value("SELECT xmin::text FROM a WHERE id = 1") == copied_by
    assert "987654" not in lab.log


def test_truncate_of_several_tables_while_one_still_syncs(lab):
    lab.both(TABLES)
    lab.source.sql("INSERT INTO a VALUES (1, 1); INSERT INTO b VALUES (1, 1)")
    lab.start()
    lab.both("CREATE TABLE c (id int PRIMARY KEY, a int REFERENCES a)")
    lab.source.sql("INSERT INTO c VALUES (1, 1)")
    lab.arm("finishedcopy_stored", "pause")
    lab.api.add("c")
    lab.hit("finishedcopy_stored")
    lab.source.sql("TRUNCATE a, b, c; INSERT INTO a VALUES (2, 2); INSERT INTO c VALUES (2, 2)")
    until(lambda: lab.target.column("SELECT id FROM a") == [2])
    assert lab.target.column("SELECT id FROM c") == [1]
    lab.release("finishedcopy_stored")
    lab.assert_equal()


def test_apply_gives_up_a_handover_that_hangs(lab):
    start_with_ledger_added(lab, "catchup")
    hung = lab.workers()["pgsub: default sync public.ledger"]
    os.kill(hung, signal.SIGSTOP)
    lab.release("catchup")
    lab.source.sql("INSERT INTO ledger VALUES (2); INSERT INTO a VALUES (1, 1)")
    lab.assert_equal()
    assert "handover took more than" in lab.log


def test_many_small_tables_share_workers_and_each_fails_alone(lab):
    lab.both(*(f"CREATE TABLE t{n} (id int PRIMARY KEY, v int)" for n in range(60)))
    lab.source.sql(*(f"INSERT INTO t{n} VALUES (1, {n})" for n in range(60)))
    lab.target.sql("INSERT INTO t7 VALUES (1, 0)", "ALTER TABLE t0 ADD CONSTRAINT small CHECK (v < 100)")
    lab.arm("finishedcopy_stored", "pause")
    with lab.target.holding("LOCK t9"):
        lab.run("--jobs", "3")
        lab.reaches("t0", "f")  # another worker may reach the failpoint before this one has its snapshot
        lab.source.sql("UPDATE t0 SET v = 100; UPDATE t1 SET v = 100")
        lab.release("finishedcopy_stored")
        unready = {"public.t0": "f", "public.t7": "d", "public.t9": "d"}
        until(lambda: {table: state for table, state in lab.states().items() if state != "r"} == unready)
    lab.target.sql("DELETE FROM t7", "ALTER TABLE t0 DROP CONSTRAINT small")
    lab.assert_equal()
    assert len(lab.slots()) == 1


def test_endpos_stops_at_that_position(lab):
    lab.source.sql(TABLES, "INSERT INTO a VALUES (1, 1)")
    lab.cli("run", "--endpos", "now")
    assert lab.target.value("SELECT count(*) FROM pg_indexes WHERE schemaname = 'public'") == 2
    lab.source.sql("INSERT INTO a VALUES (2, 2)")
    endpos = lab.source.value("SELECT pg_current_wal_flush_lsn()")
    lab.source.sql("INSERT INTO a VALUES (3, 3)")
    lab.cli("run", "--endpos", endpos)
    assert lab.target.column("SELECT id FROM a ORDER BY id") == [1, 2]
    assert len(lab.slots()) == 1
