"""Gives the planner the statistics that no copy has left. Nothing here runs in the pause.

Autovacuum never analyzes a partitioned table, nor a parent for its children's sake. It would come to a materialized
view or an unlogged table only after the application has planned its first queries.
"""

from pgsub.core.findings import Finding
from pgsub.move.unstreamed import upkeep
from pgsub.pg.sessions import Session

# ANALYZE of a partitioned table covers those below it.
_PARENTS = """
    WITH RECURSIVE above (oid) AS (
        SELECT unnest($1::oid[])
        UNION SELECT inhparent FROM pg_inherits JOIN above ON inhrelid = above.oid)
    SELECT c.oid::regclass::text FROM above JOIN pg_class c ON c.oid = above.oid
    WHERE relhassubclass AND NOT relispartition AND pg_has_role(relowner, 'USAGE') ORDER BY 1"""
# A table may have come without statistics, have got an object since that needs its own, or have changed much.
_IN_NEED = f"""
    SELECT label FROM ({upkeep.TABLES}) t
    WHERE pg_stat_get_mod_since_analyze(oid) > 50 + 0.1 * reltuples OR oid IN (
        SELECT owner FROM (
            SELECT oid AS owner, relnamespace, relname FROM pg_class WHERE relkind IN ('r', 'm')
            UNION ALL SELECT indrelid, relnamespace, relname FROM pg_index JOIN pg_class c ON c.oid = indexrelid
            WHERE indexprs IS NOT NULL) analyzed JOIN pg_namespace n ON n.oid = relnamespace
        WHERE NOT EXISTS (  -- As a join, this would go through all of pg_stats for each table.
            SELECT FROM pg_stats WHERE (schemaname, tablename) = (nspname, relname) AND NOT inherited OFFSET 0))"""
_LACKS_EXTENDED = """
    OR oid IN (SELECT stxrelid FROM pg_statistic_ext JOIN pg_namespace n ON n.oid = stxnamespace WHERE NOT EXISTS (
        SELECT FROM pg_stats_ext WHERE (statistics_schemaname, statistics_name) = (nspname, stxname)))"""


def of_parents(target: Session) -> list[Finding]:
    """Analyze the partitioned tables and inheritance parents above the subscription's tables."""
    return _analyze(target, _PARENTS)


def of_the_rest(target: Session) -> list[Finding]:
    """Analyze the tables and materialized views whose statistics are missing or outdated."""
    return _analyze(target, _IN_NEED + _LACKS_EXTENDED * (target.major >= 12))


def _analyze(target: Session, query: str) -> list[Finding]:
    return upkeep.run(target, "ANALYZE", upkeep.select(target, query), "the planner has no statistics of")
