"""Reads both sides, and plans the steps that would make the target's schema the source's.

Planning changes no object of the target, so a plan can be printed, rehearsed or run. When a step fails, the caller asks
the same comparison for another plan without it.
"""

from collections import ChainMap
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import cached_property

from pgsub.core.codes import Code
from pgsub.core.findings import Finding, blocker, blocking, some, warning
from pgsub.model.statements import script
from pgsub.pg.sessions import Endpoints, Session
from pgsub.schema.archive import (
    access,
    alterations,
    catalog,
    database,
    privileges,
    rekeying,
    renaming,
    reprinting,
    roles,
    selection,
    sharing,
    skipping,
    widening,
)
from pgsub.schema.archive.diff import Action, Diff, EntryChange, Knowledge, is_equal
from pgsub.schema.archive.dumper import Dumper
from pgsub.schema.archive.old_names import OldNames
from pgsub.schema.archive.selection import Scope
from pgsub.schema.archive.skipping import PG_CLASS
from pgsub.schema.archive.steps import Builder, Step
from pgsub.schema.archive.toc import ANNOTATIONS, KNOWN, TABLES, Archive, TocEntry, hashed
from pgsub.source import fence, revoked
from pgsub.state import layout, objects, step_queue
from pgsub.state.objects import Record
from pgsub.state.step_queue import Stage
from pgsub.state.store import Subscription

_SHARED = ("SCHEMA", "EXTENSION", "SERVER", "FOREIGN DATA WRAPPER")  # others may use them on the target


class Purpose(Enum):
    CREATE = auto()  # a new subscription gets what the target lacks, and changes nothing that is there
    ADD = auto()  # tables that are added later are treated likewise
    CONVERGE = auto()  # every difference counts
    FOLLOW = auto()  # every difference counts, but some tables may still be being copied

    @property
    def converges(self) -> bool:
        return self in (Purpose.CONVERGE, Purpose.FOLLOW)


@dataclass
class SchemaPlan:
    steps: list[Step] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)  # a blocker is a difference that no step removes
    for_cutover: list[Finding] = field(default_factory=list)  # differences that no row minds, and that stop a cutover
    records: list[Record] = field(default_factory=list)  # to be stored with the steps
    dropped: list[str] = field(default_factory=list)  # the keys of records to forget then
    unalterable: dict[int, str] = field(default_factory=dict)  # the source's tables that must be made anew, and why


