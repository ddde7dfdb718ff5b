"""A subscription's health, put together from both servers. A runner's own word is never enough for `healthy`."""

import json
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from pgsub.apply import timeline
from pgsub.core.errors import LOCK_NOT_AVAILABLE, Error
from pgsub.core.lsn import FOREVER, Lsn
from pgsub.core.phases import Fence, Phase
from pgsub.core.sync import TableState
from pgsub.pg.sessions import Session
from pgsub.pg.versions import with_ancestors
from pgsub.source import fence, server, slots
from pgsub.state import followed, locks, overview, pauses, problems, runners, shapes, step_queue, store, subscriptions
from pgsub.state import progress as stored_progress
from pgsub.state.store import IN_REVERSE, Subscription
from pgsub.subscription import drift
from pgsub.subscription.progress import Progress, Rates, Sample

HEARTBEAT_SECONDS = 10  # a runner that has been silent for longer is taken to hang
# These keys of the runner's activity are no relids.
RATES = "rates"
STANDBY = "standby"
ROLLED_BACK = "rolled_back"
LOCK_WAIT_SECONDS = 10  # a writer that has waited for longer is taken to be stuck
_FENCES = {
    Fence.DOWN: "the {side} takes writes",
    Fence.LEASED: "the {side} is fenced until its --max-pause is over",
    Fence.DECIDED: "the {side} is fenced",
}


@dataclass(frozen=True)
class Problem:
    """Something that makes the subscription unhealthy."""

    message: str
    detail: str = ""
    hint: str = ""
    table: str | None = None


@dataclass(frozen=True)
class TableStatus:
    name: str
    state: str  # i, d, f, w, c, s or r
    lsn: str | None
    copied_rows: int
    copied_bytes: int
    progress: float  # of the copy, from 0 to 1
    seconds_left: float | None
    activity: str | None  # what its worker is doing, if it has one
    error: str | None
    recopy_reason: str | None = None  # why --follow-ddl has last had it copied again
    written_by_others: int = 0  # at least so many rows on the target, since it was copied or last found equal


@dataclass(frozen=True)
class SlotStatus:
    name: str
    active: bool
    retained_bytes: int | None
    waiting_for: str | None  # while it is being created


@dataclass(frozen=True)
class Runner:
    host: str
    pid: int


@dataclass
class Status:
    name: str
    healthy: bool = False
    problems: list[Problem] = field(default_factory=list)
    cutover: str | None = None  # its phase, once one has begun, or rolled_back
    paused_seconds: float | None = None  # for how long an unfinished cutover or rollback has kept writes out
    runner: Runner | None = None
    applied_lsn: str | None = None
    source_lsn: str | None = None
    lag_bytes: int | None = None
    lag_seconds: float | None = None
    slots: list[SlotStatus] = field(default_factory=list)
    tables: list[TableStatus] = field(default_factory=list)
    unsubscribed_tables: list[str] = field(default_factory=list)  # that `refresh` would add
    pending_objects: int = 0  # indexes, constraints and triggers still to be created
    progress: Progress = field(default_factory=Progress)
    conflicts: dict[str, int] = field(default_factory=dict)  # how many have been recorded, by kind
    databases: dict[str, "Status"] = field(default_factory=dict)  # with --all-databases, each one's own


