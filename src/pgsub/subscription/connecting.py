"""How a command reaches an existing subscription."""

from collections.abc import Iterator
from contextlib import contextmanager

from pgsub.core.errors import Refused
from pgsub.pg.sessions import Endpoints, Session
from pgsub.source import server
from pgsub.state import store
from pgsub.state.store import Subscription


@contextmanager
def connected(endpoints: Endpoints) -> Iterator[tuple[Session, Session, Subscription]]:
    """Yield the source, the target and the subscription, once they are known to belong together."""
    with endpoints.source("command") as source, endpoints.target("command") as target:
        subscription = store.require(target.state)
        if subscription.dropping:
            raise Refused("the subscription is half dropped", hint=f"Finish that: {subscription.command('drop')}")
        server.require_identity(source, subscription.source)
        yield source, target, subscription
