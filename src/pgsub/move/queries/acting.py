"""Gives a statement its role's settings and rights, and no more, in a read-only transaction that is rolled back.

Even planning runs the role's code, such as an immutable function, and that code could undo a SET ROLE. It cannot do so
inside a SECURITY DEFINER function. So every step goes through a temporary one that the role owns, unless the role has
all of pgsub's rights anyway. Between the steps pgsub names nothing that a search path could redirect.

Before 15, code can make its transaction writable, and then alter that function. So a step that has written is the last.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import psycopg
from psycopg import pq, sql

from pgsub.core.errors import LOCK_NOT_AVAILABLE, Blocked, Error
from pgsub.move.queries.verdicts import Obstacle
from pgsub.move.queries.workload import Sender
from pgsub.pg.sessions import Reconnecting, Session, set_config
from pgsub.pg.versions import since
from pgsub.schema.archive.defaults import ANSWERS, Defaults, Setting
from pgsub.source.event_triggers import run_ddl

TIMED_OUT = "57014"
_INTERRUPTED = (TIMED_OUT, LOCK_NOT_AVAILABLE, "40", "53")
_SECONDS_TO_CANCEL = 5
_MAY_SET = since(16, "'SET'", "'MEMBER'")
_ROLE = f"""SELECT r.oid, pg_has_role(r.oid, current_user, 'USAGE') AS is_trusted
            FROM pg_roles r, pg_roles login WHERE r.rolname = $1 AND login.rolname = $2
              AND pg_has_role(r.oid, {_MAY_SET}) AND pg_has_role(login.oid, r.oid, 'MEMBER')"""
_BARRIER = """
    CREATE OR REPLACE FUNCTION {name}(statement text, has_result bool, OUT result text)
    LANGUAGE plpgsql SECURITY DEFINER AS $$ BEGIN
        IF has_result THEN EXECUTE statement INTO result; ELSE EXECUTE statement; END IF;
    END $$;
    ALTER FUNCTION {name} OWNER TO {role}"""
# Of a role's settings, pgsub keeps its own timeouts, transaction and encoding, and those that only a superuser may set.
_TO_SET = """
    SELECT wanted.name, value FROM unnest($1::text[], $2::text[]) wanted (name, value)
    LEFT JOIN pg_settings known ON lower(known.name) = lower(wanted.name)
    WHERE coalesce(context = 'user', strpos(wanted.name, '.') > 0)
      AND wanted.name !~* '_timeout$|^(default_)?transaction_|^client_|^application_name$|^temp_|^debug_|^pgsub\\.'
      AND value IS DISTINCT FROM current_setting(wanted.name, true)"""


class Hindered(Exception):
    """A statement cannot be tried, which says nothing about the statement."""

    def __init__(self, obstacle: Obstacle, sqlstate: str = "") -> None:
        self.obstacle = obstacle
        self.sqlstate = sqlstate


class Refusal(Exception):
    """The server has refused a statement. Its own `words` may quote a value, and `safely` does not."""

    def __init__(self, error: psycopg.Error) -> None:
        self.sqlstate = error.sqlstate or ""
        self.is_raised_by_code = error.diag.source_function in ("exec_stmt_raise", "exec_stmt_assert")
        self.is_from_parsing = False  # and so from before any row was read
        self.words = error.diag.message_primary or ""
        condition = " ".join(re.findall("[A-Z][a-z]*", type(error).__name__)).lower()
        self.safely = f"{condition} (SQLSTATE {self.sqlstate}; --show-values prints the message)"


@dataclass(frozen=True)
class _Role:
    become: str  # the SQL that takes on its rights and settings
    barrier: str | None  # the function that each step goes through


class Actor:
    """One transaction as a role."""

    def __init__(self, session: Session, barrier: str | None) -> None:
        self.session = session
        self._barrier = barrier

    def run(self, statement: str) -> None:
        self._step(statement, has_result=False)

    def value(self, query: str) -> str:
        """The one value of a query, as text."""
        return self._step(query, has_result=True)

    def _step(self, statement: str, has_result: bool) -> str:
        encoded = statement.encode(self.session.codec, "replace")
        result = self._behind_the_barrier(encoded, has_result) if self._barrier else self._sent(encoded)
        found = result.get_value(0, 0) if has_result else None
        return (found or b"").decode(self.session.codec, "replace")

    def _behind_the_barrier(self, statement: bytes, has_result: bool) -> pq.abc.PGresult:
        if b";" in statement and not has_result:
            # A function's EXECUTE would take a second statement, and the extended protocol refuses one. It does not
            # look into PREPARE or DO, so none of the role's code runs here.
            self._checked(self.session.pgconn.prepare(b"", statement))
        call = f"SELECT {self._barrier}($1, {has_result}), pg_catalog.txid_current_if_assigned()"
        result = self._sent(call.encode(), statement)
        if result.get_value(0, 1) is not None:
            raise Hindered(Obstacle.HAS_EFFECT)
        return result

    def _sent(self, command: bytes, *parameters: bytes) -> pq.abc.PGresult:
        self.session.pgconn.send_query_params(command, parameters)
        try:
            self.session.flush()
            results = list(iter(self.session.result, None))
        except KeyboardInterrupt:  # The server would go on until the timeout.
            with suppress(psycopg.Error):
                self.session.conn.cancel_safe(timeout=_SECONDS_TO_CANCEL)
            self.session.close()
            raise
        return self._checked(results[0])

    def columns(self, cursor: str) -> list[tuple[str, int]]:
        """The name and the type's OID of each column of an open cursor."""
        found = self._checked(self.session.pgconn.describe_portal(cursor.encode()))
        names = ((found.fname(n) or b"").decode(self.session.codec, "replace") for n in range(found.nfields))
        return [(name, found.ftype(n)) for n, name in enumerate(names)]

    def _checked(self, result: pq.abc.PGresult) -> pq.abc.PGresult:
        if result.status != pq.ExecStatus.FATAL_ERROR:
            return result
        error = psycopg.errors.error_from_result(result, encoding=self.session.codec)
        if not error.sqlstate or self.session.lost:
            raise error
        if error.sqlstate.startswith(_INTERRUPTED):
            raise Hindered(Obstacle.BUSY, error.sqlstate)
        raise Refusal(error)


