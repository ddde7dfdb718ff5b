"""Compares one table's stored description with the source's catalog, and says how to fix each difference.

A change that may have altered rows without sending them asks for a new copy. Any other asks only for the same DDL on
the target.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import groupby

from pgsub.core.codes import Code
from pgsub.core.findings import Finding, blocker, some
from pgsub.model.names import Names
from pgsub.model.objects import SourceTable
from pgsub.model.statements import Change, Kind, script
from pgsub.pg.sessions import Session
from pgsub.source import heaps, publication
from pgsub.state.store import Rel, Subscription
from pgsub.subscription.drift import pending
from pgsub.subscription.drift.rewrites import Rewrites
from pgsub.subscription.planning import routing
from pgsub.target.catalog import TableName, TargetTable
from pgsub.target.fit import addition, check_columns


@dataclass(frozen=True)
class BothCatalogs:
    """What has been read of both servers, once for all tables."""

    source: Session
    target: Session
    subscription: Subscription
    catalog: dict[int, SourceTable]
    targets: dict[TableName, TargetTable]
    target_oids: set[int]
    rewrites: Rewrites
    names: Names


class TableComparison:
    """After `drift` has run, `now` is the table's new description, and `stale` says why it needs a new copy."""

    def __init__(self, sides: BothCatalogs, rel: Rel, table: SourceTable | None) -> None:
        """`table` is the table as the source publishes it now, or None if it does not."""
        self._source = sides.source
        self._target = sides.target
        self._subscription = subscription = sides.subscription
        self._catalog = sides.catalog
        self._targets = sides.targets
        self._target_oids = sides.target_oids
        self._rewrites = sides.rewrites
        self._names = sides.names
        self._rel = rel
        self._table = table
        self._resync = f"To copy it again: {subscription.command(f'resync {rel.argument}')}"
        self.now = replace(rel, source=table) if table else rel
        self.first: list[Finding] = []  # A table leaves its parent before that is altered.
        self.surplus: Finding | None = None  # The target lacks nothing, and has rows too many.
        self.stale: list[str] = []  # how schema changes have left the target with other rows

    def _needs_copy(self, message: str, hint: str = "", target: str = "") -> Finding:
        self.stale.append(message)
        return blocker(Code.DRIFT, message, hint + self._resync, target=target)

    def drift(self) -> Iterator[Finding]:
        rel = self._rel
        was = self._rel.source
        table = self._table
        command = self._subscription.command
        if table is None:
            what = "is no longer published" if rel.relid in self._catalog else "has been dropped on the source"
            hint = f"To stop replicating it, while the target keeps its rows: {command('refresh')}"
            yield blocker(Code.DRIFT, f"{rel.label} {what}", hint)
            return
        if set(was.memberships).isdisjoint(table.memberships):
            yield blocker(
                Code.DRIFT,
                f"{rel.label} has been taken out of the publication, so changes may be missing",
                self._resync,
            )
        if lost := sorted(was.tenant.keys() - table.tenant.keys()):
            message = f"{rel.label} no longer has the tenant's column {lost[0]}"
            yield blocker(Code.TENANT, message, "Give the column its name again, or remove the table.")
            return
        if table.row_filter != was.row_filter:
            yield blocker(Code.DRIFT, f"the row filter of {rel.label} has changed", self._resync)
        if self._subscription.own_publication and not table.has_identity:
            message = f"{rel.label} has lost its replica identity, so the application's UPDATE and DELETE on it fail"
            yield blocker(Code.DRIFT, message, source=publication.identity_fix(table))
        yield from self._parents(was, table)

        if renamed := self._renamed(was, table):
            yield renamed
            return
        if (target := self._targets.get(self.now.target)) is None:
            yield blocker(Code.DRIFT, f"the target has no table for {rel.label}", f"Create it. {self._resync}")
            return
        if target.oid != rel.target_oid and rel.target_oid not in self._target_oids:
            self.now = replace(self.now, target_oid=target.oid)
        if was.was_shared and rel.created and self._rewrites.has_rows_beyond(target, str(was.tenant_filter)):
            yield blocker(
                Code.TENANT,
                f"{rel.label} was copied whole before it got the tenant's column, so the target has others' rows",
                "If those are the target's own tenants', remove the table and add it again instead.",
                target=f"DELETE FROM {target.label} WHERE ({was.tenant_filter}) IS NOT TRUE;",
            )
        if lost := self._rewrites.lost_leaves(rel, table, target):
            message = f"these partitions of {rel.label} may have been truncated or rewritten, which sends no rows"
            yield self._needs_copy(f"{message}: {some(lost)}")
        yield from self._types(was, table, target)
        changes = [] if self._subscription.has_ddl_triggers else list(self._columns(was, table, target))
        yield from changes or (f for f in check_columns(self._source, table, target) if f.level == "blocker")

    def _renamed(self, was: SourceTable, table: SourceTable) -> Finding | None:
        """Report a rename that the target has not made yet.

        The target's table of the new name counts as this one only if the old name is gone, or the OID says so.
        """
        rel = self._rel
        name = self._subscription.target_of
        if name(table) == name(was) or rel.target != name(was):
            return None
        old = self._targets.get(rel.target)
        new = self._targets.get(name(table))
        if not old or (new and new.oid == rel.target_oid):
            self.now = replace(self.now, target=name(table))
            return None
        message = f"{rel.label} has been renamed to {table.label}"
        if new or rel.target_oid not in (0, old.oid):
            return blocker(
                Code.DRIFT, message, "Make the same renames on the target, where another table has one of the names."
            )
        mapped = (was.schema, was.name) in self._subscription.definition.mapping.tables
        hint = "Or rename it back, since --map-table goes by its name." if mapped else ""
        return blocker(Code.DRIFT, message, hint, target=self._rename(old, name(table)))

    def _rename(self, target: TargetTable, table: TableName) -> str:
        statement: str = self._source.value(
            """SELECT concat_ws(' ',
                   CASE WHEN $1 <> $3 THEN format('CREATE SCHEMA IF NOT EXISTS %I;', $3) END,
                   CASE WHEN $2 <> $4 THEN format('ALTER TABLE %I.%I RENAME TO %I;', $1, $2, $4) END,
                   CASE WHEN $1 <> $3 THEN format('ALTER TABLE %I.%I SET SCHEMA %I;', $1, $4, $3) END)
               FROM (SELECT $1::text, $2::text, $3::text, $4::text) names""",
            *(target.schema, target.name, table.schema, table.name),
        )
        return statement

    def _parents(self, was: SourceTable, table: SourceTable) -> Iterator[Finding]:
        rel = self._rel
        subscription = self._subscription
        has_moved = was.ancestors != table.ancestors
        remove = subscription.command(f"remove {rel.argument}")
        what = "attached as a partition" if table.ancestors else "detached from its table"
        if (table.is_partitioned or table.by_parent) and _has_been_reattached(was, table):
            which = f"a partition of {rel.label}" if table.kind == "p" else rel.label
            yield self._needs_copy(f"{which} has been detached and attached again, so changes may be missing")
        elif table.kind == "p" and self._has_other_leaves(was, table):
            yield self._needs_copy(f"a partition of {rel.label} has been attached, detached or dropped")
        elif self._rewrites.senders.get(table.oid, set()) - set(table.leaves.values()):
            self.surplus = self._needs_copy(f"{rel.label} has rows of a partition that has come and gone on the source")
            yield self.surplus
        if rel.scope is not None:
            if has_moved:
                hint = f"Its rows still go to the target's {'.'.join(rel.target)}. Run {remove}, then add it anew."
                yield blocker(Code.DRIFT, f"{rel.label} has been {what}", hint)
            else:  # a default partition's constraint changes with its siblings
                self.now = replace(self.now, scope=routing.partition_scope(self._source, rel.relid))
        elif (target := self._targets.get(rel.target)) and not subscription.follows:
            if changes := self._reparenting(was, table):
                what = what if has_moved else "given other tables to inherit from"
                hint = "" if rel.created else f"Or: {remove}"
                yield (finding := blocker(Code.DRIFT, f"{rel.label} has been {what}", hint, target=script(changes)))
                self.first += [finding] if any(change.kind is Kind.LEAVE_PARENT for change in changes) else []
            elif has_moved and target.is_partition != bool(table.ancestors):
                yield blocker(Code.DRIFT, f"{rel.label} has been {what}", f"Do the same on the target, or: {remove}")

    def _has_other_leaves(self, was: SourceTable, table: SourceTable) -> bool:
        """Whether rows may have come or gone with a partition, in a table that is published through its root."""
        before = set(was.leaves.values())
        if before - set(table.leaves.values()):
            return True
        return not all(
            heaps.joined_empty(self._source, label, n) for label, n in table.leaves.items() if n not in before
        )

    def _reparenting(self, was: SourceTable, table: SourceTable) -> list[Change]:
        if table.is_partitioned or {link[:2] for link in was.links} == {link[:2] for link in table.links}:
            return []
        return list(pending.of_parents(self._source, self._target, self._subscription, self._catalog, table))

    def _types(self, was: SourceTable, table: SourceTable, target: TargetTable) -> Iterator[Finding]:
        found = pending.of_types(self._target, was, table, target, are_followed=self._subscription.has_ddl_triggers)
        for problem, group in groupby(dict.fromkeys(found), lambda change: change.problem):
            changes = list(group)
            if any(change.needs_copy_if_late for change in changes):
                message = f"{problem}, so the target's rows of {table.label} differ"
                yield self._needs_copy(message, target=script(changes))
            else:
                yield blocker(Code.DRIFT, problem, target=script(changes))

    def _columns(self, was: SourceTable, table: SourceTable, target: TargetTable) -> Iterator[Finding]:
        before = was.by_attnum
        for column in table.published_columns:
            if (old := before.get(column.attnum)) and old.name not in was.published and not old.generated:
                message = f"column {column.label} of {self._rel.label} has been added to the publication"
                yield blocker(Code.DRIFT, message, self._resync)
        causes = self._rewrites.causes(self._rel, table, was, table, target)
        causes = {name: cause for name, cause in causes.items() if name in table.published}
        if not self._subscription.follows:
            found = pending.of_columns(self._source, self._target, was, table, target, self._names)
            for name, changes in groupby(found, lambda change: change.column):
                yield from self._column(list(changes), causes.pop(name, None), table, target)
        yield from map(self._needs_copy, causes.values())

    def _column(
        self, changes: list[Change], rewrite: str | None, table: SourceTable, target: TargetTable
    ) -> Iterator[Finding]:
        """Report one column's changes, unless no row minds them. `rewrite` says how its values may have changed."""
        change = next((change for change in changes if change.problem), None)
        fix = script(change for change in changes if change.problem or change.column) if change else ""
        if change and change.kind is Kind.ADD_COLUMN and change.column in table.by_name:
            fix = addition(self._source, table.oid, table.by_name[change.column], target, self._names)
        if rewrite:
            is_retyped = change and change.kind is Kind.ALTER_COLUMN
            hint = "If the values do not convert so, use the source's own statement. " if is_retyped else ""
            yield self._needs_copy(rewrite, hint, target=fix)
        elif not change or not (change.sql or self._rel.created):
            return
        elif change.needs_copy_if_late:  # After these two, nothing would tell that the statement has been run.
            is_repeatable = change.kind not in (Kind.RENAME, Kind.ADDED_OTHERWISE)
            yield self._needs_copy(change.problem, target=fix if is_repeatable else "")
        elif change.kind is Kind.SET_EXPRESSION and self._target.major < 17:
            yield blocker(Code.DRIFT, change.problem, "On the target, drop it and add it again as the source has it.")
        else:
            yield blocker(Code.COLUMN if change.kind is Kind.ADD_COLUMN else Code.DRIFT, change.problem, target=fix)


def _has_been_reattached(was: SourceTable, table: SourceTable) -> bool:
    """Whether a table, or one below it, has been detached and attached again."""
    before = {(link.child, link.parent): link.version for link in was.links if link.version}
    return any(before.get((link.child, link.parent), link.version) != link.version for link in table.links)
