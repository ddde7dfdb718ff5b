"""One database's two fences in a cutover. source/fence.py has the mechanism, and fencing.py what stands in its way.

The source's fence is a lease until the decision. The target's is permanent from the start of the pause, and the commit
of `done` lifts it. So no client can write to the target early, however it has got there.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial

from psycopg import sql

from pgsub.core.codes import Code
from pgsub.core.errors import Error, Refused, Transient
from pgsub.core.findings import Finding, some, warning
from pgsub.model.objects import SourceTable
from pgsub.pg.sessions import Endpoints, Reconnecting, Session
from pgsub.source import caches, fence, fence_triggers, read_only, revoked, row_fences
from pgsub.source.fence_triggers import Cover
from pgsub.state.store import Subscription
from pgsub.subscription import dropping, publishing

_MARGIN_SECONDS = 0.05  # the decision must precede the deadline by this much
_HOLDERS = "SELECT pid FROM pg_locks WHERE relation = $1::oid AND granted AND mode !~ '^(Access|Row)Share'"

HasWaitedTooLong = Callable[[float], bool]  # given the seconds for which one table's lock has been waited for


def _split(covers: Sequence[Cover]) -> tuple[list[Cover], list[Cover]]:
    """Those of some rows, and those of whole tables."""
    return [each for each in covers if each.table.row_filter], [each for each in covers if not each.table.row_filter]


def _cover(session: Session, name: str, covers: Sequence[Cover], has_waited_too_long: HasWaitedTooLong) -> None:
    """Give the tables their triggers. A lowered fence also loses those of tables that are no longer selected."""

    def patiently(table: SourceTable, action: Callable[[], None]) -> None:
        began = time.monotonic()

        def give_up_if_over() -> None:
            if has_waited_too_long(time.monotonic() - began):
                pids = some([str(pid or "none (prepared)") for pid in session.column(_HOLDERS, table.relid)], 3)
                raise Transient(
                    f"cannot prepare the fence on {table.label}: an open transaction on the {session.side} keeps "
                    f"its lock (pid {pids})",
                    "Nothing has been fenced.",
                    "Try again once it has ended, or allow more with --max-pause.",
                )

        publishing.until_lock_is_free(table, action, give_up_if_over)

    of_rows, covers = _split(covers)
    row_fences.enlist(session, name, of_rows)
    for each in row_fences.lacking(session, of_rows):
        patiently(each.table, partial(row_fences.cover, session, each))
    covered = fence_triggers.covered(session, name)
    is_up = fence.is_permanent(session, name)
    if not is_up and (stale := covered.keys() - {each.table.relid for each in covers}):
        for table in (table for table in fence_triggers.tables(session, name) if table.relid in stale):
            patiently(table, partial(fence_triggers.uncover, session, name, table))
    for each in covers:
        by_row = covered.get(each.table.relid)
        if by_row is None or (by_row != each.by_row and not is_up):
            patiently(each.table, partial(fence_triggers.cover, session, name, each))


class SourceFence:
    def __init__(self, endpoints: Endpoints, source: Session, subscription: Subscription) -> None:
        self._source = source
        self._subscription = subscription
        self._name = subscription.source_fence
        # A connection that does nothing else, and is opened early: a fenced application may take all the free ones.
        self.line = Reconnecting(lambda: endpoints.source("cutover"))
        self.closes = False  # whether the decision makes the whole database read-only
        self._version = ""
        self._of_rows: list[Cover] = []
        self._closing: sql.Composable = sql.SQL("")
        self._deadline = 0
        self._is_waiting = False  # for an answer on that connection

    def look(self, whole: bool) -> None:
        self.closes = whole and read_only.can_set(self._source)

    def install(self, covers: Sequence[Cover], whole: bool, database: int, patience: HasWaitedTooLong) -> bool:
        """Install the fence, which lets writes pass so far. Returns False if a trigger has been taken off meanwhile."""
        source = self._source
        name = self._name
        self.line()
        if fence.is_anothers(source, name):
            dropping.remove_fence(source, name)
        fence.install(source, name, self._subscription.id, whole=whole, is_old=not self._subscription.reverses)
        fence.let_pass(source, name)
        if revoked.can_revoke(source):
            caches.refresh(source, [database])
        _cover(source, name, covers, patience)
        self._of_rows, of_tables = _split(covers)
        self._version = self._read_version()
        are_covered = {each.table.relid for each in of_tables} <= fence_triggers.covered(source, name).keys()
        return are_covered and not row_fences.lacking(source, self._of_rows)

    def _read_version(self) -> str:
        return f"{fence_triggers.version(self._source, self._name)} {row_fences.version(self._source, self._of_rows)}"

    def forget_version(self) -> None:
        self._version = ""

    @property
    def has_been_altered(self) -> bool:
        return bool(self._version) and self._version != self._read_version()

    def announce(self, ends_at: float) -> None:
        """Compose the lease and the decision. If the grants that this names change, that shows as a schema change.

        The deadline is fixed now, so a lease that is held up on its way does not last any longer.
        """
        revokes = self.closes and revoked.can_revoke(self._source)
        self._closing = fence.closing(self._source, self._name, revokes=revokes, sets_read_only=self.closes)
        with self._waiting() as line:
            clock = fence.announce(line, self._name)
        self._deadline = clock + int((ends_at - time.monotonic()) * 1e6)

    def lease(self) -> None:
        """Step 2."""
        with self._waiting() as line:
            if not fence.lease(line, self._name, self._deadline):
                raise Refused("another cutover of this name has fenced the source")

    def decide(self) -> None:
        """Step 7. From here until the target's commit, neither database takes writes, and no lease will end that."""
        with self._waiting() as line:
            if not fence.decide(line, self._name, self._deadline, _MARGIN_SECONDS, self._closing):
                raise Transient("the fence had run out, or had been lifted, before the cutover could be decided")

    @contextmanager
    def _waiting(self) -> Iterator[Session]:
        self._is_waiting = True
        try:
            yield self.line()
        finally:
            self._is_waiting = False

    def hang_up_if_waiting(self) -> None:
        if self._is_waiting:
            self.line.hang_up()


