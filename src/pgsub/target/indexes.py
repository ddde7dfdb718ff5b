"""The target's B-tree indexes, as the expressions and operators by which SQL can search each one."""

from collections.abc import Sequence
from dataclasses import dataclass

from pgsub.pg.sessions import Session
from pgsub.pg.versions import KEY_COLUMNS, collation_name


@dataclass(frozen=True)
class Index:
    name: str
    unique: bool
    columns: list[str]  # All that its expressions and its predicate read.
    expressions: list[str]
    comparisons: list[str]  # For each expression, the index's collation and equality operator.
    predicate: str
    nulls_collide: bool  # NULLS NOT DISTINCT


_INDEXES = f"""
    SELECT c.relname AS name, indisunique AS unique,
        ARRAY(SELECT attname::text FROM pg_attribute WHERE attrelid = indrelid AND (
                  attnum = ANY (indkey[:{KEY_COLUMNS} - 1]) OR (num_nonnulls(indexprs, indpred) > 0 AND attnum IN (
                      SELECT refobjsubid FROM pg_depend
                      WHERE (classid, objid, refclassid, refobjid) = (c.tableoid, c.oid, c.tableoid, indrelid)))))
            AS columns,
        ARRAY(SELECT pg_get_indexdef(indexrelid, n, false) FROM generate_series(1, {KEY_COLUMNS}) n) AS expressions,
        ARRAY(SELECT concat('COLLATE ' || {collation_name("nullif(collate_as, 0)")}, ' OPERATOR(',
                            oprnamespace::regnamespace, '.', oprname, ')')
              FROM unnest(indclass::oid[], indcollation::oid[]) WITH ORDINALITY p (class, collate_as, n)
              JOIN pg_opclass k ON k.oid = class JOIN pg_amop ON amopfamily = opcfamily
                  AND (amoplefttype, amoprighttype, amopstrategy) = (opcintype, opcintype, 3)
              JOIN pg_operator o ON o.oid = amopopr ORDER BY n) AS comparisons,
        coalesce(pg_get_expr(indpred, indrelid), 'true') AS predicate,
        coalesce((to_jsonb(i) ->> 'indnullsnotdistinct')::bool, false) AS nulls_collide
    FROM pg_index i JOIN pg_class c ON c.oid = indexrelid JOIN pg_am am ON am.oid = relam AND amname = 'btree'
    WHERE indrelid = ANY ($1::oid[]) AND CASE $2 WHEN '' THEN indisvalid ELSE c.relname = $2 END ORDER BY indexrelid"""


def read(target: Session, oids: Sequence[int], name: str = "") -> list[Index]:
    """The valid indexes of these tables, or only those of one name, valid or not."""
    return target.records(Index, _INDEXES, list(oids), name)
