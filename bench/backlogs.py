"""Drains a backlog. Every contestant's slot is made first, so they all read the same WAL."""

import threading
from collections import defaultdict
from functools import partial

from bench.arena import BUILTIN, Arena, put_on_slow_disk
from bench.measure import Sample, measure
from bench.workloads import Backlog
from pgsub.core.lsn import Lsn
from pgsub.pg.sessions import Endpoints
from pgsub.sandbox.proxy import Proxy
from pgsub.source import slots
from pgsub.stream.reader import Stream


def run(arena: Arena, work: Backlog, rounds: int, quick: bool) -> dict[str, list[Sample]]:
    source, target = arena.source, arena.target
    first = [work.schema, "CREATE TABLE finished (last text PRIMARY KEY)", "VACUUM ANALYZE"]
    arena.sql(source, "work", *first, "CREATE PUBLICATION everything FOR ALL TABLES")
    template = arena.new_target()
    arena.sql(target, template, *first, work.target_only)

    writers = {"pgsub" if count == 1 else f"pgsub, {count} writers": count for count in work.writers}
    names = [*(list(BUILTIN)[: 1 if quick else 2] if work.peers else ()), *writers]
    contestants = [(name, arena.new_target(template)) for _ in range(rounds) for name in names]
    for name, database in contestants:
        if name in BUILTIN:
            arena.subscribe(database, "copy_data = false, enabled = false" + BUILTIN[name])
        else:
            arena.pgsub(database, "run", "--no-copy-data", "--endpos", "now", *work.options)
    start = arena.sql(source, "work", "SELECT lsn FROM pg_create_logical_replication_slot('floor', 'pgoutput')")
    end = arena.sql(
        source,
        "work",
        f"""DO $$ #variable_conflict use_variable
            <<work>> DECLARE n int8; BEGIN
            FOR i IN 1..{work.count} LOOP n := i; {work.transaction}; COMMIT; END LOOP; END $$""",
        "INSERT INTO finished VALUES ('the last transaction')",
        "SELECT pg_current_wal_flush_lsn()",
    )
    arena.sql(source, "work", "VACUUM ANALYZE")  # or autovacuum would run during someone's turn

    def builtin(database: str) -> None:
        arena.sql(target, database, f"ALTER SUBSCRIPTION {database} ENABLE")
        arena.until(database, "SELECT count(*) FROM finished")

    if work.slow_disk:
        put_on_slow_disk(target)
    samples = defaultdict(list)
    with Proxy(target.port, work.round_trip) as proxy:
        for name, database in contestants:
            port = proxy.port if work.round_trip else None
            drain = partial(arena.pgsub, database, "run", "--endpos", end, "--writers", writers.get(name), port=port)
            samples[name].append(measure(source, target, partial(builtin, database) if name in BUILTIN else drain))
            if work.before_check:
                arena.sql(target, database, work.before_check)
            arena.check_and_drop(database)
    if work.bare and not quick:
        samples["floor: decoding alone"].append(measure(source, target, partial(decode, arena, Lsn.parse(start))))
        bare = partial(arena.sql, target, template, "SET work_mem = '256MB'", work.bare)
        samples["floor: bare writes alone"].append(measure(source, target, bare))
    return samples


def decode(arena: Arena, start: Lsn) -> None:
    """Take the stream off the socket and throw it away."""
    endpoints = Endpoints(arena.source.conninfo("work"), "", "bench")
    stream = Stream(slots.connect(endpoints, "floor"), threading.Event())
    with endpoints.source("floor") as source:
        stream.start(source, "floor", start, ["everything"], binary=True, connect=partial(endpoints.source, "floor"))
    while b"the last transaction" not in stream.peek(None).block[-4096:]:
        stream.pop()
    stream.close()
