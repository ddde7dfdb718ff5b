"""Reads foreign keys, with the pieces of SQL that join a referring row `c` to its referenced row `p`."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from pgsub.model.objects import SourceTable
from pgsub.pg.sessions import Session
from pgsub.pg.versions import PARENT_CONSTRAINT, with_partitions

_KEYS = f"""
    SELECT quote_ident(conname) AS name, conrelid::regclass::text AS label, confrelid::regclass::text AS referenced,
           concat(CASE c.relkind WHEN 'r' THEN 'ONLY ' END, conrelid::regclass) AS rows,
           concat(CASE p.relkind WHEN 'r' THEN 'ONLY ' END, confrelid::regclass) AS parents, columns.*,
           confdeltype IN ('c', 'n', 'd') AS acts_on_delete,
           {with_partitions("conrelid")} AS from_relids, {with_partitions("confrelid")} AS to_relids
    FROM pg_constraint JOIN pg_class c ON c.oid = conrelid JOIN pg_class p ON p.oid = confrelid, LATERAL (
        SELECT string_agg(format('c.%I IS NOT NULL', own.attname), ' AND ') AS is_set,
               string_agg(format('p.%I OPERATOR(%s.%s) c.%I', theirs.attname, oprnamespace::regnamespace, oprname,
                                 own.attname), ' AND ') AS joins,
               array_remove(array_agg(CASE own.attname WHEN theirs.attname THEN own.attname::text END), NULL) AS alike
        FROM unnest(conkey, confkey, conpfeqop) pair (here, there, equals) JOIN pg_operator o ON o.oid = equals
        JOIN pg_attribute own ON (own.attrelid, own.attnum) = (conrelid, here)
        JOIN pg_attribute theirs ON (theirs.attrelid, theirs.attnum) = (confrelid, there)) columns
    WHERE contype = 'f' AND {PARENT_CONSTRAINT} = 0 ORDER BY 2, 1"""


@dataclass(frozen=True)
class ForeignKey:
    name: str
    label: str
    referenced: str
    rows: str  # the referring table, for a FROM clause
    parents: str  # the referenced one
    is_set: str
    joins: str
    alike: list[str]  # the columns that refer to one of the same name
    acts_on_delete: bool  # CASCADE, SET NULL or SET DEFAULT
    from_relids: list[int]  # the referring table and its partitions
    to_relids: list[int]

    def across(self, filtered: Mapping[int, SourceTable], *, outward: bool) -> str:
        """A FROM clause for the references that leave the rows which these tables' filters select, or enter them."""

        def rows(table: str, relids: list[int], are_selected: bool) -> str:
            by_filter = defaultdict(list)
            for relid in sorted(filtered.keys() & relids):
                by_filter[filtered[relid].row_filter].append(str(relid))
            cases = (f"tableoid IN ({', '.join(oids)}) AND ({condition})" for condition, oids in by_filter.items())
            selection = f"SELECT * FROM {table} WHERE ({' OR '.join(cases) or 'false'})"
            return selection if are_selected else f"{selection} IS NOT TRUE"

        referring = rows(self.rows, self.from_relids, outward)
        referred = rows(self.parents, self.to_relids, not outward)
        return f"FROM ({referring}) c JOIN ({referred}) p ON {self.joins}"


def read(session: Session) -> list[ForeignKey]:
    return [ForeignKey(*row) for row in session.rows(_KEYS)]


def crossing(session: Session, relids: Collection[int]) -> list[ForeignKey]:
    """Those that have one end among these tables, and the other elsewhere."""
    among = set(relids)
    return [key for key in read(session) if among.isdisjoint(key.from_relids) != among.isdisjoint(key.to_relids)]
