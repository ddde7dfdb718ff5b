"""pgsub.error and pgsub.conflict: the current error of each worker, and the conflicts that workers have met.

Commands and workers meet in these tables. A worker records the conflict that blocks it, `resolve` or `skip` stores a
decision in that row, and the worker reads the decision when it next starts its stream.
"""

import time
from dataclasses import dataclass
from datetime import datetime
from enum import StrEnum, auto

from psycopg import sql

from pgsub.core.errors import Blocked, Error
from pgsub.core.lsn import Lsn
from pgsub.pg.protocol.pgoutput import Begin
from pgsub.pg.sessions import State

# An error about a table is stored under its relid. Any other is stored under one of these, which no table can have.
STREAM, SCHEMA, VALIDATION, CATALOG, REQUESTS, FOLLOWING, STANDSTILL, TRUNCATIONS, OPENING = range(9)


@dataclass(frozen=True)
class StoredError:
    relid: int
    needs_person: bool
    message: str
    detail: str
    hint: str
    at: datetime


def record_error(state: State, relid: int, error: Error, began: float) -> None:
    """Store an error, dated to when the failed attempt began, so that `wait` can tell whether a fix came later.

    `began` is a value of `time.monotonic`.
    """
    state.run(
        """INSERT INTO pgsub.error SELECT $1, $2, $3, $4, $5, $6, clock_timestamp() - $7 * interval '1 s'
           FROM pgsub.subscription WHERE name = $1
           ON CONFLICT (subscription, relid) DO UPDATE SET (needs_person, message, detail, hint, at)
               = (excluded.needs_person, excluded.message, excluded.detail, excluded.hint, excluded.at)""",
        relid,
        isinstance(error, Blocked),
        *(text.encode(state.session.codec, "replace").decode(state.session.codec) for text in error.args[:3]),
        time.monotonic() - began,
    )


def errors(state: State) -> list[StoredError]:
    query = "SELECT relid, needs_person, message, detail, hint, at FROM pgsub.error WHERE subscription = $1 ORDER BY 1"
    return state.records(StoredError, query)


class ConflictKind(StrEnum):
    DUPLICATE_KEY = auto()
    UPDATE_MISSING = auto()
    DELETE_MISSING = auto()
    REJECTED = auto()  # The target has refused the change for any other reason.


class Resolution(StrEnum):
    SOURCE = auto()
    TARGET = auto()
    SKIP = auto()


@dataclass(frozen=True)
class Conflict:
    """A conflict that blocks a worker. `blocks` is STREAM, or the relid of a tablesync worker's table."""

    table_name: str
    kind: str
    key: str | None
    xid: int
    final_lsn: Lsn
    resolution: str | None
    blocks: int


def blocking(state: State) -> list[Conflict]:
    return state.records(
        Conflict,
        """SELECT table_name, kind, key, xid, final_lsn, resolution, blocks FROM pgsub.conflict
           WHERE subscription = $1 AND blocks IS NOT NULL ORDER BY blocks""",
    )


def record_blocking(state: State, worker: int, label: str, kind: ConflictKind, key: str | None, begin: Begin) -> None:
    """Record the conflict that blocks a worker. If it is the same transaction again, the user's decision stays."""
    state.run(
        """INSERT INTO pgsub.conflict AS c (subscription, blocks, table_name, kind, key, xid, final_lsn)
           VALUES ($1, $2, $3, $4, $5, $6, $7)
           ON CONFLICT (subscription, blocks) WHERE blocks IS NOT NULL DO UPDATE
           SET (table_name, kind, key, xid, final_lsn, resolution) = (excluded.table_name, excluded.kind, excluded.key,
               excluded.xid, excluded.final_lsn, CASE WHEN c.final_lsn = excluded.final_lsn THEN c.resolution END)""",
        *(worker, label, str(kind), key, begin.xid, begin.final_lsn),
    )


def settled_conflict_insert(
    name: str, label: str, kind: ConflictKind, resolution: str, key: sql.Composable, key_params: int
) -> sql.Composable:
    """Compose the statement by which the apply pipeline records a conflict that a policy has settled.

    `key` is an expression over the first `key_params` parameters. The next two are the xid and the commit's LSN.
    """
    insert = f"""INSERT INTO pgsub.conflict (subscription, table_name, kind, resolution, key, xid, final_lsn)
                 VALUES ({{}}, {{}}, {{}}, {{}}, {{}}, ${key_params + 1}, ${key_params + 2})"""
    return sql.SQL(insert).format(name, label, str(kind), resolution, key)


def decide(state: State, conflict: Conflict, resolution: Resolution) -> None:
    state.run(
        "UPDATE pgsub.conflict SET resolution = $4 WHERE subscription = $1 AND blocks = $2 AND final_lsn = $3",
        *(conflict.blocks, conflict.final_lsn, str(resolution)),
    )


def unblock(state: State, workers: list[int]) -> None:
    """Close the conflicts that blocked these workers.

    If a policy has settled one, it has a second row already, so the blocking row is deleted.
    """
    state.run(
        """DELETE FROM pgsub.conflict c WHERE subscription = $1 AND blocks = ANY ($2::oid[]) AND EXISTS (
               SELECT FROM pgsub.conflict WHERE subscription = $1 AND number > c.number AND final_lsn = c.final_lsn
                 AND blocks IS NULL AND (table_name, kind) = (c.table_name, c.kind))""",
        workers,
    )
    state.run(
        """UPDATE pgsub.conflict SET blocks = NULL, resolution = coalesce(resolution, 'mended')
           WHERE subscription = $1 AND blocks = ANY ($2::oid[])""",
        workers,
    )


def conflict_counts(state: State) -> dict[str, int]:
    return dict(state.rows("SELECT kind, count(*) FROM pgsub.conflict WHERE subscription = $1 GROUP BY 1"))
