"""Connections to the source and the target.

Every session pins the settings that affect how values are written and read as text, so that a value arrives as it was
sent. psycopg's errors are translated here, by `errors.from_database`, which keeps row values out of their text.
"""

import json
import re
import select
import socket
import threading
import traceback
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any, Literal, Self, TypeVar, cast

import psycopg
from psycopg import pq, sql
from psycopg.abc import Buffer
from psycopg.adapt import Dumper, Loader
from psycopg.conninfo import make_conninfo
from psycopg.rows import class_row, namedtuple_row

from pgsub.core.errors import Error, Refused, Transient, Usage, from_database, hide_passwords, one_line
from pgsub.core.findings import Finding
from pgsub.core.lsn import Lsn
from pgsub.pg import conninfos, versions
from pgsub.pg.protocol import loop

Side = Literal["source", "target"]
Query = str | sql.Composable
T = TypeVar("T")

_KEEPALIVES = {"keepalives_idle": "10", "keepalives_interval": "5", "keepalives_count": "3"}
# Keepalives are sent only while no data is on its way. This limit covers the rest, and a peer that stops reading too.
SILENCE_MS = "25000"
_DEFAULTS = {"connect_timeout": "10", "tcp_user_timeout": SILENCE_MS, **_KEEPALIVES}
_PINNED = {
    "search_path": "pg_catalog, pg_temp",  # No user's object can then stand in for a name in pgsub's SQL.
    "DateStyle": "ISO",
    "IntervalStyle": "postgres",
    "TimeZone": "GMT",  # Some builds of old versions have no zone files, and know only this name for UTC.
    "extra_float_digits": "3",
    "bytea_output": "hex",
    "lc_monetary": "C",
    "array_nulls": "on",
    "xmloption": "content",
    "standard_conforming_strings": "on",
    "quote_all_identifiers": "off",
    "row_security": "off",
    "client_min_messages": "warning",
    "default_transaction_isolation": "read committed",
    "default_transaction_read_only": "off",
    "statement_timeout": "0",
    "lock_timeout": "0",
    "idle_in_transaction_session_timeout": "0",
    # The server uses keepalives too, so that a client host that vanishes frees its locks and its slot.
    **{f"tcp_{name}": value for name, value in _KEEPALIVES.items()},
}
_UNKNOWN_TO_PYTHON = ("EUC_TW", "MULE_INTERNAL")
_POOLER_PROBES = 8
_ITEMS_AT_A_TIME = 1000
_PINNED_SINCE = {
    11: {"jit": "off"},
    12: {"tcp_user_timeout": SILENCE_MS},
    13: {"TimeZone": "UTC"},
    14: {"idle_session_timeout": "0"},
    17: {"transaction_timeout": "0"},
}


class Undo(Exception):
    """Leaves a block of `Session.atomic`, and rolls it back."""


