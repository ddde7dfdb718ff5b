"""One database's part in a cutover. The steps that its docstrings count are those of the package's header."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial

from psycopg import sql

from pgsub import drift
from pgsub.db import Endpoints, Session, wire_encoding
from pgsub.errors import Error, Refused, Transient
from pgsub.findings import Finding, raise_blockers, some
from pgsub.migrate import reverse, verify, whole_move
from pgsub.migrate.cutover import carried_slots, fencing, undoing
from pgsub.migrate.cutover.carrying import Carrier
from pgsub.migrate.cutover.finisher import Finisher
from pgsub.migrate.cutover.options import Options
from pgsub.migrate.cutover.pause import Lease, Pause, hang_up
from pgsub.phases import Phase, Standing
from pgsub.protocol.lsn import Lsn
from pgsub.schema import converge
from pgsub.source import caches, fence, fingerprint, revoked, server, slots, writers
from pgsub.source.catalog import SourceTable
from pgsub.state import apply_pauses, store, subscriptions
from pgsub.subscription import dropping, publishing, waiting
from pgsub.workers.options import DEFAULT_JOBS
from pgsub.writing.writer import Writer

log = logging.getLogger(__name__)

_LEAST_PATIENCE_SECONDS = 5.0


class SchemaChanged(Transient):
    """The comparison from before the fence no longer holds."""


class DatabaseCutover:
    def __init__(self, endpoints: Endpoints, source: Session, target: Session, options: Options, pause: Pause) -> None:
        self.endpoints = endpoints
        self.source = source
        self.target = target
        self._options = options
        self._pause = pause
        self._name = endpoints.name
        undoing.claim(target, self._name)
        self.subscription = store.require(target, self._name)
        self.oid_on_source: int = source.value("SELECT oid FROM pg_database WHERE datname = current_database()")
        self.reverse = reverse.of(endpoints, self.subscription)
        self.standing = Standing.OPEN
        self.lease: Lease | None = None  # There is none where the fence must stay permanent.
        self.slots_to_carry: Sequence[carried_slots.Slot] = ()
        self.warnings: list[Finding] = []
        self.waiting_for = ""
        self._writer: Writer | None = None
        self._finisher: Finisher
        # What the source was like when it was compared.
        self._schema: fingerprint.Watch
        self._fence_version = ""
        self._whole = False  # whether no table stays in use on the source
        # The statements of steps 7 and 8, which are composed before them.
        self._decision: sql.Composable = sql.SQL("")
        self._commit = "COMMIT"
        self.revokes = False  # whether the decision takes away the right to write large objects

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
        if self.lease:
            self.lease.source.close()

    def interrupt(self) -> None:
        """From another thread, fail whatever a step waits for."""
        for session in filter(
            None, (self.lease.source if self.lease else None, self.source, self.target, self._writer)
        ):
            hang_up(session)

    def release_slots(self) -> None:
        """End the creation of the reverse subscription's slot, which has a connection of its own."""
        if self._options.reverse and (opening := self.reverse.subscription):
            with suppress(Error), self.endpoints.target("cutover") as target:
                for slot in slots.read(target, opening.slot).values():
                    self.waiting_for = slot.waiting_for or self.waiting_for
                    slots.release(target, slot.name)

    def _enter(self, phase: Phase) -> None:
        undoing.enter(self.target, self._name, phase)

    def resume(self, *, only_forward: bool) -> None:
        """Undo what an interrupted command has left, or take over the fence that it has made permanent.

        With `only_forward`, another database is done, so that fence must not even become a lease.
        """
        if self.standing is Standing.FOREIGN:
            raise Refused(
                "the source still has the fence of an earlier move of this name",
                hint=f"Lift it, with the --target of that move: {self.subscription.command('drop --lift-fence')}",
            )
        is_decided = self.standing is Standing.DECIDED and not fence.is_anothers(self.source, self._name)
        if not (is_decided and only_forward):
            self.lease = Lease(self.endpoints)
        if is_decided:
            # The earlier command's last transaction on the target is lost, so every step is repeated. The permanent
            # fence turns into a lease without a gap, so the source takes no write meanwhile.
            if self.lease:
                fence.install(self.source, self._name, self.subscription.id, whole=False)
                self._pause.start_clock()
                self.lease.take_over(self._pause.seconds_left)
            undoing.discard_slots(self.endpoints, self.target, self.subscription)
            self._enter(Phase.FENCED)
        elif self.subscription.cutover:
            self.undo()

    def undo(self) -> None:
        if self.lease:
            undoing.undo(self.endpoints, self.source, self.target, self.subscription)
        else:
            undoing.discard_slots(self.endpoints, self.target, self.subscription)
            self._enter(Phase.FENCED)

    # Before the fence

    def prepare(self) -> None:
        """Step 1: do all that can be done while the application writes, and raise if anything blocks the cutover."""
        source = self.source
        options = self._options
        encoding = wire_encoding(source.server_encoding, self.target.server_encoding)
        self._writer = Writer(self.endpoints, "cutover", encoding).serving(self.subscription)
        self._schema = fingerprint.Watch(source)  # first, so that any later change shows
        self._fence_version = ""
        with self._unless_schema_changed():
            comparison, differences = self._carry_schema()
        self._finisher = finisher = Finisher(self.endpoints, source, self.writer, self.subscription, comparison)
        tables = fencing.tables(source, comparison, finisher.extension_tables)
        findings = [*finisher.findings, *fencing.obstacles(source, tables)]
        findings += carried_slots.obstacles(self.target, self.slots_to_carry)
        if options.reverse:
            findings += self.reverse.survey(comparison, finisher.moving, options.set_replica_identity)
        raise_blockers(findings)
        findings += differences
        findings += converge.require_accepted(finisher.differences, options.accept_differences)
        findings += filter(None, [slots.elsewhere(source, self.subscription.slot)])
        self._whole = fencing.is_whole(self.subscription, comparison)
        if not options.rehearse:
            self._install_fence(tables)
        self.warnings = findings + finisher.beforehand(options.rehearse)
        waiting.catch_up(self.endpoints)

    def require_verified(self) -> None:
        """A clone that has started from a wrong position lacks rows, and nothing else would show that."""
        if self.subscription.definition.from_clone and not subscriptions.is_verified(self.target, self._name):
            log.info("%s", self.endpoints.about("comparing every row, since no verify has passed on this clone"))
            verifier = verify.Verifier(
                self.endpoints, self.source, self.target, self.subscription, DEFAULT_JOBS, lambda _: None
            )
            whole_move.require_equal_rows(verifier.compare_rows())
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

    def _carry_schema(self) -> tuple[drift.Comparison, list[Finding]]:
        """Raises if rows could differ. Returns the tables, and the differences that may stay."""
        options = self._options
        carrier = Carrier(self.endpoints, self.source, self.subscription, options.set_replica_identity)
        if options.rehearse:
            waiting.catch_up(self.endpoints, compare=True)
        else:
            carrier.catch_up()
            # Adding a table alters pgsub's own publication. Whatever else has changed meanwhile is compared next.
            self._schema = fingerprint.Watch(self.source)
            waiting.catch_up(self.endpoints, compare=self.source.major == 10)  # whose stream hides a TRUNCATE
        return carrier.converge(accept=options.accept_differences, rehearse=options.rehearse)

    def _install_fence(self, tables: list[SourceTable]) -> None:
        """Install the fence, which lets writes pass so far, and all of the reverse subscription but its slot."""
        source = self.source
        name = self._name
        if not store.require(self.target, name).cutover:
            self._enter(Phase.PREPARED)
        if fence.is_anothers(source, name):
            dropping.remove_fence(source, name)
        fence.install(source, name, self.subscription.id, self._whole)
        fence.let_pass(source, name)
        if revoked.can_revoke(source):
            caches.refresh(source, [self.oid_on_source])
        covered = fence.covered(source, name)
        with self._unless_schema_changed():
            for table in (table for table in tables if table.relid not in covered):
                publishing.until_lock_is_free(table, partial(fence.cover, source, name, table), self._patience(table))
        self._fence_version = fence.version(source, name)
        if {table.relid for table in tables} - fence.covered(source, name):
            raise SchemaChanged("a table's fence has been taken off")
        if self._options.reverse:
            self.reverse.prepare()

    def _patience(self, table: SourceTable) -> Callable[[], None]:
        """A transaction that keeps the fence's trigger off a table for so long would outlast the pause as well."""
        deadline = time.monotonic() + max(self._options.max_pause, _LEAST_PATIENCE_SECONDS)

        def give_up_if_over() -> None:
            if time.monotonic() > deadline or self._pause.abandoned:
                holders = (
                    "SELECT pid FROM pg_locks WHERE relation = $1::oid AND granted AND mode !~ '^(Access|Row)Share'"
                )
                pids = some([str(pid or "none (prepared)") for pid in self.source.column(holders, table.relid)], 3)
                raise Transient(
                    f"cannot prepare the fence on {table.label}: an open transaction keeps its lock (pid {pids})",
                    "Nothing has been fenced.",
                    "Try again once it has ended, or allow more with --max-pause.",
                )

        return give_up_if_over

    def require_same_schema(self) -> None:
        if catalogs := self._schema.moved():
            raise SchemaChanged(
                f"{self.leaving}'s schema has changed during the cutover (in {some(catalogs)})",
                hint="Hold schema changes back, and try again.",
            )
        if self._fence_version and self._fence_version != fence.version(self.source, self._name):
            raise SchemaChanged("a table's fence has been taken off during the cutover")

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
        with apply_pauses.pausing(self.writer, self._name, 600):
            self.warnings += self._finisher.in_the_pause(rehearsal=True)
            self._schema.moved()

    # The pause

    def announce_fence(self) -> None:
        """The phase comes before the lease. A crash between the two leaves a phase with no fence, which is harmless."""
        # Step 7 is composed now. If the grants or event triggers that it names change, that shows as a schema change.
        self._decision = fence.decision(self.source, self._name, self._whole)
        self.revokes = self._whole and revoked.can_revoke(self.source)
        if self.lease:
            fence.warm_up(self.lease.source, self._name)
        self._enter(Phase.FENCED)

    def raise_fence(self) -> None:
        """Step 2."""
        if self.lease:
            self.lease.begin(self._pause.seconds_left)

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
        with apply_pauses.pausing(self.writer, self._name, self._options.max_pause):
            pass  # once the apply worker has seen the pause, it has read the phase too, and that keeps it stopped

    def open_reverse(self) -> None:
        """Step 5."""
        self.reverse.open()
        self._enter(Phase.REVERSED)

    def carry_slots(self) -> None:
        carried_slots.create(self.target, self._name, self.slots_to_carry)

    def finish(self) -> None:
        """Step 6. The transaction stays open."""
        name = self._name
        if self.subscription.fence_password and fence.is_permanent(self.target, name):
            # A rollback or a second attempt opens its target in the same transaction that finishes it.
            self._commit = f"{fence.lifting(self.target, name).as_string()}; COMMIT"
        with self._unless_schema_changed():
            self.warnings += self._finisher.in_the_pause(rehearsal=False)
        # This locks the subscription's row before the decision. So another command that finds the fence permanent
        # waits for this transaction's outcome. See `subscriptions.settled_phase`.
        subscriptions.store_phase(self.writer, name, Phase.DONE)

    def look_again(self) -> None:
        """Look for changes that the fence could not refuse, such as nextval."""
        self.warnings += self._finisher.until_still()
        self.require_same_schema()
        self.writer.run("SELECT")  # Only the target can undo a decision, so it must still answer.

    def decide(self) -> None:
        """Step 7. A crash from here until the commit leaves the source fenced and the target unfinished."""
        if self.lease:
            self.lease.decide(self._decision)

    def look_after_decision(self) -> None:
        """Large objects could be written until the decision revoked the right to."""
        if self.revokes:
            self.warnings += self._finisher.until_still()

    def commit(self) -> None:
        """Step 8."""
        self.writer.run(self._commit)
        self.standing = Standing.DONE
