"""A process that ends the pause if the cutover's own process is killed or stands still.

A lease runs out by itself. But a decided fence stays, and a pool stays paused, until someone acts, and the runner of a
`migrate` ends with that command. So this process outlives the cutover, and does what that would have done after an
error. The cutover tells it of each step before taking it. The end of the pipe tells of a death, and the clock of a
standstill.

A cutover that wakes up later finds its time over and its backends ended, and learns the outcome from the databases.
"""

import logging
import os
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from multiprocessing.connection import Connection, Pipe

from pgsub.core.errors import Error, Transient
from pgsub.core.polling import backoff
from pgsub.move.cutover import recovery, switch_command, tidying, undoing
from pgsub.move.cutover.pause import Pause
from pgsub.move.cutover.switch import Switch, SwitchState
from pgsub.pg import programs
from pgsub.pg.sessions import Endpoints, Reconnecting

log = logging.getLogger("pgsub.watchdog")

_START_SECONDS = 120.0  # for a busy machine, and a pooler of many processes
_LENIENCE_SECONDS = 15.0
_INSIST_SECONDS = 3600.0  # for so long it waits for a server, while the application has no database


@dataclass(frozen=True)
class _Orders:
    databases: Sequence[Endpoints]
    fence: str
    switch: SwitchState
    max_pause: float
    ends_at: float = 0.0  # when the leases do. The monotonic clock is the same for all processes.
    may_be_decided: bool = False
    overdue_at: float | None = None  # from when on to act although the cutover is alive
    wants_answer: bool = False


class Watchdog:
    """The cutover's end of the pipe. Unless the watchdog has been dismissed, closing that sets it to work."""

    def __init__(self, databases: Sequence[Endpoints], fence: str, switch: Switch, pause: Pause) -> None:
        self._databases = databases
        self._fence = fence
        self._switch = switch
        self._pause = pause
        self._overdue_at: float | None = None
        self._pipe, theirs = Pipe()
        with theirs:
            command = programs.python("-m", __name__)
            self._process = subprocess.Popen(
                command, stdin=theirs.fileno(), stdout=subprocess.DEVNULL, start_new_session=True
            )
        self._is_armed = False
        self._is_lenient = False

    def _orders(self) -> _Orders:
        pause = self._pause
        return _Orders(
            self._databases,
            self._fence,
            self._switch.state,
            pause.limit,
            pause.ends_at,
            pause.deciding,
            self._overdue_at,
        )

    def arm(self) -> None:
        """Raises unless the watchdog is running, and has connected to the pooler."""
        self._overdue_at = None
        failure = "it has not answered"
        with suppress(EOFError, OSError):
            self._pipe.send(replace(self._orders(), wants_answer=True))
            if self._pipe.poll(_START_SECONDS):
                failure = self._pipe.recv()
        if failure:
            raise Transient(f"the cutover's watchdog cannot start: {failure}", "Nothing has been fenced or paused.")
        self._is_armed = True

    def tell(self) -> None:
        if self._is_lenient:
            command = switch_command.SECONDS if self._switch.state.running else 0
            self._overdue_at = time.monotonic() + _LENIENCE_SECONDS + command
        if self._is_armed:
            with suppress(OSError):
                self._pipe.send(self._orders())

    def act_at(self, moment: float | None) -> None:
        self._overdue_at = moment
        self._is_lenient = False
        self.tell()

    def hold_back(self) -> None:
        """The cutover is ending the pause itself. The watchdog acts only if it is not heard of for a while."""
        self._is_lenient = True
        self.tell()

    def dismiss(self) -> None:
        self._is_armed = False
        self._process.kill()

    def close(self) -> None:
        if not self._is_armed:
            self.dismiss()
        self._pipe.close()
        threading.Thread(target=self._process.wait, name="watchdog", daemon=True).start()


def _await_failure(pipe: Connection) -> tuple[_Orders, Switch] | None:
    """Returns once the cutover's process is dead or overdue."""
    orders: _Orders | None = None
    switch: Switch | None = None
    with suppress(EOFError, OSError):
        while pipe.poll(max(0.0, orders.overdue_at - time.monotonic()) if orders and orders.overdue_at else None):
            orders = pipe.recv()
            assert orders
            if switch and not orders.wants_answer:
                switch.state = orders.switch
                continue
            switch = Switch(orders.switch)
            try:
                switch.connect(to_pause=False)
            except Error as error:
                pipe.send(error.message)
            else:
                pipe.send("")
    return (orders, switch) if orders and switch else None


def _recover(orders: _Orders, switch: Switch) -> None:
    databases = orders.databases
    if switch.state.running:
        switch_command.end(switch.state.running)

    @cache
    def go_back() -> bool:
        for finding in switch.back():
            log.warning("%s", finding)
        return not switch.state.has_run

    sources = [(each, Reconnecting(partial(each.source, undoing.RECOVERY))) for each in databases]
    is_open = partial(
        undoing.sources_are_open, sources, orders.fence, orders.ends_at, may_be_decided=orders.may_be_decided
    )
    deadline = time.monotonic() + _INSIST_SECONDS
    for failures in range(sys.maxsize):
        if has_database := is_open(insists=switch.has_pooler):
            go_back()
        try:
            settled = recovery.settle(databases, orders.max_pause, go_back if switch.has_pooler else None)
            break
        except Transient as error:
            if has_database or not orders.may_be_decided or time.monotonic() > deadline:
                raise
            log.warning("writes are paused, and the watchdog keeps trying: %s", error.message)
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())  # or its reader would wait for this process
        time.sleep(min(1.0, backoff(failures)))
    if not settled.is_done:
        log.warning(recovery.UNDONE_AFTER_INTERRUPT)
        return
    problems = []
    if not switch.state.has_finished:
        problems = switch.finish()
        seconds = recovery.pause_seconds(databases, ends_now=bool(switch.means))
        log.warning("the cutover has been interrupted, and is done all the same, after a pause of %.2f s", seconds or 0)
    if switch.state.has_succeeded:
        recovery.note_switched(databases)
    for finding in (*settled.warnings, *problems, *tidying.tidy_up(databases)):
        log.warning("%s", finding)


def main() -> None:
    logging.basicConfig(format="pgsub watchdog: %(message)s")
    if found := _await_failure(Connection(os.dup(sys.stdin.fileno()))):
        try:
            _recover(*found)
        except Error as error:
            log.warning("%s", error)


if __name__ == "__main__":
    main()
