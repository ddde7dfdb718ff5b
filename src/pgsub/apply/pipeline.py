"""Sends many statements in one round trip, through libpq's pipeline mode.

Commands such as BEGIN and SAVEPOINT are deferred until there is a statement to send them with. So the server may not
have seen them yet, and whoever uses the connection directly must call `execute` first.
"""

import select
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from psycopg import pq

from pgsub.db import Query
from pgsub.errors import Error
from pgsub.writing.write_context import PLAIN, WriteContext
from pgsub.writing.writer import Writer

_MOST_PREPARED = 2000
_MANY_CHANGES = 100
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


class Pipeline:
    def __init__(self, writer: Writer) -> None:
        self.writer = writer
        self._prepared: dict[tuple[bytes, tuple[int, ...]], bytes] = {}
        self._serial = 0
        self.changes_done = 0  # This grows as results come in, and tells other threads how far the server is.
        self._deferred: list[Statement] = []
        self._trigger_context: WriteContext | None = None  # Deferred triggers must fire in this context.

    def command(self, query: Query) -> Statement:
        return Statement(self.writer.encode(query), prepare=False)

    def defer(self, query: Query) -> None:
        """Send a command ahead of the next statements, rather than pay a round trip for it."""
        self._deferred.append(self.command(query))

    def rollback(self) -> None:
        self._deferred.clear()
        self._trigger_context = None
        self.writer.rollback()

    def commit(self, last: Statement) -> None:
        """Fire any deferred triggers under their tables' settings, run one last statement, and commit."""
        context = self._trigger_context
        fire = [Statement(b"SET CONSTRAINTS ALL IMMEDIATE", context=context, prepare=False)] if context else []
        self.execute([*fire, last, self.command("COMMIT")])
        self._trigger_context = None

    def execute(self, statements: Sequence[Statement] = ()) -> list[int]:
        counts, error = self.attempt(statements)
        if error:
            raise error
        return counts

    def attempt(self, statements: Sequence[Statement], meanwhile: Callable[[], None] = lambda: None) -> Outcome:
        """Run statements until one fails. A lost connection raises. `meanwhile` is called while the server works."""
        if len(self._prepared) > _MOST_PREPARED:
            for name in self._prepared.values():  # The connection has other prepared statements too.
                self.defer(f"DEALLOCATE {name.decode()}")
            self._prepared.clear()
        if not statements and not self._deferred:
            return Outcome([], None)
        writer = self.writer
        pgconn = writer.pgconn
        counts: list[int] = []
        errors: list[Error] = []
        try:
            with writer.errors():
                pgconn.enter_pipeline_mode()
                receiving = self._receive(self._send(statements), counts, errors)
                for _ in receiving:
                    if not pgconn.flush():
                        break
                    writer.poll(select.POLLIN | select.POLLOUT)
                    pgconn.consume_input()
                try:
                    meanwhile()
                finally:
                    for _ in receiving:
                        writer.poll(select.POLLIN)
                        pgconn.consume_input()
                    pgconn.exit_pipeline_mode()
        except Error:
            writer.close()
            raise
        return Outcome(counts, errors[0] if errors else None)

    def _send(self, statements: Sequence[Statement]) -> list[Statement | int | None]:
        """Hand the statements to libpq, and return one entry for each result that will come.

        The entry is the Statement for a PREPARE, `changes` for a statement of the caller's, and otherwise None.
        """
        pgconn = self.writer.pgconn
        sent: list[Statement | int | None] = []

        def send_command(command: Statement) -> None:
            pgconn.send_query_params(command.sql, None)
            sent.append(None)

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

        for statement in statements:
            text, params, types, formats, wanted, prepare, changes = statement
            if changes >= _MANY_CHANGES:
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
                    sent.append(statement)
                pgconn.send_query_prepared(name, params or None, formats or None)
            sent.append(changes)
        switch(PLAIN)
        pgconn.pipeline_sync()
        return sent

    def _receive(self, sent: list[Statement | int | None], counts: list[int], errors: list[Error]) -> Iterator[None]:
        """Collect the row counts and the first error. Yields whenever libpq needs more from the server."""
        pgconn = self.writer.pgconn
        for purpose in sent:
            while pgconn.is_busy():
                yield
            result = pgconn.get_result()
            if result and result.status == _FAILED and not errors:
                errors.append(error := self.writer.error_of(result))
                if not error.sqlstate or error.sqlstate.startswith(("57P", "08")):
                    raise error
            if errors:
                if isinstance(purpose, Statement):
                    del self._prepared[purpose.sql, purpose.types]  # Its PREPARE has failed or was skipped.
            elif result and isinstance(purpose, int):
                counts.append(result.command_tuples or 0)
                self.changes_done += purpose
            while pgconn.is_busy():
                yield
            pgconn.get_result()  # libpq ends each statement's results with a None.
        while pgconn.is_busy():
            yield
        pgconn.get_result()  # This is the result of the pipeline's sync point.
