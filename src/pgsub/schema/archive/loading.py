"""Reads the entries from a file of pg_dump's custom format, with pgdumplib."""

import sys
from pathlib import Path

from pgdumplib.dump import Dump
from pgdumplib.models import Entry

from pgsub.core.errors import Refused
from pgsub.schema.archive.toc import ANNOTATIONS, NO_ADDRESS, TocEntry, address

_NO_OBJECTS = ("ENCODING", "STDSTRINGS", "SEARCHPATH", "DATABASE", "DATABASE PROPERTIES")


def load(path: Path) -> list[TocEntry]:
    reader = _Reader()
    try:
        reader.load(path)
    except ValueError as error:
        raise Refused(f"cannot read pg_dump's archive: {error}", hint="Upgrade pgdumplib, or pgsub.") from None
    # The reader leaves objects behind only if pgdumplib no longer calls its method.
    return reader.converted + [_converted(entry) for entry in reader.entries if _is_object(entry)]


class _Reader(Dump):
    """Converts each entry once it is read, since pgdumplib's own take several times the memory."""

    def __init__(self) -> None:
        super().__init__()
        self.converted: list[TocEntry] = []

    def _read_entry(self) -> None:
        super()._read_entry()
        if _is_object(self.entries[-1]):
            self.converted.append(_converted(self.entries.pop()))


def _is_object(entry: Entry) -> bool:
    return entry.desc not in _NO_OBJECTS and not _is_about_the_database(entry)


def _is_about_the_database(entry: Entry) -> bool:
    """Whether this is the database's own comment or label. Its SQL has the source's name for the database."""
    return entry.desc in ("COMMENT", "SECURITY LABEL") and (entry.tag or "").startswith("DATABASE ")


def _converted(entry: Entry) -> TocEntry:
    create = (entry.defn or "").strip()
    drop = (entry.drop_stmt or "").strip()
    if (entry.desc, entry.tag) == ("SCHEMA", "public"):  # which every database starts with
        create = 'CREATE SCHEMA IF NOT EXISTS "public";'
        drop = 'DROP SCHEMA "public";'
    # Both sides' archives have mostly the same texts, which then share their memory.
    texts = (entry.desc, entry.namespace, entry.tag, create, drop, entry.owner)
    kind, schema, name, create, drop, owner = (sys.intern(text or "") for text in texts)
    return TocEntry(
        entry.dump_id,
        kind,
        schema,
        name,
        create,
        drop,
        owner,
        tuple(entry.dependencies),
        NO_ADDRESS if entry.desc in ANNOTATIONS else address(entry.table_oid, entry.oid),
        access_method=sys.intern(entry.tableam or ""),
        tablespace=entry.tablespace or "",
    )
