"""Notices when someone else writes to a subscribed table on the target, with no trigger and no scan.

The server counts the rows that are inserted, updated and deleted in each table, also by transactions that roll back.
The engine knows how many it can have caused at most. Whatever a table's count grows beyond that between two looks is
someone else's. The look is taken on the engine's connection, which alone can see its own unreported counts.

pgsub's other connections report late, and at the latest as they end. So a table is not judged from a look at which one
of them may have had counts left to report, nor while others are meant to write to it.
"""

import logging
import time
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from psycopg import sql

from pgsub.core.findings import counted
from pgsub.core.sync import TableState
from pgsub.pg.versions import with_partitions
from pgsub.runner.context import Context
from pgsub.state import locks, other_writes, store
from pgsub.state.shared_targets import other_tables
from pgsub.state.store import Rel, Subscription
from pgsub.target.catalog import TableName

log = logging.getLogger(__name__)

LOOK_SECONDS = 2.0
_SHARE_OF_TIME = 0.005  # The stream waits for each look.
_LATE_LOOKS = 2  # Before 15, counts pass through another process, and may be missing from so many looks.

_TUPLES = " + ".join(
    f"pg_stat_get_{which}tuples_{verb}(c.oid)" for which in ("", "xact_") for verb in ("inserted", "updated", "deleted")
)
_COUNTS = f"""
    SELECT number::int, sum({_TUPLES})::int8 AS tuples,
           string_agg(c.oid || '.' || c.xmin, ' ' ORDER BY c.oid) AS version,
           bool_or(c.oid IN (SELECT srrelid FROM pg_subscription_rel)) AS has_built_in,
           bool_or(c.oid IN (SELECT tgrelid FROM pg_trigger WHERE tgenabled IN ('A', 'R') AND tgname !~ '^pgsub_'
                             UNION SELECT ev_class FROM pg_rewrite WHERE ev_enabled IN ('A', 'R'))) AS fires
    FROM unnest($1::text[]) WITH ORDINALITY given (label, number), to_regclass(label) AS target,
         unnest({with_partitions("target")}) member
    JOIN pg_class c ON c.oid = member GROUP BY number"""
_HELPERS = """SELECT pid, split_part(application_name, ' ', 3) AS role FROM pg_stat_activity
              WHERE datname = current_database() AND application_name ~ ('^pgsub ' || $1 || ' (sync|writer|repair)')"""


@dataclass(frozen=True)
class _Count:
    tuples: int
    conditions: object  # Two counts can be compared only if these are equal.
    fires: bool  # A write to the table runs a trigger or a rule, which may write to any other.
    looks_to_wait: int

    @property
    def is_complete(self) -> bool:
        """Whether it has all that pgsub has written so far."""
        return not self.looks_to_wait

    def follows(self, earlier: "_Count") -> bool:
        return earlier.is_complete and self.is_complete and earlier.conditions == self.conditions


def is_only_writer(subscription: Subscription) -> bool:
    """Whether nobody else is meant to write to the subscription's tables. A fenced database lets nobody."""
    definition = subscription.definition
    return not (definition.tenants or definition.local_only or subscription.inherits_fence)


class OtherWriters:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._counts: dict[TableName, _Count] = {}
        self._rested_at = 0.0
        self._due_at = 0.0
        self._hurries_until = 0.0
        self._has_late_counts = context.writer.major < 15

    def look_soon(self) -> None:
        """A table has become ready, and is watched from its first complete count on."""
        if not self._has_late_counts:
            self._due_at = self._rested_at
            self._hurries_until = time.monotonic() + LOOK_SECONDS

    def look_if_due(self) -> None:
        began = time.monotonic()
        if began < self._due_at or not is_only_writer(self._context.subscription):
            return
        self._look()
        now = time.monotonic()
        self._rested_at = now + 10 * (now - began)
        self._due_at = now + max(LOOK_SECONDS, (now - began) / _SHARE_OF_TIME)
        if now < self._hurries_until and not all(count.is_complete for count in self._counts.values()):
            self._due_at = self._rested_at

    def _look(self) -> None:
        context = self._context
        by_target = defaultdict(list)
        for rel in context.rels.values():
            by_target[rel.target].append(rel)
        own = context.engine.take_tuples()
        before = self._counts
        self._counts = after = self._count(by_target, own)
        surplus = {}
        for table, count in after.items():
            earlier = before.get(table)
            is_comparable = earlier and count.follows(earlier)
            if count.fires and (own.get(table) or not is_comparable):
                return
            if earlier and is_comparable and (rows := count.tuples - earlier.tuples - own.get(table, 0)) > 0:
                surplus[table] = int(rows)
        for table, rows in surplus.items():
            rels = by_target[table]
            # The rows outside a publication's filter may be another source's, or the target's own.
            if not any(rel.source.row_filter for rel in rels) and not other_tables(context.writer.state, rels):
                self._record(rels, rows)

    def _count(
        self, by_target: Mapping[TableName, list[Rel]], own: Mapping[TableName, float]
    ) -> dict[TableName, _Count]:
        writer = self._context.writer
        # In this order, a repair that begins at any moment either changes the circumstances or is seen as a helper.
        circumstances = other_writes.circumstances(writer.state)
        busy = self._relids_with_helpers() if circumstances else set(self._context.rels)
        tables = list(by_target)
        counts = {}
        for row in writer.rows(_COUNTS, [sql.Identifier(*table).as_string() for table in tables]):
            table = tables[row.number - 1]
            rels = by_target[table]
            conditions = (circumstances, row.version, [(rel.relid, rel.attempt, rel.lsn) for rel in rels])
            is_busy = row.has_built_in or any(rel.state is not TableState.READY or rel.relid in busy for rel in rels)
            earlier = self._counts.get(table)
            is_quiet = earlier and earlier.conditions == conditions and not own.get(table)
            if is_busy or (self._has_late_counts and not is_quiet):
                looks_to_wait = _LATE_LOOKS if self._has_late_counts else 1
            else:
                looks_to_wait = max(0, earlier.looks_to_wait - 1) if earlier else 0
            counts[table] = _Count(row.tuples, conditions, row.fires, looks_to_wait)
        return counts

    def _relids_with_helpers(self) -> set[int]:
        """A tablesync worker's connection has locks that name its tables, except while it starts or ends."""
        context = self._context
        if not (helpers := context.writer.rows(_HELPERS, context.name)):
            return set()
        tables = locks.tables_by_backend(context.writer, context.subscription.id)
        if all(helper.role == "sync" and helper.pid in tables for helper in helpers):
            return {relid for relids in tables.values() for relid in relids}
        return set(context.rels)

    def _record(self, rels: list[Rel], rows: int) -> None:
        state = self._context.writer.state
        if rels[0].relid not in other_writes.read(state):
            log.warning("%s: someone else has written %s on the target", rels[0].label, counted(rows, "row"))
        store.delete_for(state, [rel.relid for rel in rels], "verified")
        other_writes.add(state, {rel.relid: rows for rel in rels})
