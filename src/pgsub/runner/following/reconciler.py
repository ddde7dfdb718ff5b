"""Makes the target's schema the source's, from both sides' dumps, whenever either catalog has moved.

A dump has no position in the stream. So a pass reads the source's fingerprint, waits until apply has passed that
moment, and reads it again before each thing that it commits. If it is still the same, no schema change lies between the
applied position and the catalog. Otherwise the pass starts over.

A pass is a generator that the apply worker resumes between batches. What takes long only reads, and runs in a thread.
"""

import threading
import time
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

from pgsub.core.codes import Code
from pgsub.core.errors import LOCK_NOT_AVAILABLE, Blocked, Transient
from pgsub.core.findings import Finding, blocker, log_summary, raise_blockers
from pgsub.core.lsn import Lsn
from pgsub.core.sync import TableState
from pgsub.model import inference
from pgsub.model.objects import Definition, Description, Drop, KeptTable, SourceTable, Table, tables_among
from pgsub.model.reading import read_definitions
from pgsub.pg.sessions import Reconnecting
from pgsub.runner.context import Context
from pgsub.runner.following import adoption
from pgsub.runner.following.follower import Follower
from pgsub.runner.following.late_triggers import LateTriggers
from pgsub.runner.tablesync_workers import TablesyncWorkers
from pgsub.schema import roles
from pgsub.schema.archive import converge
from pgsub.schema.archive.comparison import Purpose, SchemaComparison
from pgsub.schema.archive.running import Failure
from pgsub.source import fence, fence_triggers, row_fences, server
from pgsub.state import dumper, followed, store
from pgsub.state.followed import Outcome, Schemas
from pgsub.subscription.planning import plan, scope
from pgsub.subscription.planning.scope import Selection

T = TypeVar("T")
_EAGER_SECONDS = 10.0
_PATIENCE_SECONDS = 300.0
_ROUNDS = 4  # how often a pass compares and alters at most. It stops once a comparison finds nothing to do.


class _CatalogChanged(Exception):
    """A catalog has changed under the pass."""


@dataclass(frozen=True)
class _Catalog:
    selected: Selection
    shapes: dict[int, Definition]


