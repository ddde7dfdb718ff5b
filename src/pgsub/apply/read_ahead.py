"""Has other connections fetch a segment's pages while the writer works, if the writer is found waiting for the disk.

One backend reads one page at a time, and a disk can serve many. The keys of a segment are known before it is written.
So readers look them up a little ahead of the writer, which then finds the pages in shared buffers.

Nothing depends on it. The writer never waits for a reader, and a reader that fails just stops. On a target that is
cached, all that happens is a look at the writer's wait event now and then.

A reader's statement takes ACCESS SHARE, and gives up at once if that is not free. It runs only while the writer holds
ROW EXCLUSIVE on the same table, so it adds no wait for any DDL.
"""

import logging
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress

from pgsub.apply import probes
from pgsub.apply.binding import Binding
from pgsub.apply.pipeline import Pipeline
from pgsub.apply.probes import Group
from pgsub.core.errors import Error
from pgsub.pg.sessions import Session
from pgsub.source import server
from pgsub.target import owners
from pgsub.write.writer import Writer

log = logging.getLogger(__name__)

DEFAULT_READERS = 16
FEWEST_CHANGES = 100  # A smaller segment is not watched.
PIECE = 64  # A reader looks up this many rows in one statement.
_PIECE_TO_SORT = 1000  # So many rows are sorted by partition together, so that each statement still gets several.
_PARTITIONS_AT_ONCE = 8
_FIRST_LOOK_SECONDS = 0.02
_LOOKS = 8  # The writer counts as stalled if it waits for a read in all of so many looks but one.
_IDLE_SECONDS = 30.0  # After this long, unused connections are closed, and refused ones are asked for again.
_READING = ("DataFileRead", "AioIoCompletion")
_SETTINGS = {
    "lock_timeout": "1ms",
    "statement_timeout": "2s",
    "default_transaction_read_only": "on",
    "enable_seqscan": "off",
    "enable_bitmapscan": "off",
    "max_parallel_workers_per_gather": "0",
}

Run = tuple[Binding, list[bytes]]  # Some changes of one table.


def _pieces(runs: Iterable[Run]) -> Iterator[Run]:
    for binding, rows in runs:
        size = _PIECE_TO_SORT if probes.has_many_partitions(binding) else PIECE
        yield from ((binding, rows[at : at + size]) for at in range(0, len(rows), size))


class _Reader:
    """One connection. Its lookups run in the write context of their table, though in read-only transactions."""

    def __init__(self, beside: Writer) -> None:
        self.session = Writer(beside.endpoints, "read-ahead", beside.encoding)
        self.session.set(**_SETTINGS)
        self._pipeline = Pipeline(self.session)
        self._owners = {0}  # It is ready to act as these roles.

    def probe(self, groups: list[Group]) -> None:
        session = self.session
        if (owner := groups[0].binding.context.owner) not in self._owners:
            with session.atomic():  # The first call for a role creates temporary objects.
                session.run("SET TRANSACTION READ WRITE; SET LOCAL lock_timeout = '100ms'")
                owners.run_as(session, owner, "SELECT", ())
            self._owners.add(owner)
        self._pipeline.execute([probe for group in groups if (probe := probes.for_changes(session, group))])


class _Job:
    """One segment's changes in the order of their writing, which the readers take piece by piece."""

    def __init__(self, pipeline: Pipeline, runs: Iterable[Run], is_guarded: bool) -> None:
        self._pipeline = pipeline
        self._start = pipeline.changes_done + (0 if is_guarded else 1)
        self._pieces = _pieces(runs)
        self._sorted: list[Group] = []  # what is left of a piece that has been sorted by partition
        self._taken = 0
        self._taking = threading.Lock()
        self.over = threading.Event()
        self.threads: list[threading.Thread] = []

    @property
    def written(self) -> int:
        """How many changes the writer has finished. It is negative until the guard has passed."""
        return self._pipeline.changes_done - self._start

    def take(self, lead: int, session: Session) -> list[Group] | None:
        """The next piece, once it is at most `lead` changes ahead. Further on, its pages might be evicted again."""
        with self._taking:
            while not self._sorted:
                if not (run := self._next(lead)):
                    return None
                if not probes.has_many_partitions(run[0]):
                    return [Group(*run)]
                self._sorted = probes.by_partition(session, *run)
            taken, self._sorted = self._sorted[:_PARTITIONS_AT_ONCE], self._sorted[_PARTITIONS_AT_ONCE:]
            return None if self.over.is_set() else taken

    def _next(self, lead: int) -> Run | None:
        for binding, rows in self._pieces:
            self._taken += len(rows)
            while self._taken > self.written + lead and not self.over.wait(0.002):
                pass
            if self.over.is_set():
                break
            if self._taken > self.written and probes.can_probe(binding):
                return binding, rows
        return None

    def start(self, work: Callable[["_Job"], None]) -> None:
        thread = threading.Thread(target=work, args=[self], name="read-ahead", daemon=True)
        thread.start()
        self.threads.append(thread)