class SchemaComparison:
    def __init__(
        self,
        endpoints: Endpoints,
        source: Session,
        target: Session,
        subscription: Subscription,
        scope: Scope,
        purpose: Purpose,
    ) -> None:
        self._source = source
        self._target = target
        self._subscription = subscription
        self._scope = scope
        self._purpose = purpose
        self._dumper = Dumper.between(endpoints, source, target)
        self._stored = objects.read(target.state) if purpose is not Purpose.CREATE else {}
        self.wanted: list[TocEntry] = []
        self._renamed: renaming.Renamed | None = None
        self._old_names: OldNames | None = None
        with ExitStack() as self._scratch:
            self._read(source, target, scope, purpose)

    def _read(self, source: Session, target: Session, scope: Scope, purpose: Purpose) -> None:
        self._read_archives()
        self._dumped_digests = self._widen() if scope.widths else {}
        self._records = self._stored
        if purpose.converges and rekeying.is_needed(self._stored, self._present):
            self._records = rekeying.rekeyed(self._stored, self._present, catalog.identities(target))
        self._acls = access.BothAcls(self._read_acls(source), self._read_acls(target), roles.names(source))
        if scope.schemas is None and source.major < 15:
            self._acls = access.with_creators(self._acls, self._creators_in_public())
        self._rights = roles.read_rights(target, self.wanted, self._acls.source)
        self.wanted = [entry for entry in self.wanted if self._is_restorable(entry)]
        self._known = self._judge()
        if purpose.converges and not self._subscription.reverses:
            self._note_widened()
        self.wanted = [self._with_its_tables_owner(entry) for entry in self.wanted]

    @property
    def has_created(self) -> bool:
        return self._scope.has_created

    @cached_property
    def _has_scratch(self) -> bool:
        return reprinting.has_scratch(self._target)

    @property
    def busy(self) -> set[int]:
        return self._scope.syncing.busy if self._scope.syncing else set()

    def is_present(self, entry: TocEntry) -> bool:
        return entry.key in self._present.by_key

    def root_of(self, table: int) -> int:
        """The partitioned table at the top of this one's tree, or zero if it is in none."""
        entry = self.archive.tables.get(table)
        for attachment in self.archive.needed_by(entry) if entry else ():
            if attachment.kind == "TABLE ATTACH" and attachment.table == table:
                parents = (each.table for each in self.archive.needs(attachment) if each.table != table)
                return self.root_of(next(parents, 0))
        return table if entry and entry.says("\nPARTITION BY ") else 0

    # Reading

    def _read_archives(self) -> None:
        source = self._source
        target = self._target
        scope = self._scope
        # A table that the user has made and locked does not hold up a new subscription, which leaves it alone.
        locked = target.column(_LOCKED) if self._purpose is Purpose.CREATE else []
        with ThreadPoolExecutor(1) as threads:
            dumping = None if self._purpose is Purpose.ADD else threads.submit(self._dumper.read, target, locked)
            whole = self._dumper.read(source, scope.left_out)
            self._facts = catalog.read(source, target.major, scope.large)
        left_out = [(PG_CLASS, relid) for relid in scope.left_out]
        left_out += map(tuple, source.rows(_TEMPORARY))  # what depends on a temporary object ends with its session
        absent = catalog.with_dependents(source, left_out, sparing=scope.tables) | scope.skipped
        extensions = catalog.extensions(source, scope.tables, scope.schemas) if scope.schemas is not None else set()
        self.wanted = selection.select(whole, scope, absent, extensions)
        self._skipped = selection.left_out(whole, scope.skipped)
        # A permissive policy that must go counts as dropped, so that it also leaves a target that has it.
        lacking = selection.left_out(whole, absent)
        closed = {entry.id for entry in selection.closing(whole, lacking)}
        asked = closed | {entry.id for entry in self._skipped}
        self._incomplete = [
            e for e in lacking if e.table in scope.tables and e.id not in asked and e.kind not in ANNOTATIONS
        ]
        self.archive = whole.without(closed)
        self._closed = [entry for entry in whole if entry.id in closed and entry.table in scope.tables]
        if self._subscription.definition.renamed:
            self._rename()
        self._present = dumping.result() if dumping else self._present_by_name()
        if self._old_names and dumping:
            self._old_names.look_at(target, self._present)

    def _rename(self) -> None:
        """From here on, the source is seen under the names that --map-schema gives its objects."""
        original = renaming.Original(self._source, self.archive, self.wanted, self._facts, self._scope)
        renaming_it = renaming.renamed(self._dumper, self._target, self._subscription, original)
        self._renamed = renamed = self._scratch.enter_context(renaming_it)
        self.archive, self._facts, self._scope = renamed.archive, renamed.facts, renamed.scope
        self.wanted = list(self.archive)
        self._closed += renamed.closed
        self._old_names = OldNames(self._source, self.archive, self._subscription.definition.renamed)

    def _widen(self) -> dict[str, str]:
        """Have the source's entries create wide keys. Returns the digests that the changed entries had, by key."""
        dumped = {entry.key: entry.digest for entry in self.wanted}
        self.archive = widening.widened(self.archive, self._scope.widths)
        self.wanted = [entry for entry in self.archive if entry.key in dumped]
        return {entry.key: dumped[entry.key] for entry in self.wanted if entry.digest != dumped[entry.key]}

    def _present_by_name(self) -> Archive:
        """The source's entries that the target has, judged by name alone. Unlike a dump, this locks no table."""
        names = set(catalog.identities(self._target).values())
        new_tables = {
            t.table for t in self.archive.tables.values() if self._facts.identities.get(t.address) not in names
        }
        lacking: set[int] = set()
        for entry in self.wanted:
            if entry.kind in ANNOTATIONS:
                is_lacking = not lacking.isdisjoint(entry.needs)
            elif entry.table:
                is_lacking = entry.table in new_tables
            else:
                is_lacking = self._facts.identities.get(entry.address) not in names
            if is_lacking:
                lacking.add(entry.id)
        return self.archive.without(lacking)

    def _read_acls(self, session: Session) -> list[privileges.Acl]:
        acls = privileges.read(session, with_maintain=min(self._source.major, self._target.major) >= 17)
        if self._renamed and session is self._source:
            acls = self._renamed.acls(acls)
        fences = ((self._source, self._subscription.source_fence), (self._target, self._subscription.target_fence))
        if not any(fence.is_permanent(*each) for each in fences):
            return acls
        fenced = revoked.functions(session)
        return [acl for acl in acls if acl.address not in fenced]

    def _creators_in_public(self) -> list[str]:
        owners = {entry.owner for entry in self.wanted if entry.schema == "public" and entry.has_owner}
        return self._source.column(_NO_DATABASE_OWNERS, list(owners))

    def _is_restorable(self, entry: TocEntry) -> bool:
        """False for an object that the target has in a way of its own, which is not pgsub's to change."""
        if entry.is_public:
            return entry.owner in self._rights.assignable
        if entry.kind == "COMMENT" and entry.name.startswith("EXTENSION ") and not self._rights.superuser:
            return not self._source.value(_AS_PACKAGED, self.archive.needs(entry)[0].name)
        about = (entry, *self.archive.needs(entry))
        followed = (e for e in about if e.kind == "PUBLICATION" and e.name in self._subscription.publications)
        return self._rights.superuser or not any(followed)  # it may be an administrator's, made for this move

    def _with_its_tables_owner(self, entry: TocEntry) -> TocEntry:
        """Give a column's sequence the owner of its table on the target, if the user has made that table.

        Such a table keeps its owner, and PostgreSQL allows its sequences no other.
        """
        is_users = entry.kind == "SEQUENCE" and entry.table in self._scope.made_by_user
        table = self.archive.tables.get(entry.table) if is_users else None
        there = self._present.by_key.get(table.key) if table else None
        if not table or not there:
            return entry
        if table.key in self._records or self._is_adopted(table):
            return entry
        return replace(entry, owner=there.owner)

    def _judge(self) -> Knowledge:
        """Gather what the diff must know. Above all, decide which entries are equal although their text differs."""
        if self._purpose.converges:
            reprinting.read_back(self._target, self._present, self._records)
        pairs = ((entry, self._present.by_key.get(entry.key)) for entry in self.wanted)
        differing = {entry.key: (entry, old) for entry, old in pairs if old and old.digest != entry.digest}
        adapted = self._old_names.adapted if self._old_names else set()
        differing = {key: pair for key, pair in differing.items() if key not in adapted}
        alterable = [entry for entry, _ in differing.values() if entry.kind in alterations.KINDS]
        described = self._renamed.described if self._renamed else alterations.Side(self._source, self.archive)
        sides = described, alterations.Side(self._target, self._present)
        altered = dict(alterations.find(*sides, alterable, self._dumper.currency, self._checks, self._scope.widths))
        for key in [key for key, each in altered.items() if each.extra and self._is_outdated(*differing[key])]:
            del altered[key]  # No stream has told of a dropped or renamed column, so the table is made anew.
        undecided = [pair for key, pair in differing.items() if key not in altered or altered[key].differs]
        undumped = {address for address in self._facts.identities if address not in self.archive.addresses}
        return Knowledge(
            self._records,
            self._reprinted([pair for pair in undecided if reprinting.may_be_reprinted(pair[0])]) | adapted,
            altered,
            self._scope.made_by_user,
            undumped - {entry.address for entry in self._closed},
            self._scope.whole,
            self._scope.streamed_by.keys(),
            self._sharing(),
            self._scope.vacant,
            bool(self._subscription.definition.left_tables),
        )

    def _is_outdated(self, entry: TocEntry, present: TocEntry) -> bool:
        """Whether this is an empty table that gets no rows, and that the source has changed since it was recorded."""
        record = self._records.get(entry.key)
        is_vacant = present.kind == "TABLE" and present.table in self._scope.vacant
        return is_vacant and record is not None and record.digest != entry.digest

    def _note_widened(self) -> None:
        """Store that each widened object stands for the source's own, so that a rollback leaves that as it is."""
        entries = (self.archive.by_key[key] for key in self._dumped_digests)
        equal = [entry.key for entry in entries if self._is_adopted(entry)]
        if pairs := {self._dumped_digests[key]: self._present.by_key[key].digest for key in equal}:
            objects.store_equal_digests(self._target.state, pairs)

    def _sharing(self) -> sharing.Sharing:
        if not (self._subscription.reverses and self._subscription.definition.narrowed and self._purpose.converges):
            return sharing.Sharing()
        queued = {step.identity for step in step_queue.read(self._target.state, *Stage)}
        coming = {entry.key for entry in self.wanted if self._facts.identities.get(entry.address, "") in queued}
        equal_digests = objects.equal_digests(self._target.state) | objects.equal_digests(self._source.state)
        return sharing.find(self.archive, self._present, self.wanted, self._records, coming, equal_digests)

    def _checks(self, entry: TocEntry) -> list[str]:
        record = self._records.get(entry.key)
        return [*(record.checks if record else ()), *self._facts.checks.get(entry.address, ())]

    def _reprinted(self, pairs: list[tuple[TocEntry, TocEntry]]) -> set[str]:
        """The keys of the entries whose two texts differ only in how the servers print them. See reprinting.py."""
        if not pairs:
            return set()
        target = self._target
        known = objects.equal_digests(target.state)
        if self._subscription.reverses:  # the forward subscription has stored its pairs on this source
            known |= objects.equal_digests(self._source.state)
        tried = set[str]().union(*known)
        untried = [entry for entry, old in pairs if entry.digest not in tried]
        if untried and self._purpose.converges and self._has_scratch:
            builder = Builder(self.archive, self._scope, self._facts, self._rights, converging=True)
            needed = [*(entry for entry in self.wanted if entry.kind == "EXTENSION"), *untried]
            spelled = reprinting.through_scratch(
                self._dumper, target, self._subscription, self.archive, needed, builder
            )
            objects.store_equal_digests(target.state, spelled)
            known |= set(map(frozenset, spelled.items()))
        dumped = self._dumped_digests if self._subscription.reverses else {}
        return {
            entry.key
            for entry, old in pairs
            for digest in (entry.digest, dumped.get(entry.key))
            if frozenset((digest, old.digest)) in known
        }

    # Planning

    def plan(self, failed: Collection[str] = ()) -> SchemaPlan:
        """Plan the steps. Entries with the keys in `failed` cannot be restored, so they and their dependents stay."""
        converging = self._purpose.converges
        lost = self.archive.with_dependents(entry for key in failed if (entry := self.archive.by_key.get(key)))
        closed = {entry.id for entry in self.archive.with_dependents(selection.closing(self.archive, lost))}
        source = self.archive.without(closed)
        diff = Diff(source, self._present, [entry for entry in self.wanted if entry.id not in closed], self._known)
        skipped = {*failed, *(entry.key for entry in lost)}
        changes, early = self._before_attaching(diff.changes(skipped | self._postponed()))
        plan = SchemaPlan(findings=list(self._unresolved(changes)), unalterable=dict(self._unalterable(changes)))
        plan.findings += self._old_names.findings() if self._old_names else ()
        plan.findings += (
            blocker(
                Code.SCHEMA, f"{entry.title} is of a kind that pgsub does not know, so its owner and grants may be lost"
            )
            for entry in self.wanted
            if entry.kind not in KNOWN
        )
        if not converging:
            plan.for_cutover = blocking(plan.findings)
            plan.findings = []
            plan.records = self._baseline(changes)
            changes = [change for change in changes if self._is_creation(change)]
        created = [change.entry for change in changes if change.action is Action.CREATE]
        builder = Builder(self.archive, self._scope, self._facts, self._rights, converging=converging, early=early)
        steps = list(builder.build(changes))
        is_ours = (lambda entry: diff.is_ours(entry) or self._is_adopted(entry)) if converging else None
        if converging or self._scope.creates:
            present = [entry for entry in self.wanted if entry.key not in skipped]
            steps += self._owners(builder, diff, plan) if converging else ()
            granting = access.Planner(self._acls, self.archive, self._scope, self._rights, converging=converging)
            rights = granting.plan(present, builder.placed, is_ours, self._records)
            steps = [
                replace(s, sql=f"{s.sql}\n{more}") if (more := rights.on_creation.get(s.creates)) else s for s in steps
            ]
            revokes, grants = (self._sparing_shared(each, builder, plan) for each in (rights.revokes, rights.grants))
            plan.steps = [*revokes, *steps, *self._database_steps(plan), *grants]
            plan.records += map(Record, rights.defaults)
            plan.findings += rights.findings if converging else ()
            plan.findings += roles.missing(
                self._source, self.wanted if converging else created, rights.roles, self._rights
            )
            for finding, is_urgent in roles.unassignable(self.archive, created, self._rights):
                (plan.findings if converging or is_urgent else plan.for_cutover).append(finding)
            plan.findings += self._hidden_mappings(created)
            plan.findings += [f for f in self._renamed.failures if f not in plan.findings] if self._renamed else ()
        plan.steps = [step for step in plan.steps if step.key not in skipped]
        removed = {c.old.key for c in changes if c.old and c.action in _REMOVING} - self.archive.by_key.keys()
        plan.records += [record for record in self.adopted() if record.key not in removed]
        plan.records += [self._record(c.entry, restored=True) for c in changes if c.action in _RESTORING]
        plan.dropped = [*removed, *self._obsolete_records()]
        return plan

    def _sparing_shared(self, privileges: list[Step], builder: Builder, plan: SchemaPlan) -> list[Step]:
        """Nothing tells on which side a privilege has changed. So those of shared objects are only reported."""
        if not (shared := self._known.sharing.shared):
            return privileges
        own = {entry.key for entry in self.wanted if entry.key not in shared or entry.id in builder.placed}
        spared = (step for step in privileges if step.key not in own)
        plan.findings += [
            warning(Code.SCHEMA, f"{step.problem}, which is still in use", target=step.sql) for step in spared
        ]
        return [step for step in privileges if step.key in own]

    def _postponed(self) -> set[str]:
        """The keys of the entries to leave for a later plan, since other workers are busy with their tables.

        That includes whatever needs such an entry that the target lacks. Row security does not wait, since rows arrive.
        """
        tables = {table for table, relids in self._scope.streamed_by.items() if not self.busy.isdisjoint(relids)}
        own = [e for e in self.archive if e.table in tables and e.kind not in _GUARDS and self._has_table(e)]
        lacking = [entry for entry in own if not self.is_present(entry)]
        keys = {entry.key for entry in (*own, *self.archive.with_dependents(lacking))}
        there = {table.table for table in self._present.tables.values() if table.key in keys}
        return keys | {entry.key for entry in self._present if entry.table in there and entry.kind not in _GUARDS}

    def _has_table(self, part: TocEntry) -> bool:
        table = self.archive.tables.get(part.table)
        return table is not None and self.is_present(table)

    def _unalterable(self, changes: list[EntryChange]) -> Iterator[tuple[int, str]]:
        for change in changes:
            table = self.archive.by_key.get(change.obstacle.key) if change.obstacle else None
            if change.action is Action.REFUSE and table and table.kind == "TABLE":
                yield table.table, f"{change.entry.title} {change.reason}"

    def prerequisites(self) -> tuple[list[Step], list[Record]]:
        """The steps and records for what a new column may need, such as a function or an extension.

        Types are not among them, since the follower creates those in stream order.
        """
        plan = self.plan()
        keys = {entry.key for entry in self.wanted if entry.kind in _PREREQUISITES and not self.is_present(entry)}
        steps = [step for step in plan.steps if step.key in keys and step.kind in _PREREQUISITES]
        return steps, [r for r in plan.records if r.key in keys]

    def _is_creation(self, change: EntryChange) -> bool:
        entry = change.entry
        if not self._scope.creates or entry.table in self._scope.made_by_user:
            return self._scope.creates and entry.kind.endswith("ATTACH") and self._purpose is Purpose.ADD
        describes = entry.kind == "COMMENT" and entry.name.startswith(("SCHEMA ", "EXTENSION ")) and self._scope.whole
        return (change.action is Action.CREATE and not change.old) or (describes and change.action is Action.REPLACE)

    def _before_attaching(self, changes: list[EntryChange]) -> tuple[list[EntryChange], set[int]]:
        """A new partition needs the indexes that its parent has already, or attaching it makes up names for them.

        Returns the changes in that order, and the ids of those indexes.
        """
        created = {c.entry.id: c.entry for c in changes if c.action is Action.CREATE}
        attachments = [c for c in changes if c.entry.id in created and c.entry.kind == "TABLE ATTACH"]
        attached = {change.entry.table for change in attachments}
        addresses = {entry.address for entry in created.values()}
        early = set[int]()
        for entry in (entry for entry in created.values() if entry.table in attached):
            root = self._facts.inherited.get(entry.address)
            while root in self._facts.inherited:
                root = self._facts.inherited[root]
            parent_has_it = root and root not in addresses and self._is_present_at(root)
            if parent_has_it:
                early.add(entry.id)
        if not early:
            return changes, early
        indexes = [c for c in changes if c.action is Action.CREATE and c.entry.id in early]
        adopted = [c for c in changes if c.entry.kind == "INDEX ATTACH" and not early.isdisjoint(c.entry.needs)]
        moved = set(map(id, (*indexes, *attachments, *adopted)))
        last = max(place for place, change in enumerate(changes) if change is attachments[-1])
        before, after = ([c for c in part if id(c) not in moved] for part in (changes[:last], changes[last:]))
        return [*before, *indexes, *attachments, *after], early

    def _is_present_at(self, address: tuple[int, int]) -> bool:
        entry = self.archive.addresses.get(address)
        return entry is not None and entry.key in self._present.by_key

    def _unresolved(self, changes: list[EntryChange]) -> Iterator[Finding]:
        for change in changes:
            if change.action in (Action.REFUSE, Action.LEAVE):
                level = blocker if change.action is Action.REFUSE else warning
                hint, statement = _advice(change)
                yield level(Code.SCHEMA, f"{change.entry.title} {change.reason}", hint, target=statement)

    def _owners(self, builder: Builder, diff: Diff, plan: SchemaPlan) -> Iterator[Step]:
        for entry in self.wanted:
            old = self._present.by_key.get(entry.key)
            if old and entry.has_owner and entry.owner != old.owner and entry.id not in builder.placed:
                problem = f"{entry.title} belongs to {old.owner} on the target, and to {entry.owner} on the source"
                if entry.key in self._known.sharing.shared or not (diff.is_ours(entry) or self._is_adopted(entry)):
                    plan.findings.append(warning(Code.OWNER, problem))
                elif statement := builder.ownership(entry):
                    yield Step(f"the owner of {entry.title}", statement, problem, hashed("owner", entry.key))
                else:
                    plan.findings.append(
                        blocker(Code.OWNER, problem, target=roles.membership(entry.owner, self._rights))
                    )

    def _database_steps(self, plan: SchemaPlan) -> list[Step]:
        if self._purpose is Purpose.ADD or not self._scope.whole:
            return []
        is_reverse = bool(self._subscription.reverses)
        found = database.plan(self._source, self._target, self._rights, self._records, is_reverse=is_reverse)
        plan.records += map(Record, found.keys)
        if self._purpose is Purpose.CREATE:  # no row depends on them, so only a cutover insists
            return [replace(step, optional=True) for step in found.steps]
        if self._purpose is Purpose.FOLLOW:
            return [replace(step, optional=step.optional or step.from_server) for step in found.steps]
        return found.steps

    def _hidden_mappings(self, created: list[TocEntry]) -> Iterator[Finding]:
        if any(entry.is_secret for entry in created) and (hidden := self._source.column(_HIDDEN_MAPPINGS)):
            message = f"the role cannot read the options of these user mappings on the source: {some(hidden)}"
            yield blocker(
                Code.SCHEMA,
                message,
                "Connect as a superuser, or leave them out with --skip-object and create them yourself.",
            )

    def omissions(self) -> Iterator[Finding]:
        """Warn of what the selected tables have on the source, and will lack on the target."""
        if titles := [entry.title for entry in self._incomplete]:
            yield warning(
                Code.LEFT_OUT, f"these are left out, since they need a table that is not selected: {some(titles)}"
            )
        if titles := [entry.title for entry in self._closed]:
            yield warning(
                Code.LEFT_OUT, f"these are left out, or they would open what a restrictive policy hides: {some(titles)}"
            )

    def remarks(self) -> Iterator[Finding]:
        """What a user should know before the move."""
        titles = [entry.title for entry in self._skipped if entry.kind not in ANNOTATIONS]
        yield from skipping.listing(self._source, self._scope.skipped, titles)
        yield from self.omissions()
        if self._old_names:
            yield from (finding for finding in self._old_names.findings() if finding.level != "blocker")
        if self._scope.schemas is None and self._purpose is not Purpose.ADD:
            yield from access.public_lost_create(self._acls)
            if names := self._source.column(_SUBSCRIPTIONS):
                hint = "Create them on the target after the cutover, or they would apply their changes a second time."
                yield warning(Code.LEFT_OUT, f"the source's own subscriptions are not restored: {some(names)}", hint)

    # Remembering

    def _is_adopted(self, entry: TocEntry) -> bool:
        """An object that is equal on both sides counts as the source's from then on."""
        old = self._present.by_key.get(entry.key)
        if old is None or self._purpose is Purpose.ADD or (entry.kind in _SHARED and self._scope.schemas is not None):
            return False
        return is_equal(entry, old, self._known)

    def adopted(self) -> list[Record]:
        """The records that are new or have changed, for objects that both sides have."""
        latest = dict(self._records)
        for entry in filter(self._is_adopted, self.wanted):
            if (record := self._record(entry, restored=False)) != latest.get(entry.key):
                latest[entry.key] = record
        return [record for key, record in latest.items() if record != self._stored.get(key)]

    def _obsolete_records(self) -> list[str]:
        """The keys of records whose objects have been renamed or dropped in stream order."""
        if not self._purpose.converges:
            return []
        exists = ChainMap(self.archive.by_key, self._present.by_key)
        return [
            key for key, r in self._stored.items() if key not in self._records or (r.identity and key not in exists)
        ]

    def _record(self, entry: TocEntry, *, restored: bool) -> Record:
        late = entry.kind in ("INDEX", "CONSTRAINT", "FK CONSTRAINT", "TRIGGER", "INDEX ATTACH")
        is_plain = late and entry.address not in self._facts.with_expressions
        may_differ = reprinting.may_be_reprinted(entry) and (not is_plain or entry.table in self._scope.made_by_user)
        unspelled = restored and may_differ and (self._purpose.converges or not self._has_scratch)
        digest = "" if entry.is_secret else entry.digest
        checks = tuple(sorted(set(self._checks(entry))))
        identity = self._facts.identities.get(rekeying.subject(self.archive, entry), "")
        return Record(entry.key, *entry.address, digest, checks, unspelled=unspelled, identity=identity)

    def _baseline(self, changes: list[EntryChange]) -> list[Record]:
        """The first records of a reverse subscription, which takes over those of the forward one.

        It carries back only what changes after its start, so a difference that exists now is recorded as accepted.
        """
        if not self._subscription.reverses or self._purpose is not Purpose.CREATE or not layout.version(self._source):
            return []
        forward = {} if self._renamed else objects.read(self._source.state)  # whose keys are of other names
        differing = [c.entry for c in changes if c.entry.key in self.archive.by_key and c.entry.key not in forward]
        inherited = [
            self._record(e, restored=False) if (e := self.archive.by_key.get(key)) else Record(key) for key in forward
        ]
        return [*inherited, *(Record(entry.key, digest=entry.digest, accepted=True) for entry in differing)]


