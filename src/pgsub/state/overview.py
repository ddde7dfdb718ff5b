"""What `status`, `wait`, `verify` and `cutover` ask about a subscription's progress. Everything here only reads."""

from dataclasses import dataclass

from pgsub.core.lsn import Lsn
from pgsub.pg.sessions import State


@dataclass(frozen=True)
class TableProgress:
    relid: int
    table_name: str
    state: str
    lsn: Lsn | None
    size: int  # on the source
    rows: int  # committed by the copy
    bytes: int
    done: float  # the share of its chunks that have committed
    reason: str | None  # why --follow-ddl has last had it copied again
    written_by_others: int


def tables(state: State) -> list[TableProgress]:
    return state.records(
        TableProgress,
        """SELECT relid, table_name, v.state, r.lsn, size, copied_rows + coalesce(c.rows, 0)::int8 AS rows,
                  copied_bytes + coalesce(c.bytes, 0)::int8 AS bytes, coalesce(c.done, 0) AS done, reason,
                  coalesce(o.rows, 0) AS written_by_others
           FROM pgsub.rel r JOIN pgsub.subscription_rel v USING (subscription, table_name)
           LEFT JOIN pgsub.other_write o USING (subscription, relid)
           LEFT JOIN pgsub.recopy USING (subscription, relid) LEFT JOIN (
               SELECT subscription, relid, sum(copied_rows) AS rows, sum(copied_bytes) AS bytes,
                      count(copied_rows)::float8 / count(*) AS done FROM pgsub.chunk GROUP BY 1, 2
           ) c USING (subscription, relid) WHERE subscription = $1 ORDER BY table_name""",
    )


def table_name(state: State, relid: int) -> str | None:
    query = "SELECT table_name FROM pgsub.rel WHERE subscription = $1 AND relid = $2"
    table: str | None = state.value(query, relid)
    return table


def first_unready_table(state: State) -> str | None:
    query = "SELECT min(table_name) FROM pgsub.rel WHERE subscription = $1 AND state <> 'r'"
    table: str | None = state.value(query)
    return table


def target_oids(state: State) -> list[int]:
    """The OIDs of the tables that get the subscription's rows, looked up by their stored names."""
    return state.column(
        """SELECT c.oid FROM pgsub.rel JOIN pg_namespace n ON nspname = target_schema
           JOIN pg_class c ON (relnamespace, relname) = (n.oid, target_table::name) WHERE subscription = $1""",
    )
