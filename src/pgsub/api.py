"""The library: what each command does, as typed calls."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from typing import Literal

from pgsub.apply.policy import OnConflict, OnMissing, Policy
from pgsub.control import conflicts, dropping, status, tables, waiting
from pgsub.control.conflicts import Decision
from pgsub.control.dropping import Dropped
from pgsub.control.status import Problem, Runner, SlotStatus, Status, TableStatus
from pgsub.control.tables import TableChanges
from pgsub.db import Endpoints, Reconnecting, Session
from pgsub.errors import Blocked, Error, Refused, Transient, Usage
from pgsub.protocol.lsn import Lsn
from pgsub.source import server
from pgsub.source.selection import Definition
from pgsub.target import layout, store
from pgsub.target.troubles import Resolution
from pgsub.workers.options import DEFAULT_JOBS, Options

__all__ = [
    "Blocked",
    "Decision",
    "Dropped",
    "Error",
    "Problem",
    "Runner",
    "SlotStatus",
    "Status",
    "Subscriber",
    "TableChanges",
    "TableStatus",
    "Transient",
    "Usage",
]

MOST_JOBS = 64


class Subscriber:
    """One subscription between two databases, given as libpq connection strings. It holds no connection itself."""

    def __init__(self, source: str, target: str, name: str = "default") -> None:
        self._endpoints = Endpoints(source, target, name)

    def run(
        self,
        *,
        tables: Sequence[str] = (),
        schemas: Sequence[str] = (),
        exclude_tables: Sequence[str] = (),
        publications: Sequence[str] = (),
        copy_data: bool = True,
        jobs: int = DEFAULT_JOBS,
        loop: bool = True,
        on_conflict: Literal["stop", "source", "target"] | OnConflict = "stop",
        on_missing: Literal["stop", "skip", "insert"] | OnMissing = "stop",
        set_replica_identity: bool = False,
        endpos: str | None = None,
        stop: threading.Event | None = None,
        on_status: Callable[[Status], None] | None = None,
    ) -> None:
        """Create the subscription or resume it, and stream until `stop` is set or `endpos` is reached.

        The workers are forked from the calling process. `on_status` is called a few times a second.
        """
        if not 1 <= jobs <= MOST_JOBS:
            raise Usage(f"--jobs must be from 1 to {MOST_JOBS}")
        options = Options(
            Definition(tuple(tables), tuple(schemas), tuple(exclude_tables), tuple(publications), not copy_data),
            Policy(OnConflict(on_conflict), OnMissing(on_missing)),
            jobs,
            loop,
            set_replica_identity,
            None if endpos is None else "now" if endpos.lower() == "now" else Lsn.parse(endpos),
        )
        from pgsub.workers.launcher import Launcher  # the other commands start sooner without the workers

        Launcher(self._endpoints, options, on_status).run(stop or threading.Event())

    def wait(self, timeout: float | None = None) -> str:
        """Wait until every table is ready and the target shows all that is committed now. Returns that position."""
        if timeout is not None and not timeout >= 0:
            raise Usage("--timeout must be zero or more seconds")
        return str(waiting.wait(self._endpoints, timeout))

    def status(self) -> Status:
        with self._endpoints.target("status") as target, closing(Reconnecting(self._source)) as source:
            return status.read(source, target, store.require(target, self._endpoints.name))

    def add(self, *patterns: str, set_replica_identity: bool = False) -> TableChanges:
        with self._connected() as connected:
            return tables.add(self._endpoints, *connected, patterns, set_replica_identity)

    def remove(self, *patterns: str) -> TableChanges:
        """Stop replicating tables. The target keeps them and their rows."""
        with self._connected() as connected:
            return tables.remove(*connected, patterns)

    def resync(self, *patterns: str) -> TableChanges:
        """Replace the target's rows of these tables with a new copy."""
        with self._connected() as connected:
            return tables.resync(*connected, patterns)

    def refresh(self, *, set_replica_identity: bool = False) -> TableChanges:
        """Evaluate the subscription's patterns or publications again."""
        with self._connected() as connected:
            return tables.refresh(self._endpoints, *connected, set_replica_identity)

    def resolve(self, use: Literal["source", "target"]) -> Decision:
        """Settle every duplicate and missing row of the transaction that blocks the stream."""
        if use not in ("source", "target"):
            raise Usage("--use must be source or target")
        with self._connected() as (_, target, subscription):
            return conflicts.resolve(target, subscription, Resolution(use))

    def skip(self, lsn: str) -> Decision:
        """Drop the transaction that blocks the stream. Its changes are kept in `pgsub.skipped`."""
        position = Lsn.parse(lsn)
        with self._connected() as (_, target, subscription):
            return conflicts.skip(target, subscription, position)

    def drop(self, *, target_only: bool = False) -> Dropped | None:
        """Returns None if the target has no subscription at all. `target_only` is for a source that is gone."""
        with self._endpoints.target("drop") as target, closing(Reconnecting(self._source)) as source:
            if not layout.version(target) or not target.value("SELECT count(*) FROM pgsub.subscription"):
                return None
            subscription = store.require(target, self._endpoints.name)
            return dropping.drop(None if target_only else source(), target, subscription)

    def _source(self) -> Session:
        return self._endpoints.source("command")

    @contextmanager
    def _connected(self) -> Iterator[tuple[Session, Session, store.Subscription]]:
        with self._source() as source, self._endpoints.target("command") as target:
            subscription = store.require(target, self._endpoints.name)
            if subscription.dropping:
                raise Refused("the subscription is half dropped", hint=f"Finish that: {subscription.command('drop')}")
            server.require_identity(source, subscription.source)
            yield source, target, subscription
