"""The schema `pgsub` on the target: its format's version, and the way from each version to the next.

Every command opens the state through `version`, which migrates it. So the rest of the code knows one format. A command
that only reads migrates a temporary copy instead.
"""

from importlib.resources import files
from weakref import WeakSet

from pgsub.core.errors import LOCK_NOT_AVAILABLE, Error, Refused
from pgsub.core.polling import attempts
from pgsub.pg.sessions import Session, State
from pgsub.source import own_schemas
from pgsub.source.event_triggers import run_ddl
from pgsub.state import dumper, format_3

VERSION = 3  # format_N.sql leads from version N - 1 to N. A released one never changes.
_LOCK = "SELECT pg_catalog.pg_advisory_xact_lock(482771957090)"  # 'pgsub' in ASCII
_MIGRATION_SECONDS = 30.0
_BY_SUBSCRIPTION = (
    *("progress", "rel", "chunk", "todo", "shape", "large_object", "error", "conflict", "skipped", "request", "hold"),
    "share",
    *("runner", "rel_trace", "unlogged", "canary", "object", "spelling", "comparison", "horizon", "truncation"),
    *("recopy", "role", "pause", "sequence", "access", "leaf", "changed_keys", "verified", "other_write"),
)
_OTHERS = ("format", "subscription", "left_behind", "dumper")
_vetted: WeakSet[Session] = WeakSet()  # the sessions that have checked who owns the schema


def version(target: Session) -> int:
    """Open the state, and migrate it if it is old. Returns the format's version, or zero if there is no state."""
    found = _stored_version(target)
    if found in (0, VERSION):
        return found
    if target.endpoints.only_reads:
        _copy_and_migrate(target, found)
        return VERSION
    for waited in attempts(longest_pause=0.2):
        try:
            with target.atomic(durable=True):
                target.set_local(lock_timeout="200ms")  # a runner queues behind this
                target.run(_LOCK)
                if _stored_version(target):  # unless it has just been dropped
                    install(target)
                return _stored_version(target)
        except Error as error:
            if error.sqlstate != LOCK_NOT_AVAILABLE or waited > _MIGRATION_SECONDS:
                hint = "Run any pgsub command once as the role that has created it."
                raise error.within(f"cannot bring the schema pgsub from format {found} to {VERSION}", hint) from None
    raise AssertionError


def _copy_and_migrate(target: Session, found: int) -> None:
    target.state_schema = "pg_temp"
    if target.value("SELECT to_regclass('pg_temp.format')::oid"):
        return
    tables = "SELECT quote_ident(relname) FROM pg_class WHERE relnamespace = 'pgsub'::regnamespace AND relkind = 'r'"
    with target.atomic():
        target.run("SELECT set_config('pgsub.pass', reverses, true) FROM pgsub.subscription WHERE reverses IS NOT NULL")
        for table in target.column(tables):
            target.run(f"CREATE TABLE pg_temp.{table} (LIKE pgsub.{table} INCLUDING DEFAULTS INCLUDING INDEXES)")
            target.run(f"INSERT INTO pg_temp.{table} TABLE pgsub.{table}")
        target.run("CREATE VIEW pg_temp.subscription_rel AS TABLE pgsub.subscription_rel")
        for script in _scripts(found):
            target.run(script.replace("UNLOGGED TABLE", "TABLE").replace("pgsub.", "pg_temp."))
        if found in (1, 2):
            format_3.convert_descriptions(target)


def _scripts(found: int) -> list[str]:
    return [(files(__package__) / f"format_{step}.sql").read_text() for step in range(found + 1, VERSION + 1)]


def _stored_version(target: Session) -> int:
    if target not in _vetted:
        if not target.value("SELECT pg_catalog.to_regnamespace('pgsub') IS NOT NULL"):
            return 0
        _require_own(target)
    if not target.value("SELECT pg_catalog.to_regclass('pgsub.format') IS NOT NULL"):
        return 0
    _vetted.add(target)
    found = int(target.value("SELECT version FROM pgsub.format"))
    if found > VERSION:
        raise Refused(
            f"the target's pgsub schema has format {found}, and this pgsub knows formats up to {VERSION}",
            hint="Upgrade pgsub.",
        )
    return found


