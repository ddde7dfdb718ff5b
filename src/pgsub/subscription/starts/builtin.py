"""`run --adopt`: takes over a built-in subscription of the target, at its exact position.

    1. pgsub's subscription is stored, with no position yet, so the next `run` knows to go on with these steps.
    2. The built-in one is disabled, and its workers end.
    3. Its slot is copied.
    4. One transaction takes its slot's name away, so that it cannot be enabled again, and stores its position and its
       tables' states as pgsub's.
    5. Its slots are dropped. Their names were stored in step 4.

Until step 4, the built-in subscription can be enabled again with nothing lost, and steps 2 and 3 are then repeated.
"""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from psycopg import sql

from pgsub.core.codes import Code
from pgsub.core.errors import Blocked, Refused, Transient, Usage
from pgsub.core.failpoints import Failpoint
from pgsub.core.findings import Finding, blocker, some
from pgsub.core.lsn import NOWHERE, Lsn
from pgsub.core.polling import poll
from pgsub.pg.sessions import Session
from pgsub.pg.versions import PUBLISHES_TRUNCATE
from pgsub.source import server, slots
from pgsub.source.event_triggers import run_ddl
from pgsub.source.patterns import parse_pattern
from pgsub.source.selection import Definition
from pgsub.state import store, subscriptions
from pgsub.state.store import Rel, Subscription
from pgsub.target.catalog import TableName

log = logging.getLogger(__name__)

_WORKER_SECONDS = 60.0
_OWN = "FROM pg_subscription s JOIN pg_database d ON d.oid = subdbid WHERE datname = current_database()"
# Before 14 only a superuser may read the catalog's column. Of several of one name, this database's has tables here.
_OID = """(SELECT subid FROM pg_stat_subscription shown WHERE shown.subname = s.subname
           ORDER BY subid IN (SELECT srsubid FROM pg_subscription_rel) DESC LIMIT 1) AS oid"""


@dataclass(frozen=True)
class BuiltIn:
    oid: int
    name: str
    slot: str | None
    publications: list[str]
    owned: bool
    oddity: str | None  # an option under which it applies other changes than pgsub would
    local_only: bool


def _find(target: Session, name: str) -> BuiltIn:
    oddity = "CASE WHEN subtwophasestate <> 'd' THEN 'two_phase' END" if target.major >= 15 else "NULL"
    local_only = "suborigin = 'none'" if target.major >= 16 else "false"
    query = f"""SELECT {_OID}, subname AS name, subslotname AS slot, subpublications AS publications,
                       pg_has_role(subowner, 'USAGE') AS owned, {oddity} AS oddity, {local_only} AS local_only
                {_OWN} AND subname = $1"""
    for found in target.records(BuiltIn, query, name):
        return found
    others = target.column(f"SELECT subname {_OWN} ORDER BY 1")
    raise Refused(f"the target has no built-in subscription named {name}", hint=f"It has: {some(others) or 'none'}.")


def _matching(names: Sequence[str], given: str) -> list[str]:
    (pattern,) = parse_pattern(given, 1)
    return [name for name in names if name == given or pattern.fullmatch(name)]


def unmatched(target: Session, pattern: str) -> Iterator[Finding]:
    """The catalog of subscriptions is one for the whole server."""
    names = target.column("SELECT subname FROM pg_subscription ORDER BY 1")
    if not _matching(names, pattern):
        yield blocker(
            Code.START,
            f"--adopt {pattern} matches no built-in subscription",
            f"The target has: {some(names) or 'none'}.",
        )


def competitors(source: Session, target: Session, rels: Sequence[Rel], adopted: str) -> Iterator[Finding]:
    """An enabled subscription that brings one of these tables from the same source would write each row again."""
    own_slots = source.column("SELECT slot_name FROM pg_replication_slots WHERE database = current_database()")
    tables = {rel.target for rel in rels}
    query = f"SELECT {_OID}, subname {_OWN} AND subenabled AND subname <> $1 AND subslotname = ANY ($2::name[])"
    for oid, name in target.rows(query, adopted, own_slots):
        if shared := sorted(".".join(table) for table in tables & _table_states(target, oid).keys()):
            message = f"the built-in subscription {name} brings these tables already: {some(shared)}"
            yield blocker(Code.START, message, "Take it over with --adopt, or disable it.")


def _sends_everything(source: Session, publications: Sequence[str]) -> bool:
    query = f"""SELECT true FROM pg_publication WHERE pubname = ANY ($1)
                AND puballtables AND pubinsert AND pubupdate AND pubdelete AND {PUBLISHES_TRUNCATE}"""
    return bool(source.value(query, list(publications)))


def resolved(target: Session, definition: Definition) -> Definition:
    """For a whole server, --adopt is a pattern. A database in which it matches nothing is copied."""
    if not (definition.adopt and definition.all_databases):
        return definition
    names = _matching(target.column(f"SELECT subname {_OWN}"), definition.adopt)
    if len(names) > 1:
        raise Refused(f"--adopt matches several subscriptions of one database: {some(sorted(names))}")
    return replace(definition, adopt=names[0] if names else "")


