"""A process that resumes the pooler's pools if the cutover's own process is killed.

The fence is a lease, but a pool stays paused until someone resumes it. So this process outlives the cutover, and does
what that would have done after an error. It learns of the death when its standard input ends.
"""

import pickle
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

from pgsub.db import Endpoints
from pgsub.errors import Error, Transient
from pgsub.findings import Finding
from pgsub.migrate.cutover import undoing
from pgsub.migrate.cutover.switch import Switch


@contextmanager
def watching(databases: Sequence[Endpoints], switch: Switch) -> Iterator[Callable[[], None]]:
    """Yields a call that tells the watchdog of the switch's state. Make it before each step that changes the pooler."""
    if not switch.has_pooler:
        yield lambda: None
        return
    command = [sys.executable, "-m", __name__]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True) as process:
        assert process.stdin and process.stdout
        pipe = process.stdin

        def tell() -> None:
            with suppress(OSError):
                pipe.write(pickle.dumps((databases, switch)))
                pipe.flush()

        try:
            process.stdout.readline()  # Its start would otherwise take CPU from the pause.
            yield tell
        finally:
            process.kill()


def _recover(databases: Sequence[Endpoints], switch: Switch) -> list[Finding]:
    try:
        with undoing.claimed(databases) as claim:
            if not (done := claim.undo()):
                return switch.back()
            return switch.finish() if done == len(databases) else []
    except Transient:
        return [] if undoing.end_leases(databases).decided else switch.back()


def main() -> None:
    print(flush=True)
    state = None
    with suppress(EOFError, pickle.UnpicklingError):
        while True:
            state = pickle.load(sys.stdin.buffer)
    with suppress(Error, OSError):  # Another command is at work, or nobody reads the output any more.
        for finding in _recover(*state) if state else ():
            print(f"pgsub: warning: {finding}", file=sys.stderr)


if __name__ == "__main__":
    main()
