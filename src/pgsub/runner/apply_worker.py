"""The apply worker: applies the main slot, and directs the tablesync workers.

Its loop applies one batch, and then does everything else: requests, schema changes, handovers. So all of that sees the
target between two of the source's transactions, and needs no lock against the stream.

A row comes from the main slot into the engine (apply/engine.py), which commits a batch of the source's transactions
together with the position that it has reached. The engine passes over the rows of a table that is not handed over yet,
since that table's copy or its tablesync worker brings them.
"""

import logging
import signal
import time
from dataclasses import replace

from pgsub.core import sync
from pgsub.core.errors import Blocked, Error, Refused, explain
from pgsub.core.failpoints import Failpoint
from pgsub.core.findings import raise_blockers, some
from pgsub.core.lsn import FOREVER, Lsn
from pgsub.core.phases import Phase
from pgsub.core.polling import backoff
from pgsub.core.sync import TableState
from pgsub.pg.sessions import Endpoints
from pgsub.runner import startup
from pgsub.runner.channel import METRICS, Allowance, Applied, Channel, Ended, Envelope
from pgsub.runner.context import Context
from pgsub.runner.following.task import Following
from pgsub.runner.monitors import Described, Monitors, Notified, Stale, Unfollowed, review_state
from pgsub.runner.opening import Opening
from pgsub.runner.options import RunOptions
from pgsub.runner.other_writers import OtherWriters
from pgsub.runner.tablesync_workers import TablesyncWorkers
from pgsub.runner.tasks import RetryingTask, copy_truncated, create_post_data, serve_requests
from pgsub.schema.archive import restore
from pgsub.source.slots import SlotFault
from pgsub.state import apply_pauses, dumper, problems, requests, step_queue, store, subscriptions
from pgsub.state.problems import OPENING, REQUESTS, SCHEMA, STREAM, TRUNCATIONS
from pgsub.state.step_queue import Stage
from pgsub.state.store import Subscription
from pgsub.subscription import drift
from pgsub.write import unlogged

log = logging.getLogger(__name__)

_PAUSE_POLL_SECONDS = 0.25  # a pause whose requester has died ends without a NOTIFY


def main(channel: Channel, endpoints: Endpoints, options: RunOptions, token: str, known: Subscription | None) -> None:
    started = None
    try:
        started = startup.start(channel, endpoints, options, token, known)
        if not started or ApplyWorker(*started).run():
            channel.send(Ended(None))
    except Exception as error:
        if started:
            started[1].end_worker(explain(error))
        channel.send(Ended(explain(error)))


