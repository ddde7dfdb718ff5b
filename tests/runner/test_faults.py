"""Kills, crashes and cut connections."""

import os
import resource
import shutil
import signal
from pathlib import Path

import pytest
import torture
from lab import until

import pgsub
from pgsub.core.failpoints import Failpoint
from pgsub.pg.sessions import Session
from pgsub.sandbox.proxy import Proxy

LEDGER = "CREATE TABLE ledger (n int, pad text); ALTER TABLE ledger REPLICA IDENTITY FULL"
KEYED = "CREATE TABLE keyed (id int PRIMARY KEY, up int REFERENCES keyed, v int); INSERT INTO keyed VALUES (1, 1, 0)"
WRITE = "INSERT INTO ledger VALUES (1); UPDATE keyed SET v = v + 1"
LARGE = "INSERT INTO ledger SELECT g, repeat('x', 200) FROM generate_series(1, 20000) g"
# These are in the tests of their features.
ELSEWHERE = ("repair", "chunk_committed", "slice", "share", "cutover", "clone", "builtin", "slot", "apply_paused")


def spools(pid):
    return [
        link for link in map(os.readlink, Path(f"/proc/{pid}/fd").iterdir()) if "(deleted)" in link and "spool" in link
    ]


@pytest.mark.parametrize("point", [point for point in Failpoint if not point.startswith(ELSEWHERE)])
@pytest.mark.long
def test_a_kill_at_each_durable_step(lab, point):
    lab.source.sql(LEDGER, KEYED)
    lab.arm(point, "kill")
    with lab.source.writing(WRITE, pause=0.0005):
        lab.start()
        if point is Failpoint.REQUEST_SERVED:
            lab.api.resync("ledger")
        if point is Failpoint.SPOOL_WRITTEN:
            lab.source.sql(LARGE)
        lab.hit(point)
        lab.wait()
    lab.assert_equal()
    assert len(lab.slots()) == 1
    assert lab.problems() == ""
    assert (
        lab.target.value(
            "SELECT count(*) FROM pg_constraint WHERE contype IN ('p', 'f') AND convalidated AND conrelid = 'keyed'::regclass"
        )
        == 2
    )


@pytest.mark.parametrize("point", ["subscription_stored", "main_slot_created", "sync_slot_created", "syncdone_stored"])
@pytest.mark.long
def test_drop_finds_every_slot_after_a_crash(lab, point):
    lab.source.sql(LEDGER)
    lab.arm(point, "pause")
    lab.run()
    lab.hit(point)
    lab.stop(signal.SIGKILL)
    lab.api.drop()
    assert lab.slots() == []
    assert lab.source.value("SELECT count(*) FROM pg_publication") == 0


def test_workers_exit_when_their_parent_dies(lab):
    lab.source.sql(LEDGER)
    lab.arm("finishedcopy_stored", "pause")
    runner = lab.run()
    lab.hit("finishedcopy_stored")
    assert len(lab.workers()) == 2
    runner.kill()
    until(
        lambda: (
            not lab.target.value(
                "SELECT count(*) FROM pg_stat_activity WHERE application_name LIKE 'pgsub%' AND datname = current_database()"
            )
        )
    )


def test_a_restart_and_then_a_crash_of_the_target_loses_nothing(make_lab, own_server):
    """What a new runner reads may be committed and not flushed. Confirming that would lose it in the crash."""
    lab = make_lab(18, own_server())
    lab.source.sql(LEDGER)
    lab.start()
    os.kill(lab.target.value("SELECT pid FROM pg_stat_activity WHERE backend_type = 'walwriter'"), signal.SIGSTOP)
    for _ in range(20):  # until a batch has been committed between two of the runner's flushes
        lab.source.sql("INSERT INTO ledger VALUES (1)")
        lab.arm("apply_committed", "pause")
        lab.source.sql("INSERT INTO ledger VALUES (2)")
        lab.hit("apply_committed")
        if lab.target.value("SELECT pg_current_wal_insert_lsn() > pg_current_wal_flush_lsn()"):
            break
        lab.release("apply_committed")
    lab.stop(signal.SIGKILL)
    lab.release("apply_committed")
    stored = lab.target.value("SELECT lsn FROM pgsub.progress")
    lab.run()
    until(
        lambda: lab.source.value(
            "SELECT confirmed_flush_lsn >= %s FROM pg_replication_slots WHERE database = current_database()", stored
        )
    )
    lab.target.server.stop("immediate")
    lab.target.server.start()
    lab.assert_equal()


def test_an_idle_subscription_frees_the_sources_wal(make_lab, own_server):
    lab = make_lab(own_server())
    lab.source.sql(LEDGER)
    lab.start()
    with lab.source.server.connect() as elsewhere:
        elsewhere.execute("CREATE TABLE noise AS SELECT generate_series(1, 200000)")
    end = lab.source.value("SELECT pg_current_wal_flush_lsn()")

    def freed():
        lab.source.sql("CHECKPOINT")
        return lab.source.value("SELECT restart_lsn >= %s FROM pg_replication_slots", end)

    until(freed)


