"""Applies one slot's stream to the target. The apply worker and the tablesync workers both use it.

It reads batches (batch.py), and commits each with its position (positions.py). modes.py says what comes next.

A batch that the target rejects is rolled back, and the stream is read again in the text format: up to the suspect
transaction as usual, and then that one alone. So everything before a conflict is applied, and its report is exact.
"""

import threading
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Protocol

from pgsub.apply.batch import Batcher
from pgsub.apply.batch_writer import BatchWriter, SchemaChange
from pgsub.apply.binding import NeedsText
from pgsub.apply.crew import Crew
from pgsub.apply.history import Trace
from pgsub.apply.modes import SETBACKS, Mode, Modes, Setback, Shortcut, Suspects
from pgsub.apply.pipeline import Pipeline
from pgsub.apply.policy import RESOLVED, Policy, Rejection
from pgsub.apply.positions import Positions
from pgsub.apply.read_ahead import ReadAhead
from pgsub.apply.rejections import Tally, report
from pgsub.apply.segments import SegmentWriter
from pgsub.core.errors import UNDEFINED_COLUMN, Blocked, Error, Transient
from pgsub.core.failpoints import Failpoint
from pgsub.core.lsn import FOREVER, NOWHERE, Lsn
from pgsub.model.objects import Description
from pgsub.pg.protocol.pgoutput import Relation
from pgsub.pg.sessions import Reconnecting, Session
from pgsub.source import server, slots
from pgsub.state import problems, xids
from pgsub.state.problems import STREAM, Resolution
from pgsub.state.store import Rel, Subscription
from pgsub.stream.reader import Stream
from pgsub.target.catalog import TableName
from pgsub.write import unvalidated
from pgsub.write.writer import Writer

_NO_BINARY_OUTPUT = "42883"


class TryAgain(Exception):
    """The stream has been stopped, and what stood in the way of its last batch has been removed."""


class Follower(Protocol):
    """What the engine needs from the code that follows schema changes."""

    relid: int | None  # The source's event triggers, if it has them, describe DDL in this table.

    def expects(self, relation: Relation) -> bool: ...

    def handles_rejection(self, rel: Rel, error: Blocked) -> bool:
        """Return whether a schema change may have caused the rejection, in which case the follower deals with it."""

    def around_transaction(self, descriptions: list[Description], final_lsn: Lsn) -> AbstractContextManager[None]: ...

    def apply(self, description: Description, rels: dict[int, Rel]) -> None: ...


class Gate(Protocol):
    """What the engine needs from schema/gate.py, which closes a table before the rows that it must not show."""

    def admits(self, written: Collection[int], related: Collection[int], xid: int) -> bool: ...

    def close(self, relids: Iterable[int] | None = None) -> None: ...


