"""What a copy will take: the target's disk, time, and WAL that the source keeps meanwhile.

It is arithmetic on sizes and counters that the source has already, so nothing is sampled or waited for.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from pgsub.copy import snapshots
from pgsub.core.codes import Code
from pgsub.core.errors import Blocked
from pgsub.core.findings import Finding, warning
from pgsub.core.units import duration, size
from pgsub.model.reading import sizes
from pgsub.pg.sessions import Session
from pgsub.pg.versions import since
from pgsub.runner.options import DEFAULT_JOBS, DEFAULT_SNAPSHOT_AGE
from pgsub.source import server
from pgsub.state.store import Rel, Subscription
from pgsub.subscription.planning import checks
from pgsub.target.catalog import describe

ASSUMED_RATE = 50 << 20

# The first seconds after a checkpoint are full of page images, so they count as a minute.
_SINCE_CHECKPOINT = f"""
    SELECT ({server.POSITION} - redo_lsn) / greatest(extract(epoch FROM now() - checkpoint_time), 60)
    FROM pg_control_checkpoint()"""
_SINCE_RESET = "SELECT " + since(
    14, "wal_bytes / greatest(extract(epoch FROM now() - stats_reset), 60) FROM pg_stat_wal", "0"
)
_ALLOWED = "SELECT nullif(setting::int8, -1) << 20 FROM pg_settings WHERE name = 'max_slot_wal_keep_size'"


@dataclass(frozen=True)
class Limits:
    """The options of the run that is forecast."""

    max_rate: float | None = None  # if not given, an existing subscription's own holds
    max_snapshot_age: float = DEFAULT_SNAPSHOT_AGE
    jobs: int = DEFAULT_JOBS


@dataclass(frozen=True)
class LongSnapshot:
    """A table whose copy keeps one snapshot, and its WAL, for longer than --max-snapshot-age."""

    table: str
    bytes: int
    seconds: float
    reason: str


@dataclass(frozen=True)
class Forecast:
    copy_bytes: int  # of the tables that are still to be copied, as they lie on the source
    target_bytes: int  # the same, with their indexes
    bytes_per_second: float
    rate_is_assumed: bool  # since no limit has been given
    copy_seconds: float  # without the index builds
    wal_bytes_per_second: int | None  # that the source writes
    wal_kept_bytes: int | None  # at most, at any one time
    wal_allowed_bytes: int | None  # by max_slot_wal_keep_size
    long_snapshots: list[LongSnapshot]


def make(
    source: Session, target: Session, subscription: Subscription, rels: Sequence[Rel], limits: Limits
) -> Forecast | None:
    """`rels` are the tables that are still to be copied. Without any there is nothing to forecast."""
    if not rels:
        return None
    given = limits.max_rate if limits.max_rate and math.isfinite(limits.max_rate) else None
    rate = given or ASSUMED_RATE
    leaves = [relid for rel in rels for relid in rel.source.leaves.values()]
    indexes = source.column("SELECT indexrelid FROM pg_index WHERE indrelid = ANY ($1::oid[])", leaves)
    total = sum(rel.size for rel in rels)
    forecast = Forecast(
        copy_bytes=total,
        target_bytes=total + sum(sizes(source, indexes).values()),
        bytes_per_second=rate,
        rate_is_assumed=not given,
        copy_seconds=0,
        wal_bytes_per_second=_wal_rate(source),
        wal_kept_bytes=None,
        wal_allowed_bytes=source.value(_ALLOWED),
        long_snapshots=list(_long_snapshots(source, target, subscription, rels, replace(limits, max_rate=rate))),
    )
    return _timed(forecast, limits)


def merged(forecasts: Mapping[str, Forecast], limits: Limits) -> Forecast | None:
    """Of a server's databases, which share the rate and the WAL."""
    if not forecasts:
        return None
    parts = forecasts.values()
    whole = replace(
        min(parts, key=lambda each: each.bytes_per_second),
        copy_bytes=sum(each.copy_bytes for each in parts),
        target_bytes=sum(each.target_bytes for each in parts),
        long_snapshots=[
            replace(each, table=f"{database}.{each.table}")
            for database, forecast in forecasts.items()
            for each in forecast.long_snapshots
        ],
    )
    return _timed(whole, limits)


