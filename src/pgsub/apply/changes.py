"""Turns changes into one statement each.

Most changes of a table need the same statement with other values. The row loop tells which do, by a few bytes that it
calls their signature. So only the first change with each signature is decoded here, and has its SQL composed.
"""

from bisect import bisect_right
from collections.abc import Iterator, Mapping
from functools import cached_property, partial
from typing import NamedTuple

from pgsub.apply import statements
from pgsub.apply.binding import Binding
from pgsub.apply.pipeline import Statement
from pgsub.apply.policy import Policy, Rejection
from pgsub.apply.statements import Template, Verdict
from pgsub.core.errors import Blocked
from pgsub.pg.protocol import loop
from pgsub.pg.protocol.pgoutput import Begin, Kind, RowChange, decode, decode_change

_AT_ONCE = 500  # This many messages are taken apart in one call.


class RowStep(NamedTuple):
    place: int  # Its message's index in the log.
    statement: Statement
    verdict: Verdict | None


class Changes:
    """The changes of a log whose tables are among the bindings."""

    def __init__(self, log: list[bytes], bindings: Mapping[int, Binding], policy: Policy) -> None:
        self._log = log
        self._bindings = bindings
        self._policy = policy
        self._layouts = {relid: (binding.width, binding.telling_places) for relid, binding in bindings.items()}

    def steps(self, places: range) -> Iterator[RowStep]:
        """The steps for the messages at these places of the log."""
        known: dict[bytes, tuple[Template, Binding]] = {}
        for start in places[::_AT_ONCE]:
            messages = self._log[start : min(start + _AT_ONCE, places.stop)]
            for offset, signature, row in loop.changes(messages, self._layouts):
                if signature not in known:
                    known[signature] = self._template(start + offset, signature)
                (sql, wanted, types, formats, verdict), binding = known[signature]
                params = [row[at] for at in wanted]
                yield RowStep(start + offset, Statement(sql, params, types, formats, binding.context, True, 1), verdict)

    def _template(self, place: int, signature: bytes) -> tuple[Template, Binding]:
        binding = self.binding(place)
        compose = partial(statements.for_change, binding, self.change(place), self._policy)
        try:
            return binding.cached((signature, self._policy), compose), binding
        except Blocked as error:
            if not self._begins:  # These are a part of a folded write, whose failure is not reported.
                raise
            raise Rejection(error, self.begin(place), binding.rel) from None

    def binding(self, place: int) -> Binding:
        return self._bindings[int.from_bytes(self._log[place][1:5])]

    def change(self, place: int) -> RowChange:
        return decode_change(self._log[place], self.binding(place).width)

    def begin(self, place: int) -> Begin:
        """The Begin of a change's transaction."""
        return as_begin(self._log[self._begins[bisect_right(self._begins, place) - 1]])

    @cached_property
    def _begins(self) -> list[int]:
        return [place for place, message in enumerate(self._log) if message[0] == Kind.BEGIN]


def as_begin(message: bytes) -> Begin:
    begin = decode(message)
    assert isinstance(begin, Begin)
    return begin
