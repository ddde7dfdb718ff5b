"""The time in which the application cannot write, and the timer that gives up before it is over.

Three moments follow each other at the end of --max-pause. First the command gives up. Then, if it has not been heard
of, another process takes over. Last the leases run out. Only the last needs no process, and only it is needed for
safety: the source itself checks the deadline when it makes the fence permanent.
"""

import threading
import time
from collections.abc import Callable

from pgsub.core.errors import Transient


class Pause:
    def __init__(self, seconds: float, interrupt: Callable[[], None] = lambda: None) -> None:
        """`seconds` is the limit for all attempts together. `interrupt` ends what other threads may be waiting for."""
        self.limit = seconds
        self._interrupt = interrupt
        self._earlier = 0.0  # the seconds of the attempts that have started over
        self._began: float | None = None
        self._timer: threading.Timer | None = None
        self.ends_at = 0.0  # when the leases do, on the monotonic clock
        self.abandoned = False  # a step has failed for one database, so the others need not go on
        self.deciding = False  # whether a decision may have been sent

    @property
    def _reserve(self) -> float:
        """The time that is left for giving the application its database back."""
        return min(1.0, self.limit / 10)

    @property
    def overdue_at(self) -> float:
        return self.ends_at - self._reserve / 2

    @property
    def is_running(self) -> bool:
        return self._began is not None

    @property
    def is_over(self) -> bool:
        """This asks the clock, since a process that has been suspended may run before its timer does."""
        return self._timer is not None and time.monotonic() >= self.ends_at - self._reserve

    @property
    def seconds(self) -> float:
        """For how long the application has been unable to write."""
        return self._earlier + (0.0 if self._began is None else time.monotonic() - self._began)

    def start_timer(self) -> None:
        left = self.limit - self._earlier
        self.ends_at = time.monotonic() + left
        self._timer = threading.Timer(max(0.0, left - self._reserve), self._interrupt)
        self._timer.daemon = True
        self._timer.start()

    def stop_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = None

    def begin(self) -> None:
        self._began = time.monotonic()

    def end(self) -> None:
        self._earlier = self.seconds
        self._began = None
        self.abandoned = self.deciding = False

    def check(self) -> None:
        if self.is_over or self.abandoned:
            raise Transient("the time is over")
