"""The command `check-queries`, and its report, which fits on a screen."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any

import typer
from typer import Option

from pgsub.api import QueryCheck, StatementVerdict
from pgsub.cli import options as o
from pgsub.cli import output
from pgsub.core.errors import Blocked
from pgsub.core.findings import counted, how_to_accept
from pgsub.move.queries.options import DEFAULT_BUDGET, DEFAULT_TIMEOUT
from pgsub.move.queries.verdicts import Obstacle, shortened

_MOST_LINES = 32


@o.taking(o.SERVER, o.TENANT, o.ACCEPTING)
def check_queries(
    source: o.Source,
    target: o.Target,
    name: o.Name = "default",
    log: Annotated[
        list[str] | None, Option(metavar="FILE", help="Take statements, with their values, from a server's log.")
    ] = None,
    file: Annotated[list[str] | None, Option(metavar="FILE", help="Take statements from a SQL script.")] = None,
    role: Annotated[
        str | None, Option("--role", metavar="NAME", help="The role of a script, or of a log that names none.")
    ] = None,
    timeout: Annotated[float, Option(metavar="SECONDS", help="For each statement.")] = DEFAULT_TIMEOUT,
    budget: Annotated[float, Option(metavar="SECONDS", help="For all statements together.")] = DEFAULT_BUDGET,
    show_values: Annotated[
        bool, Option("--show-values", help="Print a failing statement's values, and errors in full.")
    ] = False,
    as_json: o.Json = False,
    **options: Any,
) -> None:
    """Try the application's statements on both sides. Exits 3 if the target refuses one, or answers otherwise."""
    found = o.subscriber(source, target, name, options).check_queries(
        logs=log or (), files=file or (), role=role, timeout=timeout, budget=budget, show_values=show_values, **options
    )
    output.result(found, "\n".join(_report(found)), as_json)
    raise typer.Exit(0 if found.ok else Blocked.exit_code)


def _report(found: QueryCheck) -> Iterator[str]:
    troubled = found.troubled
    accepted = {finding.code for finding in found.findings if finding.accepted}
    room = _MOST_LINES
    for number, verdict in enumerate(troubled):
        lines = list(_verdict(verdict, dict.fromkeys(accepted, "ACCEPTED")))
        room -= len(lines)
        if room < 0 and number:
            yield f"{counted(len(troubled) - number, 'more statement')} with a problem, which --json lists"
            break
        yield from lines
    yield from _counts("not tried", found.untried)
    yield from _counts("not run", found.not_run)
    yield from filter(None, [how_to_accept(found.findings)])
    blockers = sum(verdict.is_blocker for verdict in troubled)
    yield f"{found.coverage}: {counted(blockers, 'blocker')}, {counted(len(troubled) - blockers, 'warning')}"


def _verdict(verdict: StatementVerdict, levels: Mapping[Any, str]) -> Iterator[str]:
    for problem in verdict.problems:
        code = verdict.code_of(problem)
        yield f"{levels.get(code, 'BLOCKER' if verdict.blocks_by(problem) else 'WARNING')}: [{code}] {problem.message}"
    place = f" in {verdict.database}" if verdict.database else ""
    yield f"    {shortened(verdict.text)}"
    yield f"    {verdict.share:.1%} of the time, {counted(verdict.calls, 'call')}, as {verdict.role}{place}"
    for problem in verdict.problems:
        if problem.source_plan:
            yield f"    source: {_in_a_line(problem.source_plan)}"
            yield f"    target: {_in_a_line(problem.target_plan)}"
        if problem.example:
            yield f"    with values: {' '.join(problem.example.split())}"
        if problem.cause:
            yield f"    {problem.cause}"


def _in_a_line(plan: Sequence[str]) -> str:
    return shortened(" > ".join(line.strip().rpartition("  (")[0] for line in plan))


def _counts(title: str, counts: Mapping[str, int]) -> Iterator[str]:
    if counts:
        yield f"{title}: " + "; ".join(f"{count:,} {Obstacle(name).words}" for name, count in counts.items())
