"""Makes each change that rows depend on at its place in the stream, and keeps the stored shapes in step.

A stored shape says what the source's object was like at the applied position. It is written in the transaction that
alters the target, so a crash cannot part the two.

The engine enters `around_transaction` for each source transaction that has descriptions, and calls `apply` for each of
them in its order among the rows. The package's header explains "shape" and "description".
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import TypeGuard, TypeVar

from pgsub.apply.batch_writer import as_description
from pgsub.apply.engine import TryAgain
from pgsub.core import sync
from pgsub.core.errors import Blocked
from pgsub.core.lsn import Lsn
from pgsub.model import inference, statements, type_changes
from pgsub.model.changes import affects_rows, left_parents
from pgsub.model.names import OnTarget
from pgsub.model.objects import (
    Definition,
    Description,
    Drop,
    IndexRename,
    KeptTable,
    Known,
    Schema,
    SentColumns,
    Table,
    Type,
    tables_among,
)
from pgsub.model.reading import read_tables
from pgsub.model.widths import NARROW
from pgsub.pg.protocol.pgoutput import Relation
from pgsub.runner.context import Context
from pgsub.runner.following import placing
from pgsub.runner.following.fallback import MID_COPY, Fallback
from pgsub.runner.following.remedies import Remedies
from pgsub.runner.following.tables import Tree
from pgsub.runner.tablesync_workers import TablesyncWorkers
from pgsub.runner.tasks import serve_requests
from pgsub.schema.follow import dependents
from pgsub.schema.follow.editor import Editor, Unplaced, unplaced
from pgsub.state import objects, shapes, step_queue, store
from pgsub.state.store import Rel
from pgsub.subscription.planning import widening
from pgsub.target.catalog import TableName

log = logging.getLogger(__name__)

_D = TypeVar("_D", bound=Definition)


class Follower:
    def __init__(self, context: Context, tablesyncs: TablesyncWorkers, relid: int | None) -> None:
        """`relid` is the OID of the source's table into which the event triggers write, or None without triggers."""
        self.relid = relid
        self.fallback = Fallback(context, tablesyncs)
        self.remedies = Remedies(context, self.fallback, self)
        self.changes = 0  # how many transactions may have altered the target's schema
        self._context = context
        self._tablesyncs = tablesyncs
        self._writer = context.writer
        self._names = context.names
        self._known: dict[int, Known] = {}
        self._served_when_read: int | None = None  # `Context.served` when the shapes were last read
        self._expected: dict[int, Relation] = {}
        # About the current transaction:
        self._editor = Editor(context.writer, {}, self._is_ours, self._may_drop)
        self._survey = placing.Survey()
        # Tables whose stored shape was read after this transaction, and so includes its changes already.
        self._ahead: set[int] = set()
        self._renamed_or_dropped: set[int] = set()  # subscribed tables that it renames or drops

    @property
    def known(self) -> dict[int, Known]:
        self.refresh()
        return self._known

    def refresh(self) -> None:
        """Read the stored shapes again if a request has been served, since that may add or remove some."""
        if self._served_when_read != self._context.served:
            self._known = shapes.read(self._writer.state)
            self._served_when_read = self._context.served
            self._expected.clear()

    def forget(self) -> None:
        """Have the shapes read again before their next use, since those in memory may differ from the stored ones."""
        self._served_when_read = None

    def expects(self, relation: Relation) -> bool:
        """Whether a Relation message agrees with the table's stored shape. If not, its columns have changed."""
        if self._expected.get(relation.relid) is relation:
            return True
        table = self._known.get(relation.relid)
        if isinstance(table, Table) and not inference.fits(table, as_description(relation, self._writer.codec)):
            return False
        self._expected[relation.relid] = relation
        return True

    def handles_rejection(self, rel: Rel, error: Blocked) -> bool:
        return self.remedies.for_rejection(rel, error)

    def apply_between_batches(self, descriptions: list[Description]) -> bool:
        """Make changes that the stream has not placed, in a transaction of their own at the current position.

        Returns False if that failed and a remedy has been applied. The caller must then work the changes out again.
        """
        try:
            with self.around_transaction(descriptions, self._context.engine.position), self._writer.atomic():
                rels = dict(self._context.rels)
                for description in descriptions:
                    self.apply(description, rels)
        except TryAgain:
            return False
        return True

    @contextmanager
    def around_transaction(self, descriptions: list[Description], final_lsn: Lsn) -> Iterator[None]:
        """Wrap the target's transaction for these descriptions. Raises TryAgain once a failure has been remedied."""
        context = self._context
        self.changes += 1
        try:
            self._prepare(descriptions, final_lsn)
            yield
        except BaseException as error:
            if self._writer.lost:
                raise
            # The transaction does not commit, so discard what it has changed in memory: tables and shapes.
            context.engine.stop()
            context.reload(None)
            self.forget()
            if isinstance(error, Unplaced) and self.remedies.for_change(error):
                raise TryAgain from None
            raise
        else:
            if self._renamed_or_dropped:
                context.reload(list(self._renamed_or_dropped))
        finally:
            self._expected.clear()

    # Before the transaction

    def _prepare(self, descriptions: list[Description], final_lsn: Lsn) -> None:
        context = self._context
        serve_requests(context, self._tablesyncs)  # a table that is being added has its shape already
        known = self.known
        self._ahead = {oid for oid, table in tables_among(known).items() if table.since > final_lsn}
        descriptions = [each for each in descriptions if not self._is_ahead(each)]
        self._survey = survey = placing.Surveyor(context, known).survey(descriptions)
        if survey.changed or survey.dropped or survey.stale:
            self._clear_the_way(known, final_lsn)
        on_target = OnTarget(self.known, self._names)
        self._editor = Editor(self._writer, on_target, self._is_ours, self._may_drop, survey.dropped)
        self._renamed_or_dropped = set()
        for enum in survey.enums:
            self._add_labels(enum)

    def _mapped(self, definition: _D) -> _D:
        """Shapes have the source's names, and the editor takes the target's."""
        return self._names.of(definition, self._known)

    def _is_ahead(self, description: Description) -> bool:
        return (description.table if isinstance(description, IndexRename) else description.oid) in self._ahead

    def _clear_the_way(self, known: dict[int, Known], final_lsn: Lsn) -> None:
        """Stop all other work on the tables that change. Afterwards each is empty, or stands at this position."""
        context = self._context
        survey = self._survey
        tree = Tree(known)
        concerned = self._concerned(tree, survey.changed | survey.dropped) - context.awaiting_schema
        if syncing := [relid for relid in concerned if not sync.handed_over(context.rels[relid].state)]:
            self._tablesyncs.cancel(syncing)
        reasons = {}
        # Look at the states again, since a worker may have committed its handover just before it was cancelled.
        for rel in map(context.rels.__getitem__, concerned):
            if not sync.handed_over(rel.state) or not sync.owns(rel.lsn or 0, final_lsn):
                reasons[rel.relid] = MID_COPY
            elif rel.created and rel.scope is not None and rel.relid in survey.dropped | survey.left:
                reasons[rel.relid] = "it has left a table that spreads its rows otherwise on the target"
        for oid, reason in survey.stale.items():
            reasons |= dict.fromkeys(tree.holding([oid], context.rels), reason)
        self.fallback.copy_again(known, reasons)
        if step_queue.any_for(self._writer.state, list(concerned)):
            with self._writer.atomic():
                step_queue.discard(self._writer.state, list(concerned))

    def _concerned(self, tree: Tree, oids: set[int]) -> set[int]:
        """The subscribed tables that a change to these tables, types or schemas may reach."""
        known = self._known
        rels = self._context.rels
        schemas = {each.name for each in map(known.get, oids) if isinstance(each, Schema)}
        tables = oids & tree.tables.keys()
        others = oids - tables
        for relid, rel in rels.items() if others else ():
            types = {oid for column in rel.source.columns for oid in (column.type_oid, *column.inner_types)}
            if rel.source.schema in schemas or not others.isdisjoint(types):
                tables.add(relid)
        return tree.concerned(tables, rels)

    def _add_labels(self, new: Type) -> None:
        """Add an enum's new labels ahead of the source's transaction. No transaction can use a label that it adds."""
        old = self._known.get(new.oid)
        if isinstance(old, Type) and len(new.members) > len(old.members):
            with self._writer.atomic():
                on_target = self._editor.on_target(self._mapped(old)) if self._is_shared(old) else None
                for change in type_changes.add_labels(old, new, on_target) if on_target else ():
                    self._editor.run(old, change)
                self._store([type_changes.with_new_labels(old, new)])

    # Inside the transaction

    def apply(self, description: Description, rels: dict[int, Rel]) -> None:
        """Make the change that a description stands for. A rename or a drop also changes the engine's `rels`."""
        self._expected.clear()
        if self._is_ahead(description):
            return
        if isinstance(description, SentColumns):
            self._change_all(self._placed(description), rels)
        elif isinstance(description, Drop) and description.oid in self._known:
            self._drop(self._known[description.oid], rels)
        else:
            self._change_all(placing.definitions_after(self._known, description), rels)

    def _placed(self, sent: SentColumns) -> list[Definition]:
        """The definitions that explain a Relation message, as the survey has found them."""
        if placed := self._survey.placed.get(sent):
            return placed
        # The event triggers have read the catalog under an old snapshot, as in a REPEATABLE READ transaction.
        error = unplaced([sent.oid], "its description is older than its rows")
        error.needs_only_copy = True
        raise error

    def _change_all(self, changed: list[Definition], rels: dict[int, Rel]) -> None:
        changed = [new for new in changed if new.oid not in self._ahead]
        partitions: dict[int, Table] = {}  # on the target
        for place, new in enumerate(changed):
            old = self._known.get(new.oid)
            if not old or isinstance(old, KeptTable) or not affects_rows(old, new):
                if isinstance(old, Table) and isinstance(new, Table):
                    new = replace(new, kept_columns=old.kept_columns)
                self._known[new.oid] = new
                continue
            if not (isinstance(old, Table) and isinstance(new, Table)):
                self._change_type_or_schema(old, new, rels)
                self._known[new.oid] = new
            elif new.bound and not new.is_partitioned and not left_parents(old, new):
                # Their parent's statements have usually seen to its partitions, so these are read together.
                later = map(self._mapped, filter(_is_partition, changed[place:]))
                partitions = partitions or self._editor.all_on_target(list(later))
                self._known[new.oid] = self._change_table(old, new, rels, partitions.get(new.oid))
            else:
                self._known[new.oid] = self._change_table(old, new, rels, None)
                partitions = {}
            if not _is_partition(new) or not place:
                log.info("%s: followed a schema change", new.label)
        self._store([self._known[new.oid] for new in changed])

    def _store(self, changed: list[Known]) -> None:
        self._known.update((each.oid, each) for each in changed)
        shapes.store(self._writer.state, changed)

    def _is_ours(self, oid: int) -> bool:
        rel = self._context.rels.get(oid)
        return (rel is not None and rel.created) or self.fallback.is_ours(Tree(self._known), oid)

    def _may_drop(self, oid: int) -> bool:
        return self._is_ours(oid) and not self.fallback.has_only_copy(Tree(self._known), oid)

    def _is_shared(self, known: Definition) -> bool:
        """Whether the target's type or schema of this name is the source's. It could be another application's."""
        if not self._context.subscription.definition.narrowed:
            return True
        tables = tables_among(self._known).values()
        used = {column.needed_type for table in tables for column in table.columns}
        used |= {each.oid for rel in self._context.rels.values() for each in rel.source.types}
        holds_table = isinstance(known, Schema) and any(table.schema == known.name for table in tables)
        return known.oid in used or holds_table or objects.has_record(self._writer.state, known.oid)

    def _change_type_or_schema(self, old: Definition, new: Definition, rels: dict[int, Rel]) -> None:
        if self._is_shared(old) and not self._is_mapped(old, new):
            self._rename(old, new, rels)
            if isinstance(old, Type) and isinstance(new, Type):
                self._editor.alter_type(self._mapped(old), self._mapped(new))
        if isinstance(new, Schema):
            self._move_contents(old, new, rels)

    def _is_mapped(self, *schemas: Definition) -> bool:
        """A mapped schema may hold more than the source's on the target, so it is neither renamed nor dropped there."""
        return any(isinstance(each, Schema) and each.name in self._names.schemas for each in schemas)

    def _move_contents(self, old: Definition, new: Definition, rels: dict[int, Rel]) -> None:
        """After a schema has been renamed, store the new names of everything in it."""
        for each in list(self._known.values()):
            if isinstance(each, Table | Type) and each.schema == old.name:
                moved = replace(each, schema=new.name, label=new.label + each.label.removeprefix(old.label))
                if self._is_mapped(old, new) and (isinstance(each, Table) or self._is_shared(each)):
                    self._editor.rename(self._mapped(each), self._mapped(moved))
                self._store([moved])
                self._retarget(each, moved, rels)

    def _change_table(self, old: Table, new: Table, rels: dict[int, Rel], on_target: Table | None) -> Table:
        """Rename and alter a table, and return the definition to store. The caller may have read `on_target`."""
        self._rename(old, new, rels)
        self._known[new.oid] = replace(old, schema=new.schema, name=new.name, label=new.label)
        if not on_target or old.label != new.label:
            on_target = self._editor.on_target(self._mapped(new))
        # The target has no such table if it is still to be created, or if its rows go to a partitioned root.
        if not on_target:
            return new
        is_leaf = new.oid in rels and not new.is_partitioned
        relids = {new.oid} if is_leaf else Tree(self._known).concerned([new.oid], rels)
        is_empty = relids <= self._context.awaiting_schema
        wide = self._with_new_keys_wide(old, new, on_target)
        kept = self._editor.alter_table(self._mapped(old), self._mapped(wide), on_target, is_empty=is_empty)
        if (rel := rels.get(new.oid)) and rel.scope is not None and old.bound and not new.bound:
            # The partition has been detached. Its rows went through the root, and now go to the table of its own name.
            self._store_rel(replace(rel, target=self._target_of(new), scope=None, target_oid=0), rels)
        return replace(new, kept_columns=tuple(kept))

    def _with_new_keys_wide(self, old: Table, new: Table, on_target: Table) -> Table:
        """Add a column as bigint if it refers to a key by now. Widening it later would rewrite the target's table."""
        context = self._context
        added = [
            each for each in new.columns if each.attnum not in old.by_attnum and each.name not in on_target.by_name
        ]
        if not (context.subscription.definition.widen_keys and any(each.type in NARROW for each in added)):
            return new
        source = context.source()
        widths = widening.widths(source, self._writer, context.subscription, read_tables(source))
        return replace(
            new, columns=[widths.of_column(new.oid, each) if each in added else each for each in new.columns]
        )

    def _rename(self, old: Definition, new: Definition, rels: dict[int, Rel]) -> None:
        if old.label == new.label:
            return
        for holder in list(self._known.values()):
            if isinstance(holder, KeptTable) or not _has_the_name(holder, new):
                continue
            # Another object still has the name, so move it aside. Its own description comes later.
            name = statements.temporary_name(holder)
            label = name if isinstance(holder, Schema) else statements.quoted(holder.schema, name)
            aside = replace(holder, name=name, label=self._writer.value(_AS_THE_SERVER_QUOTES, label))
            self._editor.rename(self._mapped(holder), self._mapped(aside))
            self._store([aside])
            self._retarget(holder, aside, rels)
            if isinstance(holder, Schema):
                self._move_contents(holder, aside, rels)
        self._editor.rename(self._mapped(old), self._mapped(new))
        self._retarget(old, new, rels)

    def _retarget(self, old: Definition, new: Definition, rels: dict[int, Rel]) -> None:
        """After a table has been renamed, make the subscribed tables that refer to it use the new name."""
        if not (isinstance(old, Table) and isinstance(new, Table)):
            return
        was, now = self._target_of(old), self._target_of(new)
        for rel in [rel for rel in rels.values() if rel.target == was or rel.relid == new.oid]:
            if rel.relid == new.oid:
                rel = replace(rel, source=replace(rel.source, schema=new.schema, name=new.name, label=new.label))
            self._store_rel(replace(rel, target=now) if rel.target == was else rel, rels)

    def _target_of(self, table: Table) -> TableName:
        return TableName(self._names.schema(table.schema), table.name)

    def _store_rel(self, rel: Rel, rels: dict[int, Rel]) -> None:
        rels[rel.relid] = rel
        store.store_table_definitions(self._writer.state, [rel])
        self._renamed_or_dropped.add(rel.relid)

    def _drop(self, known: Known, rels: dict[int, Rel]) -> None:
        oid = known.oid
        if isinstance(known, KeptTable):
            return
        if not isinstance(known, Table):
            self._drop_type_or_schema(known)
        elif self._may_drop(oid):
            self._drop_on_target(known)
        elif self._editor.oid(self._mapped(known)):
            log.warning("%s has been dropped on the source, and stays on the target", known.label)
            self._store([KeptTable(oid=oid, label=known.label)])
            objects.disown(self._writer.state, oid)
        if self._known[oid] is known:
            del self._known[oid]
            shapes.delete(self._writer.state, oid)
        if oid in rels and not self._stays_in_root(rels[oid]):
            store.delete_for(self._writer.state, [oid], "rel", "chunk", "changed_keys", "error", "recopy")
            self._renamed_or_dropped.add(oid)

    def _drop_type_or_schema(self, known: Type | Schema) -> None:
        """Drop a type or a schema. If an object of the user's needs it, it stays, and the reconciler reports that."""
        if self._is_shared(known) and not self._is_mapped(known):
            with suppress(Blocked), self._writer.atomic():
                self._drop_on_target(known)

    def _drop_on_target(self, known: Definition) -> None:
        mapped = self._mapped(known)
        self._editor.drop(mapped, dependents.named(self._writer, mapped), already_ours=True)

    def _stays_in_root(self, rel: Rel) -> bool:
        """A partition that leaves its rows in a root of the user's stays subscribed, so that they are reported."""
        has_root = any(oid in self._known and oid not in self._survey.dropped for oid in rel.source.ancestors)
        return rel.scope is not None and not rel.created and has_root


_AS_THE_SERVER_QUOTES = "SELECT string_agg(quote_ident(part), '.') FROM unnest(parse_ident($1)) part"


def _has_the_name(other: Definition, new: Definition) -> bool:
    is_same_space = isinstance(other, Schema) == isinstance(new, Schema)
    return other.oid != new.oid and other.label == new.label and is_same_space


def _is_partition(definition: Definition) -> TypeGuard[Table]:
    return isinstance(definition, Table) and bool(definition.bound)
