"""Reads a database's statements from the source's pg_stat_statements. They have no values."""

from collections.abc import Mapping
from contextlib import suppress

from psycopg import sql

from pgsub.core.errors import Error
from pgsub.move.queries import text
from pgsub.move.queries.verdicts import Obstacle
from pgsub.move.queries.workload import Sender, Workload
from pgsub.pg.sessions import Endpoints, Session
from pgsub.source import databases

_EXAMPLES = 1
_NOT_LOADED = "55000"
_SCHEMA = """SELECT nspname FROM pg_extension JOIN pg_namespace n ON n.oid = extnamespace
             WHERE extname = 'pg_stat_statements'"""
# The column with the time has another name from 13 on. A role that may not see a statement gets no queryid.
# A text comes as bytes, since one in SQL_ASCII need not be UTF-8.
_STATEMENTS = """
    SELECT json_build_array(datname, rolname, CASE WHEN queryid IS NOT NULL THEN encode(convert_to(query,
               CASE getdatabaseencoding() WHEN 'SQL_ASCII' THEN 'SQL_ASCII' ELSE 'UTF8' END), 'hex') END,
               calls, milliseconds)
    FROM {}.pg_stat_statements(true) s JOIN pg_database d ON d.oid = dbid JOIN pg_roles r ON r.oid = userid,
         to_jsonb(s) facts, float8(coalesce(facts ->> 'total_exec_time', facts ->> 'total_time')::numeric) milliseconds
    WHERE datname = ANY ($1) AND query IS NOT NULL ORDER BY milliseconds DESC"""


def read(endpoints: Endpoints, workloads: Mapping[str, Workload]) -> bool:
    """Returns whether the extension is there. It shows the whole server, in whichever database it is installed."""
    with endpoints.source("queries") as source:
        if _read_in(source, workloads):
            return True
        others = [name for name in databases.movable(source) if name != source.conn.info.dbname]
    for name in others:
        with suppress(Error), endpoints.of_database(name).source("queries") as source:  # The role may be kept out.
            if _read_in(source, workloads):
                return True
    return False


def _read_in(source: Session, workloads: Mapping[str, Workload]) -> bool:
    if not (schema := source.value(_SCHEMA)):
        return False
    try:
        query = sql.SQL(_STATEMENTS).format(sql.Identifier(schema))
        source.converted(lambda row: _add(workloads, *row[0]), query, list(workloads))
    except Error as error:
        if error.sqlstate != _NOT_LOADED:
            raise
        return False
    return True


def _add(
    workloads: Mapping[str, Workload], database: str, role: str, in_hex: str | None, calls: int, milliseconds: float
) -> None:
    workload = workloads[database]
    if in_hex is None:
        workload.passed_over[Obstacle.HIDDEN] += 1
        return
    query = bytes.fromhex(in_hex).decode(errors="replace")
    if text.is_pgsubs(query):
        return
    if statement := workload.add(Sender(role), text.shape(query), text.mended(query), _EXAMPLES):
        statement.calls += calls
        statement.milliseconds += milliseconds
