"""Reads and sets the values of any number of sequences.

Each sequence that a transaction touches stays locked until its end, and a server has only some thousand locks. So all
goes in batches, each of which is a transaction of its own unless the caller has one open.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple, TypeVar

from pgsub.pg.sessions import Session

T = TypeVar("T")
_LOCKS_AT_ONCE = 500
_UNIONS_AT_ONCE = 100


class SequenceState(NamedTuple):
    last_value: int
    is_called: bool


class Watcher:
    """Tells which sequences have changed. A batch comes as one text, so one that has not changed costs little."""

    def __init__(self, session: Session, labels: Mapping[int, str]) -> None:
        """`labels` maps each sequence's OID to its qualified name."""
        self._session = session
        self._labels = labels
        # Before 18, no function tells the value of a sequence that has not been drawn from.
        value = "pg_get_sequence_data(oid)" if session.major >= 18 else "pg_sequence_last_value(oid)"
        query = f"SELECT string_agg(concat({value}), ' ') FROM unnest('{{}}'::oid[]) oid"
        self._queries = {
            query.format("{" + ",".join(map(str, batch)) + "}"): batch
            for batch in _batches(list(labels), _LOCKS_AT_ONCE)
        }
        self._texts: dict[str, str] = {}
        self._unused: set[int] = set()
        self.states: dict[int, SequenceState] = {}

    def look(self, *, thoroughly: bool) -> list[int]:
        """Return the sequences that have changed. Only a thorough look sees a setval that leaves a sequence unused."""
        found: dict[int, SequenceState] = {}
        unknown = set(self._unused) if thoroughly else set()
        for query, batch in self._queries.items():
            if (text := self._session.value(query)) == self._texts.get(query):
                continue
            self._texts[query] = text
            for oid, value in zip(batch, text.split(" "), strict=True):
                if state := _parse(value):
                    found[oid] = state
                    self._unused.discard(oid)
                elif oid not in self._unused:
                    self._unused.add(oid)
                    unknown.add(oid)
        return self._note(found | self._select(sorted(unknown & self._unused)))

    def look_at(self, oids: Iterable[int]) -> list[int]:
        return self._note(self._select([oid for oid in oids if oid in self._labels]))

    def _note(self, found: dict[int, SequenceState]) -> list[int]:
        changed = [oid for oid, state in found.items() if self.states.get(oid) != state]
        self.states |= found
        return changed

    def _select(self, oids: list[int]) -> dict[int, SequenceState]:
        select = "SELECT {}::oid AS oid, last_value, is_called FROM {}"
        batches = _batches(oids, _UNIONS_AT_ONCE)
        queries = (" UNION ALL ".join(select.format(oid, self._labels[oid]) for oid in batch) for batch in batches)
        return {
            oid: SequenceState(value, called) for query in queries for oid, value, called in self._session.rows(query)
        }

    def write(self, states: Mapping[int, SequenceState]) -> None:
        """Set the sequences. No rollback undoes this."""
        query = """SELECT count(pg_catalog.setval(oid::pg_catalog.regclass, value, called))
                   FROM unnest($1::oid[], $2::int8[], $3::bool[]) state (oid, value, called)"""
        for batch in _batches(list(states), _LOCKS_AT_ONCE):
            values = [states[oid].last_value for oid in batch]
            self._session.run(query, batch, values, [states[oid].is_called for oid in batch])
        self.states |= states
        self._unused.difference_update(oid for oid, state in states.items() if state.is_called)
        for query, batch in self._queries.items():
            if not states.keys().isdisjoint(batch):  # a restart could bring its earlier text back
                self._texts.pop(query, None)


def _parse(text: str) -> SequenceState | None:
    """Parse a number, or a row such as (7,t). An empty text means that the value is unknown."""
    value, _, called = text.strip("()").partition(",")
    return SequenceState(int(value), not called.startswith("f")) if value else None


def _batches(items: list[T], size: int) -> Iterator[list[T]]:
    return (items[at : at + size] for at in range(0, len(items), size))
