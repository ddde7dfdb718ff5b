"""The databases that a command is about: one, or all those of a server.

A command works on a list of databases either way. The two classes differ in how they find that list, and in what the
server adds to a report.
"""

import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from pgsub.core.errors import Error, Transient, Usage
from pgsub.core.lsn import Lsn
from pgsub.core.phases import PAUSED
from pgsub.move import check, dropping
from pgsub.move.check import Check, CheckRequest
from pgsub.move.cutover import recovery
from pgsub.move.reverse import next_attempt
from pgsub.move.servers import checks as server_checks
from pgsub.move.servers import reports
from pgsub.move.servers.members import AT_ONCE, Server
from pgsub.move.side_by_side import side_by_side
from pgsub.move.verify import Verification
from pgsub.pg.narration import narrating
from pgsub.pg.sessions import Endpoints
from pgsub.source.selection import Definition
from pgsub.state import store
from pgsub.state.store import Subscription
from pgsub.subscription import waiting
from pgsub.subscription.dropping import Dropped
from pgsub.subscription.merging import merged
from pgsub.subscription.starts import reservation
from pgsub.subscription.starts.reservation import Reserved
from pgsub.subscription.status import Status, without_target

OnProgress = Callable[[float], None]
Verify = Callable[[Endpoints, OnProgress], Verification]


class Databases:
    """One database. `AllDatabases` overrides what differs for a server."""

    flag = ""  # what a command needs to be about the same databases

    def __init__(self, endpoints: Endpoints) -> None:
        self.endpoints = endpoints

    def subscriptions(self) -> dict[str, Subscription]:
        """Those that exist, by their `Endpoints.database`."""
        with self.endpoints.target("command") as target:
            return {"": found} if (found := store.find(target.state)) else {}

    def subscribed(self) -> list[Endpoints]:
        return [self.endpoints]

    def once_subscribed(self, timeout: float | None = None) -> list[Endpoints]:
        return [self.endpoints]

    def on_the_source(self) -> list[Endpoints]:
        """The databases as far as the source alone can tell."""
        return [self.endpoints]

    def the_only_one(self) -> Endpoints:
        return self.endpoints

    def reserved(self) -> list[Endpoints]:
        def has_reservation(endpoints: Endpoints) -> bool:
            with endpoints.source("command") as source:
                return reservation.find(source, endpoints.name) is not None

        return list(filter(has_reservation, self.on_the_source()))

    def check(self, definition: Definition, request: CheckRequest, jobs: int) -> Check:
        with self.endpoints.source("command") as source, self.endpoints.target("check") as target:
            return check.check(self.endpoints, source, target, definition, request)

    def reserve(self, definition: Definition, set_identity: bool, failover: bool) -> Reserved:
        return reservation.make(self.endpoints, definition, set_identity, failover)

    def activate_next_attempt(self) -> None:
        next_attempt.activate_all([self.endpoints])

    def recover(self) -> None:
        recovery.take_over(self.subscribed())

    def wait(self, timeout: float | None) -> Lsn:
        return waiting.wait(self.endpoints, timeout)

    def status(self) -> Status:
        return reports.status_of(self.endpoints)

    def _merged(self, statuses: dict[str, Status]) -> Status:
        return statuses[""]

    def status_of_reservations(self, reserved: list[Endpoints]) -> Status:
        found = {}
        for endpoints in reserved:
            with endpoints.source("status") as source:
                found[endpoints.database] = reservation.status(source, endpoints.name) or Status(endpoints.name)
        return self._merged(found)

    def with_pause(self, error: Error) -> Error:
        """If the target is away, add to that error whether the source's writes are paused."""
        if isinstance(error, Transient):
            with suppress(Error):
                for endpoints in self.on_the_source()[:1]:
                    with endpoints.source("status") as source:
                        return without_target(error, source, endpoints.name, endpoints.tenants)
        return error

    def verify(self, verify: Verify, progress: OnProgress) -> Verification:
        return verify(self.endpoints, progress)

    def drop(self, target_only: bool, lift_fence: bool) -> Dropped | None:
        if not (target_only or lift_fence) and any(each.cutover in PAUSED for each in self.subscriptions().values()):
            self.recover()
        return self._drop(target_only, lift_fence)

    def _drop(self, target_only: bool, lift_fence: bool) -> Dropped | None:
        return dropping.drop(self.endpoints, target_only, lift_fence)


class AllDatabases(Databases):
    flag = " --all-databases"

    def __init__(self, server: Server) -> None:
        super().__init__(server.endpoints)
        self._server = server

    def subscriptions(self) -> dict[str, Subscription]:
        return self._server.members()

    def subscribed(self) -> list[Endpoints]:
        members = self._server.require_members()
        self._server.store_exclusions(members)
        return self._server.of(list(members))

    def once_subscribed(self, timeout: float | None = None) -> list[Endpoints]:
        return self._server.of(list(self._server.await_members(timeout)))

    def on_the_source(self) -> list[Endpoints]:
        return self._server.of(self._server.wanted({}))

    def the_only_one(self) -> Endpoints:
        raise Usage("this is about one database's tables", hint="Connect to that one, without --all-databases.")

    def check(self, definition: Definition, request: CheckRequest, jobs: int) -> Check:
        return server_checks.check_all(self._server, definition, request, jobs)

    def reserve(self, definition: Definition, set_identity: bool, failover: bool) -> Reserved:
        return reports.reserve_all(self._server, definition, set_identity, failover)

    def activate_next_attempt(self) -> None:
        next_attempt.activate_all(self._server.of(list(self.subscriptions())))

    def wait(self, timeout: float | None) -> Lsn:
        began = time.monotonic()
        with narrating(self.endpoints, "waiting for the databases' subscriptions"):
            databases = self.once_subscribed(timeout)
        waits = [(each, partial(waiting.wait, each, timeout, since=began)) for each in databases]
        return min(side_by_side(waits, AT_ONCE), default=Lsn(0))

    def status(self) -> Status:
        return reports.status_of_all(self._server)

    def _merged(self, statuses: dict[str, Status]) -> Status:
        return merged(self.endpoints.name, statuses)

    def verify(self, verify: Verify, progress: OnProgress) -> Verification:
        return reports.verify_all(self._server, verify, progress)

    def _drop(self, target_only: bool, lift_fence: bool) -> Dropped | None:
        return reports.drop_all(self._server, target_only, lift_fence)


def databases_of(endpoints: Endpoints, definition: Definition) -> Databases:
    if definition.all_databases:
        return AllDatabases(Server(endpoints, definition.exclude_databases))
    return Databases(endpoints)
