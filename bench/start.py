"""From the start of `run` until its first write, beside the least that a program on the same libraries needs."""

import subprocess
import sys
import time
from statistics import median

from bench.arena import Arena, arena
from bench.operations import show
from pgsub.sandbox import processes
from pgsub.sandbox.server import find_programs

FLOOR = """
import os, psycopg, typer
row = psycopg.connect(os.environ["PGSUB_SOURCE"]).execute("SELECT max(id) FROM items").fetchone()
psycopg.connect(os.environ["PGSUB_TARGET"], autocommit=True).execute("INSERT INTO items VALUES (%s)", row)"""
TABLE = "CREATE TABLE items (id int PRIMARY KEY)"


def until_written(here: Arena, database: str, command: list[str], key: int) -> float:
    with here.target.connect(database) as reader:
        began = time.monotonic()
        with subprocess.Popen(command, env=here.environment(database), stderr=subprocess.DEVNULL) as process:
            while True:
                code = process.poll()
                if reader.execute("SELECT FROM items WHERE id = %s", [key]).fetchall():
                    process.terminate()
                    return time.monotonic() - began
                if code is not None:
                    raise SystemExit(f"{command} has exited with {code}")
                time.sleep(0.003)


def run(rounds: int) -> None:
    print("\nfrom the start until the first write")
    ours, floor = [], []
    with arena(find_programs(18)) as here:
        replica, bare = here.new_target(), here.new_target()
        here.sql(here.source, "work", TABLE)
        here.sql(here.target, bare, TABLE)
        here.pgsub(replica, "run", "--endpos", "now")
        for key in range(5 * rounds):
            here.sql(here.source, "work", f"INSERT INTO items VALUES ({key})")
            ours.append(until_written(here, replica, processes.command("run"), key))
            floor.append(until_written(here, bare, [sys.executable, "-c", FLOOR], key))
    show("pgsub run", ours)
    show("floor: load psycopg and typer, and copy one row", floor)
    print(f"  {median(ours) / median(floor):.1f} times as long")
