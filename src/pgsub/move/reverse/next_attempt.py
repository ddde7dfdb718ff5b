"""`rollback --reverse`: makes the subscription with which the move can be tried again, without a copy.

A rollback ends with both databases equal behind a fence, so a slot that is created on the old one at that moment needs
no copy. The new database still holds the first subscription, which the rollback needs until it is done. So the next one
is stored beside it under a provisional name, and takes its place afterwards, in one transaction.

The new database stays fenced. The next subscription writes through that fence, and its cutover lifts it.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import replace

from pgsub.core.codes import Code
from pgsub.core.findings import Finding, blocker
from pgsub.core.phases import Phase
from pgsub.model.reading import read_definitions
from pgsub.move.reverse import checks
from pgsub.pg.sessions import Endpoints
from pgsub.schema import gate
from pgsub.schema.archive.comparison import Purpose
from pgsub.source import ddl_triggers, identities, server
from pgsub.source.mapping import Pair
from pgsub.state import access, large_objects, layout, objects, shapes, store
from pgsub.state.store import Subscription
from pgsub.subscription import drift, dropping, publishing
from pgsub.subscription.planning import plan, scope
from pgsub.subscription.starts import inherited
from pgsub.write.writer import enter_replica_mode

_NO_NEXT = "there can be no second attempt without a copy"


def _provisional(name: str) -> str:
    """No user's subscription can have this name."""
    return f"{name} (next)"


class NextAttempt:
    """It has the steps of `ReverseSubscription`. `old` and `new` are the databases of the first attempt."""

    def __init__(self, reverse_endpoints: Endpoints, reverse: Subscription) -> None:
        self._endpoints = reverse_endpoints.reversed_as(reverse.move)
        self._reverse = reverse
        self._key = _provisional(reverse.move)
        self.subscription: Subscription | None = None
        self._planned = plan.SubscriptionPlan()
        self._set_identity = False

    @property
    def command(self) -> str:
        return replace(self._reverse, reverses=None).command("run")

    def survey(self, comparison: drift.Drift, moving: set[Pair], set_identity: bool) -> list[Finding]:
        """Plan it with the first attempt's selection. It takes the tables that the reverse stream keeps equal."""
        name = self._reverse.move
        with self._endpoints.source("cutover") as old, self._endpoints.target("cutover") as new:
            first = store.find(new.state)
            if not first or first.id != self._reverse.reverses:
                return [blocker(Code.REVERSE, f"{_NO_NEXT}, since the first subscription has been dropped")]
            identifier = hashlib.sha256(first.id.encode()).hexdigest()[:8]
            definition = replace(first.definition, from_clone=False, clone_lsn="", adopt="")
            following = first.has_ddl_triggers and ddl_triggers.can_install(old, name)
            self.subscription = subscription = replace(
                first,
                id=identifier,
                definition=definition,
                cutover=None,
                passes_fence_of=self._reverse.id,
                has_ddl_triggers=following,
            )
            selected = plan.select(old, subscription)
            equal = {rel.target for rel in comparison.rels.values()}
            catalog = selected.catalog
            tables = [
                table
                for table in selected.published_tables.values()
                if all((catalog[leaf].schema, catalog[leaf].name) in equal for leaf in table.leaves.values())
            ]
            self._set_identity = set_identity or bool(identities.altered(new))
            without_copy = replace(subscription, definition=replace(definition, no_copy_data=True))
            self._planned = planned = plan.route(old, new, without_copy, selected, tables, (), self._set_identity)
            by_user = {rel.target for rel in store.read_rels(new.state).values() if not rel.created}
            planned.rels = [replace(rel, created=rel.target not in by_user) for rel in planned.rels]
            if definition.follow_ddl:
                planned.shapes = plan.shapes_to_follow(
                    subscription, read_definitions(old), selected, [table.relid for table in tables]
                )
            findings = [*planned.findings, *checks.decoding(old)]
        return [
            replace(each, code=Code.REVERSE, message=f"{_NO_NEXT}: {each.message}")
            for each in findings
            if each.level == "blocker"
        ]

    def prepare(self) -> None:
        """Create everything but the slot. The state comes first, so that `discard` finds the rest."""
        assert self.subscription
        rels = self._planned.rels
        with self._endpoints.source("cutover") as old, self._endpoints.target("cutover") as new:
            # What both databases have now is the source's, although the reverse subscription may have brought it there.
            selected = plan.select(old, self.subscription)
            compared = scope.compare(self._endpoints, old, new, self.subscription, selected, rels, Purpose.CREATE)
            with new.atomic(durable=True):
                state = new.state.named(self._key)
                known = objects.read(new.state)
                objects.store(new.state, [record for record in compared.adopted() if record.key not in known])
                access.store(state, gate.first_look(old, rels))
                store.create(state, self.subscription)
                store.insert_rels(state, rels)
                shapes.store(state, self._planned.shapes)
            enter_replica_mode(old)  # or a user's event trigger would write on this side only
            publishing.publish_all(
                old, self.subscription, [rel.source for rel in rels], self._set_identity, insists=True
            )
            if self.subscription.has_ddl_triggers:
                ddl_triggers.install(old, self._reverse.move)
            tables = self.subscription.published(old, [rel.relid for rel in rels])
            store.store_table_definitions(state, [replace(rel, source=tables[rel.relid]) for rel in rels])

    def open(self) -> None:
        """Create the slot. The reverse stream must have ended."""
        assert self.subscription
        with self._endpoints.source("cutover") as old, self._endpoints.target("cutover") as new:
            position = publishing.open_slot(self._endpoints, old, self.subscription)
            with new.atomic(durable=True):
                store.store_start(new.state.named(self._key), position, old.value("SELECT now()"))
                store.mark_ready(new.state.named(self._key), {rel.relid: position for rel in self._planned.rels})

    def discard(self) -> None:
        discard(self._endpoints)


