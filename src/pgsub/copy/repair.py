"""Deletes rows from the target by their keys, and copies them again. A long copy and `verify --repair` both do."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from functools import partial

from psycopg import sql
from psycopg.postgres import types as builtin

from pgsub.copy import key_lookup
from pgsub.copy.chunks import Chunk
from pgsub.copy.pipe import CopyPipe, Job
from pgsub.model.forms import PORTABLE
from pgsub.model.objects import BasicColumn
from pgsub.pg.sessions import Session, commas
from pgsub.state import changed_keys
from pgsub.state.changed_keys import Key
from pgsub.write.write_context import PLAIN
from pgsub.write.writer import Writer, as_text, unnested

_LISTED = "pg_temp.pgsub_listed"


def recopy(pipe: CopyPipe, job: Job, leaves: Sequence[Chunk], keys: Collection[Key]) -> None:
    """Replace the rows with these keys by the snapshot's, inside the target's transaction."""
    if not keys:
        return
    writer = pipe.writer
    parts = [unnested(values) for values in zip(*keys, strict=True)]

    def has_key(described: Collection[BasicColumn], session: Session) -> sql.Composable:
        lookup = key_lookup.condition(described, job.source.row_key, keys, writer.codec, session)
        return sql.SQL("{} AND {}").format(lookup, _among(job, described, writer.encoding, parts))

    if job.rel.merges:  # A row that the source lacks may be another tenant's, so only those that it has are replaced.
        job = replace(job, rel=replace(job.rel, replace=True))
    else:
        _delete(writer, job, has_key(job.target.columns.values(), writer))
    condition = pipe.reading(partial(has_key, job.source.columns))
    for leaf in leaves:
        pipe.copy(replace(job, count=lambda *_: None), leaf, condition)


def delete_listed(writer: Writer, job: Job, batches: list[int]) -> None:
    """Delete the rows of stored batches of keys, inside a transaction. It is one scan, since there may be no index yet.

    The keys go through a temporary table, which the table's owner may read.
    """
    parts = [sql.Identifier(f"pgsub_part_{number}") for number in range(len(job.source.row_key))]
    create = sql.SQL(f"CREATE TABLE {_LISTED} ({{}}); GRANT SELECT ON {_LISTED} TO {{}}")
    writer.run(create.format(commas(part + sql.SQL(" bytea") for part in parts), sql.SQL(job.target.owner.label)))
    changed_keys.unpack(writer.state, job.rel.relid, batches, len(parts), _LISTED)
    writer.run(f"ANALYZE {_LISTED}")
    _delete(writer, job, _among(job, job.target.columns.values(), writer.encoding, parts, f"FROM {_LISTED}"))
    writer.run(f"DROP TABLE {_LISTED}")


def delete_all(writer: Writer, job: Job) -> None:
    _delete(writer, job, sql.SQL("true"))


def _delete(writer: Writer, job: Job, condition: sql.Composable) -> None:
    rel = job.rel
    delete = sql.SQL("DELETE FROM {} WHERE {} AND ({})").format(
        job.target.only, condition, sql.SQL(rel.bounds or "true")
    )
    target = writer.lock(rel, job.target)
    writer.write(writer.context(rel, target) if target.has_code or rel.bounds else PLAIN, delete)


def _among(
    job: Job, described: Iterable[BasicColumn], encoding: str, parts: Sequence[sql.Composable], origin: str = ""
) -> sql.Composable:
    """A condition on one side's key columns. `parts` give the values of each, as bytes.

    A key of a user's type is compared as text, since reading it could run a cast or a domain's check.
    """
    types = {column.name: column.base_oid for column in described}
    stored = []
    given = []
    for name, part in zip(job.source.row_key, parts, strict=True):
        typed = types[name] in PORTABLE
        stored.append(sql.SQL("{}" if typed else "pg_catalog.concat({})").format(sql.Identifier(name)))
        base_type = sql.Identifier("pg_catalog", builtin[types[name]].name if typed else "text")
        given.append(sql.SQL("{}::{}").format(as_text(part, encoding), base_type))
    return sql.SQL("({}) OPERATOR(pg_catalog.=) ANY (SELECT {} {})").format(
        commas(stored), commas(given), sql.SQL(origin)
    )
