"""Reads a server's roles, in a form that means the same on every version."""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from pgsub.core.graphs import closure
from pgsub.pg.sessions import Session
from pgsub.source import databases, services


class Membership(NamedTuple):
    admin: bool
    inherit: bool
    set: bool

    @property
    def gives_access(self) -> bool:
        return self.inherit or self.set


def together(memberships: Iterable[Membership]) -> Membership:
    return Membership(*map(any, zip(*memberships, strict=True)))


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
    grants: dict[str, dict[str, Membership]] = field(default_factory=dict)  # the same, by group and then by grantor
    parameters: list[tuple[str, str]] = field(default_factory=list)  # its privileges on settings, since 15
    password: str | None = field(default=None, repr=False)
    version: int | None = None  # The xmin of its row. None says that the password cannot be read.

    @property
    def digest(self) -> str:
        """This changes with the role. It is stored, so the row's version stands in for the password."""
        facts = vars(replace(self, password=None))
        if all(len(by_grantor) == 1 for by_grantor in self.grants.values()):  # as an earlier format has stored it
            del facts["grants"]
        return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:32]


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
    SELECT member, pg_get_userbyid(roleid) AS name, pg_get_userbyid(grantor) AS grantor, admin_option AS admin,
           coalesce((to_jsonb(m) ->> 'inherit_option')::bool, rolinherit) AS inherit,
           coalesce((to_jsonb(m) ->> 'set_option')::bool, true) AS set
    FROM pg_auth_members m JOIN pg_roles r ON r.oid = member"""
_IN_SCHEMAS = """SELECT DISTINCT pg_get_userbyid(refobjid) FROM pg_shdepend
                 WHERE refclassid = 'pg_authid'::regclass
                   AND dbid IN (SELECT oid FROM pg_database WHERE datname = ANY ($1))"""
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
    for member, name, grantor, *options in session.rows(_MEMBERSHIPS):
        if role := roles.get(member):
            role.grants.setdefault(name, {})[grantor] = Membership(*options)
            role.groups[name] = together(role.grants[name].values())
    for grantee, privilege, parameter in session.rows(_PARAMETERS) if session.major >= 15 else ():
        if grantee in roles and not roles[grantee].attributes["SUPERUSER"]:
            roles[grantee].parameters.append((privilege, parameter))
    return {role.name: role for role in roles.values()}


def movable(source: Session) -> dict[str, Role]:
    """The same without a provider's own roles. One that a schema names is left, as a name with no rights."""
    roles = read(source)
    if not (providers := services.own_roles(source)):
        return roles
    named = providers.intersection(source.column(_IN_SCHEMAS, databases.movable(source)))
    bare = {name: Role(roles[name].oid, name, {"INHERIT": True}) for name in named}
    return {name: role for name, role in roles.items() if name not in providers} | bare


def groups_of(name: str, roles: dict[str, Role]) -> set[str]:
    """The role itself, and all that it is a member of, directly or not."""
    return closure([name], lambda each: roles[each].groups if each in roles else ())
