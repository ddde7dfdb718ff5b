"""Keeps a long step from being silent: logs that it goes on, and who holds the lock that it may be waiting for."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from pgsub.core.errors import Error
from pgsub.core.units import duration
from pgsub.pg.sessions import Endpoints

log = logging.getLogger(__name__)

QUIET_SECONDS = 8.0

# What a holder is doing is left out, since its query may hold a row's values.
_HOLDERS = """
    SELECT DISTINCT CASE holder WHEN 0 THEN 'a prepared transaction' ELSE concat(
        'pid ', holder, ' (user ', h.usename, ', application ' || nullif(h.application_name, ''), ')') END AS holder
    FROM pg_stat_activity own CROSS JOIN unnest(pg_blocking_pids(own.pid)) holder
    LEFT JOIN pg_stat_activity h ON h.pid = holder
    WHERE own.datname = current_database() AND strpos(own.application_name, $1) = 1 AND own.wait_event_type = 'Lock'
    ORDER BY 1 LIMIT 3"""


class _LastLine(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.INFO)
        self.at = time.monotonic()

    def emit(self, record: logging.LogRecord) -> None:
        self.at = time.monotonic()


@contextmanager
def narrating(endpoints: Endpoints, doing: str | Callable[[], str], *, with_target: bool = True) -> Iterator[None]:
    """Its thread has ended afterwards, so the caller may fork."""
    began = time.monotonic()
    last_line = _LastLine()
    is_over = threading.Event()

    def narrate() -> None:
        while not is_over.wait(0.5):
            if time.monotonic() - last_line.at >= QUIET_SECONDS:
                what = doing if isinstance(doing, str) else doing()
                waits = "".join(f", behind a lock of {holder}" for holder in _lock_holders(endpoints, with_target))
                last_line.at = time.monotonic()
                log.info("still %s, after %s%s", what, duration(time.monotonic() - began), waits)

    logger = logging.getLogger("pgsub")
    thread = threading.Thread(target=narrate, name="narration", daemon=True)
    logger.addHandler(last_line)
    thread.start()
    try:
        yield
    finally:
        is_over.set()
        thread.join(1)  # it may be connecting to a server that does not answer
        logger.removeHandler(last_line)


def _lock_holders(endpoints: Endpoints, with_target: bool) -> Iterator[str]:
    for connect in (endpoints.source, endpoints.target) if with_target else (endpoints.source,):
        with suppress(Error), connect("narration", connect_timeout="2") as session:
            yield from (f"{each} on the {session.side}" for each in session.column(_HOLDERS, endpoints.application("")))
