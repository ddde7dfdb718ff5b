"""The commands `add`, `remove`, `resync` and `refresh`.

Each is done once its request is stored on the target. The runner serves it then, or when it next starts.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial

from pgsub.core.errors import Refused, Usage
from pgsub.core.findings import some
from pgsub.core.polling import poll
from pgsub.model.objects import SourceTable
from pgsub.model.reading import read_tables
from pgsub.pg.sessions import Endpoints, Session
from pgsub.source import selection
from pgsub.state import locks, requests, subscriptions
from pgsub.state.requests import Kind
from pgsub.state.store import Rel, Subscription
from pgsub.subscription import membership, publication_lists
from pgsub.subscription.planning import plan
from pgsub.write import sharing


@dataclass(frozen=True)
class TableChanges:
    runner_alive: bool  # if not, the next `run` serves the request
    added: list[str] = field(default_factory=list)
    removed: list[str] = field(default_factory=list)
    resynced: list[str] = field(default_factory=list)
    publications: list[str] = field(default_factory=list)  # the new list, if it has changed
    sequences: list[str] = field(default_factory=list)
    materialized_views: list[str] = field(default_factory=list)


def _named(source: Session, patterns: Sequence[str], tables: Iterable[SourceTable]) -> list[set[int]]:
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise Usage("each table is an argument of its own, as a string")
    path = selection.search_path(source)
    tables = list(tables)
    return [selection.match(pattern, tables, path) for pattern in patterns]


def _require_own(subscription: Subscription) -> None:
    if not subscription.own_publication:
        raise Refused(
            "the subscription follows a publication of yours, which pgsub does not alter",
            hint=f"Use ALTER PUBLICATION on the source, and then: {subscription.command('refresh')}",
        )


def subscribed(
    source: Session, target: Session, subscription: Subscription, patterns: Sequence[str]
) -> tuple[list[Rel], list[str]]:
    """The subscribed tables that the patterns name, by an old name or a new one, and the labels that they matched."""
    rels = membership.expected(target)
    catalog = read_tables(source)
    known = [*catalog.values(), *(rel.source for rel in rels.values())]
    relids: set[int] = set()
    chosen: dict[int, Rel] = {}
    for pattern, *matches in zip(
        patterns, _named(source, patterns, catalog.values()), _named(source, patterns, known), strict=True
    ):
        relids.update(*matches)
        named = set().union(*matches)
        found = {relid: rel for relid, rel in rels.items() if not named.isdisjoint([relid, *rel.source.ancestors])}
        if not found:
            raise Usage(
                f"no subscribed table matches {pattern}", hint=f"To list them: {subscription.command('status')}"
            )
        chosen |= found
    return list(chosen.values()), [table.label for table in known if table.relid in relids | chosen.keys()]


def add(
    endpoints: Endpoints,
    source: Session,
    target: Session,
    subscription: Subscription,
    patterns: Sequence[str],
    set_identity: bool,
) -> TableChanges:
    _require_own(subscription)
    catalog = read_tables(source)
    named: set[int] = set()
    for pattern, found in zip(patterns, _named(source, patterns, catalog.values()), strict=True):
        if not found:
            raise selection.no_match(pattern)
        if len(found) == 1 and (reason := selection.why_not_streamed(table := catalog[min(found)])):
            raise Refused(f"{table.label} cannot be streamed, as it is {reason}")
        named |= found
    relids = selection.with_partitions(named, catalog)
    if left := sorted(catalog[relid].label for relid in relids if str(relid) in subscription.definition.left_tables):
        raise Refused(f"the old database has rows that have not moved, which the stream could delete: {some(left)}")
    labels = [catalog[relid].label for relid in relids]
    selected = plan.select(source, subscription.with_added(labels))
    tables = [table for relid, table in selected.published_tables.items() if relid in relids]
    added = membership.add(endpoints, source, target, subscription, selected, tables, set_identity)
    subscriptions.record_added(target.state, labels)
    return TableChanges(_await_served(target), added=added)


def remove(source: Session, target: Session, subscription: Subscription, patterns: Sequence[str]) -> TableChanges:
    _require_own(subscription)
    rels, labels = subscribed(source, target, subscription, patterns)
    with target.atomic(durable=True):
        subscriptions.record_removed(target.state, labels)
        requests.submit(target.state, Kind.REMOVE, relids=[rel.relid for rel in rels])
    return TableChanges(_await_served(target), removed=[rel.label for rel in rels])


def resync(source: Session, target: Session, subscription: Subscription, patterns: Sequence[str]) -> TableChanges:
    rels, _ = subscribed(source, target, subscription, patterns)
    sharing.require_separable(target, rels)
    for rel in rels:
        rel.require_copyable()
    requests.submit(target.state, Kind.RESYNC, relids=[rel.relid for rel in rels])
    return TableChanges(_await_served(target), resynced=[rel.label for rel in rels])


def refresh(
    endpoints: Endpoints, source: Session, target: Session, set_identity: bool, names: Sequence[str]
) -> TableChanges:
    """`names` are the publications to follow from now on, in order, if any are given."""
    subscription = publication_lists.expected(target)
    selected = before = plan.select(source, subscription)
    switches = bool(names) and names != subscription.definition.publications
    if switches:
        changed = publication_lists.following(subscription, names)
        publication_lists.require_changeable(source, target, subscription, changed)
        subscription = changed
        selected = plan.select(source, subscription)
        publication_lists.await_stream(endpoints, subscription)
    gone = [rel for rel in membership.expected(target).values() if rel.relid not in selected.published_tables]

    def request_the_rest() -> None:
        if gone:
            requests.submit(target.state, Kind.REMOVE, relids=[rel.relid for rel in gone])
        if switches:
            publication_lists.request(target, subscription, before, selected)

    tables = list(selected.published_tables.values())
    add_new = partial(membership.add, endpoints, source, target, subscription, selected, tables, set_identity)
    if switches:  # All or nothing, since a table that cannot be added must leave the old list with its tables.
        added = add_new(leaving={rel.relid for rel in gone}, request_first=request_the_rest)
    else:
        request_the_rest()
        added = add_new()
    removed = [rel.label for rel in gone]
    return TableChanges(_await_served(target), added, removed, publications=list(names) if switches else [])


def _await_served(target: Session) -> bool:
    """Give a live runner a moment, so that the next `status` shows the change. Returns whether one is alive."""
    poll(lambda: locks.runner(target.state) is None or not requests.pending(target.state), 2)
    return locks.runner(target.state) is not None
