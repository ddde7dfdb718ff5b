"""The messages of pgoutput, protocol versions 1 and 2. Every length is checked, and values stay bytes."""

import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, IntEnum
from typing import Any

from pgsub.core.errors import ProtocolError
from pgsub.core.lsn import Lsn


class Kind(IntEnum):
    BEGIN = ord("B")
    COMMIT = ord("C")
    ORIGIN = ord("O")
    RELATION = ord("R")
    TYPE = ord("Y")
    INSERT = ord("I")
    UPDATE = ord("U")
    DELETE = ord("D")
    TRUNCATE = ord("T")
    MESSAGE = ord("M")
    STREAM_START = ord("S")
    STREAM_STOP = ord("E")
    STREAM_COMMIT = ord("c")
    STREAM_ABORT = ord("A")
    KEEPALIVE = ord("k")  # This is a message of the walsender's, which pgsub passes on among pgoutput's.


class Identity(IntEnum):
    DEFAULT = ord("d")
    NOTHING = ord("n")
    FULL = ord("f")
    INDEX = ord("i")


class Toast(Enum):
    UNCHANGED = "u"


UNCHANGED = Toast.UNCHANGED
Value = bytes | Toast | None
Row = tuple[Value, ...]


@dataclass(frozen=True, slots=True)
class Begin:
    final_lsn: Lsn
    time: int
    xid: int


@dataclass(frozen=True, slots=True)
class Commit:
    final_lsn: Lsn
    end_lsn: Lsn
    time: int


@dataclass(frozen=True, slots=True)
class Origin:
    lsn: Lsn
    name: bytes


@dataclass(frozen=True, slots=True)
class Attribute:
    is_key: bool
    name: bytes
    type_oid: int
    typmod: int


@dataclass(frozen=True, slots=True)
class Relation:
    relid: int
    schema: bytes
    name: bytes
    identity: Identity
    attributes: tuple[Attribute, ...]


@dataclass(frozen=True, slots=True)
class Type:
    oid: int
    schema: bytes
    name: bytes


@dataclass(slots=True)
class RowChange:
    """An Insert, Update or Delete. An Update has `old` only if its key changed or is toasted, or under FULL."""

    kind: Kind
    relid: int
    old: Row | None
    new: Row | None


@dataclass(frozen=True, slots=True)
class Truncate:
    relids: tuple[int, ...]
    cascade: bool
    restart_identity: bool


@dataclass(frozen=True, slots=True)
class Message:
    transactional: bool
    lsn: Lsn
    prefix: bytes
    content: bytes


@dataclass(frozen=True, slots=True)
class StreamStart:
    xid: int
    first: bool


@dataclass(frozen=True, slots=True)
class StreamStop:
    pass


@dataclass(frozen=True, slots=True)
class StreamCommit:
    xid: int
    commit: Commit


@dataclass(frozen=True, slots=True)
class StreamAbort:
    xid: int
    subxid: int


@dataclass(frozen=True, slots=True)
class Keepalive:
    wal_end: Lsn
    time: int
    reply_requested: bool


Decoded = (
    Begin | Commit | Origin | Relation | Type | RowChange | Truncate | Message
    | StreamStart | StreamStop | StreamCommit | StreamAbort | Keepalive
)  # fmt: skip

_LENGTH = struct.Struct("!I")
_KEEPALIVE = "!Qq?"
_BEGIN = "!QqI"
_COMMIT = "!xQQq"


class _Reader:
    """A cursor over one message. Reading past the end raises IndexError, ValueError or struct.error."""

    __slots__ = ("at", "data")

    def __init__(self, data: bytes) -> None:
        self.data = data
        self.at = 1

    def unpack(self, layout: str) -> tuple[Any, ...]:
        values = struct.unpack_from(layout, self.data, self.at)
        self.at += struct.calcsize(layout)
        return values

    def string(self) -> bytes:
        start = self.at
        end = self.data.index(0, start)
        self.at = end + 1
        return self.data[start:end]

    def row(self, tags: bytes) -> Row:
        tag, count = self.unpack("!BH")
        if tag not in tags:
            raise ValueError
        data = self.data
        at = self.at
        values: list[Value] = []
        for _ in range(count):
            form = data[at]
            at += 1
            if form in b"tb":
                start = at + 4
                at = start + _LENGTH.unpack_from(data, at)[0]
                values.append(data[start:at])
            elif form in b"nu":
                values.append(None if form in b"n" else UNCHANGED)
            else:
                raise ValueError
        self.at = at  # A wrong length puts this past the end, which the next read or the final check notices.
        return tuple(values)


def _begin(reader: _Reader) -> Begin:
    final_lsn, time, xid = reader.unpack(_BEGIN)
    return Begin(Lsn(final_lsn), time, xid)


