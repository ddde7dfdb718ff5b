"""Reads the statements of a SQL script, as psql would send them. Its backslash commands are passed over."""

import re
from collections.abc import Iterator
from pathlib import Path

from pgsub.core.errors import Usage
from pgsub.move.queries import logs, text
from pgsub.move.queries.verdicts import Obstacle
from pgsub.move.queries.workload import LONGEST_STATEMENT, Client, Workload

_EXAMPLES = 1000
_COPY_FROM_SCRIPT = re.compile(r"\\?copy\b.*\bfrom stdin\b", re.IGNORECASE)
# It ends a statement, as a semicolon does.
_SENDING_COMMAND = re.compile(r"\\(g[a-z]*|crosstabview|watch)\b[^'\"\n]*$")


def read(path: Path, workload: Workload, role: str | None) -> None:
    client = Client(workload, role or "", _EXAMPLES)
    for statement in _statements(path):
        if statement is None:
            workload.passed_over[Obstacle.OPEN_QUOTE] += 1
        else:
            client.sends(statement)


def _statements(path: Path) -> Iterator[str | None]:
    lines = logs.lines_of(path, errors="strict", newline=None)
    pending = ""
    for line in lines:
        if "\0" in line:
            raise Usage(f"{path} is no SQL script in UTF-8")
        if len(pending) > 16 * LONGEST_STATEMENT:
            raise Usage(f"{path} has a statement of over 16 MB, or a quote that is not closed")
        if (command := _SENDING_COMMAND.search(line)) and _is_outside_quotes(pending + line[: command.start()]):
            line = line[: command.start()] + ";"
        if line.lstrip().startswith("\\") and _is_outside_quotes(pending):
            complete = [line] if _COPY_FROM_SCRIPT.match(line) else []
        else:
            pending += line
            parts = text.split(pending) if ";" in line else None
            *complete, pending = parts or [pending]
        yield from complete
        if complete and _COPY_FROM_SCRIPT.match(text.shape(complete[-1])):
            _skip_rows(lines)
    yield pending if _is_outside_quotes(pending) else None


def _is_outside_quotes(beginning: str) -> bool:
    return text.split(beginning) is not None


def _skip_rows(lines: Iterator[str]) -> None:
    for line in lines:
        if line.strip() == "\\.":
            return