_GUARDS = ("POLICY", "ROW SECURITY")
_PREREQUISITES: tuple[str, ...] = (
    "SCHEMA",
    "EXTENSION",
    "FUNCTION",
    "COLLATION",
    "OPERATOR",
    "CAST",
    "TEXT SEARCH DICTIONARY",
)
_PREREQUISITES += ("TEXT SEARCH CONFIGURATION", "VIEW")  # which a regconfig or a regclass in a row may name
_RESTORING = (Action.CREATE, Action.REPLACE, Action.RENAME)
_REMOVING = (Action.DROP, Action.DROP_LAST, Action.RENAME)
_LOCKED = """SELECT relation FROM pg_locks JOIN pg_database d ON d.oid = database
             WHERE mode = 'AccessExclusiveLock' AND relation IS NOT NULL AND datname = current_database()"""
_TEMPORARY = "SELECT tableoid, oid FROM pg_namespace WHERE nspname ~ '^pg_temp_'"
_NO_DATABASE_OWNERS = """SELECT rolname FROM pg_roles r JOIN pg_database ON datname = current_database()
                         WHERE rolname = ANY ($1) AND rolcanlogin AND NOT pg_has_role(r.oid, datdba, 'USAGE')"""
_AS_PACKAGED = """SELECT obj_description(e.oid, 'pg_extension') = comment
                  FROM pg_extension e JOIN pg_available_extensions ON name = extname WHERE name = $1"""
