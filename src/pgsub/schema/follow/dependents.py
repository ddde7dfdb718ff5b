"""What stands in the way of a drop on the target, in the order in which it can be dropped, and whose each object is.

Nothing is dropped with CASCADE. So an object that a user creates meanwhile makes a statement fail, and is not lost.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from pgsub.model.objects import Definition, Known, Schema, Table, Type
from pgsub.model.statements import Obstacle
from pgsub.pg.sessions import Session
from pgsub.pg.versions import sql_file
from pgsub.state import objects

Node = tuple[int, ...]  # a catalog, an OID in it, and a column's number or zero

_EDGES = sql_file(__package__, "dependents.sql")
_COLUMNS = """
    WITH RECURSIVE heirs (oid) AS (
        SELECT $1::text::regclass::oid UNION SELECT inhrelid FROM pg_inherits JOIN heirs ON inhparent = oid WHERE $3)
    SELECT 'pg_class'::regclass::oid AS catalog, attrelid, attnum FROM pg_attribute JOIN heirs ON attrelid = oid
    WHERE attname = $2"""
# A foreign key would be checked again, against a table that may be empty.
_READERS = f"""
    SELECT classid, objid, 0 AS subid FROM ({_COLUMNS}) c
    JOIN pg_depend ON (refclassid, refobjid, refobjsubid) = (catalog, attrelid, attnum)
    WHERE classid = ANY ('{{pg_rewrite, pg_trigger, pg_policy, pg_proc, pg_publication_rel}}'::regclass[])
       OR ($4 AND classid = 'pg_constraint'::regclass
           AND objid IN (SELECT oid FROM pg_constraint WHERE contype = 'f'))"""
_CONSTRAINT = "SELECT tableoid, oid, 0 AS subid FROM pg_constraint WHERE conrelid = $1::text::regclass AND conname = $2"
_INDEX = """SELECT i.tableoid, i.oid, 0 AS subid FROM pg_index JOIN pg_class i ON i.oid = indexrelid
            WHERE indrelid = $1::text::regclass AND relname = $2"""
# A table has a type of its name, so the two kinds share their names.
_NAMED = """
    SELECT tableoid, oid, 0 AS subid FROM pg_class WHERE oid = to_regclass($1::text)
    UNION ALL SELECT tableoid, oid, 0 FROM pg_type WHERE oid = to_regtype($1::text) AND typrelid = 0 AND typelem = 0"""
_SCHEMA = "SELECT tableoid, oid, 0 AS subid FROM pg_namespace WHERE oid = to_regnamespace($1::text)"
_COLUMN_NAMES = """SELECT attname FROM pg_attribute
                   WHERE attrelid = $1::oid AND attnum > 0 AND NOT attisdropped AND attinhcount = 0"""


@dataclass(frozen=True)
class Dependent:
    origin: list[int]  # what it depends on. Empty for one of those that are asked about.
    classid: int
    objid: int
    subid: int
    kind: str
    identity: str
    check_name: str | None
    is_part: bool  # it goes with something else, and has no statement of its own
    holds_rows: bool
    holder: list[int] | None  # the address of a default's table, or of a constraint's domain
    holder_identity: str | None
    statement: str | None

    @property
    def node(self) -> Node:
        return self.classid, self.objid, self.subid

    @property
    def title(self) -> str:
        return f"{self.kind} {self.identity}"


@dataclass
class Drops:
    statements: list[str] = field(default_factory=list)
    tables: set[int] = field(default_factory=set)  # the followed ones that would go, by their OIDs on the source
    foreign: list[str] = field(default_factory=list)  # what would go, and only the target has


def in_the_way(target: Session, table: str, obstacle: Obstacle, name: str, *, is_empty: bool) -> list[Node]:
    if obstacle is Obstacle.READERS:
        rows = target.rows(_READERS, table, name, True, is_empty)
    elif obstacle in (Obstacle.COLUMN, Obstacle.COLUMN_OF_ALL):
        rows = target.rows(_COLUMNS, table, name, obstacle is Obstacle.COLUMN_OF_ALL)
    else:
        rows = target.rows(_CONSTRAINT if obstacle is Obstacle.CONSTRAINT else _INDEX, table, name)
    return list(map(tuple, rows))


def named(target: Session, like: Definition) -> list[Node]:
    """Whatever has this object's name on the target."""
    return list(map(tuple, target.rows(_SCHEMA if isinstance(like, Schema) else _NAMED, like.label)))


