"""What it takes to subscribe to some tables: where each goes, what is created for it, and what stands in the way."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from pgsub.core.codes import Code
from pgsub.core.errors import Refused
from pgsub.core.findings import Finding, blocker, warning
from pgsub.model.objects import Definition, SourceTable, Table
from pgsub.model.reading import USER_SCHEMA, read_tables, sizes
from pgsub.pg.sessions import Endpoints, Session
from pgsub.schema import gate
from pgsub.schema.archive import comparison, running, skipping
from pgsub.schema.archive.comparison import Purpose
from pgsub.schema.archive.toc import Archive
from pgsub.source import patterns, publication, selection, tenants
from pgsub.source.access import Access
from pgsub.state.store import Rel, Subscription
from pgsub.subscription.planning import checks, feeds, scope
from pgsub.subscription.planning.routing import Router
from pgsub.subscription.planning.scope import Selection
from pgsub.target.catalog import describe
from pgsub.write.writer import can_enter_replica_mode

_SCHEMAS = f"SELECT nspname, oid FROM pg_namespace n WHERE {USER_SCHEMA}"


def select(source: Session, subscription: Subscription, strict: bool = False) -> Selection:
    """Evaluate the subscription's patterns or publications against the source's catalog as it is now."""
    catalog = read_tables(source)
    definition = subscription.definition
    skipped = skipping.read(source, definition)
    mapped = {relid for relid, table in catalog.items() if subscription.target_of(table) != (table.schema, table.name)}
    if not subscription.own_publication:
        published_tables = subscription.as_defined(source, catalog)
        excepted = publication.excepted(catalog, published_tables.values()) if source.major >= 19 else set()
        published_tables = {relid: table for relid, table in published_tables.items() if relid not in skipped.relids}
        if publication.takes_all(source, subscription.publications):
            taken, whole = catalog.keys() - skipped.relids - excepted, not (definition.mapping or definition.tenants)
            if excepted:  # A publication cannot be restored without the tables that it names.
                skipped = replace(skipped, addresses={*skipped.addresses, *publication.excepting(source, excepted)})
        else:
            taken, whole = selection.with_partitions(set(published_tables), catalog), False
        return Selection(catalog, taken, published_tables, whole, (), skipped, mapped=mapped)
    known = set(subscription.anchors)
    schemas = dict(source.rows(_SCHEMAS)) if definition.schemas else {}
    anchored = {relid for relid, table in catalog.items() if relid in known or schemas.get(table.schema) in known}
    path = selection.search_path(source)
    taken = selection.select(definition, catalog, path, strict, anchored)
    added = {table.relid for table in catalog.values() if table.label in subscription.added}
    removed = {table.relid for table in catalog.values() if table.label in subscription.removed}
    taken |= selection.with_partitions(added, catalog)
    taken -= selection.with_partitions(removed, catalog)
    taken |= added  # a partition that was added by name stays, even if its root was removed
    taken -= skipped.relids
    if subscription.reverses and definition.tenants:  # Shared tables stay in use on the old database.
        described = subscription.as_own(source, [catalog[relid] for relid in taken])
        kept = [table for table in described.values() if not table.is_shared]
        taken &= {relid for table in kept for relid in (table.relid, *table.ancestors)}
    rowless = frozenset(selection.rowless(definition, catalog, path) & taken - added)
    with_rows = (table for table in catalog.values() if table.relid in taken and table.relid not in rowless)
    streamed = [table for table in with_rows if table.kind == "r" and not selection.why_not_streamed(table)]
    published_tables = subscription.as_own(source, streamed)
    wanted = [patterns.parse_pattern(each, 1)[0] for each in definition.schemas]
    named = {name: oid for name, oid in schemas.items() if any(pattern.fullmatch(name) for pattern in wanted)}
    anchors = [*(relid for relid in taken if definition.narrowed and catalog[relid].kind == "p"), *named.values()]
    whole = not (definition.narrowed or definition.tenants)
    return Selection(catalog, taken, published_tables, whole, anchors, skipped, list(named), mapped, rowless)


def unstreamed(selected: Selection) -> Iterator[Finding]:
    """Warn of the selected tables whose rows the stream does not carry."""
    for table in map(selected.catalog.__getitem__, sorted(selected.with_rows)):
        if table.kind == "f":
            yield warning(
                Code.LEFT_OUT,
                f"{table.label} is a foreign table, so its definition moves and its rows stay where they are",
            )
        elif table.in_extension:
            yield warning(
                Code.AT_CUTOVER,
                f"{table.label} belongs to an extension, so only rows that a dump would have come, at cutover",
            )
        elif table.unlogged and table.kind == "r":
            yield warning(
                Code.AT_CUTOVER, f"{table.label} is unlogged, so its rows are not streamed, and come with cutover"
            )


@dataclass
class SubscriptionPlan:
    rels: list[Rel] = field(default_factory=list)
    rerouted: list[Rel] = field(default_factory=list)  # subscribed tables that go through a root from now on
    schema: comparison.SchemaPlan = field(default_factory=comparison.SchemaPlan)
    archive: Archive = field(default_factory=Archive)  # of the source, which the schema's steps come from
    findings: list[Finding] = field(default_factory=list)
    shapes: list[Definition] = field(default_factory=list)
    anchors: Sequence[int] = ()
    access: dict[int, Access] = field(default_factory=dict)  # as it was before the archive was read


def route(
    source: Session,
    target: Session,
    subscription: Subscription,
    selected: Selection,
    tables: Sequence[SourceTable],
    existing: Sequence[Rel],
    set_identity: bool,
) -> SubscriptionPlan:
    """Make the part of a plan that says where each table goes and what blocks it, without the schema."""
    catalog = selected.catalog
    replica = can_enter_replica_mode(target)
    name = subscription.target_of
    family = {relid for t in tables for relid in (t.relid, *t.ancestors)}
    family = selection.with_partitions(family, catalog)
    found = describe(target, (name(catalog[relid]) for relid in family), replica)
    size = sizes(source, [relid for table in tables for relid in table.leaves.values()])

    plan = SubscriptionPlan(anchors=selected.anchors)
    router = Router(source, subscription, catalog, found, tables, existing)
    for table in tables:
        destination, bounds = router.route(table)
        weight = sum(size.get(relid, 0) for relid in table.leaves.values())
        plan.rels.append(Rel(table, destination, bounds, router.is_created(table, destination), weight))
    plan.rerouted = router.rerouted()
    plan.access = gate.first_look(source, plan.rels)
    plan.findings += checks.source_tables(source, subscription, tables, catalog, set_identity)
    plan.findings += tenants.obstacles(source, subscription.tenant_options, selected.published_tables.values(), catalog)
    plan.findings += tenants.unmatched(subscription.tenant_options, selected.published_tables.values())
    plan.findings += checks.stale_rows(source, subscription, tables)
    plan.findings += feeds.circles(source, target, subscription, plan.rels)
    plan.findings += checks.target_tables(source, target, subscription, [(r, found.get(r.target)) for r in plan.rels])
    return plan


def with_renamed_schemas(source: Session, target: Session, subscription: Subscription) -> Subscription:
    """Decide in which mapped schemas a new subscription creates the objects: in those where a table is lacking."""
    definition = subscription.definition
    if not definition.map_schemas or subscription.reverses:
        return subscription
    selected = select(source, subscription)
    catalog = selected.catalog
    tables = list(selected.published_tables.values())
    found = describe(target, map(subscription.target_of, catalog.values()), replica=True)
    router = Router(source, subscription, catalog, found, tables, ())
    lacking = [table for table in tables if router.is_created(table, router.route(table)[0])]
    lacking += [catalog[relid] for table in lacking for relid in table.ancestors]
    schemas = {table.schema for table in lacking if (table.schema, table.name) not in definition.mapping.tables}
    # A schema that streams no rows goes with the others.
    schemas |= definition.mapping.schemas.keys() - {table.schema for table in tables} if schemas else set()
    renamed = sorted(schemas & definition.mapping.schemas.keys())
    return replace(subscription, definition=replace(definition, renamed_schemas=renamed))


def make(
    endpoints: Endpoints,
    source: Session,
    target: Session,
    subscription: Subscription,
    selected: Selection,
    tables: Sequence[SourceTable],
    existing: Sequence[Rel] | None,
    set_identity: bool,
) -> SubscriptionPlan:
    """Make a plan for adding `tables`. `existing` is None for a subscription that is being created."""
    plan = route(source, target, subscription, selected, tables, existing or (), set_identity)
    users = selected.left_to_user(subscription.definition)
    names = {subscription.target_of(t) for t in selected.catalog.values() if t.kind == "p" and t.relid not in users}
    unmade = [
        rel
        for rel in plan.rels
        if rel.created and (rel.relid in users or (rel.scope is not None and rel.target not in names))
    ]
    if unmade:
        hint = "Create it. pgsub creates none for --map-table, or in a mapped schema whose tables were all yours."
        plan.findings += [
            blocker(Code.TARGET_TABLE, f"the target has no table {'.'.join(rel.target)} for {rel.label}", hint)
            for rel in unmade
        ]
    elif existing is None or any(rel.created for rel in plan.rels):
        purpose = Purpose.CREATE if existing is None else Purpose.ADD
        rels = [*plan.rels, *(existing or ())]
        new = [rel.relid for rel in plan.rels if rel.created]
        try:
            compared = scope.compare(endpoints, source, target, subscription, selected, rels, purpose, new)
        except Refused as error:
            plan.findings.append(blocker(Code.SCHEMA, error.message, error.hint))
        else:
            plan.schema = compared.plan()
            plan.archive = compared.archive
            plan.findings += [*plan.schema.findings, *compared.remarks(), *comparison.held_back(plan.schema.steps)]
    return plan


def but_for_roles(findings: Sequence[Finding]) -> list[Finding]:
    """Leave out the findings that ask for a missing role."""
    return [finding for finding in findings if finding.code is not Code.MISSING_ROLE]


def rehearse(target: Session, planned: SubscriptionPlan) -> list[Finding]:
    """Restore the schema, roll that back, and report what failed.

    A missing role has a finding already, so the failures that follow from it are left out.
    """
    lacks_roles = but_for_roles(planned.schema.findings) != planned.schema.findings
    failures = running.rehearse(target, planned.schema.steps, planned.archive)
    return [each.finding for each in failures if not (lacks_roles and each.step.kind in ("POLICY", "USER MAPPING"))]


def tables_to_follow(subscription: Subscription, selected: Selection, relids: Iterable[int]) -> set[int]:
    """The subscribed tables, those above and below them, and the selected ones that are partitioned or rowless."""
    family = selection.with_partitions({*relids, *selected.rowless}, selected.catalog)
    roots = {relid for relid in selected.taken if selected.catalog[relid].kind == "p"}
    parents = {link.parent for relid in family for link in selected.catalog[relid].links}
    logged = {relid for relid in family | roots if not selected.catalog[relid].unlogged}
    return (logged | (parents & selected.catalog.keys())) - selected.left_to_user(subscription.definition)


def shapes_to_follow(
    subscription: Subscription, found: dict[int, Definition], selected: Selection, relids: Iterable[int]
) -> list[Definition]:
    tables = tables_to_follow(subscription, selected, relids)
    return [each for oid, each in found.items() if not isinstance(each, Table) or oid in tables]
