"""Turns what a transaction says about the schema into the new states of followed objects, before any is acted on.

This changes nothing on either server. The follower needs the whole picture first, since stopping a copy or adding an
enum label must be committed before the transaction begins.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

from pgsub.model import inference, type_changes
from pgsub.model.changes import affects_rows, left_parents
from pgsub.model.objects import (
    FIRST_USER_OID,
    Definition,
    Description,
    Drop,
    IndexRename,
    Known,
    Rewrite,
    Schema,
    SentColumns,
    Table,
    Type,
    tables_among,
)
from pgsub.model.reading import read_definitions, read_tables
from pgsub.runner.context import Context
from pgsub.runner.following.tables import Tree
from pgsub.subscription.drift.rewrites import Rewrites, with_new_file

_NO_POSITION = "and no event trigger has told where in the stream"


@dataclass
class Survey:
    """What one transaction will do. Objects are given by their OIDs on the source."""

    changed: set[int] = field(default_factory=set)  # in a way that matters to rows
    dropped: set[int] = field(default_factory=set)
    left: set[int] = field(default_factory=set)  # tables that leave a parent
    stale: dict[int, str] = field(default_factory=dict)  # tables with changes of rows that are not streamed, and why
    enums: list[Type] = field(default_factory=list)  # every new state of an enum, in order
    placed: dict[SentColumns, list[Definition]] = field(default_factory=dict)  # what explains each Relation message


class Surveyor:
    """Plays a transaction's descriptions through on a copy of the known objects."""

    def __init__(self, context: Context, known: Mapping[int, Known]) -> None:
        self._context = context
        self._known = dict(known)
        self._found = Survey()

    def survey(self, descriptions: list[Description]) -> Survey:
        found = self._found
        for each in descriptions:
            old = self._known.get(each.oid)
            if old and isinstance(each, Rewrite):
                found.stale.setdefault(each.oid, each.reason)
            elif old and isinstance(each, Drop):
                found.dropped.add(each.oid)
            elif not isinstance(each, SentColumns):
                changed = definitions_after(self._known, each)
                for new in (each, *changed[1:]):  # with its partitions
                    self._mark_stale_if_unplaced(self._known.get(new.oid), new)
                self._note(changed)
            elif isinstance(old, Table) and each.oid not in found.stale and not inference.fits(old, each):
                found.placed[each] = self._place(old, each)
                self._note(found.placed[each])
        return found

    def _note(self, changed: list[Definition]) -> None:
        for new in changed:
            old = self._known.get(new.oid)
            if affects_rows(old, new):
                self._found.changed.add(new.oid)
            if isinstance(old, Table) and isinstance(new, Table) and left_parents(old, new):
                self._found.left.add(new.oid)
            if old and isinstance(new, Type) and new.kind == "enum":
                self._found.enums.append(new)
            self._known[new.oid] = new

    def _mark_stale_if_unplaced(self, old: Known | None, new: Description) -> None:
        """Note the tables whose rows cannot be trusted, since a part of this change has no place in the stream."""
        rels = self._context.rels
        stale = self._found.stale
        if isinstance(old, Type) and isinstance(new, Type):
            if type_changes.gives_new_meaning(old, new) and not inference.has_position(old, new):
                users = (relid for relid, rel in rels.items() if any(each.oid == new.oid for each in rel.source.types))
                stale |= dict.fromkeys(users, f"the type {new.label} has changed, {_NO_POSITION}")
        elif isinstance(old, Table) and isinstance(new, Table) and (columns := inference.changed_columns(old, new)):
            is_placed = all(column.is_fresh for column in columns)
            copied = rels[new.oid].source if new.oid in rels else None
            doubt = None if is_placed else inference.doubt(old, new, copied)
            if reason := doubt or self._rewrite(old, new):
                stale.setdefault(new.oid, f"{reason}, {_NO_POSITION}")

    @cached_property
    def _with_new_file(self) -> dict[int, str]:
        return with_new_file(self._context.source(), self._context.rels)

    def _rewrite(self, old: Table, new: Table) -> str | None:
        context = self._context
        rel = context.rels.get(new.oid)
        if not rel or new.oid in self._found.stale or not (new.is_partitioned or new.oid in self._with_new_file):
            return None
        rewrites = Rewrites(context.source(), context.writer)
        now = read_tables(context.source(), [new.oid]).get(new.oid)
        causes = rewrites.causes(rel, now, old, new) if now else {}
        return next(iter(causes.values()), None)

    def _place(self, old: Table, sent: SentColumns) -> list[Definition]:
        """The definitions, from today's catalog, that give a table the columns which the stream has begun to send.

        Parents and partitions change together. Where nothing can be proven, the table is noted as stale instead.
        """
        tree = Tree(self._known)
        known = tree.tables
        stale = self._found.stale
        current = tables_among(read_definitions(self._context.source(), tree.family([old.oid]) & known.keys()))
        if not (now := current.get(old.oid)):
            stale[old.oid] = f"its columns have changed before it was dropped, {_NO_POSITION}"
            return []
        copied = self._context.rels[old.oid].source
        surviving = {column.attnum for column in now.columns if not column.generated}
        unsent = {column.attnum for column in copied.columns if column.name not in copied.published}
        required = old.by_attnum.keys() & surviving - unsent
        for guess in (inference.with_new_columns, inference.with_current_columns):
            if inference.fits(guessed := guess(old, now), sent, required):
                for oid, table in current.items():
                    self._mark_stale_if_unplaced(known[oid], table)
                if old.oid in stale:
                    return []
                left = inference.without_left_parents(known, current)
                altered = (guess(left.get(oid) or known[oid], table) for oid, table in current.items())
                return [*self._new_types(old, guessed), *left.values(), *altered]
        stale[old.oid] = f"its columns have changed more than once, {_NO_POSITION}"
        return []

    def _new_types(self, old: Table, new: Table) -> list[Definition]:
        """The types and schemas that are not known yet, if the table has begun to use a user-defined type."""
        had = {column.needed_type for column in old.columns}
        if all(column.needed_type in had or column.needed_type < FIRST_USER_OID for column in new.columns):
            return []
        current = read_definitions(self._context.source())
        return [each for oid, each in current.items() if not isinstance(each, Table) and oid not in self._known]


def definitions_after(known: Mapping[int, Known], description: Description) -> list[Definition]:
    """The new definitions that a description stands for, parents first. A table that is not followed has none."""
    old = known.get(description.oid)
    if isinstance(description, Type) and isinstance(old, Type):
        return [inference.with_unseen_labels(old, description)]
    if isinstance(description, Type | Schema):
        return [description]
    if isinstance(description, Table) and isinstance(old, Table):
        return list(_with_partitions(known, old, inference.with_unseen_columns(old, description)))
    if isinstance(description, IndexRename) and isinstance(table := known.get(description.table), Table):
        return [inference.with_index_renamed(table, description)]
    if isinstance(description, Drop) and description.kind == "index":
        tables = tables_among(known).values()
        return [new for table in tables if (new := inference.without_index(table, description)) is not table]
    return []


def _with_partitions(known: Mapping[int, Known], old: Table, new: Table, tree: Tree | None = None) -> Iterator[Table]:
    """Yield a table's new definition, and then those that its partitions get through that change."""
    yield new
    if new.is_partitioned and affects_rows(replace(old, label=new.label), new):
        tree = tree or Tree(known)
        for partition in map(tree.tables.__getitem__, tree.children[new.oid]):
            yield from _with_partitions(known, partition, inference.of_partition(partition, old, new), tree)
