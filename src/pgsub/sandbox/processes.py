"""Runs pgsub as a user would, and finds its workers by their titles."""

import os
import subprocess
from pathlib import Path

from pgsub.pg import programs


def command(*arguments: str) -> list[str]:
    return programs.python("-m", "pgsub", *arguments)


def environment(source: str, target: str) -> dict[str, str]:
    return {**os.environ, "PGSUB_SOURCE": source, "PGSUB_TARGET": target, "PGSUB_NAME": "default"}


def workers(runner: int) -> dict[int, str]:
    """The titles of a runner's children, by pid."""
    if not Path("/proc/self/stat").exists():
        listed = subprocess.run(["pgrep", "-lfP", str(runner)], capture_output=True, text=True, check=False).stdout
        return {int(pid): title for pid, title in (line.split(None, 1) for line in listed.splitlines())}
    found = {}
    for process in Path("/proc").glob("[0-9]*"):
        try:
            if int((process / "stat").read_text().rpartition(")")[2].split()[1]) == runner:
                found[int(process.name)] = (process / "cmdline").read_text().replace("\0", " ").strip()
        except OSError:
            continue  # it has just ended
    return found
