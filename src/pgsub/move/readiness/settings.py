"""The settings and the locale that pgsub cannot carry. schema/archive/defaults.py has those that it does."""

from collections.abc import Iterator

from psycopg import sql

from pgsub.core.codes import Code
from pgsub.core.findings import Finding, blocker, some, warning
from pgsub.pg.sessions import Session
from pgsub.schema.archive import defaults
from pgsub.schema.archive.defaults import ANSWERS, Defaults
from pgsub.source import databases, fence, read_only
from pgsub.state.store import Subscription

_LOCALE = """
    SELECT datcollate, datctype, coalesce(facts ->> 'datlocale', facts ->> 'daticulocale') AS locale,
           facts ->> 'daticurules' AS rules
    FROM pg_database d, to_jsonb(d) facts WHERE datname = current_database()"""
# Less of these may make the application slower, or turn it away under load.
_CAPACITY = (
    *("max_connections", "max_prepared_transactions", "max_locks_per_transaction", "max_pred_locks_per_transaction"),
    *("shared_buffers", "work_mem", "maintenance_work_mem", "temp_buffers", "max_wal_size", "max_stack_depth"),
    *("max_worker_processes", "max_parallel_workers", "max_parallel_workers_per_gather", "autovacuum_max_workers"),
)
_BEHAVIOUR = (
    *("statement_timeout", "lock_timeout", "idle_in_transaction_session_timeout", "idle_session_timeout"),
    *("transaction_timeout", "deadlock_timeout", "synchronous_commit", "autovacuum", "track_commit_timestamp"),
    *("shared_preload_libraries", "session_preload_libraries", "local_preload_libraries", "ssl", "lc_messages"),
)
_TUNED = """
    SELECT name, reset_val AS value, reset_val = boot_val AS is_built_in, concat(' ', unit) AS unit FROM pg_settings
    WHERE name = ANY ($1) OR category ~ '^Query Tuning' OR (strpos(name, '.') > 0 AND name !~* 'pass|key|secret|conn'
                                                           AND context = 'user')"""
_SILENCED_ROLE = """SELECT session_user::text FROM pg_settings
                    WHERE name = 'session_replication_role' AND reset_val = 'replica'"""
_HAS_CLIENTS = """SELECT true FROM pg_stat_activity
                  WHERE usename = $1 AND datname = current_database() AND application_name !~ '^pgsub '"""


def locale(source: Session, target: Session) -> Iterator[Finding]:
    here, there = (_locale(side) for side in (source, target))
    if [_plain(value) for value in here.values()] == [_plain(value) for value in there.values()]:
        return
    have, get = (", ".join(f"{name} {value}" for name, value in each.items() if value) for each in (here, there))
    creation = databases.creation(source, target, source.conn.info.dbname, target.conn.info.dbname).as_string()
    yield blocker(
        Code.LOCALE,
        f"the source's locale is {have}, and the target's is {get}. So text would sort differently, or lower(), "
        "upper() and ILIKE would find other rows",
        f"No database can change its locale. Create the target anew: {creation};",
    )


def _locale(session: Session) -> dict[str, str | None]:
    """With a provider other than libc, that decides the order, and LC_COLLATE says nothing."""
    (row,) = session.rows(_LOCALE)
    return {"collation": row.locale or row.datcollate, "LC_CTYPE": row.datctype, "rules": row.rules}


def _plain(name: str | None) -> str:
    """glibc takes en_US.UTF-8 and en_US.utf8 for one name."""
    language, _, encoding = (name or "").replace("POSIX", "C").partition(".")
    return f"{language}.{encoding.lower().replace('-', '')}"


def of_sessions(
    source: Session, target: Session, subscription: Subscription, *, are_carried: bool
) -> Iterator[Finding]:
    here, there = Defaults(source), Defaults(target)
    database = target.conn.info.dbname
    for side, names in (("source", here.unseen()), ("target", there.unseen())):
        if names := [name for name in names if name in ("TimeZone", "DateStyle", "search_path")]:
            message = f"pgsub's own role or connection sets {some(names)}, so the {side}'s value cannot be compared"
            yield warning(Code.SETTING, message, "Compare it yourself, or connect without that setting.")
    if read_only.is_set(source) and not (
        read_only.is_set(target) or fence.is_permanent(source, subscription.source_fence)
    ):
        yield blocker(
            Code.READ_ONLY,
            "default_transaction_read_only is on in the source, and the target would take writes",
            "If it is on only for the move, accept this instead.",
            target=f"ALTER DATABASE {sql.Identifier(database).as_string()} SET default_transaction_read_only = on;",
        )
    roles = target.column("SELECT rolname FROM pg_roles")
    wanted = defaults.wanted(here, there, roles, ())
    if are_carried:
        coming = (each for each in wanted.keys() - here.in_database.keys() if not each.role)
        if names := sorted(each.name for each in coming):
            message = f"these settings of the source's server become settings of the target's database: {some(names)}"
            yield warning(Code.AT_CUTOVER, message)
        return
    for setting, value in wanted.items():
        if setting.role in ("", *roles) and not defaults.is_same(setting, here, there):
            step = setting.step(database, value)
            level = blocker if setting.name in ANSWERS else warning
            hint = "Its value is in the source's pg_db_role_setting." if step.secret else ""
            message = f"{setting.title} stays behind, since only a part of the database moves"
            yield level(Code.SETTING, message, hint, target=step.shown)


def silenced_clients(source: Session, target: Session) -> Iterator[Finding]:
    """Before version 15, pgsub's role gets replica mode by a setting. The application may log in as that role too."""
    for side in (source, target):
        if (role := side.value(_SILENCED_ROLE)) and source.value(_HAS_CLIENTS, role):
            yield warning(
                Code.SETTING,
                f"other programs than pgsub connect as {role}, whose sessions on the {side.side} begin with "
                "session_replication_role = replica, and so write without triggers and foreign keys",
                "Keep that setting for a role that only pgsub uses.",
            )


def tuning(source: Session, target: Session) -> Iterator[Finding]:
    """List the settings that make a server slower or smaller. Where both have their versions' defaults, those stand."""
    here, there = ({row.name: row for row in side.rows(_TUNED, [*_CAPACITY, *_BEHAVIOUR])} for side in (source, target))
    differing = []
    for name in sorted(here.keys() & there.keys()):
        old, new = here[name], there[name]
        is_enough = name in _CAPACITY and int(new.value) >= int(old.value)
        if old.value != new.value and not (is_enough or (old.is_built_in and new.is_built_in)):
            differing.append(f"{name} {old.value or 'none'} -> {new.value or 'none'}{old.unit.rstrip()}")
    if differing:
        message = f"the target's server has other settings of capacity and planning: {some(differing, 40)}"
        yield warning(Code.TUNING, message, "pgsub leaves them to you.")
    query = "SELECT current_setting('max_prepared_transactions') <> '0'"
    if source.value(query) and not target.value(query) and source.value("SELECT true FROM pg_prepared_xacts LIMIT 1"):
        yield blocker(
            Code.SETTING,
            "the source has prepared transactions, and max_prepared_transactions on the target is 0",
            "Raise it there, and restart that server.",
        )
