"""A source and a target database, and pgsub between them as real processes."""

import copy
import json
import os
import re
import signal
import subprocess
import tempfile
import threading
import time
from collections import Counter
from contextlib import contextmanager, suppress
from pathlib import Path

import psycopg
import pytest

import pgsub
from pgsub.sandbox import processes
from pgsub.sandbox.server import digests

DATASETS = Path(__file__).parents[2] / "shared" / "datasets"
SETTINGS = {
    "max_prepared_transactions": 10,
    "logical_decoding_work_mem": "1MB",
    "max_replication_slots": 20,
    "max_wal_senders": 20,
    "bgwriter_delay": "10s",  # it logs running transactions, which would move positions that tests pin
    "autovacuum": "off",
    "shared_buffers": "32MB",
}


def need(is_there, program):
    """CI installs every program, so there a test must not go unrun for lack of one."""
    if not is_there:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {program}")


def settings_for(major):
    return {name: value for name, value in SETTINGS.items() if major >= 13 or name != "logical_decoding_work_mem"}


INSIST = "SET default_transaction_read_only = off"  # for a database that a cutover has left


def until(condition, what="the condition", seconds=90):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"timed out waiting for {what}")
        time.sleep(0.01)
    return found


def codes(findings):
    return sorted(each.code for each in findings)


def kill_with_watchdog(process):
    """Kills a cutover, and the children that would otherwise end its pause."""
    process.send_signal(signal.SIGSTOP)
    for pid in processes.workers(process.pid):
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    process.kill()


class Db:
    def __init__(self, server, name, options=""):
        self.server, self.name, self.user = server, name, "postgres"
        with server.connect() as conn:
            quickly = "STRATEGY FILE_COPY" if conn.info.server_version >= 150000 else ""
            conn.execute(f'CREATE DATABASE "{name}" {options} {quickly}')

    def on(self, server, name=None):
        """The database of this name that another server has."""
        there = copy.copy(self)
        there.server, there.name = server, name or self.name
        return there

    @property
    def conninfo(self):
        return self.server.conninfo(self.name, self.user)

    def connect(self, user="postgres"):
        return self.server.connect(self.name, user)

    def sql(self, *statements, user="postgres"):
        """Each argument is one transaction."""
        with self.connect(user) as conn:
            for statement in statements:
                conn.execute(statement)

    def psql(self, script, user="postgres", strict=True):
        command = [
            self.server.bin / "psql",
            "-XqAt",
            "-v",
            f"ON_ERROR_STOP={int(strict)}",
            self.server.conninfo(self.name, user),
        ]
        environment = {**os.environ, "PGCLIENTENCODING": "UTF8"}
        done = subprocess.run(command, input=script, text=True, capture_output=True, env=environment)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    def rows(self, query, *params):
        with self.connect() as conn:
            return conn.execute(query, params or None).fetchall()

    def column(self, query, *params):
        return [row[0] for row in self.rows(query, *params)]

    def value(self, query, *params):
        return self.rows(query, *params)[0][0]

    def digests(self):
        with self.connect() as conn:
            return digests(conn)

    def schema(self, folder):
        command = [folder / "pg_dump", "-s", "-N", "pgsub", "--no-publications", "--restrict-key=x", self.conninfo]
        lines = subprocess.run(command, text=True, capture_output=True, check=True).stdout.splitlines()
        return [line for line in lines if line and not line.startswith("--")]

    def dump(self, folder):
        command = [folder / "pg_dump", "-s", "-N", "pgsub*", "--no-subscriptions", self.server.conninfo(self.name)]
        return subprocess.run(command, text=True, capture_output=True, check=True).stdout

    def definitions(self):
        """The lines of its dump, less what pgsub has installed and what its fence has revoked."""
        noise = re.compile(r"--|\\|$|.*pgsub_|.* FUNCTION pg_catalog\.lo")
        # The server numbers the name of a NOT NULL when the usual one is taken at that moment.
        dump = re.sub(r"CONSTRAINT \w+_not_null\d+ ", "", self.dump(self.server.bin))
        return [line.rstrip(",") for line in dump.splitlines() if not noise.match(line)]

    @contextmanager
    def holding(self, statement):
        """An open transaction, which commits at the end."""
        with self.connect() as conn, conn.transaction():
            conn.execute(statement)
            yield conn

    @contextmanager
    def writing(self, *statements, pause=0.002):
        """An application that keeps running these statements. It must meet no error. Yields its latencies."""
        stop, latencies, errors = threading.Event(), [], []

        def write():
            try:
                with self.connect() as conn:
                    while not stop.wait(pause):
                        for statement in statements:
                            began = time.monotonic()
                            conn.execute(statement)
                            latencies.append(time.monotonic() - began)
            except psycopg.Error as error:
                errors.append(error)

        thread = threading.Thread(target=write)
        thread.start()
        try:
            yield latencies
        finally:
            stop.set()
            thread.join()
        assert not errors


