"""Reads a database's schema through pg_dump.

Both sides are read by one pg_dump, under the same settings and with every name quoted. So equal objects have equal
text, whichever words a version reserves.
"""

import os
import ssl
import subprocess
import tempfile
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO

from psycopg import pq
from psycopg.conninfo import make_conninfo

from pgsub.core.errors import LOCK_NOT_AVAILABLE, Refused, Transient, one_line
from pgsub.model.reading import OWN_SCHEMAS, USER_SCHEMA
from pgsub.pg import programs
from pgsub.pg.sessions import Endpoints, Session
from pgsub.schema.archive import loading
from pgsub.schema.archive.toc import ANNOTATIONS, TABLES, Archive, TocEntry, cut
from pgsub.source import identities
from pgsub.source.guard import yielding_to_ddl
from pgsub.target import settings

_OPTIONS = (
    *("--schema-only", "--format=custom", "--compress=0", "--encoding=UTF8", "--quote-all-identifiers"),
    *("--no-privileges", "--no-subscriptions", "--no-password", "--lock-wait-timeout=2000"),
    *(f"--exclude-schema={pattern}" for pattern in OWN_SCHEMAS),
)
_SERVER_OPTIONS = (
    "--globals-only",
    "--no-role-passwords",
    "--quote-all-identifiers",
    "--encoding=UTF8",
    "--no-password",
)
_TRANSIENT_WORDS = ("LOCK TABLE", "connection", "cache lookup failed", "could not open relation", "deadlock")
_PATIENCE_SECONDS = 0.3  # a dump costs little to repeat, and it comes in the middle of deployments
_MOST_EXCLUDED = 500  # pg_dump looks each one up by a query of its own

# pg_dump locks every table that it reads, and fails on one that the role may not read.
_TABLES = f"""
    SELECT c.oid, format('"%s"."%s"', replace(nspname, '"', '""'), replace(relname, '"', '""')) AS pattern,
           has_schema_privilege(n.oid, 'USAGE') AND has_table_privilege(c.oid, 'SELECT') AS readable
    FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace WHERE relkind IN ('r', 'p') AND {USER_SCHEMA}"""
_PARTS = """
    SELECT classid, array_agg(objid) AS parts, array_agg(refobjid) AS tables
    FROM pg_depend JOIN pg_class t ON t.oid = refobjid
    WHERE refclassid = t.tableoid AND deptype IN ('a', 'i') AND t.relkind IN ('r', 'p', 'f') AND objid >= 16384
    GROUP BY 1"""
_OWN_OBJECTS = """
    SELECT tableoid, oid FROM pg_trigger WHERE tgname ~ '^pgsub_fence_'
    UNION ALL SELECT tableoid, oid FROM pg_event_trigger WHERE evtname ~ '^pgsub_(fence|ddl)_'
    UNION ALL SELECT tableoid, oid FROM pg_publication WHERE pubname ~ '^pgsub_(ddl_.*|.*_[0-9a-f]{8})$'"""
# Before version 15 the bootstrap superuser owned the schema public, which says nothing of its owner on the target.
_PUBLIC_AS_GIVEN = """SELECT tableoid, oid FROM pg_namespace WHERE (oid, nspowner) = (2200, 10)
                        AND current_setting('server_version_num')::int < 150000"""


def versions(source: Session, target: Session) -> Sequence[int]:
    """The versions of pg_dump that can read both sides, oldest first. The oldest writes the most portable SQL."""
    newer = max(source.major, target.major)
    return range(newer, newer + 10)


