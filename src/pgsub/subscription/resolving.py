"""The commands `resolve` and `skip`, which store a person's decision about a transaction that blocks a worker.

They change no replicated row. The worker carries the decision out when it tries the transaction again.
"""

from dataclasses import dataclass

from pgsub.core.errors import Refused
from pgsub.core.lsn import Lsn
from pgsub.pg.sessions import Session
from pgsub.state import locks, problems, requests, verified
from pgsub.state.problems import Conflict, ConflictKind, Resolution
from pgsub.state.store import Subscription


@dataclass(frozen=True)
class Decision:
    runner_alive: bool  # if not, the next `run` carries it out
    table: str
    key: str | None
    lsn: str
    resolution: str


def resolve(target: Session, subscription: Subscription, use: Resolution) -> Decision:
    """Decide one conflict. The apply worker's comes first, and then that of each tablesync worker."""
    blocking = problems.blocking(target.state)
    if not blocking:
        raise Refused("no conflict blocks the stream", hint=f"See: {subscription.command('status')}")
    if not (about_rows := [conflict for conflict in blocking if conflict.kind != ConflictKind.REJECTED]):
        raise Refused(
            f"the target rejects a change to {blocking[0].table_name} that is no duplicate or missing row",
            hint=f"See {subscription.command('status')}, and fix the target or skip the transaction.",
        )
    return _decide(target, [min(about_rows, key=lambda each: each.resolution is not None)], use)


def skip(target: Session, subscription: Subscription, lsn: Lsn) -> Decision:
    blocking = problems.blocking(target.state)
    if not (chosen := [conflict for conflict in blocking if conflict.final_lsn == lsn]):
        positions = ", ".join(sorted({str(conflict.final_lsn) for conflict in blocking}))
        hint = f"The stream is blocked at {positions}." if blocking else "Nothing blocks the stream."
        raise Refused(f"no conflict is recorded at {lsn}", hint=hint)
    return _decide(target, chosen, Resolution.SKIP)


def _decide(target: Session, conflicts: list[Conflict], resolution: Resolution) -> Decision:
    verified.forget_all(target.state)  # The transaction may have changed any table.
    for conflict in conflicts:
        problems.decide(target.state, conflict, resolution)
    requests.notify(target.state, retry=True)
    alive = locks.runner(target.state) is not None
    first = conflicts[0]
    return Decision(alive, first.table_name, first.key, str(first.final_lsn), str(resolution))
