"""Compares tables in short steps, under one pair of snapshots after another, and remembers those that are equal.

A step is many small tables, one larger table, or some ranges of a large table's key. Each step is exact at its pair's
position. Rows that are equal at one position stay equal as the stream goes on, so the steps add up.
"""

import hashlib
import logging
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice

from pgsub.copy.chunks import Rewritten, in_snapshot
from pgsub.copy.throttle import Paused
from pgsub.core.errors import Blocked, Transient
from pgsub.core.findings import counted
from pgsub.model.objects import SourceTable
from pgsub.model.reading import sizes
from pgsub.move import key_ranges, snapshots
from pgsub.move.checksums import Comparer, Differences
from pgsub.move.equality import SOURCE
from pgsub.move.key_ranges import Bound, KeyOrder, Ranges
from pgsub.move.pacing import Overdue, Pacer
from pgsub.move.snapshots import Pair
from pgsub.pg.sessions import Endpoints, Session
from pgsub.source import tenants
from pgsub.state import store, verified
from pgsub.state.store import Rel, Subscription
from pgsub.state.verified import Equal
from pgsub.target.catalog import TableName, TargetTable, describe

log = logging.getLogger(__name__)

ATTEMPTS = 4
MOST_DESCRIBED = 1000  # So many tables' descriptions are in memory at a time.
_LEAST_BYTES = 16 << 10  # what a table counts for, however small it is
_LEAST_ROWS = 100  # in a range


@dataclass(slots=True, eq=False)
class Unit:
    """A table of the target, with the subscribed tables that go there, and how far its comparison has come."""

    relids: list[int]
    size: int
    rewrites: int = 0
    stamp: str = ""  # as of its first step
    through: Bound = None  # the last key that has been compared
    order: KeyOrder | None = None  # which that key is in
    found: Differences | None = None  # up to that key
    stays_whole: bool = False

    def start_over(self) -> None:
        self.through = self.order = self.found = None


@dataclass(slots=True)
class Described:
    """A unit as a pair of snapshots shows it."""

    unit: Unit
    rel: Rel
    table: TargetTable
    stamp: str = ""


def units_of(source: Session, rels: Iterable[Rel]) -> list[Unit]:
    by_target: dict[TableName, list[Rel]] = {}
    for rel in rels:
        by_target.setdefault(rel.target, []).append(rel)
    leaves = [[n for rel in group for n in rel.source.leaves.values()] for group in by_target.values()]
    size = sizes(source, [n for each in leaves for n in each])
    return [
        Unit([rel.relid for rel in group], max(_LEAST_BYTES, sum(size.get(n, 0) for n in each)))
        for group, each in zip(by_target.values(), leaves, strict=True)
    ]


def as_one(rels: Sequence[Rel], tables: dict[int, SourceTable]) -> Rel:
    """Leaves that go through one root of the target are compared with it together."""
    leaves = {label: n for rel in rels for label, n in tables[rel.relid].leaves.items()}
    tenants.require_kept(rels[0].source, tables[rels[0].relid].tenant)
    return replace(rels[0], source=replace(tables[rels[0].relid], leaves=leaves), scope=None)


def require_columns(subscription: Subscription, rel: Rel, table: TargetTable | None) -> TargetTable:
    if not table or set(rel.source.published) - set(table.columns):
        message = f"the target lacks {rel.label}, or one of its columns"
        raise Blocked(message, hint=f"See: {subscription.command('status')}")
    return table


def note_rewrite(unit: Unit, rel: Rel) -> None:
    unit.rewrites += 1
    if unit.rewrites >= ATTEMPTS:
        raise Transient(f"{rel.label} is truncated or rewritten too often to be compared")


@dataclass
class Setting:
    """What every comparison of one subscription's rows works with."""

    endpoints: Endpoints
    source: Session
    target: Session
    subscription: Subscription
    jobs: int
    pacer: Pacer
    progress: Callable[[float], None]

    def comparer(self) -> Comparer:
        return Comparer(self.endpoints, self.source, self.target, self.jobs, self.pacer)


Report = Callable[[Rel, Differences], None]  # is given each table once


