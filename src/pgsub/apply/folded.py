"""Writes the net effect of a table's changes, as a few set-based statements and a COPY. This is called folding.

The result must be that of `ordered.py`, which writes change by change. So each statement has an expected row count. If
a count is off or a statement fails, the caller rolls the segment back and writes it in order.

A key that some update enters or leaves is not folded. Its changes are written one by one among the set-based
statements, under the same rule.
"""

import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Self

from psycopg import sql
from psycopg.postgres import types as builtin

from pgsub.apply import lookups
from pgsub.apply.arrays import array_types, places, unnest, with_arrays
from pgsub.apply.binding import Binding, Field, equals, same_row
from pgsub.apply.changes import Changes
from pgsub.apply.lookups import Lookup
from pgsub.apply.pipeline import Pipeline, Statement
from pgsub.apply.policy import Policy
from pgsub.apply.read_ahead import Run
from pgsub.core.errors import Error, ProtocolError
from pgsub.pg.protocol import loop
from pgsub.pg.protocol.pgoutput import UNCHANGED, Row, decode_change, encode_insert
from pgsub.pg.protocol.rows import Net, last_row, old_and_new
from pgsub.pg.sessions import commas
from pgsub.write.writer import BINARY_HEADER, BINARY_TRAILER, Writer, copy_from

_INT4_ARRAY = builtin["int4"].array_oid
_PIECE_BYTES = 256 << 10
_SLICE_ROWS = 1000  # A statement writes at most this many rows, so that its end tells the readers how far it has come.
_SLICE_SECONDS = 0.1
Step = tuple[Statement, int | None]


@dataclass
class _Phase:
    steps: list[Step] = field(default_factory=list)
    runs: list[Run] = field(default_factory=list)  # The changes that the steps write, in the same order.

    def add_slices(
        self, binding: Binding, query: bytes, fields: Sequence[Field], messages: list[bytes], *, finds: bool = True
    ) -> None:
        """Each row must be found, or with `finds` off, none."""
        for part in (messages[at : at + _SLICE_ROWS] for at in range(0, len(messages), _SLICE_ROWS)):
            self.steps.append((with_arrays(binding, query, fields, part), len(part) if finds else 0))
        self.runs.append((binding, messages))


