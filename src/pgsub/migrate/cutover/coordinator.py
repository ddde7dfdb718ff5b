"""Takes one database or several, and a pooler, through the steps of the package's header.

Each step ends for all databases before the next begins for any. After an error, `_fail_unless_done` decides from the
targets alone whether to undo.
"""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

from pgsub import phases, roles
from pgsub.db import Endpoints, Session
from pgsub.errors import Blocked, Error, Refused, Transient, explain
from pgsub.failpoints import Failpoint
from pgsub.findings import Finding, some, warning
from pgsub.migrate.cutover import carried_slots, runner, tidying, undoing, watchdog
from pgsub.migrate.cutover.database import DatabaseCutover, SchemaChanged
from pgsub.migrate.cutover.options import Cutover, Options
from pgsub.migrate.cutover.pause import Pause
from pgsub.migrate.cutover.switch import Switch
from pgsub.migrate.side_by_side import side_by_side
from pgsub.phases import Phase, Standing
from pgsub.schema import converge
from pgsub.source import caches, server, writers
from pgsub.source import databases as source_databases
from pgsub.state import store, subscriptions
from pgsub.subscription import waiting

log = logging.getLogger(__name__)

_ATTEMPTS = 4  # how often a cutover starts, if the source's schema keeps changing
_PREPARED_AT_ONCE = 4  # each takes several connections, and a pg_dump on both sides

Connected = tuple[Endpoints, Session, Session]  # with its source and its target


