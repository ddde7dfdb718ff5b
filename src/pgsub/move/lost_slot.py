"""Replaces a main slot that cannot go on, and repairs the rows that have changed meanwhile instead of copying all.

It holds the runner's lock, so the target stands still. Three steps, each of which may be interrupted:

1. The stored position becomes `slots.REPLACING`. No slot can go on from there, so `status` is unhealthy and `run`
   refuses. Then the new slot is created.
2. Each table is made equal to a snapshot that is newer than the slot, and is stored as SYNCDONE at that snapshot's
   position. The stream will pass over its earlier commits, as after a copy. A repeated command leaves these alone.
3. The slot's position is stored.
"""

import logging
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from os import getpid

from pgsub.apply import timeline
from pgsub.copy import repair
from pgsub.copy import snapshots as source_snapshots
from pgsub.copy.chunks import Chunk, Rewritten, in_snapshot
from pgsub.copy.pipe import CopyPipe, Job
from pgsub.copy.tables import as_copied
from pgsub.copy.throttle import Paused
from pgsub.core import sync
from pgsub.core.errors import Blocked, Refused
from pgsub.core.failpoints import Failpoint
from pgsub.core.findings import counted
from pgsub.core.lsn import Lsn
from pgsub.core.phases import Phase
from pgsub.core.polling import poll
from pgsub.core.sync import TableState
from pgsub.move import key_ranges
from pgsub.move.checksums import MOST_ROWS, Comparer, Differences
from pgsub.move.equality import SOURCE, TARGET
from pgsub.move.key_ranges import Bound, KeyOrder
from pgsub.move.snapshots import Pair
from pgsub.move.table_by_table import (
    MOST_DESCRIBED,
    Described,
    Report,
    Setting,
    Unit,
    as_one,
    note_rewrite,
    require_columns,
    units_of,
)
from pgsub.pg.sessions import Reconnecting, Session
from pgsub.schema.gate import Gate
from pgsub.source import publication, slots
from pgsub.source.guard import yielding_to_ddl
from pgsub.state import changed_keys, locks, problems, progress, requests, shares, store, verified
from pgsub.state.problems import STREAM
from pgsub.state.store import Rel, Subscription
from pgsub.subscription import drift, publishing
from pgsub.write import sharing
from pgsub.write.writer import Writer

log = logging.getLogger(__name__)

_RUNNER_SECONDS = 15.0  # A runner ends by itself once it finds its slot unusable.
_RANGE_ROWS = MOST_ROWS // 2  # So few that every key that differs among them is named.
_SMALL_BYTES = 2 << 20  # A smaller table has fewer rows than that.


def fault(source: Session, target: Session, subscription: Subscription) -> Refused | None:
    """Why the main slot cannot go on, if it cannot."""
    slot = slots.read(source, subscription.slot).get(subscription.slot)
    applied = store.applied(target.state)  # after the slot, or one that moves on would seem ahead
    if applied is None or subscription.cutover is Phase.DONE:
        return None
    found = slots.fault(subscription.slot, slot, applied)
    return found and Refused(found.message, found.detail, drift.replace_slot(subscription))


