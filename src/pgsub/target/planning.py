"""Which of a table's functions PostgreSQL may run just to plan a query on that table.

The planner simplifies every index expression, index predicate, statistics expression and partition key, with the rights
of whoever asks. It runs a function whose arguments are all constant, and it parses and simplifies the body of a SQL
function. Whatever is not plainly harmless counts here, so that an error in judgement costs time and lends no rights.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from pgsub.pg.sessions import Session
from pgsub.target.owners import TRUSTED

_EXPRESSIONS = f"""
    SELECT tree FROM pg_class c, LATERAL (
        SELECT unnest(ARRAY[indexprs::text, indpred::text]) FROM pg_index WHERE indrelid = c.oid
        UNION ALL SELECT to_jsonb(s) ->> 'stxexprs' FROM pg_statistic_ext s WHERE stxrelid = c.oid
        UNION ALL SELECT partexprs::text FROM pg_partitioned_table WHERE partrelid = c.oid) expressions (tree)
    WHERE c.oid = ANY ($1::oid[]) AND tree IS NOT NULL AND NOT {TRUSTED.format("relowner")}"""
_USERS_FUNCTIONS = "pg_proc p JOIN pg_language l ON l.oid = prolang AND p.oid >= 16384 AND lanname !~ '^(c|internal)$'"
_FUNCTIONS = f"""
    SELECT p.oid, p.oid::regprocedure::text AS label, {TRUSTED.format("proowner")} AS trusted, prosecdef AS definer,
           CASE WHEN lanname = 'sql' AND proconfig IS NULL AND NOT prosecdef
                THEN coalesce(nullif(prosrc, ''), substring(pg_get_functiondef(p.oid) FROM '\\n(.*)')) END AS inlined,
           EXISTS (SELECT FROM pg_type WHERE oid = ANY (proargtypes::oid[] || prorettype)
                   AND (typtype = 'p' OR oid >= 16384)) AS of_any_type,
           proargdefaults::text AS defaults
    FROM {_USERS_FUNCTIONS} WHERE p.oid = ANY ($1::oid[])"""
_NAMES_CODE = f"""SELECT true FROM {_USERS_FUNCTIONS} WHERE proname = ANY ($1::name[])
                  UNION ALL SELECT true FROM pg_type WHERE oid >= 16384 AND typname = ANY ($1::name[])
                      AND (typtype <> 'b' OR typelem <> 0)"""

_INNERMOST_NODE = re.compile(r"\{(\w+)([^{}]*)\}")
_FUNCTION = re.compile(r":(?:op)?funcid (\d+)")
_WORD = re.compile(r"[a-z_][a-z0-9_$]*")
# A quoted name, a user's operator, or a qualified name that goes beyond ASCII.
_OBSCURE = re.compile(r'"|(?i:operator)|(?s:\..*[^\x00-\x7f])')
# `called_early` replaces each node of a tree with one of these.
_VARIES = "<varies>"
_CONSTANT = "<constant>"
_UNKNOWN = "<unknown>"
_KEEPS_ITS_ARGUMENTS = ("FUNCEXPR", "OPEXPR", "RELABELTYPE", "COERCEVIAIO", "COLLATEEXPR", "FIELDSELECT")


@dataclass(frozen=True)
class Function:
    """A user's function that is written in SQL or in a procedural language."""

    oid: int
    label: str
    trusted: bool  # Its owner has pgsub's rights anyway.
    definer: bool
    inlined: str | None  # Its body, if the planner reads that.
    of_any_type: bool  # An argument or the result may have a domain's checks or a user's casts.
    defaults: str | None  # The defaults of its arguments, as a node tree.


def functions(session: Session, relids: Sequence[int]) -> list[Function]:
    """Return the functions that planning a query on these tables may run with the caller's rights.

    Call it outside a transaction, since the planner goes by the newest catalog and not by a snapshot.
    """
    trees: list[str] = session.column(_EXPRESSIONS, list(relids))
    known: dict[int, Function] = {}
    while new := {int(oid) for tree in trees for oid in _FUNCTION.findall(tree)} - known.keys():
        if not (found := session.records(Function, _FUNCTIONS, list(new))):
            break
        known |= {function.oid: function for function in found}
        trees += [function.defaults for function in found if function.defaults]
    inlined_oids = {oid for oid, function in known.items() if function.inlined}
    early = {oid for tree in trees for oid in called_early(tree, inlined_oids)}
    return [each for each in known.values() if not each.definer and (each.oid in early or _hides_code(session, each))]


def inlined(session: Session, relids: Sequence[int]) -> list[str]:
    """The SQL functions in the tables' indexes. The planner parses their bodies, whoever owns the table."""
    query = """SELECT DISTINCT p.oid::regprocedure::text FROM pg_index
               JOIN pg_depend ON (classid, objid, refclassid) = ('pg_class'::regclass, indexrelid, 'pg_proc'::regclass)
               JOIN pg_proc p ON p.oid = refobjid JOIN pg_language l ON l.oid = prolang AND lanname = 'sql'
               WHERE indrelid = ANY ($1::oid[]) AND proconfig IS NULL AND NOT prosecdef"""
    return session.column(query, list(relids))


def called_early(tree: str, inlined: set[int]) -> set[int]:
    """The functions in a pg_node_tree, less those with an argument that is sure to depend on the row.

    Nodes are replaced from the inside out by what is known of their values. A column is not enough: CASE, a NULL or an
    inlined function can make it vanish.
    """
    early: set[int] = set()

    def reduce(node: re.Match[str]) -> str:
        kind, fields = node.groups()
        if kind == "VAR":
            return _VARIES
        if kind == "CONST":
            return _CONSTANT if ":constisnull false" in fields else _UNKNOWN
        called = {int(oid) for oid in _FUNCTION.findall(fields)}
        if kind != "FUNCEXPR" or _VARIES not in fields:  # The planner also runs operators on a column's statistics.
            early.update(called)
        varies = kind in _KEEPS_ITS_ARGUMENTS and _VARIES in fields and _UNKNOWN not in fields
        return _VARIES if varies and not called & inlined else _UNKNOWN

    # Names are the only free text in a tree.
    tree = re.sub(r"<\w+>", "", re.sub(r"\\.", "", tree, flags=re.DOTALL))
    replaced = 1
    while replaced:
        tree, replaced = _INNERMOST_NODE.subn(reduce, tree)
    return early


def _hides_code(session: Session, function: Function) -> bool:
    """Only pg_catalog is in the search path, so a body reaches a user's function or type only after a dot."""
    if not function.inlined:
        return False
    if function.of_any_type or _OBSCURE.search(function.inlined):
        return True
    _, _, qualified = function.inlined.lower().partition(".")
    return bool(session.value(_NAMES_CODE, _WORD.findall(qualified)))
