"""Objects that the user leaves out, with --skip-object or --exclude-table, and all that depends on them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from pgsub.core.codes import Code
from pgsub.core.findings import Finding, some, warning
from pgsub.model.reading import USER_SCHEMA
from pgsub.pg.sessions import Session
from pgsub.schema.archive import catalog
from pgsub.schema.archive.toc import Address
from pgsub.source.patterns import parse_pattern
from pgsub.source.selection import Definition, search_path
from pgsub.state.step_queue import OBJECTS

PG_CLASS = 1259

# The names of each object that can stand alone: [schema, name], [schema, table, name], or only [name].
_NAMES = f"""
    SELECT classid, objid, object_names FROM ({OBJECTS}) objects, pg_identify_object_as_address(classid, objid, 0)
    WHERE objid >= 16384 AND classid NOT IN ('pg_attrdef'::regclass, 'pg_default_acl'::regclass)
      AND (classid, objid) NOT IN (SELECT classid, objid FROM pg_depend WHERE deptype IN ('i', 'e') AND objsubid = 0)
      AND classid <> 'pg_type'::regclass AND NOT (classid = 'pg_constraint'::regclass AND objid IN (
          SELECT oid FROM pg_constraint WHERE contype = 'n'))
    UNION ALL SELECT t.tableoid, t.oid, ARRAY[nspname, typname]::text[]
    FROM pg_type t JOIN pg_namespace n ON n.oid = typnamespace WHERE t.oid >= 16384
      AND (t.tableoid, t.oid) NOT IN (SELECT classid, objid FROM pg_depend WHERE deptype IN ('i', 'e'))"""
_RELATIONS = f"""
    SELECT c.oid, nspname AS schema, relname AS name, relkind::text AS kind
    FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
    WHERE relkind IN ('r', 'p', 'f', 'v', 'm', 'S', 'g') AND {USER_SCHEMA}"""


@dataclass(frozen=True)
class Skipped:
    addresses: set[Address] = field(default_factory=set)
    unmatched: Sequence[str] = ()  # the options that have matched nothing

    @cached_property
    def relids(self) -> set[int]:
        return {oid for catalog_oid, oid in self.addresses if catalog_oid == PG_CLASS}

    def findings(self) -> Iterator[Finding]:
        hint = "Give the schema unless it is on the search_path, and put names with capitals in double quotes."
        yield from (warning(Code.NO_MATCH, f"{option} matches nothing", hint) for option in self.unmatched)


def read(source: Session, definition: Definition) -> Skipped:
    named: set[Address] = set()
    excluded: set[Address] = set()
    unmatched = []
    objects = source.rows(_NAMES) if definition.skip_objects else []
    for pattern in definition.skip_objects:
        found = {(each.classid, each.objid) for each in objects if matches(pattern, each.object_names)}
        named |= found
        if not found:
            unmatched.append(f"--skip-object {pattern}")
    relations = source.rows(_RELATIONS) if definition.exclude_tables else []
    path = search_path(source) if relations else []
    for pattern in definition.exclude_tables:
        qualified = len(parse_pattern(pattern, 2)) == 2
        visible = (each for each in relations if qualified or each.schema in path)
        matching = [each for each in visible if matches(pattern, [each.schema, each.name])]
        excluded |= {(PG_CLASS, each.oid) for each in matching if each.kind in "vmS"}
        if not matching:
            unmatched.append(f"--exclude-table {pattern}")
    addresses = catalog.with_dependents(source, named, through_tables=True)
    return Skipped(addresses | catalog.with_dependents(source, excluded), unmatched)


def matches(pattern: str, names: Sequence[str]) -> bool:
    """A pattern gives an object's own name, and may put before it its schema, its table, or both."""
    *holders, own = parse_pattern(pattern, 3)
    if not names or not own.fullmatch(names[-1]):
        return False
    if len(holders) == 2:
        return len(names) == 3 and all(part.fullmatch(name) for part, name in zip(holders, names, strict=False))
    return not holders or any(holders[0].fullmatch(name) for name in names[:-1])


def listing(source: Session, skipped: set[Address], dumped: Sequence[str]) -> Iterator[Finding]:
    """Report what is left out. `dumped` has the titles from the archive, which may lack the tables among them."""
    relations = source.rows(_RELATIONS) if skipped else []
    tables = [f"table {r.schema}.{r.name}" for r in relations if (PG_CLASS, r.oid) in skipped and r.kind in "rp"]
    if titles := list(dict.fromkeys([*tables, *dumped])):
        yield warning(Code.LEFT_OUT, f"left out as asked, with what depends on them: {some(titles, 1000)}")
