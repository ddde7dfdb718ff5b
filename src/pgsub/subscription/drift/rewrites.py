"""Decides whether a table's new file on the source holds other rows than the stream has told of.

The catalog shows only that the file has been replaced. That counts as a loss unless something proves it harmless: a
row from before, a TRUNCATE that the stream has brought, or a target that has no row which could be stale. VACUUM FULL
and CLUSTER keep each row's xid, so they leave rows from before.
"""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cached_property

from psycopg import sql

from pgsub.core.errors import Error
from pgsub.core.polling import attempts
from pgsub.core.sync import TableState
from pgsub.model import inference
from pgsub.model.objects import SourceTable, Table
from pgsub.pg.sessions import Session
from pgsub.source import heaps, publication, server
from pgsub.state import locks, requests, store, xids
from pgsub.state.store import Rel, Subscription
from pgsub.subscription.planning import routing
from pgsub.target import reads
from pgsub.target.catalog import TargetTable

_CATCH_UP_SECONDS = 2.0


UNSENT_TRUNCATE = "it has been truncated or rewritten, which version 10 does not stream"


class Rewrites:
    def __init__(self, source: Session, target: Session) -> None:
        """Create this before reading the source's catalog, which must not be older than what is read here."""
        self._source = source
        self._target = target
        self._horizon = xids.horizon(target.state)  # No xid before this one has changed rows without sending them.
        self.senders = xids.leaves(target.state)  # by published root, the partitions that rows have come from

    def causes(
        self, rel: Rel, table: SourceTable, old: Table, new: Table, target: TargetTable | None = None
    ) -> dict[str, str]:
        """Say, by the column's name, how an ALTER between `old` and `new` may have rewritten rows unannounced.

        `table` has the source's present files. With `target`, an empty table there counts as proof too.
        """
        if not _has_new_file(rel.source, table):
            return {}
        before = old.by_attnum
        found = {}
        for column in inference.changed_columns(old, new):
            was = before.get(column.attnum)
            # An event trigger has seen a fresh column's last change, but may have been off for one before that.
            if not was and not column.is_fresh:
                how = "" if column.generated else "was added by rewriting the table"
            elif was and was.declared_type != column.declared_type and not column.is_fresh:
                how = "has been rewritten"
            else:  # ALTER COLUMN TYPE updates pg_attribute, even if USING alone changes the values.
                is_harmless = column.generated or self._keeps_its_rows(rel, table, target)
                how = "" if is_harmless else "has been altered, and may have been rewritten"
            if how:
                found[column.name] = f"column {column.label} of {rel.label} {how}, which sends no rows"
        return found

    def _keeps_its_rows(self, rel: Rel, table: SourceTable, target: TargetTable | None) -> bool:
        was = rel.source
        if table.is_partitioned or (was.toast and table.toast == was.toast):
            return True  # A root's leaves are judged one by one, and ALTER TABLE makes a new TOAST table too.
        return self._has_older_row(rel, table.label) or bool(target and self._is_empty(target, rel.bounds))

    def truncated(self, subscription: Subscription, rels: Iterable[Rel]) -> list[Rel]:
        """The tables that a source of version 10 has truncated, unless its publication sends no deletes either."""
        source = self._source
        if source.major > 10 or "truncate" not in publication.operations(source, subscription.publications):
            return []
        copied = {rel.relid: rel for rel in rels if rel.state not in (TableState.INIT, TableState.DATASYNC)}
        labels = with_new_file(source, copied)
        return [copied[relid] for relid, label in labels.items() if not self._has_older_row(copied[relid], label)]

    def lost_leaves(self, rel: Rel, table: SourceTable, target: TargetTable) -> list[str]:
        """The partitions of a published root that may have been truncated or rewritten."""
        before = dict(rel.source.leaf_files)
        after = dict(table.leaf_files)
        return [
            label
            for label, relid in table.leaves.items()
            if relid in before and before[relid] != after[relid] and not self._is_intact(rel, label, relid, target)
        ]

    def _is_intact(self, rel: Rel, label: str, relid: int, target: TargetTable) -> bool:
        if self._has_older_row(rel, label):
            return True
        xid = heaps.last_written_by(self._source, relid)
        if self._has_caught_up and xid == xids.truncated_by(self._target.state, rel.relid):
            return True
        return self._is_empty(target, routing.partition_scope(self._source, relid))

    def _has_older_row(self, rel: Rel, label: str) -> bool:
        horizon = max(self._horizon, rel.source.horizon)
        return bool(horizon) and heaps.has_row_from_before(self._source, label, horizon)

    def has_rows_beyond(self, table: TargetTable, bounds: str) -> bool:
        """Whether the target is seen to have a row that does not meet a condition."""
        with suppress(Error), self._target.atomic(keep=False):
            self._target.set_local(lock_timeout="200ms", statement_timeout="2s")
            access = reads.access(self._target, table.oid)
            access.prepare(self._target)
            self._target.run(reads.SEAL)
            query = sql.SQL("SELECT true FROM {} WHERE ({}) IS NOT TRUE LIMIT 1").format(table.only, sql.SQL(bounds))
            return bool(self._target.value(access.wrap(query, ["bool"])))
        return False

    def _is_empty(self, table: TargetTable, bounds: str | None) -> bool:
        if not self._has_caught_up or (bounds and table.has_code):  # bounds may call the owner's functions
            return False
        query = sql.SQL("SELECT FROM {} WHERE {} LIMIT 1").format(table.only, sql.SQL(bounds or "true"))
        try:
            with self._target.atomic():
                self._target.set_local(lock_timeout="200ms", statement_timeout="2s")
                return not self._target.run(query)
        except Error:
            if self._target.lost:
                raise
            return False

    @cached_property
    def _has_caught_up(self) -> bool:
        """Whether the target shows all that the source had committed when its catalog was read."""
        goal = server.now(self._source)
        for _ in attempts(_CATCH_UP_SECONDS):
            if (store.applied(self._target.state) or 0) >= goal:
                return True
            if locks.runner(self._target.state) is None:
                break
            requests.notify(self._target.state)
        return False


def with_new_file(source: Session, rels: Mapping[int, Rel]) -> dict[int, str]:
    """The present labels of the tables that have another file than in their stored descriptions."""
    query = "SELECT oid, relfilenode, oid::regclass::text AS label FROM pg_class WHERE oid = ANY ($1::oid[])"
    return {oid: label for oid, file, label in source.rows(query, list(rels)) if file != rels[oid].source.filenode}


def _has_new_file(was: SourceTable, table: SourceTable) -> bool:
    before = dict(was.leaf_files)
    return table.filenode != was.filenode or any(before.get(n, file) != file for n, file in table.leaf_files)
