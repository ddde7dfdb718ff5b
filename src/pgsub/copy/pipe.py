"""Passes rows from COPY TO on the source to COPY FROM on the target, without parsing them.

This is the only such relay: the first copy, its repair and the cutover's copy of unlogged tables all use it. Each chunk
is written under a savepoint, so a read that is interrupted can be repeated without doubling rows.
"""

import select
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeVar

from psycopg import sql

from pgsub.copy.chunks import Chunk, access, in_snapshot
from pgsub.copy.throttle import Paused, Throttle
from pgsub.core.errors import LOCK_NOT_AVAILABLE, Blocked, Error
from pgsub.model.objects import SourceTable
from pgsub.pg.protocol import loop
from pgsub.pg.sessions import SILENCE_MS, Reconnecting, Session, commas, identifiers
from pgsub.state.store import Rel
from pgsub.target.catalog import TargetTable, from_text
from pgsub.target.reads import DIRECT, AccessPath
from pgsub.write import unvalidated
from pgsub.write.write_context import WriteContext
from pgsub.write.writer import Writer, copy_from

T = TypeVar("T")
_READ_BYTES = 128 << 10
_HUNG_UP = ("", "25P03")  # The connection was lost, or idle_in_transaction_session_timeout has ended it.
_MAX_HANGUPS = 3


@dataclass(frozen=True)
class Job:
    """All that it takes to copy any chunk of one table."""

    snapshot: str
    rel: Rel
    target: TargetTable
    # This is called with rows and bytes as they pass, and with negative numbers when they are rolled back.
    count: Callable[[int, int], None] = lambda *_: None
    gives_up: Callable[[], bool] = lambda: False  # whether to raise Paused rather than wait longer under this snapshot

    @property
    def source(self) -> SourceTable:
        return self.rel.source

    @cached_property
    def columns(self) -> list[str]:
        return [name for name in self.source.published if not self.target.columns[name].generated]

    @cached_property
    def binary(self) -> bool:
        forms = {column.name: column.copy_form for column in self.source.columns}
        return all(forms[name] and forms[name] == self.target.columns[name].copy_form for name in self.columns)


def needs_query(table: SourceTable, columns: Collection[str]) -> bool:
    """Whether it takes more than `COPY table (columns) TO`, which is not planned and so runs nobody's code."""
    generated = any(column.generated and column.name in columns for column in table.columns)
    return bool(table.row_filter) or generated or not columns


class Reader:
    """A connection for short transactions under a snapshot.

    `yielded` has the pids that `yielding_to_ddl` has terminated. A reader that is not `patient` never retries.
    """

    def __init__(
        self,
        connect: Callable[[], Session],
        yielded: set[int],
        patient: bool = True,
        on_blocked: Callable[[], None] = lambda: None,
    ) -> None:
        def configured() -> Session:
            session = connect()
            session.set(
                max_parallel_workers_per_gather="0",
                synchronize_seqscans="off",
                lock_timeout="2s",
                idle_in_transaction_session_timeout=SILENCE_MS,  # A suspended process cannot give way to DDL.
            )
            return session

        self._session = Reconnecting(configured)
        self._yielded = yielded
        self._patient = patient
        self._on_blocked = on_blocked

    def close(self) -> None:
        self._session.close()

    def reading(self, action: Callable[[Session], T]) -> T:
        """Run an action, and repeat it for as long as it meets DDL's lock or has to give way to DDL.

        It is also repeated a few times if the server hangs up, which it does when the other side has kept it waiting.
        """
        hangups = 0
        while True:
            session = self._session()
            try:
                return action(session)
            except Error as error:
                if not self._patient:
                    raise
                if session.backend in self._yielded or error.sqlstate == LOCK_NOT_AVAILABLE:
                    self._on_blocked()
                elif error.side == session.side and error.sqlstate in _HUNG_UP and hangups < _MAX_HANGUPS:
                    hangups += 1
                else:
                    raise
            finally:
                if session.backend in self._yielded:
                    self.close()
            time.sleep(0.2)


