"""Puts a slot's messages in commit order. It drops no committed change, and knows nothing of tables or sockets.

It cuts the stream at commits, and spools transactions that are streamed while in progress. A transaction that is known
to have committed need not be spooled: it can be passed on early, between its StreamStart and its StreamCommit. That
holds only if no other commit comes before its own and no part of it was rolled back. Otherwise TooEarly is raised.

Servers 14 to 18 send no StreamAbort for a subtransaction that they have streamed from their own spill file. So before a
streamed transaction's commit is passed on, the source is asked what has become of its subtransactions.
"""

from array import array
from collections.abc import Callable, Sequence

from pgsub.core.errors import Transient
from pgsub.core.failpoints import Failpoint
from pgsub.pg.protocol import loop
from pgsub.pg.protocol.pgoutput import (
    Begin,
    Keepalive,
    StreamAbort,
    StreamCommit,
    StreamStart,
    StreamStop,
    damaged,
    decode,
    encode_begin,
    encode_commit,
)
from pgsub.pg.protocol.walsender import frame, unframe
from pgsub.stream.spool import Spool

LARGE_TRANSACTION_BYTES = 2 << 20


class TooEarly(Transient):
    """A transaction that was passed on early cannot be applied that way. It must be read again, and spooled."""

    def __init__(self, *_: str) -> None:
        super().__init__("a large transaction was applied too early")


class SilentAbort(Transient):
    """A streamed transaction holds changes that were rolled back. It must be read again, with streaming off."""

    def __init__(self, *_: str) -> None:
        super().__init__("the source has streamed changes that were rolled back")


class Sequencer:
    def __init__(
        self,
        put: Callable[[bytes, bool], None],
        on_keepalive: Callable[[Keepalive], None],
        may_be_early: Callable[[int], bool],
        any_aborted: Callable[[Sequence[int]], bool],
    ) -> None:
        """`put` gets each block, and whether it is whole transactions. The last two are asked about xids."""
        self._put = put
        self._on_keepalive = on_keepalive
        self._may_be_early = may_be_early
        self._any_aborted = any_aborted
        self._held: list[bytes] = []  # These are the messages of a transaction whose Commit has not arrived.
        self._held_bytes = 0
        self._large = False
        self._spools: dict[int, Spool] = {}
        self._streaming: int | None = None  # The xid between a StreamStart and its StreamStop.
        self._early: int | None = None  # The xid of the transaction that is being passed on early.
        self._early_subxids = array("I")

    def close(self) -> None:
        for spool in self._spools.values():
            spool.close()

    def digest(self, block: bytes) -> None:
        """Take the next block of the stream, and pass on whatever is then in commit order."""
        at = 0
        while at < len(block):
            start = at
            if self._streaming:
                run, subxid, at = loop.unstream(block, at)
                if self._early:
                    self._put(run, False)
                    if run and subxid != self._early:
                        self._early_subxids.append(subxid)
                elif run:
                    self._spools[self._streaming].append(subxid, run)
            else:
                at, committed = loop.scan(block, at)
                if self._early and at > start:
                    raise TooEarly
                if committed >= 0:
                    self._put(b"".join([*self._held, block[start:committed]]), not self._large)
                    self._held = []
                    self._held_bytes = 0
                    self._large = False
                self._hold(block[max(start, committed) : at])
            if at == start:
                message, at = unframe(block, at)
                self._control(message)

    def _hold(self, block: bytes) -> None:
        if block:
            self._held.append(block)
            self._held_bytes += len(block)
            if self._large or self._held_bytes > LARGE_TRANSACTION_BYTES:
                self._put(b"".join(self._held), False)
                self._held = []
                self._held_bytes = 0
                self._large = True

    def _require_committed(self, subxids: Sequence[int]) -> None:
        if subxids and self._any_aborted(subxids):
            raise SilentAbort

    def _control(self, data: bytes) -> None:
        # Most control messages are valid only between transactions.
        between = not (self._held or self._large or self._early)
        match decode(data):
            case Keepalive() as keepalive:
                self._on_keepalive(keepalive)
                if between:
                    self._put(frame(data), True)
            case StreamStart(xid, True) if between and not self._spools and self._may_be_early(xid):
                self._streaming = self._early = xid
                self._put(frame(data), False)
            case StreamStart(xid, False) if xid == self._early:
                self._streaming = xid
            case StreamCommit(xid) if xid == self._early:
                self._require_committed(self._early_subxids)
                self._early = None
                self._early_subxids = array("I")
                self._put(frame(data), False)
            case StreamStart() | StreamCommit() | StreamAbort() if self._early:
                raise TooEarly
            case StreamStart(xid, first) if between and first != (xid in self._spools):
                if first:
                    self._spools[xid] = Spool(xid)
                self._streaming = xid
            case StreamStop():
                self._streaming = None
                Failpoint.SPOOL_WRITTEN.reach()
            case StreamAbort(xid, subxid):
                if xid in self._spools and xid == subxid:
                    self._spools.pop(xid).close()
                elif xid in self._spools:
                    self._spools[xid].abort(subxid)
            case StreamCommit(xid, commit) if between and xid in self._spools:
                self._require_committed(self._spools[xid].subxids)
                self._put(frame(encode_begin(Begin(commit.final_lsn, commit.time, xid))), False)
                for block in self._spools[xid].blocks():
                    self._put(block, False)
                self._put(frame(encode_commit(commit)), False)
                self._spools.pop(xid).close()
            case _ if self._streaming and data.startswith(b"O"):
                pass  # An Origin message is of no use here.
            case _:
                raise damaged()
