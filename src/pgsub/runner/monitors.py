"""The apply worker's threads beside the stream. Each has connections of its own, so none delays a batch.

They keep the heartbeat, listen for commands, compare the catalogs, watch the keys, and run the queued steps that read
whole tables. They never touch the main thread's `Context`. What it must know is posted to its inbox, and read between
batches.
"""

import logging
import math
import os
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import NoReturn

from psycopg import sql

from pgsub.core import units
from pgsub.core.errors import Blocked, Error, Refused, Transient, explain
from pgsub.core.findings import log_summary
from pgsub.core.lsn import Lsn
from pgsub.core.phases import PAUSED, Phase
from pgsub.pg import narration
from pgsub.pg.sessions import Endpoints, Reconnecting, Session
from pgsub.runner import standbys
from pgsub.runner.channel import Abandoned, Channel, Ended
from pgsub.runner.context import Errors
from pgsub.runner.hangs import Hangs
from pgsub.runner.options import RunOptions
from pgsub.schema import gate, roles
from pgsub.source import server
from pgsub.state import (
    dumper,
    locks,
    pauses,
    problems,
    requests,
    runners,
    step_queue,
    store,
    subscriptions,
    unlogged,
    xids,
)
from pgsub.state.problems import CATALOG, STANDSTILL, STREAM, VALIDATION
from pgsub.state.store import Rel, Subscription
from pgsub.subscription import drift, extension_data, keyless, membership, status, summary
from pgsub.subscription.planning import checks, feeds
from pgsub.subscription.progress import Pace, Rates
from pgsub.write import origins

log = logging.getLogger(__name__)

INSPECT_SECONDS = 3.0
STALL_SECONDS = 60.0
_QUIET_SECONDS = 5.0
_KEY_SECONDS = 1.0


@dataclass(frozen=True)
class Notified:
    """A command has sent a NOTIFY. With `retry`, whatever is backing off should be tried at once."""

    retry: bool
    goal: Lsn | None  # The command waits for this position to be stored.


@dataclass(frozen=True)
class Described:
    """The definitions of these source tables that pgsub.rel stores have changed, and must be read again."""

    relids: list[int]


class Unfollowed:
    """The source's catalog has something that the target has not followed."""


@dataclass(frozen=True)
class Stale:
    """A schema change has altered rows without sending them. Each table is given as it was when compared."""

    reasons: list[tuple[Rel, str]]


def review_state(target: Session) -> None:
    """Keep up with what users have changed on the target, and free the origins of workers that have ended."""
    unlogged.record(target.state)
    origins.drop_unused(target)
    with target.atomic():
        dumper.review(target)


