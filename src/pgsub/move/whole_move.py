"""The whole move in one call: check, run, verify, check-queries, ask, cutover.

It stores nothing of its own. Each step can be repeated, and the subscription's state says which are needed.
"""

import logging
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from pgsub.core.codes import Code
from pgsub.core.errors import Blocked, Error
from pgsub.core.findings import Finding, accepting, blocking, require_accepted, some, summarized
from pgsub.core.phases import Phase
from pgsub.move import forecast
from pgsub.move.check import Check
from pgsub.move.cutover.carrying import Carrier
from pgsub.move.cutover.options import Cutover, CutoverOptions, Verified
from pgsub.move.queries.options import NoStatements
from pgsub.move.queries.verdicts import QueryCheck
from pgsub.move.verify import TableVerdict, Verification
from pgsub.pg.sessions import Endpoints
from pgsub.runner import process
from pgsub.state import store
from pgsub.subscription import waiting

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Steps:
    """The commands that a move is made of, each with its options."""

    check: Callable[[], Check]
    name: str
    run: process.Run
    databases: Callable[[], Sequence[Endpoints]]  # waits until each has its subscription
    verify: Callable[[], Verification]
    check_queries: Callable[[], QueryCheck]
    confirm: Callable[[], bool]
    cut_over: Callable[[Callable[[Cutover], None]], Cutover]
    drop_command: str


def migrate(
    steps: Steps, options: CutoverOptions, phases: Sequence[Phase | None], on_result: Callable[[Cutover], None]
) -> Cutover:
    """`phases` are those of the subscriptions that exist already."""
    if Phase.DONE in phases:
        return steps.cut_over(on_result)
    # An interrupted cutover has been verified already, and its source may be fenced, so it goes straight on.
    is_interrupted = any(phases)
    told: list[str] = []
    if not is_interrupted:
        log.info("checking both servers")
        told = _require_ready(steps.check())
    with _streaming(steps, told):
        verified = None if is_interrupted else _caught_up_and_verified(steps, options.set_replica_identity)
        of_statements = [] if is_interrupted else _require_working_statements(steps, options)
        if not (options.rehearse or steps.confirm()):
            hint = f"Run this again to go on. The source keeps WAL until then, or until: {steps.drop_command}"
            raise Error("nothing has been fenced, and the stream has stopped", hint=hint)

        def report(result: Cutover) -> None:
            result.verify = verified
            result.warnings += of_statements
            on_result(result)

        return steps.cut_over(report)


def _caught_up_and_verified(steps: Steps, set_identity: bool) -> Verified:
    for endpoints in steps.databases():
        with _carrying(endpoints, set_identity) as carrier:
            carrier.catch_up()
    log.info("the target has caught up; comparing every row")
    found = steps.verify()
    require_equal_rows(found.tables)
    log.info("all rows are equal")
    return Verified(True, found.lsn, len(found.tables), sum(table.rows for table in found.tables))


def _require_working_statements(steps: Steps, options: CutoverOptions) -> list[Finding]:
    """Raise the blockers among the statements of pg_stat_statements, and log and return the warnings."""
    try:
        found = steps.check_queries()
        if blocking(accepting(found.findings, options.accepted)) and not options.rehearse:
            # A statement may need a function or a grant that is newer than the copy. The cutover would bring it.
            for endpoints in steps.databases():
                with _carrying(endpoints, options.set_replica_identity) as carrier:
                    carrier.catch_up()
                    carrier.converge(accept=options.accepted, rehearse=False)
            found = steps.check_queries()
    except NoStatements as reason:
        log.info("the application's statements are not tried: %s", reason.message)
        return []
    log.info("%s", found.coverage)
    warnings = require_accepted(found.findings, options.accepted)
    for finding in warnings:
        log.warning("%s", finding)
    return warnings


@contextmanager
def _streaming(steps: Steps, told: Collection[str]) -> Iterator[None]:
    with process.in_background(steps.name, steps.run, told) as runner:
        try:
            yield
        except Error:
            if isinstance(runner.failure, Blocked):  # The runner's error is the cause.
                raise runner.failure from None
            raise


def _require_ready(found: Check) -> list[str]:
    """Raise the blockers of a check, and log and return its warnings. The cutover carries drift over, or refuses it."""
    findings = [finding for finding in found.findings if finding.code is not Code.DRIFT]
    require_accepted(findings, ())
    for finding in summarized(findings):
        log.warning("%s", finding)
    for sentence in forecast.sentences(found.forecast) if found.forecast else ():
        log.info("%s", sentence)
    return [str(finding) for finding in summarized([replace(each, database="") for each in findings])]


@contextmanager
def _carrying(endpoints: Endpoints, set_identity: bool) -> Iterator[Carrier]:
    """What carries the source's schema changes over, as a cutover does first."""
    with endpoints.naming_errors(), endpoints.source("command") as source, endpoints.target("command") as target:
        subscription = store.require(target.state)
        waiting.require_runner(target, subscription, "the move needs one")
        yield Carrier(endpoints, source, subscription, set_identity)


def require_equal_rows(tables: Sequence[TableVerdict]) -> None:
    """Raise if rows differ. A difference in the schema is left for the cutover to carry over or refuse."""
    if labels := [table.name for table in tables if not table.equal]:
        raise Blocked(
            f"the target's rows differ from the source's in {some(labels)}",
            "Nothing has been fenced.",
            "With pgsub run started, pgsub verify lists them and --repair makes them equal. Then run this again.",
        )
