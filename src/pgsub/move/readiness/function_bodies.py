"""Finds the SQL and PL/pgSQL functions whose bodies the source accepts and the target does not.

A restore checks no body, so such a function would fail only when the application calls it. Each is created on the
target as a temporary function, which is undone at once. The source is asked only about those that the target refuses.

PostgreSQL checks no more than the syntax and the declarations of PL/pgSQL, so neither does this.
"""

import json
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

from psycopg import sql

from pgsub.core.codes import Code
from pgsub.core.errors import Blocked
from pgsub.core.findings import Finding, blocker
from pgsub.model.reading import USER_SCHEMA
from pgsub.pg.sessions import Session
from pgsub.schema.archive import running
from pgsub.state.store import Subscription
from pgsub.subscription.planning.plan import SubscriptionPlan
from pgsub.target import reads, settings
from pgsub.target.owners import TRUSTED
from pgsub.write.writer import enter_replica_mode

# A body in the standard's form has no text here. It is parsed when the schema is restored.
_FUNCTIONS = f"""
    SELECT p.oid::regprocedure::text AS label, proname AS name, pg_get_userbyid(proowner) AS owner,
           regexp_replace(pg_get_functiondef(p.oid), '^(CREATE OR REPLACE \\w+ )("([^"]|"")*"|[^."]+)', '\\1pg_temp')
               AS creation,
           format('SELECT %s(%s)', lanvalidator::regproc, p.oid) AS validation,
           concat_ws(' ', pg_get_function_arguments(p.oid), pg_get_function_result(p.oid), prosrc) AS text,
           coalesce((SELECT substr(entry, 13) FROM unnest(proconfig) entry WHERE entry ~ '^search_path='),
                    replace($1, '"$user"', proowner::regrole::text)) AS path,
           lanname = 'sql' OR pronargdefaults > 0 AS reads_literals
    FROM pg_proc p JOIN pg_namespace n ON n.oid = pronamespace JOIN pg_language l ON l.oid = prolang
    WHERE lanname IN ('sql', 'plpgsql') AND prosrc <> '' AND {USER_SCHEMA}
      AND NOT EXISTS (SELECT FROM pg_depend WHERE (classid, objid) = (p.tableoid, p.oid) AND deptype IN ('e', 'i'))
    ORDER BY 1"""
# All that a body can name, each with what tells it from another object of that name.
_NAMED = f"""
    SELECT name::text, nspname || ' ' || shape AS shape FROM pg_namespace n JOIN (
        SELECT relnamespace, relname, ARRAY(SELECT (attname, atttypid::regtype) FROM pg_attribute
                                            WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped ORDER BY 1)::text
        FROM pg_class c WHERE relkind NOT IN ('i', 'I', 't', 'S')
        UNION ALL SELECT relnamespace, relname, '' FROM pg_class WHERE relkind = 'S'
        UNION ALL SELECT pronamespace, proname, oidvectortypes(proargtypes) || prorettype::regtype FROM pg_proc
        UNION ALL SELECT typnamespace, typname,
                         ARRAY(SELECT enumlabel FROM pg_enum WHERE enumtypid = t.oid ORDER BY 1)::text
                  FROM pg_type t WHERE typrelid = 0 AND typelem = 0
        UNION ALL SELECT oprnamespace, oprname, oid::regoperator::text FROM pg_operator
        UNION ALL SELECT collnamespace, collname, '' FROM pg_collation
        UNION ALL SELECT cfgnamespace, cfgname, '' FROM pg_ts_config
    ) named (namespace, name, shape) ON namespace = n.oid WHERE {USER_SCHEMA}"""
_PRESENT = f"SELECT proname FROM pg_proc JOIN pg_namespace n ON n.oid = pronamespace WHERE {USER_SCHEMA}"
# Reading a literal of an array or a row runs the checks of the domains in it. Nothing else here runs a user's code.
_HAS_DOMAIN_CHECKS = f"""SELECT EXISTS (SELECT FROM pg_constraint JOIN pg_namespace n ON n.oid = connamespace
                                        WHERE contypid <> 0 AND contype = 'c' AND {USER_SCHEMA})"""
_OWNERS = f"""SELECT rolname, CASE WHEN NOT {TRUSTED.format("oid")} THEN oid::regrole::text END AS untrusted
              FROM pg_roles WHERE rolname = ANY ($1)"""
# Each trial ends in an error, which undoes it and frees its locks.
_TRY_EACH = """
    DECLARE trial record; outcomes text[] := '{}';
    BEGIN
        FOR trial IN SELECT * FROM json_to_recordset(current_setting('pgsub.trials')::json) t (path text, run text) LOOP
            BEGIN
                PERFORM set_config('search_path', trial.path, true);
                EXECUTE trial.run;
                RAISE SQLSTATE 'PS000';
            EXCEPTION WHEN OTHERS THEN
                outcomes := outcomes || (SQLSTATE || SQLERRM);
            END;
        END LOOP;
        PERFORM set_config('pgsub.outcomes', outcomes::text, true);
    END"""
_ACCEPTED = "PS000"
_SYNTAX_ERROR = "42601"
_ABOUT_THE_BODY = re.compile(r"(?!42501)(42|0A|22)")  # and not about a privilege, a lock or a resource
_WORD = re.compile(r"[\w$]+|[-+*/<>=~!@#%^&|`?]+")
_HINT = "Rewrite it on the source so that both versions accept it, or replace it on the target after the cutover."


def _words(text: str) -> frozenset[str]:
    return frozenset(_WORD.findall(text.lower()))


