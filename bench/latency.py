"""From a commit on the source until a reader of the target sees it, at 500 transactions a second."""

import subprocess
import time
from statistics import quantiles

from bench.arena import Arena
from pgsub.sandbox import processes

PROBES = 400


def probe(arena: Arena, database: str) -> list[float]:
    with arena.source.connect("work") as source, arena.target.connect(database) as target:
        delays = []
        for _ in range(PROBES):
            (number,) = source.execute("UPDATE probe SET n = n + 1 RETURNING n").fetchone()
            began = time.monotonic()
            while target.execute("SELECT n FROM probe").fetchone()[0] < number:
                time.sleep(0.0001)
            delays.append(time.monotonic() - began)
            time.sleep(0.01)
    return delays


def run(arena: Arena) -> None:
    pgbench, work = arena.source.bin / "pgbench", arena.source.conninfo("work")
    databases = {name: arena.new_target() for name in ("built-in", "pgsub")}
    for server, database in ((arena.source, "work"), *((arena.target, each) for each in databases.values())):
        subprocess.run([pgbench, "-iq", "-s10", server.conninfo(database)], check=True, capture_output=True)
        arena.sql(server, database, "CREATE TABLE probe (id int PRIMARY KEY, n int); INSERT INTO probe VALUES (1, 0)")
    arena.sql(
        arena.source,
        "work",
        "ALTER TABLE pgbench_history REPLICA IDENTITY FULL",
        "CREATE PUBLICATION everything FOR ALL TABLES",
    )
    arena.subscribe(databases["built-in"], "copy_data = false, enabled = false")
    arena.pgsub(databases["pgsub"], "run", "--no-copy-data", "--endpos", "now")

    print("\ncommit to visible at 500 TPC-B transactions a second  (goal: within 4 times at the 95th percentile)")
    with subprocess.Popen([pgbench, "-n", "-R500", "-c2", "-T600", work], stdout=subprocess.DEVNULL) as load:
        try:
            arena.sql(arena.target, databases["built-in"], f"ALTER SUBSCRIPTION {databases['built-in']} ENABLE")
            delays = {"built-in": probe(arena, databases["built-in"])}
            arena.sql(arena.target, databases["built-in"], f"DROP SUBSCRIPTION {databases['built-in']}")
            environment = arena.environment(databases["pgsub"])
            with subprocess.Popen(processes.command("run"), env=environment, stderr=subprocess.DEVNULL) as runner:
                try:
                    arena.pgsub(databases["pgsub"], "wait")
                    delays["pgsub"] = probe(arena, databases["pgsub"])
                finally:
                    runner.terminate()
        finally:
            load.terminate()
    for name, each in delays.items():
        cuts = quantiles(each, n=20)
        print(f"  {name:26}median {cuts[9] * 1000:5.2f} ms, 95th percentile {cuts[18] * 1000:5.2f} ms")