class Session:
    """One connection in autocommit. Parameters are $1, $2 and so on, so a percent sign in a name is harmless."""

    endpoints: "Endpoints"
    state_schema = "pgsub"  # A command that only reads an old format gets a converted copy in pg_temp.

    def __init__(self, conninfo: str, side: Side, application: str, **options: str) -> None:
        self.side = side
        given = {**conninfos.with_defaults(conninfo, side, _DEFAULTS), "client_encoding": "UTF8", **options}
        self.conninfo = make_conninfo(**{**given, "application_name": application})
        try:
            self.conn = psycopg.connect(
                self.conninfo, autocommit=True, prepare_threshold=None, cursor_factory=psycopg.RawCursor
            )
        except psycopg.Error as error:
            # psycopg's frame refers to the error, and that cycle would keep the variables of every caller in memory.
            traceback.clear_frames(error.__traceback__)
            first, *rest = str(error).split("\n")
            host_errors = [line.removeprefix("- ") for line in rest if line.startswith("- host")]
            reason = hide_passwords(one_line("; ".join(host_errors) or first).replace("connection failed: ", ""))
            kind = Usage if isinstance(error, psycopg.ProgrammingError) else Transient
            raise kind(f"cannot connect to the {side}: {reason}") from None
        self.pgconn = self.conn.pgconn
        self.backend = self.pgconn.backend_pid
        self.version = self.conn.info.server_version
        self.major = self.version // 10000
        self.server_encoding = self.conn.info.parameter_status("server_encoding") or ""
        self.encoding: str = given["client_encoding"]
        self.codec = "utf-8" if self.encoding in ("UTF8", "SQL_ASCII") else self.conn.info.encoding
        self.conn.adapters.register_loader("pg_lsn", _LsnLoader)
        self.conn.adapters.register_dumper(Lsn, _LsnDumper)
        if self.encoding == "SQL_ASCII":
            for name in ("text", "name", '"char"', "varchar"):
                self.conn.adapters.register_loader(name, _Utf8Loader)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.conn.close()

    def hang_up(self) -> None:
        """Fail whatever another thread waits for on this session, even if its server or the network is stalled."""
        with suppress(OSError, Error), self.errors(), socket.socket(fileno=socket.dup(self.pgconn.socket)) as end:
            end.shutdown(socket.SHUT_RDWR)

    @property
    def state(self) -> "State":
        return State(self, self.endpoints.name)

    @contextmanager
    def serving_name(self, name: str) -> Iterator[None]:
        """Inside the block, `state` is that of another subscription."""
        own = self.endpoints
        self.endpoints = replace(own, name=name)
        try:
            yield
        finally:
            self.endpoints = own

    def other_side(self) -> "Session":
        """Open a new connection to the source, from a session on the target."""
        return self.endpoints.source("setup")

    def conninfo_of_scratch(self, database: str) -> str:
        """For a database that no password file has a line for."""
        return make_conninfo(self.conninfo, dbname=database, password=self.conn.info.password or None)

    @property
    def lost(self) -> bool:
        return self.conn.closed

    def is_shutting_down(self) -> bool:
        """Ask through a new connection whether the server is shutting down, for a caller that cannot use this one."""
        try:
            psycopg.connect(self.conninfo, replication="off").close()
        except psycopg.OperationalError:
            return pq.PGconn.ping(self.conninfo.encode()) == pq.Ping.REJECT
        return False

    def is_computing(self) -> bool:
        """Asks by a new connection whether this one's backend is at work, rather than waiting or gone."""
        query = """SELECT FROM pg_catalog.pg_stat_activity WHERE pid = %s AND usename = session_user
                   AND coalesce(wait_event_type IN ('IO', 'LWLock'), true)"""
        with self.errors(), psycopg.connect(self.conninfo, replication="off") as other:
            return bool(other.execute(query, [self.backend]).fetchall())

    def pin(self, **settings: str) -> Self:
        """Set the session's pinned settings, and these besides."""
        self._refuse_transaction_pooler()
        pinned = dict(_PINNED)
        for major, newer in _PINNED_SINCE.items():
            if self.major >= major:
                pinned |= newer
        self.run(set_config(pinned | settings, local=False))
        return self

    def _refuse_transaction_pooler(self) -> None:
        """Raise if this connection shares its backend with other clients.

        This must come before any SET, which a pooler in transaction mode would pass on to those clients.
        """
        ask = "SELECT pg_catalog.pg_backend_pid()"
        if (backend := self.value(ask)) == self.backend:  # A pooler would have announced a pid of its own.
            return
        self.backend = backend
        with self.errors():
            try:
                with psycopg.connect(self.conninfo, autocommit=True, prepare_threshold=None) as other:
                    # Ask many times, so that a busy pool does not pass by chance. Ask this connection twice in a row,
                    # so that a pool that rotates its backends does not pass either.
                    turns = [other, self.conn, self.conn] * _POOLER_PROBES
                    seen = {(conn, conn.execute(ask).fetchall()[0][0]) for conn in turns}
                backend_changed = len(seen) > 2 or (self.conn, backend) not in seen
                shared = backend_changed or (other, backend) in seen
            except psycopg.errors.ProtocolViolation:  # A pooler in statement mode allows no transaction at all.
                shared = True
        if shared:
            self.close()
            raise Refused(
                f"the {self.side} is behind a pooler in transaction mode",
                "pgsub's locks and settings need a session of their own.",
                "Connect to the server itself, or through a pool in session mode.",
            )

    def set(self, **settings: str) -> None:
        self.run(set_config(settings, local=False))

    def set_local(self, **settings: str) -> None:
        self.run(set_config(settings, local=True))

    def encode(self, query: Query) -> bytes:
        return versions.filled(query if isinstance(query, str) else query.as_string(), self.major).encode(self.codec)

    def run(self, query: Query, *params: object) -> int:
        """Returns the number of rows affected."""
        with self.errors():
            return self.conn.execute(self.encode(query), params or None).rowcount

    def rows(self, query: Query, *params: object) -> list[Any]:
        """Returns named tuples."""
        with self.errors():
            return self.conn.cursor(row_factory=namedtuple_row).execute(self.encode(query), params or None).fetchall()

    def records(self, kind: type[T], query: Query, *params: object) -> list[T]:
        with self.errors():
            return self.conn.cursor(row_factory=class_row(kind)).execute(self.encode(query), params or None).fetchall()

    def column(self, query: Query, *params: object) -> list[Any]:
        with self.errors():
            return [row[0] for row in self.conn.execute(self.encode(query), params or None)]

    def converted(self, convert: Callable[[Any], T], query: Query, *params: object) -> list[T]:
        """Convert each row as it arrives, so that a large result is never whole. `convert` cannot use the session."""
        with self.errors():
            size = 100 if psycopg.capabilities.has_stream_chunked() else 1
            cursor = self.conn.cursor(row_factory=namedtuple_row)
            rows = cursor.stream(self.encode(query), params or None, size=size)
            with closing(cast(Generator[Any, None, None], rows)):  # which holds the connection's lock
                return list(map(convert, rows))

    def value(self, query: Query, *params: object) -> Any:
        """Returns the first column of the first row, or None."""
        return next(iter(self.column(query, *params)), None)

    @contextmanager
    def errors(self) -> Iterator[None]:
        try:
            yield
        except psycopg.Error as error:
            raise from_database(error, self.side) from None

    @contextmanager
    def atomic(self, *, durable: bool = False, keep: bool = True) -> Iterator[None]:
        """A transaction, or a savepoint if one is open. It is undone if the block raises, or unless `keep` is true.

        `durable` makes the commit, and so every earlier one, wait for the disk. The exception `Undo` ends here.
        """
        is_nested = self._is_in_transaction
        begin, end = ("SAVEPOINT pgsub", "RELEASE pgsub") if is_nested else ("BEGIN", "COMMIT")
        self.run(f"{begin}; SET LOCAL synchronous_commit = on" if durable else begin)
        try:
            with self.errors():
                yield
            if not keep:
                raise Undo
        except BaseException as error:
            self.rollback("ROLLBACK TO pgsub; RELEASE pgsub" if is_nested else "ROLLBACK")
            if not isinstance(error, Undo):
                raise
        else:
            self.run(end)

    @contextmanager
    def snapshot(self) -> Iterator[str]:
        """A transaction that only reads, and the name under which others can import its snapshot."""
        self.run("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; SET LOCAL idle_in_transaction_session_timeout = 0")
        try:
            yield self.value("SELECT pg_catalog.pg_export_snapshot()")
        finally:
            self.rollback()

    @property
    def _is_in_transaction(self) -> bool:
        is_open = (pq.TransactionStatus.INTRANS, pq.TransactionStatus.INERROR)
        return not self.lost and self.pgconn.transaction_status in is_open

    def rollback(self, statement: str = "ROLLBACK") -> None:
        if self._is_in_transaction:
            with suppress(Error):
                self.run(statement)

    # The remaining methods use libpq directly, for pipelines, COPY and the replication stream.

    def poll(self, events: int, seconds: float | None = None) -> bool:
        poller = select.poll()
        poller.register(self.pgconn.socket, events)
        return bool(poller.poll(None if seconds is None else seconds * 1000))

    def flush(self) -> None:
        while self.pgconn.flush():
            self.poll(select.POLLIN | select.POLLOUT)
            self.pgconn.consume_input()

    def result(self) -> pq.abc.PGresult | None:
        while self.pgconn.is_busy():
            self.poll(select.POLLIN)
            self.pgconn.consume_input()
        return self.pgconn.get_result()

    def error_of(self, result: pq.abc.PGresult) -> Error:
        return from_database(psycopg.errors.error_from_result(result, encoding=self.codec), self.side)

    def finish(self) -> int:
        """Read the rest of a command's results. Returns its row count, or raises its error."""
        count = 0
        failure = None
        while result := self.result():
            if result.status == pq.ExecStatus.FATAL_ERROR:
                failure = failure or self.error_of(result)
                if not failure.sqlstate or failure.sqlstate.startswith("57P"):
                    break  # The server has hung up.
            count = result.command_tuples or count
        if failure:
            raise failure
        return count

    def start_copy(self, query: Query) -> None:
        """Send a command that enters one of the COPY modes."""
        with self.errors():
            self.pgconn.send_query(self.encode(query))
            self.flush()
            result = self.result()
            if result and result.status == pq.ExecStatus.FATAL_ERROR:
                with suppress(psycopg.Error, Error):
                    self.finish()
                raise self.error_of(result)

    def put_copy(self, data: bytes) -> None:
        with self.errors():
            while loop.push(self.pgconn, data):
                data = b""
                self.poll(select.POLLIN | select.POLLOUT)
                self.pgconn.consume_input()

    def end_copy(self, failure: bytes | None = None) -> int:
        with self.errors():
            while not self.pgconn.put_copy_end(failure):
                self.flush()
            self.flush()
            return self.finish()


