"""Steady load for a long time: python -m bench.soak [MINUTES]. Prints what must stay flat, and fails if it does not."""

import subprocess
import sys
import time
from pathlib import Path

from pgsub.api import Subscriber
from pgsub.sandbox import processes
from pgsub.sandbox.server import Server, find_programs, free_port

minutes = float(sys.argv[1]) if len(sys.argv) > 1 else 30
folder = find_programs(18)
STATE = """SELECT sum(pg_total_relation_size(oid))::int8 FROM pg_class
           WHERE relnamespace = 'pgsub'::regnamespace AND relkind = 'r'"""

with Server(folder) as source, Server(folder) as target, target.connect() as conn:
    subprocess.run([folder / "pgbench", "-iq", source.conninfo()], check=True, capture_output=True)
    subscriber = Subscriber(source.conninfo(), target.conninfo())
    command = processes.command("run", "--set-replica-identity", "--metrics", f"127.0.0.1:{free_port()}")
    runner = subprocess.Popen(
        command, env=processes.environment(source.conninfo(), target.conninfo()), stderr=subprocess.DEVNULL
    )
    load = subprocess.Popen(
        [folder / "pgbench", "-n", "-R200", f"-T{minutes * 60 + 60:.0f}", source.conninfo()], stdout=subprocess.DEVNULL
    )
    try:
        subscriber.wait(60)
        samples = []
        print("minute  memory MB  open files  state kB  retained WAL MB")
        for step in range(1, 31):
            time.sleep(minutes * 2)
            pids = [Path(f"/proc/{pid}") for pid in (runner.pid, *processes.workers(runner.pid))]
            memory = sum(int((pid / "statm").read_text().split()[1]) for pid in pids) / 256
            files = sum(len(list((pid / "fd").iterdir())) for pid in pids)
            retained = subscriber.status().slots[0].retained_bytes / 2**20
            samples.append((memory, files, conn.execute(STATE).fetchone()[0] / 1024, retained))
            print(
                f"{step * minutes / 30:6.1f} {memory:10.1f} {files:11} {samples[-1][2]:9.0f} {retained:16.1f}",
                flush=True,
            )
        equal = subscriber.verify().equal
    finally:
        for process in (load, runner):
            process.terminate()
            process.wait()
first, last = ([max(column) for column in zip(*part, strict=True)] for part in (samples[:10], samples[-10:]))
flat = all(late <= early * slack for early, late, slack in zip(first, last, (1.1, 1.1, 1.5, 2), strict=True))
print(f"{'flat' if flat else 'GROWING'}, {'equal' if equal else 'DIFFERENT'}")
sys.exit(not (flat and equal))
