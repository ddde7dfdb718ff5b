"""What a subscription has on the source: its publication, the replica identities that it needs, and its main slot."""

import logging
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

from pgsub.copy import together
from pgsub.core.errors import LOCK_NOT_AVAILABLE, Error
from pgsub.core.findings import some
from pgsub.core.lsn import Lsn
from pgsub.model.objects import SourceTable
from pgsub.pg.sessions import Endpoints, Session
from pgsub.source import ddl_triggers, identities, publication, server, slots
from pgsub.state.store import Subscription

log = logging.getLogger(__name__)

_UNDO_SECONDS = 20.0


def publish_all(
    source: Session, subscription: Subscription, tables: Sequence[SourceTable], set_identity: bool, *, insists: bool
) -> None:
    """Unless it `insists`, a table that fails is left to its tablesync worker, which tries again and reports."""
    if not (own := subscription.own_publication):
        return
    publication.create(source, own)
    published = publication.members(source, own)
    for batch in together.batches([table for table in tables if table.relid not in published and table.has_identity]):
        publication.add_together(source, own, batch)
    published = publication.members(source, own)
    for table in (table for table in tables if table.relid not in published):
        action = partial(publish, source, own, table, set_identity, streaming=False)
        if insists:
            until_lock_is_free(table, action)
        else:
            with suppress(Error):
                action()


def open_slot(endpoints: Endpoints, source: Session, subscription: Subscription) -> Lsn:
    """Make the main slot, once the tables are published. Returns its position."""
    slots.release(source, subscription.slot)
    slot = slots.read(source, subscription.slot).get(subscription.slot)
    if slot and slot.confirmed and not slot.lost:  # an earlier attempt has created it
        return slot.confirmed
    slots.drop(source, subscription.slot)
    with slots.connect(endpoints, "apply") as replication:
        return slots.create(replication, subscription.slot, export=False, failover=subscription.failover).position


def publish(source: Session, name: str, table: SourceTable, set_identity: bool, *, streaming: bool) -> None:
    if set_identity and not table.has_identity:
        give_identity(source, name, table)
    publication.add(source, name, table, streaming=streaming)


def give_identity(source: Session, name: str, table: SourceTable) -> None:
    if identities.give(source, name, table):
        log.debug("%s: set REPLICA IDENTITY FULL", table.label)  # a warning has told of it


def take_identity_back(source: Session, name: str, table: SourceTable) -> None:
    if relying := identities.take_back(source, name, table):
        log.info("%s: keeps REPLICA IDENTITY FULL, which the publication %s needs", table.label, relying)
    else:
        log.debug("%s: has its former replica identity again", table.label)


def _is_locked(table: SourceTable, action: Callable[[], None]) -> bool:
    """Run an action on a table, and return whether it has failed for want of a lock."""
    try:
        action()
    except Error as error:
        if error.sqlstate != LOCK_NOT_AVAILABLE:
            raise error.within(table.label) from None
        return True
    return False


def until_lock_is_free(
    table: SourceTable, action: Callable[[], None], on_blocked: Callable[[], None] = lambda: None
) -> None:
    """Try again until the table's lock is free. The pauses let through whatever has queued behind the attempt."""
    logged = False
    while _is_locked(table, action):
        on_blocked()
        if not logged:
            log.info("%s: waiting for its lock", table.label)
        logged = True
        time.sleep(1)


def remove_from_source(source: Session, subscription: Subscription) -> None:
    """Drop every slot that the subscription has made and its own publication, and undo what it has altered."""
    remove_slots_and_publication(source, subscription)
    if subscription.definition.follow_ddl and not ddl_triggers.remove(source, subscription.name):
        log.warning("have an administrator remove pgsub's event triggers: %s", ddl_triggers.removal(subscription.name))


def remove_slots_and_publication(source: Session, subscription: Subscription) -> None:
    server.require_identity(source, subscription.source)
    for slot in slots.read(source, subscription.slot):
        slots.drop(source, slot)
    if subscription.own_publication:
        _take_identities_back(source, subscription.own_publication)
        publication.drop(source, subscription.own_publication)


def unless_locked(tables: Sequence[SourceTable], action: Callable[[SourceTable], None]) -> list[SourceTable]:
    """Run an action on each table, with retries for some seconds. Returns the tables that have stayed locked."""
    deadline = time.monotonic() + _UNDO_SECONDS
    while True:
        locked = [table for table in tables if _is_locked(table, partial(action, table))]
        if not locked or time.monotonic() > deadline:
            return locked
        tables = locked
        time.sleep(1)  # lets through whatever has queued behind the attempts


def _take_identities_back(source: Session, name: str) -> None:
    """Restore the replica identities that pgsub has set to FULL.

    FULL only costs WAL. So a table that stays locked keeps it, rather than hold up a drop or a cutover.
    """
    tables = identities.to_take_back(source, name)
    if tables:
        log.info("taking REPLICA IDENTITY FULL back: %s", some([table.label for table in tables], 3))
    for table in unless_locked(tables, partial(take_identity_back, source, name)):
        undo = publication.identity_statement(table, identities.altered(source, name).get(table.relid, "DEFAULT"))
        log.warning("%s stays locked, and keeps REPLICA IDENTITY FULL. To undo that later: %s", table.label, undo)
