"""What the processes tell each other. Each worker has one pipe, to the launcher, which passes messages on.

Nothing relies on a message alone for what must survive a crash. That is stored on the target first.
"""

import logging
import os
import queue
import threading
from dataclasses import dataclass
from multiprocessing.connection import Connection

from pgsub.core.errors import Error
from pgsub.core.lsn import Lsn
from pgsub.state.store import Subscription

# The addresses of the apply worker and of the metrics process. Tablesync workers are numbered from 1.
APPLY = 0
METRICS = -1
SCOUT = -2  # With --all-databases, this process looks for new databases.
RECOVERY = -3  # This process ends a cutover that has been abandoned.


@dataclass(frozen=True)
class Envelope:
    """A message from one worker to another. `worker` is the recipient, and the launcher replaces it with the sender."""

    worker: int
    message: object
    database: str = ""  # The sender's, for the metrics process.


# From the apply worker to the launcher.


@dataclass(frozen=True)
class Connected:
    """Both servers have answered, so from now on a lost connection is waited out."""

    subscription: Subscription | None
    endpos: Lsn | None


@dataclass(frozen=True)
class Launch:
    """Asks the launcher to fork a tablesync worker for these tables."""

    worker: int
    subscription: Subscription
    encoding: str
    relids: list[int]
    slot: str


@dataclass(frozen=True)
class Kill:
    worker: int


@dataclass(frozen=True)
class Ended:
    """The apply worker is about to exit. With no error, the run is over."""

    error: Error | None


@dataclass(frozen=True)
class Abandoned:
    """A cutover stands in its pause, and nobody is in charge of it."""


@dataclass(frozen=True)
class Demand:
    """How many tablesync workers it has or could start, and whether any would use further jobs."""

    workers: int = 0
    has_large: bool = False


@dataclass(frozen=True)
class Allowance:
    """The launcher's answer to Demand, which comes again whenever it changes."""

    workers: int = 0
    spare: int = 0


# From the scout to the launcher, and from there to the metrics process.


@dataclass(frozen=True)
class Databases:
    names: list[str]


# To the apply worker, from a tablesync worker or about one.


@dataclass(frozen=True)
class SyncWait:
    """The tablesync worker has nearly caught up, and asks where it is to stop."""

    position: Lsn


@dataclass(frozen=True)
class SyncDone:
    """The tablesync worker has durably stored the position at which it stopped."""


@dataclass(frozen=True)
class Failed:
    relids: list[int]
    error: Error


@dataclass(frozen=True)
class Activity:
    tables: dict[int, dict[str, object]]


@dataclass(frozen=True)
class Exited:
    code: int | None


# From the apply worker to a tablesync worker.


@dataclass(frozen=True)
class Catchup:
    """The answer to SyncWait: apply up to this position. The apply worker stands still meanwhile."""

    position: Lsn


@dataclass(frozen=True)
class Share:
    """How many jobs the tablesync worker may use for its chunks and indexes."""

    jobs: int


# To the metrics process.


@dataclass(frozen=True)
class Applied:
    rows: dict[tuple[str, str], int]  # since the last such message, by table and operation


@dataclass(frozen=True)
class Restarted:
    worker: str


class Channel(logging.Handler):
    """A worker's end of its pipe, which also carries its log records.

    When the launcher is gone, the worker exits at once, since everything that it does is safe to cut short.
    """

    def __init__(self, connection: Connection) -> None:
        super().__init__()
        self._connection = connection
        self._sending = threading.Lock()
        self.inbox: queue.SimpleQueue[object] = queue.SimpleQueue()
        self.wake = threading.Event()
        threading.Thread(target=self._listen, name="channel", daemon=True).start()

    def send(self, message: object) -> None:
        with self._sending:
            try:
                self._connection.send(message)
            except OSError:
                os._exit(1)

    def post(self, message: object) -> None:
        self.inbox.put(message)
        self.wake.set()

    def emit(self, record: logging.LogRecord) -> None:
        record.msg = record.getMessage()
        record.args = None
        record.exc_info = None
        self.send(record)

    def _listen(self) -> None:
        try:
            while True:
                self.post(self._connection.recv())
        finally:
            os._exit(1)
