"""Takes one database or several, and a pooler, through the steps of the package's header.

Each step ends for all databases before the next begins for any. After an error, the databases alone say whether the
cutover is finished or undone: see recovery.py.
"""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from datetime import UTC, datetime
from functools import cache, partial

from pgsub.core import phases
from pgsub.core.codes import Code
from pgsub.core.errors import Blocked, Error, Refused, Transient, explain
from pgsub.core.failpoints import Failpoint
from pgsub.core.findings import Finding, blocker, require_accepted, some, warning
from pgsub.core.phases import Phase, Standing
from pgsub.move import readiness
from pgsub.move.cutover import carried_slots, recovery, runner, switch_command, tidying, undoing
from pgsub.move.cutover.database import DatabaseCutover, SchemaChanged
from pgsub.move.cutover.group import Group
from pgsub.move.cutover.options import Cutover, CutoverOptions, Database
from pgsub.move.cutover.pause import Pause
from pgsub.move.cutover.switch import Switch
from pgsub.move.cutover.watchdog import Watchdog
from pgsub.pg.sessions import Endpoints, Session
from pgsub.schema import roles
from pgsub.source import databases as source_databases
from pgsub.source import server
from pgsub.state import pauses, store, subscriptions
from pgsub.state.pauses import SwitchedBy
from pgsub.subscription import waiting

log = logging.getLogger(__name__)

_ATTEMPTS = 4  # how often a cutover starts, if the source's schema keeps changing
_PREPARED_AT_ONCE = 4  # each takes several connections, and a pg_dump on both sides
_INSIST_SECONDS = 40.0  # for so long the command waits for a server after the decision. Then its watchdog goes on.

Connected = tuple[Endpoints, Session, Session]  # with its source and its target


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds")


def _described(sessions: Sequence[Session]) -> Database:
    info = sessions[0].conn.info
    version = info.parameter_status("server_version") or ""
    return Database(
        info.host, info.port, info.dbname * (len(sessions) == 1), version, server.identity(sessions[0]).system
    )