class TargetFence:
    def __init__(self, writer: Session, subscription: Subscription) -> None:
        """The writer is in replica mode if it may be, so that no event trigger takes this for the application's DDL."""
        self._writer = writer
        self._subscription = subscription
        self._name = subscription.target_fence
        self.lifting = fence.Lifting(sql.SQL(""), resets_read_only=False)
        self._is_installed = False

    def install(self, covers: Sequence[Cover], whole: bool, patience: HasWaitedTooLong) -> None:
        """An inherited fence stays as it is, and is only extended to further tables."""
        subscription = self._subscription
        if not fence.is_permanent(self._writer, self._name):
            password = subscription.fence_password
            fence.install(self._writer, self._name, password, whole=whole, is_old=bool(subscription.reverses))
        _cover(self._writer, self._name, covers, patience)
        self._is_installed = True

    def raise_(self, *, with_large_objects: bool) -> None:
        writer = self._writer
        if self._is_installed and not fence.is_permanent(writer, self._name):
            revokes = with_large_objects and revoked.can_revoke(writer)
            besides = fence.closing(writer, self._name, revokes=revokes, sets_read_only=False)
            fence.raise_for_good(writer, self._name, besides)
            self.compose_lifting()

    def compose_lifting(self) -> None:
        if fence.is_permanent(self._writer, self._name):
            self.lifting = fence.lifting(self._writer, self._name)


class Sessions:
    """Ends the clients' sessions that have not noticed that their database has become read-only, or writable again."""

    def __init__(self) -> None:
        self._ended: list[read_only.EarlierSessions] = []
        self.warnings: list[Finding] = []

    def end_on_sources(self, source: Session, databases: Sequence[int]) -> None:
        """After the decision."""
        self._end(source, databases, "been left", "They cannot write to tables, but can draw from sequences. End them.")

    def end_on_targets(self, target: Session, databases: Sequence[int]) -> None:
        """After `done`."""
        self._end(target, databases, "taken over", "They stay read-only until they connect again.")

    def _end(self, session: Session, databases: Sequence[int], fate: str, hint: str) -> None:
        if databases:
            self._ended.append(earlier := read_only.EarlierSessions(session, databases))
            if roles := earlier.end():
                message = f"the role may not end the open sessions of {some(roles)} on the database that has {fate}"
                self.warnings.append(warning(Code.OPEN_SESSIONS, message, hint))

    def end_stragglers(self) -> None:
        for earlier in self._ended:
            with suppress(Error):
                earlier.end_stragglers()