@dataclass
class FoldedWrite:
    """The folded writes of one segment. Every statement comes with the row count that it must have, if any."""

    copy_from_rows: int  # Fewer inserts than this are not worth COPY's two round trips.
    removals: _Phase = field(default_factory=_Phase)
    changes: _Phase = field(default_factory=_Phase)
    copies: list[Run] = field(default_factory=list)
    _tuples: list[tuple[Binding, int, int]] = field(
        default_factory=list
    )  # the rows to write, and the updates among them

    @classmethod
    def through(cls, pipeline: Pipeline) -> Self:
        return cls(100 + int(pipeline.writer.round_trip * 1e6))

    @property
    def runs(self) -> list[Run]:
        """The changes that look up single rows or insert them, in the order of their writing."""
        return [*self.removals.runs, *self.changes.runs, *self.copies]

    def add(self, binding: Binding, messages: list[bytes], inserts_only: bool) -> bool:
        """Plan one table's changes. Returns False if they must be written in order instead."""
        if not binding.written or not binding.takes_arrays:
            return False
        if inserts_only:
            self._insert(binding, messages)
            return True
        if binding.unique:
            return self._add_keyed(binding, messages)
        return binding.whole_row and not binding.has_own_columns and self._add_keyless(binding, messages)

    def _add_keyed(self, binding: Binding, messages: list[bytes]) -> bool:
        key = places(binding.key)
        moving: list[bytes] = []
        if not (net := loop.fold(messages, binding.width, key)):
            staying, moving = loop.around_moves(messages, binding.width, key)
            if not (moving and staying and (net := loop.fold(staying, binding.width, key))):
                return False
        # A row that was inserted and deleted again needs no write, but its insert would have met any existing row.
        for verb, rows in (("SELECT", net.fleeting), ("DELETE", net.deleted)):
            if rows:
                query = binding.cached((verb,), partial(_by_key, binding, verb))
                self.removals.add_slices(binding, query, binding.key, rows, finds=verb == "DELETE")
        updates = len(moving) + len(net.updated)
        self._tuples.append((binding, len(net.deleted) + updates, updates))
        if moving:
            one_by_one = Changes(moving, {int.from_bytes(moving[0][1:5]): binding}, Policy())
            self.changes.steps += ((step.statement, 1) for step in one_by_one.steps(range(len(moving))))
            self.changes.runs.append((binding, moving))
        if net.updated:
            self._update(binding, net)
        self._insert(binding, net.inserted)
        return True

    def _update(self, binding: Binding, net: Net) -> None:
        for fields, messages in _by_columns_sent(binding, net):
            size = lookups.SCANNED_ROWS
            for part in (messages[at : at + size] for at in range(0, len(messages), size)):
                lookup, ends = lookups.choose(binding, part)
                query = binding.cached(("UPDATE", lookup, *places(fields)), partial(_update, binding, fields, lookup))
                if lookup is Lookup.PROBES:
                    self.changes.add_slices(binding, query, fields, part)
                    continue
                update = with_arrays(binding, query, fields, part)
                if lookup is Lookup.RANGE:
                    update = _extended(update, ends, binding.key[0].column.base_oid, binary=True)
                self.changes.steps += _planned_with(update, len(part), "enable_nestloop", "off", "on")
                self.changes.runs.append((binding, part))

    def _add_keyless(self, binding: Binding, messages: list[bytes]) -> bool:
        """Without a key a table is a bag of rows, and an update takes one out and puts one in."""
        removed: Counter[Row] = Counter()
        added: Counter[Row] = Counter()
        for message in messages:
            change = decode_change(message, binding.width)
            old, new = old_and_new(change)
            if change.old is not None:
                if added[old]:
                    added[old] -= 1
                else:
                    removed[old] += 1
            elif message.startswith(b"U"):
                return False
            if change.new is not None:
                added[new] += 1
        if removed:
            self._tuples.append((binding, removed.total(), 0))
            probes = [each for each in binding.probes if all(row[each.place] is not None for row in removed)]
            rows = [encode_insert(0, row) for row in removed]
            sets = with_arrays(binding, _delete_keyless(binding, probes), binding.key, rows)
            delete = _extended(
                sets, [b"{%s}" % b",".join(b"%d" % n for n in removed.values())], _INT4_ARRAY, binary=False
            )._replace(changes=0)
            # Whether one scan of the table or an index is best depends on the number of rows.
            self.removals.steps += _planned_with(delete, removed.total(), "enable_seqscan", "on", "off")
        self._insert(binding, [encode_insert(0, row) for row in added.elements()])
        return True

    def _insert(self, binding: Binding, messages: list[bytes]) -> None:
        if not messages:
            return
        self._tuples.append((binding, len(messages), 0))
        many = len(messages) >= self.copy_from_rows or sum(map(len, messages)) > 1000 * self.copy_from_rows
        if many and not binding.context.owner:  # COPY cannot run as another role
            self.copies.append((binding, messages))
        else:
            query = binding.cached(("INSERT",), partial(_insert, binding))
            self.changes.add_slices(binding, query, binding.written, messages)

    def write(self, pipeline: Pipeline, first: Sequence[Statement]) -> bool:
        """Returns whether every count was right. If not, or after an error, the caller rolls back."""
        for binding, rows, updates in self._tuples:
            pipeline.expect_tuples(binding.table, rows, updates)
        if not _counts_hold(pipeline, [*((each, None) for each in first), *self.removals.steps, *self.changes.steps]):
            return False
        return all(self._copy_in_slices(pipeline, *run) for run in self.copies)

    def _copy_in_slices(self, pipeline: Pipeline, binding: Binding, messages: list[bytes]) -> bool:
        """Only the end of a COPY tells how far the target has come. So each is sized to take a moment, by the last."""
        size = smallest = max(_SLICE_ROWS, self.copy_from_rows)
        rest = range(len(messages))
        while part := rest[:size]:
            rest = rest[size:]
            began = time.monotonic()
            if _copy(pipeline.writer, binding, _copy_data(binding, messages, part)) != len(part):
                return False
            pipeline.changes_done += len(part)
            size = max(smallest, int(len(part) * _SLICE_SECONDS / (time.monotonic() - began)))
        return True


def _copy(writer: Writer, binding: Binding, pieces: Iterator[bytes]) -> int:
    with writer.within(binding.context):
        columns = [each.column.name for each in binding.written]
        writer.start_copy(copy_from(binding.table.identifier, columns, binding.binary))
        try:
            for piece in pieces:
                writer.put_copy(piece)
        except ProtocolError:  # A row lacks a value. The ordered writer will report which.
            with suppress(Error):
                writer.end_copy(b"a row is not whole")
            raise
        return writer.end_copy()


def _copy_data(binding: Binding, messages: list[bytes], part: range) -> Iterator[bytes]:
    """Yield the COPY data in pieces. The target writes one while the next is being made."""
    sample = messages[part.start : part.stop : 64]
    count = 1 + len(sample) * _PIECE_BYTES // sum(map(len, sample))
    columns = places(binding.written)
    if binding.binary:
        yield BINARY_HEADER
    for at in part[::count]:
        yield loop.copy_data(messages[at : min(at + count, part.stop)], binding.width, columns, binding.binary)
    if binding.binary:
        yield BINARY_TRAILER


