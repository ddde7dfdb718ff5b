"""Waits until the target shows everything that the source had committed when the wait began."""

import logging
import math
import time
from collections.abc import Callable
from contextlib import closing
from datetime import datetime

from pgsub.apply import timeline
from pgsub.core.errors import Blocked, Refused, Transient
from pgsub.core.findings import raise_blockers
from pgsub.core.lsn import Lsn
from pgsub.core.phases import PAUSED, Phase
from pgsub.core.polling import attempts, poll
from pgsub.pg.narration import narrating
from pgsub.pg.sessions import Endpoints, Reconnecting, Session
from pgsub.schema import gate
from pgsub.source import server, slots
from pgsub.state import followed, locks, overview, problems, requests, step_queue, store
from pgsub.state.store import Subscription
from pgsub.subscription import drift

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.02
_TELL_SECONDS = 30.0
_DRAIN_LOOK_SECONDS = 0.25
_COMPARE_SECONDS = 0.2
_FOLLOW_SECONDS = 2.0  # after this long, the runner is asked again to follow a change
_UNFOLLOWED = "a schema change has not been followed yet"
_RESTART_SECONDS = 5.0  # how long an error of a runner that is gone is not held against its successor
_START_SECONDS = 10.0  # a runner that is starting or reconnecting may take this long to get its lock


def require_runner(target: Session, subscription: Subscription, why: str) -> None:
    """Raise if no runner is alive. This waits a while, since one may be starting or relaunching its worker."""
    if not poll(lambda: locks.runner(target.state), _START_SECONDS):
        raise _no_runner(subscription, why)


def _no_runner(subscription: Subscription, why: str) -> Blocked:
    return Blocked(f"no runner is alive, and {why}", hint=f"Start one: {subscription.command('run')}")


def catch_up(endpoints: Endpoints, *, compare: bool = False) -> None:
    """Wait as a step of another command: for as long as the runner needs, but fail if the runner is gone."""
    _wait(endpoints, None, _Waiter(endpoints.name, compare=compare, absence=_START_SECONDS))


def drain(source: Session, target: Session, subscription: Subscription, goal: Lsn, between: Callable[[], None]) -> None:
    """Wait on the given connections, since a fenced source may have none to spare. `between` raises to give up.

    A `catch_up` must have ended since `source` was opened. That has checked the source's history, and a connection
    that is still alive proves that no restart or failover has changed it.

    Many databases may drain at once. So all but the position is looked at only now and then, and at the end.
    """
    name = subscription.name
    waiter = _Waiter(name, compare=False)
    waiter.begin(target, subscription, goal)
    waiter.knows_history = True
    while True:
        requests.announce_goal(target.state, goal)
        for _ in attempts(_DRAIN_LOOK_SECONDS):
            between()
            if (store.applied(target.state) or 0) >= goal:
                break
        if not waiter.obstacle(source, target):
            return


def wait(endpoints: Endpoints, timeout: float | None, since: float | None = None) -> Lsn:
    """Returns the position that was waited for. The timeout counts from `since`, on the monotonic clock."""
    waiter = _Waiter(endpoints.name, compare=True, insists=True)
    with narrating(endpoints, lambda: f"waiting: {waiter.reason}"):
        return _wait(endpoints, timeout, waiter, since)


def _wait(endpoints: Endpoints, timeout: float | None, waiter: "_Waiter", since: float | None = None) -> Lsn:
    began = told_at = since or time.monotonic()
    with (
        closing(Reconnecting(lambda: endpoints.source("wait"))) as source,
        closing(Reconnecting(lambda: endpoints.target("wait"))) as target,
    ):
        # Connect before the loop, so that a wrong address is reported at once.
        source()
        target()
        while True:
            try:
                if not (reason := waiter.obstacle(source(), target())):
                    return waiter.goal
            except Transient as error:
                reason = error.message
                waiter.runner_seen = time.monotonic()  # the runner cannot reach that server either
            waiter.reason = reason
            if waiter.is_a_step and time.monotonic() - told_at > _TELL_SECONDS:
                told_at = time.monotonic()
                log.info("%s", endpoints.about(f"waiting for the stream: {reason}"))
            waited = time.monotonic() - began
            if waited >= (math.inf if timeout is None else timeout):
                raise Transient(f"timed out after {timeout:g} s: {reason}")
            time.sleep(min(0.2, _POLL_SECONDS + waited / 100))


