"""Reads a slot's backlog through SQL, which spares the source the walsender's system calls for every message.

SQL moves a slot as it reads, before anything is applied. So it reads a temporary copy of the slot, one slice of WAL at
a time. A thread spools each slice at once, so that the source holds no snapshot while the target is slow.

This is only a shortcut. Whatever it fails at, or is bad at, it leaves to the walsender, from `position` on.
"""

import logging
import queue
import select
import threading
import time
from collections.abc import Callable, Generator, Mapping
from contextlib import ExitStack, closing, suppress

from psycopg import sql

from pgsub.core.errors import Blocked, Error, Transient
from pgsub.core.failpoints import Failpoint
from pgsub.core.lsn import NOWHERE, Lsn
from pgsub.pg.protocol import loop
from pgsub.pg.protocol.pgoutput import Keepalive, commit_before, encode_keepalive
from pgsub.pg.protocol.walsender import frame
from pgsub.pg.sessions import Session, commas
from pgsub.source import server, slots
from pgsub.stream.spool import BLOCK_BYTES, Spool

log = logging.getLogger(__name__)

# These four are in bytes of WAL. For each slice the source decodes again from the slot's restart position. So slices
# grow, and an old transaction that holds that position too far back ends the shortcut.
_SMALLEST_BACKLOG = 32 << 20
_FIRST_SLICE = 12 << 20
_LARGEST_SLICE = 128 << 20
_MOST_READ_AGAIN = 512 << 20
_GROWTH = 1.4  # A slice can be read only when it is whole, so the writer would wait for one that grew faster.
_LARGE_MESSAGE = 4096  # From this mean size on, spooling the bytes costs more than the system calls that it saves.
_SLICE_SECONDS = 60.0
_LIMIT_FILES = "SELECT set_config('temp_file_limit', '1GB', false) WHERE current_setting('temp_file_limit') = '-1'"
# A binary COPY starts with a header, and each row with a count of fields. The rest is a message after its length.
_COPY_HEADER = 19
_FIELD_COUNT = 2


def is_worth_it(source: Session, start: Lsn) -> bool:
    """Return whether the shortcut is safe and useful.

    The stream must have streaming on, since otherwise a transaction of any size would land in one slice.
    """
    return (
        server.position(source) - start >= _SMALLEST_BACKLOG
        and not server.has_decoding_bugs(source)
        and not server.is_standby(source)
        and not source.value("SELECT current_setting('synchronized_standby_slots', true)")  # A copy would not wait.
        and not server.idle_slot_timeout(source)  # The slot itself is idle meanwhile, and could be invalidated.
        and server.room(source).slots > slots.SPARE
    )


