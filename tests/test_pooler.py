"""A cutover that moves the clients: PgBouncer's pools, the switch command, and other readers' slots."""

import os
import signal

import psycopg
import pytest
from lab import until
from traffic import SALE, Sales

from pgsub.sandbox import processes
from pgsub.sandbox.pooler import Pooler, find_pgbouncer


@pytest.fixture
def pooler(lab):
    if not find_pgbouncer():
        pytest.skip("needs PgBouncer")
    lab.source.sql(SALE)
    lab.start()
    with Pooler(lab.source.server, lab.target.server, {lab.source.name: lab.target.name}) as pooler:
        yield pooler


@pytest.fixture
def sales(lab, pooler):
    with Sales(pooler.conninfo(lab.source.name)) as sales:
        yield sales
    assert sales.errors == []


def test_clients_see_no_error_on_the_way_there_and_back(lab, pooler, sales):
    lab.cli("cutover", "--yes", "--reverse", *pooler.options)
    sales.more()
    assert sales.missing_in(lab.source) and not sales.missing_in(lab.target)
    lab.cli("rollback", "--yes", *pooler.options)
    sales.more()
    assert sales.missing_in(lab.target) and not sales.missing_in(lab.source)


def test_a_switch_that_does_not_happen_leaves_the_clients_on_the_source(lab, pooler, sales):
    half_done = f'{pooler.switch_command} && test "$PGSUB_SWITCH_TO" = source'
    for command, cause in (("true", "and not to the target"), (half_done, "exit code 1")):
        said = lab.cli("cutover", "--yes", "--pgbouncer", pooler.console, "--switch-command", command, code=3)
        assert cause in said.stderr
        sales.more()
        assert not sales.missing_in(lab.source)


def test_bad_input_is_refused_before_the_fence(lab, pooler):
    def refusal(*options, code=3):
        said = lab.cli("cutover", "--yes", *options, code=code).stderr
        assert "fencing" not in said
        return said

    assert "--switch-command" in refusal("--pgbouncer", pooler.console, code=2)
    assert "admin_users" in refusal("--pgbouncer", lab.source.conninfo, "--switch-command", "true")
    assert "no logical slot nobody" in refusal("--carry-slot", "nobody")
    with Pooler(lab.source.server, lab.target.server, {"postgres": "postgres"}) as elsewhere:
        assert "no pool" in refusal(*elsewhere.options)


@pytest.mark.parametrize("point", ["switched", "fenced", "done", "decided"])
@pytest.mark.long(keep_one_in=4)
def test_a_killed_cutover_lets_the_clients_go_on_and_is_finished_by_the_same_command(lab, pooler, sales, point):
    lab.arm(f"cutover_{point}", "kill")
    lab.cli("cutover", "--yes", *pooler.options, code=-signal.SIGKILL)
    sales.more()
    assert not sales.missing_in(lab.target if point == "done" else lab.source)
    lab.cli("cutover", "--yes", *pooler.options)
    sales.more()
    assert sales.missing_in(lab.source) and not sales.missing_in(lab.target)


@pytest.mark.long
def test_a_suspended_cutover_does_not_keep_the_pools_paused(lab, pooler, sales):
    lab.arm("cutover_switched", "pause")
    command = lab.spawn("cutover", "--yes", "--max-pause", "5", *pooler.options)
    lab.hit("cutover_switched")
    os.kill(command.pid, signal.SIGSTOP)
    sales.more()
    assert command.wait(10) == -signal.SIGKILL
    assert not sales.missing_in(lab.source)


@pytest.mark.long
def test_a_switch_command_does_not_outlive_a_killed_cutover(lab, pooler, sales):
    noted = lab.folder / "pid"
    slow = (
        f'if [ "$PGSUB_SWITCH_TO" = target ]; then sleep 0.1; echo $$ > {noted}; sleep 60; fi; {pooler.switch_command}'
    )
    command = lab.spawn("cutover", "--yes", "--pgbouncer", pooler.console, "--switch-command", slow)
    pid = until(lambda: noted.exists() and noted.read_text().strip())
    command.kill()
    sales.more()
    with pytest.raises(ProcessLookupError):
        until(lambda: os.kill(int(pid), 0), seconds=20)
    assert not sales.missing_in(lab.source)


@pytest.mark.long
def test_a_second_signal_leaves_the_pools_to_the_watchdog(lab, pooler, sales):
    back = lab.folder / "back"
    slow = (
        f'if [ "$PGSUB_SWITCH_TO" = source -a ! -e {back} ]; then touch {back}; sleep 60; fi; {pooler.switch_command}'
    )
    lab.arm("cutover_switched", "pause")
    command = lab.spawn("cutover", "--yes", "--pgbouncer", pooler.console, "--switch-command", slow)
    lab.hit("cutover_switched")
    command.send_signal(signal.SIGINT)
    until(back.exists)
    command.send_signal(signal.SIGINT)
    sales.more(30)
    assert not sales.missing_in(lab.source)


@pytest.mark.long
def test_rollback_resumes_the_pools_of_a_lost_cutover_without_the_target(lab, pooler, sales):
    lab.arm("cutover_switched", "pause")
    command = lab.spawn("cutover", "--yes", *pooler.options)
    lab.hit("cutover_switched")
    for pid in (*processes.workers(command.pid), command.pid):
        os.kill(pid, signal.SIGKILL)
    nowhere = f"{lab.target.conninfo} dbname=gone"
    assert lab.json("rollback", "--yes", "--target", nowhere, *pooler.options)["outcome"] == "undone"
    sales.more()
    assert not sales.missing_in(lab.source)


def test_without_a_pooler_the_command_runs_after_done_and_another_readers_slot_goes_on(lab):
    slot, told = f"warehouse_{lab.source.name}", lab.folder / "told"
    lab.source.sql(SALE, f"SELECT pg_create_logical_replication_slot('{slot}', 'test_decoding')")
    assert slot in lab.cli("check").stdout
    lab.start()
    lab.source.sql("INSERT INTO sale (mark) VALUES (gen_random_uuid())")
    ask = f"{lab.target.server.bin}/psql -XAtc 'SELECT cutover FROM pgsub.subscription'"
    where = '-h "$PGSUB_SWITCH_HOST" -p "$PGSUB_SWITCH_PORT" -U postgres "$PGSUB_SWITCH_DATABASE"'
    result = lab.json("cutover", "--yes", "--carry-slot", slot, "--switch-command", f"{ask} {where} > {told}")
    assert told.read_text() == "done\n"
    lab.target.sql("INSERT INTO sale (mark) VALUES (gen_random_uuid())")
    changes = "SELECT substring(data FROM 'id.bigint.:(\\d+)') FROM pg_logical_slot_get_changes(%s, %s, NULL) WHERE data ~ '^table public'"
    assert lab.source.column(changes, slot, result["carried_slots"][slot]) == ["1"]
    assert lab.target.column(changes, slot, None) == ["2"]
    with pytest.raises(psycopg.errors.ReadOnlySqlTransaction):
        lab.source.sql("DELETE FROM sale")
