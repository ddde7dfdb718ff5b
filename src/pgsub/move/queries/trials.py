"""Plans or runs one statement on one side. Each function raises Refusal or Hindered."""

import json
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass

from psycopg import sql

from pgsub.move.queries import text
from pgsub.move.queries.acting import Actor, Refusal, Stage
from pgsub.move.queries.plans import Plan
from pgsub.move.queries.workload import Sender

_EXPLAIN = "EXPLAIN (VERBOSE, FORMAT JSON)"
# A generic plan is the one for any values. Pruning would cut it down to the partitions for NULL.
_GENERIC = """SELECT pg_catalog.set_config('plan_cache_mode', 'force_generic_plan', true),
                     pg_catalog.set_config('enable_partition_pruning', 'off', true)"""
_PARAMETER_TYPES = """SELECT pg_catalog.to_json(parameter_types::pg_catalog.text[])
                      FROM pg_catalog.pg_prepared_statement() WHERE name = 'pgsub'"""
# A cursor that is never fetched from runs nothing, not even a write with RETURNING.
_OPEN = "DECLARE c pg_catalog.refcursor := 'pgsub'; BEGIN OPEN c FOR EXECUTE {}; END"
_LOCKED = """SELECT pg_catalog.json_agg(relation::pg_catalog.int8) FROM pg_catalog.pg_lock_status()
             WHERE pid = pg_catalog.pg_backend_pid() AND relation IS NOT NULL"""
_ANY_REWRITTEN = """SELECT count(*) FROM pg_catalog.pg_class
                    WHERE oid = ANY ({}) AND relkind = 'r' AND relfilenode <> pg_catalog.pg_relation_filenode(oid)"""
_PLANNER_SETTINGS = """
    SELECT pg_catalog.json_object_agg(name, pg_catalog.current_setting(name)) FROM pg_catalog.pg_settings
    WHERE category ~ '^Query Tuning' OR name ~ '^(work_mem|hash_mem_multiplier|max_parallel_workers_per_gather)$'"""


@dataclass(frozen=True)
class Trial:
    plan: Plan | None  # None before 12, for a statement with no values
    columns: list[tuple[str, int]] | None  # None if it returns no rows, or if they cannot be described
    explained: str  # the plan's JSON, which names the functions that views and policies call


@dataclass(frozen=True)
class Answer:
    rows: int
    digest: str  # of the rows, in any order
    order: str  # a digest that depends on their order too
    plan: Plan  # with what the run has taken
    locked: list[int]  # the relations that it has read, in functions too, if that was asked
    is_void: bool  # whether one of them was rewritten after the snapshot, which then shows it empty


def _prepare(actor: Actor, statement: str) -> str:
    """Returns what EXPLAIN takes. The server accepts only a single, whole statement after PREPARE."""
    try:
        actor.run(f"PREPARE pgsub AS {statement}")
    except Refusal as refusal:
        refusal.is_from_parsing = True
        raise
    if not (count := len(text.parameters(statement))):
        return "EXECUTE pgsub"
    if actor.session.major >= 12:
        actor.run(_GENERIC)
    return f"EXECUTE pgsub ({', '.join(['NULL'] * count)})"


def plan(stage: Stage, sender: Sender, statement: str, settings: Mapping[str, str] | None = None) -> Trial:
    with stage.acting(sender, settings=settings) as actor:
        prepared = _prepare(actor, statement)
        is_generic = prepared.endswith(")")
        explained = actor.value(f"{_EXPLAIN} {prepared}")
        if is_generic:
            types = json.loads(actor.value(_PARAMETER_TYPES))
            statement = text.with_values(statement, {f"${n}": f"(NULL::{each})" for n, each in enumerate(types, 1)})
        columns = None
        with suppress(Refusal):
            actor.run(sql.SQL("DO {}").format(sql.SQL(_OPEN).format(statement).as_string()).as_string())
            columns = actor.columns("pgsub")
        has_plan = actor.session.major >= 12 or not is_generic
        return Trial(Plan(json.loads(explained)) if has_plan else None, columns, explained)


def relations(stage: Stage, sender: Sender, statement: str) -> list[int]:
    """The tables and views that a statement names, and those behind the views. Analysing it locks each of them."""
    with stage.acting(sender) as actor:
        _prepare(actor, statement)
        return _locked(actor)


def _locked(actor: Actor) -> list[int]:
    return list(json.loads(actor.value(_LOCKED) or "[]"))


def planner_settings(stage: Stage, sender: Sender) -> dict[str, str]:
    with stage.acting(sender) as actor:
        return dict(json.loads(actor.value(_PLANNER_SETTINGS)))


def is_pure(stage: Stage, sender: Sender, statement: str) -> bool:
    """Whether it is a query that locks no row and calls no volatile function. The planner inlines no other CTE."""
    with suppress(Refusal), stage.acting(sender) as actor:
        explained = actor.value(f"{_EXPLAIN} WITH pgsub AS NOT MATERIALIZED ({statement}\n) TABLE pgsub")
        return not Plan(json.loads(explained)).scans_cte("pgsub")
    return False


def run(
    stage: Stage,
    sender: Sender,
    query: str,
    snapshot: str,
    *,
    width: int,
    compared: Iterable[int],
    hashed: Callable[[sql.Composable], sql.Composable],
    with_locks: bool,
) -> Answer:
    """Run a query once, for its work and for a digest of the `compared` ones of its columns. No row leaves the server.

    The digest comes out through a setting, since EXPLAIN discards a result. That also rules out parallel workers.
    """
    names = ", ".join(f"c{number}" for number in range(width))
    row = hashed(sql.SQL("ROW({})".format(", ".join(f"c{number}" for number in compared)))).as_string()
    digest = f"""
        SELECT pg_catalog.set_config('pgsub.answer',
                   concat(count(*), ' ', sum(hash), ' ', sum(hash::numeric * place)), true)
        FROM (SELECT {row} AS hash, row_number() OVER () AS place
              FROM ({query}\n) answer {f"({names})" if names else ""}) hashes"""
    with stage.acting(sender, snapshot) as actor:
        explained = actor.value(f"EXPLAIN (ANALYZE, BUFFERS, TIMING OFF, VERBOSE, FORMAT JSON) {digest}")
        rows, unordered, ordered = actor.value("SELECT pg_catalog.current_setting('pgsub.answer')").split(" ")
        locked = _locked(actor) if with_locks else []
        is_void = bool(locked) and actor.value(sql.SQL(_ANY_REWRITTEN).format(_oids(locked)).as_string()) != "0"
        return Answer(int(rows), unordered, ordered, Plan(json.loads(explained)), locked, is_void)


def _oids(oids: list[int]) -> str:
    return "{" + ",".join(map(str, oids)) + "}"
