"""Maps the source's table names to the target's, as --map-schema and --map-table say.

A table's own mapping takes precedence over that of its schema.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache

from pgsub.core.errors import Usage
from pgsub.model.statements import quoted

_NAME = r'\s*("(?:[^"]|"")+"|[^\s".=]+)\s*'
Pair = tuple[str, str]


def _unquoted(name: str) -> str:
    if name.startswith('"'):
        return name[1:-1].replace('""', '"')
    return re.sub("[A-Z]", lambda found: found[0].lower(), name)  # Only ASCII letters fold, as in SQL.


@dataclass(frozen=True)
class Mapping:
    schemas: dict[str, str]
    tables: dict[Pair, Pair]

    def __bool__(self) -> bool:
        return bool(self.schemas or self.tables)

    def of(self, schema: str, name: str) -> Pair:
        return self.tables.get((schema, name), (self.schemas.get(schema, schema), name))

    def inverse(self, moved: Iterable[Pair]) -> tuple[tuple[str, ...], tuple[str, ...]]:
        """Return the --map-schema and --map-table options that lead back from the target's names to the source's.

        A table among `moved` gets an option of its own if the schemas' options would not lead it back.
        """
        new_schemas = list(self.schemas.values())
        schemas = {new: old for old, new in self.schemas.items() if new_schemas.count(new) == 1}
        originals = {self.of(*old): old for old in moved}
        tables = {new: old for new, old in originals.items() if (schemas.get(new[0], new[0]), new[1]) != old}
        return (
            tuple(f"{quoted(new)}={quoted(old)}" for new, old in schemas.items()),
            tuple(f"{quoted(*new)}={quoted(*old)}" for new, old in tables.items()),
        )


@cache
def parse(schemas: tuple[str, ...], tables: tuple[str, ...]) -> Mapping:
    """Names are written as in SQL. A table with no schema is in public."""
    mapping = Mapping({}, {})
    for text in schemas:
        if not (found := re.fullmatch(f"{_NAME}={_NAME}", text)):
            raise Usage(f"--map-schema takes OLD=NEW, not {text}")
        old, new = map(_unquoted, found.groups())
        if mapping.schemas.setdefault(old, new) != new:
            raise Usage(f"the schema {old} is mapped twice")
    table = rf"(?:{_NAME}\.)?{_NAME}"
    for text in tables:
        if not (found := re.fullmatch(f"{table}={table}", text)):
            raise Usage(f"--map-table takes SCHEMA.OLD=SCHEMA.NEW, not {text}")
        old_schema, old, new_schema, new = map(_unquoted, found.groups("public"))
        if mapping.tables.setdefault((old_schema, old), (new_schema, new)) != (new_schema, new):
            raise Usage(f"the table {old_schema}.{old} is mapped twice")
    return mapping
