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
_SENDING_COMMAND = re.compile(
    r"\\(g[a-z]*|crosstabview|watch)\b[^'\"\n]*$"
)  # It ends a statement, as a semicolon does.


def read(path: Path, workload: Workload, role: str | None) -> None:
    client = Client(workload, role or "", _EXAMPLES)
    for statement in _statements(path):
        if statement is None:
            workload.passed_over[Obstacle.OPEN_QUOTE] += 1
        else:
            client.sends(statement)


def _statements(path: Path) -> Iterator[str | None]:
    lines = logs.lines_of(path)
    pending = ""
    for line in lines:
        if "\0" in line:
            raise Usage(f"{path} is no SQL script in UTF-8")
        if len(pending) > 16 * LONGEST_STATEMENT:
            raise Usage(f"{path} has a statement of over 16 MB, or a quote that is not closed")
        if (command := _SENDING_COMMAND.search(line)) and text.split(pending + line[: command.start()]):
            line = line[: command.start()] + ";"
        if line.lstrip().startswith("\\") and text.split(pending):
            complete = [line] if _COPY_FROM_SCRIPT.match(line) else []
        else:
            pending += line
            *complete, pending = (";" in line and text.split(pending)) or [pending]
        yield from complete
        if complete and _COPY_FROM_SCRIPT.match(text.shape(complete[-1])):
            next((row for row in lines if row.strip() == "\\."), None)
    yield pending if text.split(pending) else None
