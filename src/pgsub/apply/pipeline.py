"""Sends many statements in one round trip, through libpq's pipeline mode.

Commands such as BEGIN and SAVEPOINT are deferred until there is a statement to send them with. So the server may not
have seen them yet, and whoever uses the connection directly must call `execute` first.
"""

import select
from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from psycopg import pq

from pgsub.core.errors import Error
from pgsub.pg.protocol.walsender import timestamp
from pgsub.pg.sessions import Query
from pgsub.target.catalog import TableName, TargetTable
from pgsub.write import origins
from pgsub.write.write_context import PLAIN, WriteContext
from pgsub.write.writer import Writer

_COMMIT_TIME = origins.COMMIT_TIME.format("$1").encode()
_MOST_PREPARED = 2000
_MANY_CHANGES = 100
_CHANGES_AT_ONCE = 500  # After so many, sending waits until the socket has taken them, and results are collected.
_FAILED = int(pq.ExecStatus.FATAL_ERROR)


class Statement(NamedTuple):
    sql: bytes
    params: Sequence[bytes | None] = ()
    types: tuple[int, ...] = ()
    formats: Sequence[int] | None = None
    context: WriteContext = PLAIN
    prepare: bool = True
    changes: int = 0  # How many of the stream's changes it writes.


class Outcome(NamedTuple):
    counts: list[int]  # The row counts of the statements before the first that failed.
    error: Error | None


@dataclass
class _Trip:
    """One round trip, while it is under way."""

    # One entry for each result that is still to come: the Statement for a PREPARE, `changes` for a statement of the
    # caller's, and otherwise None. libpq follows each of those with an empty result, and ends with that of the sync.
    expected: deque[Statement | int | None] = field(default_factory=deque)
    counts: list[int] = field(default_factory=list)
    error: Error | None = None