class CopyPipe(Reader):
    """A reader on the source together with a writer on the target."""

    def __init__(
        self,
        connect: Callable[[], Session],
        writer: Writer,
        yielded: set[int],
        patient: bool,
        on_blocked: Callable[[], None] = lambda: None,
        throttle: Throttle | None = None,
    ) -> None:
        super().__init__(connect, yielded, patient, on_blocked)
        self.throttle = throttle or Throttle()
        self.writer = writer

    def copy(self, job: Job, chunk: Chunk, condition: sql.Composable | None = None) -> tuple[int, int]:
        """Copy a chunk inside the target's open transaction, and return its rows and bytes.

        `condition` selects the rows in place of the chunk's own range.
        """
        # This savepoint is set by hand, since the COPY below bypasses psycopg. If the target hangs up in the middle of
        # it, psycopg would try to roll back and log libpq's error text, which may quote a row.
        self.writer.run("SAVEPOINT chunk")

        plain = chunk.is_whole and condition is None and not needs_query(job.source, job.columns)
        rows = sql.SQL("FROM ONLY {} WHERE {} AND ({})").format(
            sql.SQL(chunk.leaf), condition or chunk.condition, sql.SQL(job.source.row_filter or "true")
        )
        counted_rows = 0
        counted_bytes = 0

        def count(more_rows: int, more_bytes: int) -> None:
            nonlocal counted_rows, counted_bytes
            counted_rows += more_rows
            counted_bytes += more_bytes
            job.count(more_rows, more_bytes)

        def attempt(source: Session) -> tuple[int, int]:
            while True:
                try:
                    leaf_access = DIRECT if plain else access(source, chunk)
                    with in_snapshot(source, job.snapshot, chunk, *leaf_access.preparation):
                        locked = replace(job, target=self.writer.lock(job.rel, job.target), count=count)
                        return self._write(source, locked, _copy_source(locked, chunk, rows, leaf_access, plain))
                except Error as error:
                    count(-counted_rows, -counted_bytes)
                    with suppress(Error):
                        self.writer.run("ROLLBACK TO chunk")
                    if not unvalidated.set_aside_failing(self.writer, job.rel, error):
                        raise
                    # A failing check has been dropped. Keep that, even if the next attempt is rolled back.
                    self.writer.run("RELEASE chunk; SAVEPOINT chunk")

        while True:
            self.throttle.wait(job.gives_up)
            with suppress(Paused):
                copied = self.reading(attempt)
                self.writer.run("RELEASE chunk")
                return copied

    def relay_whole(self, source: Session, job: Job) -> tuple[int, int]:
        """Only the two COPYs, of a table that needs no query. The caller has seen to locks, snapshot and settings."""
        table = sql.SQL("{} ({})").format(sql.SQL(job.source.label), identifiers(job.columns))
        return self._relay(source, job, table, job.target.identifier)

    def _write(self, source: Session, job: Job, rows: sql.Composable) -> tuple[int, int]:
        writer = self.writer
        context = self.writer.context(job.rel, job.target)
        source.set_local(lc_monetary=writer.currency)
        if not job.columns:  # COPY has no syntax for an empty column list.
            query = sql.SQL("INSERT INTO {} SELECT FROM pg_catalog.generate_series(1, {})")
            count = source.value(rows)
            return writer.write(context, query.format(job.target.identifier, count)), 0
        if context.owner or job.rel.merges:
            with _staged(writer, job, context) as stage:
                return self._relay(source, job, rows, stage)
        with writer.within(context):
            copied = self._relay(source, job, rows, job.target.identifier)
            if context.defers:
                writer.run("SET CONSTRAINTS ALL IMMEDIATE")
        return copied

    def _relay(self, source: Session, job: Job, rows: sql.Composable, into: sql.Composable) -> tuple[int, int]:
        writer = self.writer
        form = sql.SQL("binary" if job.binary else "text")
        seen = size = 0
        writer.start_copy(copy_from(into, job.columns, job.binary))
        try:
            source.start_copy(sql.SQL("COPY {} TO STDOUT (FORMAT {})").format(rows, form))
            ended = False
            while not ended:
                with source.errors():
                    data, count, ended = loop.pull(source.pgconn, False, _READ_BYTES)
                if data:
                    writer.put_copy(data)
                    job.count(count, len(data))
                    seen += count
                    size += len(data)
                    self.throttle.take(len(data))
                elif not ended:
                    source.poll(select.POLLIN)
            with source.errors():
                source.finish()
        except Error:
            self.close()
            with suppress(Error):
                writer.end_copy(b"the source's COPY did not finish")
            raise
        written = writer.end_copy()
        job.count(written - seen, 0)  # So far messages were counted, and not every message is a written row.
        return written, size


