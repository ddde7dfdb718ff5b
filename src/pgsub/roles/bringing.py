"""Creates, alters and drops the target's roles, and reports what stays different.

A role is recorded in the transaction that creates it, so no crash leaves one that pgsub takes for the target's own.
Of several databases that move together, the one in which that happened has the record, and the others count it as kept.
"""

import logging
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from psycopg import sql

from pgsub.db import Session
from pgsub.errors import Blocked
from pgsub.findings import Finding, blocker, some, warning
from pgsub.roles import catalog, diff, others
from pgsub.roles.catalog import Role
from pgsub.roles.diff import Change
from pgsub.source import fence
from pgsub.state import layout
from pgsub.state import roles as records
from pgsub.state.roles import Record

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


def bring(source: Session, targets: Sequence[Session], name: str, *, everything: bool = False) -> list[Finding]:
    """Follow the roles that have changed on the source since the last time, or compare `everything`."""
    wanted = catalog.read(source)
    findings: list[Finding] = []
    for target in targets:
        stored = records.read(target, name)
        digests = {record.source_oid: record.digest for record in stored.values()}
        is_current = digests == {role.oid: role.digest for role in wanted.values()}
        has_own = any(not record.kept for record in stored.values())
        if not is_current or (everything and has_own):
            with target.atomic():
                layout.install(target)
                records.lock(target)
                fence.let_pass(target, name)
                target.run(_UNLOGGED)
                findings += _Pass(target, name, wanted, everything).run()
    return findings


class _Pass:
    def __init__(self, target: Session, name: str, wanted: dict[str, Role], everything: bool) -> None:
        self._target = target
        self._name = name
        self._wanted = wanted
        self._everything = everything
        self._records = records.read(target, name)
        self._present = catalog.read(target)
        self._user = target.value("SELECT current_user::text")
        self._findings: list[Finding] = []
        self._failed: set[str] = set()
        self._others = others.read(target, name)

    def run(self) -> list[Finding]:
        """Roles are dropped and renamed first, which frees their names. Memberships need all roles, and come last."""
        by_oid = {role.oid: role for role in self._wanted.values()}
        for record in list(self._records.values()):
            if record.source_oid not in by_oid:
                self._drop(record)
            elif by_oid[record.source_oid].name != record.name:
                self._rename(record, by_oid[record.source_oid].name)
        changed = [role for role in self._wanted.values() if self._is_due(role)]
        for role in changed:
            self._ensure(role)
        own = {record.name for record in self._records.values() if not record.kept}
        changed = [role for role in changed if role.name in self._present]
        for role in (role for role in changed if role.name in own & self._others.unalterable):
            self._spare(role)
        own -= self._others.unalterable
        for role in (role for role in changed if role.name in own):
            self._apply(role.name, diff.of_properties(role, self._present[role.name], self._target.major))
        # A new group may have members that have not changed themselves.
        for role in (role for role in self._wanted.values() if role in changed or own.intersection(role.groups)):
            if role.name in own and role in changed:
                among = None
            else:  # pgsub's own role must not lose a membership that lets it give objects away
                among = own.intersection(role.groups) if role.name == self._user else own
            if role.name in self._present and not (role.name == self._user and self._is_member_anyway(role, among)):
                self._apply(role.name, diff.of_memberships(role, self._present[role.name], self._target.major, among))
        for role in changed:
            digest = "" if role.name in self._failed else role.digest
            self._records[role.oid] = replace(self._records[role.oid], digest=digest)
        records.store(self._target, self._name, self._records.values())
        return self._findings

    def _spare(self, role: Role) -> None:
        present = self._present[role.name]
        major = self._target.major
        changes = [*diff.of_properties(role, present, major), *diff.of_memberships(role, present, major, None)]
        if parts := some(list(dict.fromkeys(change.what for change in changes)), 5):
            self._findings.append(warning(f"the role {role.name} keeps its {parts}, {_USED_ELSEWHERE}"))
            self._failed.add(role.name)

    def _is_member_anyway(self, role: Role, among: set[str] | None) -> bool:
        return (among or set()) <= self._present[role.name].groups.keys()

    def _is_due(self, role: Role) -> bool:
        record = self._records.get(role.oid)
        return not record or record.digest != role.digest or (self._everything and not record.kept)

    def _ensure(self, role: Role) -> None:
        record = self._records.get(role.oid)
        if role.name in self._present:
            self._records[role.oid] = record or Record(role.oid, role.name, kept=True)
            return
        identifier = sql.Identifier(role.name)
        is_anothers = record is not None and record.kept  # another database's record, or the user, has the say
        if not is_anothers and self._apply(
            role.name, [Change("existence", sql.SQL("CREATE ROLE {}").format(identifier))]
        ):
            log.info("created the role %s", role.name)
            self._records[role.oid] = Record(role.oid, role.name, kept=False)
            self._present[role.name] = diff.as_created(role.name)
            if not self._present[self._user].attributes["SUPERUSER"]:  # or it could not give the role its objects
                with suppress(Blocked), self._target.savepoint():
                    self._target.run(sql.SQL("GRANT {} TO CURRENT_USER").format(identifier))

    def _rename(self, record: Record, name: str) -> None:
        rename = sql.SQL("ALTER ROLE {} RENAME TO {}").format(sql.Identifier(record.name), sql.Identifier(name))
        if record.name in self._others.undroppable:  # so the new name becomes a role of its own
            del self._records[record.source_oid]
            return
        if not record.kept and record.name in self._present:
            if not self._apply(record.name, [Change("name", rename)]):
                return
            # An MD5 password is gone now, and its members have another group.
            self._present = catalog.read(self._target)
        self._records[record.source_oid] = replace(record, name=name)

    def _drop(self, record: Record) -> None:
        """A role that still owns something on the target cannot go yet, and loses its login meanwhile."""
        if successor := self._wanted.get(record.name):
            self._records[successor.oid] = replace(record, source_oid=successor.oid, digest="")
        elif not record.kept and record.name in self._others.undroppable:
            message = f"the role {record.name} has been dropped on the source, and stays on the target"
            self._findings.append(warning(f"{message}, {_USED_ELSEWHERE}"))
            return
        elif not record.kept and record.name in self._present:
            role = sql.Identifier(record.name)
            try:
                with self._target.savepoint():
                    self._target.run(sql.SQL("DROP ROLE {}").format(role))
            except Blocked:
                self._apply(record.name, [Change("LOGIN", sql.SQL("ALTER ROLE {} NOLOGIN").format(role))])
                message = f"the role {record.name} has been dropped on the source, and still has objects on the target"
                self._findings.append(warning(message, "It cannot log in there."))
                return
            self._present = catalog.read(self._target)
        del self._records[record.source_oid]

    def _apply(self, name: str, changes: Iterable[Change]) -> bool:
        """Returns whether all have succeeded."""
        has_succeeded = True
        for what, statement, is_optional in changes:
            try:
                with self._target.savepoint():
                    if what == diff.PASSWORD:
                        self._target.run("SELECT set_config('pgsub.statement', $1, true) = ''", statement.as_string())
                    self._target.run(_RUN_UNSEEN if what == diff.PASSWORD else statement)
            except Blocked as error:
                level = warning if is_optional else blocker
                self._findings.append(level(f"cannot bring the {what} of the role {name}: {error.message}"))
                has_succeeded = False
                self._failed |= set() if is_optional else {name}
        return has_succeeded


