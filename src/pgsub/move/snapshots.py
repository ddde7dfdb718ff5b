"""Takes a snapshot on each side, so that both show the same commits of the source.

A temporary slot gives a snapshot of the source together with its LSN. The apply worker is paused before the slot is
created, so it cannot be past that LSN. It then advances exactly to it, and the target's snapshot is taken there.

Creating the slot waits for the source's open transactions, and its LSN will lie behind their ends. So for as long as
the slot is seen to wait, the pause moves along with the source, and the stream goes on.
"""

import logging
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from secrets import token_hex

from pgsub.apply import timeline
from pgsub.core.errors import Blocked
from pgsub.core.lsn import Lsn
from pgsub.core.phases import Phase
from pgsub.core.polling import attempts
from pgsub.pg.sessions import Endpoints, Session
from pgsub.source import server, slots
from pgsub.source.slots import Snapshot
from pgsub.state import apply_pauses, locks, overview, store
from pgsub.state.apply_pauses import ApplyPause, PauseEnded
from pgsub.state.store import Subscription
from pgsub.subscription import waiting

log = logging.getLogger(__name__)

PAUSE_SECONDS = 30.0
_ATTEMPTS = 4
_PATIENCE_SECONDS = 2.0  # A longer wait is worth a line in the log.
_FOLLOW_SECONDS = 0.05


@dataclass(frozen=True)
class Pair:
    """The names of the two exported snapshots, and the source's position that both show."""

    position: Lsn
    source: str
    target: str


@contextmanager
def paused_at_snapshot(
    endpoints: Endpoints, target: Session, subscription: Subscription, keep: ExitStack
) -> Iterator[tuple[Snapshot, ApplyPause]]:
    """Yield a snapshot of the source, with the apply worker paused at its LSN. It lasts as long as `keep`."""
    for attempts_left in reversed(range(_ATTEMPTS)):
        with ExitStack() as pausing, ExitStack() as attempt:
            try:
                with endpoints.source("verify") as source:
                    _await_writers(source)
                    waiting.catch_up(endpoints)  # so that the pause is short
                    replication = attempt.enter_context(slots.connect(endpoints, "verify"))
                    pause = pausing.enter_context(apply_pauses.pausing(target.state, PAUSE_SECONDS))
                    snapshot = _create_slot(source, replication, f"{subscription.slot}_verify_{token_hex(3)}", pause)
                pause.advance(snapshot.position)
            except PauseEnded:
                if attempts_left:
                    continue
                raise
            keep.enter_context(attempt.pop_all())
            yield snapshot, pause
            return


def _await_writers(source: Session) -> None:
    """A slot would have to decode all the WAL that is written while it waits. So wait beforehand, with none."""
    earlier = server.writing_transactions(source)
    told = None
    for waited in attempts(longest_pause=0.25):
        left = [who for xid, who in server.writing_transactions(source).items() if xid in earlier]
        if not left:
            return
        if waited > _PATIENCE_SECONDS and told not in left:
            _tell_of(told := left[0])


def _tell_of(transaction: str) -> None:
    log.info("the snapshot waits for %s on the source. The stream goes on meanwhile.", transaction)


def _create_slot(source: Session, replication: Session, name: str, pause: ApplyPause) -> Snapshot:
    is_waiting = "SELECT cardinality(pg_blocking_pids($1)) > 0"
    began = time.monotonic()
    told = None
    with ThreadPoolExecutor(1) as pool:
        creating = pool.submit(slots.create, replication, name, temporary=True)
        try:
            while wait([creating], _FOLLOW_SECONDS).not_done:
                position = server.position(source)  # first, so that the slot is known to have waited beyond it
                if not source.value(is_waiting, replication.backend):
                    continue
                pause.move(position, PAUSE_SECONDS)
                slot = slots.read(source, name).get(name) if time.monotonic() - began > _PATIENCE_SECONDS else None
                if slot and slot.waiting_for and slot.waiting_for != told:
                    _tell_of(told := slot.waiting_for)
        except BaseException:
            replication.hang_up()
            raise
        return creating.result()


@contextmanager
def pair(endpoints: Endpoints, source: Session, target: Session, subscription: Subscription) -> Iterator[Pair]:
    with ExitStack() as keep:
        exporter = keep.enter_context(endpoints.target("verify"))
        found = None
        if subscription.cutover is Phase.DONE or locks.runner(target.state) is None:
            found = _at_rest(endpoints, source, exporter, subscription, keep)
        if not found:
            require_ready(target)
            waiting.require_runner(target, subscription, "the source has gone on")
            with paused_at_snapshot(endpoints, target, subscription, keep) as (snapshot, _):
                found = Pair(snapshot.position, snapshot.name, keep.enter_context(exporter.snapshot()))
            if store.applied(exporter.state) != found.position:
                raise PauseEnded
        require_ready(exporter)
        yield found


def _at_rest(
    endpoints: Endpoints, source: Session, exporter: Session, subscription: Subscription, keep: ExitStack
) -> Pair | None:
    """Take the snapshots without a runner. Returns None if the slot has a change that the target lacks.

    A runner may start meanwhile and advance the slot. So this reads a copy of the slot, which is made before the
    target's position is read.
    """
    copy = f"{subscription.slot}_verify_{token_hex(3)}"
    streaming = subscription.cutover is not Phase.DONE
    with ExitStack() as attempt, ExitStack() as peeking:
        if streaming:
            require_ready(exporter)
            if timeline.mismatch(source, exporter):
                return None
            main = slots.read(source, subscription.slot).get(subscription.slot)
            if fault := slots.fault(subscription.slot, main, store.applied(exporter.state) or Lsn(0)):
                raise fault
            if source.major >= 12:
                slots.copy(source, subscription.slot, copy)
                peeking.callback(slots.drop, source, copy)
            else:
                copy = subscription.slot  # which cannot be copied, so a runner that starts meanwhile shows below
        # The target's snapshot comes first, so that it shows nothing that the source's lacks.
        target_snapshot = attempt.enter_context(exporter.snapshot())
        source_snapshot = attempt.enter_context(attempt.enter_context(endpoints.source("verify")).snapshot())
        applied = store.applied(exporter.state) or Lsn(0)
        if streaming and _has_changes(source, subscription, copy, applied):
            return None
        if copy == subscription.slot and locks.runner(exporter.state):
            return None
        keep.enter_context(attempt.pop_all())
        return Pair(applied, source_snapshot, target_snapshot)


def require_ready(target: Session) -> None:
    if table := overview.first_unready_table(target.state):
        raise Blocked(f"{table} is not ready, so it cannot be verified", hint="Run pgsub wait first.")


def _has_changes(source: Session, subscription: Subscription, slot: str, applied: Lsn) -> bool:
    """Whether the slot may hold a DELETE, INSERT, TRUNCATE or UPDATE that has committed after `applied`."""
    most = 10_000
    return bool(
        source.value(
            """SELECT count(*) >= $4 OR bool_or(changes AND is_later) FROM (
                   SELECT bool_or(get_byte(data, 0) IN (68, 73, 84, 85)) OVER whole AS changes,
                          bool_or(lsn > $3) OVER whole AS is_later
                   FROM pg_logical_slot_peek_binary_changes($1, $5, $4, 'proto_version', '1', 'publication_names', (
                       SELECT string_agg(quote_ident(name), ',') FROM unnest($2::text[]) name))
                   WINDOW whole AS (PARTITION BY xid::text)) messages""",
            *(slot, list(subscription.publications), applied, most, server.now(source)),
        )
    )
