"""Reads from the target's catalog all that writing to a table depends on.

Each description has a stamp, the sum of the xmins of its catalog rows. A writer locks the table and compares the stamp
before it writes, so it never acts on a stale description.
"""

import json
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from psycopg import sql

from pgsub.model.objects import BasicColumn
from pgsub.pg.sessions import Session
from pgsub.pg.versions import collation_name, since, sql_file, with_ancestors
from pgsub.target import owners


class TableName(NamedTuple):
    schema: str
    name: str


@dataclass(frozen=True, slots=True)
class TargetColumn(BasicColumn):
    base_type: str  # It has no modifier, so a cast to it cuts nothing off.
    origin: str | None  # The table that the column is inherited from, other than as a partition.
    always_identity: bool
    has_default: bool
    default_has_code: bool
    equality: str | None  # The qualified name of its `=`, if it has one that never fails.
    loose_equality: bool  # That operator may take two different keys for equal, such as Polish and polish.
    read_from: str | None  # A string type whose cast to the base type is the input function, and not a user's cast.


class KeyEquality(NamedTuple):
    """How a unique index compares one of its columns."""

    operator: str | None
    collation: str | None  # None means the column's own.


@dataclass(frozen=True, slots=True)
class Owner:
    """A table's owner, and what would keep that role from writing to it."""

    oid: int
    label: str
    trusted: bool  # The owner has the rights of pgsub's role already.
    assumable: bool  # pgsub's role has the owner's rights.
    lacks_schema: bool
    lacking: list[str]  # The owner has revoked these privileges from itself.
    rows_hidden: bool  # Row security is forced on the owner.


@dataclass(frozen=True, slots=True)
class TargetTable:
    oid: int
    schema: str
    name: str
    label: str
    partitioned: bool
    is_partition: bool
    top: str | None  # The qualified name of the topmost table that it inherits from.
    owner: Owner
    columns: dict[str, TargetColumn]
    unique_keys: list[dict[str, KeyEquality]]  # The immediate unique indexes over plain columns, primary key first.
    indexed: list[str]  # The columns that are part of any index.
    contested: list[str]  # If it has several unique indexes or exclusion constraints, the columns that they may read.
    members: list[int]  # The table and its partitions.
    types: list[int]  # The user-defined types that its columns are made of.
    stamp: int  # This changes with anything here that a write depends on.
    firing_triggers: list[str]  # The triggers and rules that fire for this session.
    unsilenced: list[str]  # The triggers, rules and foreign keys that replica mode would silence.
    deferred: list[str]  # The constraints whose triggers fire, and may wait for the commit.
    has_code: bool  # A write may run code that a user has written, apart from column defaults.
    lacking: list[str]  # pgsub's role lacks these privileges on it.
    rows_hidden: bool

    @property
    def identifier(self) -> sql.Identifier:
        return sql.Identifier(self.schema, self.name)

    def holder(self, column: str) -> str:
        """The label of the table whose ALTER adds or changes a column of this one."""
        origin = self.columns[column].origin if column in self.columns else None
        return (self.top if self.is_partition else origin) or self.label

    @property
    def only(self) -> sql.Composable:
        """The table without its inheritance children. On a partitioned table, ONLY would match nothing."""
        return self.identifier if self.partitioned else sql.SQL("ONLY {}").format(self.identifier)


# The sum of the stamps of the tables in {members}, partitions included, whose columns have the {types}.
_VERSIONS_OF_TABLES = """
    SELECT version FROM unnest({members}) m (oid), LATERAL (
        SELECT xmin FROM pg_attribute WHERE attrelid = m.oid AND attnum > 0
        UNION ALL SELECT xmin FROM pg_type  -- which a rename or a new owner writes, and a TRUNCATE does not
            WHERE oid = (SELECT reltype FROM pg_class WHERE oid = m.oid)
        UNION ALL SELECT xmin FROM pg_trigger WHERE tgrelid = m.oid
        UNION ALL SELECT xmin FROM pg_rewrite WHERE ev_class = m.oid
        UNION ALL SELECT xmin FROM pg_index WHERE indrelid = m.oid
        UNION ALL SELECT xmin FROM pg_constraint WHERE conrelid = m.oid AND contype = 'c'
        UNION ALL SELECT xmin FROM pg_statistic_ext WHERE stxrelid = m.oid
        UNION ALL SELECT xmin FROM pg_inherits WHERE inhparent = m.oid) of_table (version)"""