def read(source: Callable[[], Session], target: Session, subscription: Subscription, *, compare: bool = True) -> Status:
    """Read the status. An unreachable source counts as a problem. With `compare`, look for drift too."""
    name = subscription.name
    status = Status(name, pending_objects=step_queue.outstanding(target.state))
    status.conflicts = problems.conflict_counts(target.state) if compare else {}
    status.cutover = subscription.cutover and str(subscription.cutover)
    if subscription.cutover is Phase.DONE:
        return _after_cutover(source, target, subscription, status, compare)
    if subscription.cutover and subscription.cutover is not Phase.PREPARED:
        status.problems.append(_unfinished_cutover(source, subscription, status))
    elif (pause := pauses.read(target.state)) and not pause.ended:
        status.problems.append(_left_fenced(subscription))
    activity = _read_runner(target, subscription, status)
    rows = overview.tables(target.state)
    rates = activity.pop(RATES, None)
    standby = activity.pop(STANDBY, None)
    errors = {error.relid: error for error in problems.errors(target.state) if not _is_over(error, activity)}
    labels = {row.relid: row.table_name for row in rows}
    status.problems += [Problem(e.message, e.detail, e.hint, labels.get(e.relid)) for e in errors.values()]
    status.problems += _lock_waits(target, subscription)
    status.tables = [_table(row, activity.get(str(row.relid)), errors.get(row.relid)) for row in rows]
    status.progress = _progress(status, [row.size for row in rows], step_queue.indexes_left(target.state))
    status.progress.max_rate = rate if math.isfinite(rate := subscriptions.max_rate(target.state)) else None
    status.progress.slowed_for_standby = standby
    status.applied_lsn = _text(store.applied(target.state))
    try:
        blocked = [int(relid) for relid, facts in activity.items() if facts.get("blocked", 0) > LOCK_WAIT_SECONDS]
        status.problems += (_source_lock(source(), relid, labels[relid]) for relid in blocked if relid in labels)
        _read_source(source(), target, subscription, status, compare)
    except Error as error:
        if error.sqlstate != LOCK_NOT_AVAILABLE:  # the comparison has given way to the application's DDL
            status.problems.append(Problem(error.message, error.detail, error.hint))
    if rates:
        status.progress.project(Rates(**rates))
    unique: dict[str, Problem] = {}
    for problem in status.problems:
        unique.setdefault(problem.message, problem)
    status.problems = list(unique.values())
    status.healthy = not unique
    return status


def _after_cutover(
    source: Callable[[], Session], target: Session, subscription: Subscription, status: Status, compare: bool
) -> Status:
    """Once a cutover is done, the status is that of the reverse subscription, if there is one."""
    name = subscription.source_fence
    reverse = store.find_reverse(source(), subscription)
    unmoved = _unmoved_clients(target, subscription.command("cutover"))
    if reverse and reverse.cutover is Phase.DONE:
        status.cutover = ROLLED_BACK
        with source().serving_name(reverse.name):
            unmoved = _unmoved_clients(source(), subscription.command("rollback"))
    elif reverse and reverse.cutover:
        hint = f"If it has been interrupted, finish it: {subscription.command('rollback')}"
        state = _fence(target, name, "target", status)
        status.problems.append(Problem(f"a rollback stands in its phase {reverse.cutover}: {state}", hint=hint))
    elif reverse:
        with source().serving_name(reverse.name):
            reverse_side = read(lambda: target, source(), reverse, compare=compare)
        theirs = [replace(each, message=f"{IN_REVERSE}: {each.message}") for each in reverse_side.problems]
        status = replace(reverse_side, name=status.name, cutover=status.cutover, problems=theirs)
    status.problems += unmoved
    status.progress.phase = "rolled_back" if status.cutover == ROLLED_BACK else "cut_over"
    status.healthy = not status.problems
    return status


def _unmoved_clients(session: Session, command: str) -> list[Problem]:
    """A runner that finishes a cutover cannot run its switch."""
    if not ((pause := pauses.read(session.state)) and pause.awaits_switch):
        return []
    return [
        Problem(
            "the clients have not been switched: they may be paused, or be on the fenced database",
            hint=f"With the same --pgbouncer and --switch-command, run: {command}. "
            "If you have moved them yourself, pass --switch-command true.",
        )
    ]


def _is_over(error: problems.StoredError, activity: dict[str, Any]) -> bool:
    """Whether a table's copy has got past its transient error, which stays stored until the next commit."""
    return not error.needs_person and bool(activity.get(str(error.relid), {}).get("rows"))


def _progress(status: Status, sizes: list[int], indexes_left: int) -> Progress:
    progress = Progress(indexes_left=indexes_left)
    progress.count([(size, table.progress) for size, table in zip(sizes, status.tables, strict=True)])
    states = {table.state for table in status.tables}
    if status.cutover not in (None, Phase.PREPARED):
        progress.phase = "cutting_over"
    elif any(map(_has_rows_to_read, status.tables)):
        progress.phase = "copying"
    elif indexes_left:
        progress.phase = "indexing"
    elif states - {TableState.READY}:
        progress.phase = "catching_up"
    return progress


