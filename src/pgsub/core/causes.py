"""Groups messages that have one cause, so that a person reads it once however many objects it concerns.

pgsub names an object with its schema. So two messages have one cause if they are the same but for such names.
"""

import re
from collections.abc import Callable, Iterable
from typing import TypeVar

T = TypeVar("T")

_PART = r'(?:"(?:[^"]|"")+"|[\w$]+)'
_QUALIFIED = re.compile(rf"{_PART}\.{_PART}(?:\([^()]*\))?")
# These have no schema, and follow the word for their kind.
_UNQUALIFIED = re.compile(
    rf"\b(?:column|constraint|index|policy|trigger|large object|lacks the role) ({_PART})(?![.\w])"
)
_SHOWN_APART = 3


def subject(message: str) -> str:
    """The object that a message is about, or the empty string."""
    if qualified := _QUALIFIED.search(message):
        return qualified[0]
    return found[1] if (found := _UNQUALIFIED.search(message)) else ""


def cause(message: str) -> tuple[str, ...]:
    """Its words, less the names. The server's own errors give those without their schema."""
    names = {part for name in _QUALIFIED.findall(message) for part in re.findall(_PART, name)}
    names.update(_UNQUALIFIED.findall(message))
    bare = {name.strip('"') for name in names}
    return tuple(word for word in re.findall(_PART, _QUALIFIED.sub("", message)) if word.strip('"') not in bare)


def grouped(items: Iterable[T], message: Callable[[T], str]) -> list[list[T]]:
    """In the order of their first appearance. A few with one cause stay apart, each with its own fix."""
    groups: dict[tuple[str, ...], list[T]] = {}
    for item in items:
        groups.setdefault(cause(message(item)), []).append(item)
    shown = []
    for group in groups.values():
        is_one = len(group) > _SHOWN_APART or len(set(map(message, group))) == 1  # as in each of several databases
        shown += [group] if is_one else [[item] for item in group]
    return shown


def others(messages: list[str]) -> str:
    """A line about all but the first."""
    if len(messages) == 1:
        return ""
    names = list(dict.fromkeys(map(subject, messages[1:])))[:3]
    return f"\n{len(messages):,} objects have this cause. Among the others: {', '.join(names)}."
