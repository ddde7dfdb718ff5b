"""Cuts a table into chunks, each of which is read in a short transaction of its own.

Chunks that import one exported snapshot are together one consistent copy. No lock is held between two chunks,
and a rewrite in that gap would make the table look empty. So each read first checks that the file is still the same.
"""

import json
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from itertools import pairwise

from psycopg import sql
from psycopg.postgres import types as builtin

from pgsub.core.errors import Error, Transient
from pgsub.model.forms import PORTABLE
from pgsub.model.objects import SourceTable
from pgsub.pg.sessions import Session
from pgsub.state import chunks as stored_chunks
from pgsub.state.store import Rel
from pgsub.target import reads
from pgsub.target.reads import AccessPath
from pgsub.write.writer import Writer

CHUNK_BYTES = 32 << 20
_PAGES = "pg_relation_size($1::oid) / current_setting('block_size')::int"
_LARGEST = {builtin["int4"].oid: 2**31 - 1, builtin["int8"].oid: 2**63 - 1}
_IMPORTING = ("ImportSnapshot", "SetTransactionSnapshot")  # These server functions report a vanished snapshot.


@dataclass(frozen=True)
class Chunk:
    """A range of pages or of key values in one leaf, which is a plain table or a partition. A None bound is open."""

    leaf: str
    relid: int
    size: int
    filenode: int | None = None
    column: str | None = None
    low: str | None = None
    high: str | None = None

    @property
    def is_whole(self) -> bool:
        return self.low is None and self.high is None

    @property
    def condition(self) -> sql.Composable:
        column = sql.Identifier(self.column or "ctid")
        bounds = [(">=", self.low), ("<", self.high)]
        parts = [
            sql.SQL(f"{{}} {operator} {{}}").format(column, bound) for operator, bound in bounds if bound is not None
        ]
        return sql.SQL("({})").format(sql.SQL(" AND ").join(parts) if parts else sql.SQL("true"))


class StartOver(Transient):
    """What has been copied of a table cannot be brought up to date."""


class Rewritten(StartOver):
    """A table that is rewritten after a snapshot looks empty to it."""


@contextmanager
def in_snapshot(
    session: Session, snapshot: str | None, chunk: Chunk | None = None, *prepare: Callable[[Session], None]
) -> Iterator[None]:
    """A short transaction under an exported snapshot, in which a chunk's leaf is locked and known to be readable.

    It is always rolled back. Only `prepare` may write in it, to create the functions that the read calls.
    """
    begin = [sql.SQL("BEGIN ISOLATION LEVEL REPEATABLE READ; SET TRANSACTION SNAPSHOT {}").format(snapshot).as_string()]
    if chunk:
        begin.append(reads.lock(chunk.leaf))
    if not prepare:
        begin.append(reads.SEAL)
    try:
        try:
            session.run("; ".join(begin))
        except Error as error:
            if error.routine in _IMPORTING:
                raise Transient(f"the connection that held the snapshot on the {session.side} has ended") from None
            raise
        if chunk and not _have_same_files(session, [chunk]):
            raise Rewritten(f"{chunk.leaf} was rewritten, truncated or replaced while it was being read")
        for step in prepare:
            step(session)
        if prepare:
            session.run(reads.SEAL)
        yield
    finally:
        session.rollback()


@contextmanager
def all_in_snapshot(session: Session, snapshot: str, chunks: Sequence[Chunk]) -> Iterator[None]:
    """The same for several leaves. It hardly waits for a lock, since it holds others meanwhile."""
    with in_snapshot(session, snapshot):
        session.run(f"SET LOCAL lock_timeout = '20ms'; {reads.lock(*(chunk.leaf for chunk in chunks))}")
        if not _have_same_files(session, chunks):
            raise Rewritten("a table was rewritten, truncated or replaced while it was being read")
        yield


def _have_same_files(session: Session, chunks: Sequence[Chunk]) -> bool:
    """Compare each file that the snapshot sees with the current one, and with the one that its chunk was cut from."""
    query = """SELECT count(*) FROM unnest($1::oid[], $2::text[], $3::oid[]) chunk (relid, leaf, file)
               WHERE relid = leaf::regclass AND (
                   SELECT relfilenode = pg_relation_filenode(oid) AND relfilenode = coalesce(file, relfilenode)
                   FROM pg_class WHERE oid = relid)"""
    columns = zip(*((chunk.relid, chunk.leaf, chunk.filenode) for chunk in chunks), strict=True)
    return bool(session.value(query, *map(list, columns)) == len(chunks))


def access(session: Session, chunk: Chunk) -> AccessPath:
    """How to query a chunk's leaf. DDL that is under way is waited for first, since it may bring new code."""
    session.run(reads.lock(chunk.leaf))
    return reads.access(session, chunk.relid)


def require_intact(session: Session, snapshot: str, chunk: Chunk) -> None:
    with in_snapshot(session, snapshot, chunk):
        pass