def definition_for(source: Session, target: Session, given: Definition) -> Definition:
    """Raises unless the subscription can be taken over. Its publications become pgsub's selection."""
    if given.narrowed or given.exclude_tables or given.no_copy_data:
        raise Usage("--adopt takes the tables of that subscription's publications, and no other selection")
    found = _find(target, given.adopt)
    if not found.owned:
        raise Refused(f"the role does not own the subscription {found.name}", hint="Connect as its owner.")
    if found.oddity:
        raise Refused(f"the subscription {found.name} has the option {found.oddity}, which pgsub cannot continue")
    if given.all_databases and not _sends_everything(source, found.publications):
        raise Refused(
            f"the subscription {found.name} takes only a part of its database, and --all-databases takes all of it",
            hint="It needs a publication FOR ALL TABLES with every operation. Or leave this database out with "
            "--exclude-database, and adopt it by itself.",
        )
    if source.major < 12:
        raise Refused("--adopt needs a source of version 12 or later, which can copy a slot")
    query = "SELECT true FROM pg_replication_slots WHERE slot_name = $1 AND database = current_database()"
    if not source.value(query, found.slot):
        message = f"the source has no slot {found.slot} of the subscription {found.name}" if found.slot else ""
        raise Refused(message or f"the subscription {found.name} has no slot", hint="Is --source its publisher?")
    if fault := slots.fault(
        str(found.slot), slots.read(source, str(found.slot))[str(found.slot)], server.position(source)
    ):
        raise fault
    try:
        _origin(target, found)
    except Blocked as error:
        grant = "GRANT EXECUTE ON FUNCTION pg_replication_origin_progress(text, bool)"
        raise error.within(
            f"cannot read the position of {found.name}", f"Have a superuser run: {grant} TO ..."
        ) from None
    if given.origin and given.local_only != found.local_only:
        raise Refused(
            f"--origin {given.origin} contradicts the subscription {found.name}", hint="Leave the option out."
        )
    return replace(given, publications=found.publications, origin="none" if found.local_only else given.origin)


def _origin(target: Session, found: BuiltIn) -> Lsn:
    """The end of the last commit that it has applied, flushed to the target's disk."""
    return target.value("SELECT pg_replication_origin_progress($1, true)", f"pg_{found.oid}") or NOWHERE


def _has_workers(target: Session, found: BuiltIn) -> bool:
    target.run("SELECT pg_stat_clear_snapshot()")
    return bool(
        target.value("SELECT true FROM pg_stat_subscription WHERE subid = $1::oid AND pid IS NOT NULL", found.oid)
    )


def take_over(source: Session, target: Session, subscription: Subscription) -> Lsn:
    """Steps 2 to 4. Returns the position."""
    found = _find(target, subscription.definition.adopt)
    if not found.slot or sorted(set(found.publications)) != list(subscription.publications):
        raise Refused(
            f"the subscription {found.name} has been altered", hint=f"Start again: {subscription.command('drop')}"
        )
    alter = sql.SQL("ALTER SUBSCRIPTION {} ").format(sql.Identifier(found.name))
    run_ddl(target, alter + sql.SQL("DISABLE"))
    slot = found.slot
    if not poll(lambda: not (_has_workers(target, found) or _is_read(source, slot)), _WORKER_SECONDS):
        raise Transient(f"the subscription {found.name} is disabled, and its worker or its walsender has not ended")
    Failpoint.BUILTIN_DISABLED.reach()

    slots.drop(source, subscription.slot)
    source.run("SELECT pg_copy_logical_replication_slot($1, $2, false)", found.slot, subscription.slot)
    Failpoint.MAIN_SLOT_CREATED.reach()

    with target.atomic(durable=True):
        # This fails if it is enabled, and keeps workers out.
        run_ddl(target, alter + sql.SQL("SET (slot_name = NONE)"))
        if _has_workers(target, found):
            raise Transient(f"the subscription {found.name} has been enabled again")
        old = slots.read(source, found.slot).get(found.slot)
        if not old or not old.confirmed:
            raise Refused(f"the slot {found.slot} of the subscription {found.name} has been dropped")
        # The built-in worker confirms positions between commits without storing them.
        position = max(_origin(target, found), old.confirmed)
        store.store_start(target.state, position, None)
        _store_states(target, found, position)
        syncing = slots.read(source, f"pg_{found.oid}_sync_")
        own_system = server.identity(target).system  # Another target's subscription may have the same OID.
        leftovers = [found.slot, *(slot for slot in syncing if slot.endswith(f"_{own_system}"))]
        subscriptions.update(target.state, leftover_slots=leftovers)
    Failpoint.BUILTIN_ADOPTED.reach()
    log.info("took over the subscription %s at %s", found.name, position)
    return position


def _is_read(source: Session, slot: str) -> bool:
    return bool(source.value("SELECT active FROM pg_replication_slots WHERE slot_name = $1", slot))


def _table_states(target: Session, oid: int) -> dict[TableName, tuple[str, Lsn | None]]:
    query = """SELECT nspname, relname, srsubstate, srsublsn FROM pg_subscription_rel JOIN pg_class c ON c.oid = srrelid
               JOIN pg_namespace n ON n.oid = relnamespace WHERE srsubid = $1::oid"""
    return {TableName(schema, table): (state, lsn) for schema, table, state, lsn in target.rows(query, oid)}


def _store_states(target: Session, found: BuiltIn, position: Lsn) -> None:
    """A table that has been handed over keeps its rows. Any other that it knows may hold a part of a copy."""
    states = _table_states(target, found.oid)
    known = {rel.relid: states[rel.target] for rel in store.read_rels(target.state).values() if rel.target in states}
    ready = {relid: max(position, lsn or position) for relid, (state, lsn) in known.items() if state in "sr"}
    store.mark_ready(target.state, ready, beyond=position)
    store.update_rels(target.state, list(known.keys() - ready.keys()), replace=True)


def drop_leftovers(source: Session, target: Session) -> None:
    """Step 5."""
    if leftovers := subscriptions.leftover_slots(target.state):
        for slot in leftovers:
            slots.drop(source, slot)
        subscriptions.update(target.state, leftover_slots=[])
