"""One command does a move, and what pgsub prints stays readable on a database of many tables."""

import os
import pty
import select
import signal
import subprocess

import pytest
from lab import until
from schema.test_schema import as_plain_role

from pgsub.core import causes
from pgsub.sandbox import processes
from pgsub.subscription.progress import Pace, Progress, Sample

SALE = "CREATE TABLE sale (id serial PRIMARY KEY); INSERT INTO sale DEFAULT VALUES"


def tables(count, columns):
    return "".join(f"CREATE TABLE table_{n} ({columns});" for n in range(count))


def test_migrate_goes_on_after_a_kill_and_says_done_again(lab):
    lab.source.sql(SALE)
    assert "--yes" in lab.cli("migrate", code=2).stderr
    lab.arm("cutover_drained", "kill")
    lab.cli("migrate", "--yes", code=-signal.SIGKILL)
    assert lab.json("migrate", "--yes")["outcome"] == lab.json("migrate", "--yes")["outcome"] == "done"
    lab.assert_same_database()


def test_migrate_fences_nothing_if_there_is_a_blocker_or_a_row_differs(lab):
    lab.source.sql(SALE, "CREATE TABLE visit (page text)")
    assert "public.visit has no replica identity" in lab.cli("migrate", "--yes", code=3).stderr
    assert lab.slots() == []
    lab.cli("run", "--set-replica-identity", "--endpos", "now")
    lab.target.sql("DELETE FROM sale")
    assert "differ from the source's in public.sale" in lab.cli("migrate", "--yes", code=3).stderr
    lab.source.sql("INSERT INTO sale DEFAULT VALUES")


def test_migrate_streams_while_it_asks_and_carries_a_deployment_from_then(lab):
    lab.source.sql(SALE)
    ours, theirs = pty.openpty()
    streams = {"stdin": theirs, "stdout": theirs, "stderr": theirs}
    migrate = subprocess.Popen(processes.command("migrate"), env=lab.environment(), start_new_session=True, **streams)
    lab.runners.append(migrate)
    screen = bytearray()

    def shows(text):
        while select.select([ours], [], [], 0)[0]:
            screen.extend(os.read(ours, 65536))
        return text.encode() in screen

    until(lambda: shows("[y/N]"))
    lab.source.sql("INSERT INTO sale DEFAULT VALUES")
    until(lambda: lab.target.value("SELECT count(*) FROM sale") == 2)
    lab.source.sql("ALTER TABLE sale ADD note text; UPDATE sale SET note = 'x'")
    os.write(ours, b"y\n")
    until(lambda: shows("move the application to the target"))
    assert migrate.wait(60) == 0
    lab.assert_same_database()
    for descriptor in (ours, theirs):
        os.close(descriptor)


def test_one_cause_is_one_finding_and_its_sql_and_json_are_complete(lab):
    lab.source.sql(tables(120, "v int"))
    said = lab.cli("check", code=3).stdout
    assert "120 objects" in said and len(said) < 80 * 24
    assert sum(finding["level"] == "blocker" for finding in lab.json("check", code=3)["findings"]) == 120
    lab.source.psql(lab.cli("check", "--sql", code=3).stdout)
    lab.cli("check")


def test_status_leads_with_the_whole_and_tells_a_missing_grant_once(lab):
    as_plain_role(lab, "operator")
    lab.source.sql(tables(30, "id int PRIMARY KEY"), user="operator")
    lab.start()
    healthy = lab.cli("status").stdout
    assert "healthy, streaming\n30 of 30 tables ready" in healthy and "table_" not in healthy
    assert "table_29" in lab.cli("status", "--all").stdout
    lab.source.sql("REVOKE SELECT ON ALL TABLES IN SCHEMA public FROM operator")
    lab.api.resync("table_*")
    until(lambda: sum(bool(table.error) for table in lab.api.status().tables) == 30)
    said = lab.cli("status", code=3).stdout
    assert said.count("PROBLEM") == 1 and "30 objects" in said and len(said.splitlines()) <= 24
    assert lab.log.count("ERROR") <= 2
    progress = lab.json("status", code=3)["progress"]
    assert (progress["phase"], progress["copied_share"]) == ("copying", 0)


def test_a_long_wait_names_the_holder_of_its_lock(lab):
    lab.source.sql(SALE)
    lab.start()
    with lab.target.holding("LOCK sale") as holder:
        lab.source.sql("INSERT INTO sale DEFAULT VALUES")
        said = lab.cli("wait", "--timeout", "11", code=1).stderr
        assert "still waiting" in said and f"behind a lock of pid {holder.info.backend_pid} " in said


@pytest.mark.parametrize(
    ("marker", "way"), [("rds_superuser", "DB parameter group"), ("cloudsqlsuperuser", "database flags")]
)
def test_a_managed_service_gets_its_own_way(make_lab, own_server, marker, way):
    lab = make_lab(own_server())
    as_plain_role(lab, f"tenant_{marker}")
    lab.source.sql(f"CREATE ROLE {marker}")
    said = lab.cli("check").stdout
    assert way in said and "ALTER SYSTEM" not in said


def test_causes_differ_by_their_words_and_not_by_their_names():
    same = [
        "cannot copy public.a: permission denied for table a (on the source)",
        'cannot copy "My Schema"."B": permission denied for table B (on the source)',
    ]
    other = "cannot copy public.c: permission denied for table c (on the target)"
    assert causes.grouped([*same, other, *same], str) == [same * 2, [other]]


def test_rates_are_those_of_the_last_half_minute():
    pace = Pace()
    for second in range(0, 100, 5):
        rates = pace.add(Sample(second, max(0, second - 10) * 10**6, 10**9 - second * 10**6, second * 10))
    progress = Progress("copying", total_bytes=10**8, copied_share=0.5, wal_allowance_bytes=600)
    progress.project(rates)
    assert (progress.copy_seconds_left, progress.lag_trend, progress.wal_seconds_left) == (50, "shrinking", 60)


def test_there_is_no_estimate_before_it_means_something():
    def rates(*amounts, every=3, conditions=lambda _: None):
        pace = Pace()
        found = [pace.add(Sample(n * every, amount, 0, 0, conditions(n))) for n, amount in enumerate(amounts)]
        return found[-1].copied

    assert rates(0, 18, 36, 54, 72, 90) is None
    assert rates(0, 10**9, 2 * 10**9, 3 * 10**9, every=1) is None
    assert rates(0, 0, 0, 0, 0, 10**9) is None
    steady = [n * 3 * 10**6 for n in range(8)]
    assert rates(*steady) == 10**6
    assert rates(*steady, conditions=lambda n: n > 5) is None
    assert rates(*steady, 0) is None
    in_bursts = [n // 40 * 120 * 10**6 for n in range(155)]
    assert rates(*in_bursts) == 10**6
    assert rates(*steady, *steady[-1:] * 20) < 10**6 / 3