def _copy_source(job: Job, chunk: Chunk, rows: sql.Composable, leaf_access: AccessPath, plain: bool) -> sql.Composable:
    """Return the table or query that COPY TO reads. For a table with no columns, a query that counts its rows."""
    if not job.columns:
        return leaf_access.wrap(sql.SQL("SELECT count(*) {}").format(rows), ["int8"])
    if plain:
        return sql.SQL("{} ({})").format(sql.SQL(chunk.leaf), identifiers(job.columns))
    types = {column.name: column.type for column in job.source.columns}
    query = sql.SQL("SELECT {} {}").format(identifiers(job.columns), rows)
    return sql.SQL("({})").format(leaf_access.wrap(query, [types[name] for name in job.columns]))


@contextmanager
def _staged(writer: Writer, job: Job, context: WriteContext) -> Iterator[sql.Composable]:
    """A temporary table to copy into and then insert from. COPY can neither run as the owner, nor pass over a row."""
    stage = sql.SQL("pg_temp.pgsub_stage")
    table = job.target
    definitions = []
    values = []
    for column in map(table.columns.__getitem__, job.columns):
        if not (job.binary or column.read_from):
            message = f"the type {column.base_type} has casts from text, varchar and character, so it cannot be read"
            raise Blocked(message, hint="Drop one of them on the target until the table is ready.")
        name = sql.Identifier(column.name)
        # As text, a value meets no domain's check before the owner reads it. The binary types have none.
        definitions.append(sql.SQL("{} {}").format(name, sql.SQL(column.base_type if job.binary else "text")))
        staged = sql.Identifier("s", column.name)
        values.append(staged if job.binary else from_text(column, staged))
    create = sql.SQL("CREATE TABLE {0} ({1}); GRANT SELECT ON {0} TO {2}")
    writer.run(create.format(stage, commas(definitions), sql.SQL(table.owner.label)))
    yield stage
    is_new = _merging(writer, job, context, stage, values) if job.rel.merges else sql.SQL("true")
    insert = sql.SQL("INSERT INTO {} ({}) OVERRIDING SYSTEM VALUE SELECT {} FROM {} s WHERE {}")
    writer.write(context, insert.format(table.identifier, identifiers(job.columns), commas(values), stage, is_new))
    writer.run(sql.SQL("DROP TABLE {}").format(stage))


def _merging(
    writer: Writer, job: Job, context: WriteContext, stage: sql.Composable, values: list[sql.Composable]
) -> sql.Composable:
    """Compose the condition that the target lacks a staged row. One that differs then fails on its key.

    A resync first deletes the rows that have a staged row's key.
    """
    table = job.target
    staged = dict(zip(job.columns, values, strict=True))

    def are_equal(names: Collection[str]) -> sql.Composable:
        stored = commas(sql.Identifier("t", name) for name in names)
        given = commas(sql.SQL("({})::{}").format(staged[name], sql.SQL(table.columns[name].type)) for name in names)
        return sql.SQL("ROW({})::pg_catalog.text OPERATOR(pg_catalog.=) ROW({})::pg_catalog.text").format(stored, given)

    writer.run(sql.SQL("ANALYZE {}").format(stage))
    if job.rel.replace and (key := job.source.row_key):
        writer.write(context, sql.SQL("DELETE FROM {} t USING {} s WHERE {}").format(table.only, stage, are_equal(key)))
    return sql.SQL("NOT EXISTS (SELECT FROM {} t WHERE {})").format(table.only, are_equal(job.columns))
