"""What it costs a copy to change its snapshot again and again, while the application writes."""

import subprocess
import tempfile
from functools import partial
from pathlib import Path

from bench.arena import arena
from bench.measure import Sample, measure, report
from pgsub.sandbox.server import find_programs

ROWS = 8_000_000
CHANGES = 10
TABLE = f"""CREATE TABLE big (id int PRIMARY KEY, n int, pad text);
INSERT INTO big SELECT g, 0, repeat(md5(g::text), 6) FROM generate_series(1, {ROWS}) g"""
WRITE = f"\\set id random(1, {ROWS})\nUPDATE big SET n = n + 1 WHERE id = :id;\n"


def run(rounds: int) -> None:
    samples: dict[str, list[Sample]] = {"one snapshot": [], f"about {CHANGES} snapshots": []}
    with arena(find_programs(18)) as here, tempfile.NamedTemporaryFile("w") as script:
        here.sql(here.source, "work", TABLE, "VACUUM ANALYZE")
        Path(script.name).write_text(WRITE)
        load = [here.source.bin / "pgbench", "-n", "-R200", "-T9999", "-f", script.name, here.source.conninfo("work")]
        with subprocess.Popen(load, stdout=subprocess.DEVNULL) as application:
            for _ in range(1 + rounds):  # The first copy is slow for other reasons, such as files that must grow.
                age = 900.0
                for times in samples.values():
                    database = here.new_target()
                    copy = partial(here.pgsub, database, "run", "--endpos", "now", "--max-snapshot-age", str(age))
                    times.append(measure(here.source, here.target, copy))
                    age = max(1, 2 * times[-1].seconds / CHANGES)  # A snapshot is changed at half of its age.
                    here.pgsub(database, "drop", "--yes")
                    here.sql(here.target, "postgres", f"DROP DATABASE {database} WITH (FORCE)")
            application.terminate()
    report(
        f"a copy of {ROWS:,} rows under 200 writes a second", {name: each[1:] for name, each in samples.items()}, 0.8
    )
