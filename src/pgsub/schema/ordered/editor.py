"""Runs the edits of one object on the target, inside the caller's transaction.

An edit drops only what has come from the source. If anything else is in its way, the stream stops for a person.
"""

from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from psycopg import sql

from pgsub.db import Session
from pgsub.errors import Blocked
from pgsub.findings import some
from pgsub.schema.ordered import dependents, edits
from pgsub.schema.ordered.dependents import Node
from pgsub.schema.ordered.edits import Edit, NoEdit, Way
from pgsub.schema.toc import hashed
from pgsub.source.shapes import Shape, read_shape, read_shapes
from pgsub.state import objects
from pgsub.state.objects import Record
from pgsub.target import owners, settings

# A description writes its literals under the settings that are left out here.
_SETTINGS = [name for name in settings.FOR_FUNCTIONS if name not in ("lc_monetary", "DateStyle", "IntervalStyle")]
_LOOKUP = {"schema": "to_regnamespace", "type": "to_regtype"}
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
    name: str  # of the subscription
    known: dict[int, Shape]
    is_ours: Callable[[int], bool]  # whether pgsub may drop a followed table
    doomed: set[int] = field(default_factory=set)  # what the source's transaction drops

    def oid(self, shape: Shape) -> int | None:
        """The OID of the target's object that has this shape's name."""
        lookup = _LOOKUP.get(shape["what"], "to_regclass")
        found: int | None = self.target.value(f"SELECT {lookup}($1::text)::oid", shape["label"])
        return found

    def there(self, shape: Shape) -> Shape | None:
        """The shape of the target's object that has this shape's name, if it is of the same kind."""
        found = read_shape(self.target, oid) if (oid := self.oid(shape)) else None
        return found if found and found["what"] == shape["what"] else None

    def all_there(self, tables: Sequence[Shape]) -> dict[int, Shape]:
        """The target's shapes of these tables, by the tables' OIDs on the source."""
        query = "SELECT to_regclass(label)::oid FROM unnest($1::text[]) label"
        oids = self.target.column(query, [table["label"] for table in tables])
        found = read_shapes(self.target, list(filter(None, oids)))
        return {table["oid"]: found[oid] for table, oid in zip(tables, oids, strict=True) if oid in found}

    def alter_table(self, table: edits.Table) -> list[str]:
        """Alter a table that has its new name already. Returns the dropped columns that the target keeps."""
        try:
            table = self._run_phase(table, self._unlinking(table))
            if reason := edits.outdated_parent(table):
                raise unplaced([table.new["oid"]], reason)
            kept = edits.kept_columns(table)
            for phase in edits.PHASES:
                table = self._run_phase(table, phase(table), is_last=phase is edits.PHASES[-1])
        except NoEdit as error:
            reason, fix = error.args
            hint = f"The stream goes on once this has run on the target: {fix}"
            raise unplaced([], f"{table.new['label']}: {reason}", hint=hint) from None
        for oid in (oid for oid in table.new["parents"] if oid not in table.old["parents"] and not table.new["bound"]):
            if oid in self.known:
                self.run(table.new, edits.linking(table.new, self.known[oid]["label"]))
        return kept

    def _run_phase(self, table: edits.Table, coming: Iterable[Edit], *, is_last: bool = False) -> edits.Table:
        """Run one phase's edits, and return the table with the target's shape read again for the next phase."""
        if not (planned := list(coming)):
            return table
        self._run_deferred_checks(table.there)
        for edit in planned:
            self.run(table.new, edit, is_empty=table.is_empty)
        return table if is_last else replace(table, there=self.there(table.new) or table.there)

    def _unlinking(self, table: edits.Table) -> Iterable[Edit]:
        for parent in filter(None, map(self.known.get, edits.left_parents(table.old, table.new))):
            if self.oid(parent) in table.there["parents"]:
                yield edits.unlinking(table.new, parent["label"], is_partition=bool(table.there["bound"]))

    def _run_deferred_checks(self, there: Shape) -> None:
        """Run the table's deferred constraint checks now, since it cannot be altered while one is pending."""
        for key in there["constraints"]:
            if " DEFERRABLE" in key["definition"]:
                name = sql.Identifier(there["schema"], key["name"]).as_string()
                self.attempt(f"SET CONSTRAINTS {name} IMMEDIATE; SET CONSTRAINTS {name} DEFERRED")

    def alter_type(self, old: Shape, new: Shape) -> None:
        """Alter a type that has its new name and its new enum labels already."""
        if there := self.there(new):
            try:
                for edit in list(edits.of_type(old, new, there)):
                    self.run(new, edit)
            except NoEdit as error:
                raise unplaced([new["oid"]], error.args[0]) from None

    def rename(self, old: Shape, new: Shape) -> None:
        """Rename an object, after dropping whatever of the source's still has the new name on the target.

        The source has dropped or renamed that object since. If it still exists there, the reconciler brings it back.
        """
        if old["label"] == new["label"] or not self.oid(old):
            return
        self.drop(new, dependents.named(self.target, new), already_ours=False)
        objects.anchor_all(self.target, self.name)
        if new["what"] != "schema":
            self.need_schema(new["schema"], new)
        for edit in edits.renaming(old, new):
            self.run(new, edit)

    def drop(self, subject: Shape, nodes: Sequence[Node], *, already_ours: bool) -> None:
        """Drop these objects and their dependents, to make way for a change to `subject`."""
        going = dependents.drops(self.target, self.name, self.known, nodes, already_ours=already_ours)
        kept = [f"table {self.known[oid]['label']}" for oid in going.tables & self.doomed if not self.is_ours(oid)]
        if going.foreign or kept:
            raise would_lose([*going.foreign, *kept], f"The change is to {subject['label']}.")
        if staying := going.tables - self.doomed:
            labels = some(sorted(self.known[oid]["label"] for oid in staying))
            raise unplaced(staying, f"{labels} depends on what a change to {subject['label']} removes")
        for statement in going.statements:
            self.run(subject, Edit(statement))

    def run(self, subject: Shape, edit: Edit, *, is_empty: bool = False) -> None:
        if edit.needs_type:
            self._need_type(edit.needs_type, subject)
        if edit.clears:
            way, name = edit.clears
            nodes = dependents.in_the_way(self.target, subject["label"], way, name, is_empty=is_empty)
            self.drop(subject, nodes, already_ours=way is not Way.READERS)
        owner = owners.of_table(self.target, subject["label"]) if edit.evaluates else None
        names = _SETTINGS if edit.evaluates else []
        if edit.clears:  # only in UTC does a timestamp gain or lose its zone without a rewrite, as it has on the source
            names = [name for name in names if name != "TimeZone"]
        may_fail = edit.optional or bool(edit.otherwise)
        if may_fail and (self.attempt(edit.sql, owner, names) or edit.optional):
            return
        statement = edit.otherwise or edit.sql
        try:
            owners.run_as(self.target, owner, statement, names)
        except Blocked as error:
            detail = f"The statement was: {statement}" + (f". The target says: {error.detail}" if error.detail else "")
            raise unplaced([subject["oid"]], error.message, detail, sqlstate=error.sqlstate) from None

    def attempt(self, statement: str, owner: int | None = None, names: Sequence[str] = ()) -> bool:
        with suppress(Blocked), self.target.errors(), self.target.conn.transaction():
            owners.run_as(self.target, owner, statement, names)
            return True
        return False

    def need_schema(self, name: str, subject: Shape) -> None:
        if self.target.value("SELECT true FROM pg_namespace WHERE nspname = $1", name):
            return
        label = sql.Identifier(name).as_string()
        self.run(subject, Edit(f"CREATE SCHEMA {label}"))
        for schema in (each for each in self.known.values() if (each["what"], each.get("name")) == ("schema", name)):
            self._record(schema, _PG_NAMESPACE)
            if owner := schema.get("owner"):  # the next statement may run as this role, and need the schema
                self.attempt(f"ALTER SCHEMA {label} OWNER TO {owner}")

    def _need_type(self, oid: int, subject: Shape) -> None:
        shape = self.known.get(oid)
        if not shape or shape["what"] != "type":
            return
        namesakes = (each for each in self.known.values() if each["label"] == shape["label"] and each is not shape)
        if any(each["what"] == "type" for each in namesakes) and self.oid(shape):
            raise unplaced([subject["oid"]], f"the type {shape['label']} has been replaced by another of its name")
        if not self.oid(shape):
            for part in shape["needs"]:
                self._need_type(part, subject)
            self.need_schema(shape["schema"], subject)
            self.run(subject, edits.creation(shape))
            self._record(shape, _PG_TYPE)

    def _record(self, shape: Shape, catalog: int) -> None:
        """Record an object that was just created. Only a dump gives its real key, so it is found again by identity."""
        identity = f"{shape['what']} {shape['label']}"
        objects.store(self.target, self.name, [Record(hashed(identity), catalog, shape["oid"], identity=identity)])
