"""Reads statements and their values from a server's log: csvlog, jsonlog or plain, and each of them gzipped.

A log is read as a stream. It may begin or end in the middle of a record, which is then left out.
"""

import csv
import gzip
import io
import json
import re
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from pathlib import Path

from pgsub.core.errors import Usage
from pgsub.move.queries import text
from pgsub.move.queries.workload import LONGEST_STATEMENT, Client, Workload

_EXAMPLES = 5
_MOST_CLIENTS = 10_000
_LINES_TO_TELL_BY = 2000
_LONGEST_RECORD = 2 * LONGEST_STATEMENT

_TIME = r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d(?:\.\d+)? [\w+-]+"
_CSV_START = re.compile(rf'"?{_TIME}"?,')
_CSV_SEVERITY = 11
_CSV_RECORD = (5, 1, 2, 13, 14, 22)  # the columns that have the fields of a _Record
_SEVERITY = re.compile(r"(?<![A-Z])(LOG|DETAIL|ERROR|STATEMENT|HINT|CONTEXT|WARNING|FATAL|NOTICE|LOCATION):  ")
# The usual values of log_line_prefix: that of RDS, that of Debian, and those that pgBadger suggests.
_PREFIXES = [
    re.compile(r":(?P<user>[^:@]*)@(?P<database>[^:]*):\[\d+\]:$"),
    re.compile(r"user=(?P<user>[^,\s]*), ?db=(?P<database>[^,\s]*)"),
    re.compile(r"db=(?P<database>[^,\s]*), ?user=(?P<user>[^,\s]*)"),
    re.compile(r"\] (?P<user>.+)@(?P<database>[^@]+) $"),
    re.compile(r"(?P<user>[^\s:\]]+)@(?P<database>[^\s:\[]+)"),
]
_PROCESS = re.compile(r"\[(\d+)[\]-]")
_MESSAGE = re.compile(
    r"(?:00000: )?(?:duration: (?P<took>[\d.]+) ms\s*)?(?P<sent>statement: |execute (?!fetch from )[^:]*: |\Z)"
)
_VALUE = re.compile(r"(\$\d+) = (NULL|'(?:[^']++|'')*+')")


@dataclass(slots=True)
class _Record:
    session: str
    user: str | None
    database: str | None
    message: str
    detail: str = ""
    application: str = ""


def read(path: Path, workloads: Mapping[str, Workload], role: str | None) -> set[str]:
    """Add each statement to its database's workload. Returns the names of the other databases that have sent any.

    `role` stands in where the log names none. A statement with no database goes to every workload.
    """
    others: set[str] = set()
    clients: dict[tuple[str, str | None, str], Client] = {}
    for record in _records(path):
        if record.application.startswith("pgsub ") or not (found := _MESSAGE.match(record.message)):
            continue
        named, user = (name and _decoded(name, "utf-8") for name in (record.database, record.user))
        if named and named not in workloads:
            others.add(named)
            continue
        for database in [named] if named else workloads:
            workload = workloads[database]
            key = (record.session, user, database)
            client = clients.pop(key, None) or Client(workload, user or role, _EXAMPLES)
            clients[key] = client  # so the first one is the one that has been silent for longest
            if found["sent"]:
                statement = _decoded(record.message[found.end() :], workload.codec)
                values = dict(_VALUE.findall(_decoded(record.detail, workload.codec)))
                client.sends("" if text.is_pgsubs(statement) else statement, values)
            if found["took"]:
                client.took(float(found["took"]))
        if len(clients) > _MOST_CLIENTS:
            del clients[next(iter(clients))]
    return others


def _decoded(logged: str, codec: str) -> str:
    """One log has each database's statements in that database's encoding."""
    return logged if logged.isascii() else logged.encode(errors="surrogateescape").decode(codec, "replace")


