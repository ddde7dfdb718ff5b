"""Marks the transactions that write replicated rows, so that the target's own subscribers can pass over them.

A replication origin is the mark that PostgreSQL knows, and it lets a commit have the source's time. Where the role may
not set one, or the server has none to spare, a logical message begins each transaction. Only pgsub understands that.

One session at a time can hold an origin, so a subscription has one for each writing connection. They hold no progress,
and any that is not in use can be dropped. Whoever sets up or drops an origin holds its advisory lock.
"""

import logging
from contextlib import suppress
from itertools import count

from pgsub.core.errors import Blocked, Error, tolerating
from pgsub.pg.sessions import Session
from pgsub.pg.versions import since
from pgsub.state import locks
from pgsub.stream import local_changes

log = logging.getLogger(__name__)

MESSAGE = f"SELECT pg_catalog.pg_logical_emit_message(true, '{local_changes.MARK}', '')"
COMMIT_TIME = "SELECT pg_catalog.pg_replication_origin_xact_setup('0/0', {})"
SPARE = 3  # A built-in subscription needs so many origins while it copies.

_IN_USE = "55006"
_FUNCTIONS = """FROM pg_proc WHERE pronamespace = 'pg_catalog'::regnamespace
                AND proname ~ '^pg_replication_origin_(create|drop|session_setup|session_reset|xact_setup)$'"""
_MOST = since(18, "'max_active_replication_origins'", "'max_replication_slots'")
_FREE = f"SELECT current_setting({_MOST})::int - count(*) FROM pg_replication_origin"
_HAS_OTHER_READERS = """SELECT true FROM pg_replication_slots
                        WHERE database = current_database() AND plugin = 'pgoutput' AND slot_name !~ '^pgsub_'"""
# From 19 on, a server can begin to decode at any moment.
_DECODES = "current_setting('wal_level') " + since(19, "<> 'minimal'", "= 'logical'")


def may_set(target: Session) -> bool:
    if target.major < 14:  # which heeds no grant
        return bool(target.value("SELECT current_setting('is_superuser')::bool"))
    return bool(target.value(f"SELECT bool_and(has_function_privilege(oid, 'EXECUTE')) {_FUNCTIONS}"))


def grant(target: Session) -> str:
    query = f"""SELECT format('GRANT EXECUTE ON FUNCTION %s TO %I;',
                              string_agg(oid::regprocedure::text, ', ' ORDER BY proname), current_user) {_FUNCTIONS}"""
    return str(target.value(query))


def needs_message(target: Session) -> bool:
    """Whether a session that has no origin is to send the logical message."""
    query = f"""SELECT {_DECODES} AND bool_and(has_function_privilege(oid, 'EXECUTE')) FROM pg_proc
                WHERE pronamespace = 'pg_catalog'::regnamespace AND proname = 'pg_logical_emit_message'"""
    return target.major >= local_changes.OLDEST_SOURCE and bool(target.value(query))


def _prefix(target: Session) -> str:
    """Origins belong to the whole server, so their names have the database's OID."""
    database = target.value("SELECT oid FROM pg_database WHERE datname = current_database()")
    return f"pgsub_{target.endpoints.name}_{database}_"


def _existing(target: Session, prefix: str) -> list[str]:
    return target.column("SELECT roname FROM pg_replication_origin WHERE roname ~ $1", f"^{prefix}[0-9]+$")


def take(target: Session, *, is_two_way: bool) -> bool:
    """Give the session an origin, if anything could read that. Only two-way replication gets the server's last ones."""
    is_of_use = target.value(f"SELECT {_DECODES} OR current_setting('track_commit_timestamp')::bool")
    if not (is_of_use and may_set(target)):
        return False
    prefix = _prefix(target)
    for name in (f"{prefix}{number}" for number in count()):
        if not locks.try_origin(target, name):
            continue
        try:
            _set_up(target, name, 0 if is_two_way else SPARE)
            return True
        except Error as error:
            if not isinstance(error, Blocked) and error.sqlstate != _IN_USE:
                raise
            locks.unlock_origin(target, name)
            if error.sqlstate != _IN_USE:  # A backend that is exiting gives up its locks before its origin.
                if is_two_way and target.value(_HAS_OTHER_READERS):
                    message = f"a built-in subscription might take pgsub's rows back to the source: {error.message}"
                    raise Blocked(message, hint=f"Raise {target.value(f'SELECT {_MOST}')} on the target.") from None
                level = logging.WARNING if is_two_way else logging.DEBUG
                log.log(level, "a built-in subscriber cannot tell that pgsub's rows are replicated: %s", error.message)
                break
    return False


def _set_up(target: Session, name: str, spare: int) -> None:
    if not target.value("SELECT true FROM pg_replication_origin WHERE roname = $1", name):
        if target.value(_FREE) <= spare:
            raise Blocked("the target has no replication origin to spare")
        target.run("SELECT pg_replication_origin_create($1)", name)
    target.run("SELECT pg_replication_origin_session_setup($1)", name)


def give_back(target: Session) -> None:
    """Drop the origin of a session that is about to end. After a failure, `drop_unused` finds it later."""
    with suppress(Error):
        target.run("SELECT pg_replication_origin_session_reset()")
        drop_unused(target)


def drop_unused(target: Session) -> list[str]:
    """Drop the subscription's origins that no session holds. Returns those that are left."""
    prefix = _prefix(target)
    if not (names := _existing(target, prefix)) or not may_set(target):
        return names
    for name in names:
        if locks.try_origin(target, name):
            with tolerating(_IN_USE):
                target.run(
                    "SELECT pg_replication_origin_drop(roname) FROM pg_replication_origin WHERE roname = $1", name
                )
            locks.unlock_origin(target, name)
    return _existing(target, prefix)