def of_tenant(source: Session, snapshot: str, table: SourceTable, whole: Chunk) -> Chunk:
    """Give a leaf the size of the tenant's rows, if an index leads to them. Each chunk walks their entries in it."""
    query = """SELECT reltuples FROM pg_class c WHERE oid = $1 AND reltuples > 0 AND EXISTS (
                   SELECT FROM pg_index JOIN pg_attribute ON (attrelid, attnum) = (indrelid, indkey[0])
                   WHERE indrelid = c.oid AND indisvalid AND indpred IS NULL AND attname = ANY ($2))"""
    if not (all_rows := source.value(query, whole.relid, list(table.tenant))):
        return whole
    leaf_access = access(source, whole)
    most = math.ceil(all_rows / 10)  # From here on, reading every page is as quick.
    count = sql.SQL(
        f"SELECT count(*) FROM (SELECT FROM ONLY {whole.leaf} WHERE {table.tenant_filter} LIMIT {most}) rows"
    )
    with in_snapshot(source, snapshot, whole, *leaf_access.preparation):
        rows = source.value(leaf_access.wrap(count, ["int8"]))
    return whole if rows >= most else replace(whole, size=math.ceil(whole.size * rows / all_rows))


def split(source: Session, snapshot: str, table: SourceTable, whole: Chunk, size: int = CHUNK_BYTES) -> list[Chunk]:
    """Cut a leaf into chunks of about `size` bytes, its TOAST included."""
    leaf_access = access(source, whole)
    # A leaf that must not be queried stays whole, since a plain COPY of it needs no query.
    count = 1 if leaf_access.refusal else math.ceil(whole.size / size)
    with in_snapshot(source, snapshot, whole, *leaf_access.preparation):
        filenode, pages = source.rows(f"SELECT pg_relation_filenode($1::oid), {_PAGES} AS pages", whole.relid)[0]
        column = None
        cuts = []
        if source.major >= 14:
            cuts = [f"({page},0)" for page in sorted({pages * n // count for n in range(1, count)} - {0})]
        elif count > 1 and (key := table.key or table.spare_key):  # 13 has no TID range scan, so cut by key.
            column = key[0]
            fractions = [n / count for n in range(1, count)]
            percent = min(100, 3e3 * count / max(pages, 1))
            quantiles = sql.SQL(
                """SELECT percentile_disc({}::float8[]) WITHIN GROUP (ORDER BY {})::text[]
                   FROM ONLY {} TABLESAMPLE SYSTEM ({}::real)"""
            ).format(fractions, sql.Identifier(column), sql.SQL(whole.leaf), percent)
            # The bounds are compared by pg_catalog's operators, which may sort an extension's type differently.
            if any(each.name == column and each.base_oid in PORTABLE for each in table.columns):
                found = source.value(leaf_access.wrap(quantiles, ["text[]"]))
                # A key in a SQL_ASCII database may not survive decoding, and then cannot serve as a bound.
                cuts = [cut for cut in dict.fromkeys(found or ()) if "\ufffd" not in cut]
    return [
        Chunk(whole.leaf, whole.relid, whole.size // (len(cuts) + 1), filenode, column, low, high)
        for low, high in pairwise([None, *cuts, None])
    ]


def up_to_present_end(source: Session, snapshot: str, table: SourceTable, chunks: list[Chunk]) -> list[Chunk]:
    """Close the open end of a leaf's chunks, for a copy that reads the changed rows again.

    Under a later snapshot, the last chunk would otherwise hold all that has been appended since, however much that is.
    """
    *others, last = chunks
    if source.major >= 14:
        pages = source.value(f"SELECT {_PAGES}", last.relid)
        return [*others, replace(last, high=f"({pages},0)")]
    largest = next((_LARGEST.get(each.base_oid) for each in table.columns if each.name == last.column), None)
    if not (last.column and largest):
        return chunks
    leaf_access = access(source, last)
    query = sql.SQL("SELECT max({})::int8 FROM ONLY {}").format(sql.Identifier(last.column), sql.SQL(last.leaf))
    with in_snapshot(source, snapshot, last, *leaf_access.preparation):
        highest = source.value(leaf_access.wrap(query, ["int8"]))
    return [*others, replace(last, high=str(highest + 1))] if highest < largest else chunks


def store(target: Session, relid: int, chunks: list[Chunk]) -> None:
    stored_chunks.insert(target.state, relid, [json.dumps(asdict(chunk)) for chunk in chunks])


def read(target: Session, relid: int) -> list[tuple[Chunk, bool]]:
    """Each chunk in order, and whether it has committed."""
    return [(Chunk(**json.loads(task)), done) for task, done in stored_chunks.read(target.state, relid)]


def discard(writer: Writer, rels: Sequence[Rel]) -> None:
    """Undo unfinished copies. Only a table that was empty gets chunks, so every row in it is from them."""
    begun = stored_chunks.partly_copied(writer.state)
    if rels := [rel for rel in rels if rel.relid in begun]:
        tables = writer.describe(rels)
        writer.empty([(rel, tables[rel.target]) for rel in rels if rel.target in tables], truncate=True, chunks=True)
