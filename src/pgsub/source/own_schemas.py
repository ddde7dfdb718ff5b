"""Keeps other roles out of the schemas that pgsub makes, on either side.

pgsub runs SQL that it finds in them. So whoever can write there can act as pgsub's role, and so can whoever has made
such a schema first.
"""

from psycopg import sql

from pgsub.pg.sessions import Session

_REVOKE = """DO $revoke$ DECLARE granted record; BEGIN  -- whatever default privileges have granted
    FOR granted IN
        SELECT DISTINCT object,
            CASE grantee WHEN 0::oid THEN 'PUBLIC' ELSE grantee::pg_catalog.regrole::text END AS role
        FROM pg_catalog.pg_namespace n, LATERAL (
            SELECT pg_catalog.format('SCHEMA %I', nspname), nspowner, nspacl
            UNION ALL SELECT pg_catalog.format('TABLE %I.%I', nspname, relname), relowner, relacl
                      FROM pg_catalog.pg_class WHERE relnamespace = n.oid) objects (object, owner, acl),
            pg_catalog.aclexplode(acl)
        WHERE nspname = {} AND grantee <> owner AND pg_catalog.pg_has_role(owner, 'USAGE')
    LOOP
        EXECUTE pg_catalog.format('REVOKE ALL ON %s FROM %s CASCADE', granted.object, granted.role);
    END LOOP;
END $revoke$;"""

# A role that is a superuser, or can become this one, has nothing to gain. And where pgsub is no superuser, the
# database's owner is its administrator, who may make the empty schema for it.
_OWNED_BY_OTHERS = """
    SELECT object, owner::pg_catalog.regrole::text AS owner FROM pg_catalog.pg_namespace n, LATERAL (
        SELECT 1, pg_catalog.format('the schema %I', nspname), nspowner FROM pg_catalog.pg_database
        WHERE datname = pg_catalog.current_database() AND (datdba <> nspowner OR (
            SELECT rolsuper FROM pg_catalog.pg_roles WHERE rolname = session_user))
        UNION ALL SELECT 2, pg_catalog.format('%I.%I', nspname, relname), relowner
                  FROM pg_catalog.pg_class WHERE relnamespace = n.oid
        UNION ALL SELECT 3, pg_catalog.format('the function of trigger %I on %I.%I', tgname, nspname, relname), proowner
                  FROM pg_catalog.pg_trigger JOIN pg_catalog.pg_class c ON c.oid = tgrelid
                  JOIN pg_catalog.pg_proc p ON p.oid = tgfoid WHERE relnamespace = n.oid
        ) objects (rank, object, owner)
    WHERE nspname = $1 AND NOT pg_catalog.pg_has_role(owner, current_user, 'MEMBER')
      AND NOT pg_catalog.pg_has_role(owner, session_user, 'MEMBER')
    ORDER BY rank, object"""


def revocation(schema: str) -> str:
    """SQL that leaves privileges on the schema and its relations to their owners alone."""
    return sql.SQL(_REVOKE).format(schema).as_string()


def owned_by_others(session: Session, schema: str) -> dict[str, str]:
    """Return the objects of the schema that belong to a role with fewer rights than this session's, with that role."""
    return dict(session.rows(_OWNED_BY_OTHERS, schema))
