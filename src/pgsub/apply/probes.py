"""Composes the query that touches the pages which some changes are going to need.

It looks each row's values up in each index of the table. That reads the leaf page in which the row has its entry, or is
to get one. Through the index of the key, it reads the row's heap page as well.
"""

from typing import NamedTuple

from psycopg import sql

from pgsub.apply.arrays import array_types, unnest, with_arrays
from pgsub.apply.binding import Binding, Field
from pgsub.apply.pipeline import Statement
from pgsub.pg.sessions import Session, commas
from pgsub.target import indexes
from pgsub.target.indexes import Index

_MOST_PARTITIONS = 32  # Planning locks each of them, and all connections share one table of locks.


class _Probe(NamedTuple):
    query: bytes
    fields: list[Field]


def can_probe(binding: Binding) -> bool:
    """A table whose writes run as its owner is left out, since planning a query on it may run that owner's code."""
    return binding.takes_arrays and not binding.context.owner and len(binding.table.members) <= _MOST_PARTITIONS


def for_changes(session: Session, binding: Binding, messages: list[bytes]) -> Statement | None:
    """Returns None if the table has no index that the changes' values could be looked up in."""
    probe = binding.cached(("probe",), lambda: _compose(binding, indexes.read(session, [binding.table.oid])))
    return with_arrays(binding, probe.query, probe.fields, messages) if probe else None


def _compose(binding: Binding, found: list[Index]) -> _Probe | None:
    sent = {field.column.name for field in binding.written}
    # Only a unique index of a partitioned table is sure to lead to one partition.
    usable = [
        each for each in found if sent.issuperset(each.columns) and (each.unique or not binding.table.partitioned)
    ]
    if not usable:
        return None
    fields = [field for field in binding.written if any(field.column.name in each.columns for each in usable)]
    rows, values = unnest(binding, fields)
    named = commas(sql.SQL("{} AS {}").format(values[field], field.identifier) for field in fields)
    key = {field.column.name for field in binding.key}
    wanted = []
    searches = []
    for number, index in enumerate(usable):
        wanted.append(f"({index.predicate}) AS pgsub_{number}")
        conditions = [f"wanted.pgsub_{number}", f"({index.predicate})"]
        for part, (expression, comparison) in enumerate(zip(index.expressions, index.comparisons, strict=True)):
            wanted.append(f"({expression}) AS pgsub_{number}_{part}")
            conditions.append(f"({expression}) {comparison} wanted.pgsub_{number}_{part}")
        output = "t.ctid" if key.issuperset(index.columns) else "true"  # Without a column, the index alone answers.
        search = sql.SQL("pg_catalog.count((SELECT {} FROM {} t WHERE {} LIMIT 1))")
        searches.append(search.format(sql.SQL(output), binding.table.only, sql.SQL(" AND ".join(conditions))))
    query = sql.SQL("SELECT {} FROM (SELECT {} FROM (SELECT {} FROM {}) t OFFSET 0) wanted").format(
        commas(searches), sql.SQL(", ".join(wanted)), named, rows
    )
    return _Probe(binding.encode(query, array_types(binding, fields)), fields)
