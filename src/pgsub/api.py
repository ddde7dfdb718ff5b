"""The library: what each command does, as typed calls."""

import inspect
import os
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from functools import partial, wraps
from typing import Any, Literal, ParamSpec, TypedDict, TypeVar, Unpack, cast, get_args

from pgsub.apply.policy import OnConflict, OnMissing
from pgsub.core import codes, units
from pgsub.core.codes import Code
from pgsub.core.errors import Blocked, Error, Refused, Transient, Usage
from pgsub.core.findings import Finding
from pgsub.core.lsn import Lsn
from pgsub.move import running, verify, whole_move
from pgsub.move.check import Check, CheckRequest, with_forecast_findings
from pgsub.move.cutover import commands
from pgsub.move.cutover import options as cutover_options
from pgsub.move.cutover.options import Cutover, Database, Verified
from pgsub.move.databases import Databases, databases_of
from pgsub.move.forecast import Forecast, Limits, LongSnapshot
from pgsub.move.pacing import Pacer
from pgsub.move.queries.options import DEFAULT_BUDGET, DEFAULT_TIMEOUT, QueryOptions
from pgsub.move.queries.verdicts import QueryCheck, StatementProblem, StatementVerdict
from pgsub.move.unstreamed import refreshing
from pgsub.move.verify import TableVerdict, Verification, VerifyOptions
from pgsub.pg.narration import narrating
from pgsub.pg.sessions import Endpoints, Session
from pgsub.runner import process
from pgsub.runner.options import DEFAULT_JOBS, DEFAULT_SNAPSHOT_AGE, MIGRATE_WRITERS, check_age, check_count
from pgsub.source.selection import Definition
from pgsub.state import store, subscriptions
from pgsub.state.problems import Resolution
from pgsub.subscription import agreement, connecting, publication_lists, resolving, tables
from pgsub.subscription.dropping import Dropped
from pgsub.subscription.progress import Progress
from pgsub.subscription.resolving import Decision
from pgsub.subscription.starts import reservation
from pgsub.subscription.starts.reservation import Reserved
from pgsub.subscription.status import Problem, Runner, SlotStatus, Status, TableStatus
from pgsub.subscription.tables import TableChanges

__all__ = [
    "Blocked",
    "Check",
    "Code",
    "Cutover",
    "Database",
    "Decision",
    "Dropped",
    "Error",
    "Finding",
    "Forecast",
    "LongSnapshot",
    "Problem",
    "Progress",
    "QueryCheck",
    "Reserved",
    "Runner",
    "SlotStatus",
    "StatementProblem",
    "StatementVerdict",
    "Status",
    "Subscriber",
    "TableChanges",
    "TableStatus",
    "TableVerdict",
    "Transient",
    "Usage",
    "Verification",
    "Verified",
]

_P = ParamSpec("_P")
_R = TypeVar("_R")


class Choice(TypedDict, total=False):
    """The keywords of `check` and `run` that define a subscription."""

    tables: Sequence[str]
    schemas: Sequence[str]
    exclude_tables: Sequence[str]
    exclude_table_data: Sequence[str]
    publications: Sequence[str]
    tenants: Sequence[str]
    no_copy_data: bool
    follow_ddl: bool
    widen_keys: bool
    map_schemas: Sequence[str]
    map_tables: Sequence[str]
    skip_objects: Sequence[str]
    roles: bool
    from_clone: bool
    clone_lsn: str
    adopt: str
    origin: Literal["any", "none"]


class Running(Choice, total=False):
    """The keywords of `run` that `migrate` takes too."""

    on_conflict: Literal["stop", "source", "target"] | OnConflict
    on_missing: Literal["stop", "skip", "insert"] | OnMissing
    failover: bool
    metrics: str | None
    read_ahead: int
    max_rate: str | float | None
    max_snapshot_age: float


class Switching(TypedDict, total=False):
    """The keywords that `cutover`, `rollback` and `migrate` share."""

    reverse: bool
    max_pause: float
    set_replica_identity: bool
    accept: Sequence[str]
    accept_differences: bool
    pgbouncers: Sequence[str]
    switch_command: str | None


class Moving(Running, Switching, total=False):
    """The keywords of `migrate`."""

    rehearse: bool
    carry_slots: Sequence[str]


def _limits(jobs: int, max_rate: str | float | None, max_snapshot_age: float) -> Limits:
    check_count("--jobs", jobs)
    check_age(max_snapshot_age)
    return Limits(None if max_rate is None else units.parse_rate(max_rate), max_snapshot_age, jobs)


