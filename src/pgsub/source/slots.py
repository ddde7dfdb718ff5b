"""Creates, inspects and drops replication slots.

A slot serves only if it is at or behind the position that the target has stored. `fault` checks that, since the server
itself would start from a later position without an error.
"""

from dataclasses import dataclass

from psycopg import sql

from pgsub.core.codes import Code
from pgsub.core.errors import DENIED, Error, Refused, Transient, tolerating
from pgsub.core.findings import Finding, warning
from pgsub.core.lsn import Lsn
from pgsub.core.polling import attempts, poll
from pgsub.pg.sessions import Endpoints, Session
from pgsub.source.server import POSITION

SPARE = 2  # This many slots and walsenders are left to others.
REPLACING = Lsn(1)  # The stored position while a new slot takes the place of one that cannot go on.
_MISSING = "42704"
_IN_USE = "55006"
_DROP_SECONDS = 1.0
_CAUSES = {
    "wal_removed": "The usual cause is that it fell further behind than max_slot_wal_keep_size.",
    "idle_timeout": "It was not read for longer than idle_replication_slot_timeout.",
    "rows_removed": "The primary has removed catalog rows that it needs. Set hot_standby_feedback = on.",
}


class SlotFault(Refused):
    """A slot cannot go on from the stored position."""


@dataclass(frozen=True)
class Slot:
    name: str
    confirmed: Lsn | None  # This is None while the slot is being created.
    retained: int | None
    allowance: int | None  # It may keep this many more bytes of WAL.
    pid: int | None
    lost: bool
    cause: str | None  # Versions from 17 on say why it was invalidated.
    waiting_for: str | None


@dataclass(frozen=True)
class Snapshot:
    """A slot's exported snapshot. It can be imported until the connection that made it runs another command."""

    position: Lsn
    name: str


def connect(endpoints: Endpoints, role: str, encoding: str = "UTF8") -> Session:
    """A replication connection."""
    return endpoints.source(role, replication="database", client_encoding=encoding)


def read(source: Session, prefix: str) -> dict[str, Slot]:
    """The slots whose names start with a prefix."""
    slots = source.records(
        Slot,
        f"""SELECT slot_name AS name, confirmed_flush_lsn AS confirmed, ({POSITION} - restart_lsn)::int8 AS retained,
                active_pid AS pid, (to_jsonb(s) ->> 'safe_wal_size')::int8 AS allowance,
                coalesce(to_jsonb(s) ->> 'wal_status' = 'lost' OR to_jsonb(s) ->> 'invalidation_reason' IS NOT NULL
                         OR (to_jsonb(s) ->> 'conflicting')::bool, false) AS lost,
                to_jsonb(s) ->> 'invalidation_reason' AS cause,
                CASE WHEN confirmed_flush_lsn IS NULL AND pg_is_in_recovery()
                THEN 'the primary to log its running transactions, as SELECT pg_log_standby_snapshot() there does'
                WHEN confirmed_flush_lsn IS NULL THEN (
                    SELECT string_agg(CASE WHEN blocker = 0 THEN 'a prepared transaction (see pg_prepared_xacts)'
                        ELSE format('the open transaction of pid %s (user %s, database %s%s)', blocker, a.usename,
                                    a.datname, ', since ' || date_trunc('second', a.xact_start)) END, ' and ')
                    FROM unnest(pg_blocking_pids(active_pid)) blocker LEFT JOIN pg_stat_activity a ON a.pid = blocker)
                END AS waiting_for
            FROM pg_replication_slots s WHERE strpos(slot_name, $1) = 1 ORDER BY slot_name""",
        prefix,
    )
    return {slot.name: slot for slot in slots}


def fault(name: str, slot: Slot | None, stored: Lsn) -> Refused | None:
    """Why the slot cannot continue from a stored position, if it cannot."""
    if stored == REPLACING:
        return SlotFault(
            f"the replacement of the replication slot {name} is unfinished", "The target's rows may differ."
        )
    if slot is None:
        return SlotFault(f"the replication slot {name} is missing on the source")
    if slot.lost:
        return SlotFault(
            f"the replication slot {name} is lost: the source has invalidated it",
            _CAUSES.get(slot.cause or "wal_removed", f"The source gives the reason {slot.cause}."),
        )
    if slot.confirmed is not None and slot.confirmed > stored:
        return SlotFault(
            f"the replication slot {name} was moved: it is at {slot.confirmed}, ahead of the target's {stored}",
            "Something else has read, advanced or recreated it, or the target was restored from a backup.",
        )
    return None


