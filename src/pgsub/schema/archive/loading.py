"""Reads the table of contents from a file of pg_dump's custom format, as pg_backup_archiver.c writes it."""

import re
import sys
from pathlib import Path
from typing import BinaryIO

from pgsub.core.errors import Refused
from pgsub.schema.archive.toc import ANNOTATIONS, NO_ADDRESS, TocEntry, address

_VERSIONS = range(14, 17)  # of the format, after "1.". pg_dump 13 writes the first, and 17 to 19 the last.
_NO_OBJECTS = ("ENCODING", "STDSTRINGS", "SEARCHPATH", "DATABASE", "DATABASE PROPERTIES")
_NAME = '"(?:[^"]|"")*"'
_COLUMN_OPTIONS = re.compile(rf"(\nALTER (?:FOREIGN )?TABLE ONLY {_NAME}\.{_NAME} ALTER COLUMN {_NAME} SET )\((.*)\);")
_OWN_OPTION = "pg_attver="


def load(path: Path) -> list[TocEntry]:
    with path.open("rb") as file:
        reader = _Reader(file)
        entries = (reader.entry() for _ in range(reader.number()))
        return [entry for entry in entries if entry.kind not in _NO_OBJECTS and not _is_about_the_database(entry)]


def _is_about_the_database(entry: TocEntry) -> bool:
    """Whether this is the database's own comment or label. Its SQL has the source's name for the database."""
    return entry.kind in ("COMMENT", "SECURITY LABEL") and entry.name.startswith("DATABASE ")


def _without_servers_option(create: str) -> str:
    """Minor releases such as 15.20 keep an option of their own on every column, with another value on each server.

    Their pg_dump hides it. An earlier one prints it, and an earlier server refuses it.
    """

    def others(statement: re.Match[str]) -> str:
        options = [each for each in statement[2].split(", ") if not each.startswith(_OWN_OPTION)]
        return f"{statement[1]}({', '.join(options)});" if options else ""

    return sys.intern(_COLUMN_OPTIONS.sub(others, create).strip()) if _OWN_OPTION in create else create


class _Reader:
    def __init__(self, file: BinaryIO) -> None:
        """Reads the header."""
        self._file = file
        major, self._version, _, self._number_bytes, self._offset_bytes, _ = self._bytes(11)[len("PGDMP") :]
        if major != 1 or self._version not in _VERSIONS:
            message = f"pg_dump has written an archive of version {major}.{self._version}, which pgsub cannot read"
            raise Refused(message, hint="Upgrade pgsub, or put an older pg_dump on PATH.")
        self._bytes(1 if self._version >= 15 else 1 + self._number_bytes)  # the compression
        self._bytes(7 * (1 + self._number_bytes))  # the time
        for _ in ("database", "server's version", "pg_dump's version"):
            self._text()

    def _bytes(self, count: int) -> bytes:
        if len(data := self._file.read(count)) < count:
            raise Refused("pg_dump's archive is cut short")
        return data

    def number(self) -> int:
        data = self._bytes(1 + self._number_bytes)
        return int.from_bytes(data[1:], "little") * (-1 if data[0] else 1)

    def _text(self) -> str:
        """NULL is empty. Both sides' archives have mostly the same texts, which then share their memory."""
        return sys.intern(self._bytes(max(0, self.number())).decode())

    def _statement(self) -> str:
        return sys.intern(self._text().strip())

    def entry(self) -> TocEntry:
        number, _has_data = self.number(), self.number()
        catalog, oid, name, kind = self._text(), self._text(), self._text(), self._text()
        _section = self.number()
        create, drop, _copy = self._statement(), self._statement(), self._text()
        schema, tablespace, access_method = self._text(), self._text(), self._text()
        if self._version >= 16:
            _relkind = self.number()
        owner, _with_oids = self._text(), self._text()
        needs = tuple(map(int, iter(self._text, "")))
        self._bytes(1 + self._offset_bytes)  # where its data is
        if (kind, name) == ("SCHEMA", "public"):  # which every database starts with
            create, drop = 'CREATE SCHEMA IF NOT EXISTS "public";', 'DROP SCHEMA "public";'
        place = NO_ADDRESS if kind in ANNOTATIONS else address(catalog, oid)
        return TocEntry(
            number,
            kind,
            schema,
            name,
            _without_servers_option(create),
            drop,
            owner,
            needs,
            place,
            access_method=access_method,
            tablespace=tablespace,
        )