def drops(
    target: Session,
    known: Mapping[int, Known],
    nodes: Sequence[Node],
    *,
    already_ours: bool,
    for_good: bool = True,
) -> Drops:
    """Plan the drops of these objects and their dependents, and find those among them that only the target has.

    With `already_ours`, the objects themselves are taken to be the source's. With `for_good`, a dropped table may also
    leave the target's own publications.
    """
    found = Drops()
    going = list(_dependents_first(target, nodes)) if nodes else []
    going = [each for each in going if not each.is_part and each.statement]
    if not going:
        return found
    tables = {each.label: each for each in known.values() if isinstance(each, Table)}
    from_source = _FromSource(target, known, going)
    for each in going:
        if each.kind == "table" and (table := tables.get(each.identity)):
            found.tables.add(table.oid)
            own = set(target.column(_COLUMN_NAMES, each.objid)) - table.by_name.keys()
            found.foreign += [f"column {column} of {each.identity}" for column in sorted(own)]
        elif each.kind == "publication relation" and for_good:
            pass
        elif each.holds_rows or not ((already_ours and each.node in nodes) or from_source.has(each)):
            found.foreign.append(each.title)
        found.statements.append(str(each.statement))
    return found


def _dependents_first(target: Session, nodes: Sequence[Node]) -> Iterator[Dependent]:
    below = defaultdict(list)
    for each in target.records(Dependent, _EDGES, *map(list, zip(*nodes, strict=True))):
        below[tuple(each.origin)].append(each)
    seen = set()
    path: list[tuple[Dependent | None, Iterator[Dependent]]] = [(None, iter(below[()]))]
    while path:
        current, remaining = path[-1]
        if (following := next(remaining, None)) is None:
            path.pop()
            yield from filter(None, [current])
        elif following.node not in seen:
            seen.add(following.node)
            path.append((following, iter(below[following.node])))


class _FromSource:
    """The objects that have come from the source: pgsub has a record of them, or a followed shape names them."""

    def __init__(self, target: Session, known: Mapping[int, Known], asked: Sequence[Dependent]) -> None:
        titles = [title for each in asked for title in (each.title, each.holder_identity) if title]
        anchors = [objects.anchor(*(each.holder or each.node[:2])) for each in asked]
        checks = [each.check_name for each in asked if each.check_name]
        self._recorded = objects.recorded(target.state, titles, anchors, checks)
        self._shaped = {title for shape in known.values() for title in _titles(shape)}

    def has(self, dependent: Dependent) -> bool:
        if dependent.holder:
            marks = {str(dependent.holder_identity), objects.anchor(*dependent.holder)}
        else:
            marks = {dependent.title, objects.anchor(*dependent.node[:2]), str(dependent.check_name)}
        is_fence = dependent.kind == "trigger" and dependent.identity.startswith("pgsub_fence_")
        return is_fence or not (marks.isdisjoint(self._recorded) and marks.isdisjoint(self._shaped))


def _titles(known: Known) -> Iterator[str]:
    if isinstance(known, Table):
        schema = known.label.rpartition(".")[0]
        yield f"table {known.label}"
        yield from (f"index {schema}.{index.label}" for index in known.indexes)
        yield from (f"table constraint {key.label} on {known.label}" for key in known.constraints)
    elif isinstance(known, Type | Schema):
        yield identity(known)


def identity(of: Type | Schema) -> str:
    return f"{'type' if isinstance(of, Type) else 'schema'} {of.label}"
