"""Reports subscribed tables that are unlogged on the target. A crash empties them, while the stored position stays.

Such a table is refused at the start, and stops the stream if it turns up later. Making it logged again is enough only
if the target has not crashed in between, which `state/unlogged.py` keeps track of.
"""

from collections.abc import Iterator, Sequence

from pgsub.core.codes import Code
from pgsub.core.findings import Finding, blocker
from pgsub.pg.sessions import Session
from pgsub.state import unlogged as stored
from pgsub.state.store import Rel, Subscription


def refusals(target: Session, rels: Sequence[Rel]) -> Iterator[Finding]:
    targets = {rel.target for rel in rels}
    for label in sorted({label for name, label in stored.tables(target) if name in targets}):
        message = f"{label} on the target is unlogged, so a crash would empty it"
        yield blocker(Code.TARGET_TABLE, message, target=f"ALTER TABLE {label} SET LOGGED;")


def faults(target: Session, subscription: Subscription, rels: dict[int, Rel]) -> Iterator[Finding]:
    """Yield a blocker for each table that is unlogged, or that a crash has emptied. This writes nothing."""
    yield from refusals(target, list(rels.values()))
    for rel in (rels[relid] for relid in stored.emptied(target.state) if relid in rels):
        message = f"the target has crashed while its table for {rel.label} was unlogged, which has lost its rows"
        yield blocker(
            Code.TARGET_TABLE,
            message,
            f"Once it is logged, copy it again: {subscription.command(f'resync {rel.argument}')}",
        )
