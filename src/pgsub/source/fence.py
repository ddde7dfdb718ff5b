"""The fence that keeps every session, open ones too, from writing to a database. A cutover has one on each side.

Triggers are installed beforehand, a table at a time, and event triggers where the role may. They all read one number:
the deadline, in microseconds on the server's clock, until which they refuse. Zero is no fence, and the largest number
is a permanent one. So raising the fence locks no table, and a lease needs nobody to lift it.

The number is a sequence's value, since no snapshot, cached plan or stale catalog cache hides a change of that. A writer
that finds the lease run out takes an advisory lock in shared mode, reads again, and erases the lease. The decision
takes that lock exclusively, and needs its own lease unchanged. So either the writer is refused, or the decision fails.

A fence of format 1 has no sequence. Its function either does nothing or always refuses, which counts as permanent.
"""

import hashlib
import logging
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib.resources import files

from psycopg import sql

from pgsub.core.errors import DENIED, Error, tolerating
from pgsub.core.findings import some
from pgsub.core.phases import Fence
from pgsub.pg.sessions import Session, set_config
from pgsub.source import read_only, revoked
from pgsub.source.event_triggers import around, run_ddl

log = logging.getLogger(__name__)

_FOREVER = 2**63 - 1
_CLOCK = "(extract(epoch FROM clock_timestamp()) * 1e6)::int8"
_EVENTS = {"start": "ddl_command_start", "end": "ddl_command_end", "drop": "sql_drop"}
_IDLE = "BEGIN RETURN NULL; END"  # An older fence's function has this body while it is down.
_TOO_LATE = "55000"
_HINT_ON_OLD = "The database is being moved. Connect to the new one."
_HINT_ON_NEW = "The move to this database is unfinished, or has been rolled back. Connect to the old one."


def name_for(move: str, tenants: Sequence[str]) -> str:
    """The name of a move's fence on the database that it leaves. Moves of several tenants may have one name."""
    return f"{move}_{hashlib.sha256(repr(sorted(set(tenants))).encode()).hexdigest()[:8]}" if tenants else move


def schema(name: str) -> str:
    """Return the name of the fence's schema, which each table's trigger has too. It never needs quoting."""
    return f"pgsub_fence_{name}"


def _sequence(name: str, which: str = "deadline") -> str:
    return f"{schema(name)}.{which}"


def _lock(function: str, name: str) -> str:
    key = int.from_bytes(hashlib.sha256(schema(name).encode()).digest()[:7])
    return f"pg_catalog.{function}({key})"


def _shared_lock(name: str) -> str:
    return _lock("pg_advisory_xact_lock_shared", name)


def _body(source: Session, name: str) -> str | None:
    query = """SELECT prosrc FROM pg_catalog.pg_proc
               WHERE proname = 'fence' AND pronamespace = pg_catalog.to_regnamespace($1)"""
    body: str | None = source.value(query, schema(name))
    return body


def _has_sequence(source: Session, name: str, which: str = "deadline") -> bool:
    query = """SELECT true FROM pg_catalog.pg_class
               WHERE relname = $2 AND relkind = 'S' AND relnamespace = pg_catalog.to_regnamespace($1)"""
    return bool(source.value(query, schema(name), which))


def read(source: Session, name: str) -> Fence:
    if not _has_sequence(source, name):
        return Fence.DOWN if _body(source, name) in (None, _IDLE) else Fence.DECIDED
    deadline, now = source.rows(f"SELECT last_value, {_CLOCK} AS now FROM {_sequence(name)}")[0]
    if deadline == _FOREVER:
        return Fence.DECIDED
    return Fence.LEASED if deadline > now else Fence.DOWN


def is_permanent(source: Session, name: str) -> bool:
    return read(source, name) is Fence.DECIDED


def _bypass_setting(source: Session, name: str) -> dict[str, str]:
    """Return the setting that lets a session write through the fence. Its password is in the function's body."""
    found = re.search(r"=\) '(\w+)' THEN", _body(source, name) or "")
    return {"pgsub.pass": found[1] if found else ""}


def is_of_another_move(source: Session, name: str, password: str) -> bool:
    """Whether the fence is up for a later move, which has had the same name."""
    found = _bypass_setting(source, name)["pgsub.pass"]
    return found not in ("", password) and read(source, name) is not Fence.DOWN


def let_pass(source: Session, name: str) -> None:
    """Let this session write through the fence. Its DDL may fire a user's event trigger that writes to a table."""
    source.set(**_bypass_setting(source, name))


# Installing and removing


