"""From two states of an object on the source to the statements that take the target from the first to the second.

`changes` also gets the object as the target has it. So nothing is done again that a person has done by hand, or that a
parent's statement has done for its children. Columns are matched by attnum between the source's two states, which tells
a rename from a drop and an add, and by name between the servers.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

from pgsub.model import settings, statements, type_changes
from pgsub.model.objects import Column, Constraint, Index, NumberSequence, Schema, Table, Type
from pgsub.model.statements import Change, Kind, Obstacle, quoted

Alterable = TypeVar("Alterable", Table, Type, Schema, NumberSequence)
_Part = TypeVar("_Part", Constraint, Index)
_TIMINGS = (" DEFERRABLE", " DEFERRABLE INITIALLY DEFERRED")


@dataclass(frozen=True)
class Circumstances:
    """What the changes of a table depend on besides its three descriptions."""

    parents: Mapping[int, Table] = field(default_factory=dict)  # The target's, by their OIDs on the source.
    keeps_columns: bool = False  # The user has made the table, so a dropped column stays if it is harmless.
    is_empty: bool = False  # The table is to be copied again.
    former_checks: Sequence[str] = ()  # The names of all checks that it has had on the source.


def changes(old: Alterable, new: Alterable, on_target: Alterable, given: Circumstances | None = None) -> list[Change]:
    """The changes in the order in which they run, for an object that has its new name on the target already.

    Those that rows depend on come first. Settings are compared only if the objects were read with them.
    """
    given = given or Circumstances()
    found: list[Change] = []
    if isinstance(new, Table):
        found += _TableChanges(old, new, on_target, given)
    elif isinstance(new, Type):
        found += type_changes.between(old, new, on_target)
    if not isinstance(new, Schema):
        found += settings.differences(new, on_target, given.former_checks)
    return found


def affects_rows(old: object, new: object) -> bool:
    """Whether anything has changed that a row, or a copy in progress, could depend on."""
    if isinstance(old, Table) and isinstance(new, Table):
        alone = replace(old, columns=[replace(column, inherited=False) for column in old.columns])
        inherits_more = not new.bound and not set(new.parents) <= set(old.parents)
        return old.label != new.label or inherits_more or bool(left_parents(old, new) or changes(old, new, alone))
    if isinstance(old, Type) and isinstance(new, Type):
        return old.label != new.label or bool(changes(old, new, old))
    return isinstance(old, Schema) and isinstance(new, Schema) and old.label != new.label


def left_parents(old: Table, new: Table) -> list[int]:
    """The parents that a table has left. A partition whose bounds have changed was detached in between."""
    return [oid for oid in old.parents if oid not in new.parents or old.bound != new.bound]


def kept_columns(old: Table, new: Table, on_target: Table, given: Circumstances) -> list[str]:
    """The columns that the source has dropped and the target keeps. Rows must be able to do without them."""
    remaining = new.by_attnum
    present = on_target.by_name
    dropped = [present[each.name] for each in old.columns if each.attnum not in remaining and each.name in present]
    harmless = [each.name for each in dropped if not each.not_null or each.default or each.identity]
    kept = [*old.kept_columns, *(harmless if given.keeps_columns else ())]
    return [name for name in kept if name not in new.by_name]


def is_retyped(old: Column, new: Column) -> bool:
    return (old.declared_type, old.collate) != (new.declared_type, new.collate)


def successors(old: Sequence[_Part], new: Sequence[_Part]) -> Iterator[tuple[_Part, _Part | None]]:
    """Pair each old index or constraint with what it has become, or with None if it is gone.

    ALTER COLUMN TYPE makes them again with new OIDs, so the same name and definition also count as a match.
    """
    by_oid = {part.oid: part for part in new}
    by_text = {(part.name, part.definition): part for part in new}
    return ((part, by_oid.get(part.oid) or by_text.get((part.name, part.definition))) for part in old)


class _TableChanges:
    """Yields a table's changes, and keeps track of what the target's table has after those yielded so far."""

    def __init__(self, old: Table, new: Table, on_target: Table, given: Circumstances) -> None:
        self._old = old
        self._new = new
        self._given = given
        self._kept = kept_columns(old, new, on_target, given)
        self._target = on_target
        self._label = on_target.label
        self._columns = on_target.by_name
        self._constraints = {each.name: each for each in on_target.constraints}
        self._indexes = {each.name: each for each in on_target.indexes}

    def __iter__(self) -> Iterator[Change]:
        yield from self._leave_parents()
        yield from self._drop_constraints()
        yield from self._drop_indexes()
        yield from self._drop_columns()
        yield from self._rename_columns()
        before = self._old.by_attnum
        for column in self._new.columns:
            present = self._columns.get(column.name)
            if column.attnum not in before:
                yield from self._add_column(column, present)
            elif present:
                yield from self._alter_column(before[column.attnum], column, present)
        yield from self._set_expressions()
        yield from self._add_replica_identity()
        yield from self._join_parents()

    def _about(self, column: Column) -> str:
        return f"column {column.label} of {self._label}"

    # Parents

    def _leave_parents(self) -> Iterator[Change]:
        parents = self._given.parents
        left = [parents[oid] for oid in left_parents(self._old, self._new) if oid in parents]
        left = [parent for parent in left if parent.oid in self._target.parents]
        for parent in left:
            if self._target.bound:
                detach = f"ALTER TABLE {parent.label} DETACH PARTITION {self._label}"
                yield Change(Kind.LEAVE_PARENT, detach, f"{self._label} has been detached from its table")
            else:
                disinherit = f"ALTER TABLE {self._label} NO INHERIT {parent.label}"
                yield Change(Kind.LEAVE_PARENT, disinherit, f"{self._label} no longer inherits from {parent.label}")
        if left:
            staying = [each for each in parents.values() if each.oid in self._target.parents and each not in left]
            self._inherit_only_from(staying)
            self._target = replace(self._target, parents=[parent.oid for parent in staying])

    def _inherit_only_from(self, parents: Sequence[Table]) -> None:
        """What the table has inherited is its own from now on, unless one of these parents has it too."""
        columns = {column.name for parent in parents for column in parent.columns}
        constraints = {each.name for parent in parents for each in parent.constraints}
        self._columns = {name: replace(each, inherited=name in columns) for name, each in self._columns.items()}
        self._constraints = {n: replace(each, inherited=n in constraints) for n, each in self._constraints.items()}
        self._indexes = {name: replace(each, inherited=False) for name, each in self._indexes.items()}

    def _join_parents(self) -> Iterator[Change]:
        """Inheriting cannot wait, or a column that the parent gets next would be the table's own."""
        new = self._new
        for oid in new.parents:
            parent = self._given.parents.get(oid)
            has_joined = oid not in self._old.parents or self._old.bound != new.bound
            if not (parent and has_joined) or parent.oid in self._target.parents:
                continue
            if new.bound and parent.is_partitioned:
                attach = f"ALTER TABLE {parent.label} ATTACH PARTITION {self._label} {new.bound}"
                yield Change(Kind.ATTACH, attach, f"{self._label} has been attached as a partition")
            elif not (new.bound or parent.is_partitioned):
                inherit = f"ALTER TABLE {self._label} INHERIT {parent.label}"
                yield Change(Kind.INHERIT, inherit, f"{self._label} now inherits from {parent.label}", optional=True)

    # Constraints and indexes

    def _drop_constraints(self) -> Iterator[Change]:
        alter = f"ALTER TABLE {self._label}"
        renames = {}
        for old, new in successors(self._old.constraints, self._new.constraints):
            present = self._constraints.get(old.name)
            if not present or present.inherited:
                continue
            if new is None:
                del self._constraints[old.name]
                drop = f"{alter} DROP CONSTRAINT IF EXISTS {old.label}"
                yield Change(Kind.LOOSEN, drop, clears=(Obstacle.CONSTRAINT, old.name))
            elif new.name != old.name:
                renames[old.name] = new.name
        for was, now in statements.ordered_renames(renames):
            self._constraints[now] = self._constraints.pop(was)
            yield Change(Kind.RENAME, f"{alter} RENAME CONSTRAINT {quoted(was)} TO {quoted(now)}", optional=True)

    def _drop_indexes(self) -> Iterator[Change]:
        schema = self._target.schema
        keys = {key.index: key for key in self._new.constraints if key.kind in "pu"}
        renames = {}
        for old, new in successors(self._old.indexes, self._new.indexes):
            if not (present := self._indexes.get(old.name)):
                continue
            drop = f"DROP INDEX IF EXISTS {quoted(schema, old.name)}"
            if new is None and (key := keys.get(old.oid)):
                del self._indexes[old.name]
                self._constraints[key.name] = key
                yield Change(Kind.ADD_KEY, self._promotion(old, key), otherwise=drop)
            elif new is None and not present.inherited:
                del self._indexes[old.name]
                yield Change(Kind.LOOSEN, drop, clears=(Obstacle.INDEX, old.name))
            elif new and new.name != old.name:
                renames[old.name] = new.name
        for was, now in statements.ordered_renames(renames):
            self._indexes[now] = self._indexes.pop(was)
            yield Change(Kind.RENAME, f"ALTER INDEX {quoted(schema, was)} RENAME TO {quoted(now)}", optional=True)

    def _promotion(self, index: Index, key: Constraint) -> str:
        kind = "PRIMARY KEY" if key.kind == "p" else "UNIQUE"
        timing = next((each for each in _TIMINGS if key.definition.endswith(each)), "")
        return f"ALTER TABLE {self._label} ADD CONSTRAINT {key.label} {kind} USING INDEX {index.label}{timing}"

    def _add_replica_identity(self) -> Iterator[Change]:
        """Create a new primary key or replica identity at once, or each later update would read the whole table."""
        old, new = self._old, self._new
        if self._given.is_empty:
            return
        had = {each.oid for each in old.constraints} | {each.oid for each in old.indexes}
        present = self._constraints.keys() | self._indexes.keys()
        has_primary_key = any(key.kind == "p" for key in self._constraints.values())
        identity = new.identity_index if new.identity_index != old.identity_index else None
        for key in new.constraints:
            is_new_primary_key = key.kind == "p" and key.oid not in had and not has_primary_key
            if (is_new_primary_key or key.name == identity) and key.name not in present:
                add = f"ALTER TABLE {self._label} ADD CONSTRAINT {key.label} {key.definition}"
                yield Change(Kind.ADD_KEY, add, optional=True)
        for index in new.indexes:
            if index.name == identity and index.name not in present:
                create = f"CREATE UNIQUE INDEX {index.label} ON {self._label} {index.definition}"
                yield Change(Kind.ADD_KEY, create, optional=True)

    # Columns

    def _drop_columns(self) -> Iterator[Change]:
        remaining = self._new.by_attnum
        dropped = {column.name for column in self._old.columns if column.attnum not in remaining}
        going = dropped.union(self._old.kept_columns).difference(self._kept)
        columns = [column for name, column in self._columns.items() if name in going]
        # Each child by inheritance has a description of its own, and may keep the column.
        only, obstacle = ("", Obstacle.COLUMN_OF_ALL) if self._target.is_partitioned else ("ONLY ", Obstacle.COLUMN)
        for column in sorted(columns, key=lambda each: not each.generated):
            is_back = column.name in self._new.by_name
            drop = f"ALTER TABLE {only}{self._label} DROP COLUMN IF EXISTS {column.label}"
            if column.inherited:
                yield from () if is_back else [Change(Kind.STILL_INHERITED, drop, column=column.name)]
                continue
            del self._columns[column.name]
            yield Change(
                Kind.DROP_COLUMN,
                drop,
                f"{self._about(column)} has been dropped {'and added again' if is_back else 'on the source'}",
                column=column.name,
                needs_copy_if_late=is_back,
                clears=(obstacle, column.name),
            )

    def _rename_columns(self) -> Iterator[Change]:
        after = self._new.by_attnum
        pairs = [(old, after[old.attnum]) for old in self._old.columns if old.attnum in after]
        renamed = [(old, new) for old, new in pairs if old.name != new.name and old.name in self._columns]
        for old, _ in renamed:
            if self._columns[old.name].inherited and old.name not in self._new.by_name:
                yield Change(Kind.STILL_INHERITED, "", column=old.name)
        renamed = [(old, new) for old, new in renamed if not self._columns[old.name].inherited]
        if not renamed:
            return
        is_name_taken = any(new.name in self._columns for _, new in renamed)
        steps = statements.ordered_renames({old.name: new.name for old, new in renamed})
        labels = {column.name: column.label for pair in renamed for column in pair}
        for was, now in steps:
            self._columns[now] = self._columns.pop(was)
        renames = (statements.rename_column(self._label, labels.get(a, a), labels.get(b, b)) for a, b in steps)
        yield Change(
            Kind.RENAME,
            "; ".join(renames),
            "; ".join(f"{self._about(new)} has been renamed from {old.label}" for old, new in renamed),
            needs_copy_if_late=is_name_taken,
        )

    def _add_column(self, new: Column, present: Column | None) -> Iterator[Change]:
        if not present:
            yield from statements.add_column(self._label, new)
        elif _has_other_older_rows(new, present) and not self._given.is_empty:
            yield Change(
                Kind.ADDED_OTHERWISE,
                f"ALTER TABLE {self._label} DROP {new.label}",
                f"{self._about(new)} was added with another value for older rows than on the target",
                column=new.name,
                needs_copy_if_late=True,
            )

    def _alter_column(self, old: Column, new: Column, present: Column) -> Iterator[Change]:
        alter = f"ALTER TABLE {self._label} ALTER COLUMN {new.label}"
        if old.identity and present.identity and not new.identity:
            yield Change(Kind.LOOSEN, f"{alter} DROP IDENTITY", optional=True)
        if old.generated and not new.generated:  # Until then the target computes the values, whatever is sent.
            drop = f"{alter} DROP EXPRESSION" if present.generated else ""
            problem = f"{self._about(new)} is no longer generated, so its values may differ"
            yield Change(Kind.ALTER_COLUMN, drop, problem, column=new.name, needs_copy_if_late=True)
        is_done_by_hand = old.written_type != new.written_type == present.written_type
        if is_retyped(old, new) and not is_done_by_hand and not present.inherited:
            yield from self._retype(old, new, present)
        if old.not_null and present.not_null and not new.not_null:
            yield Change(Kind.LOOSEN, f"{alter} DROP NOT NULL")

    def _retype(self, old: Column, new: Column, present: Column) -> Iterator[Change]:
        """If the user has given the target's column a type of its own, the change is no drift, and casts nothing."""
        alter = f"ALTER TABLE {self._label} ALTER COLUMN {new.label}"
        is_drift = present.type == old.type != new.type
        if present.default and not new.generated:
            yield Change(Kind.ALTER_COLUMN, f"{alter} DROP DEFAULT", column=new.name)
        yield Change(
            Kind.ALTER_COLUMN,
            statements.retype(self._label, new, with_cast=is_drift and old.base_oid != new.base_oid),
            f"{self._about(new)} has changed its type to {new.type}" if is_drift else "",
            column=new.name,
            clears=(Obstacle.READERS, new.name),
            needs_type=new.needed_type,
            evaluates=True,
            otherwise=f"{alter} TYPE {new.written_type} USING {new.label}::text::{new.type}"
            if self._given.is_empty
            else "",
        )
        if new.default and not new.generated:
            yield statements.set_default(self._label, new)

    def _set_expressions(self) -> Iterator[Change]:
        """Renaming or retyping a column changes the text of an expression too. Only SET EXPRESSION changes its OID."""
        before = self._old.by_attnum
        pairs = [(before[new.attnum], new) for new in self._new.columns if new.attnum in before]
        has_other_text = any(old.name != new.name or is_retyped(old, new) for old, new in pairs)
        for old, new in pairs:
            present = self._columns.get(new.name)
            if not (present and present.generated and new.generated):
                continue
            has_oids = old.default_oid and new.default_oid
            is_replaced = old.default_oid != new.default_oid if has_oids else not has_other_text
            if is_replaced and new.default not in (old.default, present.default):
                yield Change(
                    Kind.SET_EXPRESSION,
                    f"ALTER TABLE {self._label} ALTER COLUMN {new.label} SET EXPRESSION AS ({new.default})",
                    f"{self._about(new)} is generated by another expression now, which sends no rows",
                    column=new.name,
                    evaluates=True,
                    optional=is_retyped(old, new),  # which may be all that has changed the text
                )


def _has_other_older_rows(new: Column, present: Column) -> bool:
    """For a column that a person has added to the target. A rewrite since then has put its default into those rows."""
    if present.inherited or new.generated or present.missing == new.missing:
        return False
    return bool(present.missing or not present.default or present.default != new.default)