def seed(source: Session, target: Session, name: str, own: Iterable[str]) -> None:
    """Record that the target's roles of these names are like the source's, inside the caller's transaction.

    Only later changes are followed, and the source's other roles are not created.
    """
    names = set(own) - {target.value("SELECT session_user::text")}
    seeded = [
        Record(role.oid, role.name, role.name not in names, role.digest) for role in catalog.read(source).values()
    ]
    records.store(target, name, seeded)


def seed_clone(source: Session, clone: Session, name: str, shared_below: int) -> None:
    """Record that a physical clone's roles are the source's, though that may have renamed or dropped some since.

    An OID below `shared_below` was given out before the clone was made. A newer role may be the clone's own.
    """
    user = clone.value("SELECT session_user::text")
    oids = {role.name: role.oid for role in catalog.read(source).values()}
    seeded = {
        oid: Record(oid, role.name, kept=role.name == user)
        for role in catalog.read(clone).values()
        if (oid := role.oid if role.oid < shared_below else oids.get(role.name))
    }
    records.store(clone, name, seeded.values())


def differences(source: Session, targets: Sequence[Session], name: str) -> Iterator[Finding]:
    """Warn of every role that differs. None of the messages has a value."""
    own = {record.name for target in targets for record in records.read(target, name).values() if not record.kept}
    present = catalog.read(targets[0])
    major = targets[0].major
    for role in catalog.read(source).values():
        if not (there := present.get(role.name)):
            continue
        role = role if there.version is not None else replace(role, version=None)
        changes = [*diff.of_properties(role, there, major), *diff.of_memberships(role, there, major, role.groups)]
        if parts := some(list(dict.fromkeys(change.what for change in changes)), 5):
            fate = "which cutover brings over" if role.name in own else "and stays as the target has it"
            yield warning(f"the role {role.name} differs in its {parts}, {fate}")


def foresee(source: Session, targets: Sequence[Session], name: str) -> Iterator[Finding]:
    """For `check`: what would keep roles from arriving whole."""
    target = targets[0]
    present = catalog.read(target)
    lacking = [role for role in catalog.read(source).values() if role.name not in present]
    user = present[target.value("SELECT current_user::text")]
    quoted = sql.Identifier(user.name).as_string()
    if lacking and not (user.attributes["SUPERUSER"] or user.attributes["CREATEROLE"]):
        yield blocker(
            f"the role {user.name} cannot create roles on the target", target=f"ALTER ROLE {quoted} CREATEROLE;"
        )
    if not user.attributes["SUPERUSER"] and (names := [r.name for r in lacking if r.attributes["SUPERUSER"]]):
        yield warning(f"these roles will be no superusers on the target, since {user.name} is none: {some(names)}")
    if names := [role.name for role in lacking if role.attributes["LOGIN"] and role.version is None]:
        hint = "Set them on the target once the roles are there. pgsub then leaves them alone."
        yield warning(f"the source's passwords cannot be read, so these roles need one: {', '.join(names)}", hint)
    if names := [role.name for role in lacking if (role.password or "").startswith("md5")]:
        hint = "The target's pg_hba.conf must allow md5 for them, or they need new passwords."
        yield warning(f"these roles have MD5 passwords: {some(names)}", hint)
    if any(role.password for role in lacking):
        with target.rehearsal():
            target.run(_UNLOGGED)
            would_log = target.value(_LOGS_PARAMETERS)
        if would_log:
            message = "the target logs every statement's parameters, so the hashes of passwords would be in its log"
            yield blocker(message, "Set log_parameter_max_length to 0 there, for the time of the move.")
    yield from differences(source, targets, name)
