"""Before the fence: brings over what has changed in the source's schema during the move.

The runner follows the changes of tables, each at its place in the stream, as it would under --follow-ddl. Everything
else comes once the stream has caught up, so that a new constraint meets the rows that the source has checked.
"""

from collections.abc import Collection
from dataclasses import replace
from functools import partial

from pgsub.core.codes import Code
from pgsub.core.errors import Blocked
from pgsub.core.findings import Finding, raise_blockers
from pgsub.pg.sessions import Endpoints, Session
from pgsub.schema.archive import converge
from pgsub.schema.archive.comparison import SchemaComparison
from pgsub.schema.gate import Gate
from pgsub.state import store, subscriptions
from pgsub.state.store import Subscription
from pgsub.subscription import drift, membership, waiting
from pgsub.subscription.planning import plan, scope
from pgsub.write.writer import enter_replica_mode


class Carrier:
    def __init__(self, endpoints: Endpoints, source: Session, subscription: Subscription, set_identity: bool) -> None:
        self._endpoints = endpoints
        self._source = source
        self._subscription = replace(subscription, carrying=False)  # as it is after every wait
        self._set_identity = set_identity

    def catch_up(self) -> None:
        """Carry changes of tables over, and wait for the stream.

        Raises if rows could differ, and only a new copy or a person can change that.
        """
        if self._subscription.definition.follow_ddl:
            waiting.catch_up(self._endpoints, compare=True)
            return
        with self._target() as target:
            try:
                self._follow_tables(target)
            except Blocked:
                converge.relax(target, self._compare(target, plan.select(self._source, self._subscription)))
                self._follow_tables(target)

    def close_access(self) -> None:
        """Act now on what the source has revoked. Otherwise a later row would undo what `converge` does."""
        if not self._subscription.definition.follow_ddl:
            with self._target() as target:
                rels = store.read_rels(target.state)
                Gate(lambda: self._source, target, lambda: rels).close()

    def _follow_tables(self, target: Session) -> None:
        if subscriptions.is_carrying(target.state):  # for an earlier command
            waiting.catch_up(self._endpoints)
        found = drift.compare(self._source, target, self._subscription)
        if found.drift and found.followable.issuperset(found.drift):
            with target.atomic():
                subscriptions.switch_carrying(target.state, on=True)
            waiting.catch_up(self._endpoints)
            found = drift.compare(self._source, target, self._subscription)
        if new := [*found.new_tables, *found.new_partitions]:
            membership.add(
                self._endpoints, self._source, target, self._subscription, found.selected, new, self._set_identity
            )
        waiting.catch_up(self._endpoints, compare=True)

    def converge(self, *, accept: Collection[Code], rehearse: bool) -> tuple[drift.Drift, list[Finding]]:
        """Carry the rest of the schema over. Returns the tables as they are now, and the remaining differences."""
        with self._target() as target:
            found = drift.compare(self._source, target, self._subscription)
            raise_blockers([*found.drift, *drift.unsubscribed(found, self._subscription)])
            compare = partial(self._compare, target, found.selected)
            if rehearse:
                return found, converge.rehearse(target, compare(), accept)
            return found, converge.converge(target, compare, accept)

    def _compare(self, target: Session, selected: scope.Selection) -> SchemaComparison:
        rels = store.read_rels(target.state).values()
        return scope.compare(self._endpoints, self._source, target, self._subscription, selected, rels)

    def _target(self) -> Session:
        """Connect in replica mode, so that no event trigger takes these statements for the application's."""
        target = self._endpoints.target("cutover")
        enter_replica_mode(target)
        target.set(**{"pgsub.pass": self._subscription.fence_password})
        return target
