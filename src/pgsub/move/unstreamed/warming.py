"""Reads what the source reads most into the target's shared buffers, before the fence.

Without pg_prewarm, queries do it. A table is read by TIDs, since a sequential scan of a large one keeps to a small ring
of buffers. A B-tree is read by a scan in its own order. No query reaches all of any other kind of index.
"""

import logging
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from psycopg import sql

from pgsub.core.errors import Error
from pgsub.pg.sessions import Session
from pgsub.state.store import Subscription
from pgsub.target import reads

log = logging.getLogger(__name__)

_MOST_SECONDS = 300
_MOST_RELATIONS = 1000  # of one database
_PAGES_AT_ONCE = 4096  # The table is unlocked in between.
_ROOM = "SELECT setting::int8 * 3 / 4 FROM pg_settings WHERE name = 'shared_buffers'"
_MOST_READ = """
    SELECT * FROM (
        SELECT schemaname, relname, NULL::name AS index, heap_blks_hit + heap_blks_read AS reads
        FROM pg_statio_user_tables
        UNION ALL SELECT schemaname, relname, indexrelname, idx_blks_hit + idx_blks_read FROM pg_statio_user_indexes) r
    WHERE reads > 0 ORDER BY reads DESC LIMIT $1"""
# An index gets a query only if its expressions and its predicate use nothing but what is built in.
_ON_TARGET = """
    SELECT t.oid AS relid, t.oid::regclass::text AS table, c.oid, c.relpages::int8 AS pages, wanted.reads,
           indexprs IS NOT NULL AS needs_table,
           CASE WHEN c.relam = (SELECT oid FROM pg_am WHERE amname = 'btree') AND NOT EXISTS (
               SELECT FROM pg_depend WHERE (classid, objid) = (c.tableoid, c.oid)
                 AND refclassid IN ('pg_proc'::regclass, 'pg_operator'::regclass, 'pg_type'::regclass))
           THEN (SELECT format('SELECT FROM ONLY %s WHERE %s ORDER BY %s',
                    t.oid::regclass, coalesce(pg_get_expr(indpred, indrelid), 'true'),
                    string_agg(format('(%s) %s USING OPERATOR(%s.%s) NULLS %s',
                        pg_get_indexdef(c.oid, place::int, false),
                        (SELECT format('COLLATE %s.%I', collnamespace::regnamespace, collname) FROM pg_collation
                         WHERE oid = collid),
                        oprnamespace::regnamespace, oprname,
                        CASE options & 2 WHEN 0 THEN 'LAST' ELSE 'FIRST' END), ', ' ORDER BY place))
                 FROM unnest(indclass::oid[], indcollation::oid[], indoption::int2[])
                     WITH ORDINALITY keys (class, collid, options, place)
                 JOIN pg_opclass k ON k.oid = class
                 JOIN pg_amop ON (amopfamily, amoplefttype, amoprighttype) = (opcfamily, opcintype, opcintype)
                     AND amopstrategy = CASE options & 1 WHEN 0 THEN 1 ELSE 5 END
                 JOIN pg_operator o ON o.oid = amopopr) END AS scan
    FROM unnest($1::name[], $2::name[], $3::name[], $4::int8[]) wanted (schema, name, index, reads)
    JOIN pg_namespace n ON nspname = schema
    JOIN pg_class t ON (t.relnamespace, t.relname) = (n.oid, name) AND t.relkind IN ('r', 'm')
    JOIN pg_class c ON (c.relnamespace, c.relname) = (n.oid, coalesce(index, name))
    LEFT JOIN pg_index ON (indexrelid, indrelid) = (c.oid, t.oid) AND indisvalid
    WHERE c.relpages > 0 AND (index IS NULL OR indexrelid IS NOT NULL)"""
_PREWARM = """
    SELECT p.oid::regproc::text FROM pg_extension e
    JOIN pg_depend ON (refclassid, refobjid, classid) = (e.tableoid, e.oid, 'pg_proc'::regclass) AND deptype = 'e'
    JOIN pg_proc p ON p.oid = objid JOIN pg_language l ON l.oid = prolang
    WHERE (extname, proname, lanname) = ('pg_prewarm', 'pg_prewarm', 'c') AND has_function_privilege(p.oid, 'EXECUTE')
      AND has_schema_privilege(pronamespace, 'USAGE')"""
