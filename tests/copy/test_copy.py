"""Large tables: chunks, resuming, and giving way."""

import os
import signal
import threading

import psycopg
import pytest
from lab import Db, Lab, until

pytestmark = pytest.mark.long

# About four chunks. `note` is stored out of line for some rows, so that updates leave it out.
BIG = """CREATE TABLE big (id int {key}, code int, pad text, note text) WITH (fillfactor = 10);
         ALTER TABLE big ALTER note SET STORAGE EXTERNAL;
         INSERT INTO big SELECT g, g, repeat('x', 300), CASE WHEN g % 50 = 0 THEN repeat('n', 3000) END
         FROM generate_series(1, 30000) g; CREATE UNIQUE INDEX ON big (code); CREATE INDEX ON big (pad)"""
CHURN = (
    "UPDATE big SET id = -id WHERE code = (SELECT 50 * floor(random() * 600)::int)",
    "UPDATE big SET pad = md5(random()::text) WHERE code = (SELECT floor(random() * 30000)::int)",
    "DELETE FROM big WHERE code = (SELECT floor(random() * 30000)::int)",
    "INSERT INTO big SELECT max(code) + 1, max(code) + 1 FROM big",
)


def finished_chunks(lab):
    return lab.target.value("SELECT count(copied_rows) FROM pgsub.chunk")


def pause_after_first_chunk(lab, key="PRIMARY KEY"):
    lab.source.sql(BIG.format(key=key))
    lab.arm("chunk_committed", "pause")
    lab.run("--jobs", "1", "--set-replica-identity")
    lab.hit("chunk_committed")


@pytest.mark.parametrize("major", [13, 18])
@pytest.mark.long
def test_finished_chunks_survive_kills_under_key_changing_updates(make_lab, major):
    lab = make_lab(major, 18)
    pause_after_first_chunk(lab)
    first = lab.target.value("SELECT min(xmin::text) FROM big")
    with lab.source.writing(*CHURN) as writes:
        for point in ("chunk_written", "chunk_committed", "repair_written", "repair_committed"):
            seen = len(writes)
            until(lambda seen=seen: len(writes) > seen + 100)
            lab.stop(signal.SIGKILL)
            (lab.folder / "chunk_committed").unlink(missing_ok=True)
            lab.arm(point, "pause")
            lab.run("--jobs", "1")
            lab.hit(point)
            lab.stop(signal.SIGKILL)
            lab.release(point)
        assert finished_chunks(lab) == 4
        lab.start()
    lab.assert_equal()
    assert lab.target.value("SELECT count(*) FROM big WHERE xmin::text = %s", first) > 3000
    assert "starts over" not in lab.log


def test_chunks_and_indexes_run_in_parallel_within_jobs(lab):
    lab.source.sql(BIG.format(key="PRIMARY KEY"))
    sessions = "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND application_name = 'pgsub default sync'"
    lab.arm("chunk_written", "pause")
    lab.run("--jobs", "3")
    until(lambda: lab.target.value(sessions + " AND state = 'idle in transaction'") == 3)
    assert lab.target.value(sessions) == 3
    lab.release("chunk_written")
    lab.assert_equal()
    assert lab.target.schema(lab.target.server.bin) == lab.source.schema(lab.target.server.bin)


def test_a_table_with_no_key_starts_over(lab):
    pause_after_first_chunk(lab, key="")
    lab.stop(signal.SIGKILL)
    lab.release("chunk_committed")
    lab.source.sql("DELETE FROM big WHERE id < 10")
    lab.start()
    lab.assert_equal()
    assert "starts over: it has no key" in lab.log


@pytest.mark.parametrize(
    "ddl", ["ALTER TABLE big ALTER code TYPE int USING code + 1", "TRUNCATE big; INSERT INTO big VALUES (1)"]
)
def test_a_rewrite_during_the_copy_starts_it_over(lab, ddl):
    pause_after_first_chunk(lab)
    lab.source.sql(ddl)
    lab.release("chunk_committed")
    lab.assert_equal()
    assert "was rewritten" in lab.log


