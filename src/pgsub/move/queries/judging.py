"""Tries a statement on both sides, and notes how the target differs.

Every statement is planned first. The queries that are fit for it are run afterwards, under one pair of snapshots.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from psycopg.postgres import types as builtin

from pgsub.core.findings import counted
from pgsub.move.hashes import Hasher
from pgsub.move.queries import text, trials
from pgsub.move.queries.acting import TIMED_OUT, Hindered, Refusal, Stage
from pgsub.move.queries.causes import Causes
from pgsub.move.queries.reach import Reach, Relation
from pgsub.move.queries.trials import Answer, Trial
from pgsub.move.queries.verdicts import Kind, Obstacle, StatementProblem, StatementVerdict
from pgsub.move.queries.workload import Sender
from pgsub.move.snapshots import Pair
from pgsub.pg.sessions import Session

_UNTYPED_PARAMETER = "42P18"
_SYNTAX_ERROR = "42601"
_NO_PRIVILEGE = "42501"
_MOST_UNTYPED = 30
_ABOUT_THE_STATEMENT = ("42", "0A", "3F")  # These errors quote the statement or an object's name, and no row.
_ABOUT_AN_OBJECT = ("42P01", "42883", "42703", "42704", "42501", "3F000")
_OF_A_DUMP = re.compile(r"\b(tableoid|attrelid|proretset|relhasoids)\b")
_FLOATS = (builtin["float4"].oid, builtin["float8"].oid)
_MORE = 1.2  # times the source's work, from which a query is measured again
_MUCH_MORE = 5  # and from which it is reported
_SCHEMA_MAY_HAVE_CHANGED = (
    "If the source's schema has changed since the copy, pgsub verify shows that, and cutover carries it over."
)
_MAY_BE_A_CONSTANT = (
    "From 15 on, $1AND needs a space. But pg_stat_statements also shows 'a'AND so, which is fine. --log tells which."
)


@dataclass(frozen=True)
class Side:
    session: Session  # for pgsub's own queries
    stage: Stage
    types: dict[int, str] = field(default_factory=dict)

    def type_name(self, oid: int) -> str:
        if oid not in self.types:
            self.types[oid] = self.session.value("SELECT format_type($1, NULL)", oid)
        return self.types[oid]


@dataclass(frozen=True)
class Runnable:
    """A query that both sides have planned, and that has no effect on either."""

    verdict: StatementVerdict
    sender: Sender
    query: str
    types: Sequence[int]  # of its columns on the source
    compared: Sequence[int]  # the columns whose type is the same on the target


class Judge:
    def __init__(self, source: Side, target: Side, reach: Reach, timeout: float, *, shows_values: bool) -> None:
        self._source = source
        self._target = target
        self._reach = reach
        self._timeout = timeout
        self._shows_values = shows_values
        self._causes = Causes(source.session, target.session, source.stage, target.stage)
        self._hasher = Hasher(source.session, target.session)

    def plan(self, verdict: StatementVerdict, sender: Sender, statement: str, may_run: bool) -> Runnable | Obstacle:
        """Returns why the statement is not to be run, if so. Raises Hindered if it cannot be tried at all."""
        statement, old = self._on_the_source(sender, statement)
        note = partial(self._note, verdict, sender, statement)
        try:
            new = trials.plan(self._target.stage, sender, statement)
        except Refusal as refusal:
            note(self._refused(statement, refusal))
            return Obstacle.REFUSED
        if changes := self._other_types(old, new):
            note(StatementProblem(Kind.OTHER_TYPE, f"a result has another type on the target: {', '.join(changes)}"))
        if old.plan and new.plan and (cause := self._causes.of_worse_plan(sender, statement, old.plan, new.plan)):
            message = f"the target has a worse plan, of cost {new.plan.cost:,.0f} against {old.plan.cost:,.0f}"
            note(StatementProblem(Kind.WORSE_PLAN, message, cause, old.plan.lines, new.plan.lines))
        if obstacle := self._obstacle_to_running(sender, statement, old, new, may_run):
            return obstacle
        pairs = list(zip(old.columns or (), new.columns or (), strict=True))
        alike = [n for n, (here, there) in enumerate(pairs) if not self._other_type(here, there)]
        return Runnable(verdict, sender, statement, [oid for _, oid in old.columns or ()], alike)

    def _on_the_source(self, sender: Sender, statement: str) -> tuple[str, Trial]:
        """A parameter whose type nothing tells, as in concat($1), is taken for text."""
        for _ in range(_MOST_UNTYPED):
            try:
                return statement, trials.plan(self._source.stage, sender, statement)
            except Refusal as refusal:
                if refusal.sqlstate != _UNTYPED_PARAMETER or not (found := re.search(r"\$\d+", refusal.words)):
                    break
                statement = text.with_values(statement, {found[0]: f"{found[0]}::text"})
        raise Hindered(Obstacle.SOURCE_REFUSES)

    def _note(self, verdict: StatementVerdict, sender: Sender, statement: str, problem: StatementProblem) -> None:
        """A statement has one problem of each kind, from the first of its examples that shows it."""
        if any(each.kind is problem.kind for each in verdict.problems):
            return
        try:
            relations = self._reach.relations(trials.relations(self._source.stage, sender, statement))
        except Refusal:  # The source's schema has just changed.
            raise Hindered(Obstacle.SOURCE_REFUSES) from None
        if self._reach.stays_behind(relations):
            raise Hindered(Obstacle.STAYS_BEHIND)
        is_monitoring = not self._reach.is_applications(statement, relations)
        if is_monitoring and not _is_worth_naming(problem.kind, statement, relations):
            return
        is_own_role = sender.login == self._source.session.conn.info.user
        if is_monitoring and is_own_role and _OF_A_DUMP.search(statement):
            return  # pgsub and its pg_dump have read the catalogs so, and know each version's.
        verdict.monitoring = is_monitoring
        verdict.problems.append(replace(problem, example=statement if self._shows_values else ""))

    def _refused(self, statement: str, refusal: Refusal) -> StatementProblem:
        words = refusal.words if self._shows_values else _without_values(refusal, statement)
        cause = ""
        if refusal.sqlstate in _ABOUT_AN_OBJECT and not self._causes.new_planner:
            cause = _SCHEMA_MAY_HAVE_CHANGED
        elif refusal.sqlstate == _SYNTAX_ERROR and text.has_word_at_parameter(statement):
            cause = _MAY_BE_A_CONSTANT
        return StatementProblem(Kind.REFUSED, f"only the target refuses it: {words}", cause)

    def _other_types(self, old: Trial, new: Trial) -> list[str]:
        if old.columns is None or new.columns is None:
            return []
        if len(old.columns) != len(new.columns):
            return [f"it has {counted(len(new.columns), 'column')}, not {len(old.columns)}"]
        return list(filter(None, map(self._other_type, old.columns, new.columns)))

    def _other_type(self, here: tuple[str, int], there: tuple[str, int]) -> str | None:
        old, new = self._source.type_name(here[1]), self._target.type_name(there[1])
        return None if old == new else f"{here[0]} is {new}, not {old}"

    def _obstacle_to_running(
        self, sender: Sender, statement: str, old: Trial, new: Trial, may_run: bool
    ) -> Obstacle | None:
        if text.parameters(statement):
            return Obstacle.NO_VALUES
        if not (may_run and old.plan):
            return Obstacle.NO_POSITION
        if old.columns is None or self._reach.hides_an_effect(statement + old.explained):
            return Obstacle.HAS_EFFECT
        if not all(trials.is_pure(side.stage, sender, statement) for side in (self._source, self._target)):
            return Obstacle.HAS_EFFECT
        if not self._reach.are_streamed(old.plan.tables) or new.columns is None or len(new.columns) != len(old.columns):
            return Obstacle.NOT_STREAMED
        return None

    def run(self, runnable: Runnable, pair: Pair) -> None:
        """Compare the answers and the work. Raises Hindered if the answers cannot be compared."""
        note = partial(self._note, runnable.verdict, runnable.sender, runnable.query)
        old = self._source_answer(runnable, pair)
        try:
            new = self._answer(self._target, runnable, pair.target)
        except Refusal as refusal:
            self._require_comparable(runnable, pair)
            note(self._refused(runnable.query, refusal))
            return
        except Hindered as hindered:
            if hindered.sqlstate == TIMED_OUT and old.plan.milliseconds * 10 < self._timeout * 1000:
                took = f"over {self._timeout:g} s on the target, and {old.plan.milliseconds:.0f} ms on the source"
                self._note_work(runnable, pair, f"it takes {took}", note)
            raise
        if new.plan.work.exceeds(old.plan.work, _MORE):
            self._judge_work(runnable, pair, note)
        if difference := _difference(runnable.query, old, new):
            difference = self._confirmed_difference(runnable, pair)
        if difference:
            note(StatementProblem(Kind.OTHER_ANSWER, f"the target gives another answer: {difference}"))

    def _answer(self, side: Side, runnable: Runnable, snapshot: str, with_locks: bool = False) -> Answer:
        return trials.run(
            side.stage,
            runnable.sender,
            runnable.query,
            snapshot,
            width=len(runnable.types),
            compared=runnable.compared,
            hashed=self._hasher.of_row,
            with_locks=with_locks,
        )

    def _source_answer(self, runnable: Runnable, pair: Pair, with_locks: bool = False) -> Answer:
        try:
            return self._answer(self._source, runnable, pair.source, with_locks)
        except Refusal:
            raise Hindered(Obstacle.SOURCE_REFUSES) from None

    def _read_by(self, runnable: Runnable, pair: Pair) -> list[Relation]:
        """Only a run shows what a query's functions read."""
        answer = self._source_answer(runnable, pair, with_locks=True)
        if answer.is_void:
            raise Hindered(Obstacle.BUSY)
        return self._reach.relations(answer.locked)

    def _require_comparable(self, runnable: Runnable, pair: Pair) -> list[Relation]:
        relations = self._read_by(runnable, pair)
        with_rows = (each for each in relations if each.kind not in "vp" or not each.is_users)
        if not self._reach.are_streamed((each.schema, each.name) for each in with_rows):
            raise Hindered(Obstacle.NOT_STREAMED)
        return relations

    def _confirmed_difference(self, runnable: Runnable, pair: Pair) -> str | None:
        """Ask again, in a way that leaves nothing to chance."""
        relations = self._require_comparable(runnable, pair)
        if not self._reach.has_defined_answer(runnable.query, relations):
            raise Hindered(Obstacle.UNDEFINED_ANSWER)
        inexact = _FLOATS if self._reach.adds_up(runnable.query, relations) else ()
        defined = replace(
            runnable,
            query=text.without_ties(runnable.query, len(runnable.types)),
            compared=[n for n in runnable.compared if runnable.types[n] not in inexact],
        )
        try:
            old = self._answer(self._source, defined, pair.source, with_locks=True)
            new = self._answer(self._target, defined, pair.target, with_locks=True)
        except Refusal:  # A column cannot be sorted.
            raise Hindered(Obstacle.UNDEFINED_ANSWER) from None
        if old.is_void or new.is_void:
            raise Hindered(Obstacle.BUSY)
        return _difference(runnable.query, old, new)

    def _judge_work(self, runnable: Runnable, pair: Pair, note: Callable[[StatementProblem], None]) -> None:
        """A first run also reads the catalogs, so both sides run it once more."""
        old = self._source_answer(runnable, pair).plan.work
        try:
            new = self._answer(self._target, runnable, pair.target).plan.work
        except Refusal:
            raise Hindered(Obstacle.BUSY) from None
        if new.exceeds(old, _MUCH_MORE):
            self._note_work(runnable, pair, f"the target does much more work: {new}, against {old}", note)

    def _note_work(
        self, runnable: Runnable, pair: Pair, message: str, note: Callable[[StatementProblem], None]
    ) -> None:
        """It takes the place of a worse plan, which was only an estimate."""
        sender, query, verdict = runnable.sender, runnable.query, runnable.verdict
        try:
            old, new = (trials.plan(side.stage, sender, query).plan for side in (self._source, self._target))
        except Refusal:
            raise Hindered(Obstacle.BUSY) from None
        assert old and new
        tables = [(each.schema, each.name) for each in self._read_by(runnable, pair)]
        cause = self._causes.likely(sender, query, old, tables, None if old.way == new.way else old.indexes)
        cause = cause or (self._causes.by_the_version(old) if old.way != new.way else "")
        # How soon a scan meets the rows that end it is a matter of luck, as is a plan from another sample.
        is_luck = old.way != new.way or text.picks_rows(query) or "exists" in query.lower()
        if cause or not is_luck:
            note(StatementProblem(Kind.MORE_WORK, message, cause, old.lines, new.lines))
            verdict.problems = [each for each in verdict.problems if each.kind is not Kind.WORSE_PLAN]


