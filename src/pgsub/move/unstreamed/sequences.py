"""Gives each sequence of the target the value of its counterpart on the source.

One that has been drawn from on the target is never set back, since it would hand those numbers out again.

No lease stops nextval. So a sequence that an application keeps drawing from behind the fence continues on the target
after a gap, which holds what the source may still hand out.
"""

import math
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

from pgsub.core.codes import Code
from pgsub.core.findings import Finding, blocker
from pgsub.model.reading import USER_SCHEMA
from pgsub.move.unstreamed.sequence_values import SequenceState, Watcher
from pgsub.pg.sessions import Session
from pgsub.state import sequences
from pgsub.state.store import Subscription

_LIST = f"""
    SELECT c.oid, c.oid::regclass::text AS label, has_sequence_privilege(c.oid, $1) AS allowed,
           has_sequence_privilege(c.oid, 'SELECT') AS readable,
           has_schema_privilege(n.oid, 'USAGE') AND (relpersistence = 'p' OR NOT pg_is_in_recovery()) AS reachable,
           n.nspname AS schema, c.relname AS name, n.oid::regnamespace::text AS namespace,
           relpersistence = 'p' AS persistent,
           EXISTS (SELECT FROM pg_depend WHERE (classid, objid, refclassid) = (c.tableoid, c.oid, c.tableoid)
                     AND deptype IN ('a', 'i')) AS owned,
           seqincrement AS increment, seqincrement > 0 AS ascending, seqmin AS least, seqmax AS most,
           seqstart AS start, ARRAY(
               SELECT ARRAY[tn.nspname, t.relname, attname, how::name]::text[] FROM (
                   SELECT refobjid, refobjsubid, CASE deptype WHEN 'i' THEN 'feeds' ELSE 'belongs to' END FROM pg_depend
                   WHERE (classid, objid, refclassid) = (c.tableoid, c.oid, c.tableoid) AND deptype IN ('a', 'i')
                   UNION ALL SELECT adrelid, adnum, 'feeds' FROM pg_depend JOIN pg_attrdef d
                       ON (classid, objid) = (d.tableoid, d.oid) WHERE (refclassid, refobjid) = (c.tableoid, c.oid)
               ) used (relid, number, how) JOIN pg_attribute ON (attrelid, attnum) = (relid, number)
               JOIN pg_class t ON t.oid = relid JOIN pg_namespace tn ON tn.oid = t.relnamespace
               ORDER BY 1) AS columns,
           format('AS %s MINVALUE %s MAXVALUE %s', seqtypid::regtype, seqmin, seqmax) AS bounds,
           format('INCREMENT %s START %s CACHE %s %s',
                  seqincrement, seqstart, seqcache, CASE WHEN seqcycle THEN 'CYCLE' END) AS steps
    FROM pg_sequence JOIN pg_class c ON c.oid = seqrelid JOIN pg_namespace n ON n.oid = relnamespace
    WHERE {USER_SCHEMA} ORDER BY 1"""


_GAP_SECONDS = 3600  # a gap holds what the source would hand out in this time, at the rate that was seen
_MOST_STEPS = 5000
_GAP_SHARE = 16  # a gap takes at most one in so many of the values that are left


