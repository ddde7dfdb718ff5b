"""What the apply worker does between batches: it serves requests, and creates what has waited for ready tables.

A request is a row by which a command such as `pgsub add` asks the apply worker to change the set of tables. It is
deleted only with or after the last of its work, so a crash makes the next apply worker serve it again.
"""

import logging
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import replace

from pgsub.copy import chunks
from pgsub.core import sync
from pgsub.core.errors import LOCK_NOT_AVAILABLE, Error
from pgsub.core.failpoints import Failpoint
from pgsub.core.findings import some
from pgsub.core.polling import backoff
from pgsub.core.sync import TableState
from pgsub.runner.context import Context
from pgsub.runner.tablesync_workers import TablesyncWorkers
from pgsub.source import identities, publication
from pgsub.state import dumper, layout, problems, progress, requests, shapes, step_queue, store
from pgsub.state.requests import Kind, Request
from pgsub.state.step_queue import Stage
from pgsub.state.store import Rel
from pgsub.subscription import publication_lists, publishing
from pgsub.subscription.drift.rewrites import UNSENT_TRUNCATE, Rewrites

log = logging.getLogger(__name__)


class RetryingTask:
    """Something that is done when it is due, and tried again with back-off while it fails."""

    def __init__(self, context: Context, key: int, work: Callable[[], bool | None]) -> None:
        """`work` returns False if it has not finished, and wants to be called again soon."""
        self._context = context
        self._key = key
        self._work = work
        self._failures = 0
        self._due_at: float | None = 0.0

    def request(self, *, retry: bool = False) -> None:
        if retry or self._due_at is None:
            self._due_at = 0.0

    @property
    def is_due(self) -> bool:
        return self._due_at == 0.0

    def run(self) -> None:
        began = time.monotonic()
        if self._due_at is None or began < self._due_at:
            return
        try:
            if self._work() is False:
                self._due_at = 0.0
                return
        except Error as error:
            self._failures += 1
            if error.sqlstate != LOCK_NOT_AVAILABLE or self._failures > 5:
                self._context.report([self._key], error, began)
            self._due_at = time.monotonic() + backoff(self._failures)
        else:
            self._failures = 0
            self._due_at = None
            self._context.errors.clear(self._context.writer, self._key)


def resync(context: Context, relids: list[int]) -> None:
    """Return tables to INIT, to be copied again. Call this in a transaction, after cancelling their workers."""
    store.delete_for(
        context.writer.state, relids, "other_write", "chunk", "changed_keys", "error", "rel_trace", "unlogged", "leaf"
    )
    problems.unblock(context.writer.state, relids)
    fresh = {"lsn": None, "slot": None, "replace": True, "copied_rows": 0, "copied_bytes": 0}
    store.update_rels(context.writer.state, relids, state=TableState.INIT, **fresh)


def empty(context: Context, rels: list[Rel]) -> None:
    """Empty the tables on the target now, instead of having each copy replace its own rows.

    If several source tables go to one target table, `rels` must hold all of them. A partitioned table that the user has
    made keeps the rows that lie outside their partition bounds.
    """
    writer = context.writer
    tables = writer.describe(rels)
    bounded = [rel if rel.scope and not rel.created else replace(rel, scope=None) for rel in rels]
    writer.empty([(rel, tables[rel.target]) for rel in bounded if rel.target in tables], truncate=True)
    store.update_rels(writer.state, [rel.relid for rel in rels], replace=False)


def _inseparable(context: Context, relids: list[int]) -> list[Rel]:
    """The tables among `relids` that share a target table in which no partition bounds tell their rows apart."""
    sharers = Counter(rel.target for rel in context.rels.values())
    rels = [context.rels[relid] for relid in relids]
    merged = {rel.target for rel in rels if sharers[rel.target] > 1 and not rel.scope}
    return [rel for rel in rels if rel.target in merged]


