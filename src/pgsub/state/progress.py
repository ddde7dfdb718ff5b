"""How far each stream has been applied: pgsub.progress for the main slot, pgsub.rel for a tablesync worker's.

A position is stored in the transaction that writes the changes before it, so a crash keeps both or neither. Each
position comes with a trace, an array that `apply/history.py` explains.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime

from pgsub.core.lsn import Lsn
from pgsub.pg.sessions import State, assignments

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


@dataclass(frozen=True)
class StreamProgress:
    lsn: Lsn | None  # None until the main slot exists
    as_of: datetime | None  # the source's clock at that position
    trace: list[int] | None
    timeline: int | None  # unknown before the first start, and while the source is a standby
    source_started: datetime | None  # the start time of the source server whose history was last verified


def read(state: State) -> StreamProgress:
    query = """SELECT lsn, as_of, trace, timeline, source_started
               FROM (SELECT) one LEFT JOIN pgsub.progress ON subscription = $1"""
    return state.records(StreamProgress, query)[0]


def update(state: State, /, **columns: object) -> None:
    state.run(f"UPDATE pgsub.progress SET {assignments(columns, 2)} WHERE subscription = $1", *columns.values())


def table_traces(state: State, relids: Sequence[int]) -> list[tuple[int, list[int]]]:
    """Return the relid and the trace of each of these tables that is in FINISHEDCOPY or SYNCDONE."""
    query = """SELECT relid, trace FROM pgsub.rel_trace JOIN pgsub.rel USING (subscription, relid)
               WHERE subscription = $1 AND relid = ANY ($2::oid[]) AND state IN ('f', 's')"""
    return state.rows(query, list(relids))


def timeline_and_last_change(state: State) -> tuple[int | None, Lsn | None]:
    """Return the timeline, and the furthest position up to which any worker has written rows."""
    query = """SELECT timeline, greatest(changed, (SELECT lsn FROM pgsub.rel WHERE subscription = $1
                   ORDER BY lsn DESC NULLS LAST LIMIT 1),
                   (SELECT lsn FROM pgsub.share WHERE subscription = $1 ORDER BY lsn DESC LIMIT 1)) AS changed
               FROM pgsub.progress WHERE subscription = $1"""
    stored, changed = state.rows(query)[0]
    return stored, changed
