"""Takes a worker's tables from INIT to FINISHEDCOPY, under one slot's snapshot.

A table's rows on the target always belong to the position that is stored for it, and catch-up starts there. A small
table commits its rows, its position and its new state at once. A large one commits chunk by chunk, and after a crash
`repair.py` brings its finished chunks forward to a new snapshot.
"""

import logging
import os
import threading
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Protocol

from pgsub.apply import timeline
from pgsub.copy import chunks, repair, together
from pgsub.copy.chunks import CHUNK_BYTES, Chunk, in_snapshot
from pgsub.copy.parallel import on_connections
from pgsub.copy.pipe import CopyPipe, Job
from pgsub.core.errors import Blocked, Error, Transient
from pgsub.core.failpoints import Failpoint
from pgsub.core.findings import counted, raise_blockers, some
from pgsub.core.sync import TableState
from pgsub.model.objects import SourceTable
from pgsub.model.reading import sizes
from pgsub.pg.sessions import Endpoints, Session
from pgsub.source import publication, server, slots
from pgsub.source.guard import yielding_to_ddl
from pgsub.source.slots import Snapshot
from pgsub.state import chunks as stored_chunks
from pgsub.state import left_behind, locks, store
from pgsub.state.store import Rel, Subscription
from pgsub.target import reads
from pgsub.target.catalog import TableName, TargetTable
from pgsub.target.fit import check_columns, too_large
from pgsub.write import doubling, sharing, unvalidated
from pgsub.write.writer import Writer

log = logging.getLogger(__name__)


@dataclass
class CopyProgress:
    """How far one table's copy has come."""

    rows: int = 0
    bytes: int = 0
    done: float = 0.0  # This share of the table is in finished chunks.
    kept: float = 0.0  # This share was copied by an earlier attempt.


class Supervisor(Protocol):
    """The worker, as its copy sees it."""

    jobs: int  # This many chunks may be copied at once. It changes as other workers come and go.

    def copying(self, rel: Rel) -> CopyProgress: ...

    def blocked(self) -> None:
        """A lock on the source has not come in time, and is asked for again."""

    def close_access(self, relids: list[int]) -> None: ...

    def failed(self, rel: Rel, error: Error) -> None:
        """One table has failed. The others go on, unless this raises."""


