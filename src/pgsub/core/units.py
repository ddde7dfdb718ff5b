"""Sizes, rates and durations, as a person writes them."""

import math
import re

from pgsub.core.errors import Usage

_RATE = re.compile(r"(\d+\.?\d*|\.\d+) ?(?:([kmgt])i?b?|b|bytes)?(?:/s)?")
_LOWEST_RATE = 1 << 10


def parse_rate(given: str | float) -> float:
    """Bytes a second, from a number or from text such as 50MB. Zero is a pause, and `none` is infinity."""
    text = str(given).strip().lower()
    if text in ("none", "inf"):
        return math.inf
    if not (found := _RATE.fullmatch(text)):
        raise Usage(f"--max-rate {given} is no rate", hint="Give bytes a second, such as 50MB, or 0 to pause, or none.")
    rate = float(found[1]) * (1 << 10 * " kmgt".index(found[2] or " "))
    if 0 < rate < _LOWEST_RATE:
        raise Usage(f"--max-rate {given} is less than 1 kB a second", hint="Add a unit, as in 50MB.")
    return rate


def size(count: float | None) -> str:
    if count is None:
        return "-"
    for unit in ("B", "kB", "MB", "GB"):
        if count < 1024:
            return f"{count:.{1 if unit != 'B' and count < 10 else 0}f} {unit}"
        count /= 1024
    return f"{count:.1f} TB"


def duration(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    if seconds < 60:
        return f"{seconds:.1f} s"
    minutes = int(seconds // 60)
    if minutes >= 48 * 60:
        return f"{minutes // (24 * 60):,} days"
    return f"{minutes // 60} h {minutes % 60} min" if minutes >= 60 else f"{minutes} min {seconds % 60:.0f} s"


def limit(rate: float) -> str:
    return "not limited" if rate == math.inf else f"limited to {size(rate)}/s" if rate else "paused"
