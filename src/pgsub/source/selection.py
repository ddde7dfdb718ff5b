"""Decides which tables a subscription takes, from patterns that work as pg_dump's do.

A partitioned table stands for all its partitions, both where it is included and where it is excluded.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields

from pgsub.core.errors import Usage
from pgsub.core.lsn import Lsn
from pgsub.model.objects import SourceTable
from pgsub.pg.sessions import Session
from pgsub.source import tenants
from pgsub.source.mapping import Mapping, parse
from pgsub.source.patterns import parse_pattern


@dataclass(frozen=True)
class Definition:
    """What defines a subscription. It is stored at creation. Tables and schemas are patterns, as in pg_dump."""

    tables: Sequence[str] = ()
    schemas: Sequence[str] = ()
    exclude_tables: Sequence[str] = ()
    publications: Sequence[str] = ()
    no_copy_data: bool = False
    follow_ddl: bool = False
    map_schemas: Sequence[str] = ()
    map_tables: Sequence[str] = ()
    skip_objects: Sequence[str] = ()
    roles: bool = False
    all_databases: bool = False
    exclude_databases: Sequence[str] = ()
    from_clone: bool = False
    clone_lsn: str = ""
    adopt: str = ""
    tenants: Sequence[str] = ()
    origin: str = ""  # any or none, as in CREATE SUBSCRIPTION. Unless it is given, it is any.
    # A reverse subscription leaves alone the columns that have not moved. Each is a relid, a dot and an attnum.
    left_columns: Sequence[str] = ()
    exclude_table_data: Sequence[str] = ()
    # It also leaves alone the tables whose rows have not moved, under whatever name. Each is a relid.
    left_tables: Sequence[str] = ()
    # And it has the name of its move here, if another tenant's way back has taken that name on the old database.
    move: str = ""
    widen_keys: bool = False  # On a reverse subscription, it keeps the old database's keys narrow.
    # The mapped schemas in which pgsub has had to create tables, by their old names. See `renamed`.
    renamed_schemas: Sequence[str] = ()

    def __post_init__(self) -> None:
        for name in (each.name for each in fields(self) if each.type == Sequence[str]):
            if isinstance(given := getattr(self, name), str):
                raise Usage(f"{name} takes a list, not one string")
            object.__setattr__(self, name, tuple(sorted(set(given))))
        if self.publications and (self.tables or self.schemas or self.exclude_tables):
            raise Usage("--publication cannot be combined with --table, --schema or --exclude-table")
        if self.exclude_table_data and (self.publications or self.from_clone or self.adopt):
            raise Usage("--exclude-table-data cannot be combined with --publication, --from-clone or --adopt")
        if self.widen_keys and (self.from_clone or self.adopt):
            raise Usage("--widen-keys cannot be combined with --from-clone or --adopt, whose tables exist already")
        if self.clone_lsn and not self.from_clone:
            raise Usage("--clone-lsn needs --from-clone")
        if self.clone_lsn:
            Lsn.parse(self.clone_lsn)
        if self.from_clone and self.adopt:
            raise Usage("--from-clone cannot be combined with --adopt")
        if self.origin not in ("", "any", "none"):
            raise Usage("--origin must be any or none")
        if self.local_only and (self.follow_ddl or self.from_clone):
            raise Usage("--origin none cannot be combined with --follow-ddl or --from-clone")
        if self.map_tables and self.follow_ddl:
            raise Usage("--follow-ddl cannot be combined with --map-table")
        for pattern in (*self.tables, *self.exclude_tables, *self.exclude_table_data):
            parse_pattern(pattern, 2)
        for pattern in self.schemas:
            parse_pattern(pattern, 1)
        for option in self.tenants:
            tenants.parse(option)
        if self.tenants and (self.from_clone or self.adopt or self.all_databases):
            raise Usage("--tenant cannot be combined with --from-clone, --adopt or --all-databases")
        for pattern in self.skip_objects:
            parse_pattern(pattern, 3)

    def checked(self) -> "Definition":
        """For what a user gives. A stored one may be narrow all the same, as when it is adopted or reversed."""
        if self.exclude_databases and not self.all_databases:
            raise Usage("--exclude-database needs --all-databases")
        if self.all_databases and self.narrowed:
            raise Usage(
                "--all-databases takes whole databases, and no --table, --schema, --publication or mapping",
                hint="Leave things out with --exclude-database, --exclude-table or --skip-object.",
            )
        return self

    @property
    def mapping(self) -> Mapping:
        return parse(tuple(self.map_schemas), tuple(self.map_tables))

    @property
    def renamed(self) -> dict[str, str]:
        """The mapped schemas whose objects pgsub creates and alters under the new name. The others are the user's."""
        mapped = {old: new for old, new in self.mapping.schemas.items() if old != new}
        return {old: new for old, new in mapped.items() if self.follow_ddl or old in self.renamed_schemas}

    @property
    def local_only(self) -> bool:
        """Whether the stream passes over the changes that replication has written on the source."""
        return self.origin == "none"

    @property
    def brings_roles(self) -> bool:
        return self.roles or self.all_databases

    @property
    def leaves_rows(self) -> bool:
        return bool(self.exclude_table_data or self.left_tables)

    @property
    def narrowed(self) -> bool:
        """Whether it names some tables, rather than taking the whole database as it is."""
        return bool(self.tables or self.schemas or self.publications or self.mapping)

    def flags(self) -> dict[str, Sequence[str]]:
        return {
            "--table": self.tables,
            "--schema": self.schemas,
            "--exclude-table": self.exclude_tables,
            "--exclude-table-data": self.exclude_table_data,
            "--skip-object": self.skip_objects,
            "--tenant": self.tenants,
            "--publication": self.publications,
            "--map-schema": self.map_schemas,
            "--map-table": self.map_tables,
            "--exclude-database": self.exclude_databases,
            "--all-databases": ("",) * self.all_databases,
            "--roles": ("",) * self.brings_roles,
            "--from-clone": ("",) * self.from_clone,
            "--clone-lsn": (self.clone_lsn,) * bool(self.clone_lsn),
            "--adopt": (self.adopt,) * bool(self.adopt),
            "--origin": (self.origin,) * bool(self.origin),
            "--follow-ddl": ("",) * self.follow_ddl,
            "--widen-keys": ("",) * self.widen_keys,
            "--no-copy-data": ("",) * self.no_copy_data,
        }


