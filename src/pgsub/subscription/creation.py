"""Creates a subscription: first its state on the target, then the publication, then the main slot.

The state comes first and holds the names of the other two, so a crash leaves nothing on the source that `drop` cannot
find. Each step can be repeated, so the same command continues after a crash at any of them.
"""

import logging
import secrets
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial

from psycopg import sql

from pgsub.copy import together
from pgsub.db import Endpoints, Session
from pgsub.errors import LOCK_NOT_AVAILABLE, Error, Refused, Usage
from pgsub.failpoints import Failpoint
from pgsub.findings import counted, raise_blockers, summarized
from pgsub.planning import checks, plan
from pgsub.protocol.lsn import Lsn
from pgsub.schema import restore
from pgsub.source import ddl_triggers, identities, publication, server, slots
from pgsub.source.catalog import SourceTable, read_tables
from pgsub.source.selection import Definition
from pgsub.source.shapes import read_shapes
from pgsub.state import dumper, layout, shapes, store, subscriptions
from pgsub.state.store import Subscription
from pgsub.subscription import extension_data
from pgsub.target.catalog import TableName

log = logging.getLogger(__name__)

_UNDO_SECONDS = 20.0


def survey(
    endpoints: Endpoints,
    source: Session,
    target: Session,
    definition: Definition,
    set_identity: bool,
    reverses: str | None = None,
) -> tuple[Subscription, plan.Plan]:
    """What creating the subscription would do, with every blocker and warning. Changes nothing."""
    subscription = Subscription(
        endpoints.name, secrets.token_hex(4), definition, server.identity(source), reverses=reverses
    )
    findings = [*checks.on_every_run(endpoints, source, target)]
    findings += checks.on_creation(endpoints, source, target, subscription)
    if definition.follow_ddl and ddl_triggers.can_install(source, endpoints.name):
        subscription = replace(subscription, following=True)
    elif definition.follow_ddl:
        findings.append(checks.cannot_have_triggers(endpoints.name))
    before = read_shapes(source) if definition.follow_ddl else {}  # whatever changes later is followed
    selected = plan.select(source, subscription, strict=True)
    tables = list(selected.published_tables.values())
    inherited = set() if set_identity else _altered_by_forward(source, target, endpoints.name)
    alters = set_identity or bool(inherited)
    planned = plan.make(endpoints, source, target, subscription, selected, tables, None, alters)
    for table in tables if inherited else ():
        if subscription.target_of(table) not in inherited:
            findings += publication.check_identity(source, table, set_identity=False)
    planned.findings = [*findings, *selected.skipped.findings(), *plan.unstreamed(selected), *planned.findings]
    planned.shapes = plan.shapes_to_follow(before, selected, selected.published_tables)
    known = {(table.schema, table.name) for table in selected.catalog.values()}
    for unknown in definition.mapping.tables.keys() - known:
        raise Usage(f"the source has no table {'.'.join(unknown)} to map")
    for unknown_schema in definition.mapping.schemas.keys() - {schema for schema, _ in known}:
        raise Usage(f"the source has no schema with tables {unknown_schema} to map")
    if not tables:
        planned.findings.append(checks.no_tables())
    return subscription, planned


def _altered_by_forward(source: Session, target: Session, name: str) -> set[TableName]:
    """For a reverse subscription, find the old database's tables that pgsub has given a replica identity.

    Their copies in the new database need one too.
    """
    altered = identities.altered(target)
    forward = store.find(source, name) if altered else None
    if not forward or forward.source != server.identity(target):
        return set()
    return {TableName(table.schema, table.name) for table in read_tables(target, list(altered)).values()}


