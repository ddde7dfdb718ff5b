"""The partitions of a target's table that hold rows, and the conditions by which a row finds its own."""

from dataclasses import dataclass

from pgsub.pg.sessions import Session
from pgsub.target.catalog import TargetTable


@dataclass(frozen=True)
class Leaf:
    oid: int
    label: str
    condition: str


def leaves(target: Session, table: TargetTable) -> list[Leaf]:
    query = """SELECT oid, oid::regclass::text AS label,
                      coalesce(pg_get_partition_constraintdef(oid), 'true') AS condition
               FROM pg_class WHERE oid = ANY ($1::oid[]) AND relkind = 'r' ORDER BY oid"""
    return target.records(Leaf, query, table.members)


def key_columns(target: Session, table: TargetTable) -> list[str] | None:
    """The columns that those conditions read. None if they compute with them, or if the table is itself a partition."""
    names = target.column(
        """SELECT DISTINCT attname FROM pg_partitioned_table CROSS JOIN unnest(partattrs::int2[]) number
           LEFT JOIN pg_attribute ON (attrelid, attnum) = (partrelid, number) WHERE partrelid = ANY ($1::oid[])""",
        table.members,
    )
    return None if table.is_partition or None in names else names
