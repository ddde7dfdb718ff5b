"""Takes whole source transactions from the stream, and writes them as one batch in one target transaction.

This is the only stage that decides whether a change belongs to this worker. No such decision outlives its batch, so
between two batches the worker may take a table over or give one up.
"""

import time
from collections import Counter, deque
from collections.abc import Callable, Mapping
from typing import NamedTuple

from pgsub.apply.changes import as_begin
from pgsub.apply.pipeline import Pipeline
from pgsub.apply.policy import Policy, Rejection
from pgsub.apply.rejections import OPERATIONS, Tally, record_skipped
from pgsub.apply.segments import Segment, SegmentWriter
from pgsub.errors import Error
from pgsub.model import wire
from pgsub.model.objects import Description, SentColumns, Table
from pgsub.protocol import loop
from pgsub.protocol.lsn import Lsn
from pgsub.protocol.pgoutput import (
    Begin,
    Keepalive,
    Kind,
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
from pgsub.protocol.rows import Route, last_row
from pgsub.protocol.walsender import unframe
from pgsub.source.sequencer import TooEarly
from pgsub.source.stream import Piece, Stream
from pgsub.state import skipped
from pgsub.state.store import Rel
from pgsub.sync import owns

SEGMENT_MESSAGES = 100_000
SEGMENT_BYTES = 8 << 20
REWIND_BYTES = 32 << 20
# A batch waits for more in proportion to the size of the last. So it grows only when changes come about as fast as
# they can be written, and is not delayed otherwise.
LINGER_PER_CHANGE = 20e-6
LINGER_FROM = 50
MOST_LINGER = 0.1
_ANY_NUMBER = 1 << 60


class _BatchStart(NamedTuple):
    """All that `rewind` needs to read a batch again without restarting the stream."""

    block: bytes
    at: int
    position: int
    relations: dict[int, Relation]
    pieces: list[Piece]  # These have been taken from the stream since the batch began.


class SchemaChange(Exception):
    """The transaction that commits at this position changes the schema, so it must be applied by itself.

    It either has rows that the source's event triggers wrote to describe DDL, or a table with unexpected columns.
    """

    def __init__(self, final_lsn: Lsn) -> None:
        self.final_lsn = final_lsn


def as_description(relation: Relation, codec: str) -> SentColumns:
    sent = [(each.name.decode(codec, "replace"), each.type_oid, each.typmod) for each in relation.attributes]
    return SentColumns(oid=relation.relid, columns=tuple(sent))


class Batcher:
    """Cuts one stream into batches. After an exception, the caller must rewind it or start a new stream."""

    def __init__(self, stream: Stream, pipeline: Pipeline, segments: SegmentWriter, name: str, start: Lsn) -> None:
        self.stream = stream
        self.segments = segments
        self._pipeline = pipeline
        self._name = name
        self._route = Route(start)
        self._block = b""
        self._at = 0  # The next message of the block starts at this offset.
        self._segment_bytes = 0
        self._before_commit = False  # A streamed transaction is being applied before its commit has arrived.

        # The engine sets these four when schema changes are followed.
        self.descriptions_relid: int | None = None  # The source's event triggers describe DDL in this table.
        self.expects: Callable[[Relation], bool] | None = None  # Tells whether a table has the known columns.
        self.on_description: Callable[[Description], None] | None = None  # Without it, DDL raises SchemaChange.
        self.reading_only = False
        self._rewound: deque[Piece] = deque()
        self._start: _BatchStart | None = None
        self._bytes_since_start = 0
        self._max_transactions = _ANY_NUMBER

        # The rest describes the batch that was run last.
        self.tally: Tally = Counter()
        self.opened = False  # The target's transaction is open.
        self.last_begin: Begin | None = None
        # The witness is the last transaction that the source is sure to send again. See history.py.
        self.witness: Begin | None = None
        self._whole = True  # The block holds only whole transactions.
        # The source streams even a transaction with no published change, but may leave it out when it is read again.
        self._maybe_streamed = False
        self._policy = Policy()
        self._skips = False
        self._alone = False
        self._rejection: Rejection | None = None
        self.written: set[int] = set()  # the tables that it has changed

        # The engine takes from these two what it has dealt with.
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
        if self.descriptions_relid:
            self._route.owned[self.descriptions_relid] = (0, [])

    def rewind(self) -> bool:
        """Go back to the start of the last batch, which the caller has rolled back.

        Returns False if the batch was too large to be kept in memory.
        """
        if not self._start:
            return False
        route = self._route
        self._block, self._at, route.position, self.segments.relations, pieces = self._start
        self._rewound.extendleft(reversed(pieces))
        # Schema changes come in bursts, and all that is read beyond the next one is read again. So start small.
        self._max_transactions = 16
        self._whole = False  # Whether the earlier block was whole is not known, and False is the safe answer.
        self._segment_bytes = 0
        route.log = []
        route.final_lsn = 0
        route.owned = {relid: (since, []) for relid, (since, _) in route.owned.items()}
        self.segments.forget()
        return True

    def run(self, limit: Lsn, policy: Policy, *, alone: bool = False, skips: bool = False) -> bool:
        """Write the transactions that have arrived and commit below `limit`. Returns whether any message was read.

        The target's transaction stays open, so that the caller can store the position in it.

        `alone` takes a single transaction, and reads it to its end even after a Rejection, so that the report can count
        all its changes. `skips` records the changes in pgsub.skipped instead of applying them.
        """
        route = self._route
        last_size = self.tally.total()
        linger = 0 if alone or last_size < LINGER_FROM else min(MOST_LINGER, last_size * LINGER_PER_CHANGE)
        self.tally = Counter()
        self.written = set()
        self.opened = False
        self.last_begin = None
        self.witness = None
        self._maybe_streamed = self._at < len(self._block) and not self._whole
        self._policy = policy
        self._skips = skips
        self._alone = alone
        if self.expects:
            self._start = _BatchStart(self._block, self._at, route.position, dict(self.segments.relations), [])
            self._bytes_since_start = 0
        route.limit = self.stream.limit = limit
        if alone:
            route.room = 1
        else:
            route.room = self._max_transactions
            self._max_transactions = min(2 * self._max_transactions, _ANY_NUMBER)
        room = route.room  # While route.room still equals this, the batch has no transaction.
        deadline = time.monotonic() + linger
        moved = False
        # A transaction that has begun is always read to its commit.
        while route.final_lsn or self._may_begin_another():
            if self._at == len(self._block) and not self._take(deadline if route.room < room else None):
                break
            moved = True
            start = self._at
            self._at = loop.route(self._block, start, route)
            self._segment_bytes += self._at - start
            if self._at > start:
                self._root = None
            if self._at < len(self._block):
                self._handle_other(quiet=route.room == room)
            if route.final_lsn and self._full():
                self._flush()
        self._flush()
        if self._rejection:
            self._rejection.transaction = self.tally
            raise self._rejection
        return moved

    def _may_begin_another(self) -> bool:
        route = self._route
        return route.room != 0 and route.position < route.limit and not self._full()

    def _full(self) -> bool:
        return len(self._route.log) >= SEGMENT_MESSAGES or self._segment_bytes >= SEGMENT_BYTES

    def _take(self, deadline: float | None) -> bool:
        """Make the next piece of the stream the current block. Returns False if the batch should end instead.

        Inside a transaction, this waits for as long as it takes. Between transactions, it waits until `deadline`, which
        is None while the batch is empty.
        """
        piece: Piece | None
        if rewound := bool(self._rewound):
            piece = self._rewound.popleft()
        elif self._route.final_lsn or deadline is None:
            piece = self.stream.peek(None if self._route.final_lsn else 0)
        else:
            try:
                piece = self.stream.peek(max(0.0, deadline - time.monotonic()))
            except Error:
                return False  # Commit what has arrived. The next batch meets the same error.
            if piece and not piece.whole:
                return False  # Commit what has arrived, rather than hold it behind a large transaction.
        if piece:
            if not rewound:
                self.stream.pop()
            self._block = piece.block
            self._at = 0
            self._whole = piece.whole
            self._maybe_streamed |= not piece.whole
            if self._start:
                self._start.pieces.append(piece)
                self._bytes_since_start += len(piece.block)
                if self._bytes_since_start >= REWIND_BYTES:
                    self._start = None
        return piece is not None

    def _handle_other(self, quiet: bool) -> None:
        """Handle the message at which the row loop has stopped. `quiet` says that the batch has no transaction yet."""
        route = self._route
        data, end = unframe(self._block, self._at)
        match message := decode(data):
            case Begin(final_lsn):
                # This transaction must wait for the next batch, so its Begin stays unread.
                route.position = max(route.position, min(route.limit, final_lsn))
                route.room = 0
                return
            case Keepalive(wal_end, sent) if not route.final_lsn:
                route.position = max(route.position, min(route.limit, wal_end))
                if quiet:
                    route.time = sent
            case Relation(relid):
                self._note_relation(relid)
                if message != self.segments.relations.get(relid):  # The source repeats it after every ANALYZE.
                    if relid in route.owned and route.owned[relid][1]:
                        self._flush()
                    self.segments.relate(message)
            case Truncate(relids) if route.final_lsn:
                if owned := [r for r in relids if r in route.owned and owns(route.owned[r][0], route.final_lsn)]:
                    self._flush()
                    self.witness = self.last_begin
                    self._truncate(message, owned)
            case StreamStart(xid) if not route.final_lsn:
                # Only a lower bound of its commit position is known so far. That must be enough to decide whether
                # this worker owns its changes.
                if any(since > route.position for since, _ in route.owned.values()):
                    raise TooEarly
                self._before_commit = True
                route.final_lsn = route.position  # This stands in for the real one until StreamCommit.
                route.room -= 1
                route.log.append(encode_begin(Begin(self.position, 0, xid)))
            case StreamCommit(_, commit) if self._before_commit:
                if commit.final_lsn >= route.limit:
                    raise TooEarly
                route.final_lsn = 0
                self._flush()
                # Replace the Begin that was made up at StreamStart.
                begin = Begin(commit.final_lsn, commit.time, message.xid)
                if self.witness == self.last_begin:
                    self.witness = begin
                self.last_begin = begin
                self._before_commit = False
                route.position = commit.end_lsn
                route.time = commit.time
            case Type() | Origin() | Message():
                pass
            case _:
                raise damaged()
        self._at = end

    def _note_relation(self, relid: int) -> None:
        """Before a partition's first row, the source describes the published root, and then the partition."""
        self.related.add(relid)
        route = self._route
        rel = self.segments.rels.get(relid)
        if (root := self._root) and not rel and relid not in root.source.leaves.values():
            self.new_leaves.add((root.relid, relid))
        is_owned = relid in route.owned and owns(route.owned[relid][0], route.final_lsn)
        self._root = rel if rel and rel.source.is_partitioned and is_owned else None

    def _flush(self) -> None:
        """Write the changes that have been collected as one segment, and start the next."""
        route = self._route
        segment = Segment(route.log, {relid: rows for relid, (_, rows) in route.owned.items() if rows})
        begin_message = next((message for message in reversed(route.log) if message[0] == Kind.BEGIN), None)
        if begin_message:
            self.last_begin = as_begin(begin_message)
        may_be_left_out = self._maybe_streamed and begin_message and route.log[-1] is begin_message
        if begin_message and not may_be_left_out:
            self.witness = self.last_begin
        elif segment.tables:
            self.witness = segment.last_with_changes()
        # If a transaction is still open, the next segment starts with its Begin again.
        route.log = [begin_message] if begin_message and route.final_lsn else []
        self._segment_bytes = 0
        for relid in segment.tables:
            route.owned[relid] = (route.owned[relid][0], [])
        if self.descriptions_relid not in segment.tables:
            self._write(segment)
        elif self._before_commit:
            raise TooEarly
        elif not self.on_description:
            raise SchemaChange(segment.first_begin(self.descriptions_relid).final_lsn)
        else:
            self._write_described(segment, self.descriptions_relid)

    def _write_described(self, segment: Segment, relid: int) -> None:
        """Write a segment that contains DDL, and make each schema change at its place among the rows.

        If several descriptions of one table follow each other with no row between them, only the last is applied.
        """
        pending: Description | None = None
        for rows, row in segment.split(relid):
            text = last_row(row, 2)[1] if row else None
            description = wire.load(text.decode(self._pipeline.writer.codec)) if isinstance(text, bytes) else None
            describes_another = pending and description and not _replaces(description, pending)
            if pending and (rows.tables or describes_another):
                self._describe(pending)
                pending = None
            self._write(rows)
            pending = description or pending
        if pending:
            self._describe(pending)

    def _check_columns(self, segment: Segment) -> None:
        """Treat a Relation message with unexpected columns as a schema change."""
        for relid in segment.tables:
            relation = self.segments.relations.get(relid)
            if relation and self.expects and not self.expects(relation):
                if self._before_commit:
                    raise TooEarly
                if not self.on_description:
                    raise SchemaChange(segment.first_begin(relid).final_lsn)
                self._describe(as_description(relation, self._pipeline.writer.codec))

    def _describe(self, description: Description) -> None:
        assert self.on_description
        if self._open():
            self._pipeline.execute()
            self.on_description(description)
            self.segments.forget()
        elif self.reading_only:
            self.on_description(description)

    def _write(self, segment: Segment) -> None:
        self._check_columns(segment)
        self.written.update(segment.tables)
        for relid, census in segment.census.items():
            counts = zip(OPERATIONS, census, strict=False)
            self.tally.update({(self.segments.rels[relid].label, operation): n for operation, n in counts if n})
        if segment.tables and self.last_begin and self._open():
            try:
                if self._skips:
                    record_skipped(self._pipeline.writer, self.last_begin.final_lsn, segment, self.segments)
                else:
                    self.segments.write(segment, self._policy, self._before_commit)
            except Rejection as rejection:
                self._reject(rejection)

    def _truncate(self, truncate: Truncate, relids: list[int]) -> None:
        labels = [self.segments.rels[relid].label for relid in relids]
        self.tally.update((label, "truncate") for label in labels)
        if self.last_begin and self._open():
            try:
                if self._skips:
                    rows = [skipped.SkippedChange(label, "truncate") for label in labels]
                    skipped.insert(self._pipeline.writer.state, self.last_begin.final_lsn, rows)
                else:
                    self.segments.truncate(truncate, relids, self.last_begin)
            except Rejection as rejection:
                self._reject(rejection)

    def _open(self) -> bool:
        """Begin the target's transaction unless it is open. Returns False if this batch is only being read."""
        if self.reading_only:
            return False
        if not self.opened:
            self.opened = True
            self._pipeline.defer("BEGIN")
            if not self._pipeline.writer.replica:
                self._pipeline.defer("SET CONSTRAINTS ALL DEFERRED")
            if self._skips:
                self._pipeline.execute()
        return not self._rejection

    def _reject(self, rejection: Rejection) -> None:
        if self._before_commit:
            raise TooEarly
        if not self._alone:
            raise rejection
        self._pipeline.rollback()
        self._rejection = rejection


def _replaces(later: Description, earlier: Description) -> bool:
    return isinstance(later, Table) and isinstance(earlier, Table) and later.oid == earlier.oid