def _has_rows_to_read(table: TableStatus) -> bool:
    """After its last chunk, a large table stays in DATASYNC for its indexes and the rows that have changed."""
    return table.state == TableState.INIT or (table.state == TableState.DATASYNC and table.progress < 1)


def sample(status: Status, at: float) -> Sample:
    retained = max((slot.retained_bytes or 0 for slot in status.slots), default=0)
    progress = status.progress
    has_begun = any(table.copied_rows for table in status.tables)  # The first slot may have waited for long.
    conditions = (has_begun, progress.phase, progress.max_rate, progress.slowed_for_standby)
    return Sample(at, progress.total_bytes * progress.copied_share, status.lag_bytes or 0, retained, conditions)


def _fence(session: Session, name: str, side: str, status: Status) -> str:
    """Describe the fence of the database that is being left."""
    state = _FENCES[fence.read(session, name)].format(side=side)
    if (seconds := fence.seconds_up(session, name)) is None:
        return state
    status.paused_seconds = round(seconds, 3)
    return f"{state}, and writes have been paused for {seconds:.0f} s"


def _unfinished_cutover(source: Callable[[], Session], subscription: Subscription, status: Status) -> Problem:
    try:
        state = _fence(source(), subscription.source_fence, "source", status)
    except Error:
        state = "the source may be fenced"
    undo = subscription.command("rollback")
    again = undo if subscription.reverses else f"{subscription.command('cutover')}. Or undo it: {undo}"
    return Problem(
        f"a cutover stands in its phase {subscription.cutover}: {state}",
        "The target is not finished, so do not move the application yet.",
        f"If it has been interrupted, a runner ends it. Or finish it: {again}",
    )


def _left_fenced(subscription: Subscription) -> Problem:
    return Problem(
        "a cutover has been undone, and PgBouncer's pools may still be paused or lead to the target",
        "The source takes writes, and the target stays fenced.",
        f"With the cutover's --pgbouncer and --switch-command, run: {subscription.command('rollback')}",
    )


def without_target(error: Error, source: Session, name: str, tenants: Sequence[str]) -> Error:
    """Add to the error that keeps `status` from the target what the source knows of a pause.

    A cutover drops its slot once it is done. Until then, the source cannot tell that from a standstill.
    """
    seconds = fence.seconds_up(source, fence.name_for(name, tenants))
    if seconds is None or not slots.read(source, f"pgsub_{name}_"):
        return error
    detail = f"The source is fenced, and writes have been paused for {seconds:.0f} s, unless the target has taken over."
    return type(error)(error.message, detail, "A runner or the cutover's watchdog ends that once the target answers.")


def _text(lsn: Lsn | None) -> str | None:
    return None if lsn is None else str(lsn)


def _read_runner(target: Session, subscription: Subscription, status: Status) -> dict[str, Any]:
    """Returns what the runner says of its tablesync workers."""
    if subscription.dropping:
        status.problems.append(Problem("the subscription is half dropped", hint=f"Run: {subscription.command('drop')}"))
    if locks.runner(target.state) is None:
        status.problems.append(Problem("no runner is alive", hint=f"Start one: {subscription.command('run')}"))
        return {}
    beat = runners.heartbeat(target.state)
    if not beat:
        return {}
    status.runner = Runner(beat.host, beat.pid)
    if beat.silence > HEARTBEAT_SECONDS:
        message = f"the runner (pid {beat.pid} on {beat.host}) has been silent for {beat.silence:.0f} s"
        status.problems.append(Problem(message, hint="It is suspended, or cut off from the target. Restart it."))
    return dict(json.loads(beat.activity))


def _lock_waits(target: Session, subscription: Subscription) -> Iterator[Problem]:
    for row in target.rows(
        """SELECT split_part(application_name, ' ', 3) AS worker, pg_blocking_pids(pid) AS blockers
           FROM pg_stat_activity WHERE datname = current_database() AND strpos(application_name, $1) = 1
             AND wait_event_type = 'Lock' AND now() - query_start > $2 * interval '1 s'""",
        f"pgsub {subscription.name} ",
        LOCK_WAIT_SECONDS,
    ):
        pids = ", ".join(map(str, row.blockers))
        yield Problem(f"a {row.worker} connection is stuck behind a lock of pid {pids} on the target")


