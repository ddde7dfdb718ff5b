"""Turns a segment of every tenant's changes into the changes of one tenant's rows.

The source cannot filter them, since its application's updates would fail unless the tenant's column were in the replica
identity. So an update or a delete often does not say whose row it was. The target knows: it was the tenant's exactly if
the target has its key among the tenant's rows. That is looked up once for a segment, and followed through its changes.
A row that joins the tenant becomes an insert, and one that leaves becomes a delete.

An update omits large values that it has not changed, so for a row that joins they are read from the source, as they are
now. A later change of them is in the stream too. If the row is no longer the tenant's there, or has another key, it is
left out: the change that did so finds no row, and so brings it in or drops it.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import compress, takewhile
from operator import itemgetter

from psycopg import pq, sql

from pgsub.apply.arrays import places
from pgsub.apply.binding import Binding, Field, same_row
from pgsub.core.errors import Transient
from pgsub.core.polling import poll
from pgsub.pg.protocol import loop
from pgsub.pg.protocol.pgoutput import UNCHANGED, Kind, Row, encode_insert
from pgsub.pg.sessions import Reconnecting, Session, commas, identifiers
from pgsub.source import server
from pgsub.target import reads
from pgsub.write.writer import Writer, as_text, unnested

_INSERT, _DELETE = int(Kind.INSERT), int(Kind.DELETE)  # which are quicker to look up, for every tenant's changes
_VISIBLE_SECONDS = 10.0
_FOUND = "pg_temp.pgsub_found"


class TenantRows:
    """Serves one stream, which must be in the text format."""

    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self._source = Reconnecting(self._connect)

    def _connect(self) -> Session:
        source = self._writer.endpoints.source("tenant", client_encoding=self._writer.encoding)
        source.set(lc_monetary=self._writer.currency)
        return source

    def close(self) -> None:
        self._source.close()

    def select(self, binding: Binding, messages: list[bytes], xid_of: Callable[[int], int]) -> list[bytes | None]:
        """Returns what becomes of each message of one table. The target must have all earlier changes.

        `xid_of` gives the transaction of the message with an index.
        """
        width = binding.width
        rows = [row for _, _, row in loop.changes(messages, {binding.rel.relid: (width, ())})]  # old, and then new
        if binding.rel.merges:
            return self._without_equal_inserts(binding, messages, rows)
        wanted = {
            field: {value.encode(self._writer.codec) for value in values}
            for field in binding.fields
            if (values := binding.rel.source.tenant.get(field.column.name))
        }
        in_old = [(field.place, values) for field, values in wanted.items() if binding.full or field in binding.key]
        in_new = [(width + field.place, values) for field, values in wanted.items()]
        key = places(binding.key)
        old_keys = list(zip(*(map(itemgetter(place), rows) for place in key), strict=True)) or [()] * len(rows)
        # Without FULL, only the target can tell which of these were the tenant's.
        may_have_been = [each[0] != _INSERT and _matches(in_old, row) for each, row in zip(messages, rows, strict=True)]
        members = set() if binding.full else self._found(binding, binding.key, set(compress(old_keys, may_have_been)))
        selected: list[bytes | None] = [None] * len(messages)
        for index, (message, row, old_key) in enumerate(zip(messages, rows, old_keys, strict=True)):
            kind = message[0]
            was_member = may_have_been[index] and (binding.full or old_key in members)
            is_member = kind != _DELETE and _matches(in_new, row, was_member)
            if not (was_member or is_member):
                continue
            old, new = row[:width], row[width:]
            outcome: bytes | None = message
            if kind == Kind.UPDATE and not is_member:
                outcome = _delete(binding, old)
            elif kind == Kind.UPDATE and not was_member:
                whole = self._completed(binding, new, xid_of(index)) if UNCHANGED in new else new
                outcome = encode_insert(binding.rel.relid, whole) if whole else None
            if was_member:
                members.discard(old_key)
            if is_member and outcome:
                members.add(tuple(new[place] for place in key))
            selected[index] = outcome
        return selected

    def _without_equal_inserts(self, binding: Binding, messages: list[bytes], sent: list[Row]) -> list[bytes | None]:
        """The target's other tenants may have been given a shared table's new row already."""
        inserts = takewhile(lambda message: message[0] == _INSERT, messages if binding.unique else ())
        rows = [tuple(row[field.place] for field in binding.written) for _, row in zip(inserts, sent, strict=False)]
        found = self._found(binding, binding.written, set(rows))
        return [
            *(None if row in found else each for row, each in zip(rows, messages, strict=False)),
            *messages[len(rows) :],
        ]

    def _found(self, binding: Binding, fields: Sequence[Field], wanted: set[Row]) -> set[Row]:
        """Those of the values of some columns that a row has, within the table's bounds on the target."""
        if not (rows := list(wanted)):
            return set()
        writer = self._writer
        arrays = commas(map(unnested, zip(*rows, strict=True)))
        names = [f"pgsub_{field.place}" for field in fields]
        values = {
            field: binding.from_element(field, as_text(sql.Identifier("u", name), writer.encoding))
            for field, name in zip(fields, names, strict=True)
        }
        conditions = [binding.matches(field, values[field], probing=True) for field in binding.key if field in values]
        conditions += same_row(values, []) if binding.rel.merges else ()
        query: sql.Composable = sql.SQL(
            "SELECT u.pgsub_n FROM ROWS FROM ({}) WITH ORDINALITY u ({}, pgsub_n), {} t WHERE {}"
        ).format(arrays, identifiers(names), binding.table.only, binding.within_scope(conditions))
        with writer.atomic(keep=False):
            table = writer.lock(binding.rel, binding.table)
            context = writer.context(binding.rel, table)
            if context.owner:  # A statement that runs as the owner returns no rows.
                writer.run(f"CREATE TABLE {_FOUND} (n int8); GRANT INSERT ON {_FOUND} TO {table.owner.label}")
                writer.write(context, sql.SQL(f"INSERT INTO {_FOUND} {{}}").format(query))
                query = sql.SQL(f"TABLE {_FOUND}")
            with writer.within(context):
                return {rows[number - 1] for number in writer.column(query)}

    def _completed(self, binding: Binding, row: Row, xid: int) -> Row | None:
        source = self._source()
        if not poll(lambda: not server.is_in_progress(source, xid), _VISIBLE_SECONDS):
            raise Transient("a commit is not yet visible on the source, so a row that joins the tenant cannot be read")
        lacking = [field for field in binding.fields if row[field.place] is UNCHANGED]
        for values in _read(source, binding, lacking, row):
            filled = dict(zip((field.place for field in lacking), values, strict=True))
            return tuple(filled.get(place, None if value is UNCHANGED else value) for place, value in enumerate(row))
        return None


