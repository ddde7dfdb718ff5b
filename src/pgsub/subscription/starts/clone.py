"""`run --from-clone`: starts from a physical copy of the source that was made after `reserve`.

The clone's catalog is the source's as of its promotion, down to each OID and xmin. So the tables are described there,
and whatever the source has altered since is found as drift or followed, like any later change.

The subscription is stored whole, with its position, before anything that the clone has inherited is touched. That
clearing up can be repeated, and ends by dropping the clone's copy of the reservation.
"""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace

from pgsub.core.codes import Code
from pgsub.core.errors import Refused
from pgsub.core.failpoints import Failpoint
from pgsub.core.findings import Finding, blocker, counted, some, warning
from pgsub.core.lsn import Lsn
from pgsub.model.reading import read_definitions, read_tables
from pgsub.pg.sessions import Endpoints, Session
from pgsub.schema import roles
from pgsub.schema.archive import catalog
from pgsub.schema.archive.comparison import Purpose
from pgsub.source import publication, server
from pgsub.source.selection import Definition
from pgsub.state import access, dumper, large_objects, layout, objects, shapes, store
from pgsub.state.objects import Record
from pgsub.state.store import Subscription
from pgsub.subscription import agreement, publishing
from pgsub.subscription.planning import checks, plan, scope
from pgsub.subscription.planning.scope import Selection
from pgsub.subscription.starts import branch_point, inherited, reservation
from pgsub.write.writer import enter_replica_mode

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Start:
    subscription: Subscription
    planned: plan.SubscriptionPlan
    position: Lsn
    ready: set[int]  # The other tables were created after the reservation, and are copied again.
    selected: Selection


def survey(endpoints: Endpoints, source: Session, clone: Session, given: Definition, set_identity: bool) -> Start:
    """Changes nothing. Raises if the target is no clone that the reservation can serve."""
    reserved = reservation.find(source, endpoints.name)
    if not reserved:
        raise Refused(
            f"the source has no reservation named {endpoints.name}", hint="Run pgsub reserve, then take the clone."
        )
    agreement.require_same(reserved, replace(given, from_clone=False, clone_lsn="", roles=False))
    _require_clone(source, clone, reserved)
    position = branch_point.position(endpoints, source, clone, reserved, given.clone_lsn)
    stored = reserved.definition
    definition = replace(stored, from_clone=True, clone_lsn=given.clone_lsn, roles=stored.roles or given.roles)
    definition = replace(definition, follow_ddl=stored.follow_ddl or given.follow_ddl)
    subscription = replace(reserved, definition=definition)

    selected = plan.select(clone, subscription)
    tables = list(selected.published_tables.values())
    without_copy = replace(subscription, definition=replace(definition, no_copy_data=True))
    planned = plan.route(clone, clone, without_copy, selected, tables, (), set_identity)
    planned.rels = [replace(rel, created=True, target_oid=rel.relid) for rel in planned.rels]
    planned.findings = [
        *checks.on_every_run(endpoints, source, clone),
        *checks.absent_standby(clone),
        *planned.findings,
    ]
    if definition.follow_ddl:
        planned.shapes = plan.shapes_to_follow(
            subscription, read_definitions(clone), selected, selected.published_tables
        )
    here, there = (publication.members(side, subscription.slot) for side in (source, clone))
    # A table that the source has dropped since is still in the stream until then.
    still_there = set(source.column("SELECT oid FROM pg_class WHERE oid = ANY ($1::oid[])", list(there)))
    ready = {relid for relid, row in there.items() if here.get(relid) == row or relid not in still_there}
    if later := [rel.label for rel in planned.rels if rel.relid not in ready]:
        planned.findings.append(
            warning(Code.START, f"these tables are not in the reservation, so they are copied: {some(later)}")
        )
    return Start(subscription, planned, position, ready, selected)


def _require_clone(source: Session, clone: Session, reserved: Subscription) -> None:
    if server.is_standby(clone):
        raise Refused("the clone is still in recovery", hint="Promote it first.")
    if server.is_same(clone, source):
        raise Refused("the target is on the source's own server, and no clone of it")
    if (found := server.identity(clone)) != reserved.source:
        raise Refused(
            "the target is no physical copy of the source",
            f"It is database {found.database} of system {found.system}, and the source is database "
            f"{reserved.source.database} of system {reserved.source.system}.",
            "If pg_upgrade is to change it, that must come after the first pgsub run.",
        )
    if publication.absent(clone, [reserved.slot]):
        raise Refused("the clone is older than the reservation", hint="Take a new clone.")


def refuse_unreserved(source: Session, target: Session) -> None:
    """No slot can continue a database that was created between a server's reservation and its clone."""
    query = "SELECT oid FROM pg_database WHERE datname = current_database()"
    is_cloned = server.identity(source) == server.identity(target) and source.value(query) == target.value(query)
    if is_cloned and any(table.kind == "r" for table in read_tables(target).values()):
        raise Refused(
            "the target is a physical copy of the source, and this database has no reservation",
            hint="Drop the database on the target, so that pgsub copies it. Or leave it out with --exclude-database.",
        )


