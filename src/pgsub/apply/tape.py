"""The place up to which a stream has been read. It can go back to a mark without restarting the stream."""

import time
from collections import deque

from pgsub.core.errors import Error
from pgsub.stream.reader import Piece, Stream

REWIND_BYTES = 32 << 20


class Tape:
    def __init__(self, stream: Stream) -> None:
        self.stream = stream
        self.block = b""
        self.at = 0  # The next message of the block starts at this offset.
        self.is_whole = True  # The block holds only whole transactions.
        self._rewound: deque[Piece] = deque()
        self._mark: tuple[bytes, int] | None = None
        self._since_mark: list[Piece] = []
        self._bytes_since_mark = 0

    @property
    def is_at_end(self) -> bool:
        return self.at == len(self.block)

    def mark(self) -> None:
        self._mark = self.block, self.at
        self._since_mark = []
        self._bytes_since_mark = 0

    def rewind(self) -> bool:
        """Returns False if too much has been read since the mark to be kept in memory."""
        if not self._mark:
            return False
        self.block, self.at = self._mark
        self._rewound.extendleft(reversed(self._since_mark))
        self.is_whole = False  # Whether the earlier block was whole is not known, and False is the safe answer.
        return True

    def advance(self, *, in_transaction: bool, deadline: float | None) -> bool:
        """Make the next piece of the stream the block. Returns False if the batch should end instead.

        Inside a transaction, this waits for as long as it takes. Between transactions, it waits until `deadline`, which
        is None while the batch is empty.
        """
        if not (piece := self._rewound.popleft() if self._rewound else self._next(in_transaction, deadline)):
            return False
        self.block, self.at, self.is_whole = piece.block, 0, piece.whole
        if self._mark:
            self._since_mark.append(piece)
            self._bytes_since_mark += len(piece.block)
            if self._bytes_since_mark >= REWIND_BYTES:
                self._mark, self._since_mark = None, []
        return True

    def _next(self, in_transaction: bool, deadline: float | None) -> Piece | None:
        if in_transaction or deadline is None:
            piece = self.stream.peek(None if in_transaction else 0)
        else:
            try:
                piece = self.stream.peek(max(0.0, deadline - time.monotonic()))
            except Error:
                return None  # Commit what has arrived. The next batch meets the same error.
            if piece and not piece.whole:
                return None  # Commit what has arrived, rather than hold it behind a large transaction.
        if piece:
            self.stream.pop()
        return piece
