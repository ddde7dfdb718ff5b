"""A cutover needs a runner to drain the stream, and starts one if none is alive."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from pgsub.core.polling import poll
from pgsub.move import running
from pgsub.pg.sessions import Endpoints, Session
from pgsub.runner import process
from pgsub.source.selection import Definition
from pgsub.state import locks

log = logging.getLogger(__name__)


@contextmanager
def ensured(databases: Sequence[tuple[Endpoints, Session]]) -> Iterator[None]:
    """Each database comes with a session on its target. A runner that this starts ends with the block."""

    def all_alive() -> bool:
        return all(locks.runner(target.state) is not None for endpoints, target in databases)

    if all_alive():
        yield
        return
    log.info("no runner is alive, so one is started, which ends with this command")
    # The runner finds the definition in the subscription, and needs to know only whether it is a whole server's.
    first = databases[0][0]
    servers = Endpoints(first.source_conninfo, first.target_conninfo, first.name)
    run = partial(running.run, servers, Definition(all_databases=bool(first.database)))
    with process.in_background(first.name, run, ()) as runner:
        poll(lambda: runner.is_over or all_alive())  # Its start may take long on a busy machine.
        yield
