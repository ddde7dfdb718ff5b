"""The roles that the schema names, and what pgsub's own role can do with them on the target.

A missing one is reported, with the SQL that would create it. Only the package `roles` creates any.
"""

from collections.abc import Collection, Iterator, Sequence

from pgsub.core.codes import Code
from pgsub.core.findings import Finding, blocker, some
from pgsub.model.statements import quoted
from pgsub.pg.sessions import Session
from pgsub.schema.archive.privileges import OWNER, PUBLIC, Acl
from pgsub.schema.archive.steps import Rights
from pgsub.schema.archive.toc import PG_POLICY, ROUTINES, VIEWS, Archive, TocEntry

_ROLES = """
    SELECT rolname AS name, oid, pg_has_role(oid, $1) AND pg_has_role(oid, 'USAGE') AS assignable,
           pg_has_role(oid, current_user, 'USAGE') AS trusted, rolsuper AS superuser,
           rolname = current_user AS is_user
    FROM pg_roles"""
_IN_POLICIES = """
    SELECT pg_get_userbyid(role) FROM pg_policy, unnest(polroles) role WHERE oid = ANY ($1::oid[]) AND role <> 0
    UNION SELECT usename FROM pg_user_mappings WHERE umuser <> 0 AND $2"""
# The wanted roles and the groups that they are in, groups first.
_DEFINITIONS = """
    WITH RECURSIVE wanted (oid, height) AS (
        SELECT oid, 0 FROM pg_roles WHERE rolname = ANY ($1)
        UNION SELECT roleid, height + 1 FROM wanted JOIN pg_auth_members ON member = wanted.oid)
    SELECT rolname AS name, concat_ws(' ', 'CREATE ROLE', quote_ident(rolname), CASE WHEN rolsuper THEN 'SUPERUSER' END,
               CASE WHEN rolcanlogin THEN 'LOGIN' END, CASE WHEN rolcreatedb THEN 'CREATEDB' END,
               CASE WHEN rolcreaterole THEN 'CREATEROLE' END, CASE WHEN NOT rolinherit THEN 'NOINHERIT' END,
               CASE WHEN rolreplication THEN 'REPLICATION' END, CASE WHEN rolbypassrls THEN 'BYPASSRLS' END,
               'CONNECTION LIMIT ' || nullif(rolconnlimit, -1), 'VALID UNTIL ' || quote_literal(rolvaliduntil)) || ';'
           || concat((SELECT string_agg(DISTINCT format(' GRANT %s TO %I%s;', roleid::regrole, rolname,
                                                        CASE WHEN admin_option THEN ' WITH ADMIN OPTION' END), '')
                      FROM pg_auth_members WHERE member = r.oid)) AS sql,
           rolcanlogin AS logs_in
    FROM pg_roles r JOIN (SELECT oid, max(height) AS height FROM wanted GROUP BY 1) w ON w.oid = r.oid
    ORDER BY height DESC, rolname"""


def names(session: Session) -> set[str]:
    return set(session.column("SELECT rolname FROM pg_roles"))


def read_rights(target: Session, entries: Sequence[TocEntry], source_acls: Sequence[Acl]) -> Rights:
    roles = target.rows(_ROLES, "SET" if target.major >= 16 else "MEMBER")
    (user,) = (role for role in roles if role.is_user)
    tablespaces = target.column("SELECT spcname FROM pg_tablespace WHERE has_tablespace_privilege(oid, 'CREATE')")
    assignable = {role.name for role in roles if role.assignable}
    pairs = {(entry.owner, entry.schema) for entry in entries if entry.has_owner and entry.schema}
    return Rights(
        user.name,
        user.superuser,
        {role.name: role.oid for role in roles},
        assignable,
        {role.name for role in roles if role.trusted},
        set(tablespaces),
        _may_not_create(target, {pair for pair in pairs if pair[0] in assignable}, source_acls),
    )


def _may_not_create(target: Session, pairs: set[tuple[str, str]], source_acls: Sequence[Acl]) -> set[tuple[str, str]]:
    """The pairs of owner and schema in which the owner lacks CREATE, and will not get it from the source's grants."""
    granted = {
        (acl.owner if grant.grantee == OWNER else grant.grantee, acl.label)
        for acl in source_acls
        for grant in (acl.grants - acl.initial if acl.given else acl.grants)
        if acl.kind == "SCHEMA" and grant.privilege == "CREATE"
    }
    query = """SELECT owner, schema FROM unnest($1::text[], $2::text[]) pair (owner, schema)
               LEFT JOIN pg_namespace n ON nspname = schema
               WHERE has_schema_privilege(owner, n.oid, 'CREATE') IS NOT TRUE"""
    rows = target.rows(query, [owner for owner, _ in pairs], [schema for _, schema in pairs])
    return {
        (owner, schema)
        for owner, schema in rows
        if granted.isdisjoint({(owner, quoted(schema)), (PUBLIC, quoted(schema))})
    }


def membership(role: str, rights: Rights) -> str:
    return f"GRANT {quoted(role)} TO {quoted(rights.user)};"


def missing(
    source: Session, entries: Sequence[TocEntry], granted: Collection[str], rights: Rights
) -> Iterator[Finding]:
    policies = [entry.address[1] for entry in entries if entry.address[0] == PG_POLICY]
    named = {entry.owner for entry in entries if entry.has_owner} | set(granted)
    named.update(source.column(_IN_POLICIES, policies, any(entry.is_secret for entry in entries)))
    yield from lacking(source, named - {PUBLIC, OWNER}, rights.roles, "owns or is granted part of the schema")


def lacking(source: Session, needed: Collection[str], present: Collection[str], why: str) -> Iterator[Finding]:
    """Report those of the roles that are not `present`, after the groups that they need."""
    absent = sorted(set(needed).difference(present))
    for role in source.rows(_DEFINITIONS, absent) if absent else ():
        if role.name not in present:
            reason = why if role.name in absent else "has a member that is needed"
            hint = "Give it its password too, or start with --roles." if role.logs_in else "Or start with --roles."
            message = f"the target lacks the role {role.name}, which {reason}"
            yield blocker(Code.MISSING_ROLE, message, hint, target=role.sql)


def unassignable(archive: Archive, entries: Sequence[TocEntry], rights: Rights) -> Iterator[tuple[Finding, bool]]:
    """Report the objects that pgsub's role would have to keep, and whether they must not even be created so."""
    stranded = [e for e in entries if e.has_owner and e.owner in rights.roles and e.owner not in rights.assignable]
    for owner in sorted({entry.owner for entry in stranded}):
        owned = [entry for entry in stranded if entry.owner == owner]
        acting = [entry for entry in owned if _acts_for_its_owner(archive, entry)]
        grant = membership(owner, rights)
        hint = "Or give them another owner on the source, or leave them out with --skip-object."
        cannot = f"{rights.user} cannot give objects to {owner} on the target"
        what = "and these would act with its own rights instead" if acting else "who owns"
        titles = some([entry.title for entry in acting or owned])
        yield blocker(Code.OWNER, f"{cannot}, {what}: {titles}", hint, target=grant), bool(acting)


def _acts_for_its_owner(archive: Archive, entry: TocEntry) -> bool:
    if entry.kind in ROUTINES:
        return entry.says(" SECURITY DEFINER")
    parts = [entry, *(each for each in archive.needed_by(entry) if each.table == entry.table)] if entry.table else []
    calls = any(
        part.kind == "RULE" or any(n.kind in ROUTINES for n in archive.needs(part))
        for part in parts
        if part.kind != "TRIGGER"
    )
    return entry.kind in VIEWS or calls
