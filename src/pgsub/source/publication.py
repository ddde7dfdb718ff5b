"""Manages pgsub's own publication, and works out what any publication sends of each table.

Publishing a table that has no replica identity makes the application's UPDATE and DELETE on it fail. So `add` checks
the identity under the table's lock, in the transaction that publishes it.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from psycopg import sql

from pgsub.core.codes import Code
from pgsub.core.errors import Blocked, Error
from pgsub.core.findings import Finding, blocker, raise_blockers, some
from pgsub.model.objects import SourceTable
from pgsub.model.reading import read_tables
from pgsub.model.statements import quoted
from pgsub.pg.sessions import Session, commas
from pgsub.pg.versions import GENERATED, PUBLISHES_TRUNCATE
from pgsub.source import server
from pgsub.source.altering import altering
from pgsub.source.event_triggers import run_ddl

# Whether the names $1 still mean the tables $2, and whether these all have a replica identity.
_FIT = """
    SELECT bool_and(c.oid = relid) AS same, bool_and(relreplident = 'f' OR EXISTS (
        SELECT FROM pg_index WHERE indrelid = c.oid AND indisvalid AND indimmediate
        AND CASE relreplident WHEN 'd' THEN indisprimary WHEN 'i' THEN indisreplident END)) AS identity
    FROM unnest($1::text[], $2::oid[]) given (label, relid) JOIN pg_class c ON c.oid = label::regclass"""
# The columns that each row filter reads, and those of each column list.
_RESTRICTIONS = r"""
    SELECT pubname, prrelid,
           ARRAY(SELECT attname::text FROM pg_attribute
                 WHERE attrelid = prrelid AND prqual::text ~ (':varattno ' || attnum || '\M')) AS filtered,
           ARRAY(SELECT attname::text FROM pg_attribute WHERE attrelid = prrelid AND attnum = ANY (prattrs)) AS listed,
           pubviaroot
    FROM pg_publication p JOIN pg_publication_rel ON prpubid = p.oid
    WHERE pubname = ANY ($1) AND (pubupdate OR pubdelete) AND (prqual IS NOT NULL OR prattrs IS NOT NULL)"""


def absent(source: Session, names: Sequence[str]) -> list[str]:
    return sorted(set(names) - set(source.column("SELECT pubname FROM pg_publication")))


def operations(source: Session, names: Sequence[str]) -> set[str]:
    """The operations that all of the publications send."""
    query = f"""SELECT bool_and(pubinsert) AS insert, bool_and(pubupdate) AS update, bool_and(pubdelete) AS delete,
                       bool_and({PUBLISHES_TRUNCATE}) AS truncate FROM pg_publication WHERE pubname = ANY ($1)"""
    return {operation for operation, sent in source.rows(query, list(names))[0]._asdict().items() if sent}


def create(source: Session, name: str) -> None:
    if absent(source, [name]):
        # Without this option, 18 fails the application's updates of a FULL table that has a generated column.
        options = " WITH (publish_generated_columns = stored)" if source.major >= 18 else ""
        run_ddl(source, sql.SQL("CREATE PUBLICATION {}{}").format(sql.Identifier(name), sql.SQL(options)))


def drop(source: Session, name: str) -> None:
    if not absent(source, [name]):
        run_ddl(source, sql.SQL("DROP PUBLICATION IF EXISTS {}").format(sql.Identifier(name)))


def takes_all(source: Session, names: Sequence[str]) -> bool:
    return bool(source.value("SELECT bool_or(puballtables) FROM pg_publication WHERE pubname = ANY ($1)", list(names)))


def excepted(catalog: dict[int, SourceTable], published: Iterable[SourceTable]) -> set[int]:
    """The tables that publications of all tables leave out with EXCEPT, and the parents of only those."""
    sent = {relid for table in published for relid in table.leaves.values()}
    could = (table for table in catalog.values() if table.kind == "r" and not table.unlogged)
    left = {table.relid for table in could if table.relid not in sent}
    above_left = {each for relid in left for each in catalog[relid].ancestors}
    return left | above_left - {each for relid in sent for each in catalog[relid].ancestors}


def excepting(source: Session, relids: Iterable[int]) -> set[tuple[int, int]]:
    """The catalog and OID of each publication that names one of these tables after EXCEPT."""
    query = """SELECT p.tableoid, p.oid FROM pg_publication p JOIN pg_publication_rel ON prpubid = p.oid
               WHERE prexcept AND prrelid = ANY ($1::oid[])"""
    return {(catalog, oid) for catalog, oid in source.rows(query, list(relids))}


def containers(source: Session, names: Sequence[str]) -> list[int]:
    """The tables and schemas that publications list. Whatever is created in one of them is published too."""
    query = "SELECT prrelid FROM pg_publication_rel JOIN pg_publication p ON p.oid = prpubid WHERE pubname = ANY ($1)"
    if source.major >= 15:
        query += """ UNION SELECT pnnspid FROM pg_publication_namespace JOIN pg_publication p ON p.oid = pnpubid
                     WHERE pubname = ANY ($1)"""
    return source.column(query, list(names))


def members(source: Session, name: str) -> dict[int, int]:
    """For each table in pgsub's own publication, the catalog row that puts it there."""
    query = "SELECT prrelid, r.oid FROM pg_publication_rel r JOIN pg_publication p ON p.oid = prpubid"
    return dict(source.rows(query + " WHERE pubname = $1", name))


