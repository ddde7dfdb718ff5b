"""Finds the position at which a physical clone has parted from its source: it has every commit before it, and no other.

A promoted clone has begun a new timeline, whose history file gives that position for good. A disk snapshot has not, and
only pg_last_wal_replay_lsn() tells. But once the clone has written WAL of its own, a second crash or a promotion leaves
a position in that WAL, which looks just as valid. So every position must pass a test: the clone has what the source's
last commit before the position has written, and lacks what the first one after it has.
"""

import threading
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass

from psycopg import sql

from pgsub.apply import timeline
from pgsub.core.errors import Blocked, Refused
from pgsub.core.lsn import FOREVER, Lsn
from pgsub.pg.protocol.pgoutput import Begin, Keepalive, Kind, Relation, decode, decode_change
from pgsub.pg.protocol.rows import old_and_new
from pgsub.pg.protocol.walsender import messages
from pgsub.pg.sessions import Endpoints, Session
from pgsub.source import server, slots
from pgsub.state.store import Subscription
from pgsub.stream.reader import Stream
from pgsub.target import reads
from pgsub.target.catalog import TableName, describe

_FIRST_LOOK_BACK = 1 << 20
_HINT = (
    "Pass --clone-lsn if you know where its first recovery has ended, or the last checkpoint of a stopped source. "
    "Otherwise take a new clone."
)


def position(endpoints: Endpoints, source: Session, clone: Session, reserved: Subscription, given: str) -> Lsn:
    """Raises unless the position is certain, and the reservation's slot can stream from it."""
    promoted_at = _by_timeline(endpoints)
    if given and promoted_at and promoted_at != Lsn.parse(given):
        try:
            _require_usable(endpoints, source, clone, reserved, promoted_at)
        except Refused:
            promoted_at = None
        else:
            message = f"--clone-lsn is {given}, and the clone's timeline begins at {promoted_at}"
            raise Refused(message, hint="Leave it out.")
    found = promoted_at or (Lsn.parse(given) if given else _by_recovery(clone) or _by_shutdown(source, clone))
    if found is None:
        raise Refused("the clone has been restarted, so the position at which its recovery ended is gone", hint=_HINT)
    _require_usable(endpoints, source, clone, reserved, found)
    return found


def _require_usable(endpoints: Endpoints, source: Session, clone: Session, reserved: Subscription, found: Lsn) -> None:
    slot = slots.read(source, reserved.slot).get(reserved.slot)
    if slot and slot.confirmed and slot.confirmed > found:
        raise Refused(
            f"the clone is older than the reservation: it ends at {found}, and the slot begins at {slot.confirmed}",
            hint="Take a new clone.",
        )
    if fault := slots.fault(reserved.slot, slot, found):
        raise Refused(fault.message, fault.detail, "Drop the reservation, make a new one, and take a new clone.")
    if found > server.now(source):
        raise Refused(
            f"the source has not reached {found}, so that is not where the clone has parted from it", hint=_HINT
        )
    assert slot and slot.confirmed
    _require_exact(endpoints, source, clone, reserved, slot.confirmed, found)


def _by_timeline(endpoints: Endpoints) -> Lsn | None:
    """Where the clone has left the last timeline that it shares with the source. None if it is still on that."""
    with slots.connect(endpoints, "clone") as source, endpoints.target("clone", replication="database") as clone:
        ours, theirs = (timeline.ends(each) for each in (source, clone))
    for (number, source_end), (clones_number, clone_end) in zip(ours.items(), theirs.items(), strict=False):
        if number != clones_number or source_end == clone_end:
            continue
        if clone_end != FOREVER and clone_end > source_end:
            raise Refused(
                f"the clone has WAL of timeline {number} beyond {source_end}, which a failover of the source has lost"
            )
        return None if clone_end == FOREVER else clone_end
    shared = [end for number, end in theirs.items() if ours.get(number) == end != FOREVER]
    has_same_timeline = max(ours) == max(theirs)
    return shared[-1] if shared and not has_same_timeline else None


def _by_recovery(clone: Session) -> Lsn | None:
    """Aurora keeps the position of a cloned volume in a function of its own."""
    on_aurora = clone.value("SELECT to_regproc('aurora_volume_logical_start_lsn') IS NOT NULL")
    found: Lsn | None = clone.value(
        f"SELECT {'aurora_volume_logical_start_lsn' if on_aurora else 'pg_last_wal_replay_lsn'}()"
    )
    return found


