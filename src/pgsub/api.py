"""The library: what each command does, as typed calls."""

import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext, suppress
from dataclasses import astuple, replace
from functools import partial
from typing import Literal, TypedDict, Unpack

from pgsub.apply.policy import OnConflict, OnMissing, Policy
from pgsub.apply.read_ahead import DEFAULT_READERS
from pgsub.db import Endpoints, Reconnecting, Session
from pgsub.errors import Blocked, Error, Refused, Transient, Usage
from pgsub.findings import Finding, raise_blockers, summarized, warning
from pgsub.migrate import check, cutover, undoing, whole_move
from pgsub.migrate.check import Check
from pgsub.migrate.cutover import DEFAULT_MAX_PAUSE, Cutover, CutoverRun
from pgsub.migrate.verify import TableVerdict, Verification, Verifier
from pgsub.narration import narrating
from pgsub.phases import Phase
from pgsub.protocol.lsn import Lsn
from pgsub.source import fence, server
from pgsub.source.selection import Definition
from pgsub.state import store, subscriptions
from pgsub.state.problems import Resolution
from pgsub.state.store import IN_REVERSE
from pgsub.subscription import dropping, resolving, status, tables, waiting
from pgsub.subscription.dropping import Dropped
from pgsub.subscription.progress import Progress
from pgsub.subscription.resolving import Decision
from pgsub.subscription.status import Problem, Runner, SlotStatus, Status, TableStatus
from pgsub.subscription.tables import TableChanges
from pgsub.workers.options import DEFAULT_JOBS, Options

__all__ = [
    "Blocked",
    "Check",
    "Cutover",
    "Decision",
    "Dropped",
    "Error",
    "Finding",
    "Problem",
    "Progress",
    "Runner",
    "SlotStatus",
    "Status",
    "Subscriber",
    "TableChanges",
    "TableStatus",
    "TableVerdict",
    "Transient",
    "Usage",
    "Verification",
]

log = logging.getLogger(__name__)

MOST_JOBS = 64


class Choice(TypedDict, total=False):
    """The keywords of `check` and `run` that define a subscription."""

    tables: Sequence[str]
    schemas: Sequence[str]
    exclude_tables: Sequence[str]
    publications: Sequence[str]
    no_copy_data: bool
    follow_ddl: bool
    map_schemas: Sequence[str]
    map_tables: Sequence[str]
    skip_objects: Sequence[str]


def _check_jobs(jobs: int) -> None:
    if not 1 <= jobs <= MOST_JOBS:
        raise Usage(f"--jobs must be from 1 to {MOST_JOBS}")


def _check_max_pause(seconds: float) -> None:
    if not 0 < seconds <= 86400:
        raise Usage("--max-pause must be more than zero seconds, and a day at most")


def _parse_endpos(endpos: str | None) -> Lsn | Literal["now"] | None:
    if endpos is None:
        return None
    return "now" if endpos.lower() == "now" else Lsn.parse(endpos)