def of_doubtful_identity(source: Session, name: str) -> list[int]:
    """The publication's tables that have no replica identity, or one that may include a generated column."""
    query = f"""SELECT c.oid FROM pg_publication p JOIN pg_publication_rel ON prpubid = p.oid
               JOIN pg_class c ON c.oid = prrelid LEFT JOIN pg_index ON indrelid = c.oid AND indisvalid AND indimmediate
                   AND CASE relreplident WHEN 'd' THEN indisprimary WHEN 'i' THEN indisreplident END
               WHERE pubname = $1 AND (relreplident <> 'f' AND indrelid IS NULL OR EXISTS (
                   SELECT FROM pg_attribute WHERE attrelid = c.oid AND {GENERATED} <> '' AND NOT attisdropped
                     AND (attnum = ANY (indkey) OR relreplident = 'f' AND {GENERATED} = 'v')))"""
    return source.column(query, name)


def identity_fix(table: SourceTable) -> str:
    """For a table that has none. A key spares the WAL of whole old rows."""
    return identity_statement(table, f"USING INDEX {quoted(table.spare_index)}" if table.spare_index else "FULL")


def identity_statement(table: SourceTable, identity: str = "FULL") -> str:
    return f"ALTER TABLE {table.label} REPLICA IDENTITY {identity};"


def check_identity(source: Session, table: SourceTable, set_identity: bool) -> list[Finding]:
    """Whether pgsub can publish the table without making the application's writes fail."""
    full = table.identity == "f" or not table.has_identity
    unsent = [
        column.name
        for column in table.columns
        if (column.generated == "v" and full) or (column.name in table.key and column.generated and source.major < 18)
    ]
    if unsent and full:
        return [
            blocker(
                Code.REPLICA_IDENTITY,
                f"{table.label} has the virtual generated column {unsent[0]} and no key as its replica identity, "
                "so publishing it would make the application's UPDATE and DELETE on it fail",
                "Add a primary key and set REPLICA IDENTITY DEFAULT, or leave the table out with --exclude-table.",
            )
        ]
    if unsent:
        message = f"the replica identity of {table.label} has the generated column {unsent[0]}, which is never sent"
        return [blocker(Code.REPLICA_IDENTITY, message, source=identity_fix(table))]
    if table.has_identity or set_identity:
        return []
    return [
        blocker(
            Code.REPLICA_IDENTITY,
            f"{table.label} has no replica identity, so publishing it would make the application's UPDATE and DELETE "
            "on it fail",
            "Or add a primary key, leave the table out with --exclude-table, or pass --set-replica-identity (once the "
            "table is subscribed, to the runner).",
            source=identity_fix(table),
        )
    ]


