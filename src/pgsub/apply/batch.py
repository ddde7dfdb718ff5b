"""Cuts the stream into batches of whole source transactions, and hands each on to batch_writer.py.

This is the only stage that decides whether a change belongs to this worker. No such decision outlives its batch, so
between two batches the worker may take a table over or give one up.
"""

import time
from collections.abc import Mapping

from pgsub.apply.batch_writer import BatchWriter, Ending
from pgsub.apply.changes import as_begin
from pgsub.apply.policy import Policy
from pgsub.apply.segments import Segment
from pgsub.apply.tape import Tape
from pgsub.core.lsn import Lsn
from pgsub.core.sync import owns
from pgsub.pg.protocol import loop
from pgsub.pg.protocol.pgoutput import (
    Begin,
    Keepalive,
    Message,
    Origin,
    Relation,
    StreamCommit,
    StreamStart,
    Truncate,
    Type,
    damaged,
    decode,
    encode_begin,
)
from pgsub.pg.protocol.rows import Route
from pgsub.pg.protocol.walsender import unframe
from pgsub.state.store import Rel
from pgsub.stream.reader import Stream
from pgsub.stream.sequencer import TooEarly

SEGMENT_MESSAGES = 100_000
SEGMENT_BYTES = 8 << 20
# A batch waits for more in proportion to the size of the last. So it grows only when changes come about as fast as
# they can be written, and is not delayed otherwise.
LINGER_PER_CHANGE = 20e-6
LINGER_FROM = 50
MOST_LINGER = 0.1
# Where rows pass a unique value on to each other, each write of it checks all its versions in the same transaction.
# So the time grows with the square of a batch's size, and batches stay small until folding is seen to work.
_FIRST_TRANSACTIONS = 2000
_TRANSACTIONS_AFTER_DUPLICATE = 200
_ANY_NUMBER = 1 << 60


