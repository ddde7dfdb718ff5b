"""Compares one table's stored description with the source's catalog, and says how to fix each difference.

Columns are matched by attnum, so a rename is told from a drop and an add. A change that may have altered rows without
sending them asks for a new copy. Any other asks only for the same DDL on the target.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from pgsub.codes import Code
from pgsub.db import Session
from pgsub.drift import tree_drift, type_drift
from pgsub.drift.file_drift import Files
from pgsub.findings import Finding, blocker, some
from pgsub.planning import routing
from pgsub.source import publication, user_types
from pgsub.source.catalog import SourceColumn, SourceTable
from pgsub.state.store import Rel, Subscription
from pgsub.target import fixes
from pgsub.target.catalog import TableName, TargetColumn, TargetTable
from pgsub.target.fit import check_columns

_EXPRESSION = """SELECT pg_get_expr(adbin, adrelid) FROM pg_attrdef JOIN pg_attribute
                 ON (attrelid, attnum) = (adrelid, adnum) WHERE adrelid = $1::oid AND attname = $2"""
_MISSING_IN_LEAVES = (
    "SELECT max(attmissingval::text) FROM pg_attribute WHERE attrelid = ANY ($1::oid[]) AND attname = $2"
)


@dataclass(frozen=True)
class Sides:
    """What has been read of both servers, once for all tables."""

    source: Session
    target: Session
    subscription: Subscription
    catalog: dict[int, SourceTable]
    targets: dict[TableName, TargetTable]
    target_oids: set[int]
    files: Files


class TableComparison:
    """After `drift` has run, `now` is the table's new description, and `stale` says why it needs a new copy."""

    def __init__(self, sides: Sides, rel: Rel, table: SourceTable | None) -> None:
        """`table` is the table as the source publishes it now, or None if it does not."""
        self._source = sides.source
        self._target = sides.target
        self._subscription = subscription = sides.subscription
        self._catalog = sides.catalog
        self._targets = sides.targets
        self._target_oids = sides.target_oids
        self._files = sides.files
        self._rel = rel
        self._table = table
        self._resync = f"To copy it again: {subscription.command(f'resync {rel.argument}')}"
        self.now = replace(rel, source=table) if table else rel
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
        if lost := self._files.lost_leaves(rel, table, target):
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
        if (table.kind == "p" or table.by_parent) and tree_drift.has_been_reattached(was, table):
            which = f"a partition of {rel.label}" if table.kind == "p" else rel.label
            yield self._needs_copy(f"{which} has been detached and attached again, so changes may be missing")
        elif table.kind == "p" and tree_drift.has_other_leaves(self._source, was, table):
            yield self._needs_copy(f"a partition of {rel.label} has been attached, detached or dropped")
        if rel.scope is not None:
            if has_moved:
                hint = f"Its rows still go to the target's {'.'.join(rel.target)}. Run {remove}, then add it anew."
                yield blocker(Code.DRIFT, f"{rel.label} has been {what}", hint)
            else:  # a default partition's constraint changes with its siblings
                self.now = replace(self.now, scope=routing.partition_scope(self._source, rel.relid))
        elif (target := self._targets.get(rel.target)) and not subscription.definition.follow_ddl:
            if fix := self._reparenting(was, table, target):
                what = what if has_moved else "given other tables to inherit from"
                yield blocker(
                    Code.DRIFT, f"{rel.label} has been {what}", "" if rel.created else f"Or: {remove}", target=fix
                )
            elif has_moved and target.is_partition != bool(table.ancestors):
                yield blocker(Code.DRIFT, f"{rel.label} has been {what}", f"Do the same on the target, or: {remove}")

    def _reparenting(self, was: SourceTable, table: SourceTable, target: TargetTable) -> str:
        if table.kind == "p" or not tree_drift.has_other_parents(was, table):
            return ""
        return " ".join(
            tree_drift.reparenting(self._source, self._target, self._subscription, self._catalog, table, target)
        )

    def _types(self, was: SourceTable, table: SourceTable, target: TargetTable) -> Iterator[Finding]:
        before = {column.attnum: column for column in was.columns}
        for column in table.published_columns:
            old = before.get(column.attnum)
            found = target.columns.get(column.name)
            if not old or not found or old.types == column.types:
                continue
            there = user_types.inside(self._target, [found.type_oid])[found.type_oid]
            for change in type_drift.changes(
                old.types, column.types, there, followed=self._subscription.has_ddl_triggers
            ):
                if change.needs_copy:
                    message = f"{change.what}, so the target's rows of {table.label} differ"
                    yield self._needs_copy(message, target=change.statements)
                else:
                    yield blocker(Code.DRIFT, change.what, target=change.statements)

    def _columns(self, was: SourceTable, table: SourceTable, target: TargetTable) -> Iterator[Finding]:
        before = {column.attnum: column for column in was.columns}
        for column in table.columns:
            old = before.get(column.attnum)
            if old and old.generated and (change := self._generated(old, column, target)):
                yield change
            elif column.name in table.published:
                yield from self._column(old, column, table, target)
        remaining = {column.attnum for column in table.columns}
        for column in was.published_columns:
            if column.attnum not in remaining and column.name in target.columns and column.name not in table.published:
                if self._subscription.definition.follow_ddl:  # a user's table has kept it, which is reported apart
                    continue
                message = f"column {column.label} of {table.label} has been dropped on the source"
                yield blocker(Code.DRIFT, message, target=fixes.drop_column(column, target))

    def _generated(self, old: SourceColumn, new: SourceColumn, target: TargetTable) -> Finding | None:
        """Check a column that was generated. The target computes such a column itself, whatever the stream says."""
        if not (found := target.columns.get(new.name)):
            return None
        subject = f"column {new.label} of {self._rel.label}"
        if not new.generated and (found.generated or self._rel.created):
            fix = fixes.drop_expression(new, target) if found.generated else ""
            return self._needs_copy(f"{subject} is no longer generated, so its values may differ", target=fix)
        if not found.generated or old.expression in (None, new.expression):
            return None
        wanted = self._source.value(_EXPRESSION, self._rel.relid, new.name)
        if wanted == self._target.value(_EXPRESSION, target.oid, new.name):
            return None
        message = f"{subject} is generated by another expression now, which sends no rows"
        if self._target.major < 17:
            return blocker(Code.DRIFT, message, f"On the target, drop it and add it again, generated as: {wanted}")
        return blocker(Code.DRIFT, message, target=fixes.set_expression(new, target, wanted))

    def _column(
        self, old: SourceColumn | None, new: SourceColumn, table: SourceTable, target: TargetTable
    ) -> Iterator[Finding]:
        was = self._rel.source
        found = target.columns.get(new.name)
        subject = f"column {new.label} of {self._rel.label}"
        if found and found.generated:
            return
        if old is None:
            if any(column.name == new.name for column in was.columns):
                yield self._needs_copy(f"{subject} has been dropped and added again")
            elif _has_new_file(was, table) and not new.generated:
                fix = "" if found else fixes.add_column(self._source, was.relid, new, target, to_be_copied=True)
                yield self._needs_copy(f"{subject} was added by rewriting the table, which sends no rows", target=fix)
            elif found and self._has_other_older_rows(new, found, target):
                yield self._needs_copy(f"{subject} was added with another value for older rows than on the target")
        elif old.name not in was.published:
            yield blocker(Code.DRIFT, f"{subject} has been added to the publication", self._resync)
        elif old.name != new.name and old.name in target.columns and not self._subscription.definition.follow_ddl:
            if found:
                yield self._needs_copy(f"{subject} has been renamed from {old.label}")
            else:
                message = f"column {new.label} of {target.holder(old.name)} has been renamed from {old.label}"
                yield blocker(Code.DRIFT, message, target=fixes.rename(old, new, target))
        elif found:
            retyped = old.type != new.type and (old.type_oid, old.typmod) != (new.type_oid, new.typmod)
            fix = fixes.retype(new, target) if retyped and found.type == old.type else ""
            if self._may_be_rewritten(old, new, table, target):
                how = "has been rewritten" if retyped else "has been altered, and may have been rewritten"
                otherwise = "If the values do not convert so, use the source's own statement. " if fix else ""
                yield self._needs_copy(f"{subject} {how}, which sends no rows", otherwise, target=fix)
            elif fix:
                yield blocker(Code.DRIFT, f"{subject} has changed its type to {new.type}", target=fix)

    def _has_other_older_rows(self, new: SourceColumn, found: TargetColumn, target: TargetTable) -> bool:
        missing = found.missing
        if target.partitioned:
            missing = self._target.value(_MISSING_IN_LEAVES, target.members, found.name)
        return missing != new.missing and bool(missing or not found.has_default)

    def _may_be_rewritten(self, old: SourceColumn, new: SourceColumn, table: SourceTable, target: TargetTable) -> bool:
        """ALTER COLUMN TYPE writes the column's definition, even if USING alone changes the values."""
        was = self._rel.source
        if not _has_new_file(was, table):
            return False
        if (old.type_oid, old.typmod) != (new.type_oid, new.typmod):
            return True
        if table.kind == "p" or old.version == new.version:
            return False  # a root's leaves are judged one by one
        if was.horizon is None:  # then nothing tells it from a VACUUM FULL, which clears the missing value
            return old.missing == new.missing
        return self._files.may_be_rewritten(self._rel, table, target)


def _has_new_file(was: SourceTable, table: SourceTable) -> bool:
    before = dict(was.leaf_files or ())
    return table.filenode != was.filenode or any(before.get(n, file) != file for n, file in table.leaf_files or ())
