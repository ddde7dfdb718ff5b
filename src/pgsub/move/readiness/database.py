"""The findings about one database."""

from collections.abc import Iterator, Sequence

from pgsub.core.codes import Code
from pgsub.core.findings import Finding, blocker
from pgsub.model.objects import SourceTable
from pgsub.model.reading import USER_SCHEMA
from pgsub.move.cutover import carried_slots, fencing
from pgsub.move.readiness import function_bodies, old_server, settings
from pgsub.pg.sessions import Session
from pgsub.state.store import Rel, Subscription
from pgsub.subscription.planning import checks, narrow_keys
from pgsub.subscription.planning.plan import SubscriptionPlan
from pgsub.subscription.starts import clone

# The privileges on the source that only a cutover needs.
_LACKING = f"""
    SELECT 'read the large object ' || oid AS what, format('GRANT SELECT ON LARGE OBJECT %s TO %I;', oid, user) AS fix
    FROM pg_largeobject_metadata WHERE NOT pg_has_role(lomowner, 'USAGE') AND NOT EXISTS (
        SELECT FROM aclexplode(lomacl) WHERE privilege_type = 'SELECT'
          AND CASE grantee WHEN 0 THEN true ELSE pg_has_role(grantee, 'USAGE') END)
      AND NOT current_setting('lo_compat_privileges')::bool
    UNION ALL
    SELECT CASE relkind WHEN 'S' THEN 'read the sequence ' ELSE 'fence the unlogged ' END || c.oid::regclass,
           CASE relkind WHEN 'S' THEN format('GRANT SELECT ON SEQUENCE %s TO %I;', c.oid::regclass, user)
                        ELSE format('GRANT %s TO %I;', relowner::regrole, user) END
    FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
    WHERE $1 AND {USER_SCHEMA} AND c.oid NOT IN (SELECT objid FROM pg_depend WHERE deptype = 'e')
      AND CASE relkind WHEN 'S' THEN NOT has_sequence_privilege(c.oid, 'SELECT')
                       WHEN 'r' THEN relpersistence = 'u' AND NOT pg_has_role(relowner, 'USAGE') END"""
_OWNERS = "SELECT DISTINCT pg_get_userbyid(lomowner) FROM pg_largeobject_metadata"
_UNASSIGNABLE = """SELECT quote_ident(rolname) AS owner, quote_ident(user) AS user FROM pg_roles
                   WHERE rolname = ANY ($1) AND NOT pg_has_role(oid, $2) ORDER BY 1"""


def of_database(
    source: Session,
    target: Session,
    subscription: Subscription,
    rels: Sequence[Rel],
    fenced: list[SourceTable],
    *,
    closes: bool,
    carries_settings: bool,
    carried_slot_names: Sequence[str] = (),
    planned: SubscriptionPlan | None = None,
) -> Iterator[Finding]:
    """`closes` says that nothing stays in use on the source. The way back is not held up by what the move has left.

    `planned` is what a new subscription would create.
    """
    yield from fencing.obstacles(source, subscription, fenced)
    yield from fencing.open_large_objects(source) if closes else ()
    yield from fencing.read_only_target(source, target, subscription)
    yield from () if subscription.definition.tenants else fencing.left_open(source)
    yield from carried_slots.left_behind(source, besides=carried_slot_names)
    for what, fix in source.rows(_LACKING, closes):
        yield blocker(Code.PRIVILEGE, f"the role cannot {what}", source=fix)
    yield from settings.silenced_clients(source, target)
    if subscription.reverses:
        return
    yield from checks.stale_rows(source, subscription, (rel.source for rel in rels))
    yield from _large_objects_owners(source, target)
    yield from function_bodies.refused(source, target, subscription, carries_settings, planned)
    yield from narrow_keys.obstacles(source, target, subscription, rels)
    yield from settings.locale(source, target)
    yield from settings.of_sessions(source, target, subscription, are_carried=carries_settings)
    yield from old_server.foreign_servers(source, target, subscription) if carries_settings else ()
    yield from old_server.scheduled_jobs(source, target) if carries_settings else ()
    yield from clone.hazards(source, target) if subscription.definition.from_clone else ()


def _large_objects_owners(source: Session, target: Session) -> Iterator[Finding]:
    """An owner that the target lacks is reported with the other roles."""
    if owners := source.column(_OWNERS):
        for owner, user in target.rows(_UNASSIGNABLE, owners, "SET" if target.major >= 16 else "MEMBER"):
            message = f"{user} cannot give large objects to their owner {owner} on the target"
            yield blocker(Code.LARGE_OBJECT_ACCESS, message, target=f"GRANT {owner} TO {user};")
