"""A subscription as a whole: its phase, how far its copy is, and where lag and retained WAL are heading. No I/O.

One look at the servers gives amounts. Rates take two, so the runner measures them and stores them with its heartbeat.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

Phase = Literal[
    "reserved", "copying", "indexing", "catching_up", "streaming", "cutting_over", "cut_over", "rolled_back"
]

_WINDOW_SECONDS = 30.0
_STEADY_BYTES_PER_SECOND = 64 << 10  # a lag moves by this much with every batch


@dataclass(frozen=True)
class Sample:
    at: float
    copied: float  # bytes
    lag: int
    retained: int  # by the slot that keeps most


@dataclass(frozen=True)
class Rates:
    """How fast each amount grows, in bytes a second."""

    copied: float
    lag: float
    retained: float


class Pace:
    def __init__(self) -> None:
        self._samples: deque[Sample] = deque()

    def add(self, sample: Sample) -> Rates | None:
        """The rates of about the last half minute."""
        samples = self._samples
        samples.append(sample)
        while len(samples) > 2 and sample.at - samples[1].at >= _WINDOW_SECONDS:
            samples.popleft()
        first = samples[0]
        if not (seconds := sample.at - first.at):
            return None
        return Rates(
            max(0.0, sample.copied - first.copied) / seconds,
            (sample.lag - first.lag) / seconds,
            (sample.retained - first.retained) / seconds,
        )


@dataclass
class Progress:
    """A field is None if its value is unknown, or if there is no end in sight."""

    phase: Phase = "streaming"
    total_bytes: int = 0  # of the tables on the source
    copied_share: float = 1.0  # of those bytes
    copy_bytes_per_second: float | None = None
    copy_seconds_left: float | None = None
    indexes_left: int = 0  # and constraints, which count as one each
    lag_trend: Literal["shrinking", "steady", "growing"] | None = None
    lag_bytes_per_second: float | None = None  # negative while it shrinks
    wal_allowance_bytes: int | None = None  # until max_slot_wal_keep_size loses a slot
    wal_seconds_left: float | None = None  # until then, at the rate at which retained WAL grows

    def count(self, tables: Sequence[tuple[int, float]]) -> None:
        """Sum up each table's size and the share of it that is copied. An empty table counts as one byte."""
        self.total_bytes = sum(size for size, _ in tables)
        weight = sum(size or 1 for size, _ in tables)
        self.copied_share = round(sum((size or 1) * share for size, share in tables) / weight, 4) if tables else 1.0

    def project(self, rates: Rates) -> None:
        if self.phase == "copying":
            self.copy_bytes_per_second = round(rates.copied)
            left = self.total_bytes * (1 - self.copied_share)
            self.copy_seconds_left = round(left / rates.copied, 1) if rates.copied else None
        self.lag_bytes_per_second = round(rates.lag)
        if abs(rates.lag) < _STEADY_BYTES_PER_SECOND:
            self.lag_trend = "steady"
        else:
            self.lag_trend = "shrinking" if rates.lag < 0 else "growing"
        if self.wal_allowance_bytes is not None and rates.retained > 0:
            self.wal_seconds_left = round(max(0, self.wal_allowance_bytes) / rates.retained)
