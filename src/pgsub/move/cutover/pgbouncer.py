"""Talks to PgBouncer's admin console, and tells where its pools lead.

The console speaks only the simple protocol and knows no SQL, so it cannot be a `Session`. Three things about PgBouncer
shape this module:

- With auth_dbname, a login to the console waits for a paused pool. So connections are opened early, and kept.
- With so_reuseport, a connection reaches any one of several processes. So each is found, and given every command.
- The pool of a `*` entry is listed only while it is in use, and stays paused when it is not. So pools go by name.
"""

import ipaddress
import select
import socket
import time
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeVar

import psycopg
from psycopg import pq, sql
from psycopg.conninfo import make_conninfo

from pgsub.core.errors import Refused, Transient, hide_passwords, one_line
from pgsub.core.polling import attempts
from pgsub.pg import conninfos
from pgsub.pg.sessions import Session

T = TypeVar("T")
Check = Callable[[], None]  # is called again and again during a wait, and raises to give up
Row = dict[str, str]
Place = frozenset[tuple[str, int, str]]  # The addresses, ports and names under which one database is known.

_ANSWER_SECONDS = 10.0
_THIS_MACHINE = "this machine"
_DEFAULTS = {"connect_timeout": "10"}
# The search for processes ends after so many connections in a row, for each that it knows, have found no other. It
# then misses one less than once in 100,000 times.
_PROBES_PER_PROCESS = 18
_LOOKS = 5  # An unused pool of `*` leaves the list again within a third of a second.


def never() -> None:
    """The check of a wait that nothing cuts short."""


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


def _about(command: str, pool: str) -> str:
    return f"{command} {sql.Identifier(pool).as_string()}"


class _Connection:
    def __init__(self, conninfo: str, label: str) -> None:
        self._conn = psycopg.connect(conninfo, autocommit=True, prepare_threshold=None)
        self._label = label
        self._command = ""
        self.host = self._conn.info.host

    @property
    def is_busy(self) -> bool:
        return self._conn.pgconn.transaction_status == pq.TransactionStatus.ACTIVE

    def close(self) -> None:
        self._conn.close()

    def ask(self, command: str, check: Check) -> list[Row]:
        deadline = time.monotonic() + _ANSWER_SECONDS

        def in_time() -> None:
            check()
            if time.monotonic() > deadline:
                raise Transient(f"{self._label} does not answer")

        if self.is_busy:  # an earlier wait has been given up
            with suppress(Refused):
                self.receive(in_time)
        self.send(command)
        return self.receive(in_time)

    def send(self, command: str) -> None:
        self._command = command
        self._conn.pgconn.send_query(command.encode())

    def _next_result(self, check: Check) -> pq.abc.PGresult | None:
        pgconn = self._conn.pgconn
        while pgconn.flush() or pgconn.is_busy():
            check()
            poller = select.poll()
            poller.register(pgconn.socket, select.POLLIN)
            poller.poll(10)
            pgconn.consume_input()
        return pgconn.get_result()

    def receive(self, check: Check) -> list[Row]:
        results = list(iter(lambda: self._next_result(check), None))
        if self._conn.closed:
            raise psycopg.OperationalError("the connection has been closed")
        rows = []
        for result in results:
            if result.status == pq.ExecStatus.FATAL_ERROR:
                reason = (result.error_field(pq.DiagnosticField.MESSAGE_PRIMARY) or b"").decode(errors="replace")
                hint = "Give --pgbouncer the database pgbouncer on PgBouncer's port, with one of its admin_users."
                raise Refused(f"{self._label} refuses {self._command}: {reason}", hint=hint)
            names = [(result.fname(column) or b"").decode() for column in range(result.nfields)]
            for row in range(result.ntuples):
                values = ((result.get_value(row, n) or b"").decode(errors="replace") for n in range(len(names)))
                rows.append(dict(zip(names, values, strict=True)))
        return rows


