"""Starts a runner's launcher as a new process, which ends with the process that has started it.

The launcher forks its workers. A program that calls pgsub may have threads, connections and signal handlers, so it must
never be the one that forks. The new process gets a call through a pipe, and sends back its log, its status and its end.
"""

import logging
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection, Pipe

from setproctitle import setproctitle

from pgsub.core.errors import Error, Transient, explain
from pgsub.pg import programs
from pgsub.subscription.status import Status

Run = Callable[..., None]  # It can be pickled, and takes the keywords `stop`, `on_ready` and `on_status`.
_READY = "ready"
_OVER = "over"


class _ChildStop(threading.Event):
    """An event that also counts as set once the parent process is gone.

    A thread could watch for that instead, but the runner forks, and so must have no threads.
    """

    def __init__(self, parent: int) -> None:
        super().__init__()
        self._parent = parent

    def is_set(self) -> bool:
        return super().is_set() or os.getppid() != self._parent


@contextmanager
def _interrupt_blocked() -> Iterator[None]:
    """A process inherits the mask, so Ctrl-C does not reach it while it loads its modules."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


class Runner:
    """The starter's end of the pipe."""

    def __init__(self, name: str, run: Run, on_status: Callable[[Status], None] | None, told: Collection[str]) -> None:
        """The warnings that have been `told` are not logged again."""
        self._on_status = on_status
        self._told = told
        self.is_ready = False  # whether the subscription exists
        self.is_over = False
        self.failure: Error | None = None
        self._pipe, theirs = Pipe()
        with theirs, _interrupt_blocked():
            # It must find the very pgsub that the caller has, however that has come to be on its path.
            path = os.pathsep.join(each for each in sys.path if each and isinstance(each, str))
            command = programs.python("-m", __name__, str(os.getpid()), name)
            self._process = subprocess.Popen(command, stdin=theirs.fileno(), env=os.environ | {"PYTHONPATH": path})
        self._pipe.send((run, logging.getLogger("pgsub").getEffectiveLevel(), bool(on_status)))

    def listen(self, seconds: float | None) -> None:
        """Deal with the next message, if one comes in time."""
        try:
            message = self._pipe.recv() if self._pipe.poll(seconds) else None
        except (EOFError, OSError):
            message = Transient("the runner has ended")
        if isinstance(message, logging.LogRecord):
            if message.getMessage() not in self._told:
                logging.getLogger(message.name).handle(message)
        elif isinstance(message, Status) and self._on_status:
            self._on_status(message)
        elif isinstance(message, Error):
            self.failure = message
        self.is_ready |= message == _READY
        self.is_over |= message == _OVER or bool(self.failure)

    def listen_to_the_end(self) -> None:
        while not self.is_over:
            self.listen(None)

    def stop(self) -> None:
        self._process.terminate()

    def close(self) -> None:
        self.stop()
        self._pipe.close()
        self._process.wait()


def run_until(
    stop: threading.Event,
    name: str,
    run: Run,
    on_ready: Callable[[], None] | None,
    on_status: Callable[[Status], None] | None,
) -> None:
    """The callbacks are called in this thread."""
    runner = Runner(name, run, on_status, ())
    try:
        while not (runner.is_over or stop.is_set()):
            runner.listen(0.05)
            if runner.is_ready and on_ready:
                on_ready()
                on_ready = None
        if runner.failure:
            raise runner.failure
    finally:
        runner.close()


@contextmanager
def in_background(name: str, run: Run, told: Collection[str]) -> Iterator[Runner]:
    """Enter the block once the subscription exists. If another runner is alive, the new one stands by."""
    runner = Runner(name, run, None, told)
    listener = threading.Thread(target=runner.listen_to_the_end, name="runner", daemon=True)
    try:
        while not (runner.is_ready or runner.is_over):
            runner.listen(None)
        if runner.failure:
            raise runner.failure
        listener.start()
        yield runner
    finally:
        runner.stop()
        if listener.is_alive():
            listener.join()
        runner.close()


class _ToStarter(logging.Handler):
    def __init__(self, send: Callable[[object], None]) -> None:
        super().__init__()
        self._send = send

    def emit(self, record: logging.LogRecord) -> None:
        self._send(logging.makeLogRecord(vars(record) | {"msg": record.getMessage(), "args": None, "exc_info": None}))


def _serve(parent: int, name: str) -> None:
    stop = _ChildStop(parent)
    signal.signal(signal.SIGTERM, lambda *_: stop.set())
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The starter may have a fence to lift first.
    setproctitle(f"pgsub run {name}")  # On macOS, the first call must not come after a fork.
    pipe = Connection(os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    try:
        run, level, reports = pipe.recv()
    except EOFError:  # The starter has been interrupted before it could send the call.
        return
    sending = threading.Lock()

    def send(message: object) -> None:
        with sending, suppress(OSError):
            pipe.send(message)

    logging.getLogger("pgsub").addHandler(_ToStarter(send))
    logging.getLogger("pgsub").setLevel(level)
    try:
        run(stop=stop, on_ready=lambda: send(_READY), on_status=send if reports else None)
        send(_OVER)
    except Exception as error:
        send(explain(error))
    os._exit(0)


if __name__ == "__main__":
    _serve(int(sys.argv[1]), sys.argv[2])
