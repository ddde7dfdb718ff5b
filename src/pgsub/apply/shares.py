"""Cuts a batch into shares that do not depend on each other. Nothing here does any I/O.

Each table of a batch gets a rule: either one writer takes all its changes, or they are dealt out by a hash of the key.
The rules are stored with each share. After a crash they tell, change by change, what has been committed already.

That must not depend on where the next reading of the stream is cut, or on its format. So only integers, UUIDs and
strings are hashed, whose values are easily read in both formats. Stored rules rely on this hash: it must never change.
"""

import json
import struct
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self
from zlib import crc32

from psycopg.postgres import types as builtin

from pgsub.apply.arrays import places
from pgsub.apply.binding import Binding
from pgsub.apply.history import Trace
from pgsub.apply.segments import Segment
from pgsub.core.errors import ProtocolError
from pgsub.pg.protocol import loop
from pgsub.pg.protocol.pgoutput import Kind, Relation, damaged
from pgsub.state.shares import Share

_INTEGERS = {builtin["int2"].oid: "h", builtin["int4"].oid: "i", builtin["int8"].oid: "q"}  # as `struct` calls them
_UUID = builtin["uuid"].oid
_FAMILIES = (set(_INTEGERS), {_UUID}, {builtin["text"].oid, builtin["varchar"].oid})
_GOLDEN = 0x9E3779B1  # Multiples of it are spread evenly over 32 bits.
_COARSEST_GRAIN = 13
_RUNS_PER_SHARE = 4
_UNEVEN = 1.5

Shares = list[list[bytes]]  # One table's changes, for each writer.


class Rule(NamedTuple):
    share: int = 0  # The writer that takes the whole table, if there are no columns.
    columns: Sequence[str] = ()  # These columns of the key are hashed.
    grain: int = 0  # So many low bits of an integer are ignored, since neighbouring keys share pages.

    def deal(self, messages: list[bytes], relation: Relation, codec: str, binary: bool, writers: int) -> Shares:
        """Each share keeps its order. Raises ProtocolError if a value of the key is missing."""
        shares: Shares = [[] for _ in range(writers)]
        if not self.columns:
            shares[self.share] = messages
            return shares
        names = [attribute.name.decode(codec, "replace") for attribute in relation.attributes]
        hashes, *others = (self._numbers(messages, relation, names.index(name), binary) for name in self.columns)
        for numbers in others:
            hashes = [31 * so_far + number for so_far, number in zip(hashes, numbers, strict=True)]
        share_of = {each: ((each ^ each >> 32) * _GOLDEN & 0xFFFFFFFF) * writers >> 32 for each in set(hashes)}
        for message, each in zip(messages, hashes, strict=True):
            shares[share_of[each]].append(message)
        return shares

    def _numbers(self, messages: list[bytes], relation: Relation, place: int, binary: bool) -> list[int]:
        width = len(relation.attributes)
        type_oid = relation.attributes[place].type_oid
        grain = self.grain
        if binary and (type_oid in _INTEGERS or type_oid == _UUID):
            data = memoryview(loop.copy_data(messages, width, [place], True))
            layout = struct.Struct("!6x" + _INTEGERS.get(type_oid, "16s"))  # after a column count and a length
            if len(data) != layout.size * len(messages):
                raise damaged()
            if type_oid == _UUID:
                return [crc32(value) for (value,) in layout.iter_unpack(data)]
            return [value >> grain for (value,) in layout.iter_unpack(data)]
        lines = _lines(messages, width, [place])
        if b"\\N" in lines:
            raise damaged()
        if type_oid in _INTEGERS:
            return [int(line) >> grain for line in lines]
        if type_oid == _UUID:
            return [crc32(bytes.fromhex(line.replace(b"-", b"").decode())) for line in lines]
        return list(map(crc32, lines))


