"""The statements that give the target's roles the source's memberships. Nothing here does any I/O.

Since 16 a membership has a row for each grantor, and a role revokes only its own. So a grant is repeated in its
grantor's name where that can be done, once the grantor has its ADMIN OPTION.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

from psycopg import sql

from pgsub.core.codes import Code
from pgsub.schema.roles.catalog import Membership, Role, groups_of, together
from pgsub.schema.roles.diff import RoleChange

_ONLY_ADMIN = Membership(admin=True, inherit=False, set=False)


def with_former_createrole(wanted: dict[str, Role], own: Collection[str]) -> dict[str, Role]:
    """Before 16, CREATEROLE let a role manage all others. Since then that takes the ADMIN OPTION on each.

    Memberships must form no circle, so such roles and their members do not manage each other.
    """
    ordinary = {name for name in own if name in wanted and not wanted[name].attributes.get("SUPERUSER")}
    managers = {name for name in ordinary if wanted[name].attributes.get("CREATEROLE")}
    managed = [name for name in ordinary if managers.isdisjoint(groups_of(name, wanted))] if managers else []

    def managing(role: Role) -> Role:
        grants = role.grants | {name: {**role.grants.get(name, {}), "": _ONLY_ADMIN} for name in managed}
        return replace(role, grants=grants, groups={name: together(each.values()) for name, each in grants.items()})

    return wanted | {name: managing(wanted[name]) for name in managers}


@dataclass(frozen=True)
class Planner:
    wanted: dict[str, Role]
    present: dict[str, Role]
    major: int  # the target's
    own: Collection[str] = ()  # the roles that follow the source's
    actable: Collection[str] = ()  # the roles in whose name pgsub may grant
    plain_grantors: Collection[str] = ()  # whose name the target puts on a grant that names none

    def changes(self, name: str, among: Collection[str]) -> Iterator[tuple[int, RoleChange]]:
        """For the role's memberships in these groups. Each comes with a rank, by which it must be run."""
        for group in sorted(among):
            steps = self._since_16(name, group) if self.major >= 16 else self._before_16(name, group)
            for rank, text, *values in steps:
                statement = sql.SQL(text).format(*map(sql.Identifier, (group, name, *values)))
                yield rank, RoleChange(f"membership in {group}", statement, code=Code.MEMBERSHIP)

    def _before_16(self, name: str, group: str) -> Iterator[tuple[int, str]]:
        new, old = (side[name].groups.get(group) for side in (self.wanted, self.present))
        new = new if new and new.gives_access else None  # which it would give there
        if (new and new.admin) == (old and old.admin):
            return
        if old:
            yield -1, "REVOKE {} FROM {}"
        if new:
            yield 0, "GRANT {} TO {}" + " WITH ADMIN OPTION" * new.admin

    def _since_16(self, name: str, group: str) -> Iterator[tuple[int, str, str]]:
        old = self.present[name].grants.get(group, {})
        plain = next((grantor for grantor in old if grantor in self.plain_grantors), "")
        new: dict[str, list[Membership]] = {}
        for grantor, options in self.wanted[name].grants.get(group, {}).items():
            new.setdefault(grantor if self._rank(group, grantor) else plain, []).append(options)
        for grantor in old.keys() - new.keys():
            yield -1, "REVOKE {} FROM {} GRANTED BY {} CASCADE", grantor
        for grantor, merged in new.items():
            if (options := together(merged)) != old.get(grantor):
                text = f"GRANT {{}} TO {{}} WITH ADMIN {options.admin}, INHERIT {options.inherit}, SET {options.set}"
                yield self._rank(group, grantor), text + " GRANTED BY {}" * bool(grantor), grantor or name

    def _rank(self, group: str, grantor: str, seen: Collection[str] = ()) -> int:
        """How many grants of the ADMIN OPTION must come before one of this grantor's. Zero if it cannot be named."""
        if grantor in seen or grantor not in self.actable or grantor in self.plain_grantors:
            return 0
        there = self.present[grantor].groups.get(group) if grantor in self.present else None
        if grantor not in self.wanted or not (grantor in self.own or group in self.own or (there and there.admin)):
            return 0
        grants = self.wanted[grantor].grants.get(group, {})
        above = [self._rank(group, each, [*seen, grantor]) for each, options in grants.items() if options.admin]
        return 1 + min(above) if above else 0
