"""The list of commands, and how one is run. A command's module is loaded only when the command is looked up."""

import signal
from collections.abc import Iterator, Mapping
from importlib import import_module
from typing import Annotated, Any

import typer
from typer import Option
from typer.main import get_command

from pgsub.cli import output
from pgsub.cli.options import with_common_options
from pgsub.core.errors import Usage, explain, one_line
from pgsub.pg.protocol import loop

# Each command's module, in the order of --help.
_MODULES = {
    "demo": "commands",
    **dict.fromkeys(("migrate", "check", "reserve"), "migration"),
    "run": "running",
    **dict.fromkeys(("status", "throttle", "wait", "add", "remove", "resync", "refresh"), "commands"),
    **dict.fromkeys(("resolve", "skip"), "commands"),
    "verify": "migration",
    "check-queries": "queries",
    **dict.fromkeys(("cutover", "rollback"), "migration"),
    "drop": "commands",
}

app = typer.Typer(rich_markup_mode=None, context_settings={"max_content_width": 110})


class _Commands(Mapping[str, Any]):
    def __getitem__(self, name: str) -> Any:
        function = getattr(import_module(f"pgsub.cli.{_MODULES[name]}"), name.replace("-", "_"))
        # Click would cut a long first sentence short in the list of commands. One that it is given, it wraps.
        summary = function.__doc__.split(". ")[0].split(".\n")[0].rstrip(".") + "."
        alone = typer.Typer(rich_markup_mode=None, add_completion=False)
        alone.command(name, short_help=summary)(with_common_options(function))
        return get_command(alone)

    def __iter__(self) -> Iterator[str]:
        return iter(_MODULES)

    def __len__(self) -> int:
        return len(_MODULES)


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"pgsub {version('pgsub')} (row loop: {'compiled' if loop.COMPILED else 'Python'})")
        raise typer.Exit


@app.callback()
def _start(
    _: Annotated[bool, Option("--version", callback=_print_version, is_eager=True, help="Show the version.")] = False,
) -> None:
    """A PostgreSQL logical-replication subscriber that runs outside the server.

    Exit codes: 0 done, 1 a retry may help, 2 wrong usage, 3 a person is needed, 130 interrupted.
    """
    output.start_logging()
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is signal.SIG_DFL:
            signal.signal(number, signal.default_int_handler)  # so that a cutover lifts its fence


def execute() -> int:
    """Run the command in `sys.argv`. Returns the exit code."""
    group: Any = get_command(app)
    group.commands = _Commands()
    try:
        return int(group(prog_name="pgsub", standalone_mode=False) or 0)
    except KeyboardInterrupt:
        return 130  # as typer does for one that comes while the command runs
    except (typer.Abort, BrokenPipeError):
        return 1
    except Exception as error:
        if hasattr(error, "format_message"):  # an error of the argument parser
            error = Usage(one_line(error.format_message()), hint="See: pgsub --help")
        return output.fail(explain(error))
