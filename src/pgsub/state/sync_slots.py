"""Which tablesync slots the stored tables still need, and from which position."""

from collections.abc import Sequence

from pgsub.core.lsn import FOREVER, Lsn
from pgsub.pg.sessions import State


def needed(state: State) -> list[str]:
    """The slots that hold the changes since a finished copy, or since a committed chunk."""
    return state.column(
        """SELECT DISTINCT slot FROM pgsub.rel r WHERE subscription = $1 AND (state = 'f' OR EXISTS (
               SELECT FROM pgsub.chunk c WHERE (c.subscription, c.relid) = (r.subscription, r.relid)
                 AND copied_rows IS NOT NULL))""",
    )


def needed_by_others_from(state: State, slot: str, relids: Sequence[int]) -> Lsn:
    """The lowest position at which any other copied table stands in this slot. FOREVER if none does."""
    query = """SELECT lsn FROM pgsub.rel
               WHERE subscription = $1 AND slot = $2 AND relid <> ALL ($3::oid[]) AND state = 'f' AND lsn IS NOT NULL"""
    return Lsn(min(state.column(query, slot, list(relids)), default=FOREVER))
