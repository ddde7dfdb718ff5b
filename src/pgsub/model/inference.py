"""States of an object that nobody has described, and whether rows can be trusted across them.

Without event triggers there are two sources of knowledge. The catalog tells what a table has become, and not when. A
Relation message has a place in the stream, and gives only the columns' names and types, not their numbers. A change is
placed only where no other history could have left both as they are. Otherwise the table is copied again.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import fields, replace
from typing import TypeVar

from pgsub.model.changes import left_parents
from pgsub.model.objects import (
    Column,
    Constraint,
    Definition,
    Drop,
    Index,
    IndexRename,
    SentColumns,
    SourceTable,
    Table,
    Type,
    tables_among,
)

_Part = TypeVar("_Part", Constraint, Index)


def fits(table: Table, sent: SentColumns, required: Collection[int] = ()) -> bool:
    """Whether the table has these columns in this order, and among them those with the `required` numbers."""
    columns = iter(table.columns)
    matched = set()
    if len(table.by_name) < len(table.columns):  # A guessed table can have a name twice.
        return False
    for name, type_oid, typmod in sent.columns:
        column = next((each for each in columns if each.name == name), None)
        if column is None or column.declared_type != (type_oid, typmod):
            return False
        matched.add(column.attnum)
    return matched.issuperset(required)


def with_new_columns(stored: Table, current: Table) -> Table:
    """The stored table, with the columns that have been added since."""
    known = stored.by_attnum
    added = (_as_when_added(column) for column in current.columns if column.attnum not in known)
    return replace(stored, columns=(*stored.columns, *added))


def with_current_columns(stored: Table, current: Table) -> Table:
    """The stored table, with all the columns as the catalog has them now, but for their defaults."""
    known = stored.by_attnum
    columns = (
        replace(column, default=known[column.attnum].default)
        if column.attnum in known and not column.generated
        else _as_when_added(column)
        for column in current.columns
    )
    return replace(stored, columns=tuple(columns), dropped=current.dropped)


def _as_when_added(column: Column) -> Column:
    """Use attmissingval as its default, since rows that were written before the column existed must get that."""
    return column if column.generated else replace(column, default=column.missing)


def loosened(stored: Table, current: Table) -> Table:
    """The stored table without the constraints that the source has given up. Dropping those early changes no row."""
    oids = {each.oid for each in current.constraints} | {each.oid for each in current.indexes}
    promoted = {key.index for key in current.constraints}
    not_null = {column.attnum for column in current.columns if column.not_null}
    identities = {column.attnum for column in current.columns if column.identity}
    columns = (
        replace(
            each,
            not_null=each.not_null and each.attnum in not_null,
            identity=each.identity * (each.attnum in identities),
        )
        for each in stored.columns
    )
    return replace(
        stored,
        constraints=tuple(each for each in stored.constraints if each.oid in oids),
        indexes=tuple(each for each in stored.indexes if each.oid in oids | promoted or not each.unique),
        columns=tuple(columns),
        parents=current.parents if stored.bound else stored.parents,
        bound=current.bound if stored.bound else None,
    )


def without_left_parents(known: Mapping[int, Table], current: Mapping[int, Table]) -> dict[int, Table]:
    """The known tables that have left a parent, without that parent, whose later changes must not reach them."""
    found = {}
    for oid, table in current.items():
        if oid in known and (left := left_parents(known[oid], table)):
            parents = tuple(parent for parent in known[oid].parents if parent not in left)
            found[oid] = replace(known[oid], parents=parents, bound=None)
    return found


def is_behind(stored: Table, current: Table) -> bool:
    """Whether the catalog lacks a column that the stream has brought.

    A commit reaches the stream a moment before the catalog shows it, or much longer with a synchronous standby.
    """
    return _last_number(current) < _last_number(stored)


def changed_columns(old: Table, new: Table) -> list[Column]:
    """The columns that have been added or altered."""
    before = old.by_attnum

    def has_changed(column: Column) -> bool:
        was = before.get(column.attnum)
        if not was or (was.name, was.declared_type) != (column.name, column.declared_type):
            return True
        return was.generated != column.generated or was.version not in (0, column.version)

    return [column for column in new.columns if has_changed(column)]


def has_position(old: Type, new: Type) -> bool:
    """Whether the transaction that describes a type has made all of its change."""
    names = {(member.id, member.name) for member in old.members}
    return all(member.is_fresh for member in new.members if (member.id, member.name) not in names)


def doubt(stored: Table, current: Table, copied: Table | None) -> str | None:
    """Why values may be in the wrong columns, if the change's LSN is unknown. `copied` is the table at its copy."""
    before, after = stored.by_attnum, current.by_attnum
    dropped = [column for number, column in before.items() if number not in after]
    added = [column for number, column in after.items() if number not in before]
    pairs = [(before[number], column) for number, column in after.items() if number in before]
    renamed = [new for old, new in pairs if old.name != new.name]
    if any(old.generated and not new.generated for old, new in pairs):
        return "a column has stopped being generated at an unknown point"
    if {column.type_oid for column in dropped} & {column.type_oid for column in (*added, *renamed)}:
        return "a column may have taken a dropped column's name for a time"
    if added and set(current.dropped) - set(stored.dropped) - before.keys():
        return "a column has come and gone unseen"
    names_when_copied = {(column.attnum, column.name) for column in copied.columns} if copied else set()
    if any((column.attnum, column.name) in names_when_copied for column in (*added, *renamed)):
        return "its columns have changed while it was copied"
    return None


