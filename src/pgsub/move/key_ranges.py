"""Cuts a table into ranges of its key, which mean the same rows on both sides and under any snapshot.

Each range is read through the key's index. Its end is found by counting along the source's index from its start, so
the ranges are even however the keys are spread.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from psycopg import sql
from psycopg.postgres import types as builtin

from pgsub.copy import chunks
from pgsub.copy.chunks import Chunk, in_snapshot
from pgsub.pg.sessions import Session, commas, identifiers
from pgsub.state.store import Rel
from pgsub.target.catalog import TargetTable

Bound = list[str] | None  # a key, or an open end

_INTEGERS = {builtin[name].oid for name in ("int2", "int4", "int8")}
_TEXTS = {builtin[name].oid for name in ("text", "varchar")}
_COLLATED = {*_TEXTS, builtin["bpchar"].oid}
_OTHERS = {
    builtin[name].oid
    for name in ("bpchar", "uuid", "numeric", "bytea", "bool", "date", "time", "timestamp", "timestamptz", "inet")
}
_ROWS = """SELECT sum(CASE WHEN reltuples > 0 AND relpages > 0 THEN reltuples / relpages * pages
                           ELSE coalesce(nullif(pg_stat_get_live_tuples(oid), 0), 50 * pages) END)::float8
           FROM pg_class, LATERAL (SELECT pg_relation_size(oid) / current_setting('block_size')::int) size (pages)
           WHERE oid = ANY ($1::oid[])"""


@dataclass(frozen=True)
class Ranges:
    """Some of a table's rows: a condition for each range, and about how many bytes one holds on the source."""

    conditions: list[str]
    size: int


@dataclass(frozen=True)
class RangeChunk(Chunk):
    where: str = "true"

    @property
    def condition(self) -> sql.Composable:
        return sql.SQL(self.where)


@dataclass(frozen=True)
class KeyOrder:
    """A key's columns in the order of its index, and their types on the source."""

    columns: tuple[str, ...]
    types: tuple[int, ...]

    @property
    def is_collated(self) -> bool:
        """If so, the two servers may sort a key into different ranges."""
        return not _COLLATED.isdisjoint(self.types)

    def between(self, low: Bound, high: Bound) -> str:
        """The keys after `low`, up to and including `high`."""
        # A comparison of rows ends an index scan only by its first column. So columns that do not vary come apart.
        same = 0
        while low and high and same < len(low) - 1 and low[same] == high[same]:
            same += 1
        parts = [self._compared("=", low, slice(n, n + 1)) for n in range(same) if low]
        ends = ((">", low), ("<=", high))
        parts += [self._compared(operator, bound, slice(same, None)) for operator, bound in ends if bound]
        return f"({' AND '.join(parts) or 'true'})"

    def ranges(self, bounds: Sequence[Bound], size: float) -> Ranges:
        return Ranges([self.between(low, high) for low, high in pairwise(bounds)], int(size))

    def among(self, names: Sequence[str], keys: Sequence[Sequence[str]]) -> str:
        """Exactly these keys, whose values are in the order of `names`."""
        arrays = (
            sql.SQL("unnest({}::text[]::{}[])").format([key[names.index(column)] for key in keys], _type(oid))
            for column, oid in zip(self.columns, self.types, strict=True)
        )
        return sql.SQL("(({}) IN (SELECT {}))").format(identifiers(self.columns), commas(arrays)).as_string()

    def _compared(self, operator: str, bound: list[str], which: slice) -> str:
        pairs = zip(bound[which], self.types[which], strict=True)
        values = commas(sql.SQL("{}::{}").format(value, _type(oid)) for value, oid in pairs)
        return sql.SQL(f"({{}}) {operator} ({{}})").format(identifiers(self.columns[which]), values).as_string()


def _type(oid: int) -> sql.Identifier:
    return sql.Identifier("pg_catalog", builtin[oid].name)


def key_order(source: Session, rel: Rel, target: Session, table: TargetTable) -> KeyOrder | str:
    """How a table is cut into ranges, or else why it cannot be."""
    if not rel.source.row_key:
        return "it has no key"
    indexes = (index for index in table.unique_keys if not any(each.collation for each in index.values()))
    columns = next((tuple(index) for index in indexes if set(index) == set(rel.source.row_key)), None)
    # A row with a NULL in its key would be in no range.
    if not columns or not all(table.columns[name].not_null for name in columns):
        return "the target lacks its key"
    here = rel.source.by_name
    for name in columns:
        both = {here[name].base_oid, table.columns[name].base_oid}
        if not (both <= _INTEGERS or both <= _TEXTS or (len(both) == 1 and both <= _OTHERS)):
            return f"the two sides may sort its column {name} differently"
    order = KeyOrder(columns, tuple(here[name].base_oid for name in columns))
    encodings = {source.server_encoding, target.server_encoding}
    if order.is_collated and (len(encodings) > 1 or "SQL_ASCII" in encodings):
        return "its key is text that the two sides may encode differently"
    if len({chunks.access(source, Chunk(leaf, n, 0)).owner for leaf, n in rel.source.leaves.items()}) > 1:
        return "its partitions are read as different roles"
    return order


def estimated_rows(session: Session, relids: Sequence[int]) -> float:
    return max(1.0, session.value(_ROWS, list(relids)) or 0)


def key_after(
    session: Session, snapshot: str, leaves: Sequence[Chunk], order: KeyOrder, span: tuple[Bound, Bound], rows: int
) -> Bound:
    """The key that lies so many rows into a span. None if the span has fewer."""
    if not leaves:
        return None
    key = identifiers(order.columns)
    of_leaf = sql.SQL("(SELECT {0} FROM ONLY {1} WHERE {2} ORDER BY {0})")
    union = sql.SQL(" UNION ALL ").join(
        of_leaf.format(key, sql.SQL(leaf.leaf), sql.SQL(order.between(*span))) for leaf in leaves
    )
    texts = commas(sql.SQL("concat({})").format(sql.Identifier(column)) for column in order.columns)
    query = sql.SQL("SELECT ARRAY[{0}] FROM (SELECT * FROM ({1}) keys ORDER BY {2} OFFSET {3} LIMIT 1) last")
    how = chunks.access(session, leaves[0])
    with in_snapshot(session, snapshot, leaves[0], *how.preparation):
        session.set_local(enable_seqscan="off", enable_sort="off")
        found: Bound = session.value(how.wrap(query.format(texts, union, key, rows - 1), ["text[]"]))
    return found