_SUBSCRIPTIONS = """SELECT subname FROM pg_subscription JOIN pg_database d ON d.oid = subdbid
                    WHERE datname = current_database() ORDER BY 1"""
_HIDDEN_MAPPINGS = """
    SELECT usename || ' on ' || srvname FROM pg_user_mappings JOIN pg_foreign_server s USING (srvname)
    WHERE umoptions IS NULL AND NOT current_setting('is_superuser')::bool
      AND NOT (usename = current_user OR (umuser = 0 AND pg_has_role(srvowner, 'USAGE'))) ORDER BY 1"""


def _advice(change: EntryChange) -> tuple[str, str]:
    """Return a hint and SQL for a difference that pgsub does not remove itself."""
    entry = change.entry
    old = change.old
    if old is None or entry.is_secret:
        return "", ""
    if entry is old:
        return "", "" if entry.kind in TABLES and change.action is Action.LEAVE else old.undo
    if alteration := change.alteration:
        names = [*(each.problem for each in alteration.possible), *alteration.impossible]
        return f"It differs in its {some(list(dict.fromkeys(names)))}.", script(alteration.possible)
    if entry.kind in (*TABLES, "TYPE", "DOMAIN") or not old.undo:
        return "", ""
    return f"The target has: {old.create}"[:1000], f"{old.undo} {entry.create}"


def held_back(steps: list[Step]) -> Iterator[Finding]:
    if titles := [step.title for step in steps if step.stage is Stage.CUTOVER and step.creates]:
        yield warning(
            Code.AT_CUTOVER, f"these would act on replicated rows, so they are held back until cutover: {some(titles)}"
        )