class Lab:
    def __init__(self, source, target, folder, forks=None):
        self.source, self.target, self.folder = source, target, folder
        self.forks = forks
        self.env = {"PGSUB_FAILPOINTS": str(folder)}
        self.runners = []

    @property
    def api(self):
        return pgsub.Subscriber(self.source.conninfo, self.target.conninfo)

    def both(self, *statements):
        self.source.sql(*statements)
        self.target.sql(*statements)

    def environment(self):
        """A variable that is None in `env` is left out."""
        variables = processes.environment(self.source.conninfo, self.target.conninfo) | self.env
        return {name: value for name, value in variables.items() if value is not None}

    def _spawn(self, args, stdout, stderr):
        """In a session of its own. A test that sets variables gets a new interpreter, which reads them as it starts."""
        if self.forks and set(self.env) == {"PGSUB_FAILPOINTS"}:
            return self.forks.spawn(args, self.environment(), stdout, stderr)
        streams = {"stdin": subprocess.DEVNULL, "stdout": stdout, "stderr": stderr}
        return subprocess.Popen(processes.command(*args), env=self.environment(), start_new_session=True, **streams)

    def cli(self, *args, code=0):
        with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
            process = self._spawn(args, stdout, stderr)
            try:
                process.wait(180)
            finally:
                process.kill()
            stdout.seek(0)
            stderr.seek(0)
            done = subprocess.CompletedProcess(args, process.returncode, stdout.read(), stderr.read())
        assert done.returncode == code, done.stdout + done.stderr
        assert "Traceback" not in done.stderr
        return done

    def json(self, *args, code=0):
        return json.loads(self.cli(*args, "--json", code=code).stdout)

    def spawn(self, *args):
        """A command in the background, which writes to the log."""
        with (self.folder / "log").open("ab") as log, Path(os.devnull).open("wb") as nowhere:
            return self._spawn(args, nowhere, log)

    def run(self, *flags):
        runner = self.spawn("run", *flags)
        self.runners.append(runner)
        return runner

    def start(self, *flags):
        runner = self.run(*flags)
        self.wait()
        return runner

    def stop(self, how=signal.SIGTERM):
        """Returns the last runner's exit code."""
        for runner in self.runners:
            with suppress(ProcessLookupError):
                os.killpg(runner.pid, how)
        codes = [runner.wait(60) for runner in self.runners]
        self.runners.clear()
        return codes[-1] if codes else None

    @property
    def log(self):
        path = self.folder / "log"
        return path.read_text(errors="replace") if path.exists() else ""

    def workers(self):
        return {title: pid for pid, title in processes.workers(self.runners[-1].pid).items()}

    def wait(self, seconds=90):
        return self.api.wait(seconds)

    def blocked(self):
        """The error with which `wait` gives up."""
        try:
            self.wait()
        except pgsub.Blocked as error:
            return error
        raise AssertionError("nothing is blocked")

    def problems(self):
        return " ".join(f"{p.message} {p.detail} {p.hint}" for p in self.api.status().problems)

    def assert_equal(self):
        self.wait()
        expected, found = self.source.digests(), self.target.digests()
        assert {table: found.get(table) for table in expected} == expected

    def assert_same_database(self):
        """The rows, and the schema as pg_dump sees it. A restore writes some expressions anew, so that is the yardstick."""
        expected, found = (
            {table.replace('"', ""): rows for table, rows in db.digests().items()} for db in (self.source, self.target)
        )
        differing = [table for table in expected if found.get(table) != expected[table]]
        for table in differing:
            here, there = (
                set(db.column(f"SELECT to_jsonb(t)::text FROM ONLY {table} t")) for db in (self.source, self.target)
            )
            print(f"{table} lacks {sorted(here - there)[:3]}, and has {sorted(there - here)[:3]}")
        assert not differing, f"the rows of {differing} differ"
        restored = Db(self.target.server, f"{self.target.name}_restored")
        try:
            restored.psql(self.source.dump(self.source.server.bin), strict=False)
            expected, found = Counter(restored.definitions()), Counter(self.target.definitions())
            assert expected == found, f"the target lacks {list(expected - found)}, and has {list(found - expected)}"
        finally:
            self.target.sql(INSIST, f"DROP DATABASE {restored.name} WITH (FORCE)")

    def states(self):
        try:
            return dict(self.target.rows("SELECT table_name, state FROM pgsub.subscription_rel"))
        except psycopg.errors.UndefinedTable:
            return {}

    def reaches(self, table, state):
        until(lambda: self.states().get(f"public.{table}") == state, f"{table} to reach {state}")

    def slots(self):
        return self.source.column("SELECT slot_name FROM pg_replication_slots WHERE database = current_database()")

    def arm(self, point, action):
        (self.folder / f"{point}.hit").unlink(missing_ok=True)
        (self.folder / "arming").write_text(action)
        (self.folder / "arming").rename(self.folder / point)

    def hit(self, point):
        until((self.folder / f"{point}.hit").exists, f"the failpoint {point}")

    def release(self, point):
        (self.folder / point).unlink()

    def close(self):
        self.stop(signal.SIGKILL)
        for db in (self.source, self.target):
            with suppress(psycopg.OperationalError), db.server.connect() as conn:
                conn.execute("SET default_transaction_read_only = off")  # a whole server's cutover has set it
                mine = "FROM pg_replication_slots WHERE database = %s"
                while conn.execute(f"SELECT pg_terminate_backend(active_pid) {mine} AND active", [db.name]).fetchall():
                    time.sleep(0.01)
                conn.execute(f"SELECT pg_drop_replication_slot(slot_name) {mine}", [db.name])
                origins = conn.execute(
                    "SELECT roname FROM pg_replication_origin, pg_database"
                    " WHERE datname = %s AND roname ~ ('^pgsub_.*_' || oid || '_[0-9]+$')",
                    [db.name],
                ).fetchall()
                with suppress(psycopg.errors.ObjectInUse):
                    force = "WITH (FORCE)" if conn.info.server_version >= 130000 else ""
                    conn.execute(f"DROP DATABASE IF EXISTS {db.name} {force}")
                for origin in origins:  # A killed runner leaves them, and the server has only so many.
                    with suppress(psycopg.errors.ObjectInUse, psycopg.errors.UndefinedObject):
                        conn.execute("SELECT pg_replication_origin_drop(%s)", origin)
