"""Writes one segment of a batch: folded where that has the same effect, and otherwise change by change.

Each segment has a savepoint, so a folded write that fails can be undone and repeated in order. Its tables are locked
and compared with the catalog before any write, so a new trigger or check never runs with pgsub's rights.
"""

import logging
import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import dropwhile

from psycopg.postgres import types as builtin

from pgsub.apply.binding import Binding
from pgsub.apply.changes import as_begin
from pgsub.apply.folded import FoldedWrite
from pgsub.apply.ordered import OrderedWriter
from pgsub.apply.pipeline import Pipeline, Statement
from pgsub.apply.policy import Policy, Rejection
from pgsub.apply.read_ahead import ReadAhead, Run
from pgsub.apply.tenant_rows import TenantRows
from pgsub.core.errors import UNIQUE_VIOLATION, Blocked, Error, Transient
from pgsub.pg.protocol import loop
from pgsub.pg.protocol.pgoutput import Begin, Kind, Relation, Truncate, damaged
from pgsub.state import xids
from pgsub.state.store import Rel
from pgsub.stream.sequencer import TooEarly
from pgsub.target.catalog import TableName, TargetTable
from pgsub.write import sharing
from pgsub.write.writer import UNALTERED, UNALTERED_WITHOUT_TYPES, lock_tables

log = logging.getLogger(__name__)

_NEIGHBOURS = 512
_MOST_GUARDS = 100
_REQUIRE_UNALTERED = f"SELECT 1 / ({UNALTERED})::int4".encode()  # Dividing by zero aborts the pipeline.
_REQUIRE_UNALTERED_WITHOUT_TYPES = f"SELECT 1 / ({UNALTERED_WITHOUT_TYPES})::int4".encode()
_GUARD_TYPES = (builtin["oid"].array_oid, builtin["oid"].array_oid, builtin["numeric"].oid)


@dataclass
class Segment:
    """A run of changes of bounded size, with no TRUNCATE and no change of their tables' columns among them."""

    log: list[bytes]  # Begin and row messages, in order, starting with a Begin
    tables: dict[int, list[bytes]]  # the same row messages, by relid

    @cached_property
    def census(self) -> dict[int, tuple[int, int, int]]:
        """Each table's numbers of inserts, updates and deletes."""
        return {relid: loop.census(rows) for relid, rows in self.tables.items()}

    def first_begin(self, relid: int) -> Begin:
        before = self.log[: self.log.index(self.tables[relid][0])]
        return as_begin(next(message for message in reversed(before) if message[0] == Kind.BEGIN))

    def last_begin_message(self) -> bytes | None:
        is_one_transaction = len(self.log) == 1 + sum(map(len, self.tables.values()))
        candidates = self.log if is_one_transaction else reversed(self.log)
        return next((message for message in candidates if message[0] == Kind.BEGIN), None)

    def last_with_changes(self) -> Begin:
        backwards = dropwhile(lambda message: message[0] == Kind.BEGIN, reversed(self.log))
        return as_begin(next(message for message in backwards if message[0] == Kind.BEGIN))

    @cached_property
    def xids(self) -> dict[int, list[int]]:
        """The transaction of each of the messages in `tables`."""
        found = defaultdict(list)
        xid = 0
        for message in self.log:
            if message[0] == Kind.BEGIN:
                xid = as_begin(message).xid
            else:
                found[int.from_bytes(message[1:5])].append(xid)
        return found

    def replaced(self, outcomes: Mapping[int, list[bytes | None]]) -> "Segment":
        """With other messages, or none, in the places of some tables' messages."""
        upcoming = {relid: iter(outcomes.get(relid, messages)) for relid, messages in self.tables.items()}
        result = Segment([], {})
        for message in self.log:
            if message[0] == Kind.BEGIN:
                result.log.append(message)
            elif outcome := next(upcoming[relid := int.from_bytes(message[1:5])]):
                result.log.append(outcome)
                result.tables.setdefault(relid, []).append(outcome)
        return result

    def runs(self, bindings: Mapping[int, Binding]) -> Iterator[Run]:
        """The changes of these tables in about the source's order, with neighbours of one table together."""
        for at in range(0, len(self.log), _NEIGHBOURS):
            by_table = defaultdict(list)
            for message in self.log[at : at + _NEIGHBOURS]:
                if message[0] != Kind.BEGIN:
                    by_table[int.from_bytes(message[1:5])].append(message)
            yield from ((bindings[relid], rows) for relid, rows in by_table.items() if relid in bindings)

    def split(self, relid: int) -> Iterator[tuple["Segment", bytes | None]]:
        """Cut a segment of one transaction at each row of one table.

        Yields the changes before each such row together with that row, if it is an insert, and finally the rest.
        """
        part = Segment(self.log[:1], {})
        for message in self.log[1:]:
            changed_relid = int.from_bytes(message[1:5])
            if changed_relid == relid:
                yield part, message if message[0] == Kind.INSERT else None
                part = Segment(self.log[:1], {})
            else:
                part.log.append(message)
                part.tables.setdefault(changed_relid, []).append(message)
        yield part, None


