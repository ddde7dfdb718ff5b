"""Writes changes one by one in the source's order, as prepared statements in a pipeline.

This defines what applying a change means, and it is the only place that settles conflicts. `folded.py` is a shortcut
that must give the same result.
"""

from collections.abc import Callable, Mapping
from itertools import islice

from pgsub.apply import statements
from pgsub.apply.binding import Binding
from pgsub.apply.changes import Changes, Step
from pgsub.apply.pipeline import Pipeline, Statement
from pgsub.apply.policy import OnConflict, Policy, Rejection
from pgsub.apply.statements import Composer, Verdict
from pgsub.errors import UNIQUE_VIOLATION, Blocked, Error
from pgsub.protocol.rows import old_and_new
from pgsub.state import problems
from pgsub.state.problems import ConflictKind
from pgsub.target import indexes
from pgsub.writing.write_context import PLAIN

WINDOW = 5000  # This many changes are sent in one round trip.


class OrderedWriter:
    """Writes one segment. After a Rejection, the target's transaction has been rolled back."""

    def __init__(
        self, pipeline: Pipeline, subscription: str, policy: Policy, log: list[bytes], bindings: Mapping[int, Binding]
    ) -> None:
        """It writes those changes of the log whose tables are among the bindings."""
        self._pipeline = pipeline
        self._subscription = subscription
        self._policy = policy
        self._changes = Changes(log, bindings, policy)

    def write(self) -> None:
        steps = self._changes.steps()
        ahead: list[Step] = []

        def compose() -> None:
            ahead.extend(islice(steps, WINDOW - len(ahead)))

        compose()
        while ahead:
            window = ahead
            ahead = []  # `compose` fills this again while the server works on the window.
            self._write_window(window, compose)

    def _write_window(self, steps: list[Step], meanwhile: Callable[[], None]) -> None:
        pipeline = self._pipeline
        settles = self._policy.on_conflict is not OnConflict.STOP
        size = len(steps)
        while steps:
            if settles:
                # The savepoint travels with the changes. psycopg's transaction() would send it at once, which costs a
                # round trip and may overtake a BEGIN that is still deferred.
                pipeline.defer("SAVEPOINT changes")
            part = steps[:size]
            counts, error = pipeline.attempt([step.statement for step in part], meanwhile)
            unusual = [(s, s.verdict) for s, n in zip(part, counts, strict=False) if s.verdict and n != s.verdict.usual]
            for step, verdict in unusual:
                if verdict.resolution is None:
                    raise self._rejection(step, Blocked("the row to update is missing on the target"), verdict.kind)
            if not error:
                pipeline.execute([self._record(step, verdict) for step, verdict in unusual])
                steps = steps[size:]
                size *= 2
            elif not isinstance(error, Blocked) or len(counts) == len(part):
                raise error
            elif error.sqlstate != UNIQUE_VIOLATION:
                raise self._rejection(part[len(counts)], error, ConflictKind.REJECTED)
            elif not settles:
                raise self._rejection(part[len(counts)], error, ConflictKind.DUPLICATE_KEY)
            else:
                # The rollback undoes the changes before the duplicate too. The next round writes only those, so that
                # the duplicate is first in the round after it, and can be settled.
                pipeline.writer.run("ROLLBACK TO changes")
                size = len(counts) or 1
                if not counts and self._settle(part[0], error):
                    steps = steps[1:]
            if settles:
                pipeline.defer("RELEASE changes")

    def _settle(self, step: Step, error: Error) -> bool:
        """Settle a duplicate in a unique index. Returns False if the change must now be tried again."""
        use = self._policy.on_conflict
        if use is OnConflict.SOURCE:
            binding = self._changes.binding(step.place)
            change = self._changes.change(step.place)
            violated = indexes.read(self._pipeline.writer, binding.table.members, error.constraint or "?")
            deletes = [statements.delete_colliding(binding, change, index) for index in violated]
            if not any(self._pipeline.attempt(deletes).counts):
                raise self._rejection(step, error, ConflictKind.DUPLICATE_KEY)
        self._pipeline.execute([self._record(step, Verdict(0, ConflictKind.DUPLICATE_KEY, use))])
        return use is OnConflict.TARGET

    def _record(self, step: Step, verdict: Verdict) -> Statement:
        """Return the statement that records a settled conflict in pgsub.conflict."""
        binding = self._changes.binding(step.place)

        def build() -> statements.Template:
            compose = Composer(binding)
            key = statements.key_text(compose)
            insert = problems.settled_conflict_insert(
                self._subscription, binding.rel.label, verdict.kind, str(verdict.resolution), key, len(compose.fields)
            )
            return compose.own_template(insert)

        old, new = old_and_new(self._changes.change(step.place))
        keyed = statements.bind(binding, binding.cached(("conflict", verdict), build), old + new, PLAIN)
        begin = self._changes.begin(step.place)
        params = [*keyed.params, str(begin.xid).encode(), str(begin.final_lsn).encode()]
        return Statement(keyed.sql, params, (*keyed.types, 0, 0), [*(keyed.formats or ()), 0, 0])

    def _rejection(self, step: Step, error: Error, kind: ConflictKind) -> Rejection:
        """Roll back, and describe the rejected change.

        The key is readable only in the text format. The engine retries in that format before it reports anything.
        """
        self._pipeline.rollback()
        binding = self._changes.binding(step.place)
        codec = self._pipeline.writer.codec
        key = None
        old, _ = old_and_new(self._changes.change(step.place))
        if binding.key and not binding.whole_row:
            shown = (v.decode(codec, "replace") if isinstance(v := old[f.place], bytes) else "?" for f in binding.key)
            key = f"({', '.join(field.column.name for field in binding.key)})=({', '.join(shown)[:500]})"
        return Rejection(error, self._changes.begin(step.place), binding.rel, kind, key)
