"""Gives tables a replica identity for `--set-replica-identity`, and takes it back.

It is always FULL. An index would do until the application replaced it, and then every UPDATE and DELETE would fail.

What each table had before is noted in the comment of pgsub's own publication, in the transaction that alters the table.
So no crash leaves a table altered and forgotten, and other subscriptions of the same source can see the note.
"""

import json
from collections.abc import Iterable

from psycopg import sql

from pgsub.model.objects import SourceTable
from pgsub.model.reading import read_tables
from pgsub.pg.sessions import Session
from pgsub.pg.versions import with_ancestors
from pgsub.source import publication
from pgsub.source.altering import altering
from pgsub.source.event_triggers import run_ddl

_LOCK = "SELECT pg_advisory_xact_lock(482771957091)"  # This is held between reading a note and writing it back.
_HEADING = "pgsub has set REPLICA IDENTITY FULL on these tables, by OID, and will put back: "
_OURS = "^pgsub_[a-z0-9_]+_[0-9a-f]{8}$"

_RELYING = f"""
    SELECT pubname, pubname ~ $2 AND pg_has_role(pubowner, 'USAGE') AS ours FROM pg_publication
    WHERE (pubupdate OR pubdelete) AND pubname IN (
        SELECT pubname FROM pg_publication_tables WHERE (schemaname, tablename) IN (
            SELECT nspname, relname FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
            WHERE c.oid = ANY ({with_ancestors("$1")})))
    ORDER BY 2 DESC, 1"""


def _notes(source: Session) -> dict[str, dict[int, str]]:
    """Return the former identities, by publication and relid.

    Anyone may have written the comment, and its content ends up in SQL. So only DEFAULT and NOTHING are accepted.
    """
    notes = {}
    query = "SELECT pubname, obj_description(oid, 'pg_publication') AS note FROM pg_publication WHERE pubname ~ $1"
    for name, comment in source.rows(query, _OURS):
        try:
            noted = json.loads((comment or "").removeprefix(_HEADING)).items()
            notes[name] = {int(relid): former for relid, former in noted if former in ("DEFAULT", "NOTHING")}
        except (ValueError, AttributeError):
            continue
    return notes


def altered(source: Session, name: str | None = None) -> dict[int, str]:
    """The tables that one publication has altered, or any, each with the identity that it had."""
    notes = _notes(source)
    return notes.get(name, {}) if name else {relid: was for note in notes.values() for relid, was in note.items()}


def _note(source: Session, name: str, relid: int, former: str | None) -> None:
    source.run(_LOCK)
    note = {each: was for each, was in (altered(source, name) | {relid: former}).items() if was}
    comment = _HEADING + json.dumps(note) if note else None
    run_ddl(source, sql.SQL("COMMENT ON PUBLICATION {} IS {}").format(sql.Identifier(name), comment))


def give(source: Session, name: str, table: SourceTable) -> bool:
    """Set FULL if the table has no identity, and return whether it did. Raises Transient if the table is locked."""
    with altering(source, [table]) as alteration:
        now = read_tables(source, [table.relid]).get(table.relid)
        if not now or now.has_identity:
            return False
        alteration.lock("ACCESS EXCLUSIVE")
        alteration.add(publication.identity_statement(now))
        # An identity whose index has been dropped cannot be set again, and a dump gives DEFAULT for it too.
        _note(source, name, now.relid, "NOTHING" if now.identity == "n" else "DEFAULT")
    return True


def to_take_back(source: Session, name: str, relids: Iterable[int] | None = None) -> list[SourceTable]:
    """Those of the publication's tables, or of the given ones, that still have the identity that it gave them."""
    noted = altered(source, name).keys()
    tables = read_tables(source, list(noted if relids is None else noted & set(relids))) if noted else {}
    return [table for table in tables.values() if table.identity == "f"]


def take_back(source: Session, name: str, table: SourceTable) -> str | None:
    """Take the table out of the publication, and undo `give`. Raises Transient if its lock is not free soon.

    Returns another publication that needs the identity, if it stays for one. Another of pgsub's inherits the note.
    """
    with altering(source, [table]) as alteration:  # whose lock keeps the table from being added to a publication
        publication.remove(source, name, table.relid)
        relying = next(iter(source.rows(_RELYING, table.relid, _OURS)), None)
        former = altered(source, name).get(table.relid)
        if former and not relying:
            if source.value("SELECT relreplident = 'f' FROM pg_class WHERE oid = $1::oid", table.relid):
                alteration.lock("ACCESS EXCLUSIVE")
                alteration.add(publication.identity_statement(table, former))
        elif former and relying and relying.ours:
            _note(source, relying.pubname, table.relid, former)
        _note(source, name, table.relid, None)
    return relying.pubname if relying else None
