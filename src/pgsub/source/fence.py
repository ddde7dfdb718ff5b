"""The fence that keeps every session, open ones too, from writing to the source.

Statement triggers are installed beforehand, a table at a time, and event triggers where the role may. They all read one
number: the deadline, in microseconds on the source's clock, until which they refuse. Zero is no fence, and the largest
number is the decision. So raising the fence locks no table, and a lease needs nobody to lift it.

The number is a sequence's value, since no snapshot, cached plan or stale catalog cache hides a change of that. A writer
that finds the lease run out takes an advisory lock in shared mode, reads again, and erases the lease. The decision
takes that lock exclusively, and needs its own lease unchanged. So either the writer is refused, or the decision fails.

An older fence has no sequence. Its function either does nothing or always refuses, which counts as decided.
"""

import hashlib
import re
from importlib.resources import files

from psycopg import sql

from pgsub import dialect
from pgsub.db import Session, set_config
from pgsub.errors import Error
from pgsub.phases import Fence
from pgsub.source import revoked
from pgsub.source.catalog import SourceTable, read_tables
from pgsub.source.event_triggers import around, run_ddl
from pgsub.source.publication import lock_briefly

_FOREVER = 2**63 - 1
_CLOCK = "(extract(epoch FROM clock_timestamp()) * 1e6)::int8"
_EVENTS = {"start": "ddl_command_start", "end": "ddl_command_end", "drop": "sql_drop"}
_IDLE = "BEGIN RETURN NULL; END"  # An older fence's function has this body while it is down.
_DENIED = "42501"
_TOO_LATE = "55000"


def _name(name: str) -> str:
    """Return the name of the fence's schema, which each table's trigger has too. It never needs quoting."""
    return f"pgsub_fence_{name}"


def _sequence(name: str) -> str:
    return f"{_name(name)}.deadline"


def _lock(function: str, name: str) -> str:
    key = int.from_bytes(hashlib.sha256(_name(name).encode()).digest()[:7])
    return f"pg_catalog.{function}({key})"


def _shared_lock(name: str) -> str:
    return _lock("pg_advisory_xact_lock_shared", name)


def _body(source: Session, name: str) -> str | None:
    query = """SELECT prosrc FROM pg_catalog.pg_proc
               WHERE proname = 'fence' AND pronamespace = pg_catalog.to_regnamespace($1)"""
    body: str | None = source.value(query, _name(name))
    return body


def _has_sequence(source: Session, name: str) -> bool:
    query = """SELECT true FROM pg_catalog.pg_class
               WHERE relname = 'deadline' AND relkind = 'S' AND relnamespace = pg_catalog.to_regnamespace($1)"""
    return bool(source.value(query, _name(name)))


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


def let_pass(source: Session, name: str) -> None:
    """Let this session write through the fence. Its DDL may fire a user's event trigger that writes to a table."""
    source.set(**_bypass_setting(source, name))


# Installing and removing


def is_anothers(source: Session, name: str) -> bool:
    """Whether another role owns the fence's schema, and so could change code that runs in everyone's sessions."""
    query = "SELECT pg_get_userbyid(nspowner) <> current_user FROM pg_namespace WHERE nspname = $1"
    return bool(source.value(query, _name(name)))


def install(source: Session, name: str, password: str, whole: bool) -> None:
    """Create the fence, lowered, with everything but the tables' triggers. A decided fence stays decided.

    A session of this role that sets pgsub.pass to the password may always write. `whole` says that no table stays in
    use, so that all DDL stays refused after the decision.
    """
    script = dialect.for_version((files(__package__) / "fence.sql").read_text(), source.major)
    with source.atomic():
        source.set_local(**_bypass_setting(source, name))
        run_ddl(
            source,
            script.format(
                schema=_name(name),
                start=_FOREVER if is_permanent(source, name) else 0,
                forever=_FOREVER,
                clock=_CLOCK,
                shared_lock=_shared_lock(name),
                password=sql.Literal(password).as_string(),
                whole=whole,
            ),
        )
        _create_event_triggers(source, _name(name))


