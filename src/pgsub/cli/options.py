"""Options that several commands share."""

from collections.abc import Callable
from enum import StrEnum, auto
from functools import wraps
from inspect import Parameter, Signature, signature
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

from typer import Argument, Option
from typer.models import OptionInfo

from pgsub.apply.policy import OnConflict, OnMissing
from pgsub.apply.read_ahead import DEFAULT_READERS
from pgsub.cli import option_file, output
from pgsub.move.cutover.options import DEFAULT_MAX_PAUSE
from pgsub.runner.options import DEFAULT_SNAPSHOT_AGE

if TYPE_CHECKING:
    from pgsub.api import Subscriber


class LogFormat(StrEnum):
    TEXT = auto()
    JSON = auto()


def _log_as(log_format: LogFormat) -> LogFormat:
    """Set up logging before the other options are read, so that an error in them has this format too."""
    output.start_logging(as_json=log_format == LogFormat.JSON)
    return log_format


_ADDRESSES = 3  # --source, --target and --name lead every command's help
_CONNINFO = "a URI, key=value pairs or service=NAME. An empty string leaves it all to the PG* variables."

Source = Annotated[str, Option(envvar="PGSUB_SOURCE", metavar="CONN", help=f"The source database: {_CONNINFO}")]
Target = Annotated[str, Option(envvar="PGSUB_TARGET", metavar="CONN", help="The target database, in the same way.")]
OptionalTarget = Annotated[
    str | None,
    Option("--target", envvar="PGSUB_TARGET", metavar="CONN", help="The target database. A reservation has none."),
]
Name = Annotated[str, Option("--name", envvar="PGSUB_NAME", metavar="NAME", help="The subscription's name.")]
Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]
Yes = Annotated[bool, Option("--yes", "-y", help="Do not ask first. Required where there is no terminal.")]
Patterns = Annotated[list[str], Argument(metavar="TABLE...", help="Tables, as patterns of pg_dump.")]
SetIdentity = Annotated[
    bool,
    Option("--set-replica-identity", help="Set REPLICA IDENTITY FULL on tables with none, while they are subscribed."),
]
Jobs = Annotated[int, Option("--jobs", "-j", metavar="N", help="Tables, chunks and indexes to work on at once.")]
LogAs = Annotated[LogFormat, Option(callback=_log_as, is_eager=True, help="Of the lines on stderr.")]
_VERBOSE = "Log more, and the traceback of an internal error."
Verbose = Annotated[bool, Option("--verbose", "-v", help=_VERBOSE)]


class Flag(NamedTuple):
    """An option that a command passes on to the library, as the keyword under which its group lists it."""

    kind: object
    option: OptionInfo
    default: object = None


Group = dict[str, Flag]


def _switch(flag: str, text: str) -> Flag:
    return Flag(bool, Option(flag, help=text), False)


def _repeatable(*flags: str, metavar: str, text: str) -> Flag:
    return Flag(list[str] | None, Option(*flags, metavar=metavar, help=text))


