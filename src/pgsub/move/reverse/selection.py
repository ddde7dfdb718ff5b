"""Which tables the reverse subscription takes: those that have moved, and later ones that the move would have taken."""

from collections.abc import Iterable
from dataclasses import replace

from pgsub.model.objects import SourceTable
from pgsub.model.statements import quoted
from pgsub.pg.sessions import Session
from pgsub.source import publication
from pgsub.source.patterns import parse_pattern
from pgsub.source.selection import Definition, match, search_path, with_partitions
from pgsub.state.store import Rel, Subscription
from pgsub.subscription.planning.scope import Selection


def of_reverse(
    new: Session,
    old: Session,
    forward: Subscription,
    selected: Selection,
    catalog: dict[int, SourceTable],
    moved: set[int],
) -> Definition:
    """Define the reverse subscription. `selected` describes the old database, `catalog` and `moved` the new."""
    spared = moved.union(*(catalog[relid].ancestors for relid in moved))  # excluding a root excludes its partitions
    others = [table for relid, table in catalog.items() if relid not in spared]
    if selected.whole and not (forward.definition.exclude_tables or forward.removed):  # FOR ALL TABLES is whole too
        foreign = (table for table in others if table.kind == "r" and not table.in_extension)
        return Definition(exclude_tables=_named(foreign), no_copy_data=True)

    # The schemas and partitioned tables of the old database that have moved with all that is in them.
    given = forward.definition
    whole = {*forward.anchors, *selected.anchors, *publication.containers(old, given.publications)}
    listed = selected.taken | set(whole if given.publications else ())
    roots = {forward.target_of(table) for relid, table in selected.catalog.items() if relid in listed}
    taken = [t for t in catalog.values() if t.relid in moved or (t.relid in spared and (t.schema, t.name) in roots)]
    everything = selected.whole or not (given.tables or given.schemas or given.publications)
    names = old.column("SELECT nspname FROM pg_namespace WHERE oid = ANY ($1::oid[]) OR $2", list(whole), everything)
    if given.mapping:
        later = _under_new_names(forward, selected, names, [catalog[relid] for relid in spared])
    else:
        later = _by_patterns(new, forward, None if everything else names, list(catalog.values()), spared)
    present = {table.schema for table in catalog.values()}
    schemas = [each for each in later.schemas if any(map(parse_pattern(each, 1)[0].fullmatch, present))]
    tables = [*_named(taken), *later.tables]
    excluded = [*_named(others), *later.exclude_tables]
    return Definition(tables, schemas, excluded, no_copy_data=True)


def without_rows(
    new: Session,
    reverse: Definition,
    forward: Subscription,
    catalog: dict[int, SourceTable],
    rowless: set[int],
    streamed: set[int],
) -> Definition:
    """No change of rows comes back to a table whose rows have not moved. A TRUNCATE would lose the only copy."""
    given = forward.definition
    if not given.exclude_table_data:
        return reverse
    path = search_path(new)
    holders = streamed.union(*(catalog[relid].ancestors for relid in streamed))
    patterns = () if given.mapping else given.exclude_table_data  # which serve for later tables
    patterns = [each for each in patterns if holders.isdisjoint(match(each, catalog.values(), path))]
    return replace(reverse, exclude_table_data=patterns, left_tables=list(map(str, rowless)))


def left_columns(rels: Iterable[Rel], catalog: dict[int, SourceTable]) -> list[str]:
    """The new database's columns whose values have stayed in the old one, as `Definition` has them."""
    relids = {(table.schema, table.name): relid for relid, table in catalog.items()}
    left = []
    for rel in (rel for rel in rels if rel.target in relids):
        if names := {each.name for each in rel.source.columns if not each.generated} - set(rel.source.published):
            for relid in with_partitions({relids[rel.target]}, catalog):
                left += [f"{relid}.{column.attnum}" for column in catalog[relid].columns if column.name in names]
    return left


def _by_patterns(
    new: Session, forward: Subscription, schemas: list[str] | None, tables: list[SourceTable], spared: set[int]
) -> Definition:
    """Reuse the forward patterns, without exclusions that `add` has overruled. None for `schemas` means all."""
    given = forward.definition
    path = search_path(new)
    return Definition(
        [each for each in given.tables if match(each, tables, path)],
        ["*"] if schemas is None else [*given.schemas, *map(quoted, schemas)],
        [each for each in (*given.exclude_tables, *forward.removed) if spared.isdisjoint(match(each, tables, path))],
    )


def _under_new_names(
    forward: Subscription, selected: Selection, schemas: list[str], spared: list[SourceTable]
) -> Definition:
    """Select by the mapped names, since the forward patterns name the old database's tables."""
    names = {selected.catalog[relid].schema for relid in selected.taken}.intersection(schemas)
    stayed = (t for t in selected.catalog.values() if t.relid not in selected.taken and t.schema in names)
    left = {tuple(forward.target_of(table)) for table in stayed} - {(table.schema, table.name) for table in spared}
    return Definition(
        schemas=[quoted(forward.definition.mapping.of(name, "")[0]) for name in names],
        exclude_tables=[quoted(*name) for name in left],
    )


def _named(tables: Iterable[SourceTable]) -> list[str]:
    return [quoted(table.schema, table.name) for table in tables]
