"""The rows that users keep in extensions' own tables, such as PostGIS's reference systems. No publication sends them.

An extension names those tables, each with a condition that leaves out the rows that it has brought itself. pg_dump goes
by the same. Rows are compared by a hash of their text, and only those that differ are written.

They come with the cutover, since some would act: pg_cron's jobs would run on both sides. Only an extension that a
table's definition needs gets its rows earlier, since a value may be valid only with them.
"""

import logging
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter
from itertools import islice
from typing import Any

from psycopg import sql

from pgsub.core.codes import Code
from pgsub.core.errors import Blocked, Error
from pgsub.core.findings import Finding, blocker
from pgsub.pg import versions
from pgsub.pg.sessions import Session, commas, identifiers
from pgsub.pg.versions import GENERATED

log = logging.getLogger(__name__)

_ROWS_AT_ONCE = 10_000
_TABLES = f"""
    SELECT extname AS extension, relname AS name, c.oid, c.oid::regclass::text AS label, condition,
           has_table_privilege(c.oid, 'SELECT') AND has_schema_privilege(relnamespace, 'USAGE')
               AND NOT row_security_active(c.oid) AS readable,
           quote_ident(current_user) AS role,
           ARRAY(SELECT ARRAY[attname::text, format_type(atttypid, atttypmod)] FROM pg_attribute
                 WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped AND {GENERATED} = '' ORDER BY attnum)
               AS columns,
           ARRAY(SELECT confrelid FROM pg_constraint WHERE conrelid = c.oid AND confrelid <> c.oid) AS referenced
    FROM pg_extension, unnest(extconfig, extcondition) listed (relid, condition) JOIN pg_class c ON c.oid = relid
    WHERE relkind IN ('r', 'p') AND (relpersistence = 'p' OR NOT pg_is_in_recovery()) ORDER BY 1, 2"""
# From the users' tables, and their checks, indexes and defaults, through whatever they depend on.
_NEEDED = """
    WITH RECURSIVE tables AS (
        SELECT tableoid, oid FROM pg_class c WHERE relkind IN ('r', 'p') AND oid >= 16384
        AND NOT EXISTS (SELECT FROM pg_depend WHERE (classid, objid, deptype) = (c.tableoid, c.oid, 'e'))),
    needed (class, object) AS (
        TABLE tables
        UNION SELECT classid, objid FROM pg_depend JOIN tables t ON (refclassid, refobjid) = (t.tableoid, t.oid)
              WHERE deptype = 'a' AND classid <> 'pg_trigger'::regclass
        UNION SELECT refclassid, refobjid FROM needed JOIN pg_depend ON (classid, objid) = (class, object)
              WHERE refclassid <> 'pg_namespace'::regclass)
    SELECT extname FROM pg_extension e JOIN needed ON (class, object) = (e.tableoid, e.oid)"""


@dataclass(frozen=True)
class _Side:
    session: Session
    table: Any  # a row of _TABLES
    columns: list[str]  # those that both sides have
    oldest: int  # the older side's version, by which both must hash

    @property
    def rows(self) -> sql.Composable:
        """The users' rows, as a subquery."""
        text = sql.SQL("ROW({})::text").format(identifiers(self.columns))
        digest = versions.filled(versions.digest("convert_to({}, 'UTF8')"), self.oldest)
        return sql.SQL(f"(SELECT ctid AS pgsub_place, {digest} AS pgsub_hash, * FROM ONLY {{}} {{}}) users").format(
            text, sql.SQL(self.table.label), sql.SQL(self.table.condition)
        )

    def hashes(self) -> Counter[bytes]:
        return Counter(self.session.column(sql.SQL("SELECT pgsub_hash FROM {}").format(self.rows)))