class Cut:
    """The rules of one batch. Each is chosen by the first segment that has its table."""

    def __init__(self, writers: int, codec: str) -> None:
        self.writers = writers
        self.rules: dict[int, Rule] = {}
        self._codec = codec

    def divide(
        self, segment: Segment, bindings: Mapping[int, Binding], entangled: set[int], *, is_whole_batch: bool
    ) -> list[dict[int, list[bytes]]] | None:
        """Return each writer's changes by relid, or None if the segment needs one writer.

        The `entangled` tables have a target table in common with another. The first writer takes them all.
        """
        if any(binding.table.firing_triggers or binding.context.exclusive for binding in bindings.values()):
            return None
        parts: list[dict[int, list[bytes]]] = [{} for _ in range(self.writers)]
        loads = [0] * self.writers
        for relid, messages in sorted(segment.tables.items(), key=lambda table: -len(table[1])):
            binding = bindings[relid]
            rule = self.rules.get(relid)
            shares = None
            if (not rule or rule.columns) and relid not in entangled:
                shares = self._by_key(relid, binding, messages, is_whole_batch)
            if not shares:
                rule = self.rules.setdefault(relid, Rule(0 if relid in entangled else loads.index(min(loads))))
                if rule.columns:
                    return None
                shares = self._deal(rule, binding, messages)
            for number, share in enumerate(shares):
                if share:
                    parts[number][relid] = share
                    loads[number] += len(share)
        return parts

    def _by_key(self, relid: int, binding: Binding, messages: list[bytes], is_whole_batch: bool) -> Shares | None:
        columns = _hashable(binding)
        if not columns or loop.around_moves(messages, binding.width, places(binding.key))[1]:
            return None
        try:
            if binding.table.contested and not (is_whole_batch and _has_no_passing_values(binding, messages)):
                return None
            if rule := self.rules.get(relid):
                return self._deal(rule, binding, messages) if rule.columns == columns else None
            run_length = len(messages) // (self.writers * _RUNS_PER_SHARE)
            rule = Rule(0, columns, min(_COARSEST_GRAIN, (run_length // 2).bit_length()))
            shares = self._deal(rule, binding, messages)
            if rule.grain and max(map(len, shares)) > _UNEVEN * len(messages) / self.writers:
                rule = rule._replace(grain=0)
                shares = self._deal(rule, binding, messages)
        except ProtocolError:  # The source has left a value out.
            return None
        self.rules[relid] = rule
        return shares

    def _deal(self, rule: Rule, binding: Binding, messages: list[bytes]) -> Shares:
        return rule.deal(messages, binding.relation, self._codec, binding.binary, self.writers)

    def encode(self) -> bytes:
        return json.dumps(self.rules, ensure_ascii=False).encode(self._codec)


class Unfinished(NamedTuple):
    """A batch of which only some shares have been committed."""

    trace: Trace  # of its end
    writers: int
    rules: dict[int, Rule]
    committed: set[int]

    @classmethod
    def of(cls, shares: Sequence[Share]) -> Self:
        first = shares[0]
        rules = {int(relid): Rule(*rule) for relid, rule in first.rules.items()}
        return cls(Trace(*first.trace), first.writers, rules, {share.number for share in shares})

    def missing(self, segment: Segment, relations: Mapping[int, Relation], codec: str, binary: bool) -> Segment:
        """Return what is left to write of a segment of this batch."""
        done: set[int] = set()  # Equal messages may be different changes, so they are known by their identity.
        for relid in segment.tables.keys() & self.rules.keys():
            shares = self.rules[relid].deal(segment.tables[relid], relations[relid], codec, binary, self.writers)
            done.update(id(message) for number in self.committed for message in shares[number])
        tables = {relid: [each for each in rows if id(each) not in done] for relid, rows in segment.tables.items()}
        log = [message for message in segment.log if id(message) not in done]
        return Segment(log, {relid: rows for relid, rows in tables.items() if rows})


def _hashable(binding: Binding) -> list[str]:
    """The columns of the target's key whose values are equal there only if they are equal as the source sends them."""
    return [
        column.name
        for place, column in binding.key
        if (equality := binding.index.get(column.name)) and not equality.collation and not column.loose_equality
        if any({binding.relation.attributes[place].type_oid, column.base_oid} <= family for family in _FAMILIES)
    ]


def _has_no_passing_values(binding: Binding, messages: list[bytes]) -> bool:
    """Whether each row holds only its final values in the columns of unique indexes.

    A value that a row holds for a moment may end up in a row of another share. If only that share is committed, the
    first row's change would be taken for a conflict when it is written later.
    """
    contested = [field for field in binding.written if field.column.name in binding.table.contested]
    if len(contested) < len(binding.table.contested):
        return False  # The target computes the rest.
    keys = _lines(messages, binding.width, places(binding.key))
    values = _lines(messages, binding.width, places(contested))
    deletes = (message[0] == Kind.DELETE for message in messages)
    return len(set(keys)) == len(set(zip(keys, values, deletes, strict=True)))


def _lines(messages: list[bytes], width: int, columns: Sequence[int]) -> list[bytes]:
    """These columns of each message, as a line of COPY's text format."""
    return loop.copy_data(messages, width, columns, False).split(b"\n")[:-1]
