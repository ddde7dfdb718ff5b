"""Creates a subscription: first its state on the target, then the publication, then the main slot.

The state comes first and holds the names of the other two, so a crash leaves nothing on the source that `drop` cannot
find. Each step can be repeated, so the same command continues after a crash at any of them.
"""

import logging
import secrets
from dataclasses import replace

from psycopg import sql

from pgsub.core.errors import Error, Refused, Usage
from pgsub.core.failpoints import Failpoint
from pgsub.core.findings import Finding, blocking, counted, log_summary, raise_blockers, summarized
from pgsub.core.lsn import Lsn
from pgsub.model.reading import read_definitions, read_tables
from pgsub.pg.sessions import Endpoints, Session
from pgsub.schema import roles
from pgsub.schema.archive import restore
from pgsub.source import ddl_triggers, identities, publication, server, slots
from pgsub.source.selection import Definition
from pgsub.state import access, dumper, layout, shapes, store, subscriptions
from pgsub.state.store import Subscription
from pgsub.subscription import extension_data, publishing
from pgsub.subscription.planning import checks, narrow_keys, plan, rowless
from pgsub.subscription.starts import builtin, clone, reservation
from pgsub.target.catalog import TableName

log = logging.getLogger(__name__)


def survey(
    endpoints: Endpoints,
    source: Session,
    target: Session,
    definition: Definition,
    set_identity: bool,
    reverses: str | None = None,
) -> tuple[Subscription, plan.SubscriptionPlan]:
    """What creating the subscription would do, with every blocker and warning. Changes nothing."""
    # An adopted subscription's tables have their rows.
    planned_as = replace(definition, adopt="", no_copy_data=True) if definition.adopt else definition
    subscription = Subscription(
        endpoints.name, secrets.token_hex(4), planned_as, server.identity(source), reverses=reverses
    )
    subscription = plan.with_renamed_schemas(source, target, subscription)
    findings = [*checks.on_every_run(endpoints, source, target)]
    findings += checks.on_creation(endpoints, source, target, subscription)
    if definition.follow_ddl and ddl_triggers.can_install(source, endpoints.name):
        subscription = replace(subscription, has_ddl_triggers=True)
    elif definition.follow_ddl:
        findings.append(checks.cannot_have_triggers(source, endpoints.name))
    before = read_definitions(source) if definition.follow_ddl else {}  # whatever changes later is followed
    selected = plan.select(source, subscription, strict=True)
    tables = list(selected.published_tables.values())
    inherited = set() if set_identity else _altered_by_forward(source, target, subscription.move)
    alters = set_identity or bool(inherited)
    planned = plan.make(endpoints, source, target, subscription, selected, tables, None, alters)
    for table in tables if inherited else ():
        if subscription.target_of(table) not in inherited:
            findings += publication.check_identity(source, table, set_identity=False)
    planned.findings = [*findings, *selected.skipped.findings(), *plan.unstreamed(selected), *planned.findings]
    planned.findings += rowless.findings(source, definition, selected)
    planned.shapes = plan.shapes_to_follow(subscription, before, selected, selected.published_tables)
    known = {(table.schema, table.name) for table in selected.catalog.values()}
    for unknown in definition.mapping.tables.keys() - known:
        raise Usage(f"the source has no table {'.'.join(unknown)} to map")
    for unknown_schema in definition.mapping.schemas.keys() - {schema for schema, _ in known}:
        raise Usage(f"the source has no schema with tables {unknown_schema} to map")
    if not (tables or selected.rowless or definition.all_databases):
        planned.findings.append(checks.no_tables())
    planned.findings += builtin.competitors(source, target, planned.rels, definition.adopt)
    if definition.adopt:  # Its slot is older than any event trigger, which therefore must come later.
        subscription = replace(subscription, definition=definition, has_ddl_triggers=False)
    return subscription, planned


def _altered_by_forward(source: Session, target: Session, move: str) -> set[TableName]:
    """For a reverse subscription, find the old database's tables that pgsub has given a replica identity.

    Their copies in the new database need one too.
    """
    altered = identities.altered(target)
    forward = store.find(source.state.named(move)) if altered else None
    if not forward or forward.source != server.identity(target):
        return set()
    return {TableName(table.schema, table.name) for table in read_tables(target, list(altered)).values()}


def as_meant(endpoints: Endpoints, source: Session, target: Session, given: Definition) -> Definition:
    """Decide where a new subscription's rows come from. Of a whole server, some databases may have to be copied."""
    is_reserved = reservation.find(source, endpoints.name) is not None
    if is_reserved and not given.from_clone:
        raise Refused(
            f"the source has a reservation named {endpoints.name}, which keeps WAL for a clone",
            hint="Pass --from-clone if the target is that clone. Otherwise drop it: pgsub drop",
        )
    if given.all_databases and not is_reserved:
        clone.refuse_unreserved(source, target)
        given = replace(given, from_clone=False, clone_lsn="")
    given = builtin.resolved(target, given)
    return builtin.definition_for(source, target, given) if given.adopt else given


def _require_no_blocker(findings: list[Finding], for_cutover: list[Finding]) -> None:
    raise_blockers(findings)
    log_summary(findings)
    for finding in summarized(for_cutover):
        log.warning("cutover will stop, since %s", finding)


