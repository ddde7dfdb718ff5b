"""Finds PostgreSQL's programs on this machine, or fetches them from conda-forge into a cache folder.

programs.toml pins each package and its checksum. A fetched version counts only once its marker file exists, so an
interrupted download is never used.
"""

import fcntl
import logging
import os
import re
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

from pgsub.core.errors import Refused, Transient, one_line

log = logging.getLogger(__name__)

MAJORS = range(13, 19)  # Any of these serves the demo. Nothing else is limited to them.
_INSTALLED = ("usr/lib/postgresql/*/bin", "usr/pgsql-*/bin", "opt/homebrew/opt/postgresql*/bin", "usr/local/pgsql/bin")
_COMPLETE = ".complete"


def cache() -> Path:
    """Return the cache folder. Root's is outside its home, which the user that its servers run as cannot enter.

    A container's user may have no home at all.
    """
    if chosen := os.environ.get("PGSUB_CACHE"):
        return Path(chosen).absolute()
    if os.geteuid() != 0:
        with suppress(RuntimeError):
            return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "pgsub")
    return Path("/var/cache/pgsub")


def _folders(majors: Sequence[int]) -> Iterator[Path]:
    prefixes = (cache() / str(major) for major in majors)
    yield from (prefix / "bin" for prefix in prefixes if os.access(prefix / _COMPLETE, os.F_OK))
    yield from map(Path, os.get_exec_path())
    for pattern in _INSTALLED:
        yield from sorted(Path("/").glob(pattern), reverse=True)


def _major(program: Path) -> int:
    output = subprocess.run([program, "--version"], capture_output=True, text=True, check=False).stdout
    return int(found[1]) if (found := re.search(r"\) (\d+)", output)) else 0


def installed(programs: Sequence[str], majors: Sequence[int]) -> Path | None:
    """A folder that has all the programs, in the first of these versions that any folder has."""
    found: dict[int, Path] = {}
    for candidates in _folders(majors[:1]), _folders(majors[1:]):
        for candidate in candidates:
            if candidate not in found.values() and all(os.access(candidate / name, os.X_OK) for name in programs):
                found.setdefault(_major(candidate / programs[0]), candidate)
                if majors[0] in found:
                    return found[majors[0]]
    return next((found[major] for major in majors if major in found), None)


def can_fetch() -> bool:
    return find_spec("rattler") is not None


def find(programs: Sequence[str], majors: Sequence[int]) -> Path:
    """Return an installed folder that has the programs, or else fetch the first of the versions."""
    if folder := installed(programs, majors):
        return folder
    if not can_fetch():
        raise Refused(
            f"found no {' and '.join(programs)} of PostgreSQL {majors[0]}",
            hint="Install them and put their folder on PATH, or let pgsub fetch them: pip install py-rattler",
        )
    return _fetch(majors[0])


def python(*arguments: str) -> list[str]:
    """The command for a child interpreter. Without -P, a script in the working directory could pass for a module."""
    return [sys.executable, "-P", *arguments]


def _fetch(major: int) -> Path:
    package = f"PostgreSQL {major}"
    prefix = cache() / str(major)
    try:
        prefix.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        message = f"cannot fetch {package} into {cache()}: {error.strerror}"
        raise Refused(message, hint="Set PGSUB_CACHE to a folder that you may write to.") from None
    with (cache() / f"{major}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (prefix / _COMPLETE).exists():
            log.info("fetching %s from conda-forge into %s", package, prefix)
            command = python("-m", "pgsub.pg.fetching", str(major), str(prefix))
            done = subprocess.run(command, capture_output=True, text=True, check=False, umask=0o022)
            if done.returncode:
                raise Transient(f"cannot fetch {package} from conda-forge: {one_line(done.stderr)[-300:]}")
            for each in (cache(), prefix):
                each.chmod(0o755)
            (prefix / _COMPLETE).touch()
    return prefix / "bin"