def create(
    endpoints: Endpoints, source: Session, target: Session, definition: Definition, set_identity: bool
) -> Subscription:
    subscription, planned = survey(endpoints, source, target, definition, set_identity)
    raise_blockers(planned.findings)
    for finding in summarized(planned.findings):
        log.warning("%s", finding)
    try:
        store_new(target, subscription, planned)
    except Refused:
        raise_blockers(plan.rehearse(target, planned))  # a rehearsal names every obstacle, and not only the first
        raise
    restore.finish(target, subscription.name, planned.schema.steps)
    restore.read_back(endpoints, source, target)
    log.info("created subscription %s with %s", subscription.name, counted(len(planned.rels), "table"))
    return subscription


def store_new(target: Session, subscription: Subscription, planned: plan.Plan) -> None:
    try:
        with target.atomic(durable=True):  # before anything is made on the source, so that `drop` can find it
            layout.install(target)
            store.create(target, subscription)
            store.add_anchors(target, subscription.name, planned.anchors)
            store.insert_rels(target, subscription.name, planned.rels)
            shapes.store(target, subscription.name, planned.shapes)
            restore.queue(target, subscription.name, planned.schema)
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
    subscriptions.mark_failover(target, subscription.name)
    return replace(subscription, failover=True)


def try_triggers_again(source: Session, subscription: Subscription) -> None:
    """Install the event triggers of a subscription that asked for them when the role could not create them."""
    if ddl_triggers.can_install(source, subscription.name):
        ddl_triggers.install(source, subscription.name)
    else:
        log.warning("%s; see pgsub check --sql", checks.cannot_have_triggers(subscription.name).message)


def require_same(subscription: Subscription, given: Definition) -> None:
    """Refuse options that contradict the stored definition. Only --follow-ddl can be turned on afterwards."""
    if given.follow_ddl and subscription.definition.mapping:
        raise Refused(f"--follow-ddl cannot be turned on for subscription {subscription.name}, which maps names")
    stored = subscription.definition.flags()
    ours = given.mapping
    theirs = subscription.definition.mapping
    same_meaning = {"--map-schema": ours.schemas == theirs.schemas, "--map-table": ours.tables == theirs.tables}
    for flag, value in given.flags().items():
        if not value or flag == "--follow-ddl":
            continue
        if not same_meaning.get(flag, value == stored[flag]):
            was = stored[flag]
            how = "without it" if not was else f"with {' '.join(f'{flag} {each}' for each in was)}"
            raise Refused(
                f"{flag} contradicts subscription {subscription.name}, which was created {how}",
                hint="Leave the option out. Change the tables with add and remove, or use another --name.",
            )


def complete(
    endpoints: Endpoints, source: Session, target: Session, subscription: Subscription, set_identity: bool
) -> Lsn:
    """Make whatever a stored subscription still lacks. Returns its position."""
    name = subscription.name
    restore.finish(target, name)
    if (position := store.applied(target, name)) is not None:
        return position

    # The publication comes first: a slot that starts before it would fail, or on 18 leave changes out.
    rels = store.read_rels(target, name)
    copies_nothing = subscription.definition.no_copy_data
    if any(rel.created for rel in rels.values()):
        extension_data.bring_needed(source, target)
    publish_all(source, subscription, rels, set_identity)
    if subscription.following:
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
    name = subscription.name
    slots.release(source, subscription.slot)
    slot = slots.read(source, subscription.slot).get(subscription.slot)
    if slot and slot.confirmed and not slot.lost:  # an earlier attempt has created it, and then crashed
        position = slot.confirmed
    else:
        slots.drop(source, subscription.slot)
        with slots.connect(endpoints, "apply") as replication:
            position = slots.create(
                replication, subscription.slot, export=False, failover=subscription.failover
            ).position
    Failpoint.MAIN_SLOT_CREATED.reach()

    with target.atomic(durable=True):
        clock = source.value("SELECT now()")
        store.store_start(target, name, position, clock)
        if undescribed:
            describe_again(source, target, subscription, undescribed)
        if subscription.definition.no_copy_data:
            store.mark_all_ready(target, name, position)
    return position


