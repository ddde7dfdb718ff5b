"""check-queries: its time beside bare statements, and its memory on a long log."""

import tempfile
from functools import partial
from pathlib import Path

from bench.arena import Arena, arena
from bench.measure import Sample, measure, report
from pgsub.sandbox.server import find_programs

TABLES = """CREATE TABLE buyer (id int PRIMARY KEY, name text);
CREATE TABLE purchase (id int PRIMARY KEY, buyer int, note text); CREATE INDEX ON purchase (buyer);
INSERT INTO buyer SELECT g, md5(g::text) FROM generate_series(1, 1000) g;
INSERT INTO purchase SELECT g, g % 1000, md5(g::text) FROM generate_series(1, 100000) g;
GRANT ALL ON buyer, purchase TO pg_monitor"""
KINDS = (
    "SELECT note AS n{} FROM purchase WHERE id = $1",
    "SELECT name, count(*) AS n{} FROM purchase p JOIN buyer b ON b.id = buyer WHERE buyer = $1 GROUP BY 1",
    "UPDATE purchase SET note = note || id WHERE id = $1 RETURNING id AS n{}",
)
LOGGED = """2026-03-01 10:00:00.123 UTC [{0}] postgres@work LOG:  duration: 0.1 ms  execute <unnamed>: {1}
2026-03-01 10:00:00.123 UTC [{0}] postgres@work DETAIL:  parameters: $1 = '{0}'
"""


def numbered(count: int) -> list[str]:
    return [KINDS[number % len(KINDS)].format(number) for number in range(count)]


def subscribed(here: Arena) -> str:
    here.sql(here.source, "work", TABLES, "VACUUM ANALYZE")
    here.pgsub(database := here.new_target(), "run", "--endpos", "now")
    return database


def bare(here: Arena, database: str, statements: list[str]) -> None:
    for server, name in (here.source, "work"), (here.target, database):
        with server.connect(name) as conn:
            conn.prepare_threshold = None
            conn.execute("SET plan_cache_mode = force_generic_plan")
            for number, statement in enumerate(statements):
                conn.execute(f"PREPARE p{number} AS {statement}")
                conn.execute(f"EXPLAIN EXECUTE p{number} (NULL)").fetchall()


def many(rounds: int, count: int = 5000) -> None:
    with arena(find_programs(18)) as here, tempfile.NamedTemporaryFile("w") as script:
        database = subscribed(here)
        statements = numbered(count)
        Path(script.name).write_text(";\n".join(statements))
        check = partial(here.pgsub, database, "check-queries", "--file", script.name)
        peers = {
            "PREPARE and EXPLAIN": partial(bare, here, database, statements),
            "check-queries": check,
            "as another role": partial(check, "--role", "pg_monitor"),
        }
        samples: dict[str, list[Sample]] = {name: [] for name in peers}
        for _ in range(rounds):
            for name, work in peers.items():
                samples[name].append(measure(here.source, here.target, work))
    report(f"{count:,} distinct statements", samples, 0.1)


def long_log(_rounds: int, size: int = 1 << 30) -> None:
    with arena(find_programs(18)) as here, tempfile.NamedTemporaryFile("w") as log:
        database = subscribed(here)
        statements = numbered(1000)
        written = number = 0
        while written < size:
            written += log.write(LOGGED.format(number % 99991, statements[number % len(statements)]))
            number += 1
        log.flush()
        sample = measure(here.source, here.target, partial(here.pgsub, database, "check-queries", "--log", log.name))
    report(f"a log of {size >> 20:,} MB with {number:,} statements, in under 256 MB", {"check-queries": [sample]}, None)


WORKLOADS = {"statements": many, "long-log": long_log}