@dataclass(frozen=True)
class Dumper:
    endpoints: Endpoints
    program: Path
    currency: str
    _loading: threading.Lock = field(default_factory=threading.Lock)  # One side at a time needs less memory.

    @classmethod
    def between(cls, endpoints: Endpoints, source: Session, target: Session) -> "Dumper":
        folder = programs.find(["pg_dump"], versions(source, target))
        return cls(endpoints, folder / "pg_dump", settings.of(target).currency)

    def read(self, session: Session, unwanted: Collection[int] = ()) -> Archive:
        """Dump the session's database. Tables that are unwanted, or that the role cannot read, may be missing."""
        tables = session.rows(_TABLES)
        excluded = [table.pattern for table in tables if not table.readable]
        if len(unwanted) <= _MOST_EXCLUDED:  # so that a lock on one of them is no obstacle
            excluded += [table.pattern for table in tables if table.readable and table.oid in unwanted]
        with tempfile.TemporaryFile() as file:  # It has no name, so no kill leaves a user mapping's password behind.
            self._dump(session, [self.program, *_OPTIONS, *(f"--exclude-table={each}" for each in excluded)], file)
            with self._loading:
                return _archive(session, Path(f"/dev/fd/{file.fileno()}"))

    def read_server(self, session: Session) -> str:
        """The SQL of all that belongs to no database, without passwords."""
        if not os.access(program := self.program.with_name("pg_dumpall"), os.X_OK):
            raise Refused(f"{self.program.parent} has no pg_dumpall")
        database = make_conninfo(dbname=session.conn.info.dbname)
        with tempfile.TemporaryFile() as file:
            self._dump(session, [program, *_SERVER_OPTIONS, f"--database={database}"], file)
            return file.read().decode(errors="replace")

    def _dump(self, session: Session, command: list[str | Path], output_to: IO[bytes]) -> None:
        application = self.endpoints.application(f"dump {os.getpid()}")
        connect: Callable[[str], Session] = self.endpoints.source if session.side == "source" else self.endpoints.target
        variables, others = _connection_settings(session, application)
        variables["PGOPTIONS"] = " ".join([variables.get("PGOPTIONS", ""), *self._settings(session)]).strip()
        guard = yielding_to_ddl(lambda: connect("guard"), application, _PATIENCE_SECONDS)
        with tempfile.TemporaryFile() as service, guard as yielded:
            service.write("".join(["[side]\n", *(f"{name}={value}\n" for name, value in others.items())]).encode())
            service.seek(0)
            variables |= {"PGSERVICEFILE": f"/dev/fd/{service.fileno()}", "PGSERVICE": "side", "PGTZ": "GMT"}
            done = subprocess.run(
                command,
                stdout=output_to,
                stderr=subprocess.PIPE,
                env={**os.environ, "LC_ALL": "C", **variables},
                pass_fds=[service.fileno()],
                check=False,
            )
        output_to.seek(0)
        if done.returncode:
            output = one_line(done.stderr.decode(errors="replace"))[:500]
            is_transient = yielded or any(words in output for words in _TRANSIENT_WORDS)
            message = f"cannot read the {session.side}'s schema: {output}"
            raise Transient(message, sqlstate=LOCK_NOT_AVAILABLE) if is_transient else Refused(message)

    def _settings(self, session: Session) -> Iterator[str]:
        """Yield options for the settings that change how a literal is printed, and that pg_dump leaves alone.

        Only those that differ are given, since a pooler refuses such options.
        """
        wanted = {"lc_monetary": self.currency, "standard_conforming_strings": "on", "bytea_output": "hex"}
        for name, value in session.rows("SELECT name, reset_val FROM pg_settings WHERE name = ANY ($1)", list(wanted)):
            if value != wanted[name]:
                yield f"-c {name}={wanted[name]}"


def _connection_settings(session: Session, application: str) -> tuple[dict[str, str], dict[str, str]]:
    """Return the environment variables and service file entries that lead to the very server of this session.

    Nothing goes on the command line, where other users could read it. Variables are preferred, since an older libpq
    ignores a variable that it does not know, and fails on such a line in a service file.
    """
    info = session.conn.info
    given = info.get_parameters() | {"host": info.host, "hostaddr": info.hostaddr, "port": str(info.port)}
    given |= {"application_name": application, "target_session_attrs": "any"}
    # A password from a file is not among these, so the program reads that file again, and finds a renewed one.
    if any(option.keyword == b"password" and option.val for option in session.pgconn.info):
        given["password"] = info.password
    if given.get("sslrootcert", os.environ.get("PGSSLROOTCERT")) == "system":  # which came with libpq 16
        given |= {"sslrootcert": ssl.get_default_verify_paths().cafile or "system", "sslmode": "verify-full"}
    given |= {"user": info.user, "dbname": info.dbname}
    named = {each.keyword.decode(): each.envvar.decode() for each in pq.Conninfo.get_defaults() if each.envvar}
    variables = {named[name]: value for name, value in given.items() if name in named}
    return variables, {name: value for name, value in given.items() if name not in named}


