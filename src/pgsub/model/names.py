"""Gives a description of the source's object the names that --map-schema gives it on the target.

Only a name that stands alone is mapped: an object's label, or a column's type and collation. An expression is SQL,
which only a server can rewrite. So one that names a mapped schema is taken out, and the archive brings it.
"""

import re
from collections.abc import Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Self, TypeVar

from pgsub.model.objects import FIRST_USER_OID, Column, KeptTable, Known, Schema, Table, Type
from pgsub.model.reading import read_definitions
from pgsub.model.statements import quoted
from pgsub.pg.sessions import Session

_K = TypeVar("_K", bound=Known)


def qualified_by(text: str, schema: str, *, unquoted_only: bool = False) -> list[str]:
    """The names that the text seems to look for in a schema, also in a literal or comment. A computed one is empty."""
    bare = rf'(?<![\w$."])(?i:{re.escape(schema)})'
    qualifier = bare if unquoted_only else f"(?:{bare}|{re.escape(quoted(schema))})"
    return re.findall(rf'{qualifier}\s*\.\s*"?([\w$]*)', text)


def mentioned(text: str, schemas: Iterable[str]) -> bool:
    return any(qualified_by(text, schema) for schema in schemas)


@dataclass(frozen=True)
class Names:
    schemas: Mapping[str, str] = field(default_factory=dict)  # the new name of each old one
    written: Mapping[str, str] = field(default_factory=dict)  # each of those names as the target quotes it

    @classmethod
    def read(cls, target: Session, schemas: Mapping[str, str]) -> Self:
        query = "SELECT name, quote_ident(name) FROM unnest($1::text[]) name"
        return cls(schemas, dict(target.rows(query, [*schemas, *schemas.values()])) if schemas else {})

    def schema(self, name: str) -> str:
        return self.schemas.get(name, name)

    def label(self, label: str) -> str:
        """Map a qualified name. What follows it stays, such as the brackets of an array type."""
        for old, new in self.schemas.items():
            for prefix in (f"{self.written[old]}.", f"{quoted(old)}."):
                if label.startswith(prefix):
                    return f"{self.written[new]}.{label.removeprefix(prefix)}"
        return label

    def of(self, described: _K, types: Container[int] = ()) -> _K:
        """`types` has the OIDs of the types that move with their schema. An extension's do not."""
        return self._mapped(described, types) if self.schemas else described  # type: ignore[return-value]

    def _mapped(self, known: Known, types: Container[int]) -> Known:
        if isinstance(known, Schema):
            name = self.schema(known.name)
            return replace(known, name=name, label=self.written.get(name, known.label))
        if isinstance(known, KeptTable):
            return replace(known, label=self.label(known.label))
        moved = replace(known, schema=self.schema(known.schema), label=self.label(known.label))
        if isinstance(moved, Table):
            return replace(moved, columns=[self.column(column, types) for column in moved.columns])
        return self._type(moved, types)

    def _type(self, moved: Type, types: Container[int]) -> Type:
        members = [
            replace(each, definition=self.label(each.definition)) if each.needed_type in types else each
            for each in moved.members
        ]
        return replace(moved, members=members, body="" if mentioned(moved.body, self.schemas) else moved.body)

    def column(self, column: Column, types: Container[int]) -> Column:
        return replace(
            column,
            type=self.label(column.type) if column.needed_type in types else column.type,
            collate=column.collate and f"COLLATE {self.label(column.collate.removeprefix('COLLATE '))}",
            default=None if mentioned(column.default or "", self.schemas) else column.default,
        )

    def as_advised(self, source: Session, column: Column) -> Column:
        """A column for SQL that a person is to run. A generated one cannot do without its expression."""
        if not self.schemas:
            return column
        types = read_definitions(source, [column.needed_type]) if column.needed_type >= FIRST_USER_OID else {}
        mapped = self.column(column, types)
        return replace(mapped, default=column.default) if column.generated else mapped


class OnTarget(Mapping[int, Known]):
    """A view of the source's objects under the target's names."""

    def __init__(self, known: Mapping[int, Known], names: Names) -> None:
        self._known = known
        self._names = names

    def __getitem__(self, oid: int) -> Known:
        return self._names.of(self._known[oid], self._known)

    def __iter__(self) -> Iterator[int]:
        return iter(self._known)

    def __len__(self) -> int:
        return len(self._known)
