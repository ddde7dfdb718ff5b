"""The process that `pgsub run` is. Like the postmaster, it forks every worker and does no other work.

It has no connection and no thread, which makes it safe to fork from, with every module loaded already.
"""

import gc
import logging
import multiprocessing
import os
import secrets
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path

from setproctitle import setproctitle

from pgsub.core.errors import Error, Refused, Transient, Usage, explain
from pgsub.core.polling import backoff
from pgsub.pg.sessions import Endpoints
from pgsub.runner import apply_worker, budget, tablesync
from pgsub.runner.channel import (
    APPLY,
    METRICS,
    RECOVERY,
    SCOUT,
    Abandoned,
    Allowance,
    Channel,
    Connected,
    Databases,
    Demand,
    Ended,
    Envelope,
    Exited,
    Kill,
    Launch,
    Restarted,
)
from pgsub.runner.options import RunOptions, WholeServer
from pgsub.state.store import Subscription
from pgsub.subscription.merging import merged
from pgsub.subscription.status import Status

log = logging.getLogger(__name__)

_GRACE_SECONDS = 2.0
_SCOUT_SECONDS = 5.0
_LATE_RETRY_SECONDS = 15.0  # A new database that is refused is tried again, and does not stop the others.

_Address = tuple[str, int]  # A worker's database and number.
_METRICS = ("", METRICS)
_SCOUT = ("", SCOUT)
_RECOVERY = ("", RECOVERY)
_TITLES = {APPLY: "apply", METRICS: "metrics", SCOUT: "scout", RECOVERY: "recovery"}


@dataclass
class _Child:
    process: BaseProcess
    connection: Connection


def _listen(address: str) -> socket.socket:
    host, _, port = (address if ":" in address else f"localhost:{address}").rpartition(":")
    if "/" in host or not port.isdecimal() or int(port) > 65535:
        raise Usage(f"--metrics takes HOST:PORT, not {address}")
    try:
        return socket.create_server(
            (host.strip("[]"), int(port)), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        )
    except OSError as error:
        raise Transient(f"cannot serve metrics on {address}: {error.strerror}") from None


def _release_inherited_files(keep: set[int]) -> None:
    """In a new worker, point every inherited file descriptor at /dev/null, except those to `keep`.

    A pipe or a socket stays open while any process holds it. Without this, a sibling would not notice the launcher's
    death. The descriptors are replaced instead of closed, since the Python objects that own them may still close their
    numbers.
    """
    null = os.open(os.devnull, os.O_RDWR)
    for number in {int(entry.name) for entry in Path("/dev/fd").iterdir()} - {0, 1, 2, null, *keep}:
        os.dup2(null, number, inheritable=False)


@dataclass
class _Database:
    """One subscription, and what has become of its apply workers."""

    endpoints: Endpoints
    options: RunOptions
    is_late: bool = False  # whether it was created on the source during this run
    connected: bool = False
    subscription: Subscription | None = None
    ended: Ended | None = None
    is_over: bool = False
    failures: int = 0
    began: float = 0.0
    start_at: float | None = 0.0  # when its next apply worker is due. None while it has one.


