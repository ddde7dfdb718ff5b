"""Carries over what has changed in the source's schema, while the application still writes.

All of a pass is one transaction, between two of the apply worker's. So a reader never sees a policy dropped and not yet
created again. Each pass is followed by another comparison, until none finds anything.
"""

import logging
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from pgsub.core.codes import Code
from pgsub.core.findings import Finding, accepting, blocker, blocking, counted, require_accepted, warning
from pgsub.pg.sessions import Session, Undo
from pgsub.schema.archive import running
from pgsub.schema.archive.comparison import SchemaComparison, SchemaPlan
from pgsub.schema.archive.running import Failure
from pgsub.schema.archive.steps import Step
from pgsub.schema.archive.toc import ROUTINES, VIEWS, Archive
from pgsub.state import apply_pauses, objects, step_queue
from pgsub.state.step_queue import Stage

log = logging.getLogger(__name__)

_PASSES = 3
_IN_THE_WAY = ("23", "2BP01", "42701", "42804", "42809", "42P16", "42P17", "55000")
_HOLD_SECONDS = 86400.0  # an index may take long to build


def converge(target: Session, compare: Callable[[], SchemaComparison], accept: Collection[Code]) -> list[Finding]:
    """Returns the differences that remain. Raises Refused if one of them counts, unless they are accepted."""
    failures: dict[str, Finding] = {}
    for passes_left in reversed(range(_PASSES + 1)):
        comparison = compare()
        plan = comparison.plan(failures)
        if not passes_left:
            plan.findings += _remaining_differences(plan)
            plan.steps = [step for step in plan.steps if step.stage is Stage.CUTOVER]
        while failed := _run(target, comparison.archive, plan, accept):
            failures |= {failure.step.key: failure.finding for failure in failed}
            require_accepted([*plan.findings, *failures.values()], accept)
            plan = comparison.plan(failures)
        if not _immediate_steps(plan):
            break
        del comparison  # before the next one is read
    return require_accepted([*plan.findings, *failures.values()], accept)


@dataclass
class Round:
    """The result of one round of --follow-ddl: one comparison, and the steps that were run for it."""

    findings: list[Finding] = field(default_factory=list)
    has_altered: bool = False
    beyond_altering: dict[int, str] = field(default_factory=dict)  # the source's tables and types, with the reason


def follow(target: Session, comparison: SchemaComparison, failures: dict[str, Failure], *, is_last: bool) -> Round:
    """Run one round of --follow-ddl, between the apply worker's batches.

    Steps that fail are added to `failures`, and later rounds do not try them again. The last round only reports.
    """
    plan = comparison.plan(failures)
    if is_last and _immediate_steps(plan):
        plan.findings += _remaining_differences(plan)
        plan.steps = []
    else:
        while failed := _apply_steps(
            target, comparison.archive, _immediate_steps(plan), partial(_queue, target, comparison, plan)
        ):
            failures |= {failure.step.key: failure for failure in failed}
            plan = comparison.plan(failures)
    for key, failure in failures.items():
        entry = comparison.archive.by_key.get(key)
        if entry and _has_mismatched_indexes(failure, comparison):
            plan.unalterable[comparison.root_of(entry.table)] = failure.finding.message
        elif entry and _needs_making_anew(failure) and (comparison.is_present(entry) or entry.kind == "TABLE ATTACH"):
            plan.unalterable[entry.table or entry.address[1]] = failure.finding.message
    findings = [*plan.findings, *(failure.finding for failure in failures.values())]
    return Round(findings, bool(_immediate_steps(plan)), plan.unalterable)


def _has_mismatched_indexes(failure: Failure, comparison: SchemaComparison) -> bool:
    """Whether a step failed because a partitioned table's indexes are named or attached otherwise on the target.

    None of those indexes can be dropped alone, so the table must be made anew.
    """
    entry = comparison.archive.by_key[failure.step.key]
    is_about_indexes = entry.kind in ("INDEX", "CONSTRAINT", "INDEX ATTACH") and bool(comparison.root_of(entry.table))
    return is_about_indexes and failure.error.sqlstate in ("42P07", "42P16", "42P17", "55000", "2BP01")


def _needs_making_anew(failure: Failure) -> bool:
    """Whether an ALTER failed for what the object is or holds. A lack of rights would fail a CREATE too."""
    sqlstate = failure.error.sqlstate
    kind = failure.step.kind
    if kind in ("TYPE", "DOMAIN"):
        return sqlstate.startswith((*_IN_THE_WAY, "0A000"))
    return kind in ("TABLE", "TABLE ATTACH") and sqlstate.startswith(_IN_THE_WAY)


def _queue(target: Session, comparison: SchemaComparison, plan: SchemaPlan) -> None:
    """Store a plan's records, and queue its later steps. This commits with the last of its immediate steps."""
    objects.forget(target.state, plan.dropped)
    objects.store(target.state, plan.records)
    later = [step.queued for step in plan.steps if step.stage is not Stage.PRE_DATA and not step.secret]
    later += [replace(step.queued, stage=Stage.VALIDATE) for step in _immediate_steps(plan) if step.validation]
    step_queue.replace_queue(target.state, later, comparison.busy)


