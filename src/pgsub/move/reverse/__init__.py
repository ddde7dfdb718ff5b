"""What --reverse leaves: after a cutover the reverse subscription, and after a rollback the next attempt."""

from pgsub.move.reverse.next_attempt import NextAttempt
from pgsub.move.reverse.subscription import ReverseSubscription
from pgsub.pg.sessions import Endpoints
from pgsub.state.store import Subscription


def of(endpoints: Endpoints, subscription: Subscription) -> ReverseSubscription | NextAttempt:
    return (NextAttempt if subscription.reverses else ReverseSubscription)(endpoints, subscription)
