"""Notices a worker that hangs on the target: in a stopped backend, an endless trigger or a silent connection.

Time alone tells nothing, since a copy or an index build may take hours. So whatever moves with the work is sampled, and
a hang is a sample that stays the same. A running statement is judged by what the server shows of it. A worker with no
such statement is judged by its own counters, since a backend that has stopped or been cut off looks idle.

A hang is only reported. Work that shows no sign of itself looks the same, and would never finish if it were cut short.
"""

import re
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from pgsub.core.errors import Error, Transient
from pgsub.pg.sessions import Session
from pgsub.state import locks, overview
from pgsub.state.store import Subscription

APPLY_SECONDS = 20.0  # its loop goes round many times a second
SILENT_SECONDS = 40.0
BUSY_SECONDS = 300.0  # for a statement that is seen at work, as in a sort, though none of its counters moves

# What a tablesync worker may be doing for any time, since it waits for the source's transactions.
_WAITS_FOR_SOURCE = ("creating its slot", "being published", "waiting for a lock on the source", "paused")
# These write a batch or a chunk. Any other statement may go through a whole table.
_BOUNDED = re.compile(r"^(COPY|COMMIT|INSERT|UPDATE)\b|\$1")

_BACKENDS = """
    SELECT pid, split_part(application_name, ' ', 3) AS worker, state = 'active' AS active, query,
           wait_event_type AS waits_for, wait_event, concat(query_start, state_change) AS began,
           nullif(concat({counters}), '') AS counters
    FROM pg_stat_activity a
    WHERE datname = current_database() AND backend_type = 'client backend' AND strpos(application_name, $1) = 1
      AND split_part(application_name, ' ', 3) IN ('apply', 'writer', 'sync', 'validate')"""
_COUNTERS = "(SELECT p::text FROM pg_stat_progress_{} p WHERE p.pid = a.pid)"
_COUNTED_SINCE = {"create_index": 12, "analyze": 13, "copy": 14}


@dataclass(frozen=True)
class _Backend:
    pid: int
    worker: str
    active: bool
    query: str
    waits_for: str | None
    wait_event: str | None
    began: str
    counters: str | None

    @property
    def shows_its_work(self) -> bool:
        """Whether the server's view of this backend tells if it makes progress.

        It does not while the backend waits for its client, nor during a COPY on PostgreSQL 13, which has no counters.
        """
        unseen_copy = self.query.startswith("COPY") and not self.counters
        return self.active and self.waits_for != "Client" and not unseen_copy


@dataclass
class _Watch:
    sample: object
    moved_at: float
    wait_event: str | None = None
    on_disk_at: float | None = None


class Hangs:
    def __init__(self, subscription: Subscription, apply_backend: int) -> None:
        self._subscription = subscription
        self._apply_backend = apply_backend
        self._watches: dict[tuple[str, int], _Watch] = {}
        self._earlier: dict[tuple[str, int], _Watch] = {}

    def find(
        self, target: Session, turned_at: float | None, tablesyncs: Mapping[int, Mapping[str, object]]
    ) -> Error | None:
        """Take one sample, and return the first hang that it shows.

        `turned_at` is when the apply worker's loop last went round. `tablesyncs` is what those workers report, by
        table.
        """
        counters = [_COUNTERS.format(work) for work, since in _COUNTED_SINCE.items() if target.major >= since]
        query = _BACKENDS.format(counters=", ".join(counters) or "NULL")
        backends = target.records(_Backend, query, f"pgsub {self._subscription.name} ")
        self._earlier = self._watches
        self._watches = {}
        found = [
            *self._statements(backends),
            *self._apply(backends, turned_at),
            *self._tablesyncs(target, backends, tablesyncs),
        ]
        return found[0] if found else None

    def _watch(self, kind: str, number: int, sample: object) -> _Watch:
        """Return the watch that says since when this sample has been the same. A gap in the samples resets it."""
        watch = self._earlier.get((kind, number))
        if watch is None or watch.sample != sample:
            watch = _Watch(sample, time.monotonic())
        self._watches[kind, number] = watch
        return watch

    def _statements(self, backends: list[_Backend]) -> Iterator[Error]:
        now = time.monotonic()
        for backend in backends:
            if not backend.shows_its_work or backend.waits_for == "Lock":  # `status` names the lock's holder
                continue
            watch = self._watch("statement", backend.pid, (backend.began, backend.counters))
            whole_table = not _BOUNDED.search(backend.query)
            if backend.waits_for == "IO":
                watch.on_disk_at = now
                if whole_table and backend.wait_event != watch.wait_event:
                    watch.moved_at = now
            watch.wait_event = backend.wait_event
            on_disk = watch.on_disk_at is not None and now - watch.on_disk_at < SILENT_SECONDS
            computing = whole_table and backend.waits_for in (None, "IPC", "LWLock")
            patience = BUSY_SECONDS if on_disk or computing else SILENT_SECONDS
            if now - watch.moved_at > patience:
                yield Transient(
                    f"a statement of the {backend.worker} connection (pid {backend.pid} on the target) "
                    f"has made no progress for over {patience:.0f} s",
                    hint="Its backend may be stopped, or in a trigger or function that does not return. "
                    f"To have it tried again, run on the target: SELECT pg_terminate_backend({backend.pid});",
                )

    def _apply(self, backends: list[_Backend], turned_at: float | None) -> Iterator[Error]:
        own = [backend for backend in backends if backend.pid == self._apply_backend or backend.worker == "writer"]
        if turned_at is not None and self._is_silent("apply", 0, turned_at, own, APPLY_SECONDS):
            yield _silence("the apply worker", APPLY_SECONDS)

    def _tablesyncs(
        self, target: Session, backends: list[_Backend], tablesyncs: Mapping[int, Mapping[str, object]]
    ) -> Iterator[Error]:
        held = locks.tables_by_backend(target, self._subscription.id) if tablesyncs else {}
        seen: set[int] = set()
        for relid, facts in tablesyncs.items():
            if facts["doing"] in _WAITS_FOR_SOURCE or relid in seen:
                continue
            # Tables that share a worker wait their turn, so any connection or table of that worker counts.
            relids = {relid}.union(*(each for each in held.values() if relid in each))
            seen |= relids
            own = [backend for backend in backends if not relids.isdisjoint(held.get(backend.pid, ()))]
            sharing = (tablesyncs[each] for each in sorted(relids) if each in tablesyncs)
            counters = [(each["doing"], each["rows"], each.get("bytes"), each["turns"]) for each in sharing]
            if self._is_silent("tablesync", relid, counters, own, SILENT_SECONDS):
                label = overview.table_name(target.state, relid)
                yield _silence(f"the tablesync worker of {label}", SILENT_SECONDS)

    def _is_silent(self, kind: str, number: int, counters: object, own: list[_Backend], seconds: float) -> bool:
        if any(backend.shows_its_work for backend in own):
            return False
        sample = (counters, {backend.pid: (backend.began, backend.counters) for backend in own})
        return time.monotonic() - self._watch(kind, number, sample).moved_at > seconds


def _silence(worker: str, seconds: float) -> Error:
    return Transient(
        f"{worker} has written nothing for over {seconds:.0f} s, and is not idle",
        hint="A connection may have gone silent, or its backend be stopped. If this lasts, restart the runner.",
    )
