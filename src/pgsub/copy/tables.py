"""Takes a worker's tables from INIT to FINISHEDCOPY, under one slot's snapshot.

A copied table's rows belong to the position that is stored for it, and catch-up starts there. A small table commits its
rows, its position and its new state at once. A large one is left to long_copy.py.
"""

import logging
import os
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial

from pgsub.apply import timeline
from pgsub.copy import chunks, snapshots, together
from pgsub.copy.chunks import CHUNK_BYTES, Chunk, StartOver, in_snapshot
from pgsub.copy.long_copy import LongCopy, Worker
from pgsub.copy.pipe import CopyPipe, Job
from pgsub.copy.snapshots import Held
from pgsub.copy.supervisor import CopyProgress, Supervisor
from pgsub.copy.throttle import Paused, Throttle
from pgsub.core import units
from pgsub.core.errors import Blocked, Error, Transient
from pgsub.core.failpoints import Failpoint
from pgsub.core.findings import counted, raise_blockers, some
from pgsub.core.lsn import Lsn
from pgsub.core.polling import poll
from pgsub.core.sync import TableState
from pgsub.model.objects import SourceTable
from pgsub.model.reading import sizes
from pgsub.pg.sessions import Endpoints, Session
from pgsub.source import server, slots, tenants
from pgsub.source.guard import yielding_to_ddl
from pgsub.source.slots import Snapshot
from pgsub.state import chunks as stored_chunks
from pgsub.state import left_behind, store
from pgsub.state.store import Rel, Subscription
from pgsub.target import reads
from pgsub.target.catalog import TableName, TargetTable
from pgsub.target.fit import check_columns, too_large
from pgsub.write import doubling, sharing, unvalidated
from pgsub.write.writer import Writer

log = logging.getLogger(__name__)


_CHUNKS_IN_AN_AGE = 32  # Several chunks share the rate, and each must end well before its snapshot is too old.
_OVERSIZED = 8  # A chunk of so many times the intended size is worth a word.
_SLOT_SECONDS = 30.0


