"""Facts about the source server as a whole."""

import re
import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime

from pgsub.core.errors import Refused
from pgsub.core.lsn import Lsn
from pgsub.core.polling import attempts
from pgsub.pg.sessions import Session
from pgsub.source import services

POSITION = "CASE WHEN pg_is_in_recovery() THEN pg_last_wal_replay_lsn() ELSE pg_current_wal_flush_lsn() END"
# These releases, of May 2025, have fixed the bugs that `has_decoding_bugs` describes.
_FIXED_MINORS = {13: 130021, 14: 140018, 15: 150013, 16: 160009, 17: 170005}


@dataclass(frozen=True)
class Identity:
    system: str
    database: str


def identity(session: Session) -> Identity:
    query = "SELECT system_identifier::text AS system, current_database() AS database FROM pg_control_system()"
    return session.records(Identity, query)[0]


def require_identity(source: Session, expected: Identity) -> None:
    if (found := identity(source)) != expected:
        raise Refused(
            "this is not the source that the subscription was created for",
            f"It was created for database {expected.database} of system {expected.system}, "
            f"and this is database {found.database} of system {found.system}.",
            "Correct --source, or use another --name for a new subscription.",
        )


def has_decoding_bugs(source: Session) -> bool:
    """Its streams may miss a table that is added to a publication, and advancing a slot may lose catalog rows."""
    return source.major < min(_FIXED_MINORS) or source.version < _FIXED_MINORS.get(source.major, 0)


def idle_slot_timeout(source: Session) -> str | None:
    """After how long the source invalidates a slot that nobody reads, if ever."""
    found: str | None = source.value("SELECT nullif(current_setting('idle_replication_slot_timeout', true), '0')")
    return found


def started(source: Session) -> datetime:
    found: datetime = source.value("SELECT pg_postmaster_start_time()")
    return found


def is_standby(source: Session) -> bool:
    return bool(source.value("SELECT pg_is_in_recovery()"))


def too_low_wal_level(session: Session) -> str | None:
    """The setting, unless a logical slot can be made. Since 19 the first such slot raises a primary's level itself."""
    level: str = session.value("SHOW wal_level")
    is_enough = level == "logical"
    if level == "replica" and session.major >= 19:  # A standby cannot, and has its primary's.
        is_enough = not is_standby(session) or session.value("SHOW effective_wal_level") == "logical"
    return None if is_enough else level


def position(source: Session) -> Lsn:
    """The end of the WAL that the source can send."""
    return Lsn(source.value(f"SELECT {POSITION}"))


def now(source: Session) -> Lsn:
    """A position past every commit so far. The message's commit flushes asynchronous commits before it."""
    if not is_standby(source):
        source.run("SELECT pg_logical_emit_message(true, 'pgsub', '')")
    return position(source)


# The stream's xids have no epoch, so each gets the epoch that puts it nearest to the snapshot's xmax. An xid at or past
# that is still in progress.
_XID_STATUSES = """
    SELECT DISTINCT CASE WHEN age BETWEEN 1 AND 2147483647 THEN txid_status(next - age) ELSE 'in progress' END
    FROM txid_snapshot_xmax(txid_current_snapshot()) next, unnest($1::int8[]) xid,
         LATERAL (SELECT (next - xid) & 4294967295) a (age)"""
_XIDS_AT_ONCE = 50_000


def has_committed(source: Session, xid: int) -> bool:
    return source.column(_XID_STATUSES, [xid]) == ["committed"]


def is_in_progress(source: Session, xid: int) -> bool:
    return source.column(_XID_STATUSES, [xid]) == ["in progress"]


def any_aborted(source: Session, xids: Sequence[int]) -> bool:
    """Return whether any of the xids has aborted. An xid whose status the source has forgotten counts as aborted."""
    batches = (list(xids[at : at + _XIDS_AT_ONCE]) for at in range(0, len(xids), _XIDS_AT_ONCE))
    return any(status in ("aborted", None) for batch in batches for status in source.column(_XID_STATUSES, batch))


