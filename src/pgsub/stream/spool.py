"""Keeps messages on disk: a transaction that is streamed while in progress, or a slice of a backlog.

A spool need not survive a crash, since nothing in it is confirmed to the source before it has been applied.
"""

import tempfile
from array import array
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from pgsub.core.errors import Blocked
from pgsub.pg.protocol.walsender import frame

BLOCK_BYTES = 1 << 20


class Spool:
    """The file has no name, so it is gone once it is closed or the process dies."""

    def __init__(self, xid: int) -> None:
        self.xid = xid
        self.size = 0
        # These say where each run of a subtransaction's changes starts. They are arrays, since every row may have one.
        self.subxids = array("I")
        self._offsets = array("Q")
        with _disk():
            self._file = tempfile.TemporaryFile(prefix="pgsub-spool-")  # noqa: SIM115

    def append(self, subxid: int, block: bytes) -> None:
        if subxid != self.xid and (not self.subxids or self.subxids[-1] != subxid):
            self.subxids.append(subxid)
            self._offsets.append(self.size)
        with _disk():
            self.size += self._file.write(frame(block))

    def flush(self) -> None:
        with _disk():
            self._file.flush()

    def abort(self, subxid: int) -> None:
        """Cut the file at a subtransaction's first change. All that follows belongs to it, or to one nested in it."""
        if subxid in self.subxids:
            first = self.subxids.index(subxid)
            self.size = self._offsets[first]
            del self.subxids[first:], self._offsets[first:]
            with _disk():
                self._file.truncate(self.size)
                self._file.seek(self.size)

    def blocks(self) -> Iterator[bytes]:
        with _disk():
            self._file.seek(0)
            parts: list[bytes] = []
            held = 0
            while length := int.from_bytes(self._file.read(4)):
                parts.append(self._file.read(length))
                held += length
                if held >= BLOCK_BYTES:
                    yield b"".join(parts)
                    parts = []
                    held = 0
            yield b"".join(parts)

    def close(self) -> None:
        with suppress(OSError):
            self._file.close()


@contextmanager
def _disk() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Blocked(
            f"cannot spool a large transaction in {tempfile.gettempdir()}: {error.strerror}",
            "Nothing is lost: the source sends the transaction again.",
            "Free space there, or start pgsub with TMPDIR set to a larger disk.",
        ) from None
