"""The loops that run once per row, in Python. `_rows.pyx` has the same functions compiled; these define them."""

import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import psycopg
from psycopg.pq.abc import PGconn

from pgsub.pg.protocol.pgoutput import (
    UNCHANGED,
    Begin,
    Commit,
    Kind,
    Row,
    RowChange,
    damaged,
    decode,
    decode_change,
    encode_insert,
)
from pgsub.pg.protocol.walsender import XLOGDATA_HEADER, frame, unframe


def pull(conn: PGconn, framed: bool, most: int, cut: int = 0) -> tuple[bytes, int, bool]:
    """Take about `most` bytes of the COPY data that has arrived, without waiting.

    Returns the data, the number of messages, and whether the COPY has ended. `framed` makes it a block. Otherwise
    `cut` bytes are taken off the front of each message.
    """
    parts: list[bytes] = []
    size = 0
    just_read = False
    while size < most:
        length, view = conn.get_copy_data(1)
        if length < 0:
            return b"".join(parts), len(parts), True
        if length:
            data = bytes(view[cut:])
            if framed:
                data = frame(data[XLOGDATA_HEADER:] if data[0] in b"w" and length > XLOGDATA_HEADER else data)
            parts.append(data)
            size += len(data)
        elif just_read:
            break
        else:
            conn.consume_input()
        just_read = not length
    return b"".join(parts), len(parts), False


def push(conn: PGconn, data: bytes) -> bool:
    """Hand COPY data to libpq, and send what the socket takes without waiting. Returns whether any is left to send.

    The compiled twins of this and of `pull` release the interpreter's lock, so the threads of a copy run side by side.
    """
    if data and not conn.put_copy_data(data):
        raise psycopg.OperationalError("libpq has no memory for more COPY data")
    return bool(conn.flush())


def scan(block: bytes, at: int) -> tuple[int, int]:
    """Pass over the messages of ordinary transactions. Returns where they end, and where the last Commit ends or -1."""
    committed = -1
    while at < len(block):
        message, end = unframe(block, at)
        if message[0] in b"kSEcA":
            break
        if message[0] == Kind.COMMIT:
            committed = end
        at = end
    return at, committed


def skip(block: bytes, at: int, kinds: bytes) -> int:
    """Pass over the messages of these kinds. Returns where they end."""
    while at < len(block):
        message, end = unframe(block, at)
        if message[0] not in kinds:
            break
        at = end
    return at


def unstream(block: bytes, at: int) -> tuple[bytes, int, int]:
    """Take the xid out of a run of streamed messages that share it. Returns the run, its xid, and where it ends."""
    parts: list[bytes] = []
    xid = 0
    while at < len(block):
        message, end = unframe(block, at)
        if message[0] not in b"IUDTRYM":
            break
        if len(message) < 5:
            raise damaged()
        if parts and int.from_bytes(message[1:5]) != xid:
            break
        xid = int.from_bytes(message[1:5])
        parts.append(frame(message[:1] + message[5:]))
        at = end
    return b"".join(parts), xid, at


@dataclass(slots=True)
class Route:
    """Where `route` stands in the stream, and what it has collected."""

    position: int  # The end of the last commit.
    limit: int = 0  # A transaction that commits at or past this position is not begun.
    room: int = 0  # This many more transactions may begin.
    # For each relid, the position from which this worker owns the table, and the row messages collected for it.
    owned: dict[int, tuple[int, list[bytes]]] = field(default_factory=dict)
    log: list[bytes] = field(default_factory=list)  # The Begin and row messages of all tables, in order.
    final_lsn: int = 0  # The commit position of the open transaction, or zero between transactions.
    time: int = 0  # The time of the last commit.


def route(block: bytes, at: int, state: Route) -> int:
    """Collect the row messages that this worker owns. Stops at a Begin that must wait, and at any other message."""
    while at < len(block):
        data, end = unframe(block, at)
        if data[0] in b"IUD":
            if len(data) < 5 or not state.final_lsn:
                raise damaged()
            table = state.owned.get(int.from_bytes(data[1:5]))
            if table and state.final_lsn >= table[0]:
                table[1].append(data)
                state.log.append(data)
        elif data[0] in b"BC":
            match decode(data):
                case Begin(final_lsn) if final_lsn and not state.final_lsn:
                    if final_lsn >= state.limit or not state.room:
                        break
                    state.final_lsn = final_lsn
                    state.room -= 1
                    state.log.append(data)
                case Commit(final_lsn, end_lsn, time) if final_lsn and final_lsn == state.final_lsn:
                    state.position = max(state.position, end_lsn)
                    state.time = time
                    state.final_lsn = 0
                case _:
                    raise damaged()
        else:
            break
        at = end
    return at


def census(messages: list[bytes]) -> tuple[int, int, int]:
    """How many of the messages are inserts, updates and deletes."""
    kinds = [message[:1] for message in messages]
    return kinds.count(b"I"), kinds.count(b"U"), kinds.count(b"D")


class Net(NamedTuple):
    """The net effect of a table's changes: for each key, a message whose last row has the values.

    Inserts keep their order. The others are sorted by key, so that consecutive probes of an index hit the same pages.
    """

    deleted: list[bytes]
    updated: list[bytes]
    inserted: list[bytes]
    fleeting: list[bytes]  # These were inserted and deleted again, so the target must not have them.
    toasted: bool  # Some update has left a TOAST value out.


