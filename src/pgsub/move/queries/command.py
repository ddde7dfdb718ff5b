"""Collects the statements, and has each database try its own, heaviest first, until the time is up."""

import logging
import os
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path

from pgsub.core.errors import Usage
from pgsub.core.findings import counted, some
from pgsub.core.phases import Phase
from pgsub.move import snapshots
from pgsub.move.queries import logs, recorded, scripts, verdicts
from pgsub.move.queries.acting import Hindered, Stage
from pgsub.move.queries.judging import Judge, Runnable, Side
from pgsub.move.queries.options import NoStatements, QueryOptions
from pgsub.move.queries.reach import Reach
from pgsub.move.queries.verdicts import Obstacle, QueryCheck, StatementVerdict
from pgsub.move.queries.workload import Room, Statement, Workload
from pgsub.pg.sessions import Endpoints, Session
from pgsub.schema.archive import defaults
from pgsub.schema.archive.defaults import Defaults
from pgsub.source.guard import yielding_to_ddl
from pgsub.state import store
from pgsub.state.store import Subscription
from pgsub.subscription.connecting import connected
from pgsub.subscription.planning import plan

log = logging.getLogger(__name__)

_HOW_TO_GET_SOME = (
    "Add pg_stat_statements to the source's shared_preload_libraries, and run CREATE EXTENSION pg_stat_statements in "
    "any database. Or set log_min_duration_statement = 0 for a while and pass --log, or pass a script as --file."
)


def check(databases: Sequence[Endpoints], options: QueryOptions) -> QueryCheck:
    room = Room()
    names = [_database_of(each, options.role) for each in databases]
    workloads = {name: Workload(room, _codec_of(each)) for each, name in zip(databases, names, strict=True)}
    _collect(databases[0], workloads, options)
    deadline = time.monotonic() + options.budget
    found: list[StatementVerdict] = []
    busy = [(each, workloads[name]) for each, name in zip(databases, names, strict=True) if workloads[name].statements]
    for number, (endpoints, workload) in enumerate(busy):
        share = (deadline - time.monotonic()) / (len(busy) - number)  # What one database leaves goes to the others.
        with endpoints.naming_errors():
            found += _try_all(endpoints, workload, options, time.monotonic() + share)
    passed_over: Counter[Obstacle] = sum((each.passed_over for each in workloads.values()), Counter())
    return verdicts.result(found, passed_over, options.accepted)


def _database_of(endpoints: Endpoints, role: str | None) -> str:
    """This also refuses early what would otherwise fail only after a long log has been read."""
    with endpoints.naming_errors(), connected(endpoints) as (source, target, _):
        snapshots.require_ready(target)
        if role and not source.value("SELECT true FROM pg_roles WHERE rolname = $1", role):
            raise Usage(f"the source has no role {role}")
        return str(source.value("SELECT current_database()"))


def _codec_of(endpoints: Endpoints) -> str:
    with endpoints.naming_errors(), endpoints.source("queries") as source:
        if source.server_encoding == source.encoding:
            return source.codec
        with endpoints.source("queries", client_encoding=source.server_encoding) as unconverted:
            return unconverted.codec


def _collect(endpoints: Endpoints, workloads: dict[str, Workload], options: QueryOptions) -> None:
    others: set[str] = set()
    for path in map(Path, options.logs):
        others |= logs.read(path, workloads, options.role)
    for path in map(Path, options.files):
        for workload in workloads.values():
            scripts.read(path, workload, options.role)
    paths = some([str(each) for each in (*options.logs, *options.files)], 3)
    if not paths and not recorded.read(endpoints, workloads):
        raise NoStatements("the source has no pg_stat_statements to take statements from", hint=_HOW_TO_GET_SOME)
    statements = [each for workload in workloads.values() for each in workload.statements.values()]
    if not statements:
        detail = f"It has statements of other databases: {some(sorted(others), 5)}" if others else ""
        message = f"found no query and no write of {some(list(workloads), 3)} in {paths or 'pg_stat_statements'}"
        raise NoStatements(message, detail, _HOW_TO_GET_SOME)
    if all(each.sender.login is None for each in statements):
        raise Usage(
            f"{paths} does not say which role has sent each statement",
            hint="Name that role with --role, or put %u@%d into log_line_prefix.",
        )


