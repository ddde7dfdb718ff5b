"""A cutover needs a runner to drain the stream, and starts one if none is alive."""

import logging
import os
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from pgsub.core.polling import poll
from pgsub.pg import programs
from pgsub.pg.sessions import Endpoints, Session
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
    log.info("no runner is alive, so one is started for the time being")
    first = databases[0][0]
    addresses = {"PGSUB_SOURCE": first.source_conninfo, "PGSUB_TARGET": first.target_conninfo}
    command = programs.python("-m", "pgsub.cli.child_runner", str(os.getpid()), first.name, first.database)
    nowhere = subprocess.DEVNULL
    with subprocess.Popen(command, env=os.environ | addresses, stdin=nowhere, stdout=nowhere, stderr=nowhere) as runner:
        try:
            poll(lambda: runner.poll() is not None or all_alive())  # Its start may take long on a busy machine.
            yield
        finally:
            runner.terminate()
