"""A tablesync worker: copies its tables, builds their indexes, catches up, and hands them over.

It usually has one table. Many small ones share a worker and its slot, and each keeps its own state and fails alone.

The slot holds every change since the copy's snapshot. So it is dropped only after the handover is durably stored, and a
worker that dies earlier leaves it for its successor. sync.py explains the handover.
"""

import math
import queue
import signal
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from functools import partial

from setproctitle import setproctitle

from pgsub.apply.engine import Engine
from pgsub.copy import indexes, together
from pgsub.copy.supervisor import CopyProgress
from pgsub.copy.tables import Copier
from pgsub.core.errors import Blocked, Error, Refused, explain
from pgsub.core.failpoints import Failpoint
from pgsub.core.lsn import FOREVER, Lsn
from pgsub.core.sync import TableState
from pgsub.pg.protocol.pgoutput import Relation
from pgsub.pg.sessions import Endpoints, Reconnecting
from pgsub.runner.channel import (
    APPLY,
    METRICS,
    Activity,
    Applied,
    Catchup,
    Channel,
    Envelope,
    Failed,
    Launch,
    Share,
    SyncDone,
    SyncWait,
)
from pgsub.runner.options import RunOptions
from pgsub.schema.gate import Gate
from pgsub.source import publication, server, slots
from pgsub.state import locks, problems, step_queue, store, sync_slots
from pgsub.state.step_queue import Stage
from pgsub.state.store import Rel
from pgsub.subscription import publishing
from pgsub.subscription.progress import CopyPace
from pgsub.write.writer import Writer

# The apply worker waits during CATCHUP, so the handover starts only once a round of catching up takes less than this.
CLOSE_SECONDS = 0.5
_BLOCKED_GAP = 4.0  # a worker that is still blocked is refused again within so many seconds


def how_it_ended(code: int | None) -> str:
    return f"was killed by {signal.Signals(-code).name}" if code and code < 0 else f"exited with code {code}"


def _is_as_copied(rels: dict[int, Rel], codec: str, relation: Relation) -> bool:
    """Whether a Relation message names the columns that the table had when it was copied, in their order.

    Columns are matched by name, so two that have traded names would otherwise get each other's values.
    """
    columns = iter((column.name, column.type_oid) for column in rels[relation.relid].source.columns)
    return all((each.name.decode(codec, "replace"), each.type_oid) in columns for each in relation.attributes)


def main(channel: Channel, endpoints: Endpoints, options: RunOptions, launch: Launch) -> None:
    worker = Tablesync(channel, endpoints, options, launch)
    try:
        worker.run()
    except Exception as error:
        channel.send(Envelope(APPLY, Failed(worker.relids, explain(error))))