def _counts_hold(pipeline: Pipeline, steps: Sequence[Step]) -> bool:
    counts = pipeline.execute([statement for statement, _ in steps])
    return all(expected in (None, count) for (_, expected), count in zip(steps, counts, strict=True))


def _extended(statement: Statement, params: list[bytes], oid: int, binary: bool) -> Statement:
    """Add parameters on which the best plan depends. The statement is then planned each time, for its values."""
    return statement._replace(
        params=[*statement.params, *params],
        types=statement.types + (oid,) * len(params),
        formats=[*(statement.formats or ()), *[int(binary)] * len(params)],
        prepare=False,
    )


def _planned_with(statement: Statement, count: int, setting: str, during: str, after: str) -> list[Step]:
    """Have a planner setting changed while a statement runs."""
    first, last = (
        Statement(f"SET LOCAL {setting} = {value}".encode(), context=statement.context) for value in (during, after)
    )
    return [(first, None), (statement, count), (last, None)]


def _by_columns_sent(binding: Binding, net: Net) -> Iterator[tuple[list[Field], list[bytes]]]:
    """Group the updates by the columns that they carry, and yield the key's first.

    The source leaves out TOAST values that have not changed.
    """
    rest = binding.cached(("beside the key",), lambda: sorted(set(binding.written) - set(binding.key)))
    if not net.toasted:
        yield [*binding.key, *rest], net.updated
        return
    groups = defaultdict(list)
    for message in net.updated:
        groups[tuple(value is UNCHANGED for value in last_row(message, binding.width))].append(message)
    for unchanged, messages in groups.items():
        yield [*binding.key, *(each for each in rest if not unchanged[each.place])], messages


def _by_key(binding: Binding, verb: str) -> bytes:
    rows, values = unnest(binding, binding.key)
    query = "DELETE FROM {} t USING {} WHERE {}" if verb == "DELETE" else "SELECT FROM {} t, {} WHERE {}"
    condition = binding.within_scope(lookups.conditions(binding, Lookup.PROBES, values))
    return binding.encode(sql.SQL(query).format(binding.table.only, rows, condition), array_types(binding, binding.key))


def _update(binding: Binding, fields: list[Field], lookup: Lookup) -> bytes:
    rows, values = unnest(binding, fields, sized=lookup is Lookup.RANGE)
    joins = lookups.conditions(binding, lookup, values)
    types = array_types(binding, fields)
    if lookup is Lookup.RANGE:
        types += (binding.key[0].column.base_oid,) * 2
    rest = fields[len(binding.key) :]
    # An identity cannot be set, so one that has changed must make the count come out wrong.
    unmoved = [equals(each, values[each]) for each in rest if each.column.always_identity]
    condition = binding.within_scope([*joins, *unmoved])
    settings = [sql.SQL("{} = {}").format(f.identifier, values[f]) for f in rest if not f.column.always_identity]
    if settings:
        query = sql.SQL("UPDATE {} t SET {} FROM {} WHERE {}").format(
            binding.table.only, commas(settings), rows, condition
        )
    else:
        query = sql.SQL("SELECT FROM {} t, {} WHERE {}").format(binding.table.only, rows, condition)
    return binding.encode(query, types)


def _insert(binding: Binding) -> bytes:
    rows, values = unnest(binding, binding.written)
    query = binding.insert_into(sql.SQL("SELECT {} FROM {}").format(commas(values.values()), rows))
    return binding.encode(query, array_types(binding, binding.written))


def _delete_keyless(binding: Binding, probes: list[Field]) -> bytes:
    """Compose a DELETE that takes rows and a count for each, and removes that many identical rows."""
    counts = f"${len(binding.key) + 1}"
    rows, values = unnest(
        binding,
        binding.key,
        f", pg_catalog.unnest({counts}) AS pgsub_wanted, pg_catalog.generate_subscripts({counts}, 1) AS pgsub_row",
        sized=True,
    )
    query = sql.SQL(
        """DELETE FROM {0} t USING (
               SELECT t.tableoid AS part, t.ctid AS place, u.pgsub_wanted AS wanted,
                      pg_catalog.row_number() OVER (PARTITION BY u.pgsub_row) AS nth
               FROM {0} t, {1} WHERE {2}) found
           WHERE found.nth OPERATOR(pg_catalog.<=) found.wanted
             AND (t.tableoid, t.ctid) OPERATOR(pg_catalog.=) (found.part, found.place)"""
    ).format(binding.table.only, rows, binding.within_scope(same_row(values, probes)))
    return binding.encode(query, (*array_types(binding, binding.key), _INT4_ARRAY))
