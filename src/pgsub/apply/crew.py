"""Writes a large batch through several connections at once, each with its share (shares.py).

No writer commits until all have succeeded. Each then commits with a row in pgsub.share, and the engine's own connection
commits the position last. So a stored position still means that all before it is applied, and a crash of the target,
which loses only its last commits, cannot keep the position without the shares.

The writers settle no conflict and wait for no lock for long. If anything is amiss, all roll back, and the engine's
connection writes the batch alone. It also writes whatever a failure between the commits has left missing.
"""

import logging
import math
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from pgsub.apply.binding import Binding
from pgsub.apply.folded import FoldedWrite
from pgsub.apply.history import Trace
from pgsub.apply.ordered import OrderedWriter
from pgsub.apply.pipeline import Pipeline, Statement
from pgsub.apply.policy import Policy, Rejection
from pgsub.apply.read_ahead import ReadAhead
from pgsub.apply.segments import Segment, SegmentWriter, may_be_left
from pgsub.apply.shares import Cut
from pgsub.core.errors import Error, Transient
from pgsub.core.failpoints import Failpoint
from pgsub.core.lsn import Lsn
from pgsub.pg.protocol.pgoutput import Kind
from pgsub.source import server
from pgsub.state import locks, shares, step_queue
from pgsub.state.step_queue import Stage
from pgsub.state.store import Subscription
from pgsub.write.writer import Writer

log = logging.getLogger(__name__)

# A batch with fewer changes and fewer bytes has one writer. So has a stream that has caught up.
FEWEST_CHANGES = 1000
FEWEST_BYTES = 2 << 20
_LOCK_TIMEOUT = "1s"  # The server cannot see the deadlock when one writer waits for another, which waits for pgsub.
_MOST_RESTS = 32
_IDLE_SECONDS = 30.0


class NeedsOneWriter(Exception):
    """Several writers have begun a batch that they cannot finish. It must be read again."""


class _Member:
    """One of the writers."""

    def __init__(self, main: Writer, subscription: Subscription, readers: int) -> None:
        writer = Writer(main.endpoints, "writer", main.encoding)
        self.pipeline = Pipeline(writer)
        self.read_ahead = ReadAhead(self.pipeline, readers)
        self.has_written = False
        self._name = subscription.name
        try:
            writer.serving(subscription).set(enable_seqscan="off", lock_timeout=_LOCK_TIMEOUT)
            locks.join_writers(writer, subscription.id)
            writer.replicating(subscription)
        except Error:
            writer.close()
            raise

    def write(
        self,
        segment: Segment,
        share: dict[int, list[bytes]],
        bindings: Mapping[int, Binding],
        guard: list[Statement],
        early: bool,
    ) -> None:
        """Write the share of a segment. Raises unless that has gone as expected."""
        if not self.has_written:
            self.has_written = True
            self.pipeline.begin()
        plan = FoldedWrite.through(self.pipeline)
        left = {
            relid: bindings[relid]
            for relid, messages in share.items()
            if not plan.add(bindings[relid], messages, inserts_only=not any(segment.census[relid][1:]))
        }
        if left and (early or not may_be_left(left, [bindings[relid] for relid in share])):
            raise Transient("its changes must be written in order")
        with self.read_ahead.during(sum(len(rows) for _, rows in plan.runs), plan.runs, is_guarded=False):
            if not plan.write(self.pipeline, guard):
                raise Transient("a row count is off")
        if left:
            mine = {id(message) for relid in left for message in share[relid]}
            ordered = Segment([each for each in segment.log if each[0] == Kind.BEGIN or id(each) in mine], {})
            with self.read_ahead.during(len(mine), ordered.runs(left), is_guarded=True):
                OrderedWriter(self.pipeline, self._name, Policy(), ordered.log, left).write()

    def close(self) -> None:
        self.read_ahead.close()
        self.pipeline.writer.leave()