def _create_event_triggers(source: Session, schema: str) -> bool:
    """Create the event triggers inside a transaction, and return whether the role was allowed to.

    Managed services allow it to some roles that are not superusers, so only trying tells.
    """
    try:
        with source.savepoint():
            for suffix, event in _EVENTS.items():
                source.run(
                    f"""DROP EVENT TRIGGER IF EXISTS {schema}_{suffix};
                        CREATE EVENT TRIGGER {schema}_{suffix} ON {event} EXECUTE PROCEDURE {schema}.fence_ddl();
                        ALTER EVENT TRIGGER {schema}_{suffix} ENABLE ALWAYS"""
                )
    except Error as error:
        if error.sqlstate != _DENIED:
            raise
        return False
    return True


def can_refuse_ddl(source: Session) -> bool:
    """Return whether this role can create event triggers. It tries, and rolls back."""
    if revoked.can_revoke(source):
        return True
    schema = _name(f"probe_{source.backend}")
    try:
        with source.rehearsal():
            run_ddl(
                source,
                f"""CREATE SCHEMA {schema};
                    CREATE FUNCTION {schema}.fence_ddl() RETURNS event_trigger LANGUAGE plpgsql AS 'BEGIN END'""",
            )
            return _create_event_triggers(source, schema)
    except Error:
        return False


def covered(source: Session, name: str) -> set[int]:
    """Return the relids of the tables whose trigger is in place and enabled."""
    query = "SELECT tgrelid FROM pg_trigger WHERE tgname = $1 AND tgenabled = 'A' AND tgfoid = to_regproc($2)"
    return set(source.column(query, _name(name), f"{_name(name)}.fence"))


def version(source: Session, name: str) -> str:
    """Return a value that changes when one of the fence's triggers is disabled or dropped, even if it is put back."""
    query = """SELECT concat(count(*), ':', sum(xmin::text::int8)) FROM (
                   SELECT xmin FROM pg_trigger WHERE tgname = $1
                   UNION ALL SELECT xmin FROM pg_event_trigger WHERE evtfoid = to_regproc($2)) triggers"""
    return str(source.value(query, _name(name), f"{_name(name)}.fence_ddl"))


def tables(source: Session, name: str) -> list[SourceTable]:
    relids = source.column("SELECT tgrelid FROM pg_trigger WHERE tgname = $1", _name(name))
    return list(read_tables(source, relids).values())


def cover(source: Session, name: str, table: SourceTable) -> None:
    """Give a table the fence's trigger. Raises Transient if the table's lock is not free soon."""
    create = """CREATE TRIGGER {0} BEFORE INSERT OR UPDATE OR DELETE OR TRUNCATE ON {1}
                FOR EACH STATEMENT EXECUTE PROCEDURE {0}.fence();"""
    with source.atomic():
        lock_briefly(source, table, "SHARE ROW EXCLUSIVE")
        exists = source.value(
            "SELECT true FROM pg_trigger WHERE tgrelid = $1 AND tgname = $2", table.relid, _name(name)
        )
        query = ("" if exists else create) + "ALTER TABLE ONLY {1} ENABLE ALWAYS TRIGGER {0}"
        run_ddl(source, sql.SQL(query).format(sql.Identifier(_name(name)), table.identifier))


def uncover(source: Session, name: str, table: SourceTable) -> None:
    with source.atomic():
        lock_briefly(source, table, "ACCESS EXCLUSIVE")
        statement = sql.SQL("DROP TRIGGER IF EXISTS {} ON {}")
        run_ddl(source, statement.format(sql.Identifier(_name(name)), table.identifier))


def forget(source: Session, name: str) -> None:
    """Drop the fence's schema. The fence must be down, and no table may still have its trigger."""
    schema = _name(name)
    if not source.value("SELECT to_regnamespace($1) IS NOT NULL", schema):
        return
    # The event triggers go first, in commits of their own. Another session's command that has begun while they existed
    # still needs their function.
    for suffix in _EVENTS:
        source.run(f"DROP EVENT TRIGGER IF EXISTS {schema}_{suffix}")
    run_ddl(
        source,
        f"""DROP FUNCTION IF EXISTS {schema}.fence(), {schema}.fence_ddl(), {schema}.standing();
            DROP SEQUENCE IF EXISTS {_sequence(name)}; DROP SCHEMA {schema}""",
    )


# Raising, deciding and lifting. Each holds the lock for one message only, so a client that stalls holds nobody up.


def _set_deadline(source: Session, name: str, value: str, condition: str) -> int | None:
    """Set the deadline if the condition holds. Returns the new one."""
    query = f"""SELECT setval('{_sequence(name)}', {value}) FROM {_shared_lock(name)} locked
                WHERE (SELECT {condition} FROM {_sequence(name)} WHERE locked IS NOT NULL)"""
    deadline: int | None = source.value(query)
    return deadline