def is_anothers(source: Session, name: str) -> bool:
    """Whether another role owns the fence's schema, and so could change code that runs in everyone's sessions."""
    query = "SELECT pg_get_userbyid(nspowner) <> current_user FROM pg_namespace WHERE nspname = $1"
    return bool(source.value(query, schema(name)))


def install(source: Session, name: str, password: str, *, whole: bool, is_old: bool) -> None:
    """Create the fence, lowered, with everything but the tables' triggers. A decided fence stays decided.

    A session of this role that sets pgsub.pass to the password may always write. `whole` says that no table stays in
    use, so that all DDL stays refused after the decision. `is_old` says which database of the move this is.
    """
    script = (files(__package__) / "fence.sql").read_text()
    with source.atomic():
        source.set_local(**_bypass_setting(source, name))
        run_ddl(
            source,
            script.format(
                schema=schema(name),
                start=_FOREVER if is_permanent(source, name) else 0,
                forever=_FOREVER,
                clock=_CLOCK,
                shared_lock=_shared_lock(name),
                password=sql.Literal(password).as_string(),
                whole=whole,
                hint=sql.Literal(_HINT_ON_OLD if is_old else _HINT_ON_NEW).as_string(),
            ),
        )
        _create_event_triggers(source, schema(name))


def _create_event_triggers(source: Session, own: str) -> bool:
    """Create the event triggers inside a transaction, and return whether the role was allowed to.

    Managed services allow it to some roles that are not superusers, so only trying tells.
    """
    with tolerating(DENIED), source.atomic():
        for suffix, event in _EVENTS.items():
            source.run(
                f"""DROP EVENT TRIGGER IF EXISTS {own}_{suffix};
                    CREATE EVENT TRIGGER {own}_{suffix} ON {event} EXECUTE PROCEDURE {own}.fence_ddl();
                    ALTER EVENT TRIGGER {own}_{suffix} ENABLE ALWAYS"""
            )
        return True
    return False


def can_refuse_ddl(source: Session) -> bool:
    """Return whether this role can create event triggers. It tries, and rolls back."""
    if revoked.can_revoke(source):
        return True
    probe = schema(f"probe_{source.backend}")
    with suppress(Error), source.atomic(keep=False):
        run_ddl(
            source,
            f"""CREATE SCHEMA {probe};
                CREATE FUNCTION {probe}.fence_ddl() RETURNS event_trigger LANGUAGE plpgsql AS 'BEGIN END'""",
        )
        return _create_event_triggers(source, probe)
    return False


def stop_refusing_ddl(source: Session, name: str) -> None:
    """Each goes in a commit of its own."""
    query = "SELECT evtname FROM pg_event_trigger WHERE evtname = ANY ($1)"
    for trigger in source.column(query, [f"{schema(name)}_{suffix}" for suffix in _EVENTS]):
        source.run(f"DROP EVENT TRIGGER IF EXISTS {trigger}")


def forget(source: Session, name: str) -> None:
    """Drop the fence's schema. The fence must be down, and no table may still have its trigger."""
    own = schema(name)
    if not source.value("SELECT to_regnamespace($1) IS NOT NULL", own):
        return
    # The event triggers go first. Another session's command that has begun while they existed needs their function.
    stop_refusing_ddl(source, name)
    run_ddl(
        source,
        f"""SET LOCAL lock_timeout = '2s';
            DROP FUNCTION IF EXISTS {own}.fence(), {own}.fence_ddl(), {own}.standing(), {own}.holds, {own}.places;
            DROP SEQUENCE IF EXISTS {own}.deadline, {own}.began, {own}.read_only; DROP SCHEMA {own}""",
    )


# Raising, deciding and lifting. Each holds the lock for one message only, so a client that stalls holds nobody up.


def _set_deadline(source: Session, name: str, value: str, condition: str) -> bool:
    """Set the deadline if the condition holds, and return whether it did."""
    query = f"""SELECT setval('{_sequence(name)}', {value}) FROM {_shared_lock(name)} locked
                WHERE (SELECT {condition} FROM {_sequence(name)} WHERE locked IS NOT NULL)"""
    return source.value(query) is not None


def announce(source: Session, name: str) -> int:
    """Note that a pause begins, and return the server's clock in microseconds.

    This also has a new connection load what a lease and a decision need, which takes longer than those do themselves.
    """
    source.run(f"DO 'BEGIN PERFORM {_CLOCK} FROM {_sequence(name)}; END'")
    return int(source.value(f"SELECT setval('{_sequence(name, 'began')}', {_CLOCK})"))


