"""Describes the source's tables from its catalog, without locking any of them.

A description is stored as JSON on the target, and compared with later ones to detect changes. A description that an
older pgsub has stored lacks the newer fields, and a field that is lacking never counts as a change.
"""

import json
from dataclasses import asdict, dataclass, field, replace
from typing import Any, NamedTuple, Self

from psycopg import sql

from pgsub.db import Session
from pgsub.source import user_types
from pgsub.source.types import BASE_TYPE, COLUMN, DOMAINS, Column
from pgsub.source.user_types import UserType

OWN_SCHEMAS = ("pgsub", "pgsub_(fence|ddl)_[a-z0-9_]+")
USER_SCHEMA = f"n.nspname !~ '^(pg_.*|information_schema|{'|'.join(OWN_SCHEMAS)})$'"


@dataclass(frozen=True)
class SourceColumn(Column):
    attnum: int
    version: int  # The xmin of its row in pg_attribute, which changes with its definition.
    collate: str = ""  # Its COLLATE clause, or nothing if it has the collation of its type.
    expression: int | None = None  # The OID of its generation expression, which SET EXPRESSION replaces.
    types: list[UserType] = field(default_factory=list)  # the enums and composite types inside it

    @classmethod
    def load(cls, fields: dict[str, Any]) -> Self:
        return cls(**{**fields, "types": [UserType.load(each) for each in fields.get("types", ())]})


class Link(NamedTuple):
    """A row of pg_inherits."""

    child: int
    parent: int
    version: int


@dataclass(frozen=True)
class SourceTable:
    relid: int
    schema: str
    name: str
    label: str  # schema and name, quoted where SQL needs it
    kind: str  # r, p or f, as in pg_class
    unlogged: bool
    in_extension: bool
    ancestors: list[int]  # the partitioned tables above it, nearest first
    identity: str  # d, i, f or n, as in pg_class
    key: list[str]  # the columns of the replica identity's index
    spare_index: str | None  # a unique index that can serve as the key where the identity is FULL
    spare_key: list[str]  # its columns
    columns: list[SourceColumn]
    filenode: int
    owner: str  # quoted where SQL needs it
    owned: bool
    readable: bool
    rows_hidden: bool
    forces_row_security: bool
    # publication.py fills in the following fields.
    published: list[str] = field(default_factory=list)
    ignored: list[str] = field(default_factory=list)  # columns that the stream carries, and that are not written
    row_filter: str | None = None
    memberships: list[int] = field(default_factory=list)  # the catalog rows that publish it
    leaves: dict[str, int] = field(default_factory=dict)  # the label and relid of each table that holds its rows
    leaf_key: list[str] | None = None  # published through its root: the columns that every leaf's old rows carry
    leaf_files: list[tuple[int, int]] | None = None  # published through its root: each leaf's relid and filenode
    by_parent: bool | None = None  # whether it is published only as a partition
    # The following fields reveal changes that the stream does not carry.
    # The links lead to all that the table inherits from. If it is published through its root, its leaves' are included.
    links: list[Link] | None = None
    toast: int | None = None  # the OID of its TOAST table, or zero
    horizon: int | None = field(default=None, compare=False)  # all xids before it had ended when this was read

    @property
    def identifier(self) -> sql.Identifier:
        return sql.Identifier(self.schema, self.name)

    @property
    def has_identity(self) -> bool:
        return self.identity == "f" or bool(self.key)

    @property
    def row_key(self) -> list[str]:
        """Unique columns that every change carries, for its old row and its new one. Empty if there are none."""
        if self.kind == "p":
            key = self.spare_key if self.leaf_key in (None, sorted(self.spare_key)) else []
        else:
            key = self.spare_key if self.identity == "f" else self.key
        return key if set(key) <= set(self.published) else []

    @property
    def published_columns(self) -> list[SourceColumn]:
        return [column for column in self.columns if column.name in self.published]

    def is_like(self, later: "SourceTable") -> bool:
        """Return whether a later description agrees with this stored one, in every field that this one has."""
        return _says_the_same(asdict(replace(self, horizon=None)), asdict(later))

    def dump(self) -> str:
        return json.dumps(self, default=vars)

    @classmethod
    def load(cls, fields: dict[str, Any]) -> Self:
        parts: dict[str, Any] = {"columns": [SourceColumn.load(column) for column in fields["columns"]]}
        if fields.get("links"):
            parts["links"] = [Link(*link) for link in fields["links"]]
        if fields.get("leaf_files"):
            parts["leaf_files"] = [tuple(pair) for pair in fields["leaf_files"]]
        return cls(**fields | parts)


def _says_the_same(stored: Any, later: Any) -> bool:
    if isinstance(stored, dict):
        return all(_says_the_same(value, later[key]) for key, value in stored.items() if value or key not in _NEWER)
    if isinstance(stored, list) and isinstance(later, list):
        return len(stored) == len(later) and all(map(_says_the_same, stored, later))
    return bool(stored == later)


# Descriptions that were stored in format 1 lack these fields.
_NEWER = ("leaf_files", "by_parent", "links", "toast", "horizon", "collate", "expression", "types", "ignored")

