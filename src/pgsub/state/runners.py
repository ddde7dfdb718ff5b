"""The runner's heartbeat in pgsub.runner. Whether a runner is alive is told by its lock, and not by this row."""

import json
from collections.abc import Mapping
from dataclasses import dataclass

from pgsub.pg.sessions import State


@dataclass(frozen=True)
class Heartbeat:
    host: str
    pid: int
    activity: str  # JSON
    silence: float  # the seconds since the runner wrote it


def store_heartbeat(state: State, host: str, pid: int, activity: Mapping[str, object]) -> None:
    query = """INSERT INTO pgsub.runner VALUES ($1, $2, $3, now(), $4) ON CONFLICT (subscription) DO UPDATE
               SET (host, pid, heartbeat, activity) = (excluded.host, excluded.pid, now(), excluded.activity)"""
    state.run(query, host, pid, json.dumps(activity))


def heartbeat(state: State) -> Heartbeat | None:
    query = """SELECT host, pid, activity::text, extract(epoch FROM now() - heartbeat)::float8 AS silence
               FROM pgsub.runner WHERE subscription = $1"""
    return next(iter(state.records(Heartbeat, query)), None)