class ReadAhead:
    def __init__(self, pipeline: Pipeline, readers: int) -> None:
        self._pipeline = pipeline
        self._writer = pipeline.writer
        self._most = readers
        self._idle: list[_Reader] = []
        self._allowed = readers  # How many readers the target has room for.
        self._lead = 0
        self._used_at = 0.0
        self._not_before = 0.0

    @contextmanager
    def during(self, changes: int, runs: Iterable[Run], *, is_guarded: bool) -> Iterator[None]:
        """Wrap the writing of a segment. `runs` is read only if there is reason to, and by other threads.

        Unless the segment's guard has passed already, it must be the first of the statements that counts a change.
        """
        if changes < FEWEST_CHANGES or not self._most or time.monotonic() < self._not_before:
            yield
            return
        job = _Job(self._pipeline, runs, is_guarded)
        job.start(self._watch)
        try:
            yield
        finally:
            job.over.set()
            deadline = time.monotonic() + 0.1
            for reader in job.threads[1:]:  # They have normally ended long ago, being ahead.
                reader.join(max(0.0, deadline - time.monotonic()))

    def close_unused(self) -> None:
        if self._idle and time.monotonic() - self._used_at > _IDLE_SECONDS:
            self.close()

    def close(self) -> None:
        with suppress(IndexError):
            while True:
                self._idle.pop().session.close()
        self._lead = 0

    @contextmanager
    def _connection(self) -> Iterator[_Reader]:
        try:
            reader = self._idle.pop()
        except IndexError:
            reader = _Reader(self._writer)
        try:
            yield reader
        finally:
            self._used_at = time.monotonic()
            if not reader.session.lost:
                self._idle.append(reader)

    def _watch(self, job: _Job) -> None:
        pause = _FIRST_LOOK_SECONDS
        try:
            while not job.over.wait(pause):
                pause = min(2 * pause, 0.25)
                with self._connection() as reader:
                    if not self._lead:
                        self._measure(reader.session)
                    # Until the guard has passed, the tables are not locked, and may have code that is not known.
                    is_needed = job.written >= 0 and self._is_stalled(reader.session)
                if not self._allowed:
                    self._give_up("the target has few free connections")
                    return
                if is_needed:
                    log.debug("reading ahead, after %d changes of a segment", job.written)
                    for _ in range(self._allowed):
                        job.start(self._read)
                    return
        except Error as error:
            self._give_up(error.message)

    def _give_up(self, reason: str) -> None:
        log.debug("not reading ahead for now: %s", reason)
        self._not_before = time.monotonic() + _IDLE_SECONDS
        self.close()

    def _measure(self, session: Session) -> None:
        """Take at most a quarter of the free connections, and run ahead by a small part of the shared buffers."""
        self._allowed = max(0, min(self._most, server.free_connections(session) // 4))
        buffers = session.value("SELECT setting::int FROM pg_settings WHERE name = 'shared_buffers'")
        self._lead = max(2048, min(8192, buffers // 8))

    def _is_stalled(self, session: Session) -> bool:
        misses = 0
        for _ in range(_LOOKS):
            event = session.value("SELECT wait_event FROM pg_stat_get_activity($1)", self._writer.backend)
            misses += event not in _READING
            if misses > 1:
                return False
            time.sleep(0.001)
        return True

    def _read(self, job: _Job) -> None:
        with suppress(Error), self._connection() as reader:
            while True:
                try:
                    if (groups := job.take(self._lead, reader.session)) is None:
                        return
                    reader.probe(groups)
                except Error as error:
                    log.debug("cannot read ahead: %s", error.message)
                    if reader.session.lost:
                        return