class Launcher:
    def __init__(
        self,
        databases: Sequence[Endpoints],
        options: RunOptions,
        show: Callable[[Status], None] | None,
        ready: Callable[[], None],
        recover: Callable[[], None],
        whole_server: WholeServer | None = None,
    ) -> None:
        """`recover` ends a cutover that has been abandoned. It runs in a worker."""
        self._recover = recover
        self._ready: Callable[[], None] | None = ready
        self._listener = _listen(options.metrics) if options.metrics else None
        self._endpoints = whole_server.endpoints if whole_server else databases[0]
        self._whole_server = whole_server
        self._options = replace(options, reports=bool(show), until_now=options.endpos == "now")
        self._show = show
        self._databases = {each.database: _Database(each, self._options) for each in databases}
        self._children: dict[_Address, _Child] = {}
        # This goes into application_name, so that an apply worker can recognize its predecessor's connection.
        self._token = secrets.token_hex(4)
        self._demands: dict[str, Demand] = {}
        self._allowances: dict[str, Allowance] = {}
        self._statuses: dict[str, Status] = {}
        self._scout_at = 0.0
        self._is_ending = False
        self._stop = threading.Event()  # `run` is given the real one.

    def run(self, stop: threading.Event) -> None:
        """Returns when told to stop, or when the run is over. Raises the error that ends it."""
        self._stop = stop
        try:
            while not stop.is_set() and not self._is_over:
                self._start_what_is_due()
                self._receive(0.1)
        except Error:
            if not stop.is_set():
                raise
        finally:
            self._end_all()
            if self._listener:
                self._listener.close()

    @property
    def _is_over(self) -> bool:
        return all(each.is_over for each in self._databases.values()) and _RECOVERY not in self._children

    def _start_what_is_due(self) -> None:
        now = time.monotonic()
        for name, database in self._databases.items():
            if database.start_at is not None and now >= database.start_at:
                database.start_at = None
                database.began = now
                database.ended = None
                self._fork((name, APPLY), apply_worker.main, database.options, self._token, database.subscription)
        if self._listener and _METRICS not in self._children:
            from pgsub.runner import metrics  # which most runs do without

            self._fork(_METRICS, metrics.main, self._listener, list(self._databases))
        if self._whole_server and not self._options.endpos and now >= self._scout_at and _SCOUT not in self._children:
            self._scout_at = now + _SCOUT_SECONDS
            known = [name for name, database in self._databases.items() if database.subscription]
            self._fork(_SCOUT, _scout, partial(self._whole_server.scout, known))

    def _receive(self, seconds: float) -> None:
        addresses = {child.connection: address for address, child in self._children.items()}
        for connection in wait(list(addresses), seconds):
            assert isinstance(connection, Connection)
            address = addresses[connection]
            if address not in self._children:  # it has ended with its apply worker
                continue
            try:
                message = connection.recv()
            except (EOFError, OSError):
                self._exited(address)
            else:
                self._handle(address, message)

    def _exited(self, address: _Address) -> None:
        name, number = address
        code = self._reap(address)
        if number > APPLY:
            self._send((name, APPLY), Envelope(number, Exited(code)))
        elif number == APPLY:
            # Tablesync workers end with the apply worker, since its successor would know nothing of their handovers.
            for other in [each for each in self._children if each[0] == name and each[1] > APPLY]:
                self._reap(other, kill=True)
            self._deal(name, Demand())
            if not (self._is_ending or self._stop.is_set()):  # A service manager signals the workers too.
                self._after_apply_worker(self._databases[name], code)

    def _after_apply_worker(self, database: _Database, code: int | None) -> None:
        """Schedule the next apply worker, or raise the error that ends the run."""
        error = (
            database.ended.error if database.ended else Transient(f"the apply worker {tablesync.how_it_ended(code)}")
        )
        if error is None:
            database.is_over = True
            return
        is_final = self._is_final(database, error)
        if is_final and not (database.is_late and self._options.loop):
            with database.endpoints.naming_errors():
                raise error
        log.error("%s", database.endpoints.about(str(error)))
        self._send(_METRICS, Envelope(APPLY, Restarted("apply"), database.endpoints.database))
        # Back off only from a worker that keeps failing at its start.
        database.failures = database.failures + 1 if database.ended and time.monotonic() - database.began < 2 else 0
        database.start_at = time.monotonic() + (_LATE_RETRY_SECONDS if is_final else backoff(database.failures))

    def _is_final(self, database: _Database, error: Error) -> bool:
        """Whether an error would end the run. Otherwise the apply worker is started again."""
        if isinstance(error, Transient):
            never_connected = database.ended is not None and not database.connected and not self._whole_server
            return not self._options.loop or never_connected
        return not self._options.loop or isinstance(error, Refused) or not database.subscription

    def _handle(self, sender: _Address, message: object) -> None:
        name, number = sender
        match message:
            case logging.LogRecord():
                message.msg = f"{name}: {message.msg}" if name else message.msg
                logging.getLogger(message.name).handle(message)
            case Envelope(worker, content):
                self._send(_METRICS if worker == METRICS else (name, worker), Envelope(number, content, name))
            case Launch(worker):
                self._fork((name, worker), tablesync.main, self._databases[name].options, message)
            case Kill(worker) if (name, worker) in self._children:
                self._children[name, worker].process.kill()
            case Demand():
                self._deal(name, message)
            case Connected(subscription, endpos):
                database = self._databases[name]
                database.connected = True
                database.subscription = subscription
                database.options = replace(database.options, endpos=endpos)
                if self._ready and all(each.subscription for each in self._databases.values()):
                    self._ready()
                    self._ready = None
            case Ended():
                self._databases[name].ended = message
            case Abandoned() if _RECOVERY not in self._children and not self._is_ending:
                self._fork(_RECOVERY, _recover, self._recover)
            case Databases(names):
                self._add(names)
            case Status() if self._show:
                self._statuses[name] = message
                if name == min(self._statuses):
                    self._show(merged(message.name, self._statuses) if name else message)

    def _add(self, names: list[str]) -> None:
        """`names` are the databases that have no subscription. A late one that is gone again is given up."""
        for name in names:
            self._databases.setdefault(name, _Database(self._endpoints.of_database(name), self._options, is_late=True))
        for name, database in list(self._databases.items()):
            if database.is_late and not database.subscription and database.start_at and name not in names:
                del self._databases[name]
        self._send(_METRICS, Databases(list(self._databases)))

    def _deal(self, name: str, demand: Demand) -> None:
        self._demands[name] = demand
        before = self._allowances
        self._allowances = budget.deal(self._options.jobs, self._demands, before)
        for each, allowance in self._allowances.items():
            if each == name or allowance != before.get(each):
                self._send((each, APPLY), allowance)

    def _send(self, address: _Address, message: object) -> None:
        if address in self._children:
            with suppress(OSError):  # its death is noticed on reading
                self._children[address].connection.send(message)

    def _fork(self, address: _Address, main: Callable[..., None], *args: object) -> None:
        name, number = address
        endpoints = self._databases[name].endpoints if number >= APPLY else self._endpoints
        ours, theirs = multiprocessing.Pipe()

        def start() -> None:
            signal.signal(signal.SIGINT, signal.SIG_IGN)
            signal.signal(signal.SIGHUP, signal.SIG_IGN)
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            setproctitle(f"{endpoints.title} {_TITLES.get(number, 'sync')}")
            _release_inherited_files(
                {theirs.fileno(), *(each.fileno() for each in args if isinstance(each, socket.socket))}
            )
            gc.freeze()
            bytes(30 << 20)  # once glibc has freed a block this large, it reuses smaller ones instead of unmapping them
            sys.setswitchinterval(0.001)
            channel = Channel(theirs)
            logger = logging.getLogger("pgsub")
            logger.handlers = [channel]
            logger.propagate = False
            main(channel, endpoints, *args)

        # The worker is a daemon, so that the interpreter does not wait for it on exit.
        process = multiprocessing.get_context("fork").Process(target=start, daemon=True)
        process.start()
        theirs.close()
        self._children[address] = _Child(process, ours)

    def _reap(self, address: _Address, *, kill: bool = False) -> int | None:
        child = self._children.pop(address)
        if kill:
            child.process.kill()
        child.process.join()
        child.connection.close()
        return child.process.exitcode

    def _end_all(self) -> None:
        """The apply workers first get a moment to confirm their positions."""
        self._is_ending = True
        deadline = time.monotonic() + _GRACE_SECONDS
        for (_, number), child in self._children.items():
            if number == APPLY:
                child.process.terminate()
        while any(number == APPLY for _, number in self._children) and time.monotonic() < deadline:
            self._receive(0.05)
        for address in list(self._children):
            self._reap(address, kill=True)


def _recover(_channel: Channel, _: Endpoints, recover: Callable[[], None]) -> None:
    try:
        recover()
    except Exception as error:
        log.error("cannot end the cutover's pause yet: %s", explain(error))


def _scout(channel: Channel, _: Endpoints, look: Callable[[], list[str]]) -> None:
    try:
        channel.send(Databases(look()))
    except Transient as error:
        log.debug("cannot look for new databases: %s", error.message)  # the streams report such an outage
    except Exception as error:
        log.error("%s", explain(error))
