"""What the parts of the apply worker share: its connections, its engine, and its view of the subscribed tables.

A `Rel` is a subscribed table's row in pgsub.rel. Those rows are the truth and `Context.rels` is a copy of them, so code
that changes a row commits first and then calls `reload`.
"""

import logging
from collections.abc import Iterable
from dataclasses import InitVar, dataclass

from pgsub.apply.engine import Engine
from pgsub.core import causes, sync
from pgsub.core.errors import Error
from pgsub.core.lsn import Lsn
from pgsub.core.sync import TableState
from pgsub.model.names import Names
from pgsub.pg.sessions import Endpoints, Reconnecting, Session
from pgsub.runner.channel import Channel
from pgsub.runner.options import RunOptions
from pgsub.schema.gate import Gate
from pgsub.state import followed, problems, store
from pgsub.state.store import Rel, Subscription
from pgsub.write.writer import Writer

log = logging.getLogger(__name__)


class Errors:
    """Stores errors where `status` finds them, and logs each cause once for as long as it lasts."""

    def __init__(self) -> None:
        self._logged: dict[int, str] = {}

    def record(self, target: Session, keys: Iterable[int], error: Error, began: float) -> None:
        """Store an error under each key. A key is a table's OID on the source, or a constant of state/problems.py."""
        keys = list(keys)
        cause = causes.cause(error.message)
        earlier = {key for key, message in self._logged.items() if message and causes.cause(message) == cause}
        is_reworded = earlier == set(keys) and any(self._logged[key] != error.message for key in keys)
        if not earlier or is_reworded:
            log.error("%s", error)
        elif len(earlier) == 1 and not earlier.issuperset(keys):
            log.error("more tables fail as %s does: see pgsub status", causes.subject(self._logged[min(earlier)]))
        for key in keys:
            self._logged[key] = error.message
            problems.record_error(target.state, key, error, began)

    @property
    def any_stored(self) -> bool:
        return any(list(self._logged.values()))

    def clear(self, target: Session, key: int) -> None:
        if self._logged.get(key) != "":
            store.delete_for(target.state, [key], "error")
            self._logged[key] = ""


@dataclass(eq=False)
class Context:
    """The apply worker's state, for its main thread. The monitors only read `rels`."""

    channel: Channel
    endpoints: Endpoints
    options: RunOptions
    subscription: Subscription
    writer: Writer
    source: Reconnecting
    position: InitVar[Lsn]

    def __post_init__(self, position: Lsn) -> None:
        self.name = self.endpoints.name
        self.source_major = self.source().major
        self.names = Names.read(self.writer, self.subscription.definition.renamed)
        self.gate = Gate(self.source, self.writer, lambda: self.rels)
        self.engine = Engine(
            self.subscription,
            self.writer,
            self.options.policy,
            self.options.read_ahead,
            self.subscription.slot,
            position,
            self.channel.wake,
            self.gate,
            self.options.writers,
        )
        self.errors = Errors()
        self.rels: dict[int, Rel] = {}
        # For each table that is handed over and not yet ready, the position at which its tablesync worker stopped.
        self.syncdone: dict[int, Lsn] = {}
        self.awaiting_schema: set[int] = set()  # tables that are not copied until the target has their schema
        self.last_handover = Lsn(0)
        # How many requests have been served. The follower reads its shapes again when this changes.
        self.served = 0
        self.reload(None)

    def reload(self, relids: list[int] | None) -> None:
        """Read these tables' rows again, or all of them. Only this changes which tables the engine applies."""
        found = store.read_rels(self.writer.state, relids)
        stale = set(self.rels if relids is None else relids)
        self.rels = {relid: rel for relid, rel in self.rels.items() if relid not in stale} | found
        if self.subscription.follows:
            self.awaiting_schema = followed.awaiting_schema(self.writer.state) & self.rels.keys()
        since = {relid: rel.lsn for relid, rel in self.rels.items() if sync.handed_over(rel.state) and rel.lsn}
        self.syncdone = {relid: lsn for relid, lsn in since.items() if self.rels[relid].state is TableState.SYNCDONE}
        self.last_handover = max(since.values(), default=Lsn(0))
        self.engine.own(self.rels, since)

    def report(self, keys: Iterable[int], error: Error, began: float) -> None:
        """Store an error. Raise it instead if the run is to end at its first error, or if the target is lost."""
        if self.writer.lost:
            raise error
        self.writer.rollback()
        if not self.options.loop:
            for key in keys:
                problems.record_error(self.writer.state, key, error, began)
            raise error
        self.errors.record(self.writer, keys, error, began)