def create(
    endpoints: Endpoints, source: Session, target: Session, definition: Definition, set_identity: bool
) -> Subscription:
    definition = as_meant(endpoints, source, target, definition)
    if definition.from_clone:
        start = clone.survey(endpoints, source, target, definition, set_identity)
        _require_no_blocker(start.planned.findings, list(clone.hazards(source, target)))
        return clone.create(endpoints, source, target, start)
    subscription, planned = survey(endpoints, source, target, definition, set_identity)
    if definition.brings_roles:
        raise_blockers([*plan.but_for_roles(planned.findings), *roles.foresee(source, target)])
        log_summary(roles.bring(source, [target]))
        if plan.but_for_roles(planned.findings) != planned.findings:  # that plan has left their objects out
            subscription, planned = survey(endpoints, source, target, definition, set_identity)
    narrow = blocking(narrow_keys.obstacles(source, target, subscription, planned.rels))
    _require_no_blocker(planned.findings, [*planned.schema.for_cutover, *narrow])
    if definition.widen_keys:  # An index or a trigger that cannot take a wide key would fail only after the copy.
        raise_blockers(plan.rehearse(target, planned))
    try:
        store_new(target, subscription, planned)
    except Refused:
        raise_blockers(plan.rehearse(target, planned))  # a rehearsal names every obstacle, and not only the first
        raise
    restore.finish(target, planned.schema.steps)
    restore.read_back(endpoints, source, target)
    log.info("created subscription %s with %s", subscription.name, counted(len(planned.rels), "table"))
    return subscription


def store_new(target: Session, subscription: Subscription, planned: plan.SubscriptionPlan) -> None:
    try:
        with target.atomic(durable=True):  # before anything is made on the source, so that `drop` can find it
            layout.install(target)
            store.create(target.state, subscription)
            store.add_anchors(target.state, planned.anchors)
            store.insert_rels(target.state, planned.rels)
            shapes.store(target.state, planned.shapes)
            access.store(target.state, planned.access)
            restore.queue(target, planned.schema)
            dumper.review(target)
    except Error as error:
        if error.exit_code == Refused.exit_code:
            raise Refused(error.message, error.detail, error.hint or "Nothing has been changed.") from None
        raise
    Failpoint.SUBSCRIPTION_STORED.reach()


def enable_failover(endpoints: Endpoints, source: Session, target: Session, subscription: Subscription) -> Subscription:
    with slots.connect(endpoints, "apply") as replication:
        for slot in slots.read(source, subscription.slot):
            is_permanent = slot == subscription.slot or slot.removeprefix(subscription.sync_slot("")).isalnum()
            if is_permanent:
                slots.release(source, slot)
                replication.run(sql.SQL("ALTER_REPLICATION_SLOT {} (FAILOVER)").format(sql.Identifier(slot)))
    subscriptions.update(target.state, failover=True)
    return replace(subscription, failover=True)


def try_triggers_again(source: Session, subscription: Subscription) -> None:
    """Install the event triggers of a subscription that asked for them when the role could not create them."""
    if ddl_triggers.can_install(source, subscription.name):
        ddl_triggers.install(source, subscription.name)
    else:
        log.warning("%s; see pgsub check --sql", checks.cannot_have_triggers(source, subscription.name).message)


def complete(
    endpoints: Endpoints, source: Session, target: Session, subscription: Subscription, set_identity: bool
) -> Lsn:
    """Make whatever a stored subscription still lacks. Returns its position."""
    name = subscription.name
    restore.finish(target)
    if subscription.definition.from_clone:
        clone.clear_up(source, target, subscription)
    position = store.applied(target.state)
    if subscription.definition.adopt:
        position = position or builtin.take_over(source, target, subscription)
        builtin.drop_leftovers(source, target)
    if position is not None:
        return position

    # The publication comes first: a slot that starts before it would fail, or on 18 leave changes out.
    rels = store.read_rels(target.state)
    copies_nothing = subscription.definition.no_copy_data
    if any(rel.created for rel in rels.values()):
        extension_data.bring_needed(source, target)
    tables = [rel.source for rel in rels.values()]
    publishing.publish_all(
        source, subscription, tables, set_identity or bool(subscription.reverses), insists=copies_nothing
    )
    if subscription.has_ddl_triggers:
        ddl_triggers.install(source, name)
    Failpoint.PUBLICATION_CREATED.reach()
    return open_stream(endpoints, source, target, subscription, rels if copies_nothing else {})


def open_stream(
    endpoints: Endpoints,
    source: Session,
    target: Session,
    subscription: Subscription,
    undescribed: dict[int, store.Rel],
) -> Lsn:
    """Make the main slot, once the tables are published. Returns its position."""
    position = publishing.open_slot(endpoints, source, subscription)
    Failpoint.MAIN_SLOT_CREATED.reach()

    with target.atomic(durable=True):
        clock = source.value("SELECT now()")
        store.store_start(target.state, position, clock)
        if undescribed:
            describe_again(source, target, subscription, undescribed)
        if subscription.definition.no_copy_data:
            store.mark_ready(target.state, dict.fromkeys(store.read_rels(target.state), position))
    return position


def describe_again(source: Session, target: Session, subscription: Subscription, rels: dict[int, store.Rel]) -> None:
    """Store the descriptions of tables as they are published. Otherwise their copy would do that."""
    tables = subscription.published(source, list(rels))
    store.store_table_definitions(target.state, [replace(rels[n], source=table) for n, table in tables.items()])