class ApplyWorker:
    def __init__(self, context: Context, monitors: Monitors) -> None:
        self._context = context
        self._monitors = monitors
        self._engine = context.engine
        self._tablesyncs = tablesyncs = TablesyncWorkers(context)
        self._requests = RetryingTask(context, REQUESTS, self._serve_requests)
        self._post_data = RetryingTask(context, SCHEMA, self._create_post_data)
        self._truncations = RetryingTask(context, TRUNCATIONS, self._copy_truncated)
        self._following: Following | None = None
        self._other_writers = OtherWriters(context)
        self._closed_tables = Opening(context)
        self._opening = RetryingTask(context, OPENING, self._closed_tables.run)
        if context.subscription.follows:
            self._following = Following(context, tablesyncs, self._run_queued_steps)
        self._stopping = False
        self._notified = True
        self._may_be_asked_to_carry = True  # It may have been asked before it listened.
        self._pause_lsn = FOREVER  # how far a pause, or a cutover, lets the stream go
        self._pause_read_at = 0.0
        self._goal = FOREVER  # a command waits for this position to be stored
        self._failures = 0
        self._report_rows_at = 0.0
        self._retry_at = self._attempt_began = time.monotonic()
        monitors.is_syncing = lambda: any(rel.state is not TableState.READY for rel in context.rels.values())
        monitors.activity = lambda: {
            relid: facts for each in list(tablesyncs.activity.values()) for relid, facts in each.items()
        }

    def run(self) -> bool:
        """Returns True at the end position, and False when told to stop."""
        context = self._context
        wake = self._context.channel.wake
        signal.signal(signal.SIGTERM, lambda *_: setattr(self, "_stopping", True))
        log.info("applying from %s", self._engine.position)
        while not self._stopping:
            wake.clear()
            self._monitors.turned_at = time.monotonic()
            self._read_inbox()
            # A tablesync worker is catching up to the position that it was offered. If the stream moved on now, it
            # would pass over commits that neither worker applies.
            if self._tablesyncs.handing_over:
                self._tablesyncs.cancel_overdue()
                wake.wait(0.1)
                continue
            # Pauses and schema changes need a state that the source had. A request may be what lets the stream go on.
            if self._engine.is_within_batch:
                self._requests.run()
                if not self._apply_batch():
                    wake.wait(0.1)
                self._notified = True
                continue
            may_have_ended = self._pause_lsn < FOREVER and time.monotonic() - self._pause_read_at > _PAUSE_POLL_SECONDS
            if self._notified or may_have_ended:
                self._pause_read_at = time.monotonic()
                self._pause_lsn, phase = apply_pauses.pause_lsn(context.writer.state, self._engine.position)
                self._monitors.note_phase(phase)
                if phase is Phase.DONE:
                    log.info("subscription %s has been cut over", context.name)
                    break
            if self._may_be_asked_to_carry:
                self._carry_if_asked()
            self._requests.run()
            if self._pause_lsn == FOREVER:
                self._truncations.run()
            moved = self._apply_batch()
            if self._following and self._pause_lsn == FOREVER:
                self._following.after_batch()
                self._following = self._following if context.subscription.follows else None
            elif self._pause_lsn == FOREVER:
                self._opening.run()
            self._tablesyncs.launch_workers()
            self._mark_tables_ready()
            self._post_data.run()
            if self._pause_lsn == FOREVER:
                self._other_writers.look_if_due()
            if context.options.metrics and time.monotonic() >= self._report_rows_at:
                self._report_rows_at = time.monotonic() + 0.2
                if rows := self._engine.take_tally():
                    context.channel.send(Envelope(METRICS, Applied(rows)))
            if self._at_end():
                self._review_at_end()
                log.info("reached the end position, at %s", self._engine.position)
                break
            if not moved:
                wake.wait(0.005 if self._goal < self._pause_lsn and not self._failures else 0.1)
        self._engine.store(durable=True)
        self._engine.close()
        context.writer.leave()
        return not self._stopping

    def _carry_if_asked(self) -> None:
        context = self._context
        self._may_be_asked_to_carry = False
        if not self._following and subscriptions.is_carrying(context.writer.state):
            log.info("following the source's schema changes, for a cutover")
            context.subscription = replace(context.subscription, carrying=True)
            context.reload(None)
            self._following = Following(context, self._tablesyncs, self._run_queued_steps)

    def _read_inbox(self) -> None:
        inbox = self._context.channel.inbox
        while not inbox.empty():
            match inbox.get():
                case Envelope(worker, message):
                    self._tablesyncs.receive(worker, message)
                case Allowance() as allowance:
                    self._tablesyncs.allow(allowance)
                case Described(relids):
                    self._context.reload([relid for relid in relids if relid not in self._tablesyncs.busy])
                    self._opening.request()
                case Unfollowed() if self._following:
                    self._following.request()
                case Stale(reasons) if self._following:
                    self._following.copy_again(reasons)
                case Stale():
                    self._truncations.request(retry=True)
                case Notified(retry, goal):
                    self._goal = goal or FOREVER
                    self._notified = True
                    self._requests.request(retry=retry)
                    self._opening.request(retry=retry)
                    if retry:
                        self._may_be_asked_to_carry = True
                        self._retry_at = 0.0
                        self._tablesyncs.look_again(retry=True)
                        self._post_data.request(retry=True)
                        if self._following:
                            self._following.request(retry=True)

    @property
    def _limit(self) -> Lsn:
        """The position at which the stream stops: --endpos, or later if a table's handover or its schema needs that."""
        context = self._context
        if not isinstance(endpos := context.options.endpos, Lsn):
            return FOREVER
        if context.options.until_now:
            endpos = max(endpos, self._closed_tables.goal)
        return max(endpos, context.last_handover, self._following.needed_lsn if self._following else Lsn(0))

    def _apply_batch(self) -> bool:
        """Apply one batch, and return whether the stream has moved.

        After most errors the stream is tried again with back-off. Tablesync workers and requests go on meanwhile.
        """
        context = self._context
        engine = self._engine
        if self._failures and not engine.running:
            if time.monotonic() < self._retry_at:
                return False
            self._attempt_began = time.monotonic()
        try:
            if self._following:
                self._following.before_batch()
            moved = engine.step(min(self._limit, self._pause_lsn))
        except Refused as error:
            if apply_pauses.pause_lsn(context.writer.state, engine.position)[1] is Phase.DONE:
                self._notified = True  # the cutover has dropped the slot
                return True
            way_out = drift.replace_slot if isinstance(error, SlotFault) else drift.start_again
            error = Refused(error.message, error.detail, error.hint or way_out(context.subscription))
            problems.record_error(context.writer.state, STREAM, error, time.monotonic())
            raise error from None
        except Error as error:
            if engine.failed_table and self._copy_truncated():  # then its rows have met those from before the TRUNCATE
                return True
            context.report([STREAM], error, self._attempt_began)
            self._tablesyncs.may_have_stray_slots = True  # a new primary may have slots that the old one had dropped
            self._failures += 1
            self._retry_at = time.monotonic() + backoff(self._failures)
            return False
        if engine.has_recovered:
            if self._failures:
                log.info("the stream goes on, at %s", engine.position)
            self._failures = 0
            context.errors.clear(context.writer, STREAM)
        if self._notified or self._pause_lsn < FOREVER or engine.position >= self._goal:
            self._notified = False
            self._goal = FOREVER if engine.position >= self._goal else self._goal
            engine.store()
        return moved

    def _mark_tables_ready(self) -> None:
        """Set READY on the tables whose handover position the stream has reached."""
        context = self._context
        position = self._engine.position
        due = [
            relid for relid, lsn in context.syncdone.items() if sync.becomes_ready(TableState.SYNCDONE, lsn, position)
        ]
        # Wait for a table's worker to exit, so that its slot is gone by the time the table is ready.
        if due and (due := list(set(due) - self._tablesyncs.busy)):
            self._engine.store()
            store.update_rels(context.writer.state, due, state=TableState.READY)
            Failpoint.READY_STORED.reach()
            context.reload(due)
            self._other_writers.look_soon()
            self._opening.request()
            self._post_data.request()
            if self._following:
                self._following.request()
            log.info("%s: ready", some(sorted(context.rels[relid].label for relid in due), 3))

    def _run_queued_steps(self) -> None:
        self._monitors.validate.set()
        self._post_data.request()

    def _serve_requests(self) -> bool:
        tables = len(self._context.rels)
        is_done = serve_requests(self._context, self._tablesyncs)
        # Grants wait until every table is ready, and the last one that they waited for may have been removed.
        if len(self._context.rels) < tables:
            self._post_data.request()
        return is_done

    def _copy_truncated(self) -> bool | None:
        """True if any table is to be copied again. Never False, which a RetryingTask takes for unfinished."""
        return True if copy_truncated(self._context, self._tablesyncs) else None

    def _create_post_data(self) -> None:
        try:
            create_post_data(self._context)
            context = self._context
            stages = (Stage.INDEXES, Stage.POST_DATA)
            if not self._following and not step_queue.read(context.writer.state, *stages, limit=1):
                restore.read_back(context.endpoints, context.source(), context.writer)
            with self._context.writer.atomic():
                dumper.review(self._context.writer)  # now that the tables have their grants and policies
        finally:
            if step_queue.read(self._context.writer.state, Stage.VALIDATE, Stage.CONCURRENT):
                self._monitors.validate.set()

    def _review_at_end(self) -> None:
        """Check the target once more, since a short run may end before the monitors have done so."""
        context = self._context
        with context.endpoints.target("setup") as target:
            review_state(target)
            raise_blockers(list(unlogged.faults(target, context.subscription, context.rels)), Blocked)

    def _at_end(self) -> bool:
        """Whether --endpos is reached, and no table, queued step, request or schema change is outstanding."""
        context = self._context
        return (
            self._engine.position >= self._limit
            and all(rel.state is TableState.READY for rel in context.rels.values())
            and not step_queue.outstanding(context.writer.state)
            and not requests.pending(context.writer.state)
            and not self._copy_truncated()
            and (self._following.is_done(self._limit) if self._following else self._has_opened_all_it_can())
        )

    def _has_opened_all_it_can(self) -> bool:
        self._opening.request()
        self._opening.run()
        return self._engine.position >= self._limit and (
            self._closed_tables.goal > self._limit or not self._opening.is_due
        )