@dataclass(frozen=True)
class State:
    """One subscription's rows in a database's schema pgsub. In each query, $1 is the subscription's name."""

    session: Session
    name: str

    def named(self, name: str) -> "State":
        return State(self.session, name)

    def _placed(self, query: str) -> str:
        return query.replace("pgsub.", f"{self.session.state_schema}.")

    def run(self, query: str, *params: object) -> int:
        return self.session.run(self._placed(query), self.name, *params)

    def run_in_parts(self, query: str, items: Iterable[object]) -> None:
        """Run the query for some of the items at a time, in their order. $2 has them as a JSON array."""
        remaining = iter(items)
        while part := list(islice(remaining, _ITEMS_AT_A_TIME)):
            self.run(query, json.dumps(part, ensure_ascii=False))

    def rows(self, query: str, *params: object) -> list[Any]:
        return self.session.rows(self._placed(query), self.name, *params)

    def converted(self, convert: Callable[[Any], T], query: str, *params: object) -> list[T]:
        return self.session.converted(convert, self._placed(query), self.name, *params)

    def records(self, kind: type[T], query: str, *params: object) -> list[T]:
        return self.session.records(kind, self._placed(query), self.name, *params)

    def column(self, query: str, *params: object) -> list[Any]:
        return self.session.column(self._placed(query), self.name, *params)

    def value(self, query: str, *params: object) -> Any:
        return self.session.value(self._placed(query), self.name, *params)


