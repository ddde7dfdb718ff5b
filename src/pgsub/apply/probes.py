"""Composes the query that touches the pages which some changes are going to need.

It looks each row's values up in each index of the table. That reads the leaf page in which the row has its entry, or is
to get one. Through the index of the key, it reads the row's heap page as well.

A query on a partitioned table locks each partition, and all connections share one table of locks. So where there are
many, the server first tells each row's partition from its values, and the lookups go to the partitions themselves.
"""

from collections import defaultdict
from typing import NamedTuple

from psycopg import pq, sql

from pgsub.apply.arrays import array_types, unnest, with_arrays
from pgsub.apply.binding import Binding, Field
from pgsub.apply.pipeline import Statement
from pgsub.pg.sessions import Session, commas
from pgsub.target import indexes, partitions
from pgsub.target.indexes import Index
from pgsub.target.partitions import Leaf

_FEW_PARTITIONS = 32
_FIRST_USER_OID = 16384


class Group(NamedTuple):
    """Changes that one query looks up."""

    binding: Binding
    messages: list[bytes]
    leaf: Leaf | None = None  # They all go to this partition.


class _Query(NamedTuple):
    text: bytes
    fields: list[Field]


class _Partitions(NamedTuple):
    leaves: list[Leaf]
    finder: _Query | None  # It returns each row's index in `leaves`, or -1.
    probes: dict[int, _Query | None]  # by the leaf's OID


def can_probe(binding: Binding) -> bool:
    return binding.takes_arrays and not binding.context.exclusive


def has_many_partitions(binding: Binding) -> bool:
    return len(binding.table.members) > _FEW_PARTITIONS


def by_partition(session: Session, binding: Binding, messages: list[bytes]) -> list[Group]:
    leaves, finder, _ = _partitions(session, binding)
    if not finder:
        return []
    find = with_arrays(binding, finder.text, finder.fields, messages)
    with session.errors():
        result = session.pgconn.exec_params(find.sql, find.params, find.types, find.formats)
    if result.status != pq.ExecStatus.TUPLES_OK:
        raise session.error_of(result)
    groups = defaultdict(list)
    for number, message in zip((result.get_value(0, 0) or b"").split(), messages, strict=True):
        groups[int(number)].append(message)
    return [Group(binding, rows, leaves[number]) for number, rows in groups.items() if number >= 0]


def for_changes(session: Session, group: Group) -> Statement | None:
    """Returns None if the table has no index that the changes' values could be looked up in.

    Planning it may run the code of the table's owner. So it runs with the same rights as the table's writes.
    """
    binding, messages, leaf = group
    if leaf:
        known = _partitions(session, binding).probes
        if leaf.oid not in known:
            known[leaf.oid] = _compose(binding, sql.SQL(leaf.label), indexes.read(session, [leaf.oid]))
        probe = known[leaf.oid]
    else:
        probe = binding.cached(("probe",), lambda: _compose_for_table(session, binding))
    return with_arrays(binding, probe.text, probe.fields, messages) if probe else None


def _partitions(session: Session, binding: Binding) -> _Partitions:
    def read() -> _Partitions:
        leaves = partitions.leaves(session, binding.table)
        return _Partitions(leaves, _compose_finder(binding, leaves, partitions.key_columns(session, binding.table)), {})

    return binding.cached(("partitions",), read)


def _compose_finder(binding: Binding, leaves: list[Leaf], key: list[str] | None) -> _Query | None:
    """The query has to return values, so it cannot run as the owner. Returns None if it might need to."""
    fields = [field for field in binding.written if key is None or field.column.name in key]
    is_plain = key is not None and all(field.column.type_oid < _FIRST_USER_OID for field in fields)
    if not leaves or not fields or (binding.context.owner and not is_plain):
        return None
    cases = " ".join(f"WHEN {leaf.condition} THEN '{number}'" for number, leaf in enumerate(leaves))
    query = sql.SQL("SELECT pg_catalog.string_agg(CASE {} ELSE '-1' END, ' ') FROM ({} OFFSET 0) t")
    return _Query(binding.encode_own(query.format(sql.SQL(cases), _rows(binding, fields))), fields)


def _rows(binding: Binding, fields: list[Field]) -> sql.Composable:
    """A query of the parameters' rows, with the names of the table's columns."""
    rows, values = unnest(binding, fields)
    named = commas(sql.SQL("{} AS {}").format(values[field], field.identifier) for field in fields)
    return sql.SQL("SELECT {} FROM {}").format(named, rows)


def _compose_for_table(session: Session, binding: Binding) -> _Query | None:
    table = binding.table
    # Only a unique index of a partitioned table is sure to lead to one partition.
    found = [each for each in indexes.read(session, [table.oid]) if each.unique or not table.partitioned]
    return _compose(binding, table.only, found)


def _compose(binding: Binding, table: sql.Composable, found: list[Index]) -> _Query | None:
    sent = {field.column.name for field in binding.written}
    usable = [each for each in found if sent.issuperset(each.columns)]
    if not usable:
        return None
    fields = [field for field in binding.written if any(field.column.name in each.columns for each in usable)]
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
        searches.append(search.format(sql.SQL(output), table, sql.SQL(" AND ".join(conditions))))
    query = sql.SQL("SELECT {} FROM (SELECT {} FROM ({}) t OFFSET 0) wanted").format(
        commas(searches), sql.SQL(", ".join(wanted)), _rows(binding, fields)
    )
    return _Query(binding.encode(query, array_types(binding, fields)), fields)
