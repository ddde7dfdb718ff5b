"""Keeps pgsub's publication from failing the application's writes.

PostgreSQL refuses UPDATE and DELETE on a published table that has no replica identity, as after its key is dropped. So
such a table leaves the publication. It then misses changes, and must be copied again once it can be published. A crash
before that copy is asked for leaves drift, which `status` reports and which no cutover passes.

A new copy replaces all that the target's table holds. Where that is more than the source's rows, the table stays
published, with REPLICA IDENTITY FULL.
"""

import logging
from contextlib import suppress

from pgsub.core.errors import LOCK_NOT_AVAILABLE, Blocked, Error, tolerating
from pgsub.model.objects import SourceTable
from pgsub.model.reading import read_tables
from pgsub.pg.sessions import Endpoints, Session
from pgsub.source import publication
from pgsub.source.altering import altering
from pgsub.state import requests, store
from pgsub.state.store import Subscription
from pgsub.subscription import publishing
from pgsub.target.catalog import describe
from pgsub.write import sharing

log = logging.getLogger(__name__)


def _fails_writes(source: Session, relids: list[int]) -> list[SourceTable]:
    tables = read_tables(source, relids).values() if relids else ()
    return [table for table in tables if publication.check_identity(source, table, set_identity=False)]


def find(source: Session, subscription: Subscription) -> list[SourceTable]:
    """This is cheap enough to be asked every second."""
    own = subscription.own_publication
    return _fails_writes(source, publication.of_doubtful_identity(source, own)) if own else []


def holds_only_copies(target: Session, subscription: Subscription, table: SourceTable) -> bool:
    """Whether a new copy would take nothing from the target, nor bring a row that was not to be copied."""
    rel = store.read_rels(target.state).get(table.relid)
    if not rel or not rel.created or subscription.definition.no_copy_data:
        return False
    try:
        sharing.require_separable(target, [rel])
    except Blocked:
        return False
    there = describe(target, [rel.target], replica=True).get(rel.target)
    return there is not None and there.columns.keys() <= {column.name for column in rel.source.columns}


def release(source: Session, subscription: Subscription, table: SourceTable, *, keeps_it: bool) -> bool:
    """Let the application write to the table again. Returns whether it has left the publication for that.

    A table that is locked against DDL is left for the next call.
    """
    own = subscription.slot
    with tolerating(LOCK_NOT_AVAILABLE):
        if keeps_it and not publication.check_identity(source, table, set_identity=True):
            publishing.give_identity(source, own, table)
            log.warning("%s has lost its key, so it has REPLICA IDENTITY FULL while it is subscribed", table.label)
            return False
        with altering(source, [table]):
            if not _fails_writes(source, [table.relid]):
                return False
            publication.remove(source, own, table.relid)
        log.warning("%s has lost its replica identity, so it is not replicated until it has one again", table.label)
        return True
    return False


def mend(
    endpoints: Endpoints, source: Session, subscription: Subscription, table: SourceTable, set_identity: bool
) -> None:
    """The application does not wait for a target that is away."""
    may_copy = False
    with suppress(Error), endpoints.target("monitor", connect_timeout="2") as target:
        may_copy = holds_only_copies(target, subscription, table)
    if release(source, subscription, table, keeps_it=set_identity or not may_copy) and may_copy:
        # Its tablesync worker reports the table until it can publish it, and then replaces its rows.
        with endpoints.target("monitor") as target, target.atomic(durable=True):
            requests.submit(target.state, requests.Kind.RESYNC, relids=[table.relid])
