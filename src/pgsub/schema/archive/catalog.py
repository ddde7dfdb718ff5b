"""What the archive does not say about the source's objects, read from its catalog.

These facts are read once for a comparison, so that selection, diffs and steps need no I/O.
"""

import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from pgsub.pg.sessions import Session
from pgsub.pg.versions import GENERATED, MATERIALIZED, PARENT_CONSTRAINT
from pgsub.schema.archive.toc import Address, address
from pgsub.state.step_queue import OBJECTS
from pgsub.target.catalog import CALLS_CODE

# Some objects are restored as a part of another's entry, so that one cannot do without what they need.
_DEPENDENTS = f"""
    WITH RECURSIVE edges (fromclass, fromid, classid, objid) AS {MATERIALIZED} (
        SELECT refclassid, refobjid, classid, objid FROM pg_depend WHERE objid >= 16384
        UNION ALL SELECT tableoid, oid, 'pg_class'::regclass, ev_class FROM pg_rewrite WHERE ev_type = '1'
        UNION ALL SELECT 'pg_class'::regclass, typrelid, tableoid, oid FROM pg_type WHERE typrelid >= 16384
        UNION ALL SELECT tableoid, oid, 'pg_type'::regclass, contypid FROM pg_constraint WHERE contypid >= 16384
        UNION ALL SELECT tableoid, oid, 'pg_class'::regclass, conrelid FROM pg_constraint WHERE contype = 'c' AND $3
        UNION ALL SELECT tableoid, oid, 'pg_class'::regclass, adrelid FROM pg_attrdef WHERE $3),
    found (classid, objid) AS (
        SELECT * FROM unnest($1::oid[], $2::oid[])
        UNION SELECT e.classid, e.objid FROM found f JOIN edges e ON (fromclass, fromid) = (f.classid, f.objid)
        WHERE e.classid <> 'pg_class'::regclass OR e.objid NOT IN (SELECT unnest($4::oid[])))
    SELECT classid, objid FROM found WHERE objid <> 0"""
# The archive does not say that a constraint needs an extension's operator class.
_EXTENSIONS = """
    WITH RECURSIVE parts (classid, objid) AS (
        SELECT 'pg_class'::regclass::oid, unnest($1::oid[])
        UNION SELECT d.classid, d.objid FROM parts p
        JOIN pg_depend d ON (refclassid, refobjid) = (p.classid, p.objid) AND deptype IN ('a', 'i'))
    SELECT member.refclassid, member.refobjid FROM parts JOIN pg_depend used USING (classid, objid)
    JOIN pg_depend member ON (member.classid, member.objid) = (used.refclassid, used.refobjid)
    WHERE member.deptype = 'e'
    UNION SELECT e.tableoid, e.oid FROM pg_extension e JOIN pg_namespace n ON n.oid = extnamespace
    WHERE nspname = ANY ($2)"""
_INHERITED = f"""
    SELECT 'pg_class'::regclass::oid AS catalog, inhrelid AS child, inhparent AS parent
    FROM pg_inherits JOIN pg_index ON indexrelid = inhrelid
    UNION ALL SELECT tableoid, oid, {PARENT_CONSTRAINT} FROM pg_constraint WHERE {PARENT_CONSTRAINT} <> 0"""
_ACTING = """
    SELECT tableoid, oid FROM pg_trigger WHERE tgenabled IN ('A', 'R')
    UNION ALL SELECT tableoid, oid FROM pg_rewrite WHERE ev_enabled IN ('A', 'R')"""
_FOREIGN_KEYS = """
    SELECT k.tableoid, k.oid, convalidated AND (c.relkind = 'r' OR $1) AS in_two_steps,
           format('ALTER TABLE %s VALIDATE CONSTRAINT %I', conrelid::regclass, conname) AS validation,
           confrelid IN (SELECT unnest(extconfig) FROM pg_extension) AS to_configuration
    FROM pg_constraint k JOIN pg_class c ON c.oid = conrelid WHERE contype = 'f'"""
_EVALUATING = f"""
    SELECT relid FROM (
        SELECT adrelid, adbin FROM pg_attrdef JOIN pg_attribute ON (attrelid, attnum) = (adrelid, adnum)
        WHERE {GENERATED} <> '' UNION ALL SELECT partrelid, partexprs FROM pg_partitioned_table) found (relid, tree)
    WHERE {CALLS_CODE.format(types="ARRAY[]::oid[]")}"""
_KEYS = """
    SELECT k.tableoid, k.oid, pg_get_indexdef(conindid) AS index, 'index ' || conindid::regclass AS identity,
           format('ALTER TABLE ONLY %s ADD CONSTRAINT %I %s USING INDEX %2$I;', conrelid::regclass, conname,
                  CASE contype WHEN 'p' THEN 'PRIMARY KEY' ELSE 'UNIQUE' END) AS constraint,
           pg_get_constraintdef(k.oid) AS definition
    FROM pg_constraint k JOIN pg_class t ON t.oid = conrelid JOIN pg_index ON indexrelid = conindid
    WHERE conrelid = ANY ($1::oid[]) AND contype IN ('p', 'u') AND relkind = 'r' AND indimmediate
      AND NOT indisexclusion"""