def test_a_table_that_has_rows_is_copied_in_one_transaction_and_keeps_them(lab):
    lab.source.sql(BIG.format(key="PRIMARY KEY"))
    lab.target.sql("CREATE TABLE big (id int PRIMARY KEY, code int, pad text, note text); INSERT INTO big VALUES (0)")
    lab.arm("chunk_written", "kill")
    lab.start()
    assert lab.target.value("SELECT count(*) FROM big") == 30001


def test_a_stalled_copy_gives_way_to_the_applications_ddl(lab):
    lab.source.sql(
        "CREATE TABLE big (id int PRIMARY KEY, pad text)",
        "INSERT INTO big SELECT g, repeat('x', 900) FROM generate_series(1, 30000) g",
    )
    lab.target.sql("CREATE TABLE big (id int PRIMARY KEY, pad text)")
    with lab.target.holding("INSERT INTO big VALUES (2)") as holder:  # which the copy has to wait for, in mid-chunk
        lab.run()
        until(lambda: lab.target.value("SELECT count(*) FROM pg_locks WHERE NOT granted"))
        assert lab.source.value("SELECT count(*) FROM pg_locks WHERE relation = 'big'::regclass")
        ddl = threading.Thread(target=lab.source.sql, args=["ALTER TABLE big ALTER pad SET DEFAULT ''"])
        ddl.start()
        until(lambda: not ddl.is_alive(), "the application's DDL")
        lab.source.sql("UPDATE big SET pad = '' WHERE id = 1")
        assert holder.info.transaction_status == psycopg.pq.TransactionStatus.INTRANS
        raise psycopg.Rollback
    lab.assert_equal()
    assert "giving way" in lab.log


def test_workers_leave_two_slots_free(make_lab, own_server):
    lab = make_lab(own_server(max_replication_slots=5))
    lab.source.sql(
        *(
            f"CREATE TABLE t{n} AS SELECT generate_series(1, {n} * 9999) id; ALTER TABLE t{n} ADD PRIMARY KEY (id)"
            for n in range(5)
        )
    )
    lab.arm("finishedcopy_stored", "pause")
    lab.run("--jobs", "5")
    until(lambda: list(lab.states().values()).count("f") == 2)
    assert {table for table, state in lab.states().items() if state != "i"} == {"public.t4", "public.t3"}  # the largest
    lab.release("finishedcopy_stored")
    lab.assert_equal()


def test_a_triggers_words_about_a_copied_row_are_not_shown(lab):
    lab.both("CREATE TABLE t (id int PRIMARY KEY, secret text)")
    lab.source.sql("INSERT INTO t VALUES (1, 'hunter2')")
    lab.target.sql(
        """CREATE FUNCTION no() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN RAISE 'not %', NEW.secret; END $$;
           CREATE TRIGGER no AFTER INSERT ON t FOR EACH ROW EXECUTE FUNCTION no(); ALTER TABLE t ENABLE ALWAYS TRIGGER no"""
    )
    lab.run()
    assert "no() has raised an error" in lab.blocked().message
    assert "hunter2" not in lab.log + lab.problems()


def test_a_key_that_pg_catalog_would_order_otherwise_is_not_cut_into_ranges(make_lab):
    lab = make_lab(13, 18)
    lab.source.sql(
        """CREATE EXTENSION citext; CREATE TABLE big (k citext PRIMARY KEY, pad text) WITH (fillfactor = 10);
           INSERT INTO big SELECT CASE WHEN g % 2 = 0 THEN upper(md5(g::text)) ELSE md5(g::text) END, repeat('x', 300)
           FROM generate_series(1, 30000) g"""
    )
    lab.start()
    lab.assert_equal()
    assert lab.api.verify().equal


