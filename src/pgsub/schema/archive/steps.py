"""From changes to steps: the SQL of each, and the stage at which it runs. No I/O.

Access opens last. An object loses its default privileges in the step that creates it, policies come before any row,
and a grant that may depend on other tables' rows waits until every table is ready.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace

from pgsub.core.codes import Code
from pgsub.model.statements import Kind, quoted
from pgsub.schema.archive.catalog import Facts
from pgsub.schema.archive.diff import Action, EntryChange, constraint_name
from pgsub.schema.archive.selection import Scope
from pgsub.schema.archive.toc import ROUTINES, TABLES, Address, Archive, TocEntry, cut
from pgsub.state.step_queue import CHECK, QueuedStep, Stage

_INDEXES = ("INDEX", "CONSTRAINT", "INDEX ATTACH")
_AT_ONCE: tuple[Stage, frozenset[int]] = (Stage.PRE_DATA, frozenset())
_RELAXING = (Kind.DROP_CHECK, Kind.LOOSEN, Kind.ADD_LABEL, Kind.ADD_COLUMN)
_AFTER_ROWS = (*_INDEXES, "FK CONSTRAINT", "TRIGGER", "RULE")


@dataclass(frozen=True, slots=True)
class Step:
    title: str
    sql: str
    problem: str  # the difference that it removes. Empty if it only serves another step.
    key: str = ""  # of its entry
    stage: Stage = Stage.PRE_DATA
    kind: str = ""  # of the entry that it creates, drops or alters. A comment on an event trigger counts as that.
    creates: str = ""  # the key of the entry that it creates
    needs: frozenset[int] = frozenset()  # the subscribed tables that must be ready first
    identity: str | None = None
    validation: str | None = None  # what follows once it has committed
    owner: int | None = None  # the role to run it as
    secret: bool = False  # its SQL is never shown or stored
    optional: bool = False  # its failure is worth a warning, and no more
    from_server: bool = False  # it is no part of the source's database, so only a cutover insists on it
    relaxes: bool = False  # it rejects no row, so it may run before the stream has caught up
    adds_label: bool = False  # to an enum
    adds_check: bool = False
    code: Code = Code.SCHEMA  # of the finding that it becomes if it fails

    @property
    def queued(self) -> QueuedStep:
        kind = CHECK if self.adds_check else self.kind
        return QueuedStep(
            self.stage, sorted(self.needs), self.title, self.identity, self.sql, self.validation, self.owner, kind
        )

    @property
    def shown(self) -> str:
        return "" if self.secret else self.sql + (f" {self.validation};" if self.validation else "")


@dataclass(frozen=True)
class Rights:
    """What pgsub's role can do on the target."""

    user: str = "pgsub"
    superuser: bool = True
    roles: Mapping[str, int] = field(default_factory=dict)  # all that exist, with their OIDs
    assignable: set[str] = field(default_factory=set)  # those that it can give an object to
    trusted: set[str] = field(default_factory=set)  # those that have its rights already
    tablespaces: set[str] = field(default_factory=set)
    closed: set[tuple[str, str]] = field(default_factory=set)  # each owner and schema in which that may not create


