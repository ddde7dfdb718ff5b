"""Matches a source table, as the stream's Relation message describes it, with a table of the target.

Columns are matched by name. A binding is refused if the target lacks a column or would silently round a value, so every
statement that is composed from one writes the source's values unchanged.
"""

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar, cast

from psycopg import sql

from pgsub.core.errors import Blocked
from pgsub.model.forms import PORTABLE, TEXT
from pgsub.pg.protocol.pgoutput import Identity, Relation, decode_change
from pgsub.pg.sessions import identifiers
from pgsub.source import tenants
from pgsub.state.store import Rel
from pgsub.target.catalog import KeyEquality, TargetColumn, TargetTable, from_text
from pgsub.target.fit import Loss, exact_up_to, loss
from pgsub.write.writer import Writer

T = TypeVar("T")
# The planner's time grows with the square of the number of columns that are compared, so only some are.
_INDEXED_PROBES = 32
_OTHER_PROBES = 16
_ABSENT = object()


class Field(NamedTuple):
    place: int  # The column's index in the rows of the stream.
    column: TargetColumn

    def __hash__(self) -> int:
        return self.place

    @property
    def identifier(self) -> sql.Identifier:
        return sql.Identifier(self.column.name)


class MissingColumn(Blocked):
    """The target's table lacks a column. `rejections.report` adds the hint, which needs the source's catalog."""

    column: str
    table: TargetTable


class NeedsText(Exception):
    """The stream is in the binary format, and a column's values would not mean the same on the target."""


class Binding:
    """Which columns of one table are written, and by which of them an existing row is found."""

    def __init__(self, writer: Writer, rel: Rel, relation: Relation, table: TargetTable, binary: bool) -> None:
        self.rel = rel
        self.relation = relation
        self.table = table
        self.binary = binary
        self.context = writer.context(rel, table)
        self.encode_own = writer.encode
        self.width = len(relation.attributes)
        self._cache: dict[tuple[object, ...], object] = {}

        tenants.require_kept(rel.source, [each.name.decode(writer.codec, "replace") for each in relation.attributes])
        forms = {column.type_oid: column.stream_form for column in rel.source.columns}
        bases = {column.type_oid: column.base_oid for column in rel.source.columns}
        self._limits: dict[Field, int] = {}
        fields = []
        for place, attribute in enumerate(relation.attributes):
            name = attribute.name.decode(writer.codec, "replace")
            if name in rel.source.ignored:
                continue
            if (column := table.columns.get(name)) is None:
                missing = MissingColumn(f"the target's table has no column {name}")
                missing.column = name
                missing.table = table
                raise missing
            if loss(attribute.type_oid, attribute.typmod, column) is Loss.SILENT:
                raise _would_round(table, column)
            if limit := exact_up_to(bases.get(attribute.type_oid, attribute.type_oid), column):
                self._limits[Field(place, column)] = limit
            form = attribute.type_oid if attribute.type_oid in PORTABLE else forms.get(attribute.type_oid)
            if binary and (form is None or form != column.stream_form):
                raise NeedsText
            fields.append(Field(place, column))
        if binary and rel.is_filtered_here:
            raise NeedsText
        self.fields = fields
        self.written = [field for field in fields if not field.column.generated]
        self.identities = [field for field in self.written if field.column.always_identity]
        self.has_own_columns = len(self.written) < sum(not column.generated for column in table.columns.values())

        # Changes published through a root carry the old rows of their leaves, whatever the root's identity is.
        if rel.source.kind == "p":
            self.full = rel.source.leaf_key is None
            identity = [field for field in fields if field.column.name in (rel.source.leaf_key or ())]
        else:
            self.full = relation.identity is Identity.FULL
            identity = [field for field in fields if relation.attributes[field.place].is_key]
        usable = {field.column.name: field for field in (fields if self.full else identity)}

        def can_identify(name: str) -> bool:
            # Under REPLICA IDENTITY FULL a value may be NULL, and a unique index allows any number of those.
            return name in usable and (usable[name].column.not_null or not self.full)

        index = next((key for key in table.unique_keys if all(map(can_identify, key))), None)
        self.index = index or {}  # the unique index by which a row is found
        self.unique = index is not None  # The target has at most one row for each key.
        self.whole_row = self.full and not self.unique  # There is no key, so a row is found by all its values.
        if not self.full:
            self.key = identity
        else:
            self.key = [usable[name] for name in self.index] or self.written
        # These narrow the search for a row that has no key.
        comparable = [field for field in self.key if field.column.equality] if self.whole_row else []
        indexed = [field for field in comparable if field.column.name in table.indexed]
        others = [field for field in comparable if field.column.name not in table.indexed]
        self.probes = indexed[:_INDEXED_PROBES] + others[:_OTHER_PROBES]
        # Which statement a change needs depends on the values of these columns. See `rows.changes`.
        self.telling_places = [field.place for field in (*self.probes, *self.identities)]
        self.takes_arrays = all(field.column.read_from or binary for field in self.written)

    def require_exact(self, messages: Sequence[bytes]) -> None:
        """Raises if a floating-point column would round an integer. Such a column makes the stream use text."""
        if not self._limits:
            return
        for message in messages:
            row = decode_change(message, self.width).new
            if not row:
                continue
            for field, limit in self._limits.items():
                value = row[field.place]
                numbers = re.findall(rb"\d+", value.rpartition(b"=")[2]) if isinstance(value, bytes) else ()
                if any(int(number) > limit for number in numbers):
                    raise _would_round(self.table, field.column)

    def encode(self, query: sql.Composable, types: Sequence[int]) -> bytes:
        """Encode a statement on the table, wrapped to run as its owner if need be. `types` are its parameters'."""
        return self.encode_own(self.context.wrap(query.as_string(), types))

    def cached(self, shape: tuple[object, ...], build: Callable[[], T]) -> T:
        """Compose a statement only once for each kind of change, which `shape` identifies."""
        found = self._cache.get(shape, _ABSENT)  # The readers' threads use the cache too, so it is looked up only once.
        if found is _ABSENT:
            if len(self._cache) > 1000:
                self._cache.clear()
            found = self._cache[shape] = build()
        return cast(T, found)

    def insert_into(self, source: sql.Composable, fields: Sequence[Field] | None = None) -> sql.Composable:
        names = [field.column.name for field in (self.written if fields is None else fields)]
        columns = sql.SQL("({}) OVERRIDING SYSTEM VALUE").format(identifiers(names)) if names else sql.SQL("")
        return sql.SQL("INSERT INTO {} {} {}").format(self.table.identifier, columns, source)

    def within_scope(self, conditions: Sequence[sql.Composable]) -> sql.Composable:
        scope = [sql.SQL(self.rel.bounds)] if self.rel.bounds else []
        return sql.SQL(" AND ").join([*conditions, *scope] or [sql.SQL("true")])

    def element_type(self, field: Field) -> int:
        """The type in which a column's values travel inside an array."""
        return field.column.base_oid if self.binary and not field.column.is_enum else TEXT

    def from_element(self, field: Field, element: sql.Composable) -> sql.Composable:
        if self.element_type(field) == field.column.base_oid:
            return element
        return from_text(field.column, element)

    def matches(self, field: Field, value: sql.Composable, *, probing: bool = False) -> sql.Composable:
        """Compares a column of the key as the unique index does, which may be finer than the column's `=`."""
        how = self.index.get(field.column.name)
        if probing and field.column.equality:
            # Only a probe of the index for each row can evaluate `= ANY`, so no stale statistics make a bad plan.
            value = sql.SQL("ANY (ARRAY[{}])").format(value)
        return equals(field, value, how)


