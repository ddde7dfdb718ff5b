"""The process that serves /metrics and /health. It reads both servers as `status` does, so it outlasts the workers.

It asks for no password. So it serves numbers and the names of tables and slots, and never the text of a problem, which
may hold the key of a conflict or a server's address.
"""

import json
import socket
import threading
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from functools import partial
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, NamedTuple

from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from pgsub.core.sync import TableState
from pgsub.pg.sessions import Endpoints, Reconnecting
from pgsub.runner.channel import Applied, Channel, Databases, Envelope, Restarted
from pgsub.state import store
from pgsub.state.problems import ConflictKind
from pgsub.subscription import status
from pgsub.subscription.status import Problem, Status

FRESH_SECONDS = 1.0
_PROGRESS = {
    "total_bytes": "Size of the tables on the source",
    "copied_share": "Share of those bytes that is copied",
    "copy_bytes_per_second": "Rate of the copy",
    "copy_seconds_left": "Until the copy ends, at that rate",
    "max_rate": "Bytes that may be read each second",
    "indexes_left": "Indexes and constraints that are still to be built",
    "lag_bytes_per_second": "Growth of the lag",
    "wal_allowance_bytes": "WAL that a slot may still keep",
    "wal_seconds_left": "Until that is used up, at the current rate",
}
_SEE_STATUS = "pgsub status says what is wrong"


class _Family(NamedTuple):
    name: str
    about: str
    values: Mapping[Any, Any]  # by the values of its labels
    labels: Sequence[str] = ()
    kind: Any = GaugeMetricFamily


class _Database:
    def __init__(self, endpoints: Endpoints) -> None:
        self.endpoints = endpoints
        self._source = Reconnecting(lambda: endpoints.source("metrics"))
        self._target = Reconnecting(lambda: endpoints.target("metrics"))
        self._status = Status(endpoints.name)
        self._read_at = 0.0
        self.rows: Counter[tuple[str, str]] = Counter()
        self.restarts = Counter({"apply": 0, "tablesync": 0})

    def status(self) -> Status:
        name = self.endpoints.name
        if time.monotonic() - self._read_at > FRESH_SECONDS:
            try:
                self._status = status.read(self._source, self._target(), store.require(self._target().state))
            except Exception:
                self._status = Status(name, problems=[Problem(_SEE_STATUS)])
            if self.endpoints.database:  # one of many must not keep two more connections
                self._source.close()
                self._target.close()
            self._read_at = time.monotonic()
        return self._status

    def families(self) -> Iterator[_Family]:
        found = self.status()
        counter = partial(_Family, kind=CounterMetricFamily)
        states = Counter(table.state for table in found.tables)
        conflicts = {str(kind): found.conflicts.get(kind, 0) for kind in ConflictKind} if found.tables else {}
        retained = {slot.name: slot.retained_bytes for slot in found.slots}
        yield _Family("healthy", "1 if status would exit 0", {(): int(found.healthy)})
        yield _Family("lag_bytes", "WAL that is not applied yet", {(): found.lag_bytes})
        yield _Family("lag_seconds", "Age of the target's state", {(): found.lag_seconds})
        yield _Family("retained_wal_bytes", "WAL that a slot keeps", retained, ["slot"])
        yield _Family("tables", "Tables in a state", {s.name.lower(): states[s] for s in TableState}, ["state"])
        yield counter("rows", "Changes applied by this runner", dict(self.rows), ["table", "operation"])
        yield counter("conflicts", "Conflicts recorded", conflicts, ["kind"])
        yield counter("restarts", "Workers of this runner that failed", dict(self.restarts), ["worker"])
        progress = found.progress
        yield _Family("phase", "1 for the current phase", {progress.phase: 1 if found.tables else None}, ["phase"])
        for name, about in _PROGRESS.items():
            yield _Family(name, about, {(): getattr(progress, name) if found.tables else None})


class _Metrics(Collector):
    """With --all-databases, every series has the label `database` too."""

    def __init__(self, endpoints: Endpoints) -> None:
        self._endpoints = endpoints
        self._reading = threading.Lock()
        self.databases: dict[str, _Database] = {}

    def serve(self, names: list[str]) -> None:
        of = self._endpoints.of_database
        self.databases = {n: self.databases.get(n) or _Database(of(n) if n else self._endpoints) for n in names}

    def statuses(self) -> list[Status]:
        with self._reading:
            return [database.status() for database in self.databases.values()]

    def collect(self) -> Iterator[Metric]:
        metrics: dict[str, Any] = {}
        with self._reading:
            for name, database in self.databases.items():
                common = {"subscription": self._endpoints.name} | ({"database": name} if name else {})
                for suffix, about, values, labels, kind in database.families():
                    metric = metrics.setdefault(suffix, kind(f"pgsub_{suffix}", about, labels=[*common, *labels]))
                    for key, value in values.items():
                        if value is not None:
                            metric.add_metric([*common.values(), *(key if isinstance(key, tuple) else [key])], value)
        return iter(metrics.values())


def main(channel: Channel, endpoints: Endpoints, listener: socket.socket, databases: list[str]) -> None:
    metrics = _Metrics(endpoints)
    metrics.serve(databases)
    registry = CollectorRegistry(auto_describe=False)
    registry.register(metrics)

    class Handler(BaseHTTPRequestHandler):
        timeout = 30

        def do_GET(self) -> None:
            path = self.path.partition("?")[0]
            if path == "/metrics":
                self._answer(HTTPStatus.OK, CONTENT_TYPE_LATEST, generate_latest(registry))
            elif path in ("/health", "/healthz"):
                found = metrics.statuses()
                healthy = all(each.healthy for each in found)
                problems = [asdict(Problem(_SEE_STATUS, table=one.table)) for each in found for one in each.problems]
                body = json.dumps({"healthy": healthy, "problems": problems})
                self._answer(
                    HTTPStatus.OK if healthy else HTTPStatus.SERVICE_UNAVAILABLE,
                    "application/json",
                    body.encode(),
                )
            else:
                self.send_error(HTTPStatus.NOT_FOUND)

        def _answer(self, code: HTTPStatus, kind: str, body: bytes) -> None:
            self.send_response(code)
            self.send_header("Content-Type", kind)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

        def do_HEAD(self) -> None:
            self.do_GET()

        def log_message(self, *_: object) -> None:
            pass

    class Server(ThreadingHTTPServer):
        def handle_error(self, *_: object) -> None:
            """A client has hung up."""

    server = Server(listener.getsockname()[:2], Handler, bind_and_activate=False)
    server.socket = listener
    threading.Thread(target=server.serve_forever, daemon=True).start()
    while True:
        match channel.inbox.get():
            case Envelope(message=Applied(rows), database=name) if name in metrics.databases:
                metrics.databases[name].rows.update(rows)
            case Envelope(message=Restarted(worker), database=name) if name in metrics.databases:
                metrics.databases[name].restarts[worker] += 1
            case Databases(names):
                metrics.serve(names)
