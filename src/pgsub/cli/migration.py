"""The commands around `run` in a migration: check, verify, cutover, rollback, and migrate for all in one."""

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import asdict
from itertools import groupby
from typing import Annotated, Any

import typer
from psycopg.conninfo import make_conninfo
from typer import Option

from pgsub.api import Check, Cutover, Subscriber, TableVerdict
from pgsub.cli import options as o
from pgsub.cli import output, report
from pgsub.core.codes import Code
from pgsub.core.errors import Blocked, Error, Usage, one_line
from pgsub.core.findings import Finding, counted, how_to_accept, some, summarized
from pgsub.move import forecast
from pgsub.pg import conninfos
from pgsub.runner.options import DEFAULT_JOBS, MIGRATE_WRITERS

log = logging.getLogger(__name__)

_FENCE_IT = "Fence the source, so that every write to what moves fails from now on?"
_LINES_TO_SPARE = 4


def _findings(findings: list[Finding], blocker: str = "BLOCKER") -> list[str]:
    words = {"blocker": blocker, "warning": "WARNING"}
    found = ((("ACCEPTED" if each.accepted else words[each.level]), each) for each in summarized(findings))
    return [f"{word}: [{each.code}] {each}".replace("\n", "\n    ") for word, each in found]


def _by_database(findings: list[Finding], lines: list[str]) -> Iterator[Finding]:
    """Yield the findings, and add psql's command to `lines` wherever their database changes."""
    for database, group in groupby(sorted(findings, key=lambda each: each.database), lambda each: each.database):
        if database:
            quoted = make_conninfo(dbname=database).replace('"', '""')
            lines.append(output.printable(f'\\connect -reuse-previous=on "{quoted}"').replace("\n", "\\n"))
        yield from group


def _script(found: Check) -> str:
    """A warning's fix is a matter of choice, and may delete rows, so it is commented out."""
    lines = []
    for side in ("source", "target", None):
        if findings := [finding for finding in found.findings if finding.side == side]:
            lines.append(f"\n-- On the {side}:" if side else "\n-- With no fix in SQL:")
        for finding in _by_database(findings, lines if side else []):
            lines.append(f"-- {finding.level}: {one_line(f'{finding.placed_message}. {finding.hint}')}")
            if finding.level == "blocker" or finding.code is Code.EVENT_TRIGGERS:
                lines.append(finding.sql)
            else:
                lines += [f"-- {line}" for line in finding.sql.splitlines()]
    return "\n".join(filter(None, lines)).strip()


@o.taking(o.SERVER, o.SELECTION, o.GENTLE, o.ACCEPTING)
def check(
    source: o.Source,
    target: o.Target,
    name: o.Name = "default",
    set_replica_identity: o.SetIdentity = False,
    as_sql: Annotated[bool, Option("--sql", help="Print the fixes as SQL.")] = False,
    as_json: o.Json = False,
    **options: Any,
) -> None:
    """Report every blocker and warning, each with its fix, and change nothing. Exits 3 on a blocker."""
    found = o.subscriber(source, target, name, options).check(set_replica_identity=set_replica_identity, **options)
    blockers = sum(finding.level == "blocker" for finding in found.findings)
    counts = {"table": found.tables, "blocker": blockers, "warning": len(found.findings) - blockers}
    summary = ", ".join(counted(number, noun) for noun, number in counts.items())
    expected = [f"FORECAST: {each}" for each in forecast.sentences(found.forecast)] if found.forecast else []
    lines = [*_findings(found.findings), how_to_accept(found.findings), *expected, summary]
    output.result(found, _script(found) if as_sql else "\n".join(filter(None, lines)), as_json)
    raise typer.Exit(0 if found.ok else Blocked.exit_code)


@o.taking(o.SERVER, o.RESERVING)
def reserve(
    source: o.Source,
    name: o.Name = "default",
    set_replica_identity: o.SetIdentity = False,
    as_json: o.Json = False,
    **options: Any,
) -> None:
    """Make the publication and the slot before a physical clone is taken. It needs only the source."""
    made = o.subscriber(source, None, name, options).reserve(set_replica_identity=set_replica_identity, **options)
    lines = [f"reserved {counted(made.tables, 'table')} in {counted(len(made.slots), 'slot')}"]
    lines.append("The source keeps its WAL from now on. Take the clone, and then: pgsub run --from-clone")
    output.result(made, "\n".join(lines), as_json)


def _verdict(table: TableVerdict) -> list[str]:
    state = "equal" if table.equal else "DIFFERENT"
    if table.repaired:
        state = f"repaired, and {state}"
    lines = [f"{table.name}: {state}, {counted(table.rows, 'row')}"]
    for what, keys in (("missing", table.missing), ("extra", table.extra), ("different", table.different)):
        if not keys:
            continue
        line = f"    {len(keys):,}{'' if table.complete else ' or more'} {what}"
        if table.key:
            values = [f"({','.join(key)})" for key in keys]
            line += f": ({', '.join(table.key)}) = {some(values, 20)}"
        lines.append(line)
    return lines


