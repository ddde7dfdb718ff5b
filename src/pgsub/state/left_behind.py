"""pgsub.left_behind: source tables whose rows stayed on the target when they ceased to be replicated.

An entry outlives its subscription, so it names the source by system identifier and database. `write/doubling.py`
uses it to refuse a second copy of the same rows.
"""

from pgsub.pg.sessions import Session
from pgsub.source.server import Identity

_ENTRY = """FROM pgsub.left_behind WHERE (source_system, source_database, table_name) = ($1, $2, $3)
            AND target_oid::pg_catalog.oid = $4::pg_catalog.oid"""


def is_installed(target: Session) -> bool:
    """Return whether the table exists. `check` also runs on a target that has no schema pgsub yet."""
    return bool(target.value("SELECT pg_catalog.to_regclass('pgsub.left_behind') IS NOT NULL"))


def contains(target: Session, source: Identity, table_name: str, target_oid: int) -> bool:
    return bool(target.value(f"SELECT true {_ENTRY}", source.system, source.database, table_name, target_oid))


def forget(target: Session, source: Identity, table_name: str, target_oid: int) -> None:
    target.run(f"DELETE {_ENTRY}", source.system, source.database, table_name, target_oid)


def forget_all(target: Session, *target_oids: int) -> None:
    """Delete the entries of these target tables, whichever source they came from."""
    query = "DELETE FROM pgsub.left_behind WHERE target_oid::pg_catalog.oid = ANY ($1::pg_catalog.oid[])"
    target.run(query, list(target_oids))
