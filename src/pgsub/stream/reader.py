"""Reads a slot's messages off the socket in a thread, and queues them for the thread that writes to the target.

The queue is bounded. While it is full, the reader still sends feedback, so that the walsender does not time out. The
slot moves only to positions that the writer has passed to `confirm`.
"""

import logging
import select
import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import closing
from typing import NamedTuple

from psycopg import sql
from psycopg.errors import Diagnostic

from pgsub.core.errors import Error, Refused, Transient, explain
from pgsub.core.lsn import FOREVER, NOWHERE, Lsn
from pgsub.pg.protocol import loop
from pgsub.pg.protocol.pgoutput import Keepalive
from pgsub.pg.protocol.walsender import status_update
from pgsub.pg.sessions import Session
from pgsub.source import publication, slots
from pgsub.stream import backlog, local_changes
from pgsub.stream.backlog import Backlog
from pgsub.stream.local_changes import LocalChanges
from pgsub.stream.sequencer import Sequencer
from pgsub.stream.spool import BLOCK_BYTES

log = logging.getLogger(__name__)

QUEUE_BYTES = 16 << 20
FEEDBACK_SECONDS = 1.0
SILENCE_SECONDS = 60.0
# The walsender sends each message by itself. While the reader sleeps, TCP joins them into large packets, which halves
# the source's work. It sleeps only after a burst of many messages, and in proportion to that.
_SLEEP_PER_MESSAGE = 20e-6
_FLOOD = 50
_BURST_SECONDS = 0.005
_LONGEST_SLEEP = 0.025
# The source sends nothing of a large transaction before it has decoded this much of it. A configured value is kept.
_STREAM_SOONER = """SELECT set_config(name, '16MB', false) FROM pg_settings
                    WHERE name = 'logical_decoding_work_mem' AND source = 'default'"""


class Piece(NamedTuple):
    """A block of messages. `whole` is False if it belongs to a transaction that is too large to hold back."""

    block: bytes
    whole: bool


