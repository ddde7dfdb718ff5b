"""The one way to wait for what sends no signal: to look again, at growing intervals."""

import math
import time
from collections.abc import Callable, Iterator


def attempts(seconds: float = math.inf, *, longest_pause: float = 0.02) -> Iterator[float]:
    """Yield the seconds that have passed: at once, and then again and again until the time is over.

    A pause is a quarter of the time so far, so a short wait ends soon after its cause, and a long one costs little.
    """
    began = time.monotonic()
    while True:
        yield time.monotonic() - began
        if (waited := time.monotonic() - began) >= seconds:
            return
        time.sleep(min(longest_pause, 0.002 + waited / 4))


def poll(condition: Callable[[], object], seconds: float = math.inf) -> bool:
    """Wait until the condition holds. Returns False if the time is over first."""
    return any(condition() for _ in attempts(seconds))


def backoff(failures: int) -> float:
    """Seconds to wait after so many failures in a row."""
    return min(5.0, 0.1 * 2.0 ** min(failures, 6))
