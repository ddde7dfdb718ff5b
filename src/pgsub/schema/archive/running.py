"""Runs steps on the target, to keep their effect or to roll it back, and reports each one that fails.

Each step runs under a savepoint, so one pass finds all the failures and not only the first.
"""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from pgsub.core.codes import Code
from pgsub.core.errors import UNIQUE_VIOLATION, Blocked, Error
from pgsub.core.findings import Finding, blocker, warning
from pgsub.pg.sessions import Session
from pgsub.schema.archive.steps import Step
from pgsub.schema.archive.toc import TABLES, VIEWS, Archive, TocEntry
from pgsub.state import step_queue
from pgsub.state.step_queue import Stage
from pgsub.target import settings

_OUT_OF_LOCKS = "53200"
_ORDER = (Stage.PRE_DATA, Stage.INDEXES, Stage.POST_DATA, Stage.CONCURRENT, Stage.ACCESS, Stage.CUTOVER)
_RELATIONS = (*TABLES, *VIEWS, "SEQUENCE", "INDEX", "CONSTRAINT")
_LOCKS_PER_RELATION = 6  # its own, and those of its types, its TOAST table and that one's index


@dataclass(frozen=True)
class Failure:
    step: Step
    error: Error

    @property
    def finding(self) -> Finding:
        step = self.step
        cause = f"SQLSTATE {self.error.sqlstate}" if step.secret else self.error.message
        finding = (warning if step.optional else blocker)(step.code, f"cannot restore {step.title}: {cause}")
        if self.error.sqlstate == "42501":
            hint = "Have an administrator run this, or give pgsub's role the right."
            skip = " --skip-object leaves an object out." if step.code is Code.SCHEMA else ""
            return replace(finding, hint=hint + skip, side="target" if step.shown else None, sql=step.shown)
        if step.code is Code.SETTING:
            return replace(finding, hint="Give the target's server what it lacks, or change the source's setting.")
        if self.error.sqlstate == UNIQUE_VIOLATION:
            return replace(finding, hint=step_queue.DUPLICATES)
        hint = "Create what it needs on the target, change it on the source, or leave it out with --skip-object."
        return replace(finding, hint=hint)


def attempt(target: Session, step: Step) -> Failure | None:
    """Run one step under a savepoint in the caller's transaction, and return its failure if it has one."""
    try:
        with target.atomic():
            step_queue.run_definition(target, step.sql, step.owner)
    except Blocked as error:
        if error.sqlstate == _OUT_OF_LOCKS:
            raise
        return Failure(step, error)
    return None


def run(target: Session, steps: Sequence[Step], archive: Archive) -> list[Failure]:
    """Run steps in the caller's transaction. A failed step's dependents are skipped, so a cause is reported once."""
    failures = []
    lost = set[str]()
    for step in steps:
        if step.key not in lost and (failure := attempt(target, step)):
            failures.append(failure)
            entry = archive.by_key.get(step.key)
            lost.update(each.key for each in (archive.with_dependents([entry]) if entry else ()))
    return failures


def run_in_parts(target: Session, steps: Sequence[Step], archive: Archive) -> list[Failure]:
    """Commit the steps that pass, in as many transactions as the server's locks call for."""
    failures: list[Failure] = []
    size = most_relations(target)
    for at in range(0, len(steps), size):
        failed = (archive.by_key[each.step.key] for each in failures if each.step.key in archive.by_key)
        lost = {entry.key for entry in archive.with_dependents(failed)}
        part = [step for step in steps[at : at + size] if step.key not in lost]
        with target.atomic():
            step_queue.prepare(target)
            if any(step.owner for step in part) or (part and attempt(target, _as_one(part))):
                failures += run(target, part, archive)
    return failures


def rehearse(target: Session, steps: Sequence[Step], archive: Archive) -> list[Failure]:
    """Run the steps and roll them back. One transaction can lock only so much, so a large schema goes in groups."""
    steps = sorted(steps, key=lambda step: _ORDER.index(step.stage))
    failures: dict[Step, Failure] = {}
    for group in _groups(steps, archive, most_relations(target)):
        try:
            with target.atomic(keep=False):
                step_queue.prepare(target)
                found = [] if _all_pass(target, group) else run(target, group, archive)
        except Blocked as error:
            if error.sqlstate != _OUT_OF_LOCKS:
                raise
            continue  # as for a key that references thousands of partitions, which `run` creates one at a time
        failures |= {failure.step: failure for failure in found}
    return list(failures.values())