def _is_worth_naming(kind: Kind, statement: str, relations: Sequence[Relation]) -> bool:
    """For a statement on none of the user's tables. Every version has other catalogs, with other rows and plans."""
    is_about_the_server = bool(relations) or "pg_" in statement
    return kind is Kind.REFUSED or (kind in (Kind.OTHER_TYPE, Kind.OTHER_ANSWER) and not is_about_the_server)


def _without_values(refusal: Refusal, statement: str) -> str:
    """Even planning can read rows, in an immutable function, and any error may then quote one."""
    is_about_the_text = refusal.is_from_parsing and refusal.sqlstate.startswith(_ABOUT_THE_STATEMENT)
    if refusal.is_raised_by_code or not (is_about_the_text or refusal.sqlstate == _NO_PRIVILEGE):
        return refusal.safely
    words = refusal.words
    for value in sorted(text.values_in(statement), key=len, reverse=True):
        words = re.sub(rf"(?<!\w){re.escape(value)}(?!\w)", "?", words, flags=re.IGNORECASE)
    return words


def _difference(query: str, old: Answer, new: Answer) -> str | None:
    if old.rows != new.rows:
        return f"{counted(new.rows, 'row')}, not {old.rows:,}"
    if old.digest != new.digest:
        return f"other values, in {counted(new.rows, 'row')}"
    return "the same rows in another order" if old.order != new.order and text.is_ordered(query) else None
