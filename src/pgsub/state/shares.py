"""The shares that several writers have committed of a batch whose own position is not stored yet.

Each writer adds its row in the transaction that holds its changes, and the commit of the position removes them all. So
rows are left only by a failure between those commits. `apply/shares.py` explains them.
"""

from dataclasses import dataclass
from typing import Any

from pgsub.core.lsn import Lsn
from pgsub.pg.sessions import State

# Parameters: the subscription, the batch's end, and the fields of a Share.
STORE = b"INSERT INTO pgsub.share VALUES ($1, $2, $3, $4, $5, $6)"
CLEAR = b"DELETE FROM pgsub.share WHERE subscription = $1"


@dataclass(frozen=True)
class Share:
    number: int
    writers: int
    rules: dict[str, Any]  # by relid
    trace: list[int]  # of the batch's end


def beyond(state: State, position: Lsn) -> list[Share]:
    query = "SELECT number, writers, rules, trace FROM pgsub.share WHERE subscription = $1 AND lsn > $2"
    return state.records(Share, query, position)


def clear(state: State) -> None:
    state.run(CLEAR.decode())