def test_a_rewrite_of_a_leaf_that_is_still_to_come_starts_the_copy_over(lab):
    lab.source.sql(
        """CREATE TABLE p (id int PRIMARY KEY, pad text) PARTITION BY RANGE (id);
           CREATE TABLE p1 PARTITION OF p FOR VALUES FROM (0) TO (10000) WITH (fillfactor = 10);
           CREATE TABLE p2 PARTITION OF p DEFAULT WITH (fillfactor = 10);
           INSERT INTO p SELECT generate_series(1, 15000), repeat('x', 300);
           CREATE PUBLICATION whole FOR TABLE p WITH (publish_via_partition_root)"""
    )
    lab.arm("chunk_committed", "pause")
    lab.run("--publication", "whole", "--jobs", "1")
    lab.hit("chunk_committed")
    lab.source.sql("VACUUM FULL p2")
    lab.release("chunk_committed")
    lab.assert_equal()


def test_too_few_walsenders_to_go_on_start_the_copy_over(make_lab, own_server):
    lab = make_lab(own_server(max_wal_senders=2))
    pause_after_first_chunk(lab)
    lab.stop(signal.SIGKILL)
    lab.release("chunk_committed")
    lab.start()
    lab.assert_equal()


def test_too_few_connections_for_the_jobs_only_slow_the_copy(lab):
    lab.source.sql(BIG.format(key=""))
    lab.target.sql("CREATE ROLE few LOGIN CONNECTION LIMIT 5", f"ALTER DATABASE {lab.target.name} OWNER TO few")
    lab.target.user = "few"
    lab.run("--set-replica-identity")
    until(lambda: lab.states() == {"public.big": "r"})
    lab.target.sql("ALTER ROLE few CONNECTION LIMIT -1")
    lab.assert_equal()
    assert "fewer jobs" in lab.log


@pytest.mark.parametrize("how", ["remove", "drop"])
def test_a_half_copied_table_is_left_as_empty_as_it_was(lab, how):
    pause_after_first_chunk(lab, key="")
    lab.api.remove("big") if how == "remove" else lab.api.drop()
    until(lambda: not lab.target.value("SELECT count(*) FROM big"))
    lab.release("chunk_committed")
    lab.api.add("big", set_replica_identity=True) if how == "remove" else lab.run("--set-replica-identity")
    lab.assert_equal()


def test_a_copy_that_is_stuck_behind_a_lock_on_the_source_is_unhealthy(lab):
    pause_after_first_chunk(lab)
    with lab.source.holding("LOCK big") as holder:
        lab.release("chunk_committed")
        until(lambda: f"public.big is stuck behind a lock of pid {holder.info.backend_pid}" in lab.problems())
    lab.assert_equal()


@pytest.mark.long
def test_a_chunk_is_read_again_after_the_source_has_hung_up_on_a_suspended_runner(lab):
    lab.source.sql(
        "CREATE TABLE big (id int PRIMARY KEY, pad text)",
        "INSERT INTO big SELECT g, repeat('x', 900) FROM generate_series(1, 30000) g",
    )
    lab.target.sql("CREATE TABLE big (id int PRIMARY KEY, pad text)")
    with lab.target.holding("INSERT INTO big VALUES (2)"):
        runner = lab.run()
        until(lambda: lab.target.value("SELECT count(*) FROM pg_locks WHERE NOT granted"))
        os.killpg(runner.pid, signal.SIGSTOP)
        raise psycopg.Rollback
    lab.source.sql("SET lock_timeout = '90s'", "ALTER TABLE big ALTER pad SET DEFAULT ''")
    os.killpg(runner.pid, signal.SIGCONT)
    lab.assert_equal()
    assert "cannot copy" not in lab.log


def test_a_second_source_waits_for_a_copy_that_may_have_to_empty_their_table(lab):
    pause_after_first_chunk(lab, key="")
    lab.stop(signal.SIGKILL)
    lab.release("chunk_committed")
    west = Lab(Db(lab.source.server, lab.source.name + "_b"), lab.target, lab.folder)
    west.source.sql("CREATE TABLE big (id int PRIMARY KEY); INSERT INTO big VALUES (0)")
    once = "run", "--name", "west", "--endpos", "now", "--no-loop"
    assert "waits until subscription default has copied" in west.cli(*once, code=1).stderr
    lab.start()
    west.cli(*once)
    west.cli("drop", "--name", "west", "--yes")
    assert lab.target.value("SELECT count(*) FROM big") == 30001
