"""The statements that make a role of the target like the source's. Nothing here does any I/O."""

from collections.abc import Collection, Iterator
from typing import NamedTuple

from psycopg import sql

from pgsub.roles.catalog import Membership, Role
from pgsub.target.settings import assignment

PASSWORD = "password"
# A role that may create roles may still be unable to give these.
PRIVILEGED = ("SUPERUSER", "REPLICATION", "BYPASSRLS")


class Change(NamedTuple):
    what: str  # for a message, which must not show the statement
    statement: sql.Composable
    is_optional: bool = False  # If it fails, the role has less access than on the source, and can still be used.


def as_created(name: str) -> Role:
    """What a bare CREATE ROLE gives."""
    return Role(0, name, {"INHERIT": True}, version=0)


def of_properties(wanted: Role, present: Role, target_major: int) -> Iterator[Change]:
    """Everything but memberships. What takes access away comes first, in case a later statement fails."""
    role = sql.Identifier(wanted.name)

    def alter(clause: str, *values: object) -> sql.Composable:
        return sql.SQL("ALTER ROLE {} " + clause).format(role, *values)

    if wanted.valid_until != present.valid_until:
        yield Change("expiry", alter("VALID UNTIL {}", wanted.valid_until or "infinity"))
    if wanted.connections != present.connections:
        yield Change("connection limit", alter(f"CONNECTION LIMIT {wanted.connections:d}"))
    if wanted.version is not None and (present.version is None or wanted.password != present.password):
        yield Change(PASSWORD, alter("PASSWORD {}", wanted.password))
    for keyword, is_set in sorted(wanted.attributes.items(), key=lambda attribute: attribute[1]):
        if is_set != present.attributes.get(keyword, False):
            yield Change(keyword, alter(keyword if is_set else f"NO{keyword}"), is_set and keyword in PRIVILEGED)
    for name in wanted.settings | present.settings:  # in the source's order
        if wanted.settings.get(name) != present.settings.get(name):
            yield Change(f"setting {name}", alter("{}", assignment(name, wanted.settings.get(name))))
    if wanted.comment != present.comment:
        yield Change("comment", sql.SQL("COMMENT ON ROLE {} IS {}").format(role, wanted.comment), is_optional=True)
    for privilege, name in sorted(set(wanted.parameters) ^ set(present.parameters)) if target_major >= 15 else ():
        grants = (privilege, name) in wanted.parameters
        template = (
            f"GRANT {privilege} ON PARAMETER {{}} TO {{}}"
            if grants
            else f"REVOKE {privilege} ON PARAMETER {{}} FROM {{}}"
        )
        yield Change(f"privilege on {name}", sql.SQL(template).format(sql.Identifier(*name.split(".")), role), grants)


def of_memberships(wanted: Role, present: Role, target_major: int, among: Collection[str] | None) -> Iterator[Change]:
    """With `among`, only the memberships in those groups."""
    role = sql.Identifier(wanted.name)
    for name in sorted(wanted.groups.keys() | present.groups.keys()):
        new = wanted.groups.get(name)
        old = present.groups.get(name)
        if _is_same(new, old, target_major) or (among is not None and name not in among):
            continue
        group = sql.Identifier(name)
        what = f"membership in {name}"
        if old:
            yield Change(what, sql.SQL("REVOKE {} FROM {}").format(group, role))
        if new:
            options = "WITH ADMIN OPTION" if new.admin else ""
            if target_major >= 16:
                options = f"WITH ADMIN {new.admin}, INHERIT {new.inherit}, SET {new.set}"
            yield Change(what, sql.SQL("GRANT {} TO {} " + options).format(group, role))


def _is_same(new: Membership | None, old: Membership | None, target_major: int) -> bool:
    if new and old and target_major < 16:
        return new.admin == old.admin
    return new == old
