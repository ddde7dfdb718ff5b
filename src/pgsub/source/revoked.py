"""Fences the writes that no trigger sees, those to large objects, by revoking their functions.

A privilege cannot be leased, so this is part of the decision's transaction. The same transaction notes what it revokes,
as a comment on the fence's sequence: a table would be published by a user's publication FOR ALL TABLES.
"""

import json

from psycopg import sql

from pgsub.pg.sessions import Session

_FUNCTIONS = """
    SELECT oid, proacl, proowner FROM pg_catalog.pg_proc
    WHERE pronamespace = 'pg_catalog'::pg_catalog.regnamespace AND proname IN (
        'lo_creat', 'lo_create', 'lo_from_bytea', 'lo_import', 'lo_put', 'lo_truncate', 'lo_truncate64', 'lo_unlink',
        'lowrite')"""
# A user's event trigger would note these statements in a table, after the stream has ended.
QUIETLY = sql.SQL("SET LOCAL session_replication_role = replica")


def can_revoke(source: Session) -> bool:
    return bool(source.value("SELECT current_setting('is_superuser')::bool"))


def functions(session: Session) -> set[tuple[int, int]]:
    """Return the catalog and the OID of each function that writes to large objects."""
    return set(session.rows(f"SELECT 'pg_proc'::regclass::oid AS catalog, oid FROM ({_FUNCTIONS}) p"))


def revocation(source: Session, sequence: str) -> sql.Composable:
    """Compose the statements that revoke the functions, and note the grants in the sequence's comment.

    In the note, a null grantee means PUBLIC, and a null grantor means the function's owner.
    """
    grants = source.rows(
        f"""SELECT p.oid::regprocedure::text AS function, pg_get_userbyid(nullif(grantee, 0)) AS grantee,
                   pg_get_userbyid(nullif(grantor, proowner)) AS grantor, is_grantable
            FROM ({_FUNCTIONS}) p, aclexplode(coalesce(proacl, acldefault('f', proowner))) WITH ORDINALITY a
            WHERE grantee <> proowner ORDER BY p.oid, ordinality"""
    )
    note = sql.SQL("COMMENT ON SEQUENCE {} IS {}").format(sql.SQL(sequence), json.dumps(grants))
    revoke = sql.SQL("REVOKE EXECUTE ON FUNCTION {} FROM {} CASCADE")
    revokes = [revoke.format(sql.SQL(each.function), _role(each.grantee)) for each in grants if not each.grantor]
    return sql.SQL("; ").join([QUIETLY, note, *revokes])


def restoration(source: Session, sequence: str) -> list[sql.Composable]:
    """Compose the statements that restore the noted grants, to be run in one transaction.

    Only a superuser revokes them, so a note on a sequence that any other role owns is not trusted.
    """
    note = source.value(
        """SELECT pg_catalog.obj_description(c.oid, 'pg_class') FROM pg_catalog.pg_class c
           JOIN pg_catalog.pg_roles r ON r.oid = relowner WHERE c.oid = $1::pg_catalog.regclass AND rolsuper""",
        sequence,
    )
    if not note:
        return []
    roles = {None, *source.column("SELECT rolname FROM pg_catalog.pg_roles")}
    statements: list[sql.Composable] = [QUIETLY]
    for function, grantee, grantor, grantable in json.loads(note):
        if not {grantee, grantor} <= roles:
            continue
        option = sql.SQL(" WITH GRANT OPTION" if grantable else "")
        grant = sql.SQL("GRANT EXECUTE ON FUNCTION pg_catalog.{} TO {}{}").format(
            sql.SQL(function), _role(grantee), option
        )
        if grantor:
            grant = sql.SQL("SET LOCAL ROLE {}; {}; SET LOCAL role TO DEFAULT").format(sql.Identifier(grantor), grant)
        statements.append(grant)
    return [*statements, sql.SQL(f"COMMENT ON SEQUENCE {sequence} IS NULL")]


def _role(name: str | None) -> sql.Composable:
    return sql.Identifier(name) if name else sql.SQL("PUBLIC")
