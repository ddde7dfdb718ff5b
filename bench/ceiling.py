"""How fast one runner can relay a copy. Here the servers share its cores, so that is told from its own CPU time."""

import resource
from statistics import median

from bench.arena import Arena, arena
from bench.workloads import EVENTS, insert_events
from pgsub.sandbox.server import find_programs

TABLES = {
    "rows of 2 kB": """CREATE TABLE events (id int, note bytea); ALTER TABLE events ALTER note SET STORAGE PLAIN;
                       INSERT INTO events SELECT n, repeat(md5(n::text), 60)::bytea
                       FROM generate_series(1, 500000) n""",
    "rows of six columns": f"{EVENTS}; {insert_events(1, 6_000_000)}",
}


def cpu_seconds(here: Arena, jobs: int) -> tuple[float, float]:
    """Those of a whole run, and the part that is spent outside the kernel."""
    database = here.new_target()
    before = resource.getrusage(resource.RUSAGE_CHILDREN).ru_utime
    seconds, _ = here.pgsub(database, "run", "--endpos", "now", "--jobs", str(jobs))
    in_user_mode = resource.getrusage(resource.RUSAGE_CHILDREN).ru_utime - before
    here.pgsub(database, "drop", "--yes")
    here.sql(here.target, "postgres", f"DROP DATABASE {database} WITH (FORCE)")
    return seconds, in_user_mode


def run(rounds: int) -> None:
    print("\nMB of a copy for each second of pgsub's CPU, less that of an empty table")
    print(f"  {'':22}{'jobs':>5}{'MB':>7}{'all CPU':>10}{'user mode':>11}")
    for title, script in TABLES.items():
        with arena(find_programs(18)) as here:
            here.sql(here.source, "work", "CREATE TABLE events (id int PRIMARY KEY)")
            fixed = min(cpu_seconds(here, 1) for _ in range(3))
            here.sql(here.source, "work", "DROP TABLE events", script, "ALTER TABLE events REPLICA IDENTITY FULL")
            here.sql(here.source, "work", "VACUUM ANALYZE")
            with (
                here.source.connect("work") as conn,
                conn.cursor().copy("COPY events TO STDOUT (FORMAT binary)") as copy,
            ):
                megabytes = sum(map(len, copy)) / 1e6
            for jobs in (1, 4):
                samples = zip(*(cpu_seconds(here, jobs) for _ in range(rounds)), strict=True)
                whole, user = (megabytes / (median(each) - base) for each, base in zip(samples, fixed, strict=True))
                print(f"  {title:22}{jobs:5}{megabytes:7.0f}{whole:10.0f}{user:11.0f}", flush=True)
