"""One status for several databases. No I/O."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import TypeVar, get_args

from pgsub.core.phases import Phase as CutoverPhase
from pgsub.subscription.progress import Phase, Progress
from pgsub.subscription.status import ROLLED_BACK, Status

T = TypeVar("T", int, float)
_CUTOVER_PHASES = [*CutoverPhase, ROLLED_BACK]


def merged(name: str, statuses: Mapping[str, Status]) -> Status:
    """Amounts of work are summed. For lag and the like, the database that is worst off speaks for all."""
    parts = list(statuses.values())
    behind = max(parts, key=lambda each: each.lag_bytes or 0, default=Status(name))
    whole = replace(behind, name=name, databases=dict(statuses), progress=_progress([each.progress for each in parts]))
    whole.healthy = bool(parts) and all(each.healthy for each in parts)
    whole.cutover = _cutover({each.cutover for each in parts})
    whole.paused_seconds = max(_known(each.paused_seconds for each in parts), default=None)
    whole.runner = next((each.runner for each in parts if each.runner), None)
    whole.lag_seconds = max(_known(each.lag_seconds for each in parts), default=None)
    whole.progress.lag_trend = behind.progress.lag_trend
    whole.progress.lag_bytes_per_second = behind.progress.lag_bytes_per_second
    whole.slots = [slot for each in parts for slot in each.slots]
    whole.pending_objects = sum(each.pending_objects for each in parts)
    whole.conflicts = dict(sum((Counter(each.conflicts) for each in parts), Counter[str]()))
    whole.problems = []
    whole.tables = []
    whole.unsubscribed_tables = []
    for database, status in statuses.items():
        whole.problems += (replace(each, message=f"in database {database}: {each.message}") for each in status.problems)
        whole.tables += (replace(each, name=f"{database}.{each.name}") for each in status.tables)
        whole.unsubscribed_tables += (f"{database}.{each}" for each in status.unsubscribed_tables)
    return whole


def _cutover(phases: set[str | None]) -> str | None:
    """The phase of the database that has come least far. The server is done only if every database is."""
    earliest = min(filter(None, phases), key=_CUTOVER_PHASES.index, default=None)
    return None if None in phases and earliest in (CutoverPhase.DONE, ROLLED_BACK) else earliest


def _known(values: Iterable[T | None]) -> list[T]:
    return [value for value in values if value is not None]


def _progress(parts: list[Progress]) -> Progress:
    whole = Progress(indexes_left=sum(each.indexes_left for each in parts))
    whole.phase = min((each.phase for each in parts), key=get_args(Phase).index, default=whole.phase)
    whole.count([(each.total_bytes, each.copied_share) for each in parts])
    if rate := sum(_known(each.copy_bytes_per_second for each in parts)):
        whole.copy_bytes_per_second = rate
        whole.copy_seconds_left = round(whole.total_bytes * (1 - whole.copied_share) / rate, 1)
    whole.max_rate = min(_known(each.max_rate for each in parts), default=None)
    whole.slowed_for_standby = next(filter(None, (each.slowed_for_standby for each in parts)), None)
    whole.wal_allowance_bytes = min(_known(each.wal_allowance_bytes for each in parts), default=None)
    whole.wal_seconds_left = min(_known(each.wal_seconds_left for each in parts), default=None)
    return whole
