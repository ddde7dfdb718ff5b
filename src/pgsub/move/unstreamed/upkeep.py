"""What VACUUM and ANALYZE have in common: the target's tables that they are for, and how they are run."""

from pgsub.core.codes import Code
from pgsub.core.errors import Error
from pgsub.core.findings import Finding, warning
from pgsub.model.reading import USER_SCHEMA
from pgsub.pg.sessions import Session
from pgsub.state import overview
from pgsub.target import settings

_PATIENCE = "10s"  # Autovacuum gives way sooner.

# The subscription's tables $1 and those that a cutover fills, unless they are empty. To ask for its size would wait for
# a table that is locked, so that is left out.
TABLES = f"""
    SELECT * FROM (
        SELECT c.oid, c.oid::regclass::text AS label, nspname, relname, reltuples, relallvisible,
               pg_relation_size(c.oid) / current_setting('block_size')::int AS pages
        FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
        WHERE (relkind = 'm' OR relkind = 'r' AND (relpersistence = 'u' OR c.oid IN (SELECT unnest($1::oid[]))))
          AND {USER_SCHEMA} AND pg_has_role(relowner, 'USAGE') AND c.oid NOT IN (
              SELECT relation FROM pg_locks JOIN pg_database d ON d.oid = database AND datname = current_database()
              WHERE mode = 'AccessExclusiveLock' AND relation IS NOT NULL)
        OFFSET 0) sized WHERE pages > 0"""


def select(target: Session, query: str) -> list[str]:
    """Run a query whose parameter is the subscription's tables."""
    return target.column(query, overview.target_oids(target.state))


def run(target: Session, command: str, labels: list[str], otherwise: str) -> list[Finding]:
    """Call this outside a transaction, so that each table is unlocked as soon as it is done. A failure only warns."""
    if not labels:
        return []
    findings = []
    known = settings.of(target)
    target.set(**known.source, lock_timeout=_PATIENCE)  # an index's function may need the search path
    for label in labels:
        try:
            target.run(f"{command} {label}")
        except Error as error:
            if target.lost:
                raise
            findings.append(warning(Code.SLOW, f"{otherwise} {label}: {error.message}", target=f"{command} {label};"))
    target.set(**known.pinned, lock_timeout="0")
    return findings
