"""A cutover that moves the clients: PgBouncer's pools, the switch command, and other readers' slots."""

import os
import signal
import subprocess
from contextlib import ExitStack

import psycopg
import pytest
from lab import Db, Lab, kill_with_watchdog, need, until
from move.test_fence import held_at
from traffic import SALE, Sales

from pgsub.sandbox import processes
from pgsub.sandbox.pooler import Pooler, find_pgbouncer


@pytest.fixture
def make_pooler():
    """Starts the lab's stream, and a pooler in front of it."""
    need(find_pgbouncer(), "PgBouncer")

    def make(lab, pools=None, **options):
        lab.source.sql(SALE)
        lab.start()
        pools = {lab.source.name: lab.target.name} if pools is None else pools
        return stack.enter_context(Pooler(lab.source.server, lab.target.server, pools, **options))

    with ExitStack() as stack:
        yield make


@pytest.fixture
def pooler(lab, make_pooler):
    return make_pooler(lab)


@pytest.fixture
def sales(lab, pooler):
    with Sales(pooler.conninfo(lab.source.name)) as sales:
        yield sales
    assert sales.errors == []


def test_clients_see_no_error_on_the_way_there_and_back(lab, pooler, sales):
    lab.cli("cutover", "--yes", "--reverse", *pooler.options)
    sales.more()
    assert sales.missing_in(lab.source) and not sales.missing_in(lab.target)
    assert "--switch-command true" in lab.cli("rollback", "--yes", code=3).stderr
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
@pytest.mark.long
def test_a_killed_cutover_lets_the_clients_go_on_and_is_finished_by_the_same_command(lab, pooler, sales, point):
    lab.arm(f"cutover_{point}", "kill")
    lab.cli("cutover", "--yes", *pooler.options, code=-signal.SIGKILL)
    sales.more()
    assert not sales.missing_in(lab.target if point in ("decided", "done") else lab.source)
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
    lab.release("cutover_switched")
    os.kill(command.pid, signal.SIGCONT)
    assert command.wait(60) == 1
    sales.more()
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
    kill_with_watchdog(command)
    nowhere = f"{lab.target.conninfo} dbname=gone"
    assert lab.json("rollback", "--yes", "--target", nowhere, *pooler.options)["outcome"] == "undone"
    sales.more()
    assert not sales.missing_in(lab.source)


def test_a_cutover_without_the_pooler_is_refused_while_its_pools_may_be_paused(lab, pooler):
    with held_at(lab, "drained", *pooler.options) as (cutover, _):
        kill_with_watchdog(cutover)
    until(lambda: "may still be paused" in lab.problems())
    assert "the same --pgbouncer" in lab.cli("cutover", "--yes", code=3).stderr
    lab.cli("cutover", "--yes", *pooler.options)
    assert lab.api.status().healthy


def test_a_pool_of_the_fallback_entry_is_paused_and_resumed_though_it_is_not_listed(lab, make_pooler):
    twins = Lab(lab.source, Db(lab.target.server, lab.source.name), lab.folder, lab.forks)
    try:
        pooler = make_pooler(twins, pools={})
        with held_at(twins, "decided", *pooler.options) as (_, go_on), psycopg.connect(pooler.console) as console:
            until(lambda: console.pgconn.exec_(b"SHOW DATABASES").ntuples == 1)
            assert go_on()[0] == 0
        with Sales(pooler.conninfo(lab.source.name)) as sales:
            assert sales.errors == [] and not sales.missing_in(twins.target)
    finally:
        twins.close()


@pytest.mark.parametrize("by_socket", [False, True])
@pytest.mark.long
def test_every_process_on_a_shared_port_is_switched(lab, make_pooler, by_socket):
    pooler = make_pooler(lab, processes=3)
    console = pooler.own_consoles[0] if by_socket else pooler.console
    lab.cli("cutover", "--yes", "--pgbouncer", console, "--switch-command", pooler.switch_command)
    for own in pooler.own_consoles:
        with Sales(f"{own} dbname={lab.source.name}") as sales:
            assert sales.errors == [] and not sales.missing_in(lab.target)


