"""Before the fence: brings over what has changed in the source's schema during the move.

Tables and columns come first, since the stream may stand at one of them. Everything else follows once the stream has
caught up, so that a new constraint meets the rows that the source has checked it against.
"""

import logging
from collections.abc import Collection
from contextlib import suppress
from functools import partial

from pgsub import drift
from pgsub.codes import Code
from pgsub.db import Endpoints, Session
from pgsub.errors import Blocked
from pgsub.findings import Finding, raise_blockers
from pgsub.planning import plan, scope
from pgsub.schema import converge
from pgsub.schema.comparison import Comparison
from pgsub.schema.steps import Step
from pgsub.state import store
from pgsub.state.store import Subscription
from pgsub.subscription import membership, tables, waiting
from pgsub.writing.writer import enter_replica_mode

log = logging.getLogger(__name__)


class Carrier:
    def __init__(self, endpoints: Endpoints, source: Session, subscription: Subscription, set_identity: bool) -> None:
        self._endpoints = endpoints
        self._source = source
        self._subscription = subscription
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
                converge.relax(target, self._compare(target))
                self._retype(target)
                self._follow_tables(target)

    def _retype(self, target: Session) -> None:
        """Drop the views and policies that read a column, in the transaction that gives the column its new type."""
        fixes = dict.fromkeys(drift.compare(self._source, target, self._subscription).fixes)
        if fixes and (drops := self._compare(target).drops_before_retyping()):
            converge.run_tolerantly(target, [*drops, *(Step("a change of a table", fix, "") for fix in fixes)])

    def _follow_tables(self, target: Session) -> None:
        found = drift.compare(self._source, target, self._subscription)
        if found.fixes:
            with suppress(Blocked):  # rows from before a rename come first. Later ones stop the stream.
                waiting.catch_up(self._endpoints)
        for fix in dict.fromkeys(found.fixes):
            log.info("carrying over: %s", fix)
            converge.run_tolerantly(target, [Step("a change of a table", fix, "")])
        gone = [rel for rel in found.rels.values() if rel.relid not in found.selected.catalog]
        if gone and all(scope.is_doomed(rel, found.selected.catalog) for rel in gone):
            self._drop(target, gone)
        if new := [*found.new_tables, *found.new_partitions]:
            membership.add(
                self._endpoints, self._source, target, self._subscription, found.selected, new, self._set_identity
            )
        waiting.catch_up(self._endpoints, compare=True)

    def _drop(self, target: Session, gone: list[store.Rel]) -> None:
        """Drop the tables that the source has dropped.

        They leave the subscription last, so that the next cutover finds them again if this one is killed.
        """
        waiting.catch_up(self._endpoints)
        converge.run_tolerantly(target, self._compare(target).drops_of_doomed())
        left = "SELECT true FROM pg_class WHERE oid = ANY ($1::oid[])"
        if not target.value(left, [rel.target_oid for rel in gone]):
            tables.remove_gone(target, self._subscription, gone)

    def converge(self, *, accept: Collection[Code], rehearse: bool) -> tuple[drift.Comparison, list[Finding]]:
        """Carry the rest of the schema over. Returns the tables as they are now, and the remaining differences."""
        with self._target() as target:
            found = drift.compare(self._source, target, self._subscription)
            raise_blockers([*found.drift, *drift.unsubscribed(found, self._subscription)])
            name = self._subscription.name
            compare = partial(self._compare, target)
            if rehearse:
                return found, converge.rehearse(target, name, compare(), accept)
            return found, converge.converge(target, name, compare, accept)

    def _compare(self, target: Session) -> Comparison:
        selected = plan.select(self._source, self._subscription)
        rels = store.read_rels(target, self._subscription.name).values()
        return scope.compare(self._endpoints, self._source, target, self._subscription, selected, rels)

    def _target(self) -> Session:
        """Connect in replica mode, so that no event trigger takes these statements for the application's."""
        target = self._endpoints.target("cutover")
        enter_replica_mode(target)
        target.set(**{"pgsub.pass": self._subscription.fence_password})
        return target