class Reconnecting:
    """A connection that is made when it is first wanted, and again after it has been lost."""

    def __init__(self, connect: Callable[[], Session]) -> None:
        self._connect = connect
        self._session: Session | None = None

    def __call__(self) -> Session:
        if not self._session or self._session.lost:
            self._session = self._connect()
        return self._session

    def hang_up(self) -> None:
        if self._session:
            self._session.hang_up()

    def close(self) -> None:
        if self._session:
            self._session.close()


@contextmanager
def time_limit(seconds: float, hang_up: Callable[[], None]) -> Iterator[None]:
    """Hang up from another thread if the block takes longer."""
    timer = threading.Timer(seconds, hang_up)
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


@dataclass(frozen=True)
class Endpoints:
    """The two databases and the subscription's name: all that a process needs to find the rest."""

    source_conninfo: str = field(repr=False)
    target_conninfo: str = field(repr=False)
    name: str
    database: str = ""  # Its name, if it is one of a whole server's.
    only_reads: bool = False  # The command is to change nothing, so it leaves a state of an old format as it is.
    tenants: Sequence[str] = ()  # The command's --tenant, by which it finds a fence without the state.

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[a-z0-9_]{1,30}", self.name):
            raise Usage("a subscription's name has 1 to 30 lower-case letters, digits and underscores")
        conninfos.parse(self.source_conninfo, "source")
        conninfos.parse(self.target_conninfo, "target")

    @property
    def reversed(self) -> "Endpoints":
        return replace(self, source_conninfo=self.target_conninfo, target_conninfo=self.source_conninfo)

    def reversed_as(self, name: str) -> "Endpoints":
        """A reverse subscription may have another name than its move."""
        return replace(self.reversed, name=name)

    def of_database(self, database: str) -> "Endpoints":
        """The same two servers, and the database of this name on each."""
        source = conninfos.parse(self.source_conninfo, "source") | {"dbname": database}
        target = conninfos.parse(self.target_conninfo, "target") | {"dbname": database}
        return Endpoints(make_conninfo(**source), make_conninfo(**target), self.name, database, self.only_reads)

    def about(self, text: str) -> str:
        return f"in database {self.database}: {text}" if self.database else text

    def placed(self, finding: Finding) -> Finding:
        return replace(finding, database=self.database)

    @contextmanager
    def naming_errors(self) -> Iterator[None]:
        try:
            yield
        except Error as error:
            raise (error.within(f"in database {self.database}") if self.database else error) from None

    @property
    def title(self) -> str:
        """What the titles of its workers' processes begin with."""
        return f"pgsub: {self.name} {self.database}".rstrip()

    def application(self, role: str) -> str:
        return f"pgsub {self.name} {role}"

    def source(self, role: str, **options: str) -> Session:
        """A connection that gives up rather than queue for a lock, and never waits for a synchronous standby.

        The server ends its transaction if this process stands still, so that no lock of pgsub's is held for ever.
        A replication connection locks no table, and stays idle for as long as others use its snapshot.
        """
        session = Session(self.source_conninfo, "source", self.application(role), **options)
        session.endpoints = self
        idle = "0" if "replication" in options else SILENCE_MS
        return session.pin(lock_timeout="2s", synchronous_commit="local", idle_in_transaction_session_timeout=idle)

    def target(self, role: str, **options: str) -> Session:
        session = Session(self.target_conninfo, "target", self.application(role), **options)
        session.endpoints = self
        return session.pin()