def discard(endpoints: Endpoints) -> None:
    """Drop the next attempt of a rollback that is not done, if there is one."""
    with endpoints.target("cutover") as new:
        if found := store.find(new.state.named(_provisional(endpoints.name))):
            with endpoints.source("cutover") as old:
                enter_replica_mode(old)
                publishing.remove_from_source(old, replace(found, name=endpoints.name))
            with new.atomic(durable=True):
                layout.forget(new.state.named(found.name))


def activate_all(databases: Sequence[Endpoints]) -> None:
    """For a rollback that was killed while it tidied up. While any database is not done, it still needs them all."""
    unfinished = []
    for endpoints in databases:
        with endpoints.target("cutover") as new:
            waiting = store.find(new.state.named(_provisional(endpoints.name)))
            current = store.find(new.state)
        if waiting and not _is_rolled_back(endpoints, waiting):
            return
        if waiting or (current and current.passes_fence_of):
            unfinished.append(endpoints)
    for endpoints in unfinished:
        activate(endpoints)


def _is_rolled_back(endpoints: Endpoints, waiting: Subscription) -> bool:
    with endpoints.source("cutover") as old:
        reverse = store.find_by_id(old, waiting.passes_fence_of)
        return bool(reverse and reverse.cutover is Phase.DONE)


def activate(endpoints: Endpoints) -> None:
    """Once the rollback is done, let the next attempt take the first one's place. This can be repeated."""
    name = endpoints.name
    with endpoints.target("cutover") as new:
        waiting = store.find(new.state.named(_provisional(name)))
        current = store.find(new.state)
        if not (current and (waiting or current.passes_fence_of)):
            return
        with endpoints.source("cutover") as old:
            server.require_identity(old, current.source)
            reverse = store.find_by_id(old, (waiting or current).passes_fence_of)
            if not reverse or reverse.cutover is not Phase.DONE:
                return
            if waiting:
                # The first cutover may have been killed before it has removed these.
                publishing.remove_slots_and_publication(old, current)
                enter_replica_mode(new)
                with new.atomic(durable=True):
                    layout.replace(new.state, waiting.name)
                    if not current.definition.tenants:  # or it would take other tenants' for its own
                        large_objects.record_all(new.state)
                    inherited.hold_back_triggers(new)
            with old.serving_name(reverse.name):
                dropping.drop(endpoints.reversed_as(reverse.name), new, old, reverse)
