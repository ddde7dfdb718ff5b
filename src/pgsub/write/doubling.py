"""Keeps a copy from doubling rows that the target's table has already.

Where a key covers the rows, a duplicate stops the copy. Where none does, nothing tells an earlier copy's rows from any
others. So such a table has to be empty, unless its rows are known to come from other tables that are written to it.
"""

from psycopg import sql

from pgsub.core.codes import Code
from pgsub.core.findings import Finding, blocker
from pgsub.pg.sessions import Session
from pgsub.state import left_behind
from pgsub.state.store import Rel, Subscription
from pgsub.target.catalog import TargetTable
from pgsub.write import sharing


def has_key(rel: Rel, table: TargetTable) -> bool:
    """Return whether a unique index would stop a second copy of a row.

    An index does not count if one of its columns may be NULL, or is filled by the target.
    """
    sent = [column for column in rel.source.published_columns if column.name in table.columns]
    filled = {column.name for column in sent if column.not_null or table.columns[column.name].not_null}
    return any(filled.issuperset(key) for key in table.unique_keys)


def any_row(rel: Rel, table: TargetTable) -> sql.Composable:
    """Compose a query that returns a row if the target has any within the table's bounds.

    Those may call the code of the table's owner, so the query needs the table's write context.
    """
    return sql.SQL("SELECT FROM {} WHERE {} LIMIT 1").format(table.only, sql.SQL(rel.bounds or "true"))


def removal(rel: Rel, table: TargetTable) -> str:
    within = f" WHERE {rel.bounds}" if rel.bounds else ""
    return f"DELETE FROM {'' if table.partitioned else 'ONLY '}{table.label}{within};"


def obstacle(target: Session, subscription: Subscription, rel: Rel, table: TargetTable) -> Finding | None:
    """Return why the copy must not start, if it must not, for a target table that has rows and no key."""
    message = f"{table.label} on the target is not empty, and no key keeps the copy from doubling its rows"
    if not (left_behind.is_installed(target) and sharing.filled_by_others(target, rel)):
        hint = "To keep rows that are not the source's, move them aside until the table is ready."
        return blocker(Code.TARGET_ROWS, message, hint, target=removal(rel, table))
    if left_behind.contains(target, subscription.source, rel.label, table.oid):
        earlier = f"It has rows from an earlier copy of {rel.label}, among those of other tables."
        return blocker(
            Code.TARGET_ROWS, message, f"{earlier} Remove those tables too, empty it, and add them all again."
        )
    return None


def note_empty(target: Session, subscription: Subscription, rel: Rel, table: TargetTable) -> None:
    """Record that no rows of an earlier copy are left in the part of the target's table that this table fills."""
    if rel.bounds:
        left_behind.forget(target, subscription.source, rel.label, table.oid)
    else:
        left_behind.forget_all(target, table.oid)
