"""Snapshots of both sides at one position."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from secrets import token_hex

from pgsub.control import waiting
from pgsub.db import Endpoints, Session
from pgsub.errors import Blocked, Transient
from pgsub.protocol.lsn import Lsn
from pgsub.source import slots
from pgsub.source.slots import Snapshot
from pgsub.target import holds, locks, store
from pgsub.target.holds import Hold
from pgsub.target.store import Phase, Subscription

HOLD_SECONDS = 30.0


@dataclass(frozen=True)
class Pair:
    position: Lsn
    source: str
    target: str


@contextmanager
def standing(
    endpoints: Endpoints, target: Session, subscription: Subscription, keep: ExitStack
) -> Iterator[tuple[Snapshot, Hold]]:
    """A snapshot of the source, which lasts as long as `keep`, with the apply worker held at its position."""
    replication = keep.enter_context(slots.connect(endpoints, "verify"))
    with holds.holding(target, subscription.name, HOLD_SECONDS) as hold:
        snapshot = slots.create(replication, f"{subscription.slot}_verify_{token_hex(3)}", temporary=True)
        hold.advance(snapshot.position)
        yield snapshot, hold


@contextmanager
def pair(endpoints: Endpoints, source: Session, target: Session, subscription: Subscription) -> Iterator[Pair]:
    name = subscription.name
    with ExitStack() as keep:
        exporter = keep.enter_context(endpoints.target("verify"))
        if subscription.cutover is not Phase.DONE and locks.runner(target, name) is not None:
            require_ready(target, name)
            waiting.wait(endpoints, None, compare=False)  # so that the hold is short
            with standing(endpoints, target, subscription, keep) as (snapshot, _):
                found = Pair(snapshot.position, snapshot.name, keep.enter_context(exporter.snapshot()))
            if store.applied(exporter, name) != found.position:
                raise Transient("the hold on the apply worker has run out")
        else:
            sessions = exporter, keep.enter_context(endpoints.source("verify"))
            exported = [keep.enter_context(session.snapshot()) for session in sessions]
            found = Pair(store.applied(exporter, name) or Lsn(0), *reversed(exported))
            if subscription.cutover is not Phase.DONE:
                _require_nothing_unapplied(source, subscription, found.position)
        require_ready(exporter, name)
        yield found


def require_ready(target: Session, name: str) -> None:
    if table := target.value("SELECT min(table_name) FROM pgsub.rel WHERE subscription = $1 AND state <> 'r'", name):
        raise Blocked(f"{table} is not ready, so it cannot be verified", hint="Run pgsub wait first.")


def _require_nothing_unapplied(source: Session, subscription: Subscription, applied: Lsn) -> None:
    """With no runner, the sides can be compared only if the slot has no change for the target."""
    most = 10_000
    slots.release(source, subscription.slot)
    if source.value(
        """SELECT count(*) >= $4 OR bool_or(changes AND committed > $3) FROM (
               SELECT bool_or(get_byte(data, 0) IN (68, 73, 84, 85)) OVER whole AS changes,
                      max(lsn) OVER whole AS committed
               FROM pg_logical_slot_peek_binary_changes($1, NULL, $4, 'proto_version', '1', 'publication_names', (
                   SELECT string_agg(quote_ident(name), ',') FROM unnest($2::text[]) name))
               WINDOW whole AS (PARTITION BY xid::text)) messages""",
        *(subscription.slot, list(subscription.publications), applied, most),
    ):
        raise Blocked(
            "no runner is alive, and the source has gone on", hint=f"Start one: {subscription.command('run')}"
        )
