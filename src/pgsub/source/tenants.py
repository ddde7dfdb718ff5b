"""Works out which rows of each table --tenant selects.

A table that has the tenant's column gives the rows with one of its values. Any other table is shared, and gives all.
The stream is filtered in Python by a value's text, so only types whose equal values are also written alike can serve.
"""

import re
import shlex
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from uuid import UUID

from psycopg.postgres import types as builtin

from pgsub.core.codes import Code
from pgsub.core.errors import Blocked, Refused, Usage
from pgsub.core.findings import Finding, blocker
from pgsub.model.objects import Column, SourceTable
from pgsub.model.reading import read_tables
from pgsub.pg.sessions import Session
from pgsub.source.mapping import Mapping
from pgsub.source.patterns import parse_pattern

_INTEGER_BITS = {builtin["int2"].oid: 16, builtin["int4"].oid: 32, builtin["int8"].oid: 64}
_TEXTS = (builtin["text"].oid, builtin["varchar"].oid)
_OPTION = re.compile(r'((?:"[^"]*"|[^="])+)=(.+)', re.DOTALL)
_REFERENCES = """SELECT DISTINCT conrelid, confrelid FROM pg_constraint WHERE contype = 'f' ORDER BY 1, 2"""
_LOOSELY_COLLATED = """
    SELECT attrelid, attname FROM pg_attribute JOIN pg_collation c ON c.oid = attcollation
    WHERE attrelid = ANY ($1::oid[]) AND to_jsonb(c) ->> 'collisdeterministic' = 'false' AND attcollation >= 16384"""


@dataclass(frozen=True)
class Option:
    """One --tenant [[SCHEMA.]TABLE.]COLUMN=VALUE."""

    text: str
    place: Sequence[re.Pattern[str]]  # its schema and table, as far as they are given
    column: re.Pattern[str]
    value: str
    way_back: Mapping | None = None  # in a reverse subscription, since `place` has the old database's names

    def is_for(self, table: SourceTable) -> bool:
        name = self.way_back.of(table.schema, table.name) if self.way_back else (table.schema, table.name)
        names = name[2 - len(self.place) :]
        return all(part.fullmatch(name) for part, name in zip(self.place, names, strict=True))


@cache
def parse(text: str) -> Option:
    found = _OPTION.fullmatch(text.strip())
    if not found or "\0" in text:
        raise Usage(f"--tenant {text} is not COLUMN=VALUE", hint="For example: --tenant org_id=42")
    *place, column = parse_pattern(found[1].strip(), 3)
    return Option(text, place, column, found[2].strip())


def as_options(options: Sequence[str]) -> str:
    """For the end of a command line."""
    return "".join(f" --tenant {shlex.quote(each)}" for each in options)


def restricted(source: Session, options: Sequence[Option], tables: dict[int, SourceTable]) -> dict[int, SourceTable]:
    """Give each table its tenant and the row filter for that, or mark it as shared."""
    if not options:
        return tables
    ancestors = {relid for table in tables.values() for relid in table.ancestors}
    above = read_tables(source, list(ancestors)) if ancestors and any(each.place for each in options) else {}
    result = {}
    for relid, table in tables.items():
        family = [table, *(above[each] for each in table.ancestors if each in above)]
        values = defaultdict(set)
        for option in (each for each in options if any(map(each.is_for, family))):
            for column in (each for each in table.columns if option.column.fullmatch(each.name)):
                values[column.name].add(_as_sent(table, column, option.value))
        table = replace(table, tenant={name: sorted(values[name]) for name in sorted(values)}, is_shared=not values)
        filters = [each for each in (table.row_filter, table.tenant_filter) if each]
        result[relid] = replace(table, row_filter=" AND ".join(f"({each})" for each in filters) or None)
    return result


def _as_sent(table: SourceTable, column: Column, value: str) -> str:
    """A value as the source writes it."""
    place = f"{column.label} of {table.label}"
    if column.name not in table.published:
        raise Refused(f"the tenant's column {place} is not in the stream, since it is generated or not published")
    try:
        if bits := _INTEGER_BITS.get(column.base_oid):
            int(value).to_bytes(bits // 8, signed=True)
            return str(int(value))
        if column.base_oid == builtin["uuid"].oid:
            return str(UUID(value))
        if column.is_enum and not any(member.name == value for each in table.types for member in each.members):
            raise ValueError
    except (ValueError, OverflowError):
        raise Usage(f"--tenant: {value} is no value of {place}, which is {column.type}") from None
    if column.base_oid == builtin["bpchar"].oid and column.typmod > 0:
        return value.ljust(column.typmod - 4)
    if column.base_oid in _TEXTS or (column.is_enum and column.type_oid == column.base_oid):
        return value
    raise Refused(
        f"the tenant's column {place} is {column.type}", hint="It can be an integer, a uuid, text or an enum."
    )


def unmatched(options: Sequence[Option], tables: Collection[SourceTable]) -> Iterator[Finding]:
    """A mistyped column would make every table a shared one, and so hand over every tenant."""
    for option in options:
        with_column = [table for table in tables if any(map(option.column.fullmatch, table.tenant))]
        if not any(option.is_for(table) or table.ancestors for table in with_column):
            hint = "Put a name with capitals in double quotes."
            yield blocker(Code.TENANT, f"no selected table has the column of --tenant {option.text}", hint)


def obstacles(
    source: Session, options: Sequence[Option], tables: Iterable[SourceTable], catalog: dict[int, SourceTable]
) -> Iterator[Finding]:
    """Find the shared tables that hold tenants' rows after all, and the columns whose equal values may differ."""
    if not options:
        return
    by_relid = {each: table for table in tables for each in (*table.ancestors, table.relid)}
    references = source.rows(_REFERENCES)
    unselected = {relid: catalog[relid] for _, relid in references if relid in catalog and relid not in by_relid}

    def has_tenants(relid: int) -> bool:
        if table := unselected.get(relid):
            return any(
                option.is_for(table) and option.column.fullmatch(column.name)
                for option in options
                for column in table.columns
            )
        return relid in by_relid and bool(by_relid[relid].tenant)

    for relid, referred in references:
        if relid in by_relid and by_relid[relid].is_shared and has_tenants(referred):
            label = catalog[relid].label
            yield blocker(
                Code.TENANT,
                f"{label} has no column for the tenant, and refers to {catalog[referred].label}, which has. "
                "So it holds other tenants' rows",
                f"Give it that column, name its own with --tenant {label}.COLUMN=VALUE, or pass --exclude-table.",
            )
    for relid, name in source.rows(_LOOSELY_COLLATED, list(by_relid)):
        if name in by_relid[relid].tenant:
            message = f"the tenant's column {name} of {catalog[relid].label} has a nondeterministic collation"
            yield blocker(Code.TENANT, message)


def require_kept(was: SourceTable, columns: Collection[str]) -> None:
    """Without its column a table would pass for a shared one. `columns` are those that it is filtered by now."""
    for name in was.tenant.keys() - set(columns):
        raise Blocked(
            f"{was.label} no longer has the tenant's column {name}, so its rows cannot be told apart",
            hint="Give the column its name again, or remove the table from the subscription.",
        )