def _by_shutdown(source: Session, clone: Session) -> Lsn | None:
    """A copy of a stopped server needs no recovery. Until its first checkpoint, it has the source's last one."""
    query = (
        "SELECT checkpoint_lsn FROM pg_control_checkpoint() WHERE checkpoint_lsn = redo_lsn AND checkpoint_time <= $1"
    )
    found: Lsn | None = clone.value(query, server.started(source))
    return found


@dataclass(frozen=True)
class _Sample:
    """A commit, with the last row that it has changed."""

    begin: Begin
    relation: Relation
    message: bytes


def _require_exact(
    endpoints: Endpoints, source: Session, clone: Session, reserved: Subscription, start: Lsn, at: Lsn
) -> None:
    before = after = None
    distance = _FIRST_LOOK_BACK
    begin = at + 1
    while not before and begin > start:  # The WAL since the reservation may be far too much to look at.
        begin = max(start, at - distance)
        distance *= 16
        before, after = _commits_around(endpoints, source, reserved, Lsn(begin), at)
    if before and _has(clone, before) is False:
        message = (
            f"the clone lacks the commit at {before.begin.final_lsn}, so it has not parted from the source at {at}"
        )
        raise Refused(
            message, "After a second crash or a late promotion, a server reports a position in its own WAL.", _HINT
        )
    if after and _has(clone, after):
        message = f"the clone has the commit at {after.begin.final_lsn}, so it has parted from the source after {at}"
        raise Refused(message, hint=_HINT)


def _commits_around(
    endpoints: Endpoints, source: Session, reserved: Subscription, begin: Lsn, at: Lsn
) -> tuple[_Sample | None, _Sample | None]:
    """The last commit between `begin` and `at`, and the first one after that."""
    before = after = None
    slots.release(source, reserved.slot)
    stream = Stream(slots.connect(endpoints, "clone"), threading.Event())
    stream.start(source, reserved.slot, begin, reserved.publications, binary=False, streaming=False)
    with closing(stream):  # Nothing is confirmed, so the slot stays where it is.
        for sample in _samples(stream, server.now(source)):
            if sample.begin.final_lsn >= at:
                after = sample
                break
            before = sample
    slots.release(source, reserved.slot)
    return before, after


def _samples(stream: Stream, end: Lsn) -> Iterator[_Sample]:
    relations: dict[int, Relation] = {}
    begin = None
    last: tuple[Relation, bytes] | None = None
    while piece := stream.peek(None):
        stream.pop()
        for data in messages(piece.block):
            if data[0] in (Kind.INSERT, Kind.UPDATE, Kind.DELETE):
                last = (relations[int.from_bytes(data[1:5])], data)
            elif data[0] == Kind.TRUNCATE:
                last = None
            elif data[0] == Kind.COMMIT and begin and last:
                yield _Sample(begin, *last)
            else:
                match message := decode(data):
                    case Begin(reached) | Keepalive(reached) if reached >= end:
                        return
                    case Begin():
                        begin = message
                        last = None
                    case Relation(relid):
                        relations[relid] = message


def _has(clone: Session, sample: _Sample) -> bool | None:
    """Whether the clone has the commit, or None if nothing tells. Its xid alone does not: the clone reuses those."""
    if not server.has_committed(clone, sample.begin.xid):
        return False
    relation = sample.relation
    name = TableName(relation.schema.decode(errors="replace"), relation.name.decode(errors="replace"))
    table = describe(clone, [name], replica=True).get(name)
    if not table:
        return None
    change = decode_change(sample.message, len(relation.attributes))
    _, row = old_and_new(change)
    unique = {column for key in table.unique_keys[:1] for column in key}
    conditions: list[sql.Composable] = [
        sql.SQL("{} OPERATOR({}) {}").format(sql.Identifier(column.name), sql.SQL(column.equality), value.decode())
        for attribute, value in zip(relation.attributes, row, strict=True)
        if (column := table.columns.get(attribute.name.decode(errors="replace"))) and column.name in unique
        if column.equality and isinstance(value, bytes) and column.type_oid == column.base_oid
    ]
    is_delete = change.kind is Kind.DELETE
    if is_delete and (not unique or len(conditions) < len(unique)):
        return None
    if not is_delete:  # Its subtransactions have later xids.
        conditions.append(sql.SQL("age(xmin) <= age({}::xid)").format(str(sample.begin.xid)))
    query = sql.SQL("SELECT true FROM {} WHERE {} LIMIT 1").format(table.only, sql.SQL(" AND ").join(conditions))
    try:
        access = reads.access(clone, table.oid)
        with clone.atomic(keep=False):
            access.prepare(clone)
            clone.run(reads.SEAL)
            return bool(clone.value(access.wrap(query, ["bool"]))) != is_delete
    except Blocked:
        return None
