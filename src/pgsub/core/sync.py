"""The states of a table and the handover between its tablesync worker and the apply worker.

Every position is a boundary: "at X" means that all commits whose record starts before X are done. With C the position
of the copy's snapshot and S the position at which tablesync stopped, a commit belongs to

    the copy        if      final_lsn < C
    tablesync       if C <= final_lsn < S
    apply           if S <= final_lsn

Apply passes over a table's changes until it knows S, so S must not be below any position that apply has passed.

Apply ahead: tablesync asks at 10 while apply stands at 20. Apply offers 20 and waits. Tablesync applies up to 20 and
stores S = 20, and the table is READY at once.

Tablesync ahead: it asks at 20 while apply stands at 10. The offer is 20, which it stores as S. Apply goes on, still
passing over that table's commits below 20, and sets READY when it gets there.
"""

from enum import StrEnum

from pgsub.core.lsn import Lsn


class TableState(StrEnum):
    """A table's state, with the codes of `pg_subscription_rel`."""

    INIT = "i"
    DATASYNC = "d"
    FINISHEDCOPY = "f"
    SYNCWAIT = "w"
    CATCHUP = "c"
    SYNCDONE = "s"
    READY = "r"


# The states from which each state may be entered. SYNCWAIT and CATCHUP last only as long as the worker does, and the
# stored state stays FINISHEDCOPY meanwhile. INIT is entered from anywhere by a resync.
ENTERED_FROM: dict[TableState, tuple[TableState, ...]] = {
    TableState.INIT: tuple(TableState),
    TableState.DATASYNC: (TableState.INIT, TableState.DATASYNC),
    TableState.FINISHEDCOPY: (TableState.DATASYNC,),
    TableState.SYNCWAIT: (TableState.FINISHEDCOPY,),
    TableState.CATCHUP: (TableState.FINISHEDCOPY, TableState.SYNCWAIT),
    TableState.SYNCDONE: (TableState.FINISHEDCOPY, TableState.CATCHUP),
    TableState.READY: (TableState.SYNCDONE,),
}


def handed_over(state: TableState) -> bool:
    """Whether S is known, so that apply owns the table's commits from there on."""
    return state in (TableState.SYNCDONE, TableState.READY)


def offer(applied: Lsn, synced: Lsn) -> Lsn:
    """Where tablesync must stop: neither worker can go back."""
    return max(applied, synced)


def owns(since: int, final_lsn: int) -> bool:
    """Whether a worker that took a table over at `since` applies the commit that starts at `final_lsn`."""
    return final_lsn >= since


def becomes_ready(state: TableState, sync_lsn: Lsn, applied: Lsn) -> bool:
    return state is TableState.SYNCDONE and applied >= sync_lsn
