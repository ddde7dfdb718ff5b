"""Takes a cutover's lock, changes its phase, and undoes one that is not done.

The source's fence is lifted only once it is certain that the target has not committed `done`, and will not. Each step
can be repeated, so the next process finishes an undo that was interrupted.
"""

import queue
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from pgsub.core.errors import Error, Refused
from pgsub.core.phases import Phase, Standing, standing
from pgsub.core.polling import attempts
from pgsub.move import reverse
from pgsub.move.cutover import carried_slots
from pgsub.pg.sessions import Endpoints, Reconnecting, Session
from pgsub.source import fence, server
from pgsub.state import locks, pauses, requests, store, subscriptions

RECOVERY = "recovery"  # the role of the connections that end another process's cutover, or tidy up after one
_LOCK_SECONDS = 2.0  # long enough for the backend of a command that has just died to end
_RECOVERY_SECONDS = 90.0  # long enough for a recovery, with a switch command
_LATE_SECONDS = 2.0

Pair = tuple[Session, Session]  # a database's source and target


def end_backends(target: Session, pids: Sequence[int]) -> None:
    """End backends that have been in charge of this cutover, unless their pids have been given to others since."""
    query = """SELECT pg_terminate_backend(pid) FROM pg_stat_activity
               WHERE pid = ANY ($1::int[]) AND application_name = ANY ($2) AND pid <> pg_backend_pid()"""
    if pids:
        target.run(query, list(pids), [target.endpoints.application(role) for role in ("command", "cutover", RECOVERY)])


def claim(target: Session, *, unless_done: bool = False) -> None:
    """Take the cutover's lock. Only its holder changes the phase, or lifts a fence that is permanent."""
    for waited in attempts():
        if locks.try_cutover(target.state):
            return
        if unless_done and store.require(target.state).cutover is Phase.DONE:
            return
        end_backends(target, pauses.overdue_backends(target.state))
        is_recovering = locks.cutover_holder(target.state) in (None, target.endpoints.application(RECOVERY))
        if waited > (_RECOVERY_SECONDS if is_recovering else _LOCK_SECONDS):
            raise Refused(
                "another cutover or rollback of this subscription is at work",
                hint="If that command is suspended or cut off, end it, and try again.",
            )


def enter(target: Session, phase: Phase | None) -> None:
    """Commit a phase durably, and tell the runner of those that begin or end a pause.

    It reads CLOSED when `DatabaseCutover.close_stream` holds it, and the other two change nothing for it.
    """
    subscriptions.store_phase(target.state, phase)
    if phase not in (Phase.DRAINED, Phase.CLOSED, Phase.REVERSED):
        requests.notify(target.state)


def _fence(target: Session) -> str:
    return store.require(target.state).source_fence


def standings(pairs: Sequence[Pair]) -> list[Standing]:
    """End any leases, and return where each source and target stand. The caller holds the cutover's locks."""
    # The leases end first. The command that took them may have lost only its locks, and could otherwise still decide.
    for source, target in pairs:
        server.require_identity(source, store.require(target.state).source)
        fence.end_lease(source, _fence(target))
    return [
        standing(subscriptions.settled_phase(target.state), fence.read(source, _fence(target)))
        for source, target in pairs
    ]


def undo(pairs: Sequence[Pair], go_back: Callable[[], bool]) -> None:
    """Undo the cutover of all databases that move together. The caller holds their locks.

    `go_back` returns the clients to the sources, and says whether that is certain. If not, the targets stay fenced.
    """
    found = standings(pairs)
    if Standing.DONE in found:
        raise Refused("another command has finished the cutover")
    for (source, target), each in zip(pairs, found, strict=True):
        if each is not Standing.FOREIGN:
            with target.endpoints.naming_errors():
                fence.lift(source, _fence(target))
    clients_are_back = go_back()
    for _, target in pairs:
        with target.endpoints.naming_errors():
            _reopen(target, clients_are_back)


def _reopen(target: Session, clients_are_back: bool) -> None:
    subscription = store.require(target.state)
    if clients_are_back:
        if not subscription.inherits_fence:
            fence.lift(target, subscription.target_fence)
        if (record := pauses.read(target.state)) and not record.ended:
            target.run(pauses.ending(target.state.name))
    if subscription.cutover:
        # The slots on the target must be gone before the apply worker goes on, or they would send its rows.
        reverse.of(target.endpoints, subscription).discard()
        carried_slots.discard(target)
        enter(target, None)


@dataclass(frozen=True)
class Fences:
    lifted: bool  # whether any lease was ended
    decided: bool  # whether any fence is permanent


def end_leases(sources: Sequence[tuple[Endpoints, Reconnecting]], name: str) -> Fences:
    """This needs only the source. It raises only after it has tried every database."""
    lifted = decided = False
    failure = None
    for endpoints, source in sources:
        try:
            with endpoints.naming_errors():
                lifted |= fence.end_lease(source(), name)
                decided |= fence.is_permanent(source(), name)
        except Error as error:
            failure = failure or error
    if failure:
        raise failure
    return Fences(lifted, decided)


def sources_are_open(
    sources: Sequence[tuple[Endpoints, Reconnecting]], name: str, ends_at: float, *, may_be_decided: bool, insists: bool
) -> bool:
    """End the leases, and return whether the sources are now known to take writes.

    A source that does not answer is waited for until the leases run out at `ends_at`. If this `insists`, so is one that
    cannot be reached.
    """
    deadline = ends_at if ends_at > time.monotonic() else time.monotonic() + _LATE_SECONDS
    answers: queue.SimpleQueue[bool] = queue.SimpleQueue()

    def ask() -> None:
        for _ in attempts(deadline - time.monotonic(), longest_pause=0.1):
            try:
                return answers.put(not end_leases(sources, name).decided)
            except Error:
                if may_be_decided or not insists:
                    return answers.put(False)
        return None

    threading.Thread(target=ask, name="leases", daemon=True).start()
    try:
        return answers.get(timeout=max(0.0, deadline - time.monotonic()))
    except queue.Empty:
        for _, source in sources:
            source.hang_up()
        return not may_be_decided
