"""Copies a large table without holding a snapshot or WAL on the source for long. A crash loses no finished chunk.

The chunks are read under a series of snapshots. Whenever the snapshot changes, the table's slot is drained into a list
of changed keys on the target. One rule holds throughout, and so after any crash:

    In the finished chunks, a row whose key is not on the list is the source's row at the stored position.

Deleting the listed rows therefore leaves a part of an exact image, which passes every unique index. So the indexes are
built then, while the draining goes on. After that the listed rows are copied again, in rounds that shrink. Once the
list is empty, the table is exact at the stored position, and catches up from there like any other. A copy that ends
within its first snapshot has drained nothing, and has no rounds.

A table with no key keeps one snapshot. One that must appear at once, as in a resync, does all this in one transaction.
"""

import logging
import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial

from pgsub.apply import timeline
from pgsub.copy import chunks, draining, repair, snapshots
from pgsub.copy.chunks import Chunk, StartOver
from pgsub.copy.parallel import on_connections
from pgsub.copy.pipe import CopyPipe, Job
from pgsub.copy.snapshots import Background, Held
from pgsub.copy.supervisor import CopyProgress, Supervisor
from pgsub.copy.throttle import Paused
from pgsub.core.failpoints import Failpoint
from pgsub.core.findings import counted
from pgsub.core.lsn import Lsn
from pgsub.pg.sessions import Session
from pgsub.source import server
from pgsub.state import changed_keys, locks, store
from pgsub.state import chunks as stored_chunks
from pgsub.state.changed_keys import Key
from pgsub.state.store import Subscription
from pgsub.write.writer import Writer

log = logging.getLogger(__name__)

_MOST_SETBACKS = 3
_HAS_UNIQUE_INDEX = "SELECT true FROM pg_index WHERE indrelid = ANY ($1::oid[]) AND (indisunique OR indisexclusion)"


@dataclass(frozen=True)
class Worker:
    """What a long copy is given by the code that has begun it."""

    subscription: Subscription
    slot: str
    supervisor: Supervisor
    pipe: Callable[[Writer], CopyPipe]
    admit: Callable[[str], None]  # Raises StartOver if a new snapshot shows the table with another definition.
    finish: Callable[[Lsn, tuple[int, int]], None]  # Stores FINISHEDCOPY, with the rows and bytes.


class _NewSnapshot(Exception):
    """The next snapshot is there, so no further chunk begins under the old one."""


