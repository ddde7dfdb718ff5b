"""One database's part in a cutover. The steps that its docstrings count are those of the package's header."""

import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from psycopg import sql

from pgsub.core.errors import Error, Transient
from pgsub.core.findings import Finding, require_accepted, some
from pgsub.core.lsn import Lsn
from pgsub.core.phases import Phase
from pgsub.model.objects import SourceTable
from pgsub.move import readiness, reverse, verify, whole_move
from pgsub.move.cutover import broken_keys, carried_slots, fencing, leftovers, switch, undoing
from pgsub.move.cutover.carrying import Carrier
from pgsub.move.cutover.fences import SourceFence, TargetFence
from pgsub.move.cutover.finisher import Finisher
from pgsub.move.cutover.options import CutoverOptions
from pgsub.move.cutover.pause import Pause
from pgsub.move.reverse import checks as reverse_checks
from pgsub.pg.sessions import Endpoints, Session, wire_encoding
from pgsub.source import fingerprint, revoked, server, slots, writers
from pgsub.source.fence_triggers import Cover
from pgsub.state import apply_pauses, pauses, store, subscriptions
from pgsub.state.pauses import SwitchedBy
from pgsub.subscription import drift, waiting
from pgsub.target.catalog import TargetTable, describe
from pgsub.write.writer import Writer

log = logging.getLogger(__name__)

_LEAST_PATIENCE_SECONDS = 5.0
_OID = "SELECT oid FROM pg_database WHERE datname = current_database()"


class SchemaChanged(Transient):
    """The comparison from before the fence no longer holds."""