class Reconciler:
    def __init__(self, context: Context, tablesyncs: TablesyncWorkers, follower: Follower) -> None:
        self._context = context
        self._tablesyncs = tablesyncs
        self._follower = follower
        self._writer = context.writer
        self._name = context.name
        self._late_triggers = LateTriggers(context, follower)
        self._source = Reconnecting(lambda: context.endpoints.source("schema"))
        self._target = Reconnecting(lambda: context.endpoints.target("schema"))
        self._pass: Iterator[None] | None = None
        self._began = 0.0
        self._not_before = 0.0
        self._changing_since: float | None = None
        self._source_fingerprint = ""  # the source's fingerprint, for which the pass holds
        self._has_obstacles = False  # whether a new table is waiting for a person
        self.retry = False  # whether to try again what has failed, though no catalog has moved
        self.goal = Lsn(0)  # the position that a pass has last waited for
        self.plans = 0  # how many plans have been committed
        self.is_idle = False

    def run(self) -> bool:
        """Returns False while it has to be called again."""
        if time.monotonic() < self._not_before:
            return False
        if not self._pass:
            self._pass = self._passes()
            self._began = time.monotonic()
        self.is_idle = False
        try:
            next(self._pass)
        except _CatalogChanged:
            self._start_over()
        except BaseException as end:
            self._pass = None
            self.is_idle = not isinstance(end, Transient)
            if not isinstance(end, StopIteration):
                raise
            self._changing_since = None
            return True
        return False

    def _start_over(self) -> None:
        """Abandon the pass. If the schema keeps changing, back off so that dumps take at most a third of the time."""
        now = time.monotonic()
        self._pass = None
        self._changing_since = self._changing_since or now
        if now - self._changing_since > _EAGER_SECONDS:
            self._not_before = now + min(2 * (now - self._began), 60)
        if now - self._changing_since > _PATIENCE_SECONDS:
            raise Transient(
                "the source's schema has kept changing for minutes, so only its tables' columns are followed",
                hint="The rest follows once it stays the same for as long as pg_dump --schema-only takes.",
            )

    def _in_thread(self, work: Callable[[], T]) -> Generator[None, None, T]:
        """Run `work` in a thread, and yield to the apply worker's loop until it has ended."""
        future: Future[T] = Future()

        def run() -> None:
            try:
                future.set_result(work())
            except Exception as error:
                future.set_exception(error)
            self._context.channel.wake.set()

        threading.Thread(target=run, name="schema", daemon=True).start()
        while not future.done():
            yield
        try:
            return future.result()
        except Blocked:
            self._require_same_source()  # an object may have gone from under a query
            raise

    def _passes(self) -> Iterator[None]:
        """Make passes until the last stored comparison holds for both catalogs, and no table waits for its schema."""
        try:
            while True:
                retry = self.retry
                self.retry = False
                began = self._writer.value("SELECT clock_timestamp()")
                self._source_fingerprint = ""
                schemas = yield from self._in_thread(self._look)
                self._source_fingerprint = schemas.source
                last = followed.last(self._writer.state)
                is_current = last is not None and last.holds_for(schemas) and not (retry and last.differences)
                tables_wait = bool(self._context.awaiting_schema) or self._has_obstacles
                if is_current and not tables_wait:
                    if self._late_triggers.is_due():
                        yield from self._reach_the_catalog()
                        self._late_triggers.begin()
                    if not self.retry:
                        return
                    continue
                catalog = yield from self._in_thread(self._read_catalog)
                yield from self._reach_the_catalog()
                obstacles = self._follow_tables(catalog)
                self._has_obstacles = bool(obstacles)
                if not is_current or self._context.awaiting_schema:
                    obstacles += yield from self._converge(catalog, Outcome(schemas, [], began))
                raise_blockers(obstacles, Blocked)
        finally:
            self._source.close()
            self._target.close()

    def _look(self) -> Schemas:
        return followed.look(self._source(), self._target().state)

    def _read_catalog(self) -> _Catalog:
        subscription = store.require(self._target().state)
        return _Catalog(plan.select(self._source(), subscription), read_definitions(self._source()))

    def _reach_the_catalog(self) -> Iterator[None]:
        """Yield until the stream has passed the present moment, and check that the source's schema is the same."""
        self.goal = server.now(self._source())
        while self._context.engine.position < self.goal:
            yield
        self._require_same_source()

    def _require_same_source(self) -> None:
        if self._source_fingerprint and followed.digest(self._source()) != self._source_fingerprint:
            raise _CatalogChanged

    def _follow_tables(self, catalog: _Catalog) -> list[Finding]:
        """Follow the changes that no event trigger has described, and subscribe to new tables.

        Returns the findings that keep some of the new tables waiting.
        """
        while (changes_left := self._undescribed_changes(catalog)) and not self._follower.apply_between_batches(
            changes_left
        ):
            pass
        try:
            if not self._context.subscription.definition.follow_ddl:  # The cutover adds new tables, with its options.
                return []
            adoption.keep_identities(self._context, catalog.selected)
            return adoption.adopt(
                self._context, self._tablesyncs, catalog.selected, self._follower.known, catalog.shapes
            )
        except Blocked:
            self._require_same_source()
            raise
        finally:
            self._follower.forget()

    def _undescribed_changes(self, catalog: _Catalog) -> list[Description]:
        """Make up the descriptions that lead from the stored shapes to the current catalog.

        Tables are dropped first, which frees their names. Types and schemas are dropped last, once no column uses them.
        """
        known = self._follower.known
        found = catalog.shapes
        gone = [each for oid, each in known.items() if oid not in found and not isinstance(each, KeptTable)]
        drops = [Drop(oid=each.oid, kind=type(each).__name__.lower()) for each in gone]
        changed = {
            oid: each
            for oid, each in found.items()
            if (known[oid] != each if oid in known else not isinstance(each, Table))
        }
        stored, tables = tables_among(known), tables_among(changed)
        if any(inference.is_behind(stored[oid], new) for oid, new in tables.items() if oid in stored):
            raise Transient("a schema change is not yet visible on the source", sqlstate=LOCK_NOT_AVAILABLE)
        return [
            *(drop for drop in drops if drop.kind == "table"),
            *inference.without_left_parents(stored, tables).values(),
            *changed.values(),
            *(drop for drop in drops if drop.kind != "table"),
        ]

    def _converge(self, catalog: _Catalog, outcome: Outcome) -> Generator[None, None, list[Finding]]:
        """Compare the dumps and alter the target, in rounds. Returns what keeps a waiting table from being created."""
        context = self._context
        failures: dict[str, Failure] = {}
        result = converge.Round()
        for rounds_left in reversed(range(_ROUNDS)):
            changes = self._follower.changes
            waiting = context.awaiting_schema
            schemas, comparison = yield from self._in_thread(partial(self._compare, catalog, waiting))
            context.gate.close()  # so that it knows of all that this plan grants
            self._require_same_source()
            has_moved = schemas.is_settled and schemas.target != followed.digest(self._target())
            if has_moved or (changes, waiting) != (self._follower.changes, context.awaiting_schema):
                raise _CatalogChanged
            result = converge.follow(self._writer, comparison, failures, is_last=not rounds_left)
            self.plans += 1
            self._release()
            outcome = replace(outcome, schemas=schemas)
            if schemas.is_settled and self._rebuild(result):
                raise _CatalogChanged
            if not result.has_altered or not self._is_complete():
                break
        differences = [finding for finding in result.findings if finding.level == "blocker"]
        self._store_outcome(replace(outcome, differences=differences if outcome.schemas.is_settled else []))
        if labels := [context.rels[relid].label for relid in context.awaiting_schema]:
            if self._rebuild(result):
                raise _CatalogChanged
            if comparison.busy:  # the waiting table may need an object that is postponed until they are ready
                raise Transient(f"{min(labels)} waits for other tables to be ready")
            return differences or [blocker(Code.TARGET_TABLE, f"the target has no table for {min(labels)}")]
        return []

    def _compare(self, catalog: _Catalog, waiting: set[int]) -> tuple[Schemas, SchemaComparison]:
        source = self._source()
        target = self._target()
        schemas = self._look()
        subscription = store.require(target.state)
        if subscription.definition.brings_roles:  # a new object may have a new owner
            roles.bring(source, [target])
        rels = store.read_rels(target.state).values()
        endpoints = self._context.endpoints
        return schemas, scope.compare(
            endpoints, source, target, subscription, catalog.selected, rels, Purpose.FOLLOW, waiting
        )

    def _is_complete(self) -> bool:
        return all(rel.state is TableState.READY for rel in self._context.rels.values())

    def _release(self) -> None:
        """Let the waiting tables that the target has by now be copied."""
        context = self._context
        rels = [context.rels[relid] for relid in context.awaiting_schema]
        tables = self._writer.describe(rels)
        if present := [rel.relid for rel in rels if rel.target in tables]:
            if context.subscription.reverses:
                arrived = (rel for rel in rels if rel.target in tables)
                self._extend_fence({oid: rel.source for rel in arrived for oid in tables[rel.target].members})
            followed.release(self._writer.state, present)
            context.reload(present)
            self._tablesyncs.look_again(retry=True)

    def _extend_fence(self, tables: dict[int, SourceTable]) -> None:
        """Under a reverse subscription, a table that the old database gets must refuse writes as the others do."""
        target = self._target()
        subscription = self._context.subscription
        name = subscription.target_fence
        if not fence.is_permanent(target, name):
            return
        if subscription.definition.tenants:
            covers = row_fences.covers(target, tables)
            row_fences.enlist(target, name, covers)
            for wanted in row_fences.lacking(target, covers):
                row_fences.cover(target, wanted)
        else:
            for wanted in fence_triggers.covers(target, set(tables)):
                fence_triggers.cover(target, name, wanted)

    def _rebuild(self, result: converge.Round) -> bool:
        """Drop a table that no ALTER can make like the source's, to be created again. Returns whether it did."""
        for oid, reason in result.beyond_altering.items():
            if self._follower.remedies.claim_attempt("rebuild", oid):
                with suppress(Blocked):  # then the difference is reported
                    if self._follower.fallback.rebuild(self._follower.known, [oid], reason):
                        return True
        return False

    def _store_outcome(self, outcome: Outcome) -> None:
        self._changing_since = None
        last = followed.last(self._writer.state)
        log_summary([each for each in outcome.differences if not last or each not in last.differences])
        with self._writer.atomic():
            followed.store(self._writer.state, outcome)
            dumper.review(self._writer)  # now that the tables have their grants and policies
