"""Finds the rows in which a table differs, by checksums that the servers compute.

Each side is read in its own physical order, in short chunks, and rows are grouped by a hash of their key. So neither a
collation nor an index matters, unless only some ranges of the key are asked for. Groups that differ are split further
until their rows are few enough to fetch.
"""

import logging
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from os import getpid
from typing import Any, Self

from psycopg import sql

from pgsub.copy import chunks
from pgsub.copy.chunks import Chunk, Rewritten, in_snapshot
from pgsub.copy.parallel import on_connections
from pgsub.copy.pipe import Reader
from pgsub.core.errors import Blocked
from pgsub.model.objects import SourceTable
from pgsub.model.reading import read_tables, sizes
from pgsub.move import generated, hashes, key_ranges
from pgsub.move.equality import SOURCE, TARGET, Catalog, Forms
from pgsub.move.generated import Recomputation
from pgsub.move.hashes import Hasher
from pgsub.move.key_ranges import Bound, KeyOrder, RangeChunk, Ranges
from pgsub.move.pacing import Pacer
from pgsub.move.snapshots import Pair
from pgsub.pg.sessions import Endpoints, Session, commas, wire_encoding
from pgsub.source.guard import yielding_to_ddl
from pgsub.state.store import Rel
from pgsub.target.catalog import TargetTable

log = logging.getLogger(__name__)

_ROW = "pgsub_row"  # the alias of the table that is read
FIRST_BITS = 10  # the first pass groups rows by this many bits of their key's hash
MORE_BITS = 6  # each further pass adds this many
MOST_BITS = 46
MOST_GROUPS = 1024  # a pass follows up at most this many groups that differ
MOST_ROWS = 100_000  # the keys are fetched once those groups have at most this many rows
Key = tuple[str, ...]


@dataclass(slots=True)
class Differences:
    rows: int  # on the source
    target_rows: int
    missing: list[Key] = field(default_factory=list)  # for a table with no key, an empty one for each row
    extra: list[Key] = field(default_factory=list)
    different: list[Key] = field(default_factory=list)
    complete: bool = True  # else there are more than these
    recomputed: list[str] = field(default_factory=list)  # generated columns, if the versions compute one otherwise
    is_remembered: bool = False  # whether an earlier comparison has found this

    @property
    def any(self) -> bool:
        return bool(self.missing or self.extra or self.different)

    @property
    def count(self) -> int:
        return len(self.missing) + len(self.extra) + len(self.different)

    @property
    def keys(self) -> list[Key]:
        return [*self.missing, *self.extra, *self.different]

    def joined(self, part: "Differences") -> "Differences":
        """These together with those of a further part of the table. The lists stop growing at some point."""
        both = replace(
            self,
            rows=self.rows + part.rows,
            target_rows=self.target_rows + part.target_rows,
            recomputed=self.recomputed or part.recomputed,
        )
        if self.count >= MOST_ROWS or not part.any:
            return replace(both, complete=self.complete and not part.any)
        missing, extra, different = (
            earlier + sorted(set(later) - set(earlier), key=_in_order) if earlier else later
            for earlier, later in (
                (self.missing, part.missing),
                (self.extra, part.extra),
                (self.different, part.different),
            )
        )
        return replace(
            both, missing=missing, extra=extra, different=different, complete=self.complete and part.complete
        )

    def unless_equal_in(self, other: "Differences") -> "Differences":
        """The differences that a second comparison of the same rows has found too."""
        if self.complete and other.complete and (self.missing, self.extra) == (other.missing, other.extra):
            in_other = set(other.different)
            return replace(self, different=[key for key in self.different if key in in_other])
        return min(self, other, key=lambda each: (not each.complete, each.count))

    @property
    def legible(self) -> bool:
        """Whether the keys are as the servers have them. In SQL_ASCII, one need not be UTF-8."""
        return not any("\ufffd" in part for key in self.keys for part in key)


@dataclass(slots=True)
class _Side:
    """One table on one side. Its SQL is kept as text, which takes a tenth of the memory of the composed parts."""

    chunks: list[Chunk]
    condition: str
    row_hash: sql.SQL
    key_hash: sql.SQL
    key: sql.SQL
    recomputation: Recomputation | None  # the function that the row hash calls, if any


