"""Which table of the target gets a source table's rows: the one of its name, or a root above it.

Once a leaf goes through a root, its siblings do too. The root may put its rows into any partition, so emptying or
comparing the table of a sibling's name would reach them.

An enum is hashed by its labels' OIDs. So below a table that is hash partitioned on one, a row belongs in another leaf
on the target, and only that table can tell in which.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from pgsub.model.objects import SourceTable
from pgsub.pg.sessions import Session
from pgsub.state.store import Rel, Subscription
from pgsub.target.catalog import TableName, TargetTable

# The keys of hash partitioned tables that may hold an enum. An expression's attnum is zero.
_HASH_KEYS = """
    SELECT partrelid, attnum
    FROM pg_partitioned_table, unnest(partattrs::int2[], partclass::oid[]) part (attnum, class)
    JOIN pg_opclass c ON c.oid = class JOIN pg_type t ON t.oid = opcintype WHERE partstrat = 'h' AND typtype = 'p'"""


class Router:
    def __init__(
        self,
        source: Session,
        subscription: Subscription,
        catalog: dict[int, SourceTable],
        found: dict[TableName, TargetTable],
        tables: Sequence[SourceTable],
        existing: Sequence[Rel],
    ) -> None:
        """`found` holds the target's tables for `tables`, their ancestors and their partitions."""
        self._source = source
        self._catalog = catalog
        self._found = found
        self._name = subscription.target_of
        self._mapped = subscription.definition.mapping.tables
        self._existing = [rel for rel in existing if rel.relid in catalog]
        self._hashed = _hashed_by_enum(source, catalog)
        self._ours = {relid for rel in existing if rel.created for relid in rel.source.ancestors}
        self._below = defaultdict(list)
        for table in catalog.values():
            for relid in table.ancestors:
                self._below[relid].append(table)
        self._partitions = {name: set(table.members[1:]) for name, table in found.items() if table.partitioned}
        self._mirrored: dict[int, bool] = {}
        self._needed = {
            table.relid: self._renamed_root(table) or self._root_for_lack(table) or self._hashing_root(table)
            for table in tables
        }
        self._in_use = {self._name(root) for root in self._needed.values() if root}
        self._in_use |= {rel.target for rel in existing if rel.scope is not None}

    def route(self, table: SourceTable) -> tuple[TableName, str | None]:
        """Return the target table. If that is a root, also return the constraint that marks this table's rows in it."""
        needed = self._needed[table.relid]
        root = self._siblings_root(table, self._name(needed or table)) or needed
        return self._name(root or table), partition_scope(self._source, table.relid) if root else None

    def is_created(self, table: SourceTable, destination: TableName) -> bool:
        """Whether pgsub is to create the table. It may add a partition to a root that it has made earlier."""
        root = self._needed[table.relid]
        joins_ours = root is not None and root.relid in self._hashed and root.relid in self._ours
        return destination not in self._found or (joins_ours and self._name(table) not in self._found)

    def rerouted(self) -> list[Rel]:
        return [
            replace(rel, target=self._name(root), scope=partition_scope(self._source, rel.relid))
            for rel in self._existing
            if (root := self._siblings_root(self._catalog[rel.relid], rel.target))
        ]

    def _above(self, table: SourceTable) -> list[SourceTable]:
        return [self._catalog[relid] for relid in table.ancestors]

    def _is_mapped(self, table: SourceTable) -> bool:
        return (table.schema, table.name) in self._mapped

    def _is_within(self, table: TableName, root: SourceTable) -> bool:
        inner = self._found.get(table)
        return bool(inner and inner.oid in self._partitions.get(self._name(root), ()))

    def _hashing_root(self, table: SourceTable) -> SourceTable | None:
        """The topmost ancestor that is hashed on an enum, unless the target has the leaf as a table apart."""
        root = next((each for each in reversed(self._above(table)) if each.relid in self._hashed), None)
        is_apart = root and self._name(table) in self._found and not self._is_within(self._name(table), root)
        return None if is_apart else root

    def _renamed_root(self, table: SourceTable) -> SourceTable | None:
        """The ancestor that --map-table renames, unless the target has the leaf as a partition of it."""
        root = None if self._is_mapped(table) else next(filter(self._is_mapped, self._above(table)), None)
        return root if root and not self._is_within(self._name(table), root) else None

    def _root_for_lack(self, table: SourceTable) -> SourceTable | None:
        """The ancestor that takes the rows of a leaf which the target lacks.

        There is none where the target's partitions mirror the source's, since the leaf is then created.
        """
        name = self._name
        found = self._found
        root = None if name(table) in found else next((t for t in self._above(table) if name(t) in found), None)
        if root is None or not found[name(root)].partitioned:
            return root
        if root.relid not in self._mirrored:
            same_names = {found[name(t)].oid for t in self._below[root.relid] if name(t) in found}
            self._mirrored[root.relid] = self._partitions[name(root)] <= same_names
        return None if self._mirrored[root.relid] or root.relid in self._ours else root

    def _siblings_root(self, table: SourceTable, destination: TableName) -> SourceTable | None:
        """The topmost ancestor that another leaf goes through, and that contains `destination`."""
        roots = () if self._is_mapped(table) else reversed(self._above(table))
        return next((t for t in roots if self._name(t) in self._in_use and self._is_within(destination, t)), None)


def _hashed_by_enum(source: Session, catalog: dict[int, SourceTable]) -> set[int]:
    def holds_enum(relid: int, attnum: int) -> bool:
        table = catalog[relid]
        inner = table.by_attnum[attnum].inner_types if attnum in table.by_attnum else ()
        return not attnum or any(each.kind == "enum" and each.oid in inner for each in table.types)

    return {relid for relid, attnum in source.rows(_HASH_KEYS) if relid in catalog and holds_enum(relid, attnum)}


def partition_scope(source: Session, relid: int) -> str:
    constraint: str = source.value("SELECT pg_get_partition_constraintdef($1::oid)", relid) or "true"
    return "" if "satisfies_hash_partition(" in constraint else constraint  # that names an OID of the source