SERVER: Group = {
    "all_databases": _switch("--all-databases", "Take every database of the source's server, and its roles."),
    "exclude_databases": _repeatable("--exclude-database", metavar="PATTERN", text="Leave these databases out."),
}
SELECTION: Group = {
    "tables": _repeatable("--table", "-t", metavar="PATTERN", text="Take these tables."),
    "schemas": _repeatable("--schema", "-n", metavar="PATTERN", text="Take these schemas' tables."),
    "exclude_tables": _repeatable("--exclude-table", "-T", metavar="PATTERN", text="Leave these out."),
    "exclude_table_data": _repeatable(
        "--exclude-table-data", metavar="PATTERN", text="Bring these without their rows, old or new."
    ),
    "skip_objects": _repeatable(
        "--skip-object", metavar="PATTERN", text="Leave out any object, with what depends on it."
    ),
    "tenants": _repeatable("--tenant", metavar="COLUMN=VALUE", text="Take only this tenant's rows, and shared tables."),
    "publications": _repeatable("--publication", metavar="NAME", text="Follow a publication of yours instead."),
    "origin": Flag(
        str | None, Option(metavar="any|none", help="With none, pass over what replication has written on the source.")
    ),
    "no_copy_data": _switch("--no-copy-data", "Copy nothing, and stream only new changes."),
    "follow_ddl": _switch("--follow-ddl", "Follow schema changes. It can be turned on later."),
    "widen_keys": _switch("--widen-keys", "Make integer keys bigint on the target, with what refers to them."),
    "map_schemas": _repeatable("--map-schema", metavar="OLD=NEW", text="Give a schema another name on the target."),
    "map_tables": _repeatable(
        "--map-table", metavar="OLD=NEW", text="Write a table to one of yours with another name."
    ),
    "roles": _switch("--roles", "Bring the source's roles too, with passwords, memberships and settings."),
    "failover": _switch("--failover", "Make slots that survive the source's failover (17+)."),
    "from_clone": _switch("--from-clone", "The target is a physical copy, made after pgsub reserve. Copy nothing."),
    "clone_lsn": Flag(str | None, Option(metavar="LSN", help="Where the clone's recovery ended, if it cannot tell.")),
    "adopt": Flag(
        str | None, Option(metavar="SUBSCRIPTION", help="Take over this built-in subscription of the target.")
    ),
}
TENANT: Group = {
    "tenants": _repeatable("--tenant", metavar="COLUMN=VALUE", text="Refuse the move of any other tenant.")
}
RESERVING: Group = {
    keyword: SELECTION[keyword]
    for keyword in ("tables", "schemas", "exclude_tables", "skip_objects", "follow_ddl", "failover")
}
GENTLE: Group = {
    "max_rate": Flag(str | None, Option(metavar="RATE", help="Read at most this much a second, such as 50MB.")),
    "max_snapshot_age": Flag(
        float,
        Option(metavar="SECONDS", help="Hold back vacuum and WAL for about this long at most."),
        DEFAULT_SNAPSHOT_AGE,
    ),
}
VERIFYING: Group = {
    "tables": _repeatable("--table", "-t", metavar="PATTERN", text="Compare only these tables' rows."),
    **GENTLE,
}
RUNNING: Group = {
    **GENTLE,
    "on_conflict": Flag(OnConflict, Option(help="On a duplicate key: whose row stays."), OnConflict.STOP),
    "on_missing": Flag(OnMissing, Option(help="On an update of a row that the target lacks."), OnMissing.STOP),
    "read_ahead": Flag(
        int, Option(metavar="N", help="Connections that fetch pages from a slow target's disk."), DEFAULT_READERS
    ),
    "metrics": Flag(str | None, Option(metavar="HOST:PORT", help="Serve /metrics and /health.")),
}
ACCEPTING: Group = {
    "accept": _repeatable("--accept", metavar="CODE", text="Let the findings of this kind pass."),
    "accept_differences": _switch("--accept-differences", "Let all kinds pass that can be accepted."),
}
SWITCHING: Group = {
    "max_pause": Flag(
        float,
        Option(metavar="SECONDS", help="Lift the fence and give up rather than pause for longer."),
        DEFAULT_MAX_PAUSE,
    ),
    **ACCEPTING,
    "pgbouncers": _repeatable(
        "--pgbouncer", metavar="CONSOLE", text="Pause, switch and resume this PgBouncer's pools."
    ),
    "switch_command": Flag(str | None, Option(metavar="CMD", help="Points the clients at $PGSUB_SWITCH_TO.")),
}
CARRYING: Group = {
    "carry_slots": _repeatable(
        "--carry-slot", metavar="NAME", text="Give this slot of the source a successor on the target."
    ),
}
Reverse = Annotated[bool, Option("--reverse", help="Keep the other database up to date afterwards, to return to it.")]
Writers = Annotated[int, Option(metavar="N", help="Connections that write a backlog. Readers may see part of a batch.")]
Rehearse = Annotated[bool, Option("--rehearse", help="Time the steps, and fence nothing.")]


def _be_verbose(verbose: bool) -> None:
    if verbose:
        output.start_logging(verbose=True)


_CONFIG = Option(
    "--config",
    envvar="PGSUB_CONFIG",
    metavar="FILE",
    callback=option_file.load,
    is_eager=True,
    help="Read options from a TOML file.",
)
_OF_EVERY_COMMAND: Group = {
    "config": Flag(str | None, _CONFIG),
    "verbose": Flag(bool, Option("--verbose", "-v", callback=_be_verbose, help=_VERBOSE), False),
}


def with_common_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add the options that do their work as they are read, unless the command has them itself."""
    own = signature(command).parameters
    added = {keyword: flag for keyword, flag in _OF_EVERY_COMMAND.items() if keyword not in own}

    @wraps(command)
    def call(**given: object) -> None:
        command(**{keyword: value for keyword, value in given.items() if keyword not in added})

    call.__signature__ = Signature([*own.values(), *_parameters(added)])  # type: ignore[attr-defined]
    return call


def _parameters(flags: Group) -> list[Parameter]:
    return [
        Parameter(keyword, Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[kind, option])
        for keyword, (kind, option, default) in flags.items()
    ]


def subscriber(source: str, target: str | None, name: str, options: dict[str, Any]) -> "Subscriber":
    """This takes the options of SERVER and TENANT out of `options`."""
    from pgsub.api import Subscriber  # which `run` does without

    return Subscriber(
        source, target, name, **{keyword: options.pop(keyword) for keyword in (*SERVER, *TENANT) if keyword in options}
    )


def taking(*groups: Group) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Give a command these groups of options. It gets those that have a value in its `**options`."""
    flags = {keyword: flag for group in groups for keyword, flag in group.items()}

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @wraps(command)
        def call(**given: object) -> None:
            command(**{keyword: value for keyword, value in given.items() if value is not None or keyword not in flags})

        own = [each for each in signature(command).parameters.values() if each.kind is not Parameter.VAR_KEYWORD]
        shared = _parameters(flags)
        own = [each.replace(kind=Parameter.KEYWORD_ONLY) for each in own]
        call.__signature__ = Signature([*own[:_ADDRESSES], *shared, *own[_ADDRESSES:]])  # type: ignore[attr-defined]
        return call

    return decorate
