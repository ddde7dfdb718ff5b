"""Gives the target what the stream does not carry, and creates the objects that were held back until the cutover.

The pause must be short. So most things are copied beforehand, while the application writes, and the pause copies only
what has changed since. It does so in one transaction, so a cutover that fails leaves no trigger or rule active on the
target. Sequences are the exception, since no rollback undoes setval.
"""

from dataclasses import replace
from typing import Any

from psycopg import sql

from pgsub.core.codes import Code
from pgsub.core.errors import Transient
from pgsub.core.findings import Finding, some
from pgsub.move.cutover import fencing
from pgsub.move.unstreamed import statistics, vacuum
from pgsub.move.unstreamed.large_objects import LargeObjects
from pgsub.move.unstreamed.sequences import Sequences
from pgsub.move.unstreamed.unlogged import UnloggedTables
from pgsub.move.unstreamed.views import MaterializedViews
from pgsub.pg.sessions import Endpoints, Session
from pgsub.source import tenants
from pgsub.state import large_objects, pauses, step_queue
from pgsub.state.step_queue import Stage
from pgsub.state.store import Subscription
from pgsub.subscription import drift, waiting
from pgsub.subscription.extension_data import ExtensionData
from pgsub.write.writer import Writer

_OBJECTS_PER_TRANSACTION = 1000  # each takes a lock, and a server has only some thousand
_MOST_ROUNDS = 20
_NOTHING = sql.SQL("")
# Every REFRESH writes the view's row in pg_class.
_REFRESHES = "SELECT oid::regclass::text, xmin::text FROM pg_class WHERE relkind = 'm'"


