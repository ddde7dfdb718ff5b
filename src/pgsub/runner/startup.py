"""How an apply worker starts: it checks both servers, becomes the subscription's one runner, and creates what is new.

The runner's lock comes before the subscription is read, so a standby runner never acts on what it saw while it waited.
"""

import logging
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from psycopg import sql

from pgsub.core.errors import Error, Refused, Transient
from pgsub.core.findings import raise_blockers
from pgsub.core.lsn import Lsn
from pgsub.core.phases import Phase
from pgsub.core.polling import attempts
from pgsub.pg.narration import narrating
from pgsub.pg.sessions import Endpoints, Reconnecting, Session, wire_encoding
from pgsub.runner.channel import Channel, Connected
from pgsub.runner.context import Context
from pgsub.runner.monitors import Monitors, review_state
from pgsub.runner.options import RunOptions
from pgsub.source import ddl_triggers, server
from pgsub.state import locks, problems, step_queue, store, subscriptions
from pgsub.state.problems import STREAM
from pgsub.state.step_queue import QueuedStep, Stage
from pgsub.state.store import Subscription
from pgsub.subscription import agreement, creation, keyless, publishing
from pgsub.subscription.planning import checks, feeds
from pgsub.write.writer import Writer

log = logging.getLogger(__name__)


def start(
    channel: Channel, endpoints: Endpoints, options: RunOptions, token: str, known: Subscription | None
) -> tuple[Context, Monitors] | None:
    """Check both servers, take the runner's lock, and create or resume the subscription.

    `known` is the subscription that an earlier apply worker of this run has worked on. `token` marks this run's
    connections. Returns None if the subscription has been dropped or cut over meanwhile.
    """
    name = endpoints.name
    source = Reconnecting(lambda: endpoints.source("control"))
    source()
    with _target_or_release_keys(endpoints, source(), known) as target:
        _require_fit_servers(source(), target, options)
        if options.endpos == "now":
            options = replace(options, endpos=server.now(source()))
        endpos = options.endpos if isinstance(options.endpos, Lsn) else None
        if not known and (known := store.find(target.state)):
            agreement.require_same(known, options.definition)
            _require_runnable(known)
            server.require_identity(source(), known.source)
        if known:  # `refresh` may change them, while this run waits as a standby or before its next worker starts.
            options = replace(options, definition=replace(options.definition, publications=()))
        channel.send(Connected(known, endpos))

        writer = Writer(endpoints, f"apply {token}", wire_encoding(source().server_encoding, target.server_encoding))
        known, subscription = _take_over(writer, target, known, lambda seen: channel.send(Connected(seen, endpos)))
        if known and _has_been_dropped(known, subscription):
            publishing.remove_from_source(source(), known)  # in case a worker made a slot while `drop` was at work
            log.info("subscription %s has been dropped", name)
            return None
        if subscription and subscription.cutover is Phase.DONE:
            log.info("subscription %s has been cut over", name)
            return None
        subscription = _create_or_resume(endpoints, source(), target, subscription, options)
        channel.send(Connected(subscription, endpos))
        began = time.monotonic()
        if options.max_rate is not None:
            subscriptions.store_rate_of_run(target.state, options.throttle.rate, token)
        monitors = Monitors(channel, endpoints, options, subscription, writer.backend)
        try:
            server.require_identity(source(), subscription.source)
            raise_blockers(list(checks.on_every_run(endpoints, source(), target)))
            for finding in checks.absent_standby(target):  # which may be back in a moment
                log.warning("%s", finding)
            if feeds.any_exist(source(), besides=subscription):
                rels = store.read_rels(target.state).values()
                raise_blockers(list(feeds.circles(source(), target, subscription, rels)))
            with narrating(endpoints, "publishing the tables and creating the slot"):
                position = creation.complete(endpoints, source(), target, subscription, options.set_identity)
            review_state(target)
            _analyze_if_upgraded(target)
        except Error as error:
            with suppress(Error):
                problems.record_error(target.state, STREAM, error, began)
            raise
    writer.serving(subscription).replicating(subscription)
    return Context(channel, endpoints, options, subscription, writer, source, position), monitors


def _require_fit_servers(source: Session, target: Session, options: RunOptions) -> None:
    found = store.find(target.state) if target.major >= checks.OLDEST_SOURCE else None
    raise_blockers(list(checks.versions(source, target, is_reverse=bool(found and found.reverses))))
    raise_blockers(list(checks.same_database(source, target)))
    if options.failover:
        raise_blockers(list(checks.failover(source)))