def may_be_left(left: Mapping[int, Binding], among: Collection[Binding]) -> bool:
    """Whether these tables may be written after the others. Those that share a target table must keep their order."""
    sources = Counter(binding.table.oid for binding in among)
    return all(sources[binding.table.oid] == 1 for binding in left.values())


class SegmentWriter:
    """Writes the segments of one stream, and caches what it has read about their tables."""

    def __init__(self, pipeline: Pipeline, read_ahead: ReadAhead, subscription: str, rels: Mapping[int, Rel]) -> None:
        self._pipeline = pipeline
        self._read_ahead = read_ahead
        self._writer = pipeline.writer
        self._subscription = subscription
        self.rels = rels
        self.relations: dict[int, Relation] = {}
        self.binary = False
        self.has_met_duplicate = False  # in a folded write. The batcher resets this.
        self.tenant_rows = TenantRows(self._writer)
        self._tables: dict[TableName, TargetTable] = self._writer.describe(rels.values())
        self._bindings: dict[int, Binding] = {}
        self._guards: dict[object, list[Statement]] = {}  # These hold for as long as `_tables` does.

    def binary_fits(self) -> bool:
        """Whether the binary format is safe for every table, as far as is known before the stream describes them."""
        return not any(rel.is_filtered_here for rel in self.rels.values()) and all(
            (found := table.columns.get(column.name)) and column.stream_form and column.stream_form == found.stream_form
            for rel in self.rels.values()
            if (table := self._tables.get(rel.target))
            for column in rel.source.published_columns
        )

    def of_the_tenant(self, segment: Segment, early: bool) -> Segment:
        """Leave out the changes of other tenants' rows."""
        if not (filtered := [relid for relid in segment.tables if self.rels[relid].is_filtered_here]):
            return segment
        self._pipeline.execute()

        def xid_of(relid: int, index: int) -> int:
            if early:
                raise TooEarly
            return segment.xids[relid][index]

        outcomes = {
            relid: self.tenant_rows.select(self._binding(relid, segment), segment.tables[relid], partial(xid_of, relid))
            for relid in filtered
        }
        return segment.replaced(outcomes)

    def forget(self) -> None:
        """Drop the cached descriptions, after the target's tables have been altered."""
        self._tables = {}
        self._bindings = {}
        self._guards = {}

    def relate(self, relation: Relation) -> None:
        self.relations[relation.relid] = relation
        self._bindings.pop(relation.relid, None)

    def write(self, segment: Segment, policy: Policy, early: bool) -> None:
        """Write a segment inside the target's transaction.

        `early` says that the source's commit has not arrived yet. Such a segment can only be folded, since recording a
        conflict takes the commit's position.
        """
        folds = True
        # psycopg's transaction() cannot set this savepoint. BEGIN may still be deferred in the pipeline, where psycopg
        # does not see it, and deferring SAVEPOINT and RELEASE as well saves two round trips.
        self._pipeline.defer("SAVEPOINT segment")
        while True:
            bindings = self.bindings(segment)
            guard = self.guard(bindings.values())
            ordered: Mapping[int, Binding] | None = bindings
            if folds and not any(binding.table.firing_triggers for binding in bindings.values()):
                ordered = self._write_folded(segment, bindings, guard)
            if ordered == {}:  # Everything has been folded.
                break
            if ordered is None:  # The folded write has failed, perhaps only in its guard.
                self._writer.run("ROLLBACK TO segment")
            if error := self._pipeline.attempt(guard).error:
                # If a table has been altered, start again with its new description.
                self._writer.run("ROLLBACK TO segment")
                self._describe_again(list(bindings))
                if all(self._tables.get(each.rel.target) == each.table for each in bindings.values()):
                    raise error
            elif ordered is None:
                folds = False
            elif early:
                raise TooEarly
            else:
                for relid, binding in ordered.items():
                    self._pipeline.expect_tuples(binding.table, len(segment.tables[relid]), segment.census[relid][1])
                with self._read_ahead.during(len(segment.log), segment.runs(ordered), is_guarded=True):
                    OrderedWriter(self._pipeline, self._subscription, policy, segment.log, ordered).write()
                break
        self._pipeline.defer("RELEASE segment")

    def bindings(self, segment: Segment) -> dict[int, Binding]:
        return {relid: self._binding(relid, segment) for relid in segment.tables}

    def entangled(self) -> set[int]:
        """The source tables whose rows may go to the same table or partition as another's."""
        members = {relid: table.members for relid, rel in self.rels.items() if (table := self._tables.get(rel.target))}
        sources = Counter(oid for oids in members.values() for oid in oids)
        return {relid for relid, oids in members.items() if any(sources[oid] > 1 for oid in oids)}

    def guard(self, bindings: Iterable[Binding]) -> list[Statement]:
        """Statements that lock the tables, and fail if one has got a trigger, a check or a new type since it was read.

        They come before the writes, in which new code would run with pgsub's rights.
        """
        tables = list({binding.table.oid: binding.table for binding in bindings}.values())
        key = tuple((table.oid, table.label) for table in tables)
        if key not in self._guards:
            if len(self._guards) >= _MOST_GUARDS:
                self._guards.clear()
            self._guards[key] = self._composed_guard(tables)
        return self._guards[key]

    def _composed_guard(self, tables: list[TargetTable]) -> list[Statement]:
        members = b"{%s}" % b",".join(b"%d" % oid for table in tables for oid in table.members)
        types = b"{%s}" % b",".join(b"%d" % oid for table in tables for oid in table.types)
        stamp = b"%d" % sum(table.stamp for table in tables)
        query = _REQUIRE_UNALTERED if any(table.types for table in tables) else _REQUIRE_UNALTERED_WITHOUT_TYPES
        unaltered = Statement(query, [members, types, stamp], _GUARD_TYPES, changes=1)  # The readers wait for this one.
        return [self._pipeline.command(lock_tables(tables)), unaltered]

    def _write_folded(
        self, segment: Segment, bindings: dict[int, Binding], guard: list[Statement]
    ) -> dict[int, Binding] | None:
        """Returns the tables that are left to be written in order, or None if the segment must be rolled back."""
        plan = FoldedWrite.through(self._pipeline)
        try:
            left = {
                relid: binding
                for relid, binding in bindings.items()
                if not plan.add(binding, segment.tables[relid], inserts_only=not any(segment.census[relid][1:]))
            }
        except Blocked:
            return bindings
        if len(left) == len(bindings) or not may_be_left(left, bindings.values()):
            return bindings
        try:
            runs = plan.runs
            with self._read_ahead.during(sum(len(rows) for _, rows in runs), runs, is_guarded=False):
                if plan.write(self._pipeline, guard):
                    return left
        except Error as error:
            if self._writer.lost or error.sqlstate.startswith("57"):
                raise
            self.has_met_duplicate |= error.sqlstate == UNIQUE_VIOLATION
        log.debug("a folded write did not hold, so its %d changes are written in order", len(segment.log))
        return None

    def truncate(self, truncate: Truncate, relids: list[int], begin: Begin) -> None:
        self._pipeline.execute()
        self._describe_again(relids)
        rels = [self.rels[relid] for relid in relids]
        shared = sharing.shared(self._writer, rels)
        # A partition's bounds matter only where other tables write to its target. Any other is truncated whole.
        rels = [rel if rel.target in shared else replace(rel, scope=None) for rel in rels]
        try:
            for rel in (rel for rel in rels if rel.merges):
                raise Blocked(f"{rel.label} is shared, and the target's other tenants may need its rows")
            tables = [(rel, self._table_of(rel)) for rel in rels]
            for _, table in tables:  # It may take a DELETE.
                self._pipeline.expect_tuples(table, math.inf)
            self._writer.empty(tables, truncate=True, restart=truncate.restart_identity)
        except Blocked as error:
            raise Rejection(error.within("TRUNCATE failed"), begin, rels[0]) from None
        for rel in rels:
            if rel.source.kind == "p":  # The source's catalog cannot tell this from a TRUNCATE of its partitions.
                xids.store_truncation(self._writer.state, rel.relid, begin.xid)

    def _describe_again(self, relids: list[int]) -> None:
        rels = [self.rels[relid] for relid in relids]
        stale = {rel.target for rel in rels}
        self._tables = {name: table for name, table in self._tables.items() if name not in stale}
        self._guards = {}
        self._tables |= self._writer.describe(rels)
        self._bindings = {relid: each for relid, each in self._bindings.items() if each.rel.target not in stale}

    def _table_of(self, rel: Rel) -> TargetTable:
        table = self._writer.require(rel, self._tables.get(rel.target))
        if table.oid == rel.target_oid:
            return table
        for other in self.rels.values():
            if other.target_oid == table.oid and other.target != rel.target:
                message = f"the target's table for {other.label} has taken the name {table.label}"
                raise Transient(message, hint="The stream goes on once both sides have made the same renames.")
        return table

    def _binding(self, relid: int, segment: Segment, fresh: bool = False) -> Binding:
        """Return a table's binding. Before it rejects the segment, it reads the target's catalog once more."""
        if relid not in self.relations:
            raise damaged()
        rel = self.rels[relid]
        try:
            if relid not in self._bindings:
                self._bindings[relid] = Binding(
                    self._writer, rel, self.relations[relid], self._table_of(rel), self.binary
                )
            self._bindings[relid].require_exact(segment.tables[relid])
        except Blocked as error:
            if not fresh:
                self._pipeline.execute()
                self._describe_again([relid])
                return self._binding(relid, segment, fresh=True)
            if relid in self._bindings:  # The columns match, so some value would be rounded.
                raise Rejection(error, segment.last_with_changes(), rel, exact=False) from None
            raise Rejection(error, segment.first_begin(relid), rel) from None
        return self._bindings[relid]