def describe_again(source: Session, target: Session, subscription: Subscription, rels: dict[int, store.Rel]) -> None:
    """Store the descriptions of tables as they are published. Otherwise their copy would do that."""
    tables = subscription.published(source, list(rels))
    store.store_descriptions(target, subscription.name, [replace(rels[n], source=table) for n, table in tables.items()])


def publish_all(source: Session, subscription: Subscription, rels: dict[int, store.Rel], set_identity: bool) -> None:
    set_identity |= bool(subscription.reverses)  # its survey has refused every table that may not be altered
    if own := subscription.own_publication:
        publication.create(source, own)
        published = publication.members(source, own)
        fit = [rel.source for relid, rel in rels.items() if relid not in published and rel.source.has_identity]
        for batch in together.batches(fit):
            publication.add_together(source, own, batch)
        for table in (rels[relid].source for relid in rels.keys() - publication.members(source, own).keys()):
            action = partial(publish, source, own, table, set_identity, streaming=False)
            if subscription.definition.no_copy_data:
                until_lock_is_free(table, action)
            else:
                with suppress(Error):  # its worker tries again and reports, and the other tables do not wait for that
                    action()


def publish(source: Session, name: str, table: SourceTable, set_identity: bool, *, streaming: bool) -> None:
    if set_identity and not table.has_identity:
        give_identity(source, name, table)
    publication.add(source, name, table, streaming=streaming)


def give_identity(source: Session, name: str, table: SourceTable) -> None:
    if identities.give(source, name, table):
        log.info("%s: set REPLICA IDENTITY FULL", table.label)


def take_identity_back(source: Session, name: str, table: SourceTable) -> None:
    if relying := identities.take_back(source, name, table):
        log.info("%s: keeps REPLICA IDENTITY FULL, which the publication %s needs", table.label, relying)
    else:
        log.info("%s: has its former replica identity again", table.label)


def until_lock_is_free(
    table: SourceTable, action: Callable[[], None], on_blocked: Callable[[], None] = lambda: None
) -> None:
    """Try again until the table's lock is free. The pauses let through whatever has queued behind the attempt."""
    logged = False
    while True:
        try:
            return action()
        except Error as error:
            if error.sqlstate != LOCK_NOT_AVAILABLE:
                raise error.within(table.label) from None
        on_blocked()
        if not logged:
            log.info("%s: waiting for its lock on the source", table.label)
        logged = True
        time.sleep(1)


def remove_from_source(source: Session, subscription: Subscription) -> None:
    """Drop every slot that the subscription has made and its own publication, and undo what it has altered."""
    server.require_identity(source, subscription.source)
    for slot in slots.read(source, subscription.slot):
        slots.drop(source, slot)
    if subscription.own_publication:
        _take_identities_back(source, subscription.own_publication)
        publication.drop(source, subscription.own_publication)
    if subscription.definition.follow_ddl and not ddl_triggers.remove(source, subscription.name):
        log.warning("have an administrator remove pgsub's event triggers: %s", ddl_triggers.removal(subscription.name))


def _take_identities_back(source: Session, name: str) -> None:
    """Restore the replica identities that pgsub has set to FULL.

    FULL only costs WAL. So a table that stays locked keeps it, rather than hold up a drop or a cutover.
    """
    deadline = time.monotonic() + _UNDO_SECONDS
    while True:
        locked = []
        for table in identities.to_take_back(source, name):
            try:
                take_identity_back(source, name, table)
            except Error as error:
                if error.sqlstate != LOCK_NOT_AVAILABLE:
                    raise error.within(table.label) from None
                locked.append(table)
        if not locked or time.monotonic() > deadline:
            break
        time.sleep(1)  # lets through whatever has queued behind the attempts
    for table in locked:
        undo = identities.statement(table, identities.altered(source, name).get(table.relid, "DEFAULT"))
        log.warning("%s stays locked, and keeps REPLICA IDENTITY FULL. To undo that later: %s", table.label, undo)