def elsewhere(source: Session, name: str) -> Finding | None:
    """Warn if a slot that is to be dropped is not here. The user may have named the primary of the standby with it."""
    if name in read(source, name):
        return None
    hint = f"If a standby was read from, run there afterwards: SELECT pg_drop_replication_slot('{name}');"
    return warning(
        Code.SLOT_LEFT_BEHIND, f"the slot {name} is not on this server, and keeps WAL wherever it is left", hint
    )


def absent_standbys(source: Session) -> list[str]:
    """The physical slots that every failover slot waits for, and that nobody reads."""
    return source.column(
        """SELECT trim(name, ' "') FROM unnest(string_to_array(current_setting('synchronized_standby_slots'), ',')) name
           WHERE trim(name, ' "') NOT IN (SELECT slot_name FROM pg_replication_slots WHERE active)"""
    )


def may_use(source: Session) -> bool:
    """Return whether the role may use slots. Managed services grant that in their own ways, so only trying tells."""
    try:
        source.run("SELECT pg_drop_replication_slot('pgsub_none')")  # No slot of pgsub's has this name.
    except Transient:
        raise
    except Error as error:
        return error.sqlstate != DENIED
    return True


def require(source: Session, name: str, stored: Lsn) -> None:
    if found := fault(name, read(source, name).get(name), stored):
        raise found


def create(
    replication: Session, name: str, *, temporary: bool = False, export: bool = True, failover: bool = False
) -> Snapshot:
    """Waits for the source's open transactions, for as long as they take. That blocks nobody."""
    replication.set(lock_timeout="0")
    options = "EXPORT_SNAPSHOT" if export else "NOEXPORT_SNAPSHOT"
    if failover:
        options = f"(SNAPSHOT '{'export' if export else 'nothing'}', FAILOVER)"
    command = sql.SQL("CREATE_REPLICATION_SLOT {} {} LOGICAL pgoutput {}").format(
        sql.Identifier(name), sql.SQL("TEMPORARY" if temporary else ""), sql.SQL(options)
    )
    try:
        (made,) = replication.rows(command)
    except Error as error:
        raise error.within(f"cannot create the replication slot {name}") from None
    return Snapshot(Lsn.parse(made.consistent_point), made.snapshot_name)


def copy(source: Session, name: str, new: str) -> None:
    """Make a temporary copy of a slot, which can be read without moving or occupying the original."""
    source.run("SELECT pg_copy_logical_replication_slot($1, $2, true)", name, new)


def release(source: Session, name: str) -> None:
    """End a walsender that an earlier worker left on a slot. The caller holds the lock that makes the slot its own."""
    query = """SELECT pg_terminate_backend(pid) FROM pg_replication_slots JOIN pg_stat_activity ON pid = active_pid
               WHERE slot_name = $1 AND usename = session_user AND application_name ~ '^pgsub '"""
    if not poll(lambda: not source.run(query, name), 10):
        raise Transient(f"the replication slot {name} is still in use")


def drop(source: Session, name: str) -> None:
    """Drop a slot if it exists. A walsender that an earlier worker has left on it is terminated."""
    for waited in attempts():
        try:
            source.run("SELECT pg_drop_replication_slot($1)", name)
        except Error as error:
            if error.sqlstate == _IN_USE and waited < _DROP_SECONDS:
                release(source, name)
                continue
            if error.sqlstate != _MISSING:
                raise
        return


def is_plugin_refused(source: Session) -> bool:
    """Return whether the server forbids pgoutput to a role that may not read output_plugin_libraries.

    Only trying tells, so this creates a temporary slot and drops it at once.
    """
    with tolerating(DENIED):
        source.run("SELECT current_setting('output_plugin_libraries', true)")
        return False
    try:
        source.run(
            f"""SET LOCAL statement_timeout = '500ms';  -- it is refused before it would wait for any transaction
                SELECT pg_drop_replication_slot(slot_name)
                FROM pg_create_logical_replication_slot('pgsub_probe_{source.backend}', 'pgoutput', true)"""
        )
    except Error as error:
        return error.sqlstate == DENIED and "pgoutput" in error.message
    return False