class Comparer:
    def __init__(self, endpoints: Endpoints, source: Session, target: Session, jobs: int, pacer: Pacer) -> None:
        self._endpoints = endpoints
        self._sessions = (source, target)
        self._jobs = jobs
        self._pacer = pacer
        self._snapshots = ("", "")
        self._hasher = Hasher(source, target)
        self._forms = Forms((Catalog(source), Catalog(target)))
        self._sides: dict[int, tuple[_Side, _Side]] = {}
        self._idle: list[tuple[Reader, Reader]] = []
        self._opened = ExitStack()
        self._counting = threading.Lock()
        self._rewritten: set[int] = set()

    @contextmanager
    def connected(self) -> Iterator[Self]:
        role = f"verify {getpid()}"
        sides = (self._endpoints.source, self._endpoints.target)
        connects = [
            partial(connect, role, client_encoding=wire_encoding(session.server_encoding, "UTF8"))
            for connect, session in zip(sides, self._sessions, strict=True)
        ]
        with self._opened as opened:
            ended = [
                opened.enter_context(yielding_to_ddl(partial(g, "guard"), self._endpoints.application(role)))
                for g in sides
            ]
            for _ in range(self._jobs):  # they connect when they are first used
                here, there = (
                    opened.enter_context(closing(Reader(*each, on_blocked=partial(self._pacer.take, 0))))
                    for each in zip(connects, ended, strict=True)
                )
                self._idle.append((here, there))
            yield self

    def compare(
        self, pair: Pair, tables: Sequence[tuple[Rel, TargetTable]], progress: Callable[[float], None] = lambda _: None
    ) -> dict[int, Differences]:
        """The result lacks the tables that have been rewritten since the snapshots."""
        self._begin(pair)
        members = [
            [n for rel, _ in tables for n in rel.source.leaves.values()],
            [n for _, t in tables for n in t.members],
        ]
        leaves = [read_tables(session, relids) for session, relids in zip(self._sessions, members, strict=True)]
        weights = [sizes(session, relids) for session, relids in zip(self._sessions, members, strict=True)]
        for rel, table in tables:
            try:
                parts = [
                    [chunk for relid in relids if (leaf := leaves[side].get(relid)) and leaf.kind == "r"
                     for chunk in self._split(side, leaf, weights[side][relid])]
                    for side, relids in enumerate((rel.source.leaves.values(), table.members))
                ]  # fmt: skip
                self._sides[rel.relid] = self._describe(rel, table, parts, self._forms)
            except Rewritten:
                self._rewritten.add(rel.relid)
        return self._compare_described(tables, progress)

    def compare_ranges(
        self,
        pair: Pair,
        rel: Rel,
        table: TargetTable,
        ranges: Ranges,
        progress: Callable[[float], None] = lambda _: None,
    ) -> Differences:
        """Raises Rewritten."""
        self._begin(pair)
        parts: list[list[Chunk]] = [
            [
                RangeChunk(leaf.leaf, leaf.relid, ranges.size // len(leaves), where=condition)
                for condition in ranges.conditions
                for leaf in leaves
            ]
            for leaves in (self._leaves(side, rel, table) for side in (SOURCE, TARGET))
        ]
        self._sides[rel.relid] = self._describe(rel, table, parts, self._forms)
        if found := self._compare_described([(rel, table)], progress).get(rel.relid):
            return found
        raise Rewritten(f"{rel.label} was rewritten, truncated or replaced while it was being read")

    def key_after(
        self,
        pair: Pair,
        side: int,
        twins: tuple[Rel, TargetTable],
        order: KeyOrder,
        span: tuple[Bound, Bound],
        rows: int,
    ) -> Bound:
        snapshot = (pair.source, pair.target)[side]
        leaves = self._leaves(side, *twins)
        return self._idle[0][side].reading(lambda on: key_ranges.key_after(on, snapshot, leaves, order, span, rows))

    def estimated_rows(self, rel: Rel) -> float:
        return self._idle[0][SOURCE].reading(
            partial(key_ranges.estimated_rows, relids=list(rel.source.leaves.values()))
        )

    def _leaves(self, side: int, rel: Rel, table: TargetTable) -> list[Chunk]:
        query = "SELECT oid::regclass::text AS label, oid FROM pg_class WHERE oid = ANY ($1::oid[]) AND relkind = 'r'"
        relids = list(rel.source.leaves.values()) if side == SOURCE else table.members
        return [Chunk(label, relid, 0) for label, relid in self._sessions[side].rows(query, relids)]

    def _begin(self, pair: Pair) -> None:
        self._snapshots = (pair.source, pair.target)
        self._sides.clear()
        self._rewritten.clear()

    def _compare_described(
        self, tables: Sequence[tuple[Rel, TargetTable]], progress: Callable[[float], None]
    ) -> dict[int, Differences]:
        groups = self._groups(list(self._sides), FIRST_BITS, "true", progress)
        found = {relid: self._narrow(relid, each) for relid, each in groups.items() if relid not in self._rewritten}
        for rel, table in tables:
            if rel.relid in found and found[rel.relid].any:
                found[rel.relid] = self._look_again(rel, table, found[rel.relid])
                if rel.merges and found[rel.relid].complete:  # Further rows are those of the target's other tenants.
                    found[rel.relid].extra = []
        return {relid: each for relid, each in found.items() if relid not in self._rewritten}

    def _look_again(self, rel: Rel, table: TargetTable, found: Differences) -> Differences:
        """Leave out the rows that differ only because the two servers run different software versions."""
        source, target = self._sessions
        forms = self._forms
        twins = [(column, table.columns[column.name]) for column in rel.source.published_columns]
        if any(hashes.values(each, forms.in_binary) != hashes.values(each, forms) for each in twins):
            # Another version of an extension may print the same value with other digits.
            left = found.unless_equal_in(self._compare_again(rel, table, forms.in_binary, None))
            if left != found:
                forms = forms.in_binary
            found = left
        if not found.any or source.major == target.major:
            return found
        if not (recomputation := generated.find(source, rel, target, table)):
            return found
        try:
            left = found.unless_equal_in(self._compare_again(rel, table, forms, recomputation))
        except Blocked as error:
            log.warning("cannot compute the generated columns of %s, so they count: %s", rel.label, error.message)
            return found
        return found if left == found else replace(left, recomputed=list(recomputation.formulas))

    def _compare_again(
        self, rel: Rel, table: TargetTable, forms: Forms, recomputation: Recomputation | None
    ) -> Differences:
        parts = [side.chunks for side in self._sides[rel.relid]]
        self._sides[rel.relid] = self._describe(rel, table, parts, forms, recomputation)
        return self._narrow(rel.relid, self._groups([rel.relid], FIRST_BITS, "true")[rel.relid])

    def _split(self, side: int, leaf: SourceTable, size: int) -> list[Chunk]:
        whole = Chunk(leaf.label, leaf.relid, size)
        most = self._pacer.chunk_bytes if side == SOURCE else chunks.CHUNK_BYTES
        split = partial(chunks.split, snapshot=self._snapshots[side], table=leaf, whole=whole, size=most)
        return self._idle[0][side].reading(split) if size > most else [whole]

    def _describe(
        self,
        rel: Rel,
        table: TargetTable,
        parts: list[list[Chunk]],
        forms: Forms,
        recomputation: Recomputation | None = None,
    ) -> tuple[_Side, _Side]:
        """Compose each side's hashes.

        A recomputed column is not compared. Instead, a row counts as equal only if the target's value is what the
        target computes.
        """
        excused = recomputation.formulas if recomputation else {}
        twins = {c.name: (c, table.columns[c.name]) for c in rel.source.columns if c.name in table.columns}
        compared = [
            (here, there)
            for here, there in twins.values()
            if (here.name in rel.source.published or (here.generated and there.generated)) and here.name not in excused
        ]
        key = [twins[name] for name in rel.source.row_key]

        def describe(side: int, condition: str | None) -> _Side:
            values = (sql.SQL(f"concat({hashes.values(column, self._forms)[side]})") for column in key)
            texts = sql.SQL("ARRAY[{}]::text[]").format(commas(values))
            called = recomputation if side == TARGET else None
            right = [called.holds(_ROW) if called else sql.SQL("true")] if recomputation else []
            row_hash = self._hasher.of(compared, forms, side, *right)
            key_hash = self._hasher.of(key or compared, forms, side)
            return _Side(parts[side], condition or "true", _flat(row_hash), _flat(key_hash), _flat(texts), called)

        return describe(SOURCE, rel.source.row_filter), describe(TARGET, rel.bounds)

    def _read(
        self,
        relids: list[int],
        query: str,
        types: Sequence[str],
        take: Callable[[int, int, list[Any]], None],
        progress: Callable[[float], None] = lambda _: None,
    ) -> None:
        """Run a query on every chunk of both sides, and hand its rows to `take` with the relid and the side."""
        tasks = [
            (relid, n, chunk) for relid in relids for n in (SOURCE, TARGET) for chunk in self._sides[relid][n].chunks
        ]
        total = sum(chunk.size + 1 for _, _, chunk in tasks)
        done = 0

        def work(readers: tuple[Reader, Reader], task: tuple[int, int, Chunk]) -> None:
            nonlocal done
            relid, number, chunk = task
            side = self._sides[relid][number]
            rows = sql.SQL("ONLY {} AS {} WHERE {} AND ({})").format(
                sql.SQL(chunk.leaf), sql.Identifier(_ROW), chunk.condition, sql.SQL(side.condition)
            )
            composed = sql.SQL(query).format(rows=rows, row=side.row_hash, key_hash=side.key_hash, key=side.key)

            def read(session: Session) -> list[Any]:
                how = chunks.access(session, chunk)
                prepare = how.preparation + ([side.recomputation.prepare] if side.recomputation else [])
                with in_snapshot(session, self._snapshots[number], chunk, *prepare):
                    session.set_local(enable_sort="off")  # the planner cannot tell that the groups are few
                    if isinstance(chunk, RangeChunk):
                        session.set_local(enable_seqscan="off")
                    return session.rows(how.wrap(composed, types))

            self._pacer.take(chunk.size if number == SOURCE else 0)
            try:
                found = readers[number].reading(read)
            except Rewritten:
                self._rewritten.add(relid)
                return
            with self._counting:
                take(relid, number, found)
                done += chunk.size + 1
                progress(done / total)

        spare = self._idle[1:]
        on_connections(work, tasks, self._idle[0], spare.pop, lambda: self._jobs)

    def _groups(
        self, relids: list[int], bits: int, among: str, progress: Callable[[float], None] = lambda _: None
    ) -> dict[int, dict[int, list[int]]]:
        """By table and group: the rows on the source, those on the target, and the difference of their checksums."""
        groups: dict[int, dict[int, list[int]]] = {relid: defaultdict(lambda: [0, 0, 0]) for relid in relids}

        def take(relid: int, side: int, rows: list[Any]) -> None:
            for number, count, checksum in rows:
                group = groups[relid][number]
                group[side] += count
                group[2] += int(checksum) if side == SOURCE else -int(checksum)

        query = f"SELECT {{key_hash}} & {2**bits - 1} AS n, count(*), sum({{row}}) FROM {{rows}} AND {among} GROUP BY 1"
        self._read(relids, query, ["int8", "int8", "numeric"], take, progress)
        return groups

    def _narrow(self, relid: int, groups: dict[int, list[int]]) -> Differences:
        """Split the groups that differ until they are small, and then fetch their keys."""
        rows, target_rows = (sum(group[side] for group in groups.values()) for side in (SOURCE, TARGET))
        found = Differences(rows, target_rows)
        bits = FIRST_BITS
        while True:
            differing = [number for number, (here, there, checksum) in groups.items() if here != there or checksum]
            if not differing:
                return found
            found.complete &= len(differing) <= MOST_GROUPS
            differing = differing[:MOST_GROUPS]
            among = f"{{key_hash}} & {2**bits - 1} IN ({', '.join(map(str, differing))})"
            if sum(max(groups[number][:2]) for number in differing) <= MOST_ROWS or bits >= MOST_BITS:
                break
            bits += MORE_BITS
            groups = self._groups([relid], bits, among)[relid]

        surplus: Counter[tuple[Key, int]] = Counter()

        def take(_: int, side: int, rows: list[Any]) -> None:
            for key, row_hash, count in rows:
                surplus[tuple(key), row_hash] += count if side == SOURCE else -count

        query = f"SELECT {{key}} AS key, {{row}} AS row, count(*) FROM {{rows}} AND {among} GROUP BY 1, 2"
        self._read([relid], query, ["text[]", "int8", "int8"], take)
        lacking, spare = ([key for key, _ in counts.elements()] for counts in (+surplus, -surplus))
        both = (set(lacking) & set(spare)) - {()}
        found.missing, found.extra = (
            sorted((key for key in keys if key not in both), key=_in_order) for keys in (lacking, spare)
        )
        found.different = sorted(both, key=_in_order)
        return found


def _flat(composed: sql.Composable) -> sql.SQL:
    return sql.SQL(composed.as_string())


def _in_order(key: Key) -> list[tuple[int, str]]:
    return [(len(part), part) for part in key]
