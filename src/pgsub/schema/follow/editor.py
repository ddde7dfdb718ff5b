"""Runs the changes of one object on the target, inside the caller's transaction.

A change drops only what has come from the source. If anything else is in its way, the stream stops for a person.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TypeVar

from pgsub.core.errors import Blocked
from pgsub.core.findings import some
from pgsub.model import statements
from pgsub.model.changes import Circumstances, changes, kept_columns
from pgsub.model.objects import Definition, Known, Schema, Table, Type
from pgsub.model.reading import read_by_label, read_definition
from pgsub.model.statements import Change, Kind, Obstacle
from pgsub.pg.sessions import Session
from pgsub.schema.archive.toc import hashed
from pgsub.schema.follow import dependents
from pgsub.schema.follow.dependents import Node
from pgsub.state import objects
from pgsub.state.objects import Record
from pgsub.target import owners, settings

# A description writes its literals under the settings that are left out here.
_SETTINGS = [name for name in settings.FOR_FUNCTIONS if name not in ("lc_monetary", "DateStyle", "IntervalStyle")]
_LOOKUP = {Schema: "to_regnamespace", Type: "to_regtype", Table: "to_regclass"}
_D = TypeVar("_D", bound=Definition)
_PG_TYPE = 1247
_PG_NAMESPACE = 2615
_BY_HAND = "On the target, create what it needs, drop what is in its way, or make the change by hand."


class Unplaced(Blocked):
    """A change cannot be made at its place in the stream. Making these objects anew would get past it."""

    oids: Collection[int] = ()  # on the source
    reason = ""
    needs_only_copy = False  # the table itself can stay


def unplaced(
    oids: Collection[int], reason: str, detail: str = "", hint: str = _BY_HAND, sqlstate: str = ""
) -> Unplaced:
    error = Unplaced(f"cannot follow a schema change: {reason}", detail, hint, sqlstate)
    error.oids = oids
    error.reason = reason
    return error


def would_lose(foreign: Sequence[str], detail: str) -> Blocked:
    return Blocked(
        f"cannot follow a schema change: it would drop what only the target has: {some(sorted(foreign))}",
        detail,
        "On the target, drop or detach that, or make it independent. The stream then goes on.",
    )


@dataclass
class Editor:
    target: Session
    known: Mapping[int, Known]  # These, and all that the methods are given, have the target's names.
    is_ours: Callable[[int], bool]  # whether pgsub has made a followed table, and may drop its columns
    may_drop: Callable[[int], bool]
    dropping: set[int] = field(default_factory=set)  # what the source's transaction drops

    def oid(self, like: Definition) -> int | None:
        """The OID of the target's object that has this one's name."""
        found: int | None = self.target.value(f"SELECT {_LOOKUP[type(like)]}($1::text)::oid", like.label)
        return found

    def on_target(self, like: _D) -> _D | None:
        """The target's object that has this one's name, if it is of the same kind."""
        found = read_definition(self.target, oid) if (oid := self.oid(like)) else None
        return found if isinstance(found, type(like)) else None

    def all_on_target(self, tables: Sequence[Table]) -> dict[int, Table]:
        """The same for many tables, by their OIDs on the source."""
        found = read_by_label(self.target, [table.label for table in tables])
        return {table.oid: found[table.label] for table in tables if table.label in found}

    def alter_table(self, old: Table, new: Table, on_target: Table, *, is_empty: bool) -> list[str]:
        """Alter a table that has its new name already. Returns the dropped columns that the target keeps."""
        has_moved = (old.parents, old.bound) != (new.parents, new.bound)
        parents = map(self.known.get, {*old.parents, *new.parents} if has_moved else ())
        tables = [parent for parent in parents if isinstance(parent, Table)]
        given = Circumstances(self.all_on_target(tables) if tables else {}, not self.is_ours(new.oid), is_empty)
        planned = [change for change in changes(old, new, on_target, given) if change.kind is not Kind.ATTACH]
        for change in planned:
            if change.kind is Kind.STILL_INHERITED and not given.keeps_columns:
                raise unplaced([new.oid], f"it still inherits the column {change.column}")
            column = new.by_name.get(change.column) if change.kind in (Kind.ADD_COLUMN, Kind.SET_EXPRESSION) else None
            if column and column.generated and not column.default:
                raise unplaced([new.oid], f"the expression of its column {column.name} names a mapped schema")
            if change.kind is Kind.ADDED_OTHERWISE:
                hint = f"The stream goes on once this has run on the target: {change.sql};"
                raise unplaced([], change.problem, hint=hint)
        if planned := [change for change in planned if change.sql and change.kind is not Kind.STILL_INHERITED]:
            self._run_deferred_checks(on_target)
        for change in planned:
            self.run(new, change, is_empty=is_empty)
        return kept_columns(old, new, on_target, given)

    def _run_deferred_checks(self, table: Table) -> None:
        """Run the table's deferred constraint checks now, since it cannot be altered while one is pending."""
        for key in table.constraints:
            if " DEFERRABLE" in key.definition:
                name = statements.quoted(table.schema, key.name)
                self.attempt(f"SET CONSTRAINTS {name} IMMEDIATE; SET CONSTRAINTS {name} DEFERRED")

    def alter_type(self, old: Type, new: Type) -> None:
        """Alter a type that has its new name and its new enum labels already."""
        if on_target := self.on_target(new):
            for change in (change for change in changes(old, new, on_target) if change.sql):
                self.run(new, change)

    def rename(self, old: Definition, new: Definition) -> None:
        """Rename an object, after dropping whatever of the source's still has the new name on the target.

        The source has dropped or renamed that object since. If it still exists there, the reconciler brings it back.
        """
        if old.label == new.label or not self.oid(old):
            return
        self.drop(new, dependents.named(self.target, new), already_ours=False)
        objects.anchor_all(self.target.state)
        if not isinstance(new, Schema):
            self.need_schema(new.schema, new)
        for change in statements.rename(old, new):
            self.run(new, change)

    def drop(self, subject: Definition, nodes: Sequence[Node], *, already_ours: bool) -> None:
        """Drop these objects and their dependents, to make way for a change to `subject`."""
        going = dependents.drops(self.target, self.known, nodes, already_ours=already_ours)
        kept = [f"table {self.known[oid].label}" for oid in going.tables & self.dropping if not self.may_drop(oid)]
        if going.foreign or kept:
            raise would_lose([*going.foreign, *kept], f"The change is to {subject.label}.")
        if staying := going.tables - self.dropping:
            labels = some(sorted(self.known[oid].label for oid in staying))
            raise unplaced(staying, f"{labels} depends on what a change to {subject.label} removes")
        for statement in going.statements:
            self.run(subject, Change(Kind.DROP, statement))

    def run(self, subject: Definition, change: Change, *, is_empty: bool = False) -> None:
        if change.needs_type:
            self._need_type(change.needs_type, subject)
        if change.clears:
            obstacle, name = change.clears
            nodes = dependents.in_the_way(self.target, subject.label, obstacle, name, is_empty=is_empty)
            self.drop(subject, nodes, already_ours=obstacle is not Obstacle.READERS)
        owner = owners.of_table(self.target, subject.label) if change.evaluates else None
        names = _SETTINGS if change.evaluates else []
        if change.clears:  # Only in UTC does a timestamp gain or lose its zone without a rewrite, as on the source.
            names = [name for name in names if name != "TimeZone"]
        may_fail = change.optional or bool(change.otherwise)
        if may_fail and (self.attempt(change.sql, owner, names) or change.optional):
            return
        statement = change.otherwise or change.sql
        try:
            owners.run_as(self.target, owner, statement, names)
        except Blocked as error:
            detail = f"The statement was: {statement}" + (f". The target says: {error.detail}" if error.detail else "")
            raise unplaced([subject.oid], error.message, detail, sqlstate=error.sqlstate) from None

    def attempt(self, statement: str, owner: int | None = None, names: Sequence[str] = ()) -> bool:
        with suppress(Blocked), self.target.atomic():
            owners.run_as(self.target, owner, statement, names)
            return True
        return False

    def need_schema(self, name: str, subject: Definition) -> None:
        if self.target.value("SELECT true FROM pg_namespace WHERE nspname = $1", name):
            return
        label = statements.quoted(name)
        self.run(subject, Change(Kind.CREATE, f"CREATE SCHEMA {label}"))
        for schema in (each for each in self.known.values() if isinstance(each, Schema) and each.name == name):
            self._record(schema, _PG_NAMESPACE)
            if schema.owner:  # The next statement may run as this role, and need the schema.
                self.attempt(f"ALTER SCHEMA {label} OWNER TO {schema.owner}")

    def _need_type(self, oid: int, subject: Definition) -> None:
        needed = self.known.get(oid)
        if not isinstance(needed, Type):
            return
        if self.oid(needed):
            others = (each for each in self.known.values() if isinstance(each, Type) and each.oid != oid)
            if any(each.label == needed.label for each in others):
                raise unplaced([subject.oid], f"the type {needed.label} has been replaced by another of its name")
            return
        if needed.kind in ("domain", "range") and not needed.body:
            raise unplaced([subject.oid], f"the definition of {needed.label} names a mapped schema")
        for part in needed.needs:
            self._need_type(part, subject)
        self.need_schema(needed.schema, subject)
        self.run(subject, statements.create_type(needed))
        self._record(needed, _PG_TYPE)

    def _record(self, created: Type | Schema, catalog: int) -> None:
        """Record an object that was just created. Only a dump gives its real key, so it is found again by identity."""
        identity = dependents.identity(created)
        objects.store(self.target.state, [Record(hashed(identity), catalog, created.oid, identity=identity)])