class Copier:
    def __init__(
        self,
        endpoints: Endpoints,
        subscription: Subscription,
        writer: Writer,
        slot: str,
        supervisor: Supervisor,
        throttle: Throttle,
        max_age: float,
    ) -> None:
        """`max_age` is in seconds, for a snapshot and for WAL that is not confirmed."""
        self._throttle = throttle
        self._max_age = max_age
        self._endpoints = endpoints
        self._subscription = subscription
        self._writer = writer
        self._name = subscription.name
        self._slot = slot
        self._supervisor = supervisor
        self._role = f"copy {os.getpid()}"
        self._yielded: set[int] = set()
        self._counting = threading.Lock()

    def run(self, rels: list[Rel]) -> None:
        guard = yielding_to_ddl(lambda: self._endpoints.source("guard"), self._endpoints.application(self._role))
        with guard as self._yielded, closing(self._pipe(self._writer, patient=len(rels) == 1)) as pipe:
            pipe.reading(lambda source: server.require_identity(source, self._subscription.source))
            unvalidated.set_aside(self._writer, rels)
            rels = [replace(rel, attempt=rel.attempt + 1) for rel in rels]
            if len(rels) > 1 or not self._resume(pipe, rels[0]):
                self._start_over(pipe, rels)

    def _pipe(self, writer: Writer, patient: bool = True) -> CopyPipe:
        connect = partial(self._endpoints.source, self._role, client_encoding=writer.encoding)
        return CopyPipe(connect, writer, self._yielded, patient, self._supervisor.blocked, self._throttle)

    def _start_over(self, pipe: CopyPipe, rels: list[Rel]) -> None:
        writer = self._writer
        relids = [rel.relid for rel in rels]
        # The slot's name reaches the target's disk before the slot exists, so that `drop` finds it after any crash.
        with writer.atomic(durable=True):
            for attempt in {rel.attempt for rel in rels}:
                alike = [rel.relid for rel in rels if rel.attempt == attempt]
                store.update_rels(
                    writer.state, alike, state=TableState.DATASYNC, slot=self._slot, lsn=None, attempt=attempt
                )
            chunks.discard(writer, rels)
            store.delete_for(writer.state, relids, "chunk", "changed_keys")
        Failpoint.DATASYNC_STORED.reach()

        pipe.reading(lambda source: slots.drop(source, self._slot))
        self._throttle.wait()
        with slots.connect(self._endpoints, "sync") as replication, suppress(Paused):
            timeline.require_followed(replication, writer)
            snapshot = slots.create(replication, self._slot, failover=self._subscription.failover)
            Failpoint.SYNC_SLOT_CREATED.reach()
            self._copy_all(pipe, snapshot, rels, replication.close if len(rels) == 1 else None)

    def _copy_all(
        self, pipe: CopyPipe, snapshot: Snapshot, rels: list[Rel], release: Callable[[], None] | None
    ) -> None:
        """Tables that are left when the snapshot has grown old stay for another worker.

        `release` ends the snapshot, and is given if no other table needs that.
        """
        writer = self._writer
        old_at = time.monotonic() + self._max_age
        tables = self._as_of(pipe, snapshot.name, [rel.relid for rel in rels])
        size = pipe.reading(lambda source: sizes(source, [n for t in tables.values() for n in t.leaves.values()]))
        targets = writer.describe(rels)
        occupied = sharing.occupied(writer, rels)
        done: set[int] = set()

        def is_old() -> bool:
            return time.monotonic() > old_at

        for batch in together.batches([rel for rel in rels if rel.target not in occupied]) if rels[1:] else ():
            if done and is_old():
                return
            done |= self._copy_together(pipe, snapshot, batch, tables, targets, size)
        for rel in (rel for rel in rels if rel.relid not in done):
            try:
                if rel.target in occupied:
                    raise occupied[rel.target]
                job, progress = self._job(pipe, snapshot.name, rel, tables.get(rel.relid), targets.get(rel.target))
                leaves = self._leaves(pipe, job, size)
                described = as_copied(replace(rel, target_oid=job.target.oid), job.source)
                self._require_no_doubling(described, job.target)
                if sum(leaf.size for leaf in leaves) > self._chunk_bytes:
                    self._copy_large(pipe, snapshot, release, described, job, progress, leaves)
                else:
                    self._copy_small(pipe, snapshot, described, replace(job, gives_up=is_old), progress, leaves)
            except Paused:
                raise
            except Error as error:
                self._supervisor.failed(rel, error.within(f"cannot copy {rel.label}", self._hint(rel, error)))
            if is_old():
                return

    def _leaves(self, pipe: CopyPipe, job: Job, size: dict[int, int]) -> list[Chunk]:
        """Each with the size of the rows that are to be copied."""
        leaves = [Chunk(leaf, relid, size.get(relid, 0)) for leaf, relid in job.source.leaves.items()]
        if job.source.tenant and sum(leaf.size for leaf in leaves) > self._chunk_bytes:
            of_tenant = partial(chunks.of_tenant, snapshot=job.snapshot, table=job.source)
            return [pipe.reading(partial(of_tenant, whole=leaf)) for leaf in leaves]
        return leaves

    @property
    def _chunk_bytes(self) -> int:
        fitting = (self._throttle.rate or CHUNK_BYTES) * self._max_age / _CHUNKS_IN_AN_AGE
        return int(max(together.MOST_BYTES, min(CHUNK_BYTES, fitting)))

    def _copy_together(
        self,
        pipe: CopyPipe,
        snapshot: Snapshot,
        rels: Sequence[Rel],
        tables: dict[int, SourceTable],
        targets: dict[TableName, TargetTable],
        size: dict[int, int],
    ) -> set[int]:
        """Copy the plain ones among small tables in one transaction. Returns those that it has finished."""
        writer = self._writer
        jobs: dict[int, Job] = {}
        described = []
        for rel in rels:
            with suppress(Blocked):
                job = self._checked_job(pipe, snapshot.name, rel, tables.get(rel.relid), targets.get(rel.target))
                if together.is_plain(writer, job, size.get(rel.relid, 0)):
                    jobs[rel.relid] = job
                    described.append(as_copied(replace(rel, target_oid=job.target.oid), job.source))
        if not jobs:
            return set()
        self._supervisor.copying(described[0])
        try:
            with writer.atomic():
                copied = together.copy(pipe, snapshot.name, list(jobs.values()))
                left_behind.forget_all(writer, *(job.target.oid for job in jobs.values()))
                self._finish(snapshot.position, described, copied)
                Failpoint.CHUNK_WRITTEN.reach()
        except Error as error:
            if writer.lost or isinstance(error, Paused):
                raise
            log.debug("%s are copied one by one: %s", counted(len(jobs), "table"), error.message)
            return set()
        Failpoint.FINISHEDCOPY_STORED.reach()
        return set(jobs)

    def _hint(self, rel: Rel, error: Error) -> str:
        if not error.sqlstate.startswith(("22", "23")):
            return ""
        resync = self._subscription.command(f"resync {rel.argument}")
        return f"Fix the target's table, and the copy is tried again by itself. To replace all its rows: {resync}"

    def _as_of(self, pipe: CopyPipe, snapshot: str, relids: list[int]) -> dict[int, SourceTable]:
        """Describe the source's tables as the snapshot sees them, once the target hides what the source did then."""
        self._supervisor.close_access(relids)

        def read(source: Session) -> dict[int, SourceTable]:
            with in_snapshot(source, snapshot):
                return self._subscription.published(source, relids)

        return pipe.reading(read)

    def _checked_job(
        self, pipe: CopyPipe, snapshot: str, rel: Rel, table: SourceTable | None, target: TargetTable | None
    ) -> Job:
        if table is None or not table.memberships:
            raise Blocked(
                "the source no longer has or publishes it", hint=f"Run: {self._subscription.command('refresh')}"
            )
        tenants.require_kept(rel.source, table.tenant)
        found = self._writer.require(rel, target)
        raise_blockers(pipe.reading(lambda source: list(check_columns(source, table, found))), Blocked)
        raise_blockers(pipe.reading(lambda source: list(too_large(source, table, found))), Blocked)
        return Job(snapshot, replace(rel, source=table), found)

    def _job(
        self, pipe: CopyPipe, snapshot: str, rel: Rel, table: SourceTable | None, target: TargetTable | None
    ) -> tuple[Job, CopyProgress]:
        job = self._checked_job(pipe, snapshot, rel, table, target)
        progress = self._supervisor.copying(rel)

        def count(rows: int, size: int) -> None:
            with self._counting:
                progress.rows += rows
                progress.bytes += size

        return replace(job, count=count), progress

    def _copy_small(
        self, pipe: CopyPipe, snapshot: Snapshot, rel: Rel, job: Job, progress: CopyProgress, leaves: list[Chunk]
    ) -> None:
        total = sum(leaf.size for leaf in leaves)
        with self._writer.atomic():
            if rel.replace:
                self._writer.empty([(rel, job.target)], truncate=False)
            for leaf in leaves:
                pipe.copy(job, leaf)
                progress.done += leaf.size / (total or 1)
            self._finish(snapshot.position, [rel], [(progress.rows, progress.bytes)])
            Failpoint.CHUNK_WRITTEN.reach()
        Failpoint.FINISHEDCOPY_STORED.reach()

    def _copy_large(
        self,
        pipe: CopyPipe,
        snapshot: Snapshot,
        release: Callable[[], None] | None,
        rel: Rel,
        job: Job,
        progress: CopyProgress,
        leaves: list[Chunk],
    ) -> None:
        writer = self._writer
        commits = self._may_commit_chunks(rel, job.target)
        may_delete = commits or self._owns_every_row(rel, job.target)
        obstacle = self._obstacle_to_new_snapshots(pipe, job.source)
        obstacle = obstacle or (None if may_delete else snapshots.TARGET_IN_USE)
        if obstacle:
            log.info("%s: one snapshot serves the whole copy, since %s", rel.label, obstacle)
        renews = bool(release) and not obstacle
        parts = [chunk for leaf in leaves for chunk in pipe.reading(partial(self._cut, job, leaf, renews))]
        if renews and (largest := max(chunk.size for chunk in parts)) > _OVERSIZED * self._chunk_bytes:
            log.info("%s: one snapshot serves a part of %s, which its key cannot cut", rel.label, units.size(largest))
        if commits:
            with writer.atomic():
                chunks.store(writer, rel.relid, parts)
                store.store_table_definitions(writer.state, [rel])
                store.update_rels(writer.state, [rel.relid], lsn=snapshot.position)
            # Check again now that the chunks have committed. Any table that joins later sees them, and waits.
            if sharing.shared(writer, [rel]):
                raise Transient("another table has just been sent to its target too, so it starts over")
        held = Held(self._endpoints, snapshot)
        if release:
            release()
        undone = [(chunk, False) for chunk in parts]
        self._long_copy(pipe, rel, job, progress, undone, held.position, commits=commits, renews=renews).run(held)

    def _cut(self, job: Job, leaf: Chunk, renews: bool, source: Session) -> list[Chunk]:
        parts = chunks.split(source, job.snapshot, job.source, leaf, self._chunk_bytes)
        return chunks.up_to_present_end(source, job.snapshot, job.source, parts) if renews else parts

    def _has_rows(self, rel: Rel, table: TargetTable) -> bool:
        writer = self._writer
        if not rel.bounds:
            return reads.has_rows(writer, table.label)
        with writer.atomic():
            return bool(writer.write(writer.context(rel, writer.lock(rel, table)), doubling.any_row(rel, table)))

    def _owns_every_row(self, rel: Rel, table: TargetTable) -> bool:
        """Whether a row that has a changed key can be deleted unseen, and is sure to have come from this copy."""
        if table.firing_triggers or rel.merges:
            return False
        try:
            sharing.require_separable(self._writer, [rel])
        except Blocked:
            return False
        return rel.replace or not self._has_rows(rel, table)

    def _require_no_doubling(self, rel: Rel, table: TargetTable) -> None:
        writer = self._writer
        if rel.replace or rel.merges or doubling.has_key(rel, table):
            return
        if not self._has_rows(rel, table):
            doubling.note_empty(writer, self._subscription, rel, table)
        elif obstacle := doubling.obstacle(writer, self._subscription, rel, table):
            raise_blockers([obstacle], Blocked)

    def _may_commit_chunks(self, rel: Rel, target: TargetTable) -> bool:
        """Chunks may commit one by one only if emptying the table to start over loses no row and repeats no trigger."""
        if target.firing_triggers or rel.merges or self._writer.context(rel, target).exclusive:
            return False
        return not (sharing.shared(self._writer, [rel]) or reads.has_rows(self._writer, target.label))

    def _finish(self, position: Lsn, rels: list[Rel], copied: list[tuple[int, int]]) -> None:
        """Store FINISHEDCOPY, inside the caller's transaction. `copied` has each table's rows and bytes."""
        store.store_table_definitions(self._writer.state, rels)
        totals = {rel.relid: each for rel, each in zip(rels, copied, strict=True)}
        store.finish_copies(self._writer.state, position, totals)
        rows = counted(sum(rows for rows, _ in copied), "row")
        log.info("%s: copied %s", some([rel.label for rel in rels], 3), rows)

    def _resume(self, pipe: CopyPipe, rel: Rel) -> bool:
        """Go on with an interrupted copy. Returns False if it has to start over."""
        writer = self._writer
        parts = chunks.read(writer, rel.relid)
        finished = sum(done for _, done in parts)
        if not finished or rel.lsn is None or rel.slot != self._slot:
            return False
        # From here on, no chunk of an earlier worker can commit.
        store.update_rels(writer.state, [rel.relid], attempt=rel.attempt)
        try:
            main = pipe.reading(lambda source: slots.read(source, self._slot).get(self._slot))
            if fault := slots.fault(self._slot, main, rel.lsn):
                raise StartOver(fault.message)
            table = pipe.reading(lambda source: self._subscription.published(source, [rel.relid]).get(rel.relid))
            table = _unchanged(rel, table)
            if table.row_key:
                pipe.reading(self._wait_for_a_free_slot)
            if obstacle := self._obstacle_to_new_snapshots(pipe, table):
                raise StartOver(obstacle)
            log.info("%s: the copy goes on, with %d of %d chunks kept", rel.label, finished, len(parts))
            job, progress = self._job(pipe, "", rel, table, writer.describe([rel]).get(rel.target))
            job.count(*stored_chunks.totals(writer.state, rel.relid))
            self._long_copy(pipe, rel, job, progress, parts, rel.lsn, commits=True, renews=True).run(None)
        except StartOver as reason:
            log.info("%s: the copy starts over: %s", rel.label, reason.message)
            return False
        except Error as error:
            raise error.within(f"cannot copy {rel.label}", self._hint(rel, error)) from None
        return True

    def _obstacle_to_new_snapshots(self, pipe: CopyPipe, table: SourceTable) -> str | None:
        def find(source: Session) -> str | None:
            # Changed rows are read by a query.
            if any(chunks.access(source, Chunk(leaf, relid, 0)).refusal for leaf, relid in table.leaves.items()):
                return "a query on it could run its owner's code"
            return snapshots.obstacle(source, self._subscription.publications, table)

        return pipe.reading(find)

    def _wait_for_a_free_slot(self, source: Session) -> None:
        """Finished chunks are worth a wait. The earlier worker's own walsender may still occupy the last slot."""
        slots.drop(source, snapshots.temporary_slot(self._slot))
        poll(lambda: server.room(source).slots > 0, min(self._max_age, _SLOT_SECONDS))

    def _long_copy(
        self,
        pipe: CopyPipe,
        rel: Rel,
        job: Job,
        progress: CopyProgress,
        parts: list[tuple[Chunk, bool]],
        position: Lsn,
        *,
        commits: bool,
        renews: bool,
    ) -> LongCopy:
        def require_same_definition(snapshot: str) -> None:
            _unchanged(rel, self._as_of(pipe, snapshot, [rel.relid]).get(rel.relid))

        def finish(position: Lsn, copied: tuple[int, int]) -> None:
            self._finish(position, [rel], [copied])

        worker = Worker(self._subscription, self._slot, self._supervisor, self._pipe, require_same_definition, finish)
        period = self._max_age / 2 if renews else None
        return LongCopy(
            worker,
            pipe,
            replace(job, rel=replace(job.rel, attempt=rel.attempt)),
            progress,
            parts,
            position,
            period,
            commits=commits,
        )


def _unchanged(rel: Rel, table: SourceTable | None) -> SourceTable:
    """Return a table's present description, unless its finished chunks do not fit that."""
    if not table or not rel.source.copies_like(as_copied(rel, table).source):
        raise StartOver("its definition has changed")
    return table


def as_copied(rel: Rel, table: SourceTable) -> Rel:
    """Return the table's new description, but with its earlier name and with any column that has been dropped since.

    The target still has that name and those columns, so the difference is reported as drift afterwards.
    """
    earlier = rel.source
    names = {column.name for column in table.columns}
    numbers = {column.attnum for column in table.columns}
    absent = [each for each in earlier.published_columns if each.attnum not in numbers and each.name not in names]
    dropped = [] if rel.replace else absent
    table = replace(
        table,
        schema=earlier.schema,
        name=earlier.name,
        label=earlier.label,
        columns=(*table.columns, *dropped),
        published=(*table.published, *(column.name for column in dropped)),
    )
    return replace(rel, source=table)