def warm_up(source: Session, name: str) -> None:
    """Have a new connection load what a lease and a decision need, which takes longer than those do themselves."""
    source.run(f"DO 'BEGIN PERFORM {_CLOCK} FROM {_sequence(name)}; END'")


def lease(source: Session, name: str, seconds: float) -> int | None:
    """Refuse writes for so long. Returns the deadline, by which the lease is known, or None if the fence is decided."""
    return _set_deadline(source, name, f"{_CLOCK} + {int(seconds * 1e6)}", f"last_value <> {_FOREVER}")


def end_lease(source: Session, name: str, deadline: int | None = None) -> bool:
    """End the lease with this deadline, or any lease. Returns whether there was one. A decided fence stays."""
    condition = f"last_value = {deadline}" if deadline else f"last_value NOT IN (0, {_FOREVER})"
    return _has_sequence(source, name) and _set_deadline(source, name, "0", condition) is not None


def decision(source: Session, name: str, whole: bool) -> sql.Composable:
    """Compose the statements that `decide` runs in the decision's transaction. This reads all that they need."""
    statements = [set_config(_bypass_setting(source, name), local=True)]
    if whole and revoked.can_revoke(source):
        statements.append(around(source, revoked.revocation(source, _sequence(name)), replica=True))
    return sql.SQL("; ").join(statements)


def decide(source: Session, name: str, deadline: int, margin: float, besides: sql.Composable) -> bool:
    """Make a lease permanent, durably. Returns False if it has ended, or would within `margin` seconds."""
    check = f"""BEGIN
        IF NOT {_lock("pg_try_advisory_xact_lock", name)} THEN RAISE SQLSTATE '{_TOO_LATE}'; END IF;
        IF (SELECT last_value FROM {_sequence(name)}) <> {deadline} OR {_CLOCK} > {deadline - int(margin * 1e6)}
            THEN RAISE SQLSTATE '{_TOO_LATE}'; END IF;
        PERFORM setval('{_sequence(name)}', {_FOREVER});
    END"""
    try:
        # One message is one transaction. setval comes last, since no rollback takes it back.
        source.run(sql.SQL("SET LOCAL synchronous_commit = on; {}; DO {}").format(besides, check))
    except Error as error:
        if error.sqlstate != _TOO_LATE:
            raise
        return False
    return True


def lifting(source: Session, name: str, seconds: float | None = None) -> sql.Composable:
    """The statements that lift a decided fence when their transaction commits, or turn it into a lease of `seconds`.

    Whoever runs them must know that the other database has not taken over, or is giving the application back.
    """
    if not _has_sequence(source, name):
        lift = f"CREATE OR REPLACE FUNCTION {_name(name)}.fence() RETURNS trigger LANGUAGE plpgsql AS '{_IDLE}'"
        statements: list[sql.Composable] = [sql.SQL(lift)]
    else:
        deadline = 0 if seconds is None else source.value(f"SELECT {_CLOCK}") + int(seconds * 1e6)
        restart = f"ALTER SEQUENCE {_sequence(name)} RESTART {deadline}"  # unlike setval, this waits for the commit
        statements = [*revoked.restoration(source, _sequence(name)), sql.SQL(restart)]
    lock = sql.SQL(f"SELECT {_lock('pg_advisory_xact_lock', name)}")
    quietly = revoked.can_revoke(source)
    ddl = around(source, sql.SQL("; ").join([revoked.QUIETLY, *statements] if quietly else statements), replica=quietly)
    return sql.SQL("; ").join([lock, set_config(_bypass_setting(source, name), local=True), ddl])


def lift(source: Session, name: str) -> None:
    """Lift the fence, even a decided one. `lifting` says what the caller must be sure of."""
    # End the lease first, so that a decision that is still on its way cannot land after the check below.
    end_lease(source, name)
    if is_permanent(source, name):
        source.run(lifting(source, name))


def reopen(source: Session, name: str, seconds: float) -> int:
    """Turn a decided fence back into a lease, with no moment in which a write passes. Returns its deadline."""
    source.run(lifting(source, name, seconds))
    return int(source.value(f"SELECT last_value FROM {_sequence(name)}"))
