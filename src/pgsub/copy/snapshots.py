"""Takes the snapshots of a long copy, each with its position in the stream, one after another.

Only a new slot gives both. Its snapshot is handed to an ordinary connection at once, so that the slot and its walsender
are free again.
"""

import logging
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack

from psycopg import sql

from pgsub.copy.chunks import StartOver
from pgsub.core.errors import Error, explain
from pgsub.model.objects import SourceTable
from pgsub.pg.sessions import Endpoints, Session
from pgsub.source import publication, server, slots
from pgsub.source.slots import Snapshot

log = logging.getLogger(__name__)

TARGET_IN_USE = "its target has other rows, or triggers that fire"  # which is an obstacle too

_RETRY_SECONDS = 2.0


class Held:
    """A snapshot that can be imported until it is closed."""

    def __init__(self, endpoints: Endpoints, exported: Snapshot) -> None:
        with ExitStack() as opening:
            self._session = opening.enter_context(endpoints.source("snapshot"))
            begin = """BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; SET TRANSACTION SNAPSHOT {};
                       SET LOCAL idle_in_transaction_session_timeout = 0"""
            self._session.run(sql.SQL(begin).format(exported.name))
            self.name: str = self._session.value("SELECT pg_export_snapshot()")
            opening.pop_all()
        self.position = exported.position
        self.taken_at = time.monotonic()

    def close(self) -> None:
        self._session.close()


def temporary_slot(slot: str) -> str:
    """The name of the slot that gives the next snapshot to the copy that has `slot`."""
    return f"{slot}_t"


def take(endpoints: Endpoints, slot: str, on_connected: Callable[[Session], None]) -> Held:
    """Waits for the source's open transactions. `slot` is a name for the temporary slot."""
    with endpoints.source("sync") as source:
        slots.drop(source, slot)
    with slots.connect(endpoints, "sync") as replication:
        on_connected(replication)
        return Held(endpoints, slots.create(replication, slot, temporary=True))


class Background:
    """Calls `work` in a thread after a delay, and again and again until it returns True.

    An error that a retry may mend is only logged, since the work is a courtesy to the source and the copy can go on
    without it. `work` must end soon after its event is set, or after the session that it has `registered` is hung up.
    """

    def __init__(self, doing: str, delay: float, period: float, work: Callable[["Background"], bool]) -> None:
        self.stopping = threading.Event()
        self.failure: Error | None = None
        self._session: Session | None = None
        self._thread = threading.Thread(target=self._run, args=[doing, delay, period, work], name=doing, daemon=True)
        self._thread.start()

    @property
    def is_over(self) -> bool:
        return not self._thread.is_alive()

    def register(self, session: Session) -> None:
        self._session = session
        if self.stopping.is_set():
            session.hang_up()

    def close(self) -> None:
        self.stopping.set()
        if self._session:
            self._session.hang_up()
        self._thread.join()

    def _run(self, doing: str, delay: float, period: float, work: Callable[["Background"], bool]) -> None:
        told = ""
        while not self.stopping.wait(delay):
            delay = period
            try:
                if work(self):
                    return
            except StartOver as reason:
                self.failure = reason
                return
            except Exception as error:
                message = explain(error).message
                if message != told and not self.stopping.is_set():
                    log.warning("%s is put off: %s", doing, told := message)
                delay = min(period, _RETRY_SECONDS)


def obstacle(source: Session, publications: Sequence[str], table: SourceTable) -> str | None:
    """Why a copy must keep one snapshot. Rows of several can be reconciled only if the slot names every changed key."""
    if not table.row_key:
        return "it has no key"
    if server.room(source).slots < 1:
        return "the source has no free slot"
    exists = not publication.absent(source, publications)  # `check` asks before pgsub has made its own
    is_partial = exists and len(publication.operations(source, publications)) < 4
    return "its publication leaves operations out" if is_partial else None
