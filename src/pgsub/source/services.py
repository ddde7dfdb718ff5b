"""Recognizes managed services, which have no superuser and no ALTER SYSTEM, so that hints name their own way."""

import re
from dataclasses import dataclass, replace

from pgsub.core.findings import Finding
from pgsub.pg.sessions import Session


@dataclass(frozen=True)
class Service:
    name: str
    settings: str  # This says where a setting is changed.
    decoding: str  # This says how to make wal_level logical.
    replication: str  # This SQL lets the role {} replicate.
    fixed: tuple[str, ...] = ()  # The service lets nobody change these settings.


_RDS_DECODING = "Set rds.logical_replication to 1 in its {}, and reboot."
_GROUP = "DB parameter group"
_CLUSTER_GROUP = "DB cluster parameter group"
_BY_ATTRIBUTE = "ALTER ROLE {} REPLICATION;"
_AURORA = Service(
    "Aurora", f"its {_CLUSTER_GROUP}", _RDS_DECODING.format(_CLUSTER_GROUP), "GRANT rds_replication TO {};"
)
# Each service is recognized by a role that only it has.
_SERVICES = {
    "rds_superuser": Service("RDS", f"its {_GROUP}", _RDS_DECODING.format(_GROUP), "GRANT rds_replication TO {};"),
    "cloudsqlsuperuser": Service(
        "Cloud SQL", "the instance's database flags", "Set the flag cloudsql.logical_decoding to on.", _BY_ATTRIBUTE
    ),
    "azure_pg_admin": Service(
        "Azure",
        "the server parameters",
        "Set the server parameter wal_level to logical, and restart.",
        _BY_ATTRIBUTE,
        ("max_slot_wal_keep_size",),
    ),
    "supabase_admin": Service(
        "Supabase",
        "supabase postgres-config update",
        "Ask its support, since logical is the default there.",
        _BY_ATTRIBUTE,
    ),
    "neon_superuser": Service(
        "Neon",
        "a request to its support",
        "Enable logical replication in the project's settings.",
        "-- Create the role {} through Neon's console, CLI or API instead, which lets it replicate.",
    ),
}
_OWN_ROLES = {
    "rds_superuser": r"rds(_\w+|\w*admin|topmgr|writeforwarduser)",
    "cloudsqlsuperuser": r"cloudsql\w+",
    "alloydbsuperuser": r"alloydb\w+",
    "azure_pg_admin": r"azure(su|_pg_admin|_superuser)|replication",
    "supabase_admin": r"supabase_\w+|pgbouncer|dashboard_user",
    "neon_superuser": r"neon_(superuser|service)|cloud_admin",
}


def of(session: Session) -> Service | None:
    """Return the service, if any. A superuser is on none, even if the server has roles from a dump of one."""
    query = """SELECT rolname, to_regproc('aurora_version') IS NOT NULL AS is_aurora FROM pg_roles
               WHERE rolname = ANY ($1) AND NOT current_setting('is_superuser')::bool ORDER BY 1"""
    for role, is_aurora in session.rows(query, list(_SERVICES)):
        return _AURORA if is_aurora else _SERVICES[role]
    return None


def own_roles(session: Session) -> set[str]:
    """The roles that belong to the service, and not to its customer."""
    names = session.column("SELECT rolname FROM pg_roles WHERE rolname <> session_user")
    patterns = [pattern for role, pattern in _OWN_ROLES.items() if role in names]
    return {name for name in names if any(re.fullmatch(pattern, name) for pattern in patterns)}


def setting(session: Session, finding: Finding, name: str, value: str, *, restarts: bool = False) -> Finding:
    """Add to a finding the fix that changes a setting of the server. `value` must be quoted for SQL already."""
    if service := of(session):
        way = service.decoding if name == "wal_level" else f"Set {name} to {value} through {service.settings}."
        if name in service.fixed:
            return replace(finding, hint=f"{service.name} does not let you set {name}.")
        return replace(finding, hint=f"On {service.name}: {way} {finding.hint}".strip())
    statement = f"ALTER SYSTEM SET {name} = {value};" + ("" if restarts else " SELECT pg_reload_conf();")
    hint = f"Then restart that server. {finding.hint}".strip() if restarts else finding.hint
    return replace(finding, hint=hint, side=session.side, sql=statement)


def replication_grant(session: Session, role: str) -> str:
    service = of(session)
    return (service.replication if service else _BY_ATTRIBUTE).format(role)