def _timed(forecast: Forecast, limits: Limits) -> Forecast:
    seconds = forecast.copy_bytes / forecast.bytes_per_second
    held = max([min(seconds, limits.max_snapshot_age), *(each.seconds for each in forecast.long_snapshots)])
    kept = None if forecast.wal_bytes_per_second is None else round(held * forecast.wal_bytes_per_second)
    return replace(forecast, copy_seconds=round(seconds, 1), wal_kept_bytes=kept)


def _wal_rate(source: Session) -> int | None:
    """The higher of the recent rate and the long-term one, since a copy outlasts a quiet hour."""
    rates = []
    for query in _SINCE_CHECKPOINT, _SINCE_RESET:
        with suppress(Blocked):  # A managed service may lack either.
            rates.append(round(source.value(query) or 0))
    return max(rates, default=None)


def _long_snapshots(
    source: Session, target: Session, subscription: Subscription, rels: Sequence[Rel], limits: Limits
) -> Iterator[LongSnapshot]:
    assert limits.max_rate
    by_size = sorted(rels, key=lambda rel: -rel.size)
    smaller = sum(rel.size for rel in rels)
    for number, rel in enumerate(by_size):
        # Tables that are copied side by side share the rate, each until it or this one is done.
        read_meanwhile = min(number * rel.size + smaller, limits.jobs * rel.size)
        smaller -= rel.size
        if (seconds := read_meanwhile / limits.max_rate) <= limits.max_snapshot_age:
            return
        reason = snapshots.obstacle(source, subscription.publications, rel.source)
        if reason := reason or _obstacle_on_target(target, rel):
            yield LongSnapshot(rel.label, rel.size, round(seconds, 1), reason)


def _obstacle_on_target(target: Session, rel: Rel) -> str | None:
    table = None if rel.created else describe(target, [rel.target], replica=True).get(rel.target)
    if not table:
        return None
    is_new = rel.attempt == 0 and not rel.replace  # Otherwise the rows may be the copy's own.
    has_other_rows = is_new and checks.has_rows(target, rel, table)
    return snapshots.TARGET_IN_USE if table.firing_triggers or has_other_rows else None


def findings(forecast: Forecast) -> Iterator[Finding]:
    for each in forecast.long_snapshots:
        yield warning(
            Code.LONG_SNAPSHOT,
            f"the copy of {each.table} ({size(each.bytes)}) keeps one snapshot for about {duration(each.seconds)}, "
            f"since {each.reason}",
            "Vacuum is held back and WAL is kept for that long, and a crash starts the table over.",
        )
    kept, allowed = forecast.wal_kept_bytes, forecast.wal_allowed_bytes
    if kept is not None and allowed is not None and kept > allowed:
        yield warning(
            Code.WAL_RETENTION,
            f"the copy would keep about {size(kept)} of WAL, "
            f"and max_slot_wal_keep_size loses a slot at {size(allowed)}",
            "Raise that setting or --max-rate, or lower --max-snapshot-age.",
        )


def sentences(forecast: Forecast) -> list[str]:
    rate = f"{'an assumed ' * forecast.rate_is_assumed}{size(forecast.bytes_per_second)}/s"
    lines = [
        f"the target needs about {size(forecast.target_bytes)} for the tables and their indexes, and room for its WAL",
        f"copying {size(forecast.copy_bytes)} at {rate} takes {duration(forecast.copy_seconds)}, plus the index builds",
    ]
    if forecast.wal_kept_bytes is not None:
        allowed = (
            "with no limit" if forecast.wal_allowed_bytes is None else f"of {size(forecast.wal_allowed_bytes)} allowed"
        )
        lines.append(
            f"the source writes {size(forecast.wal_bytes_per_second)}/s of WAL, "
            f"and will keep about {size(forecast.wal_kept_bytes)}, {allowed}"
        )
    return lines
