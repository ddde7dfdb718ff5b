"""Runs the same step for several databases at the same time."""

import queue
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TypeVar

from pgsub.pg.sessions import Endpoints

T = TypeVar("T")
_GRACE_SECONDS = 2.0


def side_by_side(
    steps: Sequence[tuple[Endpoints, Callable[[], T]]],
    at_once: int,
    on_error: Callable[[], None] = lambda: None,
    on_interrupt: Callable[[], None] = lambda: None,
) -> list[T]:
    """Return the steps' results, or raise the first error once those that have begun are over. It names its database.

    The threads are daemons, so that a step which waits on a server cannot keep an interrupted command alive.
    """
    if len(steps) == 1:
        with steps[0][0].naming_errors():
            return [steps[0][1]()]
    waiting: queue.SimpleQueue[int] = queue.SimpleQueue()
    for number in range(len(steps)):
        waiting.put(number)
    results: dict[int, T] = {}
    errors: list[BaseException] = []

    def work() -> None:
        with suppress(queue.Empty):
            while not errors:
                endpoints, step = steps[number := waiting.get_nowait()]
                try:
                    with endpoints.naming_errors():
                        results[number] = step()
                except Exception as error:
                    errors.append(error)
                    on_error()

    threads = [threading.Thread(target=work, name="database", daemon=True) for _ in range(min(at_once, len(steps)))]
    try:
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    except BaseException as interrupt:
        errors.insert(0, interrupt)
        on_interrupt()
        for thread in filter(threading.Thread.is_alive, threads):
            thread.join(_GRACE_SECONDS / len(threads))
    if errors:
        raise errors[0]
    return [results[number] for number in range(len(steps))]