class _Waiter:
    def __init__(self, name: str, *, compare: bool, insists: bool = False, absence: float = math.inf) -> None:
        """With `compare`, look for drift too. With `insists`, fail on differences that --follow-ddl has left.

        `absence` is the number of seconds for which there may be no runner.
        """
        self._insists = insists
        self.knows_history = False  # whether the source can have neither restarted nor failed over
        self.reason = "connecting"  # why the last look was not enough
        self._outdated: followed.Outcome | None = None
        self._asked_at = -math.inf
        self._name = name
        self._compare = compare
        self._absence = absence
        self.is_a_step = absence < math.inf  # of a command, whose own lines do not say what it waits for
        self._id: str | None = None
        self.goal = Lsn(0)
        self._since: datetime | None = None
        self._last_request = 0
        self.runner_seen = time.monotonic()

    def begin(self, target: Session, subscription: Subscription, goal: Lsn) -> None:
        self.goal = goal
        self._since = target.value("SELECT clock_timestamp()")
        self._last_request = max((request.number for request in requests.pending(target.state)), default=0)
        self._id = subscription.id

    def obstacle(self, source: Session, target: Session) -> str | None:
        """Return what is still to wait for, or None. Raises Blocked if waiting will not help."""
        subscription = store.find(target.state)
        is_gone = not subscription or subscription.id != self._id or subscription.dropping
        if self._id and is_gone:
            raise Refused(f"subscription {self._name} has been dropped")
        if not subscription:
            return f"the target has no subscription named {self._name}"
        if subscription.cutover is Phase.DONE:
            raise Refused(f"subscription {self._name} has been cut over, and applies nothing more")
        if not self._id:
            server.require_identity(source, subscription.source)
            self.begin(target, subscription, server.now(source))
            requests.notify(target.state, retry=True)
        if reason := self._behind(source, target, subscription):
            requests.notify(target.state)
            return reason
        if not self._compare:
            return None
        follows = subscription.definition.follow_ddl
        outcome = followed.last(target.state)
        has_just_asked = time.monotonic() - self._asked_at < _FOLLOW_SECONDS
        if follows and outcome == self._outdated and has_just_asked:
            return _UNFOLLOWED
        if follows and not (outcome and outcome.holds_for(followed.look(source, target.state))):
            return self._ask_to_follow(target, outcome)
        comparison = drift.compare(source, target, subscription)
        if comparison.unfollowed or comparison.stale:
            return self._ask_to_follow(target, outcome)
        passing = set() if self.is_a_step else comparison.surplus
        raise_blockers([finding for finding in comparison.drift if finding not in passing], Blocked)
        for finding in passing:
            log.warning("%s", finding)
        if new := comparison.new_partitions or (comparison.new_tables if follows else []):
            requests.notify(target.state, retry=True)
            time.sleep(_COMPARE_SECONDS)  # both this and the runner read whole catalogs each time
            return f"the new table {new[0].label} has not been added"
        if outcome and outcome.differences and self._insists:
            if self._since and outcome.began < self._since:  # its cause may have been removed just before this wait
                return self._ask_to_follow(target, outcome)
            raise_blockers(outcome.differences, Blocked)
        return self._behind(source, target, subscription)  # a partition may have been added meanwhile

    def _ask_to_follow(self, target: Session, outdated: followed.Outcome | None) -> str:
        self._outdated = outdated
        self._asked_at = time.monotonic()
        requests.notify(target.state, retry=True)
        return _UNFOLLOWED

    def _behind(self, source: Session, target: Session, subscription: Subscription) -> str | None:
        alive = locks.runner(target.state) is not None
        if alive:
            self.runner_seen = time.monotonic()
        abandoned = time.monotonic() - self.runner_seen > _RESTART_SECONDS
        errors = problems.errors(target.state)
        for error in errors:
            # An older error may have been fixed just before this wait. The runner has been asked to try again.
            is_recent = self._since and error.at >= self._since
            if error.needs_person and (abandoned or is_recent):
                raise Blocked(error.message, error.detail, error.hint)
        if not alive:
            main = slots.read(source, subscription.slot).get(subscription.slot)
            applied = store.applied(target.state)
            if abandoned and applied and (fault := slots.fault(subscription.slot, main, applied)):
                raise Refused(fault.message, fault.detail, drift.replace_slot(subscription))
            if time.monotonic() - self.runner_seen > self._absence:
                raise _no_runner(subscription, "the target is behind")
        if errors:
            return errors[0].message
        mismatch = None if self.knows_history else timeline.mismatch(source, target)
        reason = mismatch.message if mismatch else self._unfinished(source, target, subscription)
        return reason if alive or not reason else "no runner is alive"

    def _unfinished(self, source: Session, target: Session, subscription: Subscription) -> str | None:
        if subscription.carrying:
            return _UNFOLLOWED
        if any(r.number <= self._last_request or r.kind is requests.Kind.ADD for r in requests.pending(target.state)):
            return "a request has not been served"
        if table := overview.first_unready_table(target.state):
            return f"{table} is not ready"
        if count := step_queue.outstanding(target.state):
            return f"indexes, constraints and triggers still to create: {count}"
        applied = store.applied(target.state)
        if applied is not None and applied >= self.goal:
            may_open = not subscription.follows and subscription.cutover not in PAUSED
            is_opening = may_open and gate.awaits_opening(source, target)
            return "a table has not got the source's privileges and policies yet" if is_opening else None
        return f"the target is at {applied}, before {self.goal}"