def _listing_keywords(method: Callable[_P, _R]) -> Callable[_P, _R]:
    """Give a method that ends in `**options: Unpack[...]` a signature with each keyword, for help() and for errors."""
    signature = inspect.signature(method)
    *named, rest = signature.parameters.values()
    defaults = vars(Definition()) | vars(cutover_options.CutoverOptions()) | (running.run.__kwdefaults__ or {})
    (keywords,) = get_args(rest.annotation)
    more = (
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=defaults[name], annotation=annotation)
        for name, annotation in keywords.__annotations__.items()
    )
    signature = signature.replace(parameters=[*named, *more])

    @wraps(method)
    def checked(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        signature.bind(*args, **kwargs)
        return method(*args, **kwargs)

    vars(checked)["__signature__"] = signature
    return checked


def _among(options: Mapping[str, object], keywords: Iterable[str]) -> dict[str, Any]:
    return {keyword: options[keyword] for keyword in keywords if keyword in options}


class Subscriber:
    """One subscription between two databases, given as libpq connection strings. It holds no connection itself.

    With `all_databases` it is one for each database of the source's server, and the strings may name any database.
    Without a target, it can only make a reservation, and report on it or drop it.
    With `tenants`, every call refuses a subscription that has other ones.
    """

    def __init__(
        self,
        source: str,
        target: str | None = None,
        name: str = "default",
        *,
        all_databases: bool = False,
        exclude_databases: Sequence[str] = (),
        tenants: Sequence[str] = (),
    ) -> None:
        self._endpoints = Endpoints(source, target or "", name, tenants=tuple(tenants))
        self._has_target = target is not None
        self._scope = Definition(
            all_databases=all_databases, exclude_databases=exclude_databases, tenants=tenants
        ).checked()

    def _databases(self, *, needs_target: bool = True, only_reads: bool = False) -> Databases:
        if needs_target and not self._has_target:
            raise Usage("Missing option '--target'.", hint="Only a reservation needs none.")
        endpoints = replace(self._endpoints, only_reads=only_reads)
        databases = databases_of(endpoints, self._scope)
        if self._scope.tenants and self._has_target:
            with suppress(Transient):  # The call itself may do without the target.
                for subscription in databases.subscriptions().values():
                    agreement.require_same(subscription, self._scope)
        return databases

    @_listing_keywords
    def check(
        self,
        *,
        set_replica_identity: bool = False,
        failover: bool = False,
        jobs: int = DEFAULT_JOBS,
        accept: Sequence[str] = (),
        accept_differences: bool = False,
        max_rate: str | float | None = None,
        max_snapshot_age: float = DEFAULT_SNAPSHOT_AGE,
        **choice: Unpack[Choice],
    ) -> Check:
        """Every blocker and warning that `run` and `cutover` would meet with the same arguments. Changes nothing."""
        limits = _limits(jobs, max_rate, max_snapshot_age)
        request = CheckRequest(
            set_replica_identity, failover, codes.accepted(accept, accept_differences), limits=limits
        )
        return self._check(self._databases(only_reads=True), choice, request, jobs)

    def _check(self, databases: Databases, choice: Choice, request: CheckRequest, jobs: int) -> Check:
        definition = self._definition(choice)
        with narrating(databases.endpoints, "checking"):
            return with_forecast_findings(databases.check(definition, request, jobs))

    @_listing_keywords
    def reserve(
        self, *, set_replica_identity: bool = False, failover: bool = False, **choice: Unpack[Choice]
    ) -> Reserved:
        """Make the publication and the slot for `run(from_clone=True)`, before the clone is taken."""
        definition = self._definition(choice)
        with narrating(self._endpoints, "publishing the tables and creating the slot", with_target=False):
            return self._databases(needs_target=False).reserve(definition, set_replica_identity, failover)

    @_listing_keywords
    def run(
        self,
        *,
        jobs: int = DEFAULT_JOBS,
        loop: bool = True,
        set_replica_identity: bool = False,
        endpos: str | None = None,
        writers: int = 1,
        stop: threading.Event | None = None,
        on_ready: Callable[[], None] | None = None,
        on_status: Callable[[Status], None] | None = None,
        **options: Unpack[Running],
    ) -> None:
        """Create the subscription or resume it, and stream until `stop` is set or `endpos` is reached.

        The work is done by new processes, which end with this one. `on_ready` is called once the subscription exists,
        and `on_status` a few times a second.
        """
        call = self._to_run(
            self._databases(),
            options,
            jobs=jobs,
            loop=loop,
            set_replica_identity=set_replica_identity,
            endpos=endpos,
            writers=writers,
        )
        process.run_until(stop or threading.Event(), self._endpoints.name, call, on_ready, on_status)

    def _to_run(self, databases: Databases, options: Mapping[str, object], **more: Any) -> process.Run:
        definition = self._definition(cast(Choice, _among(options, Choice.__optional_keys__)))
        limits = _among(options, Running.__optional_keys__ - Choice.__optional_keys__)
        return partial(running.run, databases.endpoints, definition, **limits, **more)

    def wait(self, timeout: float | None = None) -> str:
        """Wait until every table is ready and the target shows all that is committed now. Returns that position."""
        if timeout is not None and not timeout >= 0:
            raise Usage("--timeout must be zero or more seconds")
        return str(self._databases().wait(timeout))

    def throttle(self, max_rate: str | float) -> None:
        """Change how much the copy and `verify` read each second, such as "50MB". Zero pauses, and "none" is no limit.

        It holds for the commands that are running, and for later ones that are given no rate of their own.
        """
        rate = units.parse_rate(max_rate)
        for endpoints in self._databases().subscribed():
            with endpoints.naming_errors(), endpoints.target("command") as target:
                store.require(target.state)
                subscriptions.throttle(target.state, rate)

    def status(self) -> Status:
        """Report on the subscription, or on the reservation if no target has been given yet."""
        databases = self._databases(needs_target=False, only_reads=True)
        try:
            return self._databases(only_reads=True).status()
        except Error as error:
            if not (reserved := self._reserved(databases)):
                raise databases.with_pause(error) from None
        return databases.status_of_reservations(reserved)

    def _reserved(self, databases: Databases) -> list[Endpoints]:
        """With a target, a source that is away is no error here."""
        with suppress(*([Error] if self._has_target else [])):
            return databases.reserved()
        return []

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

    def refresh(
        self,
        *,
        set_replica_identity: bool = False,
        publications: Sequence[str] = (),
        sequences: bool = False,
        materialized_views: bool = False,
    ) -> TableChanges:
        """Evaluate the subscription's patterns or publications again. `publications` replaces the list of those.

        The last two also bring the values of sequences, and refresh the target's materialized views.
        """
        names = Definition(publications=publications).publications
        endpoints = self._endpoints
        with self._narrating("refreshing"), self._connected() as (source, target, subscription):
            if sequences or materialized_views:
                refreshing.require_possible(subscription, sequences=sequences)
            changes = tables.refresh(endpoints, source, target, set_replica_identity, names)
            subscription = publication_lists.expected(target)
            if sequences:
                changes = replace(changes, sequences=refreshing.bring_sequences(source, target, subscription))
            if materialized_views:
                views = refreshing.refresh_views(endpoints, source, target, subscription)
                changes = replace(changes, materialized_views=views)
            return changes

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
        self,
        *,
        tables: Sequence[str] = (),
        repair: bool = False,
        jobs: int = DEFAULT_JOBS,
        max_rate: str | float | None = None,
        max_snapshot_age: float = DEFAULT_SNAPSHOT_AGE,
        on_progress: Callable[[float], None] | None = None,
    ) -> Verification:
        """Compare every row and the schemas, or only the rows of `tables`. An interrupted call goes on where it was.

        `repair` also replaces a slot that is lost. `on_progress` is told the share that is done, from several threads.
        """
        check_count("--jobs", jobs)
        check_age(max_snapshot_age)
        if isinstance(tables, str):
            raise Usage("tables takes a list of patterns")
        if tables and self._scope.all_databases:
            raise Usage("--table is for one database", hint="Name that database, and leave --all-databases out.")
        pacer = Pacer(None if max_rate is None else units.parse_rate(max_rate), max_snapshot_age)
        return self._verify(VerifyOptions(jobs, repair, tables, pacer=pacer), on_progress)

    def _verify(self, options: VerifyOptions, on_progress: Callable[[float], None] | None = None) -> Verification:
        return self._databases().verify(partial(verify.verify, options), on_progress or (lambda _: None))

    def check_queries(
        self,
        *,
        logs: Sequence[str | os.PathLike[str]] = (),
        files: Sequence[str | os.PathLike[str]] = (),
        role: str | None = None,
        timeout: float = DEFAULT_TIMEOUT,
        budget: float = DEFAULT_BUDGET,
        show_values: bool = False,
        accept: Sequence[str] = (),
        accept_differences: bool = False,
    ) -> QueryCheck:
        """Try the application's statements on both sides: those of logs or scripts, or else of pg_stat_statements.

        `timeout` is in seconds for each statement, and `budget` for all. No statement has an effect on either side.
        """
        from pgsub.move.queries import command  # the other commands start sooner without it

        accepted = codes.accepted(accept, accept_differences)
        options = QueryOptions(logs, files, role, timeout, budget, show_values, accepted)
        return command.check(self._databases().subscribed(), options)

    @_listing_keywords
    def cutover(
        self,
        *,
        rehearse: bool = False,
        carry_slots: Sequence[str] = (),
        on_result: Callable[[Cutover], None] | None = None,
        **switching: Unpack[Switching],
    ) -> Cutover:
        """Fence the source and finish the target. Only the outcome `done` means that the application may move.

        `on_result` gets the result at once. The call returns it later, when held-back foreign keys are validated.
        """
        options = cutover_options.CutoverOptions(rehearse=rehearse, carry_slots=carry_slots, **switching)
        return commands.cut_over(self._databases().subscribed(), options, on_result or (lambda _: None))

    @_listing_keywords
    def rollback(
        self, *, on_result: Callable[[Cutover], None] | None = None, **switching: Unpack[Switching]
    ) -> Cutover:
        """Return to the source: undo an interrupted cutover, or cut the reverse subscription over. See `cutover`."""
        options = cutover_options.CutoverOptions(**switching)
        try:
            databases = self._databases().subscribed()
        except Transient:  # a lease is lifted without the target, which alone knows the members
            databases = self._databases().on_the_source()
        return commands.roll_back(databases, options, on_result or (lambda _: None))

    @_listing_keywords
    def migrate(
        self,
        *,
        confirm: Callable[[], bool] = lambda: True,
        jobs: int = DEFAULT_JOBS,
        writers: int = MIGRATE_WRITERS,
        on_result: Callable[[Cutover], None] | None = None,
        **options: Unpack[Moving],
    ) -> Cutover:
        """The whole move: check, run, verify, check-queries, cutover. Called again, it goes on where it was.

        `confirm` is asked before the fence, while the stream goes on.
        """
        check_count("--writers", writers)
        moving = _among(options, Moving.__optional_keys__ - Running.__optional_keys__)
        choice = cast(Choice, _among(options, Choice.__optional_keys__))
        settings = cutover_options.CutoverOptions(**moving)
        max_age = options.get("max_snapshot_age", DEFAULT_SNAPSHOT_AGE)
        limits = _limits(jobs, options.get("max_rate"), max_age)
        failover = bool(options.get("failover"))
        request = CheckRequest(
            settings.set_replica_identity,
            failover,
            settings.accepted,
            will_cut_over=True,
            will_reverse=settings.reverse,
            limits=limits,
        )
        databases = self._databases()
        databases.activate_next_attempt()
        steps = whole_move.Steps(
            check=lambda: self._check(databases, choice, request, jobs),
            name=self._endpoints.name,
            run=self._to_run(
                databases, options, jobs=jobs, writers=writers, set_replica_identity=settings.set_replica_identity
            ),
            databases=databases.once_subscribed,
            verify=partial(self._verify, VerifyOptions(jobs, trusts_finished=True, pacer=Pacer(max_age=max_age))),
            check_queries=self.check_queries,
            confirm=confirm,
            cut_over=lambda report: self.cutover(on_result=report, **moving),
            drop_command=f"pgsub drop --name {self._endpoints.name}{databases.flag}",
        )
        phases = [each.cutover for each in databases.subscriptions().values()]
        # Its verify takes the stored rate. Its runner stores that too, but not while it stands by for another.
        if (rate := options.get("max_rate")) is not None and phases and not any(phases):
            self.throttle(rate)
        return whole_move.migrate(steps, settings, phases, on_result or (lambda _: None))

    def drop(self, *, target_only: bool = False, lift_fence: bool = False) -> Dropped | None:
        """Returns None if there is nothing to drop. `target_only` is for a source that is gone.

        A reverse subscription goes with its subscription. A fence, on either side, stays up unless `lift_fence`.
        """
        reserved = [] if target_only else self._reserved(self._databases(needs_target=False))
        dropped = None
        for endpoints in reserved:
            with endpoints.naming_errors(), endpoints.source("drop") as source:
                reservation.drop(source, endpoints.name)
            dropped = Dropped(endpoints.name, [])
        # The target of a reservation may not exist yet.
        with suppress(*([Usage, Transient, Refused] if reserved else [])), self._narrating("dropping"):
            return self._databases().drop(target_only, lift_fence) or dropped
        return dropped

    def _definition(self, choice: Choice) -> Definition:
        return replace(self._scope, **cast(Any, choice)).checked()

    def _narrating(self, doing: str) -> AbstractContextManager[None]:
        return narrating(self._databases().endpoints, doing)

    def _connected(self) -> AbstractContextManager[tuple[Session, Session, store.Subscription]]:
        return connecting.connected(self._databases().the_only_one())
