"""The triggers by which a fence covers tables. fence.py has the function that they call.

Most tables get one trigger for each statement, which costs little. But a statement on a parent, or a foreign key's
cascade, may be about rows that are not fenced. A table that can be reached in such a way is covered by row instead.
"""

from collections import defaultdict
from dataclasses import dataclass

from psycopg import sql

from pgsub.core.graphs import closure
from pgsub.model.objects import SourceTable
from pgsub.model.reading import read_tables
from pgsub.pg.sessions import Session
from pgsub.source import fence
from pgsub.source.altering import altering

# A partition's copy of its parent's row trigger comes and goes with that one.
_TRIGGERS = """
    SELECT tgrelid AS relid, tgname AS name, tgenabled = 'A' AS is_enabled, tgtype & 1 = 1 AS by_row FROM pg_trigger t
    WHERE tgfoid = to_regproc($1) AND (tgrelid = $2::oid OR $2 IS NULL) AND NOT EXISTS (
        SELECT FROM pg_depend WHERE (classid, objid, refclassid) = (t.tableoid, t.oid, t.tableoid))"""
_INHERITS = """SELECT inhrelid, inhparent, relkind FROM pg_inherits JOIN pg_class c ON c.oid = inhrelid
               WHERE relpersistence <> 't'"""
_CASCADING = """SELECT conrelid FROM pg_constraint WHERE contype = 'f' AND conrelid = ANY ($1::oid[])
                AND confrelid <> ALL ($1::oid[]) AND concat(confupdtype, confdeltype) ~ '[cnd]'"""


@dataclass(frozen=True)
class Cover:
    table: SourceTable  # If it has a row filter, row_fences.py covers it instead.
    by_row: bool = False


def covers(session: Session, relids: set[int], *, with_later_partitions: bool = False) -> list[Cover]:
    """How to fence the rows of these tables, by whichever way they are written, and no other rows.

    A partition that is created later has no trigger for each statement. `with_later_partitions` has it inherit one for
    each row, where nothing else can refuse its creation.
    """
    parents = defaultdict(set)
    holds_rows = set()
    for child, parent, kind in session.rows(_INHERITS):
        parents[child].add(parent)
        holds_rows |= {child} if kind == "r" else set()

    def above(children: set[int]) -> set[int]:
        return closure({parent for child in children for parent in parents[child]}, parents.__getitem__)

    catalog = read_tables(session, list(relids | above(relids)))
    shared = above(holds_rows - relids)  # these lead to rows that are not fenced
    fenced = {relid for relid in relids & catalog.keys() if catalog[relid].kind == "r"}
    fenced |= {relid for relid, table in catalog.items() if table.kind == "p" and relid not in shared}
    shared |= catalog.keys() - fenced
    cascading = set(session.column(_CASCADING, list(fenced)))

    def is_by_row(table: SourceTable) -> bool:
        if table.kind == "p":
            is_top = fenced.isdisjoint(parents[table.relid])
            return table.relid in cascading or (with_later_partitions and is_top and session.major >= 11)
        return table.relid in cascading or not shared.isdisjoint({table.relid} | above({table.relid}))

    return [Cover(catalog[relid], is_by_row(catalog[relid])) for relid in sorted(fenced)]


def _function(name: str) -> str:
    return f"{fence.schema(name)}.fence"


def covered(session: Session, name: str) -> dict[int, bool]:
    """Return the relids of the tables whose triggers are in place and enabled, and whether each is covered by row."""
    triggers = session.rows(_TRIGGERS, _function(name), None)
    disabled = {each.relid for each in triggers if not each.is_enabled}
    by_row = {each.relid for each in triggers if each.by_row}
    return {each.relid: each.relid in by_row for each in triggers if not each.by_row and each.relid not in disabled}


def tables(session: Session, name: str) -> list[SourceTable]:
    relids = [each.relid for each in session.rows(_TRIGGERS, _function(name), None)]
    return list(read_tables(session, relids).values()) if relids else []


def version(session: Session, name: str) -> str:
    """Return a value that changes when one of the fence's triggers is disabled or dropped, even if it is put back."""
    query = """SELECT concat(count(*), ':', sum(xmin::text::int8)) FROM (
                   SELECT xmin FROM pg_trigger WHERE tgfoid = (SELECT to_regproc($1))
                   UNION ALL SELECT xmin FROM pg_event_trigger WHERE evtfoid = to_regproc($2)) triggers"""
    return str(session.value(query, _function(name), f"{_function(name)}_ddl"))


def _drops(session: Session, name: str, table: SourceTable) -> list[sql.Composable]:
    triggers = session.rows(_TRIGGERS, _function(name), table.relid)
    return [sql.SQL("DROP TRIGGER {} ON {}").format(sql.Identifier(each.name), table.identifier) for each in triggers]


def cover(session: Session, name: str, wanted: Cover) -> None:
    """Give a table the fence's triggers, in place of any that it has. Raises Transient if its lock is not free soon."""
    table = wanted.table
    triggers = {fence.schema(name): ("BEFORE INSERT OR UPDATE OR DELETE OR TRUNCATE", "STATEMENT")}
    if wanted.by_row:
        triggers = {
            fence.schema(name): ("BEFORE TRUNCATE", "STATEMENT"),
            f"{fence.schema(name)}${table.relid}": ("AFTER INSERT OR UPDATE OR DELETE", "ROW"),
        }
    with altering(session, [table]) as alteration:
        drops = _drops(session, name, table)
        alteration.lock("ACCESS EXCLUSIVE" if drops else "SHARE ROW EXCLUSIVE")
        alteration.statements += drops
        for trigger, (events, each) in triggers.items():
            create = f"""CREATE TRIGGER {{0}} {events} ON {{1}} FOR EACH {each} EXECUTE PROCEDURE {_function(name)}();
                         ALTER TABLE ONLY {{1}} ENABLE ALWAYS TRIGGER {{0}}"""
            alteration.add(sql.SQL(create).format(sql.Identifier(trigger), table.identifier))


def uncover(session: Session, name: str, table: SourceTable) -> None:
    with altering(session, [table]) as alteration:
        alteration.lock("ACCESS EXCLUSIVE")
        alteration.statements += _drops(session, name, table)


def other_fences(session: Session, name: str, relids: list[int]) -> list[str]:
    """The names of the other fences that cover any of these tables."""
    query = """SELECT DISTINCT substring(tgname FROM '^pgsub_fence_([a-z0-9_]+)$') FROM pg_trigger
               WHERE tgrelid = ANY ($1::oid[]) ORDER BY 1"""
    return [other for other in session.column(query, relids) if other not in (None, name)]
