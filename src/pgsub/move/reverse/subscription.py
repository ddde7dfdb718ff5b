"""Plans, creates and discards the reverse subscription, in the steps that a cutover needs.

Its slot is created after the forward stream has ended, and before the application writes to the new database. So it
carries every write of the application, and none of pgsub's. All else is made before the fence, to keep the pause short.
"""

import os
import shlex
from collections import Counter
from dataclasses import replace
from functools import cached_property

from pgsub.core.codes import Code
from pgsub.core.errors import Blocked
from pgsub.core.findings import Finding, blocker
from pgsub.model.reading import read_tables
from pgsub.move.reverse import checks, selection
from pgsub.move.reverse.checks import NO_REVERSE
from pgsub.pg.conninfos import without_secrets
from pgsub.pg.sessions import Endpoints
from pgsub.schema import roles
from pgsub.schema.archive import restore
from pgsub.source import ddl_triggers, fence
from pgsub.source.mapping import Pair
from pgsub.source.selection import with_partitions
from pgsub.state import roles as role_records
from pgsub.state import store
from pgsub.state.store import Subscription
from pgsub.subscription import creation, drift, dropping, publishing
from pgsub.subscription.planning import plan
from pgsub.write import sharing


class ReverseSubscription:
    """Here `source` and `target` are the reverse subscription's: `source` is the forward one's target."""

    def __init__(self, forward_endpoints: Endpoints, forward: Subscription) -> None:
        self._forward_endpoints = forward_endpoints
        self._forward = forward
        self.subscription: Subscription | None = None
        self._planned = plan.SubscriptionPlan()

    @cached_property
    def _endpoints(self) -> Endpoints:
        """It has its move's name, unless that is a tenant's, and the old database has a subscription of that name."""
        forward = self._forward
        name = forward.name
        if forward.definition.tenants:
            with self._forward_endpoints.source("cutover") as old:
                found = store.find_reverse(old, forward)
                name = found.name if found else forward.spare_name if store.find(old.state) else name
        return self._forward_endpoints.reversed_as(name)

    @property
    def command(self) -> str:
        source = without_secrets(self._endpoints.source_conninfo, "source")
        target = without_secrets(self._endpoints.target_conninfo, "target")
        named = replace(self._forward, name=self._endpoints.name)
        no_file = " --config ''" if os.environ.get("PGSUB_CONFIG") else ""  # which has the options of the way there
        return named.command(f"run --source {shlex.quote(source)} --target {shlex.quote(target)}{no_file}")

    def survey(self, comparison: drift.Drift, moving: set[Pair], set_identity: bool) -> list[Finding]:
        """Plan the reverse subscription, and return its findings. This changes nothing.

        `moving` names the old database's tables: the subscribed ones, their roots, and the unlogged ones.
        """
        rels = [rel for rel in comparison.rels.values() if not rel.source.is_shared]
        if obstacles := list(checks.row_filters(rels)):
            return obstacles
        selected = comparison.selected
        mapping = self._forward.definition.mapping
        with self._endpoints.source("cutover") as source, self._endpoints.target("cutover") as target:
            if store.find(target.state) and not store.find_reverse(target, self._forward):
                message = f"the source has a subscription named {self._endpoints.name} of its own"
                return [blocker(Code.REVERSE, f"{NO_REVERSE}: {message}", "Drop that one first.")]
            catalog = read_tables(source)
            present = {(t.schema, t.name): t for t in catalog.values()}
            arrived = [old for old in moving if mapping.of(*old) in present]
            arrivals = Counter(mapping.of(*old) for old in arrived)
            try:
                sharing.require_unshared(source, [rel for rel in rels if not rel.source.tenant])
            except Blocked as error:
                return [blocker(Code.REVERSE, f"{NO_REVERSE}: {error.message}")]
            if merged := next((table for table, count in arrivals.items() if count > 1), None):
                return [
                    blocker(Code.REVERSE, f"{NO_REVERSE}: the rows of several tables are merged in {'.'.join(merged)}")
                ]
            targets = {rel.target for rel in rels} | {table for table in arrivals if present[table].unlogged}
            kept = with_partitions({t.relid for t in catalog.values() if (t.schema, t.name) in targets}, catalog)
            names = set(map(self._forward.target_of, comparison.rowless))
            rowless = {present[name].relid for name in names if name in present}
            definition = selection.of_reverse(source, target, self._forward, selected, catalog, kept | rowless)
            definition = selection.without_rows(source, definition, self._forward, catalog, rowless, kept - rowless)
            schemas, tables = mapping.inverse(arrived)
            given = self._forward.definition
            if tables and given.follow_ddl:
                message = "--follow-ddl cannot tell to which of the merged schemas a change belongs"
                return [blocker(Code.REVERSE, f"{NO_REVERSE}: {message}")]
            definition = replace(definition, map_schemas=schemas, map_tables=tables, follow_ddl=given.follow_ddl)
            definition = replace(definition, renamed_schemas=list(given.renamed.values()))
            left = selection.left_columns(rels, catalog)
            if left and given.follow_ddl:
                message = "--follow-ddl would also alter the old database's columns that the publication leaves out"
                return [blocker(Code.REVERSE, f"{NO_REVERSE}: {message}")]
            definition = replace(
                definition,
                left_columns=left,
                tenants=given.tenants,
                move=self._forward.name if self._endpoints.name != self._forward.name else "",
                roles=given.roles,
                widen_keys=given.widen_keys,
                all_databases=given.all_databases,
                exclude_databases=given.exclude_databases,
            )
            failover = self._forward.failover and source.major >= 17
            subscription, self._planned = creation.survey(
                self._endpoints, source, target, definition, set_identity, self._forward.id
            )
            hazards = list(checks.hazards(target, source, rels))
            hazards += checks.of_tenants(target, list(comparison.rels.values()))
            hazards += checks.logins(source, [catalog[relid] for relid in kept])
        self.subscription = replace(subscription, id=self._forward.reverse_id, failover=failover)
        return hazards + [checks.from_the_other_side(f) for f in self._planned.findings if f.level == "blocker"]

    def prepare(self) -> None:
        """Create everything but the slot, which must not start before the forward stream has ended."""
        assert self.subscription
        with self._endpoints.source("cutover") as source, self._endpoints.target("cutover") as target:
            fence.let_pass(target, self._forward.source_fence)  # a resumed cutover prepares while its fence stands
            creation.store_new(target, self.subscription, self._planned)
            restore.finish(target)
            if self.subscription.definition.brings_roles:
                with target.atomic():
                    own = role_records.own_names(source.state)
                    roles.seed(source, target, own)
            rels = store.read_rels(target.state)
            # Its survey has refused every table whose replica identity may not be altered.
            publishing.publish_all(source, self.subscription, [rel.source for rel in rels.values()], True, insists=True)
            if self.subscription.has_ddl_triggers:
                ddl_triggers.install(source, self._endpoints.name)
            creation.describe_again(source, target, self.subscription, rels)

    def open(self) -> None:
        """Create the slot. The forward stream must have ended."""
        assert self.subscription
        with self._endpoints.source("cutover") as source, self._endpoints.target("cutover") as target:
            creation.open_stream(self._endpoints, source, target, self.subscription, undescribed={})

    def discard(self) -> None:
        """Drop the reverse subscription of a cutover that is not done, if there is one."""
        with self._endpoints.source("cutover") as source, self._endpoints.target("cutover") as target:
            if found := store.find_reverse(target, self._forward):
                dropping.drop(self._endpoints, source, target, found)