def _commit(reader: _Reader) -> Commit:
    final_lsn, end_lsn, time = reader.unpack(_COMMIT)
    return Commit(Lsn(final_lsn), Lsn(end_lsn), time)


def _relation(reader: _Reader) -> Relation:
    (relid,) = reader.unpack("!I")
    schema = reader.string()
    name = reader.string()
    identity, count = reader.unpack("!BH")
    attributes = tuple(
        Attribute(bool(reader.unpack("!B")[0] & 1), reader.string(), *reader.unpack("!Ii")) for _ in range(count)
    )
    return Relation(relid, schema, name, Identity(identity), attributes)


def _change(reader: _Reader) -> RowChange:
    kind = Kind(reader.data[0])
    (relid,) = reader.unpack("!I")
    has_old = kind is Kind.DELETE or (kind is Kind.UPDATE and reader.data[reader.at] in b"KO")
    old = reader.row(b"KO") if has_old else None
    return RowChange(kind, relid, old, None if kind is Kind.DELETE else reader.row(b"N"))


def _truncate(reader: _Reader) -> Truncate:
    count, flags = reader.unpack("!IB")
    return Truncate(reader.unpack(f"!{count}I"), bool(flags & 1), bool(flags & 2))


def _message(reader: _Reader) -> Message:
    (flags, lsn) = reader.unpack("!BQ")
    prefix = reader.string()
    (length,) = reader.unpack("!I")
    return Message(bool(flags & 1), Lsn(lsn), prefix, reader.unpack(f"{length}s")[0])


def _keepalive(reader: _Reader) -> Keepalive:
    wal_end, time, reply = reader.unpack(_KEEPALIVE)
    return Keepalive(Lsn(wal_end), time, reply)


_DECODERS: dict[int, Callable[[_Reader], Decoded]] = {
    Kind.BEGIN: _begin,
    Kind.COMMIT: _commit,
    Kind.ORIGIN: lambda reader: Origin(Lsn(reader.unpack("!Q")[0]), reader.string()),
    Kind.RELATION: _relation,
    Kind.TYPE: lambda reader: Type(reader.unpack("!I")[0], reader.string(), reader.string()),
    Kind.INSERT: _change,
    Kind.UPDATE: _change,
    Kind.DELETE: _change,
    Kind.TRUNCATE: _truncate,
    Kind.MESSAGE: _message,
    Kind.STREAM_START: lambda reader: StreamStart(*reader.unpack("!I?")),
    Kind.STREAM_STOP: lambda _: StreamStop(),
    Kind.STREAM_COMMIT: lambda reader: StreamCommit(reader.unpack("!I")[0], _commit(reader)),
    Kind.STREAM_ABORT: lambda reader: StreamAbort(*reader.unpack("!II")),
    Kind.KEEPALIVE: _keepalive,
}


def damaged() -> ProtocolError:
    return ProtocolError("the source sent a damaged or unknown replication message")


def decode(data: bytes) -> Decoded:
    """One message, without the xid that it carries inside a streamed transaction."""
    reader = _Reader(data)
    try:
        message = _DECODERS[data[0]](reader)
    except (LookupError, ValueError, struct.error):
        raise damaged() from None
    if reader.at != len(data):
        raise damaged()
    return message


def decode_change(data: bytes, width: int) -> RowChange:
    """A row message of a relation with `width` columns."""
    change = decode(data)
    if not isinstance(change, RowChange) or any(
        row is not None and len(row) != width for row in (change.old, change.new)
    ):
        raise damaged()
    return change


def encode_row(row: Sequence[Value]) -> bytes:
    values = (b"n" if v is None else b"u" if v is UNCHANGED else b"t" + _LENGTH.pack(len(v)) + v for v in row)
    return struct.pack("!H", len(row)) + b"".join(values)


def encode_insert(relid: int, row: Sequence[Value]) -> bytes:
    """A message that carries one row, for rows that pgsub has put together from several messages."""
    return b"I" + _LENGTH.pack(relid) + b"N" + encode_row(row)


def encode_begin(begin: Begin) -> bytes:
    return b"B" + struct.pack(_BEGIN, begin.final_lsn, begin.time, begin.xid)


def encode_commit(commit: Commit) -> bytes:
    return b"C" + struct.pack(_COMMIT, commit.final_lsn, commit.end_lsn, commit.time)


def encode_keepalive(keepalive: Keepalive) -> bytes:
    return b"k" + struct.pack(_KEEPALIVE, keepalive.wal_end, keepalive.time, keepalive.reply_requested)


def commit_before(block: bytes, end: int) -> Commit:
    """The Commit that ends at an offset."""
    commit = decode(block[end - 1 - struct.calcsize(_COMMIT) : end])
    assert isinstance(commit, Commit)
    return commit
