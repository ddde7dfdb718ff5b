"""Requests: how a command on any machine reaches the runner. A row is deleted once it has been served."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum, auto
from typing import Any

from pgsub.db import Session
from pgsub.protocol.lsn import Lsn

RETRY = "retry"


class Kind(StrEnum):
    ADD = auto()
    REMOVE = auto()
    RESYNC = auto()


@dataclass(frozen=True)
class Request:
    number: int
    kind: Kind
    body: dict[str, Any]


def submit(target: Session, name: str, kind: Kind, **body: object) -> int:
    query = "INSERT INTO pgsub.request (subscription, kind, body) VALUES ($1, $2, $3) RETURNING number"
    number = int(target.value(query, name, str(kind), json.dumps(body)))
    notify(target, name)
    return number


def notify(target: Session, name: str, *, retry: bool = False) -> None:
    """Have the runner look for requests and store its position. With `retry`, it cuts every back-off short too."""
    _send(target, name, RETRY if retry else "")


def announce_goal(target: Session, name: str, goal: Lsn) -> None:
    """The same, and have it store its position again as soon as that reaches a goal."""
    _send(target, name, f"{goal:d}")


def goal_among(payloads: Iterable[str]) -> Lsn | None:
    return max((Lsn(int(each)) for each in payloads if each.isdecimal() and len(each) <= 20), default=None)


def _send(target: Session, name: str, payload: str) -> None:
    target.run("SELECT pg_catalog.pg_notify($1, $2)", channel(name), payload)


def channel(name: str) -> str:
    return f"pgsub_{name}"


def pending(target: Session, name: str) -> list[Request]:
    rows = target.rows("SELECT number, kind, body::text FROM pgsub.request WHERE subscription = $1 ORDER BY 1", name)
    return [Request(number, Kind(kind), json.loads(body)) for number, kind, body in rows]


def delete(target: Session, name: str, number: int) -> None:
    target.run("DELETE FROM pgsub.request WHERE subscription = $1 AND number = $2", name, number)
