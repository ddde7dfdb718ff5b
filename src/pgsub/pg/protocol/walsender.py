"""The walsender's envelope around pgoutput, and the blocks in which pgsub passes messages on.

A block is one bytes object with a run of messages, each preceded by its length.
"""

import struct
import time
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta

from pgsub.pg.protocol.pgoutput import damaged

XLOGDATA_HEADER = 25  # The header is skipped, since the positions in it are not monotonic.
_EPOCH = datetime(2000, 1, 1, tzinfo=UTC)


def timestamp(microseconds: int) -> datetime:
    return _EPOCH + timedelta(microseconds=microseconds)


def status_update(received: int, flushed: int, reply_requested: bool) -> bytes:
    """Encode a Standby Status Update. The slot moves to `flushed`; zero leaves it where it is."""
    now = int((time.time() - _EPOCH.timestamp()) * 1e6)
    return struct.pack("!cQQQq?", b"r", received, flushed, flushed, now, reply_requested)


def frame(message: bytes) -> bytes:
    return len(message).to_bytes(4) + message


def unframe(block: bytes, at: int) -> tuple[bytes, int]:
    """The message that starts at an offset, and the offset after it."""
    end = at + 4 + int.from_bytes(block[at : at + 4])
    if not at + 4 < end <= len(block):
        raise damaged()
    return block[at + 4 : end], end


def messages(block: bytes) -> Iterator[bytes]:
    at = 0
    while at < len(block):
        message, at = unframe(block, at)
        yield message
