"""The databases that move together, and the steps that look at their servers once for all of them.

The command and a recovery share these, so both end a decided cutover in the same way.
"""

from collections.abc import Callable, Sequence
from functools import partial

from pgsub.core.failpoints import Failpoint
from pgsub.core.findings import Finding
from pgsub.move.cutover.database import DatabaseCutover
from pgsub.move.cutover.fences import Sessions
from pgsub.move.cutover.pause import Pause
from pgsub.move.side_by_side import side_by_side
from pgsub.move.unstreamed import warming
from pgsub.pg.sessions import time_limit
from pgsub.source import writers

_COMMIT_SECONDS = 5.0  # After so long, the target is asked on a new connection what has become of `done`.

Step = Callable[[DatabaseCutover], object]


class Group:
    def __init__(self, databases: Sequence[DatabaseCutover], pause: Pause) -> None:
        self._all = databases
        self._pause = pause
        self._sessions = Sessions()

    @property
    def warnings(self) -> list[Finding]:
        own = [each.endpoints.placed(finding) for each in self._all for finding in each.warnings]
        return [*own, *self._sessions.warnings]

    def each(self, step: Step, at_once: int | None = None) -> None:
        """The step ends for all databases before this returns."""
        self._side_by_side(self._all, step, at_once or len(self._all))

    def _side_by_side(self, databases: Sequence[DatabaseCutover], step: Step, at_once: int) -> None:
        def abandon() -> None:
            self._pause.abandoned = True

        steps = [(each.endpoints, partial(step, each)) for each in databases]
        side_by_side(steps, at_once, on_error=abandon, on_interrupt=self.hang_up)

    def hang_up(self) -> None:
        self._pause.abandoned = True
        for database in self._all:
            database.hang_up()

    def warm_targets(self) -> None:
        warming.warm([(each.source, each.target, each.subscription) for each in self._all])

    def await_transactions(self) -> None:
        """Wait for every transaction of the sources that has written anything."""
        databases = {each.oid_on_source: each for each in self._all}

        def waiting_for(oid: int, whom: str) -> None:
            for database in databases.values():
                database.waiting_for = whom if database is databases[oid] else ""
            self._pause.check()

        writers.await_transactions(self._all[0].source, list(databases), waiting_for)
        for database in databases.values():
            database.waiting_for = ""

    def hand_over(self) -> None:
        """What follows the decision: close the sources for good, look at them a last time, and commit the targets."""
        first, *rest = self._all
        if closed := [each.oid_on_source for each in self._all if each.source_fence.closes]:
            self._sessions.end_on_sources(first.source, closed)
            self.await_transactions()
            self.each(DatabaseCutover.look_after_decision)
        with first.endpoints.naming_errors(), time_limit(_COMMIT_SECONDS, self.hang_up):
            first.commit()  # From here on, no database is undone.
        if rest:
            Failpoint.CUTOVER_FIRST_DONE.reach()
        with time_limit(_COMMIT_SECONDS, self.hang_up):
            self._side_by_side(rest, DatabaseCutover.commit, len(rest))
            reopened = [each.oid_on_target for each in self._all if each.target_fence.lifting.resets_read_only]
            self._sessions.end_on_targets(first.target, reopened)

    def end_stragglers(self) -> None:
        with time_limit(_COMMIT_SECONDS, self.hang_up):
            self._sessions.end_stragglers()