def _would_round(table: TargetTable, column: TargetColumn) -> Blocked:
    return Blocked(
        f"column {column.name} is {column.type} on the target, which would round the source's values",
        hint=f"Give it the source's type: ALTER TABLE {table.label} ALTER COLUMN {column.label} TYPE ...",
    )


def stored(field: Field) -> sql.Composable:
    """A column of the table under the alias `t`."""
    return sql.SQL("t.{}").format(field.identifier)


def equals(field: Field, value: sql.Composable, how: KeyEquality | None = None) -> sql.Composable:
    """Compares the column with a value of its base type."""
    column = field.column
    left = stored(field)
    if column.type_oid != column.base_oid:  # A domain over an enum has no `=`.
        left = sql.SQL("{}::{}").format(left, sql.SQL(column.base_type))
    if how and how.collation:
        left = sql.SQL("({} COLLATE {})").format(left, sql.SQL(how.collation))
    operator = (how and how.operator) or column.equality or "pg_catalog.="
    return sql.SQL("{} OPERATOR({}) {}").format(left, sql.SQL(operator), value)


def same_row(values: dict[Field, sql.Composable], probes: Sequence[Field]) -> list[sql.Composable]:
    """Conditions that only an identical row meets.

    `=` will not do: some types have none, and for others it takes 1.0 for 1.00. The rows' text tells them apart.
    The probes, columns that are known not to be NULL here, only narrow the search.
    """
    typed = {field: sql.SQL("{}::{}").format(value, sql.SQL(field.column.type)) for field, value in values.items()}
    text = sql.SQL("ROW({})::pg_catalog.text")
    left, right = (text.format(sql.SQL(", ").join(side)) for side in (map(stored, typed), typed.values()))
    narrow = [equals(f, sql.SQL("{}::{}").format(typed[f], sql.SQL(f.column.base_type))) for f in probes]
    return [*narrow, sql.SQL("{} OPERATOR(pg_catalog.=) {}").format(left, right)]
