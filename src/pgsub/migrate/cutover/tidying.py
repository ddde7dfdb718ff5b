"""What follows a cutover's commit. Nothing that fails here changes that it is done."""

import logging
from collections.abc import Iterator

from pgsub.db import Endpoints, Session
from pgsub.errors import FENCED, Error
from pgsub.findings import Finding, warning
from pgsub.migrate.reverse import next_attempt
from pgsub.migrate.unstreamed import statistics
from pgsub.source import event_triggers
from pgsub.state import requests, step_queue
from pgsub.state.step_queue import Stage
from pgsub.state.store import Subscription
from pgsub.subscription import publishing
from pgsub.writing.writer import enter_replica_mode

log = logging.getLogger(__name__)

AGAIN = "The cutover is done all the same. Run the same command again to tidy up."


def release(source: Session, subscription: Subscription) -> None:
    """Remove the forward subscription from the source, where its slot would keep WAL for ever."""
    enter_replica_mode(source)
    try:
        publishing.remove_from_source(source, subscription)
    except Error as error:
        # A user's event trigger notes DDL in a table. Only the old database would have that row, so `drop` does it.
        if error.sqlstate != FENCED:
            raise


def end_stream(endpoints: Endpoints, subscription: Subscription) -> list[Finding]:
    with endpoints.target("cutover") as target:
        requests.notify(target, subscription.name)
    with endpoints.source("cutover") as source:
        release(source, subscription)
    return []


def analyze(endpoints: Endpoints, _: Subscription) -> list[Finding]:
    with endpoints.target("cutover") as target:
        return statistics.of_the_rest(target)


def validate(endpoints: Endpoints, subscription: Subscription) -> Iterator[Finding]:
    """Validate the held-back foreign keys. That reads whole tables, but does not block the application."""
    with endpoints.target("cutover") as target:
        enter_replica_mode(target)  # or an event trigger would take this for the application's DDL
        for queued in step_queue.read(target, subscription.name, Stage.VALIDATE):
            log.info("validating %s", queued.title)
            try:
                with target.atomic(), event_triggers.allowing_for(target):
                    step_queue.run(target, subscription.name, queued)
            except Error as error:
                yield warning(error.message, target=f"{queued.validation};")


def activate_next_attempt(endpoints: Endpoints, subscription: Subscription) -> list[Finding]:
    """This comes last, since it drops the reverse subscription's state."""
    if subscription.reverses:
        next_attempt.activate(endpoints.reversed)
    return []
