"""The event triggers that put schema changes into the stream, as descriptions of what each object has become.

Statement text is never replayed: it may be a DO block, or depend on settings.
"""

from contextlib import suppress
from importlib.resources import files

from pgsub.core.errors import DENIED, Error, Refused, tolerating
from pgsub.model import reading
from pgsub.pg import versions
from pgsub.pg.sessions import Session
from pgsub.pg.versions import since
from pgsub.source import own_schemas
from pgsub.source.event_triggers import run_ddl


def object_name(name: str) -> str:
    """Of the schema and the publication. It goes by the subscription's name, so that it can be made beforehand."""
    return f"pgsub_ddl_{name}"


def script(name: str, major: int) -> str:
    template = (files(__package__) / "ddl_triggers.sql").read_text()
    return template.format(name=object_name(name), function=_function(name, major), privileges=_privileges(name))


def _function(name: str, major: int) -> str:
    template = (files(__package__) / "ddl_trigger_function.sql").read_text()
    function = template.format(
        name=object_name(name),
        descriptions=reading.query("text", oids="touched", in_trigger=True),
        utc=since(13, "UTC", "GMT"),  # as in pg/sessions.py
        no_jit=since(11, "SET jit = off"),
        generic_plans=since(12, "SET plan_cache_mode = force_generic_plan"),
    )
    return versions.filled(function, major)


def _privileges(name: str) -> str:
    """A forged description would run as DDL. The table is always empty, so the database's owner may dump it."""
    schema = object_name(name)
    return f"""{own_schemas.revocation(schema)}
DO $grant$ DECLARE owner regrole := (SELECT datdba FROM pg_database WHERE datname = current_database()); BEGIN
    EXECUTE 'GRANT USAGE ON SCHEMA {schema} TO ' || owner::text;
    EXECUTE 'GRANT SELECT ON {schema}.changes, {schema}.changes_id_seq TO ' || owner::text;
END $grant$;"""


def _owned_by_others(source: Session, name: str) -> dict[str, str]:
    """What has the recorder's name and is not pgsub's, with its owner. Only an administrator owns an event trigger."""
    found = own_schemas.owned_by_others(source, object_name(name))
    if owner := source.value(
        """SELECT pubowner::regrole::text FROM pg_publication WHERE pubname = $1
           AND NOT (pg_has_role(pubowner, current_user, 'MEMBER') OR pg_has_role(pubowner, session_user, 'MEMBER'))""",
        object_name(name),
    ):
        found[f"the publication {object_name(name)}"] = owner
    administrators = source.column("SELECT evtowner::regrole::text FROM pg_event_trigger") if found else []
    return {what: owner for what, owner in found.items() if owner not in administrators}


def _require_own(source: Session, name: str) -> None:
    for what, owner in _owned_by_others(source, name).items():
        raise Refused(
            f"{what} on the source belongs to the role {owner}, which could have pgsub run any SQL on the target",
            hint="Rename or drop it, or use another --name.",
        )


def removal(name: str) -> str:
    return f"DROP PUBLICATION IF EXISTS {object_name(name)}; DROP SCHEMA IF EXISTS {object_name(name)} CASCADE;"


def table(source: Session, name: str) -> int | None:
    """The relid under which descriptions arrive."""
    _require_own(source, name)
    relid: int | None = source.value(
        "SELECT prrelid FROM pg_publication_rel JOIN pg_publication p ON p.oid = prpubid WHERE pubname = $1",
        object_name(name),
    )
    return relid


def are_enabled(source: Session, name: str) -> bool:
    triggers = [f"{object_name(name)}_{event}" for event in ("end", "drop", "rewrite")]
    query = "SELECT count(*) = 3 FROM pg_event_trigger WHERE evtname = ANY ($1) AND evtenabled = 'A'"
    return bool(source.value(query, triggers))


def can_install(source: Session, name: str) -> bool:
    """A managed service gives the privilege to a role that is no superuser, so only trying tells."""
    if table(source, name) or source.value("SELECT current_setting('is_superuser')::bool AND NOT pg_is_in_recovery()"):
        return True
    with suppress(Error), source.atomic(keep=False):
        run_ddl(source, script(name, source.major))
        return True
    return False


def install(source: Session, name: str) -> None:
    if not table(source, name):
        run_ddl(source, script(name, source.major))


def newer_function(source: Session, name: str) -> str | None:
    """The SQL that replaces an older function. What that one sends is understood too."""
    function = _function(name, source.major)
    query = "SELECT strpos($2, prosrc) = 0 FROM pg_event_trigger JOIN pg_proc p ON p.oid = evtfoid WHERE evtname = $1"
    return function if source.value(query, f"{object_name(name)}_end", function) else None


def update(source: Session, name: str) -> None:
    """Replace an older function, where the role may."""
    query = "SELECT pg_has_role(evtowner, 'USAGE') AND NOT pg_is_in_recovery() FROM pg_event_trigger WHERE evtname = $1"
    if source.value(query, f"{object_name(name)}_end") and (function := newer_function(source, name)):
        run_ddl(source, function)


def secure(source: Session, name: str) -> None:
    """Set the privileges of an installed recorder, where the role may and they are not as `script` leaves them."""
    if table(source, name) and source.value(
        """SELECT bool_or(pg_has_role(relowner, 'USAGE') AND NOT pg_is_in_recovery() AND (
                   NOT has_schema_privilege(datdba, n.oid, 'USAGE') OR NOT has_table_privilege(datdba, c.oid, 'SELECT')
                   OR EXISTS (SELECT FROM aclexplode(nspacl || relacl) WHERE grantee NOT IN (relowner, nspowner)
                              AND (grantee <> datdba OR privilege_type NOT IN ('SELECT', 'USAGE')))))
           FROM pg_database, pg_namespace n JOIN pg_class c ON relnamespace = n.oid AND relkind IN ('r', 'S')
           WHERE datname = current_database() AND nspname = $1""",
        object_name(name),
    ):
        run_ddl(source, _privileges(name))


def remove(source: Session, name: str) -> bool:
    """Returns False if the role may not. They stay for a subscription of the same name on another target."""
    others = "SELECT true FROM pg_replication_slots WHERE slot_name ~ $1 AND database = current_database()"
    if _owned_by_others(source, name) or not table(source, name):
        return True
    with tolerating(DENIED):
        if not source.value(others, f"^pgsub_{name}_[0-9a-f]{{8}}$"):
            run_ddl(source, removal(name))
        return True
    return False
