"""Keeps `verify` within its rate, and says how much it can read before its snapshots are too old."""

import logging
import math
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress

from pgsub.copy.chunks import CHUNK_BYTES
from pgsub.copy.throttle import Throttle
from pgsub.core import units
from pgsub.core.errors import Error
from pgsub.pg.sessions import Endpoints, Reconnecting
from pgsub.runner.options import DEFAULT_SNAPSHOT_AGE
from pgsub.state import subscriptions

log = logging.getLogger(__name__)

_ASSUMED_SPEED = 16 << 20  # bytes a second, until a step has been timed
_LEAST_CHUNK = 256 << 10
_STEP_SECONDS = 5.0  # An interruption loses about this much work,
_WHOLE_SECONDS = 60.0  # or this much, of a table that is read in one go.
_LOOK_SECONDS = 0.5


class Overdue(Exception):
    """A step is given up, since it would keep its snapshots for too long."""


class Pacer:
    def __init__(self, own_rate: float | None = None, max_age: float = DEFAULT_SNAPSHOT_AGE) -> None:
        """Without `own_rate`, the subscription's holds."""
        self.throttle = Throttle()
        self._own_rate = own_rate
        self._max_age = max_age
        self._speed: float = _ASSUMED_SPEED
        self._taken_at = 0.0
        self._planned_rate = 0.0
        self._due_at = math.inf

    @contextmanager
    def following(self, endpoints: Endpoints) -> Iterator[None]:
        """Heed `pgsub throttle` meanwhile. Its thread has ended afterwards, so the caller may fork."""
        is_over = threading.Event()
        with closing(Reconnecting(lambda: endpoints.target("verify"))) as target:
            seen = subscriptions.last_throttle(target().state)
            self._limit(seen[0] if self._own_rate is None else self._own_rate)

            def watch(seen: object) -> None:
                while not is_over.wait(_LOOK_SECONDS):
                    with suppress(Error):
                        if (stored := subscriptions.last_throttle(target().state)) != seen:
                            seen = stored
                            self._own_rate = None
                            self._limit(stored[0])

            thread = threading.Thread(target=watch, args=[seen], name="throttle", daemon=True)
            thread.start()
            try:
                yield
            finally:
                is_over.set()
                target.hang_up()
                thread.join()

    def _limit(self, rate: float) -> None:
        if rate != self.throttle.rate:
            log.info("verify is %s%s", units.limit(rate), "" if rate else ", until: pgsub throttle --max-rate RATE")
            self.throttle.limit(rate)

    def note_new_snapshots(self) -> None:
        self._taken_at = time.monotonic()

    @property
    def needs_new_snapshots(self) -> bool:
        """A step takes a quarter of the age at most, which leaves room for one that is twice as slow as expected."""
        return time.monotonic() - self._taken_at > self._max_age / 2

    def _bytes_in(self, seconds: float) -> float:
        return min(self._speed, self.throttle.rate or math.inf) * min(seconds, self._max_age / 4)

    @property
    def step_bytes(self) -> float:
        return self._bytes_in(_STEP_SECONDS)

    @property
    def whole_bytes(self) -> float:
        """A larger table is compared in parts, if it can be."""
        return self._bytes_in(_WHOLE_SECONDS)

    @property
    def chunk_bytes(self) -> int:
        """The server reads a chunk at full speed, so one holds no more than the rate allows in a second."""
        return int(max(_LEAST_CHUNK, min(CHUNK_BYTES, self.throttle.rate or CHUNK_BYTES)))

    @contextmanager
    def step(self, size: float, *, can_shrink: bool) -> Iterator[None]:
        """Time the reading of so many bytes. If the step `can_shrink`, it is given up when it takes too long."""
        began = time.monotonic()
        is_telling = size >= self.step_bytes / 4  # A small step's time is mostly overhead.
        self._planned_rate = self.throttle.rate if can_shrink else 0
        self._due_at = max(self._taken_at + self._max_age, began + self._max_age / 2) if can_shrink else math.inf
        try:
            yield
        finally:
            self._planned_rate = 0
            self._due_at = math.inf
        if is_telling:
            self._speed = size / (time.monotonic() - began)

    def take(self, size: int) -> None:
        """Wait until so many bytes may be read. Raises Paused or Overdue."""
        while True:
            rate = self.throttle.rate
            self.throttle.take(size)
            if self.throttle.rate < self._planned_rate / 2 or time.monotonic() > self._due_at:
                raise Overdue
            if self.throttle.rate == rate:  # A change of the rate cuts the wait short.
                return

    def plan_less(self) -> None:
        """After a step has been overdue."""
        self._speed = min(self._speed, self.throttle.rate or math.inf) / 4