_VERSIONS_OF_TYPES = """
    SELECT version FROM unnest({types}) t (oid), LATERAL (
        SELECT xmin FROM pg_type WHERE oid = t.oid
        UNION ALL SELECT xmin FROM pg_constraint WHERE contypid = t.oid
        UNION ALL SELECT xmin FROM pg_attribute WHERE attrelid = (SELECT typrelid FROM pg_type WHERE oid = t.oid)
        UNION ALL SELECT xmin FROM pg_cast WHERE castsource IN (25, 1042, 1043) AND casttarget = t.oid
    ) of_type (version)"""
_SUM = "(SELECT coalesce(sum(version::text::int8), 0) FROM ({}) versions)"
STAMP = _SUM.format(f"{_VERSIONS_OF_TABLES} UNION ALL {_VERSIONS_OF_TYPES}")
STAMP_WITHOUT_TYPES = _SUM.format(_VERSIONS_OF_TABLES)  # the same for tables that have none, and quicker to start

# Whether the expression `tree` does more than compute. pg_depend will not tell: it has no entry for a built-in
# function, and some of those run a query or read a file. A type from outside {types} may be a domain with checks.
CALLS_CODE = r"""(
    EXISTS (SELECT FROM regexp_matches(tree::text, 'funcid (\d+)', 'g') call JOIN pg_proc p ON p.oid = call[1]::oid
            WHERE (p.oid >= 16384 AND prolang NOT IN (SELECT oid FROM pg_language WHERE lanname IN ('c', 'internal')))
               OR (provolatile = 'v' AND proname !~ '^(nextval|clock_timestamp|random|gen_random_uuid|uuid.*v\d)$')
               OR proname ~ '^(pg_|current_setting$)|_to_xml|_record|_(in|recv)$')
    OR tree::text ~ 'SQLVALUEFUNCTION :op (9|10|11) '  -- current_user
    OR EXISTS (SELECT FROM regexp_matches(tree::text, ':resulttype (\d+)', 'g') result
               WHERE result[1]::oid >= 16384 AND result[1]::oid <> ALL ({types})))"""

_TABLES = sql_file(
    __package__,
    "catalog.sql",
    stamp=STAMP.format(members="c.members", types="c.types"),
    calls_code=CALLS_CODE.format(types="c.types"),
    trusted=owners.TRUSTED.format("acting.owner"),
    deterministic=since(12, "collisdeterministic", "true"),
    collation=collation_name("collate_as"),
    ancestors=with_ancestors("c.oid"),
)


def describe(target: Session, names: Iterable[TableName], replica: bool) -> dict[TableName, TargetTable]:
    """Describe those of the tables that exist. `replica` says whether the writing session is in replica mode."""
    names = list(names)
    tables = target.converted(_load, _TABLES, [name.schema for name in names], [name.name for name in names], replica)
    return {TableName(table.schema, table.name): table for table in tables}


_shared_column = lru_cache(maxsize=1024)(TargetColumn)  # Many tables have equal columns.


def _load(row: tuple[str]) -> TargetTable:
    fields = json.loads(row[0])
    columns = {sys.intern(column["name"]): _shared_column(**column) for column in fields["columns"]}
    keys = [{name: KeyEquality(*how) for name, how in key.items()} for key in fields["unique_keys"]]
    return TargetTable(**{**fields, "columns": columns, "unique_keys": keys, "owner": Owner(**fields["owner"])})


def from_text(column: TargetColumn, text: sql.Composable) -> sql.Composable:
    """A value of the column's base type, as its input function reads it. The column must have a `read_from`.

    The cast has no modifier, since an explicit cast would cut a value that assignment refuses.
    """
    return sql.SQL("{}::pg_catalog.{}::{}").format(text, sql.SQL(str(column.read_from)), sql.SQL(column.base_type))


def pinned_by_others(target: Session, tables: Iterable[TargetTable]) -> set[int]:
    """Return those of the tables that TRUNCATE would refuse, since a table that is not truncated references them."""
    free = {table.oid: set(table.members) for table in tables}
    all_oids = set(free)
    references = target.rows(
        """SELECT conrelid, confrelid FROM pg_catalog.pg_constraint
           WHERE contype = 'f' AND confrelid = ANY ($1::pg_catalog.oid[])""",
        [member for members in free.values() for member in members],
    )
    while True:
        truncated = set().union(*free.values())
        blocked = {referenced for referencing, referenced in references if referencing not in truncated} & truncated
        if not blocked:
            return all_oids - set(free)
        free = {oid: members for oid, members in free.items() if not members & blocked}