def copy_truncated(context: Context, tablesyncs: TablesyncWorkers) -> bool:
    """Have the tables copied again that a source of version 10 has truncated. Returns whether there were any."""
    if context.source_major > 10:
        return False
    if not (rels := Rewrites(context.source(), context.writer).truncated(context.subscription, context.rels.values())):
        return False
    log.info("%s: to be copied again, since %s", some([rel.label for rel in rels], 3), UNSENT_TRUNCATE)
    merged = {rel.target for rel in _inseparable(context, [rel.relid for rel in rels])}
    relids = [rel.relid for rel in context.rels.values() if rel in rels or rel.target in merged]
    requests.submit(context.writer.state, Kind.RESYNC, relids=relids)
    serve_requests(context, tablesyncs)
    return True


def serve_requests(context: Context, tablesyncs: TablesyncWorkers) -> bool:
    """Returns False if a request must wait for the rest of a batch."""
    for request in requests.pending(context.writer.state):
        context.served += 1
        if request.kind is not Kind.PUBLICATIONS:
            _serve(context, tablesyncs, request)
        elif context.engine.is_within_batch:
            return False
        else:
            _switch_publications(context, tablesyncs, request)
        Failpoint.REQUEST_SERVED.reach()
    return True


def _switch_publications(context: Context, tablesyncs: TablesyncWorkers, request: Request) -> None:
    """Read the stream with another list from here on.

    The traces are dropped, since the source would not send the same commits again. A copy that has begun since the
    command has waited starts over, since its slot may be older than a publication.
    """
    writer = context.writer
    state = writer.state
    changed = publication_lists.following(context.subscription, request.body["names"])
    unfinished = [relid for relid, rel in context.rels.items() if not sync.handed_over(rel.state)]
    tablesyncs.cancel(unfinished)
    context.engine.stop()
    with writer.atomic(durable=True):
        writer.set_local(lock_timeout="1s")  # the stream waits for this
        rels = store.read_rels(state)
        begun = [rel for rel in rels.values() if not sync.handed_over(rel.state) and rel.state is not TableState.INIT]
        chunks.discard(writer, begun)
        resync(context, [rel.relid for rel in begun])
        kept = [(rels[relid], tuple(rows)) for relid, rows in request.body["memberships"] if relid in rels]
        store.store_table_definitions(
            state, [replace(rel, source=replace(rel.source, memberships=rows)) for rel, rows in kept]
        )
        store.outdate_descriptions(state)
        store.store_definition(state, changed.definition)
        store.delete_for(state, list(rels), "rel_trace")
        progress.update(state, trace=None)
        requests.delete(state, request.number)
    log.info("following the publications %s", some(changed.publications))
    context.subscription = changed
    context.engine.set_subscription(changed)
    context.reload(None)
    tablesyncs.look_again()


def _serve(context: Context, tablesyncs: TablesyncWorkers, request: Request) -> None:
    writer = context.writer
    added = [Rel.load(fields) for fields in request.body.get("rels", ())]
    relids = [rel.relid for rel in added] or [relid for relid in request.body["relids"] if relid in context.rels]
    if request.kind is not Kind.ADD:
        tablesyncs.cancel(relids)
    elif rerouted := [rel for rel in map(Rel.load, request.body["rerouted"]) if rel.relid in context.rels]:
        _reroute(context, tablesyncs, rerouted)
    with writer.atomic(durable=True):
        if request.kind is Kind.ADD:
            store.insert_rels(writer.state, added)
            dumper.review(writer)  # before any value of theirs is stored
        else:
            writer.set_local(lock_timeout="1s")  # the stream waits for this
            chunks.discard(writer, [context.rels[relid] for relid in relids])
            if request.kind is Kind.REMOVE:
                layout.leave_behind(writer.state, relids)
            else:
                context.gate.close_dependents(relids)
            resync(context, relids)
        if request.kind is Kind.RESYNC and (merged := _inseparable(context, relids)):
            empty(context, merged)
        if request.kind is Kind.REMOVE:
            store.delete_for(writer.state, relids, "rel", "recopy", "access")
            for relid in relids:
                shapes.delete(writer.state, relid)
        else:
            requests.delete(writer.state, request.number)
    for rel in added or map(context.rels.__getitem__, relids):
        log.info(
            "%s: %s", rel.label, {Kind.ADD: "added", Kind.REMOVE: "removed"}.get(request.kind, "to be copied again")
        )
    context.reload(relids)
    tablesyncs.look_again()

    # A removal stays pending until the source's publication has been changed, so that a crash cannot skip that.
    if request.kind is Kind.REMOVE:
        for relid in request.body["relids"] if context.subscription.own_publication else ():
            source = context.source()
            source.set(lock_timeout="200ms")  # the stream waits for this
            publication.remove(source, context.subscription.slot, relid)
        if own := context.subscription.own_publication:
            _take_identities_back(context, own, request)
        requests.delete(writer.state, request.number)


