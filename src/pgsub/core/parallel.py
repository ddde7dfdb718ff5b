"""The one way to run calls side by side, and to wait for them all.

The threads are daemons, so that a call which waits on a server cannot keep an interrupted command alive.
"""

import queue
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TypeVar

T = TypeVar("T")


def in_parallel(
    calls: Sequence[Callable[[], T]],
    has_room: Callable[[int], bool],
    *,
    on_error: Callable[[], None] = lambda: None,
    on_interrupt: Callable[[], None] = lambda: None,
    grace: float | None = None,
) -> list[T]:
    """Return the calls' results. After an error no call begins, and it is raised once those that have begun are over.

    `has_room` is told how many calls are running, and says whether another may begin. Its answer may change over time.
    After an interrupt, the running calls get `grace` seconds to end. None waits for them.
    """
    if len(calls) == 1:
        return [calls[0]()]
    results: dict[int, T] = {}
    errors: list[BaseException] = []
    running: dict[int, threading.Thread] = {}
    ended: queue.SimpleQueue[int] = queue.SimpleQueue()

    def run(number: int) -> None:
        try:
            results[number] = calls[number]()
        except BaseException as error:
            errors.append(error)
            on_error()
        finally:
            ended.put(number)

    try:
        for number in range(len(calls)):
            while not errors and not has_room(len(running)):
                with suppress(queue.Empty):
                    del running[ended.get(timeout=0.1)]
            if errors:
                break
            running[number] = threading.Thread(target=run, args=[number], name="parallel", daemon=True)
            running[number].start()
        while running:
            del running[ended.get()]
    except BaseException:
        on_interrupt()
        for thread in filter(threading.Thread.is_alive, running.values()):
            thread.join(grace and grace / len(running))
        raise
    if errors:
        raise errors[0]
    return [results[number] for number in range(len(calls))]
