"""Prepares changes to a subscription's set of tables, and stores them as requests for the runner.

A command does not change that set itself, since the apply worker must do so between two transactions.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial

from pgsub.core.errors import Transient
from pgsub.core.findings import log_summary, raise_blockers
from pgsub.model.objects import SourceTable, tables_among
from pgsub.model.reading import read_definitions
from pgsub.pg.sessions import Endpoints, Session
from pgsub.schema.archive import restore
from pgsub.source import publication, server
from pgsub.state import access, requests, shapes, store
from pgsub.state.requests import Kind
from pgsub.state.store import Rel, Subscription
from pgsub.subscription import publishing
from pgsub.subscription.planning import plan
from pgsub.subscription.planning.scope import Selection


class Unsteady(Transient):
    """A table was altered while it was being added, so what is created may not match its stored shape."""


def expected(target: Session) -> dict[int, Rel]:
    """The tables that the subscription will have once every request has been served."""
    waiting = requests.pending(target.state)  # first, so that one which is served meanwhile is seen twice, not never
    rels = store.read_rels(target.state)
    for request in waiting:
        if request.kind is Kind.ADD:
            rels = {rel.relid: rel for rel in map(Rel.load, request.body["rels"])} | rels
        elif request.kind is Kind.REMOVE:
            rels = {relid: rel for relid, rel in rels.items() if relid not in request.body["relids"]}
    return rels


def add(
    endpoints: Endpoints,
    source: Session,
    target: Session,
    subscription: Subscription,
    selected: Selection,
    tables: Sequence[SourceTable],
    set_identity: bool,
    *,
    leaving: Collection[int] = (),
    request_first: Callable[[], None] = lambda: None,
) -> list[str]:
    """Check tables and create what the target lacks for them. Returns those that were not subscribed already.

    `request_first` stores other requests in the same transaction, which remove the tables that are `leaving`.
    """
    rels = {relid: rel for relid, rel in expected(target).items() if relid not in leaving}
    if not (tables := [table for table in tables if table.relid not in rels]):
        with target.atomic(durable=True):
            request_first()
        return []
    make = partial(plan.make, endpoints, source, target, subscription, selected, tables, [*rels.values()], set_identity)
    planned = _with_shapes(source, subscription, selected, tables, make) if subscription.follows else make()
    raise_blockers(planned.findings)
    log_summary(planned.findings)
    for table in tables if set_identity else ():  # now, since the runner may not have been given the option
        if (own := subscription.own_publication) and not table.has_identity:
            publication.create(source, own)
            publishing.until_lock_is_free(table, partial(publishing.give_identity, source, own, table))
    with target.atomic(durable=True):
        store.add_anchors(target.state, planned.anchors)
        restore.queue(target, planned.schema)
        access.store(target.state, planned.access, replacing=False)
        if planned.shapes:
            known = shapes.read(target.state)
            shapes.store(target.state, [shape for shape in planned.shapes if shape.oid not in known])
        request_first()
        request_adding(target, planned)
    restore.finish(target, planned.schema.steps)
    return [table.label for table in tables]


def request_adding(target: Session, planned: plan.SubscriptionPlan) -> None:
    added, rerouted = ([rel.dump() for rel in each] for each in (planned.rels, planned.rerouted))
    requests.submit(target.state, Kind.ADD, rels=added, rerouted=rerouted)


def _with_shapes(
    source: Session,
    subscription: Subscription,
    selected: Selection,
    tables: Sequence[SourceTable],
    make: Callable[[], plan.SubscriptionPlan],
) -> plan.SubscriptionPlan:
    """Make a plan, with the shapes that the tables had all the while."""
    followed = list(plan.tables_to_follow(subscription, selected, [table.relid for table in tables]))
    since = server.now(source)
    before = tables_among(read_definitions(source, followed))
    planned = make()
    renamed = any(table.relid not in before or before[table.relid].label != table.label for table in tables)
    if renamed or before != read_definitions(source, followed):
        raise Unsteady("a table was altered while it was being added", hint="Try again.")
    planned.shapes = [replace(shape, since=int(since)) for shape in before.values()]
    return planned