def failing_writes(
    source: Session, names: Sequence[str], tables: Sequence[SourceTable], catalog: dict[int, SourceTable]
) -> Iterator[Finding]:
    """Find the row filters and column lists of a user's publications that the replica identity does not allow."""
    if not names or source.major < 15:
        return
    leaves = {relid for table in tables for relid in table.leaves.values()}
    for name, relid, filtered, listed, via_root in source.rows(_RESTRICTIONS, list(names)):
        for leaf in (catalog[each] for each in sorted(leaves)):
            if leaf.relid != relid and not (via_root and relid in leaf.ancestors):
                continue
            refusal = f"so the publication {name} makes the application's UPDATE and DELETE on it fail"
            if leaf.identity != "f" and (outside := [column for column in filtered if column not in leaf.key]):
                yield blocker(
                    Code.REPLICA_IDENTITY,
                    f"the row filter of {leaf.label} reads {some(outside)}, which is not in its replica identity, "
                    + refusal,
                    "Or take the filter out of the publication.",
                    source=identity_statement(leaf),
                )
            if listed and (leaf.identity == "f" or not set(leaf.key) <= set(listed)):
                yield blocker(
                    Code.REPLICA_IDENTITY,
                    f"the column list of {leaf.label} does not cover its replica identity, {refusal}",
                    "List the columns of a key, and use that key as the replica identity.",
                )


def add(source: Session, name: str, table: SourceTable, *, streaming: bool) -> None:
    """Publish one table in a transaction of its own. With `streaming`, a slot may be reading the publication."""
    with altering(source, [table]) as alteration:
        (found,) = source.rows(_FIT, [table.label], [table.relid])
        if not found.same:
            raise Blocked(f"{table.label} has been replaced by another table", hint="Run: pgsub refresh")
        if not found.identity:
            raise_blockers(check_identity(source, read_tables(source, [table.relid])[table.relid], False), Blocked)
        # On affected versions, a running stream keeps missing a table that an open transaction wrote to while it was
        # added. The stronger lock waits for such transactions.
        if streaming and (source.major <= 13 or server.has_decoding_bugs(source)):
            alteration.lock("SHARE ROW EXCLUSIVE")
        alteration.add(sql.SQL("ALTER PUBLICATION {} ADD TABLE ONLY {}").format(sql.Identifier(name), table.identifier))


def add_together(source: Session, name: str, tables: Sequence[SourceTable]) -> None:
    """Publish tables in one transaction while no slot reads the publication, or do nothing if any stands in the way.

    It waits for no lock, since it holds the others meanwhile.
    """
    listed = commas(sql.SQL("ONLY {}").format(table.identifier) for table in tables)
    with suppress(Error), altering(source, tables, nowait=True) as alteration:
        if all(source.rows(_FIT, [table.label for table in tables], [table.relid for table in tables])[0]):
            alteration.add(sql.SQL("ALTER PUBLICATION {} ADD TABLE {}").format(sql.Identifier(name), listed))


def remove(source: Session, name: str, relid: int) -> None:
    if relid in members(source, name):
        table = sql.SQL(source.value("SELECT $1::oid::regclass::text", relid))
        run_ddl(source, sql.SQL("ALTER PUBLICATION {} DROP TABLE ONLY {}").format(sql.Identifier(name), table))


def as_own(source: Session, name: str, tables: Iterable[SourceTable]) -> dict[int, SourceTable]:
    """Describe tables as pgsub's own publication sends them, or will once they are added."""
    rows = members(source, name)
    sent = ("", "s") if source.major >= 18 else ("",)
    return {
        table.relid: replace(
            table,
            published=tuple(column.name for column in table.columns if column.generated in sent),
            memberships=(rows[table.relid],) if table.relid in rows else (),
            leaves={table.label: table.relid},
        )
        for table in tables
    }


