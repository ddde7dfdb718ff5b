"""The model's objects as JSON: as the query gives them, as event triggers send them, and as the target stores them.

The keys are the classes' fields, and one with its default value may be left out. An administrator's trigger function
may be older than pgsub, and WAL keeps what it has sent. So a new field needs a default, and none is ever renamed.
"""

import json
import sys
from collections.abc import Callable
from dataclasses import MISSING, fields
from functools import cache
from typing import Any

from pgsub.model.objects import (
    Column,
    Constraint,
    Drop,
    Index,
    IndexRename,
    KeptTable,
    Link,
    Member,
    NumberSequence,
    Rewrite,
    Schema,
    Settings,
    SourceTable,
    Table,
    Type,
)

_CLASSES: dict[str, type] = {
    each.__name__: each
    for each in (Table, SourceTable, Type, Schema, NumberSequence, KeptTable, Drop, Rewrite, IndexRename)
}


def load(text: str) -> Any:
    return from_fields(json.loads(text))


def from_fields(given: dict[str, Any]) -> Any:
    return _built(_CLASSES[given["class"]], given)


def _built(kind: type, given: dict[str, Any]) -> Any:
    return kind(**{key: _value(key, value) for key, value in given.items() if value is not None and key != "class"})


def _value(key: str, value: Any) -> Any:
    if isinstance(value, str):
        return sys.intern(value)  # Thousands of tables have the same names and types.
    if isinstance(value, list):
        return tuple(map(_ITEMS.get(key, _as_it_is), value))
    if key == "settings":
        return Settings(**{part: _without_nulls(values or {}) for part, values in value.items()})
    return value


def _without_nulls(given: dict[str, str | None]) -> dict[str, str]:
    return {sys.intern(name): sys.intern(value) for name, value in given.items() if value is not None}


def _as_it_is(item: Any) -> Any:
    return sys.intern(item) if isinstance(item, str) else item


_ITEMS: dict[str, Callable[[Any], Any]] = {
    "columns": lambda item: _built(Column, item),
    "constraints": lambda item: _built(Constraint, item),
    "indexes": lambda item: _built(Index, item),
    "members": lambda item: _built(Member, item),
    "types": lambda item: _built(Type, item),
    "links": lambda item: Link(*item),
    "leaf_files": tuple,
}


def dump(described: object) -> str:
    return json.dumps({"class": type(described).__name__} | _given(described), default=_given, ensure_ascii=False)


def _given(part: Any) -> dict[str, Any]:
    kind: type = type(part)
    return {name: value for name, default in _defaults(kind) if (value := getattr(part, name)) != default}


@cache
def _defaults(kind: Any) -> list[tuple[str, object]]:
    return [(each.name, {} if each.default_factory is not MISSING else each.default) for each in fields(kind)]
