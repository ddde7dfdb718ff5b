"""What to do about conflicts, and the exception for one that stops the stream."""

from collections import Counter
from dataclasses import dataclass
from enum import StrEnum, auto

from pgsub.core.errors import Error
from pgsub.pg.protocol.pgoutput import Begin
from pgsub.state.problems import ConflictKind, Resolution
from pgsub.state.store import Rel


class OnConflict(StrEnum):
    """What to do about a duplicate key: stop, keep the source's row, or keep the target's."""

    STOP = auto()
    SOURCE = auto()
    TARGET = auto()


class OnMissing(StrEnum):
    """What to do about an update of a row that the target lacks."""

    STOP = auto()
    SKIP = auto()
    INSERT = auto()


@dataclass(frozen=True)
class Policy:
    on_conflict: OnConflict = OnConflict.STOP
    on_missing: OnMissing = OnMissing.STOP


RESOLVED: dict[str | None, Policy] = {
    Resolution.SOURCE: Policy(OnConflict.SOURCE, OnMissing.INSERT),
    Resolution.TARGET: Policy(OnConflict.TARGET, OnMissing.SKIP),
}


@dataclass
class Rejection(Exception):
    """The target will not take a change of the transaction that `begin` opens."""

    error: Error
    begin: Begin
    rel: Rel
    kind: ConflictKind = ConflictKind.REJECTED
    key: str | None = None
    exact: bool = True  # If False, any transaction of the batch up to this one may be the cause.
    transaction: Counter[tuple[str, str]] | None = None  # If it was applied alone: its changes, by table and operation.