class Copier:
    def __init__(
        self, endpoints: Endpoints, subscription: Subscription, writer: Writer, slot: str, supervisor: Supervisor
    ) -> None:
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
        return CopyPipe(connect, writer, self._yielded, patient, self._supervisor.blocked)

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
            store.delete_for(writer.state, relids, "chunk")
        Failpoint.DATASYNC_STORED.reach()

        pipe.reading(lambda source: slots.drop(source, self._slot))
        with slots.connect(self._endpoints, "sync") as replication:
            timeline.require_followed(replication, writer)
            snapshot = slots.create(replication, self._slot, failover=self._subscription.failover)
            Failpoint.SYNC_SLOT_CREATED.reach()
            tables = self._as_of(pipe, snapshot, relids)
            size = pipe.reading(lambda source: sizes(source, [n for t in tables.values() for n in t.leaves.values()]))
            targets = writer.describe(rels)
            occupied = sharing.occupied(writer, rels)
            done: set[int] = set()
            for batch in together.batches([rel for rel in rels if rel.target not in occupied]) if rels[1:] else ():
                done |= self._copy_together(pipe, snapshot, batch, tables, targets, size)
            for rel in (rel for rel in rels if rel.relid not in done):
                try:
                    if rel.target in occupied:
                        raise occupied[rel.target]
                    job, progress = self._job(pipe, snapshot, rel, tables.get(rel.relid), targets.get(rel.target))
                    leaves = [Chunk(leaf, relid, size.get(relid, 0)) for leaf, relid in job.source.leaves.items()]
                    described = _as_copied(replace(rel, target_oid=job.target.oid), job.source)
                    self._copy(pipe, snapshot, described, job, progress, leaves)
                except Error as error:
                    self._supervisor.failed(rel, error.within(f"cannot copy {rel.label}", self._hint(rel, error)))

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
                job = self._checked_job(pipe, snapshot, rel, tables.get(rel.relid), targets.get(rel.target))
                if together.is_plain(writer, job, size.get(rel.relid, 0)):
                    jobs[rel.relid] = job
                    described.append(_as_copied(replace(rel, target_oid=job.target.oid), job.source))
        if not jobs:
            return set()
        self._supervisor.copying(described[0])
        try:
            with writer.atomic():
                copied = together.copy(pipe, snapshot.name, list(jobs.values()))
                left_behind.forget_all(writer, *(job.target.oid for job in jobs.values()))
                self._finish(snapshot, described, copied)
                Failpoint.CHUNK_WRITTEN.reach()
        except Error as error:
            if writer.lost:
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

    def _as_of(self, pipe: CopyPipe, snapshot: Snapshot, relids: list[int]) -> dict[int, SourceTable]:
        """Describe the source's tables as the snapshot sees them, once the target hides what the source did then."""
        self._supervisor.close_access(relids)

        def read(source: Session) -> dict[int, SourceTable]:
            with in_snapshot(source, snapshot.name):
                return self._subscription.published(source, relids)

        return pipe.reading(read)

    def _checked_job(
        self, pipe: CopyPipe, snapshot: Snapshot, rel: Rel, table: SourceTable | None, target: TargetTable | None
    ) -> Job:
        if table is None or not table.memberships:
            raise Blocked(
                "the source no longer has or publishes it", hint=f"Run: {self._subscription.command('refresh')}"
            )
        found = self._writer.require(rel, target)
        raise_blockers(pipe.reading(lambda source: list(check_columns(source, table, found))), Blocked)
        raise_blockers(pipe.reading(lambda source: list(too_large(source, table, found))), Blocked)
        return Job(snapshot.name, replace(rel, source=table), found)

    def _job(
        self, pipe: CopyPipe, snapshot: Snapshot, rel: Rel, table: SourceTable | None, target: TargetTable | None
    ) -> tuple[Job, CopyProgress]:
        job = self._checked_job(pipe, snapshot, rel, table, target)
        progress = self._supervisor.copying(rel)

        def count(rows: int, size: int) -> None:
            with self._counting:
                progress.rows += rows
                progress.bytes += size

        return replace(job, count=count), progress

    def _copy(
        self, pipe: CopyPipe, snapshot: Snapshot, rel: Rel, job: Job, progress: CopyProgress, parts: list[Chunk]
    ) -> None:
        writer = self._writer
        self._require_no_doubling(rel, job.target)
        total = sum(leaf.size for leaf in parts)
        if total > CHUNK_BYTES:
            split = partial(chunks.split, snapshot=job.snapshot, table=job.source)
            parts = [chunk for leaf in parts for chunk in pipe.reading(partial(split, whole=leaf))]
        if total > CHUNK_BYTES and self._may_commit_chunks(rel, job.target):
            with writer.atomic():
                chunks.store(writer, rel.relid, parts)
                store.store_table_definitions(writer.state, [rel])
                store.update_rels(writer.state, [rel.relid], lsn=snapshot.position)
            # Check again now that the chunks have committed. Any table that joins later sees them, and waits.
            if sharing.shared(writer, [rel]):
                raise Transient("another table has just been sent to its target too, so it starts over")
            self._copy_chunks(pipe, snapshot, rel, job, progress, [(chunk, False) for chunk in parts])
            return
        with writer.atomic():
            if rel.replace:
                writer.empty([(rel, job.target)], truncate=False)  # With DELETE, readers see the old rows meanwhile.
            for chunk in parts:
                pipe.copy(job, chunk)
                progress.done += chunk.size / (total or 1)
            self._finish(snapshot, [rel], [(progress.rows, progress.bytes)])
            Failpoint.CHUNK_WRITTEN.reach()
        Failpoint.FINISHEDCOPY_STORED.reach()

    def _require_no_doubling(self, rel: Rel, table: TargetTable) -> None:
        writer = self._writer
        if rel.replace or doubling.has_key(rel, table):
            return
        if rel.scope:
            with writer.atomic():
                context = writer.context(rel, writer.lock(rel, table))
                has_rows = bool(writer.write(context, doubling.any_row(rel, table)))
        else:
            has_rows = reads.has_rows(writer, table.label)
        if not has_rows:
            doubling.note_empty(writer, self._subscription, rel, table)
        elif obstacle := doubling.obstacle(writer, self._subscription, rel, table):
            raise_blockers([obstacle], Blocked)

    def _may_commit_chunks(self, rel: Rel, target: TargetTable) -> bool:
        """Chunks may commit one by one only if emptying the table to start over loses no row and repeats no trigger."""
        if target.firing_triggers or self._writer.context(rel, target).exclusive:
            return False
        return not (sharing.shared(self._writer, [rel]) or reads.has_rows(self._writer, target.label))

    def _finish(self, snapshot: Snapshot, rels: list[Rel], copied: list[tuple[int, int]]) -> None:
        """Store FINISHEDCOPY, inside the caller's transaction. `copied` has each table's rows and bytes."""
        store.store_table_definitions(self._writer.state, rels)
        totals = {rel.relid: each for rel, each in zip(rels, copied, strict=True)}
        store.finish_copies(self._writer.state, snapshot.position, totals)
        rows = counted(sum(rows for rows, _ in copied), "row")
        log.info("%s: copied %s", some([rel.label for rel in rels], 3), rows)

    def _resume(self, pipe: CopyPipe, rel: Rel) -> bool:
        """Go on with an interrupted copy. Returns False if it has to start over."""
        writer = self._writer
        publications = self._subscription.publications
        parts = chunks.read(writer, rel.relid)
        finished = [chunk for chunk, done in parts if done]
        if not finished or rel.lsn is None or rel.slot != self._slot:
            return False
        # From here on, no chunk of an earlier worker can commit.
        store.update_rels(writer.state, [rel.relid], attempt=rel.attempt)
        with slots.connect(self._endpoints, "sync") as replication:
            timeline.require_followed(replication, writer)
            try:
                if not rel.source.row_key:
                    raise Blocked("it has no key")
                if len(pipe.reading(lambda source: publication.operations(source, publications))) < 4:
                    raise Blocked("its publication leaves operations out")
                if pipe.reading(server.room).walsenders < 1:
                    raise Blocked("going on would take one more walsender than the source has free")
                pipe.reading(lambda source: slots.drop(source, f"{self._slot}_t"))
                snapshot = slots.create(replication, f"{self._slot}_t", temporary=True)
                table = self._as_of(pipe, snapshot, [rel.relid]).get(rel.relid)
                if not table or not rel.source.copies_like(_as_copied(rel, table).source):
                    raise Blocked("its definition has changed")
                for chunk in {chunk.relid: chunk for chunk, _ in parts}.values():
                    pipe.reading(partial(chunks.require_intact, snapshot=snapshot.name, chunk=chunk))
                job, progress = self._job(pipe, snapshot, rel, table, writer.describe([rel]).get(rel.target))
                keys = repair.changed_keys(
                    self._endpoints, writer.encoding, self._slot, publications, table, rel.lsn, snapshot.position
                )
                # A crash leaves the rows and their position both at the old snapshot, or both at the new one.
                with writer.atomic():
                    repair.recopy(pipe, job, finished, keys)
                    store.update_rels(writer.state, [rel.relid], lsn=snapshot.position)
                    Failpoint.REPAIR_WRITTEN.reach()
            except (Blocked, chunks.Rewritten) as reason:
                log.info("%s: the copy starts over: %s", rel.label, reason.message)
                return False
            Failpoint.REPAIR_COMMITTED.reach()
            log.info("%s: the copy goes on, with %d of %d chunks kept", rel.label, len(finished), len(parts))
            job.count(*stored_chunks.totals(writer.state, rel.relid))
            try:
                self._copy_chunks(pipe, snapshot, rel, job, progress, parts)
            except Error as error:
                raise error.within(f"cannot copy {rel.label}", self._hint(rel, error)) from None
        return True

    def _copy_chunks(
        self,
        first: CopyPipe,
        snapshot: Snapshot,
        rel: Rel,
        job: Job,
        progress: CopyProgress,
        parts: list[tuple[Chunk, bool]],
    ) -> None:
        total = sum(chunk.size for chunk, _ in parts) or 1
        progress.done = progress.kept = sum(chunk.size for chunk, done in parts if done) / total

        def copy(pipe: CopyPipe, number: int) -> None:
            chunk = parts[number][0]
            with pipe.writer.atomic():
                copied = pipe.copy(job, chunk)
                stored_chunks.finish(pipe.writer.state, rel.relid, rel.attempt, number, *copied)
                Failpoint.CHUNK_WRITTEN.reach()
            with self._counting:
                progress.done += chunk.size / total
            store.delete_for(pipe.writer.state, [rel.relid], "error")
            Failpoint.CHUNK_COMMITTED.reach()

        with ExitStack() as opened:

            def another() -> CopyPipe:
                with ExitStack() as opening:
                    writer = opening.enter_context(Writer(self._endpoints, "sync", self._writer.encoding))
                    locks.join_table(writer.serving(self._subscription), self._subscription.id, rel.relid)
                    pipe = opening.enter_context(closing(self._pipe(writer)))
                    pipe.reading(lambda source: server.require_identity(source, self._subscription.source))
                    opened.enter_context(opening.pop_all())
                return pipe

            numbers = [number for number, (_, done) in enumerate(parts) if not done]
            on_connections(copy, numbers, first, another, lambda: self._supervisor.jobs)
        with self._writer.atomic():
            self._finish(snapshot, [rel], [stored_chunks.totals(self._writer.state, rel.relid)])
        Failpoint.FINISHEDCOPY_STORED.reach()


def _as_copied(rel: Rel, table: SourceTable) -> Rel:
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
