"""Judges whether the application's roles can log in on the target, and may do there what they may on the source."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

from psycopg import sql

from pgsub.core.codes import Code
from pgsub.core.findings import Finding, blocker, some, warning
from pgsub.move.readiness.host_rules import Admission, HostRules
from pgsub.schema.roles.catalog import Role, groups_of
from pgsub.schema.roles.diff import are_other_passwords

_DECIDING = ("LOGIN", "SUPERUSER", "BYPASSRLS")
_WIDENING = ("CREATEROLE", "CREATEDB", "REPLICATION")
_BY_PASSWORD = {"md5", "scram-sha-256", "password"}


@dataclass(frozen=True)
class Judge:
    wanted: dict[str, Role]  # the source's roles
    present: dict[str, Role]  # the target's
    users: Collection[str]  # those that own something that moves, are granted it or are connected, and their members
    made: Collection[str]  # those that pgsub has created
    exempt: Collection[str]  # pgsub's own, which have been given rights for the move, and the first superusers

    def _pairs(self, names: Collection[str]) -> Iterator[tuple[Role, Role]]:
        for name in sorted((self.wanted.keys() & self.present.keys() & set(names)).difference(self.exempt)):
            yield self.wanted[name], self.present[name]

    def attributes(self) -> Iterator[Finding]:
        for here, there in self._pairs(self.users):
            differing = [word for word in _DECIDING if here.attributes.get(word) != there.attributes.get(word)]
            if words := " ".join(word if here.attributes.get(word) else f"NO{word}" for word in differing):
                message = f"the role {here.name} is {words} on the source, and not on the target"
                yield blocker(Code.ROLE, message, target=_alter(here, words))
            if here.attributes.get("LOGIN") and here.valid_until != there.valid_until:
                message = f"the password of the role {here.name} expires at another time on the target"
                yield blocker(Code.ROLE, message, target=_alter(here, "VALID UNTIL {}", here.valid_until or "infinity"))
            yield from _more_rights(here, there)
            yield from _more_limits(here, there)

    def memberships(self, major: int) -> Iterator[Finding]:
        """Those in the groups that have access to what moves. A role of the target alone is the target's affair."""
        for here, there in self._pairs(self.wanted):
            for group in sorted(here.groups.keys() | there.groups.keys()):
                if not (group in self.users or (group.startswith("pg_") and here.name in self.users)):
                    continue
                old, new = (
                    each if each and each.gives_access else None
                    for each in (here.groups.get(group), there.groups.get(group))
                )
                names = sql.Identifier(group), sql.Identifier(here.name)
                if new and not old:
                    revoke = "REVOKE {} FROM {}" + " GRANTED BY {}" * (major >= 16) + ";"
                    fixes = (sql.SQL(revoke).format(*names, sql.Identifier(by)) for by in there.grants[group])
                    message = f"the role {here.name} is a member of {group} on the target, and not on the source"
                    yield blocker(Code.MEMBERSHIP, message, target=sql.SQL(" ").join(fixes).as_string())
                elif old and not (new and (old.inherit == new.inherit) and (old.set == new.set or major < 16)):
                    grant = "GRANT {} TO {}" + f" WITH INHERIT {old.inherit}, SET {old.set}" * (major >= 16) + ";"
                    if new and major < 16:
                        grant = f"ALTER ROLE {{1}} {'' if old.inherit else 'NO'}INHERIT;"
                    state = "has other options in its membership in" if new else "is no member of"
                    message = f"the role {here.name} {state} {group} on the target"
                    yield blocker(Code.MEMBERSHIP, message, target=sql.SQL(grant).format(*names).as_string())

    def logins(
        self, old: HostRules, new: HostRules, databases: dict[str, str], users_of: Mapping[str, Collection[str]]
    ) -> Iterator[Finding]:
        """`databases` has the target's name for each of the source's, and `users_of` the users of each."""
        unseen = []
        for here, there in self._pairs({*self.users, *self.made}):
            if not here.attributes.get("LOGIN"):
                continue
            name = here.name
            used = [[database] for database, users in users_of.items() if name in users]
            for some_databases in used or [list(databases)]:
                before = old.admission(name, groups_of(name, self.wanted), some_databases)
                after = new.admission(name, groups_of(name, self.present), [databases[d] for d in some_databases])
                place = f" to the database {some_databases[0]}" if used and len(databases) > 1 else ""
                yield from self._login(here, there, before, after, place)
            if there.version is None and name not in self.made:
                unseen.append(name)
        if unseen:
            message = f"pgsub cannot see whether these roles have their passwords on the target: {some(unseen)}"
            yield warning(Code.PASSWORD, message, "Log in there as each before the cutover.")

    def _login(
        self, here: Role, there: Role, before: Admission | None, after: Admission | None, place: str
    ) -> Iterator[Finding]:
        name = here.name
        if before and after and name in self.users:
            yield from _easier_login(name, before, after)
        if before and not before.methods:
            return
        if after and not after.methods:
            message = f"no rule of the target's pg_hba.conf lets the role {name} in{place}"
            yield blocker(Code.LOGIN, message, "Add one, and reload the configuration.")
        elif _comes_to_need_a_password(here, there, before, after):
            message = f"the role {name} has no password, and the target's pg_hba.conf asks for one"
            yield blocker(Code.PASSWORD, message, "Give it one, or give the target the source's rule for it.")
        elif not after or after.methods & _BY_PASSWORD:
            yield from self._password(here, there, after.methods if after else None)

    def _password(self, here: Role, there: Role, methods: set[str] | None) -> Iterator[Finding]:
        name = here.name
        how = f"Set it on the target, as with psql's \\password {sql.Identifier(name).as_string()}."
        is_known_here, is_known_there = here.version is not None, there.version is not None
        password = there.password if is_known_there else here.password if name in self.made else None
        if is_known_here and not here.password:
            return
        if is_known_there and not there.password:
            yield blocker(Code.PASSWORD, f"the role {name} has no password on the target", how)
        elif not (is_known_here or is_known_there) and name in self.made:
            message = f"the password of the role {name} cannot be read on the source, so it has not been brought"
            when = "The role is there once pgsub has begun to copy. pgsub cannot see a password, so accept this."
            yield blocker(Code.PASSWORD, message, f"{how} {when}")
        elif is_known_here and is_known_there and are_other_passwords(here.password, there.password):
            yield blocker(Code.PASSWORD, f"the role {name} has another password on the target", how)
        elif password and password.startswith("md5"):
            anew = "Set its password again on the source, with password_encryption = 'scram-sha-256'."
            if methods is None:
                message = f"the role {name} has an MD5 password, which the target's rules may refuse"
                yield warning(Code.PASSWORD, message, anew if name in self.made else how)
            elif "scram-sha-256" in methods:
                message = f"the role {name} has an MD5 password, and the target's pg_hba.conf asks for scram-sha-256"
                yield blocker(Code.PASSWORD, message, f"{anew if name in self.made else how} Or allow md5 there.")


