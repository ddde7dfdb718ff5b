"""Subscribes to the source's new tables, at a moment when no schema change lies between the stream and the catalog.

A new table only gets its row in pgsub.rel here, and waits. The reconciler's next plan creates it on the target, and
only then is it copied.
"""

from collections.abc import Iterator, Mapping

from pgsub.core.codes import Code
from pgsub.core.findings import Finding, blocker, log_summary
from pgsub.model.names import OnTarget
from pgsub.model.objects import Definition, KeptTable, Known, SourceTable
from pgsub.runner.context import Context
from pgsub.runner.tablesync_workers import TablesyncWorkers
from pgsub.runner.tasks import serve_requests
from pgsub.schema.follow import dependents
from pgsub.source import publication
from pgsub.state import followed, shapes, store
from pgsub.subscription import membership, publishing
from pgsub.subscription.planning import plan
from pgsub.subscription.planning.scope import Selection


def adopt(
    context: Context,
    tablesyncs: TablesyncWorkers,
    selected: Selection,
    known: Mapping[int, Known],
    found: Mapping[int, Definition],
) -> list[Finding]:
    """Subscribe to the selected tables that are new. Returns the findings that keep some of them waiting.

    `known` has the stored shapes, and `found` those of the source's current catalog.
    """
    source = context.source()
    writer = context.writer
    rels = membership.expected(writer)
    obstacles: list[Finding] = []
    tables = []
    for table in (table for relid, table in selected.published_tables.items() if relid not in rels):
        own = list(_obstacles(context, table, known))
        obstacles += own
        if not own:
            tables.append(table)
    planned = plan.SubscriptionPlan()
    if tables:
        for relid in {relid for table in tables for relid in (table.relid, *table.ancestors)} - known.keys():
            _free_the_name(context, known, found[relid])
        with context.endpoints.target("setup") as target:
            subscription = store.require(target.state)
            set_identity = context.options.set_identity
            planned = plan.route(source, target, subscription, selected, tables, [*rels.values()], set_identity)
    log_summary([finding for finding in planned.findings if finding.level != "blocker"])
    if blockers := [finding for finding in planned.findings if finding.level == "blocker"]:
        return [*obstacles, *blockers]
    relids = [rel.relid for rel in planned.rels]
    fresh = plan.tables_to_follow(context.subscription, selected, [*rels, *relids]) & found.keys() - known.keys()
    with writer.atomic(durable=True):
        store.add_anchors(writer.state, selected.anchors)
        shapes.store(writer.state, [found[oid] for oid in fresh])
        if relids:
            followed.await_schema(writer.state, relids, None)
            membership.request_adding(writer, planned)
    # The request is committed together with the shapes. After a crash here, the next apply worker serves it.
    serve_requests(context, tablesyncs)
    return obstacles


def keep_identities(context: Context, selected: Selection) -> None:
    """For --set-replica-identity: a published table that has lost its key would fail the application's updates."""
    if context.options.set_identity and (own := context.subscription.own_publication):
        published = publication.members(context.source(), own)
        for table in (selected.catalog[relid] for relid in published.keys() & selected.catalog.keys()):
            if not table.has_identity and not publication.check_identity(context.source(), table, True):
                publishing.give_identity(context.source(), own, table)


def _obstacles(context: Context, table: SourceTable, known: Mapping[int, Known]) -> Iterator[Finding]:
    if context.subscription.own_publication:
        yield from publication.check_identity(context.source(), table, context.options.set_identity)
    for kept in (each for each in known.values() if isinstance(each, KeptTable) and each.label == table.label):
        label = context.names.label(table.label)
        if context.writer.value("SELECT to_regclass($1::text)::oid", label):
            message = f"the new table {table.label} waits, since the target has kept a dropped one of that name"
            yield blocker(Code.TARGET_TABLE, message, "Or rename it.", target=f"DROP TABLE {label};")
        else:
            shapes.delete(context.writer.state, kept.oid)


def _free_the_name(context: Context, known: Mapping[int, Known], table: Definition) -> None:
    """Drop what has a new table's name on the target, if it has come from the source and holds no replicated rows.

    The source may have had a view of that name, or this very table as an unlogged one.
    """
    writer = context.writer
    nodes = dependents.named(writer, context.names.of(table))
    going = dependents.drops(writer, OnTarget(known, context.names), nodes, already_ours=False)
    loses_nothing = not going.foreign and not going.tables
    if going.statements and loses_nothing:
        with writer.atomic():
            writer.run(";\n".join(going.statements))
