"""Lets another process pause the apply worker between two transactions, and advance it to a chosen position.

A pause is a row in pgsub.hold, which the worker reads between batches. The worker deletes a row that has expired, or
whose backend is gone, so a requester that crashes cannot stop the stream for good.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from pgsub.core.errors import Error, Transient
from pgsub.core.failpoints import Failpoint
from pgsub.core.lsn import FOREVER, Lsn
from pgsub.core.phases import Phase
from pgsub.core.polling import poll
from pgsub.pg.sessions import State
from pgsub.state import locks, requests, store

_MINE = "WHERE subscription = $1 AND pid = pg_catalog.pg_backend_pid()"
_REMINDER_SECONDS = 0.2


class PauseEnded(Transient):
    def __init__(self, message: str = "the hold on the apply worker has run out", *more: Any, **named: Any) -> None:
        super().__init__(message, *more, **named)


def pause_lsn(state: State, position: Lsn) -> tuple[Lsn, Phase | None]:
    """Tell the apply worker how far it may go, and the cutover's phase. It asks between batches.

    A pause ends only when its row is deleted, so a requester that has locked the row can rely on it.
    """
    row = state.rows(
        """WITH ended AS (
               DELETE FROM pgsub.hold WHERE (subscription, pid) IN (
                   SELECT subscription, pid FROM pgsub.hold WHERE subscription = $1 AND (expires < now() OR NOT EXISTS (
                       SELECT FROM pg_catalog.pg_stat_get_activity(pid))) FOR UPDATE SKIP LOCKED) RETURNING pid),
           seen AS (UPDATE pgsub.hold SET held = true WHERE subscription = $1 AND NOT held AND pid NOT IN (TABLE ended))
           SELECT cutover, (SELECT coalesce(until, $2) FROM pgsub.hold
                            WHERE subscription = $1 AND pid NOT IN (TABLE ended) ORDER BY 1 LIMIT 1) AS until
           FROM pgsub.subscription WHERE name = $1""",
        position,
    )[0]
    phase = Phase(row.cutover) if row.cutover else None
    if phase and phase.closed:
        return position, phase
    return row.until or FOREVER, phase


class ApplyPause:
    def __init__(self, state: State) -> None:
        self._state = state

    def advance(self, position: Lsn) -> None:
        """Let the apply worker go on to a position, and wait until it stands there."""
        self._state.run(f"UPDATE pgsub.hold SET until = $2 {_MINE}", position)
        poll(lambda: self.is_seen() and (store.applied(self._state) or 0) >= position)
        if store.applied(self._state) != position:
            raise PauseEnded

    def move(self, position: Lsn, seconds: float) -> None:
        """Let the apply worker go on to a position, and have the pause last for so many seconds from now."""
        query = f"UPDATE pgsub.hold SET until = $2, expires = now() + $3 * interval '1 s' {_MINE}"
        self._state.run(query, position, seconds)
        requests.notify(self._state)

    def pin(self) -> None:
        """Keep the pause from ending before the current transaction does."""
        if not self._state.run(f"SELECT FROM pgsub.hold {_MINE} FOR UPDATE"):
            raise PauseEnded

    def is_seen(self) -> bool:
        """Remind the apply worker of the pause, and return whether it has seen it. A new one looks before it starts."""
        requests.notify(self._state)
        return self._is_held() or locks.runner(self._state) is None

    def await_seen(self) -> None:
        """Each reminder costs the worker a round and a commit, and wakes every database's. So the first gets time."""
        if not self.is_seen() and not poll(self._is_held, _REMINDER_SECONDS):
            poll(self.is_seen)

    def _is_held(self) -> bool:
        held = self._state.value(f"SELECT held FROM pgsub.hold {_MINE} AND expires > now()")
        if held is None:
            raise PauseEnded
        return bool(held)


@contextmanager
def pausing(state: State, seconds: float, *, wakes: bool = True) -> Iterator[ApplyPause]:
    """The apply worker stands at a commit boundary until this ends, its connection does, or the time is over.

    Unless this `wakes` the worker at the end, that notices by itself a moment later.
    """
    state.run(
        """INSERT INTO pgsub.hold VALUES ($1, pg_catalog.pg_backend_pid(), now() + $2 * interval '1 s')
           ON CONFLICT (subscription, pid) DO UPDATE SET expires = excluded.expires, held = false, until = NULL""",
        seconds,
    )
    try:
        pause = ApplyPause(state)
        pause.await_seen()
        Failpoint.APPLY_PAUSED.reach()
        yield pause
    finally:
        with suppress(Error):
            state.session.rollback()
            state.run(f"DELETE FROM pgsub.hold {_MINE}")
            if wakes:
                requests.notify(state)
