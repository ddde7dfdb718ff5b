"""Verifies that the source still has the history that the target has followed.

A source that is restored from a disk snapshot keeps its system identifier, its timeline and its slots. It then writes
new commits at positions that the target has passed, and a stream that starts at the stored position would miss them.

WAL before the slot's confirmed position needs no check, since a restore takes that position back too. But a slot that
is behind the target proves nothing, since an ordinary crash leaves it there as well. So each stored position comes with
a trace, which names the last commit before it. The source must send that commit again, with the same
position and the same time to the microsecond, and no other change up to the stored position.
"""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from typing import NamedTuple

from pgsub.core.errors import Refused, Transient
from pgsub.core.lsn import FOREVER, Lsn
from pgsub.pg.protocol.pgoutput import Begin, Keepalive, Kind, Truncate, decode
from pgsub.pg.protocol.walsender import unframe
from pgsub.pg.sessions import Session
from pgsub.source import server, slots
from pgsub.state import progress
from pgsub.stream.reader import Stream

_ROWS = (Kind.INSERT, Kind.UPDATE, Kind.DELETE)


class Trace(NamedTuple):
    """What a stream contained just before a position. It is stored as an array, in this order."""

    position: int
    last_commit: int  # The position of the last commit that the source is sure to send again.
    time: (
        int  # That commit's time. It is zero if there has been none, and `last_commit` is then where the stream began.
    )
    quiet_from: int  # There was no commit at all between here and `position`.

    @classmethod
    def blank(cls, position: int) -> "Trace":
        return cls(position, position, 0, position)

    def extended(self, position: int, last_commit: Begin | None, last: Begin | None) -> "Trace":
        """Return the trace after one more batch, which ends at `position` and whose last transaction is `last`."""
        final_lsn, time = (last_commit.final_lsn, last_commit.time) if last_commit else (self.last_commit, self.time)
        return Trace(position, final_lsn, time, last.final_lsn + 1 if last else self.quiet_from)

    def until(self, position: int) -> "Trace":
        """Cut the trace back after a failover, which may have lost commits that changed nothing on the target."""
        if self.last_commit >= position:
            return Trace.blank(position)
        return self._replace(position=min(self.position, position), quiet_from=min(self.quiet_from, position))

    def encode(self) -> bytes:
        return b"{%d,%d,%d,%d}" % self


def of_stream(target: Session) -> Trace | None:
    stored = progress.read(target.state).trace
    return Trace(*stored) if stored else None


def of_tables(target: Session, relids: Sequence[int]) -> dict[Trace, dict[int, Lsn]]:
    """Return the traces that tablesync workers have stored for tables that are not ready, with `prove`'s `since`."""
    traces: dict[Trace, dict[int, Lsn]] = defaultdict(dict)
    for relid, stored in progress.table_traces(target.state, relids):
        traces[Trace(*stored)][relid] = FOREVER
    return traces


def _put_back(evidence: str) -> Refused:
    message = "the source has been put back to an earlier state, as by a disk snapshot"
    return Refused(message, f"{evidence} Going on would leave its new commits out.")


def behind(end: Lsn, stored: Lsn) -> Refused:
    """The error for a primary whose WAL ends too early. It sends only flushed WAL, so no crash explains that."""
    return _put_back(f"Its WAL ends at {end}, and the target has applied up to {stored}.")


def require_reached(source: Session, stored: Lsn) -> None:
    if (end := server.position(source)) >= stored:
        return
    if server.is_standby(source):
        raise Transient(f"the source is a standby that has replayed up to {end}, and the target is at {stored}")
    raise behind(end, stored)


def prove(
    source: Session,
    replication: Callable[[], Session],
    slot: str,
    publications: Sequence[str],
    local_only: bool,
    trace: Trace,
    since: Mapping[int, Lsn],
) -> None:
    """Raises unless the source has the trace's history. This confirms nothing to the slot.

    `since` has the tables that matter, each with the position from which a change of it would have been that commit.
    """
    require_reached(source, Lsn(trace.position))
    slots.release(source, slot)
    found = slots.read(source, slot).get(slot)
    if not found or found.confirmed is None or found.lost:
        return  # Starting the stream reports a missing or lost slot.
    start = Lsn(max(found.confirmed, trace.last_commit))
    if start >= trace.position:
        return
    last_commit = (trace.last_commit, trace.time)
    is_missing = bool(trace.time) and start == trace.last_commit
    stream = Stream(replication(), threading.Event())
    stream.start(source, slot, start, publications, binary=False, streaming=False, local_only=local_only)
    with closing(stream):
        for begin, relids in _changes(stream, trace.position):
            if (begin.final_lsn, begin.time) == last_commit:
                is_missing = False
            elif any(begin.final_lsn >= min(since[relid], trace.quiet_from) for relid in relids if relid in since):
                raise _put_back(f"It has a commit at {begin.final_lsn}, which the target has passed without seeing it.")
    slots.release(source, slot)
    if is_missing:
        raise _put_back(f"It no longer has the commit at {Lsn(trace.last_commit)}, which it has sent before.")


def _changes(stream: Stream, end: int) -> Iterator[tuple[Begin, set[int]]]:
    """Each commit before a position, with the tables that it changes."""
    begin = None
    relids: set[int] = set()
    while piece := stream.peek(None):
        stream.pop()
        at = 0
        while at < len(piece.block):
            data, at = unframe(piece.block, at)
            if data[0] in _ROWS:
                relids.add(int.from_bytes(data[1:5]))
            elif data[0] == Kind.COMMIT and begin:
                yield begin, relids
            else:
                match message := decode(data):
                    case Begin(position) | Keepalive(position) if position >= end:
                        return
                    case Begin():
                        begin = message
                        relids = set()
                    case Truncate(truncated):
                        relids.update(truncated)
