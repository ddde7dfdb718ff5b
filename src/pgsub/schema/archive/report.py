"""The schemas' differences, for `verify`. Each comes with the SQL that a cutover would run."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from itertools import groupby

from pgsub.core.findings import Finding, blocker, warning
from pgsub.pg.sessions import Session
from pgsub.schema.archive.comparison import SchemaComparison
from pgsub.schema.archive.steps import Step
from pgsub.state import objects, step_queue
from pgsub.state.step_queue import Stage


def differences(target: Session, comparison: SchemaComparison, *, is_over: bool) -> list[Finding]:
    """Return the differences between the schemas, in an order in which their SQL can run."""
    plan = comparison.plan()
    objects.store(target.state, comparison.adopted())
    steps = _due(target, plan.steps, is_over)
    if not comparison.has_created:  # whoever has made all the tables may have meant to leave a view or a function out
        standalone = {entry.key for entry in comparison.wanted if not entry.table}
        steps = [replace(s, optional=True) if s.creates == s.key in standalone else s for s in steps]
    return [*_findings(steps), *plan.findings, *comparison.omissions()]


def _due(target: Session, steps: Collection[Step], is_over: bool) -> list[Step]:
    """Leave out the steps that are queued already, or that would act on replicated rows if they ran now."""
    queued = {step.identity or step.statement for step in step_queue.read(target.state, *Stage)}
    due = [step for step in steps if (step.identity or step.sql) not in queued]
    return [step for step in due if is_over or step.stage is not Stage.CUTOVER or step.kind in ("TABLE", "DOMAIN")]


def _findings(steps: Sequence[Step]) -> Iterator[Finding]:
    """Yield one finding for each run of consecutive steps that have the same cause."""
    for _, run in groupby(steps, key=lambda step: step.key):
        together = list(run)
        problem = (
            "; ".join(dict.fromkeys(step.problem for step in together if step.problem))
            or f"{together[0].title} must be created again"
        )
        hint = "Its SQL may hold a password, so only cutover runs it." if any(s.secret for s in together) else ""
        level = warning if all(step.optional or step.from_server for step in together) else blocker
        yield level(together[0].code, problem, hint, target=" ".join(step.shown for step in together).strip())