class Stream:
    def __init__(
        self,
        replication: Session,
        arrived: threading.Event,
        early: Callable[[int], bool] = lambda _: False,
        any_aborted: Callable[[Sequence[int]], bool] = lambda _: False,
    ) -> None:
        """Takes over the connection.

        `arrived` is set whenever there is something urgent to take. The rest is for the Sequencer.
        """
        self._sequencer = Sequencer(self._put, self._keepalive, early, any_aborted)
        self._session = replication
        self._arrived = arrived
        self._thread = threading.Thread(target=self._run, name="reader", daemon=True)
        self._changed = threading.Condition()
        self._hangup, self._hung_up = socket.socketpair()  # Writing to this pair wakes the reader from its poll.
        self._pieces: deque[Piece] = deque()
        self._queued = 0
        self._failure: Error | None = None
        self._closing = False
        self._confirmed = self._received = NOWHERE
        self._feedback_due = 0.0
        self._backlog: Backlog | None = None  # This is set until the walsender takes over.
        self._local: LocalChanges | None = None
        self.limit = FOREVER  # For now, the writer takes no commit from this position on.
        self._woken_for = FOREVER

    def start(
        self,
        source: Session,
        slot: str,
        stored: Lsn,
        publications: Sequence[str],
        *,
        binary: bool,
        streaming: bool = True,
        local_only: bool = False,
        connect: Callable[[], Session] | None = None,
    ) -> None:
        """Stream from the position stored on the target. With `connect`, a backlog may be read through SQL first.

        `local_only` leaves out the changes that replication has written on the source.
        """
        self._slot = slot
        streaming &= source.major >= (local_changes.OLDEST_STREAMING if local_only else 14)
        self._options = {"proto_version": "2", "streaming": "on"} if streaming else {"proto_version": "1"}
        self._options |= {"binary": "true"} if binary else {}
        if local_only:
            self._options |= local_changes.options(source.major)
            self._local = LocalChanges()
        self._options["publication_names"] = ",".join(sql.Identifier(name).as_string() for name in publications)
        try:
            if absent := publication.absent(source, publications):
                raise Refused(f"the publication {absent[0]} is missing on the source")
            slots.require(source, slot, stored)
            slots.release(source, slot)
            if connect and streaming and backlog.is_worth_it(source, stored):
                self._backlog = Backlog(connect, slot, stored, self._options)
            else:
                self._start_replication(source, stored)
        except BaseException:
            self.close()
            raise
        self._thread.start()

    def _start_replication(self, source: Session, start: Lsn) -> None:
        session = self._session
        session.conn.add_notice_handler(self._notice)
        # A full queue may keep the reader from reading for any time, so only its feedback tells that it lives.
        session.set(lock_timeout="0")
        if "streaming" in self._options:
            session.run(_STREAM_SOONER)
        if session.major >= 12:
            session.set(tcp_user_timeout="0", wal_sender_timeout=f"{SILENCE_SECONDS:.0f}s")
        # The grammar of replication commands has no E'' strings.
        options = ", ".join("{} '{}'".format(name, value.replace("'", "''")) for name, value in self._options.items())
        command = sql.SQL("START_REPLICATION SLOT {} LOGICAL {} ({})")
        session.start_copy(command.format(sql.Identifier(self._slot), sql.SQL(str(start)), sql.SQL(options)))
        # If the slot is ahead of `start`, the server silently starts from there. So check it again, now that this
        # connection has the slot and nobody else can move it.
        slots.require(source, self._slot, start)

    def peek(self, seconds: float | None) -> Piece | None:
        """The next piece, if one comes in time. Raises the reader's error once all before it has been taken."""
        with self._changed:
            self._changed.wait_for(lambda: self._pieces or self._failure, seconds)
            if not self._pieces and self._failure:
                raise self._failure
            return self._pieces[0] if self._pieces else None

    def pop(self) -> None:
        with self._changed:
            self._queued -= len(self._pieces.popleft().block)
            self._changed.notify_all()

    def confirm(self, position: Lsn) -> None:
        """Let the source forget what lies before a position, which must be durable on the target."""
        if position > self._confirmed:
            self._confirmed = position
            self._feedback_due = 0.0

    def close(self) -> None:
        """Sends the last confirmation and hangs up. Ending the COPY politely would wait for a whole transaction."""
        with self._changed:
            self._closing = True
            self._changed.notify_all()
        self._hangup.send(b"!")
        if self._thread.is_alive():
            self._thread.join()
        for each in (self._session, self._hangup, self._hung_up):
            each.close()

    def _notice(self, notice: Diagnostic) -> None:
        if notice.source_function == "LoadPublications":
            # Version 18 only warns of a missing publication, and goes on without its changes.
            self._failure = Refused(f"the source is leaving changes out: {notice.message_primary}")
        elif notice.sqlstate == "55000":  # The walsender is waiting for one of synchronized_standby_slots.
            log.warning("the source says: %s", notice.message_primary)

    def _run(self) -> None:
        failure: Error = Transient("the stream is closed")
        try:
            with self._session.errors():
                if self._backlog:
                    self._read_backlog(self._backlog)
                self._read()
        except Exception as error:
            failure = explain(error)
        self._sequencer.close()
        self._session.close()  # Close it now, so that neither the slot nor the source's shutdown waits for the writer.
        with self._changed:
            self._failure = self._failure or failure
            self._changed.notify_all()
        self._arrived.set()

    def _read_backlog(self, backlog: Backlog) -> None:
        """Read the backlog through SQL, then start the walsender.

        The walsender is started even if the stream is closing, since it carries the last confirmation to the slot.
        """
        with closing(backlog.blocks()) as blocks:
            for block in blocks:
                self._digest(block)
                if self._closing:
                    break
        # The walsender first decodes the backlog again, which slows the writer. If --endpos or a hold lies inside the
        # backlog, nothing needs it before the queue is empty.
        with self._changed:
            self._changed.wait_for(
                lambda: self._closing or not self._pieces or backlog.position < self.limit, SILENCE_SECONDS / 4
            )
        with backlog.connect() as source:
            slots.release(source, self._slot)
            self._start_replication(source, backlog.position)
        self._backlog = None

    def _read(self) -> None:
        last_heard = burst_began = time.monotonic()
        burst = 0
        poller = select.poll()
        for descriptor in (self._session.pgconn.socket, self._hung_up.fileno()):
            poller.register(descriptor, select.POLLIN)
        while not self._closing:
            block, count, ended = loop.pull(self._session.pgconn, True, BLOCK_BYTES)
            if self._failure:
                return
            self._digest(block)
            if ended:
                self._session.finish()
                raise Transient("the source has ended the stream")
            if block:
                last_heard = time.monotonic()
            elif time.monotonic() - last_heard > SILENCE_SECONDS:
                # Before 16, a walsender sends nothing while it decodes a large rewrite.
                if not self._session.is_computing():
                    raise Transient(f"the source has sent nothing for {SILENCE_SECONDS:.0f} s")
                last_heard = time.monotonic()
            self._feedback()
            burst += count
            if len(block) >= BLOCK_BYTES:
                continue
            if burst >= _FLOOD:
                time.sleep(min(_LONGEST_SLEEP, burst * _SLEEP_PER_MESSAGE))
            else:
                poller.poll(200)
            if burst >= _FLOOD or time.monotonic() - burst_began > _BURST_SECONDS:
                burst = 0
                burst_began = time.monotonic()
        self._feedback()

    def _digest(self, block: bytes) -> None:
        self._sequencer.digest(self._local.of(block) if self._local else block)

    def _feedback(self) -> None:
        if self._backlog:
            self._backlog.confirmed = self._confirmed
        elif time.monotonic() >= self._feedback_due:
            self._feedback_due = time.monotonic() + FEEDBACK_SECONDS
            self._session.put_copy(status_update(self._received, self._confirmed, True))

    def _keepalive(self, keepalive: Keepalive) -> None:
        self._received = max(self._received, keepalive.wal_end)
        if keepalive.reply_requested:
            # A source that is shutting down waits until a flush position reaches its end, unless it has none.
            self._session.put_copy(status_update(self._received, NOWHERE, False))

    def _put(self, block: bytes, whole: bool) -> None:
        while block:
            with self._changed:
                if self._changed.wait_for(lambda: self._queued < QUEUE_BYTES or self._closing, FEEDBACK_SECONDS):
                    if self._closing:
                        return
                    self._pieces.append(Piece(block, whole))
                    self._queued += len(block)
                    self._changed.notify_all()
                    break
            # A walsender that cannot send holds up its server's shutdown, and says nothing of it.
            if self._session.is_shutting_down():
                raise Transient("the source is shutting down")
            self._feedback()
        if self._is_worth_waking(block):
            self._arrived.set()
        self._feedback()

    def _is_worth_waking(self, block: bytes) -> bool:
        """A commit in any database of the server brings a keepalive. Only the one that reaches the limit is urgent."""
        if self._backlog or block[4:5] != b"k":
            return True
        limit = self.limit
        if self._received < limit or limit == self._woken_for:
            return False
        self._woken_for = limit
        return True