def _more_rights(here: Role, there: Role) -> Iterator[Finding]:
    if gained := [word for word in _WIDENING if there.attributes.get(word) and not here.attributes.get(word)]:
        message = f"the role {here.name} has {some(gained)} on the target, and not on the source"
        yield blocker(Code.ROLE, message, target=_alter(here, " ".join(f"NO{word}" for word in gained)))


def _more_limits(here: Role, there: Role) -> Iterator[Finding]:
    if there.connections >= 0 and not 0 <= here.connections <= there.connections:
        message = f"the role {here.name} has a lower connection limit on the target"
        yield blocker(Code.ROLE, message, target=_alter(here, f"CONNECTION LIMIT {here.connections:d}"))
    if _is_read_only(there) and not _is_read_only(here):
        message = f"the role {here.name} has default_transaction_read_only on the target, and not on the source"
        yield blocker(Code.READ_ONLY, message, target=_alter(here, "RESET default_transaction_read_only"))


def _is_read_only(role: Role) -> bool:
    return role.settings.get("default_transaction_read_only", "").lower() in ("on", "true", "yes", "1")


def _comes_to_need_a_password(here: Role, there: Role, before: Admission | None, after: Admission | None) -> bool:
    """Whether a role that logs in by other means has no password for the target's rules."""
    if not (before and after) or here.password or there.password or there.version is None:
        return False
    return bool(before.methods - _BY_PASSWORD) and after.methods <= _BY_PASSWORD


def _easier_login(name: str, before: Admission, after: Admission) -> Iterator[Finding]:
    hint = "Give the target the source's rule for it, and reload the configuration."
    if before.is_rejected and after.methods:
        yield blocker(Code.LOGIN, f"the source's pg_hba.conf rejects the role {name}, and the target's does not", hint)
    elif "trust" in after.methods - before.methods:
        message = f"the target's pg_hba.conf trusts whoever logs in as {name}, and the source's does not"
        yield blocker(Code.LOGIN, message, hint) if after.is_remote else warning(Code.WIDER_ACCESS, message, hint)


def _alter(role: Role, clause: str, *values: str) -> str:
    return sql.SQL(f"ALTER ROLE {{}} {clause};").format(sql.Identifier(role.name), *values).as_string()