def _matches(columns: Sequence[tuple[int, set[bytes]]], row: Row, if_unchanged: bool = True) -> bool:
    for place, values in columns:
        value = row[place]
        if not (if_unchanged if value is UNCHANGED else value in values):
            return False
    return True


def _delete(binding: Binding, old: Row) -> bytes:
    """A Delete is an Insert with two other letters. Of an update's new row it keeps only the key."""
    key = places(binding.key)
    row = old if binding.full else tuple(value if place in key else None for place, value in enumerate(old))
    insert = encode_insert(binding.rel.relid, row)
    return b"D" + insert[1:5] + (b"O" if binding.full else b"K") + insert[6:]


def _read(source: Session, binding: Binding, fields: Sequence[Field], row: Row) -> Iterator[list[bytes | None]]:
    """Some columns of the tenant's row that has this row's key, as the stream would send them."""
    table = binding.rel.source
    key = [
        sql.SQL("{} = {}").format(field.identifier, value.decode(source.codec))
        for field in binding.key
        if isinstance(value := row[field.place], bytes)
    ]
    condition = sql.SQL(" AND ").join([*key, sql.SQL(table.row_filter or "true")])
    types = {column.name: column.type for column in table.columns}
    names = [field.column.name for field in fields]
    for leaf, relid in table.leaves.items():
        access = reads.access(source, relid)
        query = sql.SQL("SELECT {} FROM ONLY {} WHERE {}").format(identifiers(names), sql.SQL(leaf), condition)
        with source.atomic(keep=False):
            access.prepare(source)
            source.run(reads.SEAL)
            result = source.pgconn.exec_(source.encode(access.wrap(query, [types[name] for name in names])))
            if result.status != pq.ExecStatus.TUPLES_OK:
                raise source.error_of(result)
        if result.ntuples:
            yield [result.get_value(0, number) for number in range(len(names))]
