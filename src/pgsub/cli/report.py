"""A subscription's status as plain text: first the whole, then the tables that are at work or in trouble."""

from pgsub.core import causes
from pgsub.core.errors import Error
from pgsub.core.findings import counted, some
from pgsub.core.phases import Phase
from pgsub.core.sync import TableState
from pgsub.core.units import duration, size
from pgsub.subscription import summary
from pgsub.subscription.status import ROLLED_BACK, Status, TableStatus

MOST_TABLES = 10
_STATES = {
    TableState.INIT: "waiting",
    TableState.DATASYNC: "copying",
    TableState.FINISHEDCOPY: "copied",
    TableState.SYNCWAIT: "handing over",
    TableState.CATCHUP: "handing over",
    TableState.SYNCDONE: "handed over",
    TableState.READY: "ready",
}


def phase(status: Status) -> str:
    return status.progress.phase.replace("_", " ")


def doing(table: TableStatus) -> str:
    if table.error:
        return "failed"
    if table.state == TableState.DATASYNC and table.copied_rows and table.activity == "copying":
        left = f", {duration(table.seconds_left)} left" if table.seconds_left is not None else ""
        return f"{table.progress:.0%}{left}"
    return table.activity or _STATES[TableState(table.state)]


def notable(status: Status) -> list[TableStatus]:
    """The tables that have a worker, with those that are being copied first, and then the tables with an error."""
    at_work = [table for table in status.tables if table.activity and not table.error]
    at_work.sort(key=lambda table: (table.progress in (0, 1), -table.copied_bytes))
    return [*at_work, *(table for table in status.tables if table.error)]


def problems(status: Status) -> list[Error]:
    """The status's problems, with those that have the same cause merged."""
    found = []
    for group in causes.grouped(status.problems, lambda problem: problem.message):
        message = group[0].message + causes.others([problem.message for problem in group])
        found.append(Error(message, group[0].detail, group[0].hint))
    return found


def _columns(rows: list[tuple[str, ...]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["", *("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)] if len(rows) > 1 else []


def _tables(status: Status, everything: bool) -> list[str]:
    tables = status.tables if everything else notable(status)[:MOST_TABLES]
    rows = [(table.name, f"{table.copied_rows:,}", size(table.copied_bytes), doing(table)) for table in tables]
    lines = _columns([("TABLE", "ROWS COPIED", "BYTES", "STATE"), *rows])
    if tables and (rest := len(status.tables) - len(tables)):
        lines.append(f"status --all lists {counted(rest, 'other table')}")
    again = [
        table for table in status.tables if table.recopy_reason and (everything or table.state != TableState.READY)
    ]
    for group in causes.grouped(again, lambda table: str(table.recopy_reason)):
        lines.append(f"{some([table.name for table in group], 3)}: copied again, since {group[0].recopy_reason}")
    return lines


def _details(status: Status) -> list[str]:
    slots = [(slot.name, "yes" if slot.active else "no", size(slot.retained_bytes)) for slot in status.slots]
    positions = f"applied up to {status.applied_lsn or '-'}, source at {status.source_lsn or '-'}"
    return [positions, *_columns([("SLOT", "ACTIVE", "RETAINED WAL"), *slots])]


def text(status: Status, *, everything: bool = False) -> str:
    if status.cutover == ROLLED_BACK:
        return f"subscription {status.name}: rolled back. The application belongs on its source."
    if status.cutover == Phase.DONE and status.healthy:
        return f"subscription {status.name}: cut over. The application belongs on its target."
    lines = [f"subscription {status.name}: {'healthy' if status.healthy else 'UNHEALTHY'}, {phase(status)}"]
    lines[0] += f", {counted(len(status.databases), 'database')}" if status.databases else ""
    if status.progress.phase == "reserved":
        lines.append("no clone has taken it up yet")
    lines += [*summary.headline(status), *summary.waits(status)]
    if status.runner:
        lines.append(f"runner: pid {status.runner.pid} on {status.runner.host}")
    if status.conflicts:
        lines.append("conflicts recorded: " + ", ".join(f"{n} {kind}" for kind, n in sorted(status.conflicts.items())))
    if status.unsubscribed_tables:
        lines.append(f"on the source and not yet subscribed: {some(status.unsubscribed_tables, 3)}")
    lines += _details(status) if everything else ()
    lines += _tables(status, everything)
    if written := [table.name for table in status.tables if table.written_by_others]:
        lines += ["", f"WARNING: someone else has written to {some(written, 3)} on the target"]
        lines.append("HINT: pgsub verify shows whether rows differ, and verify --repair mends them.")
    for problem in problems(status):
        lines += ["", f"PROBLEM: {problem}"]
    return "\n".join(lines)
