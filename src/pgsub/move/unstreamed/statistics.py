"""Gives the planner the statistics that no copy has left. Nothing here runs in the pause.

Autovacuum never analyzes a partitioned table, nor a parent for its children's sake. It would come to a materialized
view or an unlogged table only after the application has planned its first queries.
"""

from collections.abc import Iterator

from pgsub.core.codes import Code
from pgsub.core.errors import Error
from pgsub.core.findings import Finding, warning
from pgsub.model.reading import USER_SCHEMA
from pgsub.pg.sessions import Session
from pgsub.state import overview
from pgsub.target import settings

# ANALYZE of a partitioned table covers those below it.
_PARENTS = """
    WITH RECURSIVE above (oid) AS (
        SELECT unnest($1::oid[])
        UNION SELECT inhparent FROM pg_inherits JOIN above ON inhrelid = above.oid)
    SELECT c.oid::regclass::text FROM above JOIN pg_class c ON c.oid = above.oid
    WHERE relhassubclass AND NOT relispartition AND pg_has_role(relowner, 'USAGE') ORDER BY 1"""
_FILLED_BY_CUTOVER = f"""
    SELECT c.oid::regclass::text FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
    WHERE (relkind = 'm' AND relispopulated OR relkind = 'r' AND relpersistence = 'u') AND {USER_SCHEMA}
      AND pg_has_role(relowner, 'USAGE')
      AND NOT EXISTS (SELECT FROM pg_stats WHERE (schemaname, tablename) = (nspname, relname)) ORDER BY 1"""


def of_parents(target: Session) -> list[Finding]:
    """Analyze the partitioned tables and inheritance parents above the subscription's tables."""
    return list(_analyze(target, target.column(_PARENTS, overview.target_oids(target.state))))


def of_the_rest(target: Session) -> list[Finding]:
    """Analyze the materialized views and unlogged tables that have no statistics."""
    return list(_analyze(target, target.column(_FILLED_BY_CUTOVER)))


def _analyze(target: Session, labels: list[str]) -> Iterator[Finding]:
    """Call this outside a transaction, so that each partition is unlocked as soon as it has been analyzed."""
    if not labels:
        return
    known = settings.of(target)
    target.set(**known.source, lock_timeout="10s")  # an index's function may need the search path
    for label in labels:
        try:
            target.run(f"ANALYZE {label}")
        except Error as error:
            if target.lost:
                raise
            yield warning(
                Code.SLOW, f"the planner has no statistics of {label}: {error.message}", target=f"ANALYZE {label};"
            )
    target.set(**known.pinned, lock_timeout="0")