class Sequences:
    def __init__(
        self, source: Session, target: Session, subscription: Subscription, tables: set[tuple[str, str]], whole: bool
    ) -> None:
        """Match the source's sequences with the target's.

        This covers the sequences of `tables`, and those that belong to no table. The target must have the latter if the
        whole database moves.
        """
        mapped = subscription.definition.mapping.of
        self._target = target
        # A clone and a fenced database have had all their values from the source, unless only a part has moved.
        self._mirrors = not subscription.partial and (subscription.definition.from_clone or subscription.inherits_fence)
        self._may_be_in_use = subscription.partial
        self._only_forward = bool(subscription.definition.tenants)
        there = target.rows(_LIST, "UPDATE")
        by_name = {(row.schema, row.name): row for row in there}
        by_use = defaultdict(list)
        for row in there:
            for use in row.columns:
                by_use[tuple(use)].append(row)
        self.findings: list[Finding] = []
        # Sequences go by their OIDs, each on its side.
        self._counterparts: dict[int, list[Any]] = {}
        self._fed_by: defaultdict[int, list[tuple[int, Any]]] = defaultdict(list)
        self._outdated: set[int] = set()
        self._drawn_early: set[int] = set()  # on the target, in the pause
        self._given = sequences.given(target.state)
        self._first: dict[int, SequenceState] = {}
        self._first_at = 0.0
        self._moves = Counter[int]()  # for each sequence, how many looks behind the fence found it changed
        self.unsettled = False  # whether one has just changed, and only another look can tell if it keeps changing
        readable = []
        for row in source.rows(_LIST, "SELECT"):
            uses = [(*mapped(*use[:2]), *use[2:]) for use in row.columns if tuple(use[:2]) in tables]
            if row.owned and not uses:
                continue
            counterparts = _counterparts(by_name.get(mapped(row.schema, row.name)), uses, by_use, whole)
            if counterparts and row.allowed and not row.reachable and row.persistent:
                self.findings.append(_denied(source, "reach", row.label, f"USAGE ON SCHEMA {row.namespace}"))
            elif counterparts and row.allowed:
                readable.append((row, counterparts))
            elif counterparts:
                self.findings.append(_denied(source, "read", row.label, f"SELECT ON SEQUENCE {row.label}"))
            elif whole and not row.owned and not subscription.reverses:  # or the new database had it before
                fix = f"CREATE SEQUENCE {row.label} {row.bounds} {row.steps};"
                self.findings.append(
                    blocker(Code.MISSING_SEQUENCE, f"the target lacks the sequence {row.label}", target=fix)
                )
            for counterpart in (each for each in counterparts if not each.allowed):
                self.findings.append(
                    _denied(target, "set", counterpart.label, f"UPDATE ON SEQUENCE {counterpart.label}")
                )
        reachable = [(row, counterparts) for row, counterparts in readable if row.reachable]
        self._on_source = Watcher(source, {row.oid: row.label for row, _ in reachable})
        self._on_target = Watcher(
            target, {t.oid: t.label for _, counterparts in reachable for t in counterparts if t.readable}
        )
        for row, counterparts in reachable:
            self._counterparts[row.oid] = counterparts
            for counterpart in counterparts:
                self._fed_by[counterpart.oid].append((row.oid, counterpart))
        self._on_source.look(thoroughly=True)
        self.findings += self._out_of_bounds(reachable)

    @property
    def labels(self) -> list[str]:
        """The target's sequences that get a value."""
        return sorted(feeds[0][1].label for feeds in self._fed_by.values())

    def _out_of_bounds(self, pairs: list[tuple[Any, list[Any]]]) -> Iterator[Finding]:
        for row, counterparts in pairs:
            value = self._on_source.states[row.oid].last_value
            for counterpart in counterparts:
                if counterpart.least <= value <= counterpart.most:
                    continue
                fix = f"ALTER SEQUENCE {counterpart.label} {row.bounds} {row.steps} RESTART {value};"
                yield blocker(
                    Code.SEQUENCE,
                    f"the target's sequence {counterpart.label} cannot hold the value of {row.label}",
                    target=fix,
                )

    def write_all(self) -> None:
        """Set every sequence before the fence, so that the pause has to set only those that have moved since."""
        self._outdated.update(self._fed_by)
        self._look(thoroughly=False)
        self.look_at_target()
        self.write()
        self.look_at_target()  # or the pause would have to read what has just been written

    def watch(self) -> None:
        """Note the values once the fence stands. Whatever is drawn from here on is drawn behind it."""
        self._look(thoroughly=False)
        self._first = dict(self._on_source.states)
        self._first_at = time.monotonic()

    def look(self, *, thoroughly: bool = False) -> None:
        """Find the source's sequences that have moved behind the fence."""
        moved = self._look(thoroughly)
        self._moves.update(moved)
        self.unsettled = any(self._moves[oid] == 1 for oid in moved)

    def _look(self, thoroughly: bool) -> list[int]:
        moved = self._on_source.look(thoroughly=thoroughly)
        self._outdated.update(counterpart.oid for oid in moved for counterpart in self._counterparts[oid])
        return moved

    def look_at_target(self) -> None:
        """Find the target's sequences that a TRUNCATE has restarted, or that have been drawn from there.

        Call this outside a transaction, which would keep a lock on each.
        """
        self._outdated.update(self._on_target.look(thoroughly=False))

    def _with_gap(self, oid: int, counterpart: Any) -> SequenceState:
        """The value to set, with a gap if the sequence keeps moving.

        A single change gets no gap, since it may be a setval whose value is meant exactly.
        """
        state = self._on_source.states[oid]
        if self._moves[oid] < 2:
            return state
        sign = 1 if counterpart.ascending else -1
        drawn = sign * (state.last_value - self._first[oid].last_value)
        if drawn <= 0:
            return state
        left = counterpart.most - state.last_value if counterpart.ascending else state.last_value - counterpart.least
        gap = min(int(drawn * _GAP_SECONDS / (time.monotonic() - self._first_at)), max(0, left) // _GAP_SHARE)
        return SequenceState(state.last_value + sign * (gap - gap % abs(counterpart.increment)), True)

    def write(self, *, late: bool = False) -> None:
        """Set the outdated sequences to the values that were last read, unless they are further on the target.

        `late` is for the end of the pause, when a client may have reached the target and drawn from one.
        """
        wanted: dict[int, SequenceState] = {}
        if late:
            self._drawn_early.update(self._on_target.look_at(self._outdated))
        elif self._may_be_in_use:  # another application may have drawn from one just now
            self._on_target.look_at(self._outdated)
        for copy in self._outdated:
            for oid, counterpart in self._fed_by[copy]:
                state = self._with_gap(oid, counterpart)
                rival = wanted.get(copy) or self._own_state(counterpart)
                if not rival or _how_far(state, counterpart) > _how_far(rival, counterpart):
                    wanted[copy] = state
        self._on_target.write({copy: state for copy, state in wanted.items() if not self._step_up(copy, state)})
        sequences.record_given(self._target.state, wanted)
        self._given |= wanted
        self._outdated.clear()

    def _step_up(self, copy: int, wanted: SequenceState) -> bool:
        """Draw from a sequence that is in use and nearly there. Others may pass the value before a setval arrives."""
        counterpart = self._fed_by[copy][0][1]
        if not (self._only_forward and (own := self._own_state(counterpart)) and own.is_called):
            return False
        steps: int = math.ceil(
            (_how_far(wanted, counterpart) - _how_far(own, counterpart)) / abs(counterpart.increment)
        )
        if steps <= _MOST_STEPS:
            self._target.run("SELECT count(nextval($1::oid)) FROM generate_series(1, $2::int)", copy, steps)
        return steps <= _MOST_STEPS

    def _own_state(self, counterpart: Any) -> SequenceState | None:
        """The state of a sequence of the target, if someone has drawn from it or has set it there."""
        state = self._on_target.states.get(counterpart.oid)
        if counterpart.oid in self._drawn_early:
            return state
        given = None if self._only_forward else self._given.get(counterpart.oid)
        is_untouched = state in (SequenceState(counterpart.start, False), given)
        return None if self._mirrors or is_untouched else state


def _denied(session: Session, verb: str, label: str, privilege: str) -> Finding:
    fix = f"GRANT {privilege} TO {session.value('SELECT quote_ident(user)')};"
    return Finding("blocker", Code.PRIVILEGE, f"the role cannot {verb} the sequence {label}", "", session.side, fix)


def _how_far(state: SequenceState, sequence: Any) -> int:
    """The next value, negated for a sequence that descends."""
    following: int = state.last_value + sequence.increment * state.is_called
    return following if sequence.ascending else -following


def _counterparts(
    same_name: Any, uses: list[tuple[str, ...]], by_use: dict[tuple[str, ...], list[Any]], whole: bool
) -> list[Any]:
    """Match a sequence by the columns that it feeds, else by its name, else by the column that owns it."""

    def serving(how: str) -> list[Any]:
        lists = (by_use[use] for use in uses if use[-1] == how)
        return [counterpart for found in lists for counterpart in ([same_name] if same_name in found else found)]

    counterparts = serving("feeds")
    if same_name and (whole or not counterparts):
        counterparts.append(same_name)
    return list({counterpart.label: counterpart for counterpart in counterparts or serving("belongs to")}.values())