def _schema_script(findings: list[Finding], summary: str) -> str:
    """A script for the target. A difference that may be intended, or a fix for the source, is only a comment."""
    lines = [f"-- {summary}", "SET check_function_bodies = off;", "SET standard_conforming_strings = on;"]
    for finding in _by_database(findings, lines):
        runs = finding.level == "blocker" and finding.side == "target"
        lines.append(output.printable(f"-- {one_line(f'{finding.message}. {finding.hint if runs else finding.fix}')}"))
        lines += [finding.sql] if runs else []
    return "\n".join(lines)


def _log_progress() -> Callable[[float], None]:
    logged = 0.0

    def tell(share: float) -> None:
        nonlocal logged
        if time.monotonic() - logged > 5 or share == 1:
            logged = time.monotonic()
            log.info("compared %.0f%%", share * 100)

    return tell


@o.taking(o.SERVER, o.TENANT, o.VERIFYING)
def verify(
    source: o.Source,
    target: o.Target,
    name: o.Name = "default",
    repair: Annotated[
        bool, Option("--repair", help="Give the target the source's rows, and replace a lost slot.")
    ] = False,
    as_sql: Annotated[bool, Option("--sql", help="Print one script that fixes the target's schema.")] = False,
    jobs: o.Jobs = DEFAULT_JOBS,
    yes: o.Yes = False,
    as_json: o.Json = False,
    **options: Any,
) -> None:
    """Compare every row and the schemas, exactly, while the application writes. Exits 3 on a difference."""
    subscriber = o.subscriber(source, target, name, options)
    if as_sql and "tables" in options:
        raise Usage("--sql is about the schemas, which --table leaves out")
    if repair:
        output.confirm("Overwrite and delete the target's rows where they differ from the source's?", yes)
    with ExitStack() as stack:
        progress = _log_progress()
        if sys.stderr.isatty():
            from pgsub.cli.display import share_done

            progress = stack.enter_context(share_done("comparing"))
        found = subscriber.verify(repair=repair, jobs=jobs, on_progress=progress, **options)
    differing = [table for table in found.tables if not table.equal or table.repaired]
    lines = [line for table in differing[: report.MOST_TABLES] for line in _verdict(table)]
    if rest := [table.name for table in differing[report.MOST_TABLES :]]:
        lines.append(f"{counted(len(rest), 'more table')}, whose keys --json has: {some(rest, 3)}")
    equal = [table for table in found.tables if table.equal]
    rows = counted(sum(table.rows for table in equal), "row")
    summary = f"{len(equal)} of {counted(len(found.tables), 'table')} equal at {found.lsn}, with {rows}"
    text = "\n".join([*lines, *_findings(found.schema, "SCHEMA"), summary])
    output.result(found, _schema_script(found.schema, summary) if as_sql else text, as_json, verbatim=as_sql)
    raise typer.Exit(0 if found.equal else Blocked.exit_code)


def _question(subscriber: Subscriber, source: str, target: str, options: dict[str, Any]) -> str:
    """By now the warnings may be hours old, and far off the screen."""
    accepting = {keyword: options[keyword] for keyword in o.ACCEPTING if keyword in options}
    warnings = []
    with suppress(Error):  # which the cutover reports, if it minds
        warnings = [each for each in subscriber.check(**accepting).findings if each.level == "warning"]
    lines = _findings([each for each in warnings if each.code is not Code.REVERSE])
    return output.printable("\n".join([*lines, *_addresses(source, target), _FENCE_IT]))


def _addresses(source: str, target: str) -> list[str]:
    return [f"{side}: {conninfos.address(text, side)}" for side, text in (("source", source), ("target", target))]