def _archive(session: Session, path: Path) -> Archive:
    entries = _as_without_pgsub(loading.load(path), identities.altered(session))
    entries = list(_completed(entries, _tables_of(session, entries)))
    own = {tuple(row) for row in session.rows(_OWN_OBJECTS)}
    hidden = {entry.id for entry in entries if entry.address in own}
    while dependents := {entry.id for entry in entries if not hidden.isdisjoint(entry.needs)} - hidden:
        hidden |= dependents
    given = {tuple(row) for row in session.rows(_PUBLIC_AS_GIVEN)}
    return Archive(entry for entry in entries if entry.id not in hidden and entry.address not in given)


def _tables_of(session: Session, entries: list[TocEntry]) -> dict[int, int]:
    """By each entry's id, the table that it is or is a part of, or zero."""
    parts = {row.classid: dict(zip(row.parts, row.tables, strict=True)) for row in session.rows(_PARTS)}

    def table_of(entry: TocEntry) -> int:
        catalog, oid = entry.address
        return oid if entry.kind in TABLES else parts.get(catalog, {}).get(oid, 0)

    return {entry.id: table_of(entry) for entry in entries}


def _as_without_pgsub(entries: list[TocEntry], former: dict[int, str]) -> list[TocEntry]:
    """Give the tables' entries the replica identities that they had before pgsub set them to FULL."""

    def restored(table: TocEntry) -> TocEntry:
        full = f"\n\nALTER TABLE ONLY {table.label} REPLICA IDENTITY FULL;"
        was = "" if former[table.address[1]] == "DEFAULT" else full.removesuffix("FULL;") + "NOTHING;"
        return replace(table, create=table.create.replace(full, was))

    return [restored(entry) if entry.kind == "TABLE" and entry.address[1] in former else entry for entry in entries]


def _completed(entries: list[TocEntry], tables: dict[int, int]) -> Iterator[TocEntry]:
    """Add each entry's table, and the dependencies that pg_dump leaves out. This empties the list, to save memory."""
    servers = {entry.name: entry.id for entry in entries if entry.kind == "SERVER"}
    named = {(entry.schema, entry.name): entry.address[1] for entry in entries if entry.kind in TABLES}
    next_id = max(tables, default=0) + 1
    entries.reverse()
    while entries:
        entry = entries.pop()
        needs = entry.needs
        table = tables[entry.id]
        if entry.kind == "USER MAPPING":
            needs += tuple(number for name, number in servers.items() if entry.name.endswith(f" SERVER {name}"))
        elif entry.kind == "TABLE ATTACH":
            table = named.get((entry.schema, entry.name), 0)
        elif entry.kind in ANNOTATIONS:
            table = next((tables[number] for number in needs if tables.get(number)), 0)
        entry = replace(entry, needs=needs, table=table)
        if entry.kind in TABLES and entry.says(" ATTACH PARTITION "):
            yield from _with_separate_attachment(entry, next_id)
            next_id += 1
        else:
            yield entry


def _with_separate_attachment(table: TocEntry, new_id: int) -> Iterator[TocEntry]:
    """pg_dump 13 attaches a partition within its table's entry, and later versions by an entry of its own."""
    before, after = cut(table.create, " ATTACH PARTITION ")
    before, _, parent = before.rpartition("ALTER TABLE ONLY ")
    bound, rest = cut(after + "\n", ";\n")
    yield replace(table, create=(before + rest).strip())
    attach = f"ALTER TABLE ONLY {parent} ATTACH PARTITION {bound};"
    yield TocEntry(
        new_id, "TABLE ATTACH", table.schema, table.name, attach, needs=(table.id, *table.needs), table=table.table
    )
