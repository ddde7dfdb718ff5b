"""Hands the segments of a batch on to the target, with each schema change at its place.

A batch is one transaction there, unless the crew of several writers takes it.
"""

from collections import Counter
from collections.abc import Callable
from enum import Enum, auto

from pgsub.apply.crew import Crew
from pgsub.apply.pipeline import Pipeline
from pgsub.apply.policy import Policy, Rejection
from pgsub.apply.rejections import OPERATIONS, Tally, record_skipped
from pgsub.apply.segments import Segment, SegmentWriter
from pgsub.apply.shares import Unfinished
from pgsub.core.lsn import Lsn
from pgsub.model import older
from pgsub.model.objects import Description, SentColumns, Table
from pgsub.pg.protocol.pgoutput import Begin, Relation, Truncate
from pgsub.pg.protocol.rows import last_row
from pgsub.state import skipped
from pgsub.stream.sequencer import TooEarly


class SchemaChange(Exception):
    """The transaction that commits at this position changes the schema, so it must be applied by itself.

    It either has rows that the source's event triggers wrote to describe DDL, or a table with unexpected columns.
    """

    def __init__(self, final_lsn: Lsn) -> None:
        self.final_lsn = final_lsn


class Ending(Enum):
    """Why a segment ends."""

    FULL = auto()  # It is a part of a large transaction.
    BARRIER = auto()  # A TRUNCATE or a change of a table's columns follows.
    BATCH = auto()


def as_description(relation: Relation, codec: str) -> SentColumns:
    sent = [(each.name.decode(codec, "replace"), each.type_oid, each.typmod) for each in relation.attributes]
    return SentColumns(oid=relation.relid, columns=tuple(sent))


class BatchWriter:
    """Serves one stream. In its methods, `early` says that the source's commit has not arrived yet."""

    def __init__(
        self,
        pipeline: Pipeline,
        segments: SegmentWriter,
        crew: Crew,
        descriptions_relid: int | None,
        expects: Callable[[Relation], bool] | None,
    ) -> None:
        self.segments = segments
        self.crew = crew
        self.unfinished: Unfinished | None = None  # The batch lies within this one, and is partly written already.
        self._pipeline = pipeline
        # These four are set only while schema changes are followed.
        self.descriptions_relid = descriptions_relid  # The source's event triggers describe DDL in this table.
        self.expects = expects  # Tells whether a table has the known columns.
        self.on_description: Callable[[Description], None] | None = None  # Without it, DDL raises SchemaChange.
        self.reading_only = False
        self.begin(Policy())

    def begin(self, policy: Policy, *, alone: bool = False, skips: bool = False) -> None:
        """Start the next batch.

        `alone` says that it is a single transaction. That is taken to its end even after a Rejection, so that the
        report can count all its changes. `skips` records the changes in pgsub.skipped instead of applying them.
        """
        self.alone = alone
        self.tally: Tally = Counter()
        self.written: set[int] = set()  # the tables that it changes
        self.opened = False  # The target's transaction is open.
        self._policy = policy
        self._skips = skips
        self._rejection: Rejection | None = None

    def end(self) -> None:
        """The target's transaction stays open, so that the engine can store the position in it."""
        if self._rejection:
            self._rejection.transaction = self.tally
            raise self._rejection

    def write(self, segment: Segment, last: Begin | None, early: bool, ending: Ending) -> None:
        """`last` is the Begin of the segment's last transaction."""
        if self.descriptions_relid not in segment.tables:
            self._write_rows(segment, last, early, ending)
            return
        self._require_alone(segment, self.descriptions_relid, early)
        # If several descriptions of one table follow each other with no row between them, only the last is applied.
        pending: Description | None = None
        for rows, row in segment.split(self.descriptions_relid):
            text = last_row(row, 2)[1] if row else None
            description = older.load(text.decode(self._pipeline.writer.codec)) if isinstance(text, bytes) else None
            describes_another = pending and description and not _replaces(description, pending)
            if pending and (rows.tables or describes_another):
                self._describe(pending)
                pending = None
            self._write_rows(rows, last, early, Ending.BARRIER)
            pending = description or pending
        if pending:
            self._describe(pending)

    def truncate(self, truncate: Truncate, relids: list[int], begin: Begin, early: bool) -> None:
        if self.crew.is_writing:
            raise self.crew.give_up("it has a TRUNCATE")
        labels = [self.segments.rels[relid].label for relid in relids]
        self.tally.update((label, "truncate") for label in labels)
        if not self._open():
            return
        try:
            if self._skips:
                rows = [skipped.SkippedChange(label, "truncate") for label in labels]
                skipped.insert(self._pipeline.writer.state, begin.final_lsn, rows)
            else:
                self.segments.truncate(truncate, relids, begin)
        except Rejection as rejection:
            self._reject(rejection, early)

    def _require_alone(self, segment: Segment, relid: int, early: bool) -> None:
        """A schema change is made only once the engine has prepared for its transaction."""
        if early:
            raise TooEarly
        if not self.on_description:
            raise SchemaChange(segment.first_begin(relid).final_lsn)

    def _describe(self, description: Description) -> None:
        assert self.on_description
        if self._open():
            self._pipeline.execute()
            self.on_description(description)
            self.segments.forget()
        elif self.reading_only:
            self.on_description(description)

    def _write_rows(self, segment: Segment, last: Begin | None, early: bool, ending: Ending) -> None:
        for relid in segment.tables if self.expects else ():
            relation = self.segments.relations.get(relid)
            if relation and self.expects and not self.expects(relation):
                self._require_alone(segment, relid, early)
                self._describe(as_description(relation, self._pipeline.writer.codec))
        try:
            segment = segment if self.reading_only else self.segments.of_the_tenant(segment, early)
        except Rejection as rejection:
            self._reject(rejection, early)
        self.written.update(segment.tables)
        for relid, census in segment.census.items():
            counts = zip(OPERATIONS, census, strict=False)
            self.tally.update({(self.segments.rels[relid].label, operation): n for operation, n in counts if n})
        is_ordinary = not (self.alone or self.on_description or self.unfinished)
        may_share = is_ordinary and not self.opened and ending is not Ending.BARRIER
        if not (segment.tables and last and self._open()):
            return
        if self.unfinished:
            codec = self._pipeline.writer.codec
            segment = self.unfinished.missing(segment, self.segments.relations, codec, self.segments.binary)
            if not segment.tables:
                return
        try:
            if self._skips:
                record_skipped(self._pipeline.writer, last.final_lsn, segment, self.segments)
            elif self.crew.is_writing:
                self.crew.write(segment, self.segments, early=early)
            elif not (
                may_share and self.crew.take(segment, self.segments, is_whole_batch=ending is Ending.BATCH, early=early)
            ):
                self.segments.write(segment, self._policy, early)
        except Rejection as rejection:
            self._reject(rejection, early)

    def _open(self) -> bool:
        """Begin the target's transaction unless it is open. Returns False if this batch is only being read."""
        if self.reading_only:
            return False
        if not self.opened:
            self.opened = True
            self._pipeline.begin()
            if not self._pipeline.writer.replica:
                self._pipeline.defer("SET CONSTRAINTS ALL DEFERRED")
            if self._skips:
                self._pipeline.execute()
        return not self._rejection

    def _reject(self, rejection: Rejection, early: bool) -> None:
        if early:
            raise TooEarly
        if not self.alone:
            raise rejection
        self._pipeline.rollback()
        self._rejection = rejection


def _replaces(later: Description, earlier: Description) -> bool:
    return isinstance(later, Table) and isinstance(earlier, Table) and later.oid == earlier.oid
