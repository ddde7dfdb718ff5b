"""Finds drift: changes on the source that can make rows differ, and that the stream does not show.

It compares the source's catalog with the descriptions that are stored on the target. The stored state is read first, so
that the catalog is never the older of the two. This module looks at the subscription as a whole, and table_drift.py at
each table.
"""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field

from pgsub.core.codes import Code
from pgsub.core.findings import Finding, blocker, some
from pgsub.core.sync import TableState
from pgsub.model.names import Names
from pgsub.model.objects import SourceTable
from pgsub.pg.sessions import Session
from pgsub.source import ddl_triggers, publication, tenants
from pgsub.state import followed, store
from pgsub.state.store import Rel, Subscription
from pgsub.subscription.drift.rewrites import UNSENT_TRUNCATE, Rewrites
from pgsub.subscription.drift.table_drift import BothCatalogs, TableComparison
from pgsub.subscription.planning import plan
from pgsub.subscription.planning.scope import Selection
from pgsub.target.catalog import TableName, TargetTable, describe
from pgsub.write import unlogged


@dataclass
class Drift:
    selected: Selection
    rels: dict[int, Rel]
    drift: list[Finding] = field(default_factory=list)  # each can make rows differ
    followable: set[Finding] = field(default_factory=set)  # the drift that following ends with no word from a person
    surplus: set[Finding] = field(default_factory=set)  # the drift that `wait` only warns of, since no row is missing
    accepted: list[Rel] = field(default_factory=list)  # new descriptions of tables that have changed harmlessly
    new_partitions: list[SourceTable] = field(default_factory=list)
    new_tables: list[SourceTable] = field(default_factory=list)
    unfollowed: bool = False  # whether --follow-ddl has a change still to make
    stale: dict[int, str] = field(default_factory=dict)  # the tables that the runner must copy again, and why
    horizon: int | None = None  # the xid as of which no table has drifted, if that is so

    @property
    def rowless(self) -> list[SourceTable]:
        """The tables that move without their rows. A subscribed table that is renamed into the patterns keeps them."""
        catalog = self.selected.catalog
        streamed = {relid for rel in self.rels.values() for relid in (rel.relid, *rel.source.ancestors)}
        tables = map(catalog.__getitem__, sorted(self.selected.rowless - streamed))
        return [table for table in tables if table.kind != "f" and not table.in_extension]


def compare(source: Session, target: Session, subscription: Subscription) -> Drift:
    """Compare every table that has been copied, and find the tables that are new. This changes nothing."""
    rels = store.read_rels(target.state)  # first, so that the catalog is not older than they are
    outcome = followed.last(target.state)
    rewrites = Rewrites(source, target)
    selected = plan.select(source, subscription)
    result = Drift(selected, rels)
    catalog = selected.catalog
    if absent := publication.absent(source, subscription.streamed):
        if store.applied(target.state) is not None:
            result.drift.append(
                blocker(Code.DRIFT, f"the publication {absent[0]} is missing on the source", start_again(subscription))
            )
        return result
    result.drift += tenants.obstacles(source, subscription.tenant_options, selected.published_tables.values(), catalog)
    result.drift += unlogged.faults(target, subscription, rels)
    follows = subscription.follows
    if subscription.has_ddl_triggers and not ddl_triggers.are_enabled(source, subscription.name):
        result.drift.append(_event_triggers_off(subscription))
    if follows and not _is_followed(source, target, outcome):
        result.unfollowed = True
        result.drift += () if subscription.has_ddl_triggers else _maybe_rewritten(rels, catalog)
    current = selected.published_tables
    if own := subscription.own_publication:  # a table stays subscribed when a rename takes it out of the patterns
        current = subscription.as_own(source, (catalog[relid] for relid in rels if relid in catalog))
        result.drift += _publication_drift(source, own, current.values())

    root_ids = [table.ancestors[-1] for table in selected.published_tables.values() if table.ancestors]
    roots = {relid: catalog[relid] for relid in root_ids}
    names = [subscription.target_of(table) for table in (*current.values(), *roots.values())]
    targets = describe(target, {*names, *(rel.target for rel in rels.values())}, replica=True)
    renaming = Names.read(target, subscription.definition.renamed)
    sides = BothCatalogs(
        source, target, subscription, catalog, targets, {each.oid for each in targets.values()}, rewrites, renaming
    )
    copied = [rel for rel in rels.values() if rel.state not in (TableState.INIT, TableState.DATASYNC)]
    if not result.unfollowed:
        # This comes after the catalog is read, so that no new file in it is accepted unexamined.
        for rel in rewrites.truncated(subscription, copied):
            result.stale[rel.relid] = UNSENT_TRUNCATE
            result.drift.append(blocker(Code.DRIFT, f"{rel.label}: {UNSENT_TRUNCATE}", "A runner copies it again."))
        for rel in [rel for rel in copied if rel.relid not in result.stale]:
            _record(result, rel, TableComparison(sides, rel, current.get(rel.relid)), subscription)

    if not follows and not subscription.definition.map_tables:
        result.drift += _renamed_roots(rels, catalog, targets, renaming)

    result.drift = list(dict.fromkeys(result.drift))  # A type's change is found in each table that has the type.
    if len(copied) == len(rels) and not result.drift and not result.unfollowed:
        result.horizon = next((table.horizon for table in catalog.values()), None)

    has_drift_despite_following = follows and result.drift and not result.unfollowed
    if has_drift_despite_following:
        is_as_read = store.read_rels(target.state) == rels
        if not is_as_read or not _is_followed(source, target, outcome):
            return compare(source, target, subscription)  # a change has come in the middle of this
    _find_new_tables(result, subscription, targets)
    return result


