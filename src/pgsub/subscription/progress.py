"""A subscription as a whole: its phase, how far its copy is, and where lag and retained WAL are heading. No I/O.

One look at the servers gives amounts. Rates take two, so the runner measures them and stores them with its heartbeat.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

Phase = Literal[
    "reserved", "copying", "indexing", "catching_up", "streaming", "cutting_over", "cut_over", "rolled_back"
]

_WINDOW_SECONDS = 30.0
_WINDOW_STEPS = 16
# No estimate is given on less than this.
_LEAST_SECONDS = 10.0
_LEAST_STEPS = 3
_LEAST_BYTES = 1 << 20
_STEADY_BYTES_PER_SECOND = 64 << 10  # a lag moves by this much with every batch


@dataclass(frozen=True)
class Sample:
    at: float
    copied: float  # bytes
    lag: int
    retained: int  # by the slot that keeps most
    conditions: object = None  # of the copy, such as its limit. Under others, its earlier pace says nothing.


@dataclass(frozen=True)
class Rates:
    """How fast each amount grows, in bytes a second. None is too early to say."""

    copied: float | None
    lag: float
    retained: float | None


class CopyPace:
    """The rate of an amount that grows in steps. Chunks end in bursts, which may lie minutes apart."""

    def __init__(self, least_gain: float = 0) -> None:
        self._least_gain = least_gain
        self._conditions: object = None
        self._steps: deque[tuple[float, float]] = deque()  # when, and to what amount

    def add(self, at: float, amount: float, conditions: object) -> float | None:
        steps = self._steps
        if conditions != self._conditions or (steps and amount < steps[-1][1]):
            self._conditions = conditions
            steps.clear()
        if not steps or amount > steps[-1][1]:
            steps.append((at, amount))
        while len(steps) > _WINDOW_STEPS and self._is_enough(steps[1], _WINDOW_SECONDS):
            steps.popleft()
        if len(steps) <= _LEAST_STEPS or not self._is_enough(steps[0], _LEAST_SECONDS):
            return None
        (began, first), (stepped, last) = steps[0], steps[-1]
        usual_wait = max(later[0] - earlier[0] for earlier, later in pairwise(steps))
        return (last - first) / (max(stepped, at - usual_wait) - began)

    def _is_enough(self, since: tuple[float, float], seconds: float) -> bool:
        at, amount = self._steps[-1]
        return at - since[0] >= seconds and amount - since[1] >= self._least_gain


class Pace:
    def __init__(self) -> None:
        self._samples: deque[Sample] = deque()
        self._copy = CopyPace(_LEAST_BYTES)

    def add(self, sample: Sample) -> Rates | None:
        """The rates of about the last half minute."""
        copied = self._copy.add(sample.at, sample.copied, sample.conditions)
        samples = self._samples
        samples.append(sample)
        while len(samples) > 2 and sample.at - samples[1].at >= _WINDOW_SECONDS:
            samples.popleft()
        first = samples[0]
        if not (seconds := sample.at - first.at):
            return None
        return Rates(
            copied,
            (sample.lag - first.lag) / seconds,
            (sample.retained - first.retained) / seconds if seconds >= _LEAST_SECONDS else None,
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
    max_rate: float | None = None  # in bytes a second. Zero is a pause.
    slowed_for_standby: str | None = None  # the target's standby that has fallen behind

    def count(self, tables: Sequence[tuple[int, float]]) -> None:
        """Sum up each table's size and the share of it that is copied. An empty table counts as one byte."""
        self.total_bytes = sum(size for size, _ in tables)
        weight = sum(size or 1 for size, _ in tables)
        self.copied_share = round(sum((size or 1) * share for size, share in tables) / weight, 4) if tables else 1.0

    def project(self, rates: Rates) -> None:
        if self.phase == "copying" and rates.copied and self.max_rate != 0:
            self.copy_bytes_per_second = round(rates.copied)
            left = self.total_bytes * (1 - self.copied_share)
            self.copy_seconds_left = round(left / rates.copied, 1)
        self.lag_bytes_per_second = round(rates.lag)
        if abs(rates.lag) < _STEADY_BYTES_PER_SECOND:
            self.lag_trend = "steady"
        else:
            self.lag_trend = "shrinking" if rates.lag < 0 else "growing"
        if self.wal_allowance_bytes is not None and rates.retained and rates.retained > 0:
            self.wal_seconds_left = round(max(0, self.wal_allowance_bytes) / rates.retained)
