"""Finds in pgsub.rel the other source tables, of any subscription, that are replicated into the same target tables."""

from collections.abc import Sequence
from typing import NamedTuple

from pgsub.pg.sessions import State
from pgsub.state.store import Rel
from pgsub.target.catalog import TableName

# Rows also reach a table through its partitions, and through the tables that it is a partition of.
_OTHERS = """
    WITH RECURSIVE kin (schema, name, oid, direction) AS (
        SELECT schema, name, c.oid, 0 FROM unnest($2::text[], $3::text[]) mine (schema, name)
        JOIN pg_catalog.pg_namespace n ON nspname = schema::name
        JOIN pg_catalog.pg_class c ON (relnamespace, relname) = (n.oid, name::name)
        UNION
        SELECT schema, name, step.oid, step.direction FROM kin, LATERAL (
            SELECT inhparent, inhrelid, 1 FROM pg_catalog.pg_inherits WHERE inhrelid = kin.oid AND direction >= 0
            UNION ALL
            SELECT inhrelid, inhrelid, -1 FROM pg_catalog.pg_inherits WHERE inhparent = kin.oid AND direction <= 0
        ) step (oid, child, direction)
        WHERE (SELECT relispartition FROM pg_catalog.pg_class WHERE oid = child))
    SELECT schema, name, subscription, table_name, state NOT IN ('i', 'd') AS copied,
           (subscription, relid) IN (SELECT subscription, relid FROM pgsub.chunk) AS in_chunks,
           replace, (description -> 'ancestors' ->> -1)::int8 AS root
    FROM kin JOIN pg_catalog.pg_class c ON c.oid = kin.oid JOIN pg_catalog.pg_namespace n ON n.oid = relnamespace
    JOIN pgsub.rel ON (target_schema, target_table) = (nspname::text, relname::text)
    WHERE subscription <> $1 OR relid <> ALL ($4::oid[])"""


class OtherTable(NamedTuple):
    """Another source table whose rows reach `target`."""

    target: TableName
    subscription: str
    label: str
    copied: bool
    in_chunks: bool  # Its copy is unfinished, and would empty the target table if it had to start over.
    replacing: bool  # The target table has its rows from before a resync.
    root: int | None  # The topmost partitioned table that it belongs to on the source.


def other_tables(state: State, rels: Sequence[Rel]) -> list[OtherTable]:
    """Return whatever writes to the targets of these tables, apart from these tables themselves."""
    schemas = [rel.target.schema for rel in rels]
    names = [rel.target.name for rel in rels]
    rows = state.rows(_OTHERS, schemas, names, [rel.relid for rel in rels])
    return [OtherTable(TableName(schema, table), *rest) for schema, table, *rest in rows]
