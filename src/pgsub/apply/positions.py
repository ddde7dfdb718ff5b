"""Three positions follow each other: read from the stream, committed on the target, and on the target's disk.

Each batch commits together with its position, so after a crash the stream resumes exactly behind the last batch. Most
commits do not wait for the target's disk. One a second does, and only that position is confirmed to the source. So the
slot still has whatever a crash of the target can lose.
"""

import time
from collections.abc import Collection, Mapping, Sequence
from datetime import datetime

from pgsub.apply import history, timeline
from pgsub.apply.history import Trace
from pgsub.apply.pipeline import Pipeline, Statement
from pgsub.apply.shares import Unfinished
from pgsub.core.lsn import NOWHERE, Lsn
from pgsub.pg.protocol.walsender import timestamp
from pgsub.pg.sessions import Reconnecting, Session
from pgsub.source import server
from pgsub.state import locks, progress, shares
from pgsub.state.store import Subscription

FLUSH_SECONDS = 1.0
IDLE_STORE_SECONDS = 5.0


class Positions:
    def __init__(self, pipeline: Pipeline, subscription: Subscription, start: Lsn, *, is_main: bool) -> None:
        """The main slot's position is the subscription's. A tablesync slot's is stored with each of its tables."""
        self.is_main = is_main
        self._pipeline = pipeline
        self._name = subscription.name
        self.read = start
        self.stored = start
        self.flushed = NOWHERE  # Even the position that was read from the target may not be on its disk yet.
        self._stored_at = 0.0
        self._flushed_at = 0.0
        self._verified_start: datetime | None = None  # A source with this start time has passed `history.prove`.
        self.read_trace()
        self.unfinished: Unfinished | None = None  # An earlier worker has committed a part of the next batch.
        if is_main:
            locks.end_writers(pipeline.writer, subscription.id)
            if committed := shares.beyond(pipeline.writer.state, start):
                self.unfinished = Unfinished.of(committed)

    def read_trace(self) -> None:
        """Take the trace that was stored with the position, or a blank one."""
        found = history.of_stream(self._pipeline.writer) if self.is_main else None
        self._stored_trace = found if found and found.position == self.stored else Trace.blank(self.stored)
        self.trace = self._stored_trace  # This one belongs to `read`.

    def advance(self, trace: Trace) -> None:
        self.read = Lsn(trace.position)
        self.trace = trace

    def go_back(self) -> None:
        self.read = self.stored
        self.trace = self._stored_trace

    @property
    def is_flush_due(self) -> bool:
        return time.monotonic() - self._flushed_at >= FLUSH_SECONDS

    @property
    def is_idle_store_due(self) -> bool:
        return time.monotonic() - self._stored_at >= IDLE_STORE_SECONDS

    def commit(self, trace: Trace, relids: Collection[int], clock: int, *, durable: bool, changed: bool) -> None:
        """Store the trace's position in the open transaction, and commit. `clock` is the source's there, or zero."""
        position = Lsn(trace.position)
        params: list[bytes | None] = [self._name.encode(), str(position).encode()]
        if self.is_main:
            as_of = timestamp(clock).isoformat().encode() if clock else None
            store = Statement(progress.STORE_STREAM, [*params, as_of, params[1] if changed else None, trace.encode()])
        else:
            tables = b"{%s}" % b",".join(b"%d" % relid for relid in relids)
            store = Statement(progress.STORE_TABLES, [*params, tables, trace.encode()])
        if durable:
            self._pipeline.defer("SET LOCAL synchronous_commit = on")
        if finishes := self.unfinished and position >= self.unfinished.trace.position:
            self._pipeline.execute([Statement(shares.CLEAR, params[:1])])
        self._pipeline.commit(store, trace.time if changed else clock)  # A keepalive may have moved the clock on.
        if finishes:
            self.unfinished = None
        self.stored = position
        self._stored_at = time.monotonic()
        self._stored_trace = trace
        if durable:
            self.flushed = position
            self._flushed_at = self._stored_at

    def follow_timeline(self, replication: Session) -> None:
        """After a failover, the stored position may move back to where the new timeline has forked off."""
        writer = self._pipeline.writer
        if self.is_main:
            self.read = self.stored = timeline.follow(replication, writer, self.stored)
            self.flushed = min(self.flushed, self.stored)
            self.read_trace()
        else:
            timeline.require_followed(replication, writer)

    def distrust_source(self) -> None:
        """A machine that is restored with its memory keeps even its start time, so verify after any lost connection."""
        self._verified_start = None

    def require_history(
        self,
        source: Session,
        replication: Reconnecting,
        slot: str,
        publications: Sequence[str],
        local_only: bool,
        owned: Mapping[int, Lsn],
        watched: Mapping[int, Lsn],
    ) -> None:
        """Raise if the source has been restored to an earlier state. `watched` is `since` of `history.prove`.

        This must come before the stream starts. The stream confirms positions to the slot, and whatever lies before the
        slot's confirmed position is taken on trust.
        """
        writer = self._pipeline.writer
        started = server.started(source)
        if started == self._verified_start:
            return
        history.require_reached(source, max([self.stored, *owned.values()]))
        traces = history.of_tables(writer, list(owned))
        if self.is_main:
            traces[self.trace] = dict(watched)
            if self.unfinished:
                traces[self.unfinished.trace] = dict(watched)
        else:
            self.trace = self._stored_trace = next((t for t in traces if t.position == self.stored), self.trace)
        for trace, since in traces.items():
            history.prove(source, replication, slot, publications, local_only, trace, since)
        if self.is_main:
            progress.update(writer.state, source_started=started)
        self._verified_start = started