def seconds_up(source: Session, name: str) -> float | None:
    """For how long writes have been paused or refused. None if the fence is down, or too old to know."""
    if read(source, name) is Fence.DOWN or not _has_sequence(source, name, "began"):
        return None
    query = f"SELECT ({_CLOCK} - nullif(last_value, 0))::float8 / 1e6 FROM {_sequence(name, 'began')}"
    seconds: float | None = source.value(query)
    return seconds


def lease(source: Session, name: str, deadline: int) -> bool:
    """Refuse writes until the deadline, by which the lease is known. Returns False if the fence is permanent."""
    return _set_deadline(source, name, str(deadline), f"last_value <> {_FOREVER}")


def end_lease(source: Session, name: str) -> bool:
    """End any lease, and return whether there was one. A permanent fence stays."""
    return _has_sequence(source, name) and _set_deadline(source, name, "0", f"last_value NOT IN (0, {_FOREVER})")


def closing(session: Session, name: str, *, revokes: bool, sets_read_only: bool) -> sql.Composable:
    """Compose what makes a permanent fence stop more than its triggers do. This reads all that it needs."""
    note = _sequence(name, "read_only")
    statements = [set_config(_bypass_setting(session, name), local=True)]
    statements.append(read_only.setting(session, note) if sets_read_only else sql.SQL(f"SELECT setval('{note}', 0)"))
    if revokes:
        statements.append(around(session, revoked.revocation(session, _sequence(name)), replica=True))
    return sql.SQL("; ").join(statements)


def raise_for_good(session: Session, name: str, besides: sql.Composable) -> None:
    """Raise a permanent fence with no lease before it, durably."""
    statements = f"SET LOCAL synchronous_commit = on; {{}}; SELECT setval('{_sequence(name)}', {_FOREVER})"
    session.run(sql.SQL(statements).format(besides))


def decide(source: Session, name: str, deadline: int, margin: float, besides: sql.Composable) -> bool:
    """Make a lease permanent, durably. Returns False if it has ended, or would within `margin` seconds."""
    check = f"""BEGIN
        IF NOT {_lock("pg_try_advisory_xact_lock", name)} THEN RAISE SQLSTATE '{_TOO_LATE}'; END IF;
        IF (SELECT last_value FROM {_sequence(name)}) <> {deadline} OR {_CLOCK} > {deadline - int(margin * 1e6)}
            THEN RAISE SQLSTATE '{_TOO_LATE}'; END IF;
        PERFORM setval('{_sequence(name)}', {_FOREVER});
    END"""
    with tolerating(_TOO_LATE):
        # One message is one transaction. setval comes last, since no rollback takes it back.
        source.run(sql.SQL("SET LOCAL synchronous_commit = on; {}; DO {}").format(besides, check))
        return True
    return False


@dataclass(frozen=True)
class Lifting:
    statements: sql.Composable  # which take effect when their transaction commits
    resets_read_only: bool  # If so, the sessions that are open at that commit must be ended.


def lifting(session: Session, name: str) -> Lifting:
    """Compose the lifting of a permanent fence.

    Whoever runs it must know that the other database has not taken over, or is giving the application back.
    """
    resetting: list[sql.Composable] = []
    if not _has_sequence(session, name):
        lift = f"CREATE OR REPLACE FUNCTION {schema(name)}.fence() RETURNS trigger LANGUAGE plpgsql AS '{_IDLE}'"
        statements: list[sql.Composable] = [sql.SQL(lift)]
    else:
        if _has_sequence(session, name, "read_only"):
            resetting = read_only.resetting(session, _sequence(name, "read_only"))
        restart = f"ALTER SEQUENCE {_sequence(name)} RESTART 0"  # unlike setval, this waits for the commit
        statements = [*resetting, *revoked.restoration(session, _sequence(name)), sql.SQL(restart)]
    lock = sql.SQL(f"SELECT {_lock('pg_advisory_xact_lock', name)}")
    quietly = revoked.can_revoke(session)
    ddl = around(
        session, sql.SQL("; ").join([revoked.QUIETLY, *statements] if quietly else statements), replica=quietly
    )
    bypass = set_config(_bypass_setting(session, name), local=True)
    return Lifting(sql.SQL("; ").join([lock, bypass, ddl]), bool(resetting))


def lift(session: Session, name: str) -> None:
    """Lift the fence, even a permanent one. `lifting` says what the caller must be sure of."""
    # End the lease first, so that a decision that is still on its way cannot land after the check below.
    end_lease(session, name)
    if is_permanent(session, name):
        composed = lifting(session, name)
        session.run(composed.statements)
        if composed.resets_read_only and (roles := read_only.EarlierSessions(session).end()):
            log.warning("the open sessions of %s stay read-only until they connect again", some(roles))
