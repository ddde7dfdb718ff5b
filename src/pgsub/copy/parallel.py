"""Runs tasks on a changing number of connections.

A connection serves one task at a time. If the server refuses another connection, the existing ones do all the work.
"""

import logging
import math
from collections.abc import Callable, Iterable
from functools import partial
from typing import TypeVar

from pgsub.core.errors import Transient
from pgsub.core.parallel import in_parallel

log = logging.getLogger(__name__)

Connection = TypeVar("Connection")
Task = TypeVar("Task")


def on_connections(
    work: Callable[[Connection, Task], None],
    tasks: Iterable[Task],
    first: Connection,
    another: Callable[[], Connection],
    jobs: Callable[[], int],
) -> None:
    """Run each task on an idle connection, at most `jobs()` at once. After an error, no further task is started."""
    idle = [first]
    opened = 1
    limit = math.inf

    def has_room(running: int) -> bool:
        nonlocal opened, limit
        if running == opened < min(limit, jobs()):
            try:
                idle.append(another())
                opened += 1
            except Transient as error:
                log.warning("going on with fewer jobs: %s", error.message)
                limit = opened
        return running < min(opened, jobs())

    def run(task: Task) -> None:
        connection = idle.pop()
        work(connection, task)
        idle.append(connection)

    in_parallel([partial(run, task) for task in tasks], has_room)
