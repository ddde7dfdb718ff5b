"""Reads from a table's slot which keys have changed, stores them on the target, and lets the source forget that WAL.

The keys commit durably together with the position up to which they are complete, and only then is that confirmed.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing

from pgsub.copy.chunks import StartOver
from pgsub.core.lsn import Lsn
from pgsub.model.objects import SourceTable
from pgsub.pg.protocol import loop
from pgsub.pg.protocol.pgoutput import Begin, Keepalive, Relation, Truncate, decode, decode_change
from pgsub.pg.protocol.rows import Route
from pgsub.pg.protocol.walsender import unframe
from pgsub.source import slots
from pgsub.state.changed_keys import Key
from pgsub.stream.reader import Stream
from pgsub.write.writer import Writer

_MOST_KEYS = 200_000  # These two bound memory. A key that changes again before they are stored is stored once.
_MOST_BYTES = 16 << 20


def drain(
    writer: Writer,
    slot: str,
    publications: Sequence[str],
    table: SourceTable,
    span: tuple[Lsn, Lsn],
    store: Callable[[set[Key], Lsn], None],
    stopping: threading.Event,
) -> None:
    """Pass the old and new keys of the changes between two positions to `store`, in parts, each with its position."""
    since, until = span
    replication = slots.connect(writer.endpoints, "sync", writer.encoding)
    with closing(Stream(replication, threading.Event())) as stream:
        replication.set(lc_monetary=writer.currency)
        with writer.endpoints.source("sync") as source:
            stream.start(source, slot, since, publications, binary=False)
        for keys, position in _changed_keys(stream, table, since, until, stopping):
            store(keys, position)
            stream.confirm(position)


def _changed_keys(
    stream: Stream, table: SourceTable, since: Lsn, until: Lsn, stopping: threading.Event
) -> Iterator[tuple[set[Key], Lsn]]:
    keys: set[Key] = set()
    size = 0
    messages: list[bytes] = []
    route = Route(since, until, 1 << 60, {table.relid: (int(since), messages)})
    places = [table.published.index(name) for name in table.row_key]
    while route.position < until and not stopping.is_set():
        if not (piece := stream.peek(0.1)):
            continue
        stream.pop()
        _route(piece.block, route, table, until)
        for message in messages:
            change = decode_change(message, len(table.published))
            for row in filter(None, (change.old, change.new)):
                # A toasted key that has not changed is in the old row alone.
                values = (value if isinstance(value := row[n], bytes) else (change.old or row)[n] for n in places)
                if (key := tuple(value for value in values if isinstance(value, bytes))) not in keys:
                    keys.add(key)
                    size += sum(map(len, key))
        messages.clear()
        route.log.clear()
        if len(keys) >= _MOST_KEYS or size >= _MOST_BYTES:
            yield keys, Lsn(min(route.position, until))
            keys = set()
            size = 0
    yield keys, Lsn(min(route.position, until))


def _route(block: bytes, route: Route, table: SourceTable, until: Lsn) -> None:
    at = 0
    while (at := loop.route(block, at, route)) < len(block) and route.position < until:
        data, at = unframe(block, at)
        match decode(data):
            case Begin(position) | Keepalive(position) if not route.final_lsn:
                route.position = max(route.position, position)
            case Truncate(relids) if table.relid in relids:
                raise StartOver("it was truncated")
            case Relation(table.relid, attributes=attributes) if len(attributes) != len(table.published):
                raise StartOver("its columns have changed")
            case Relation(table.relid, attributes=attributes) if not table.is_partitioned:
                if not all(attributes[table.published.index(name)].is_key for name in table.row_key):
                    raise StartOver("its replica identity has changed")
        if route.position >= until:
            break
