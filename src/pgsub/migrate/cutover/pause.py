"""The time in which the application cannot write: a lease on each fence, and a timer that gives up before they end.

Once a lease has run out, the source may have commits that the target lacks. So the source itself checks the deadline
when it makes the fence permanent. The timer only keeps a stalled step from waiting for ever.
"""

import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from psycopg import sql

from pgsub.db import Endpoints, Session
from pgsub.errors import Error, Refused, Transient
from pgsub.source import fence

_MARGIN_SECONDS = 0.1  # the decision must precede the deadline by this much


class Lease:
    """One database's fence, while it is not permanent."""

    def __init__(self, endpoints: Endpoints) -> None:
        self._name = endpoints.name
        # A connection that does nothing else, and is opened now: a fenced application may take all the free ones.
        self.source = endpoints.source("cutover")
        self._deadline: int | None = None

    def begin(self, seconds: float) -> None:
        self._deadline = fence.lease(self.source, self._name, seconds)
        if not self._deadline:
            raise Refused("another cutover of this name has fenced the source")

    def take_over(self, seconds: float) -> None:
        """Turn the permanent fence of an interrupted cutover back into a lease. No target may be done."""
        self._deadline = fence.reopen(self.source, self._name, seconds)

    def end(self) -> None:
        """Lift the lease now rather than at its deadline. If the source cannot be told, it runs out."""
        if self._deadline:
            with suppress(Error):
                fence.end_lease(self.source, self._name, self._deadline)
            self._deadline = None

    def decide(self, besides: sql.Composable) -> None:
        """Make the fence permanent, and run `besides` with that. Raises if the lease is over."""
        assert self._deadline
        if not fence.decide(self.source, self._name, self._deadline, _MARGIN_SECONDS, besides):
            raise Transient("the fence had run out, or had been lifted, before the cutover could be decided")


class Pause:
    def __init__(self, seconds: float, interrupt: Callable[[], None]) -> None:
        """`seconds` is the limit for all attempts together. `interrupt` ends what other threads may be waiting for."""
        self._allowed = seconds
        self._interrupt = interrupt
        self._began: float | None = None
        self._timer: threading.Timer | None = None
        self._lock = threading.Lock()  # so that the timer never gives up once a commit has begun
        self.given_up = False
        self.abandoned = False  # a step has failed for one database, so the others need not go on
        self.deciding = False
        self.committing = False

    @property
    def seconds(self) -> float:
        """The time since the pause began."""
        return 0.0 if self._began is None else time.monotonic() - self._began

    @property
    def seconds_left(self) -> float:
        return self._allowed - self.seconds

    def start_clock(self) -> None:
        """The clock may be running for a fence that was taken over. If that has run out, it starts again."""
        if self._began is None or self.seconds_left <= _MARGIN_SECONDS:
            self._began = time.monotonic()

    def start_timer(self) -> None:
        self.start_clock()
        self._timer = threading.Timer(max(0.0, self.seconds_left - _MARGIN_SECONDS), self._give_up)
        self._timer.daemon = True
        self._timer.start()

    def stop(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._allowed = self.seconds_left
        self._began = None
        self.abandoned = False

    def check(self) -> None:
        if self.given_up or self.abandoned:
            raise Transient("the time is over")

    def disarm(self) -> None:
        """Disarm the timer before the target's COMMIT, since only the target can tell what becomes of that."""
        with self._lock:
            self.check()
            self.committing = True

    def _give_up(self) -> None:
        with self._lock:
            if self.committing:
                return
            self.given_up = True
        self._interrupt()


def hang_up(session: Session) -> None:
    """Fail whatever another thread's session is waiting for, even if its server or the network is stalled."""
    with suppress(OSError, Error), session.errors(), socket.socket(fileno=socket.dup(session.pgconn.socket)) as end:
        end.shutdown(socket.SHUT_RDWR)
