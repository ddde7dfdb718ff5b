"""Finds what stands in the way of a reverse subscription, beyond the checks that every subscription gets.

The words source and target swap their meanings in a reverse subscription. So this module calls the forward
subscription's source `old`, and its target `new`.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from psycopg import sql

from pgsub.core.codes import Code
from pgsub.core.findings import Finding, blocker, some, warning
from pgsub.model.objects import SourceTable
from pgsub.model.reading import read_tables
from pgsub.move.cutover import fencing
from pgsub.pg.sessions import Session, Side
from pgsub.source import foreign_keys, publication, server, services, slots
from pgsub.state.store import Rel
from pgsub.subscription.planning.checks import state_published
from pgsub.target.catalog import TableName, describe
from pgsub.target.fit import check_columns
from pgsub.write.writer import can_enter_replica_mode, way_to_replica_mode

NO_REVERSE = "there can be no reverse subscription"
_NO_REVERSE_LATER = f"{NO_REVERSE} (cutover --reverse)"  # `check` names the option that would fail
_OTHER: dict[str, Side] = {"source": "target", "target": "source"}
_NUMBERED = """
    SELECT indrelid FROM pg_index JOIN pg_attribute ON attrelid = indrelid AND attnum = ANY (indkey)
    LEFT JOIN pg_attrdef ON (adrelid, adnum) = (attrelid, attnum)
    WHERE indrelid = ANY ($1::oid[]) AND indisprimary
      AND (attidentity <> '' OR pg_get_expr(adbin, adrelid) ~ '^nextval')"""


def from_the_other_side(finding: Finding, lead: str = NO_REVERSE) -> Finding:
    """Restate a finding of the reverse subscription for a user who thinks in the forward direction."""
    code = Code.REVERSE if finding.level == "blocker" else finding.code  # which nothing lets pass
    message = f"{lead}, for which the new database is the source and the old one the target: {finding.message}"
    return replace(finding, code=code, message=message, side=_OTHER.get(finding.side or ""))


def hazards(old: Session, new: Session, rels: list[Rel], lead: str = NO_REVERSE) -> Iterator[Finding]:
    """Find what is harmless for an ordinary subscription, and not for a reverse one. `lead` opens each blocker."""
    for found in (*_acting_twice(old, rels), *state_published(old, "source")):
        yield replace(found, level="blocker", code=Code.REVERSE, message=f"{lead}: {found.message}")
    if old.server_encoding not in (new.server_encoding, "UTF8", "SQL_ASCII"):
        yield warning(
            Code.ENCODING,
            f"the reverse subscription stops at a character that the source's encoding {old.server_encoding} lacks",
            "Write no such character to the target while you may want to roll back.",
        )


def row_filters(rels: Iterable[Rel], lead: str = NO_REVERSE) -> Iterator[Finding]:
    """Nothing would keep the changes that come back, such as a TRUNCATE, within a publication's row filter."""
    if labels := [rel.label for rel in rels if rel.source.has_publications_filter]:
        message = f"{lead}: its changes could reach the rows that a row filter has left behind in {some(labels)}"
        yield blocker(Code.REVERSE, message, "Select the rows with --tenant instead.")


def of_tenants(old: Session, rels: list[Rel]) -> Iterator[Finding]:
    """Both databases stay in use, which the way back of a tenant has to live with."""
    if shared := [rel.label for rel in rels if rel.source.is_shared]:
        yield warning(Code.REVERSE, f"changes to shared tables do not come back: {some(shared)}")
    tables = [rel.source for rel in rels if rel.source.tenant]
    numbered = set(old.column(_NUMBERED, [table.relid for table in tables])) if tables else set()
    if labels := [each.label for each in tables if each.relid in numbered and not set(each.tenant) & set(each.row_key)]:
        yield warning(
            Code.REVERSE,
            f"both databases will draw the same keys, and a duplicate stops the reverse subscription: {some(labels)}",
            "Set the target's sequences far ahead of the source's. A cutover never sets one back.",
        )


def crossing_keys(
    old: Session, rels: Iterable[Rel], fenced: list[SourceTable], rowless: list[SourceTable]
) -> Iterator[Finding]:
    """Find the foreign keys between rows that move and rows that stay. The user may accept them.

    The new database cannot enforce such a key, and the reverse subscription writes to the old one without checking it.
    """
    staying = {table.relid for table in rowless}
    moving = [table.relid for table in fenced if table.kind == "r" and table.relid not in staying]
    moving += [relid for rel in rels if rel.source.is_shared for relid in rel.source.leaves.values()]
    for key in foreign_keys.crossing(old, moving):
        yield blocker(
            Code.CROSSING_KEY,
            f"the foreign key {key.name} of {key.label} to {key.referenced} joins a table that moves with one "
            "whose rows stay, so changes that come back with --reverse could break it",
            "Or move both tables.",
            source=f"ALTER TABLE {key.label} DROP CONSTRAINT {key.name};",
        )


