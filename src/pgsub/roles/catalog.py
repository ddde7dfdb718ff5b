"""Reads a server's roles, in a form that means the same on every version."""

import hashlib
import json
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from pgsub.db import Session


class Membership(NamedTuple):
    admin: bool
    inherit: bool
    set: bool


@dataclass(frozen=True)
class Role:
    oid: int
    name: str
    attributes: dict[str, bool] = field(default_factory=dict)  # by their keywords
    connections: int = -1
    valid_until: str | None = None
    comment: str | None = None
    settings: dict[str, str] = field(default_factory=dict, repr=False)
    groups: dict[str, Membership] = field(default_factory=dict)
    parameters: list[tuple[str, str]] = field(default_factory=list)  # its privileges on settings, since 15
    password: str | None = field(default=None, repr=False)
    version: int | None = None  # The xmin of its row. None says that the password cannot be read.

    @property
    def digest(self) -> str:
        """This changes with the role. It is stored, so the row's version stands in for the password."""
        return hashlib.sha256(json.dumps(vars(replace(self, password=None)), sort_keys=True).encode()).hexdigest()[:32]


_ROLES = """
    SELECT r.oid, rolname AS name,
        json_build_object('SUPERUSER', rolsuper, 'INHERIT', rolinherit, 'CREATEROLE', rolcreaterole,
                          'CREATEDB', rolcreatedb, 'LOGIN', rolcanlogin, 'REPLICATION', rolreplication,
                          'BYPASSRLS', rolbypassrls)::text AS attributes,
        rolconnlimit AS connections, nullif(rolvaliduntil, 'infinity')::text AS valid_until,
        shobj_description(r.oid, 'pg_authid') AS comment,
        (SELECT setconfig FROM pg_db_role_setting WHERE (setrole, setdatabase) = (r.oid, 0)) AS settings, {secret}
    FROM {catalog} r WHERE rolname !~ '^pg_'"""
_MEMBERSHIPS = """
    SELECT member, pg_get_userbyid(roleid) AS name, bool_or(admin_option) AS admin,
           bool_or(coalesce((to_jsonb(m) ->> 'inherit_option')::bool, rolinherit)) AS inherit,
           bool_or(coalesce((to_jsonb(m) ->> 'set_option')::bool, true)) AS set
    FROM pg_auth_members m JOIN pg_roles r ON r.oid = member GROUP BY 1, 2"""
_PARAMETERS = "SELECT DISTINCT grantee, privilege_type, parname FROM pg_parameter_acl, aclexplode(paracl) ORDER BY 3, 2"


def read(session: Session) -> dict[str, Role]:
    """All roles but the predefined ones, by name."""
    if session.value("SELECT has_table_privilege('pg_authid', 'SELECT')"):
        query = _ROLES.format(catalog="pg_authid", secret="rolpassword AS password, r.xmin::text::int8 AS version")
    else:
        query = _ROLES.format(catalog="pg_roles", secret="NULL AS password, NULL AS version")
    roles = {
        row.oid: Role(
            **row._asdict()
            | {"attributes": json.loads(row.attributes)}
            | {"settings": dict(each.split("=", 1) for each in row.settings or ())}
        )
        for row in session.rows(query)
    }
    for member, name, *options in session.rows(_MEMBERSHIPS):
        if member in roles:
            roles[member].groups[name] = Membership(*options)
    for grantee, privilege, parameter in session.rows(_PARAMETERS) if session.major >= 15 else ():
        if grantee in roles and not roles[grantee].attributes["SUPERUSER"]:
            roles[grantee].parameters.append((privilege, parameter))
    return {role.name: role for role in roles.values()}
