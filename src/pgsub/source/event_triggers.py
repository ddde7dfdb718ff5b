"""Runs pgsub's own DDL in a database whose users have event triggers.

Those triggers fire for pgsub's DDL as for anyone's, and may need the database's search path. A session in replica mode
must not fire them, since a row that a trigger writes would exist on one side only. So such a session disables even the
ENABLE ALWAYS ones, and enables them again in the same transaction. No other session sees them disabled.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from psycopg import sql

from pgsub.pg.sessions import Query, Session, set_config

_FIRING = """
    SELECT evtname AS name, evtenabled AS enabled, replica AND pg_has_role(evtowner, 'USAGE') AS is_silenced,
           current_setting('search_path') AS pinned,
           (SELECT concat_ws(', ', 'pg_catalog', nullif(reset_val, ''), 'pg_temp') FROM pg_settings
            WHERE name = 'search_path') AS path
    FROM pg_event_trigger, (SELECT $1 OR current_setting('session_replication_role') = 'replica') session (replica)
    WHERE evtenabled IN ('A', CASE WHEN replica THEN 'R' ELSE 'O' END::"char") AND evtevent <> 'login'
      AND evtname !~ '^pgsub_(fence|ddl)_' ORDER BY 1"""


def _before_and_after(
    session: Session, *, replica: bool = False, with_path: bool = True
) -> tuple[list[sql.Composable], list[sql.Composable]]:
    """The statements to run before and after DDL, in its transaction. `replica` says that it will enter that mode.

    The DDL must mean the same under any search path that begins with pg_catalog.
    """
    before: list[sql.Composable] = []
    after: list[sql.Composable] = []
    triggers = session.rows(_FIRING, replica)
    for trigger in (each for each in triggers if each.is_silenced):
        alter = sql.SQL("ALTER EVENT TRIGGER {} ").format(sql.Identifier(trigger.name))
        before.append(alter + sql.SQL("DISABLE"))
        after.append(alter + sql.SQL("ENABLE ALWAYS" if trigger.enabled == "A" else "ENABLE REPLICA"))
    if with_path and (firing := next((each for each in triggers if not each.is_silenced), None)):
        before.append(set_config({"search_path": firing.path}, local=True))
        after.append(set_config({"search_path": firing.pinned}, local=True))
    return before, after


def around(session: Session, statement: Query, *, replica: bool = False) -> sql.Composable:
    """Return a DDL statement together with those that must surround it, to be sent as one message."""
    before, after = _before_and_after(session, replica=replica)
    itself = sql.SQL(statement) if isinstance(statement, str) else statement
    return sql.SQL("\n;").join([*before, itself, *after])


@contextmanager
def allowing_for(session: Session) -> Iterator[None]:
    """Surround DDL that sets its own search path, inside a transaction. After an error the caller must roll back."""
    before, after = _before_and_after(session, with_path=False)
    for statement in before:
        session.run(statement)
    yield
    for statement in after:
        session.run(statement)


def run_ddl(session: Session, statement: Query) -> None:
    session.run(around(session, statement))
