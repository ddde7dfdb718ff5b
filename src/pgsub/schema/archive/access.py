"""The steps that give the target's objects the source's privileges. No I/O.

What a role has been granted on the target stays if the source does not know that role, or if it is pgsub's own.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from pgsub.core.codes import Code
from pgsub.core.findings import Finding, some, warning
from pgsub.schema.archive import privileges
from pgsub.schema.archive.privileges import OWNER, PUBLIC, Acl, Grant, Grants
from pgsub.schema.archive.selection import Scope
from pgsub.schema.archive.steps import Rights, Step
from pgsub.schema.archive.toc import ROUTINES, VIEWS, Archive, TocEntry, hashed
from pgsub.state.step_queue import Stage

_PG_EXTENSION = 3079


@dataclass
class AccessSteps:
    """Privileges as steps, in the order of their lists."""

    revokes: list[Step] = field(default_factory=list)  # before any other step
    on_creation: dict[str, str] = field(default_factory=dict)  # by key, SQL for the step that creates the object
    grants: list[Step] = field(default_factory=list)  # after all others
    findings: list[Finding] = field(default_factory=list)
    roles: set[str] = field(default_factory=set)  # that the source's privileges name
    defaults: list[str] = field(default_factory=list)  # the keys of the default privileges that are carried


@dataclass(frozen=True)
class BothAcls:
    source: Sequence[Acl]
    target: Sequence[Acl]
    source_roles: Collection[str]


class Planner:
    def __init__(self, sides: BothAcls, archive: Archive, scope: Scope, rights: Rights, *, converging: bool) -> None:
        self._sides = sides
        self._archive = archive
        self._scope = scope
        self._rights = rights
        self._rows_are_coming = bool(scope.syncing.unready) if scope.syncing else scope.copies and not converging
        self._present = {acl.key: acl for acl in sides.target}
        self._defaults = [acl for acl in (*sides.source, *sides.target) if acl.prefix]
        self._access = AccessSteps()

    def plan(
        self,
        wanted: Sequence[TocEntry],
        created: Mapping[int, tuple[Stage, frozenset[int]]],
        is_ours: Callable[[TocEntry], bool] | None,
        recorded: Collection[str],
    ) -> AccessSteps:
        """Plan the privileges of the wanted entries.

        `created` has the stage of each entry that is about to be created. Without `is_ours`, the privileges of all
        other entries are left alone. `recorded` has the keys of the records.
        """
        entries = {entry.address: entry for entry in wanted}
        for acl in self._sides.source:
            entry = entries.get(acl.address)
            is_public = (acl.kind, acl.label) == ("SCHEMA", '"public"')
            needs_no_restore = acl.given or acl.prefix or acl.kind == "DATABASE" or is_public
            if needs_no_restore:
                extension = entries.get((_PG_EXTENSION, acl.extension or 0))
                is_new = bool(extension and extension.id in created)
                may_change = is_ours is not None or is_new or self._scope.is_first
                if self._is_in_scope(acl, extension) and may_change:
                    self._plan_existing_object(acl, is_new=is_new)
            elif entry and entry.id in created:
                self._plan_new_object(acl, entry, created[entry.id][0])
            elif entry and is_ours and (present := self._present.get(acl.key)):
                self._plan_difference(
                    replace(present, owner=acl.owner if self._gets_owner(acl, is_ours(entry)) else present.owner),
                    present,
                    acl.grants,
                    revoking=is_ours(entry),
                    key=entry.key,
                    waits=self._rows_are_coming and self._reads_other_rows(entry),
                )
        here = {acl.key for acl in self._sides.source}
        for acl in self._sides.target if is_ours else ():
            if acl.prefix and acl.key not in here and hashed(*acl.key) in recorded:
                self._plan_difference(acl, acl, acl.initial)
        return self._access

    def _gets_owner(self, acl: Acl, ours: bool) -> bool:
        return ours and acl.owner in self._rights.assignable

    def _is_in_scope(self, acl: Acl, extension: TocEntry | None) -> bool:
        scope = self._scope
        if acl.extension:
            return extension is not None or (scope.whole and acl.extension < 16384)
        if acl.kind == "DATABASE":
            return scope.whole
        return scope.schemas is None or (bool(acl.prefix) and acl.schema in scope.schemas)

    def _plan_new_object(self, acl: Acl, entry: TocEntry, stage: Stage) -> None:
        self._access.roles |= privileges.roles(acl)
        acl = acl if acl.owner in self._rights.assignable else replace(acl, owner=self._rights.user)
        wanted = self._keep_owner_privileges(acl, privileges.among(acl.grants, self._rights.roles), entry.key)
        guarded = self._reads_other_rows(entry)
        owners = frozenset(grant for grant in wanted if grant.grantee == grant.grantor == OWNER)
        at_once = owners if guarded or acl.kind == "TABLE" else wanted
        opened = privileges.granted_by_default(self._defaults, acl.kind)
        suspects = (
            {PUBLIC, OWNER, *(role for role in opened if role in self._rights.roles)} if opened is not None else ()
        )
        self._access.on_creation[entry.key] = " ".join(privileges.diff(acl, acl.initial, at_once, suspects)).strip()
        if grant := privileges.diff(acl, at_once, wanted)[1]:
            waits = self._rows_are_coming and (guarded or stage is not Stage.PRE_DATA)
            if stage is not Stage.CUTOVER:
                stage = Stage.ACCESS if waits else Stage.PRE_DATA
            step = Step(acl.title, grant, f"the target lacks {acl.title}", entry.key, stage, identity=acl.identity)
            self._access.grants.append(step)

    def _reads_other_rows(self, entry: TocEntry) -> bool:
        """Whether what an object shows may depend on a table that is not copied yet.

        A policy with NOT EXISTS (SELECT FROM banned) would let everyone in while that table is empty.
        """
        if entry.kind in ROUTINES:
            return entry.says(" SECURITY DEFINER")
        return entry.kind in VIEWS or any(each.kind == "ROW SECURITY" for each in self._archive.needed_by(entry))

    def _keep_owner_privileges(self, acl: Acl, wanted: Grants, key: str) -> Grants:
        """Return the grants to make now, and plan for the cutover the revocation of the owner's own privileges.

        Unless pgsub's role is a superuser, it writes through those privileges.
        """
        owners = frozenset(grant for grant in acl.initial if grant.grantee == OWNER)
        writes_as_owner = not self._rights.superuser and not self._scope.is_over and acl.kind in ("TABLE", "SCHEMA")
        if not writes_as_owner or owners <= wanted:
            return wanted
        statement = " ".join(privileges.diff(acl, wanted | owners, wanted))
        self._access.grants.append(Step(acl.title, statement, f"{acl.title} differ on the target", key, Stage.CUTOVER))
        return wanted | owners

    def _plan_existing_object(self, acl: Acl, *, is_new: bool) -> None:
        """Plan the privileges on what needs no restore: the database, and the objects of initdb and of extensions."""
        present = self._present.get(acl.key) or replace(acl, grants=acl.initial)
        is_as_made = acl.grants == acl.initial and present.grants == present.initial
        if acl.given and (is_as_made or (acl.key in self._present and acl.grants == present.grants)):
            return
        is_system_object = acl.given and not acl.extension and acl.kind != "SCHEMA"
        if acl.prefix:
            self._access.defaults.append(hashed(*acl.key))
        if acl.given:
            base = replace(present, initial=present.grants) if is_system_object else present
            wanted = privileges.relative(acl, base)
        else:
            wanted = acl.grants
        if not is_system_object:  # a provider's roles have privileges there
            self._access.roles |= privileges.roles(acl)
        if acl.kind == "DATABASE" and not self._rights.superuser:
            # pgsub's role must not lock itself out.
            kept = (
                {g.privilege for g in present.grants - wanted if g.grantee == PUBLIC}
                if present.owner != self._rights.user
                else set()
            )
            wanted |= {Grant(self._rights.user, privilege) for privilege in kept}
        if acl.prefix and acl.owner not in self._rights.roles:
            return
        owner = acl.owner if acl.kind == "DATABASE" and acl.owner in self._rights.assignable else present.owner
        self._plan_difference(
            replace(present, owner=owner),
            present,
            wanted,
            optional=is_system_object and acl.key not in self._present,
            after_creation=is_new,
        )

    def _plan_difference(
        self,
        acl: Acl,
        present: Acl,
        wanted: Grants,
        *,
        revoking: bool = True,
        key: str = "",
        optional: bool = False,
        after_creation: bool = False,
        waits: bool = False,
    ) -> None:
        """Plan the steps from `present` to `wanted`. `acl` names the object and its owner as they will be."""
        key = key or hashed(*acl.key)
        if not acl.given:
            self._access.roles |= privileges.roles(replace(acl, grants=wanted))
        wanted = self._keep_owner_privileges(acl, privileges.among(wanted, self._rights.roles), key)
        surplus = present.grants - wanted
        kept = frozenset(grant for grant in surplus if not revoking or self._is_the_targets_own(grant.grantee))
        if others := sorted({g.grantee or "PUBLIC" for g in kept if g.grantee not in (OWNER, self._rights.user)}):
            self._access.findings.append(
                warning(Code.WIDER_ACCESS, f"{acl.title} are wider on the target, for {some(others)}")
            )
        revoke, grant = privileges.diff(acl, present.grants, wanted | kept)
        step = Step(acl.title, "", f"{acl.title} differ on the target", key, optional=optional)
        if acl.kind == "SCHEMA" and not after_creation and acl.owner == present.owner:  # an owner may need it to create
            self._access.revokes += [replace(step, sql=f"{revoke} {grant}".strip())] if revoke or grant else []
            return
        # The object or its owner must come first, or pgsub's role may need what it takes away.
        together = (
            after_creation or bool(acl.prefix) or acl.kind in ("DATABASE", "SCHEMA") or acl.owner != present.owner
        )
        if revoke and not together:
            self._access.revokes.append(replace(step, sql=revoke))
        if statement := f"{revoke if together else ''} {grant}".strip():
            stage = Stage.ACCESS if waits and not (revoke and together) else Stage.PRE_DATA
            self._access.grants.append(replace(step, sql=statement, stage=stage, identity=acl.identity))

    def _is_the_targets_own(self, role: str) -> bool:
        return role == self._rights.user or role not in (PUBLIC, OWNER, *self._sides.source_roles)


def _public_schemas(sides: BothAcls) -> tuple[Acl, Acl] | None:
    """The schema public of each side, if all may create in it only on the source, as they could before version 15."""
    right = Grant(PUBLIC, "CREATE")
    here, there = (
        next((a for a in acls if a.key == ("", "SCHEMA", '"public"')), None) for acls in (sides.source, sides.target)
    )
    return (here, there) if here and there and right in here.grants & here.initial - there.grants else None


def with_creators(sides: BothAcls, creators: Collection[str]) -> BothAcls:
    """Let the roles that have created objects in the schema public go on doing so, or their next migration fails."""
    if not (found := _public_schemas(sides)) or not found[1].manageable:
        return sides
    public = replace(found[0], grants=found[0].grants | {Grant(role, "CREATE") for role in creators})
    return replace(sides, source=[public if acl is found[0] else acl for acl in sides.source])


def public_lost_create(sides: BothAcls) -> Iterator[Finding]:
    if found := _public_schemas(sides):
        who = "the database's owner, and the roles that own something there," if found[1].manageable else "its owner"
        yield warning(
            Code.PUBLIC_SCHEMA,
            f"every role may create in the schema public on the source, and only {who} may on the target",
            "That matters if the application creates tables as another role.",
            target="GRANT CREATE ON SCHEMA public TO PUBLIC;",
        )