class Crew:
    def __init__(self, main: Pipeline, subscription: Subscription, writers: int, readers: int) -> None:
        """`main` is the engine's connection. The `readers` that may read ahead are dealt out among the writers."""
        self._main = main
        self._subscription = subscription
        self._most = writers
        self._readers = readers
        self._members: list[_Member] = []
        self._cut: Cut | None = None
        self._used_at = 0.0
        self._rests = 0  # So many of the next large batches are left to one writer.
        self._next_rests = 1

    @property
    def is_writing(self) -> bool:
        """Whether it has the current batch."""
        return self._cut is not None

    def take(self, segment: Segment, segments: SegmentWriter, *, is_whole_batch: bool, early: bool) -> bool:
        """Write a batch's first segment, and take the batch on. Returns False if one writer must do that instead."""
        changes = sum(map(len, segment.tables.values()))
        if self._most < 2 or (changes < FEWEST_CHANGES and sum(map(len, segment.log)) < FEWEST_BYTES):
            return False
        if self._rests:
            self._rests -= 1
            return False
        # A constraint that is being validated would fail if its snapshot fell between the commits.
        if step_queue.read(self._main.writer.state, Stage.VALIDATE, Stage.CONCURRENT, limit=1):
            return False
        try:
            self._cut = Cut(len(self._members) or self._room(), self._main.writer.codec)
            self._write(segment, segments, is_whole_batch, early)
        except NeedsOneWriter:
            return False
        return True

    def write(self, segment: Segment, segments: SegmentWriter, *, early: bool) -> None:
        """Write a further segment of its batch."""
        self._write(segment, segments, False, early)

    def give_up(self, reason: str) -> NeedsOneWriter:
        """Roll back. The cause is likely to recur, so each failure in a row leaves more batches to one writer."""
        log.debug("one writer takes the batch: %s", reason)
        self.rollback()
        self._rests = self._next_rests
        self._next_rests = min(2 * self._next_rests, _MOST_RESTS)
        return NeedsOneWriter()

    def _room(self) -> int:
        """Take at most half of the target's free connections."""
        return max(1, min(self._most, server.free_connections(self._main.writer) // 2))

    def _write(self, segment: Segment, segments: SegmentWriter, is_whole_batch: bool, early: bool) -> None:
        assert self._cut
        is_first = not self._cut.rules
        bindings = segments.bindings(segment)
        parts = self._cut.divide(segment, bindings, segments.entangled(), is_whole_batch=is_whole_batch)
        if parts is None or (is_first and sum(map(bool, parts)) < 2):
            raise self.give_up("its changes depend on each other")
        for binding in bindings.values():
            self._main.expect_tuples(binding.table, math.inf)
        try:
            while len(self._members) < len(parts):
                self._members.append(_Member(self._main.writer, self._subscription, -(-self._readers // len(parts))))
            with ThreadPoolExecutor(len(parts), "writer") as threads:
                writes = []
                for member, share in zip(self._members, parts, strict=True):
                    if share:
                        guard = segments.guard(bindings[relid] for relid in sorted(share))
                        writes.append(threads.submit(member.write, segment, share, bindings, guard, early))
            for write in writes:
                write.result()
        except (Error, Rejection) as failure:
            self.close()
            raise self.give_up((failure.error if isinstance(failure, Rejection) else failure).message) from None

    @contextmanager
    def committing(self, trace: Trace) -> Iterator[None]:
        """Commit the shares, if there are any. The block must commit the position."""
        if not (cut := self._cut):
            yield
            return
        name = self._subscription.name.encode()
        # This shows that the runner's lock is still held. So a successor will find these writers, and end them first.
        self._main.execute([self._main.command("SELECT")])
        try:
            for number, member in enumerate(self._members):
                if member.has_written:
                    place = [str(Lsn(trace.position)).encode(), b"%d" % number, b"%d" % cut.writers]
                    store = Statement(shares.STORE, [name, *place, cut.encode(), trace.encode()])
                    member.pipeline.commit(store, trace.time)
                    member.has_written = False
                    Failpoint.SHARE_COMMITTED.reach()
            self._main.execute([Statement(shares.CLEAR, [name])])
            yield
        except (Error, Rejection) as failure:
            # Which commits have arrived is not known. The next apply worker finds that out, as after a crash.
            self.close()
            self._main.writer.close()
            reason = (failure.error if isinstance(failure, Rejection) else failure).message
            raise Transient(f"the commit of a batch has failed: {reason}") from None
        self._cut = None
        self._next_rests = 1
        self._used_at = time.monotonic()

    def rollback(self) -> None:
        self._cut = None
        for member in self._members:
            member.pipeline.rollback()
            member.has_written = False

    def close_unused(self) -> None:
        if self._members and time.monotonic() - self._used_at > _IDLE_SECONDS:
            self.close()

    def close(self) -> None:
        self.rollback()
        while self._members:
            self._members.pop().close()