def fold(messages: list[bytes], width: int, key: Sequence[int]) -> Net | None:
    """Reduce a table's changes to one per key. None if a key changes, or the changes contradict each other."""
    deleted: dict[bytes, bytes] = {}
    updated: dict[bytes, bytes] = {}
    inserted: dict[bytes, bytes] = {}
    fleeting: dict[bytes, bytes] = {}
    toasted = False
    changes = [decode_change(message, width) for message in messages]
    for message, change in zip(messages, changes, strict=True):
        keys = {_key(row, key) for row in (change.old, change.new) if row is not None}
        if (found := keys.pop()) is None or keys:
            return None
        if change.kind is Kind.INSERT:
            if found in inserted or found in updated:
                return None
            inserted[found] = message
        elif found not in inserted and (found in deleted or found in fleeting):
            return None
        elif change.new is not None:
            pending = inserted if found in inserted else updated
            if UNCHANGED in change.new:
                toasted = True
                message = overlay(pending[found], message, width) if found in pending else message
            pending[found] = message
        elif inserted.pop(found, None) is None:
            updated.pop(found, None)
            deleted[found] = message
        elif found not in deleted:
            fleeting[found] = message
    return Net(_by_key(deleted), _by_key(updated), list(inserted.values()), _by_key(fleeting), toasted)


def _by_key(messages: dict[bytes, bytes]) -> list[bytes]:
    return [messages[key] for key in sorted(messages)]


def around_moves(messages: list[bytes], width: int, key: Sequence[int]) -> tuple[list[bytes], list[bytes]]:
    """Part the changes of keys that no update enters or leaves from all the others. Each part keeps its order."""
    changes = [decode_change(message, width) for message in messages]
    keys = [{_key(row, key) for row in (change.old, change.new) if row is not None} for change in changes]
    moved = set().union(*(each for each in keys if len(each) > 1)) - {None}
    staying = [message for message, each in zip(messages, keys, strict=True) if moved.isdisjoint(each) or None in each]
    moving = [message for message, each in zip(messages, keys, strict=True) if moved & each and None not in each]
    return staying, moving


def _key(row: Row, key: Sequence[int]) -> bytes | None:
    values = [value for index in key if isinstance(value := row[index], bytes)]
    return b"".join(map(frame, values)) if len(values) == len(key) else None


def last_row(message: bytes, width: int) -> Row:
    change = decode_change(message, width)
    return change.new or change.old or ()


def old_and_new(change: RowChange) -> tuple[Row, Row]:
    """Return the row that identifies and the row to write. Unchanged TOAST is filled in where the old row has it."""
    old = change.old if change.old is not None else change.new or ()
    new = change.new if change.new is not None else old
    if change.old is not None and UNCHANGED in new:
        new = tuple(was if now is UNCHANGED and was is not None else now for was, now in zip(old, new, strict=True))
    return old, new


def changes(log: list[bytes], layouts: Mapping[int, tuple[int, Sequence[int]]]) -> list[tuple[int, bytes, Any]]:
    """For each row message of some tables: its index, its signature, and its old row followed by its new one.

    `layouts` has each table's width and its telling columns. Changes have the same signature if they are of one kind
    and table, leave out the same values, and agree in whether each telling column was NULL and whether it changes.
    """
    found = []
    for index, message in enumerate(log):
        if message[:1] == b"B" or not (layout := layouts.get(int.from_bytes(message[1:5]))):
            continue
        width, telling = layout
        change = decode_change(message, width)
        old, new = old_and_new(change)
        signature = message[:5] + bytes((old[n] is None) + 2 * (old[n] != new[n]) for n in telling)
        for n, sent in enumerate(change.new or old):
            if UNCHANGED in (sent, old[n]):
                flags = (sent is UNCHANGED) + 2 * (old[n] is UNCHANGED) + 4 * (new[n] is UNCHANGED)
                signature += (n << 3 | flags).to_bytes(4)
        found.append((index, signature, old + new))
    return found


def overlay(earlier: bytes, later: bytes, width: int) -> bytes:
    """The later row, with the earlier one's values in place of its unchanged TOAST."""
    pairs = zip(last_row(earlier, width), last_row(later, width), strict=True)
    return encode_insert(0, [old if new is UNCHANGED else new for old, new in pairs])


def _values(message: bytes, width: int, columns: Sequence[int]) -> list[bytes | None]:
    row = last_row(message, width)
    values = [value for index in columns if (value := row[index]) is not UNCHANGED]
    if len(values) != len(columns):
        raise damaged()
    return values


def _field(value: bytes | None) -> bytes:
    return b"\xff\xff\xff\xff" if value is None else frame(value)


def _escaped(value: bytes | None) -> bytes:
    if value is None:
        return b"\\N"
    return value.replace(b"\\", b"\\\\").replace(b"\t", b"\\t").replace(b"\n", b"\\n").replace(b"\r", b"\\r")


def copy_data(messages: list[bytes], width: int, columns: Sequence[int], binary: bool) -> bytes:
    """Some columns of each message's last row, as COPY reads them, less the binary format's header and trailer."""
    rows = (_values(message, width, columns) for message in messages)
    if binary:
        return b"".join(len(columns).to_bytes(2) + b"".join(map(_field, row)) for row in rows)
    return b"".join(b"\t".join(map(_escaped, row)) + b"\n" for row in rows)


def arrays(messages: list[bytes], width: int, columns: Sequence[int], element_types: Sequence[int]) -> list[bytes]:
    """Some columns of each message's last row, as one array per column in the binary format."""
    rows = [_values(message, width, columns) for message in messages]
    return [
        struct.pack("!iiIii", 1, 0, oid, len(rows), 1) + b"".join(_field(row[n]) for row in rows)
        for n, oid in enumerate(element_types)
    ]
