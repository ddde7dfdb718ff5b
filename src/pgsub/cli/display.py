"""The terminal's view of a run: the whole, and a bar for each table that is at work."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress import Progress
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from pgsub.cli import report
from pgsub.cli.output import printable
from pgsub.core.findings import counted
from pgsub.subscription import summary
from pgsub.subscription.status import Status


def render(status: Status, height: int) -> RenderableType:
    """Draw a status. A name that is too long wraps, so that nothing is cut off."""
    whole = [Text(f"{status.name}: {report.phase(status)}", "bold"), *map(Text, summary.headline(status))]
    notes = [Text(printable(line), "yellow") for line in summary.waits(status)]
    notes += [Text(printable(problem.message), "red") for problem in report.problems(status)[:2]]
    grid = Table.grid(padding=(0, 2))
    grid.add_column(overflow="fold")
    grid.add_column(width=10)
    grid.add_column(justify="right", no_wrap=True)
    grid.add_column(overflow="fold")
    at_work = [table for table in report.notable(status) if not table.error]
    for table in at_work[: max(1, min(report.MOST_TABLES, height // 4))]:
        bar = ProgressBar(1, table.progress, width=10)
        grid.add_row(Text(printable(table.name)), bar, counted(table.copied_rows, "row"), report.doing(table))
    return Group(*whole, grid, *notes)


@contextmanager
def progress() -> Iterator[Callable[[Status], None]]:
    """Yield a function that redraws the status. No thread is started, since workers are forked from this process."""
    console = Console(stderr=True)
    with Live(console=console, auto_refresh=False, redirect_stdout=False) as live:
        yield lambda status: live.update(render(status, console.height), refresh=True)


@contextmanager
def share_done(label: str) -> Iterator[Callable[[float], None]]:
    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(label, total=1)
        yield lambda share: bar.update(task, completed=share)
