"""Times a piece of work, with the CPU that each party spends on it."""

import os
import subprocess
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from pgsub.sandbox import processes
from pgsub.sandbox.server import Server


@dataclass
class Sample:
    seconds: float
    source_cpu: float
    client_cpu: float
    target_cpu: float
    megabytes: float  # of the client's largest process


def server_cpu(server: Server) -> float:
    """The postmaster's and all its children's, living or dead."""
    postmaster = int((server.data / "postmaster.pid").read_text().split()[0])
    ticks = 0
    for pid in (postmaster, *processes.workers(postmaster)):
        with suppress(OSError):
            ticks += sum(map(int, Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:15]))
    return ticks / os.sysconf("SC_CLK_TCK")


def shell(*command: object, env: dict[str, str] | None = None) -> tuple[float, float]:
    """Returns the command's CPU seconds and peak megabytes."""
    with subprocess.Popen(
        list(map(str, command)), env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    ) as process:
        said = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = status
    if status:
        raise SystemExit(f"{command[0]} failed:\n{said.decode()[-2000:]}")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def measure(source: Server, target: Server, work: Callable[[], tuple[float, float] | None]) -> Sample:
    for server in (source, target):
        with server.connect() as conn:
            conn.execute("CHECKPOINT")
    os.sync()
    before = server_cpu(source), server_cpu(target)
    began = time.monotonic()
    cpu, megabytes = work() or (0, 0)
    seconds = time.monotonic() - began
    return Sample(seconds, server_cpu(source) - before[0], cpu, server_cpu(target) - before[1], megabytes)


def report(title: str, samples: dict[str, list[Sample]], goal: float | None) -> None:
    """The ratio is the first peer's time over each one's, round by round."""
    print(f"\n{title}" + (f"  (goal for pgsub: {goal})" if goal else ""))
    print(f"  {'':26}{'ratio':>6}{'seconds':>9}   CPU: {'source':>6}{'client':>8}{'target':>8}{'peak MB':>9}")
    base = next(iter(samples.values()))
    for name, rounds in samples.items():
        ratio = median(first.seconds / each.seconds for first, each in zip(base, rounds, strict=False))
        seconds, source, client, target, megabytes = (
            median(getattr(each, key) for each in rounds) for key in vars(rounds[0])
        )
        memory = f"{megabytes:9.0f}" if megabytes else f"{'-':>9}"
        print(f"  {name:26}{ratio:6.2f}{seconds:9.2f}{source:14.2f}{client:8.2f}{target:8.2f}{memory}", flush=True)
