"""Brings the finished chunks of an interrupted copy from their snapshot forward to a new one.

The table's slot tells which keys have changed between the two. Those rows are deleted, and copied again where they now
lie in a finished chunk. The result is exact, so the copy goes on and catch-up follows as if nothing had happened.
"""

import threading
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import groupby

from psycopg import sql
from psycopg.postgres import types as builtin

from pgsub.copy.chunks import Chunk
from pgsub.copy.pipe import CopyPipe, Job
from pgsub.core.errors import Blocked
from pgsub.core.lsn import Lsn
from pgsub.model.forms import PORTABLE
from pgsub.model.objects import BasicColumn, SourceTable
from pgsub.pg.protocol import loop
from pgsub.pg.protocol.pgoutput import Begin, Keepalive, Relation, Truncate, decode, decode_change
from pgsub.pg.protocol.rows import Route
from pgsub.pg.protocol.walsender import unframe
from pgsub.pg.sessions import Endpoints, commas
from pgsub.source import slots
from pgsub.stream.reader import Stream
from pgsub.write.write_context import PLAIN

MOST_KEYS = 200_000  # This bounds memory. Beyond it, starting over costs about the same.
Keys = set[tuple[bytes, ...]]


def changed_keys(
    endpoints: Endpoints,
    encoding: str,
    slot: str,
    publications: Sequence[str],
    table: SourceTable,
    since: Lsn,
    until: Lsn,
) -> Keys:
    """Return the old and new keys of the table's changes between two positions.

    Raises Blocked if copying those rows again would not be enough, or would cost too much.
    """
    stream = Stream(slots.connect(endpoints, "sync", encoding), threading.Event())
    with endpoints.source("sync") as source:
        stream.start(source, slot, since, publications, binary=False)
    try:
        return _collect(stream, table, since, until)
    finally:
        stream.close()


def _collect(stream: Stream, table: SourceTable, since: Lsn, until: Lsn) -> Keys:
    keys: Keys = set()
    messages: list[bytes] = []
    route = Route(since, until, 1 << 60, {table.relid: (int(since), messages)})
    places = [table.published.index(name) for name in table.row_key]
    while route.position < until and (piece := stream.peek(None)):
        stream.pop()
        at = 0
        while (at := loop.route(piece.block, at, route)) < len(piece.block) and route.position < until:
            data, at = unframe(piece.block, at)
            match decode(data):
                case Begin(position) | Keepalive(position):
                    route.position = max(route.position, position)
                case Truncate(relids) if table.relid in relids:
                    raise Blocked("it was truncated")
                case Relation(table.relid, attributes=attributes) if len(attributes) != len(table.published):
                    raise Blocked("its columns have changed")
            if route.position >= until:
                break
        for message in messages:
            change = decode_change(message, len(table.published))
            for row in filter(None, (change.old, change.new)):
                # A toasted key that has not changed is in the old row alone.
                key = (value if isinstance(value := row[n], bytes) else (change.old or row)[n] for n in places)
                keys.add(tuple(value for value in key if isinstance(value, bytes)))
        messages.clear()
        route.log.clear()
        if len(keys) > MOST_KEYS:
            raise Blocked("too many of its rows have changed")
    return keys


def recopy(pipe: CopyPipe, job: Job, finished: list[Chunk], keys: Keys) -> None:
    """Delete the rows with these keys, and copy those that lie in the chunks, inside the target's transaction."""
    if not keys:
        return
    writer = pipe.writer
    names = job.source.row_key
    try:
        columns = [[value.decode(writer.codec) for value in column] for column in zip(*keys, strict=True)]
    except ValueError:
        raise Blocked("a changed key cannot be read") from None

    def among_keys(described: Iterable[BasicColumn]) -> sql.Composable:
        """A key of a user's type is compared as text, since reading it could run a cast or a domain's check."""
        types = {column.name: column.base_oid for column in described}
        stored = []
        given = []
        for name, values in zip(names, columns, strict=True):
            typed = types[name] in PORTABLE
            stored.append(sql.SQL("{}" if typed else "pg_catalog.concat({})").format(sql.Identifier(name)))
            base_type = sql.Identifier("pg_catalog", builtin[types[name]].name if typed else "text")
            given.append(sql.SQL("pg_catalog.unnest({}::pg_catalog.text[])::{}").format(values, base_type))
        return sql.SQL("({}) OPERATOR(pg_catalog.=) ANY (SELECT {})").format(commas(stored), commas(given))

    delete = sql.SQL("DELETE FROM {} WHERE {}").format(job.target.only, among_keys(job.target.columns.values()))
    target = writer.lock(job.rel, job.target)
    writer.write(writer.context(job.rel, target) if target.has_code else PLAIN, delete)
    condition = among_keys(job.source.columns)
    for _, leaf_chunks in groupby(finished, key=lambda chunk: chunk.relid):
        chunks = list(leaf_chunks)
        ranges = sql.SQL(" OR ").join(chunk.condition for chunk in chunks)
        pipe.copy(replace(job, count=lambda *_: None), chunks[0], sql.SQL("{} AND ({})").format(condition, ranges))
