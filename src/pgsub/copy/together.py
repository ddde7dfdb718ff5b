"""Copies several small tables in one transaction on each side.

Alone, a small table costs dozens of statements besides its COPY, for its locks, checks and state. Here each of those
serves all the tables at once. This is only a shortcut for the plainest case: after any error, each table is copied by
itself, so that it fails alone and gets its own message.
"""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import TypeVar

from pgsub.copy import chunks
from pgsub.copy.chunks import Chunk
from pgsub.copy.pipe import CopyPipe, Job, needs_query
from pgsub.core.errors import Transient
from pgsub.pg.sessions import Session
from pgsub.write.writer import Writer

T = TypeVar("T")
AT_ONCE = 50  # Each table keeps its locks until the commit.
MOST_BYTES = 1 << 20
_ARE_EMPTY = "SELECT sum(pg_catalog.pg_relation_size(oid)) = 0 FROM pg_catalog.unnest($1::pg_catalog.oid[]) oid"


def batches(items: Sequence[T]) -> Iterator[Sequence[T]]:
    return (items[at : at + AT_ONCE] for at in range(0, len(items), AT_ONCE))


def is_plain(writer: Writer, job: Job, size: int) -> bool:
    """Whether one bare COPY fills the table, and runs no code of a user's."""
    rel = job.rel
    target = job.target
    is_one_table = job.source.kind == "r" and not target.partitioned and rel.scope is None and not rel.merges
    is_bare = not (rel.replace or target.has_code or target.firing_triggers or needs_query(job.source, job.columns))
    return size < MOST_BYTES and is_one_table and is_bare and not writer.context(rel, target).owner


def copy(pipe: CopyPipe, snapshot: str, jobs: Sequence[Job]) -> list[tuple[int, int]]:
    """Copy inside the target's open transaction, and return each table's rows and bytes."""
    writer = pipe.writer
    tables = [job.target for job in jobs]
    oids = [table.oid for table in tables]
    if len(set(oids)) < len(oids) or not writer.lock_unaltered(tables) or not writer.value(_ARE_EMPTY, oids):
        raise Transient("some of the target's tables have been altered or written to")

    def relay(source: Session) -> list[tuple[int, int]]:
        copied = []
        with chunks.all_in_snapshot(source, snapshot, [Chunk(job.source.label, job.rel.relid, 0) for job in jobs]):
            source.set_local(lc_monetary=writer.currency)
            for _, alike in groupby(jobs, lambda job: writer.context(job.rel, job.target).enter):
                first, *others = alike
                with writer.within(writer.context(first.rel, first.target)):
                    copied += [pipe.relay_whole(source, job) for job in (first, *others)]
        return copied

    return pipe.reading(relay)