def _find_new_tables(result: Drift, subscription: Subscription, targets: Collection[TableName]) -> None:
    subscribed = {rel.source.ancestors[-1] for rel in result.rels.values() if rel.source.ancestors}
    selected = result.selected
    for table in (table for relid, table in selected.published_tables.items() if relid not in result.rels):
        root = selected.catalog[table.ancestors[-1]] if table.ancestors else None
        joins = root and (root.relid in subscribed or subscription.target_of(root) in targets)
        (result.new_partitions if joins else result.new_tables).append(table)


def _record(result: Drift, rel: Rel, table: TableComparison, subscription: Subscription) -> None:
    """Compare one table, and add what is found to the result."""
    if drift := list(table.drift()):
        result.drift = [*table.first, *result.drift, *drift] if table.first else result.drift + drift
        result.surplus.update(filter(None, [table.surplus]))
        if subscription.follows and table.stale:
            result.stale[rel.relid] = table.stale[0]
        sql_is_enough = all(each.side == "target" and not each.hint for each in drift)
        is_dropped = rel.relid not in result.selected.catalog and rel.scope is None
        definition = subscription.definition
        is_users = definition.map_tables or definition.mapping.schemas != definition.renamed
        is_original = subscription.reverses and not (is_users or definition.left_columns)
        if (rel.created or is_original) and (sql_is_enough or is_dropped):
            result.followable.update(drift)
    elif table.now != rel:
        result.accepted.append(table.now)


def _event_triggers_off(subscription: Subscription) -> Finding:
    triggers = (f"{ddl_triggers.object_name(subscription.name)}_{event}" for event in ("end", "drop", "rewrite"))
    fix = " ".join(f"ALTER EVENT TRIGGER {trigger} ENABLE ALWAYS;" for trigger in triggers)
    return blocker(Code.DRIFT, "pgsub's event triggers are off", "Then resync what has been rewritten.", source=fix)


def _publication_drift(source: Session, name: str, tables: Iterable[SourceTable]) -> Iterator[Finding]:
    """Check pgsub's own publication, and the replica identities that it relies on."""
    for table in tables:  # a virtual column that is added later can make the application's updates fail
        if table.identity == "f" and any(column.generated == "v" for column in table.columns):
            yield from publication.check_identity(source, table, set_identity=True)
    if len(publication.operations(source, [name])) < 4:
        fix = f"ALTER PUBLICATION {name} SET (publish = 'insert, update, delete, truncate');"
        yield blocker(Code.DRIFT, "pgsub's publication has been altered", "Then resync the tables.", source=fix)


def _is_followed(source: Session, target: Session, outcome: followed.Outcome | None) -> bool:
    """Whether --follow-ddl is up to date with the source's catalog.

    If `outcome` was read before a catalog, and this is asked afterwards, the answer holds for that catalog.
    """
    return outcome is not None and outcome.holds_for(followed.look(source, target.state))


def _maybe_rewritten(rels: dict[int, Rel], catalog: dict[int, SourceTable]) -> Iterator[Finding]:
    """Report altered tables with a new file. With no event triggers, they look right until they are followed."""
    for rel in rels.values():
        table = catalog.get(rel.relid, rel.source)
        is_altered = [each.version for each in rel.source.columns] != [each.version for each in table.columns]
        if is_altered and rel.state is TableState.READY and rel.source.filenode != table.filenode:
            yield blocker(
                Code.DRIFT, f"{rel.label} may have been rewritten, which sends no rows", "pgsub is seeing to that."
            )


def _renamed_roots(
    rels: dict[int, Rel], catalog: dict[int, SourceTable], targets: dict[TableName, TargetTable], names: Names
) -> Iterator[Finding]:
    """Report renamed roots of partitioned tables that pgsub has created. The stream names only their leaves."""
    tops = {
        (target.top, names.label(catalog[table.ancestors[-1]].label))
        for rel in rels.values()
        if rel.created and (table := catalog.get(rel.relid)) and (target := targets.get(rel.target))
        if target.is_partition and table.ancestors and table.ancestors == rel.source.ancestors
    }
    for there, here in sorted(tops):
        if str(there).replace('"', "") != here.replace('"', ""):  # versions differ in the words that they quote
            yield blocker(Code.DRIFT, f"the target's {there} is {here} on the source", "Rename it on the target.")


def unsubscribed(comparison: Drift, subscription: Subscription) -> Iterator[Finding]:
    if labels := [table.label for table in (*comparison.new_tables, *comparison.new_partitions)]:
        hint = f"To take them along: {subscription.command('refresh')}. To leave one behind, then remove it."
        yield blocker(Code.UNSUBSCRIBED, f"the source has tables that are not subscribed yet: {some(labels)}", hint)


def start_again(subscription: Subscription) -> str:
    drop = subscription.command("drop")
    run = subscription.command("run")
    if subscription.reverses:
        intact = "The new database is intact, so keep the application there"
        return f"The reverse subscription is lost. {intact}, and run: {drop}"
    return f"Changes are lost, so the target must be copied again: {drop}, empty the target's tables, and {run}."


def replace_slot(subscription: Subscription) -> str:
    """The hint for a main slot that cannot go on."""
    if subscription.reverses:
        return start_again(subscription)
    repair = subscription.command("verify --repair") + " --all-databases" * subscription.definition.all_databases
    return f"To make a new slot and repair the rows that differ: {repair}. Then: {subscription.command('run')}"