def writing_transactions(session: Session) -> dict[str, str]:
    """Return the xid and a description of each open transaction that has written, in any database of the server."""
    return dict(
        session.rows(
            """SELECT transactionid::text AS xid, CASE WHEN pid IS NULL THEN 'a prepared transaction'
                   ELSE format('the open transaction of pid %s (database %s)', pid, datname) END AS holder
               FROM pg_locks LEFT JOIN pg_stat_activity USING (pid)
               WHERE locktype = 'transactionid' AND mode = 'ExclusiveLock' AND granted"""
        )
    )


def await_writers(session: Session, seconds: float) -> str | None:
    """Wait for the transactions that are writing on this server now. Returns one that has outlasted the time."""
    earlier = writing_transactions(session)
    for _ in attempts(seconds, longest_pause=0.05):
        if not (left := [who for xid, who in writing_transactions(session).items() if xid in earlier]):
            return None
    return left[0]


def is_same(one: Session, other: Session) -> bool:
    """Whether two sessions are on one server. A physical copy has the same identifier, so this asks by a lock."""
    key = secrets.randbits(31)
    with one.atomic():
        one.run("SELECT pg_advisory_xact_lock($1, $1)", key)
        query = "SELECT true FROM pg_locks WHERE locktype = 'advisory' AND classid = $1::oid AND objid = $1::oid"
        return bool(other.value(query, key))


def absent_synchronous_standbys(session: Session) -> str | None:
    """The value of synchronous_standby_names, if no standby is there to confirm a commit."""
    query = "SELECT current_setting('synchronous_standby_names') WHERE NOT EXISTS (SELECT FROM pg_stat_replication)"
    return session.value(query) or None


def archiving(session: Session) -> tuple[str, ...] | None:
    """How the server archives its WAL, or None if it does not. The commands are hidden from some roles."""
    if session.value("SHOW archive_mode") == "off" or services.of(session):  # which gives each server its own
        return None
    query = "SELECT setting FROM pg_settings WHERE name IN ('archive_command', 'archive_library') ORDER BY name"
    ways = tuple(session.column(query))
    return None if ways and not any(way and way not in ("true", "/bin/true", ":") for way in ways) else ways


def synchronous_match(source: Session, applications: list[str]) -> str | None:
    """The value of synchronous_standby_names, if it would make one of these connections a synchronous standby."""
    setting: str = source.value("SHOW synchronous_standby_names")
    names = {name.strip('"').lower() for name in re.findall(r'"[^"]*"|[^\s,()]+', setting)}
    return setting if names & {"*", *applications} else None


@dataclass(frozen=True)
class Room:
    slots: int
    walsenders: int


def free_connections(session: Session) -> int:
    """How many more connections this role can make to this database, without those reserved for administrators."""
    return int(
        session.value(
            """SELECT least(
                   current_setting('max_connections')::int - current_setting('superuser_reserved_connections')::int
                       - coalesce(current_setting('reserved_connections', true)::int, 0) - count(datid),
                   CASE WHEN NOT rolsuper THEN nullif(rolconnlimit, -1) - count(*) FILTER (WHERE usesysid = r.oid) END,
                   CASE WHEN NOT rolsuper THEN nullif(datconnlimit, -1) - count(*) FILTER (WHERE datid = d.oid) END)
               FROM pg_stat_activity, pg_roles r, pg_database d
               WHERE r.rolname = session_user AND d.datname = current_database()
               GROUP BY rolsuper, rolconnlimit, datconnlimit"""
        )
    )


def room(source: Session, disregarding: str = "") -> Room:
    """Count the free slots and walsenders. Walsenders with the application_name `disregarding` count as free."""
    return source.records(
        Room,
        """SELECT current_setting('max_replication_slots')::int - (SELECT count(*) FROM pg_replication_slots) AS slots,
                  current_setting('max_wal_senders')::int - (SELECT count(*) FROM pg_stat_replication
                                                             WHERE application_name <> $1 OR $1 = '') AS walsenders""",
        disregarding,
    )[0]
