"""The changes that a table has had on the source since its stored description, and that the target has yet to make.

`model.changes` finds them. This module gives it the right objects of the target, whose tables may have other names,
other parents and other types than the source's.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from pgsub.model import type_changes
from pgsub.model.changes import Circumstances, affects_rows, changes
from pgsub.model.names import Names
from pgsub.model.objects import Column, SourceTable, Table, Type, tables_among
from pgsub.model.reading import read_by_label, read_definitions, read_tables
from pgsub.model.statements import Change, Kind, quoted
from pgsub.pg.sessions import Session
from pgsub.state.store import Subscription
from pgsub.target.catalog import TargetTable


def of_columns(
    source: Session, target: Session, was: SourceTable, table: SourceTable, there: TargetTable, mapped: Names
) -> Iterator[Change]:
    """The changes of the columns that are sent or generated. An inherited one is altered in its parent."""
    expressions = [[column.default_oid for column in each.columns if column.generated] for each in (was, table)]
    if expressions[0] == expressions[1] and not affects_rows(_only(was, was.columns), _only(was, table.columns)):
        return  # which spares the lock that reading the text takes
    current = tables_among(read_definitions(source, [table.oid])).get(table.oid, table)
    before, after = ({c.attnum: mapped.as_advised(source, c) for c in each.columns} for each in (was, current))

    def is_relevant(number: int) -> bool:
        old, new = before.get(number), after.get(number)
        if old and new and old.generated:
            return True
        is_computed = new and new.name in there.columns and there.columns[new.name].generated
        return (not old or old.name in was.published) and (not new or new.name in table.published) and not is_computed

    def holder(number: int) -> str:
        names = [each[number].name for each in (before, after) if number in each]
        return there.holder(next((name for name in names if name in there.columns), names[-1]))

    holders = {number: holder(number) for number in sorted({*before, *after}) if is_relevant(number)}
    on_target = read_by_label(target, set(holders.values()))
    for label in (label for label in dict.fromkeys(holders.values()) if label in on_target):
        old, new = (_only(was, [c for n, c in each.items() if holders.get(n) == label]) for each in (before, after))
        for change in changes(old, new, on_target[label]):
            if change.kind is Kind.DROP_COLUMN and label != there.label and not there.is_partition:
                # The parent's drop leaves the column to its children.
                own = f"ALTER TABLE ONLY {there.label} DROP COLUMN IF EXISTS {old.by_name[change.column].label}"
                change = replace(change, sql=f"{change.sql}; {own}")
            yield change


def _only(table: Table, columns: Sequence[Column]) -> Table:
    return Table(oid=table.oid, schema=table.schema, name=table.name, label=table.label, columns=columns)


def of_types(
    target: Session, was: SourceTable, table: SourceTable, there: TargetTable, *, are_followed: bool
) -> Iterator[Change]:
    """The changes of the enums and composite types inside the columns that are sent."""
    before = {each.oid: each for each in was.types}
    changed = [(before[new.oid], new) for new in table.types if before.get(new.oid, new).members != new.members]
    on_target = read_tables(target, [there.oid]).get(there.oid) if changed else None
    if not on_target:
        return
    present = on_target.by_name
    for column in (each for each in table.published_columns if each.attnum in was.by_attnum and each.name in present):
        candidates = [each for each in on_target.types if each.oid in present[column.name].inner_types]
        for old, new in ((old, new) for old, new in changed if new.oid in column.inner_types):
            counterpart = _counterpart(old, new, candidates)
            if not (are_followed and counterpart and counterpart.kind != "row" and counterpart.label == new.label):
                yield from _of_type(old, new, counterpart)


def _counterpart(old: Type, new: Type, candidates: list[Type]) -> Type | None:
    """Find the target's type by its name, or as the only candidate. There is none if the target stores text."""
    alike = [each for each in candidates if (each.kind == "enum") == (new.kind == "enum")]
    named = [each for each in alike if each.label in (old.label, new.label)]
    found = named or [each for each in alike if each.name in (old.name, new.name)] or alike
    return found[0] if len(found) == 1 else None


def _of_type(old: Type, new: Type, on_target: Type | None) -> Iterator[Change]:
    if not on_target:
        is_stale = type_changes.changes_text(old, new)
    elif new.kind == "enum" or (on_target.kind != "row" and on_target.names[: len(old.names)] == old.names):
        yield from type_changes.between(old, new, on_target)
        return
    else:  # No ALTER TYPE is known to fit.
        is_stale = len(on_target.names) != len(new.names) or type_changes.gives_new_meaning(old, new)
    if is_stale:
        yield Change(Kind.ALTER_COLUMN, "", type_changes.problem(new), needs_copy_if_late=True)


def of_parents(
    source: Session, target: Session, subscription: Subscription, catalog: Mapping[int, SourceTable], table: SourceTable
) -> Iterator[Change]:
    """The changes that give a table, and those above it, the source's parents, as far as the target has those."""
    above = {table.oid, *(link.parent for link in table.links)} & catalog.keys()
    labels = {oid: quoted(*subscription.target_of(catalog[oid])) for oid in above}
    found = read_by_label(target, labels.values())
    on_target = {oid: found[label] for oid, label in labels.items() if label in found}
    keys = {each.oid: oid for oid, each in on_target.items()}
    # Parents that only the target's tables have are keyed by their negated OIDs.
    others = tables_among(read_definitions(target, {oid for each in found.values() for oid in each.parents} - {*keys}))
    given = Circumstances(on_target | {-oid: each for oid, each in others.items()})
    for oid, current in tables_among(read_definitions(source, on_target)).items():
        new = replace(_only(current, ()), parents=current.parents, bound=current.bound)
        old = replace(new, parents=[keys.get(parent, -parent) for parent in on_target[oid].parents])
        yield from changes(old, new, on_target[oid], given)
