"""The command `drop`: a subscription goes together with its reverse subscription."""

import re
from contextlib import closing
from functools import partial

from pgsub.core.errors import Error, Refused
from pgsub.core.phases import Standing, standing
from pgsub.move.cutover import undoing
from pgsub.move.reverse import next_attempt
from pgsub.pg.sessions import Endpoints, Reconnecting, Session
from pgsub.source import fence, row_fences
from pgsub.state import store, subscriptions
from pgsub.state.store import IN_REVERSE, Subscription
from pgsub.subscription import dropping
from pgsub.subscription.dropping import Dropped
from pgsub.subscription.starts import builtin


def _require_settled(source: Session, target: Session, subscription: Subscription, lift_fence: bool) -> None:
    """Without its state, a decided cutover could be neither finished nor undone."""
    name = subscription.source_fence
    undoing.claim(target, unless_done=True)
    is_decided = standing(store.require(target.state).cutover, fence.read(source, name)) is Standing.DECIDED
    if is_decided and not lift_fence:
        raise Refused(
            "a cutover has fenced the source, and has not finished the target",
            hint="Run its command again. To give it up instead, pass --lift-fence.",
        )


def _remove_fences(endpoints: Endpoints, sessions: list[Session]) -> None:
    """Those of a subscription that has been dropped."""
    name = fence.name_for(endpoints.name, endpoints.tenants)
    if not (endpoints.tenants or any(fence.is_permanent(each, name) for each in sessions)):
        names = (other for each in sessions for other in row_fences.names(each))
        if any(re.fullmatch(f"{name}_[0-9a-f]{{8}}", other) for other in names):
            raise Refused(f"the fences named {name} are those of tenants", hint="Pass the --tenant of one such move.")
    for session in sessions:
        dropping.remove_fence(session, name)


def drop(endpoints: Endpoints, target_only: bool, lift_fence: bool) -> Dropped | None:
    with endpoints.target("drop") as target, closing(Reconnecting(partial(endpoints.source, "command"))) as source:
        others = subscriptions.any_exist(target)
        if not store.find(target.state) and (lift_fence or not others):
            if lift_fence:
                _remove_fences(endpoints, [target] if target_only else [source(), target])
            return None
        subscription = store.require(target.state)
        if not target_only:
            _require_settled(source(), target, subscription, lift_fence)
            next_attempt.discard(endpoints)
            builtin.drop_leftovers(source(), target)
        if subscription.cutover and not target_only and (reverse := store.find_reverse(source(), subscription)):
            try:
                drop(endpoints.reversed_as(reverse.name), target_only=False, lift_fence=lift_fence)
            except Error as error:
                raise error.within(IN_REVERSE) from None
        return dropping.drop(endpoints, None if target_only else source(), target, subscription, lift_fence)
