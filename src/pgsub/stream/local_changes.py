"""`--origin none`: takes out of a stream the changes that replication has written on the source.

Such a transaction says so before its first change. It has an Origin message, or else the logical message of
`write/origins.py`. From 16 on the source leaves out those that have an origin itself.

Before 16, the stream must not have transactions in progress. The source takes the origin of such a transaction from its
first record, and a TRUNCATE's first has none.

The transaction's other messages stay. The source sends a Relation only once, and later transactions rely on it.
"""

from pgsub.pg.protocol import loop
from pgsub.pg.protocol.pgoutput import Kind, Message, StreamAbort, StreamCommit, StreamStart, decode
from pgsub.pg.protocol.walsender import unframe

MARK = "pgsub.replicated"  # the prefix of that logical message
OLDEST_SOURCE = 14  # Earlier versions cannot send logical messages.
OLDEST_STREAMING = 16

_CHANGES = bytes([Kind.INSERT, Kind.UPDATE, Kind.DELETE, Kind.TRUNCATE])
_ORDINARY = _CHANGES + bytes([Kind.BEGIN, Kind.COMMIT])  # These say nothing new until a transaction is replicated.
_XID_BYTES = 4


def options(major: int) -> dict[str, str]:
    """What to ask of pgoutput."""
    return {"messages": "true"} | ({"origin": "none"} if major >= 16 else {})


class LocalChanges:
    """Filters one stream as it arrives, so the parts of streamed transactions may alternate."""

    def __init__(self) -> None:
        self._is_replicated = False  # the transaction that the next change belongs to
        self._streaming: int | None = None  # The xid between a StreamStart and its StreamStop.
        self._replicated_streams: set[int] = set()

    def of(self, block: bytes) -> bytes:
        """Return the block without replicated changes, and without any logical message."""
        kept = []
        at = 0
        while at < len(block):
            if self._is_replicated:
                at = loop.skip(block, at, _CHANGES)
            else:
                start, at = at, loop.skip(block, at, _ORDINARY)
                kept.append(block[start:at])
            if at < len(block):
                message, end = unframe(block, at)
                if self._note(message):
                    kept.append(block[at:end])
                at = end
        return b"".join(kept)

    def _note(self, data: bytes) -> bool:
        """Follow the stream through a message that is no change. Returns whether that message stays."""
        match data[0]:
            case Kind.BEGIN:
                self._is_replicated = False
            case Kind.ORIGIN:
                self._mark()
                return False
            case Kind.MESSAGE:
                message = decode(data[:1] + data[1 + _XID_BYTES :] if self._streaming else data)
                if isinstance(message, Message) and message.transactional and message.prefix == MARK.encode():
                    self._mark()
                return False
            case Kind.STREAM_STOP:
                self._streaming = None
            case Kind.STREAM_START | Kind.STREAM_COMMIT | Kind.STREAM_ABORT:
                self._note_stream(data)
        return True

    def _note_stream(self, data: bytes) -> None:
        match decode(data):
            case StreamStart(xid):
                self._streaming = xid
                self._is_replicated = xid in self._replicated_streams
            case StreamCommit(xid) | StreamAbort(_, xid):  # The abort of a subtransaction names that one's xid.
                self._replicated_streams.discard(xid)

    def _mark(self) -> None:
        self._is_replicated = True
        if self._streaming:
            self._replicated_streams.add(self._streaming)
