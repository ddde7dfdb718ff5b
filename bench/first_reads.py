"""The application's first reads after `done`, on a slow disk, beside the same on the warm source."""

import random
import time
from statistics import median

from bench.arena import arena, put_on_slow_disk
from bench.operations import running, show
from bench.servers import cut_over
from pgsub.sandbox.server import Server, find_programs

ROWS = 300_000
TABLES = f"""
    CREATE TABLE account (id int PRIMARY KEY, email text UNIQUE, note text);
    INSERT INTO account SELECT g, md5(g::text), repeat('x', 100) FROM generate_series(1, {ROWS}) g;
    CREATE TABLE history AS SELECT g AS id, repeat('x', 1000) AS note FROM generate_series(1, 150000) g;
    ALTER TABLE history ADD PRIMARY KEY (id)"""
READS = ("SELECT * FROM account WHERE id = %s", "SELECT * FROM account WHERE email = md5(%s::text)")


def read(server: Server, database: str, count: int) -> float:
    """Milliseconds for so many reads of random rows, in a new session."""
    with server.connect(database) as conn:
        began = time.monotonic()
        for number in range(count):
            conn.execute(READS[number % len(READS)], [random.randint(1, ROWS)]).fetchall()
        return (time.monotonic() - began) * 1000


def one_move() -> tuple[float, float]:
    with arena(find_programs(18), shared_buffers="128MB") as here:
        here.sql(here.source, "work", TABLES, "VACUUM ANALYZE")
        read(here.source, "work", 20_000)
        database = here.new_target()
        here.pgsub(database, "run", "--endpos", "now")
        put_on_slow_disk(here.target)  # whose restart empties the cache
        with running(here.environment(database)):
            here.pgsub(database, "wait")
            cut_over(here.environment(database))
        return read(here.target, database, 1000), read(here.source, "work", 1000)


def run(rounds: int) -> None:
    print("\nthe first thousand reads after done, on a slow disk")
    moves = [one_move() for _ in range(rounds)]
    show("on the target", [target for target, _ in moves], "ms")
    show("on the warm source", [source for _, source in moves], "ms")
    print(f"  {median(target / source for target, source in moves):.2f} times as long (goal: at most 2)")