class Engine:
    def __init__(
        self,
        subscription: Subscription,
        writer: Writer,
        policy: Policy,
        readers: int,
        slot: str,
        start: Lsn,
        arrived: threading.Event,
        gate: Gate,
        writers: int = 1,
    ) -> None:
        """`readers` is how many connections may read ahead. `arrived` is set whenever the stream has something.

        Only the main slot's engine may have several `writers`.
        """
        self._subscription = subscription
        self._writer = writer
        self._policy = policy
        self._slot = slot
        self._arrived = arrived
        self._gate = gate
        self._pipeline = Pipeline(writer)
        self._read_ahead = ReadAhead(self._pipeline, readers)
        self._positions = Positions(self._pipeline, subscription, start, is_main=slot == subscription.slot)
        # Whose row a change is about is looked up on the target, so one connection must see all earlier changes.
        self._crew = Crew(self._pipeline, subscription, 1 if subscription.definition.tenants else writers, readers)
        self._modes = Modes()
        self._batcher: Batcher | None = None
        self._rels: dict[int, Rel] = {}
        self._since: Mapping[int, Lsn] = {}
        self._recovered_at = FOREVER
        self._tally: Tally = Counter()
        self._follower: Follower | None = None
        self.expects: Callable[[Relation], bool] | None = None  # This is set while schema changes are followed.
        self.floor = FOREVER  # Nothing past this is confirmed, since another table still needs the slot from there.
        self.failed_table: Rel | None = None  # The last error was about this table.
        writer.set(enable_seqscan="off")  # A plan that is prepared for a small table must still be good once it grows.

    @property
    def position(self) -> Lsn:
        """Every commit before this has been applied."""
        return self._positions.read

    @property
    def is_within_batch(self) -> bool:
        """Whether the target has only a part of a batch, since several writers were interrupted between their commits.

        The next steps write the rest, whatever their limit is.
        """
        return self._positions.unfinished is not None

    @property
    def has_recovered(self) -> bool:
        """Whether the stream has got past whatever stopped it last."""
        return self.running and not self._modes.suspects and self.position >= self._recovered_at

    @property
    def running(self) -> bool:
        return self._batcher is not None

    def take_tally(self) -> dict[tuple[str, str], int]:
        """The changes committed since this was last called."""
        tally = self._tally
        self._tally = Counter()
        return dict(tally)

    def take_tuples(self) -> dict[TableName, float]:
        """The most rows that it can have written to each table since this was last called, also in vain."""
        tuples = dict(self._pipeline.tuples)
        self._pipeline.tuples.clear()
        return tuples

    def own(self, rels: Mapping[int, Rel], since: Mapping[int, Lsn]) -> None:
        """Set the tables that this worker may apply. Call it between batches.

        `since` has those that it owns so far, each with the position from which it does. A new or altered table
        restarts the stream, since the stream's format was chosen for the old ones.
        """
        if any(
            relid not in self._rels or _binding_inputs(self._rels[relid]) != _binding_inputs(rel)
            for relid, rel in rels.items()
        ):
            self.stop()
        self._rels.clear()
        self._rels.update(rels)
        self._since = dict(since)
        if self._batcher:
            self._batcher.own(since)

    def set_follower(self, subscription: Subscription, follower: Follower | None) -> None:
        """Follow schema changes from now on, or no longer. Call it between batches."""
        self.set_subscription(subscription)
        self._follower = follower
        self.expects = follower.expects if follower else None

    def set_subscription(self, subscription: Subscription) -> None:
        """Start the stream anew, with the subscription's publications as they are now. Call it between batches."""
        self.stop()
        self._subscription = subscription
        self._positions.read_trace()

    def step(self, limit: Lsn = FOREVER) -> bool:
        """Apply one batch of the commits below a limit. Returns False if there was nothing to do yet."""
        self.failed_table = None
        self._read_ahead.close_unused()
        self._crew.close_unused()
        if unfinished := self._positions.unfinished:
            limit = Lsn(unfinished.trace.position)
        try:
            batcher = self._batcher or self.start()
            mode, limit = self._modes.next(self.position, self._positions.stored, limit)
            if mode is not Mode.SCHEMA:
                return self._batch(batcher, mode, limit)
            self._apply_schema_change(batcher, limit)
        except TryAgain:
            self.stop()
        except SETBACKS as setback:
            self._go_back(setback)
        except Error as error:
            if isinstance(error, Transient):
                self._positions.distrust_source()
            is_binary = self._batcher and self._batcher.writer.segments.binary
            if not is_binary or error.sqlstate != _NO_BINARY_OUTPUT:
                self.stop()
                raise
            self._go_back(NeedsText())
        return True

    def _go_back(self, setback: Setback) -> None:
        if isinstance(setback, SchemaChange) and not self._follower:
            raise Blocked("its columns have changed since it was copied", sqlstate=UNDEFINED_COLUMN)
        if isinstance(setback, Rejection) and setback.transaction is not None:
            self.stop()
            self._report(setback, setback.transaction)
            return
        self._modes = self._modes.after(setback, self._positions.stored)
        if isinstance(setback, SchemaChange):
            self._rewind()
        else:
            self.stop()

    def _rewind(self) -> None:
        self._crew.rollback()
        self._pipeline.rollback()
        if not (self._batcher and self._batcher.rewind()):
            self.stop()

    def _apply_schema_change(self, batcher: Batcher, limit: Lsn) -> None:
        """Apply a transaction that changes the schema.

        It is read twice. The first pass only collects its descriptions, so that the follower can commit what must come
        first, such as new enum labels. The second applies it alone. No table changes hands between the two.
        """
        follower = self._follower
        assert follower
        descriptions: list[Description] = []
        batcher.writer.reading_only = True
        batcher.writer.on_description = descriptions.append
        while batcher.position < limit:
            if not batcher.run(limit, self._policy, alone=True):
                batcher.stream.peek(None)
        batcher.writer.reading_only = False
        batcher.writer.on_description = None
        self._rewind()
        with follower.around_transaction(descriptions, Lsn(limit - 1)):
            while self.position < limit:
                batcher = self._batcher or self.start()
                batcher.writer.on_description = lambda description: follower.apply(description, self._rels)
                if not self._batch(batcher, *self._modes.for_rows(self.position, self._positions.stored, limit)):
                    batcher.stream.peek(None)
            batcher.writer.on_description = None
            self._modes = replace(self._modes, change_at=None)

    def store(self, durable: bool = False) -> None:
        """Store the position now, although no change came with it."""
        if durable or self.position > self._positions.stored:
            self._pipeline.defer("BEGIN")
            self._commit(self._positions.trace, durable)

    def stop(self) -> None:
        """Give up the stream and whatever has not been committed. The next step starts it again."""
        self._crew.rollback()
        self._pipeline.rollback()
        if self._batcher:
            self._batcher.stream.close()
            self._batcher.writer.segments.tenant_rows.close()
        self._batcher = None
        self._positions.go_back()

    def close(self) -> None:
        self.stop()
        self._crew.close()

    def _conflict_owners(self) -> list[int]:
        """Return the values of pgsub.conflict.blocks that mean this worker."""
        return [STREAM] if self._positions.is_main else list(self._since)

    def start(self) -> Batcher:
        """Start the stream at the stored position, once the source is known to have the target's history."""
        name = self._subscription.name
        positions = self._positions
        writer = self._writer
        self._read_conflicts()
        segments = SegmentWriter(self._pipeline, self._read_ahead, name, self._rels)
        role = "apply" if positions.is_main else "sync"
        publications = self._subscription.streamed if positions.is_main else self._subscription.publications
        descriptions_relid = self._follower.relid if self._follower else None
        with writer.endpoints.source(role) as source:
            server.require_identity(source, self._subscription.source)
            segments.binary = source.major >= 14 and self._modes.allows(Shortcut.BINARY) and segments.binary_fits()
            replication = Reconnecting(lambda: slots.connect(writer.endpoints, role, writer.encoding))
            positions.follow_timeline(replication())
            watched = {**dict.fromkeys(self._rels, FOREVER), **self._since}
            watched |= {descriptions_relid: NOWHERE} if descriptions_relid else {}
            local_only = self._subscription.definition.local_only
            positions.require_history(source, replication, self._slot, publications, local_only, self._since, watched)
            self._recovered_at = min(Lsn(self.position + 1), server.position(source))
            replication().set(lc_monetary=writer.currency)
            stream = Stream(replication(), self._arrived, self._may_apply_before_commit, self._any_aborted)
            stream.start(
                source,
                self._slot,
                positions.stored,
                publications,
                binary=segments.binary,
                local_only=local_only,
                streaming=self._modes.allows(Shortcut.STREAMING),
                connect=self._connect_for_backlog if positions.is_main and not self._modes.suspects else None,
            )
        batch_writer = BatchWriter(self._pipeline, segments, self._crew, descriptions_relid, self.expects)
        self._batcher = Batcher(stream, batch_writer, positions.stored)
        self._batcher.own(self._since)
        return self._batcher

    def _read_conflicts(self) -> None:
        """A stored conflict of this worker makes its transaction the suspect, with what a user has decided about it."""
        for conflict in problems.blocking(self._writer.state):
            is_earliest = not self._modes.suspects or conflict.final_lsn <= self._modes.suspects.first
            if conflict.blocks in self._conflict_owners() and is_earliest:
                suspects = Suspects(conflict.final_lsn, conflict.final_lsn, conflict.resolution)
                self._modes = replace(self._modes, suspects=suspects)

    def _connect_for_backlog(self) -> Session:
        session = self._writer.endpoints.source("backlog", client_encoding=self._writer.encoding)
        session.set(lc_monetary=self._writer.currency)
        return session

    def _may_apply_before_commit(self, xid: int) -> bool:
        if not self._modes.allows(Shortcut.BEFORE_COMMIT):
            return False
        with self._writer.endpoints.source("reader") as source:
            return server.has_committed(source, xid)

    def _any_aborted(self, xids: Sequence[int]) -> bool:
        with self._writer.endpoints.source("reader") as source:
            return server.any_aborted(source, xids)

    def _batch(self, batcher: Batcher, mode: Mode, limit: Lsn) -> bool:
        positions = self._positions
        if mode is Mode.CLEARED:
            problems.unblock(self._writer.state, self._conflict_owners())
            self._modes = replace(self._modes, suspects=None)
            self.stop()
            return True
        batcher.writer.unfinished = positions.unfinished
        if mode is Mode.SUSPECT and (suspects := self._modes.suspects):
            policy = RESOLVED.get(suspects.resolution, self._policy)
            moved = batcher.run(limit, policy, alone=True, skips=suspects.resolution == Resolution.SKIP)
        else:
            moved = batcher.run(limit, self._policy)

        durable = positions.is_flush_due
        trace = positions.trace.extended(batcher.position, batcher.last_replayable, batcher.last_begin)
        if batcher.writer.opened:
            self._heed_relations(batcher)
            (Failpoint.APPLY_WRITTEN if positions.is_main else Failpoint.CATCHUP_WRITTEN).reach()
            with self._crew.committing(trace):
                self._commit_changes(batcher, trace, durable, mode)
            self._tally.update(batcher.writer.tally)
            (Failpoint.APPLY_COMMITTED if positions.is_main else Failpoint.CATCHUP_COMMITTED).reach()
        elif self._is_store_due(batcher.position, durable=durable, moved=moved):
            self._pipeline.defer("BEGIN")
            self._commit(trace, durable)
        positions.advance(trace)
        return moved

    def _heed_relations(self, batcher: Batcher) -> None:
        """Act on what the Relation messages of a batch imply, before it commits."""
        if batcher.last_begin and not self._gate.admits(
            batcher.writer.written, batcher.related, batcher.last_begin.xid
        ):
            self.stop()
            self._gate.close(batcher.writer.written)
            raise TryAgain
        batcher.related -= batcher.writer.written
        for root, leaf in batcher.new_leaves:
            xids.store_leaf(self._writer.state, root, leaf)
        batcher.new_leaves.clear()

    def _is_store_due(self, position: Lsn, *, durable: bool, moved: bool) -> bool:
        """Return whether a batch that has written nothing should store its position all the same."""
        if durable and position > self._positions.flushed:
            return True  # The source can then remove that WAL.
        if (self._modes.suspects or self.is_within_batch) and position > self._positions.stored:
            return True  # Either ends only once the stored position has passed it.
        return moved and self._positions.is_idle_store_due

    def _commit_changes(self, batcher: Batcher, trace: Trace, durable: bool, mode: Mode) -> None:
        try:
            self._commit(trace, durable, changed=True)
        except Blocked as error:  # A deferred constraint or trigger has failed, for any transaction of the batch.
            assert batcher.last_begin
            label = next(iter(batcher.writer.tally))[0]
            rel = next(rel for rel in self._rels.values() if rel.label == label)
            transaction = batcher.writer.tally if mode is Mode.SUSPECT else None
            raise Rejection(error, batcher.last_begin, rel, exact=False, transaction=transaction) from None

    def _commit(self, trace: Trace, durable: bool, changed: bool = False) -> None:
        """The source hears of the position last. A crash before that only leaves the slot behind the target."""
        clock = self._batcher.time if self._batcher else 0
        self._positions.commit(trace, self._since, clock, durable=durable, changed=changed)
        if durable:
            Failpoint.POSITION_FLUSHED.reach()
            if self._batcher:
                self._batcher.stream.confirm(min(self._positions.flushed, self.floor))

    def _report(self, rejection: Rejection, contents: Tally) -> None:
        """A transaction has failed alone. Unless something can be done about that, record the conflict and raise."""
        error = rejection.error
        if self._follower and isinstance(error, Blocked) and self._follower.handles_rejection(rejection.rel, error):
            return
        with self._writer.atomic():
            if unvalidated.set_aside_failing(self._writer, rejection.rel, error):
                return
        self._modes = self._modes.after(replace(rejection, exact=True), self._positions.stored)
        self.failed_table = rejection.rel
        worker = STREAM if self._positions.is_main else rejection.rel.relid
        facts = (rejection.rel.label, rejection.kind, rejection.key, rejection.begin)
        problems.record_blocking(self._writer.state, worker, *facts)
        with self._writer.endpoints.source("report") as source:
            raise report(source, self._subscription, rejection, contents)


def _binding_inputs(rel: Rel) -> object:
    """Return the facts about a table from which the stream's format and the table's binding were chosen."""
    return rel.target, rel.bounds, rel.source.leaf_key, rel.label