_NO_DETOUR = ("enable_seqscan", "enable_bitmapscan", "enable_sort")


@dataclass(frozen=True)
class _Relation:
    """A table or an index of the target."""

    target: Session
    prewarm: str | None  # the function, where it is installed
    relid: int  # of the table
    table: str
    oid: int
    pages: int
    reads: int  # on the source
    needs_table: bool  # whether its scan visits the table
    scan: str | None  # of an index
    first_page: int = 0

    @property
    def is_table(self) -> bool:
        return self.oid == self.relid


def warm(databases: Sequence[tuple[Session, Session, Subscription]]) -> None:
    """Takes the source and the target of each database, since all share one cache. It is no failure if this fails."""
    deadline = time.monotonic() + _MOST_SECONDS
    relations = [relation for database in databases for relation in _most_read(*database)]
    chosen = _fitting(relations, databases[0][1].value(_ROOM))
    # A page that has been read only once is the first to be evicted. So all are read again, with the most wanted last.
    for relation in (*chosen, *reversed(chosen)):
        try:
            _read(relation, deadline)
        except Error as error:
            if relation.target.lost:
                raise
            log.debug("%s is not read into the target's cache: %s", relation.table, error.message)
        if time.monotonic() > deadline:
            log.info("the target's cache is only partly filled after %d seconds", _MOST_SECONDS)
            return


def _most_read(source: Session, target: Session, subscription: Subscription) -> Iterator[_Relation]:
    mapping = subscription.definition.mapping
    wanted = [
        (*mapping.of(schema, table), index, count)
        for schema, table, index, count in source.rows(_MOST_READ, _MOST_RELATIONS)
    ]
    if not wanted:
        return
    prewarm = target.value(_PREWARM)
    try:
        with target.atomic(keep=False):
            target.set_local(lock_timeout="1s")  # to print an index locks its table
            rows = target.rows(_ON_TARGET, *map(list, zip(*wanted, strict=True)))
    except Error as error:
        if target.lost:
            raise
        log.info("the target's cache is not filled: %s", error.message)
        return
    for row in rows:
        relation = _Relation(target, prewarm, *row)
        if relation.is_table or relation.scan or prewarm:
            yield relation


def _fitting(relations: list[_Relation], room: int) -> list[_Relation]:
    """Those with the most reads for each page. Of a table that is too large, the end has the newest rows."""
    chosen = []
    for relation in sorted(relations, key=lambda each: each.reads / each.pages, reverse=True):
        if relation.pages <= room or (relation.is_table and room):
            chosen.append(replace(relation, first_page=max(0, relation.pages - room)))
            room -= min(room, relation.pages)
    whole = {(each.target, each.oid) for each in chosen if not each.first_page}
    return [each for each in chosen if each.prewarm or not each.needs_table or (each.target, each.relid) in whole]


def _read(relation: _Relation, deadline: float) -> None:
    target = relation.target
    access = reads.DIRECT if relation.prewarm else reads.access(target, relation.relid)
    for query in _queries(relation):
        if (left := deadline - time.monotonic()) <= 0:
            return
        with target.atomic(keep=False):
            target.set_local(
                **dict.fromkeys(_NO_DETOUR, "off"),
                max_parallel_workers_per_gather="0",
                lock_timeout="100ms",
                statement_timeout=str(int(left * 1000) + 1),
            )
            access.prepare(target)
            target.run(reads.SEAL)
            target.run(access.wrap(sql.SQL(query), ["pg_catalog.int8"]))


def _queries(relation: _Relation) -> Iterator[str]:
    if not relation.is_table and not relation.prewarm:
        yield f"SELECT count(*) FROM ({relation.scan} OFFSET 0) scan"
        return
    for first in range(relation.first_page, relation.pages, _PAGES_AT_ONCE):
        last = min(first + _PAGES_AT_ONCE, relation.pages) - 1
        if relation.prewarm:
            yield f"""SELECT {relation.prewarm}({relation.oid}::regclass, 'buffer'::text, 'main'::text,
                                                {first}::int8, {last}::int8)"""
        else:
            yield f"""SELECT count(*) FROM ONLY {relation.table} WHERE ctid = ANY (ARRAY(
                          SELECT format('(%s,1)', page)::tid FROM generate_series({first}, {last}) page))"""
