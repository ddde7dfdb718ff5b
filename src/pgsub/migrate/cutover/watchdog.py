"""A process that resumes the pooler's pools if the cutover's own process is killed or suspended.

The fence is a lease, but a pool stays paused until someone resumes it. So this process outlives the cutover, and does
what that would have done after an error. The cutover keeps sending it the switch's state, so the end of those messages
tells of a death, and their absence of a suspension.

A cutover that is suspended beyond its pause is killed first. Woken later, it could switch pools that are running again.
"""

import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection, Pipe

from pgsub.db import Endpoints
from pgsub.errors import Error, Transient
from pgsub.findings import Finding
from pgsub.migrate.cutover import undoing
from pgsub.migrate.cutover.switch import Switch

_HEARTBEAT_SECONDS = 0.1
_SILENT_SECONDS = 5.0

_State = tuple[Sequence[Endpoints], Switch]


@contextmanager
def watching(databases: Sequence[Endpoints], switch: Switch, max_pause: float) -> Iterator[Callable[[], None]]:
    """Yields a call that sends the switch's state at once. Make it before each step that changes the pooler."""
    if not switch.has_pooler:
        yield lambda: None
        return
    theirs, ours = Pipe(duplex=False)
    sending = threading.Lock()
    over = threading.Event()

    def tell() -> None:
        with sending, suppress(OSError):
            ours.send((databases, switch))

    def beat() -> None:
        while not over.wait(_HEARTBEAT_SECONDS):
            tell()

    command = [sys.executable, "-m", __name__, str(max_pause)]
    with theirs:
        process = subprocess.Popen(command, stdin=theirs.fileno(), stdout=subprocess.PIPE, start_new_session=True)
    assert process.stdout
    is_needed = False
    try:
        process.stdout.readline()  # Its start would otherwise take CPU from the pause.
        threading.Thread(target=beat, name="heartbeat", daemon=True).start()
        yield tell
    except (KeyboardInterrupt, SystemExit):  # A second signal may have cut the undoing short.
        is_needed = switch.has_paused
        tell()
        raise
    finally:
        over.set()
        if not is_needed:
            process.kill()
            process.wait()
        process.stdout.close()
        with sending:
            ours.close()


def _last_state(messages: Connection, max_pause: float) -> _State | None:
    """Returns once the cutover's process is dead."""
    cutover = os.getppid()
    state: _State | None = None
    paused_at = None
    with suppress(EOFError, OSError, pickle.UnpicklingError):
        while True:
            if messages.poll(_SILENT_SECONDS):
                state = messages.recv()
                paused_at = (paused_at or time.monotonic()) if state and state[1].has_paused else None
            elif paused_at and time.monotonic() - paused_at > max_pause:
                os.kill(cutover, signal.SIGKILL)
                break
    return state


def _recover(databases: Sequence[Endpoints], switch: Switch) -> list[Finding]:
    switch.end_command()
    try:
        with undoing.claimed(databases) as claim:
            if not (done := claim.undo()):
                return switch.back()
            return switch.finish() if done == len(databases) else []
    except Transient:
        return [] if undoing.end_leases(databases).decided else switch.back()


def main() -> None:
    print(flush=True)
    state = _last_state(Connection(sys.stdin.fileno(), writable=False), float(sys.argv[1]))
    with suppress(Error, OSError):  # Another command is at work, or nobody reads the output any more.
        for finding in _recover(*state) if state else ():
            print(f"pgsub: warning: {finding}", file=sys.stderr)


if __name__ == "__main__":
    main()