class Coordinator:
    def __init__(
        self, connected: Sequence[Connected], options: CutoverOptions, on_result: Callable[[Cutover], None]
    ) -> None:
        """`on_result` is called once, as soon as the clients can write again and before the tidying up."""
        self._options = options
        self._on_result = on_result
        self._pause = Pause(options.max_pause, self._interrupt)
        self._all = [DatabaseCutover(*each, options, self._pause) for each in connected]
        self._group = Group(self._all, self._pause)
        self._databases = [each.endpoints for each in self._all]
        self._pairs = [(each.source, each.target) for each in self._all]
        self._subscription = self._all[0].subscription  # for what they all have in common
        self._leaving = self._all[0].leaving
        if options.pgbouncers and self._subscription.definition.tenants:
            raise Refused(
                "--pgbouncer would pause and switch the clients of every tenant",
                hint="Route this tenant to its new database with --switch-command alone.",
            )
        sources, targets = zip(*self._pairs, strict=True)
        self._switch = Switch.between(options, sources, targets, is_rollback=bool(self._subscription.reverses))
        self._watchdog: Watchdog
        self._result = Cutover("rehearsed" if options.rehearse else "done", started_at=_now())
        self._result.source, self._result.target = _described(sources), _described(targets)
        self._limited_by = "--max-pause"
        self._step_under_way = "starting the cutover"
        self._switch_problems: list[Finding] = []
        self._judged: readiness.Move | None = None
        self._roles_seen = ""

    @property
    def _waiting_for(self) -> str:
        waits = (each.endpoints.about(f"waiting for {each.waiting_for}") for each in self._all if each.waiting_for)
        return next(waits, self._step_under_way)

    @property
    def doing(self) -> str:
        paused = f", with writes paused for {self._pause.seconds:.0f} s" if self._pause.is_running else ""
        return self._waiting_for + paused

    def run(self) -> Cutover:
        with ExitStack() as stack:
            stack.enter_context(self._switch)
            for database in self._all:
                stack.callback(database.close)
            if self._settle_earlier():
                self._done_already()
            else:
                self._begin()
                if self._options.rehearse:
                    self._rehearse()
                else:
                    self._cut_over(stack)
            try:
                self._report()
            finally:
                if self._result.outcome == "done":
                    self._tidy_up()
        if self._switch_problems:
            message = "the cutover is done, and not all clients have been moved"
            raise Blocked(
                message, self._switch_problems[0].message, "Run the same command again, or move them yourself."
            )
        return self._result

    def _settle_earlier(self) -> bool:
        """Finish or undo what an interrupted command has left. Returns whether the cutover is done."""
        self._switch.recall(pauses.read(each.target.state) for each in self._all)
        self._switch.survey(strict=False)
        found = {each.subscription.cutover for each in self._all}
        if found == {Phase.DONE} or (
            found == {None} and not (self._switch.state.has_paused or self._switch.state.has_run)
        ):
            return Phase.DONE in found
        if not self._options.rehearse:
            go_back = self._go_back if self._switch.has_pooler else None
            settled = recovery.settle(self._databases, self._options.max_pause, go_back)
            self._warn(*settled.warnings)
            return settled.is_done
        if not found <= {None, Phase.PREPARED}:
            raise Refused("an earlier cutover has been interrupted", hint="Finish it, or run pgsub rollback.")
        return False

    def _begin(self) -> None:
        for database in self._all:
            undoing.claim(database.target)
        found = set(undoing.standings(self._pairs))
        if not found <= {Standing.OPEN, Standing.FOREIGN}:
            raise Transient("another cutover has come in between", hint="Run the same command again.")
        if Standing.FOREIGN in found and not self._options.rehearse:
            raise Refused(
                "the source still has the fence of an earlier move of this name",
                hint=f"Lift it, with the --target of that move: {self._subscription.command('drop --lift-fence')}",
            )
        self._require_same_switch()
        switch_command.require_runnable(self._options.switch_command or "")
        self._switch.survey(strict=True)
        slots = carried_slots.find([each.source for each in self._all], self._options.carry_slots)
        for database, own in zip(self._all, slots, strict=True):
            database.slots_to_carry = own

    def _require_same_switch(self) -> None:
        """A cutover that moves no clients would leave them paused, or on the database that it fences."""
        undone = pauses.read(self._all[0].target.state)
        if undone and not undone.ended and not self._switch.means:
            raise Refused(
                "an earlier cutover may have left PgBouncer's pools paused",
                hint="Give this one the same --pgbouncer and --switch-command. "
                "If you have seen to the pools yourself: --switch-command true",
            )
        forward = self._all[0].source.state.named(self._subscription.move)
        record = pauses.read(forward) if self._subscription.reverses else None
        if not record or not record.switched_by or self._switch.means:
            return
        if record.switched_by == SwitchedBy.PGBOUNCER:
            raise Refused(
                "the cutover has switched PgBouncer, and this rollback would leave its clients on the fenced database",
                hint="Give it the same --pgbouncer and --switch-command. To move them yourself: --switch-command true",
            )
        self._warn(
            warning(
                Code.POOLER,
                "the cutover has run a --switch-command, and this rollback has none",
                "Move the clients back.",
            )
        )

    def _cut_over(self, stack: ExitStack) -> None:
        stack.callback(self._pause.stop_timer)
        watchdog = Watchdog(self._databases, self._subscription.source_fence, self._switch, self._pause)
        self._watchdog = stack.enter_context(closing(watchdog))
        self._switch.on_change = self._watchdog.tell
        try:
            stack.enter_context(runner.ensured([(each.endpoints, each.target) for each in self._all]))
            self._move()
        except BaseException as error:
            self._recover(error)
        self._watchdog.hold_back()
        self._let_clients_go()
        self._result.pause_seconds = round(self._pause.seconds, 3)
        self._watchdog.act_at(None)
        stack.callback(self._watchdog.dismiss)  # until then, it would tidy up after a kill

    def _let_clients_go(self) -> None:
        self._switch_problems = self._switch.finish()
        self._pause.end()

    def _report(self) -> None:
        result = self._result
        result.finished_at = _now()
        if result.outcome == "done":
            result.deletions = self._all[0].deletions
        result.warnings = list(dict.fromkeys([*result.warnings, *self._switch_problems, *self._group.warnings]))
        self._on_result(result)

    def _done_already(self) -> None:
        reverses = [store.find_reverse(each.source, each.subscription) for each in self._all]
        for reverse in (each for each in reverses if each and each.cutover):
            raise Refused(
                "this cutover is being rolled back, or has been",
                hint=f"Finish that with {reverse.command('rollback')}. To move again, drop it and start anew.",
            )
        were_waiting = self._switch.state.has_paused and not self._options.rehearse
        if not self._options.rehearse:
            self._let_clients_go()
        if self._options.reverse and not all(reverses) and not self._subscription.reverses:
            raise Refused("the cutover is done already, and a reverse subscription cannot be made afterwards")
        self._result.outcome = "done"
        if record := pauses.read(self._all[0].target.state):
            self._all[0].deletions = record.remainder.get("deletions", [])
        self._result.reverse_command = self._all[0].reverse.command if all(reverses) else None
        if (seconds := recovery.pause_seconds(self._databases, ends_now=were_waiting)) is not None:
            self._result.pause_seconds = round(seconds, 3)
        self._note_carried_slots()
        if late := sorted(set(self._options.carry_slots) - self._result.carried_slots.keys()):
            raise Refused(f"the cutover is done already, and the slot {late[0]} cannot be carried afterwards")

    def _note_carried_slots(self) -> None:
        for database in self._all:
            self._result.carried_slots |= carried_slots.ends(database.target)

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
                if not attempts_left or self._pause.is_over:
                    raise
                log.info("%s, so the cutover starts over", change.message)
                for database in self._all:
                    database.close_writer()
                undoing.undo(self._pairs, self._go_back)
                self._pause.stop_timer()
                self._pause.end()
                self._watchdog.act_at(None)

    def _go_back(self) -> bool:
        self._switch_problems = self._switch.back()
        self._warn(*self._switch_problems)
        return not self._switch.state.has_run

    # Before the fence

    def _prepare(self) -> None:
        with self._step("prepare", "preparing, while the application still writes"):
            self._require_every_database()
            self._result.warnings += require_accepted(self._of_the_server(), self._options.accepted)
            self._group.each(DatabaseCutover.prepare, _PREPARED_AT_ONCE)
            self._group.each(DatabaseCutover.require_verified, 1)
            if not self._options.rehearse:
                self._group.warm_targets()
            self._group.each(DatabaseCutover.await_target_writers)
            self._result.warnings += self._switch.survey(strict=True)  # again, since all this may have taken hours
        Failpoint.CUTOVER_PREPARED.reach()

    def _require_every_database(self) -> None:
        """No fence keeps a database from being created."""
        definition = self._subscription.definition
        if not definition.all_databases:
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
        recent = subscriptions.databases_since_last_change(new.state)
        wanted = source_databases.selected(new, self._subscription.definition.exclude_databases)
        lacking = sorted(set(recent).intersection(wanted).difference(source_databases.movable(old)))
        if lacking:
            message = (
                f"the new server has databases that the old one lacks, and that would stay behind: {some(lacking)}"
            )
            left = blocker(Code.DATABASE_LEFT_OUT, message, "Move each back by itself with pgsub migrate.")
            self._result.warnings += require_accepted([left], self._options.accepted)

    def _of_the_server(self) -> list[Finding]:
        """The way back is not held up by what the move has left."""
        first = self._all[0]
        targets = [each.target for each in self._all]
        self._roles_seen = roles.digest(first.source)
        if self._subscription.reverses:
            return [] if self._options.rehearse else self._follow_roles()
        names = {each.source.conn.info.dbname: each.target.conn.info.dbname for each in self._all}
        tables = first.tables_if_partial() if len(self._all) == 1 else None
        self._judged = readiness.Move(
            first.endpoints, self._subscription.definition, first.source, targets, names, tables
        )
        return readiness.of_server(self._judged, rehearse=self._options.rehearse)

    def _follow_roles(self) -> list[Finding]:
        if not self._subscription.definition.brings_roles:
            return []
        return roles.bring(self._all[0].source, [each.target for each in self._all])

    def _require_same_roles(self) -> None:
        """No fence keeps roles from changing."""
        if roles.digest(self._all[0].source) != self._roles_seen:
            findings = [*self._follow_roles(), *(readiness.of_roles(self._judged) if self._judged else ())]
            self._result.warnings += require_accepted(findings, self._options.accepted)

    def _rehearse(self) -> None:
        """Time the steps of the pause. Nothing is fenced, and the target's last transaction never commits."""
        self._prepare()
        self._limit_pause()
        began = time.monotonic()
        with self._step("drain", "timing the drain"):
            self._group.each(lambda database: waiting.catch_up(database.endpoints))
        with self._step("finish", "timing the target's last transaction"):
            self._group.each(DatabaseCutover.rehearse_finish)
        self._result.pause_seconds = round(time.monotonic() - began, 3)
        if self._result.pause_seconds > self._pause.limit:
            message = f"the pause would last longer than the {self._pause.limit:g} s that {self._limited_by} allows"
            self._result.warnings.append(warning(Code.SLOW, message))

    # The pause

    def _in_the_pause(self) -> None:
        self._limit_pause()
        self._watchdog.arm()
        self._switch.connect(to_pause=True)
        # The last step checks this too, but by then the application would have been paused for nothing.
        self._group.each(DatabaseCutover.require_same_schema)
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
                self._group.each(DatabaseCutover.carry_slots)
                self._note_carried_slots()
        with self._step("finish", f"finishing {'the old database' if self._subscription.reverses else 'the target'}"):
            self._finish()

    def _limit_pause(self) -> None:
        """Give up in time for the pooler's clients to get no error."""
        if timeout := self._switch.timeout:
            seconds, setting = timeout
            if (limit := seconds - min(seconds / 4, 5)) < self._pause.limit:
                log.info("PgBouncer's %s is %g s, so the pause may last only %g s", setting, seconds, limit)
                self._pause.limit = limit
                self._limited_by = f"PgBouncer's {setting}"

    def _fence(self) -> None:
        self._step_under_way = "fencing the target"
        self._pause.start_timer()
        self._watchdog.act_at(self._pause.overdue_at)
        self._group.each(
            partial(DatabaseCutover.announce_fence, switched_by=self._switch.means, pools=self._switch.pool_names)
        )
        self._pause.check()
        self._pause.begin()
        self._result.paused_at = _now()
        if self._switch.has_pooler:
            with self._step("pools", "pausing the pools, which waits for their open transactions"):
                self._switch.pause(self._pause.check)
        with self._step("fence", f"fencing {self._leaving}"):
            self._group.each(lambda database: database.source_fence.lease())
            Failpoint.CUTOVER_FENCED.reach()
            self._group.each(DatabaseCutover.await_statements)
            self._group.await_transactions()

    def _drain(self) -> None:
        with self._step("drain", "draining the stream"):
            goal = server.now(self._all[0].source)
            self._group.each(partial(DatabaseCutover.drain, goal=goal))
            self._result.source_lsn = str(goal)
            self._result.target_lsn = str(server.position(self._all[0].target))
        Failpoint.CUTOVER_DRAINED.reach()

    def _close(self) -> None:
        self._group.each(DatabaseCutover.close_stream)
        Failpoint.CUTOVER_CLOSED.reach()

    def _open_reverse(self) -> None:
        with self._step("reverse", "making the slot of the reverse subscription"):
            self._group.each(DatabaseCutover.open_reverse)
        self._result.reverse_command = self._all[0].reverse.command
        Failpoint.CUTOVER_REVERSED.reach()

    def _finish(self) -> None:
        """Steps 6 to 8: finish the targets, make the fences permanent, and commit the targets."""
        self._require_same_roles()
        self._group.each(DatabaseCutover.finish)
        Failpoint.CUTOVER_FINISHING.reach()
        self._look_again()
        self._require_every_database()
        if self._switch.has_pooler:  # as late as can be, so that few failures need it to be switched back
            with self._step("switch", "switching the pools"):
                self._result.warnings += self._switch.forward(self._pause.check)
            Failpoint.CUTOVER_SWITCHED.reach()
            self._look_again()
        self._pause.check()
        self._pause.deciding = True
        self._watchdog.tell()
        self._group.each(lambda database: database.source_fence.decide())
        Failpoint.CUTOVER_DECIDED.reach()
        self._group.hand_over()
        self._pause.stop_timer()

    def _look_again(self) -> None:
        self._group.await_transactions()
        self._group.each(DatabaseCutover.look_again)

    # When it fails

    def _interrupt(self) -> None:
        """The timer's thread calls this when --max-pause is over."""
        self._group.hang_up()
        for database in self._all:
            database.release_slots()

    def _recover(self, cause: BaseException) -> None:
        """Finish the cutover if it is decided. Otherwise undo it, and raise."""
        pause = self._pause
        failure = self._gave_up() if pause.is_over else cause
        why = explain(failure).message if isinstance(failure, Exception) else "it was interrupted"
        pause.stop_timer()
        self._watchdog.hold_back()
        backends = [pid for database in self._all for pid in database.backends]
        self._disconnect()
        go_back = cache(self._go_back)
        # The clients come first, since they are waiting, and the target may be what has stalled.
        lines = [(each.endpoints, each.source_fence.line) for each in self._all]
        has_pooler = self._switch.has_pooler
        if pause.is_running and undoing.sources_are_open(
            lines, self._subscription.source_fence, pause.ends_at, may_be_decided=pause.deciding, insists=has_pooler
        ):
            go_back()
            pause.end()
        forward = not isinstance(cause, SchemaChanged)
        settle = partial(
            recovery.settle, self._databases, pause.limit, go_back if has_pooler else None, forward=forward
        )
        settled = self._insist(partial(settle, ending=backends), why)
        self._warn(*settled.warnings)
        if settled.is_done:
            return
        self._watchdog.dismiss()
        if self._switch_problems:
            raise Refused(f"the cutover is not done: {why}", "\n".join(map(str, self._switch_problems))) from None
        if not isinstance(failure, Exception):
            log.warning(recovery.UNDONE_AFTER_INTERRUPT)
        raise failure from None

    def _insist(self, settle: Callable[[], recovery.Settled], why: str) -> recovery.Settled:
        """Try again while a decision may have left the application without a database."""
        deadline = time.monotonic() + _INSIST_SECONDS
        while True:
            try:
                return settle()
            except Error as error:
                paused = f"writes have been paused for {self._pause.seconds:.0f} s"
                if not self._pause.deciding:
                    self._watchdog.dismiss()
                    raise Transient(
                        f"the cutover is not done: {why}",
                        f"Within --max-pause {self._leaving} takes writes again. "
                        f"The rest could not be undone: {error.message}",
                        f"Run the same command again, or {self._subscription.command('rollback')}.",
                    ) from None
                if time.monotonic() > deadline or not isinstance(error, Transient):
                    raise type(error)(
                        f"the cutover may be decided, and {paused}: {error.message}",
                        "Its watchdog, or a runner, ends the pause once both servers answer.",
                        "To learn the outcome, run the same command again.",
                    ) from None
                log.warning("%s, and the cutover tries again: %s", paused, error.message)
            self._watchdog.hold_back()
            time.sleep(1)

    def _gave_up(self) -> Transient:
        return Transient(
            f"gave up after a pause of {self._pause.limit:g} s, while {self._waiting_for}",
            "The fence has been lifted, and the subscription is as it was.",
            f"Try again, or allow more with {self._limited_by}.",
        )

    def _disconnect(self) -> None:
        """This also gives up the cutover's locks."""
        for database in self._all:
            database.close_writer()
            database.source.close()
            database.target.close()

    # Once it is done

    def _tidy_up(self) -> None:
        Failpoint.CUTOVER_DONE.reach()
        self._step_under_way = "tidying up after the cutover"
        self._group.end_stragglers()
        self._disconnect()
        if self._switch.state.has_succeeded:
            recovery.note_switched(self._databases)
        for finding in tidying.tidy_up(self._databases):
            self._warn(finding)

    def _warn(self, *findings: Finding) -> None:
        self._result.warnings += findings
        for finding in findings:
            log.warning("%s", finding)