class Replacement:
    def __init__(self, setting: Setting, report: Report) -> None:
        self._setting = setting
        self._subscription = setting.subscription
        self._pacer = setting.pacer
        self._report = report
        self.left_to_copy: list[str] = []  # the tables that cannot be repaired, and that the runner copies again

    def run(self) -> Lsn:
        """Returns the position from which the stream goes on."""
        setting = self._setting
        with Writer(setting.endpoints, "repair", "UTF8") as writer, ExitStack() as stack:
            self._writer = writer.serving(self._subscription).replicating(self._subscription)
            stack.callback(writer.leave)
            if not poll(lambda: locks.try_runner(writer.state), _RUNNER_SECONDS):
                raise Blocked("a runner or another repair is at work", hint="Stop it, and run this again.")
            self._require_repairable()
            start = self._open_slot()
            self._repair_all(start)
            with writer.atomic(durable=True):
                store.store_start(writer.state, start, setting.source.value("SELECT now()"))
                store.delete_for(writer.state, [STREAM], "error")
        log.info("the slot has been replaced. To stream again: %s", self._subscription.command("run"))
        return start

    def _require_repairable(self) -> None:
        source, writer, subscription = self._setting.source, self._writer, self._subscription
        if not fault(source, writer, subscription):
            raise Blocked("another command has just replaced the slot", hint=f"See: {subscription.command('status')}")
        if subscription.cutover not in (None, Phase.PREPARED):
            raise Blocked("a cutover is unfinished", hint=f"Undo it first: {subscription.command('rollback')}")
        if absent := publication.absent(source, subscription.streamed):
            raise Refused(f"the publication {absent[0]} is missing on the source", hint=drift.start_again(subscription))
        timeline.require_no_former_primary(source, writer)
        rels = list(store.read_rels(writer.state).values())
        sharing.require_unshared(writer, rels)
        locks.end_tables(writer, subscription.id, [rel.relid for rel in rels])

    def _open_slot(self) -> Lsn:
        endpoints, source, subscription = self._setting.endpoints, self._setting.source, self._subscription
        writer = self._writer
        slot = slots.read(source, subscription.slot).get(subscription.slot)
        is_begun = store.applied(writer.state) == slots.REPLACING and slot and slot.confirmed and not slot.lost
        if not is_begun or timeline.mismatch(source, writer):
            slots.drop(source, subscription.slot)  # first, so that no later attempt takes the old slot for the new one
            self._forget_positions()
        Failpoint.SLOT_GIVEN_UP.reach()
        with slots.connect(endpoints, "repair") as replication:
            timeline.follow(replication, writer, slots.REPLACING)
        start = publishing.open_slot(endpoints, source, subscription)
        Failpoint.MAIN_SLOT_CREATED.reach()
        return start

    def _forget_positions(self) -> None:
        """After a failover, the stored positions may be of another timeline, and even ahead of the new slot."""
        state = self._writer.state
        rels = store.read_rels(state).values()
        streamed = [rel.relid for rel in rels if sync.handed_over(rel.state)]
        begun = [rel for rel in rels if rel.lsn is not None and not sync.handed_over(rel.state)]
        with self._writer.atomic(durable=True):
            unknown = dict.fromkeys(("changed", "timeline", "trace", "source_started", "as_of"))
            progress.update(state, lsn=slots.REPLACING, **unknown)
            store.update_rels(state, streamed, lsn=slots.REPLACING)
            store.delete_for(state, streamed, "rel_trace")
            problems.unblock(state, [STREAM])
            shares.clear(state)
            verified.forget_all(state)
            found = slots.read(self._setting.source, self._subscription.slot)
            self._resync([rel for rel in begun if slots.fault("", found.get(rel.slot or ""), rel.lsn or Lsn(0))])

    def _resync(self, rels: list[Rel]) -> None:
        """Leave tables to the runner. They stop counting as ready at once, and not only when it serves the request."""
        if rels:
            state = self._writer.state
            streamed = [rel.relid for rel in rels if sync.handed_over(rel.state)]
            with self._writer.atomic(durable=True):
                store.update_rels(state, streamed, state=TableState.INIT, lsn=None, replace=True)
                requests.submit(state, requests.Kind.RESYNC, relids=[rel.relid for rel in rels])
            self.left_to_copy += [rel.label for rel in rels]

    def _units(self, start: Lsn) -> list[Unit]:
        state = self._writer.state
        requested = {relid for request in requests.pending(state) for relid in request.body.get("relids", ())}
        rels = store.read_rels(state).values()
        copied_anyway = {rel.relid for rel in rels if rel.relid in requested or not sync.handed_over(rel.state)}
        behind = [rel for rel in rels if rel.relid not in copied_anyway and (rel.lsn or 0) < start]
        if done := len(rels) - len(copied_anyway & {rel.relid for rel in rels}) - len(behind):
            log.info("repaired by an earlier attempt: %s", counted(done, "table"))
        # A table is compared only together with all the others that go to its target.
        incomplete = {rel.target for rel in rels if rel.relid in copied_anyway}
        self._resync([rel for rel in behind if rel.target in incomplete])
        return units_of(self._setting.source, (rel for rel in behind if rel.target not in incomplete))

    def _repair_all(self, start: Lsn) -> None:
        endpoints = self._setting.endpoints
        left = deque(self._units(start))
        total = sum(unit.size for unit in left)
        role = f"repair {getpid()}"
        while left:
            self._pacer.throttle.wait()
            with ExitStack() as stack, suppress(Paused):
                slot = f"{self._subscription.slot}_verify_repair"
                held = stack.enter_context(closing(source_snapshots.take(endpoints, slot, lambda _: None)))
                self._pacer.note_new_snapshots()
                self._position, self._snapshot = held.position, held.name
                self._comparer: Comparer = stack.enter_context(self._setting.comparer().connected())
                guard = yielding_to_ddl(partial(endpoints.source, "guard"), endpoints.application(role))
                pipe = CopyPipe(partial(endpoints.source, role), self._writer, stack.enter_context(guard), True)
                pipe.throttle = self._pacer.throttle
                self._pipe = stack.enter_context(closing(pipe))
                while left and self._step(left):
                    self._setting.progress(1 - sum(unit.size for unit in left) / total)
                    if self._pacer.needs_new_snapshots:
                        break

    def _step(self, left: deque[Unit]) -> bool:
        """Repair the next tables, and take them off `left`. Returns False if one needs a newer snapshot."""
        units = [left[0]]
        size = units[0].size
        while len(units) < min(len(left), MOST_DESCRIBED) and size <= self._pacer.step_bytes:
            units.append(left[len(units)])
            size += units[-1].size
        described, stored = self._describe(units)
        orders = {each.rel.relid: self._order(each) for each in described}
        with self._pair() as pair:
            whole = [(each.rel, each.table) for each in described if not orders[each.rel.relid]]
            found = self._comparer.compare(pair, whole)
            repaired = []
            for each in described:
                relid = each.rel.relid
                with suppress(Rewritten):
                    found[relid] = self._repair(pair, each, orders[relid], found.pop(relid, None))
                    repaired += [each] if found[relid].any else []
        with self._pair() as pair:
            after = self._comparer.compare(pair, [(each.rel, each.table) for each in repaired])
        rewritten = []
        equal = []
        for each in described:
            relid = each.rel.relid
            if relid not in found or (found[relid].any and relid not in after):
                note_rewrite(each.unit, each.rel)
                rewritten.append(each.unit)
            elif found[relid].any and after[relid].any:
                self._resync([stored[relid] for relid in each.unit.relids])
            else:
                equal.append(each)
        self._store([stored[relid] for each in equal for relid in each.unit.relids])
        for each in equal:
            self._report(each.rel, found[each.rel.relid])
        for _ in units:
            left.popleft()
        left += rewritten
        return not rewritten

    def _describe(self, units: list[Unit]) -> tuple[list[Described], dict[int, Rel]]:
        """Describe the units that can be repaired, and give each of their tables as it is to be stored afterwards."""
        source, writer, subscription = self._setting.source, self._writer, self._subscription
        rels = store.read_rels(writer.state, [relid for unit in units for relid in unit.relids])
        with closing(Reconnecting(partial(self._setting.endpoints.source, "repair"))) as connect:
            Gate(connect, writer, lambda: rels).close()  # The target must hide what the source hides by now.
        with in_snapshot(source, self._snapshot):
            tables = subscription.published(source, list(rels))
        targets = writer.describe(rels.values())
        stored = {relid: as_copied(rels[relid], table) for relid, table in tables.items()}
        described = []
        for unit in units:
            own = [rels[relid] for relid in unit.relids]
            is_gone = any(rel.relid not in tables for rel in own)
            # The changes that --follow-ddl would have made are lost with the slot.
            if is_gone or (subscription.follows and not all(r.source.copies_like(tables[r.relid]) for r in own)):
                self._resync(own)
                continue
            rel = as_one(own, tables)
            described.append(Described(unit, rel, require_columns(subscription, rel, targets.get(rel.target))))
        return described, stored

    def _order(self, each: Described) -> KeyOrder | None:
        if each.unit.size < _SMALL_BYTES:
            return None
        order = key_ranges.key_order(self._setting.source, each.rel, self._setting.target, each.table)
        return order if isinstance(order, KeyOrder) else None

    @contextmanager
    def _pair(self) -> Iterator[Pair]:
        with self._setting.endpoints.target("verify") as exporter, exporter.snapshot() as snapshot:
            yield Pair(self._position, self._snapshot, snapshot)

    def _repair(self, pair: Pair, each: Described, order: KeyOrder | None, found: Differences | None) -> Differences:
        """Give the target the snapshot's rows, in one transaction. `found` is of a table that has no `order`."""
        if not order and not found:
            raise Rewritten(each.rel.label)
        if found and not found.any:
            return found
        writer, rel = self._writer, each.rel
        total = Differences(0, 0)
        is_listed = bool(rel.source.row_key)
        with writer.atomic():
            for part in self._parts(pair, each, order) if order else filter(None, [found]):
                total = total.joined(part)
                is_listed &= part.complete and part.legible
                if is_listed:
                    changed_keys.add(writer.state, rel.relid, [tuple(map(str.encode, key)) for key in part.keys])
            if total.any:
                self._write(each, is_listed)
                Failpoint.REPAIR_WRITTEN.reach()
        Failpoint.REPAIR_COMMITTED.reach()
        return total

    def _parts(self, pair: Pair, each: Described, order: KeyOrder) -> Iterator[Differences]:
        """Compare a table in ranges that are small on both sides."""
        comparer = self._comparer
        twins = (each.rel, each.table)
        width = each.unit.size / comparer.estimated_rows(each.rel)
        rows = max(1, min(_RANGE_ROWS, int(self._pacer.chunk_bytes / width)))

        def spans(side: int, low: Bound, high: Bound, rows: int) -> Iterator[tuple[Bound, Bound]]:
            while cut := comparer.key_after(pair, side, twins, order, (low, high), rows):
                yield low, cut
                low = cut
            yield low, high

        for span in spans(SOURCE, None, None, rows):
            found = comparer.compare_ranges(pair, *twins, order.ranges(span, rows * width))
            if found.complete:
                yield found
            else:  # The source has deleted many rows here.
                for part in spans(TARGET, *span, _RANGE_ROWS):
                    yield comparer.compare_ranges(pair, *twins, order.ranges(part, 0))

    def _write(self, each: Described, is_listed: bool) -> None:
        """All deletions come first, since an outdated row may have a value that a unique index gives to another."""
        writer, rel = self._writer, each.rel
        rel.require_copyable()
        job = Job(self._snapshot, rel, writer.require(rel, each.table), gives_up=lambda: True)
        leaves = [Chunk(leaf, relid, 0) for leaf, relid in rel.source.leaves.items()]
        if is_listed:
            batches = changed_keys.numbers(writer.state, rel.relid)
            repair.delete_listed(writer, job, batches)
            for number in batches:
                repair.recopy(self._pipe, job, leaves, changed_keys.take(writer.state, rel.relid, number))
            return
        log.info("%s: copied again, since its rows cannot be named by a key", rel.label)
        store.delete_for(writer.state, [rel.relid], "changed_keys")
        repair.delete_all(writer, job)
        for leaf in leaves:
            self._pipe.copy(job, leaf)

    def _store(self, rels: list[Rel]) -> None:
        state = self._writer.state
        relids = [rel.relid for rel in rels]
        with self._writer.atomic():
            store.store_table_definitions(state, rels)
            store.delete_for(state, relids, "leaf")
            store.mark_ready(state, dict.fromkeys(relids, self._position), beyond=slots.REPLACING)
        Failpoint.SYNCDONE_STORED.reach()