@pytest.mark.long
def test_the_pause_ends_before_pgbouncer_would_disconnect_a_client(lab, make_pooler):
    pooler = make_pooler(lab, settings="query_wait_timeout = 6")
    slow = f'test "$PGSUB_SWITCH_TO" = source || sleep 60; {pooler.switch_command}'
    with Sales(pooler.conninfo(lab.source.name)) as sales:
        said = lab.cli("cutover", "--yes", "--pgbouncer", pooler.console, "--switch-command", slow, code=1).stderr
        sales.more()
    assert "allow more with PgBouncer's query_wait_timeout" in said and sales.errors == []


@pytest.mark.long
def test_the_pools_wait_until_the_lease_has_ended(lab, pooler, sales):
    lab.source.sql("CREATE UNLOGGED TABLE cache ()")
    with held_at(lab, "prepared", "--max-pause", "3", *pooler.options) as (_, go_on), lab.target.holding("TABLE cache"):
        assert go_on()[0] == 1
    sales.more()


def test_a_restart_during_the_pause_loses_no_write_of_a_cutover_that_then_gives_up(lab, pooler):
    with Sales(pooler.conninfo(lab.source.name)) as sales, held_at(lab, "switched", *pooler.options) as (cutover, _):
        pooler.restart()
        until(lambda: any("Connect to the old one" in str(error) for error in sales.errors))
        cutover.terminate()
        assert cutover.wait(60) > 0
        sales.more()
    assert not sales.missing_in(lab.source)


@pytest.mark.long
@pytest.mark.parametrize("command", ["rollback", "cutover"])
def test_the_target_stays_fenced_while_a_pool_may_lead_there(lab, pooler, command):
    with Sales(pooler.conninfo(lab.source.name)) as sales:
        with held_at(lab, "switched", *pooler.options) as (cutover, _):
            kill_with_watchdog(cutover)
        until(lambda: "the target stays fenced" in lab.problems())
        pooler.restart()
        until(lambda: any("Connect to the old one" in str(error) for error in sales.errors))
        lab.cli(command, "--yes", *pooler.options)
        sales.more()
    assert not sales.missing_in(lab.source if command == "rollback" else lab.target) and lab.api.status().healthy
    lab.target.sql("DELETE FROM sale WHERE false")


@pytest.mark.long
def test_an_interrupt_that_has_ended_the_outputs_reader_too_resumes_the_pools(lab, pooler, sales):
    (lab.folder / "queue.py").write_text("raise SystemExit")
    lab.arm("cutover_switched", "pause")
    options = "--pgbouncer", pooler.console, "--switch-command", f"echo switching; {pooler.switch_command}"
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    command = processes.command("cutover", "--yes", *options)
    with subprocess.Popen(command, env=lab.environment(), cwd=lab.folder, **streams) as cutover:
        lab.hit("cutover_switched")
        cutover.stdout.close()
        cutover.terminate()
        sales.more()
    assert not sales.missing_in(lab.source)


def test_types_whose_oids_change_are_named(lab, pooler):
    lab.target.sql("CREATE TABLE shifts_the_oids (); DROP TABLE shifts_the_oids")
    lab.source.sql("CREATE TYPE mood AS ENUM ('good')")
    assert "connected: public.mood" in lab.cli("cutover", "--yes", *pooler.options).stdout


def test_a_command_that_fails_after_done_is_no_success_and_is_run_again(lab):
    lab.source.sql(SALE)
    lab.start()
    failed = lab.cli("cutover", "--yes", "--switch-command", "echo no route; exit 7", code=3)
    assert "\ndone" in failed.stdout and "no route" in failed.stderr and "exit code 7" in failed.stderr
    lab.cli("cutover", "--yes", "--switch-command", f"touch {lab.folder / 'told'}")
    assert (lab.folder / "told").exists() and lab.slots() == []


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
