"""The apply worker's side of its tablesync workers: which to start, the handover, and what they leave behind.

A table has one writer at a time. A worker holds an advisory lock on the target for each of its tables, and the apply
worker trusts a table's stored state only once that lock is free.
"""

import itertools
import logging
import math
import secrets
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from pgsub.copy import together
from pgsub.core import sync
from pgsub.core.errors import LOCK_NOT_AVAILABLE, Error, Transient
from pgsub.core.failpoints import Failpoint
from pgsub.core.polling import backoff
from pgsub.core.sync import TableState
from pgsub.runner.channel import (
    METRICS,
    Activity,
    Allowance,
    Catchup,
    Demand,
    Envelope,
    Exited,
    Failed,
    Kill,
    Launch,
    Restarted,
    Share,
    SyncDone,
    SyncWait,
)
from pgsub.runner.context import Context
from pgsub.runner.tablesync import how_it_ended
from pgsub.source import server, slots
from pgsub.state import locks, store, sync_slots
from pgsub.state.problems import STREAM
from pgsub.state.store import Rel

log = logging.getLogger(__name__)

HANDOVER_SECONDS = 5.0
# A worker and a slot cost more than copying a small table does, so where there are many, they share.
SMALL_BYTES = together.MOST_BYTES
MANY_SMALL = 24
MOST_IN_GROUP = 250


@dataclass(eq=False)
class _Worker:
    relids: list[int]
    slot: str
    size: int
    began: float = field(default_factory=time.monotonic)
    jobs: int = 1
    # When its handover must be over. This is set only while the worker has been offered a position.
    deadline: float | None = None
    failed: set[int] = field(default_factory=set)
    killed: bool = False


