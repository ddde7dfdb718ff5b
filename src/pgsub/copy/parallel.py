"""Runs tasks on a changing number of connections.

A connection serves one task at a time. If the server refuses another connection, the existing ones do all the work.
"""

import logging
import math
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import TypeVar

from pgsub.core.errors import Transient

log = logging.getLogger(__name__)

Connection = TypeVar("Connection")
Task = TypeVar("Task")


def in_parallel(
    work: Callable[[Connection, Task], None],
    tasks: Iterable[Task],
    first: Connection,
    another: Callable[[], Connection],
    jobs: Callable[[], int],
) -> None:
    """Run each task on an idle connection, at most `jobs()` at once. After an error, no further task is started."""
    waiting = deque(tasks)
    idle = [first]
    running: dict[Future[None], Connection] = {}
    connection_limit = math.inf
    with ThreadPoolExecutor(max(1, len(waiting))) as threads:
        while waiting or running:
            while waiting and len(running) < min(connection_limit, jobs()):
                try:
                    connection = idle.pop() if idle else another()
                except Transient as error:
                    log.warning("going on with fewer jobs: %s", error.message)
                    connection_limit = len(running)
                    break
                running[threads.submit(work, connection, waiting.popleft())] = connection
            for future in wait(running, 0.1, FIRST_COMPLETED).done:
                future.result()
                idle.append(running.pop(future))