def steps_for(entries: Collection[TocEntry], steps: Sequence[Step], archive: Archive) -> list[Step]:
    """The steps that a statement needs if it names these entries: also their keys and rules, and what has no name."""
    tables = {entry.table for entry in entries if entry.table}
    implied = [entry for entry in archive if entry.table in tables or entry.kind in ("SCHEMA", "EXTENSION", "CAST")]
    needed = archive.closure([*entries, *implied], lambda entry: _needs(archive, entry))
    grants = [each for entry in needed for each in archive.needed_by(entry) if each.kind == "ACL"]
    keys = {entry.key for entry in (*needed, *grants)}
    return sorted((step for step in steps if step.key in keys), key=lambda step: _ORDER.index(step.stage))


def relations_in(steps: Sequence[Step]) -> int:
    return sum(step.kind in _RELATIONS for step in steps)


@contextmanager
def restored(target: Session, steps: Sequence[Step], archive: Archive) -> Iterator[None]:
    """A transaction that has the effect of the steps that pass, and is rolled back."""
    with target.atomic(keep=False):
        pinned = settings.current(target)
        step_queue.prepare(target)
        if any(step.owner for step in steps) or attempt(target, _as_one(steps)):
            run(target, steps, archive)
        target.set_local(**pinned)
        yield


def _as_one(steps: Sequence[Step]) -> Step:
    return Step("", "\n".join(step.sql for step in steps), "")


def most_relations(target: Session) -> int:
    """How many relations one transaction may create, while leaving half of the server's locks to others."""
    query = "SELECT current_setting('max_locks_per_transaction')::int * current_setting('max_connections')::int"
    return max(10, int(target.value(query)) // 2 // _LOCKS_PER_RELATION)


def _all_pass(target: Session, steps: Sequence[Step]) -> bool:
    """Try all the steps in one round trip, and roll them back. Usually they all pass."""
    if any(step.owner for step in steps):
        return False
    with target.atomic(keep=False):
        return not attempt(target, _as_one(steps))


def _groups(steps: Sequence[Step], archive: Archive, most: int) -> Iterator[list[Step]]:
    """Split the steps into groups of about `most` relations. Each group includes the steps of all that it needs."""
    entries = [entry for key in dict.fromkeys(step.key for step in steps) if (entry := archive.by_key.get(key))]
    if sum(entry.kind in _RELATIONS for entry in entries) <= most:
        yield list(steps)
        return
    places: dict[str, list[int]] = {}
    for place, step in enumerate(steps):
        places.setdefault(step.key if step.key in archive.by_key else "", []).append(place)
    common = [entry for entry in entries if entry.kind in ("SCHEMA", "EXTENSION")]
    for part in _parts(_by_table(entries), most):
        needed = archive.closure([*common, *part], lambda entry: _needs(archive, entry))
        chosen = [place for key in ("", *(entry.key for entry in needed)) for place in places.get(key, ())]
        yield [steps[place] for place in sorted(chosen)]


def _needs(archive: Archive, entry: TocEntry) -> list[TocEntry]:
    """The entries that an entry needs. A partition also needs its attachment, which the archive only implies.

    Without that, its indexes could not be attached.
    """
    needs = archive.needs(entry)
    attachments = (e for e in archive.needed_by(entry) if e.kind == "TABLE ATTACH" and e.table == entry.table)
    return [*needs, *attachments] if entry.kind in TABLES else needs


def _by_table(entries: Collection[TocEntry]) -> Iterator[list[TocEntry]]:
    together: dict[int, list[TocEntry]] = {}
    for entry in entries:
        together.setdefault(entry.table or -entry.id, []).append(entry)
    return iter(together.values())


def _parts(tables: Iterator[list[TocEntry]], most: int) -> Iterator[list[TocEntry]]:
    part: list[TocEntry] = []
    relations = 0
    for entries_of_table in tables:
        part += entries_of_table
        relations += sum(entry.kind in _RELATIONS for entry in entries_of_table)
        if relations >= most:
            yield part
            part = []
            relations = 0
    yield part