def _try_all(
    endpoints: Endpoints, workload: Workload, options: QueryOptions, deadline: float
) -> Iterator[StatementVerdict]:
    statements = sorted(workload.statements.values(), key=lambda each: (-each.milliseconds, -each.calls))
    log.info("%s", endpoints.about(f"trying {counted(len(statements), 'distinct statement')} on both sides"))
    with (
        connected(endpoints) as (source, target, subscription),
        _judging(endpoints, source, target, subscription, options) as judge,
    ):
        may_run = min(source.major, target.major) >= 12 and subscription.cutover is not Phase.DONE
        own_role = source.conn.info.user
        runnables: list[tuple[int, Runnable]] = []
        for statement in statements:
            role = statement.sender.role or statement.sender.login
            shown = (statement.shape, own_role if role == "" else role or "", endpoints.database)
            verdict = StatementVerdict(*shown, statement.calls, statement.milliseconds)
            runnables += enumerate(_plan(judge, statement, verdict, may_run, deadline))
            yield verdict
        # Each statement's first example comes before any second one.
        runnables.sort(key=lambda each: each[0])
        if runnables and time.monotonic() < deadline:
            with snapshots.pair(endpoints, source, target, subscription) as pair:
                for _, runnable in runnables:
                    _run(judge, runnable, pair, deadline)


def _plan(
    judge: Judge, statement: Statement, verdict: StatementVerdict, may_run: bool, deadline: float
) -> list[Runnable]:
    """A statement counts as tried once any of its examples is."""
    runnables = []
    verdict.untried = Obstacle.UNKNOWN_ROLE if statement.sender.login is None else Obstacle.OUT_OF_TIME
    for example in statement.examples:
        if time.monotonic() > deadline or statement.sender.login is None:
            break
        try:
            outcome = judge.plan(verdict, statement.sender, example, may_run)
        except Hindered as hindered:
            outcome = hindered.obstacle
            if verdict.untried and not verdict.problems:
                verdict.untried = outcome
                continue
        verdict.untried = None
        runnables += [outcome] if isinstance(outcome, Runnable) else []
        verdict.not_run = Obstacle.OUT_OF_TIME if runnables or isinstance(outcome, Runnable) else outcome
    return runnables


def _run(judge: Judge, runnable: Runnable, pair: snapshots.Pair, deadline: float) -> None:
    verdict = runnable.verdict
    if time.monotonic() < deadline:
        try:
            judge.run(runnable, pair)
            verdict.not_run = None
        except Hindered as hindered:
            verdict.not_run = verdict.not_run and hindered.obstacle


@contextmanager
def _judging(
    endpoints: Endpoints, source: Session, target: Session, subscription: Subscription, options: QueryOptions
) -> Iterator[Judge]:
    selected = plan.select(source, subscription)
    rels = store.read_rels(target.state).values()
    unsubscribed = selected.published_tables.keys() - {rel.relid for rel in rels}
    moving = {*selected.taken, *(each for rel in rels for each in rel.source.ancestors)}
    reach = Reach(source, rels, moving - unsubscribed - set(selected.mapped))
    here, there = Defaults(source), Defaults(target)
    if selected.whole:  # The target is judged with the settings that the cutover will give it.
        there.in_database |= defaults.wanted(here, there, target.column("SELECT rolname FROM pg_roles"), ())
    del selected, rels
    role = f"queries {os.getpid()}"
    with ExitStack() as stack:
        yielded = stack.enter_context(yielding_to_ddl(partial(endpoints.source, "guard"), endpoints.application(role)))
        stages = (
            Stage(partial(endpoints.source, role), here, here.user, options.timeout, yielded),
            Stage(partial(endpoints.target, role), there, here.user, options.timeout, set()),
        )
        old, new = (stack.enter_context(closing(each)) for each in stages)
        yield Judge(Side(source, old), Side(target, new), reach, options.timeout, shows_values=options.show_values)
