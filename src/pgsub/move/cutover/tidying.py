"""What follows a cutover's commit. Nothing that fails here changes that it is done."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack

from pgsub.core.codes import Code
from pgsub.core.errors import FENCED, Error
from pgsub.core.findings import Finding, some, warning
from pgsub.core.phases import Fence, Phase
from pgsub.move.cutover import broken_keys, undoing
from pgsub.move.reverse import next_attempt
from pgsub.move.unstreamed import statistics, vacuum
from pgsub.pg.sessions import SILENCE_MS, Endpoints, Session
from pgsub.source import event_triggers, fence, fence_triggers
from pgsub.state import requests, step_queue, store
from pgsub.state.step_queue import Stage
from pgsub.state.store import Subscription
from pgsub.subscription import dropping, publishing
from pgsub.write.writer import enter_replica_mode

log = logging.getLogger(__name__)

_AGAIN = "The cutover is done all the same. Run the same command again to tidy up."


def tidy_up(databases: Sequence[Endpoints]) -> Iterator[Finding]:
    """Any process may do this, and do it again. It takes the cutover's locks, so that two never do at once."""
    try:
        with ExitStack() as stack:
            claimed = []
            for endpoints in databases:
                target = stack.enter_context(endpoints.target(undoing.RECOVERY))
                undoing.claim(target)
                subscription = store.find(target.state)
                if subscription and subscription.cutover is Phase.DONE:
                    claimed.append((endpoints, subscription))
            for step in (end_stream, remove_target_fence, analyze, validate, name_broken_keys, activate_next_attempt):
                for endpoints, subscription in claimed:
                    try:
                        yield from map(endpoints.placed, step(endpoints, subscription))
                    except Error as error:
                        yield endpoints.placed(warning(Code.TIDYING, error.message, _AGAIN))
    except Error as error:
        yield warning(Code.TIDYING, error.message, _AGAIN)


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
        requests.notify(target.state)
    with endpoints.source("cutover") as source:
        release(source, subscription)
        if not fence_triggers.covered(source, subscription.source_fence) and subscription.partial:
            fence.stop_refusing_ddl(source, subscription.source_fence)  # No table has left, and many tenants may.
    return []


def remove_target_fence(endpoints: Endpoints, subscription: Subscription) -> list[Finding]:
    """Its triggers let every write pass by now, and would only cost the application time."""
    name = subscription.target_fence
    with endpoints.target("cutover") as target:
        if fence.read(target, name) is not Fence.DOWN:  # a later cutover has raised an inherited fence again
            return []
        enter_replica_mode(target)
        if locked := [table for each in dropping.uncovering(target, name) for table in publishing.unless_locked(*each)]:
            labels = some([table.label for table in locked])
            return [
                warning(
                    Code.TIDYING, f"these tables stay locked, and keep an idle trigger of the fence: {labels}", _AGAIN
                )
            ]
        dropping.forget_fence(target, name)
    return []


def analyze(endpoints: Endpoints, _: Subscription) -> list[Finding]:
    """Analyze and vacuum what the pause has filled."""
    with endpoints.target("cutover") as target:
        return statistics.of_the_rest(target) + vacuum.where_needed(target)


def validate(endpoints: Endpoints, subscription: Subscription) -> Iterator[Finding]:
    """Validate the held-back foreign keys. That reads whole tables, but does not block the application."""
    with endpoints.target("cutover") as target:
        enter_replica_mode(target)  # or an event trigger would take this for the application's DDL
        target.set(idle_in_transaction_session_timeout=SILENCE_MS)
        for queued in step_queue.read(target.state, Stage.VALIDATE):
            log.info("validating %s", queued.title)
            try:
                with target.atomic(), event_triggers.allowing_for(target):
                    step_queue.run(target.state, queued)
            except Error as error:
                yield warning(Code.TIDYING, error.message, target=f"{queued.validation};")


def name_broken_keys(endpoints: Endpoints, subscription: Subscription) -> list[Finding]:
    definition = subscription.definition
    if not (definition.tenants or (subscription.reverses and (subscription.partial or definition.leaves_rows))):
        return []
    with endpoints.target("cutover") as target:
        return list(broken_keys.findings(target, subscription))


def activate_next_attempt(endpoints: Endpoints, subscription: Subscription) -> list[Finding]:
    """This comes last, since it drops the reverse subscription's state."""
    if subscription.reverses:
        next_attempt.activate(endpoints.reversed_as(subscription.move))
    return []
