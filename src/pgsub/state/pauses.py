"""pgsub.pause: the record of a cutover's pause, by which any process can end it.

The process that holds the cutover's lock is in charge until the pause is overdue. One that is suspended or cut off
keeps that lock, so the record names its backends, and whoever finds the pause overdue ends them.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from enum import StrEnum, auto
from typing import Any

from psycopg import sql

from pgsub.core.phases import PAUSED
from pgsub.pg.sessions import State

_IS_PAUSED = "(SELECT cutover FROM pgsub.subscription WHERE name = $1) = ANY ($2)"


class SwitchedBy(StrEnum):
    PGBOUNCER = auto()
    COMMAND = auto()


@dataclass(frozen=True)
class StoredPause:
    seconds: float  # how long it has lasted, so far or in all
    ended: datetime | None
    max_seconds: float
    switched_by: str | None
    remainder: dict[str, Any]
    has_switched: bool

    @property
    def awaits_switch(self) -> bool:
        return bool(self.switched_by) and not self.has_switched


def begin(state: State, max_seconds: float, switched_by: SwitchedBy | None, remainder: dict[str, Any]) -> None:
    """Replace any earlier record. `take_charge` must follow in the same transaction."""
    forget(state)
    query = "INSERT INTO pgsub.pause VALUES ($1, now(), NULL, $2, '{}', now(), $3, $4)"
    state.run(query, max_seconds, switched_by and str(switched_by), json.dumps(remainder))


def take_charge(state: State, backends: Sequence[int], seconds: float) -> None:
    query = """UPDATE pgsub.pause SET backends = $2::int[], overdue_at = clock_timestamp() + $3 * interval '1 s'
               WHERE subscription = $1"""
    state.run(query, list(backends), seconds)


def ending(name: str) -> sql.Composable:
    """Compose the statement that notes the end of the pause."""
    return sql.SQL("UPDATE pgsub.pause SET ended = pg_catalog.clock_timestamp() WHERE subscription = {}").format(name)


def note_switched(state: State) -> None:
    state.run("UPDATE pgsub.pause SET has_switched = true WHERE subscription = $1")


def read(state: State) -> StoredPause | None:
    query = """SELECT extract(epoch FROM coalesce(ended, now()) - began)::float8 AS seconds,
                      ended, max_seconds, switched_by, remainder::text, has_switched
               FROM pgsub.pause WHERE subscription = $1"""
    for row in state.rows(query):
        return StoredPause(**row._asdict() | {"remainder": json.loads(row.remainder)})
    return None


def backends(state: State) -> list[int]:
    query = f"SELECT unnest(backends) FROM pgsub.pause WHERE subscription = $1 AND {_IS_PAUSED}"
    return state.column(query, list(map(str, PAUSED)))


def overdue_backends(state: State) -> list[int]:
    query = f"SELECT unnest(backends) FROM pgsub.pause WHERE subscription = $1 AND overdue_at < now() AND {_IS_PAUSED}"
    return state.column(query, list(map(str, PAUSED)))


def is_abandoned(state: State) -> bool:
    """Whether a cutover stands in its pause, and the process in charge of it is gone or overdue."""
    query = f"""SELECT true FROM pgsub.pause WHERE subscription = $1 AND {_IS_PAUSED}
                AND (overdue_at < now() OR NOT EXISTS (SELECT FROM pg_stat_get_activity(backends[1])))"""
    return bool(state.value(query, list(map(str, PAUSED))))


def forget(state: State) -> None:
    state.run("DELETE FROM pgsub.pause WHERE subscription = $1")
