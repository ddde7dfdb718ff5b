"""Waits for the transactions that may have got past the fence before it was raised.

Each wait is for those that are open when it begins, so a busy database does not prolong it.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from pgsub.core.polling import attempts
from pgsub.pg.sessions import Session
from pgsub.pg.versions import MATERIALIZED

_POLL_SECONDS = 0.005

# A statement that has passed its trigger holds this lock, and has no xid until it writes its first row.
_STATEMENTS = """
    SELECT DISTINCT virtualtransaction AS transaction, pid, database FROM pg_locks
    WHERE database = (SELECT oid FROM pg_database WHERE datname = current_database())
      AND mode IN ('RowExclusiveLock', 'AccessExclusiveLock') AND granted
      AND relation IN (SELECT tgrelid FROM pg_trigger WHERE tgname ~ '^pgsub_fence_')"""
# An xid stays the same when its transaction is prepared. Autovacuum has no user, and writes nothing that moves.
_TRANSACTIONS = f"""
    WITH locks AS {MATERIALIZED} (
        SELECT transactionid, pid FROM pg_locks
        WHERE locktype = 'transactionid' AND mode = 'ExclusiveLock' AND granted),
    activity AS {MATERIALIZED} (SELECT pid, datid FROM pg_stat_activity WHERE usesysid IS NOT NULL)
    SELECT transactionid::text AS transaction, pid, database FROM locks, LATERAL (
        SELECT datid FROM activity WHERE activity.pid = locks.pid
        UNION ALL SELECT d.oid FROM pg_prepared_xacts p JOIN pg_database d ON datname = p.database
        WHERE transaction = transactionid) owner (database)
    WHERE database = ANY ($1::oid[])"""

# This is called again and again with a database's OID and a description of a transaction in it. It raises to give up.
Waiting = Callable[[int, str], None]


def await_statements(source: Session, waiting: Waiting) -> None:
    """Wait for the transactions that are writing to this database's fenced tables."""
    _wait_until_gone(partial(source.rows, _STATEMENTS), waiting)


def await_transactions(source: Session, databases: Sequence[int], waiting: Waiting) -> None:
    """Wait for every transaction of these databases that has written anything: a row, a catalog or a large object.

    Databases go by their OIDs, since a name may read otherwise in another database's encoding.
    """
    _wait_until_gone(partial(source.rows, _TRANSACTIONS, list(databases)), waiting)


def _wait_until_gone(read: Callable[[], list[Any]], waiting: Waiting) -> None:
    awaited = None
    for _ in attempts(longest_pause=_POLL_SECONDS):
        if not (left := [each for each in read() if awaited is None or each.transaction in awaited]):
            return
        awaited = {each.transaction for each in left}
        _, pid, database = left[0]
        waiting(database, f"the transaction of pid {pid}" if pid else "a prepared transaction")