def _source_lock(source: Session, relid: int, label: str) -> Problem:
    holder = source.value(
        f"""SELECT coalesce('pid ' || pid, 'a prepared transaction') FROM pg_locks
           WHERE granted AND mode NOT IN ('AccessShareLock', 'RowShareLock', 'RowExclusiveLock')
             AND database = (SELECT oid FROM pg_database WHERE datname = current_database())
             AND $1::oid = ANY ({with_ancestors("relation")})""",
        relid,
    )
    return Problem(
        f"the copy of {label} is stuck behind a lock of {holder or 'another session'} on the source", table=label
    )


def _table(
    row: overview.TableProgress, activity: dict[str, Any] | None, error: problems.StoredError | None
) -> TableStatus:
    rows = row.rows
    size = row.bytes
    progress = 1.0
    left = None
    if row.state in (TableState.INIT, TableState.DATASYNC):
        progress = row.done
        if activity and activity["rows"]:
            rows, size, progress, left = (activity[key] for key in ("rows", "bytes", "done", "seconds_left"))
    doing = activity["doing"] if activity and row.state != TableState.READY else None
    return TableStatus(
        row.table_name,
        row.state,
        _text(row.lsn),
        rows,
        size,
        round(progress, 4),
        left,
        doing,
        error.message if error else None,
        row.reason,
        row.written_by_others,
    )


def _read_source(source: Session, target: Session, subscription: Subscription, status: Status, compare: bool) -> None:
    server.require_identity(source, subscription.source)
    found = slots.read(source, subscription.slot)
    status.slots = [SlotStatus(s.name, s.pid is not None, s.retained, s.waiting_for) for s in found.values()]
    allowances = [slot.allowance for slot in found.values() if slot.allowance is not None]
    status.progress.wal_allowance_bytes = min(allowances, default=None)
    progress = stored_progress.read(target.state)  # after the slots, or one that moves on would seem ahead
    position = server.position(source)
    clock = source.value("SELECT clock_timestamp()")
    status.source_lsn = str(position)
    if mismatch := timeline.mismatch(source, target):
        status.problems.append(Problem(mismatch.message, mismatch.detail, mismatch.hint))
    elif progress.lsn == slots.REPLACING:
        status.applied_lsn = None
    elif progress.lsn is not None:
        status.applied_lsn = str(progress.lsn)
        status.lag_bytes = max(0, position - progress.lsn)
        status.lag_seconds = 0.0
        if status.lag_bytes and progress.as_of:
            status.lag_seconds = round(max(0.0, (clock - progress.as_of).total_seconds()), 3)
    if progress.lsn is not None:
        main = found.get(subscription.slot) or slots.read(source, subscription.slot).get(subscription.slot)
        # A position of another timeline says nothing about the slot.
        stored = FOREVER if mismatch and progress.lsn != slots.REPLACING else progress.lsn
        if fault := slots.fault(subscription.slot, main, stored):
            status.problems.append(Problem(fault.message, fault.detail, drift.replace_slot(subscription)))
    status.problems += [
        Problem(f"the replication slot {slot.name} is lost: the source has invalidated it")
        for slot in found.values()
        if slot.lost
    ]
    status.problems += [
        Problem(
            f"the source holds the stream back for the standby of slot {slot}, which is not connected",
            hint="Start that standby, or take its slot out of synchronized_standby_slots.",
        )
        for slot in (slots.absent_standbys(source) if subscription.failover else ())
    ]
    if compare:
        comparison = drift.compare(source, target, subscription)
        status.problems += [Problem(finding.message, hint=finding.fix) for finding in comparison.drift]
        if subscription.follows:
            outcome = followed.last(target.state)
            remaining = [*(outcome.differences if outcome else ()), *shapes.kept(target.state)]
            status.problems += [Problem(each.message, hint=each.fix) for each in remaining]
        status.unsubscribed_tables = [table.label for table in (*comparison.new_partitions, *comparison.new_tables)]
