"""Gets past a change that cannot be placed in the stream, by taking its tables out of the stream.

Such a table returns to INIT, empty or dropped, and apply passes over its changes. The reconciler gives it today's
schema, and then it is copied again. Each function here commits by itself, between batches.
"""

import logging
from collections.abc import Collection, Mapping

from pgsub.core.errors import Blocked
from pgsub.core.findings import some
from pgsub.core.sync import TableState
from pgsub.model.names import OnTarget
from pgsub.model.objects import Known, Table, Type, tables_among
from pgsub.model.reading import read_tables
from pgsub.runner.context import Context
from pgsub.runner.following.tables import Tree
from pgsub.runner.tablesync_workers import TablesyncWorkers
from pgsub.runner.tasks import empty, resync
from pgsub.schema.follow import dependents
from pgsub.schema.follow.editor import would_lose
from pgsub.state import followed, step_queue, store
from pgsub.state.store import Rel

log = logging.getLogger(__name__)

MID_COPY = "its schema has changed while it was being copied"


class Fallback:
    def __init__(self, context: Context, tablesyncs: TablesyncWorkers) -> None:
        self._context = context
        self._tablesyncs = tablesyncs

    def is_ours(self, tree: Tree, oid: int) -> bool:
        """Whether pgsub has created a table on the target, and so may drop it.

        A partitioned table counts if pgsub has created all the subscribed tables below it. A table that no subscribed
        table is related to counts if pgsub has created every subscribed table. On a reverse subscription all tables
        count, since they are the originals and the application has left them.
        """
        rels = self._context.rels
        relids = tree.holding([oid], rels) or tree.concerned([oid], rels) or rels.keys()
        return bool(self._context.subscription.reverses) or all(rels[relid].created for relid in relids)

    def has_only_copy(self, tree: Tree, oid: int) -> bool:
        """Whether the old database's table, or a partition of it, has rows that have never moved."""
        left = self._context.subscription.definition.left_tables
        return bool(left) and not tree.below([oid]).isdisjoint(map(int, left))

    def copy_again(self, known: Mapping[int, Known], reasons: Mapping[int, str]) -> None:
        """Empty subscribed tables, and all that share a target with one of them."""
        context = self._context
        in_stream = {relid: why for relid, why in reasons.items() if relid not in context.awaiting_schema}
        reasons = self._with_sharers(in_stream)
        if not reasons:
            return
        self._require_no_target_only_columns(tables_among(known), reasons)
        self._tablesyncs.cancel(list(reasons))
        with context.writer.atomic(durable=True):
            self._take_out_of_stream(reasons)
            empty(context, [context.rels[relid] for relid in reasons])
        self._reload_and_log(reasons, "copied again")

    def _require_no_target_only_columns(self, known: Mapping[int, Table], reasons: Mapping[int, str]) -> None:
        """Raise if emptying a table would lose a column that only the target has. A resync consents to that."""
        context = self._context
        rels = [
            rel
            for rel in map(context.rels.__getitem__, reasons)
            if rel.state is TableState.READY and rel.relid in known
        ]
        tables = context.writer.describe(rels)
        current = read_tables(context.source(), [rel.relid for rel in rels]) if rels else {}
        for rel in (rel for rel in rels if rel.target in tables):
            theirs = known[rel.relid].by_name | current.get(rel.relid, rel.source).by_name
            columns = tables[rel.target].columns.values()
            if own := [column.label for column in columns if column.name not in theirs and not column.generated]:
                resync = context.subscription.command(f"resync {rel.argument}")
                raise Blocked(
                    f"cannot follow a schema change: copying {rel.label} again would empty what only the target has: "
                    f"column {some(own)}",
                    f"It must be copied again, since {reasons[rel.relid]}.",
                    f"Save those values. Then drop the column, or run: {resync}",
                )

    def rebuild(self, known: Mapping[int, Known], oids: Collection[int], reason: str) -> bool:
        """Drop tables or types with all that needs them. Returns False if there is nothing that pgsub may drop."""
        context = self._context
        writer = self._context.writer
        tree = Tree(known)
        shapes = [each for each in map(known.get, oids) if isinstance(each, Table | Type)]
        nodes = [node for shape in shapes for node in dependents.named(writer, context.names.of(shape))]
        going = dependents.drops(writer, OnTarget(known, context.names), nodes, already_ours=True, for_good=False)
        if not going.statements or not all(self.is_ours(tree, oid) for oid in going.tables):
            return False
        if any(self.has_only_copy(tree, oid) for oid in going.tables):
            return False
        if going.foreign:
            labels = some([shape.label for shape in shapes])
            raise would_lose(going.foreign, f"{labels} must be made anew, since {reason}.")
        reasons = self._with_sharers(dict.fromkeys(tree.holding(going.tables, context.rels), reason))
        self._tablesyncs.cancel(list(reasons))
        with writer.atomic(durable=True):
            self._take_out_of_stream(reasons)
            try:
                writer.run(";\n".join(going.statements))
            except Blocked as error:
                raise error.within(f"cannot follow a schema change ({reason}), nor make its tables anew") from None
            empty(context, [context.rels[relid] for relid in reasons])
            store.update_rels(writer.state, list(reasons), created=True, target_oid=0)
        self._reload_and_log(reasons, "created and copied again")
        return True

    def _with_sharers(self, reasons: Mapping[int, str]) -> dict[int, str]:
        """Add every table that goes to the same target table as one of these, with the same reason."""
        rels: Mapping[int, Rel] = self._context.rels
        by_target = {rels[relid].target: reason for relid, reason in reasons.items()}
        return {relid: by_target[rel.target] for relid, rel in rels.items() if rel.target in by_target}

    def _take_out_of_stream(self, reasons: Mapping[int, str]) -> None:
        """Return the tables to INIT, to wait for their schema.

        The caller empties or drops them in the same transaction, so a crash leaves no READY table without its rows.
        """
        context = self._context
        step_queue.discard(context.writer.state, list(reasons))
        context.gate.close_dependents(reasons)
        resync(context, list(reasons))
        for reason in set(reasons.values()):
            relids = [relid for relid in reasons if reasons[relid] == reason]
            followed.await_schema(context.writer.state, relids, reason)

    def _reload_and_log(self, reasons: Mapping[int, str], what: str) -> None:
        self._context.reload(list(reasons))
        for relid, reason in reasons.items():
            log.warning("%s: to be %s, since %s", self._context.rels[relid].label, what, reason)