def of_partition(partition: Table, old: Table, new: Table) -> Table:
    """What a partition has become through its parent's change, which the event triggers leave unsaid to save time."""
    last = _last_number(old)
    offset = _last_number(partition) - last
    before, after = old.by_name, new.by_attnum
    columns = []
    dropped = [number + offset for number in new.dropped if number > last]
    for own in partition.columns:
        was = before.get(own.name)
        if was is None:
            columns.append(own)
        elif now := after.get(was.attnum):
            values = {each.name: getattr(now, each.name) for each in fields(Column)}
            changed = {name: value for name, value in values.items() if value != getattr(was, name)}
            columns.append(replace(replace(own, **changed), is_fresh=now.is_fresh))
        else:
            dropped.append(own.attnum)
    columns += (
        replace(each, attnum=number + offset, inherited=True) for number, each in after.items() if number > last
    )
    return replace(
        partition,
        columns=tuple(columns),
        dropped=tuple(sorted({*partition.dropped, *dropped})),
        constraints=_still_inherited(partition.constraints, old.constraints, new.constraints),
        indexes=_still_inherited(partition.indexes, old.indexes, new.indexes),
    )


def _still_inherited(own: Sequence[_Part], old: Sequence[_Part], new: Sequence[_Part]) -> tuple[_Part, ...]:
    remaining = {part.oid for part in new}
    gone = {part.definition for part in old if part.oid not in remaining} - {part.definition for part in new}
    return tuple(part for part in own if not (part.inherited and part.definition in gone))


def _last_number(table: Table) -> int:
    return max([0, *table.dropped, *(column.attnum for column in table.columns)])


def with_unseen_columns(old: Table, new: Table) -> Table:
    """Add the columns that a description lacks because it was made under an older REPEATABLE READ snapshot."""
    seen = {*new.dropped, *new.by_attnum}
    unseen = [column for column in old.columns if column.attnum not in seen]
    return replace(new, columns=tuple(sorted([*new.columns, *unseen], key=lambda each: each.attnum))) if unseen else new


def with_unseen_labels(old: Type, new: Type) -> Type:
    """Add the labels that a description lacks. None is ever dropped, so they were added ahead of the stream."""
    described = {member.id for member in new.members}
    unseen = [member for member in old.members if member.id not in described and new.kind == "enum"]
    return replace(new, members=(*new.members, *unseen)) if unseen else new


