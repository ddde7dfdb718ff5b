"""An archive's table of contents: one entry for each object, with its SQL and what it depends on. No I/O.

schema/__init__.py explains an entry's address, key and digest. The archive is dumped with every name quoted, which is
what lets `cut` find keywords in SQL without parsing it.
"""

import hashlib
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cache, cached_property

from psycopg import sql

Address = tuple[int, int]  # a catalog and an OID in it
NO_ADDRESS = (0, 0)
PG_POLICY = 3256

TABLES = ("TABLE", "FOREIGN TABLE")
ROUTINES = ("FUNCTION", "PROCEDURE")
VIEWS = ("VIEW", "MATERIALIZED VIEW")
# These only say something about other entries, and have no OID of their own.
ANNOTATIONS = (
    *("COMMENT", "SECURITY LABEL", "ROW SECURITY", "SEQUENCE OWNED BY"),
    *("TABLE ATTACH", "INDEX ATTACH", "USER MAPPING", "SHELL TYPE"),
)
_OWNED = (
    *TABLES,
    *ROUTINES,
    *VIEWS,
    *("AGGREGATE", "COLLATION", "CONVERSION", "DOMAIN", "EVENT TRIGGER", "FOREIGN DATA WRAPPER", "OPERATOR"),
    *("OPERATOR CLASS", "OPERATOR FAMILY", "PROCEDURAL LANGUAGE", "PUBLICATION", "SCHEMA", "SEQUENCE", "SERVER"),
    *("STATISTICS", "TEXT SEARCH CONFIGURATION", "TEXT SEARCH DICTIONARY", "TYPE", "PROPERTY GRAPH"),
)
_UNOWNED = (
    *("ACCESS METHOD", "CAST", "CHECK CONSTRAINT", "CONSTRAINT", "DEFAULT", "EXTENSION", "FK CONSTRAINT", "INDEX"),
    *("MATERIALIZED VIEW DATA", "POLICY", "PUBLICATION TABLE", "PUBLICATION TABLES IN SCHEMA", "RULE"),
    *("TEXT SEARCH PARSER", "TEXT SEARCH TEMPLATE", "TRANSFORM", "TRIGGER"),
)
KNOWN = frozenset((*_OWNED, *_UNOWNED, *ANNOTATIONS))
_NAMED_BY_TABLE = ("CONSTRAINT", "FK CONSTRAINT", "CHECK CONSTRAINT", "TRIGGER", "POLICY", "RULE", "DEFAULT")
_WORDS = {
    "ROW SECURITY": "row security on",
    "TABLE ATTACH": "the attachment of partition",
    "INDEX ATTACH": "the attachment of index",
    "SEQUENCE OWNED BY": "the owning column of sequence",
}
# pg_dump has no DROP for these. Each is undone by its own first words, up to a marker, and another ending.
_UNDONE_BY = {
    "COMMENT": (" IS ", " IS NULL;"),
    "SECURITY LABEL": (" IS ", " IS NULL;"),
    "ROW SECURITY": (" ENABLE ROW", " DISABLE ROW LEVEL SECURITY;"),
    "SEQUENCE OWNED BY": (" OWNED BY ", " OWNED BY NONE;"),
    "SEQUENCE": (" ADD GENERATED ", " DROP IDENTITY;"),
}
_QUOTED = re.compile(r"""'[^']*'|"[^"]*\"""")


