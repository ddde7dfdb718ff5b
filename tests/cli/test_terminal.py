"""The commands as a person meets them."""

import os
import pty
import select
import subprocess

import pytest
from lab import until

from pgsub.sandbox import processes
from pgsub.sandbox.pooler import find_pgbouncer


@pytest.mark.long
def test_the_demo_ends_equal():
    done = subprocess.run(processes.command("demo"), capture_output=True, text=True, check=True)
    assert "kill -9" in done.stdout and "Both sides were equal" in done.stdout
    assert ("saw no error" in done.stdout) == bool(find_pgbouncer())


def test_help_cuts_no_commands_summary(lab):
    lab.env["COLUMNS"] = "80"
    assert "..." not in lab.cli("--help").stdout.partition("Commands:")[2]


def test_version_names_the_row_loop(lab):
    assert "row loop: compiled" in lab.cli("--version").stdout
    lab.env["PGSUB_PURE_PYTHON"] = "1"
    assert "row loop: Python" in lab.cli("--version").stdout


def test_a_terminal_gets_bars_and_then_lag_and_elsewhere_gets_lines(lab):
    lab.source.sql("CREATE TABLE t (id int PRIMARY KEY)", "INSERT INTO t SELECT generate_series(1, 1234)")
    lab.arm("syncwait", "pause")
    ours, theirs = pty.openpty()
    environment = lab.environment() | {"TERM": "xterm", "COLUMNS": "80"}
    lab.runners.append(
        subprocess.Popen(processes.command("run"), env=environment, stderr=theirs, start_new_session=True)
    )
    screen = bytearray()

    def shows(text):
        while select.select([ours], [], [], 0)[0]:
            screen.extend(os.read(ours, 65536))
        return text.encode() in screen

    until(lambda: shows("1,234 rows") and shows("━"))
    assert not shows("…")
    lab.release("syncwait")
    until(lambda: shows("1 of 1 table ready, lag"))
    assert lab.stop() == 0
    for descriptor in (ours, theirs):
        os.close(descriptor)
    lab.start()
    assert "applying from" in lab.log and "\x1b" not in lab.log


def test_wait_may_start_first_and_times_out(lab):
    lab.source.sql("CREATE TABLE t (id int PRIMARY KEY)")
    assert "no subscription" in lab.cli("wait", "--timeout", "0.2", code=1).stderr
    waiting = subprocess.Popen(processes.command("wait", "--timeout", "60"), env=lab.environment())
    lab.run()
    assert waiting.wait() == 0


def test_wait_covers_asynchronous_commits(lab):
    lab.source.sql("CREATE TABLE t (id int PRIMARY KEY)")
    lab.start()
    for n in range(1, 6):
        lab.source.sql(f"SET LOCAL synchronous_commit = off; INSERT INTO t VALUES ({n})")
        lab.wait()
        assert lab.target.value("SELECT count(*) FROM t") == n
