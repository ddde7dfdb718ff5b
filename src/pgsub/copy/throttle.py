"""Limits how fast rows are read. All of a command's threads, and the processes that it forks, share one limit.

The state is a few numbers in shared memory, with no lock, since a worker may be killed at any moment. Two readers that
race can each miss the other's bytes once, which hardly matters.
"""

import math
import mmap
import time
from collections.abc import Callable

from pgsub.core.errors import Transient

_RATE, _CEILING, _BUSY_UNTIL, _TAKEN = range(4)
_LOOK_SECONDS = 0.1


class Paused(Transient):
    """The rate has become zero. A reader gives up its chunk, so that it holds no lock during the pause."""


class Throttle:
    def __init__(self, rate: float = math.inf) -> None:
        """Rates are in bytes a second."""
        self._shared = memoryview(mmap.mmap(-1, 4 * 8)).cast("d")
        self.limit(rate)
        self.slow_down(math.inf)

    @property
    def rate(self) -> float:
        """What the user allows."""
        return self._shared[_RATE]

    @property
    def is_paused(self) -> bool:
        return self.rate == 0

    @property
    def taken(self) -> float:
        """How many bytes have been read so far."""
        return self._shared[_TAKEN]

    def limit(self, rate: float) -> None:
        self._shared[_RATE] = rate
        self._shared[_BUSY_UNTIL] = 0.0

    def slow_down(self, ceiling: float) -> None:
        """A second limit, for pgsub's own reasons. It must be more than zero."""
        self._shared[_CEILING] = ceiling

    def take(self, size: int) -> None:
        """Account for bytes that have been read, and sleep until they are due. Raises Paused."""
        shared = self._shared
        shared[_TAKEN] += size
        allowed = self.rate
        if 0 < (rate := min(allowed, shared[_CEILING])) < math.inf:
            due = shared[_BUSY_UNTIL] = max(shared[_BUSY_UNTIL], time.monotonic() - _LOOK_SECONDS) + size / rate
            while (left := due - time.monotonic()) > 0 and self.rate == allowed:
                time.sleep(min(left, _LOOK_SECONDS))
        if self.is_paused:
            raise Paused("reading is paused")

    def wait(self, gives_up: Callable[[], bool] = lambda: False) -> None:
        """Return once reading is not paused. Raises Paused if the caller gives up first."""
        while self.is_paused:
            if gives_up():
                raise Paused("reading is paused")
            time.sleep(_LOOK_SECONDS)
