"""Requests: how a command on any machine reaches the runner. A row is deleted once it has been served."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum, auto
from typing import Any

from pgsub.core.lsn import Lsn
from pgsub.pg.sessions import State

RETRY = "retry"


class Kind(StrEnum):
    ADD = auto()
    REMOVE = auto()
    RESYNC = auto()
    PUBLICATIONS = auto()


@dataclass(frozen=True)
class Request:
    number: int
    kind: Kind
    body: dict[str, Any]


def submit(state: State, kind: Kind, **body: object) -> int:
    query = "INSERT INTO pgsub.request (subscription, kind, body) VALUES ($1, $2, $3) RETURNING number"
    number = int(state.value(query, str(kind), json.dumps(body)))
    notify(state)
    return number


def notify(state: State, *, retry: bool = False) -> None:
    """Have the runner look for requests and store its position. With `retry`, it cuts every back-off short too."""
    _send(state, RETRY if retry else "")


def announce_goal(state: State, goal: Lsn) -> None:
    """The same, and have it store its position again as soon as that reaches a goal."""
    _send(state, f"{goal:d}")


def goal_among(payloads: Iterable[str]) -> Lsn | None:
    return max((Lsn(int(each)) for each in payloads if each.isdecimal() and len(each) <= 20), default=None)


def _send(state: State, payload: str) -> None:
    state.session.run("SELECT pg_catalog.pg_notify($1, $2)", channel(state.name), payload)


def channel(name: str) -> str:
    return f"pgsub_{name}"


def pending(state: State) -> list[Request]:
    rows = state.rows("SELECT number, kind, body::text FROM pgsub.request WHERE subscription = $1 ORDER BY 1")
    return [Request(number, Kind(kind), json.loads(body)) for number, kind, body in rows]


def delete(state: State, number: int) -> None:
    state.run("DELETE FROM pgsub.request WHERE subscription = $1 AND number = $2", number)
