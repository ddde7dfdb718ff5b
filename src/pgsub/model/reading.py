"""Reads the model's objects from either server's catalog, with describe.sql."""

import re
from collections.abc import Collection, Iterable
from dataclasses import replace
from functools import cache
from typing import Any, Literal
from weakref import WeakSet

from pgsub.core.errors import Transient
from pgsub.model import wire
from pgsub.model.objects import Definition, NumberSequence, Schema, SourceTable, Table, Type
from pgsub.pg.sessions import Session
from pgsub.pg.versions import collation_name, since, sql_file, with_ancestors

OWN_SCHEMAS = ("pgsub", "pgsub_fences", "pgsub_(fence|ddl)_[a-z0-9_]+")
USER_SCHEMA = f"n.nspname !~ '^(pg_.*|information_schema|{'|'.join(OWN_SCHEMAS)})$'"

Part = Literal["text", "settings", "source"]
_PART = re.compile(r" *--\[(\w+)\n(.*?) *--\]\n", re.DOTALL)
_have_prepared: WeakSet[Session] = WeakSet()


@cache
def query(*parts: Part, oids: str | None, in_trigger: bool = False) -> str:
    """`oids` is SQL for an array. Without it, the query describes every table, and all that may be followed."""
    text = sql_file(
        __package__,
        "describe.sql",
        oids=oids or "'{}'::oid[]",
        every=str(oids is None),
        in_trigger=str(in_trigger),
        user_schema=USER_SCHEMA,
        table_class="'SourceTable'" if "source" in parts else "'Table'",
        ancestors=with_ancestors("c.oid"),
        column_collation=collation_name("nullif(attcollation, y.typcollation)"),
        type_collation=collation_name("nullif(t.typcollation, 0)"),
        range_collation=collation_name("nullif(nullif(rngcollation, 0), 100)"),
        missing=since(11, "attmissingval", "(NULL::text[])"),
        compression=since(14, "attcompression", "''"),
        multirange_oid=since(14, "rngmultitypid", "0"),
        multirange=since(15, "rngmultitypid::regtype::text", "NULL"),
        sequence_persistence=since(15, "CASE relpersistence WHEN 'u' THEN 'UNLOGGED' ELSE 'LOGGED' END", "NULL"),
    )
    return re.sub(r"(?m)^ *--.*\n", "", _PART.sub(lambda part: part[2] * (part[1] in parts), text))


def _read(session: Session, oids: Iterable[int] | None, *parts: Part) -> list[Any]:
    if oids is None:
        return session.converted(_load, query(*parts, oids=None))
    wanted = list(oids)
    return session.converted(_load, query(*parts, oids="$1::oid[]"), wanted) if wanted else []


def _load(row: tuple[str]) -> Any:
    """The functions that print a name see no snapshot, and give NULL for what has just been dropped."""
    try:
        return wire.load(row[0])
    except TypeError:
        raise Transient("a schema changed while its catalog was being read") from None


def read_tables(source: Session, relids: Iterable[int] | None = None) -> dict[int, SourceTable]:
    """Every user table, or the given ones, in the order of their names. This locks none, and so gives no *text*."""
    found = _read(source, relids, "source")
    tables = sorted((each for each in found if isinstance(each, SourceTable)), key=lambda t: (t.schema, t.name))
    inner = {table.oid: sorted({oid for column in table.columns for oid in column.inner_types}) for table in tables}
    types = {each.oid: each for each in found if isinstance(each, Type)}
    types |= {each.oid: each for each in _read(source, set().union(*inner.values()) - types.keys(), "source")}
    return {
        table.oid: replace(table, types=tuple(types[oid] for oid in oids if oid in types)) if oids else table
        for table in tables
        for oids in [inner[table.oid]]
    }


def is_followed(described: object) -> bool:
    """Whether --follow-ddl makes an object's changes at their place in the stream. The archive brings all others."""
    if isinstance(described, Table):
        return described.kind != "f" and not described.in_extension
    if isinstance(described, Type):
        return described.kind not in ("row", "base") and not described.in_extension
    return isinstance(described, Schema)


def read_definitions(session: Session, oids: Iterable[int] | None = None) -> dict[int, Definition]:
    """The followed objects, or those among the given ones, with their *text*. Each comes after all that it needs."""
    return {each.oid: each for each in _read(session, oids, "text") if is_followed(each)}


def read_definition(session: Session, oid: int) -> Definition | None:
    """Planning the query takes far longer than running it for one object, so a connection keeps its plan."""
    if session not in _have_prepared:
        session.run(f"PREPARE pgsub_describe (oid) AS {query('text', oids='ARRAY[$1]')}")
        _have_prepared.add(session)
    found = map(_load, session.rows(f"EXECUTE pgsub_describe ({oid:d})"))
    return next(filter(is_followed, found), None)


def read_by_label(session: Session, labels: Collection[str]) -> dict[str, Table]:
    """The tables that have these labels, with their *text*, under the labels as given."""
    found = dict(session.rows("SELECT label, to_regclass(label)::oid FROM unnest($1::text[]) label", list(labels)))
    tables = {each.oid: each for each in _read(session, filter(None, found.values()), "text")}
    return {label: tables[oid] for label, oid in found.items() if oid in tables}


def read_with_settings(
    session: Session, relations: Collection[str], types: Collection[str]
) -> dict[str, Table | Type | NumberSequence]:
    """The objects that have these labels, under the labels as given."""
    lookup = """SELECT to_regclass(label)::oid AS oid, label FROM unnest($1::text[]) label
                UNION ALL SELECT to_regtype(label)::oid, label FROM unnest($2::text[]) label"""
    labels = {oid: label for oid, label in session.rows(lookup, list(relations), list(types)) if oid}
    return {labels[each.oid]: each for each in _read(session, labels, "text", "settings")}


def sizes(source: Session, relids: list[int]) -> dict[int, int]:
    """Bytes without indexes. A table that is locked against readers is estimated from its statistics."""
    return dict(
        source.rows(
            """SELECT oid, coalesce(CASE WHEN oid NOT IN (SELECT relation FROM pg_locks
                                                          WHERE mode = 'AccessExclusiveLock' AND relation IS NOT NULL)
                                         THEN pg_table_size(oid) END, relpages * 8192::int8) AS size
               FROM pg_class WHERE oid = ANY ($1::oid[])""",
            relids,
        )
    )
