"""One of 1,000 tenants moves: the time of its copy, what its fence costs the others, and its pause."""

import re
import subprocess
import time
from statistics import median

from bench.arena import Arena, arena
from bench.operations import running, show
from bench.servers import cut_over
from pgsub.sandbox.server import find_programs

TENANTS = 1000
LEAVING = 100
TABLE = "CREATE TABLE item (id bigserial PRIMARY KEY, org int NOT NULL, n int, pad text); CREATE INDEX ON item (org)"
WRITES = {
    "UPDATE": f"\\set id random(0, 19)\n\\set org random({LEAVING + 1}, {TENANTS})\n"
    f"UPDATE item SET n = n + 1 WHERE id = :id::int * {TENANTS} + :org::int",
    "INSERT": f"\\set org random({LEAVING + 1}, {TENANTS})\nINSERT INTO item (org, n) VALUES (:org, 0)",
}


def rows(count: int, org: str = f"(g - 1) % {TENANTS} + 1") -> str:
    return f"INSERT INTO item (org, n, pad) SELECT {org}, 0, repeat(md5(g::text), 4) FROM generate_series(1, {count}) g"


def copy(here: Arena, org: int) -> float:
    database = here.new_target()
    began = time.monotonic()
    here.pgsub(database, "run", "--endpos", "now", "--tenant", f"org={org}")
    seconds = time.monotonic() - began
    here.pgsub(database, "drop", "--yes")
    return seconds


def copies(rounds: int) -> None:
    print("\nthe copy of one of 1,000 tenants  (goal: it follows the tenant's size, and not the table's)")
    for total in (1_000_000, 10_000_000):
        with arena(find_programs(18)) as here:
            here.sql(here.source, "work", TABLE, rows(total - 510_000), rows(10_000, "-1"), rows(500_000, "-2"))
            here.sql(here.source, "work", "VACUUM ANALYZE")
            for org, size in ((-1, 10_000), (-2, 500_000)):
                show(f"{size:,} of {total:,} rows", [copy(here, org) for _ in range(rounds)])


def writes(here: Arena, database: str, statement: str) -> float:
    """Transactions a second. With prepared statements and no fsync, nothing hides the fence's cost."""
    (script := here.source.home / "write.sql").write_text(statement)
    command = [here.source.bin / "pgbench", "-n", "-Mprepared", "-t20000", "-f", script, here.source.conninfo(database)]
    said = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return float(re.findall(r"tps = ([\d.]+)", said)[0])


def compare_writes(here: Arena, left: int, rounds: int) -> None:
    for name, statement in WRITES.items():
        pairs = [(writes(here, "plain", statement), writes(here, "work", statement)) for _ in range(rounds * 3)]
        lost = median(1 - fenced / plain for plain, fenced in pairs)
        print(f"  {name}, {left} tenants have left: {lost:.0%} fewer a second", flush=True)


def fences(rounds: int) -> None:
    print("\nother tenants' one-row writes behind the fence  (goal: they lose under 15%)")
    with arena(find_programs(18)) as here:
        here.sql(here.source, "work", TABLE, rows(20 * TENANTS), "VACUUM ANALYZE")
        here.sql(here.source, "postgres", "CREATE DATABASE plain TEMPLATE work")
        database = here.new_target()
        for org in range(1, LEAVING + 1):
            here.pgsub(database, "migrate", "--yes", "--tenant", f"org={org}")
            here.pgsub(database, "drop", "--yes")
            if org in (1, LEAVING):
                compare_writes(here, org, rounds)


def pause(*options: str) -> float:
    with arena(find_programs(18)) as here:
        here.sql(here.source, "work", TABLE, rows(200 * TENANTS), "VACUUM ANALYZE")
        database = here.new_target()
        (script := here.source.home / "write.sql").write_text(WRITES["INSERT"])
        load = [here.source.bin / "pgbench", "-n", "-R200", "-T600", "-f", script, here.source.conninfo("work")]
        quiet = subprocess.DEVNULL
        with running(here.environment(database), *options), subprocess.Popen(load, stdout=quiet, stderr=quiet) as app:
            try:
                here.pgsub(database, "wait")
                return cut_over(here.environment(database))
            finally:
                app.terminate()


def run(rounds: int) -> None:
    copies(rounds)
    fences(rounds)
    print("\nthe pause under 200 writes a second  (goal: a tenant's is as short as the whole database's)")
    show("the whole database", [pause() for _ in range(rounds)])
    show("one tenant", [pause("--tenant", "org=1") for _ in range(rounds)])
