"""The one kind of transaction in which pgsub alters a table that an application is using.

The server holds every deadline, since this process may be suspended or cut off at any line. The transaction begins
with a lock that keeps out only DDL, and the server ends it if it stays idle. A lock that keeps the application waiting
travels in one message with the DDL and the COMMIT, so it is never held while the server waits for pgsub.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from psycopg import sql

from pgsub.model.objects import SourceTable
from pgsub.pg.sessions import Query, Session, commas
from pgsub.source.event_triggers import around

_BEGIN = "BEGIN; SET LOCAL idle_in_transaction_session_timeout = '5s'"


class Alteration:
    """Collects what is sent with the COMMIT."""

    def __init__(self, tables: sql.Composable) -> None:
        self._tables = tables
        self.statements: list[sql.Composable] = []

    def lock(self, mode: str) -> None:
        """The application queues behind this lock, so it is not waited for long."""
        self.add(sql.SQL("SET LOCAL lock_timeout = '200ms'; LOCK {} IN {} MODE").format(self._tables, sql.SQL(mode)))

    def add(self, statement: Query) -> None:
        self.statements.append(sql.SQL(statement) if isinstance(statement, str) else statement)


@contextmanager
def altering(session: Session, tables: Sequence[SourceTable], *, nowait: bool = False) -> Iterator[Alteration]:
    """Inside the block, no other session can change the tables' definitions. Raises Transient if a lock is not free.

    The first lock blocks no reader or writer, so it may wait long enough to push autovacuum aside.
    """
    listed = commas(sql.SQL("ONLY {}").format(table.identifier) for table in tables)
    wait = sql.SQL(" NOWAIT" if nowait else "")
    lock = sql.SQL("SET LOCAL lock_timeout = '2s'; LOCK {} IN SHARE UPDATE EXCLUSIVE MODE{}").format(listed, wait)
    alteration = Alteration(listed)
    try:
        session.run(sql.SQL("{}; {}").format(sql.SQL(_BEGIN), lock))
        yield alteration
        session.run(around(session, sql.SQL("; ").join(alteration.statements)) + sql.SQL("; COMMIT"))
    except BaseException:
        session.rollback()
        raise