def _require_own(target: Session) -> None:
    """Refuse a schema pgsub that another role owns. Reading from it could run that role's code."""
    for what, owner in own_schemas.owned_by_others(target, "pgsub").items():
        user = target.value("SELECT pg_catalog.quote_ident(current_user)")
        raise Refused(
            f"{what} on the {target.side} belongs to the role {owner}, which could run SQL as {user} through it",
            hint=f"If pgsub has made it as that role, connect as {owner}. Otherwise rename or drop it.",
        )


def install(target: Session) -> None:
    """Create or migrate the schema, inside the caller's transaction."""
    target.run(_LOCK)
    if (found := _stored_version(target)) == VERSION:
        return
    if target.value("SELECT current_setting('is_superuser')::bool"):
        target.set_local(session_replication_role="replica")  # hides the DDL from a user's event triggers
    # CREATE SCHEMA IF NOT EXISTS would need the privilege even where an administrator has made the schema.
    if not target.value("SELECT pg_catalog.to_regnamespace('pgsub') IS NOT NULL"):
        run_ddl(target, "CREATE SCHEMA pgsub")
    if found:  # the state of a reverse subscription lies behind its cutover's fence
        target.run("SELECT set_config('pgsub.pass', reverses, true) FROM pgsub.subscription WHERE reverses IS NOT NULL")
    for script in _scripts(found):
        run_ddl(target, script)
    if found in (1, 2):
        format_3.convert_descriptions(target)
    run_ddl(target, own_schemas.revocation("pgsub"))
    target.run("DELETE FROM pgsub.dumper; DELETE FROM pgsub.format")
    target.run("INSERT INTO pgsub.format VALUES ($1)", VERSION)
    if found:
        dumper.review(target)


def forget(state: State) -> None:
    """Delete a subscription's state, and with the last one the schema, inside the caller's transaction."""
    state.session.run(_LOCK)
    leave_behind(state, state.column("SELECT relid FROM pgsub.rel WHERE subscription = $1"))
    for table in _BY_SUBSCRIPTION:
        state.run(f"DELETE FROM pgsub.{table} WHERE subscription = $1")
    state.run("DELETE FROM pgsub.subscription WHERE name = $1")
    if state.session.value("SELECT count(*) FROM pgsub.subscription"):
        return
    # Never with CASCADE. If a user has built on these objects, they stay, empty.
    run_ddl(
        state.session,
        f"""DO $$ BEGIN
                DROP VIEW pgsub.subscription_rel;
                DROP TABLE {", ".join(f"pgsub.{table}" for table in (*_OTHERS, *_BY_SUBSCRIPTION))};
                DROP SCHEMA pgsub;
            EXCEPTION WHEN dependent_objects_still_exist OR insufficient_privilege THEN NULL;
            END $$""",
    )


def replace(state: State, successor: str) -> None:
    """Give a subscription's name to another, inside the caller's transaction. What it knows of objects is kept."""
    state.session.run(_LOCK)
    keys = {
        table: "subscription" for table in _BY_SUBSCRIPTION if table not in ("object", "spelling", "role", "skipped")
    }
    for table, key in (keys | {"subscription": "name"}).items():
        state.run(f"DELETE FROM pgsub.{table} WHERE {key} = $1")
        state.run(f"UPDATE pgsub.{table} SET {key} = $1 WHERE {key} = $2", successor)


def leave_behind(state: State, relids: list[int]) -> None:
    """Record that these tables keep their rows, so that no later copy doubles them. Call it before deleting them."""
    state.run(
        """INSERT INTO pgsub.left_behind
           SELECT source_system, source_database, table_name, c.oid
           FROM pgsub.rel JOIN pgsub.subscription ON name = subscription
           JOIN pg_catalog.pg_namespace n ON nspname = target_schema
           JOIN pg_catalog.pg_class c ON relnamespace = n.oid AND relname = target_table
           WHERE name = $1 AND relid = ANY ($2::oid[]) AND (state NOT IN ('i', 'd') OR replace)
           ON CONFLICT DO NOTHING""",
        relids,
    )
