"""drop: removes a subscription's slots, publication and state, and never a table or a row."""

import time
from dataclasses import dataclass

from pgsub.db import Session
from pgsub.errors import Transient
from pgsub.setup.creation import remove_from_source
from pgsub.source import server
from pgsub.target import layout, locks, store, todos
from pgsub.target.store import Subscription
from pgsub.target.todos import Stage


@dataclass(frozen=True)
class Dropped:
    name: str
    never_created: list[str]  # the SQL of objects that the target was still to get


def drop(source: Session | None, target: Session, subscription: Subscription) -> Dropped:
    """The state goes last, so that a second `drop` finds whatever a first one left. A live runner ends by itself."""
    name = subscription.name
    if source:
        server.require_identity(source, subscription.source)
    with target.atomic(durable=True):
        target.run("UPDATE pgsub.subscription SET dropping = true WHERE name = $1", name)
    deadline = time.monotonic() + 30
    while not locks.try_runner(target, name):
        if time.monotonic() > deadline:
            raise Transient("the runner's connection to the target does not end")
        locks.end_runner(target, name)
        time.sleep(0.02)
    locks.end_tables(target, subscription.id, list(store.read_rels(target, name)))
    if source:
        remove_from_source(source, subscription)
    pending = todos.read(target, name, *Stage)
    with target.atomic(durable=True):
        layout.forget(target, name)
    statements = [f"{todo.validation};" if todo.stage == Stage.VALIDATE else todo.statement for todo in pending]
    return Dropped(name, statements)