def search_path(source: Session) -> list[str]:
    """The schemas in which an unqualified pattern looks."""
    with source.atomic():
        source.run("SET LOCAL search_path TO DEFAULT")
        return list(source.value("SELECT current_schemas(false)::text[]"))


def match(pattern: str, tables: Iterable[SourceTable], path: Sequence[str]) -> set[int]:
    *schema, name = parse_pattern(pattern, 2)
    named = [table for table in tables if name.fullmatch(table.name)]
    if schema:
        return {table.relid for table in named if schema[0].fullmatch(table.schema)}
    # As in SQL, the first schema of the path hides the same name in later ones.
    visible = {table.name: table.relid for each in reversed(path) for table in named if table.schema == each}
    return set(visible.values())


def with_partitions(relids: set[int], catalog: dict[int, SourceTable]) -> set[int]:
    present = {relid for relid in relids if relid in catalog}
    if roots := {relid for relid in present if catalog[relid].kind == "p"}:
        present.update(table.relid for table in catalog.values() if not roots.isdisjoint(table.ancestors))
    return present


def no_match(pattern: str) -> Usage:
    return Usage(
        f"no table matches {pattern}",
        hint="Give the schema unless it is on the search_path, and put names with capitals in double quotes.",
    )


def select(
    definition: Definition, catalog: dict[int, SourceTable], path: Sequence[str], strict: bool, anchored: set[int]
) -> set[int]:
    """Return the tables of every kind that the patterns match. With `strict`, a pattern without a match is an error.

    The `anchored` tables were matched under an earlier name, and stay selected.
    """
    taken = with_partitions(anchored, catalog) if definition.tables or definition.schemas else set(catalog)
    by_name = defaultdict(list)
    for table in catalog.values():
        by_name[table.name].append(table)

    def matching(pattern: str) -> set[int]:
        """There may be a pattern for each table, so one that is a plain name is looked up."""
        expression = parse_pattern(pattern, 2)[-1].pattern
        name = re.sub(r"\\(.)", r"\1", expression, flags=re.DOTALL)
        return match(pattern, by_name[name] if re.escape(name) == expression else catalog.values(), path)

    for pattern in definition.tables:
        if not (found := matching(pattern)) and strict:
            raise no_match(pattern)
        taken |= found
    for pattern in definition.schemas:
        (schema,) = parse_pattern(pattern, 1)
        if not (found := {table.relid for table in catalog.values() if schema.fullmatch(table.schema)}) and strict:
            raise Usage(f"no schema with tables matches {pattern}")
        taken |= found
    excluded = {relid for pattern in definition.exclude_tables for relid in matching(pattern)}
    return with_partitions(taken, catalog) - with_partitions(excluded, catalog)


def rowless(definition: Definition, catalog: dict[int, SourceTable], path: Sequence[str]) -> set[int]:
    """Return the tables that would come without their rows, if they are selected."""
    named = {relid for pattern in definition.exclude_table_data for relid in match(pattern, catalog.values(), path)}
    return with_partitions(named.union(map(int, definition.left_tables)), catalog)


def why_not_streamed(table: SourceTable) -> str | None:
    if table.kind == "f":
        return "a foreign table"
    if table.in_extension:
        return "part of an extension"
    return "unlogged" if table.unlogged else None
