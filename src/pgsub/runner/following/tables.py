"""Finds the subscribed tables that a change to a table concerns, through partitioning and inheritance. No I/O."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from pgsub.core.graphs import closure
from pgsub.model.objects import Known, tables_among
from pgsub.state.store import Rel


class Tree:
    """The parents and children among the known tables. Each closure includes the tables that it starts from."""

    def __init__(self, known: Mapping[int, Known]) -> None:
        self.tables = tables_among(known)
        self.children: defaultdict[int, list[int]] = defaultdict(list)
        for oid, table in self.tables.items():
            for parent in table.parents:
                self.children[parent].append(oid)

    def _parents(self, oid: int) -> Iterable[int]:
        return self.tables[oid].parents if oid in self.tables else ()

    def below(self, oids: Iterable[int]) -> set[int]:
        return closure(oids, self.children.__getitem__)

    def above(self, oids: Iterable[int]) -> set[int]:
        return closure(oids, self._parents)

    def family(self, oids: Iterable[int]) -> set[int]:
        return closure(oids, lambda oid: [*self.children[oid], *self._parents(oid)])

    def holding(self, oids: Iterable[int], rels: Mapping[int, Rel]) -> set[int]:
        """The subscribed tables that bring these tables' own rows: the tables themselves, or a published root."""
        oids = set(oids)
        roots = {oid for oid in self.above(oids) if oid in rels and rels[oid].source.kind == "p"}
        return (oids & rels.keys()) | roots

    def concerned(self, oids: Iterable[int], rels: Mapping[int, Rel]) -> set[int]:
        """The subscribed tables that an ALTER of these tables may reach."""
        return self.holding(self.below(oids), rels)
