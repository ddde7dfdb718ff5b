"""What --follow-ddl costs: the target's time, the runner's CPU, and the application's time under the event triggers."""

import os
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median

import pgsub
from bench.arena import Arena, arena
from bench.operations import running, show
from bench.workloads import each_table
from pgsub.pg.sessions import Endpoints
from pgsub.sandbox import processes
from pgsub.sandbox.server import find_programs
from pgsub.source import ddl_triggers
from pgsub.state import apply_pauses

TABLE = "CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t SELECT generate_series(1, 1000)"
ADDITIONS = [f"ALTER TABLE t ADD c{number} int DEFAULT {number}" for number in range(150)]
PARTITIONED = "CREATE TABLE whole (id int PRIMARY KEY, n int, note text) PARTITION BY LIST (id);" + each_table(
    1000, "CREATE TABLE part%s PARTITION OF whole FOR VALUES IN (%1$s)"
)
ALTERS = ["ALTER TABLE whole ADD c int DEFAULT 1", "ALTER TABLE whole DROP c"]


@contextmanager
def subscribed(*flags: str) -> Iterator[tuple[Arena, str, pgsub.Subscriber, subprocess.Popen]]:
    with arena(find_programs(18)) as here:
        here.sql(here.source, "work", TABLE)
        database = here.new_target()
        here.pgsub(database, "run", "--endpos", "now", *flags)
        subscriber = pgsub.Subscriber(here.source.conninfo("work"), here.target.conninfo(database))
        with running(here.environment(database)) as runner:
            subscriber.wait()
            yield here, database, subscriber, runner
            subscriber.wait()
        here.check_and_drop(database)


def timed(here: Arena, statements: list[str]) -> float:
    with here.source.connect("work") as conn:
        began = time.monotonic()
        for statement in statements:
            conn.execute(statement)
        return time.monotonic() - began


def deployment(statements: list[str]) -> tuple[float, float, float]:
    """The seconds of the DDL, and those from its end until the rows are there, and until `wait` returns."""
    with subscribed("--follow-ddl") as (here, database, subscriber, _):
        seconds = timed(here, [*statements, "INSERT INTO t VALUES (0)"])
        began = time.monotonic()
        here.until(database, "SELECT count(*) = 1 FROM t WHERE id = 0")
        streaming = time.monotonic() - began
        subscriber.wait()
        return seconds, streaming, time.monotonic() - began


def runner_cpu(runner: subprocess.Popen) -> float:
    stats = (Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split() for pid in processes.workers(runner.pid))
    return sum(int(fields[11]) + int(fields[12]) for fields in stats) / os.sysconf("SC_CLK_TCK")


def catching_up(commits: int, *flags: str) -> float:
    """The runner's CPU seconds, after it was held while another database of the source committed."""
    with subscribed(*flags) as (here, database, subscriber, runner):
        endpoints = Endpoints(here.source.conninfo("work"), here.target.conninfo(database), "default")
        with endpoints.target("bench") as target, apply_pauses.pausing(target.state, 600):
            here.sql(here.source, "postgres", "CREATE TABLE other (n int)", *["INSERT INTO other VALUES (1)"] * commits)
            before = runner_cpu(runner)
        subscriber.wait()
        return runner_cpu(runner) - before


def triggers(rounds: int) -> None:
    with arena(find_programs(18)) as here:
        here.sql(here.source, "work", PARTITIONED, ddl_triggers.script("bench", 18), "VACUUM ANALYZE")
        names = [f"{ddl_triggers.object_name('bench')}_{event}" for event in ("end", "drop", "rewrite")]
        seconds: dict[str, list[float]] = {"DISABLE": [], "ENABLE ALWAYS": []}
        for _ in range(5 * rounds):
            for state, samples in seconds.items():
                here.sql(here.source, "work", *(f"ALTER EVENT TRIGGER {name} {state}" for name in names), "VACUUM")
                samples.append(timed(here, ALTERS) / len(ALTERS))
    show("an ALTER of a table with 1,000 partitions", seconds["DISABLE"])
    show("the same with the event triggers", seconds["ENABLE ALWAYS"])
    ratios = [under / bare for bare, under in zip(*seconds.values(), strict=True)]
    print(f"  {median(ratios):.2f} times as long  (goal: at most 1.5)")


def run(rounds: int) -> None:
    print("\nfollowing DDL")
    for title, statements in (("in one transaction", ["; ".join(ADDITIONS)]), ("one by one", ADDITIONS)):
        ddl, streaming, waited = zip(*(deployment(statements) for _ in range(rounds)), strict=True)
        show(f"150 ADD COLUMNs {title}", list(ddl))
        show("  from then until the stream has passed them", list(streaming))
        show("  and until wait returns", list(waited))
        ratios = [after / before for before, after in zip(ddl, waited, strict=True)]
        print(f"  {median(ratios):.1f} times as long  (goal: at most 5)")
    for commits, flags in ((12_000, ()), (12_000, ("--follow-ddl",)), (48_000, ("--follow-ddl",))):
        title = f"CPU to catch up on {commits:,} commits elsewhere {' '.join(flags)}"
        show(title, [catching_up(commits, *flags) for _ in range(rounds)])
    triggers(rounds)