class Builder:
    def __init__(
        self,
        source: Archive,
        scope: Scope,
        facts: Facts,
        rights: Rights,
        *,
        converging: bool,
        early: Collection[int] = (),
    ) -> None:
        """When `converging`, the tables have their rows, and only what would act on them waits.

        The entries with the ids in `early` come before the rows, whatever they are.
        """
        self._early = early
        self._source = source
        self._scope = scope
        self._facts = facts
        self._rights = rights
        self._converging = converging
        self.placed: dict[int, tuple[Stage, frozenset[int]]] = {}  # of each entry that is created

    def build(self, changes: Iterable[EntryChange]) -> Iterator[Step]:
        for change in changes:
            yield from (replace(step, kind=step.kind or change.entry.kind) for step in self._steps(change))

    def _steps(self, change: EntryChange) -> Iterator[Step]:
        entry = change.entry
        old = change.old
        if change.action is Action.CREATE:
            yield from self._create(change)
        elif change.action is Action.ALTER:
            yield from self._alter(change)
        elif change.action in (Action.DROP, Action.DROP_LAST) and entry.undo:
            yield self._drop(change)
        elif change.action is Action.REPLACE:
            problem = f"{entry.title} differs on the target"
            yield Step(entry.title, self._replacement(entry), problem, entry.key, relaxes=entry.kind in ROUTINES)
        elif change.action is Action.RENAME and old:
            yield Step(entry.title, _renaming(old, entry), f"{entry.title} is {old.title} on the target", entry.key)

    def _drop(self, change: EntryChange) -> Step:
        entry = change.entry
        for_good = entry.key not in self._source.by_key
        if for_good:
            problem = f"{entry.title} has been dropped on the source"
        else:
            problem = f"{entry.title} differs on the target" if change.cause == entry.key else ""
        rejects_rows = entry.kind in (*_INDEXES, "FK CONSTRAINT", "CHECK CONSTRAINT")
        return Step(entry.title, entry.undo, problem, change.cause, relaxes=for_good and rejects_rows)

    def _create(self, change: EntryChange) -> Iterator[Step]:
        entry = change.entry
        stage, needs = self.placed[entry.id] = self._place(entry)
        statement = self.creation(entry)
        validation = None
        identity = self._facts.identities.get(entry.address)
        if stage is Stage.CONCURRENT:
            if entry.kind != "INDEX":  # it needs such an index, and comes with a later plan
                return
            statement = statement.replace(" INDEX ", " INDEX CONCURRENTLY ", 1)
            identity = entry.label
        if entry.address in self._facts.validations and (stage is not Stage.PRE_DATA or self._scope.syncing):
            needs = self._rows_needed(entry) | needs
            statement = statement.removesuffix(";") + " NOT VALID;"
            validation = self._facts.validations[entry.address]
        step = Step(
            entry.title,
            statement,
            "" if change.old else f"the target lacks {entry.title}",
            change.cause or entry.key,
            stage,
            kind="EVENT TRIGGER" if any(each.kind == "EVENT TRIGGER" for each in self._source.needs(entry)) else "",
            creates=entry.key,
            needs=needs,
            identity=identity,
            validation=validation,
            owner=self.evaluator(entry),
            secret=entry.is_secret,
        )
        key = self._facts.keys.get(entry.address)
        if key and stage is Stage.INDEXES and statement.endswith(f" {key.definition};") and ";\n" not in statement:
            # As a bare index, a large table's key is built beside its other indexes.
            yield replace(step, identity=key.identity, sql=f"{key.index};")
            step = replace(step, sql=key.constraint, kind="CONSTRAINT USING INDEX")
        if step.owner and (entry.owner, entry.schema) in self._rights.closed:
            grant, revoke = (
                replace(step, sql=sql, owner=None, creates="", identity=None) for sql in _temporary_create_right(entry)
            )
            yield from (grant, step, revoke)
        else:
            yield step

    def evaluator(self, entry: TocEntry) -> int | None:
        """The role that must run an entry's SQL, or None for pgsub's own.

        Creating a table evaluates the constant parts of its expressions, which may call its owner's functions.
        """
        evaluates = entry.kind == "TABLE" and entry.table in self._facts.evaluating
        if entry.kind == "TABLE ATTACH":  # attaching evaluates the parent's partition key
            tables = self._source.needs(entry)
            have_one_owner = {table.owner for table in tables} == {entry.owner}
            evaluates = have_one_owner and any(table.table in self._facts.evaluating for table in tables)
        return self._rights.roles[entry.owner] if evaluates and self._is_less_privileged(entry.owner) else None

    def _is_less_privileged(self, owner: str) -> bool:
        """Whether pgsub can act as this owner, and would lend it more rights by running its code as itself."""
        return owner in self._rights.assignable and owner not in self._rights.trusted

    def creation(self, entry: TocEntry) -> str:
        statement = entry.create
        if entry.kind == "TABLE" and entry.table in self._facts.unlogged_roots:  # no effect, and refused by 18
            statement = statement.replace("CREATE UNLOGGED TABLE", "CREATE TABLE", 1)
        defaults = {}
        if entry.access_method and entry.says("\nPARTITION BY "):  # it ignores the session's default
            statement += f"\nALTER {entry.subject} SET ACCESS METHOD {quoted(entry.access_method)};"
        elif entry.access_method not in ("", "heap"):
            defaults["default_table_access_method"] = entry.access_method
        if entry.tablespace in self._rights.tablespaces and entry.kind != "FK CONSTRAINT":
            defaults["default_tablespace"] = entry.tablespace
        for name, value in defaults.items():
            statement = f"SET {name} = {quoted(value)};\n{statement}\nRESET {name};"
        if entry.has_owner and (entry.owner != self._rights.user or entry.is_public):
            statement += f"\n{self.ownership(entry)}".rstrip()
        return statement

    def ownership(self, entry: TocEntry) -> str:
        """The SQL that gives an entry its owner, or nothing if pgsub's role cannot.

        Unless a superuser does this, the new owner needs CREATE on the schema, so it may be granted for that moment.
        """
        if entry.owner not in self._rights.assignable:
            return ""
        statement = f"ALTER {entry.subject} OWNER TO {quoted(entry.owner)};"
        if self._rights.superuser or (entry.owner, entry.schema) not in self._rights.closed or self.evaluator(entry):
            return statement
        grant, revoke = _temporary_create_right(entry)
        return f"{grant} {statement} {revoke}"

    def _place(self, entry: TocEntry) -> tuple[Stage, frozenset[int]]:
        """Decide the stage at which an entry is created, and the subscribed tables that it waits for."""
        if entry.id in self._early or self._is_index_of_parent(entry):
            return _AT_ONCE
        scope = self._scope
        before = [self.placed[number] for number in entry.needs if number in self.placed]
        stages = {stage for stage, _ in before}
        needs = frozenset[int]().union(*(tables for _, tables in before))
        if entry.kind in _AFTER_ROWS and entry.kind != "INDEX ATTACH":
            needs |= self._rows_needed(entry)
        is_set_aside = scope.syncing and self._facts.identities.get(entry.address) in scope.syncing.set_aside
        if Stage.CUTOVER in stages or is_set_aside or self._is_held_back(entry, needs):
            return Stage.CUTOVER, needs
        if scope.syncing:
            return self._place_while_following(entry, stages, needs, scope.syncing.unready)
        if self._converging or not scope.copies:
            return _AT_ONCE
        return _after_rows(entry, stages, needs)

    def _is_index_of_parent(self, entry: TocEntry) -> bool:
        """Such an index is empty. If it waited for all partitions, so would the attachment of each of theirs."""
        is_index = entry.kind in ("INDEX", "CONSTRAINT") and len(self._scope.streamed_by.get(entry.table, ())) > 1
        waits = any(self.placed.get(number, _AT_ONCE) != _AT_ONCE for number in entry.needs)
        return is_index and not waits and not self._converging

    def _place_while_following(
        self, entry: TocEntry, stages: set[Stage], needs: frozenset[int], unready: set[int]
    ) -> tuple[Stage, frozenset[int]]:
        """Place an entry under --follow-ddl, where it waits only for tables that are still being copied.

        `stages` are the stages of the entries that it needs.
        """
        if Stage.CONCURRENT in stages:
            return Stage.CONCURRENT, needs
        if not needs.isdisjoint(unready) or (unready and _opens_rows(entry, stages)):
            return _after_rows(entry, stages, needs)
        if needs and self._is_long_to_build(entry):
            return Stage.CONCURRENT, needs
        return _AT_ONCE

    def _rows_needed(self, entry: TocEntry) -> frozenset[int]:
        """The subscribed tables that bring the rows of an entry's table, and of the tables that it refers to."""
        tables = (entry.table, *(each.table for each in self._source.needs(entry) if each.kind in TABLES))
        return frozenset[int]().union(*(self._scope.streamed_by.get(table, ()) for table in tables))

    def _is_long_to_build(self, entry: TocEntry) -> bool:
        """Whether this is an index that can be built concurrently, on a table that is large enough to need that."""
        is_plain = entry.kind == "INDEX" and not entry.says(";\n") and not entry.tablespace
        return is_plain and entry.table in self._scope.large and not entry.says(" ON ONLY ")

    def _is_held_back(self, entry: TocEntry, needs: frozenset[int]) -> bool:
        """Whether an entry must wait for the cutover.

        A trigger or a rule that fired on replicated rows would repeat what arrives in the stream anyway. A foreign key
        may need rows that the stream does not bring.
        """
        may_lack_rows = bool(needs & self._scope.partial) or entry.address in self._facts.to_configuration
        if entry.kind == "FK CONSTRAINT" and may_lack_rows:
            return True
        reacts = entry.kind in ("TRIGGER", "FK CONSTRAINT") or entry.create.startswith("CREATE RULE")
        fires = entry.address in self._facts.acting or not self._scope.silenced
        return entry.kind == "EVENT TRIGGER" or (reacts and fires and bool(needs))

    def _replacement(self, entry: TocEntry) -> str:
        if entry.kind == "EXTENSION":
            return f"ALTER {entry.subject} SET SCHEMA {cut(entry.create, ' WITH SCHEMA ')[1]}"
        if not entry.create.startswith("CREATE "):
            return entry.create
        rules = [each.create for each in self._source.needed_by(entry) if each.is_query_of_view]
        return " ".join(rules) or entry.create.replace("CREATE ", "CREATE OR REPLACE ", 1)

    def _alter(self, change: EntryChange) -> Iterator[Step]:
        entry = change.entry
        present = change.old
        alteration = change.alteration
        assert present and alteration
        owner = self._rights.roles[present.owner] if self._is_less_privileged(present.owner) else None
        for each in alteration.possible:
            how = "has on the target a former" if each.kind is Kind.DROP_CHECK else "differs on the target in its"
            step = Step(entry.title, f"{each.sql};", f"{entry.title} {how} {each.problem}", entry.key)
            if each.kind is Kind.ADD_CHECK:
                step = replace(step, needs=self._rows_needed(entry))
                yield self._added_check(step, each.column, alteration.checks[each.column])
            elif each.kind is Kind.SET_NOT_NULL:  # which evaluates the table's checks
                yield replace(step, owner=owner)
            else:
                yield replace(step, relaxes=each.kind in _RELAXING, adds_label=each.kind is Kind.ADD_LABEL)

    def _added_check(self, step: Step, name: str, address: Address) -> Step:
        """Place a new check. It may reject older rows in the stream, so a cutover adds it once the stream has ended.

        --follow-ddl adds it at once, and leaves it for the cutover only after it has failed.
        """
        identity = self._facts.identities.get(address)
        syncing = self._scope.syncing
        stage = Stage.PRE_DATA if syncing and identity not in syncing.set_aside else Stage.CUTOVER
        step = replace(step, stage=stage, identity=identity, title=identity or step.title, adds_check=True)
        holder, _ = cut(step.sql, " ADD CONSTRAINT ")
        if syncing:  # an earlier plan may have added it, and never got to validate it
            step = replace(step, sql=f"{holder} DROP CONSTRAINT IF EXISTS {quoted(name)}; {step.sql}")
        if step.sql.endswith((" NOT VALID;", " NOT ENFORCED;")):
            return step
        validation = f"{holder} VALIDATE CONSTRAINT {quoted(name)}"
        return replace(step, sql=step.sql.removesuffix(";") + " NOT VALID;", validation=validation)