class TableByTable:
    def __init__(self, setting: Setting, units: list[Unit], report: Report) -> None:
        self._setting = setting
        self._state = setting.target.state
        self._pacer = setting.pacer
        self._report = report
        self._left = deque(units)
        self._total = sum(unit.size for unit in units)
        self._done = 0.0
        self._recalled = 0

    def run(self, *, trusts_finished: bool) -> str:
        """Returns the last pair's position."""
        setting = self._setting
        relids = [relid for unit in self._left for relid in unit.relids]
        verified.begin(self._state, relids, trusts_finished=trusts_finished)
        while True:
            self._pacer.throttle.wait()
            with snapshots.pair(setting.endpoints, setting.source, setting.target, setting.subscription) as pair:
                self._pacer.note_new_snapshots()
                try:
                    with suppress(Paused), setting.comparer().connected() as comparer:
                        self._use(pair, comparer)
                except Overdue:
                    self._pacer.plan_less()
            if not self._left:
                break
        verified.finish(self._state, relids)
        if self._recalled:
            log.info("found equal earlier, and not read again: %s", counted(self._recalled, "table"))
        setting.progress(1)
        return str(pair.position)

    def _use(self, pair: Pair, comparer: Comparer) -> None:
        """Take steps until the pair is too old, or has nothing more to give."""
        rewritten: list[Unit] = []
        try:
            while self._left:
                window = deque(self._describe(pair, list(islice(self._left, MOST_DESCRIBED))))
                while window:
                    rewritten += self._step(pair, comparer, window)
                    if self._pacer.needs_new_snapshots:
                        return
        finally:
            self._left += rewritten

    def _describe(self, pair: Pair, units: list[Unit]) -> list[Described]:
        """Describe the units, and settle those that are remembered as equal."""
        source, target, subscription = self._setting.source, self._setting.target, self._setting.subscription
        with in_snapshot(target, pair.target):
            rels = store.read_rels(self._state, [relid for unit in units for relid in unit.relids])
            incidents = verified.incidents(self._state, [rel.label for rel in rels.values()])
        with in_snapshot(source, pair.source):
            tables = subscription.published(source, list(rels))
        if gone := rels.keys() - tables.keys():
            message = f"the source no longer has or publishes {rels[min(gone)].label}"
            raise Blocked(message, hint=f"Run: {subscription.command('refresh')}")
        targets = describe(target, (rel.target for rel in rels.values()), replica=True)
        members = [oid for table in targets.values() for oid in table.members]
        files = dict(target.rows("SELECT oid, relfilenode FROM pg_class WHERE oid = ANY ($1::oid[])", members))
        remembered = verified.read(self._state, rels)
        described = []
        for unit in units:
            if not (own := [rels[relid] for relid in unit.relids if relid in rels]):  # It has been removed meanwhile.
                self._left.remove(unit)
                continue
            rel = as_one(own, tables)
            table = require_columns(subscription, rel, targets.get(rel.target))
            here = [_facts(each, tables[each.relid], incidents.get(each.label)) for each in own]
            there = (table.stamp, sorted((oid, files.get(oid)) for oid in table.members))
            each = Described(unit, rel, table, hashlib.sha256(repr((here, there)).encode()).hexdigest()[:32])
            if not self._recall(each, remembered.get(rel.relid)):
                described.append(each)
        return described

    def _recall(self, each: Described, equal: Equal | None) -> bool:
        """Take over what an earlier comparison has found. Returns whether that is the whole table."""
        unit = each.unit
        if unit.found or not equal or equal.stamp != each.stamp:
            return False
        found = Differences(equal.rows, equal.rows, recomputed=equal.recomputed, is_remembered=not equal.through)
        if not equal.through:
            self._recalled += 1
            self._done += unit.size
            self._settle(each, found)
        elif isinstance(order := self._order(each), KeyOrder):
            log.info("%s: going on after %s that were found equal", each.rel.label, counted(equal.rows, "row"))
            unit.stamp, unit.through, unit.order, unit.found = equal.stamp, equal.through, order, found
        return not equal.through

    def _order(self, each: Described) -> KeyOrder | str:
        if each.unit.stays_whole:
            return "many of its keys are missing, or the two sides sort them differently"
        return key_ranges.key_order(self._setting.source, each.rel, self._setting.target, each.table)

    def _step(self, pair: Pair, comparer: Comparer, window: deque[Described]) -> list[Unit]:
        """Compare from the window's front. Returns the units that have been rewritten, and need a newer pair."""
        first = window[0]
        unit = first.unit
        is_large = unit.size > self._pacer.whole_bytes
        order = self._order(first) if unit.found or unit.size > self._pacer.step_bytes else None
        if unit.found and unit.order != order:
            unit.start_over()
        if isinstance(order, KeyOrder) and (is_large or unit.found):
            try:
                if self._compare_part(pair, comparer, first, order):
                    window.popleft()
                return []
            except Rewritten:
                return [self._put_off(window.popleft())]
        if is_large and unit.size > self._pacer.chunk_bytes:
            log.info("%s: one pair of snapshots serves its whole comparison, since %s", first.rel.label, order)
        batch = [window.popleft()]
        size = unit.size
        while window and not window[0].unit.found and size + window[0].unit.size <= self._pacer.step_bytes:
            size += window[0].unit.size
            batch.append(window.popleft())
        with self._pacer.step(size, can_shrink=bool(batch[1:]) or not isinstance(order, str)):
            found = comparer.compare(pair, [(each.rel, each.table) for each in batch], self._telling(size))
        self._done += size
        compared = [(each, found[each.rel.relid]) for each in batch if each.rel.relid in found]
        self._remember([(each.rel.relid, each.stamp, None, result) for each, result in compared])
        for each, result in compared:
            self._settle(each, result)
        return [self._put_off(each) for each in batch if each.rel.relid not in found]

    def _compare_part(self, pair: Pair, comparer: Comparer, each: Described, order: KeyOrder) -> bool:
        """Compare the next ranges of a large table. Returns whether they were its last."""
        unit, rel, pacer = each.unit, each.rel, self._pacer
        width = unit.size / comparer.estimated_rows(rel)
        count = max(self._setting.jobs, round(pacer.step_bytes / pacer.chunk_bytes))
        rows = max(_LEAST_ROWS, int(pacer.step_bytes / count / width))
        size = count * rows * width
        with pacer.step(size, can_shrink=rows > _LEAST_ROWS):
            bounds = [unit.through]
            while len(bounds) == 1 or (bounds[-1] and len(bounds) <= count):
                bounds.append(comparer.key_after(pair, SOURCE, (rel, each.table), order, (bounds[-1], None), rows))
            ranges = order.ranges(bounds, rows * width)
            found = comparer.compare_ranges(pair, rel, each.table, ranges, self._telling(size))
            if order.is_collated and (found.missing or found.extra):
                # The target may sort such a key into another range. A search for the key itself tells.
                if not found.complete:
                    unit.stays_whole = True
                    return False
                listed = Ranges([order.among(rel.source.row_key, found.keys)], int(found.count * width))
                again = comparer.compare_ranges(pair, rel, each.table, listed)
                found = replace(again, rows=found.rows, target_rows=found.target_rows)
        self._done += min(size, found.rows * width)
        unit.stamp = unit.stamp if unit.found else each.stamp
        unit.found = unit.found.joined(found) if unit.found else found
        unit.through = bounds[-1]
        unit.order = order
        self._remember([(rel.relid, unit.stamp, unit.through, unit.found)])
        if unit.through:
            return False
        self._settle(each, unit.found)
        return True

    def _telling(self, size: float) -> Callable[[float], None]:
        """Sizes are estimates, so only the end says that all is done."""
        return lambda share: self._setting.progress(min(0.99, (self._done + share * size) / self._total))

    def _remember(self, results: list[tuple[int, str, Bound, Differences]]) -> None:
        if differing := [relid for relid, _, _, found in results if found.any]:
            store.delete_for(self._state, differing, "verified")
        verified.store(
            self._state,
            (
                Equal(relid, stamp, through, found.rows, found.recomputed)
                for relid, stamp, through, found in results
                if not found.any
            ),
        )

    def _settle(self, each: Described, found: Differences) -> None:
        self._left.remove(each.unit)
        each.unit.start_over()
        self._report(each.rel, found)

    def _put_off(self, each: Described) -> Unit:
        note_rewrite(each.unit, each.rel)
        self._left.remove(each.unit)
        return each.unit


def _facts(rel: Rel, table: SourceTable, incidents: int | None) -> object:
    """What changes with a new copy, a conflict, a skip, or a change of the source's table."""
    definition = (table.label, table.columns, table.published, table.row_filter, table.row_key, table.types)
    return rel.lsn, rel.attempt, incidents, definition, table.filenode, table.leaf_files