class TablesyncWorkers:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._workers: dict[int, _Worker] = {}
        self._numbers = itertools.count(1)
        self._failures: Counter[int] = Counter()
        self._not_before: dict[int, float] = {}
        self._look_at = 0.0  # when there may next be something to launch
        self.may_have_stray_slots = True  # whether the source may have slots that no table needs
        self._demand = Demand()
        self._allowance = Allowance()
        self.activity: dict[int, dict[int, dict[str, object]]] = {}
        # With --follow-ddl, this may replace or swallow an error that a schema change has caused.
        self.explain_failure: Callable[[list[int], Error], Error | None] = lambda _, error: error
        self._end_backends([rel.relid for rel in context.rels.values() if not sync.handed_over(rel.state)])

    @property
    def handing_over(self) -> bool:
        """While this holds, apply must not pass the position that it has offered."""
        return any(worker.deadline for worker in self._workers.values())

    @property
    def busy(self) -> set[int]:
        return {relid for worker in self._workers.values() for relid in worker.relids}

    def look_again(self, *, retry: bool = False) -> None:
        self._look_at = 0.0
        if retry:
            self._not_before.clear()

    def allow(self, allowance: Allowance) -> None:
        # An answer may have crossed a lower demand, after which the launcher has given the rest to another database.
        self._allowance = replace(allowance, workers=min(allowance.workers, self._demand.workers))
        self.look_again()

    def _ask_for(self, workers: int) -> None:
        demand = Demand(workers, any(worker.size >= SMALL_BYTES for worker in self._workers.values()))
        if demand != self._demand:
            self._demand = demand
            self._allowance = replace(self._allowance, workers=min(self._allowance.workers, workers))
            self._context.channel.send(demand)

    def receive(self, number: int, message: object) -> None:
        context = self._context
        worker = self._workers.get(number)
        if worker is None or (worker.killed and not isinstance(message, Exited)):
            return
        match message:
            case SyncWait(position):
                worker.deadline = time.monotonic() + HANDOVER_SECONDS
                context.channel.send(Envelope(number, Catchup(sync.offer(context.engine.position, position))))
                Failpoint.POSITION_OFFERED.reach()
            case SyncDone():
                context.reload(worker.relids)
                worker.deadline = None
            case Failed(relids, error):
                if unexplained := self.explain_failure(relids, error):
                    self._failed(worker, relids, unexplained, 2)
            case Activity(tables):
                self.activity[number] = tables
            case Exited(code):
                del self._workers[number]
                self.activity.pop(number, None)
                self._end_backends(worker.relids if not worker.killed else [])
                if code and not worker.killed:
                    error = Transient(f"the tablesync worker {how_it_ended(code)}")
                    self._failed(worker, self._unfinished(worker), error, 1)
                if worker.failed:
                    context.channel.send(Envelope(METRICS, Restarted("tablesync")))
                self.may_have_stray_slots |= bool(code or worker.failed or self._unfinished(worker))
                self.look_again()

    def _unfinished(self, worker: _Worker) -> list[int]:
        rels = self._context.rels
        return [
            r for r in worker.relids if r in rels and r not in worker.failed and not sync.handed_over(rels[r].state)
        ]

    def _failed(self, worker: _Worker, relids: list[int], error: Error, weight: int) -> None:
        """Report an error, and delay the tables' next attempt. From a total `weight` of 2, a table is copied alone."""
        context = self._context
        if not relids:
            return
        worker.failed.update(relids)
        for relid in relids:
            self._failures[relid] += weight
            self._not_before[relid] = time.monotonic() + backoff(self._failures[relid])
        # A parent's DDL locks its children, which another worker may be copying. That must not end a run.
        if error.sqlstate == LOCK_NOT_AVAILABLE and not context.options.loop and self._failures[relids[0]] <= 6:
            log.info("%s; trying again", error.message)
            return
        label = context.rels[relids[0]].label if relids[0] in context.rels else ""
        context.report(relids, error if label in error.message else error.within(label), worker.began)

    def _end_backends(self, relids: list[int]) -> None:
        """End the target backends that work on these tables, and read the tables' states again.

        A dead process's COMMIT may still land. A table's row is final only once its lock is free.
        """
        context = self._context
        if relids:
            began = time.monotonic()
            try:
                locks.end_tables(context.writer, context.subscription.id, relids)
            except Transient as error:  # its backend hangs, and each new apply worker will wait for it in turn
                if not context.writer.lost:
                    context.errors.record(context.writer, [STREAM], error, began)
                raise
            store.clear_handover(context.writer.state, relids)
            context.reload(relids)

    def cancel(self, relids: list[int]) -> None:
        """End the workers of these tables. Afterwards nothing of theirs can commit."""
        for number, worker in self._workers.items():
            if not worker.killed and not set(relids).isdisjoint(worker.relids):
                self._context.channel.send(Kill(number))
                worker.killed = True
                worker.deadline = None
                self._end_backends(worker.relids)
        for relid in relids:
            self._not_before.pop(relid, None)
            del self._failures[relid]
        self.may_have_stray_slots = True
        self.look_again()

    def cancel_overdue(self) -> None:
        for worker in self._workers.values():
            if worker.deadline and time.monotonic() > worker.deadline:
                self.cancel(worker.relids)
                error = Transient(f"the handover took more than {HANDOVER_SECONDS:.0f} s, and is tried again")
                self._failed(worker, self._unfinished(worker), error, 2)

    def launch_workers(self) -> None:
        """Drop the slots that no table needs, and start what workers there is room for."""
        if time.monotonic() < self._look_at:
            return
        self._look_at = time.monotonic() + 1
        try:
            if self.may_have_stray_slots:
                self._drop_stray_slots()
            self._launch()
        except Error as error:
            if self._context.writer.lost or not self._context.options.loop:
                raise
            log.debug("cannot tend the tablesync workers: %s", error.message)  # the stream reports such an outage
        self._look_at = min([self._look_at, *(at for at in self._not_before.values() if at > time.monotonic())])

    def _drop_stray_slots(self) -> None:
        """Drop the tablesync slots that neither a worker, a finished copy nor a copied chunk needs."""
        context = self._context
        source = context.source()
        server.require_identity(source, context.subscription.source)
        needed = sync_slots.needed(context.writer.state)
        in_use = [worker.slot for worker in self._workers.values()]
        for slot in slots.read(source, context.subscription.sync_slot("")):
            if slot not in needed and slot.removesuffix("_t") not in in_use:
                # Flush whatever has made the slot unneeded. Otherwise a crash of the target could bring back a state
                # that needs it.
                context.engine.store(durable=True)
                slots.drop(source, slot)
        self.may_have_stray_slots = False

    def _launch(self) -> None:
        context = self._context
        now = time.monotonic()
        busy = self.busy | context.awaiting_schema
        waiting = [
            rel
            for rel in context.rels.values()
            if not sync.handed_over(rel.state) and rel.relid not in busy and self._not_before.get(rel.relid, 0) <= now
        ]
        waiting.sort(key=lambda rel: (rel.state is not TableState.FINISHEDCOPY, -rel.size))
        allowed = self._allowance.workers
        if waiting and len(self._workers) < allowed:
            source = context.source()
            existing = slots.read(source, context.subscription.sync_slot(""))
            room = server.room(source, context.endpoints.application("sync"))
            for rel in waiting:
                live = [worker.slot for worker in self._workers.values()]
                if len(live) >= allowed:
                    break
                if rel.relid in busy or (rel.state is TableState.FINISHEDCOPY and rel.slot in live):
                    continue
                group, slot = self._group(rel, [each for each in waiting if each.relid not in busy])
                free_slots = room.slots - sum(name not in existing for name in (*live, slot))
                leaves_room = min(free_slots, room.walsenders - len(live) - 1) >= slots.SPARE
                if not live or leaves_room:
                    busy.update(each.relid for each in group)
                    self._start(group, slot)
        self._ask_for(min(context.options.jobs, len(self._workers) + sum(rel.relid not in busy for rel in waiting)))
        self._share_spare_jobs()

    def _group(self, first: Rel, waiting: list[Rel]) -> tuple[list[Rel], str]:
        """Choose the tables that share a worker with `first`, and that worker's slot."""
        subscription = self._context.subscription
        groupable = [rel for rel in waiting if self._failures[rel.relid] < 2]
        if first.state is TableState.FINISHEDCOPY and first.slot:
            sharing = [rel for rel in groupable if rel.state is TableState.FINISHEDCOPY and rel.slot == first.slot]
            return sharing if first in sharing else [first], first.slot
        small = [rel for rel in groupable if rel.size < SMALL_BYTES and rel.lsn is None]
        if len(small) <= MANY_SMALL or first not in small:
            return [first], subscription.sync_slot(first.relid)
        count = math.ceil(len(small) / (self._allowance.workers - len(self._workers)))
        count = min(max(count, MANY_SMALL), MOST_IN_GROUP)
        if len(small) - count <= MANY_SMALL:  # the rest would be too few to share a worker
            count = len(small)
        return small[:count], subscription.sync_slot(f"g{secrets.token_hex(4)}")

    def _start(self, group: list[Rel], slot: str) -> None:
        context = self._context
        number = next(self._numbers)
        worker = self._workers[number] = _Worker([rel.relid for rel in group], slot, max(rel.size for rel in group))
        context.channel.send(Launch(number, context.subscription, context.writer.encoding, worker.relids, slot))

    def _share_spare_jobs(self) -> None:
        """Jobs that no table is waiting for go to the largest tables' chunks and indexes."""
        large = sorted((w for w in self._workers.values() if w.size >= SMALL_BYTES), key=lambda w: -w.size)
        spare = self._allowance.spare + max(0, self._allowance.workers - len(self._workers))
        for number, worker in self._workers.items():
            jobs = 1
            if worker in large:  # the spare jobs are dealt out in turn, beginning with the largest
                jobs += len(range(large.index(worker), spare, len(large)))
            if jobs != worker.jobs:
                worker.jobs = jobs
                self._context.channel.send(Envelope(number, Share(jobs)))
