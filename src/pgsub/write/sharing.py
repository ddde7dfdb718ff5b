"""Guards target tables that several source tables, or several subscriptions, write to.

A row does not say where it came from. So pgsub empties such a table only for all of its sources together, or within the
bounds of one partition.
"""

from collections.abc import Sequence

from pgsub.core.errors import Blocked, Transient
from pgsub.pg.sessions import Session
from pgsub.state.shared_targets import OtherTable, other_tables
from pgsub.state.store import Rel
from pgsub.target.catalog import TableName


def shared(target: Session, rels: Sequence[Rel]) -> set[TableName]:
    """Return those of the tables' targets that something else writes to."""
    return {other.target for other in other_tables(target.state, rels)}


def filled_by_others(target: Session, rel: Rel) -> bool:
    """Return whether the rows that this table finds on the target may have come from another table.

    Rows within a partition's bounds cannot have come from its siblings, nor a tenant's from another subscription.
    """
    if rel.source.tenant and not rel.scope:
        return any(other.subscription == target.state.name for other in other_tables(target.state, [rel]))
    filling = [
        other for other in other_tables(target.state, [rel]) if other.copied or other.in_chunks or other.replacing
    ]
    siblings = [
        other for other in filling if other.subscription == target.state.name and other.root in rel.source.ancestors
    ]
    return len(filling) > (len(siblings) if rel.scope else 0)


def occupied(target: Session, rels: Sequence[Rel]) -> dict[TableName, Transient]:
    """The targets that must not be copied to yet, each with the reason. A copy in chunks may empty its table."""
    return {
        other.target: Transient(f"it waits until subscription {other.subscription} has copied {other.label} there")
        for other in other_tables(target.state, rels)
        if other.in_chunks
    }


def require_unshared(target: Session, rels: Sequence[Rel]) -> None:
    """Raise if another subscription writes to any of these tables' targets."""
    _refuse_subscriptions(target.state.name, other_tables(target.state, rels))


def require_separable(target: Session, rels: Sequence[Rel], *, chunks: bool = False) -> None:
    """Raise unless the rows of these tables can be removed without those of any other.

    A partition's rows are known by its bounds, and a tenant's by its column. `chunks` says that the rows are those of
    an unfinished copy. Other copies have waited for that one, so only tables that are already copied count.
    """
    others = [other for other in other_tables(target.state, rels) if other.copied or not chunks]
    of_tenants = {rel.target for rel in rels if rel.source.tenant}
    others = [other for other in others if other.subscription == target.state.name or other.target not in of_tenants]
    _refuse_subscriptions(target.state.name, others)
    unbounded = {rel.target: rel for rel in rels if not rel.scope}
    for other in others:
        if rel := unbounded.get(other.target):
            table = ".".join(other.target)
            raise Blocked(
                f"the rows of {rel.label} cannot be told from those of {other.label} in the target's {table}",
                hint="Resync together all the tables that go there.",
            )


def _refuse_subscriptions(name: str, others: list[OtherTable]) -> None:
    for other in (other for other in others if other.subscription != name):
        table = ".".join(other.target)
        raise Blocked(
            f"subscription {other.subscription} writes to {table} too, and its rows cannot be told from this one's"
        )