def _require_runnable(subscription: Subscription) -> None:
    name = subscription.name
    if subscription.dropping:
        raise Refused(f"subscription {name} is half dropped", hint=f"Finish that: {subscription.command('drop')}")
    if subscription.cutover is Phase.DONE:
        hint = f"See: {subscription.command('status')}"
        raise Refused(f"subscription {name} has been cut over, and applies nothing more", hint=hint)


def _create_or_resume(
    endpoints: Endpoints, source: Session, target: Session, subscription: Subscription | None, options: RunOptions
) -> Subscription:
    """Return the subscription, with --follow-ddl and --failover turned on if this run asks for them."""
    if subscription:
        agreement.require_same(subscription, options.definition)
        if options.definition.follow_ddl or subscription.definition.follow_ddl:
            subscription = _ready_to_follow(source, target, subscription)
    else:
        with narrating(endpoints, "creating the subscription and the target's schema"):
            subscription = creation.create(endpoints, source, target, options.definition, options.set_identity)
        if subscription.awaits_triggers and (subscription.definition.from_clone or subscription.definition.adopt):
            creation.try_triggers_again(source, subscription)
    if not options.failover or subscription.failover:
        return subscription
    if subscription.definition.adopt:  # whose slot is a copy
        creation.complete(endpoints, source, target, subscription, options.set_identity)
    return creation.enable_failover(endpoints, source, target, subscription)


def _target_or_release_keys(endpoints: Endpoints, source: Session, known: Subscription | None) -> Session:
    """While the target is away no monitor runs, and the source's application must be able to write all the same."""
    try:
        return endpoints.target("setup")
    except Transient:
        if known:
            for table in keyless.find(source, known):
                keyless.release(source, known, table, keeps_it=True)
        raise


def _analyze_if_upgraded(target: Session) -> None:
    """pg_upgrade leaves few planner statistics or none. They are gathered beside the stream."""
    with target.atomic():
        if subscriptions.swap_target_major(target.state) in (None, target.major):
            return
        log.info("the target has been upgraded, so its tables are analyzed")
        steps = []
        for table, relid in {rel.target: rel.relid for rel in store.read_rels(target.state).values()}.items():
            label = sql.Identifier(*table).as_string()
            # An expression of extended statistics may fail on a row, which is no reason to stop.
            block = sql.Literal(f"BEGIN ANALYZE {label}; EXCEPTION WHEN OTHERS THEN END").as_string()
            steps.append(QueuedStep(Stage.VALIDATE, [relid], f"statistics of {label}", None, "", f"DO {block}"))
        step_queue.insert(target.state, steps)


def _has_been_dropped(known: Subscription, current: Subscription | None) -> bool:
    """Whether `known` is gone or going. Another subscription may have been created under its name."""
    return not current or current.id != known.id or bool(current.dropping)


def _ready_to_follow(source: Session, target: Session, subscription: Subscription) -> Subscription:
    """Turn --follow-ddl on for an existing subscription, and bring the source's event triggers up to date."""
    server.require_identity(source, subscription.source)
    subscription = replace(subscription, definition=replace(subscription.definition, follow_ddl=True), carrying=False)
    with target.atomic(durable=True):
        store.store_definition(target.state, subscription.definition)
        subscriptions.update(target.state, carrying=False)
    if subscription.awaits_triggers:
        creation.try_triggers_again(source, subscription)
    ddl_triggers.update(source, subscription.name)
    ddl_triggers.secure(source, subscription.name)
    return subscription


def _take_over(
    writer: Writer, target: Session, seen: Subscription | None, tell: Callable[[Subscription], None]
) -> tuple[Subscription | None, Subscription | None]:
    """Wait for the runner's lock, and only then read the subscription. Gives up on one that is being dropped.

    Returns the first subscription that it has seen, which another runner may have created, and the current one.
    """
    told = False
    for waited in attempts(longest_pause=0.25):
        if locks.try_runner(writer.state):
            break
        # The lock's holder may be the backend of this run's previous apply worker, whose process is dead.
        locks.end_runner(writer.state, writer.value("SHOW application_name"))
        found = store.find(target.state)
        if found and not seen:
            tell(seen := found)
        if seen and (not found or found.dropping):
            return seen, None
        if not told and waited > 0.5:
            log.info(
                "another runner has subscription %s: waiting as a standby, to take over when it ends", target.state.name
            )
            told = True
    if told:
        log.info("taking over subscription %s", target.state.name)
    found = store.find(target.state)
    return seen or found, found