class Batcher:
    """Cuts one stream into batches. After an exception, the caller must rewind it or start a new stream."""

    def __init__(self, stream: Stream, writer: BatchWriter, start: Lsn) -> None:
        self.stream = stream
        self.writer = writer
        self._tape = Tape(stream)
        self._route = Route(start)
        self._segment_bytes = 0
        self._before_commit = False  # A streamed transaction is being applied before its commit has arrived.
        self._at_mark: tuple[int, dict[int, Relation]] = start, {}  # the position and the relations
        self._max_transactions = _FIRST_TRANSACTIONS

        # These describe the batch that was run last.
        self.last_begin: Begin | None = None
        self.last_replayable: Begin | None = None  # The last transaction that the source is sure to send again.
        # The source streams even a transaction with no published change, but may leave it out when it is read again.
        self._maybe_streamed = False

        # The engine removes from these two sets what it has handled.
        self.related: set[int] = set()  # the tables that have had a Relation message
        self.new_leaves: set[tuple[int, int]] = set()  # a published root, and an unknown partition that has sent rows
        self._root: Rel | None = None  # The last message was this published root's Relation.

    @property
    def position(self) -> Lsn:
        return Lsn(self._route.position)

    @property
    def time(self) -> int:
        """The source's clock at `position`."""
        return self._route.time

    def own(self, since: Mapping[int, Lsn]) -> None:
        """Set the tables whose changes are applied, each with the lowest commit position that counts."""
        self._route.owned = {relid: (int(position), []) for relid, position in since.items()}
        if self.writer.descriptions_relid:
            self._route.owned[self.writer.descriptions_relid] = (0, [])

    def rewind(self) -> bool:
        """Go back to the start of the last batch, which the caller has rolled back.

        Returns False if the batch was too large to be kept in memory.
        """
        if not self._tape.rewind():
            return False
        route = self._route
        route.position, self.writer.segments.relations = self._at_mark
        # Schema changes come in bursts, and all that is read beyond the next one is read again. So start small.
        self._max_transactions = 16
        self._segment_bytes = 0
        route.log = []
        route.final_lsn = 0
        route.owned = {relid: (since, []) for relid, (since, _) in route.owned.items()}
        self.writer.segments.forget()
        return True

    def run(self, limit: Lsn, policy: Policy, *, alone: bool = False, skips: bool = False) -> bool:
        """Write the transactions that have arrived and commit below `limit`. Returns whether any message was read.

        `BatchWriter.begin` explains the other arguments.
        """
        route = self._route
        tape = self._tape
        last_size = self.writer.tally.total()
        linger = 0 if alone or last_size < LINGER_FROM else min(MOST_LINGER, last_size * LINGER_PER_CHANGE)
        self.writer.begin(policy, alone=alone, skips=skips)
        self.last_begin = self.last_replayable = None
        self._maybe_streamed = not tape.is_at_end and not tape.is_whole
        if self.writer.expects:
            tape.mark()
            self._at_mark = route.position, dict(self.writer.segments.relations)
        route.limit = self.stream.limit = limit
        route.room = 1 if alone else self._max_transactions
        room = route.room  # While route.room still equals this, the batch has no transaction.
        deadline = time.monotonic() + linger
        moved = False
        # A transaction that has begun is always read to its commit.
        while route.final_lsn or self._may_begin_another():
            if tape.is_at_end:
                wait_until = deadline if route.room < room else None
                if not tape.advance(in_transaction=bool(route.final_lsn), deadline=wait_until):
                    break
                self._maybe_streamed |= not tape.is_whole
            moved = True
            start = tape.at
            tape.at = loop.route(tape.block, start, route)
            self._segment_bytes += tape.at - start
            if tape.at > start:
                self._root = None
            if not tape.is_at_end:
                self._handle_other(is_batch_empty=route.room == room)
            if route.final_lsn and self._full():
                self._flush(Ending.FULL)
        self._flush(Ending.BATCH)
        self.writer.end()
        if self.writer.segments.has_met_duplicate:
            self.writer.segments.has_met_duplicate = False
            self._max_transactions = _TRANSACTIONS_AFTER_DUPLICATE
        elif not alone and route.room == 0:
            self._max_transactions = min(2 * self._max_transactions, _ANY_NUMBER)
        return moved

    def _may_begin_another(self) -> bool:
        route = self._route
        return route.room != 0 and route.position < route.limit and not self._full()

    def _full(self) -> bool:
        return len(self._route.log) >= SEGMENT_MESSAGES or self._segment_bytes >= SEGMENT_BYTES

    def _handle_other(self, is_batch_empty: bool) -> None:
        """Handle the message at which the row loop has stopped."""
        route = self._route
        data, end = unframe(self._tape.block, self._tape.at)
        match message := decode(data):
            case Begin(final_lsn):
                # This transaction must wait for the next batch, so its Begin stays unread.
                route.position = max(route.position, min(route.limit, final_lsn))
                route.room = 0
                return
            case Keepalive(wal_end, sent) if not route.final_lsn:
                route.position = max(route.position, min(route.limit, wal_end))
                if is_batch_empty:
                    route.time = sent
            case Relation():
                self._relate(message)
            case Truncate() if route.final_lsn:
                self._truncate(message)
            case StreamStart(xid) if not route.final_lsn:
                self._begin_early(xid)
            case StreamCommit() if self._before_commit:
                self._end_early(message)
            case Type() | Origin() | Message():
                pass
            case _:
                raise damaged()
        self._tape.at = end

    def _owns(self, relid: int) -> bool:
        route = self._route
        return relid in route.owned and owns(route.owned[relid][0], route.final_lsn)

    def _relate(self, relation: Relation) -> None:
        relid = relation.relid
        segments = self.writer.segments
        self.related.add(relid)
        # Before a partition's first row, the source describes the published root, and then the partition.
        rel = segments.rels.get(relid)
        if (root := self._root) and not rel and relid not in root.source.leaves.values():
            self.new_leaves.add((root.relid, relid))
        self._root = rel if rel and rel.source.is_partitioned and self._owns(relid) else None
        if relation != segments.relations.get(relid):  # The source repeats it after every ANALYZE.
            if relid in self._route.owned and self._route.owned[relid][1]:
                self._flush(Ending.BARRIER)
            segments.relate(relation)

    def _truncate(self, truncate: Truncate) -> None:
        if owned := list(filter(self._owns, truncate.relids)):
            self._flush(Ending.BARRIER)
            self.last_replayable = self.last_begin
            if self.last_begin:
                self.writer.truncate(truncate, owned, self.last_begin, self._before_commit)

    def _begin_early(self, xid: int) -> None:
        """Only a lower bound of the commit's position is known. That must tell whether this worker owns the changes."""
        route = self._route
        if any(since > route.position for since, _ in route.owned.values()):
            raise TooEarly
        self._before_commit = True
        route.final_lsn = route.position  # This stands in for the real one until StreamCommit.
        route.room -= 1
        route.log.append(encode_begin(Begin(self.position, 0, xid)))

    def _end_early(self, message: StreamCommit) -> None:
        route = self._route
        commit = message.commit
        if commit.final_lsn >= route.limit:
            raise TooEarly
        route.final_lsn = 0
        self._flush(Ending.FULL)
        begin = Begin(commit.final_lsn, commit.time, message.xid)  # in place of the one that was made up
        if self.last_replayable == self.last_begin:
            self.last_replayable = begin
        self.last_begin = begin
        self._before_commit = False
        route.position = commit.end_lsn
        route.time = commit.time

    def _flush(self, ending: Ending) -> None:
        """Write the changes that have been collected as one segment, and start the next."""
        route = self._route
        segment = Segment(route.log, {relid: rows for relid, (_, rows) in route.owned.items() if rows})
        begin_message = segment.last_begin_message()
        if begin_message:
            self.last_begin = as_begin(begin_message)
        may_be_left_out = self._maybe_streamed and begin_message and route.log[-1] is begin_message
        if begin_message and not may_be_left_out:
            self.last_replayable = self.last_begin
        elif segment.tables:
            self.last_replayable = segment.last_with_changes()
        # If a transaction is still open, the next segment starts with its Begin again.
        route.log = [begin_message] if begin_message and route.final_lsn else []
        self._segment_bytes = 0
        for relid in segment.tables:
            route.owned[relid] = (route.owned[relid][0], [])
        self.writer.write(segment, self.last_begin, self._before_commit, ending)
        if self.writer.crew.is_writing:
            route.room = 0  # A later transaction might need one writer, and all of this would be read again.
