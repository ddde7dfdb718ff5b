"""What the engine does next, and what each kind of failure changes about that. Nothing here does any I/O.

    mode       when                                             the next batch
    ORDINARY   nothing is known of what lies ahead              takes all that has arrived
               a suspect or a schema change lies ahead          takes all that has arrived before it
    SUSPECT    the stream stands among the suspects             takes one transaction, so a rejection is exact
    CLEARED    the stored position has passed the suspects      none: the stream starts again, in the binary format
    SCHEMA     the stream stands at a schema change             takes that transaction, with the follower

A batch that fails is rolled back, and the stream is read again from the stored position. `Modes.after` is the table of
what has been learnt by then.
"""

from dataclasses import dataclass, replace
from enum import Enum, Flag, auto

from pgsub.apply.batch_writer import SchemaChange
from pgsub.apply.binding import NeedsText
from pgsub.apply.crew import NeedsOneWriter
from pgsub.apply.policy import Rejection
from pgsub.core.lsn import Lsn
from pgsub.stream.sequencer import SilentAbort, TooEarly


class Mode(Enum):
    ORDINARY = auto()
    SUSPECT = auto()
    CLEARED = auto()
    SCHEMA = auto()


class Shortcut(Flag):
    """Each is given up for good the first time that it fails, since the cause would recur."""

    BINARY = auto()  # Values travel in the binary format.
    STREAMING = auto()  # The source sends a large transaction while it is in progress.
    BEFORE_COMMIT = auto()  # Such a transaction is written as it arrives, if it has committed already.


Setback = SchemaChange | Rejection | NeedsText | SilentAbort | TooEarly | NeedsOneWriter
SETBACKS = (SchemaChange, Rejection, NeedsText, SilentAbort, TooEarly, NeedsOneWriter)


@dataclass(frozen=True)
class Suspects:
    """A range of commit positions with a rejected transaction in it."""

    first: Lsn
    last: Lsn
    resolution: str | None = None  # What a user has decided about it.


@dataclass(frozen=True)
class Modes:
    given_up: Shortcut = Shortcut(0)  # noqa: RUF009
    suspects: Suspects | None = None
    change_at: Lsn | None = None  # The next transaction with a schema change commits here.

    def allows(self, shortcut: Shortcut) -> bool:
        """Suspects are read as text and after their commit, since a report quotes a key and a commit position."""
        return shortcut not in self.given_up and not (self.suspects and shortcut is not Shortcut.STREAMING)

    def next(self, position: Lsn, stored: Lsn, limit: Lsn) -> tuple[Mode, Lsn]:
        """Return the next batch's mode, and the position below which it takes commits."""
        if self.change_at is not None and self.change_at <= position < limit:
            return Mode.SCHEMA, Lsn(self.change_at + 1)
        return self.for_rows(position, stored, min(limit, self.change_at or limit))

    def for_rows(self, position: Lsn, stored: Lsn, limit: Lsn) -> tuple[Mode, Lsn]:
        """The same, with schema changes left aside. The follower's transaction may be a suspect too."""
        if not self.suspects:
            return Mode.ORDINARY, limit
        if stored > self.suspects.last:
            return Mode.CLEARED, limit
        if position >= self.suspects.first:
            return Mode.SUSPECT, min(limit, Lsn(self.suspects.last + 1))
        return Mode.ORDINARY, min(limit, self.suspects.first)

    def after(self, setback: Setback, stored: Lsn) -> "Modes":
        match setback:
            case SchemaChange(final_lsn=final_lsn):
                return replace(self, change_at=final_lsn)
            case Rejection(begin=begin, exact=exact):
                return replace(self, suspects=Suspects(begin.final_lsn if exact else stored, begin.final_lsn))
            case NeedsText():
                return replace(self, given_up=self.given_up | Shortcut.BINARY)
            case SilentAbort():
                return replace(self, given_up=self.given_up | Shortcut.STREAMING)
            case TooEarly():
                return replace(self, given_up=self.given_up | Shortcut.BEFORE_COMMIT)
            case NeedsOneWriter():
                return self  # The crew knows to pass the next batches up.
