"""Makes pgsub's readers give way to the application.

A reader's lock blocks only DDL. But everything else then queues behind that DDL, and the application is frozen.
"""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress

from pgsub.core.errors import Error
from pgsub.pg.sessions import Reconnecting, Session

log = logging.getLogger(__name__)

PATIENCE_SECONDS = 2.0
_POLL_SECONDS = 0.1


@contextmanager
def yielding_to_ddl(
    connect: Callable[[], Session], application: str, patience: float = PATIENCE_SECONDS
) -> Iterator[set[int]]:
    """End each connection with this application_name that keeps another session waiting. Yields their pids.

    They are ended rather than cancelled, since a backend that is stuck sending rows does not notice a cancel. One
    that waits for a lock itself gets no patience: the server might end the deadlock by failing the application.
    """
    ended: set[int] = set()
    over = threading.Event()
    session = Reconnecting(connect)
    session()  # Connect before any reader does, so that no reader goes unguarded for lack of a free connection.

    def watch() -> None:
        since: dict[int, float] = {}
        with closing(session):
            while not over.wait(_POLL_SECONDS):
                with suppress(Error):
                    waits = _blockers(session(), application)
                    since = {pid: since.get(pid, time.monotonic()) for pid in waits}
                    for pid in (pid for pid in since if waits[pid] or time.monotonic() - since[pid] >= patience):
                        log.info("giving way to a session on the %s that waits for a lock", session().side)
                        ended.add(pid)
                        session().run("SELECT pg_terminate_backend($1)", pid)

    threading.Thread(target=watch, name="guard", daemon=True).start()
    try:
        yield ended
    finally:
        over.set()


def _blockers(session: Session, application: str) -> dict[int, bool]:
    """Return the pids of this application that block another session, and whether each is waiting for a lock too."""
    query = """SELECT DISTINCT a.pid, a.wait_event_type IS NOT DISTINCT FROM 'Lock' AS waits
               FROM pg_locks waiting, unnest(pg_blocking_pids(waiting.pid)) blocker, pg_stat_activity a
               WHERE NOT waiting.granted AND a.pid = blocker AND a.application_name = $1"""
    return dict(session.rows(query, application))
