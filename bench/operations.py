"""How long the work around the stream takes: check, a takeover, DDL under the event triggers, a cutover's pause."""

import json
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median

from bench.arena import Arena
from bench.measure import shell
from bench.workloads import SMALL_TABLE, each_table
from pgsub.sandbox import processes
from pgsub.sandbox.server import Server, find_programs
from pgsub.source import ddl_triggers

PAGILA = Path(__file__).parents[2] / "shared" / "datasets" / "pagila"
RENTAL = "INSERT INTO rental (rental_date, inventory_id, customer_id, staff_id) VALUES (clock_timestamp(), 1, 1, 1)"
CHANGES = ["ALTER TABLE t1 ADD c int DEFAULT 1", "CREATE INDEX ON t1 (c)", "ALTER TABLE t1 DROP c"] * 30


def show(title: str, values: list[float], unit: str = "s") -> None:
    print(f"  {title:58}median {median(values):5.2f} {unit}, most {max(values):5.2f} {unit}", flush=True)


@contextmanager
def running(environment: dict[str, str], *options: str) -> Iterator[subprocess.Popen]:
    with subprocess.Popen(
        processes.command("run", *options), env=environment, stderr=subprocess.PIPE, text=True
    ) as runner:
        try:
            yield runner
        finally:
            runner.terminate()


def check(arena: Arena, database: str) -> float:
    began = time.monotonic()
    arena.pgsub(database, "check")
    return time.monotonic() - began


def ddl(arena: Arena, statements: list[str]) -> float:
    """Milliseconds for each statement."""
    began = time.monotonic()
    arena.sql(arena.source, "work", *statements)
    return (time.monotonic() - began) * 1000 / len(statements)


def takeover(arena: Arena, database: str) -> float:
    """From the kill of one runner until its standby has applied a new change."""
    environment = arena.environment(database)
    with running(environment) as first:
        arena.pgsub(database, "wait")
        with running(environment) as second:
            next(line for line in second.stderr if "standby" in line)
            began = time.monotonic()
            first.kill()
            count = arena.sql(arena.source, "work", "INSERT INTO t2 SELECT count(*) + 1 FROM t2 RETURNING id")
            arena.until(database, f"SELECT count(*) = {count} FROM t2")
            return time.monotonic() - began


def pause(arena: Arena) -> float:
    with Server(find_programs(14), {"fsync": "on"}) as source, Server(arena.target.bin, {"fsync": "on"}) as target:
        for part in ("schema", "data"):
            shell(source.bin / "psql", "-Xq", "-f", PAGILA / f"pagila-{part}.sql", source.conninfo())
        (script := source.home / "rental.sql").write_text(RENTAL)
        environment = processes.environment(source.conninfo(), target.conninfo())
        load = [source.bin / "pgbench", "-n", "-R200", "-T600", "-f", script, source.conninfo()]
        with running(environment), subprocess.Popen(load, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as app:
            try:
                shell(*processes.command("wait"), env=environment)
                cutover = processes.command("cutover", "--reverse", "--yes", "--json")
                said = subprocess.run(cutover, env=environment, capture_output=True, check=True).stdout
            finally:
                app.terminate()
    return json.loads(said)["pause_seconds"]


def run(arena: Arena, rounds: int) -> None:
    print("\naround the stream, with 1,000 tables")
    database = arena.new_target()
    arena.sql(arena.source, "work", each_table(1000, SMALL_TABLE))
    show("check, with an empty target", [check(arena, database) for _ in range(rounds)])
    arena.pgsub(database, "run", "--endpos", "now")
    show("takeover by a standby runner", [takeover(arena, database) for _ in range(rounds)])
    show("a DDL statement", [ddl(arena, CHANGES) for _ in range(rounds)], "ms")
    arena.sql(arena.source, "work", ddl_triggers.script("bench", 18))
    show("a DDL statement, with the event triggers", [ddl(arena, CHANGES) for _ in range(rounds)], "ms")
    if PAGILA.exists():
        show("cutover --reverse of Pagila, 14 to 18, under load: pause", [pause(arena) for _ in range(rounds)])