def _opens_rows(entry: TocEntry, stages: set[Stage]) -> bool:
    """Whether an entry must wait until every table is ready. A publication would send the copy's rows."""
    return Stage.ACCESS in stages or entry.kind.startswith("PUBLICATION")


def _after_rows(entry: TocEntry, stages: set[Stage], needs: frozenset[int]) -> tuple[Stage, frozenset[int]]:
    if _opens_rows(entry, stages):
        return Stage.ACCESS, frozenset()
    if not needs:
        return _AT_ONCE
    by_its_worker = entry.kind in ("INDEX", "CONSTRAINT") and len(needs) == 1 and Stage.POST_DATA not in stages
    return Stage.INDEXES if by_its_worker else Stage.POST_DATA, needs


def _temporary_create_right(entry: TocEntry) -> tuple[str, str]:
    right = f"CREATE ON SCHEMA {quoted(entry.schema)}"
    owner = quoted(entry.owner)
    return f"GRANT {right} TO {owner};", f"REVOKE {right} FROM {owner};"


def _renaming(old: TocEntry, new: TocEntry) -> str:
    if old.kind.endswith("CONSTRAINT"):
        table = cut(old.drop, " DROP CONSTRAINT ")[0].replace(" ONLY ", " ", 1)
        return f"{table} RENAME CONSTRAINT {constraint_name(old)} TO {constraint_name(new)};"
    kind, qualified = cut(old.subject, " ")
    (old_schema, old_rest) = cut(qualified, ".")
    (new_schema, new_rest) = cut(cut(new.subject, " ")[1], ".")
    old_name = cut(old_rest, "(")[0]
    new_name = cut(new_rest, "(")[0]
    arguments = old_rest.removeprefix(old_name)
    rename = f"ALTER {old.subject} RENAME TO {new_name};" if old_name != new_name else ""
    move = f"ALTER {kind} {old_schema}.{new_name}{arguments} SET SCHEMA {new_schema};"
    create = f"CREATE SCHEMA IF NOT EXISTS {new_schema};"
    return f"{rename} {create} {move}".strip() if old_schema != new_schema else rename