class Monitors:
    def __init__(
        self, channel: Channel, endpoints: Endpoints, options: RunOptions, subscription: Subscription, backend: int
    ) -> None:
        """`backend` is the pid that holds the runner's lock."""
        self._channel = channel
        self._endpoints = endpoints
        self._options = options
        self._subscription = subscription
        self._name = subscription.name
        self._backend = backend
        self._errors = Errors()
        self._last_heartbeat = time.monotonic()
        self._inspect = threading.Event()
        self.validate = threading.Event()
        self.turned_at: float | None = None  # when the main loop last went round
        self.activity: Callable[[], dict[int, dict[str, object]]] = dict  # of the tablesync workers, by relid
        self.is_syncing: Callable[[], bool] = bool  # whether any table is not ready
        self._pace = Pace()
        self._rates: Rates | None = None
        self._logged_at = time.monotonic()
        self._phase: Phase | None = None
        self._began = time.monotonic()
        self._quiet_until = 0.0
        self._stored_rate = math.inf
        self._brake = standbys.Brake()
        self._taken = (time.monotonic(), options.throttle.taken)  # at the last look at the standbys
        options.throttle.slow_down(math.inf)  # An earlier worker may have died while it was slowing the copy.
        self._hangs = Hangs(subscription, backend)
        self._target = endpoints.target("monitor")
        self._target.set(synchronous_commit="off")
        self._target.run(sql.SQL("LISTEN {}").format(sql.Identifier(requests.channel(self._name))))
        self._heartbeat()
        works = (self._listen, self._require_heartbeats, self._keep_inspecting, self._watch_keys, self._keep_validating)
        for work in works:
            threading.Thread(target=self._guarded, args=[work], name=work.__name__, daemon=True).start()

    def note_phase(self, phase: Phase | None) -> None:
        """When a cutover's pause begins, leave the servers to it for a moment."""
        if phase is Phase.FENCED and self._phase is not phase:
            self._quiet_until = time.monotonic() + _QUIET_SECONDS
        elif phase is None:
            self._quiet_until = 0.0
        self._phase = phase

    @property
    def _is_quiet(self) -> bool:
        """An error whose cause is gone must still be cleared, since the cutover waits for that."""
        return time.monotonic() < self._quiet_until and not self._errors.any_stored

    def _guarded(self, work: Callable[[], None]) -> None:
        try:
            work()
        except Exception as error:
            self.end_worker(explain(error))

    def end_worker(self, error: Error) -> NoReturn:
        """End the process from any thread, since the main one may be waiting for something that will never come.

        Its successors may fail alike. So the error is stored, or commands would wait for them for ever.
        """
        if self._options.loop and isinstance(error, Blocked) and not isinstance(error, Refused):
            with suppress(Error), self._endpoints.target("monitor") as target:
                target.set(lock_timeout="2s")
                problems.record_error(target.state, STREAM, error, self._began)
        self._channel.send(Ended(error))
        os._exit(1)

    def _heartbeat(self) -> None:
        if locks.runner(self._target.state) != self._backend:
            raise Transient("the apply worker's connection to the target has been ended")
        activity = self.activity()
        published: dict[str, object] = {str(relid): facts for relid, facts in activity.items()}
        if self._rates:
            published[status.RATES] = asdict(self._rates)
        if self._brake.standby:
            published[status.STANDBY] = self._brake.standby
        runners.store_heartbeat(self._target.state, socket.gethostname(), os.getppid(), published)
        self._last_heartbeat = time.monotonic()
        if self._phase in PAUSED and pauses.is_abandoned(self._target.state):
            self._channel.send(Abandoned())
        if self._is_quiet:
            return
        if (rate := subscriptions.max_rate(self._target.state)) != self._stored_rate:
            self._stored_rate = rate
            self._options.throttle.limit(rate)
            log.info("the copy is %s", units.limit(rate))
        self._mind_standbys()
        if hang := self._hangs.find(self._target, self.turned_at, activity):
            self._errors.record(self._target, [STANDSTILL], hang, self._last_heartbeat)
        else:
            self._errors.clear(self._target, STANDSTILL)

    def _mind_standbys(self) -> None:
        throttle = self._options.throttle
        now = time.monotonic()
        looked_at, taken = self._taken
        if now - looked_at < standbys.STEP_SECONDS:
            return
        self._taken = (now, throttle.taken)
        was_slowing = self._brake.standby
        lags = standbys.lags(self._target) if self.is_syncing() else {}
        self._brake.look(now, lags, (throttle.taken - taken) / (now - looked_at))
        if was_slowing or self._brake.standby:  # Otherwise another database's worker may be slowing it.
            throttle.slow_down(self._brake.ceiling)

    def _listen(self) -> None:
        source = Reconnecting(lambda: self._endpoints.source("monitor"))
        interval = 0.3 if self._options.reports else 1
        while True:
            with self._target.errors():
                seconds = max(0.001, self._last_heartbeat + interval - time.monotonic())
                payloads = [notice.payload for notice in self._target.conn.notifies(timeout=seconds, stop_after=1)]
            if payloads:
                self._channel.post(Notified(requests.RETRY in payloads, requests.goal_among(payloads)))
            if requests.RETRY in payloads:
                self._inspect.set()
                self.validate.set()
            if time.monotonic() - self._last_heartbeat >= interval:
                self._heartbeat()
                if self._options.reports:
                    self._channel.send(status.read(source, self._target, self._subscription, compare=False))
                else:
                    self._log_progress(source)

    def _require_heartbeats(self) -> None:
        """Raise once heartbeats have stopped. A connection through a stalled proxy never fails by itself."""
        while time.monotonic() - self._last_heartbeat < STALL_SECONDS:
            time.sleep(1)
        raise Transient(f"the target has not answered for {STALL_SECONDS:.0f} s")

    def _keep_inspecting(self) -> None:
        source = Reconnecting(lambda: self._endpoints.source("monitor"))
        target = Reconnecting(lambda: self._endpoints.target("monitor"))
        pause = INSPECT_SECONDS
        known = set[str]()
        while True:
            if not self._inspect.wait(pause) and self._is_quiet:
                continue
            self._inspect.clear()
            began = time.monotonic()
            try:
                if blockers := list(checks.synchronous_standby(self._endpoints, source())):
                    self.end_worker(Refused(blockers[0].message, hint=blockers[0].fix))
                self._measure(source, target())
                known = self._compare(source, target, known)
                self._errors.clear(target(), CATALOG)
            except Transient as error:
                log.debug("cannot compare the catalogs: %s", error.message)
            except Blocked as error:
                self._record(target, CATALOG, error, began)
            pause = max(INSPECT_SECONDS, 20 * (time.monotonic() - began))  # a twentieth of the time at most

    def _watch_keys(self) -> None:
        """This has a thread of its own, since the application's writes fail for as long as it takes."""
        source = Reconnecting(lambda: self._endpoints.source("monitor"))
        earlier = set[int]()
        pause = _KEY_SECONDS
        while self._subscription.own_publication:
            time.sleep(pause)
            if self._phase in PAUSED:  # the fence refuses those writes anyway
                continue
            try:
                began = time.monotonic()
                tables = keyless.find(source(), self._subscription)
                pause = min(5.0, max(_KEY_SECONDS, 20 * (time.monotonic() - began)))
                # A migration that replaces a key in two quick steps is not worth a new copy.
                for table in (table for table in tables if table.relid in earlier):
                    keyless.mend(self._endpoints, source(), self._subscription, table, self._options.set_identity)
                earlier = {table.relid for table in tables}
            except Error as error:
                log.debug("cannot watch the replica identities: %s", error.message)  # the comparison reports those

    def _measure(self, source: Reconnecting, target: Session) -> None:
        now = status.read(source, target, self._subscription, compare=False)
        if now.lag_bytes is not None:
            self._rates = self._pace.add(status.sample(now, time.monotonic()))

    def _log_progress(self, source: Reconnecting) -> None:
        """Log the progress of the copy now and then, for a run that has no terminal to show it on."""
        if time.monotonic() - self._logged_at >= narration.QUIET_SECONDS:
            self._logged_at = time.monotonic()
            if self.is_syncing():
                now = status.read(source, self._target, self._subscription, compare=False)
                log.info("%s", "; ".join([*summary.headline(now), *summary.waits(now)]))

    def _compare(self, source: Reconnecting, target: Reconnecting, known: set[str]) -> set[str]:
        """Compare the catalogs, and act on any drift. `known` and the result are the messages logged so far."""
        subscription = store.require(target().state)
        if subscription.cutover:
            return known  # a cutover makes its own comparison, and no table may be added while it runs
        review_state(target())
        server.require_identity(source(), subscription.source)
        if subscription.definition.brings_roles:
            for finding in roles.bring(source(), [target()]):
                log.debug("%s", finding)  # verify and cutover report what stays different
        found = drift.compare(source(), target(), subscription)
        if store.require(target().state).publications != subscription.publications:
            return known  # `refresh` has changed them, so the tables were compared with the wrong ones
        for circle in feeds.circles(source(), target(), subscription, found.rels.values()):
            self.end_worker(Refused(circle.message, hint=circle.fix))
        log_summary([each for each in found.drift if each.message not in known and not found.stale])
        if found.accepted:
            store.store_table_definitions(target().state, found.accepted)
            self._channel.post(Described([rel.relid for rel in found.accepted]))
        if any(rel.created for rel in found.rels.values()):
            extension_data.bring_needed(source(), target())
        if found.horizon:
            xids.store_horizon(target().state, found.horizon)
        if subscription.follows:
            self._prompt_following(subscription, found, has_reported=bool(known))
        else:
            self._do_what_needs_no_person(source(), target(), subscription, found)
        return {finding.message for finding in found.drift}

    def _prompt_following(self, subscription: Subscription, found: drift.Drift, *, has_reported: bool) -> None:
        if found.unfollowed or subscription.awaits_triggers:
            self._channel.post(Unfollowed())
        if found.stale or (has_reported and not found.unfollowed):  # an earlier report may no longer hold
            self._channel.post(Stale([(found.rels[relid], reason) for relid, reason in found.stale.items()]))

    def _do_what_needs_no_person(
        self, source: Session, target: Session, subscription: Subscription, found: drift.Drift
    ) -> None:
        if found.selected.whole:  # Otherwise its schemas may serve others on the target.
            gate.close_schemas(source, target, found.rels.values())
        if found.stale:
            self._channel.post(Stale([]))
        elif tables := found.new_partitions:
            set_identity = self._options.set_identity
            try:
                membership.add(self._endpoints, source, target, subscription, found.selected, tables, set_identity)
            except Blocked as error:
                raise error.within("cannot add a new partition") from None

    def _keep_validating(self) -> None:
        """Validate foreign keys and build indexes concurrently. Both read whole tables, but let the stream go on."""
        target = Reconnecting(lambda: self._endpoints.target("validate"))
        pause = None
        while True:
            self.validate.wait(pause)
            self.validate.clear()
            began = time.monotonic()
            pause = None
            try:
                step_queue.run_in_background(target().state)
                self._errors.clear(target(), VALIDATION)
            except Transient:
                pause = 0.5  # a schema change has interrupted it, or the target is away
            except Error as error:
                pause = max(5.0, 10 * (time.monotonic() - began))
                self._record(target, VALIDATION, error, began)
            target.close()
            self._channel.wake.set()

    def _record(self, target: Reconnecting, key: int, error: Error, began: float) -> None:
        self._errors.record(target(), [key], error, began)
        if not self._options.loop:
            self.end_worker(error)