class LongCopy:
    def __init__(
        self,
        worker: Worker,
        pipe: CopyPipe,
        job: Job,
        progress: CopyProgress,
        parts: list[tuple[Chunk, bool]],
        position: Lsn,
        period: float | None,
        *,
        commits: bool,
    ) -> None:
        """`parts` says of each chunk whether it is finished. The snapshot changes every `period` seconds, if ever."""
        self._worker = worker
        self._pipe = pipe
        self._writer = pipe.writer
        self._job = job
        self._rel = job.rel
        self._progress = progress
        self._chunks = [chunk for chunk, _ in parts]
        self._leaves = list(dict.fromkeys(Chunk(each.leaf, each.relid, 0, each.filenode) for each in self._chunks))
        self._left = {number for number, (_, done) in enumerate(parts) if not done}
        self._period = period
        self._commits = commits
        self._position = position  # The list of changed keys is complete up to here.
        self._drained_at = -math.inf
        self._deleted_through = 0  # The rows of the batches of keys up to this one have been deleted.
        self._snapshot: Held | None = None
        self._next: Held | None = None
        self._counting = threading.Lock()

    def run(self, first: Held | None) -> None:
        """`first` is the snapshot of the stored position. A resumed copy has none."""
        self._snapshot = first
        self._drained_at = first.taken_at if first else -math.inf
        writer = self._writer
        try:
            with nullcontext() if self._commits else writer.atomic():
                if self._rel.replace and not self._commits:
                    with self._draining() if self._period else nullcontext():  # Readers see the old rows meanwhile.
                        writer.empty([(self._rel, self._job.target)], truncate=False)
                self._copy_chunks()
                if self._period:
                    self._make_exact()
                with writer.atomic():
                    self._worker.finish(self._position, (self._progress.rows, self._progress.bytes))
                    if not self._commits:
                        Failpoint.CHUNK_WRITTEN.reach()
        finally:
            self._release()
        Failpoint.FINISHEDCOPY_STORED.reach()

    def _copy_chunks(self) -> None:
        total = sum(chunk.size for chunk in self._chunks) or 1
        self._progress.done = self._progress.kept = 1 - sum(self._chunks[n].size for n in self._left) / total
        with ExitStack() as opened:
            pipes: list[CopyPipe] = []

            def another(idle: list[CopyPipe]) -> CopyPipe:
                if not idle:
                    pipes.append(pipe := self._another_pipe(opened))
                    return pipe
                return idle.pop()

            while self._left:
                if not self._snapshot:
                    self._change_snapshot()
                # A row may come twice, or with a value that another row had in an earlier snapshot.
                if self._period and self._writer.value(_HAS_UNIQUE_INDEX, list(self._job.target.members)):
                    self._delete_changed()
                with self._renewing() as is_renewed, suppress(_NewSnapshot, Paused):
                    copy = partial(self._copy_chunk, replace(self._job, gives_up=is_renewed), total)
                    on_connections(copy, sorted(self._left), self._pipe, partial(another, pipes[:]), self._jobs)

    def _jobs(self) -> int:
        return self._worker.supervisor.jobs if self._commits else 1

    def _copy_chunk(self, job: Job, total: int, pipe: CopyPipe, number: int) -> None:
        if job.gives_up():
            raise _NewSnapshot
        assert self._snapshot
        chunk, state = self._chunks[number], pipe.writer.state
        with pipe.writer.atomic():
            copied = pipe.copy(replace(job, snapshot=self._snapshot.name), chunk)
            if self._commits:
                stored_chunks.finish(state, self._rel.relid, self._rel.attempt, number, *copied)
                Failpoint.CHUNK_WRITTEN.reach()
        with self._counting:
            self._left.remove(number)
            self._progress.done += chunk.size / total
        if self._commits:
            store.delete_for(state, [self._rel.relid], "error")
            Failpoint.CHUNK_COMMITTED.reach()

    def _make_exact(self) -> None:
        state, relid, label, supervisor = self._writer.state, self._rel.relid, self._rel.label, self._worker.supervisor
        self._release()
        with self._draining():
            self._delete_changed()
            if self._commits:
                supervisor.build_indexes(self._rel)
        earlier = math.inf
        setbacks = 0  # So many rounds in a row have not shortened the list. A pause or a bulk update causes one.
        while left := changed_keys.count(state, relid):
            setbacks = 0 if left < earlier else setbacks + 1
            supervisor.doing = "copying the rows that have changed"
            log.info("%s: copying %s again", label, counted(left, "changed row"))
            with self._draining():
                self._delete_changed()
                self._pipe.throttle.wait()
            self._change_snapshot()
            self._delete_changed()
            # Where rows change faster than they are copied again, only one snapshot for all of them leads to an end.
            deadline = time.monotonic() + (self._period or 0) if setbacks < _MOST_SETBACKS else math.inf
            if deadline == math.inf:
                log.warning("%s: rows change faster than they are copied, so one snapshot serves the rest", label)
            self._round(deadline)
            earlier = left
            self._release()

    def _round(self, deadline: float) -> None:
        """Copy the listed rows from the snapshot, until it is too old."""
        assert self._snapshot
        state, relid = self._writer.state, self._rel.relid
        job = replace(self._job, snapshot=self._snapshot.name, gives_up=lambda: True)
        with suppress(Paused):
            for number in changed_keys.numbers(state, relid):
                with self._writer.atomic():
                    repair.recopy(self._pipe, job, self._leaves, changed_keys.take(state, relid, number))
                    Failpoint.REPAIR_WRITTEN.reach()
                Failpoint.REPAIR_COMMITTED.reach()
                if time.monotonic() > deadline:
                    return

    def _delete_changed(self) -> None:
        if batches := changed_keys.numbers(self._writer.state, self._rel.relid, self._deleted_through):
            with self._writer.atomic():
                repair.delete_listed(self._writer, self._job, batches)
            self._deleted_through = batches[-1]

    # The rest changes the snapshot, and drains the slot. That is done on connections of its own.

    def _release(self) -> None:
        for held in filter(None, (self._snapshot, self._next)):
            held.close()
        self._snapshot = self._next = None

    def _change_snapshot(self) -> None:
        """Go on under the next snapshot, which is taken now unless it is there."""
        supervisor = self._worker.supervisor
        if not self._next:
            doing, supervisor.doing = supervisor.doing, "creating its slot"
            self._take_next(threading.Event(), lambda _: None)
            supervisor.doing = doing
        held, self._next = self._next, None
        self._release()
        assert held
        self._snapshot = held
        self._worker.admit(held.name)
        for leaf in self._leaves:
            self._pipe.reading(partial(chunks.require_intact, snapshot=held.name, chunk=leaf))

    def _take_next(self, stopping: threading.Event, register: Callable[[Session], None]) -> bool:
        with self._another_writer() as writer, ExitStack() as unless_drained:

            def connected(replication: Session) -> None:
                register(replication)
                timeline.require_followed(replication, writer)

            held = snapshots.take(writer.endpoints, snapshots.temporary_slot(self._worker.slot), connected)
            unless_drained.callback(held.close)
            if held.position < self._position:
                raise StartOver("the source has gone back to an earlier state")
            self._drain(writer, held.position, stopping)
            if self._position == held.position:
                self._next = held
                unless_drained.pop_all()
        return bool(self._next)

    @contextmanager
    def _renewing(self) -> Iterator[Callable[[], bool]]:
        """Take the next snapshot meanwhile, when it is due. Yields a call that says whether it is there.

        That waits for the source's open transactions, so the old snapshot serves until then.
        """
        if not (self._period and self._snapshot):
            yield lambda: False
            return
        delay = max(self._period / 10, self._snapshot.taken_at + self._period - time.monotonic())
        doing = f"a new snapshot for {self._rel.label}"
        with closing(
            Background(doing, delay, self._period, lambda it: self._take_next(it.stopping, it.register))
        ) as it:
            yield lambda: it.is_over
        if self._left and it.failure:
            raise it.failure
        if self._left:
            self._change_snapshot()

    @contextmanager
    def _draining(self) -> Iterator[None]:
        """Drain the slot now and then, during work that needs no snapshot. What stops that shows at the next one."""

        def drain(background: Background) -> bool:
            self._release()
            with self._another_writer() as writer:
                with writer.endpoints.source("sync") as source:
                    server.require_identity(source, self._worker.subscription.source)
                    now = server.now(source)
                self._drain(writer, now, background.stopping)
            return False

        assert self._period
        delay = max(0, self._drained_at + self._period - time.monotonic())
        with closing(Background(f"draining the slot of {self._rel.label}", delay, self._period, drain)):
            yield

    def _drain(self, writer: Writer, until: Lsn, stopping: threading.Event) -> None:
        def keep(keys: set[Key], position: Lsn) -> None:
            with writer.atomic(durable=True):
                changed_keys.add(writer.state, self._rel.relid, keys)
                if self._commits:
                    store.update_rels(writer.state, [self._rel.relid], lsn=position)
            self._position = position

        worker = self._worker
        if until > self._position:
            span = (self._position, until)
            draining.drain(
                writer, worker.slot, worker.subscription.publications, self._job.source, span, keep, stopping
            )
        self._drained_at = time.monotonic()

    def _another_writer(self) -> Writer:
        subscription = self._worker.subscription
        with ExitStack() as opening:
            writer = opening.enter_context(Writer(self._writer.endpoints, "sync", self._writer.encoding))
            locks.join_table(writer.serving(subscription), subscription.id, self._rel.relid)
            writer.replicating(subscription)
            opening.pop_all()
        return writer

    def _another_pipe(self, opened: ExitStack) -> CopyPipe:
        with ExitStack() as opening:
            pipe = opening.enter_context(closing(self._worker.pipe(opening.enter_context(self._another_writer()))))
            pipe.reading(lambda source: server.require_identity(source, self._worker.subscription.source))
            opened.enter_context(opening.pop_all())
        return pipe
