"""pgsub.chunk: the pieces of each copy that is under way, and which of them have committed.

A chunk is marked as finished in the transaction that writes its rows, so a crash keeps both or neither. What a chunk
covers is stored as JSON, which `copy/chunks.py` writes and reads.
"""

from pgsub.core.errors import Transient
from pgsub.pg.sessions import State


def insert(state: State, relid: int, tasks: list[str]) -> None:
    """Store a table's chunks, numbered from zero."""
    query = """INSERT INTO pgsub.chunk (subscription, relid, number, task)
               SELECT $1, $2, n - 1, task FROM pg_catalog.unnest($3::json[]) WITH ORDINALITY each (task, n)"""
    state.run(query, relid, tasks)


def read(state: State, relid: int) -> list[tuple[str, bool]]:
    """Return each chunk's JSON in order, and whether the chunk has committed."""
    query = """SELECT task::text, copied_rows IS NOT NULL AS done FROM pgsub.chunk
               WHERE subscription = $1 AND relid = $2 ORDER BY number"""
    return state.rows(query, relid)


def partly_copied(state: State) -> list[int]:
    """Return the relids of the tables that have a committed chunk."""
    return state.column("SELECT relid FROM pgsub.chunk WHERE subscription = $1 AND copied_rows IS NOT NULL")


def finish(state: State, relid: int, attempt: int, number: int, rows: int, size: int) -> None:
    """Mark a chunk as copied, in the transaction that has written its rows.

    A worker that takes the table over first raises `attempt`. The row lock makes it wait until this transaction has
    ended, and if it came first, this transaction fails.
    """
    query = """UPDATE pgsub.chunk SET copied_rows = $5, copied_bytes = $6
               WHERE subscription = $1 AND relid = $2 AND number = $4 AND copied_rows IS NULL
                 AND EXISTS (SELECT FROM pgsub.rel WHERE subscription = $1 AND relid = $2 AND attempt = $3 FOR SHARE)"""
    if not state.run(query, relid, attempt, number, rows, size):
        raise Transient("another worker has taken the table over")


def totals(state: State, relid: int) -> tuple[int, int]:
    """Return the rows and the bytes of a table's committed chunks."""
    query = """SELECT coalesce(sum(copied_rows), 0)::int8 AS rows, coalesce(sum(copied_bytes), 0)::int8 AS bytes
               FROM pgsub.chunk WHERE subscription = $1 AND relid = $2"""
    rows, size = state.rows(query, relid)[0]
    return rows, size
