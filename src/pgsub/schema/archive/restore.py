"""Creates what a new subscription or further tables need before any row, and queues the rest.

The steps are queued before they run, so after a crash the next run goes on from the queue.
"""

import logging
from collections.abc import Sequence

from pgsub.pg.sessions import Endpoints, Session
from pgsub.schema.archive import reprinting, running
from pgsub.schema.archive.comparison import SchemaPlan
from pgsub.schema.archive.dumper import Dumper
from pgsub.schema.archive.steps import Step
from pgsub.state import objects, step_queue
from pgsub.state.step_queue import Stage

log = logging.getLogger(__name__)


def queue(target: Session, plan: SchemaPlan) -> None:
    """Queue a plan's steps in the caller's transaction, and run as many of the first as one transaction can."""
    step_queue.insert(target.state, (step.queued for step in plan.steps if not _is_direct(step)))
    objects.store(target.state, plan.records)
    _create_some(target)


def finish(target: Session, steps: Sequence[Step] = ()) -> None:
    """Run the remaining steps that come before any row, and then those of `steps` that were never queued.

    If a crash keeps the latter from running, the cutover's comparison finds them again.
    """
    remaining = True
    while remaining:
        with target.atomic():
            remaining = _create_some(target)
    for step in (step for step in steps if _is_direct(step) and step.stage is not Stage.CUTOVER):
        with target.atomic():
            step_queue.prepare(target)
            if failure := running.attempt(target, step):
                log.warning("%s", failure.finding)


def _is_direct(step: Step) -> bool:
    """Whether a step is never queued: a secret one may hold a password, and an optional one must block nothing."""
    return step.secret or step.optional


def _create_some(target: Session) -> bool:
    """Run as many of the steps before any row as one transaction can lock. Returns whether any remain."""
    most = running.most_relations(target)
    early = step_queue.read(target.state, Stage.PRE_DATA, limit=most + 1)
    step_queue.prepare(target)
    step_queue.run_all(target.state, early[:most])
    return len(early) > most


def read_back(endpoints: Endpoints, source: Session, target: Session) -> None:
    """Store how the target prints what was restored, before anyone else can have changed it.

    This is needed only by a role that may not create a scratch database. See reprinting.py.
    """
    if objects.any_to_read_back(target.state):
        archive = Dumper.between(endpoints, source, target).read(target)
        reprinting.read_back(target, archive, objects.read(target.state))
