"""Creates, alters and drops the target's roles, and reports what stays different.

A role is recorded in the transaction that creates it, so no crash leaves one that pgsub takes for the target's own.
Of several databases that move together, the one in which that happened has the record, and the others count it as kept.
"""

import logging
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from psycopg import sql

from pgsub.core.codes import Code
from pgsub.core.errors import Blocked
from pgsub.core.findings import Finding, blocker, some, warning
from pgsub.pg.sessions import Session
from pgsub.schema.roles import catalog, diff, memberships, others
from pgsub.schema.roles.catalog import Role
from pgsub.schema.roles.diff import RoleChange
from pgsub.source import fence, services
from pgsub.state import layout
from pgsub.state import roles as records
from pgsub.state.roles import StoredRole

log = logging.getLogger(__name__)

_USED_ELSEWHERE = "since what has not moved may use it there"

# A statement with a password's hash travels as a parameter, and runs from a setting. So neither the logging of DDL nor
# an error shows it. Where the role may, the logging of parameters is turned off as well.
_UNLOGGED = """DO $$ BEGIN
    PERFORM set_config(name, 'off', true) FROM pg_settings WHERE name = 'md5_password_warnings';
    BEGIN
        SET LOCAL log_statement = none; SET LOCAL log_min_error_statement = panic;
        SET LOCAL log_min_duration_statement = -1;
        PERFORM set_config(name, '0', true) FROM pg_settings WHERE name = 'log_parameter_max_length';
        PERFORM set_config(name, 'none', true) FROM pg_settings WHERE name = 'pgaudit.log';
    EXCEPTION WHEN insufficient_privilege THEN END;
END $$"""
_RUN_UNSEEN = """DO $$ BEGIN EXECUTE current_setting('pgsub.statement');
EXCEPTION WHEN OTHERS THEN RAISE USING MESSAGE = SQLERRM, ERRCODE = SQLSTATE; END $$"""
_LOGS_PARAMETERS = """
    SELECT (current_setting('log_statement') = 'all' OR current_setting('log_min_duration_statement') = '0')
           AND current_setting('log_parameter_max_length', true) IS DISTINCT FROM '0'"""


def bring(source: Session, targets: Sequence[Session], *, everything: bool = False) -> list[Finding]:
    """Follow the roles that have changed on the source since the last time, or compare `everything`."""
    wanted = catalog.movable(source)
    findings: list[Finding] = []
    for target in targets:
        stored = records.read(target.state)
        digests = {record.source_oid: record.digest for record in stored.values()}
        is_current = digests == {role.oid: role.digest for role in wanted.values()}
        has_own = any(not record.kept for record in stored.values())
        if not is_current or (everything and has_own):
            with target.atomic():
                layout.install(target)
                records.lock(target)
                one = _Pass(source, target, wanted, records.read(target.state), everything)
                findings += one.run()
                records.store(target.state, one.records.values())
            if one.created:
                log.info("created these roles: %s", some(one.created))
    return findings


def rehearse(source: Session, targets: Sequence[Session]) -> list[Finding]:
    """Do all that `bring` would in the first target's open transaction, which the caller rolls back."""
    if obstacles := list(foresee(source, targets[0])):
        return obstacles
    if layout.version(targets[0]):
        records.lock(targets[0])
    stored = [record for target in targets for record in records.read(target.state).values()]
    merged = {record.source_oid: record for record in sorted(stored, key=lambda record: not record.kept)}
    return _Pass(source, targets[0], catalog.movable(source), merged, everything=True).run()


def digest(source: Session) -> str:
    """This changes with any role."""
    return " ".join(sorted(role.digest for role in catalog.read(source).values()))


def followed(targets: Sequence[Session]) -> set[str]:
    """The target's roles that follow the source's."""
    return {role for target in targets for role in records.own_names(target.state)}


