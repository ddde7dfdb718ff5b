"""Keeps pgsub's publication from failing the application's writes.

PostgreSQL refuses UPDATE and DELETE on a published table that has no replica identity, as after its key is dropped. So
such a table leaves the publication. It then misses changes, and must be copied again once it can be published. A crash
before that copy is asked for leaves drift, which `status` reports and which no cutover passes.
"""

import logging
from contextlib import suppress

from pgsub.db import Session
from pgsub.errors import LOCK_NOT_AVAILABLE, Error
from pgsub.source import publication
from pgsub.source.altering import altering
from pgsub.source.catalog import SourceTable, read_tables
from pgsub.state import requests
from pgsub.state.store import Subscription
from pgsub.subscription import publishing

log = logging.getLogger(__name__)


def _fails_writes(source: Session, relids: list[int]) -> list[SourceTable]:
    tables = read_tables(source, relids).values() if relids else ()
    return [table for table in tables if publication.check_identity(source, table, set_identity=False)]


def find(source: Session, subscription: Subscription) -> list[SourceTable]:
    """This is cheap enough to be asked every second."""
    own = subscription.own_publication
    return _fails_writes(source, publication.of_doubtful_identity(source, own)) if own else []


def release(source: Session, subscription: Subscription, table: SourceTable, set_identity: bool) -> bool:
    """Let the application write to the table again. Returns whether it has left the publication for that.

    This needs only the source. A table that is locked against DDL is left for the next call.
    """
    own = subscription.slot
    try:
        if set_identity and not publication.check_identity(source, table, set_identity=True):
            with suppress(Error):
                publishing.give_identity(source, own, table)
        with altering(source, [table]):
            if not _fails_writes(source, [table.relid]):
                return False
            publication.remove(source, own, table.relid)
    except Error as error:
        if error.sqlstate != LOCK_NOT_AVAILABLE:
            raise
        return False
    log.warning("%s has lost its replica identity, so it is not replicated until it has one again", table.label)
    return True


def copy_again(target: Session, name: str, table: SourceTable) -> None:
    """Its tablesync worker reports the table until it can publish it, and then replaces its rows."""
    with target.atomic(durable=True):
        requests.submit(target, name, requests.Kind.RESYNC, relids=[table.relid])
