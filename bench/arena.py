"""Two servers with a source database, and the subscribers that compete between them."""

import itertools
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from bench.measure import shell
from pgsub.sandbox import processes
from pgsub.sandbox.server import Server, digests

SETTINGS = {
    "shared_buffers": "512MB",
    "max_wal_size": "16GB",
    "checkpoint_timeout": "1h",
    "max_replication_slots": 30,
    "max_worker_processes": 16,
    "wal_retrieve_retry_interval": "100ms",  # or the built-in subscriber would idle between its workers
}
SLOW_DISK = Path(__file__).parents[1] / "tests" / "slow_disk.c"
BUILTIN = {"built-in": "", "built-in, binary": ", binary = true"}


class Arena:
    def __init__(self, source: Server, target: Server) -> None:
        self.source, self.target = source, target
        self._numbers = itertools.count()
        self._expected: object = None
        self.sql(source, "postgres", "CREATE DATABASE work")

    def sql(self, server: Server, database: str, *statements: str) -> object:
        """Returns the last statement's first value."""
        with server.connect(database) as conn:
            for statement in filter(None, statements):
                cursor = conn.execute(statement)
            return cursor.fetchone()[0] if cursor.description else None

    def new_target(self, template: str = "template0") -> str:
        name = f"target{next(self._numbers)}"
        self.sql(self.target, "postgres", f"CREATE DATABASE {name} TEMPLATE {template} STRATEGY FILE_COPY")
        return name

    def check_and_drop(self, database: str) -> None:
        with self.source.connect("work") as here, self.target.connect(database) as there:
            self._expected = self._expected or digests(here)
            if digests(there) != self._expected:
                raise SystemExit(f"{database} differs from the source")
            if there.execute("SELECT FROM pg_subscription WHERE subname = %s", [database]).fetchall():
                there.execute(f"DROP SUBSCRIPTION {database}")
        self.sql(self.target, "postgres", f"DROP DATABASE {database} WITH (FORCE)")

    def environment(self, database: str, port: int | None = None) -> dict[str, str]:
        target = f"{self.target.conninfo(database)} port={port or self.target.port}"
        return processes.environment(self.source.conninfo("work"), target)

    def pgsub(self, database: str, *arguments: str, port: int | None = None) -> tuple[float, float]:
        return shell(*processes.command(*arguments), env=self.environment(database, port))

    def subscribe(self, database: str, options: str) -> None:
        connection = self.source.conninfo("work")
        statement = f"CREATE SUBSCRIPTION {database} CONNECTION '{connection}' PUBLICATION everything WITH ({options})"
        self.sql(self.target, database, statement)

    def until(self, database: str, query: str) -> None:
        with self.target.connect(database) as conn:
            while not conn.execute(query).fetchone()[0]:
                time.sleep(0.01)


def put_on_slow_disk(server: Server) -> None:
    library = server.home / "slow_disk.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, SLOW_DISK, "-ldl"], check=True)
    server.stop()
    server.environment["LD_PRELOAD"] = str(library)
    server.start()


@contextmanager
def arena(folder: Path, **of_target: object) -> Iterator[Arena]:
    with (
        Server(folder, SETTINGS) as source,
        Server(folder, SETTINGS | {"fsync": "on", "wal_level": "replica"} | of_target) as target,
    ):
        yield Arena(source, target)
