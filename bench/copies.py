"""From an empty target to ready."""

import shutil
import tempfile
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path

from bench.arena import BUILTIN, Arena
from bench.measure import Sample, measure, shell
from bench.workloads import Copy
from pgsub.runner.options import DEFAULT_JOBS

Usage = tuple[float, float] | None


def pgsub(arena: Arena, database: str) -> Usage:
    return arena.pgsub(database, "run", "--endpos", "now")


def builtin(options: str, arena: Arena, database: str) -> Usage:
    """It needs the schema first, indexes included."""
    script = '"$1/pg_dump" --schema-only --no-publications "$2" | "$1/psql" -Xq -v ON_ERROR_STOP=1 "$3"'
    usage = shell(
        "sh", "-c", script, "sh", arena.source.bin, arena.source.conninfo("work"), arena.target.conninfo(database)
    )
    arena.subscribe(database, "copy_data = true" + options)
    arena.until(database, "SELECT bool_and(srsubstate = 'r') FROM pg_subscription_rel")
    return usage


def dump_and_restore(arena: Arena, database: str) -> Usage:
    """With jobs, which takes a folder between the two."""
    script = '"$1/pg_dump" -Fd -Z0 -j $4 --no-publications -f "$5" "$2" && "$1/pg_restore" -j $4 -d "$3" "$5"'
    with tempfile.TemporaryDirectory() as folder:
        addresses = arena.source.conninfo("work"), arena.target.conninfo(database)
        return shell("sh", "-c", script, "sh", arena.source.bin, *addresses, DEFAULT_JOBS, folder)


def pgcopydb(arena: Arena, database: str) -> Usage:
    source, target = (
        f"postgresql://postgres@127.0.0.1:{s.port}/{d}" for s, d in ((arena.source, "work"), (arena.target, database))
    )
    with tempfile.TemporaryDirectory() as folder:
        environment = {"PATH": f"{arena.source.bin}:/usr/bin:/bin", "HOME": folder}
        return shell(
            shutil.which("pgcopydb"), "clone", "--dir", folder, "--source", source, "--target", target, env=environment
        )


PEERS: dict[str, Callable[[Arena, str], Usage]] = {
    **{name: partial(builtin, options) for name, options in BUILTIN.items()},
    "pg_dump, pg_restore": dump_and_restore,
    "pgcopydb": pgcopydb,
    "pgsub": pgsub,
}
DEBIAN = Path("/usr/lib/postgresql/15/bin")


def has_pgcopydb() -> bool:
    return bool(shutil.which("pgcopydb")) and (DEBIAN / "postgres").exists()


def run(arena: Arena, work: Copy, rounds: int, names: list[str], floors: bool) -> dict[str, list[Sample]]:
    source, target = arena.source, arena.target
    arena.sql(source, "work", work.schema, work.rows, work.indexes, "VACUUM ANALYZE")
    arena.sql(source, "work", "CREATE PUBLICATION everything FOR ALL TABLES")
    samples = defaultdict(list)
    for _ in range(rounds):
        for name in names:
            database = arena.new_target()
            samples[name].append(measure(source, target, partial(PEERS[name], arena, database)))
            if name == "pgsub" and floors:
                verify = measure(source, target, partial(arena.pgsub, database, "verify"))
                samples["pgsub verify, afterwards"].append(verify)
            if name == "pgsub":
                arena.pgsub(database, "drop", "--yes")
            arena.check_and_drop(database)
    if work.floor_table and floors:
        file, database = target.home / "rows", arena.new_target()
        read = partial(arena.sql, source, "work", f"COPY {work.floor_table} TO '{file}' (FORMAT binary)")
        write = partial(
            arena.sql,
            target,
            database,
            work.schema,
            f"COPY {work.floor_table} FROM '{file}' (FORMAT binary)",
            work.indexes,
        )
        samples["floor: reading alone"].append(measure(source, target, read))
        samples["floor: bare writes alone"].append(measure(source, target, write))
    return samples
