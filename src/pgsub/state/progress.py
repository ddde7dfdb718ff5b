"""How far each stream has been applied: pgsub.progress for the main slot, pgsub.rel for a tablesync worker's.

A position is stored in the transaction that writes the changes before it, so a crash keeps both or neither. Each
position comes with a trace, an array that `apply/history.py` explains.
"""

from collections.abc import Sequence
from datetime import datetime

from pgsub.core.lsn import Lsn
from pgsub.pg.sessions import State

# The apply pipeline sends one of these two just before each COMMIT.
# Parameters: the subscription, the position, the source's time there or NULL, the position again if the batch has
# changed anything or else NULL, and the trace.
STORE_STREAM = b"""UPDATE pgsub.progress SET lsn = $2, as_of = coalesce($3, as_of), changed = coalesce($4, changed),
                        trace = $5 WHERE subscription = $1"""
# Parameters: the subscription, the position, the tables' relids, and the trace. No table's position moves backward.
STORE_TABLES = b"""WITH moved AS (UPDATE pgsub.rel SET lsn = $2
                                   WHERE subscription = $1 AND relid = ANY ($3) AND lsn <= $2 RETURNING relid)
                    INSERT INTO pgsub.rel_trace SELECT $1, relid, $4::pg_catalog.int8[] FROM moved
                    ON CONFLICT (subscription, relid) DO UPDATE SET trace = excluded.trace"""


def stream_trace(state: State) -> list[int] | None:
    trace: list[int] | None = state.value("SELECT trace FROM pgsub.progress WHERE subscription = $1")
    return trace


def forget_trace(state: State) -> None:
    state.run("UPDATE pgsub.progress SET trace = NULL WHERE subscription = $1")


def table_traces(state: State, relids: Sequence[int]) -> list[tuple[int, list[int]]]:
    """Return the relid and the trace of each of these tables that is in FINISHEDCOPY or SYNCDONE."""
    query = """SELECT relid, trace FROM pgsub.rel_trace JOIN pgsub.rel USING (subscription, relid)
               WHERE subscription = $1 AND relid = ANY ($2::oid[]) AND state IN ('f', 's')"""
    return state.rows(query, list(relids))


def position_and_source_start(state: State) -> tuple[Lsn | None, datetime | None]:
    """Return the stored position, and the start time of the source server whose history was last verified."""
    query = "SELECT lsn, source_started FROM (SELECT) one LEFT JOIN pgsub.progress ON subscription = $1"
    position, source_started = state.rows(query)[0]
    return position, source_started


def store_source_start(state: State, started: datetime) -> None:
    state.run("UPDATE pgsub.progress SET source_started = $2 WHERE subscription = $1", started)


def timeline(state: State) -> int | None:
    """Return the source's timeline. It is unknown before the first start, and while the source is a standby."""
    stored: int | None = state.value("SELECT timeline FROM pgsub.progress WHERE subscription = $1")
    return stored


def timeline_and_last_change(state: State) -> tuple[int | None, Lsn | None]:
    """Return the timeline, and the furthest position up to which any worker has written rows."""
    query = """SELECT timeline, greatest(changed, (SELECT lsn FROM pgsub.rel WHERE subscription = $1
                   ORDER BY lsn DESC NULLS LAST LIMIT 1)) AS changed
               FROM pgsub.progress WHERE subscription = $1"""
    stored, changed = state.rows(query)[0]
    return stored, changed


def store_timeline(state: State, timeline: int | None, position: Lsn, trace: str | None) -> None:
    """Store a timeline together with the position on it. `trace` is an array literal."""
    query = "UPDATE pgsub.progress SET timeline = $2, lsn = $3, trace = $4 WHERE subscription = $1"
    state.run(query, timeline, position, trace)
