"""`refresh --publication`: changes the list of a user's publications that a subscription follows.

The source looks a publication up as of each change. So the stream fails, or on 18 loses rows, if it is read with a
publication that is younger than one of its changes. Hence the runner gets the new list only once it has applied every
transaction that was open when the publications were found.
"""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace

from pgsub.copy import snapshots
from pgsub.core.errors import Refused
from pgsub.core.findings import raise_blockers
from pgsub.pg.sessions import Endpoints, Session
from pgsub.state import requests, store
from pgsub.state.requests import Kind
from pgsub.state.store import Subscription
from pgsub.subscription import waiting
from pgsub.subscription.planning import checks
from pgsub.subscription.planning.scope import Selection


def following(subscription: Subscription, names: Sequence[str]) -> Subscription:
    return replace(subscription, definition=replace(subscription.definition, publications=names))


def expected(target: Session) -> Subscription:
    """The subscription as it will be once every request has been served."""
    waiting_lists = [each.body["names"] for each in requests.pending(target.state) if each.kind is Kind.PUBLICATIONS]
    subscription = store.require(target.state)  # second, so that one which is served meanwhile is not missed
    return following(subscription, waiting_lists[-1]) if waiting_lists else subscription


def require_changeable(source: Session, target: Session, subscription: Subscription, changed: Subscription) -> None:
    if subscription.own_publication:
        raise Refused(
            "the subscription has a publication of pgsub's own, and cannot follow yours instead",
            hint="Change its tables with add and remove.",
        )
    if subscription.cutover:
        raise Refused("the publications cannot be changed once a cutover has begun")
    raise_blockers(list(checks.publications_exist(source, changed)))
    waiting.require_runner(target, subscription, "the publications change only once the stream has caught up")


def await_stream(endpoints: Endpoints, subscription: Subscription) -> None:
    """Wait until no change that is still to be applied is older than this call."""
    with closing(snapshots.take(endpoints, f"{subscription.slot}_verify_refresh", lambda _: None)):
        pass  # The creation of a slot has waited for the open transactions.
    waiting.catch_up(endpoints)


def request(target: Session, changed: Subscription, before: Selection, after: Selection) -> None:
    """Ask the runner to switch. Both selections are from before `await_stream`.

    A table that both lists have has been sent all along, so its memberships in the new list vouch for it from now on.
    That is not so if it had dropped out of the old list for a while, which stays reported as drift.
    """
    memberships = {}
    for relid, rel in store.read_rels(target.state).items():
        old, new = before.published_tables.get(relid), after.published_tables.get(relid)
        if old and new and not set(old.memberships).isdisjoint(rel.source.memberships):
            memberships[relid] = new.memberships
    names = changed.definition.publications
    requests.submit(target.state, Kind.PUBLICATIONS, names=names, memberships=list(memberships.items()))