def _records(endpoints: Endpoints, source: Session, clone: Session, start: Start, reserved_at: int) -> list[Record]:
    """Which of the clone's objects are the source's: those older than the reservation, and those that it still has.

    Any other may have been created on the clone, after it was promoted.
    """
    rels = start.planned.rels
    compared = scope.compare(endpoints, clone, clone, start.subscription, start.selected, rels, Purpose.CREATE)
    on_source = catalog.identities(source)
    records = compared.adopted()
    newer = (each for each in records if each.oid > reserved_at)
    own = {each.identity for each in newer if on_source.get((each.catalog, each.oid)) != each.identity} - {""}
    return [each for each in records if each.identity not in own]


def create(endpoints: Endpoints, source: Session, clone: Session, start: Start) -> Subscription:
    subscription = start.subscription
    name = subscription.name
    rels = start.planned.rels
    reserved_at = clone.value("SELECT oid FROM pg_publication WHERE pubname = $1", subscription.slot)
    records = _records(endpoints, source, clone, start, reserved_at)
    enter_replica_mode(clone)  # so that the event triggers that it has inherited keep still
    with clone.atomic(durable=True):
        layout.install(clone)
        store.create(clone.state, subscription)
        store.add_anchors(clone.state, start.planned.anchors)
        store.insert_rels(clone.state, rels)
        store.store_start(clone.state, start.position, None)
        store.mark_ready(clone.state, dict.fromkeys(start.ready, start.position))
        store.update_rels(clone.state, [rel.relid for rel in rels if rel.relid not in start.ready], replace=True)
        shapes.store(clone.state, start.planned.shapes)
        objects.store(clone.state, records)
        access.store(clone.state, start.planned.access)
        large_objects.record_all(clone.state)
        if subscription.definition.brings_roles:
            roles.seed_clone(source, clone, reserved_at)
        dumper.review(clone)
    Failpoint.SUBSCRIPTION_STORED.reach()
    log.info("created subscription %s with %s, from the clone at %s", name, counted(len(rels), "table"), start.position)
    return subscription


def clear_up(source: Session, clone: Session, subscription: Subscription) -> None:
    """This comes before any change is applied, at each start until it has once got to its end."""
    reservation.forget(source, subscription)
    if not reservation.find(clone, subscription.name):
        return
    enter_replica_mode(clone)
    inherited.end_prepared_transactions(clone)
    inherited.detach_subscriptions(clone)
    inherited.drop_slots(clone, store.applied(clone.state) or Lsn(0))
    with clone.atomic():
        inherited.hold_back_triggers(clone)
    publishing.remove_from_source(clone, replace(subscription, source=server.identity(clone)))
    Failpoint.CLONE_CLEARED.reach()
    with clone.atomic(durable=True):
        reservation.forget(clone, subscription)


# The version of each collation that an index uses. Before 15, the default one's is found through its locale's name.
_COLLATIONS = """
    SELECT collname::text, pg_collation_actual_version(oid) FROM pg_collation
    WHERE oid > 951 AND oid IN (SELECT unnest(indcollation::oid[]) FROM pg_index)
    UNION ALL SELECT datcollate::text, {default} FROM pg_database d WHERE datname = current_database()"""
_BY_LOCALE = """(SELECT max(pg_collation_actual_version(c.oid)) FROM pg_collation c WHERE collprovider = 'c'
                 AND lower(replace(collcollate, '-', '')) = lower(replace(datcollate, '-', '')))"""


def hazards(source: Session, clone: Session) -> Iterator[Finding]:
    """What a clone has from its source, and must not have once it is a server of its own."""
    yield from _collations(source, clone)
    if (ways := server.archiving(source)) and server.archiving(clone) == ways:
        yield blocker(
            Code.WAL_ARCHIVE,
            "the clone has the source's command to archive WAL. In one archive, its timeline would lead the source's "
            "standbys and restores astray",
            "Give it an archive of its own, and remove what it has written to the source's. If the same command "
            "writes elsewhere on its machine, accept this.",
        )


def _collations(source: Session, clone: Session) -> Iterator[Finding]:
    """A clone's indexes were sorted by the source's library. Under another one, they may fail to find rows."""
    here, there = (
        dict(
            side.rows(
                _COLLATIONS.format(
                    default="pg_database_collation_actual_version(d.oid)" if side.major >= 15 else _BY_LOCALE
                )
            )
        )
        for side in (source, clone)
    )
    for name in sorted(here.keys() & there.keys()):
        if here[name] and there[name] and here[name] != there[name]:
            yield blocker(
                Code.COLLATION_VERSION,
                f"the collation {name} has version {here[name]} on the source and {there[name]} on the target",
                "The target's indexes on text were built under the source's. REINDEX them, and then accept this.",
            )