class Finisher:
    def __init__(
        self,
        endpoints: Endpoints,
        source: Session,
        writer: Writer,
        subscription: Subscription,
        comparison: drift.Drift,
    ) -> None:
        self._source = source
        self._writer = writer
        self._name = subscription.name
        self._endpoints = endpoints
        self._whole = comparison.selected.whole
        catalog = comparison.selected.catalog
        self._extensions = ExtensionData(source, writer, mirror=self._whole, taken=comparison.selected.with_rows)
        self.extension_tables = self._extensions.relids if fencing.is_whole(subscription, comparison) else set()
        ordinary = (catalog[relid] for relid in comparison.selected.with_rows - self._extensions.relids)
        unlogged = [table for table in ordinary if table.unlogged and table.kind == "r"]
        taken = comparison.selected.taken | comparison.rels.keys() | (self._extensions.relids & catalog.keys())
        self.moving = {
            (catalog[n].schema, catalog[n].name) for relid in taken for n in (relid, *catalog[relid].ancestors)
        }
        self._sequences = Sequences(source, writer, subscription, self.moving, self._whole)
        forward = pauses.read(source.state.named(subscription.move)) if subscription.reverses else None
        foreign = forward.remainder.get("foreign_objects", ()) if forward else ()
        self._unlogged = UnloggedTables(endpoints, source, writer, subscription, unlogged)
        tables = [rel.source for rel in (*comparison.rels.values(), *(rel for rel, _ in self._unlogged.pairs))]
        is_filtered = any(table.row_filter for table in tables)
        mirror = bool(subscription.reverses) and self._whole
        self._objects = LargeObjects(source, mirror, foreign, named_in=tables if is_filtered else None)
        serves_others = is_filtered and not all(rel.created for rel in comparison.rels.values())
        mapping = subscription.definition.mapping
        self._views = MaterializedViews(source, writer, mapping, self._whole, only_empty=serves_others)
        self.findings = [*self._sequences.findings, *self._unlogged.findings]
        self.findings += tenants.obstacles(source, subscription.tenant_options, tables, catalog) if unlogged else ()
        self.findings += [*self._extensions.findings, *self._extensions.rehearse()]
        code = (
            Code.VALUES_LEFT_OUT if subscription.reverses else Code.LARGE_OBJECT
        )  # The old database may keep its own.
        self.findings += (replace(each, code=code) for each in self._objects.collisions(writer))
        self._mapped = bool(subscription.definition.mapping)
        self._all_views = self._views.labels
        self._refreshes: dict[str, str] = {}
        self._seen_objects: dict[int, Any] = {}

    def beforehand(self, rehearsal: bool) -> list[Finding]:
        """Copy what can be copied before the fence. A rehearsal leaves no large object or unlogged row behind."""
        writer = self._writer
        findings: list[Finding] = []
        changes = list(self._objects.changes(writer, self._objects.read()).items())
        for at in range(0, len(changes), _OBJECTS_PER_TRANSACTION):
            with writer.atomic(keep=not rehearsal):
                findings += self._objects.write(writer, dict(changes[at : at + _OBJECTS_PER_TRANSACTION]))
        if self._views.labels:
            self._refreshes = dict(self._source.rows(_REFRESHES))
            waiting.catch_up(self._endpoints)  # so that no view reads older rows than the source's has
            undone = rehearsal and bool(self._unlogged.pairs)
            with writer.atomic(keep=not undone):
                writer.set_local(lock_timeout="10s")  # readers queue behind a refresh that waits
                self._unlogged.write()  # first, since a view may read an unlogged table
                findings += self._views.refresh(to_be_undone=undone)
        if rehearsal:
            self._sequences.look_at_target()  # the first look is the slow one, and no real pause has it
        else:
            findings += statistics.of_parents(writer)
            findings += statistics.of_the_rest(writer)
            findings += vacuum.where_needed(writer)
            self._sequences.write_all()
        return findings

    @property
    def remainder(self) -> dict[str, Any]:
        """What `beforehand` has found out, and has not stored with its work."""
        return {
            "quick_views": self._views.labels,
            "refreshes": self._refreshes,
            "spared_objects": sorted(self._objects.spared),
            "foreign_objects": large_objects.not_copied(self._writer.state),  # which a rollback leaves behind
        }

    def recall(self, remainder: dict[str, Any]) -> None:
        """In place of `beforehand`, for a cutover that another process has prepared."""
        self._views.labels = remainder.get("quick_views", self._all_views)
        self._refreshes = remainder.get("refreshes", {})
        self._objects.spared = set(remainder.get("spared_objects", ()))
        self._objects.recall(self._writer)
        self._sequences.write_all()
        self._sequences.watch()

    def watch_sequences(self) -> None:
        """Note the sequences' values once the fence stands, to find those that the application still uses."""
        self._sequences.watch()

    def in_the_pause(self, rehearsal: bool, first: sql.Composable = _NOTHING) -> list[Finding]:
        """Begins the target's last transaction with the statements `first`, and leaves it open."""
        writer = self._writer
        # Sequences are set before the transaction begins, which would otherwise keep a lock on each of them.
        # Its durable commit flushes these writes too.
        self._sequences.look(thoroughly=True)
        self._sequences.look_at_target()
        if not rehearsal:
            self._sequences.write()
        writer.run(sql.SQL("BEGIN; SET LOCAL synchronous_commit = on; {}").format(first))
        self._extensions.write()
        self._unlogged.write()
        held_back = step_queue.read(writer.state, Stage.CUTOVER)
        # Event triggers are created last, or they would fire for the other steps.
        event_triggers = [queued for queued in held_back if queued.kind == "EVENT TRIGGER"]
        step_queue.run_all(writer.state, [queued for queued in held_back if queued.kind != "EVENT TRIGGER"])
        if self._is_a_slow_view_outdated():
            self._views.labels = self._all_views
        self._views.refresh()
        findings = self._write_objects(self._objects.read())
        step_queue.run_all(writer.state, event_triggers)
        return findings

    def _is_a_slow_view_outdated(self) -> bool:
        """Whether the source has since refreshed a view that was too slow to be refreshed in the pause."""
        if not (slow := set(self._all_views) - set(self._views.labels)):
            return False
        refreshed = _changed(self._refreshes, dict(self._source.rows(_REFRESHES)))
        return bool(refreshed) if self._mapped else not slow.isdisjoint(refreshed)

    def _write_objects(self, states: dict[int, Any]) -> list[Finding]:
        self._seen_objects = states
        return list(self._objects.write(self._writer, self._objects.changes(self._writer, states)))

    def until_still(self) -> list[Finding]:
        """Bring over what has passed the fence since: nextval, setval, and writes to large objects."""
        findings: list[Finding] = []
        self._extensions.write()  # the role may have been unable to fence their tables
        for _ in range(_MOST_ROUNDS):
            self._sequences.look()
            self._sequences.write(late=True)
            states = self._objects.read()
            changed = _changed(self._seen_objects, states)
            if changed:
                findings += self._write_objects(states)
            elif not self._sequences.unsettled:
                return findings
        if not changed:
            return findings
        message = f"these large objects keep changing behind the fence: {some(changed)}"
        raise Transient(message, hint="Stop what changes them.")


def _changed(before: dict[Any, Any], after: dict[Any, Any]) -> list[str]:
    return [str(key) for key in before | after if before.get(key) != after.get(key)]
