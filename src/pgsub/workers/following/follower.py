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

from psycopg import sql

from pgsub import sync
from pgsub.apply.batch import as_description
from pgsub.apply.engine import TryAgain
from pgsub.errors import Blocked
from pgsub.protocol.lsn import Lsn
from pgsub.protocol.pgoutput import Relation
from pgsub.schema.ordered import dependents, edits, inference
from pgsub.schema.ordered.editor import Editor, Unplaced, unplaced
from pgsub.source.shapes import Shape
from pgsub.state import objects, shapes, step_queue, store
from pgsub.state.store import Rel
from pgsub.target.catalog import TableName
from pgsub.workers.context import Context
from pgsub.workers.following import placing
from pgsub.workers.following.fallback import MID_COPY, Fallback
from pgsub.workers.following.remedies import Remedies
from pgsub.workers.following.tables import Tree
from pgsub.workers.tablesync_workers import TablesyncWorkers
from pgsub.workers.tasks import serve_requests

log = logging.getLogger(__name__)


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
        self._name = context.name
        self._known: dict[int, Shape] = {}
        self._served_when_read: int | None = None  # `Context.served` when the shapes were last read
        self._expected: dict[int, Relation] = {}
        # About the current transaction:
        self._editor = Editor(context.writer, context.name, {}, self._is_ours)
        self._survey = placing.Survey()
        # Tables whose stored shape was read after this transaction, and so includes its changes already.
        self._ahead: set[int] = set()
        self._renamed_or_dropped: set[int] = set()  # subscribed tables that it renames or drops

    @property
    def known(self) -> dict[int, Shape]:
        self.refresh()
        return self._known

    def refresh(self) -> None:
        """Read the stored shapes again if a request has been served, since that may add or remove some."""
        if self._served_when_read != self._context.served:
            self._known = shapes.read(self._writer, self._name)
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
        if table and not inference.fits(table, as_description(relation, self._writer.codec)["sent"]):
            return False
        self._expected[relation.relid] = relation
        return True

    def handles_rejection(self, rel: Rel, error: Blocked) -> bool:
        return self.remedies.for_rejection(rel, error)

    def apply_between_batches(self, descriptions: list[Shape]) -> bool:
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
    def around_transaction(self, descriptions: list[Shape], final_lsn: Lsn) -> Iterator[None]:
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

    def _prepare(self, descriptions: list[Shape], final_lsn: Lsn) -> None:
        context = self._context
        serve_requests(context, self._tablesyncs)  # a table that is being added has its shape already
        known = self.known
        self._ahead = {oid for oid, shape in known.items() if shape.get("since", 0) > final_lsn}
        descriptions = [each for each in descriptions if not self._is_ahead(each)]
        self._survey = survey = placing.survey(context.source, known, context.rels, descriptions)
        if survey.changed or survey.dropped or survey.stale:
            self._clear_the_way(known, final_lsn)
        self._editor = Editor(self._writer, self._name, self.known, self._is_ours, survey.dropped)
        self._renamed_or_dropped = set()
        for enum in survey.enums:
            self._add_labels(enum)

    def _is_ahead(self, description: Shape) -> bool:
        return description["table" if description["what"] == "index" else "oid"] in self._ahead

    def _clear_the_way(self, known: dict[int, Shape], final_lsn: Lsn) -> None:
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
        if step_queue.any_for(self._writer, self._name, list(concerned)):
            with self._writer.atomic():
                step_queue.discard(self._writer, self._name, list(concerned))

    def _concerned(self, tree: Tree, oids: set[int]) -> set[int]:
        """The subscribed tables that a change to these tables, types or schemas may reach."""
        known = self._known
        rels = self._context.rels
        schemas = {known[oid]["name"] for oid in oids if oid in known and known[oid]["what"] == "schema"}
        tables = {oid for oid in oids if oid in known and known[oid]["what"] == "table"}
        others = oids - tables
        for relid, rel in rels.items() if others else ():
            types = {each.oid for column in rel.source.columns for each in column.types}
            types |= {column.type_oid for column in rel.source.columns}
            if rel.source.schema in schemas or not others.isdisjoint(types):
                tables.add(relid)
        return tree.concerned(tables, rels)

    def _add_labels(self, new: Shape) -> None:
        """Add an enum's new labels ahead of the source's transaction. No transaction can use a label that it adds."""
        old = self._known.get(new["oid"])
        if old and len(new["labels"] or ()) > len(old["labels"] or ()):
            with self._writer.atomic():
                there = self._editor.there(old) if self._is_shared(old) else None
                for edit in list(edits.added_labels(old, new, there)) if there else ():
                    self._editor.run(old, edit)
                self._store([edits.with_added_labels(old, new)])

    # Inside the transaction

    def apply(self, description: Shape, rels: dict[int, Rel]) -> None:
        """Make the change that a description stands for. A rename or a drop also changes the engine's `rels`."""
        self._expected.clear()
        if self._is_ahead(description):
            return
        if description["what"] == "relation":
            self._change_all(self._placed(description), rels)
        elif description["what"] == "drop" and description["oid"] in self._known:
            self._drop(self._known[description["oid"]], rels)
        else:
            self._change_all(placing.meaning(self._known, description), rels)

    def _placed(self, relation: Shape) -> list[Shape]:
        """The shapes that explain a Relation message, as the survey has found them."""
        if placed := self._survey.placed.get(placing.key(relation)):
            return placed
        # The event triggers have read the catalog under an old snapshot, as in a REPEATABLE READ transaction.
        error = unplaced([relation["oid"]], "its description is older than its rows")
        error.needs_only_copy = True
        raise error

    def _change_all(self, changed: list[Shape], rels: dict[int, Rel]) -> None:
        changed = [new for new in changed if new["oid"] not in self._ahead]
        present: dict[int, Shape] = {}
        for place, new in enumerate(changed):
            old = self._known.get(new["oid"])
            if not old or not edits.affects_rows(old, new):
                self._known[new["oid"]] = {**new, "kept": old["kept"]} if old and old.get("kept") else new
                continue
            if new["what"] != "table":
                self._change_type_or_schema(old, new, rels)
                self._known[new["oid"]] = new
            elif new["bound"] and not new["partitioned"] and not edits.left_parents(old, new):
                # Their parent's statements have usually seen to its partitions, so these are read together.
                present = present or self._editor.all_there([each for each in changed[place:] if each.get("bound")])
                self._known[new["oid"]] = self._change_table(old, new, rels, present.get(new["oid"]))
            else:
                self._known[new["oid"]] = self._change_table(old, new, rels, None)
                present = {}
            if not new.get("bound") or not place:
                log.info("%s: followed a schema change", new["label"])
        self._store([self._known[new["oid"]] for new in changed])

    def _store(self, changed: list[Shape]) -> None:
        self._known.update((shape["oid"], shape) for shape in changed)
        shapes.store(self._writer, self._name, changed)

    def _is_ours(self, oid: int) -> bool:
        rel = self._context.rels.get(oid)
        return (rel is not None and rel.created) or self.fallback.is_ours(Tree(self._known), oid)

    def _is_shared(self, shape: Shape) -> bool:
        """Whether the target's type or schema of this name is the source's. It could be another application's."""
        if not self._context.subscription.definition.narrowed:
            return True
        tables = [each for each in self._known.values() if each["what"] == "table"]
        used = {column["needs"] for table in tables for column in table["columns"]}
        used |= {each.oid for rel in self._context.rels.values() for c in rel.source.columns for each in c.types}
        holds_table = shape["what"] == "schema" and any(table["schema"] == shape["name"] for table in tables)
        return shape["oid"] in used or holds_table or objects.has_record(self._writer, self._name, shape["oid"])

    def _change_type_or_schema(self, old: Shape, new: Shape, rels: dict[int, Rel]) -> None:
        if self._is_shared(old):
            self._rename(old, new, rels)
            if new["what"] == "type":
                self._editor.alter_type(old, new)
        if new["what"] == "schema":
            self._move_contents(old, new, rels)

    def _move_contents(self, old: Shape, new: Shape, rels: dict[int, Rel]) -> None:
        """After a schema has been renamed, store the new names of everything in it."""
        for shape in [shape for shape in self._known.values() if shape.get("schema") == old["name"]]:
            label = new["label"] + shape["label"].removeprefix(old["label"])
            moved: Shape = {**shape, "schema": new["name"], "label": label}
            self._store([moved])
            self._retarget(shape, moved, rels)

    def _change_table(self, old: Shape, new: Shape, rels: dict[int, Rel], there: Shape | None) -> Shape:
        """Rename and alter a table, and return the shape to store. `there` is the target's shape, if already read."""
        self._rename(old, new, rels)
        self._known[new["oid"]] = {**old, "schema": new["schema"], "name": new["name"], "label": new["label"]}
        if not there or old["label"] != new["label"]:
            there = self._editor.there(new)
        # The target has no such table if it is still to be created, or if its rows go to a partitioned root.
        if not there:
            return new
        oid = new["oid"]
        context = self._context
        relids = {oid} if oid in rels and not new["partitioned"] else Tree(self._known).concerned([oid], rels)
        table = edits.Table(old, new, there, self._is_ours(oid), is_empty=relids <= context.awaiting_schema)
        kept = self._editor.alter_table(table)
        if (rel := rels.get(oid)) and rel.scope is not None and old["bound"] and not new["bound"]:
            # The partition has been detached. Its rows went through the root, and now go to the table of its own name.
            self._store_rel(replace(rel, target=TableName(new["schema"], new["name"]), scope=None, target_oid=0), rels)
        return {**new, "kept": kept} if kept else new

    def _rename(self, old: Shape, new: Shape, rels: dict[int, Rel]) -> None:
        if old["label"] == new["label"]:
            return
        for holder in [each for each in self._known.values() if _has_the_name(each, new)]:
            # Another object still has the name, so move it aside. Its own description comes later.
            name = edits.detour(holder)
            label = sql.Identifier(*filter(None, (holder.get("schema"), name))).as_string()
            aside: Shape = {**holder, "name": name, "label": self._writer.value(_AS_THE_SERVER_QUOTES, label)}
            self._editor.rename(holder, aside)
            self._store([aside])
            self._retarget(holder, aside, rels)
            if holder["what"] == "schema":
                self._move_contents(holder, aside, rels)
        self._editor.rename(old, new)
        self._retarget(old, new, rels)

    def _retarget(self, old: Shape, new: Shape, rels: dict[int, Rel]) -> None:
        """After a table has been renamed, make the subscribed tables that refer to it use the new name."""
        if new["what"] != "table":
            return
        was, now = (TableName(shape["schema"], shape["name"]) for shape in (old, new))
        for rel in [rel for rel in rels.values() if rel.target == was or rel.relid == new["oid"]]:
            if rel.relid == new["oid"]:
                rel = replace(rel, source=replace(rel.source, schema=now.schema, name=now.name, label=new["label"]))
            self._store_rel(replace(rel, target=now) if rel.target == was else rel, rels)

    def _store_rel(self, rel: Rel, rels: dict[int, Rel]) -> None:
        rels[rel.relid] = rel
        store.store_table_definitions(self._writer, self._name, [rel])
        self._renamed_or_dropped.add(rel.relid)

    def _drop(self, shape: Shape, rels: dict[int, Rel]) -> None:
        oid = shape["oid"]
        editor = self._editor
        if shape["what"] == "kept":
            return
        if shape["what"] != "table":
            self._drop_type_or_schema(shape)
        elif self._is_ours(oid):
            editor.drop(shape, dependents.named(self._writer, shape), already_ours=True)
        elif editor.oid(shape):
            log.warning("%s has been dropped on the source, and stays on the target", shape["label"])
            self._store([Shape(what="kept", oid=oid, kind=shape["kind"], label=shape["label"])])
            objects.disown(self._writer, self._name, oid)
        if self._known[oid] is shape:
            del self._known[oid]
            shapes.delete(self._writer, self._name, oid)
        if oid in rels and not self._stays_in_root(rels[oid]):
            store.delete_for(self._writer, self._name, [oid], "rel", "chunk", "error", "recopy")
            self._renamed_or_dropped.add(oid)

    def _drop_type_or_schema(self, shape: Shape) -> None:
        """Drop a type or a schema. If an object of the user's needs it, it stays, and the reconciler reports that."""
        if self._is_shared(shape):
            with suppress(Blocked), self._writer.errors(), self._writer.conn.transaction():
                self._editor.drop(shape, dependents.named(self._writer, shape), already_ours=True)

    def _stays_in_root(self, rel: Rel) -> bool:
        """A partition that leaves its rows in a root of the user's stays subscribed, so that they are reported."""
        has_root = any(oid in self._known and oid not in self._survey.dropped for oid in rel.source.ancestors)
        return rel.scope is not None and not rel.created and has_root


_AS_THE_SERVER_QUOTES = "SELECT string_agg(quote_ident(part), '.') FROM unnest(parse_ident($1)) part"


def _has_the_name(other: Shape, new: Shape) -> bool:
    is_same_space = (other["what"] == "schema") == (new["what"] == "schema")
    is_followed = other["what"] in ("table", "type", "schema")
    return other["oid"] != new["oid"] and other["label"] == new["label"] and is_same_space and is_followed
