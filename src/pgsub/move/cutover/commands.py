"""The commands `cutover` and `rollback`, for one database or for several as one."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial

from pgsub.core.codes import Code
from pgsub.core.errors import Blocked, Error, Refused, Transient
from pgsub.core.findings import Finding, warning
from pgsub.core.phases import Phase
from pgsub.move.cutover import recovery, tidying, undoing
from pgsub.move.cutover.coordinator import Connected, Coordinator
from pgsub.move.cutover.options import Cutover, CutoverOptions
from pgsub.move.cutover.switch import Switch
from pgsub.move.reverse import next_attempt
from pgsub.move.reverse.checks import from_the_other_side
from pgsub.pg.narration import narrating
from pgsub.pg.sessions import Endpoints, Reconnecting, Session
from pgsub.source import fence
from pgsub.state import pauses, store
from pgsub.state.pauses import SwitchedBy
from pgsub.state.store import IN_REVERSE
from pgsub.subscription.connecting import connected

OnResult = Callable[[Cutover], None]


@contextmanager
def _all_connected(databases: Sequence[Endpoints]) -> Iterator[list[Connected]]:
    with ExitStack() as stack:
        found = []
        for endpoints in databases:
            with endpoints.naming_errors():
                source, target, subscription = stack.enter_context(connected(endpoints))
            if subscription.definition.all_databases and not endpoints.database:
                raise Refused(
                    f"subscription {endpoints.name} is one of a whole server's, whose databases switch together",
                    hint="Pass --all-databases.",
                )
            found.append((endpoints, source, target))
        yield found


def cut_over(databases: Sequence[Endpoints], options: CutoverOptions, on_result: OnResult) -> Cutover:
    with ExitStack() as stack:
        try:
            sessions = stack.enter_context(_all_connected(databases))
        except Transient as error:
            if not all(map(_has_taken_over, databases)):
                raise
            detail = "The cutover is done: the application belongs on the target, unless it has been rolled back."
            raise Transient(error.message, detail, error.hint) from None
        coordinator = Coordinator(sessions, options, on_result)
        stack.enter_context(narrating(databases[0], lambda: coordinator.doing))
        return coordinator.run()


def _has_taken_over(endpoints: Endpoints) -> bool:
    """Whether the cutover is done, asking only the target."""
    with suppress(Error), endpoints.target("command") as target:
        return store.require(target.state).cutover is Phase.DONE
    return False


def roll_back(databases: Sequence[Endpoints], options: CutoverOptions, on_result: OnResult) -> Cutover:
    """Undo an interrupted cutover, or cut the reverse subscriptions over."""
    with ExitStack() as stack:  # nothing is decided by a lease, so this needs no target
        sources = [stack.enter_context(closing(Reconnecting(partial(each.source, "command")))) for each in databases]
        name = fence.name_for(databases[0].name, databases[0].tenants)
        fences = undoing.end_leases(list(zip(databases, sources, strict=True)), name)
    try:
        result = _undo_or_find_reverse(databases, options)
    except (Transient, Refused) as error:
        if fences.decided and isinstance(error, Transient):
            detail = "The cutover is decided, so the source stays fenced. Only the target knows whether it is done."
            raise Transient(error.message, detail, error.hint) from None
        of_pools = _resume_without_target(databases, options) if isinstance(error, Transient) else None
        if not fences.lifted and of_pools is None:
            raise
        message = f"the fence is lifted, but the stream may stand still: {error.message}"
        result = Cutover(
            "undone",
            warnings=[warning(Code.TIDYING, message, "Once that is over, run rollback again."), *(of_pools or ())],
        )
    if isinstance(result, Cutover):
        on_result(result)
        if result.outcome == "done" and result.warnings:
            raise Blocked("the rollback is done, and not all clients have been moved", result.warnings[0].message)
        return result
    if result is databases:  # --source and --target name the reverse subscription already
        return cut_over(databases, options, on_result)
    try:
        return cut_over(result, options, lambda done: on_result(_in_the_users_terms(done)))
    except Error as error:
        raise error.within(IN_REVERSE) from None


def _in_the_users_terms(result: Cutover) -> Cutover:
    """A rollback's fixes name the sides as its command has them, and not as the reverse subscription does."""
    result.warnings = [from_the_other_side(each, "in the rollback") if each.side else each for each in result.warnings]
    return result


def _resume_without_target(databases: Sequence[Endpoints], options: CutoverOptions) -> list[Finding] | None:
    """No fence is decided, so the clients belong on the source. Returns None if no pool was paused."""
    with ExitStack() as stack:
        sources = [stack.enter_context(each.source("command")) for each in databases]
        switch = stack.enter_context(Switch.between(options, sources, (), is_rollback=False))
        switch.survey(strict=False)
        return switch.back() if switch.state.has_paused else None


def _undo(
    databases: Sequence[Endpoints], targets: Sequence[Session], switch: Switch, max_pause: float
) -> Cutover | None:
    """Returns None if a database has taken over, so that the cutover has had to go forward."""
    result = Cutover("undone")

    def go_back() -> bool:
        result.warnings += switch.back()
        return not switch.state.has_run

    if recovery.settle(databases, max_pause, go_back if switch.means else None, forward=False).is_done:
        if switch.state.has_paused:
            switch.finish()
        return None
    for target in targets:
        if (record := pauses.read(target.state)) and not record.ended:
            message = "PgBouncer's pools may be paused or lead to the target, which stays fenced"
            result.warnings = result.warnings or [
                warning(Code.POOLER, message, "Run rollback with --pgbouncer and --switch-command.")
            ]
        else:
            pauses.forget(target.state)
    return result


def _undo_or_find_reverse(databases: Sequence[Endpoints], options: CutoverOptions) -> Cutover | Sequence[Endpoints]:
    """Undo an unfinished cutover. After a finished one, return the endpoints of the reverse subscriptions."""
    with _all_connected(databases) as sessions:
        subscriptions = [store.require(target.state) for endpoints, _, target in sessions]
        if subscriptions[0].reverses:  # the two were given in the order of the reverse subscription's `run`
            return databases
        if is_rolled_back := any(each.passes_fence_of and not each.cutover for each in subscriptions):
            next_attempt.activate_all(databases)
            subscriptions = [store.require(target.state) for endpoints, _, target in sessions]
        _, sources, targets = zip(*sessions, strict=True)
        with Switch.between(options, sources, targets, is_rollback=False) as switch:
            switch.recall(pauses.read(target.state) for target in targets)
            switch.survey(strict=False)
            has_begun = any(each.cutover for each in subscriptions)
            has_had_pause = any(pauses.read(target.state) for target in targets)
            if is_rolled_back and not (has_begun or has_had_pause):
                switch.state.has_run |= switch.means is SwitchedBy.COMMAND  # It may have failed last time.
                return Cutover("done", reverse_command=subscriptions[0].command("run"), warnings=switch.back())
            if not (switch.state.has_paused or has_begun or has_had_pause):
                raise Refused("there has been no cutover to roll back")
            if undone := _undo(databases, targets, switch, options.max_pause):
                return undone
        reverses = []
        for endpoints, source, subscription in zip(databases, sources, subscriptions, strict=True):
            tidying.release(source, subscription)  # the cutover may have been killed before that
            if not (reverse := store.find_reverse(source, subscription)):
                raise Refused(
                    "there can be no reverse subscription, since the cutover was made without --reverse",
                    "The source lacks whatever has been written to the target since.",
                    f"To write to the source again regardless: {subscription.command('drop --lift-fence')}",
                )
            reverses.append(endpoints.reversed_as(reverse.name))
    return reverses