class DatabaseCutover:
    def __init__(
        self, endpoints: Endpoints, source: Session, target: Session, options: CutoverOptions, pause: Pause
    ) -> None:
        self.endpoints = endpoints
        self.source = source
        self.target = target
        self._options = options
        self._pause = pause
        self._name = endpoints.name
        self.subscription = store.require(target.state)
        self.oid_on_source: int = source.value(_OID)
        self.oid_on_target: int = target.value(_OID)
        self.reverse = reverse.of(endpoints, self.subscription)
        self.source_fence = SourceFence(endpoints, source, self.subscription)
        self.target_fence = TargetFence(target, self.subscription)  # until there is a writer
        self.slots_to_carry: Sequence[carried_slots.Slot] = ()
        self.warnings: list[Finding] = []
        self.deletions: list[str] = []
        self.waiting_for = ""
        self._writer: Writer | None = None
        self._finisher: Finisher
        self._schema: fingerprint.Watch  # what the source was like when it was compared
        self._whole = False  # whether no table stays in use on the source
        self._fills_target = False  # whether the target serves nothing else either
        self._minds_late_ddl = False  # whether a schema change can get past the decision, and would undo it

    @property
    def leaving(self) -> str:
        """A rollback is the cutover of the reverse subscription, whose source the user knows as the target."""
        return "the new database" if self.subscription.reverses else "the source"

    @property
    def writer(self) -> Writer:
        assert self._writer
        return self._writer

    @property
    def backends(self) -> list[int]:
        """This command's backends on the target, which hold its locks."""
        return [session.backend for session in (self.target, self._writer) if session]

    def close_writer(self) -> None:
        if self._writer:
            self._writer.close()

    def close(self) -> None:
        self.close_writer()
        self.source_fence.line.close()

    def hang_up(self) -> None:
        """From another thread, fail whatever a step waits for. The lease's connection is kept, to end the lease."""
        for session in filter(None, (self.source, self.target, self._writer)):
            session.hang_up()
        self.source_fence.hang_up_if_waiting()

    def release_slots(self) -> None:
        """End the creation of the reverse subscription's slot, which has a connection of its own."""
        if self._options.reverse and (opening := self.reverse.subscription):
            with suppress(Error), self.endpoints.target("cutover") as target:
                for slot in slots.read(target, opening.slot).values():
                    self.waiting_for = slot.waiting_for or self.waiting_for
                    slots.release(target, slot.name)

    def _enter(self, phase: Phase) -> None:
        undoing.enter(self.target, phase)

    def _open_writer(self) -> None:
        encoding = wire_encoding(self.source.server_encoding, self.target.server_encoding)
        self._writer = Writer(self.endpoints, "cutover", encoding).serving(self.subscription)
        self.target_fence = TargetFence(self._writer, self.subscription)

    def _plan(self, comparison: drift.Drift) -> None:
        self._finisher = Finisher(self.endpoints, self.source, self.writer, self.subscription, comparison)
        self._whole = fencing.is_whole(self.subscription, comparison)
        self._minds_late_ddl = not revoked.can_revoke(self.source)
        self.source_fence.look(self._whole)

    def resume(self, *, is_bound: bool) -> None:
        """Step 6 again, for a decided cutover whose last transaction on the target has been lost.

        It `is_bound` if another database is done, so that nothing may keep this one from being finished.
        """
        self._open_writer()
        self.writer.set(lock_timeout="2s")
        pauses.take_charge(self.target.state, self.backends, self._pause.limit)
        record = pauses.read(self.target.state)
        remainder = record.remainder if record else {}
        if not record:
            self._close_unrecorded()
        self._schema = fingerprint.Watch(self.source)
        self._plan(drift.compare(self.source, self.target, self.subscription))
        self._minds_late_ddl &= not is_bound
        if self._minds_late_ddl:
            compared = {name: (count, total) for name, (count, total) in remainder["schema"].items()}
            self._raise_if_moved(fingerprint.moved(compared, self._schema.fingerprint))
        self._finisher.recall(remainder)
        self.target_fence.compose_lifting()
        self.finish()

    def _close_unrecorded(self) -> None:
        """Format 2 went through the pause again to finish a server, and may have been interrupted in any phase."""
        order = [Phase.FENCED, Phase.DRAINED, Phase.CLOSED]
        if (phase := self.subscription.cutover) in order:
            self.reverse.discard()
            for later in order[order.index(phase) + 1 :]:
                self._enter(later)

    # Before the fence

    def prepare(self) -> None:
        """Step 1: do all that can be done while the application writes, and raise if anything blocks the cutover."""
        source = self.source
        options = self._options
        self._open_writer()
        self._schema = fingerprint.Watch(source)  # first, so that any later change shows
        self.source_fence.forget_version()
        with self._unless_schema_changed():
            comparison, differences = self._carry_schema()
        self._plan(comparison)
        finisher = self._finisher
        rels = comparison.rels.values()
        on_source = fencing.on_source(source, self.subscription, comparison, finisher.extension_tables)
        rowless = {table.relid for table in comparison.rowless}
        moved = (each.table for each in on_source if each.table.relid not in rowless)
        self.deletions = leftovers.deletions(source, moved, self.subscription.id)
        on_target, findings = fencing.on_target(
            self.target, self._arrivals(comparison), is_needed=bool(options.pgbouncers)
        )
        findings += finisher.findings
        findings += carried_slots.obstacles(self.target, self.slots_to_carry)
        findings += self._readiness(comparison, on_source)
        if not self.subscription.reverses:
            findings += broken_keys.between_tenants(self.endpoints, rels, with_way_back=options.reverse)
        if options.reverse:
            findings += self.reverse.survey(comparison, finisher.moving, options.set_replica_identity)
        if self.subscription.reverses:
            findings += reverse_checks.values_left_out(source, rels)
            findings += reverse_checks.rows_left_out(source, comparison.rowless)
        elif options.reverse:
            findings += reverse_checks.crossing_keys(
                source, rels, [each.table for each in on_source], comparison.rowless
            )
        findings = [*require_accepted(findings, options.accepted), *differences]
        findings += filter(None, [slots.elsewhere(source, self.subscription.slot)])
        findings += switch.renumbered_types(source, self.target) if options.pgbouncers else ()
        if not options.rehearse:
            self._install_fences(on_source, on_target)
        self.warnings = findings + finisher.beforehand(options.rehearse)
        waiting.catch_up(self.endpoints)

    def _arrivals(self, comparison: drift.Drift) -> list[tuple[SourceTable, TargetTable]]:
        """The tables that move, each with the target's table for it."""
        subscription = self.subscription
        unstreamed = fencing.unstreamed(self.source, subscription, comparison)
        names = [(rel.source, rel.target) for rel in comparison.rels.values()]
        names += [(table, subscription.target_of(table)) for table in unstreamed]
        found = describe(self.writer, {name for _, name in names}, replica=True)
        return [(table, found[name]) for table, name in names if name in found]

    def _readiness(self, comparison: drift.Drift, covers: list[Cover]) -> Iterator[Finding]:
        return readiness.of_database(
            self.source,
            self.target,
            self.subscription,
            list(comparison.rels.values()),
            [each.table for each in covers],
            closes=fencing.is_whole(self.subscription, comparison),
            carries_settings=comparison.selected.whole,
            carried_slot_names=self._options.carry_slots,
        )

    def tables_if_partial(self) -> list[int] | None:
        comparison = drift.compare(self.source, self.target, self.subscription) if self.subscription.partial else None
        if not comparison or fencing.is_whole(self.subscription, comparison):
            return None
        return [each.table.relid for each in fencing.on_source(self.source, self.subscription, comparison)]

    def require_verified(self) -> None:
        """A clone that has started from a wrong position lacks rows, and nothing else would show that."""
        if self.subscription.definition.from_clone and not subscriptions.is_verified(self.target.state):
            log.info("%s", self.endpoints.about("comparing every row, since no verify has passed on this clone"))
            whole_move.require_equal_rows(verify.compare_rows(self.endpoints))
            waiting.catch_up(self.endpoints)

    def await_target_writers(self) -> None:
        """Creating a slot waits for the transactions that are writing on its server. Find a long one beforehand."""
        makes_slots = self._options.reverse or self.slots_to_carry
        if makes_slots and (holder := server.await_writers(self.target, self._options.max_pause)):
            slot = "the slot of the reverse subscription" if self._options.reverse else "a carried slot"
            raise Transient(
                f"{slot} would wait for {holder} on the target's server",
                "Nothing has been fenced for this.",
                "End that transaction, or try again later.",
            )

    def _carry_schema(self) -> tuple[drift.Drift, list[Finding]]:
        """Raises if rows could differ. Returns the tables, and the differences that may stay."""
        options = self._options
        carrier = Carrier(self.endpoints, self.source, self.subscription, options.set_replica_identity)
        if options.rehearse:
            waiting.catch_up(self.endpoints, compare=True)
        else:
            carrier.catch_up()
            # Adding a table alters pgsub's own publication. Whatever else has changed meanwhile is compared next.
            self._schema = fingerprint.Watch(self.source)
            carrier.close_access()
            waiting.catch_up(self.endpoints, compare=self.source.major == 10)  # whose stream hides a TRUNCATE
        return carrier.converge(accept=options.accepted, rehearse=options.rehearse)

    def _install_fences(self, on_source: list[Cover], on_target: list[Cover] | None) -> None:
        """Install the fences, which let writes pass so far, and all of the reverse subscription but its slot."""
        if not store.require(self.target.state).cutover:
            self._enter(Phase.PREPARED)
        if on_target is not None:
            self._fills_target = self._whole and fencing.fills(self.target, on_target)
            self.target_fence.install(on_target, self._fills_target, self._has_waited_too_long)
        with self._unless_schema_changed():
            if not self.source_fence.install(on_source, self._whole, self.oid_on_source, self._has_waited_too_long):
                raise SchemaChanged("a table's fence has been taken off")
        if self._options.reverse:
            self.reverse.prepare()

    def _has_waited_too_long(self, seconds: float) -> bool:
        """A transaction that keeps a fence's trigger off a table for so long would outlast the pause as well."""
        return seconds > max(self._options.max_pause, _LEAST_PATIENCE_SECONDS) or self._pause.abandoned

    def require_same_schema(self) -> None:
        self._raise_if_moved(self._schema.moved())
        if self.source_fence.has_been_altered:
            raise SchemaChanged("a table's fence has been taken off during the cutover")

    def _raise_if_moved(self, catalogs: list[str]) -> None:
        if catalogs:
            raise SchemaChanged(
                f"{self.leaving}'s schema has changed during the cutover (in {some(catalogs)})",
                hint="Hold schema changes back, and try again.",
            )

    @contextmanager
    def _unless_schema_changed(self) -> Iterator[None]:
        """If a step fails and the source's schema has changed under it, blame the change and start over."""
        try:
            yield
        except Error:
            if not self.source.lost:
                self.require_same_schema()
            raise

    def rehearse_finish(self) -> None:
        """Step 6, in a transaction that never commits."""
        with apply_pauses.pausing(self.writer.state, 600):
            self.warnings += self._finisher.in_the_pause(rehearsal=True)
            self._schema.moved()

    # The pause

    def announce_fence(self, switched_by: SwitchedBy | None, pools: list[str]) -> None:
        """Store the phase and the pause's record, and then fence the target. The application is not touched yet."""
        target = self.target
        self.target_fence.compose_lifting()
        remainder = self._finisher.remainder | {
            "schema": self._schema.fingerprint,
            "pools": pools,
            "deletions": self.deletions,
            "resets_read_only": self.target_fence.lifting.resets_read_only,
        }
        with target.atomic():
            pauses.begin(target.state, self._pause.limit, switched_by, remainder)
            pauses.take_charge(target.state, self.backends, self._pause.overdue_at - time.monotonic())
            self._enter(Phase.FENCED)
        self.target_fence.raise_(with_large_objects=self._fills_target and fencing.has_large_objects(self.source))
        self.source_fence.announce(self._pause.ends_at)

    def await_statements(self) -> None:
        fencing.require_logins(self.endpoints, self.source)
        writers.await_statements(self.source, self._waiting_for)
        self.waiting_for = ""

    def _waiting_for(self, _: int, whom: str) -> None:
        self.waiting_for = whom
        self._pause.check()

    def drain(self, goal: Lsn) -> None:
        """Step 3."""
        self._finisher.watch_sequences()
        waiting.drain(self.source, self.target, self.subscription, goal, self._pause.check)
        self._enter(Phase.DRAINED)

    def close_stream(self) -> None:
        """Step 4."""
        self._enter(Phase.CLOSED)
        with apply_pauses.pausing(self.writer.state, self._options.max_pause, wakes=False):
            pass  # once the apply worker has seen the pause, it has read the phase too, and that keeps it stopped

    def open_reverse(self) -> None:
        """Step 5."""
        self.reverse.open()
        self._enter(Phase.REVERSED)

    def carry_slots(self) -> None:
        carried_slots.create(self.target, self.slots_to_carry)

    def finish(self) -> None:
        """Step 6. The transaction stays open. It also lifts the target's fence, which takes effect with its commit."""
        with self._unless_schema_changed():
            self.warnings += self._finisher.in_the_pause(rehearsal=False, first=self.target_fence.lifting.statements)
        # This locks the subscription's row before the decision. So another command that finds the fence permanent
        # waits for this transaction's outcome. See `subscriptions.settled_phase`.
        subscriptions.store_phase(self.writer.state, Phase.DONE)

    def look_again(self) -> None:
        """Look for changes that the fence could not refuse, such as nextval."""
        self.warnings += self._finisher.until_still()
        self.require_same_schema()
        self.writer.run("SELECT")  # Only the target can undo a decision, so it must still answer.

    def look_after_decision(self) -> None:
        """Until their sessions were ended, clients could draw from sequences, and do what else no trigger sees."""
        if self.source_fence.closes:
            self.warnings += self._finisher.until_still()
            if self._minds_late_ddl:
                self.require_same_schema()

    def commit(self) -> None:
        """Step 8."""
        self.writer.run(sql.SQL("{}; COMMIT").format(pauses.ending(self._name)))
