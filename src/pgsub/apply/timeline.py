"""Checks, after a failover of the source, that the new primary has everything that the target has.

Positions can be compared only on one timeline. So the source's timeline is stored with the position, and it is replaced
only if the target has written nothing from beyond the point where the new timeline forked off.
"""

from pgsub.apply import history
from pgsub.core.errors import Blocked, Error, Refused, Transient
from pgsub.core.lsn import FOREVER, Lsn
from pgsub.pg.sessions import Session
from pgsub.source import server
from pgsub.state import locks, progress


def follow(replication: Session, target: Session, position: Lsn) -> Lsn:
    """Store the source's timeline, and return the position to go on from.

    That position moves back to the fork if the target has passed the fork without writing anything.
    """
    timeline = int(replication.rows("IDENTIFY_SYSTEM")[0].timeline)
    stored, changed = progress.timeline_and_last_change(target.state)
    if stored and timeline < stored:
        raise _former_primary(timeline, stored)
    if stored is not None and stored != timeline:
        fork = _forks(replication, timeline).get(stored)
        if fork is None or (changed or 0) > fork:
            left = f"left timeline {stored} at {fork}" if fork else f"does not descend from timeline {stored}"
            raise Refused(
                "the target is ahead of the source's new primary: it has changes that the failover lost",
                f"The source {left}, and the target has applied up to {changed}. "
                "synchronized_standby_slots on the primary prevents this.",
            )
        position = min(position, fork)
    # A standby may be promoted under the stream, so there the timeline of a position is not known.
    known = None if replication.value("SELECT pg_is_in_recovery()") else timeline
    if known != stored:
        trace = history.of_stream(target)
        trace_literal = trace.until(position).encode().decode() if trace else None
        with target.atomic(durable=True):
            progress.update(target.state, timeline=known, lsn=position, trace=trace_literal)
    return position


def mismatch(source: Session, target: Session) -> Error | None:
    """Return why the source's positions cannot be compared with the stored ones, if they cannot.

    After a restart or a failover, that lasts until the stream has started again and has verified the source.
    """
    if error := _other_timeline(source, target):
        return error
    stored = progress.read(target.state)
    applied = stored.lsn
    if applied and not server.is_standby(source):
        end = server.position(source)
        if end < applied:
            return history.behind(end, applied)
    # With no runner, no command takes the target's position for granted: verify compares the rows, and the rest fail.
    restarted = stored.source_started not in (None, server.started(source))
    if restarted and locks.runner(target.state):
        return Transient("the source has restarted, and the runner has not yet compared the target with it")
    return None


def _other_timeline(source: Session, target: Session) -> Error | None:
    stored = progress.read(target.state).timeline
    query = "SELECT CASE WHEN NOT pg_is_in_recovery() THEN left(pg_walfile_name(pg_current_wal_lsn()), 8) END"
    if stored is None or (timeline := int(source.value(query) or "0", 16)) == stored:
        return None
    if 0 < timeline < stored:
        return _former_primary(timeline, stored)
    return Transient("the source has failed over, and no runner has yet compared the target with the new primary")


def require_followed(source: Session, target: Session) -> None:
    """Raise until the apply worker has stored the source's current timeline.

    A tablesync worker calls this before it stores a position, which `follow` would take for one of the old primary.
    """
    if error := _other_timeline(source, target):
        raise error


def require_no_former_primary(source: Session, target: Session) -> None:
    if isinstance(error := _other_timeline(source, target), Blocked):
        raise error


def _former_primary(timeline: int, stored: int) -> Blocked:
    return Blocked(
        "the source is a former primary: the target has followed a failover away from it",
        f"It is on timeline {timeline}, and the target on {stored}. Nothing is taken from it.",
        "Stop that server, or leave it out of --source.",
    )


def ends(replication: Session) -> dict[int, Lsn]:
    """Each timeline of a server's history in order, with its end. The current one ends at FOREVER."""
    current = int(replication.rows("IDENTIFY_SYSTEM")[0].timeline)
    return _forks(replication, current) | {current: FOREVER}


def _forks(replication: Session, timeline: int) -> dict[int, Lsn]:
    """Where each earlier timeline ended."""
    if timeline == 1:
        return {}
    content = replication.rows(f"TIMELINE_HISTORY {timeline}")[0].content
    lines = (content.decode() if isinstance(content, bytes) else content).splitlines()
    return {int(words[0]): Lsn.parse(words[1]) for words in map(str.split, lines) if words and words[0].isdigit()}
