"""Finds out where a cutover stands, changes its phase, and undoes one that is not done.

The fence is lifted only once it is certain that the target has not committed `done`, and will not. Each step can be
repeated, and the phase is cleared last, so the next command finishes an undo that was interrupted.
"""

import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from pgsub.db import Endpoints, Session
from pgsub.errors import Error, Refused
from pgsub.migrate import reverse
from pgsub.migrate.cutover import carried_slots
from pgsub.phases import Phase, Standing, standing
from pgsub.source import fence, server
from pgsub.state import locks, requests, store, subscriptions
from pgsub.state.store import Subscription

_LOCK_SECONDS = 2.0  # long enough for the backend of a command that has just died to end
_UNDO_SECONDS = 90.0  # long enough for an undo, with a switch command


def claim(target: Session, name: str) -> None:
    """Take the cutover's lock. Only its holder changes the phase, or lifts a fence that is permanent."""
    began = time.monotonic()
    while not locks.try_cutover(target, name):
        is_undoing = locks.cutover_holder(target, name) in (None, target.endpoints.application("undo"))
        if time.monotonic() - began > (_UNDO_SECONDS if is_undoing else _LOCK_SECONDS):
            raise Refused(
                "another cutover or rollback of this subscription is at work",
                hint="If that command is suspended or cut off, end it, and try again.",
            )
        time.sleep(0.02)


def enter(target: Session, name: str, phase: Phase | None) -> None:
    """Commit a phase durably, and tell the runner of those that begin or end a pause.

    It reads CLOSED when `DatabaseCutover.close_stream` holds it, and the other two change nothing for it.
    """
    subscriptions.store_phase(target, name, phase)
    if phase not in (Phase.DRAINED, Phase.CLOSED, Phase.REVERSED):
        requests.notify(target, name)


def settle_all(pairs: Sequence[tuple[Session, Session]], name: str) -> list[Standing]:
    """End any leases, and return where each source and target stand. The caller holds the cutover's locks."""
    # The leases end first. The command that took them may have lost only its locks, and could otherwise still decide.
    for source, _ in pairs:
        fence.end_lease(source, name)
    return [standing(subscriptions.settled_phase(target, name), fence.read(source, name)) for source, target in pairs]


def undo(endpoints: Endpoints, source: Session, target: Session, subscription: Subscription) -> None:
    """Undo one database's cutover. The caller holds the lock, and knows that no database that moves with it is done."""
    name = subscription.name
    server.require_identity(source, subscription.source)
    (found,) = settle_all([(source, target)], name)
    if found is Standing.DONE:
        raise Refused("another command has finished the cutover")
    if found is not Standing.FOREIGN:
        fence.lift(source, name)
    if store.require(target, name).cutover:
        discard_slots(endpoints, target, subscription)
        enter(target, name, None)


def discard_slots(endpoints: Endpoints, target: Session, subscription: Subscription) -> None:
    """The slots on the target must be gone before the apply worker goes on, or they would send its rows."""
    reverse.of(endpoints, subscription).discard()
    carried_slots.discard(target, subscription.name)


class Claim:
    """The cutover's locks of all databases that move together."""

    def __init__(self, databases: Sequence[Endpoints], targets: Sequence[Session]) -> None:
        self._databases = databases
        self._targets = targets
        self._name = databases[0].name

    def undo(self) -> int:
        """Undo the cutover, unless any database is done. Returns how many are."""
        # The targets are asked first: the user must learn that it is done, even if the source is gone.
        if done := sum(subscriptions.settled_phase(target, self._name) is Phase.DONE for target in self._targets):
            return done
        with ExitStack() as stack:
            sources = [stack.enter_context(each.source("undo")) for each in self._databases]
            pairs = list(zip(sources, self._targets, strict=True))
            if done := settle_all(pairs, self._name).count(Standing.DONE):
                return done
            for endpoints, (source, target) in zip(self._databases, pairs, strict=True):
                with endpoints.naming_errors():
                    undo(endpoints, source, target, store.require(target, self._name))
        return 0


@contextmanager
def claimed(databases: Sequence[Endpoints], ending: Sequence[int] = ()) -> Iterator[Claim]:
    """`ending` are the backends of this command's earlier connections, which may still hold the locks."""
    with ExitStack() as stack:
        targets = [stack.enter_context(each.target("undo")) for each in databases]
        targets[0].run(
            """SELECT pg_terminate_backend(pid) FROM pg_stat_activity
               WHERE pid = ANY ($1::int[]) AND application_name = ANY ($2)""",
            list(ending),
            [databases[0].application(role) for role in ("command", "cutover")],
        )
        for endpoints, target in zip(databases, targets, strict=True):
            claim(target, endpoints.name)
        yield Claim(databases, targets)


@dataclass(frozen=True)
class Fences:
    lifted: bool  # whether any lease was ended
    decided: bool  # whether any fence is permanent


def end_leases(databases: Sequence[Endpoints]) -> Fences:
    """This needs only the source. It raises only after it has tried every database."""
    lifted = decided = False
    failure = None
    for endpoints in databases:
        try:
            with endpoints.naming_errors(), endpoints.source("command") as source:
                lifted |= fence.end_lease(source, endpoints.name)
                decided |= fence.is_permanent(source, endpoints.name)
        except Error as error:
            failure = failure or error
    if failure:
        raise failure
    return Fences(lifted, decided)
