"""The distinct statements of one database, each with its share of the work and a few examples. No I/O.

Its memory is bounded, however long a log is. What does not fit is counted.
"""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache

from pgsub.move.queries import text
from pgsub.move.queries.verdicts import Obstacle

LONGEST_STATEMENT = 1 << 20
_MOST_STATEMENTS = 20_000
_MOST_CHARACTERS = 24 << 20

_SHORT = 4000
_shape_of_short = lru_cache(2000)(text.shape)  # With its values apart, a driver sends the same text again and again.

_SET = re.compile(
    r"""(?:re)?set \s+ (?P<local>local\s+)? (?:session\s+)? (?P<name>search_path|role|authorization)
        \s* (?:to\b|=)? \s* (?P<value>.*)""",
    re.IGNORECASE | re.DOTALL | re.VERBOSE,
)
_END = re.compile(r"(commit|end|abort|rollback(?! to))\b", re.IGNORECASE)
_NAME = re.compile(r"""'((?:[^']|'')*)'|"((?:[^"]|"")*)"|([^\s,]+)""")


@dataclass(frozen=True, slots=True)
class Sender:
    """Who has sent a statement. With no `login` it is pgsub's own role, and None is a role that the log omits."""

    login: str | None = ""
    role: str = ""  # after SET ROLE
    search_path: str | None = None  # after SET search_path


@dataclass(slots=True)
class Statement:
    shape: str
    sender: Sender
    calls: int = 0
    milliseconds: float = 0.0
    examples: list[str] = field(default_factory=list)  # each with its values, where they are known


@dataclass
class Room:
    """What all workloads together may still take."""

    statements: int = _MOST_STATEMENTS
    characters: int = _MOST_CHARACTERS


class Workload:
    def __init__(self, room: Room, codec: str = "utf-8") -> None:
        self._room = room
        self.codec = codec  # of the database, in which the server logs its statements
        self.statements: dict[tuple[Sender, str], Statement] = {}
        self.passed_over: Counter[Obstacle] = Counter()  # those that are not kept, and so are counted each time

    def add(
        self, sender: Sender, shape: str, example: str, most_examples: int, values: Mapping[str, str] | None = None
    ) -> Statement | None:
        """The caller counts the calls and their time."""
        if not text.is_plannable(shape):
            self.passed_over[Obstacle.NO_PLAN] += 1
            return None
        room = self._room
        if not (statement := self.statements.get((sender, shape))):
            if len(example) > LONGEST_STATEMENT or room.statements <= 0 or room.characters <= 0:
                self.passed_over[Obstacle.TOO_MUCH] += 1
                return None
            statement = self.statements[sender, shape] = Statement(shape, sender)
            room.statements -= 1
            room.characters -= len(shape)
        # Further examples leave half of the room to further statements.
        is_wanted = len(statement.examples) < most_examples and room.characters > _MOST_CHARACTERS // 2
        if is_wanted or not statement.examples:
            example = text.trimmed(text.with_values(example, values) if values else example)
            if example not in statement.examples:
                statement.examples.append(example)
                room.characters -= len(example)
        return statement


class Client:
    """One session of a log or a script. It follows the SET commands that change what later statements mean."""

    def __init__(self, workload: Workload, login: str | None, most_examples: int) -> None:
        self._workload = workload
        self._most_examples = most_examples
        self._at_login = self._of_session = self._sender = Sender(login)
        self._last: list[Statement] = []

    def sends(self, message: str, values: Mapping[str, str] | None = None) -> None:
        shape = _shape_of_short(message) if len(message) < _SHORT else text.shape(message)
        parts = [(shape, message)]
        if ";" in shape:
            parts = [(text.shape(part), part) for part in text.split(message) or ()]
        self._last = []
        for shape, part in (each for each in parts if each[0]):
            if statement := self._workload.add(self._sender, shape, part, self._most_examples, values):
                statement.calls += 1
                self._last.append(statement)
            else:
                self._follow(shape, part)

    def took(self, milliseconds: float) -> None:
        """The time of the last message."""
        for statement in self._last:
            statement.milliseconds += milliseconds / len(self._last)
        self._last = []

    def _follow(self, shape: str, command: str) -> None:
        if _END.match(shape):
            self._sender = self._of_session
        elif shape.lower() == "discard all":
            self._sender = self._of_session = self._at_login
        elif shape.lower() == "reset all":
            self._sender = self._of_session = replace(self._of_session, search_path=None)
        elif _SET.match(shape) and (found := _SET.match(text.trimmed(command))):
            self._sender = _after(self._sender, found["name"].lower(), found["value"])
            if not found["local"]:
                self._of_session = _after(self._of_session, found["name"].lower(), found["value"])


def _after(sender: Sender, setting: str, value: str) -> Sender:
    names = [
        string.replace("''", "'") or quoted.replace('""', '"') or bare.lower()
        for string, quoted, bare in _NAME.findall(value)
    ]
    is_reset = value.lower() in ("", "default") or names == ["none"]
    if setting == "search_path":
        path = ", ".join('"' + name.replace('"', '""') + '"' for name in names)
        return replace(sender, search_path=None if is_reset else path)
    return replace(sender, role="" if is_reset or not names else names[0])