_TABLES = f"""{DOMAINS},
    columns AS MATERIALIZED (
        SELECT a.attrelid, json_agg(row ORDER BY a.attnum) AS list
        FROM pg_attribute a {BASE_TYPE} JOIN pg_type y ON y.oid = a.atttypid, LATERAL (
            SELECT {COLUMN}, a.attnum, a.xmin::text::int8 AS version,
                {user_types.collate("a.attcollation", "y.typcollation")} AS collate,
                CASE WHEN a.attgenerated <> '' THEN (
                    SELECT oid::int8 FROM pg_attrdef WHERE (adrelid, adnum) = (a.attrelid, a.attnum)) END AS expression
            ) row
        WHERE a.attnum > 0 AND NOT a.attisdropped AND a.attrelid IN (
            SELECT oid FROM pg_class
            WHERE oid >= 16384 AND relkind IN ('r', 'p', 'f') AND (oid = ANY ($1::oid[]) OR $2))
        GROUP BY a.attrelid)
    SELECT to_json(t)::text FROM (
        SELECT c.oid::int8 AS relid, n.nspname AS schema, c.relname AS name,
            format('%I.%I', n.nspname, c.relname) AS label, c.relkind AS kind, c.relpersistence = 'u' AS unlogged,
            EXISTS (SELECT FROM pg_depend WHERE classid = c.tableoid AND objid = c.oid AND deptype = 'e')
                AS in_extension,
            ARRAY(SELECT relid::oid::int8 FROM pg_partition_ancestors(c.oid) WHERE c.relispartition AND relid <> c.oid)
                AS ancestors,
            c.relreplident AS identity,
            ARRAY(SELECT a.attname FROM pg_index i, unnest(i.indkey) WITH ORDINALITY k (attnum, n), pg_attribute a
                  WHERE i.indrelid = c.oid AND i.indisvalid AND i.indimmediate AND k.n <= i.indnkeyatts
                    AND CASE c.relreplident WHEN 'd' THEN i.indisprimary WHEN 'i' THEN i.indisreplident END
                    AND (a.attrelid, a.attnum) = (c.oid, k.attnum) ORDER BY k.n) AS key,
            spare.name AS spare_index, coalesce(spare.key, '{{}}') AS spare_key,
            coalesce(columns.list, '[]') AS columns, c.relfilenode::int8 AS filenode,
            c.reltoastrelid::int8 AS toast, (SELECT txid_snapshot_xmin(txid_current_snapshot())) AS horizon,
            ARRAY(WITH RECURSIVE above (child, parent, version) AS (
                      SELECT inhrelid, inhparent, xmin::text::int8 FROM pg_inherits WHERE inhrelid = c.oid
                      UNION SELECT inhrelid, inhparent, i.xmin::text::int8
                      FROM above JOIN pg_inherits i ON inhrelid = parent)
                  SELECT json_build_array(child::int8, parent::int8, version) FROM above ORDER BY child, parent)
                AS links,
            c.relowner::regrole::text AS owner, pg_has_role(c.relowner, 'USAGE') AS owned,
            has_schema_privilege(n.oid, 'USAGE') AND has_any_column_privilege(c.oid, 'SELECT') AS readable,
            c.relrowsecurity AND row_security_active(c.oid) AS rows_hidden,
            c.relrowsecurity AND c.relforcerowsecurity AS forces_row_security
        FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace LEFT JOIN columns ON attrelid = c.oid
        LEFT JOIN LATERAL (
            SELECT ic.relname AS name, array_agg(attname ORDER BY array_position(i.indkey::int2[], attnum)) AS key
            FROM pg_index i JOIN pg_class ic ON ic.oid = i.indexrelid
            JOIN pg_attribute ON attrelid = c.oid AND attnum = ANY (i.indkey[:i.indnkeyatts - 1])
            WHERE i.indrelid = c.oid AND i.indisunique AND i.indisvalid AND i.indimmediate AND i.indpred IS NULL
              AND i.indexprs IS NULL
            GROUP BY ic.relname, i.indisprimary HAVING bool_and(attnotnull AND attgenerated = '')
            ORDER BY i.indisprimary DESC, count(*), ic.relname LIMIT 1) spare ON true
        WHERE c.relkind IN ('r', 'p', 'f') AND {USER_SCHEMA} AND (c.oid = ANY ($1::oid[]) OR $2)) t
    ORDER BY schema, name"""


def read_tables(source: Session, relids: list[int] | None = None) -> dict[int, SourceTable]:
    """Every user table, or the given ones."""
    tables = [SourceTable.load(json.loads(text)) for text in source.column(_TABLES, relids or [], relids is None)]
    columns = [column for table in tables for column in table.columns]
    inside = user_types.inside(source, (column.type_oid for column in columns))
    for column in columns:
        column.types.extend(inside[column.type_oid])
    return {table.relid: table for table in tables}


def sizes(source: Session, relids: list[int]) -> dict[int, int]:
    """Bytes without indexes. A table that is locked against readers is estimated from its statistics."""
    return dict(
        source.rows(
            """SELECT oid, coalesce(CASE WHEN oid NOT IN (SELECT relation FROM pg_locks
                                                          WHERE mode = 'AccessExclusiveLock' AND relation IS NOT NULL)
                                         THEN pg_table_size(oid) END, relpages * 8192::int8) AS size
               FROM pg_class WHERE oid = ANY ($1::oid[])""",
            relids,
        )
    )