class _Pass:
    def __init__(
        self, source: Session, target: Session, wanted: dict[str, Role], stored: dict[int, StoredRole], everything: bool
    ) -> None:
        fence.let_pass(target, target.state.name)
        target.run(_UNLOGGED)
        self._target = target
        self._wanted = wanted
        self._everything = everything
        self._providers = services.own_roles(source)
        self._createrole_has_changed = source.major < 16 <= target.major
        self.records = stored
        self.created: list[str] = []
        self._present = catalog.read(target)
        self._user = target.value("SELECT current_user::text")
        self._findings: list[Finding] = []
        self._failed: set[str] = set()
        self._others = others.read(target)

    def run(self) -> list[Finding]:
        """Roles are dropped and renamed first, which frees their names. Memberships need all roles, and come last."""
        by_oid = {role.oid: role for role in self._wanted.values()}
        for record in list(self.records.values()):
            if record.source_oid not in by_oid:
                self._drop(record)
            elif by_oid[record.source_oid].name != record.name:
                self._rename(record, by_oid[record.source_oid].name)
        changed = [role for role in self._wanted.values() if self._is_due(role)]
        for role in changed:
            self._ensure(role)
        own = {record.name for record in self.records.values() if not record.kept}
        changed = [role for role in changed if role.name in self._present]
        for role in (role for role in changed if role.name in own & self._others.unalterable):
            self._spare(role)
        own -= self._others.unalterable
        for role in (role for role in changed if role.name in own):
            self._apply(role.name, diff.of_properties(role, self._present[role.name], self._target.major))
        self._bring_memberships(own, {role.name for role in changed})
        for role in (role for role in changed if role.oid in self.records):
            digest = "" if role.name in self._failed else role.digest
            self.records[role.oid] = replace(self.records[role.oid], digest=digest)
        return self._findings

    def _bring_memberships(self, own: set[str], changed: set[str]) -> None:
        """A new group may have members that have not changed themselves."""
        target = self._target
        wanted = memberships.with_former_createrole(self._wanted, own) if self._createrole_has_changed else self._wanted
        if managers := sorted(name for name, role in wanted.items() if role != self._wanted[name] and name in changed):
            message = f"since 16 CREATEROLE needs the ADMIN OPTION on each role, so these get that: {some(managers)}"
            self._findings.append(warning(Code.CREATEROLE, message, "They have it on the roles that pgsub has made."))
        actable = target.column("SELECT rolname FROM pg_roles WHERE pg_has_role(oid, 'USAGE')")
        plain = (self._user, target.value("SELECT pg_get_userbyid(10)::text"))
        planner = memberships.Planner(wanted, self._present, target.major, own, actable, plain)
        ranked = []
        for name, role in wanted.items():
            if not (there := self._present.get(name)):
                continue
            groups = role.groups.keys() | there.groups.keys()
            if name == self._user:  # which must not lose a membership that lets it give objects away
                groups = (own & role.groups.keys()) - there.groups.keys()
            elif not (name in own and name in changed):
                groups &= own if name in changed or own.intersection(role.groups) else set()
            for group in groups & self._providers - self._present.keys():
                message = f"the role {name} is no member of {group} on the target, since that is the provider's role"
                self._findings.append(warning(Code.MEMBERSHIP, message))
                groups.remove(group)
            ranked += [(rank, name, change) for rank, change in planner.changes(name, groups)]
        for _, name, change in sorted(ranked, key=lambda each: each[0]):
            self._apply(name, [change])

    def _spare(self, role: Role) -> None:
        if parts := _differing(role, self._present[role.name], self._target.major):
            self._findings.append(warning(Code.ROLE, f"the role {role.name} keeps its {parts}, {_USED_ELSEWHERE}"))
            self._failed.add(role.name)

    def _is_due(self, role: Role) -> bool:
        record = self.records.get(role.oid)
        return not record or record.digest != role.digest or (self._everything and not record.kept)

    def _ensure(self, role: Role) -> None:
        record = self.records.get(role.oid)
        if role.name in self._present:
            self.records[role.oid] = record or StoredRole(role.oid, role.name, kept=True)
            return
        identifier = sql.Identifier(role.name)
        is_anothers = record is not None and record.kept  # another database's record, or the user, has the say
        if not is_anothers and self._apply(
            role.name, [RoleChange("existence", sql.SQL("CREATE ROLE {}").format(identifier))]
        ):
            self.created.append(role.name)
            self.records[role.oid] = StoredRole(role.oid, role.name, kept=False)
            self._present[role.name] = diff.as_created(role.name)
            if not self._present[self._user].attributes["SUPERUSER"]:  # or it could not give the role its objects
                with suppress(Blocked), self._target.atomic():
                    self._target.run(sql.SQL("GRANT {} TO CURRENT_USER").format(identifier))

    def _rename(self, record: StoredRole, name: str) -> None:
        rename = sql.SQL("ALTER ROLE {} RENAME TO {}").format(sql.Identifier(record.name), sql.Identifier(name))
        if record.name in self._others.undroppable:  # so the new name becomes a role of its own
            del self.records[record.source_oid]
            return
        if not record.kept and record.name in self._present:
            if not self._apply(record.name, [RoleChange("name", rename)]):
                return
            # An MD5 password is gone now, and its members have another group.
            self._present = catalog.read(self._target)
        self.records[record.source_oid] = replace(record, name=name)

    def _drop(self, record: StoredRole) -> None:
        """A role that still owns something on the target cannot go yet, and loses its login meanwhile."""
        if successor := self._wanted.get(record.name):
            self.records[successor.oid] = replace(record, source_oid=successor.oid, digest="")
        elif not record.kept and record.name in self._others.undroppable:
            message = f"the role {record.name} has been dropped on the source, and stays on the target"
            self._findings.append(warning(Code.ROLE, f"{message}, {_USED_ELSEWHERE}"))
            return
        elif not record.kept and record.name in self._present:
            role = sql.Identifier(record.name)
            try:
                with self._target.atomic():
                    self._target.run(sql.SQL("DROP ROLE {}").format(role))
            except Blocked:
                self._apply(record.name, [RoleChange("LOGIN", sql.SQL("ALTER ROLE {} NOLOGIN").format(role))])
                message = f"the role {record.name} has been dropped on the source, and still has objects on the target"
                self._findings.append(warning(Code.ROLE, message, "It cannot log in there."))
                return
            self._present = catalog.read(self._target)
        del self.records[record.source_oid]

    def _apply(self, name: str, changes: Iterable[RoleChange]) -> bool:
        """Returns whether all have succeeded."""
        has_succeeded = True
        for what, statement, is_optional, code in changes:
            try:
                with self._target.atomic():
                    if what == diff.PASSWORD:
                        self._target.run("SELECT set_config('pgsub.statement', $1, true) = ''", statement.as_string())
                    self._target.run(_RUN_UNSEEN if what == diff.PASSWORD else statement)
            except Blocked as error:
                level = warning if is_optional else blocker
                self._findings.append(level(code, f"cannot bring the {what} of the role {name}: {error.message}"))
                has_succeeded = False
                self._failed |= set() if is_optional else {name}
        return has_succeeded