def with_index_renamed(table: Table, rename: IndexRename) -> Table:
    """Renaming an index renames its constraint too."""

    def renamed(part: _Part, is_it: bool) -> _Part:
        return replace(part, name=rename.name, label=rename.label) if is_it else part

    indexes = (renamed(each, each.oid == rename.oid) for each in table.indexes)
    keys = (renamed(each, each.index == rename.oid and each.kind != "f") for each in table.constraints)
    return replace(table, indexes=tuple(indexes), constraints=tuple(keys))


def without_index(table: Table, drop: Drop) -> Table:
    """The table without a dropped index. Names count too, since REINDEX CONCURRENTLY changes the OID."""

    def is_dropped(index: Index) -> bool:
        schema = drop.label.removesuffix(index.label)
        has_its_name = schema != drop.label and schema.endswith(".") and table.label.startswith(schema)
        return index.oid == drop.oid or has_its_name

    indexes = tuple(index for index in table.indexes if not is_dropped(index))
    return table if len(indexes) == len(table.indexes) else replace(table, indexes=indexes)


def as_stored(tables: Collection[SourceTable], current: Mapping[int, Definition]) -> dict[int, Definition]:
    """Subscribed tables as of their stored descriptions, with their partitioned parents and their types at that time.

    A stored description lacks the SQL of defaults, bounds, constraints and indexes. That comes from `current`.
    """
    present = tables_among(current)
    found: dict[int, Definition] = {}
    for table in tables:
        now = present.get(table.oid, table.definition)
        then = found[table.oid] = _with_text_of(now, table.definition)
        for parent in filter(None, map(present.get, table.ancestors)):
            if _is_below(present.get(table.oid), parent, present):
                earlier = _as_parent_of(parent, then, now)
            elif parent.oid in found:
                continue
            else:  # A partition that has left tells only the names that its parent's columns had.
                remaining = tuple(column for column in then.columns if column.name in parent.by_name)
                earlier = _as_parent_of(parent, then, replace(then, columns=remaining))
            parents = tuple(link.parent for link in table.links if link.child == parent.oid)
            found[parent.oid] = _with_text_of(parent, replace(earlier, parents=parents))
        for stored in table.types:
            if isinstance(later := current.get(stored.oid), Type):
                found[stored.oid] = replace(later, members=stored.members)
    return found


def _is_below(table: Table | None, ancestor: Table, tables: Mapping[int, Table]) -> bool:
    parents = table.parents if table else ()
    return ancestor.oid in parents or any(_is_below(tables.get(oid), ancestor, tables) for oid in parents)


def _with_text_of(now: Table, then: Table) -> Table:
    current = now.by_attnum

    def with_default(column: Column) -> Column:
        later = current.get(column.attnum)
        is_the_same = later and column.default_oid in (0, later.default_oid)
        return replace(column, default=later.default) if later and is_the_same else column

    bound = now.bound if set(then.parents) == set(now.parents) else None
    columns = tuple(map(with_default, then.columns))
    return replace(then, columns=columns, bound=bound, constraints=now.constraints, indexes=now.indexes)


def _as_parent_of(parent: Table, child_then: Table, child_now: Table) -> Table:
    """A parent with the columns that its child had inherited. One that is gone since gets an unused number."""
    numbers = {column.name: column for column in parent.columns}
    successors = {column.attnum: numbers.get(column.name) for column in child_now.columns}
    spare_numbers = iter([*parent.dropped, *range(-1, -len(child_then.columns) - 1, -1)])
    columns = []
    for column in child_then.columns:
        if later := successors.get(column.attnum):
            columns.append(replace(column, attnum=later.attnum, inherited=later.inherited, default_oid=0, version=0))
        elif column.attnum not in successors:
            columns.append(replace(column, attnum=next(spare_numbers), inherited=False))
    used = {column.attnum for column in columns}
    return replace(
        parent,
        columns=tuple(sorted(columns, key=lambda column: column.attnum)),
        dropped=tuple(number for number in parent.dropped if number not in used),
    )