class Subscriber:
    """One subscription between two databases, given as libpq connection strings. It holds no connection itself."""

    def __init__(self, source: str, target: str, name: str = "default") -> None:
        self._endpoints = Endpoints(source, target, name)

    def check(self, *, set_replica_identity: bool = False, failover: bool = False, **choice: Unpack[Choice]) -> Check:
        """Every blocker and warning that `run` would meet with the same arguments. Changes nothing."""
        with self._narrating("checking"), self._source() as source, self._endpoints.target("check") as target:
            return check.check(self._endpoints, source, target, Definition(**choice), set_replica_identity, failover)

    def run(
        self,
        *,
        jobs: int = DEFAULT_JOBS,
        loop: bool = True,
        on_conflict: Literal["stop", "source", "target"] | OnConflict = "stop",
        on_missing: Literal["stop", "skip", "insert"] | OnMissing = "stop",
        set_replica_identity: bool = False,
        endpos: str | None = None,
        failover: bool = False,
        metrics: str | None = None,
        read_ahead: int = DEFAULT_READERS,
        stop: threading.Event | None = None,
        on_ready: Callable[[], None] | None = None,
        on_status: Callable[[Status], None] | None = None,
        **choice: Unpack[Choice],
    ) -> None:
        """Create the subscription or resume it, and stream until `stop` is set or `endpos` is reached.

        The workers are forked from the calling process. `on_ready` is called once the subscription exists, and
        `on_status` a few times a second.
        """
        _check_jobs(jobs)
        if not 0 <= read_ahead <= MOST_JOBS:
            raise Usage(f"--read-ahead must be from 0 to {MOST_JOBS}")
        try:
            policy = Policy(OnConflict(on_conflict), OnMissing(on_missing))
        except ValueError as error:
            raise Usage(str(error)) from None
        options = Options(
            Definition(**choice),
            policy,
            jobs,
            loop,
            set_replica_identity,
            _parse_endpos(endpos),
            failover,
            metrics,
            read_ahead,
        )
        from pgsub.workers.launcher import Launcher  # the other commands start sooner without the workers

        Launcher(self._endpoints, options, on_status, on_ready or (lambda: None)).run(stop or threading.Event())

    def wait(self, timeout: float | None = None) -> str:
        """Wait until every table is ready and the target shows all that is committed now. Returns that position."""
        if timeout is not None and not timeout >= 0:
            raise Usage("--timeout must be zero or more seconds")
        return str(waiting.wait(self._endpoints, timeout))

    def status(self) -> Status:
        with self._endpoints.target("status") as target, closing(Reconnecting(self._source)) as source:
            return status.read(source, target, store.require(target, self._endpoints.name))

    def add(self, *patterns: str, set_replica_identity: bool = False) -> TableChanges:
        with self._narrating("adding the tables"), self._connected() as connected:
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
        with self._narrating("refreshing"), self._connected() as connected:
            return tables.refresh(self._endpoints, *connected, set_replica_identity)

    def resolve(self, use: Literal["source", "target"]) -> Decision:
        """Settle every duplicate and missing row of the transaction that blocks the stream."""
        if use not in ("source", "target"):
            raise Usage("--use must be source or target")
        with self._connected() as (_, target, subscription):
            return resolving.resolve(target, subscription, Resolution(use))

    def skip(self, lsn: str) -> Decision:
        """Drop the transaction that blocks the stream. Its changes are kept in `pgsub.skipped`."""
        position = Lsn.parse(lsn)
        with self._connected() as (_, target, subscription):
            return resolving.skip(target, subscription, position)

    def verify(
        self, *, repair: bool = False, jobs: int = DEFAULT_JOBS, on_progress: Callable[[float], None] | None = None
    ) -> Verification:
        """Compare every row, and the schemas. `on_progress` is told the share that is done, from several threads."""
        _check_jobs(jobs)
        with self._connected() as (source, target, subscription):
            if subscription.cutover is Phase.DONE and store.find_reverse(source, subscription):
                with self._reverse() as reverse:
                    return reverse.verify(repair=repair, jobs=jobs, on_progress=on_progress)
            verifier = Verifier(self._endpoints, source, target, subscription, jobs, on_progress or (lambda _: None))
            with self._narrating("comparing"):
                return verifier.run(repair)

    def cutover(
        self,
        *,
        reverse: bool = False,
        rehearse: bool = False,
        max_pause: float = DEFAULT_MAX_PAUSE,
        set_replica_identity: bool = False,
        accept_differences: bool = False,
        on_result: Callable[[Cutover], None] | None = None,
    ) -> Cutover:
        """Fence the source and finish the target. Only the outcome `done` means that the application may move.

        `on_result` gets the result at once. The call returns it later, when held-back foreign keys are validated.
        """
        _check_max_pause(max_pause)
        options = cutover.Options(reverse, rehearse, max_pause, set_replica_identity, accept_differences)
        with ExitStack() as stack:
            try:
                source, target, _ = stack.enter_context(self._connected())
            except Transient as error:
                if not self._has_taken_over():
                    raise
                detail = "The cutover is done: the application belongs on the target, unless it has been rolled back."
                raise Transient(error.message, detail, error.hint) from None
            cutover_run = CutoverRun(self._endpoints, source, target, options, on_result or (lambda _: None))
            stack.enter_context(self._narrating(lambda: cutover_run.doing or "starting the cutover"))
            return cutover_run.run()

    def migrate(
        self,
        *,
        confirm: Callable[[], bool] = lambda: True,
        jobs: int = DEFAULT_JOBS,
        on_conflict: Literal["stop", "source", "target"] | OnConflict = "stop",
        on_missing: Literal["stop", "skip", "insert"] | OnMissing = "stop",
        set_replica_identity: bool = False,
        failover: bool = False,
        metrics: str | None = None,
        read_ahead: int = DEFAULT_READERS,
        reverse: bool = False,
        rehearse: bool = False,
        max_pause: float = DEFAULT_MAX_PAUSE,
        accept_differences: bool = False,
        on_result: Callable[[Cutover], None] | None = None,
        **choice: Unpack[Choice],
    ) -> Cutover:
        """The whole move: check, run, verify, cutover. Called again, it goes on where it was.

        `confirm` is asked before the fence, while the stream goes on. The runner is forked from the calling process.
        """
        _check_jobs(jobs)
        _check_max_pause(max_pause)
        cut_over = partial(
            self.cutover,
            reverse=reverse,
            rehearse=rehearse,
            max_pause=max_pause,
            set_replica_identity=set_replica_identity,
            accept_differences=accept_differences,
            on_result=on_result,
        )

        def run(stop: threading.Event, on_ready: Callable[[], None]) -> None:
            self.run(
                jobs=jobs,
                on_conflict=on_conflict,
                on_missing=on_missing,
                set_replica_identity=set_replica_identity,
                failover=failover,
                metrics=metrics,
                read_ahead=read_ahead,
                stop=stop,
                on_ready=on_ready,
                **choice,
            )

        with self._endpoints.target("command") as target:
            subscription = store.find(target, self._endpoints.name)
        if not subscription:
            log.info("checking both servers")
            findings = self.check(set_replica_identity=set_replica_identity, failover=failover, **choice).findings
            raise_blockers(findings)
            for finding in summarized([each for each in findings if check.is_about_cutover(each)]):
                log.warning("%s", finding)  # `run` logs the others
        elif subscription.cutover is Phase.DONE:
            return cut_over()
        with whole_move.streaming(run):
            # An interrupted cutover has been verified already, and its source may be fenced, so go straight on.
            if not (subscription and subscription.cutover):
                whole_move.catch_up(self._endpoints, set_replica_identity)
                log.info("the target has caught up; comparing every row")
                whole_move.require_equal_rows(self.verify(jobs=jobs))
                log.info("all rows are equal")
            if not (rehearse or confirm()):
                drop = f"pgsub drop --name {self._endpoints.name}"
                hint = f"Run this again to go on. The source keeps WAL until then, or until: {drop}"
                raise Error("nothing has been fenced, and the stream has stopped", hint=hint)
            return cut_over()

    def _has_taken_over(self) -> bool:
        """Whether the cutover is done, asking only the target."""
        with suppress(Error), self._endpoints.target("command") as target:
            return store.require(target, self._endpoints.name).cutover is Phase.DONE
        return False

    def rollback(
        self,
        *,
        max_pause: float = DEFAULT_MAX_PAUSE,
        accept_differences: bool = False,
        on_result: Callable[[Cutover], None] | None = None,
    ) -> Cutover:
        """Return to the source: undo an interrupted cutover, or cut the reverse subscription over. See `cutover`."""
        _check_max_pause(max_pause)
        with self._source() as source:
            lifted = fence.end_lease(source, self._endpoints.name)  # nothing is decided, so this needs no target
            decided = fence.is_permanent(source, self._endpoints.name)
        try:
            reverse_side = self._undo_or_find_reverse()
        except (Transient, Refused) as error:
            if decided and isinstance(error, Transient):
                detail = "The cutover is decided, so the source stays fenced. Only the target knows whether it is done."
                raise Transient(error.message, detail, error.hint) from None
            if not lifted:
                raise
            message = f"the fence is lifted, but the stream may stand still: {error.message}"
            result = Cutover("undone", warnings=[warning(message, "Once that is over, run rollback again.")])
        else:
            if reverse_side:
                with reverse_side as reverse:
                    return reverse.cutover(
                        max_pause=max_pause, accept_differences=accept_differences, on_result=on_result
                    )
            result = Cutover("undone")
        if on_result:
            on_result(result)
        return result

    def _undo_or_find_reverse(self) -> AbstractContextManager["Subscriber"] | None:
        """Undo an unfinished cutover and return None. After a finished one, return the reverse subscriber."""
        with self._connected() as (source, target, subscription):
            if subscription.reverses:  # the two were given in the order of the reverse subscription's `run`
                return nullcontext(self)
            if not subscription.cutover:
                raise Refused("there has been no cutover to roll back")
            undoing.claim(target, subscription.name)
            if undoing.undo(self._endpoints, source, target, subscription):
                return None
            cutover.release(source, subscription)  # the cutover may have been killed before that
            if not store.find_reverse(source, subscription):
                raise Refused(
                    "there can be no reverse subscription, since the cutover was made without --reverse",
                    "The source lacks whatever has been written to the target since.",
                    f"To write to the source again regardless: {subscription.command('drop --lift-fence')}",
                )
        return self._reverse()

    def drop(self, *, target_only: bool = False, lift_fence: bool = False) -> Dropped | None:
        """Returns None if there is nothing to drop. `target_only` is for a source that is gone.

        A reverse subscription goes with its subscription. A fence, on either side, stays up unless `lift_fence`.
        """
        name = self._endpoints.name
        with (
            self._narrating("dropping"),
            self._endpoints.target("drop") as target,
            closing(Reconnecting(self._source)) as source,
        ):
            others = subscriptions.any_exist(target)
            if not store.find(target, name) and (lift_fence or not others):
                if lift_fence:
                    if not target_only:
                        dropping.remove_fence(source(), name)
                    dropping.remove_fence(target, name)
                return None
            subscription = store.require(target, name)
            reverse = None
            if subscription.cutover and not target_only and store.find_reverse(source(), subscription):
                with self._reverse() as reverse_side:
                    reverse = reverse_side.drop(lift_fence=lift_fence)
            dropped = dropping.drop(
                self._endpoints, None if target_only else source(), target, subscription, lift_fence
            )
            return replace(dropped, fenced=True) if reverse and reverse.fenced else dropped

    @contextmanager
    def _reverse(self) -> Iterator["Subscriber"]:
        try:
            yield Subscriber(*astuple(self._endpoints.reversed))
        except Error as error:
            raise error.within(IN_REVERSE) from None

    def _narrating(self, doing: str | Callable[[], str]) -> AbstractContextManager[None]:
        return narrating(self._endpoints, doing)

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