class Backlog:
    def __init__(self, connect: Callable[[], Session], slot: str, start: Lsn, options: Mapping[str, str]) -> None:
        """`options` are pgoutput's."""
        self.connect = connect
        self._slot = slot
        self._copy = f"{slot}_backlog"
        self._options = commas(sql.Literal(word) for option in options.items() for word in option)
        # Each slice comes with its end position. None says that no more will come.
        self._slices: queue.SimpleQueue[tuple[Spool, Lsn] | None] = queue.SimpleQueue()
        self._wanted = threading.Semaphore(2)  # At most two slices are on disk.
        self._stopped = False
        self.position = start  # Every commit before this has been yielded, and no other.
        self.confirmed = NOWHERE  # The slot itself may be advanced up to here.

    def blocks(self) -> Generator[bytes, None, None]:
        """Runs of the stream's messages. While there is none, an empty one comes a few times a second."""
        try:
            self._start()
            asked = time.monotonic()
            while time.monotonic() - asked < _SLICE_SECONDS:
                try:
                    arrived = self._slices.get(timeout=0.1)
                except queue.Empty:
                    yield b""
                    continue
                if not arrived:
                    return
                spool, end = arrived
                with closing(spool):
                    for block in spool.blocks():
                        at, committed = loop.scan(block, 0)
                        if committed >= 0:
                            self.position = commit_before(block, committed).end_lsn
                        yield block[:at]
                        if at < len(block):
                            return  # A streamed transaction begins here, and is left to the walsender.
                self.position = end
                yield frame(encode_keepalive(Keepalive(self.position, 0, False)))
                Failpoint.SLICE_READ.reach()
                self._wanted.release()
                asked = time.monotonic()
        finally:
            self._stopped = True
            self._wanted.release()
            with suppress(Error), self.connect() as session:
                slots.drop(session, self._copy)  # This also terminates the thread's connection.

    def _start(self) -> None:
        """The copy is made before the thread starts, so that it cannot appear after it was to be dropped."""
        with ExitStack() as opened:
            try:
                session = opened.enter_context(self.connect())
                # Values that compress well make a slice far larger than its WAL. Limit it, if the role may.
                with suppress(Blocked):
                    session.run(_LIMIT_FILES)
                slots.drop(session, self._copy)
                slots.copy(session, self._slot, self._copy)
            except Error as error:
                log.debug("the walsender reads the backlog: %s", error.message)
                self._slices.put(None)
            else:
                opened.pop_all()
                threading.Thread(target=self._fetch, args=[session], name="backlog", daemon=True).start()

    def _fetch(self, session: Session) -> None:
        try:
            with session:
                self._fetch_slices(session, self.position)
        except Error as error:
            log.debug("the walsender reads the rest of the backlog: %s", error.message)
        finally:
            self._slices.put(None)

    def _fetch_slices(self, session: Session, at: Lsn) -> None:
        advance = "SELECT pg_replication_slot_advance($1, $2)"
        restart, confirmed = self._copy_positions(session)
        if confirmed != at:
            session.run(advance, self._copy, at)
        size = _FIRST_SLICE
        goal = server.position(session)
        while at < goal and at - restart <= _MOST_READ_AGAIN:
            self._wanted.acquire()
            if self._stopped:
                return
            if self.confirmed - confirmed >= _LARGEST_SLICE:
                # Advance the real slot, so that the source may remove that WAL.
                confirmed = self.confirmed
                session.run(advance, self._slot, confirmed)
            # A short rest is not worth decoding the WAL before it once more.
            spool, messages = self._spooled(session, goal if goal - at < 1.5 * size else Lsn(at + size))
            restart, at = self._copy_positions(session)
            worth_continuing = spool.size < messages * _LARGE_MESSAGE
            self._slices.put((spool, at))
            if not worth_continuing:
                return
            size = min(_LARGEST_SLICE, int(_GROWTH * size))
            now = server.position(session)
            if now - at >= _SMALLEST_BACKLOG:
                goal = now

    def _copy_positions(self, session: Session) -> tuple[Lsn, Lsn]:
        query = "SELECT restart_lsn, confirmed_flush_lsn FROM pg_replication_slots WHERE slot_name = $1"
        restart, confirmed = session.rows(query, self._copy)[0]
        return restart, confirmed

    def _spooled(self, session: Session, end: Lsn) -> tuple[Spool, int]:
        """The messages of the commits up to a position, and their number."""
        spool = Spool(0)
        header = _COPY_HEADER
        ended = False
        warnings: list[object] = []
        session.conn.add_notice_handler(warnings.append)
        query = sql.SQL("COPY (SELECT data FROM pg_logical_slot_get_binary_changes({}, {}, NULL, {})) TO STDOUT BINARY")
        session.start_copy(query.format(self._copy, str(end), self._options))
        with session.errors():
            while not ended:
                block, count, ended = loop.pull(session.pgconn, False, BLOCK_BYTES, _FIELD_COUNT)
                if count:
                    block = block[header:]
                    header = 0
                elif not ended:
                    session.poll(select.POLLIN)
                if block:
                    spool.append(spool.xid, block)
            messages = session.finish()
        session.conn.remove_notice_handler(warnings.append)
        if warnings:  # Version 18 only warns when it leaves out the changes of a missing publication.
            raise Transient("the source has warned of something")
        spool.flush()
        return spool, messages