@dataclass(frozen=True, slots=True)
class TocEntry:
    id: int
    kind: str  # as pg_restore --list shows it
    schema: str
    name: str  # for a part of a table, after that table's name
    create: str
    drop: str = ""
    owner: str = ""
    needs: tuple[int, ...] = ()  # the ids of other entries
    address: Address = NO_ADDRESS
    table: int = 0  # the OID of the table that it is, or is a part of
    access_method: str = ""
    tablespace: str = ""
    key: str = field(init=False)  # identifies the object in any database
    digest: str = field(init=False)

    def __post_init__(self) -> None:
        # Equal hashes share their memory.
        object.__setattr__(self, "key", sys.intern(key_of(self.kind, self.schema, self.name, self.drop)))
        object.__setattr__(self, "digest", sys.intern(hashed(self.key, self.access_method, self.create)))

    @property
    def title(self) -> str:
        name = self.name.replace('"', "")
        if self.kind == "USER MAPPING":
            return name.replace("USER MAPPING", "user mapping for", 1).replace(" SERVER ", " on server ", 1)
        if self.kind in ("COMMENT", "SECURITY LABEL"):
            return f"{self.kind.lower()} on {name}" + (f" in schema {self.schema}" if self.schema else "")
        prefix = f"{self.schema}." if self.schema else ""
        if self.kind in _NAMED_BY_TABLE:
            table, _, part = self.name.partition(" ")
            return f"{self.kind.lower()} {part} on {prefix}{table}"
        return f"{_WORDS.get(self.kind, self.kind.lower())} {prefix}{name}"

    @property
    def label(self) -> str:
        return sql.Identifier(*filter(None, (self.schema, self.name))).as_string()

    @property
    def subject(self) -> str:
        """The words by which ALTER names the object."""
        if not self.drop:  # a partition's index and an identity column's sequence have none
            return f"{self.kind} {self.label}"
        return self.drop.removeprefix("DROP ").removesuffix(";").removesuffix(" CASCADE")

    @property
    def has_owner(self) -> bool:
        return self.kind in _OWNED and bool(self.owner and self.drop)

    @property
    def is_public(self) -> bool:
        """Whether this is the schema public. Every database starts with it, so its entry only gives it an owner."""
        return (self.kind, self.name) == ("SCHEMA", "public")

    @property
    def is_query_of_view(self) -> bool:
        """A view that is part of a cycle has a placeholder in its entry, and its query in a rule's."""
        return self.kind == "RULE" and self.create.startswith("CREATE OR REPLACE VIEW")

    @property
    def is_secret(self) -> bool:
        """Whether the entry's SQL may hold a password, and so must reach no log, report or queued step."""
        return self.kind == "USER MAPPING"

    @property
    def undo(self) -> str:
        """The SQL that removes the object. It never has CASCADE, which pg_dump writes for a base type."""
        if self.drop:
            return f"DROP {self.subject};" if self.drop.startswith("DROP ") else self.drop
        if self.kind == "TABLE ATTACH":
            parent, child = cut(self.create, " ATTACH PARTITION ")
            child = cut(cut(child, " FOR VALUES ")[0], " DEFAULT;")[0]
            return f"{parent.replace(' ONLY ', ' ', 1)} DETACH PARTITION {child};"
        if self.kind in _UNDONE_BY:
            marker, ending = _UNDONE_BY[self.kind]
            return cut(self.create, marker)[0] + ending
        return ""

    def says(self, words: str) -> bool:
        """Whether its SQL has these keywords, outside names and literals."""
        return bool(cut(self.create, words)[1])


_catalog = cache(int)  # Python would keep a number of its own for each address.


def address(catalog: int | str, oid: int | str) -> Address:
    return _catalog(catalog), int(oid)


def key_of(kind: str, schema: str, name: str, drop: str = "") -> str:
    """The key of an entry and of its record. The DROP statement tells apart operators, and names with a space."""
    telling = "" if kind in (*ROUTINES, "AGGREGATE", "RULE", "INDEX") else drop
    return hashed(kind, schema, name, telling)


def hashed(*parts: str) -> str:
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()[:32]


def cut(statement: str, marker: str) -> tuple[str, str]:
    """Split a statement at the first `marker` outside names and literals. The second part is empty without one."""
    at = _QUOTED.sub(lambda found: "_" * len(found[0]), statement).find(marker)
    return (statement, "") if at < 0 else (statement[:at], statement[at + len(marker) :])


class Archive:
    """The entries of one dump, in an order in which they can be restored."""

    def __init__(self, entries: Iterable[TocEntry] = ()) -> None:
        self.by_id = {entry.id: entry for entry in entries}
        self.by_key = {entry.key: entry for entry in self.by_id.values()}
        self.addresses = {entry.address: entry for entry in self.by_id.values() if entry.address != NO_ADDRESS}
        self.tables = {entry.table: entry for entry in self.by_id.values() if entry.kind in TABLES}

    def __iter__(self) -> Iterator[TocEntry]:
        return iter(self.by_id.values())

    def without(self, ids: Collection[int]) -> "Archive":
        return Archive(entry for entry in self if entry.id not in ids) if ids else self

    def needs(self, entry: TocEntry) -> list[TocEntry]:
        return [self.by_id[number] for number in entry.needs if number in self.by_id]

    def needed_by(self, entry: TocEntry) -> list[TocEntry]:
        return self._needed_by.get(entry.id, [])

    @cached_property
    def _needed_by(self) -> defaultdict[int, list[TocEntry]]:
        found = defaultdict(list)
        for entry in self:
            for number in entry.needs:
                found[number].append(entry)
        return found

    def view_of(self, rule: TocEntry) -> TocEntry | None:
        """The view whose query an entry has, if it is such a rule."""
        views = (each for each in self.needs(rule) if each.kind == "VIEW" and rule.is_query_of_view)
        return next((view for view in views if (view.schema, f"{view.name} _RETURN") == (rule.schema, rule.name)), None)

    def with_prerequisites(self, entries: Iterable[TocEntry]) -> list[TocEntry]:
        return self.closure(entries, self.needs)

    def with_dependents(self, entries: Iterable[TocEntry]) -> list[TocEntry]:
        return self.closure(entries, self.needed_by)

    def closure(self, entries: Iterable[TocEntry], step: Callable[[TocEntry], Iterable[TocEntry]]) -> list[TocEntry]:
        """Return the entries and all that `step` leads to from them, in the archive's order."""
        found: set[int] = set()
        waiting = list(entries)
        while waiting:
            entry = waiting.pop()
            if entry.id not in found:
                found.add(entry.id)
                waiting += step(entry)
        return [self.by_id[number] for number in sorted(found, key=lambda number: self._places[number])]

    @cached_property
    def _places(self) -> dict[int, int]:
        return {number: place for place, number in enumerate(self.by_id)}