def provide(target: Session, comparison: SchemaComparison) -> bool:
    """Restore what a followed change may need. Returns whether there was anything."""
    steps, records = comparison.prerequisites()
    with target.atomic():
        step_queue.prepare(target)
        made = {step.key for step in steps if not running.attempt(target, step)}
        objects.store(target.state, [record for record in records if record.key in made])
    return bool(made)


def rehearse(target: Session, comparison: SchemaComparison, accept: Collection[Code]) -> list[Finding]:
    plan = comparison.plan()
    with apply_pauses.pausing(target.state, _HOLD_SECONDS):
        failed = running.rehearse(target, plan.steps, comparison.archive)
    coming = [
        warning(Code.AT_CUTOVER, f"{step.problem}, which cutover carries over")
        for step in _immediate_steps(plan)
        if step.problem
    ]
    return require_accepted([*plan.findings, *(failure.finding for failure in failed)], accept) + coming


def foresee(target: Session, comparison: SchemaComparison) -> list[Finding]:
    """The blockers that show without holding the stream. Only the steps that change no existing object are tried."""
    plan = comparison.plan()
    archive = comparison.archive
    lacking = [entry for entry in comparison.wanted if not comparison.is_present(entry)]
    with_tables = archive.with_dependents(entry for entry in lacking if entry.table)
    apart = {entry.key for entry in lacking} - {entry.key for entry in with_tables}
    steps = [step for step in plan.steps if step.creates in apart or step.code is Code.SETTING]
    return blocking([*plan.findings, *(failure.finding for failure in running.rehearse(target, steps, archive))])


def relax(target: Session, comparison: SchemaComparison) -> None:
    """Try to unblock the stream: run the steps that let the target take more rows, or that a table may need."""
    for step in _immediate_steps(comparison.plan()):
        if step.relaxes or step.kind in (*VIEWS, *ROUTINES, "TYPE", "DOMAIN", "EXTENSION", "SCHEMA"):
            run_tolerantly(target, [step])


def run_tolerantly(target: Session, steps: Sequence[Step]) -> None:
    """Run all of the steps or none. A failure is only logged, since the next comparison finds and reports it."""
    with target.atomic():
        step_queue.prepare(target)
        if failures := running.run(target, steps, Archive()):
            log.info("%s", failures[0].finding.message)
            raise Undo


def _immediate_steps(plan: SchemaPlan) -> list[Step]:
    return [step for step in plan.steps if step.stage is Stage.PRE_DATA]


def _remaining_differences(plan: SchemaPlan) -> list[Finding]:
    return [
        blocker(step.code, step.problem, target=step.shown)
        for step in _immediate_steps(plan)
        if step.problem and not step.optional
    ]


def _run(target: Session, archive: Archive, plan: SchemaPlan, accept: Collection[Code]) -> list[Failure]:
    """Commit the plan, and queue what it holds back. If a step fails, nothing is committed."""
    now = _immediate_steps(plan)
    held = [step for step in plan.steps if step.stage is Stage.CUTOVER]
    if not plan.steps:
        with target.atomic(durable=True):
            _store(target, plan, held)
        return []
    with apply_pauses.pausing(target.state, _HOLD_SECONDS):
        if blocking(accepting(plan.findings, accept)):
            failures = running.rehearse(target, plan.steps, archive)
            require_accepted([*plan.findings, *(failure.finding for failure in failures)], accept)
        return _apply_steps(target, archive, now, partial(_store, target, plan, held), held)


def _apply_steps(
    target: Session, archive: Archive, steps: list[Step], store: Callable[[], None], rehearsed: Sequence[Step] = ()
) -> list[Failure]:
    """Run the steps and call `store` in one transaction. The `rehearsed` steps must pass too, but are rolled back.

    If that would take more locks than the server has, everything is rehearsed and then committed in parts. A crash
    between the parts leaves some steps done, and the next comparison plans the rest.
    """
    if steps:
        log.info("carrying over %s to the schema", counted(len(steps), "change"))
    for step in (step for step in steps if step.adds_label):
        run_tolerantly(target, [step])  # no transaction can use a label that it has added
    most = running.most_relations(target)
    if len(steps) + len(rehearsed) <= most:
        return _commit(target, archive, steps, rehearsed, store)
    if failures := running.rehearse(target, [*steps, *rehearsed], archive):
        return failures
    while len(steps) > most:
        if failures := _commit(target, archive, steps[:most], [], lambda: None):
            return failures
        steps = steps[most:]
    return _commit(target, archive, steps, [], store)


def _commit(
    target: Session, archive: Archive, steps: list[Step], rehearsed: Sequence[Step], store: Callable[[], None]
) -> list[Failure]:
    with target.atomic():
        step_queue.prepare(target)
        failures = running.run(target, steps, archive)
        if not failures:
            with target.atomic(keep=False):
                failures = running.run(target, rehearsed, archive)
        if failures:
            raise Undo
        store()
    return failures


def _store(target: Session, plan: SchemaPlan, held: list[Step]) -> None:
    """Store a plan's records, and replace all the steps that are held back until the cutover."""
    objects.forget(target.state, plan.dropped)
    objects.store(target.state, plan.records)
    step_queue.replace_held_back(target.state, [step.queued for step in held])
