"""Runs the same step for several databases at the same time."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

from pgsub.core.parallel import in_parallel
from pgsub.pg.sessions import Endpoints

T = TypeVar("T")


def side_by_side(
    steps: Sequence[tuple[Endpoints, Callable[[], T]]], at_once: int, **handlers: Callable[[], None]
) -> list[T]:
    """Run the steps with `in_parallel`, which gets the handlers. An error names its database."""

    def named(endpoints: Endpoints, step: Callable[[], T]) -> T:
        with endpoints.naming_errors():
            return step()

    calls = [partial(named, *each) for each in steps]
    return in_parallel(calls, lambda running: running < at_once, grace=2.0, **handlers)