class Pipeline:
    def __init__(self, writer: Writer) -> None:
        self.writer = writer
        self._prepared: dict[tuple[bytes, tuple[int, ...]], bytes] = {}
        self._serial = 0
        self.changes_done = 0  # This grows as results come in, and tells other threads how far the server is.
        self.tuples = defaultdict[TableName, float](float)  # the most rows that it can have written, or tried to
        self._deferred: list[Statement] = []
        self._trigger_context: WriteContext | None = None  # Deferred triggers must fire in this context.

    def command(self, query: Query) -> Statement:
        return Statement(self.writer.encode(query), prepare=False)

    def defer(self, query: Query) -> None:
        """Send a command ahead of the next statements, rather than pay a round trip for it."""
        self._deferred.append(self.command(query))

    def begin(self) -> None:
        """Defer the beginning of a transaction that writes rows."""
        self.defer("BEGIN")
        if self.writer.mark:
            self.defer(self.writer.mark)

    def expect_tuples(self, table: TargetTable, changes: float, updates: float = 0) -> None:
        """Note the most rows that statements are about to write. An update may be a delete and an insert."""
        may_move = table.partitioned or any(column.always_identity for column in table.columns.values())
        self.tuples[TableName(table.schema, table.name)] += changes + (updates if may_move else 0)

    def rollback(self) -> None:
        self._deferred.clear()
        self._trigger_context = None
        self.writer.rollback()

    def commit(self, last: Statement, clock: int) -> None:
        """Fire any deferred triggers under their tables' settings, run one last statement, and commit.

        `clock` is the source's time of that commit, or zero.
        """
        context = self._trigger_context
        fire = [Statement(b"SET CONSTRAINTS ALL IMMEDIATE", context=context, prepare=False)] if context else []
        dated = (
            [Statement(_COMMIT_TIME, [timestamp(clock).isoformat().encode()])]
            if self.writer.has_origin and clock
            else []
        )
        self.execute([*fire, last, *dated, self.command("COMMIT")])
        self._trigger_context = None

    def execute(self, statements: Sequence[Statement] = ()) -> list[int]:
        counts, error = self.attempt(statements)
        if error:
            raise error
        return counts

    def attempt(self, statements: Iterable[Statement]) -> Outcome:
        """Run statements until one fails. A lost connection raises.

        The server works on the first ones while later ones are still being taken from `statements`.
        """
        if len(self._prepared) > _MOST_PREPARED:
            for name in self._prepared.values():  # The connection has other prepared statements too.
                self.defer(f"DEALLOCATE {name.decode()}")
            self._prepared.clear()
        if not statements and not self._deferred:
            return Outcome([], None)
        writer = self.writer
        trip = _Trip()
        try:
            with writer.errors():
                writer.pgconn.enter_pipeline_mode()
                try:
                    self._send(statements, trip)
                except BaseException:
                    if not writer.lost:  # `statements` has raised, and the caller needs the connection to roll back.
                        self._finish(trip)
                    raise
                self._finish(trip)
        except Error:
            writer.close()
            raise
        return Outcome(trip.counts, trip.error)

    def _send(self, statements: Iterable[Statement], trip: _Trip) -> None:
        """Hand the statements to libpq. Once one is seen to have failed, the rest are left out."""
        pgconn = self.writer.pgconn
        expected = trip.expected

        def send_command(command: Statement) -> None:
            pgconn.send_query_params(command.sql, None)
            expected.extend((None, None))

        for command in self._deferred:
            send_command(command)
        self._deferred.clear()
        context = PLAIN

        def switch(to: WriteContext) -> WriteContext:
            for command in (*context.leave, *to.enter):
                send_command(self.command(command))
            if to.defers:
                self._trigger_context = to
            return to

        unflushed = unreported = 0
        for statement in statements:
            text, params, types, formats, wanted, prepare, changes = statement
            if unflushed >= _CHANGES_AT_ONCE:
                unflushed = 0
                self._flush(trip)
                if trip.error:
                    return
            unreported += changes if changes > 1 else 0  # The results of single changes soon fill the server's buffer.
            if unreported >= _MANY_CHANGES:
                unreported = 0
                pgconn.send_flush_request()  # for the results so far, which would otherwise wait in the server
            if wanted is not context:
                context = switch(wanted)
            if not prepare:
                pgconn.send_query_params(text, params or None, types or None, formats or None)
            else:
                if not (name := self._prepared.get((text, types))):
                    self._serial += 1
                    name = self._prepared[text, types] = b"pgsub_%d" % self._serial
                    pgconn.send_prepare(name, text, types or None)
                    expected.extend((statement, None))
                pgconn.send_query_prepared(name, params or None, formats or None)
            expected.extend((changes, None))
            unflushed += changes
        switch(PLAIN)

    def _finish(self, trip: _Trip) -> None:
        pgconn = self.writer.pgconn
        pgconn.pipeline_sync()
        trip.expected.append(None)
        self._flush(trip)
        while trip.expected:
            self._exchange(select.POLLIN, trip)
        pgconn.exit_pipeline_mode()

    def _flush(self, trip: _Trip) -> None:
        """Wait until the socket has taken all that was sent. The server stops reading if its results are not read."""
        pgconn = self.writer.pgconn
        while pgconn.flush():
            self._exchange(select.POLLIN | select.POLLOUT, trip)
        pgconn.consume_input()
        self._collect(trip)

    def _exchange(self, events: int, trip: _Trip) -> None:
        self.writer.poll(events)
        self.writer.pgconn.consume_input()
        self._collect(trip)

    def _collect(self, trip: _Trip) -> None:
        """Take the results that have arrived."""
        pgconn = self.writer.pgconn
        while trip.expected and not pgconn.is_busy():
            purpose = trip.expected.popleft()
            result = pgconn.get_result()
            if result and result.status == _FAILED and not trip.error:
                trip.error = error = self.writer.error_of(result)
                if not error.sqlstate or error.sqlstate.startswith(("57P", "08")):
                    raise error
            if trip.error:
                if isinstance(purpose, Statement):
                    del self._prepared[purpose.sql, purpose.types]  # Its PREPARE has failed or was skipped.
            elif result and isinstance(purpose, int):
                trip.counts.append(result.command_tuples or 0)
                self.changes_done += purpose
