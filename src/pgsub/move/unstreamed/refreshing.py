"""`refresh --sequences` and `--materialized-views`: gives a replica what otherwise only a cutover brings."""

from pgsub.core.errors import Refused
from pgsub.core.findings import raise_blockers
from pgsub.move.unstreamed.sequences import Sequences
from pgsub.move.unstreamed.views import MaterializedViews
from pgsub.pg.sessions import Endpoints, Session
from pgsub.state import locks, overview, requests
from pgsub.state.store import Subscription
from pgsub.subscription import waiting
from pgsub.subscription.planning import plan
from pgsub.subscription.planning.scope import Selection


def require_possible(subscription: Subscription, *, sequences: bool) -> None:
    if subscription.cutover or subscription.inherits_fence:
        raise Refused("the sequences and materialized views of this move are brought by its cutover or its rollback")
    if sequences and subscription.definition.local_only:
        raise Refused(
            "with --origin none both sides take writes, and equal sequences would give both the same numbers",
            hint="Give each side's sequences a range of their own.",
        )


def bring_sequences(source: Session, target: Session, subscription: Subscription) -> list[str]:
    """Returns the target's sequences that have a counterpart."""
    selected = plan.select(source, subscription)
    sequences = Sequences(source, target, subscription, _names(selected), selected.whole)
    raise_blockers(sequences.findings)
    sequences.write_all()
    return sequences.labels


def _names(selected: Selection) -> set[tuple[str, str]]:
    catalog = selected.catalog
    return {
        (catalog[n].schema, catalog[n].name) for relid in selected.taken for n in (relid, *catalog[relid].ancestors)
    }


def refresh_views(endpoints: Endpoints, source: Session, target: Session, subscription: Subscription) -> list[str]:
    """Refresh the views from whole tables, which are as new as a runner can make them."""
    is_unfinished = overview.first_unready_table(target.state) or requests.pending(target.state)
    if is_unfinished:
        waiting.require_runner(target, subscription, "the materialized views need every table to be ready")
    if locks.runner(target.state):
        waiting.catch_up(endpoints)
    views = MaterializedViews(source, target, subscription.definition.mapping, plan.select(source, subscription).whole)
    views.refresh_one_by_one()
    return views.labels