def as_defined(source: Session, names: Sequence[str], catalog: dict[int, SourceTable]) -> dict[int, SourceTable]:
    """The tables that a user's publications send, each under the name that its changes arrive by."""
    by_name = {(table.schema, table.name): table for table in catalog.values()}
    listings = defaultdict(list)
    for row in source.rows(
        """SELECT schemaname, tablename, to_jsonb(t) -> 'attnames' AS columns, to_jsonb(t) ->> 'rowfilter' AS filter
           FROM pg_publication_tables t WHERE pubname = ANY ($1) ORDER BY pubname""",
        list(names),
    ):
        if table := by_name.get((row.schemaname, row.tablename)):
            listings[table.relid].append(row)
    rows = _memberships(source, names)
    leaves_of = defaultdict(list)
    for table in catalog.values():
        for relid in (table.relid, *table.ancestors) if table.kind == "r" else ():
            leaves_of[relid].append(table)

    published_tables = {}
    for relid, listed in listings.items():
        table = catalog[relid]
        if any(ancestor in listings for ancestor in table.ancestors):
            continue
        if len({str(row.columns) for row in listed}) > 1:
            raise Blocked(
                f"the publications have different column lists for {table.label}",
                hint="PostgreSQL cannot stream that. Give the table the same list in each.",
            )
        # Before 18 the view may list generated columns, which are never sent.
        columns = [c.name for c in table.columns if source.major >= 18 or not c.generated]
        filters = [row.filter for row in listed]
        keys = [set(leaf.key) for leaf in leaves_of[relid] if leaf.identity != "f"] if table.kind == "p" else []
        if not keys:
            leaf_key = None  # It is not partitioned, or every leaf sends whole old rows.
        elif all(key == keys[0] for key in keys):
            leaf_key = tuple(sorted(keys[0]))
        else:
            leaf_key = ()
        published_tables[relid] = replace(
            table,
            published=tuple(name for name in columns if listed[0].columns is None or name in listed[0].columns),
            row_filter=" OR ".join(f"({each})" for each in sorted(set(filters))) if all(filters) else None,
            memberships=tuple(sorted({row for holder in (0, relid, *table.ancestors) for row in rows[holder]})),
            leaves={leaf.label: leaf.relid for leaf in leaves_of[relid]},
            leaf_key=leaf_key,
            by_parent=not (rows[0] or rows[relid]),
        )
        if table.kind == "p":
            published_tables[relid] = _with_leaves(published_tables[relid], leaves_of[relid])
    return published_tables


def _with_leaves(root: SourceTable, leaves: list[SourceTable]) -> SourceTable:
    """A partitioned table has no file. Its leaves have."""
    links = {link for table in (root, *leaves) for link in table.links}
    # A root that is published in its own right stays so wherever it is attached, so its own links do not matter.
    above = set(root.links) if not root.by_parent else set()
    files = tuple((leaf.relid, leaf.filenode) for leaf in leaves)
    return replace(root, links=tuple(sorted(links - above)), leaf_files=files)


def _memberships(source: Session, names: Sequence[str]) -> dict[int, list[int]]:
    """By table, the catalog rows that publish it. Under zero, those that publish all tables."""
    query = """WITH p AS (SELECT oid, puballtables FROM pg_publication WHERE pubname = ANY ($1))
               SELECT 0::oid AS relid, oid FROM p WHERE puballtables
               UNION ALL SELECT prrelid, r.oid FROM pg_publication_rel r JOIN p ON p.oid = prpubid"""
    if source.major >= 15:
        query += """ UNION ALL SELECT c.oid, s.oid FROM pg_publication_namespace s JOIN p ON p.oid = pnpubid
                     JOIN pg_class c ON relnamespace = pnnspid AND relkind IN ('r', 'p')"""
    rows = defaultdict(list)
    for relid, oid in source.rows(query, list(names)):
        rows[relid].append(oid)
    return rows
