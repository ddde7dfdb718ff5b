"""A PostgreSQL server in a temporary folder."""

import os
import pwd
import shutil
import socket
import subprocess
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import psycopg
from psycopg import sql
from psycopg.conninfo import make_conninfo

from pgsub.core.errors import Blocked, one_line
from pgsub.pg import programs

PROGRAMS = ("postgres", "initdb", "pg_ctl", "pg_dump", "pg_restore")


def find_programs(major: int | None = None) -> Path:
    """Find the folder with PostgreSQL's programs, of the given version or else of the newest installed."""
    return programs.find(PROGRAMS, [major] if major else programs.MAJORS[::-1])


class Server:
    """Anyone who can reach it is trusted. Without `tcp`, that is through a socket in its private folder."""

    def __init__(self, folder: Path, settings: Mapping[str, object] | None = None, *, tcp: bool = True) -> None:
        self.bin = folder
        self.home = Path(tempfile.mkdtemp(prefix="pgsub-"))
        self.data = self.home / "data"
        self.log = self.home / "log"
        self.environment: dict[str, str] = {}  # further variables for its programs
        self.owner: dict[str, Any] = {}  # the keywords with which subprocess runs a program as its user
        if os.geteuid() == 0:  # the server refuses to run as root
            nobody = pwd.getpwnam("nobody")
            self.owner = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
            os.chown(self.home, nobody.pw_uid, nobody.pw_gid)
        self.host = "127.0.0.1" if tcp else str(self.home)
        self.port = free_port()
        self._settings = {
            "port": self.port,
            "listen_addresses": self.host if tcp else "",
            "unix_socket_directories": self.home,
            "wal_level": "logical",
            "fsync": "off",
            **(settings or {}),
        }

    def __enter__(self) -> Self:
        try:
            if not self.data.exists():
                self.initdb()
            with (self.data / "postgresql.conf").open("a") as conf:
                conf.writelines(f"{name} = '{value}'\n" for name, value in self._settings.items())
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        try:
            if (self.data / "postmaster.pid").exists():
                self.stop("immediate")
        finally:
            shutil.rmtree(self.home, ignore_errors=True)

    def call(self, program: str, *args: object) -> None:
        """Run one of the server's programs as the user that owns its files."""
        command = [str(self.bin / program), *map(str, args)]
        environment = {name: value for name, value in os.environ.items() if not name.startswith("PG")}
        done = subprocess.run(
            command,
            cwd=self.home,
            env=environment | self.environment,
            capture_output=True,
            text=True,
            check=False,
            **self.owner,
        )
        if done.returncode:
            logged = self.log.read_text(errors="replace")[-400:] if self.log.exists() else ""
            raise Blocked(f"{program} failed: {one_line(done.stderr)}", one_line(logged))

    def initdb(self) -> None:
        self.call("initdb", "-D", self.data, "-U", "postgres", "-A", "trust", "-E", "UTF8", "--locale=C", "-N")

    def as_standby_of(self, primary: "Server") -> Self:
        """Take a base backup, so that this server starts as a standby."""
        self.call("pg_basebackup", "-d", primary.conninfo(), "-D", self.data, "-R", "-c", "fast", "-N")
        return self

    def promote(self) -> None:
        self.call("pg_ctl", "-D", self.data, "-w", "promote")

    def start(self) -> None:
        self.call("pg_ctl", "-D", self.data, "-l", self.log, "-w", "start")

    def stop(self, mode: str = "fast", seconds: int = 60) -> None:
        self.call("pg_ctl", "-D", self.data, "-m", mode, "-w", "-t", seconds, "stop")

    def conninfo(self, database: str = "postgres", user: str = "postgres") -> str:
        return make_conninfo(host=self.host, port=self.port, user=user, dbname=database)

    def connect(self, database: str = "postgres", user: str = "postgres") -> psycopg.Connection[Any]:
        return psycopg.connect(self.conninfo(database, user), autocommit=True, client_encoding="UTF8")


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def digests(conn: psycopg.Connection[Any]) -> dict[str, tuple[int, int]]:
    """Each user table's row count and checksum, for a database at rest. It shares no code with replication."""
    conn.execute(
        """SET TimeZone = GMT; SET DateStyle = ISO; SET IntervalStyle = postgres; SET extra_float_digits = 3;
           SET bytea_output = hex; SET search_path = ''"""
    )
    tables = conn.execute(
        """SELECT c.oid::regclass::text, ARRAY(SELECT quote_ident(attname) FROM pg_attribute
               WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped ORDER BY attname)
           FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
           WHERE relkind = 'r' AND relpersistence = 'p' AND nspname !~ '^(pg_|pgsub|information_schema$)'"""
    ).fetchall()
    query = sql.SQL("SELECT count(*), sum(('x' || left(md5(ROW({})::text), 16))::bit(64)::int8) FROM ONLY {}")
    return {
        name: conn.execute(query.format(sql.SQL(", ".join(columns)), sql.SQL(name))).fetchall()[0]
        for name, columns in tables
    }