class ExtensionData:
    def __init__(self, source: Session, target: Session, *, mirror: bool, taken: set[int] | None = None) -> None:
        """Pair up the tables of the extensions that both sides have.

        With `mirror`, this covers the `taken` tables, and deletes rows that only the target has. Without it, rows are
        only added, and the extensions that a table's definition needs are covered too.
        """
        self._mirror = mirror
        self._target = target
        here = source.rows(_TABLES)
        there = {(table.extension, table.name): table for table in target.rows(_TABLES)} if here else {}
        needed = set(target.column(_NEEDED)) if there and not mirror else set()
        self._pairs: list[tuple[_Side, _Side]] = []
        for table in _referenced_first(here):
            twin = there.get((table.extension, table.name))
            if twin and (table.oid in (taken or ()) or table.extension in needed):
                columns = [name for name, _ in table.columns if name in dict(twin.columns)]
                self._pairs.append(
                    (
                        _Side(source, table, columns, min(source.major, target.major)),
                        _Side(target, twin, columns, min(source.major, target.major)),
                    )
                )
        self.relids = {origin.table.oid for origin, _ in self._pairs}
        self.findings = [_unreadable(side) for pair in self._pairs for side in pair if not side.table.readable]
        self._pairs = [pair for pair in self._pairs if all(side.table.readable for side in pair)]

    def differing(self) -> list[str]:
        """The names of the tables whose rows differ."""
        return [copy.table.label for _, copy, lacking, surplus in self._differences() if lacking or surplus]

    def rehearse(self) -> list[Finding]:
        """Write the rows and roll that back. If it fails, report it, and leave the rows out from here on."""
        try:
            with self._target.atomic(keep=False):
                self.write()
        except Blocked as error:
            self._pairs = []
            return [blocker(Code.EXTENSION_DATA, error.message)]
        return []

    def write(self) -> None:
        """Write the rows that differ, inside the caller's transaction on the target."""
        differences = list(self._differences())
        try:
            for _, copy, _, surplus in reversed(differences):
                if surplus:
                    _delete(copy, surplus)
            for origin, copy, lacking, _ in differences:
                if lacking:
                    _insert(origin, copy, lacking, self._mirror)
        except Error as error:
            raise error.within(f"cannot copy the rows of {copy.table.label}, which belongs to an extension") from None

    def _differences(self) -> Iterator[tuple[_Side, _Side, list[bytes], list[bytes]]]:
        """Yield each pair of tables, with the hashes of the rows to insert and of the rows to delete."""
        for origin, copy in self._pairs:
            wanted = origin.hashes()
            present = copy.hashes()
            if self._mirror:
                unequal = {each for each in wanted | present if wanted[each] != present[each]}
                yield origin, copy, list(unequal & wanted.keys()), list(unequal & present.keys())
            else:
                yield origin, copy, list(wanted.keys() - present.keys()), []


def bring_needed(source: Session, target: Session) -> None:
    """Add the rows that streamed values may need. What fails here is the cutover's to report."""
    try:
        data = ExtensionData(source, target, mirror=False)
        if data.relids:
            with target.atomic():
                target.set_local(lock_timeout="2s")
                with suppress(Blocked), target.atomic():
                    target.set_local(session_replication_role="replica")
                data.write()
    except Blocked as error:
        log.debug("%s", error.message)


def _referenced_first(tables: list[Any]) -> list[Any]:
    """Order tables by their foreign keys, for a role that cannot turn those off."""
    by_oid = {table.oid: table for table in tables}
    try:
        order = list(TopologicalSorter({table.oid: table.referenced for table in tables}).static_order())
    except CycleError:
        return tables
    return [by_oid[oid] for oid in order if oid in by_oid]


def _unreadable(side: _Side) -> Finding:
    table = side.table
    where = side.session.side
    grant = {where: f"GRANT SELECT ON {table.label} TO {table.role};"}
    message = f"the role cannot read all rows of {table.label} on the {where}, which belongs to an extension"
    return blocker(Code.EXTENSION_DATA, message, "If it has row security, the role needs BYPASSRLS too.", **grant)


def _delete(copy: _Side, hashes: list[bytes]) -> None:
    query = "DELETE FROM ONLY {} WHERE ctid = ANY (ARRAY(SELECT pgsub_place FROM {} WHERE pgsub_hash = ANY ($1)))"
    copy.session.run(sql.SQL(query).format(sql.SQL(copy.table.label), copy.rows), hashes)


def _insert(origin: _Side, copy: _Side, hashes: list[bytes], strictly: bool) -> None:
    names = identifiers(copy.columns)
    types = dict(copy.table.columns)
    texts = commas(sql.SQL("{}::text").format(sql.Identifier(name)) for name in copy.columns)
    read = sql.SQL("SELECT ARRAY[{}] FROM {} WHERE pgsub_hash = ANY ($1)").format(texts, origin.rows)
    values = commas(sql.SQL("{}::{}").format(sql.Identifier(name), sql.SQL(types[name])) for name in copy.columns)
    arrays = commas(sql.SQL(f"${number}::text[]") for number, _ in enumerate(copy.columns, 1))
    insert = sql.SQL("INSERT INTO {0} ({1}) OVERRIDING SYSTEM VALUE SELECT {2} FROM unnest({3}) new ({1}) {4}").format(
        sql.SQL(copy.table.label), names, values, arrays, sql.SQL("" if strictly else "ON CONFLICT DO NOTHING")
    )
    rows = iter(origin.session.column(read, hashes))
    while batch := list(islice(rows, _ROWS_AT_ONCE)):
        copy.session.run(insert, *map(list, zip(*batch, strict=True)))