class Coordinator:
    def __init__(self, connected: Sequence[Connected], options: Options, on_result: Callable[[Cutover], None]) -> None:
        """`on_result` is called once, as soon as the targets have committed and before the tidying up."""
        self._options = options
        self._on_result = on_result
        self._pause = Pause(options.max_pause, self._interrupt)
        self._all = [DatabaseCutover(*each, options, self._pause) for each in connected]
        self._unfinished = self._all
        self._subscription = self._all[0].subscription  # for what they all have in common
        self._leaving = self._all[0].leaving
        sources = [each.source for each in self._all]
        targets = [each.target for each in self._all]
        self._switch = Switch(options, sources, targets, is_rollback=bool(self._subscription.reverses))
        self._tell_watchdog: Callable[[], None] = lambda: None
        self._result = Cutover("rehearsed" if options.rehearse else "done")
        self._step_under_way = "starting the cutover"
        self._reported = False

    @property
    def doing(self) -> str:
        waits = (each.endpoints.about(f"waiting for {each.waiting_for}") for each in self._all if each.waiting_for)
        return next(waits, self._step_under_way)

    @property
    def _only_forward(self) -> bool:
        return len(self._unfinished) < len(self._all)

    def run(self) -> Cutover:
        standings = undoing.settle_all([(each.source, each.target) for each in self._all], self._subscription.name)
        for database, standing in zip(self._all, standings, strict=True):
            database.standing = standing
        self._unfinished = [each for each in self._all if each.standing is not Standing.DONE]
        self._switch.survey(strict=bool(self._unfinished))
        if not self._unfinished:
            self._done_already()
        else:
            found = carried_slots.find([each.source for each in self._all], self._options.carry_slots)
            for database, slots in zip(self._all, found, strict=True):
                database.slots_to_carry = slots
            with ExitStack() as stack:
                for database in self._all:
                    stack.callback(database.close)
                if self._options.rehearse:
                    self._rehearse()
                else:
                    self._cut_over(stack)
        self._report()
        if self._result.outcome == "done":
            self._tidy_up()
            if self._switch.has_paused:
                raise Blocked("the cutover is done, and pools are still paused", hint="Run the same command again.")
        return self._result

    def _cut_over(self, stack: ExitStack) -> None:
        stack.callback(self._pause.stop)
        self._each(partial(DatabaseCutover.resume, only_forward=self._only_forward), _PREPARED_AT_ONCE)
        try:
            stack.enter_context(runner.ensured([(each.endpoints, each.target) for each in self._unfinished]))
            watching = watchdog.watching([each.endpoints for each in self._all], self._switch, self._options.max_pause)
            self._tell_watchdog = stack.enter_context(watching)
            self._move()
        except BaseException as error:
            self._fail_unless_done(error)

    def _report(self) -> None:
        """Let the clients move, and tell the user. The pause ends here."""
        if self._reported:
            return
        self._reported = True
        result = self._result
        is_done = result.outcome == "done"
        if is_done and self._switch.has_pooler:
            result.warnings += self._switch.finish()
        if is_done and self._pause.committing:
            result.pause_seconds = round(self._pause.seconds, 3)
        result.warnings += [each.endpoints.placed(finding) for each in self._all for finding in each.warnings]
        try:
            self._on_result(result)
        finally:
            if is_done and not self._switch.has_pooler:
                self._warn(*self._switch.finish())

    def _done_already(self) -> None:
        reverses = [store.find_reverse(each.source, each.subscription) for each in self._all]
        for reverse in (each for each in reverses if each and each.cutover):
            raise Refused(
                "this cutover is being rolled back, or has been",
                hint=f"Finish that with {reverse.command('rollback')}. To move again, drop it and start anew.",
            )
        if self._options.reverse and not all(reverses) and not self._subscription.reverses:
            raise Refused("the cutover is done already, and a reverse subscription cannot be made afterwards")
        self._result = Cutover("done", reverse_command=self._all[0].reverse.command if all(reverses) else None)
        self._note_carried_slots()
        if late := sorted(set(self._options.carry_slots) - self._result.carried_slots.keys()):
            raise Refused(f"the cutover is done already, and the slot {late[0]} cannot be carried afterwards")

    def _note_carried_slots(self) -> None:
        for database in self._all:
            self._result.carried_slots |= carried_slots.ends(database.target, self._subscription.name)

    def _each(self, step: Callable[[DatabaseCutover], object], at_once: int | None = None) -> None:
        databases = self._unfinished

        def abandon() -> None:
            self._pause.abandoned = True

        steps = [(each.endpoints, partial(step, each)) for each in databases]
        side_by_side(steps, at_once or len(steps), on_error=abandon, on_interrupt=self._hang_up)

    @contextmanager
    def _step(self, name: str, doing: str) -> Iterator[None]:
        self._step_under_way = doing
        log.info("%s", doing)
        began = time.monotonic()
        yield
        self._result.steps[name] = round(time.monotonic() - began, 3)

    def _move(self) -> None:
        """Run steps 1 to 8, and start over if a source's schema changes meanwhile."""
        for attempts_left in reversed(range(_ATTEMPTS)):
            try:
                self._prepare()
                self._in_the_pause()
                return
            except SchemaChanged as change:
                self._end_pause()
                if not attempts_left:
                    raise
                log.info("%s, so the cutover starts over", change.message)
                if not self._only_forward:
                    self._warn(*self._switch.back())
                self._each(DatabaseCutover.undo, _PREPARED_AT_ONCE)

    def _end_pause(self) -> None:
        self._pause.stop()
        for database in self._unfinished:
            if database.lease:
                database.lease.end()
            database.close_writer()

    # Before the fence

    def _prepare(self) -> None:
        with self._step("prepare", "preparing, while the application still writes"):
            self._require_every_database()
            findings = self._bring_roles(everything=True) if not self._options.rehearse else []
            self._result.warnings = converge.require_accepted(findings, self._options.accept_differences)
            self._each(DatabaseCutover.prepare, _PREPARED_AT_ONCE)
            self._each(DatabaseCutover.require_verified, 1)
            self._each(DatabaseCutover.await_target_writers)
            self._switch.survey(strict=not self._options.rehearse)  # again, since all this may have taken hours
        Failpoint.CUTOVER_PREPARED.reach()

    def _require_every_database(self) -> None:
        """No fence keeps a database from being created."""
        definition = self._subscription.definition
        if not definition.all_databases or self._only_forward:
            return
        if self._subscription.reverses:
            self._require_none_left_behind()
            return
        moving = {each.endpoints.database for each in self._all}
        if new := sorted(set(source_databases.selected(self._all[0].source, definition.exclude_databases)) - moving):
            raise Refused(
                f"the source has databases that are not subscribed yet: {some(new)}",
                hint=f"A runner adds them. Then try again, after: {self._subscription.command('wait')}",
            )

    def _require_none_left_behind(self) -> None:
        """A database that the new server has got since the cutover has no reverse subscription."""
        new, old = self._all[0].source, self._all[0].target
        recent = subscriptions.databases_since_last_change(new, self._subscription.name)
        wanted = source_databases.selected(new, self._subscription.definition.exclude_databases)
        lacking = sorted(set(recent).intersection(wanted).difference(source_databases.movable(old)))
        if lacking and not self._options.accept_differences:
            raise Refused(
                f"the new server has databases that the old one lacks, and that would stay behind: {some(lacking)}",
                hint="Move each back by itself with pgsub migrate, or pass --accept-differences to leave them.",
            )

    def _bring_roles(self, *, everything: bool) -> list[Finding]:
        """The fence does not keep roles from changing, so this runs again in the pause."""
        if not self._subscription.definition.brings_roles:
            return []
        targets = [each.target for each in self._all]
        everything &= not self._subscription.reverses
        return roles.bring(self._all[0].source, targets, self._subscription.name, everything=everything)

    def _rehearse(self) -> None:
        """Time the steps of the pause. Nothing is fenced, and the target's last transaction never commits."""
        if any(each.standing not in (Standing.OPEN, Standing.FOREIGN) for each in self._all):
            raise Refused("an earlier cutover has been interrupted", hint="Finish it, or run pgsub rollback.")
        self._prepare()
        began = time.monotonic()
        with self._step("drain", "timing the drain"):
            self._each(lambda database: waiting.catch_up(database.endpoints))
        with self._step("finish", "timing the target's last transaction"):
            self._each(DatabaseCutover.rehearse_finish)
        self._result.pause_seconds = round(time.monotonic() - began, 3)

    # The pause

    def _in_the_pause(self) -> None:
        # The last step checks this too, but by then the application would have been paused for nothing.
        self._each(DatabaseCutover.require_same_schema)
        steps: dict[Phase, Callable[[], None]] = {
            Phase.FENCED: self._fence,
            Phase.DRAINED: self._drain,
            Phase.CLOSED: self._close,
            Phase.REVERSED: self._open_reverse,
        }
        for phase in phases.pause(self._options.reverse):
            steps[phase]()
            self._pause.check()
        if self._options.carry_slots:
            with self._step("slots", "making the carried slots"):
                self._each(DatabaseCutover.carry_slots)
                self._note_carried_slots()
        with self._step("finish", f"finishing {'the old database' if self._subscription.reverses else 'the target'}"):
            self._finish()
        self._report()
        Failpoint.CUTOVER_DONE.reach()

    def _fence(self) -> None:
        self._each(DatabaseCutover.announce_fence)
        if self._only_forward:  # giving up would let nobody write
            self._pause.start_clock()
        else:
            self._pause.start_timer()
        if self._switch.has_pooler:
            with self._step("pools", "pausing the pools, which waits for their open transactions"):
                self._switch.has_paused = True
                self._tell_watchdog()
                self._switch.pause(self._pause.check)
        with self._step("fence", f"fencing {self._leaving}"):
            self._each(DatabaseCutover.raise_fence)
            Failpoint.CUTOVER_FENCED.reach()
            self._each(DatabaseCutover.await_statements)
            self._await_transactions()

    def _await_transactions(self) -> None:
        """One look at the server serves all its databases."""
        databases = {each.oid_on_source: each for each in self._unfinished}

        def waiting_for(oid: int, whom: str) -> None:
            for database in databases.values():
                database.waiting_for = whom if database is databases[oid] else ""
            self._pause.check()

        writers.await_transactions(self._unfinished[0].source, list(databases), waiting_for)
        for database in databases.values():
            database.waiting_for = ""

    def _drain(self) -> None:
        with self._step("drain", "draining the stream"):
            self._each(partial(DatabaseCutover.drain, goal=server.now(self._unfinished[0].source)))
        Failpoint.CUTOVER_DRAINED.reach()

    def _close(self) -> None:
        self._each(DatabaseCutover.close_stream)
        Failpoint.CUTOVER_CLOSED.reach()

    def _open_reverse(self) -> None:
        with self._step("reverse", "making the slot of the reverse subscription"):
            self._each(DatabaseCutover.open_reverse)
        self._result.reverse_command = self._all[0].reverse.command
        Failpoint.CUTOVER_REVERSED.reach()

    def _finish(self) -> None:
        """Steps 6 to 8: finish the targets, make the fences permanent, and commit the targets."""
        converge.require_accepted(self._bring_roles(everything=False), self._options.accept_differences)
        self._each(DatabaseCutover.finish)
        Failpoint.CUTOVER_FINISHING.reach()
        self._look_again()
        self._require_every_database()
        if self._switch.has_pooler:  # as late as can be, so that few failures need it to be switched back
            with self._step("switch", "switching the pools"):
                self._switch.has_run = True
                self._tell_watchdog()
                self._switch.forward(self._pause.check)
            Failpoint.CUTOVER_SWITCHED.reach()
            self._look_again()
        self._pause.check()
        self._pause.deciding = True
        self._each(DatabaseCutover.decide)
        Failpoint.CUTOVER_DECIDED.reach()
        if revoked := [each.oid_on_source for each in self._unfinished if each.revokes]:
            caches.refresh(self._unfinished[0].source, revoked)
            self._await_transactions()
            self._each(DatabaseCutover.look_after_decision)
        self._pause.disarm()
        first, *rest = self._unfinished
        with first.endpoints.naming_errors():
            first.commit()  # From here on, no database is undone.
        if rest:
            self._unfinished = rest
            Failpoint.CUTOVER_FIRST_DONE.reach()
            self._each(DatabaseCutover.commit)

    def _look_again(self) -> None:
        self._await_transactions()
        self._each(DatabaseCutover.look_again)

    # When it fails

    def _hang_up(self) -> None:
        self._pause.abandoned = True
        for database in self._all:
            database.interrupt()

    def _interrupt(self) -> None:
        """The timer's thread calls this when --max-pause is over."""
        self._hang_up()
        for database in self._all:
            database.release_slots()

    def _fail_unless_done(self, cause: BaseException) -> None:
        """Undo the cutover and raise, unless the targets have committed after all.

        If a COMMIT got no answer, only the target knows what became of it.
        """
        pause = self._pause
        if self._reported:
            if isinstance(cause, KeyboardInterrupt):
                self._warn(*self._switch.finish() if self._switch.has_pooler else ())
                return
            raise cause  # the cutover is done, and `on_result` has failed
        why = self._gave_up().message if pause.given_up else _reason(cause)
        self._end_pause()
        may_be_done = pause.committing
        pause.committing = False  # so that no pause is reported, whose end is not known
        # The pools come first, since clients are waiting.
        pool_problems = [] if pause.deciding or self._only_forward else self._switch.back()
        self._warn(*pool_problems)
        try:
            done = self._undo()
        except Error as error:
            if pause.deciding or self._only_forward:
                state = "may be done" if may_be_done else "is not done"
                message = f"the cutover {state}, and {self._leaving} may still be fenced: {error.message}"
                raise Transient(message, why, "Run the same command again, once both servers can be reached.") from None
            raise Transient(
                f"the cutover is not done: {why}",
                f"Within --max-pause {self._leaving} takes writes again. The rest could not be undone: {error.message}",
                f"Run the same command again, or {self._subscription.command('rollback')}.",
            ) from None
        if done == len(self._all):
            return
        if done:
            message = f"{done} of {len(self._all)} databases have taken over, and all of them stay fenced"
            raise Transient(message, why, "Run the same command again to finish the others.") from None
        later_problems = self._switch.back()  # This does nothing if the pools were switched back above.
        self._warn(*later_problems)
        pool_problems += later_problems
        failure = self._gave_up() if pause.given_up else cause
        if pool_problems:
            raise Refused(f"the cutover is not done: {why}", "\n".join(map(str, pool_problems))) from None
        raise failure from None

    def _gave_up(self) -> Transient:
        return Transient(
            f"gave up after a pause of {self._options.max_pause:g} s, while {self.doing}",
            "The fence has been lifted, and the stream goes on.",
            "Try again, or allow more with --max-pause.",
        )

    def _undo(self) -> int:
        """Undo the cutover, unless any database turns out to be done. Returns how many are.

        This uses new connections, since any of the old ones may be lost, or in the middle of a statement.
        """
        backends = [pid for database in self._all for pid in database.backends]
        for database in self._all:
            database.close()
            database.source.close()
            database.target.close()
        with undoing.claimed([each.endpoints for each in self._all], ending=backends) as claim:
            return claim.undo()

    # Once it is done

    def _tidy_up(self) -> None:
        for step in (tidying.end_stream, tidying.analyze, tidying.validate, tidying.activate_next_attempt):
            for database in self._all:
                try:
                    self._warn(*map(database.endpoints.placed, step(database.endpoints, database.subscription)))
                except Error as error:
                    self._warn(database.endpoints.placed(warning(error.message, tidying.AGAIN)))

    def _warn(self, *findings: Finding) -> None:
        self._result.warnings += findings
        for finding in findings:
            log.warning("%s", finding)


def _reason(cause: BaseException) -> str:
    return explain(cause).message if isinstance(cause, Exception) else "it was interrupted"