def values_left_out(new: Session, rels: Iterable[Rel]) -> Iterator[Finding]:
    """Before a rollback, find values in the columns that have not moved. They do not come back."""
    for rel in rels:
        defaults = "SELECT attname FROM pg_attribute WHERE attrelid = $1 AND (atthasdef OR attidentity <> '')"
        filled = new.column(defaults, rel.relid) if rel.source.ignored else []
        for name in rel.source.ignored:
            message = f"column {name} of {rel.label} has not moved, so its values on the source do not come back"
            query = sql.SQL("SELECT true FROM ONLY {} WHERE pg_catalog.num_nonnulls({}) = 1 LIMIT 1")
            if name in filled:  # nothing tells what the application has written from what the copy has left
                yield warning(Code.VALUES_LEFT_OUT, message)
            elif new.value(query.format(rel.source.identifier, sql.Identifier(name))):
                yield blocker(Code.VALUES_LEFT_OUT, message, "Save them, and set them to NULL there.")


def rows_left_out(new: Session, rowless: Iterable[SourceTable]) -> Iterator[Finding]:
    """Before a rollback, name the tables of --exclude-table-data that the application has written to since."""
    tables = (table for table in rowless if table.kind == "r")
    if labels := [table.label for table in tables if new.value("SELECT pg_relation_size($1::oid) > 0", table.relid)]:
        message = f"rows written since the cutover stay in the new database, by --exclude-table-data: {some(labels)}"
        yield warning(Code.VALUES_LEFT_OUT, message)


def logins(new: Session, tables: list[SourceTable]) -> Iterator[Finding]:
    """Warn of login triggers that write. The new database needs them while in use, so only `rollback` is refused."""
    for found in fencing.writing_login_triggers(new, tables):
        yield warning(
            Code.LOGIN_TRIGGER,
            f"rollback will be refused while {found.message}",
            "Only before a rollback.",
            target=found.sql,
        )


def _acting_twice(old: Session, rels: list[Rel]) -> Iterator[Finding]:
    """Find triggers and rules that are ENABLE ALWAYS on the old database.

    What they do on the new database comes back in the stream, and they would then do it a second time.
    """
    for label, kind, name in old.rows(
        """SELECT relid::regclass::text, kind, quote_ident(name) FROM (
               SELECT tgrelid, 'TRIGGER', tgname FROM pg_trigger
               WHERE tgenabled = 'A' AND tgname !~ '^pgsub_fence_'
               UNION ALL SELECT ev_class, 'RULE', rulename FROM pg_rewrite WHERE ev_enabled = 'A'
           ) always (relid, kind, name) WHERE relid = ANY ($1::oid[]) ORDER BY 1, 3""",
        [relid for rel in rels for relid in rel.source.leaves.values()],
    ):
        message = f"the {kind.lower()} {name} of {label} is ENABLE ALWAYS, so it would act again on rows that come back"
        yield blocker(Code.REVERSE, message, source=f"ALTER TABLE {label} ENABLE {kind} {name};")


def foresee(old: Session, new: Session, rels: list[Rel]) -> Iterator[Finding]:
    """What can be known before the copy. `cutover --reverse` makes the full checks, once the target has its tables."""
    for found in (*decoding(new), *_silencing(old, rels)):
        yield replace(found, message=f"{_NO_REVERSE_LATER}: {found.message}")
    yield from hazards(old, new, rels, _NO_REVERSE_LATER)
    yield from row_filters(rels, _NO_REVERSE_LATER)
    for found in _columns(old, new, rels):
        yield from_the_other_side(found, _NO_REVERSE_LATER)


def decoding(new: Session) -> Iterator[Finding]:
    """Check that the new database allows logical decoding."""
    if level := server.too_low_wal_level(new):
        too_low = blocker(Code.REVERSE, f"wal_level on the {new.side} is {level}")
        yield services.setting(new, too_low, "wal_level", "logical", restarts=True)
    query = "SELECT quote_ident(rolname) FROM pg_roles WHERE rolname = user AND NOT (rolsuper OR rolreplication)"
    if (user := new.value(query)) and not slots.may_use(new):
        yield blocker(
            Code.REVERSE, f"{user} may not replicate from the {new.side}", target=services.replication_grant(new, user)
        )
    room = server.room(new)
    if min(room.slots, room.walsenders) < 1:
        yield blocker(
            Code.REVERSE,
            f"the {new.side} has no free slot or walsender",
            "Raise max_replication_slots and max_wal_senders.",
        )


def _silencing(old: Session, rels: list[Rel]) -> Iterator[Finding]:
    """Check that the role can keep the old database's triggers and foreign keys from firing."""
    if not can_enter_replica_mode(old):
        tables = describe(old, map(_old_name, rels), replica=False)
        if table := next((table for table in tables.values() if table.unsilenced), None):
            message = f"the role cannot silence the source's triggers and foreign keys, as on {table.label}"
            _, hint, fix = way_to_replica_mode(old)
            yield blocker(Code.REVERSE, message, hint, source=fix)


def _columns(old: Session, new: Session, rels: list[Rel]) -> Iterator[Finding]:
    """Find columns of tables that the user has created, whose values the old database could not take back."""
    if not (old_names := {rel.target: _old_name(rel) for rel in rels if not rel.created}):
        return
    tables = describe(old, old_names.values(), replica=True)
    for table in publication.as_own(new, "", read_tables(new).values()).values():
        if (name := old_names.get(TableName(table.schema, table.name))) and name in tables:
            yield from (found for found in check_columns(new, table, tables[name]) if found.level == "blocker")


def _old_name(rel: Rel) -> TableName:
    return TableName(rel.source.schema, rel.source.name)
