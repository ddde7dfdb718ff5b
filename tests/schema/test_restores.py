"""A server that comes back with less than it had: a source from a disk snapshot, and a target's unlogged table."""

import os
import re
import shutil
import signal
import subprocess

import pytest
from lab import until

TABLE = "CREATE TABLE t (id serial PRIMARY KEY, v text)"
INSERT = "INSERT INTO t (v) VALUES ('x')"
FILLER = "SELECT pg_logical_emit_message(false, 'filler', repeat('x', 1000000))"
PUT_BACK = "put back to an earlier state"


def crash(server, meanwhile=lambda: None):
    server.stop("immediate")
    meanwhile()
    server.start()


def take_snapshot(server):
    """Returns a function that puts the server back to it."""
    snapshot = server.home / "snapshot"
    crash(server, lambda: subprocess.run(["cp", "-a", server.data, snapshot], check=True))

    def swap():
        shutil.rmtree(server.data)
        snapshot.rename(server.data)

    return lambda: crash(server, swap)


@pytest.mark.parametrize(
    ("major", "lost", "new"),
    [
        (18, [INSERT], [FILLER, INSERT]),  # the commit that is gone tells, although the source has written past it
        (18, [FILLER], [INSERT, FILLER, FILLER]),  # here only the commit that is new does
        (13, [INSERT], [INSERT, FILLER]),  # one at the same position, with the same xid
    ],
)
@pytest.mark.long
def test_a_source_that_is_put_back_stops_the_run(make_lab, own_server, major, lost, new):
    lab = make_lab(own_server(major))
    lab.source.sql(TABLE, INSERT)
    lab.cli("run", "--endpos", "now")
    put_back = take_snapshot(lab.source.server)
    lab.source.sql(*lost)
    lab.cli("run", "--endpos", "now")
    rows = lab.target.digests()
    put_back()
    if lost == [FILLER]:
        assert PUT_BACK in lab.problems()
    lab.source.sql(*new)
    assert PUT_BACK in lab.cli("run", "--endpos", "now", code=3).stderr
    assert PUT_BACK in lab.problems() and PUT_BACK in lab.blocked().message
    assert lab.target.digests() == rows


@pytest.mark.long
def test_a_runner_goes_on_after_crashes_and_stops_when_its_source_is_put_back(make_lab, own_server):
    lab = make_lab(own_server(), 18)
    lab.source.sql(TABLE, "CREATE TABLE other (v int)")
    runner = lab.start("--table", "t", "--follow-ddl")
    large = "INSERT INTO {} (v) SELECT generate_series(1, 30000)"  # which is streamed, even where it is empty
    for last in (large.format("t"), large.format("other"), "ALTER TABLE t ADD w int", "TRUNCATE t"):
        lab.source.sql(INSERT, last)
        lab.wait()
        crash(lab.source.server)
    put_back = take_snapshot(lab.source.server)
    lab.source.sql(INSERT)
    lab.wait()
    assert lab.target.digests()["public.t"] == lab.source.digests()["public.t"]

    apply = lab.workers()["pgsub: default apply"]
    os.kill(apply, signal.SIGSTOP)
    put_back()
    lab.source.sql(INSERT, FILLER, INSERT)
    assert re.search(f"has restarted|{PUT_BACK}", lab.problems())
    os.kill(apply, signal.SIGCONT)
    assert runner.wait(60) == 3 and PUT_BACK in lab.log


def test_a_table_that_has_caught_up_with_lost_commits_is_not_handed_over(make_lab, own_server):
    lab = make_lab(own_server())
    lab.source.sql(TABLE)
    lab.arm("finishedcopy_stored", "pause")
    lab.run()
    lab.hit("finishedcopy_stored")
    lab.stop(signal.SIGKILL)
    lab.release("finishedcopy_stored")
    put_back = take_snapshot(lab.source.server)
    stream = lab.target.rows("SELECT lsn, trace FROM pgsub.progress")[0]
    lab.source.sql(INSERT)
    lab.arm("syncwait", "pause")
    lab.run()
    lab.hit("syncwait")
    lab.stop(signal.SIGKILL)
    lab.release("syncwait")
    lab.target.rows("UPDATE pgsub.progress SET lsn = %s, trace = %s::int8[] RETURNING 1", *stream)  # as if it lagged
    put_back()
    lab.source.sql("INSERT INTO t (v) VALUES ('new')", FILLER)
    lab.run()
    error = lab.blocked()
    assert PUT_BACK in error.message and "resync" in error.hint
    lab.api.resync("t")
    lab.assert_equal()


def test_an_unlogged_table_on_the_target_loses_no_rows_in_silence(make_lab, own_server):
    lab = make_lab(18, own_server())
    lab.source.sql(TABLE, INSERT)
    lab.target.sql(f"{TABLE} PARTITION BY RANGE (id)", "CREATE UNLOGGED TABLE part PARTITION OF t DEFAULT")
    logged = "ALTER TABLE public.part SET LOGGED;"
    assert logged in lab.cli("run", code=3).stderr
    lab.target.sql(logged)
    lab.start()
    lab.target.sql("ALTER TABLE part SET UNLOGGED")
    assert logged in lab.problems()
    until(lambda: lab.target.rows("TABLE pgsub.unlogged"))
    lab.target.sql(logged)
    lab.wait()  # no crash has come between

    lab.stop()
    lab.target.sql("ALTER TABLE part SET UNLOGGED")
    crash(lab.target.server)
    assert "has crashed" in lab.cli("run", "--no-loop", "--endpos", "now", code=3).stderr
    lab.target.sql(logged)
    lab.run()
    assert "resync" in lab.blocked().hint
    lab.api.resync("t")
    lab.wait()
    assert lab.target.rows("TABLE t") == lab.source.rows("TABLE t") != []


def test_an_archive_entry_of_an_unknown_kind_is_a_finding(lab, tmp_path):
    """The real pg_dump runs, and one kind gets another name of the same length in its archive."""
    (wrapper := tmp_path / "pg_dump").write_text(
        f"""#!/bin/sh\n{lab.source.server.bin / "pg_dump"} "$@" | LC_ALL=C sed 's/\\x00COLLATION\\x00/\\x00COLLISION\\x00/'"""
    )
    wrapper.chmod(0o755)
    lab.env |= {"PATH": f"{tmp_path}:{os.environ['PATH']}", "PGSUB_CACHE": str(tmp_path)}
    lab.source.sql("""CREATE TABLE t (id int PRIMARY KEY); CREATE COLLATION plain FROM "C" """)
    assert "a kind that pgsub does not know" in lab.cli("check", code=3).stdout
    assert "a kind that pgsub does not know" in lab.cli("migrate", "--yes", code=3).stderr
