"""What separates the target's archive from the source's. No I/O.

Create what is missing. Drop what differs, with its dependents, and create it again. Three rules limit that: only what
has come from the source is dropped, never a table that holds rows, and never with CASCADE. What cannot be dropped is
replaced, altered or renamed in place, and otherwise refused.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto

from pgsub.schema.archive.alterations import Alteration
from pgsub.schema.archive.sharing import Sharing
from pgsub.schema.archive.toc import ANNOTATIONS, ROUTINES, TABLES, VIEWS, Address, Archive, TocEntry, cut
from pgsub.state.objects import Record

_SET_AGAIN = ("COMMENT", "SECURITY LABEL", "DEFAULT", "SEQUENCE OWNED BY")  # by running their SQL once more
_REPLACEABLE = (*ROUTINES, "AGGREGATE", "VIEW", "EXTENSION")
_RENAMEABLE = (*ROUTINES, "TYPE", "DOMAIN", "SEQUENCE", "COLLATION")  # a table may depend on them
_READERS = (*VIEWS, *ROUTINES, "RULE", "TRIGGER", "POLICY", "PUBLICATION TABLE")  # they fix their columns' types
_BUILT = ("INDEX", "CONSTRAINT", "FK CONSTRAINT")  # making one again would read the whole table


class Action(Enum):
    CREATE = auto()
    REPLACE = auto()
    ALTER = auto()
    RENAME = auto()
    DROP = auto()
    DROP_LAST = auto()  # once other changes have freed it
    REFUSE = auto()  # a difference that pgsub cannot carry
    LEAVE = auto()  # a difference that is taken to be meant


@dataclass(frozen=True, slots=True)
class EntryChange:
    action: Action
    entry: TocEntry  # the source's, unless only the target has it
    old: TocEntry | None = None  # the target's
    alteration: Alteration | None = None
    reason: str = ""
    obstacle: TocEntry | None = None  # the target's entry that keeps this one from being dropped
    cause: str = ""  # the key of the entry for whose sake this one is dropped and created again


@dataclass(frozen=True)
class Knowledge:
    """All that the diff needs beside the two archives."""

    records: Mapping[str, Record] = field(default_factory=dict)
    reprinted: Collection[str] = ()  # the keys of entries that are equal, though their text is not
    alterations: Mapping[str, Alteration] = field(default_factory=dict)
    made_by_user: Collection[int] = ()  # the source's tables that the user has created on the target
    hidden: Collection[Address] = ()  # what the source has, and its archive leaves out
    whole: bool = True
    streamed: Collection[int] = ()  # the source's tables whose rows the stream brings
    sharing: Sharing = field(default_factory=Sharing)
    vacant: Collection[int] = ()  # the target's empty tables that get no rows
    has_unmoved_rows: bool = False  # whether the target is the old database, and has the only copy of some rows


def is_equal(entry: TocEntry, old: TocEntry, known: Knowledge) -> bool:
    alteration = known.alterations.get(entry.key)
    return entry.digest == old.digest or entry.key in known.reprinted or bool(alteration and not alteration.differs)


class Diff:
    def __init__(self, source: Archive, target: Archive, wanted: Sequence[TocEntry], known: Knowledge) -> None:
        self._source = source
        self._target = target
        self._known = known
        self._wanted = {entry.key: entry for entry in wanted}
        self._by_address = {(r.catalog, r.oid): r for r in known.records.values() if r.oid and not r.accepted}
        self._target_only = [entry for entry in target if entry.key not in source.by_key]
        self._renamed: set[str] = set()  # keys on the target
        self._excused: set[int] = set()  # entries that the user has made under another name
        self._twins: defaultdict[str, list[TocEntry]] = defaultdict(list)  # what differs only by its name
        for entry in (entry for entry in self._target_only if entry.kind in _BUILT):
            self._twins[_body(entry)].append(entry)
        self._dropping: dict[str, EntryChange] = {}
        self._entangled: set[str] = set()  # causes whose dependents overlap

    def changes(self, skipping: Collection[str] = ()) -> list[EntryChange]:
        """Return the changes in the order in which they run. Entries with the keys in `skipping` stay as they are."""
        changes = [
            change
            for entry in self._wanted.values()
            if entry.key not in skipping and not self._is_accepted(entry)
            for change in self._diff_wanted(entry)
        ]
        changes += [
            change
            for entry in self._target_only
            if entry.key not in skipping
            for change in self._diff_target_only(entry)
        ]
        drops = [self._dropping[entry.key] for entry in reversed(list(self._target)) if entry.key in self._dropping]
        by_key = defaultdict(list)
        for change in changes:
            by_key[change.entry.key].append(change)
        for drop in drops:
            if again := self._wanted.get(drop.entry.key):
                by_key[again.key] = [EntryChange(Action.CREATE, again, drop.entry, cause=drop.cause)]
        first: list[EntryChange] = []
        for drop in reversed([d for d in drops if d.action is Action.DROP and not self._goes_with_parent(d.entry)]):
            # Where nothing else is involved, an object is dropped just before it is created again.
            is_alone = (
                drop.cause in self._wanted
                and drop.cause not in self._entangled
                and not self._has_attached_indexes(drop.cause)
            )
            (by_key[drop.cause] if is_alone else first).insert(0, drop)
        keys = (*self._wanted, *(entry.key for entry in self._target_only))
        in_order = [change for key in keys for change in by_key.get(key, ())]
        return [
            *first,
            *(change for change in in_order if change.action is Action.RENAME),
            *(change for change in in_order if change.action is not Action.RENAME),
            *(drop for drop in drops if drop.action is Action.DROP_LAST),
        ]

    def _has_attached_indexes(self, key: str) -> bool:
        return any(each.kind == "INDEX ATTACH" for each in self._target.needed_by(self._target.by_key[key]))

    def is_ours(self, entry: TocEntry) -> bool:
        """Whether the target's object of this name has come from the source."""
        record = self._known.records.get(entry.key)
        if entry.table and entry.table not in self._known.made_by_user:
            return True
        return bool(record and not record.accepted) or entry.address in self._by_address

    def _is_accepted(self, entry: TocEntry) -> bool:
        record = self._known.records.get(entry.key)
        is_accepted = bool(record and record.accepted and record.digest == entry.digest)
        return is_accepted or entry.key in self._known.sharing.unchanged

    def _diff_wanted(self, entry: TocEntry) -> Iterator[EntryChange]:
        old = self._target.by_key.get(entry.key)
        alteration = self._known.alterations.get(entry.key)
        if old is None:
            yield from self._diff_missing(entry)
        elif not is_equal(entry, old, self._known):
            yield from self._diff_different(entry, old, alteration)
        if alteration and alteration.extra and entry.table not in self._known.made_by_user:
            yield EntryChange(Action.LEAVE, entry, old, reason=f"has on the target {', '.join(alteration.extra)}")

    def _diff_missing(self, entry: TocEntry) -> Iterator[EntryChange]:
        """Create an entry that the target lacks, unless the target has the same object under another name."""
        record = self._by_address.get(entry.address) if entry.kind in _RENAMEABLE else None
        former = self._target.by_key.get(record.key) if record and record.key not in self._source.by_key else None
        twins = self._twins[_body(entry)] if entry.kind in _BUILT else []
        twin = twins.pop(0) if twins else None
        if twin and (twin.key in self._known.records or (self._has_parent(twin) and self.is_ours(entry))):
            former = twin
        if former:
            self._renamed.add(former.key)
            yield EntryChange(Action.RENAME, entry, former)
            if entry.kind in ROUTINES:
                yield EntryChange(Action.REPLACE, entry, former)
        elif twin and entry.table in self._known.made_by_user:
            self._renamed.add(twin.key)
            self._excused.add(entry.id)
        elif entry.kind not in ANNOTATIONS or self._excused.isdisjoint(entry.needs):
            yield EntryChange(Action.CREATE, entry)

    def _diff_different(self, entry: TocEntry, old: TocEntry, alteration: Alteration | None) -> Iterator[EntryChange]:
        record = self._known.records.get(entry.key)
        same_object = record is not None and (record.catalog, record.oid) == entry.address
        on_users_table = entry.table in self._known.made_by_user
        if not self.is_ours(entry) and entry.kind not in ("COMMENT", "SECURITY LABEL"):
            action = Action.LEAVE if on_users_table and entry.kind != "POLICY" else Action.REFUSE
            yield EntryChange(action, entry, old, alteration, "differs on the target, where pgsub has not created it")
        elif alteration and not alteration.impossible:
            if any(change.clears for change in alteration.possible):
                self._drop_readers(old)
            yield EntryChange(Action.ALTER, entry, old, alteration)
        elif entry.key in self._known.sharing.contested:
            reason = "has changed on the source, and the tables that have stayed on the target rely on their own"
            yield EntryChange(Action.REFUSE, entry, old, reason=reason)
        elif entry.kind in _SET_AGAIN or entry.kind == "EXTENSION" or (entry.kind in ROUTINES and same_object):
            yield EntryChange(Action.REPLACE, entry, old)
        elif not (obstacle := self._drop(old)):
            return
        elif entry.kind in _REPLACEABLE:
            yield EntryChange(Action.REPLACE, entry, old)
        elif alteration:
            yield EntryChange(Action.ALTER, entry, old, alteration)
            reason = f"differs on the target in its {', '.join(alteration.impossible)}"
            is_unfollowed = self._known.has_unmoved_rows and entry.table not in self._known.streamed
            action = Action.LEAVE if on_users_table and not is_unfollowed else Action.REFUSE
            yield EntryChange(action, entry, old, reason=reason, obstacle=obstacle)
        else:
            reason = f"differs on the target, where {obstacle.title} needs it"
            yield EntryChange(Action.REFUSE, entry, old, reason=reason, obstacle=obstacle)

    def _diff_target_only(self, entry: TocEntry) -> Iterator[EntryChange]:
        """Drop an entry that only the target has if it has come from the source. Otherwise report it."""
        record = self._known.records.get(entry.key)
        if entry.key in self._renamed or entry.kind == "INDEX ATTACH" or entry.is_public:
            return
        if record and (record.catalog, record.oid) in self._known.hidden:
            return
        holders = [each for each in self._target.needs(entry) if each.key not in self._source.by_key]
        if entry.kind in ANNOTATIONS and any(each.key in self._renamed for each in holders):
            return
        if entry.table and entry.kind not in TABLES and self._stays(entry.table):
            return
        if entry.key in self._known.sharing.shared:
            return
        if record and not record.accepted and not self._holds_rows(entry):
            if obstacle := self._drop(entry):
                reason = f"has been dropped on the source, and {obstacle.title} on the target needs it"
                yield EntryChange(Action.REFUSE, entry, entry, reason=reason, obstacle=obstacle)
        elif record and any(each.kind == "TABLE ATTACH" for each in self._target.needed_by(entry)):
            yield EntryChange(
                Action.REFUSE, entry, entry, reason="has been dropped on the source, and is still a partition"
            )
        elif entry.kind == "POLICY" and not entry.says(" AS RESTRICTIVE ") and self._is_subscribed(entry.table):
            yield EntryChange(Action.REFUSE, entry, entry, reason="is only on the target, and may open rows")
        elif entry.kind not in ANNOTATIONS and self._is_in_scope(entry):
            yield EntryChange(Action.LEAVE, entry, entry, reason="is only on the target")

    def _is_in_scope(self, entry: TocEntry) -> bool:
        """Whether an entry of the target is part of a subscribed table, or else the whole database moves."""
        if entry.table and entry.kind not in TABLES:
            return self._is_subscribed(entry.table)
        return self._known.whole

    def _table(self, oid: int) -> TocEntry | None:
        return self._target.tables.get(oid)

    def _stays(self, oid: int) -> bool:
        """Whether a table of the target is none of the source's, and keeps all its parts."""
        table = self._table(oid)
        return not table or table.key not in self._source.by_key

    def _is_subscribed(self, oid: int) -> bool:
        table = self._table(oid)
        wanted = self._wanted.get(table.key) if table else None
        return bool(wanted and self.is_ours(wanted))

    def _holds_rows(self, entry: TocEntry) -> bool:
        """Whether dropping this entry would lose replicated rows.

        An unlogged table gets its rows only at cutover, and a partitioned table has them in tables that depend on it.
        """
        if entry.kind != "TABLE" or entry.says("\nPARTITION BY ") or entry.table in self._known.vacant:
            return False
        if self._known.has_unmoved_rows:
            return True
        wanted = self._wanted.get(entry.key)
        return not entry.create.startswith("CREATE UNLOGGED") or bool(wanted and wanted.table in self._known.streamed)

    def _drop(self, root: TocEntry) -> TocEntry | None:
        """Plan to drop an entry of the target with its dependents. Returns what stands in the way, if anything does."""
        for_good = root.key not in self._wanted
        freed: list[TocEntry] = []

        def dependents(entry: TocEntry) -> Iterator[TocEntry]:
            for each in self._target.needed_by(entry):
                alteration = self._known.alterations.get(each.key)
                if for_good and alteration and alteration.differs:
                    freed.append(each)  # the source could drop it, so the altered table does without it too
                else:
                    yield each
            if entry.kind == "INDEX ATTACH":  # a partition's index cannot be dropped alone
                yield from (each for each in self._target.needs(entry) if each.kind in _BUILT)

        going = self._target.closure([root], dependents)
        for entry in going:
            if self._holds_rows(entry) or not self._may_drop(entry):
                return entry
        for entry in going:
            is_last = bool(freed and entry is root) or (for_good and entry.kind == "SCHEMA")
            action = Action.DROP_LAST if is_last else Action.DROP
            earlier = self._dropping.setdefault(entry.key, EntryChange(action, entry, entry, cause=root.key))
            self._entangled.update({earlier.cause, root.key} if earlier.cause != root.key else ())
        return None

    def _drop_readers(self, table: TocEntry) -> None:
        """Plan to drop what keeps a column of a table from changing its type, and to create it again afterwards.

        Whatever may not be dropped stays, and the server names it if it is in the way.
        """
        target = self._target

        def children(parent: TocEntry) -> Iterator[TocEntry]:
            links = (each for each in target.needed_by(parent) if each.kind in (*TABLES, "TABLE ATTACH"))
            return (target.tables[each.table] for each in links if each.table in target.tables)

        for member in target.closure([table], children):
            for reader in (each for each in target.needed_by(member) if each.kind in _READERS):
                reader = target.view_of(reader) or reader
                self._drop(reader)
                self._entangled.add(reader.key)  # so that it is dropped before the table is altered

    def _may_drop(self, entry: TocEntry) -> bool:
        if wanted := self._wanted.get(entry.key):
            return self.is_ours(wanted) or is_equal(wanted, entry, self._known) or entry.kind in ANNOTATIONS
        if entry.key in self._source.by_key:  # left out, so it would not come back
            return False
        return entry.key in self._known.records or entry.kind in ("COMMENT", "INDEX ATTACH")

    def _has_parent(self, index: TocEntry) -> bool:
        attachments = (each for each in self._target.needed_by(index) if each.kind == "INDEX ATTACH")
        return any(each.create.endswith(f".{_own_name(index)};") for each in attachments)

    def _goes_with_parent(self, entry: TocEntry) -> bool:
        return entry.kind == "INDEX ATTACH" or (entry.kind in _BUILT and self._has_parent(entry))


def _own_name(entry: TocEntry) -> str:
    """The quoted name of an index or a constraint, without its schema or table."""
    return entry.label.removeprefix(cut(entry.label, ".")[0] + ".") if entry.kind == "INDEX" else constraint_name(entry)


def constraint_name(entry: TocEntry) -> str:
    return cut(entry.drop, " DROP CONSTRAINT ")[1].removesuffix(";")


def _body(entry: TocEntry) -> str:
    """The SQL of an index or a constraint without its name, which shows two of them to be the same."""
    return entry.create.replace(_own_name(entry), "", 1)