@dataclass(frozen=True)
class _Function:
    label: str
    name: str
    owner: str
    creation: str  # of a temporary copy
    validation: str  # on the source
    text: str
    path: str
    reads_literals: bool

    @cached_property
    def words(self) -> frozenset[str]:
        return _words(self.text)


@dataclass(frozen=True)
class _Outcome:
    sqlstate: str
    message: str


def refused(
    source: Session, target: Session, subscription: Subscription, is_whole: bool, planned: SubscriptionPlan | None
) -> Iterator[Finding]:
    """`planned` has the schema that a new subscription would restore."""
    if source.major == target.major or target.value("SELECT pg_is_in_recovery()"):
        return
    functions = source.records(_Function, _FUNCTIONS, settings.defaults(source)["search_path"])
    if functions and (not is_whole or subscription.definition.skip_objects):
        moving = set(target.column(_PRESENT))
        coming = " ".join(step.title for step in planned.schema.steps) if planned else ""
        functions = [each for each in functions if each.name in moving or f".{each.name}(" in coming.replace('"', "")]
    refusals = _refusals(target, functions)
    on_source = _try(source, refusals)
    refusals = {each: refusals[each] for each, outcome in on_source.items() if outcome.sqlstate == _ACCEPTED}
    if not refusals:
        return
    named = set(source.rows(_NAMED))
    certain = _certain(target, refusals, named)
    if planned:
        certain |= _with_the_schema(target, [each for each in refusals if each not in certain], named, planned)
    for function, outcome in certain.items():
        message = f"PostgreSQL {target.major} refuses the body of {function.label}: {outcome.message}"
        yield blocker(Code.FUNCTION_BODY, message, _HINT)


def _refusals(target: Session, functions: Collection[_Function]) -> dict[_Function, _Outcome]:
    outcomes = _try(target, functions)
    return {each: outcome for each, outcome in outcomes.items() if _ABOUT_THE_BODY.match(outcome.sqlstate)}


def _certain(
    target: Session, refusals: dict[_Function, _Outcome], named: set[tuple[str, str]]
) -> dict[_Function, _Outcome]:
    """Leave out the refusals that may be due to an object which the target does not have yet as the source has it."""
    lacking = {_words(name) for name, _ in named.difference(target.rows(_NAMED))}
    plain = {word for words in lacking if len(words) == 1 for word in words}
    compound = [words for words in lacking if len(words) > 1]
    return {
        function: outcome
        for function, outcome in refusals.items()
        if outcome.sqlstate == _SYNTAX_ERROR
        or (plain.isdisjoint(function.words) and not any(words <= function.words for words in compound))
    }


def _with_the_schema(
    target: Session, functions: Sequence[_Function], named: set[tuple[str, str]], planned: SubscriptionPlan
) -> dict[_Function, _Outcome]:
    """Try again, in a transaction that has restored what the functions name."""
    if not functions:
        return {}
    words = frozenset[str]().union(*(each.words for each in functions))
    wanted = {word for name, _ in named if _words(name) <= words for word in _words(name)}
    entries = [entry for entry in planned.archive if not wanted.isdisjoint(_words(entry.name))]
    steps = running.steps_for(entries, planned.schema.steps, planned.archive)
    if len(functions) > 1 and running.relations_in(steps) > running.most_relations(target):
        halves = (functions[: len(functions) // 2], functions[len(functions) // 2 :])
        return {each: why for half in halves for each, why in _with_the_schema(target, half, named, planned).items()}
    with suppress(Blocked), running.restored(target, steps, planned.archive):  # The server may run out of locks.
        refusals = _refusals(target, functions)
        return _certain(target, refusals, named) if refusals else {}
    return {}


def _try(session: Session, functions: Collection[_Function]) -> dict[_Function, _Outcome]:
    """Leaves out a function that could run a user's code, if it cannot be tried with only its owner's rights."""
    if not functions:
        return {}
    may_run_code = session.value(_HAS_DOMAIN_CHECKS)
    owners = dict(session.rows(_OWNERS, list({each.owner for each in functions})))
    by_role: dict[str | None, list[_Function]] = {}
    for function in functions:
        if not (may_run_code and function.reads_literals):
            by_role.setdefault(None, []).append(function)
        elif function.owner in owners:
            by_role.setdefault(owners[function.owner], []).append(function)
    outcomes: dict[_Function, _Outcome] = {}
    for role, own in by_role.items():
        with suppress(Blocked), session.atomic(keep=False):
            outcomes |= zip(own, _try_as(session, role, own), strict=True)
    return outcomes


def _try_as(session: Session, role: str | None, functions: Sequence[_Function]) -> list[_Outcome]:
    is_target = session.side == "target"
    trials = [{"path": each.path, "run": each.creation if is_target else each.validation} for each in functions]
    block = sql.Literal(_TRY_EACH).as_string()
    enter_replica_mode(session)  # Event triggers are for the application's DDL.
    session.set_local(check_function_bodies="on", lock_timeout="200ms", client_min_messages="error")
    session.run("SELECT FROM set_config('pgsub.trials', $1, true)", json.dumps(trials, ensure_ascii=False))
    if role:
        reads.create_definer(session, "pg_temp.pgsub_try()", f"RETURNS void LANGUAGE plpgsql AS {block}", role)
    session.run("SELECT pg_temp.pgsub_try()" if role else f"DO {block}")
    outcomes = session.value("SELECT current_setting('pgsub.outcomes')::text[]")
    return [_Outcome(each[:5], each[5:]) for each in outcomes]
