"""The command `check`, which reports every blocker and warning in one pass, and changes nothing.

It calls the same checks as `run` and `cutover`, so that they cannot disagree. What blocks only a cutover is a warning
here, since a subscription may never be cut over.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from pgsub import drift, roles
from pgsub.copy import readable
from pgsub.db import Endpoints, Session
from pgsub.errors import Refused
from pgsub.findings import Finding, blocker, warning
from pgsub.migrate.cutover import carried_slots, fencing
from pgsub.migrate.reverse.checks import crossing_keys, foresee
from pgsub.migrate.unstreamed import refreshable
from pgsub.migrate.unstreamed.sequences import Sequences
from pgsub.phases import Phase
from pgsub.planning import checks, feeds, plan
from pgsub.source import ddl_triggers, fence, publication, server
from pgsub.source.catalog import USER_SCHEMA, read_tables
from pgsub.source.selection import Definition
from pgsub.state import store
from pgsub.subscription import agreement, creation
from pgsub.subscription.starts import clone
from pgsub.target.catalog import TableName, describe


@dataclass(frozen=True)
class Check:
    ok: bool  # whether there is no blocker
    tables: int
    findings: list[Finding]


def check(
    endpoints: Endpoints, source: Session, target: Session, definition: Definition, set_identity: bool, failover: bool
) -> Check:
    found = store.find(target, endpoints.name) if target.major >= checks.OLDEST_SOURCE else None
    is_reverse = bool(found and found.reverses)
    if findings := [*checks.versions(source, target, is_reverse=is_reverse), *checks.same_database(source, target)]:
        return result(findings, 0)
    for_cutover: list[Finding] = []  # blockers of `cutover` alone, which become warnings here
    if subscription := found:
        agreement.require_same(subscription, definition)
        server.require_identity(source, subscription.source)
        if subscription.cutover is Phase.DONE:
            hint = f"See: {subscription.command('status')}"
            return Check(True, 0, [warning(f"subscription {subscription.name} has been cut over", hint)])
        comparison = drift.compare(source, target, subscription)
        findings = [*checks.on_every_run(endpoints, source, target), *comparison.drift]
        rels = [*comparison.rels.values()]
        is_whole = fencing.is_whole(subscription, comparison)
        fenced = [each.table for each in fencing.on_source(source, comparison)]
        for_cutover += drift.unsubscribed(comparison, subscription)
        moving = {(rel.source.schema, rel.source.name) for rel in rels}
        for_cutover += Sequences(source, target, subscription, moving, comparison.selected.whole).findings
        findings += feeds.circles(source, target, subscription, rels)
        selected = comparison.selected
        tables = list(selected.published_tables.values())
        findings += publication.failing_writes(source, subscription.definition.publications, tables, selected.catalog)
        findings += _event_triggers(source, endpoints.name, subscription.awaits_triggers or definition.follow_ddl)
        findings += clone.collations(source, target) if subscription.definition.from_clone else ()
    else:
        try:
            definition = creation.as_meant(endpoints, source, target, definition)
            start = clone.survey(endpoints, source, target, definition, set_identity) if definition.from_clone else None
        except Refused as error:
            return result([blocker(f"{error.message}. {error.detail}".rstrip(". "), error.hint)], 0)
        subscription, planned = (
            (start.subscription, start.planned)
            if start
            else creation.survey(endpoints, source, target, definition, set_identity)
        )
        is_whole = not subscription.partial
        findings = list(planned.findings)
        if not server.is_standby(target):
            findings += plan.rehearse(target, planned)
        rels = planned.rels
        relids = [relid for rel in rels for relid in (rel.relid, *rel.source.ancestors)]
        fenced = list(read_tables(source, relids).values())
        if fence.is_permanent(target, endpoints.name):
            hint = f"Lift it: pgsub drop --lift-fence --name {endpoints.name}"
            findings.append(blocker("the target still has the fence of an earlier move", hint))
    stored = found.definition if found else definition
    if stored.brings_roles:
        findings = plan.but_for_roles(findings)
        findings += roles.foresee(source, [target], endpoints.name) if not stored.all_databases else ()
    findings += carried_slots.left_behind(source)
    if failover:
        findings += checks.failover(source)
    findings += _for_cutover(source)
    findings += fencing.left_open(source)
    findings += refreshable.foresee(source, target)
    for_cutover += fencing.obstacles(source, subscription, rels, fenced)
    for_cutover += fencing.read_only_target(source, target, subscription)
    for_cutover += fencing.open_large_objects(source) if is_whole else ()
    fixes = {finding.sql for finding in findings} - {""}
    findings += [_only_for_cutover(finding) for finding in for_cutover if finding.sql not in fixes]
    findings += _unlogged(source, target, stored)
    findings += readable.findings(source, target, rels)
    findings += foresee(source, target, rels)
    findings += [replace(each, level="warning") for each in crossing_keys(source, [table.relid for table in fenced])]
    return result(findings, len(rels))


def result(findings: list[Finding], tables: int) -> Check:
    """Report each finding once, with the blockers first."""
    unique = sorted(dict.fromkeys(findings), key=lambda finding: finding.level)
    return Check(all(finding.level != "blocker" for finding in unique), tables, unique)


def _event_triggers(source: Session, name: str, wanted: bool) -> Iterator[Finding]:
    if wanted and not ddl_triggers.can_install(source, name):
        yield checks.cannot_have_triggers(source, name)
    if function := ddl_triggers.newer_function(source, name):
        message = "pgsub's event triggers have an older function, which slows an ALTER of many partitions"
        yield warning(message, "A runner replaces it if its role may.", source=function)


def is_about_cutover(finding: Finding) -> bool:
    return finding.message.startswith(("cutover may fail", "verify will fail", "the role is no superuser"))


def _only_for_cutover(finding: Finding) -> Finding:
    return replace(finding, level="warning", message=f"cutover may fail, since {finding.message}")


def _for_cutover(source: Session) -> Iterator[Finding]:
    """Warn of the privileges on the source that only `cutover` needs."""
    for what, fix in source.rows(
        f"""SELECT 'read the large object ' || oid AS what,
                   format('GRANT SELECT ON LARGE OBJECT %s TO %I;', oid, user) AS fix
            FROM pg_largeobject_metadata WHERE NOT pg_has_role(lomowner, 'USAGE') AND NOT EXISTS (
                SELECT FROM aclexplode(lomacl) WHERE privilege_type = 'SELECT'
                  AND CASE grantee WHEN 0 THEN true ELSE pg_has_role(grantee, 'USAGE') END)
            UNION ALL
            SELECT CASE relkind WHEN 'S' THEN 'read the sequence ' ELSE 'fence the unlogged ' END || c.oid::regclass,
                   CASE relkind WHEN 'S' THEN format('GRANT SELECT ON SEQUENCE %s TO %I;', c.oid::regclass, user)
                                ELSE format('GRANT %s TO %I;', relowner::regrole, user) END
            FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
            WHERE {USER_SCHEMA} AND CASE relkind WHEN 'S' THEN NOT has_sequence_privilege(c.oid, 'SELECT')
                WHEN 'r' THEN relpersistence = 'u' AND NOT pg_has_role(relowner, 'USAGE') END"""
    ):
        yield warning(f"cutover may fail, since the role cannot {what}", source=fix)


def _unlogged(source: Session, target: Session, definition: Definition) -> Iterator[Finding]:
    """Warn if the role cannot write to the target's unlogged tables, which `cutover` fills."""
    query = """SELECT nspname, relname FROM pg_class JOIN pg_namespace n ON n.oid = relnamespace
               WHERE relkind = 'r' AND relpersistence = 'u'"""
    names = (TableName(*definition.mapping.of(*row)) for row in source.rows(query))
    for table in describe(target, names, replica=True).values():
        if table.lacking:
            yield _only_for_cutover(checks.lacking_privileges(target, table))
