"""drop: removes a subscription's slots, publication and state, and never a table or a replicated row."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from pgsub.copy import chunks
from pgsub.core.errors import Blocked, Transient
from pgsub.core.polling import attempts, poll
from pgsub.core.sync import TableState
from pgsub.model.objects import SourceTable
from pgsub.pg.sessions import Endpoints, Session
from pgsub.schema.archive import renaming, reprinting
from pgsub.source import fence, fence_triggers, row_fences, server, slots
from pgsub.source.selection import Definition
from pgsub.state import layout, locks, step_queue, store, subscriptions
from pgsub.state.step_queue import Stage
from pgsub.state.store import Subscription
from pgsub.subscription.publishing import remove_from_source, until_lock_is_free
from pgsub.write import origins
from pgsub.write.writer import Writer, enter_replica_mode

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Dropped:
    name: str
    never_created: list[str]  # the SQL of objects that the target was still to get
    fenced: bool = False  # whether the database that was left still refuses writes
    fenced_side: str = ""  # which that is: source or target
    tenants: Sequence[str] = ()  # If there are any, it refuses only their rows.


def drop(
    endpoints: Endpoints, source: Session | None, target: Session, subscription: Subscription, lift_fence: bool = False
) -> Dropped:
    """Drop the subscription. `source` is None if that server is gone. A live runner ends by itself.

    The subscription is marked first, so that no runner resumes it. Its state is deleted last, so that a second `drop`
    finds whatever a first one has left.
    """
    name = subscription.name
    if source:
        server.require_identity(source, subscription.source)
        fence.let_pass(source, subscription.source_fence)
    fence.let_pass(target, subscription.source_fence)
    for session in filter(None, (source, target) if subscription.cutover else (target,)):
        enter_replica_mode(session)  # or a user's event trigger would write on one side only
    with target.atomic(durable=True):
        subscriptions.update(target.state, dropping=True)
    for _ in attempts(30):
        if locks.try_runner(target.state):
            break
        locks.end_runner(target.state)
    else:
        raise Transient("the runner's connection to the target does not end")
    rels = store.read_rels(target.state)
    locks.end_tables(target, subscription.id, list(rels))
    if not source:
        log.warning("if the source still exists, drop its slots %s*, which keep its WAL", subscription.slot)
        if subscription.cutover:  # its reverse subscription is stored on the source, and has its slot here
            definition = Definition(tenants=subscription.definition.tenants, move=name)
            for its_name in dict.fromkeys([name, subscription.spare_name] if definition.tenants else [name]):
                reverse = Subscription(its_name, subscription.reverse_id, definition, server.identity(target))
                _clear_source(target, reverse, lift_fence)
    else:
        # A reverse subscription gets its slot only in the pause, and never on a standby.
        may_lack_slot = subscription.cutover or subscription.dropping or subscription.reverses
        if not may_lack_slot and (away := slots.elsewhere(source, subscription.slot)):
            log.warning("%s", away)
        _clear_source(source, subscription, lift_fence)
    if not subscription.inherits_fence:
        remove_fence(target, subscription.target_fence)
    if copying := [rel for rel in rels.values() if rel.state is TableState.DATASYNC]:
        try:
            with Writer(endpoints, "drop", "UTF8") as writer, writer.replicating(subscription).atomic():
                chunks.discard(writer, copying)
        except Blocked as error:
            log.warning("a half-copied table keeps the rows that it has got so far: %s", error.message)
    _drop_origins(target, subscription)
    reprinting.drop_scratch(target, [reprinting.scratch_name(subscription), renaming.scratch_name(subscription)])
    pending = step_queue.read(target.state, *Stage)
    with target.atomic(durable=True):
        layout.forget(target.state)
    statements = [f"{queued.validation};" if queued.stage == Stage.VALIDATE else queued.statement for queued in pending]
    fenced = (each for each in (source, target) if each and fence.is_permanent(each, subscription.source_fence))
    side = next((each.side for each in fenced), "")
    return Dropped(name, statements, bool(side), side, subscription.definition.tenants)


def _drop_origins(target: Session, subscription: Subscription) -> None:
    locks.end_writers(target, subscription.id)
    if origins.may_set(target):  # A backend that has been ended keeps its origin for a moment.
        poll(lambda: not origins.drop_unused(target), 10)
    for name in origins.drop_unused(target):
        log.warning("a replication origin is left on the target. Run: SELECT pg_replication_origin_drop('%s')", name)


def _clear_source(source: Session, subscription: Subscription, lift_fence: bool) -> None:
    remove_from_source(source, subscription)
    if fence.is_of_another_move(source, subscription.source_fence, subscription.id):
        log.info("the %s's fence belongs to another move of this name, and stays", source.side)
    elif lift_fence or not fence.is_permanent(source, subscription.source_fence):
        remove_fence(source, subscription.source_fence)


def remove_fence(source: Session, name: str) -> None:
    fence.lift(source, name)
    for tables, uncover in uncovering(source, name):
        for table in tables:
            until_lock_is_free(table, partial(uncover, table))
    forget_fence(source, name)


def uncovering(session: Session, name: str) -> list[tuple[list[SourceTable], Callable[[SourceTable], None]]]:
    """Take its rows from a lowered fence. Returns the tables that have triggers only for it, with what drops those."""
    row_fences.enlist(session, name, [])
    return [
        (fence_triggers.tables(session, name), partial(fence_triggers.uncover, session, name)),
        (row_fences.with_unused_triggers(session), partial(row_fences.uncover, session)),
    ]


def forget_fence(session: Session, name: str) -> None:
    fence.forget(session, name)
    row_fences.forget(session)
