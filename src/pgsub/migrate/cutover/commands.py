"""The commands `cutover` and `rollback`, for one database or for several as one."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace

from pgsub.db import Endpoints
from pgsub.errors import Error, Refused, Transient
from pgsub.findings import Finding, warning
from pgsub.migrate.cutover import tidying, undoing
from pgsub.migrate.cutover.coordinator import Connected, Coordinator
from pgsub.migrate.cutover.options import Cutover, Options
from pgsub.migrate.cutover.switch import Switch
from pgsub.migrate.reverse import next_attempt
from pgsub.narration import narrating
from pgsub.phases import Phase
from pgsub.state import store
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


def cut_over(databases: Sequence[Endpoints], options: Options, on_result: OnResult) -> Cutover:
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
        return store.require(target, endpoints.name).cutover is Phase.DONE
    return False


def roll_back(databases: Sequence[Endpoints], options: Options, on_result: OnResult) -> Cutover:
    """Undo an interrupted cutover, or cut the reverse subscriptions over."""
    fences = undoing.end_leases(databases)  # nothing is decided by a lease, so this needs no target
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
            "undone", warnings=[warning(message, "Once that is over, run rollback again."), *(of_pools or ())]
        )
    if isinstance(result, Cutover):
        on_result(result)
        return result
    if result is databases:  # --source and --target name the reverse subscription already
        return cut_over(databases, options, on_result)
    try:
        return cut_over(result, options, on_result)
    except Error as error:
        raise error.within(IN_REVERSE) from None


def _resume_without_target(databases: Sequence[Endpoints], options: Options) -> list[Finding] | None:
    """No fence is decided, so the clients belong on the source. Returns None if no pool was paused."""
    with ExitStack() as stack:
        switch = Switch(
            options, [stack.enter_context(each.source("command")) for each in databases], (), is_rollback=False
        )
    switch.survey(strict=False)
    return switch.back() if switch.has_paused else None


def _undo_or_find_reverse(databases: Sequence[Endpoints], options: Options) -> Cutover | Sequence[Endpoints]:
    """Undo an unfinished cutover. After a finished one, return the endpoints of the reverse subscriptions."""
    with _all_connected(databases) as sessions:
        subscriptions = [store.require(target, endpoints.name) for endpoints, _, target in sessions]
        if subscriptions[0].reverses:  # the two were given in the order of the reverse subscription's `run`
            return databases
        if is_rolled_back := any(each.passes_fence_of and not each.cutover for each in subscriptions):
            next_attempt.activate_all(databases)
            subscriptions = [store.require(target, endpoints.name) for endpoints, _, target in sessions]
        _, sources, targets = zip(*sessions, strict=True)
        switch = Switch(options, sources, targets, is_rollback=False)
        switch.survey(strict=False)
        has_begun = any(each.cutover for each in subscriptions)
        if is_rolled_back and not has_begun:
            switch.has_run |= bool(options.switch_command) and not switch.has_pooler  # It may have failed last time.
            return Cutover("done", reverse_command=subscriptions[0].command("run"), warnings=switch.back())
        if not (switch.has_paused or has_begun):
            raise Refused("there has been no cutover to roll back")
        with undoing.claimed(databases) as claim:
            if not (done := claim.undo()):
                return replace(Cutover("undone"), warnings=switch.back())
        if done < len(databases):
            raise Refused(
                f"{done} of {len(databases)} databases have taken over, so this cutover can only go forward",
                hint=f"Finish it first: {subscriptions[0].command('cutover')}",
            )
        for source, subscription in zip(sources, subscriptions, strict=True):
            tidying.release(source, subscription)  # the cutover may have been killed before that
            if not store.find_reverse(source, subscription):
                raise Refused(
                    "there can be no reverse subscription, since the cutover was made without --reverse",
                    "The source lacks whatever has been written to the target since.",
                    f"To write to the source again regardless: {subscription.command('drop --lift-fence')}",
                )
    return [each.reversed for each in databases]
