"""Lets the database's owner read the schema `pgsub`, without which its pg_dump of the database fails.

The schema holds values from the subscribed tables' rows. So the owner may read it only while it can read every one of
those tables in full. One that cannot do so cannot dump the database anyway.
"""

from pgsub.pg.sessions import Session
from pgsub.source.event_triggers import run_ddl

_ENTITLED = """
    WITH owner AS (
        SELECT r.oid, rolbypassrls FROM pg_catalog.pg_database JOIN pg_catalog.pg_roles r ON r.oid = datdba
        WHERE datname = pg_catalog.current_database()),
    recorded AS (  -- tables that are no longer subscribed, and of which values remain
        SELECT table_name, pg_catalog.parse_ident(table_name) AS parts FROM (
            SELECT table_name FROM pgsub.skipped UNION SELECT table_name FROM pgsub.conflict
            EXCEPT SELECT table_name FROM pgsub.rel) names),
    tables (schema, name, subscribed) AS (
        SELECT target_schema, target_table, true FROM pgsub.rel
        UNION ALL SELECT parts[1], parts[2], false FROM recorded)
    SELECT o.oid::pg_catalog.regrole::text FROM owner o WHERE NOT EXISTS (
        SELECT FROM tables t LEFT JOIN pg_catalog.pg_namespace n ON nspname = t.schema::name
        LEFT JOIN pg_catalog.pg_class c ON relnamespace = n.oid AND relname = t.name::name
        WHERE NOT CASE WHEN c.oid IS NULL
            -- A table that is gone is no reason to take the right away, and leaves no ground on which to give it.
            THEN NOT subscribed AND o.oid IN (SELECT role::oid FROM pgsub.dumper)
            ELSE pg_catalog.has_schema_privilege(o.oid, n.oid, 'USAGE')
                AND pg_catalog.has_table_privilege(o.oid, c.oid, 'SELECT')
                AND (NOT relrowsecurity OR rolbypassrls
                     OR (pg_catalog.pg_has_role(o.oid, relowner, 'USAGE') AND NOT relforcerowsecurity)) END)"""
_NEEDED = """
    SELECT pg_catalog.pg_has_role(relowner, 'USAGE') AND (
               NOT pg_catalog.pg_has_role(datdba, relowner, 'USAGE') OR EXISTS (SELECT FROM pgsub.dumper))
    FROM pg_catalog.pg_class c, pg_catalog.pg_database
    WHERE c.oid = 'pgsub.format'::pg_catalog.regclass AND datname = pg_catalog.current_database()"""
_STORED = "SELECT role::text FROM pgsub.dumper JOIN pg_catalog.pg_roles r ON r.oid = role::oid"


def review(target: Session) -> None:
    """Give the right or take it away, inside the caller's transaction. Grants to other roles stay as they are."""
    if not target.value(_NEEDED) or target.value(_ENTITLED) == target.value(_STORED):
        return
    target.run("LOCK TABLE pgsub.dumper IN SHARE UPDATE EXCLUSIVE MODE")  # two grants at once would collide
    if former := target.value(_STORED):
        _change(target, "REVOKE", f"FROM {former}")
    entitled = target.value(_ENTITLED)
    target.run("DELETE FROM pgsub.dumper")
    if entitled:
        _change(target, "GRANT", f"TO {entitled}")
        target.run("INSERT INTO pgsub.dumper VALUES ($1::pg_catalog.regrole)", entitled)


def _change(target: Session, verb: str, role: str) -> None:
    for right in ("USAGE ON", "SELECT ON ALL TABLES IN", "SELECT ON ALL SEQUENCES IN"):
        run_ddl(target, f"{verb} {right} SCHEMA pgsub {role}")
