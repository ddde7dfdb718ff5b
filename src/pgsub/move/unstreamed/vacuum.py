"""Vacuums the tables that a copy has left without a visibility map, so that index-only scans work.

Nothing here runs in the pause. VACUUM runs an index's functions as the table's owner.
"""

from pgsub.core.findings import Finding
from pgsub.move.unstreamed import upkeep
from pgsub.pg.sessions import Session

# A change clears a page's bit in the map, but not in relallvisible. COPY leaves up to 64 unused pages at the end,
# and no more than it has filled. Those never get a bit.
_IN_NEED = f"""
    SELECT label FROM ({upkeep.TABLES}) t
    WHERE relallvisible < 0.9 * greatest(pages - 64, pages / 2.0)
       OR pg_stat_get_dead_tuples(oid) > 50 + 0.1 * reltuples ORDER BY 1"""
# Each with the first version that has it.
_OPTIONS = {
    "TRUNCATE false": 12,  # To give empty pages back takes a lock that would stop the stream.
    "SKIP_DATABASE_STATS": 16,  # or each VACUUM would read all of pg_class
}


def where_needed(target: Session) -> list[Finding]:
    options = [option for option, since in _OPTIONS.items() if target.major >= since]
    command = f"VACUUM ({', '.join(options)})" if options else "VACUUM"
    return upkeep.run(target, command, upkeep.select(target, _IN_NEED), "index-only scans will be slow on")
