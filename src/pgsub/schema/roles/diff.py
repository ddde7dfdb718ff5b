"""The statements that make a role of the target like the source's. Nothing here does any I/O."""

from collections.abc import Iterator
from typing import NamedTuple

from psycopg import sql

from pgsub.core.codes import Code
from pgsub.schema.roles.catalog import Role
from pgsub.target.settings import alteration

PASSWORD = "password"
# A role that may create roles may still be unable to give these.
PRIVILEGED = ("SUPERUSER", "REPLICATION", "BYPASSRLS")


class RoleChange(NamedTuple):
    what: str  # for a message, which must not show the statement
    statement: sql.Composable
    is_optional: bool = False  # If it fails, the role has less access than on the source, and can still be used.
    code: Code = Code.ROLE


def as_created(name: str) -> Role:
    """What a bare CREATE ROLE gives."""
    return Role(0, name, {"INHERIT": True}, version=0)


def of_properties(wanted: Role, present: Role, target_major: int) -> Iterator[RoleChange]:
    """Everything but memberships. What takes access away comes first, in case a later statement fails."""
    role = sql.Identifier(wanted.name)

    def alter(clause: str, *values: object) -> sql.Composable:
        return sql.SQL("ALTER ROLE {} " + clause).format(role, *values)

    if wanted.valid_until != present.valid_until:
        yield RoleChange("expiry", alter("VALID UNTIL {}", wanted.valid_until or "infinity"))
    if wanted.connections != present.connections:
        yield RoleChange("connection limit", alter(f"CONNECTION LIMIT {wanted.connections:d}"))
    if wanted.version is not None and (present.version is None or wanted.password != present.password):
        yield RoleChange(PASSWORD, alter("PASSWORD {}", wanted.password), code=Code.PASSWORD)
    for keyword, is_set in sorted(wanted.attributes.items(), key=lambda attribute: attribute[1]):
        if is_set != present.attributes.get(keyword, False):
            yield RoleChange(keyword, alter(keyword if is_set else f"NO{keyword}"), is_set and keyword in PRIVILEGED)
    for name in wanted.settings | present.settings:  # in the source's order
        if wanted.settings.get(name) != present.settings.get(name):
            yield RoleChange(
                f"setting {name}", alteration(sql.SQL("ROLE {}").format(role), name, wanted.settings.get(name))
            )
    if wanted.comment != present.comment:
        yield RoleChange("comment", sql.SQL("COMMENT ON ROLE {} IS {}").format(role, wanted.comment), is_optional=True)
    for privilege, name in sorted(set(wanted.parameters) ^ set(present.parameters)) if target_major >= 15 else ():
        grants = (privilege, name) in wanted.parameters
        template = (
            f"GRANT {privilege} ON PARAMETER {{}} TO {{}}"
            if grants
            else f"REVOKE {privilege} ON PARAMETER {{}} FROM {{}}"
        )
        yield RoleChange(
            f"privilege on {name}", sql.SQL(template).format(sql.Identifier(*name.split(".")), role), grants
        )


def are_other_passwords(one: str | None, other: str | None) -> bool:
    """Whether two hashes are known to be of different passwords. With another salt or method, nothing tells."""
    if not (one and other):
        return one != other
    return one != other and one.rpartition("$")[0] == other.rpartition("$")[0]
