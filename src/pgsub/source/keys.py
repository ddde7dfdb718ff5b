"""Finds the integer keys that draw from a sequence, and every column that holds their values.

The whole database is searched, so which columns are widened does not depend on which tables have been added so far.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property

from psycopg.postgres import types as builtin

from pgsub.core.graphs import closure
from pgsub.model.objects import Column, SourceTable
from pgsub.model.widths import BIGINT, LARGEST
from pgsub.pg.sessions import Session

Place = tuple[int, str]  # a table's OID, and the name of a column
_INTEGERS = {builtin[name].oid: name for name in LARGEST}

# A sequence that cycles is meant to wrap around where it does.
_DRAWING = """
    SELECT s.oid, s.oid::regclass::text AS label, seqtypid::regtype::text AS type, seqincrement > 0 AS ascending,
           CASE WHEN seqincrement > 0 THEN seqmax ELSE seqmin END AS bound, is_identity, attrelid, attname,
           has_sequence_privilege(s.oid, 'SELECT') AND has_schema_privilege(relnamespace, 'USAGE')
               AND (relpersistence = 'p' OR NOT pg_is_in_recovery()) AS readable
    FROM (SELECT objid, refobjid, refobjsubid, deptype = 'i' FROM pg_depend
          WHERE classid = 'pg_class'::regclass AND refclassid = classid AND deptype IN ('a', 'i')
          UNION SELECT refobjid, adrelid, adnum, false FROM pg_depend
          JOIN pg_attrdef d ON (classid, objid) = (d.tableoid, d.oid) WHERE refclassid = 'pg_class'::regclass
    ) used (sequence, relid, number, is_identity)
    JOIN pg_sequence ON seqrelid = sequence AND NOT seqcycle JOIN pg_class s ON s.oid = seqrelid
    JOIN pg_attribute ON (attrelid, attnum) = (relid, number)
    WHERE relpersistence <> 't' AND NOT EXISTS (
        SELECT FROM pg_depend WHERE (classid, objid, deptype) = (s.tableoid, s.oid, 'e'))
    ORDER BY 2, attrelid, attnum"""
_REFERRING = """
    SELECT confrelid, theirs.attname AS key, conrelid, own.attname AS referring
    FROM pg_constraint, unnest(conkey, confkey) pair (here, there), pg_attribute own, pg_attribute theirs
    WHERE contype = 'f' AND (own.attrelid, own.attnum) = (conrelid, here)
      AND (theirs.attrelid, theirs.attnum) = (confrelid, there)"""
# The server refuses ALTER COLUMN TYPE for these. Before 15, a generated column has the dependencies of its expression.
_REFUSED = """
    SELECT attrelid, attname, 'a generated column uses it' AS reason FROM pg_depend
    JOIN pg_attribute ON (attrelid, attnum) = (refobjid, refobjsubid)
    LEFT JOIN pg_attrdef d ON (d.tableoid, d.oid) = (classid, objid)
    WHERE refclassid = 'pg_class'::regclass AND refobjid >= 16384
      AND (adrelid = attrelid AND adnum <> attnum OR (classid, objid) = (refclassid, refobjid) AND objsubid > 0)
    UNION ALL SELECT attrelid, attname, CASE reloftype WHEN 0 THEN 'a child table both declares and inherits it'
                                                       ELSE 'its table is of a composite type' END
    FROM pg_attribute JOIN pg_class c ON c.oid = attrelid
    WHERE attnum > 0 AND (reloftype <> 0 OR attislocal AND attinhcount > 0 AND NOT relispartition)"""


@dataclass(frozen=True)
class Key:
    """A sequence, with the columns that hold its values."""

    oid: int
    label: str
    type: str
    ascending: bool
    bound: int  # its last value
    readable: bool
    is_identity: bool
    drawing: list[Place]
    columns: set[Place]  # those that draw from it, and all that refer to them, with their parents and children


class Keys:
    def __init__(self, source: Session, catalog: Mapping[int, SourceTable]) -> None:
        self._source = source
        self._catalog = catalog
        self.columns: dict[Place, Column] = {
            (relid, column.name): column
            for relid, table in catalog.items()
            for column in table.columns
            if column.base_oid in _INTEGERS
        }
        self._relatives: defaultdict[int, list[int]] = defaultdict(list)
        for relid, table in catalog.items():
            for parent in table.parents:
                self._relatives[relid].append(parent)
                self._relatives[parent].append(relid)
        self._referring: defaultdict[Place, list[Place]] = defaultdict(list)
        for row in source.rows(_REFERRING):
            if (referring := (row.conrelid, row.referring)) in self.columns:
                self._referring[row.confrelid, row.key].append(referring)
        self.all = self._read()

    def _read(self) -> list[Key]:
        uses = defaultdict(list)
        for row in self._source.rows(_DRAWING):
            if (row.attrelid, row.attname) in self.columns:
                uses[row.oid].append(row)
        keys = []
        for rows in uses.values():
            row = rows[0]
            drawing = list(dict.fromkeys((each.attrelid, each.attname) for each in rows))
            columns = closure(drawing, lambda place: [*self._inheriting(place), *self._referring[place]])
            is_identity = any(each.is_identity for each in rows)
            keys.append(
                Key(row.oid, row.label, row.type, row.ascending, row.bound, row.readable, is_identity, drawing, columns)
            )
        return keys

    def _inheriting(self, place: Place) -> list[Place]:
        relid, name = place
        return [(other, name) for other in self._relatives[relid] if (other, name) in self.columns]

    def with_relatives(self, places: Iterable[Place]) -> set[Place]:
        """These columns in all their tables' parents, partitions and children, which must share their types."""
        return closure(places, self._inheriting)

    def type_of(self, place: Place) -> str:
        """A column's type, under any domain."""
        return _INTEGERS[self.columns[place].base_oid]

    def label_of(self, place: Place) -> str:
        return f"{self._catalog[place[0]].label}.{self.columns[place].label}"

    def labels(self, places: Iterable[Place]) -> list[str]:
        """A parent's column stands for its partitions' and its children's."""
        return sorted(self.label_of(place) for place in places if not self.columns[place].inherited)

    @cached_property
    def narrow(self) -> set[Place]:
        """The keys' columns that are not bigint on the source."""
        return {place for key in self.all for place in key.columns if self.type_of(place) != BIGINT}

    @cached_property
    def unalterable(self) -> dict[Place, str]:
        """The narrow columns that the server cannot widen, each with the reason."""
        reasons = {(relid, name): reason for relid, name, reason in self._source.rows(_REFUSED)}
        found: dict[Place, str] = {}
        for place in sorted(self.narrow):
            column = self.columns[place]
            if self._catalog[place[0]].in_extension:
                reasons[place] = "its table is part of an extension"
            elif column.type_oid != column.base_oid:
                reasons[place] = f"it is of the domain {column.type}"
            if place in reasons and place not in found:
                found |= dict.fromkeys(self.with_relatives([place]), reasons[place])
        return found
