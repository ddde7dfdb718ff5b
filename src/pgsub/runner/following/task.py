"""The apply loop's interface to following: it wires the parts together, and says when the reconciler runs.

The reconciler runs only between batches, so it never alters the target in the middle of a source transaction.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace

from pgsub.core.lsn import Lsn
from pgsub.model import inference
from pgsub.model.objects import Definition
from pgsub.model.reading import read_definitions
from pgsub.runner.context import Context
from pgsub.runner.following.follower import Follower
from pgsub.runner.following.reconciler import Reconciler
from pgsub.runner.tablesync_workers import TablesyncWorkers
from pgsub.runner.tasks import RetryingTask
from pgsub.source import ddl_triggers
from pgsub.state import shapes, store, subscriptions
from pgsub.state.problems import FOLLOWING
from pgsub.state.store import Rel
from pgsub.subscription import drift
from pgsub.subscription.planning import plan


class Following:
    def __init__(self, context: Context, tablesyncs: TablesyncWorkers, on_plan: Callable[[], None]) -> None:
        """`on_plan` is called after the reconciler has committed a plan, which may have queued steps."""
        self._context = context
        self._on_plan = on_plan
        if not shapes.read(context.writer.state):
            shapes.store(context.writer.state, _first_shapes(context))
        self._tablesyncs = tablesyncs
        self._explain_failure = tablesyncs.explain_failure
        relid = ddl_triggers.table(context.source(), context.name) if context.subscription.has_ddl_triggers else None
        self._follower = Follower(context, tablesyncs, relid)
        self._reconciler = Reconciler(context, tablesyncs, self._follower)
        self._task = RetryingTask(context, FOLLOWING, self._reconcile)
        self._seen_changes = 0
        self._stale: list[tuple[Rel, str]] = []
        self._needed_lsn = Lsn(0)
        tablesyncs.explain_failure = self._follower.remedies.for_copy
        context.engine.set_follower(context.subscription, self._follower)

    def before_batch(self) -> None:
        self._follower.refresh()

    def after_batch(self) -> None:
        if self._follower.changes != self._seen_changes:
            self._seen_changes = self._follower.changes
            self._task.request(retry=True)
        self._task.run()

    def request(self, *, retry: bool = False) -> None:
        """Have the reconciler run. With `retry` it also repeats what has failed, since a person may have fixed that."""
        self._task.request(retry=retry)
        self._reconciler.retry |= retry

    def copy_again(self, stale: list[tuple[Rel, str]]) -> None:
        """The drift check has found these tables' rows outdated, each for its reason."""
        self._stale = stale
        self._task.request(retry=True)

    @property
    def needed_lsn(self) -> Lsn:
        """How far a run must go beyond its end position, for its tables to get their schema."""
        if self._context.options.until_now or self._context.awaiting_schema:
            self._needed_lsn = self._reconciler.goal
        return self._needed_lsn

    def is_done(self, limit: Lsn) -> bool:
        """Whether it has done all that it can while the stream stops at `limit`."""
        return self._reconciler.goal > limit or (self._reconciler.is_idle and not self._task.is_due)

    def _reconcile(self) -> bool:
        """Returns False while it has to be called again."""
        plans = self._reconciler.plans
        try:
            if not self._reconciler.run():
                return False
        finally:
            if self._reconciler.plans != plans:
                self._on_plan()
        # A table that has changed since the drift check saw it may have been copied again already.
        stale = {rel.relid: reason for rel, reason in self._stale if self._context.rels.get(rel.relid) == rel}
        self._follower.fallback.copy_again(self._follower.known, stale)
        self._stale = []
        if stale:
            return False
        return self._end_carrying() if self._context.subscription.carrying else True

    def _end_carrying(self) -> bool:
        """Where only a cutover has turned following on, turn it off again. Returns False if more is to do first."""
        context = self._context
        context.engine.store()
        with context.endpoints.target("setup") as target:
            found = drift.compare(context.source(), target, store.require(target.state))
        self._stale = [(found.rels[relid], reason) for relid, reason in found.stale.items()]
        if found.unfollowed or found.stale:
            context.reload(list(found.stale))
            return False
        with context.writer.atomic(durable=True):
            store.store_table_definitions(context.writer.state, found.accepted)
            subscriptions.switch_carrying(context.writer.state, on=False)
        context.subscription = replace(context.subscription, carrying=False)
        context.engine.set_follower(context.subscription, None)
        context.reload(None)
        self._tablesyncs.explain_failure = self._explain_failure
        return True


def _first_shapes(context: Context) -> Iterable[Definition]:
    """The tables may have drifted. So each starts from its stored description, which the target is known to match."""
    source = context.source()
    rels = store.read_rels(context.writer.state)
    selected = plan.select(source, context.subscription)
    followed = plan.shapes_to_follow(
        context.subscription, read_definitions(source), selected, rels.keys() & selected.catalog.keys()
    )
    current = {each.oid: each for each in followed}
    definition = context.subscription.definition
    same_name = [
        rel.source
        for rel in rels.values()
        if not definition.mapping or rel.created or (rel.relid in current and rel.source.schema in definition.renamed)
    ]
    return (current | inference.as_stored(same_name, current)).values()
