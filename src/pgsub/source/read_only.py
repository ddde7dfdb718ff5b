"""Closes a database that has moved whole, by making its transactions read-only.

This stops what no trigger sees: nextval, DDL where the role can have no event trigger, and from 16 on writes to large
objects. It also sends clients with target_session_attrs=read-write to their next host. A session reads the setting
only when it begins, so the sessions that are open must be ended, both when it is set and when it is reset.

The setting cannot be leased, so it is part of the decision. A sequence of the fence notes what it has replaced.
"""

from collections.abc import Sequence
from datetime import datetime

from psycopg import sql

from pgsub.pg.sessions import Session

_SETTING = "default_transaction_read_only"
_UNTOUCHED, _WAS_UNSET, _WAS_OFF = range(3)

_DATABASE = f"""
    SELECT datname AS name, (
        SELECT split_part(setting, '=', 2)::bool FROM pg_db_role_setting, unnest(setconfig) setting
        WHERE (setdatabase, setrole) = (d.oid, 0) AND setting ~ '^{_SETTING}=') AS is_on
    FROM pg_database d WHERE datname = current_database()"""
# A role sees the type and the start of only those sessions whose privileges it has. $2 says what becomes of the others.
_END_SESSIONS = """
    SELECT DISTINCT usename, CASE WHEN may_end THEN pg_terminate_backend(pid) IS NOT NULL END AS has_ended
    FROM pg_stat_activity JOIN pg_roles r ON r.oid = usesysid, LATERAL (
        SELECT current_setting('is_superuser')::bool OR NOT rolsuper AND (
            pg_has_role(r.oid, 'USAGE') OR pg_has_role('pg_signal_backend', 'USAGE'))) rights (may_end)
    WHERE CASE $3::oid[] WHEN '{}' THEN datname = current_database() ELSE datid = ANY ($3::oid[]) END
      AND application_name !~ '^pgsub '
      AND coalesce(backend_type = 'client backend' AND backend_start < $1, $2)
      AND pid NOT IN (SELECT pid FROM pg_stat_replication)"""


def can_set(session: Session) -> bool:
    return bool(
        session.value("SELECT pg_has_role(datdba, 'USAGE') FROM pg_database WHERE datname = current_database()")
    )


def is_set(session: Session) -> bool:
    """Whether a new session is read-only, by the database's setting or else by the server's."""
    ((_, is_on),) = session.rows(_DATABASE)
    default = f"SELECT reset_val::bool FROM pg_settings WHERE name = '{_SETTING}'"
    return bool(session.value(default) if is_on is None else is_on)


def setting(session: Session, note: str) -> sql.Composable:
    """Compose the statements that make the database read-only. `note` names the sequence."""
    ((database, is_on),) = session.rows(_DATABASE)
    former = {True: _UNTOUCHED, None: _WAS_UNSET, False: _WAS_OFF}[is_on]
    statements = f"SELECT pg_catalog.setval('{note}', {former}); ALTER DATABASE {{}} SET {_SETTING} = on"
    return sql.SQL(statements).format(sql.Identifier(database))


def resetting(session: Session, note: str) -> list[sql.Composable]:
    """Compose the statement that undoes `setting`, if that has changed anything."""
    former = session.value(f"SELECT last_value FROM {note}")
    if former == _UNTOUCHED:
        return []
    action = f"RESET {_SETTING}" if former == _WAS_UNSET else f"SET {_SETTING} = off"
    return [sql.SQL(f"ALTER DATABASE {{}} {action}").format(sql.Identifier(session.conn.info.dbname))]


class EarlierSessions:
    """The clients' sessions that have begun before a moment, by default now, and so have the former setting."""

    def __init__(self, session: Session, databases: Sequence[int] = (), before: datetime | None = None) -> None:
        """One look at the server serves all `databases`, which are OIDs. The default is the session's own."""
        self._session = session
        self._databases = list(databases)
        self._before: datetime = before or session.value("SELECT clock_timestamp()")

    def end(self) -> list[str]:
        """Returns the roles whose sessions this role may not end."""
        found = self._session.rows(_END_SESSIONS, self._before, True, self._databases)
        return sorted(role for role, has_ended in found if not has_ended)

    def end_stragglers(self) -> None:
        """A session that was still starting could not be seen the first time."""
        self._session.rows(_END_SESSIONS, self._before, False, self._databases)