class Tablesync:
    def __init__(self, channel: Channel, endpoints: Endpoints, options: RunOptions, launch: Launch) -> None:
        self._channel = channel
        self._endpoints = endpoints
        self._options = options
        self._launch = launch
        self._subscription = launch.subscription
        self._slot = launch.slot
        self._source = Reconnecting(lambda: endpoints.source("tablesync"))
        self.relids = list(launch.relids)  # the tables that have not failed
        self.doing = "starting"
        self._copying: tuple[int, CopyProgress, CopyPace] | None = None
        self._blocked = (0.0, 0.0)  # when it was first and last refused a lock on the source
        # How often the catch-up's loop has gone round. hangs.py takes this as a sign of life.
        self._turns = 0
        self._indexed: set[int] = set()  # A long copy has its table's indexes built before it ends.
        self._offers: queue.SimpleQueue[Lsn] = queue.SimpleQueue()
        self.jobs = 1

    def run(self) -> None:
        threading.Thread(target=self._exchange_messages, name="letters", daemon=True).start()
        self._writer = writer = Writer(self._endpoints, "sync", self._launch.encoding).serving(self._subscription)
        locks.take_tables(writer, self._subscription.id, self.relids)
        writer.replicating(self._subscription)
        rels = self._read(TableState.INIT, TableState.DATASYNC, TableState.FINISHEDCOPY)
        self.relids = [rel.relid for rel in rels]
        if not rels:
            return
        self._title(rels[0])
        if len(rels) > 1:
            writer.set(lock_timeout="1s")  # a table that has to wait gets a worker of its own
        if uncopied := [rel for rel in rels if rel.state is not TableState.FINISHEDCOPY]:
            self._publish(uncopied)
            if uncopied := [rel for rel in uncopied if rel.relid in self.relids]:
                self.doing = "creating its slot"
                limits = (self._options.throttle, self._options.max_snapshot_age)
                Copier(self._endpoints, self._subscription, writer, self._slot, self, *limits).run(uncopied)
        self._build_all_indexes({rel.relid for rel in uncopied} - self._indexed)
        if rels := self._read(TableState.FINISHEDCOPY):
            self._catch_up(rels)

    def _read(self, *states: TableState) -> list[Rel]:
        return [rel for rel in store.read_rels(self._writer.state, self.relids).values() if rel.state in states]

    def _title(self, rel: Rel) -> None:
        setproctitle(f"{self._endpoints.title} sync {rel.label}")

    def copying(self, rel: Rel) -> CopyProgress:
        self._title(rel)
        self.doing = "copying"
        self._copying = (rel.relid, CopyProgress(), CopyPace())
        return self._copying[1]

    def blocked(self) -> None:
        """Note that a lock on the source has been refused, so that `status` can say for how long."""
        now = time.monotonic()
        first, last = self._blocked
        since = first if now - last < _BLOCKED_GAP else now
        self._blocked = (since, now)

    def failed(self, rel: Rel, error: Error) -> None:
        """Give up on one table, and go on with the others."""
        if self._writer.lost:
            raise error
        self._writer.rollback()
        self.relids.remove(rel.relid)
        self._channel.send(Envelope(APPLY, Failed([rel.relid], error)))

    def _exchange_messages(self) -> None:
        reported = time.monotonic()
        while True:
            with suppress(queue.Empty):
                match self._channel.inbox.get(timeout=0.25):
                    case Envelope(message=Catchup(position)):
                        self._offers.put(position)
                    case Envelope(message=Share(jobs)):
                        self.jobs = jobs
            if time.monotonic() - reported >= 0.25:
                reported = time.monotonic()
                self._channel.send(Envelope(APPLY, Activity(self._activity())))

    def _activity(self) -> dict[int, dict[str, object]]:
        common = {"doing": self.doing, "rows": 0, "turns": self._turns}
        tables: dict[int, dict[str, object]] = {relid: dict(common) for relid in self.relids[:]}
        if self._options.throttle.is_paused and self.doing.startswith(("copying", "creating")):
            tables = {relid: facts | {"doing": "paused"} for relid, facts in tables.items()}
        if time.monotonic() - self._blocked[1] < _BLOCKED_GAP:
            for facts in tables.values():
                facts |= {"doing": "waiting for a lock on the source", "blocked": time.monotonic() - self._blocked[0]}
        if self._copying and self._copying[0] in tables:
            relid, progress, pace = self._copying
            rate = pace.add(time.monotonic(), progress.done, (self._options.throttle.rate, progress.kept))
            left = round(max(0, 1 - progress.done) / rate, 1) if rate and self.doing == "copying" else None
            tables[relid] |= {
                "rows": progress.rows,
                "bytes": progress.bytes,
                "done": progress.done,
                "seconds_left": left,
            }
        return tables

    def _publish(self, rels: list[Rel]) -> None:
        """Add the tables to pgsub's own publication.

        This comes before the slot is created. Creating it then waits for every transaction that began while a table was
        unpublished, and whose changes the stream would lack.
        """
        if not (own := self._subscription.own_publication):
            return
        source = self._source()
        server.require_identity(source, self._subscription.source)
        published = publication.members(source, own)
        for rel in (rel for rel in rels if rel.relid not in published or rel.source.ignored):
            self.doing = "being published"
            try:
                rel.require_copyable()
                if table := self._subscription.published(source, [rel.relid]).get(rel.relid):
                    publish = partial(
                        publishing.publish, source, own, table, self._options.set_identity, streaming=True
                    )
                    if len(rels) > 1:
                        publish()  # one locked table must not hold up the others
                    else:
                        publishing.until_lock_is_free(table, publish, self.blocked)
            except Error as error:
                self.failed(rel, error)

    def build_indexes(self, rel: Rel) -> None:
        def another() -> Writer:
            writer = Writer(self._endpoints, "sync", self._launch.encoding)
            locks.join_table(writer, self._subscription.id, rel.relid)
            return writer

        self.doing = "building indexes"
        pending = step_queue.read(self._writer.state, Stage.INDEXES, needing=[rel.relid])
        indexes.build(self._writer, rel, pending, another, lambda: self.jobs)
        self._indexed.add(rel.relid)

    def _build_all_indexes(self, copied: set[int]) -> None:
        self.doing = "building indexes"
        pending = step_queue.read(self._writer.state, Stage.INDEXES, needing=self.relids)
        rels = self._read(TableState.FINISHEDCOPY)
        small = [rel for rel in rels if rel.relid in copied and rel.size < together.MOST_BYTES and rel.scope is None]
        built: set[int] = set()
        for batch in together.batches(small) if small[1:] else ():
            relids = {rel.relid for rel in batch}
            steps = [queued for queued in pending if not relids.isdisjoint(queued.needs)]
            if indexes.build_together(self._writer, batch, steps):
                built |= relids
        for rel in (rel for rel in rels if rel.relid not in built):
            try:
                if rel.relid in copied or any(rel.relid in queued.needs for queued in pending):
                    self.build_indexes(rel)
            except Error as error:
                self.failed(rel, error.within(rel.label))

    def _gate(self, rels: Iterable[Rel]) -> Gate:
        by_relid = {rel.relid: rel for rel in rels}
        return Gate(self._source, self._writer, lambda: by_relid)

    def close_access(self, relids: list[int]) -> None:
        self._gate(store.read_rels(self._writer.state, relids).values()).close()

    def _catch_up(self, rels: list[Rel]) -> None:
        """Apply the tables' changes since their copy, and hand the tables over to the apply worker."""
        writer = self._writer
        relids = [rel.relid for rel in rels]
        since = {rel.relid: rel.lsn for rel in rels if rel.lsn is not None}
        arrived = threading.Event()
        options = self._options
        engine = Engine(
            self._subscription,
            writer,
            options.policy,
            options.read_ahead,
            self._slot,
            min(since.values()),
            arrived,
            self._gate(rels),
        )
        engine.own({rel.relid: rel for rel in rels}, since)
        if self._subscription.follows:
            engine.expects = partial(_is_as_copied, {rel.relid: rel for rel in rels}, writer.codec)
        # Other tables may still need this slot, so it must not be confirmed beyond their positions.
        engine.floor = sync_slots.needed_by_others_from(writer.state, self._slot, relids)
        cleared = False

        def advance(goal: Lsn) -> None:
            nonlocal cleared
            flush_at = time.monotonic() + 1
            while engine.position < goal:
                self._turns += 1
                arrived.clear()
                if not engine.step(goal):
                    arrived.wait(0.2)
                    if time.monotonic() > flush_at:
                        # The goal may lie inside a record, of which an idle source has flushed only the first page.
                        server.now(self._source())
                        flush_at = math.inf
                if engine.has_recovered and not cleared:
                    store.delete_for(writer.state, relids, "error")
                    cleared = True

        try:
            self.doing = "catching up"
            engine.start()
            while True:
                began = time.monotonic()
                advance(max(server.position(self._source()), *since.values()))
                if time.monotonic() - began < CLOSE_SECONDS:
                    break
            store.update_rels(writer.state, relids, handover=TableState.SYNCWAIT)
            Failpoint.SYNCWAIT.reach()
            self.doing = "handing over"
            self._channel.send(Envelope(APPLY, SyncWait(engine.position)))
            offered = self._offers.get()
            store.update_rels(writer.state, relids, handover=TableState.CATCHUP)
            Failpoint.CATCHUP.reach()
            advance(offered)
        except Error as error:
            engine.stop()
            if engine.failed_table:
                self.failed(engine.failed_table, error)
                return
            if isinstance(error, Refused):  # this must stop only these tables, and not the whole run
                resync = self._subscription.command(f"resync {' '.join(rel.argument for rel in rels)}")
                raise Blocked(error.message, error.detail, error.hint or f"Copy it again: {resync}") from None
            raise

        # The slot is dropped only once the handover position is on disk. A crash between the two leaves a slot that no
        # table needs, which the apply worker drops.
        with writer.atomic(durable=True):
            store.update_rels(
                writer.state, relids, state=TableState.SYNCDONE, handover=None, lsn=engine.position, slot=None
            )
            store.delete_for(writer.state, relids, "error")
            problems.unblock(writer.state, relids)
        Failpoint.SYNCDONE_STORED.reach()
        self.relids = []
        self._channel.send(Envelope(APPLY, SyncDone()))
        self._channel.send(Envelope(METRICS, Applied(engine.take_tally())))
        engine.stop()
        if engine.floor == FOREVER:
            slots.drop(self._source(), self._slot)
        Failpoint.SYNC_SLOT_DROPPED.reach()
