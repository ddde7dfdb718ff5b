"""Foresees the materialized views that a target of 17 or later cannot refresh, since a refresh has no search path.

Only running a view's query on all its rows would tell for certain. So this goes by words: those of the view's strings,
if it hands one to a function as a query, and those of the functions that it calls.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from pgsub.core.codes import Code
from pgsub.core.findings import Finding, warning
from pgsub.model.reading import USER_SCHEMA
from pgsub.pg.sessions import Session

# Each view, with what it reads or calls, through plain views and through functions with an SQL body.
_VIEWS = f"""
    SELECT c.oid::regclass::text AS label, array_agg(object) FILTER (WHERE class = 'pg_proc'::regclass) AS calls,
           string_agg(pg_get_viewdef(object), ' ') FILTER (WHERE class = c.tableoid) AS text
    FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace, LATERAL (
        WITH RECURSIVE used (class, object) AS (
            SELECT c.tableoid, c.oid
            UNION SELECT refclassid, refobjid FROM used
            LEFT JOIN pg_rewrite r ON class = c.tableoid AND ev_class = object
            JOIN pg_depend ON (classid, objid) = (coalesce(r.tableoid, class), coalesce(r.oid, object))
            WHERE refclassid <> c.tableoid OR (SELECT relkind = 'v' FROM pg_class WHERE oid = refobjid))
        TABLE used) used
    WHERE relkind = 'm' AND relispopulated AND {USER_SCHEMA} GROUP BY c.oid ORDER BY 1"""
_FUNCTIONS = f"""
    SELECT p.oid, proname AS name, p.oid::regprocedure::text AS label, prosrc AS text
    FROM pg_proc p JOIN pg_namespace n ON n.oid = pronamespace JOIN pg_language l ON l.oid = prolang
    WHERE {USER_SCHEMA} AND lanname NOT IN ('c', 'internal')
      AND NOT EXISTS (SELECT FROM unnest(proconfig) setting WHERE setting ~ '^search_path=')"""
_NAMES = f"""
    WITH names (kind, name, schema) AS (
        SELECT 'relation', relname, relnamespace FROM pg_class
        UNION SELECT 'function', proname, pronamespace FROM pg_proc
        UNION SELECT 'type', typname, typnamespace FROM pg_type)
    SELECT kind, name FROM names JOIN pg_namespace n ON n.oid = schema WHERE {USER_SCHEMA}
    EXCEPT SELECT kind, name FROM names WHERE schema = 'pg_catalog'::regnamespace"""

_NAME = r'("(?:[^"]|"")+"|\w+\b)'
_UNQUALIFIED = {
    "relation": re.compile(rf"\b(?:from|join|table|only)\s+{_NAME}(?!\s*[.(])", re.I),
    "function": re.compile(rf'(?<![.\w"]){_NAME}\s*\('),
    "type": re.compile(rf"::\s*{_NAME}(?!\s*\.)"),
}
_CALL = re.compile(rf"{_NAME}\s*\(")
_RUNS_A_STRING = re.compile(r"\b(ts_stat|ts_rewrite|query_to_xml\w*|crosstab\d?)\(")


def foresee(source: Session, target: Session) -> Iterator[Finding]:
    if target.major < 17 or not (views := source.rows(_VIEWS)):
        return
    names = {tuple(row) for row in source.rows(_NAMES)}
    functions = {function.oid: function for function in source.rows(_FUNCTIONS)}
    by_name = defaultdict(list)
    for function in functions.values():
        by_name[function.name].append(function)
    path = source.value("SELECT reset_val FROM pg_settings WHERE name = 'search_path'") or "public"
    for view in views:
        cause = f"cutover may fail, since 17 and later refresh {view.label} with no search path, and"
        strings = re.findall(r"'((?:[^']|'')*)'", view.text) if _RUNS_A_STRING.search(view.text) else []
        if name := _unqualified(" ".join(strings), names):
            yield warning(
                Code.SCHEMA, f"{cause} a query in it names {name} without its schema", "Add the schema on the source."
            )
        for function in _reached([functions[oid] for oid in view.calls or () if oid in functions], by_name):
            if name := _unqualified(function.text, names):
                fix = f"ALTER FUNCTION {function.label} SET search_path = {path};"
                yield warning(Code.SCHEMA, f"{cause} {function.label} names {name} without its schema", source=fix)


def _reached(called: list[Any], by_name: dict[str, list[Any]]) -> list[Any]:
    reached: dict[int, Any] = {}
    while called:
        if (function := called.pop()).oid not in reached:
            reached[function.oid] = function
            called += [each for word in _CALL.findall(function.text) for each in by_name.get(_folded(word), ())]
    return list(reached.values())


def _unqualified(text: str, names: set[tuple[str, ...]]) -> str | None:
    found = ((kind, _folded(word)) for kind, pattern in _UNQUALIFIED.items() for word in pattern.findall(text))
    return next((name for kind, name in found if (kind, name) in names), None)


def _folded(word: str) -> str:
    return word[1:-1].replace('""', '"') if word.startswith('"') else word.lower()
