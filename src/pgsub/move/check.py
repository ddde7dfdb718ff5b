"""The command `check`, which reports every blocker and warning in one pass, and changes nothing.

It calls the same checks as `run` and `cutover`, so that they cannot disagree.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace

from pgsub.copy import readable
from pgsub.core.codes import Code
from pgsub.core.errors import Refused
from pgsub.core.findings import Finding, accepting, blocker, blocking, warning
from pgsub.core.phases import Phase
from pgsub.core.sync import TableState
from pgsub.model.objects import SourceTable
from pgsub.move import forecast, key_listing, readiness
from pgsub.move.cutover import fencing
from pgsub.move.forecast import Forecast, Limits
from pgsub.move.reverse.checks import crossing_keys, foresee
from pgsub.move.unstreamed import refreshable
from pgsub.move.unstreamed.sequences import Sequences
from pgsub.pg.protocol import loop
from pgsub.pg.sessions import Endpoints, Session
from pgsub.schema.archive import converge
from pgsub.source import ddl_triggers, fence, publication, server, tenants
from pgsub.source.selection import Definition
from pgsub.state import store, subscriptions
from pgsub.state.store import Rel, Subscription
from pgsub.subscription import agreement, creation, drift
from pgsub.subscription.planning import checks, feeds, plan, scope
from pgsub.subscription.starts import clone
from pgsub.target.catalog import TableName, describe


@dataclass(frozen=True)
class Check:
    ok: bool  # whether there is no blocker
    tables: int
    findings: list[Finding]
    forecast: Forecast | None = None  # if anything is still to be copied


@dataclass(frozen=True)
class CheckRequest:
    set_identity: bool = False
    failover: bool = False
    accepted: Collection[Code] = ()
    will_cut_over: bool = False  # Otherwise a subscription that could never be cut over counts as a replica's.
    will_reverse: bool = False  # Otherwise what stands in the way of a reverse subscription is only a warning.
    only_for_run: bool = False
    limits: Limits = field(default_factory=Limits)


# A cutover brings these over by itself, though they keep a subscription from being whole until then.
_CARRIED = (Code.UNSUBSCRIBED, Code.MISSING_SEQUENCE)


def check(
    endpoints: Endpoints, source: Session, target: Session, definition: Definition, request: CheckRequest
) -> Check:
    found = store.find(target.state) if target.major >= checks.OLDEST_SOURCE else None
    is_reverse = bool(found and found.reverses)
    if findings := [*checks.versions(source, target, is_reverse=is_reverse), *checks.same_database(source, target)]:
        return result(findings, 0)
    if found:
        agreement.require_same(found, definition)
        server.require_identity(source, found.source)
        if found.cutover is Phase.DONE:
            hint = f"See: {found.command('status')}"
            return Check(True, 0, [warning(Code.START, f"subscription {found.name} has been cut over", hint)])
        survey = _existing(endpoints, source, target, found, definition)
    else:
        try:
            survey = _new(endpoints, source, target, definition, request.set_identity)
        except Refused as error:
            return result([blocker(Code.START, f"{error.message}. {error.detail}".rstrip(". "), error.hint)], 0)
    subscription, rels, findings = survey.subscription, survey.rels, survey.findings
    relids = [table.relid for table in survey.fenced]
    stored = subscription.definition
    findings = plan.but_for_roles(findings) if stored.brings_roles else findings
    findings += checks.failover(source) if request.failover else ()
    if request.only_for_run:
        return result(findings, len(rels))
    findings += key_listing.findings(source, subscription, rels)
    if not loop.COMPILED:
        message = "pgsub's row loop is not compiled, so the copy and the stream are slower"
        findings.append(warning(Code.SLOW, message, "Install a wheel, or install again with a C compiler."))
    findings += refreshable.foresee(source, target)
    findings += readable.findings(source, target, rels)
    way_back = [*foresee(source, target, rels), *crossing_keys(source, rels, survey.fenced, survey.rowless)]
    if request.will_reverse:
        findings += accepting(way_back, request.accepted)
    else:
        findings += [replace(each, level="warning") for each in way_back]
    later = [*survey.for_cutover, *_unlogged(source, target, stored)]
    later += readiness.of_database(
        source,
        target,
        subscription,
        rels,
        survey.fenced,
        closes=survey.closes,
        carries_settings=survey.is_whole,
        planned=survey.planned,
    )
    if not (stored.all_databases or is_reverse or server.is_standby(target)):
        names = {source.conn.info.dbname: target.conn.info.dbname}
        tables = None if survey.closes else relids
        move = readiness.Move(endpoints, stored, source, [target], names, tables, is_new=not found)
        later += readiness.of_server(move, rehearse=True)
    later = accepting(_with_new_fixes(later, blocking(findings)), request.accepted)
    is_replica = not request.will_cut_over and any(each.code is Code.FENCE for each in blocking(later))
    findings += (_only_for_cutover(each) if is_replica or each.code in _CARRIED else each for each in later)
    return result(findings, len(rels), _forecast(source, target, survey, request.limits, exists=bool(found)))


def _forecast(source: Session, target: Session, survey: "_Survey", limits: Limits, *, exists: bool) -> Forecast | None:
    definition = survey.subscription.definition
    if not exists and (definition.no_copy_data or definition.from_clone or definition.adopt):
        return None
    if exists and limits.max_rate is None:
        limits = replace(limits, max_rate=subscriptions.max_rate(target.state))
    uncopied = [rel for rel in survey.rels if rel.state in (TableState.INIT, TableState.DATASYNC)]
    return forecast.make(source, target, survey.subscription, uncopied, limits)


def with_forecast_findings(found: Check) -> Check:
    """These come last, since the databases of a server have one forecast."""
    more = forecast.findings(found.forecast) if found.forecast else ()
    return replace(found, findings=[*found.findings, *more])


def _with_new_fixes(findings: list[Finding], earlier: list[Finding]) -> Iterator[Finding]:
    """A script must not create a role twice."""
    fixes = {finding.sql for finding in earlier}
    for finding in findings:
        if not finding.sql or finding.sql not in fixes:
            yield finding
        fixes |= {finding.sql} if finding.level == "blocker" else set()


@dataclass(frozen=True)
class _Survey:
    subscription: Subscription
    rels: list[Rel]
    fenced: list[SourceTable]
    rowless: list[SourceTable]
    closes: bool  # whether nothing stays in use on the source
    is_whole: bool  # whether all of the schema moves
    findings: list[Finding]
    for_cutover: list[Finding]  # those that `run` does not mind
    planned: plan.SubscriptionPlan | None = None  # of a new subscription


def _existing(
    endpoints: Endpoints, source: Session, target: Session, subscription: Subscription, given: Definition
) -> _Survey:
    comparison = drift.compare(source, target, subscription)
    selected = comparison.selected
    rels = list(comparison.rels.values())
    tables = list(selected.published_tables.values())
    findings = [
        *checks.on_every_run(endpoints, source, target),
        *checks.absent_standby(target),
        *(replace(each, code=Code.DRIFT) for each in comparison.drift),
        *feeds.circles(source, target, subscription, rels),
        *publication.failing_writes(source, subscription.definition.publications, tables, selected.catalog),
        *_event_triggers(source, endpoints.name, subscription.awaits_triggers or given.follow_ddl),
    ]
    moving = {(table.schema, table.name) for table in (*(rel.source for rel in rels), *comparison.rowless)}
    later = [*drift.unsubscribed(comparison, subscription)]
    later += Sequences(source, target, subscription, moving, selected.whole).findings
    is_changing = comparison.drift or later or comparison.unfollowed
    if not is_changing and all(rel.state is TableState.READY for rel in rels):
        compared = scope.compare(endpoints, source, target, subscription, selected, rels)
        later += converge.foresee(target, compared)
        later = plan.but_for_roles(later) if subscription.definition.brings_roles else later
    fenced = [each.table for each in fencing.on_source(source, subscription, comparison)]
    closes = fencing.is_whole(subscription, comparison)
    return _Survey(subscription, rels, fenced, comparison.rowless, closes, selected.whole, findings, later)


def _new(endpoints: Endpoints, source: Session, target: Session, given: Definition, set_identity: bool) -> _Survey:
    definition = creation.as_meant(endpoints, source, target, given)
    subscription, rels, findings, later, planned = _rehearsed(endpoints, source, target, definition, set_identity)
    if fence.is_permanent(target, subscription.source_fence):
        hint = f"Lift it: pgsub drop --lift-fence --name {endpoints.name}{tenants.as_options(definition.tenants)}"
        findings.append(blocker(Code.FENCE, "the target still has the fence of an earlier move", hint))
    selected = plan.select(source, subscription)
    comparison = drift.Drift(selected, {rel.relid: rel for rel in rels})
    rowless = comparison.rowless
    fenced = [each.table for each in fencing.on_source(source, subscription, comparison)]
    closes = selected.whole and not subscription.partial
    return _Survey(subscription, rels, fenced, rowless, closes, selected.whole, findings, later, planned)


def _rehearsed(
    endpoints: Endpoints, source: Session, target: Session, definition: Definition, set_identity: bool
) -> tuple[Subscription, list[Rel], list[Finding], list[Finding], plan.SubscriptionPlan | None]:
    """A new subscription and its tables, with the findings for `run` and those for a cutover.

    The plan is large, so it is kept only if the bodies of functions must be tried in another version.
    """
    if definition.from_clone:
        start = clone.survey(endpoints, source, target, definition, set_identity)
        subscription, planned = start.subscription, start.planned
    else:
        subscription, planned = creation.survey(endpoints, source, target, definition, set_identity)
    findings = list(planned.findings)
    later = list(planned.schema.for_cutover)
    for failure in () if server.is_standby(target) else plan.rehearse(target, planned):
        if failure.code is Code.SETTING:  # on which only a cutover insists
            later.append(replace(failure, level="blocker"))
        else:
            findings.append(failure)
    return subscription, planned.rels, findings, later, planned if source.major != target.major else None


def result(findings: list[Finding], tables: int, expected: Forecast | None = None) -> Check:
    """Report each finding once, with the blockers first."""
    unique = sorted(dict.fromkeys(findings), key=lambda finding: finding.level)
    return Check(all(finding.level != "blocker" for finding in unique), tables, unique, expected)


def _event_triggers(source: Session, name: str, wanted: bool) -> Iterator[Finding]:
    if wanted and not ddl_triggers.can_install(source, name):
        yield checks.cannot_have_triggers(source, name)
    if function := ddl_triggers.newer_function(source, name):
        message = "pgsub's event triggers have an older function, which tells less and may be slower"
        yield warning(Code.EVENT_TRIGGERS, message, "A runner replaces it if its role may.", source=function)


def _only_for_cutover(finding: Finding) -> Finding:
    if finding.level == "warning":
        return finding
    return replace(finding, level="warning", message=f"cutover may fail, since {finding.message}")


def _unlogged(source: Session, target: Session, definition: Definition) -> Iterator[Finding]:
    """The role must be able to write to the target's unlogged tables, which `cutover` fills."""
    query = """SELECT nspname, relname FROM pg_class JOIN pg_namespace n ON n.oid = relnamespace
               WHERE relkind = 'r' AND relpersistence = 'u'"""
    names = (TableName(*definition.mapping.of(*row)) for row in source.rows(query))
    for table in describe(target, names, replica=True).values():
        if table.lacking:
            yield checks.lacking_privileges(target, table)