_WITH_EXPRESSIONS = """
    SELECT 'pg_class'::regclass::oid, indexrelid FROM pg_index WHERE indexprs IS NOT NULL OR indpred IS NOT NULL
    UNION ALL SELECT tableoid, oid FROM pg_trigger WHERE tgqual IS NOT NULL
    UNION ALL SELECT tableoid, oid FROM pg_constraint WHERE contype IN ('c', 'x')"""
_CHECKS = """
    SELECT CASE contypid WHEN 0 THEN 'pg_class' ELSE 'pg_type' END::regclass::oid, greatest(conrelid, contypid),
           array_agg(conname::text)
    FROM pg_constraint WHERE contype = 'c' AND oid >= 16384 GROUP BY 1, 2"""


@dataclass(frozen=True)
class KeyIndex:
    """A primary key or unique constraint, as a bare index and the statement that makes that the constraint."""

    index: str
    identity: str
    constraint: str
    definition: str


@dataclass(frozen=True)
class Facts:
    identities: dict[Address, str] = field(default_factory=dict)  # names that mean the same on any server
    inherited: dict[Address, Address] = field(default_factory=dict)  # a partition's index or key, and its parent's
    acting: set[Address] = field(default_factory=set)  # triggers and rules that replica mode does not silence
    validations: dict[Address, str] = field(default_factory=dict)  # of foreign keys that can be added NOT VALID
    to_configuration: set[Address] = field(default_factory=set)  # foreign keys to an extension's own table
    evaluating: set[int] = field(default_factory=set)  # tables whose creation may run their owner's code
    keys: dict[Address, KeyIndex] = field(default_factory=dict)  # of the large tables
    checks: dict[Address, list[str]] = field(default_factory=dict)  # their names, by table or domain
    unlogged_roots: set[int] = field(default_factory=set)
    with_expressions: set[Address] = field(default_factory=set)  # among indexes, constraints and triggers


def read(source: Session, target_major: int, large: Collection[int]) -> Facts:
    foreign_keys = source.rows(_FOREIGN_KEYS, target_major >= 18)
    with quoting(source):
        keys = {(catalog, oid): KeyIndex(*rest) for catalog, oid, *rest in source.rows(_KEYS, list(large))}
    return Facts(
        identities(source),
        {(catalog, child): (catalog, parent) for catalog, child, parent in source.rows(_INHERITED)},
        _addresses(source, _ACTING),
        {(key.tableoid, key.oid): key.validation for key in foreign_keys if key.in_two_steps},
        {(key.tableoid, key.oid) for key in foreign_keys if key.to_configuration},
        set(source.column(_EVALUATING)),
        keys,
        {(catalog, oid): names for catalog, oid, names in source.rows(_CHECKS)},
        set(source.column("SELECT oid FROM pg_class WHERE relkind = 'p' AND relpersistence = 'u'")),
        _addresses(source, _WITH_EXPRESSIONS),
    )


def identities(session: Session) -> dict[Address, str]:
    """Leaves out what no archive has: TOAST tables, and the row and array types that come with other objects."""
    query = f"""SELECT * FROM ({OBJECTS}) objects WHERE identity !~ '^(toast table|index) pg_toast' AND NOT EXISTS (
                    SELECT FROM pg_type t WHERE (t.tableoid, t.oid) = (classid, objid)
                      AND (typtype = 'b' AND typelem <> 0 AND typarray = 0
                           OR typrelid IN (SELECT oid FROM pg_class WHERE relkind <> 'c')))"""
    return dict(session.converted(lambda row: (address(row.classid, row.objid), sys.intern(row.identity)), query))


def with_dependents(
    source: Session, addresses: Collection[Address], *, through_tables: bool = False, sparing: Collection[int] = ()
) -> set[Address]:
    """Return these objects and all that depend on them, except through the tables in `sparing`.

    With `through_tables`, a table counts as depending on whatever its defaults and checks depend on.
    """
    if not addresses:
        return set()
    catalogs, oids = (list(column) for column in zip(*addresses, strict=True))
    return _addresses(source, _DEPENDENTS, catalogs, oids, through_tables, list(sparing))


def extensions(source: Session, tables: Collection[int], schemas: Collection[str]) -> set[Address]:
    """The extensions that these tables use, or that lie in these schemas."""
    return _addresses(source, _EXTENSIONS, list(tables), list(schemas))


def _addresses(source: Session, query: str, *params: object) -> set[Address]:
    return {(catalog, oid) for catalog, oid in source.rows(query, *params)}


@contextmanager
def quoting(session: Session, currency: str = "C") -> Iterator[None]:
    """Have the server write names and literals as it does for pg_dump."""
    with session.atomic(keep=False):
        session.set_local(quote_all_identifiers="on", lc_monetary=currency)
        yield
