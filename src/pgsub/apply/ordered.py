"""Writes changes one by one in the source's order, as prepared statements in a pipeline.

This defines what applying a change means, and it is the only place that settles conflicts. `folded.py` is a shortcut
that must give the same result.
"""

import math
from collections.abc import Iterator, Mapping

from pgsub.apply import statements
from pgsub.apply.binding import Binding
from pgsub.apply.changes import Changes
from pgsub.apply.pipeline import Pipeline, Statement
from pgsub.apply.policy import OnConflict, Policy, Rejection
from pgsub.apply.statements import Composer, Verdict
from pgsub.core.errors import UNIQUE_VIOLATION, Blocked, Error
from pgsub.pg.protocol.rows import old_and_new
from pgsub.state import problems
from pgsub.state.problems import ConflictKind
from pgsub.target import indexes
from pgsub.write.write_context import PLAIN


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
        self._bindings = bindings
        self._length = len(log)

    def write(self) -> None:
        """All changes go in one round trip, unless a duplicate must be settled among them."""
        pipeline = self._pipeline
        settles = self._policy.on_conflict is not OnConflict.STOP
        rest = range(self._length)
        size = len(rest)
        while rest:
            if settles:
                # The savepoint travels with the changes. psycopg's transaction() would send it at once, which costs a
                # round trip and may overtake a BEGIN that is still deferred.
                pipeline.defer("SAVEPOINT changes")
            sent: list[tuple[int, Verdict | None]] = []
            counts, error = pipeline.attempt(self._statements(rest[:size], sent))
            unusual = [(at, each) for (at, each), n in zip(sent, counts, strict=False) if each and n != each.usual]
            for place, verdict in unusual:
                if verdict.resolution is None:
                    raise self._rejection(place, Blocked("the row to update is missing on the target"), verdict.kind)
            if not error:
                pipeline.execute([self._record(place, verdict) for place, verdict in unusual])
                rest = rest[size:]
                size *= 2
            else:
                if not isinstance(error, Blocked) or len(counts) == len(sent):
                    raise error
                failed, _ = sent[len(counts)]
                if error.sqlstate != UNIQUE_VIOLATION:
                    raise self._rejection(failed, error, ConflictKind.REJECTED)
                if not settles:
                    raise self._rejection(failed, error, ConflictKind.DUPLICATE_KEY)
                # The rollback undoes the changes before the duplicate too. The next round writes only those, so that
                # the duplicate is first in the round after it, and can be settled.
                pipeline.writer.run("ROLLBACK TO changes")
                for binding in self._bindings.values():
                    pipeline.expect_tuples(binding.table, math.inf)
                if counts:
                    size = failed - rest.start
                else:
                    rest = range(failed + 1 if self._settle(failed, error) else failed, rest.stop)
                    size = 2  # The next change may have a Begin before it.
            if settles:
                pipeline.defer("RELEASE changes")

    def _statements(self, places: range, sent: list[tuple[int, Verdict | None]]) -> Iterator[Statement]:
        """Yield the statements for these places of the log, and note each one's place and verdict in `sent`."""
        for place, statement, verdict in self._changes.steps(places):
            sent.append((place, verdict))
            yield statement

    def _settle(self, place: int, error: Error) -> bool:
        """Settle a duplicate in a unique index. Returns False if the change must now be tried again."""
        use = self._policy.on_conflict
        if use is OnConflict.SOURCE:
            binding = self._changes.binding(place)
            change = self._changes.change(place)
            violated = indexes.read(self._pipeline.writer, binding.table.members, error.constraint or "?")
            deletes = [statements.delete_colliding(binding, change, index) for index in violated]
            if not any(self._pipeline.attempt(deletes).counts):
                raise self._rejection(place, error, ConflictKind.DUPLICATE_KEY)
        self._pipeline.execute([self._record(place, Verdict(0, ConflictKind.DUPLICATE_KEY, use))])
        return use is OnConflict.TARGET

    def _record(self, place: int, verdict: Verdict) -> Statement:
        """Return the statement that records a settled conflict in pgsub.conflict."""
        binding = self._changes.binding(place)

        def build() -> statements.Template:
            compose = Composer(binding)
            key = statements.key_text(compose)
            insert = problems.settled_conflict_insert(
                self._subscription, binding.rel.label, verdict.kind, str(verdict.resolution), key, len(compose.fields)
            )
            return compose.own_template(insert)

        old, new = old_and_new(self._changes.change(place))
        keyed = statements.bind(binding, binding.cached(("conflict", verdict), build), old + new, PLAIN)
        begin = self._changes.begin(place)
        params = [*keyed.params, str(begin.xid).encode(), str(begin.final_lsn).encode()]
        return Statement(keyed.sql, params, (*keyed.types, 0, 0), [*(keyed.formats or ()), 0, 0])

    def _rejection(self, place: int, error: Error, kind: ConflictKind) -> Rejection:
        """Roll back, and describe the rejected change.

        The key is readable only in the text format. The engine retries in that format before it reports anything.
        """
        self._pipeline.rollback()
        binding = self._changes.binding(place)
        codec = self._pipeline.writer.codec
        key = None
        old, _ = old_and_new(self._changes.change(place))
        if binding.key and not binding.whole_row:
            shown = (v.decode(codec, "replace") if isinstance(v := old[f.place], bytes) else "?" for f in binding.key)
            key = f"({', '.join(field.column.name for field in binding.key)})=({', '.join(shown)[:500]})"
        return Rejection(error, self._changes.begin(place), binding.rel, kind, key)
