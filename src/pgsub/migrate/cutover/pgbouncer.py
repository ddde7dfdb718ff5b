"""Talks to PgBouncer's admin console, and tells where its pools lead.

The console speaks only the simple protocol and knows no SQL, so it cannot be a `Session`.
"""

import ipaddress
import select
import socket
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass

import psycopg
from psycopg import pq, sql
from psycopg.conninfo import make_conninfo

from pgsub import conninfos
from pgsub.db import Session
from pgsub.errors import Refused, Transient, hide_passwords, one_line

_ANSWER_SECONDS = 10.0
_THIS_MACHINE = "this machine"
_DEFAULTS = {"connect_timeout": "10"}

Place = frozenset[tuple[str, int, str]]  # The addresses, ports and names under which one database is known.


@dataclass(frozen=True)
class Pool:
    name: str
    database: str
    place: Place
    shown: str  # where it leads, for a message
    paused: bool


def _addresses(host: str | None) -> set[str]:
    """A host's name with all that it resolves to, since two parties may spell one host differently."""
    if not host or host.startswith(("/", "@")):
        return {_THIS_MACHINE}
    found = {host.lower()}
    with suppress(OSError, UnicodeError):
        for *_, address in socket.getaddrinfo(host, None):
            found.add(_THIS_MACHINE if ipaddress.ip_address(address[0]).is_loopback else str(address[0]))
    return found


def place_of(session: Session) -> Place:
    """The address that pgsub has used, and the one at which the server has seen it arrive."""
    info = session.conn.info
    ends = [(info.host, info.port)]
    ends += session.rows("SELECT host(inet_server_addr()) AS host, current_setting('port')::int AS port")
    return frozenset((address, port, info.dbname) for host, port in ends for address in _addresses(host))


class Console:
    def __init__(self, conninfo: str) -> None:
        given = conninfos.with_defaults(conninfo, "PgBouncer console", _DEFAULTS)
        self._conninfo = make_conninfo(**{"dbname": "pgbouncer", **given})
        self.label = f"PgBouncer at {given.get('host', 'localhost')}:{given.get('port', 5432)}"

    def pools(self, check: Callable[[], None] = lambda: None) -> list[Pool]:
        with self._connected() as conn:
            rows = self._answer(conn, "SHOW DATABASES", check)
            own_machine = _addresses(conn.info.host)
        pools = []
        for row in (row for row in rows if row["name"] != "pgbouncer"):
            addresses = {each for host in row["host"].split(",") for each in _addresses(host.strip())}
            addresses = own_machine if _THIS_MACHINE in addresses else addresses
            place = frozenset((address, int(row["port"]), row["database"]) for address in addresses)
            shown = f"{row['host'] or 'a local socket'}:{row['port']}/{row['database']}"
            pools.append(Pool(row["name"], row["database"], place, shown, row["paused"] == "1"))
        return pools

    def held_by_sessions(self) -> set[str]:
        """The pools in session mode that have a client. PAUSE would wait until it disconnects."""
        rows = self.ask("SHOW POOLS")
        return {row["database"] for row in rows if row["pool_mode"] == "session" and row["sv_active"] != "0"}

    def ask(self, command: str, check: Callable[[], None] = lambda: None) -> list[dict[str, str]]:
        with self._connected() as conn:
            return self._answer(conn, command, check)

    def resume(self, pool: str) -> None:
        self.ask(f"RESUME {sql.Identifier(pool).as_string()}")

    @contextmanager
    def _connected(self) -> Iterator[psycopg.Connection[object]]:
        try:
            with psycopg.connect(self._conninfo, autocommit=True, prepare_threshold=None) as conn:
                try:
                    yield conn
                finally:
                    conn.close()
        except psycopg.Error as error:
            raise Transient(
                f"cannot reach the console of {self.label}: {hide_passwords(one_line(str(error)))}"
            ) from None

    def _answer(
        self, conn: psycopg.Connection[object], command: str, check: Callable[[], None]
    ) -> list[dict[str, str]]:
        deadline = time.monotonic() + _ANSWER_SECONDS

        def in_time() -> None:
            check()
            if time.monotonic() > deadline:
                raise Transient(f"{self.label} does not answer")

        conn.pgconn.send_query(command.encode())
        return self._result(conn, command, in_time)

    def _result(
        self, conn: psycopg.Connection[object], command: str, check: Callable[[], None]
    ) -> list[dict[str, str]]:
        pgconn = conn.pgconn
        poller = select.poll()
        poller.register(pgconn.socket, select.POLLIN)
        while pgconn.flush() or pgconn.is_busy():
            check()
            poller.poll(10)
            pgconn.consume_input()
        result = pgconn.get_result()
        assert result
        if result.status == pq.ExecStatus.FATAL_ERROR:
            reason = (result.error_field(pq.DiagnosticField.MESSAGE_PRIMARY) or b"").decode(errors="replace")
            hint = "Give --pgbouncer the database pgbouncer on PgBouncer's port, with one of its admin_users."
            raise Refused(f"{self.label} refuses {command}: {reason}", hint=hint)
        names = [(result.fname(column) or b"").decode() for column in range(result.nfields)]
        return [
            {name: (result.get_value(row, column) or b"").decode(errors="replace") for column, name in enumerate(names)}
            for row in range(result.ntuples)
        ]


def pause_all(pools: Sequence[tuple[Console, str]], check: Callable[[], None]) -> None:
    """Pause the pools at the same time, and wait until none has an open transaction. `check` raises to give up."""
    with ExitStack() as stack:
        asked = []
        for console, pool in pools:
            conn = stack.enter_context(console._connected())
            command = f"PAUSE {sql.Identifier(pool).as_string()}"
            conn.pgconn.send_query(command.encode())
            asked.append((console, conn, command))
        for console, conn, command in asked:
            console._result(conn, command, check)
