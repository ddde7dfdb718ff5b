"""Decides whether the target's plan is worse, and finds the likely cause: an index, a setting or the statistics.

Two equal servers also plan differently now and then, since ANALYZE takes a sample. So a dearer plan with no cause to be
found counts only between different versions, and only if the source's own statistics are up to date.
"""

from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial

from pgsub.core.findings import some
from pgsub.move.queries import trials
from pgsub.move.queries.acting import Hindered, Refusal, Stage
from pgsub.move.queries.plans import Plan, TableName
from pgsub.move.queries.workload import Sender
from pgsub.pg.sessions import Session
from pgsub.pg.versions import since

_SMALL_PAGES = 16  # Reading so few costs no more than a look into an index.
_FAR_OFF = 10
_EXTENDED = since(
    12,
    """ARRAY(SELECT DISTINCT statistics_name::text FROM pg_stats_ext WHERE (schemaname, tablename) = ($1, $2)
             AND num_nonnulls(n_distinct, dependencies, most_common_vals) > 0)""",
    "'{}'::text[]",
)
_FACTS = f"""
    SELECT reltuples AS rows, pg_relation_size(c.oid) / current_setting('block_size')::int AS pages,
           relpages AS analyzed_pages, relallvisible AS visible_pages,
           (SELECT coalesce(json_object_agg(i.relname, substring(pg_get_indexdef(i.oid) FROM ' USING .*')), '{{}}')
            FROM pg_index JOIN pg_class i ON i.oid = indexrelid WHERE indrelid = c.oid AND indisvalid) AS indexes,
           (SELECT coalesce(json_object_agg(attname, greatest(n_distinct, -n_distinct * reltuples)), '{{}}')
            FROM pg_stats WHERE (schemaname, tablename) = ($1, $2) AND NOT inherited) AS distinct_values,
           {_EXTENDED} AS extended
    FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace WHERE (nspname, relname) = ($1::name, $2::name)"""


@dataclass(frozen=True)
class _Facts:
    """What the planner knows of a table."""

    rows: float
    pages: int
    analyzed_pages: int
    visible_pages: int
    indexes: dict[str, str]  # the definition of each
    distinct_values: dict[str, float]  # of each column that has statistics
    extended: list[str]  # the statistics objects that have been built

    @property
    def is_up_to_date(self) -> bool:
        return self.pages == 0 or (bool(self.distinct_values) and self.pages <= 1.2 * self.analyzed_pages)


def _facts(session: Session, table: TableName) -> _Facts | None:
    return next(iter(session.records(_Facts, _FACTS, *table)), None)


class Causes:
    def __init__(self, source: Session, target: Session, source_stage: Stage, target_stage: Stage) -> None:
        self._versions = (source.major, target.major)
        self._target_stage = target_stage
        self._here = cache(partial(_facts, source))
        self._there = cache(partial(_facts, target))
        self._source_settings = cache(partial(trials.planner_settings, source_stage))
        self._target_settings = cache(partial(trials.planner_settings, target_stage))

    def of_worse_plan(self, sender: Sender, statement: str, old: Plan, new: Plan) -> str | None:
        """Returns None unless the new plan is worse."""
        if old.way == new.way:
            return None
        scans = any(self._is_needless_scan(table, old) for table in new.read_whole & old.tables - old.read_whole)
        if not (scans or new.cost >= max(2 * old.cost, old.cost + 50)):
            return None
        if cause := self.likely(sender, statement, old, old.tables, old.indexes):
            return cause
        is_far_worse = new.cost >= max(5 * old.cost, old.cost + 100)
        is_known = all(here.is_up_to_date for _, here, _ in self._both(old.tables))
        return (self.by_the_version(old) or None) if is_far_worse and is_known else None

    def by_the_version(self, old: Plan) -> str:
        """The cause of last resort. An index-only scan needs a vacuum, which the target gets before the cutover."""
        awaits_vacuum = any(there.visible_pages < there.pages / 2 for _, _, there in self._both(old.read_by_index_only))
        return "" if awaits_vacuum else self.new_planner

    @property
    def new_planner(self) -> str:
        old, new = self._versions
        return f"PostgreSQL {new} plans it otherwise than {old}." if old != new else ""

    def _is_needless_scan(self, table: TableName, old: Plan) -> bool:
        here, there = self._here(table), self._there(table)
        return bool(here and there and there.pages > _SMALL_PAGES and old.rows_from(table) < max(here.rows / 20, 2))

    def likely(
        self, sender: Sender, statement: str, old: Plan, tables: Collection[TableName], used: Collection[str] | None
    ) -> str:
        """`used` are the indexes that the source uses, if they are known."""
        if missing := sorted(self._missing_indexes(tables, used)):
            return f"The target lacks the index {some(missing, 3)}."
        if settings := self._settings(sender, statement, old):
            return f"With the source's setting the target has the source's plan: {some(settings, 3)}."
        return next(self._statistics(tables), "")

    def _both(self, tables: Collection[TableName]) -> Iterator[tuple[str, _Facts, _Facts]]:
        for table in sorted(tables):
            if (here := self._here(table)) and (there := self._there(table)):
                yield ".".join(table), here, there

    def _missing_indexes(self, tables: Collection[TableName], used: Collection[str] | None) -> Iterator[str]:
        for _, here, there in self._both(tables):
            for name, definition in here.indexes.items():
                is_there = name in there.indexes and self.new_planner  # which may print a definition otherwise
                if (used is None or name in used) and definition not in there.indexes.values() and not is_there:
                    yield name

    def _settings(self, sender: Sender, statement: str, old: Plan) -> list[str]:
        """Plan again with the source's values: of each setting that differs, and then of all."""
        here, there = self._source_settings(sender), self._target_settings(sender)
        differing = {name: value for name, value in here.items() if there.get(name, value) != value}
        if not differing or self._has_way(sender, statement, old, {}):
            return []
        for settings in (*({name: value} for name, value in differing.items()), differing):
            if self._has_way(sender, statement, old, settings):
                return [f"{name} = {value}, not {there[name]}" for name, value in settings.items()]
        return []

    def _has_way(self, sender: Sender, statement: str, old: Plan, settings: dict[str, str]) -> bool:
        with suppress(Refusal, Hindered):
            plan = trials.plan(self._target_stage, sender, statement, settings).plan
            return plan is not None and plan.way == old.way
        return False

    def _statistics(self, tables: Collection[TableName]) -> Iterator[str]:
        for name, here, there in self._both(tables):
            if not (here.is_up_to_date and here.distinct_values):
                continue
            if lacking := here.distinct_values.keys() - there.distinct_values.keys():
                yield f"The target has no statistics of {name} ({some(sorted(lacking), 3)}). Run ANALYZE there."
            if lacking := set(here.extended) - set(there.extended):
                yield f"The target lacks the extended statistics {some(sorted(lacking), 3)}."
            numbers = [(here.rows, there.rows)]
            numbers += [(count, there.distinct_values.get(each, count)) for each, count in here.distinct_values.items()]
            if any(max(pair) > _FAR_OFF * max(min(pair), 1) for pair in numbers):
                yield f"The target's statistics of {name} are far from the source's. Run ANALYZE there."