def wire_encoding(source: str, target: str) -> str:
    """The encoding in which rows travel: unconverted wherever that is possible."""
    is_unconverted = source == target or "SQL_ASCII" in (source, target)
    return source if is_unconverted and source not in _UNKNOWN_TO_PYTHON else "UTF8"


def set_config(settings: dict[str, str], local: bool) -> sql.Composable:
    calls = (sql.SQL("pg_catalog.set_config({}, {}, {})").format(*setting, local) for setting in settings.items())
    return sql.SQL("SELECT {}").format(commas(calls))


def assignments(columns: Iterable[str], first: int) -> str:
    """The list after an UPDATE's SET, with parameters that are numbered from `first`."""
    return ", ".join(f"{column} = ${number}" for number, column in enumerate(columns, first))


def commas(parts: Iterable[sql.Composable]) -> sql.Composable:
    return sql.SQL(", ").join(parts)


def identifiers(names: Sequence[str]) -> sql.Composable:
    return commas(map(sql.Identifier, names))


class _LsnLoader(Loader):
    def load(self, data: Buffer) -> Lsn:
        return Lsn.parse(bytes(data).decode())


class _LsnDumper(Dumper):
    oid = psycopg.postgres.types["pg_lsn"].oid

    def dump(self, obj: Lsn) -> bytes:
        return str(obj).encode()


class _Utf8Loader(Loader):
    def load(self, data: Buffer) -> str:
        return bytes(data).decode(errors="replace")