class Console:
    """Every PgBouncer process behind one address."""

    def __init__(self, conninfo: str) -> None:
        given = conninfos.with_defaults(conninfo, "PgBouncer console", _DEFAULTS)
        self.conninfo = make_conninfo(**{"dbname": "pgbouncer", **given})
        self.label = f"PgBouncer at {given.get('host', 'localhost')}:{given.get('port', 5432)}"
        self.settings: dict[str, str] = {}
        self._processes: list[list[_Connection]] = []  # The first of each one's connections never waits for a pool.
        self._pausing = 0

    def open(self, pausing: int = 0) -> None:
        """Connect anew, with enough connections to pause so many pools at the same time."""
        self.close()
        self._pausing = pausing
        try:
            self._connect(never)
        except psycopg.Error as error:
            raise self._unreachable(error) from None

    def close(self) -> None:
        for connections in self._processes:
            for connection in connections:
                connection.close()
        self._processes = []

    def _unreachable(self, error: psycopg.Error) -> Transient:
        self.close()
        hint = ""
        if isinstance(error, psycopg.errors.ConnectionTimeout):
            hint = "With auth_dbname a login waits for that pool, which may be paused. Connect as a user of auth_file."
        return Transient(f"cannot reach the console of {self.label}: {hide_passwords(one_line(str(error)))}", hint=hint)

    def _connect(self, check: Check) -> None:
        first = _Connection(self.conninfo, self.label)
        self._processes = [[first]]
        self.settings = {row["key"]: row["value"] for row in first.ask("SHOW CONFIG", check)}
        is_shared = self._shares_port and not self._is_on_a_socket

        def clients(connection: _Connection) -> set[tuple[str, ...]]:
            """Two connections that see the same client are in one process."""
            rows = connection.ask("SHOW CLIENTS", check) if is_shared else []
            return {(row["addr"], row["port"], row["connect_time"]) for row in rows if row["database"] == "pgbouncer"}

        known = [clients(first)]
        probes_left = _PROBES_PER_PROCESS if is_shared else 0
        deadline = time.monotonic() + 6 * _ANSWER_SECONDS
        while probes_left > 0 or any(len(each) <= self._pausing for each in self._processes):
            if time.monotonic() > deadline:
                raise psycopg.OperationalError("not all of its processes take connections")
            connection = _Connection(self.conninfo, self.label)
            seen = clients(connection)
            number = next((n for n, theirs in enumerate(known) if seen & theirs or not is_shared), None)
            probes_left -= 1
            if number is None:
                known.append(seen)
                self._processes.append([connection])
                probes_left = _PROBES_PER_PROCESS * len(known)
            elif len(self._processes[number]) <= self._pausing:
                self._processes[number].append(connection)
            else:
                connection.close()

    @property
    def _shares_port(self) -> bool:
        return self.settings.get("so_reuseport") == "1" and bool(self.settings.get("listen_addr"))

    @property
    def _is_on_a_socket(self) -> bool:
        return self._processes[0][0].host.startswith(("/", "@"))

    @property
    def shared_port(self) -> str | None:
        """For a process that is reached by its own socket, the address at which any others of its port are found."""
        if not (self._shares_port and self._is_on_a_socket):
            return None
        host = self.settings["listen_addr"].split(",")[0].strip()
        return make_conninfo(self.conninfo, host="localhost" if host in ("*", "0.0.0.0", "::") else host)

    def _despite_restarts(self, action: Callable[[], T], check: Check) -> T:
        for _ in attempts(_ANSWER_SECONDS, longest_pause=0.05):
            try:
                if not self._processes:
                    self._connect(check)
                return action()
            except psycopg.Error as error:
                unreachable = self._unreachable(error)
            check()
        raise unreachable

    def ask(self, command: str, check: Check = never) -> list[Row]:
        """Returns the rows of all processes."""
        return self._despite_restarts(
            lambda: [row for connection, *_ in self._processes for row in connection.ask(command, check)], check
        )

    def pools(self, names: Collection[str], check: Check = never) -> list[Pool]:
        """Each process's pools: those that it lists, and those that `*` gives it for these names."""
        return self._despite_restarts(
            lambda: [pool for connection, *_ in self._processes for pool in _pools(connection, names, check)], check
        )

    def held_by_sessions(self) -> set[str]:
        """The pools in session mode that have a client. PAUSE would wait until it disconnects."""
        rows = self.ask("SHOW POOLS")
        return {row["database"] for row in rows if row["pool_mode"] == "session" and row["sv_active"] != "0"}

    def start_pausing(self, names: Sequence[str], check: Check) -> None:
        def send() -> None:
            for _, *spare in self._processes:
                for connection, name in zip(spare, names, strict=False):
                    connection.send(_about("PAUSE", name))

        if len(names) > self._pausing or any(len(each) <= len(names) for each in self._processes):
            self.close()
            self._pausing = len(names)
        self._despite_restarts(send, check)

    def await_paused(self, check: Check) -> bool:
        """Wait until no pool that is being paused has an open transaction. Returns False after a restart."""
        try:
            for connection in (each for _, *spare in self._processes for each in spare if each.is_busy):
                connection.receive(check)
        except psycopg.Error:
            self.close()
            return False
        return True

    def resume(self, names: Collection[str]) -> None:
        # PgBouncer aborts if a PAUSE is still waiting when the last paused pool on its list is resumed.
        for connections in self._processes:
            for connection in [each for each in connections[1:] if each.is_busy]:
                connection.close()
                connections.remove(connection)

        def in_each_process() -> None:
            for connection, *_ in self._processes:
                for name in names:
                    try:
                        connection.ask(_about("RESUME", name), never)
                    except Refused:  # as it is for a pool that is not paused
                        if any(pool.paused and pool.name == name for pool in _pools(connection, [name], never)):
                            raise

        self._despite_restarts(in_each_process, never)


def _pools(connection: _Connection, names: Collection[str], check: Check) -> list[Pool]:
    rows = {row["name"]: row for row in connection.ask("SHOW DATABASES", check)}
    wanted = set(names)
    for _ in range(_LOOKS):
        for name in wanted - rows.keys():
            try:
                connection.ask(_about("RECONNECT", name), check)  # which lists it, and finds no connection to close
            except Refused:
                wanted.remove(name)
        if wanted <= rows.keys():
            break
        rows |= {row["name"]: row for row in connection.ask("SHOW DATABASES", check)}
    rows.pop("pgbouncer", None)
    resolved = {host: _of_hosts(host, connection.host) for host in {row["host"] for row in rows.values()}}
    return [
        Pool(
            name,
            row["database"],
            frozenset((address, int(row["port"]), row["database"]) for address in resolved[row["host"]]),
            f"{row['host'] or 'a local socket'}:{row['port']}/{row['database']}",
            row["paused"] == "1",
        )
        for name, row in rows.items()
    ]


def _of_hosts(hosts: str, pooler: str) -> set[str]:
    """The addresses of a pool's hosts. What is local to PgBouncer is on PgBouncer's machine."""
    addresses = {each for host in hosts.split(",") for each in _addresses(host.strip())}
    return _addresses(pooler) if _THIS_MACHINE in addresses else addresses
