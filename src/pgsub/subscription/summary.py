"""A subscription's progress in a few short sentences, for the terminal and the log."""

from pgsub.core.findings import counted
from pgsub.core.sync import TableState
from pgsub.core.units import duration, limit, size
from pgsub.subscription.status import Status


def headline(status: Status) -> list[str]:
    """The lines that open a status. Each fits in 80 columns."""
    progress = status.progress
    lines = []
    if progress.phase == "copying":
        line = f"copied {int(progress.copied_share * 100)}% of {size(progress.total_bytes)}"
        if progress.copy_bytes_per_second:
            line += f" at {size(progress.copy_bytes_per_second)}/s, {duration(progress.copy_seconds_left)} left"
        lines.append(line)
    if progress.max_rate == 0:
        lines.append("reading is paused, until: pgsub throttle --max-rate RATE|none")
    elif progress.max_rate and progress.phase in ("copying", "indexing", "catching_up"):
        lines.append(f"reading is {limit(progress.max_rate)}")
    if progress.indexes_left:
        lines.append(f"indexes and constraints left: {progress.indexes_left:,}")
    if progress.phase != "reserved":
        lines.append(_lag(status))
    return [*lines, *_wal(status)]


def _lag(status: Status) -> str:
    ready = sum(table.state == TableState.READY for table in status.tables)
    line = f"{ready:,} of {counted(len(status.tables), 'table')} ready"
    if status.lag_bytes is not None:
        line += f", lag {size(status.lag_bytes)} ({duration(status.lag_seconds)})"
    if (trend := status.progress.lag_trend) and status.lag_bytes:
        rate = abs(status.progress.lag_bytes_per_second or 0)
        line += f", {trend}" + ("" if trend == "steady" else f" by {size(rate)}/s")
    return line


def _wal(status: Status) -> list[str]:
    if not status.slots:
        return []
    progress = status.progress
    kept = f"the source keeps {size(max(slot.retained_bytes or 0 for slot in status.slots))} of WAL"
    if progress.wal_allowance_bytes is None:
        return [f"{kept}, with no limit"]
    line = f"{kept}, and allows {size(max(0, progress.wal_allowance_bytes))} more"
    if progress.wal_seconds_left is not None:
        line += f": {duration(progress.wal_seconds_left)} at this rate"
    return [line]


def waits(status: Status) -> list[str]:
    causes = dict.fromkeys(slot.waiting_for for slot in status.slots if slot.waiting_for)
    lines = [f"creating a slot waits for {cause}" for cause in causes]
    if standby := status.progress.slowed_for_standby:
        lines.append(f"the copy slows for the target's standby {standby}, which is behind")
    return lines
