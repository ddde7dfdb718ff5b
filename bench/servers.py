"""Whole servers and clones: a client's wait behind PgBouncer, many databases, and the start from a clone."""

import json
import subprocess
import threading
import time
from pathlib import Path
from statistics import median

import psycopg

from bench.arena import SETTINGS, arena
from bench.measure import shell
from bench.operations import running, show
from bench.workloads import SMALL_TABLE, each_table
from pgsub.sandbox import processes
from pgsub.sandbox.pooler import Pooler
from pgsub.sandbox.server import Server, find_programs

ALL = "--all-databases"
ROOMY = {"max_wal_senders": 40, "max_replication_slots": 40, "max_connections": 300, "fsync": "on"}
SALE = "CREATE TABLE sale (id bigserial PRIMARY KEY, at timestamptz DEFAULT now())"
CLIENTS = 4


def cut_over(environment: dict[str, str], *options: str) -> float:
    command = processes.command("cutover", "--yes", "--json", *options)
    return json.loads(subprocess.run(command, env=environment, capture_output=True, check=True).stdout)["pause_seconds"]


def longest_wait() -> float:
    """Any error of a client ends the benchmark."""
    waits: list[float] = []
    over = threading.Event()

    def sell() -> None:
        with psycopg.connect(pooler.conninfo("postgres"), autocommit=True, prepare_threshold=None) as conn:
            due = time.monotonic()
            while not over.wait(max(0, (due := due + CLIENTS / 200) - time.monotonic())):
                began = time.monotonic()
                conn.execute("INSERT INTO sale DEFAULT VALUES")
                waits.append(time.monotonic() - began)

    with Server(find_programs(18), ROOMY) as source, Server(source.bin, ROOMY) as target:
        with source.connect() as conn:
            conn.execute(f"{SALE}; {each_table(30, SMALL_TABLE)}")
        environment = processes.environment(source.conninfo(), target.conninfo())
        with running(environment), Pooler(source, target, {"postgres": "postgres"}) as pooler:
            shell(*processes.command("wait"), env=environment)
            clients = [threading.Thread(target=sell) for _ in range(CLIENTS)]
            for client in clients:
                client.start()
            try:
                cut_over(environment, *pooler.options)
                if not all(client.is_alive() for client in clients):
                    raise SystemExit("a client has seen an error")
            finally:
                over.set()
                for client in clients:
                    client.join()
    return max(waits)


def pooler(rounds: int) -> None:
    print("\na cutover behind PgBouncer, under 200 writes a second  (goal: under 1 s)")
    show("the longest wait of a client", [longest_wait() for _ in range(rounds)])


def megabytes(runner: int) -> float:
    """Of the runner and its workers. A page that several of them share counts once."""
    lines = (Path(f"/proc/{pid}/smaps_rollup").read_text() for pid in (runner, *processes.workers(runner)))
    return sum(int(text.partition("Pss:")[2].split()[0]) for text in lines) / 1024


def whole_server(count: int) -> tuple[float, float]:
    """The idle runner's memory, and the pause."""
    with Server(find_programs(18), ROOMY) as source, Server(source.bin, ROOMY) as target:
        with source.connect() as conn:
            conn.execute(f"{SALE}; {each_table(5, SMALL_TABLE)}")
        with source.connect("template1") as conn:
            for number in range(1, count):
                conn.execute(f"CREATE DATABASE d{number} TEMPLATE postgres")
        environment = processes.environment(source.conninfo(), target.conninfo())
        with running(environment, ALL) as runner:
            shell(*processes.command("wait", ALL), env=environment)
            time.sleep(5)
            return megabytes(runner.pid), cut_over(environment, ALL)


def databases(rounds: int) -> None:
    print("\n--all-databases, with six tables in each  (goal: a pause at most 5 times as long)")
    pauses = []
    for count in (1, 20):
        memory, seconds = zip(*(whole_server(count) for _ in range(rounds)), strict=True)
        show(f"the pause with {count}", list(seconds))
        show(f"an idle runner with {count}, all its processes", list(memory), "MB")
        pauses.append(median(seconds))
    print(f"  {pauses[1] / pauses[0]:.1f} times as long")


def clone(rounds: int) -> None:
    print("\nfrom run --from-clone until it has caught up  (goal: within a factor of 1.5)")
    medians = []
    for rows in (3_000_000, 30_000_000):
        seconds = []
        with arena(find_programs(18)) as here:
            table = (
                f"CREATE TABLE items AS SELECT generate_series(1, {rows}) AS id; ALTER TABLE items ADD PRIMARY KEY (id)"
            )
            here.sql(here.source, "work", table, "VACUUM ANALYZE", "CHECKPOINT")
            for number in range(1, rounds + 1):
                here.pgsub("work", "reserve")
                with Server(here.source.bin, SETTINGS).as_standby_of(here.source) as copy:
                    copy.promote()
                    here.sql(here.source, "work", f"INSERT INTO items VALUES (-{number})")
                    environment = processes.environment(here.source.conninfo("work"), copy.conninfo("work"))
                    began = time.monotonic()
                    shell(*processes.command("run", "--from-clone", "--endpos", "now"), env=environment)
                    seconds.append(time.monotonic() - began)
                    if here.sql(copy, "work", "SELECT min(id) FROM items") != -number:
                        raise SystemExit("the clone lacks a row")
                    shell(*processes.command("drop", "--yes"), env=environment)
        show(f"with {rows:,} rows", seconds)
        medians.append(median(seconds))
    print(f"  {medians[1] / medians[0]:.2f} times as long")


WORKLOADS = {"pooler": pooler, "databases": databases, "clone": clone}