class Stage:
    """One side's connection for the application's statements. It tries one at a time."""

    def __init__(
        self, connect: Callable[[], Session], defaults: Defaults, own_role: str, timeout: float, yielded: set[int]
    ) -> None:
        """`own_role` is pgsub's on the source. Where the target has no such role, pgsub's role there stands in."""
        self._connect = connect
        self._session = Reconnecting(self._connected)
        self._defaults = defaults
        self._own_role = own_role
        self._timeout = timeout
        self._yielded = yielded
        self._roles: dict[Sender, _Role | None] = {}

    def _connected(self) -> Session:
        session = self._connect()
        milliseconds = max(1, round(self._timeout * 1000))
        session.set(statement_timeout=str(milliseconds), lock_timeout=str(min(milliseconds, 1000)))
        if session.conn.info.parameter_status("is_superuser") == "on":
            session.set(**{"pg_stat_statements.track": "none"})  # The trials must not push the real entries out.
        self._roles = {}
        return session

    def close(self) -> None:
        self._session.close()

    @contextmanager
    def acting(
        self, sender: Sender, snapshot: str | None = None, settings: Mapping[str, str] | None = None
    ) -> Iterator[Actor]:
        session = self._session()
        try:
            if sender not in self._roles:
                self._roles[sender] = self._role(session, sender)
            if not (role := self._roles[sender]):
                raise Hindered(Obstacle.OTHER_ROLE)
            begin = ["BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY"]
            begin += [sql.SQL("SET TRANSACTION SNAPSHOT {}").format(snapshot).as_string()] if snapshot else []
            begin += [role.become, set_config(dict(settings), local=True).as_string() if settings else ""]
            session.run("; ".join(begin))
            with session.errors():
                yield Actor(session, role.barrier)
        except Error:
            if session.backend in self._yielded:
                session.close()
                raise Hindered(Obstacle.BUSY) from None
            raise
        finally:
            session.rollback("ROLLBACK; DEALLOCATE ALL")

    def _role(self, session: Session, sender: Sender) -> _Role | None:
        login = sender.login or self._own_role
        if login == self._own_role and not session.rows(_ROLE, login, login):
            login = self._defaults.user
        name = sender.role or self._defaults.value(Setting(login, "role")) or login
        name = login if name == "none" else name
        for oid, is_trusted in session.rows(_ROLE, name, login):
            become = sql.SQL("SET LOCAL ROLE {}; {}").format(
                sql.Identifier(name), self._settings(session, login, sender)
            )
            barrier = None if is_trusted else f"pg_temp.pgsub_act_as_{oid}"
            with suppress(Blocked):  # The role may lack TEMPORARY, or have a setting that this version refuses.
                with session.atomic(keep=False):
                    session.run(become)
                if barrier and not session.value("SELECT pg_is_in_recovery()"):
                    run_ddl(session, sql.SQL(_BARRIER).format(name=sql.SQL(barrier), role=sql.Identifier(name)))
                elif barrier:
                    return None
                return _Role(become.as_string(), barrier)
        return None

    def _settings(self, session: Session, login: str, sender: Sender) -> sql.Composable:
        """A value of None stands for the server's own."""
        defaults = self._defaults
        stored = (each.name for each in (*defaults.in_database, *defaults.everywhere) if each.role in ("", login))
        wanted = {name: defaults.value(Setting(login, name)) for name in (*ANSWERS, *stored)}
        wanted |= {} if sender.search_path is None else {"search_path": sender.search_path}
        return set_config(dict(session.rows(_TO_SET, list(wanted), list(wanted.values()))), local=True)