@pytest.mark.parametrize("stuck", [False, True])
def test_the_sources_shutdown_is_not_held_up(make_lab, own_server, stuck):
    lab = make_lab(own_server())
    lab.source.sql(LEDGER)
    lab.start()
    with lab.target.holding("LOCK ledger" if stuck else "SELECT"):
        lab.source.sql(*[LARGE.replace("200)", "1500)")] * 2 * stuck)  # more than the reader holds
        lab.source.server.stop("fast", seconds=20)
    lab.source.server.start()
    lab.source.sql("INSERT INTO ledger VALUES (1)")
    lab.assert_equal()


def test_a_spool_is_gone_after_commit_and_abort(lab):
    lab.source.sql(LEDGER)
    lab.env["TMPDIR"] = str(folder := lab.folder / "spool")
    folder.mkdir()
    lab.start()
    apply = lab.workers()["pgsub: default apply"]
    for ending in ("COMMIT", "ROLLBACK"):
        with lab.source.connect() as conn:
            conn.execute(f"BEGIN; {LARGE}")
            until(lambda: lab.wait() and spools(apply))
            assert list(folder.iterdir()) == []  # so a crash leaves nothing either
            conn.execute(ending)
        lab.assert_equal()
        assert spools(apply) == []


def test_a_full_spool_disk_stops_the_stream_and_loses_nothing(lab):
    lab.source.sql(LEDGER)
    lab.start()
    apply = lab.workers()["pgsub: default apply"]
    resource.prlimit(apply, resource.RLIMIT_FSIZE, (100_000, resource.RLIM_INFINITY))
    with lab.source.holding(LARGE):
        lab.source.sql("INSERT INTO ledger VALUES (1)")  # a commit inside it, so that it cannot be applied early
    assert "cannot spool" in lab.blocked().message
    resource.prlimit(apply, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY, resource.RLIM_INFINITY))
    lab.assert_equal()


def test_a_source_connection_that_is_cut_is_waited_out(lab):
    lab.source.sql(LEDGER)
    with Proxy(lab.source.server.port) as proxy:
        runner = lab.start("--source", f"{lab.source.conninfo} port={proxy.port}")
        apply = lab.workers()["pgsub: default apply"]
        proxy.cut()
        lab.source.sql("INSERT INTO ledger VALUES (1)")
        lab.assert_equal()
        assert runner.poll() is None and lab.workers()["pgsub: default apply"] == apply


@pytest.mark.long
def test_a_short_torture(make_lab, own_server):
    torture.run(make_lab(own_server(**torture.SETTINGS), own_server(**torture.SETTINGS)), faults=30, seed=1)


@pytest.mark.long
def test_a_torture_between_the_commits_of_several_writers(make_lab, own_server):
    lab = make_lab(own_server(**torture.SETTINGS), own_server(**torture.SETTINGS))
    print(torture.run(lab, faults=10, seed=1, only=["fail_between_shares"], patience=10))


def test_the_torture_notices_a_broken_handover(make_lab, own_server, tmp_path):
    """A copy of pgsub whose apply worker disregards S must not get through."""
    broken = shutil.copytree(Path(pgsub.__file__).parent, tmp_path / "broken" / "pgsub") / "pg" / "protocol" / "rows.py"
    assert "state.final_lsn >= table[0]" in broken.read_text()
    broken.write_text(broken.read_text().replace("state.final_lsn >= table[0]", "True"))
    servers = own_server(**torture.SETTINGS), own_server(**torture.SETTINGS)
    with pytest.raises(torture.Violation):
        for seed in range(5):  # the fault does no harm if apply catches up before it is asked for a position
            lab = make_lab(*servers)
            lab.env |= {"PYTHONPATH": str(tmp_path / "broken"), "PGSUB_PURE_PYTHON": "1"}
            torture.run(lab, faults=1, seed=seed, only=["resync_behind_apply"], patience=60)


def test_a_backend_that_computes_is_told_from_one_that_waits(lab):
    with Session(lab.source.conninfo, "source", "test", replication="database") as session:
        until(lambda: not session.is_computing())
        session.pgconn.send_query(b"DO $$ BEGIN WHILE clock_timestamp() < now() + '1 min' LOOP END LOOP; END $$")
        until(session.is_computing)
        lab.source.value("SELECT pg_terminate_backend(%s)", session.backend)
        until(lambda: not session.is_computing())


def test_an_error_that_ends_every_apply_worker_ends_a_wait(lab):
    lab.source.sql(KEYED)
    lab.start()
    lab.target.sql("ALTER TABLE pgsub.hold RENAME TO mislaid")
    assert "pgsub.hold" in lab.blocked().message
    lab.target.sql("ALTER TABLE pgsub.mislaid RENAME TO hold")
    lab.source.sql("UPDATE keyed SET v = 1")
    until(lambda: lab.api.status().healthy)
    lab.assert_equal()
