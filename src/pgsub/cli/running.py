"""The command `run`. Its process becomes the launcher, where the library has to start a new one."""

import signal
import sys
import threading
from contextlib import ExitStack
from typing import Annotated, Any

from setproctitle import setproctitle
from typer import Option

from pgsub.cli import output
from pgsub.cli.options import (
    RUNNING,
    SELECTION,
    SERVER,
    Jobs,
    LogAs,
    LogFormat,
    Name,
    SetIdentity,
    Source,
    Target,
    Verbose,
    Writers,
    taking,
)
from pgsub.move import running
from pgsub.pg.sessions import Endpoints
from pgsub.runner.options import DEFAULT_JOBS
from pgsub.source.selection import Definition


@taking(SERVER, SELECTION, RUNNING)
def run(
    source: Source,
    target: Target,
    name: Name = "default",
    jobs: Jobs = DEFAULT_JOBS,
    writers: Writers = 1,
    no_loop: Annotated[bool, Option("--no-loop", help="Exit on the first error.")] = False,
    set_replica_identity: SetIdentity = False,
    endpos: Annotated[str | None, Option(metavar="LSN|now", help="Exit once all up to here is applied.")] = None,
    log_format: LogAs = LogFormat.TEXT,
    verbose: Verbose = False,
    **options: Any,
) -> None:
    """Create the subscription if it is new, copy the tables, and stream until stopped."""
    output.start_logging(verbose, as_json=log_format is LogFormat.JSON)
    limits = {keyword: options.pop(keyword) for keyword in (*RUNNING, "failover") if keyword in options}
    definition = Definition(**options).checked()
    endpoints = Endpoints(source, target, name, tenants=definition.tenants)
    stop = threading.Event()
    setproctitle(f"pgsub run {name}")
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: stop.set())
    with ExitStack() as stack:
        show = None
        if sys.stderr.isatty() and log_format is LogFormat.TEXT:
            from pgsub.cli.display import progress

            show = stack.enter_context(progress())
        running.run(
            endpoints,
            definition,
            jobs=jobs,
            writers=writers,
            loop=not no_loop,
            set_replica_identity=set_replica_identity,
            endpos=endpos,
            stop=stop,
            on_ready=output.tell_systemd_ready,
            on_status=show,
            **limits,
        )
