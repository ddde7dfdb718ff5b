"""Composes the statements that would delete the moved rows from the database that they have left. pgsub runs none."""

from collections import defaultdict
from collections.abc import Iterable

from psycopg import sql

from pgsub.model.objects import SourceTable
from pgsub.pg.sessions import Session

_REFERENCES = "SELECT DISTINCT conrelid, confrelid FROM pg_constraint WHERE contype = 'f'"


def deletions(source: Session, tables: Iterable[SourceTable], password: str) -> list[str]:
    """One transaction that gets past the fence, for those tables that have a filter. Referring tables come first.

    Keys are checked at the end of a statement. So tables that refer to each other in a circle go in one.
    """
    if not (left := {table.relid: table for table in tables if table.row_filter and table.kind == "r"}):
        return []
    leaves = defaultdict(set)
    for table in left.values():
        for relid in (table.relid, *table.ancestors):
            leaves[relid].add(table.relid)
    referrers = defaultdict[int, set[int]](set)
    for referring, referred in source.rows(_REFERENCES):
        for relid in leaves[referred]:
            referrers[relid] |= leaves[referring] - {relid}
    statements = []
    while free := [relid for relid in left if left.keys().isdisjoint(referrers[relid])]:
        statements += [f"{_delete(left.pop(relid))};" for relid in free]
    if left:
        *first, last = map(_delete, left.values())
        statements.append(f"WITH {', '.join(f'd{n} AS ({each})' for n, each in enumerate(first, 1))} {last};")
    return ["BEGIN;", sql.SQL("SET LOCAL pgsub.pass = {};").format(password).as_string(), *statements, "COMMIT;"]


def _delete(table: SourceTable) -> str:
    return f"DELETE FROM ONLY {table.label} WHERE {table.row_filter}"
