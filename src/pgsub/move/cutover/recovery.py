"""Ends a cutover that its own process could not: finishes one that is decided, and undoes any other.

The command runs this after an error, and so does whoever outlives it: its watchdog, a runner, or the next command. All
that finishing needs is stored before the pause, and the cutover's lock lets one process act at a time.
"""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial

from pgsub.core.errors import Error
from pgsub.core.findings import Finding
from pgsub.core.phases import Phase, Standing
from pgsub.move.cutover import tidying, undoing
from pgsub.move.cutover.database import DatabaseCutover
from pgsub.move.cutover.group import Group
from pgsub.move.cutover.options import CutoverOptions
from pgsub.move.cutover.pause import Pause
from pgsub.move.cutover.undoing import RECOVERY, Pair
from pgsub.pg.sessions import Endpoints, Session, time_limit
from pgsub.source import read_only
from pgsub.state import pauses, subscriptions
from pgsub.state.pauses import SwitchedBy

log = logging.getLogger(__name__)

UNDONE_AFTER_INTERRUPT = "the cutover has been interrupted, and is undone: the application stays where it was"
_LEAST_SECONDS = 20.0  # An attempt may take as long as --max-pause, and at least this.


@dataclass(frozen=True)
class Settled:
    is_done: bool  # Otherwise it is undone.
    warnings: list[Finding] = field(default_factory=list)


class _CannotFinish(Exception):
    pass


def settle(
    databases: Sequence[Endpoints],
    max_pause: float,
    go_back: Callable[[], bool] | None = None,
    *,
    forward: bool = True,
    ending: Sequence[int] = (),
) -> Settled:
    """Leave all databases done, or all undone. Raises if a server cannot be reached.

    `go_back` is as for `undoing.undo`, from a caller that can reach the pooler. Without `forward`, a decided cutover is
    undone too, unless a database has taken over. `ending` are this process's earlier backends, which hold the locks.
    """
    seconds = max(max_pause, _LEAST_SECONDS)
    try:
        return _Attempt(databases, seconds).run(go_back, forward, ending)
    except _CannotFinish as failure:
        log.warning("the cutover cannot be finished, so it is undone unless a database has taken over: %s", failure)
        return _Attempt(databases, seconds).run(go_back, False, ())


class _Attempt:
    """It uses new connections, since any of the caller's may be lost, or in the middle of a statement."""

    def __init__(self, databases: Sequence[Endpoints], seconds: float) -> None:
        self._databases = databases
        self._name = databases[0].name
        self._seconds = seconds
        self._stack = ExitStack()
        self._open: list[Session | DatabaseCutover] = []

    def _connect(self, connect: Callable[[str], Session]) -> Session:
        self._open.append(session := self._stack.enter_context(connect(RECOVERY)))
        return session

    def _hang_up(self) -> None:
        for each in list(self._open):
            each.hang_up()

    def run(self, go_back: Callable[[], bool] | None, forward: bool, ending: Sequence[int]) -> Settled:
        name = self._name
        with self._stack, time_limit(self._seconds, self._hang_up):
            targets = [self._connect(each.target) for each in self._databases]
            undoing.end_backends(targets[0], ending)
            for target in targets:
                undoing.claim(target, unless_done=True)
                undoing.end_backends(target, pauses.backends(target.state))
            # The targets are asked first: the user must learn that it is done, even if the source is gone.
            done = [target for target in targets if subscriptions.settled_phase(target.state) is Phase.DONE]
            _end_read_only_sessions(done, name)
            if done == targets:
                return Settled(is_done=True)
            for target in targets:
                pauses.take_charge(target.state, [target.backend], self._seconds)
            pairs = list(zip((self._connect(each.source) for each in self._databases), targets, strict=True))
            found = undoing.standings(pairs)
            records = [pauses.read(target.state) for target in targets]
            unfinished = [pair for pair, each in zip(pairs, found, strict=True) if each is not Standing.DONE]
            if Standing.DONE in found:
                return Settled(is_done=True, warnings=self._finish(unfinished))
            # An earlier format kept no record, and its fence may have become permanent before the stream was drained.
            if forward and set(found) == {Standing.DECIDED} and all(records):
                try:
                    return Settled(is_done=True, warnings=self._finish(unfinished))
                except Error as error:
                    raise _CannotFinish(error.message) from None
            has_pooler = any(each and each.switched_by == SwitchedBy.PGBOUNCER for each in records)
            undoing.undo(pairs, go_back or (lambda: not has_pooler))
            return Settled(is_done=False)

    def _finish(self, pairs: Sequence[Pair]) -> list[Finding]:
        """Repeat the target's last transaction, which has been lost, and commit it."""
        log.info("the cutover is decided, so it is finished now")
        is_bound = len(pairs) < len(self._databases)
        pause = Pause(self._seconds)
        databases = [
            DatabaseCutover(target.endpoints, source, target, CutoverOptions(), pause) for source, target in pairs
        ]
        for database in databases:
            self._open.append(self._stack.enter_context(closing(database)))
        group = Group(databases, pause)
        group.each(partial(DatabaseCutover.resume, is_bound=is_bound))
        group.hand_over()
        group.end_stragglers()
        return group.warnings


def _end_read_only_sessions(targets: Sequence[Session], name: str) -> None:
    """The process that has committed `done` may have died before it could end them."""
    for target in targets:
        record = pauses.read(target.state)
        if record and record.ended and record.remainder["resets_read_only"]:
            read_only.EarlierSessions(target, before=record.ended).end_stragglers()


@contextmanager
def _targets(databases: Sequence[Endpoints]) -> Iterator[list[Session]]:
    with ExitStack() as stack:
        yield [stack.enter_context(each.target(RECOVERY)) for each in databases]


def pause_seconds(databases: Sequence[Endpoints], *, ends_now: bool) -> float | None:
    """How long the clients of a finished cutover have waited. With `ends_now`, they have only just been let go."""
    name = databases[0].name
    with _targets(databases) as targets:
        for target in targets if ends_now else ():
            target.run(pauses.ending(name))
        return max((record.seconds for target in targets if (record := pauses.read(target.state))), default=None)


def note_switched(databases: Sequence[Endpoints]) -> None:
    """Until this is noted, `status` reports that the clients may be waiting."""
    with suppress(Error), _targets(databases) as targets:
        for target in targets:
            pauses.note_switched(target.state)


def take_over(databases: Sequence[Endpoints]) -> None:
    """For a runner that has found a cutover abandoned. It cannot reach a pooler, which it leaves to the watchdog."""
    with _targets(databases) as targets:
        records = [pauses.read(target.state) for target in targets if pauses.is_abandoned(target.state)]
    if not (record := next(filter(None, records), None)):
        return
    log.warning("a cutover has been abandoned in its pause, so the runner takes it over")
    settled = settle(databases, record.max_seconds)
    log.warning("the cutover is %s", "done: the target takes the writes" if settled.is_done else "undone")
    if record.switched_by:
        log.warning("a runner moves no clients. Unless the cutover's watchdog does, run the interrupted command again")
    for finding in [*settled.warnings, *tidying.tidy_up(databases)] if settled.is_done else ():
        log.warning("%s", finding)