def _ending(result: Cutover, destination: str) -> list[str]:
    """The last lines: the outcome, what was accepted, and what to do next."""
    paused = "" if result.pause_seconds is None else f", after a pause of {result.pause_seconds:.2f} s"
    lines = [
        {
            "done": f"done{paused}: move the application to the {destination}",
            "rehearsed": f"rehearsed: writes would pause for about {result.pause_seconds} s. Nothing was fenced.",
            "undone": "the cutover is undone: the source takes writes again",
        }[result.outcome]
    ]
    lines += [f"accepted: {', '.join(result.accepted)}"] if result.accepted else []
    if codes := sorted({each.code for each in result.warnings if not each.accepted}):
        lines.append(f"warnings, which are above: {', '.join(codes)}")
    for slot, end in result.carried_slots.items():
        lines.append(f"slot {slot}: read the source's up to {end}, and then the target's from its start")
    if result.deletions:
        left = "source" if destination == "target" else "new database"
        when = ", after pgsub drop" if result.reverse_command else ""
        lines.append(
            f"The {left} keeps the rows that have moved. To delete them{when}, run this there as pgsub's role:"
        )
        lines += [f"    {each}" for each in result.deletions]
    if result.reverse_command and destination != "target":
        lines.append(f"The source keeps WAL for a second attempt. To stream it: {result.reverse_command}")
    elif result.reverse_command:
        lines.append("To stream the reverse subscription, run this, with the passwords in .pgpass or added:")
        lines.append(result.reverse_command)
    elif result.outcome == "done":
        lines.append("Once the application works there, pgsub drop removes what is left of the move.")
    return lines


def _move(call: Callable[..., Cutover], destination: str, as_json: bool, **keywords: Any) -> None:
    """Tell the result as soon as clients can write. If the tidying up has logged anything, end with it once more."""
    logged = 0

    def tell(result: Cutover) -> None:
        nonlocal logged
        steps = (f"{step:8} {seconds:.3f} s" for step, seconds in result.steps.items())
        output.result(result, "\n".join([*_findings(result.warnings), *steps, *_ending(result, destination)]), as_json)
        logged = output.lines_logged()

    try:
        result = call(on_result=tell, **keywords)
    except Error as error:
        if as_json and error.findings:
            output.result({"outcome": "blocked", "findings": list(map(asdict, error.findings))}, "", as_json)
        raise
    if output.lines_logged() > logged + _LINES_TO_SPARE and not as_json:
        output.note("\n".join(_ending(result, destination)))


@o.taking(o.SERVER, o.TENANT, o.SWITCHING, o.CARRYING)
def cutover(
    source: o.Source,
    target: o.Target,
    name: o.Name = "default",
    reverse: o.Reverse = False,
    rehearse: o.Rehearse = False,
    set_replica_identity: o.SetIdentity = False,
    yes: o.Yes = False,
    as_json: o.Json = False,
    **options: Any,
) -> None:
    """Fence the source, drain the stream and finish the target. Move the application once it says done."""
    subscriber = o.subscriber(source, target, name, options)
    output.require_someone_to_ask(yes or rehearse)
    if not (yes or rehearse):
        output.confirm(_question(subscriber, source, target, options), yes)
    options |= {"reverse": reverse, "rehearse": rehearse, "set_replica_identity": set_replica_identity}
    _move(subscriber.cutover, "target", as_json, **options)


@o.taking(o.SERVER, o.SELECTION, o.RUNNING, o.SWITCHING, o.CARRYING)
def migrate(
    source: o.Source,
    target: o.Target,
    name: o.Name = "default",
    jobs: o.Jobs = DEFAULT_JOBS,
    writers: o.Writers = MIGRATE_WRITERS,
    set_replica_identity: o.SetIdentity = False,
    reverse: o.Reverse = False,
    rehearse: o.Rehearse = False,
    log_format: o.LogAs = o.LogFormat.TEXT,
    verbose: o.Verbose = False,
    yes: o.Yes = False,
    as_json: o.Json = False,
    **options: Any,
) -> None:
    """The whole move: check, run, verify, check-queries, ask, cutover. Run it again to go on where it was."""
    output.start_logging(verbose, as_json=log_format is o.LogFormat.JSON)
    subscriber = o.subscriber(source, target, name, options)
    output.require_someone_to_ask(yes or rehearse)

    def confirm() -> bool:
        return yes or typer.confirm(
            f"The stream goes on meanwhile.\n{_question(subscriber, source, target, options)}", err=True
        )

    options |= {"reverse": reverse, "rehearse": rehearse, "set_replica_identity": set_replica_identity}
    _move(subscriber.migrate, "target", as_json, confirm=confirm, jobs=jobs, writers=writers, **options)


@o.taking(o.SERVER, o.TENANT, o.SWITCHING)
def rollback(
    source: o.Source,
    target: o.Target,
    name: o.Name = "default",
    reverse: o.Reverse = False,
    set_replica_identity: o.SetIdentity = False,
    yes: o.Yes = False,
    as_json: o.Json = False,
    **options: Any,
) -> None:
    """Return to the source, with the writes made on the target since cutover --reverse. Or undo an unfinished one."""
    subscriber = o.subscriber(source, target, name, options)
    question = "\n".join([*_addresses(source, target), "Fence the new database, and return to the old one?"])
    output.confirm(output.printable(question), yes)
    options |= {"reverse": reverse, "set_replica_identity": set_replica_identity}
    _move(subscriber.rollback, "original source", as_json, **options)
