"""Slows the copy while a physical standby of the target falls behind.

Nothing tells a standby that is too slow from one that is delayed on purpose, paused or hung. So the copy slows for as
long as that helps, to an eighth of its pace at most. A standby that gains nothing by it is disregarded for a while.
"""

import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass

from pgsub.core.units import size
from pgsub.pg.sessions import Session

log = logging.getLogger(__name__)

BEHIND_BYTES = 64 << 20
CAUGHT_UP_BYTES = 16 << 20
STEP_SECONDS = 2.0
PATIENCE_SECONDS = 60.0
DISREGARD_SECONDS = 600.0
_SLOWEST_SHARE = 1 / 8
_LOWEST_RATE = 64 << 10

# Without pg_read_all_stats the positions are NULL. A slot's is open to all, and says what the standby has received.
_LAGS = """
    SELECT concat(coalesce(s.slot_name, r.application_name), ' (pid ', r.pid, ')') AS name,
           (pg_current_wal_lsn() - coalesce(r.replay_lsn, s.restart_lsn))::int8 AS lag
    FROM pg_stat_replication r JOIN pg_stat_activity a USING (pid)
    LEFT JOIN pg_replication_slots s ON active_pid = r.pid
    WHERE a.datid IS NULL AND r.state IS DISTINCT FROM 'backup' AND coalesce(r.replay_lsn, s.restart_lsn) IS NOT NULL"""


def lags(target: Session) -> dict[str, int]:
    """How many bytes each connected standby is behind."""
    return dict(target.rows(_LAGS))


@dataclass
class _Slowing:
    standby: str
    rate: float
    lowest_rate: float
    lag: int
    gained_at: float  # when the lag last shrank


class Brake:
    """Decides on the rate from looks at the standbys. No I/O."""

    def __init__(self) -> None:
        self._slowing: _Slowing | None = None
        self._disregarded: dict[str, float] = {}  # until when

    @property
    def standby(self) -> str | None:
        return self._slowing.standby if self._slowing else None

    @property
    def ceiling(self) -> float:
        return self._slowing.rate if self._slowing else math.inf

    def look(self, at: float, lags: Mapping[str, int], reading: float) -> None:
        """`reading` is the rate at which the copy has read since the last look."""
        self._disregarded = {name: until for name, until in self._disregarded.items() if until > at}
        if slowing := self._slowing:
            self._adjust(slowing, at, lags.get(slowing.standby, 0))
            return
        behind = {name: lag for name, lag in lags.items() if lag > BEHIND_BYTES and name not in self._disregarded}
        if behind and reading:
            name = max(behind, key=behind.__getitem__)
            lowest = max(reading * _SLOWEST_SHARE, _LOWEST_RATE)
            self._slowing = _Slowing(name, max(reading / 2, lowest), lowest, behind[name], at)
            log.info("the copy slows, since the target's standby %s is %s behind", name, size(behind[name]))

    def _adjust(self, slowing: _Slowing, at: float, lag: int) -> None:
        if lag < CAUGHT_UP_BYTES:
            log.info("the copy no longer slows for the target's standby %s", slowing.standby)
            self._slowing = None
        elif lag < slowing.lag:
            slowing.gained_at = at
        elif at - slowing.gained_at > PATIENCE_SECONDS:
            message = "the target's standby %s stays %s behind, so it may be delayed or hung: the copy speeds up again"
            log.warning(message, slowing.standby, size(lag))
            self._disregarded[slowing.standby] = at + DISREGARD_SECONDS
            self._slowing = None
        else:
            slowing.rate = max(slowing.rate / 2, slowing.lowest_rate)
        slowing.lag = lag
