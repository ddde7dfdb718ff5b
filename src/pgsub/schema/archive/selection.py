"""Which entries of the source's archive the target is to have. Closures over the archive's graph, with no I/O."""

from collections.abc import Collection
from dataclasses import dataclass, field

from pgsub.model.widths import Widths
from pgsub.schema.archive.toc import ANNOTATIONS, TABLES, Address, Archive, TocEntry

# These belong to no schema, and come with the objects that they are about.
_FOLLOWERS = (*ANNOTATIONS, "CAST", "TRANSFORM")


@dataclass(frozen=True)
class Syncing:
    """What other workers are doing on the target while a schema change is followed. The OIDs are subscribed tables'."""

    unready: set[int]
    busy: set[int]  # being copied, or having an index built or a constraint validated
    set_aside: set[str]  # the identities of checks that have failed on the source's own rows


@dataclass(frozen=True)
class Scope:
    """What a comparison covers, and what the stream does with those tables. Tables are given by their source OIDs."""

    tables: set[int]  # wanted, with their indexes, constraints, triggers and policies
    schemas: set[str] | None = None  # whose other objects are wanted too. None is all, and what lies outside any.
    left_out: set[int] = field(default_factory=set)  # neither they nor anything that depends on them is wanted
    skipped: set[Address] = field(default_factory=set)  # the same, for other objects
    whole: bool = False  # whether the database itself moves, with its properties
    # What the stream does with the tables:
    streamed_by: dict[int, set[int]] = field(default_factory=dict)  # the subscribed tables that bring each one's rows
    made_by_user: set[int] = field(default_factory=set)
    vacant: set[int] = field(default_factory=set)  # by their OIDs on the target: empty tables that get no rows
    partial: set[int] = field(default_factory=set)  # subscribed tables of which the target does not get every row
    large: set[int] = field(default_factory=set)
    copies: bool = True  # whether their rows are still to come
    creates: bool = True  # else the user has made all the tables, and nothing is created before the cutover
    has_created: bool = False  # whether pgsub has created any of them
    is_first: bool = False  # whether the subscription is being created
    is_over: bool = False  # whether it has been cut over
    silenced: bool = True  # whether the target's role can silence triggers and foreign keys
    syncing: Syncing | None = None  # only for following
    widths: Widths = field(default_factory=Widths)


def select(
    archive: Archive, scope: Scope, absent: Collection[Address], extensions: Collection[Address]
) -> list[TocEntry]:
    """Return the wanted entries with all that they need, in the archive's order.

    `absent` is what is left out, with its dependents. `extensions` are wanted whichever schemas are selected.
    """
    unwanted = {entry.id for entry in left_out(archive, absent)}

    def is_wanted(entry: TocEntry) -> bool:
        if entry.id in unwanted:
            return False
        if entry.table:
            return entry.table in scope.tables and not (
                entry.kind.startswith("PUBLICATION") and scope.schemas is not None
            )
        if scope.schemas is None or entry.address in extensions:
            return True
        return (entry.name if entry.kind == "SCHEMA" else entry.schema) in scope.schemas

    wanted = [entry for entry in archive if is_wanted(entry) and entry.kind not in _FOLLOWERS]
    chosen = {entry.id for entry in archive.with_prerequisites(wanted)}
    for entry in archive:
        if entry.kind in _FOLLOWERS and entry.id not in unwanted:
            needs = archive.needs(entry)
            comes_along = bool(needs) and (not entry.table or entry.table in scope.tables)
            if all(each.id in chosen for each in needs) and (comes_along or is_wanted(entry)):
                chosen.add(entry.id)
            elif entry.kind in ("CAST", "TRANSFORM") and is_wanted(entry):
                chosen.update(each.id for each in archive.with_prerequisites([entry]))
    return [entry for entry in archive if entry.id in chosen]


def left_out(archive: Archive, absent: Collection[Address]) -> list[TocEntry]:
    """The entries that the target does without, if it lacks the `absent` objects.

    Leaving something out never exposes rows: a table that loses a restrictive policy loses its permissive ones too.
    """
    entries = archive.closure((entry for entry in archive if entry.address in absent), lambda e: _losing(archive, e))
    return archive.with_dependents(closing(archive, entries)) + entries


def _losing(archive: Archive, entry: TocEntry) -> list[TocEntry]:
    """An entry's dependents, apart from tables. The subscription's own selection decides about those."""
    return [each for each in archive.needed_by(entry) if each.kind not in TABLES]


def closing(archive: Archive, lacking: Collection[TocEntry]) -> list[TocEntry]:
    """The permissive policies that must go, if the target lacks these entries."""
    tables = {entry.table for entry in lacking if is_restrictive(entry)}
    return [e for e in archive if e.kind == "POLICY" and e.table in tables and not is_restrictive(e)] if tables else []


def is_restrictive(entry: TocEntry) -> bool:
    return entry.kind == "POLICY" and entry.says(" AS RESTRICTIVE ")