def _take_identities_back(context: Context, own: str, removal: Request) -> None:
    """Give the removed tables the replica identities that they had before pgsub changed them.

    A table that has been added again meanwhile is left alone, since it was checked with the identity that it has now.
    """
    later = [each for each in requests.pending(context.writer.state) if each.number > removal.number]
    again = {Rel.load(fields).relid for each in later for fields in each.body.get("rels", ())}
    for table in identities.to_take_back(context.source(), own, set(removal.body["relids"]) - again):
        publishing.take_identity_back(context.source(), own, table)


def _reroute(context: Context, tablesyncs: TablesyncWorkers, rels: list[Rel]) -> None:
    """Send these tables' changes to other target tables. Their rows stay, and only an unfinished copy starts over."""
    writer = context.writer
    relids = [rel.relid for rel in rels]
    tablesyncs.cancel([relid for relid in relids if not sync.handed_over(context.rels[relid].state)])
    with writer.atomic(durable=True):
        writer.set_local(lock_timeout="1s")  # the stream waits for this
        chunks.discard(writer, [context.rels[relid] for relid in relids])
        store.delete_for(writer.state, relids, "chunk", "changed_keys")
        for rel in rels:
            route = {"target_schema": rel.target.schema, "target_table": rel.target.name, "scope": rel.scope}
            attempt = context.rels[rel.relid].attempt + 1  # so that no older description is stored over this
            store.update_rels(writer.state, [rel.relid], attempt=attempt, target_oid=0, **route)
    context.reload(relids)


def create_post_data(context: Context) -> None:
    """Run the queued steps whose tables are ready, and the grants once all tables are.

    Between batches all ready tables stand at the same position, so a foreign key among them holds.
    """
    writer = context.writer
    ready = {relid for relid, rel in context.rels.items() if rel.state is TableState.READY}
    failure = None
    stages = (Stage.POST_DATA, Stage.ACCESS) if len(ready) == len(context.rels) else (Stage.POST_DATA,)
    if Stage.ACCESS in stages and step_queue.read(writer.state, Stage.ACCESS, limit=1):
        context.gate.close()  # which takes back the queued grants that the source has revoked since
    grants_last = sorted(step_queue.read(writer.state, *stages), key=lambda step: step.stage == Stage.ACCESS)
    for queued in grants_last:
        # Nothing is granted after a failure, since the missing object may be one that protects rows.
        is_withheld = failure is not None and queued.stage == Stage.ACCESS
        if ready.issuperset(queued.needs) and not is_withheld:
            try:
                with writer.atomic():
                    writer.set_local(lock_timeout="200ms", enable_seqscan="on", check_function_bodies="off")
                    step_queue.run(writer.state, queued)
            except Error as error:
                if error.sqlstate == LOCK_NOT_AVAILABLE or writer.lost:
                    raise
                # The step may be outdated. If it is still needed, the reconciler's next plan has it again.
                if context.subscription.follows:
                    step_queue.delete(writer.state, queued)
                else:
                    failure = failure or error
            if queued.validation:
                Failpoint.FOREIGN_KEY_ADDED.reach()
    if failure:
        raise failure
