"""`pgsub demo`: a busy shop moves between two throwaway servers, and a worker is killed on the way."""

import os
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from importlib.resources import files
from typing import Self

import psycopg

from pgsub.api import Subscriber
from pgsub.core.errors import Blocked
from pgsub.core.sync import TableState
from pgsub.sandbox import processes
from pgsub.sandbox.pooler import Pooler, find_pgbouncer
from pgsub.sandbox.server import Server, digests, find_programs

Say = Callable[[str], None]


def run_demo(say: Say) -> None:
    folder = find_programs()
    with ExitStack() as stack:
        say(f"Starting two throwaway servers from {folder}")
        source, target = (stack.enter_context(Server(folder, tcp=False)) for _ in range(2))
        say("Loading a shop into the source, which then keeps selling. The target is empty.")
        with source.connect() as conn:
            conn.execute((files(__package__) / "shop.sql").read_text().encode())
        subscriber = Subscriber(source.conninfo(), target.conninfo())
        pooler = stack.enter_context(Pooler(source, target, {"postgres": "postgres"})) if find_pgbouncer() else None
        say(
            "Its clients connect through PgBouncer."
            if pooler
            else "With PgBouncer installed, they would be switched too."
        )
        with _Sales(pooler.conninfo("postgres") if pooler else source.conninfo()) as sales:
            say("\n$ pgsub run --source ... --target ...")
            runner = stack.enter_context(_running(source, target))
            _watch(target, runner, say)
            say("\n$ pgsub wait")
            subscriber.wait(120)
            status = subscriber.status()
            say(f"  {'healthy' if status.healthy else 'unhealthy'}, {status.lag_seconds} s behind the source")
            say("\n$ pgsub verify")
            verification = subscriber.verify()
            if not verification.equal:
                raise Blocked("the target differs from the source")
            rows = sum(table.rows for table in verification.tables)
            say(f"  {rows:,} rows are equal at {verification.lsn}, under live writes")
            _cut_over(subscriber, pooler, sales, say)
        say("\n$ pgsub run --source NEW --target OLD --endpos now    # the way back, which --reverse has kept open")
        Subscriber(target.conninfo(), source.conninfo()).run(endpos="now")
        say(f"\nThe shop made {sales.count:,} sales. Comparing every table without pgsub:")
        _compare(source, target, say)
        say("\n$ pgsub drop --yes")
        subscriber.drop()
    say("Both sides were equal. The servers and their files are gone.")


class _Sales:
    """A client that keeps selling on one connection, until its first error."""

    def __init__(self, conninfo: str) -> None:
        self.count = 0
        self.longest_wait = 0.0
        self.error: psycopg.Error | None = None
        self._closing = threading.Event()
        self._seller = threading.Thread(target=self._sell, args=[conninfo])

    def __enter__(self) -> Self:
        self._seller.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closing.set()
        self._seller.join()

    def _sell(self, conninfo: str) -> None:
        try:
            with psycopg.connect(conninfo, autocommit=True, prepare_threshold=None) as conn:
                while not self._closing.wait(0.002):
                    began = time.monotonic()
                    conn.execute("SELECT buy()")
                    self.longest_wait = max(self.longest_wait, time.monotonic() - began)
                    self.count += 1
        except psycopg.Error as error:
            self.error = error


def _cut_over(subscriber: Subscriber, pooler: Pooler | None, sales: _Sales, say: Say) -> None:
    if not pooler:
        say("\n$ pgsub cutover --reverse --yes")
        pause = subscriber.cutover(reverse=True).pause_seconds
        say(f"  done: writes were paused for {pause} s, and the source refuses them now")
        return
    say("\n$ pgsub cutover --reverse --yes --pgbouncer ... --switch-command ...")
    subscriber.cutover(reverse=True, pgbouncers=[pooler.console], switch_command=pooler.switch_command)
    before = sales.count
    time.sleep(0.5)
    if sales.error:
        raise Blocked("the shop's client has seen an error", str(sales.error))
    say(f"  done: the client saw no error, and waited {sales.longest_wait:.2f} s at most")
    say(f"  On the same connection, it has made {sales.count - before} further sales, on the target.")


def _compare(source: Server, target: Server, say: Say) -> None:
    with source.connect() as here, target.connect() as there:
        expected = digests(here)
        found = digests(there)
    for table, (rows, _) in sorted(expected.items()):
        say(f"  {table:20} {rows:>9,} rows  {'equal' if found.get(table) == expected[table] else 'DIFFERENT'}")
    if expected != found:
        raise Blocked("the target differs from the source")


@contextmanager
def _running(source: Server, target: Server) -> Iterator[subprocess.Popen[bytes]]:
    environment = processes.environment(source.conninfo(), target.conninfo())
    environment["PATH"] = os.pathsep.join([str(source.bin), *os.get_exec_path()])
    with (target.home / "pgsub.log").open("wb") as log:
        runner = subprocess.Popen(processes.command("run", "--jobs", "2"), env=environment, stderr=log)
    try:
        yield runner
    finally:
        runner.terminate()
        runner.wait()


def _watch(target: Server, runner: subprocess.Popen[bytes], say: Say) -> None:
    """Tell of each change of state, and kill the largest table's worker while it copies."""
    began = time.monotonic()
    killed = False
    states: dict[str, str] = {}
    with target.connect() as conn:
        while not states or set(states.values()) != {TableState.READY}:
            if runner.poll() is not None or time.monotonic() - began > 120:
                raise Blocked(
                    "the demo's subscription did not get ready", (target.home / "pgsub.log").read_text()[-800:]
                )
            time.sleep(0.005)
            if conn.execute("SELECT to_regclass('pgsub.subscription_rel')").fetchall() == [(None,)]:
                continue
            for table, state in conn.execute("SELECT table_name, state FROM pgsub.subscription_rel ORDER BY 1"):
                if states.get(table) != state:
                    states[table] = state
                    say(f"  {time.monotonic() - began:4.1f} s  {table:20} {TableState(state).name}")
            if not killed and states["public.page_views"] != TableState.INIT:
                for pid, title in processes.workers(runner.pid).items():
                    if title.endswith("sync public.page_views"):
                        with suppress(ProcessLookupError):
                            os.kill(pid, signal.SIGKILL)
                            killed = True
                            say(f"  {time.monotonic() - began:4.1f} s  kill -9 {pid}  ({title}); it is launched again")