def lines_of(path: Path, *, errors: str, newline: str | None) -> Iterator[str]:
    """A line that is too long comes in parts. A gzipped file that is cut ends where it is cut."""
    try:
        raw = gzip.GzipFile(path) if path.suffix.lower() == ".gz" else path.open("rb")
        with io.TextIOWrapper(raw, "utf-8-sig", errors, newline) as file, suppress(EOFError):
            for line in iter(partial(file.readline, _LONGEST_RECORD), ""):
                yield line.replace("\r\n", "\n")
    except UnicodeDecodeError:
        raise Usage(f"{path} is not in UTF-8", hint="Save it as UTF-8.") from None
    except (OSError, zlib.error) as error:
        raise Usage(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None


def _records(path: Path) -> Iterator[_Record]:
    # A carriage return ends no line, or else a value could pass for a further record, of any role.
    lines = lines_of(path, errors="surrogateescape", newline="\n")
    seen: list[str] = []
    for line in islice(lines, _LINES_TO_TELL_BY):
        seen = [line]
        if reader := _reader_of(line):
            return reader(chain(seen, lines))
    if not seen:
        return iter(())
    raise Usage(
        f"{path} is no log of PostgreSQL",
        hint="--log takes a csvlog, a jsonlog or a plain log in English, gzipped if named .gz. --file takes SQL.",
    )


def _reader_of(line: str) -> Callable[[Iterable[str]], Iterator[_Record]] | None:
    if line.startswith("{") and '"error_severity"' in line:
        return _from_json
    if _CSV_START.match(line):
        return _from_csv
    return _from_plain if _SEVERITY.search(line) else None


def _from_json(lines: Iterable[str]) -> Iterator[_Record]:
    for line in lines:
        with suppress(ValueError, KeyError, TypeError):
            found = json.loads(line)
            if found["error_severity"] == "LOG":
                session, detail = str(found.get("session_id")), found.get("detail", "")
                application = found.get("application_name", "")
                yield _Record(session, found.get("user"), found.get("dbname"), found["message"], detail, application)


def _from_csv(lines: Iterable[str]) -> Iterator[_Record]:
    csv.field_size_limit(max(csv.field_size_limit(), 2 * _LONGEST_RECORD))
    parts: list[str] = []
    size = quotes = 0
    for line in lines:
        size += len(line)
        quotes += line.count('"')
        parts += [line] if size <= _LONGEST_RECORD else []
        if quotes % 2 == 0 and line.endswith("\n"):  # Otherwise the record goes on.
            with suppress(csv.Error, IndexError):
                fields = next(csv.reader(parts), [])
                if fields[_CSV_SEVERITY] == "LOG" and size <= _LONGEST_RECORD:
                    yield _Record(*(fields[place] for place in _CSV_RECORD))
            parts = []
            size = quotes = 0


def _entries(lines: Iterable[str]) -> Iterator[str]:
    """A plain log's messages. The server begins each further line of one with a tab."""
    parts: list[str] = []
    size = 0
    for line in chain(lines, [""]):
        if parts and not line.startswith("\t") and parts[-1].endswith("\n"):
            if size <= _LONGEST_RECORD:
                yield "".join(parts)[:-1]
            parts = []
            size = 0
        size += len(line)
        if size > _LONGEST_RECORD:
            parts = []  # Only its end is still looked for.
        parts.append(line.removeprefix("\t"))


def _from_plain(lines: Iterable[str]) -> Iterator[_Record]:
    last: _Record | None = None  # Its values are in the next entry.
    for entry in _entries(lines):
        if not (severity := _SEVERITY.search(entry)):
            continue
        if last:
            last.detail = entry[severity.end() :] if severity[1] == "DETAIL" else ""
            yield last
            last = None
        if severity[1] == "LOG":
            prefix = entry[: severity.start()]
            sender = next(filter(None, (each.search(prefix) for each in _PREFIXES)), None)
            user, database = sender.group("user", "database") if sender else (None, None)
            process = _PROCESS.search(prefix)
            last = _Record(process[1] if process else "", user, database, entry[severity.end() :])
    yield from [last] if last else []