def seed(source: Session, target: Session, own: Iterable[str]) -> None:
    """Record that the target's roles of these names are like the source's, inside the caller's transaction.

    Only later changes are followed, and the source's other roles are not created.
    """
    names = set(own) - {target.value("SELECT session_user::text")}
    seeded = [
        StoredRole(role.oid, role.name, role.name not in names, role.digest)
        for role in catalog.movable(source).values()
    ]
    records.store(target.state, seeded)


def seed_clone(source: Session, clone: Session, shared_below: int) -> None:
    """Record that a physical clone's roles are the source's, though that may have renamed or dropped some since.

    An OID below `shared_below` was given out before the clone was made. A newer role may be the clone's own.
    """
    user = clone.value("SELECT session_user::text")
    oids = {role.name: role.oid for role in catalog.read(source).values()}
    seeded = {
        oid: StoredRole(oid, role.name, kept=role.name == user)
        for role in catalog.movable(clone).values()
        if (oid := role.oid if role.oid < shared_below else oids.get(role.name))
    }
    records.store(clone.state, seeded.values())


def _differing(role: Role, there: Role, major: int) -> str:
    parts = [change.what for change in diff.of_properties(role, there, major)]
    access = [{group for group, options in each.groups.items() if options.gives_access} for each in (role, there)]
    return some([*parts, *(f"membership in {group}" for group in sorted(access[0] ^ access[1]))], 5)


def differences(source: Session, targets: Sequence[Session]) -> Iterator[Finding]:
    """Warn of every role that differs. None of the messages has a value."""
    own = followed(targets)
    present = catalog.read(targets[0])
    user = targets[0].value("SELECT current_user::text")
    for role in catalog.movable(source).values():
        if not (there := present.get(role.name)):
            continue
        if there.version is None or not (role.name in own or diff.are_other_passwords(role.password, there.password)):
            role = replace(role, version=None)
        if role.name == user:  # it has joined groups for the move
            there = replace(there, groups={group: there.groups[group] for group in there.groups.keys() & role.groups})
        if parts := _differing(role, there, targets[0].major):
            fate = "which cutover brings over" if role.name in own else "and stays as the target has it"
            yield warning(Code.ROLE, f"the role {role.name} differs in its {parts}, {fate}")


def foresee(source: Session, target: Session) -> Iterator[Finding]:
    """What keeps pgsub from even trying to create the roles."""
    present = catalog.read(target)
    lacking = [role for role in catalog.movable(source).values() if role.name not in present]
    user = present[target.value("SELECT current_user::text")]
    if lacking and not (user.attributes["SUPERUSER"] or user.attributes["CREATEROLE"]):
        fix = f"ALTER ROLE {sql.Identifier(user.name).as_string()} CREATEROLE;"
        yield blocker(Code.PRIVILEGE, f"the role {user.name} cannot create roles on the target", target=fix)
    if any(role.password for role in lacking):
        with target.atomic(keep=False):
            target.run(_UNLOGGED)
            would_log = target.value(_LOGS_PARAMETERS)
        if would_log:
            message = "the target logs every statement's parameters, so the hashes of passwords would be in its log"
            yield blocker(Code.SERVER, message, "Set log_parameter_max_length to 0 there, for the time of the move.")
