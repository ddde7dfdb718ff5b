"""The one way to follow links, such as those from tables to their parents, to their end."""

from collections.abc import Callable, Iterable
from typing import TypeVar

T = TypeVar("T")


def closure(start: Iterable[T], step: Callable[[T], Iterable[T]]) -> set[T]:
    """These, and all that `step` leads to from them."""
    found: set[T] = set()
    waiting = list(start)
    while waiting:
        if (each := waiting.pop()) not in found:
            found.add(each)
            waiting += step(each)
    return found
