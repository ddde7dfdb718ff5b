"""Composes the statements that would delete the moved rows from the database that they have left. pgsub runs none."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from itertools import count

from psycopg import sql

from pgsub.model.objects import SourceTable
from pgsub.pg.sessions import Session
from pgsub.source import foreign_keys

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
    statements = list(_guards(source, left))
    while free := [relid for relid in left if left.keys().isdisjoint(referrers[relid])]:
        statements += [f"{_delete(left.pop(relid))};" for relid in free]
    if left:
        *first, last = map(_delete, left.values())
        statements.append(f"WITH {', '.join(f'd{n} AS ({each})' for n, each in enumerate(first, 1))} {last};")
    return ["BEGIN;", sql.SQL("SET LOCAL pgsub.pass = {};").format(password).as_string(), *statements, "COMMIT;"]


def _guards(source: Session, tables: Mapping[int, SourceTable]) -> Iterator[str]:
    """Statements that fail if a key's ON DELETE action would reach a row that stays, such as another tenant's."""
    for key in foreign_keys.read(source):
        if key.acts_on_delete and tables.keys() & key.to_relids:
            message = sql.quote(f"the foreign key {key.name} would change rows of {key.label} that have not moved")
            body = (
                f"BEGIN IF EXISTS (SELECT {key.across(tables, outward=False)}) "
                f"THEN RAISE foreign_key_violation USING MESSAGE = {message}; END IF; END"
            )
            tag = next(tag for n in count() if (tag := f"${'_' * n}$") not in body)
            yield f"DO {tag} {body} {tag};"


def _delete(table: SourceTable) -> str:
    return f"DELETE FROM ONLY {table.label} WHERE {table.row_filter}"
