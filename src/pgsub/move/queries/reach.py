"""What a statement reaches on the source through views and functions, and so whether its answer is defined.

An answer that depends on the clock, on the server or on the order of equal rows differs harmlessly. This goes by the
words in the statement and in all code behind it, and in doubt takes the answer for undefined.
"""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from pgsub.model.reading import USER_SCHEMA
from pgsub.move.queries import text
from pgsub.move.queries.plans import TableName
from pgsub.pg.sessions import Session
from pgsub.pg.versions import since
from pgsub.state.store import Rel

_IS_USERS = f"{USER_SCHEMA} AND NOT EXISTS (SELECT FROM pg_depend WHERE objid = {{}} AND deptype = 'e')"
_FUNCTIONS = f"""
    SELECT lower(proname), bool_and(provolatile = 'v'),
           string_agg(concat(prosrc, {since(14, "pg_get_function_sqlbody(p.oid)", "''")}), ';')
               FILTER (WHERE {_IS_USERS.format("p.oid")})
    FROM pg_proc p JOIN pg_namespace n ON n.oid = pronamespace GROUP BY 1"""
_RELATIONS = f"""
    SELECT c.oid, nspname AS schema, relname AS name, relkind AS kind, {_IS_USERS.format("c.oid")} AS is_users,
           concat(CASE relkind WHEN 'v' THEN pg_get_viewdef(c.oid) END,
               (SELECT string_agg(pg_get_expr(polqual, polrelid), ';') FROM pg_policy WHERE polrelid = c.oid)) AS code
    FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace WHERE c.oid = ANY ($1) AND relkind NOT IN ('i', 'I')"""
_CALL = re.compile(r'([\w$]+)\\?"?\s*\(')
_OF_THE_MOMENT_OR_SERVER = re.compile(
    r"""'\s*(now|today|tomorrow|yesterday)\b | \b(current_(date|time|timestamp|catalog)|localtime|localtimestamp)\b
      | \b(now|age|\w+_timestamp(?<!to_timestamp)(?<!make_timestamp)|version|current_(database|query|setting)
           |pg_(?!typeof)\w+|inet_(client|server)_\w+|txid_\w+|\w+_description|lo_\w+|to_reg\w+|\w+_to_xml\w*) \s*\(
      | \b(ctid|xmin|xmax|cmin|cmax|tableoid|session_user|system_user|tablesample)\b | ::\s*reg[a-z]+\s*::""",
    re.IGNORECASE | re.VERBOSE,
)
# An aggregate of one value that is ordered by that same value has a defined result.
_ORDERED_BY_ITSELF = re.compile(
    r"\w+_agg\s*\(\s*(?:distinct\s+)?([\w.\"]+)\s*(?:,\s*'[^']*'\s*)?\border by \1(?: asc| desc)?\s*\)", re.IGNORECASE
)
_BY_ORDER_OF_ROWS = re.compile(
    r"""\b(\w+_agg|\w*(array|object)agg|xmlagg|any_value|row_number|ntile|lag|lead|(first|last|nth)_value) \s*\(
      | \barray\s*\(\s*select\b | \brows\s+(between|unbounded|current|\d)""",
    re.IGNORECASE | re.VERBOSE,
)
_SUMS = re.compile(r"\b(sum|avg|stddev\w*|var\w*|corr|covar_\w+|regr_\w+)\s*\(", re.IGNORECASE)


@dataclass(frozen=True)
class Relation:
    oid: int
    schema: str
    name: str
    kind: str
    is_users: bool  # and not the server's, an extension's or pgsub's
    code: str  # of a view, and of a table's policies


class Reach:
    def __init__(self, source: Session, rels: Collection[Rel], moving: Collection[int]) -> None:
        """`moving` are the tables that are to be on the target, under the same name."""
        self._source = source
        self._moving = moving
        self._streamed = {(rel.source.schema, rel.source.name) for rel in rels if _is_streamed_whole(rel)}
        leaves = [leaf for rel in rels if _is_streamed_whole(rel) for leaf in rel.source.leaves.values()]
        self._streamed |= {(each.schema, each.name) for each in self.relations(leaves)}
        functions = source.rows(_FUNCTIONS)
        self._volatile = {name for name, is_volatile, _ in functions if is_volatile}
        self._bodies: dict[str, str] = {name: body for name, _, body in functions if body is not None}

    def relations(self, oids: Iterable[int]) -> list[Relation]:
        return self._source.records(Relation, _RELATIONS, list(oids))

    def _bodies_behind(self, code: str) -> list[str]:
        """The user's functions that some code may call, at any depth."""
        found: dict[str, str] = {}
        unread = [code]
        while unread:
            for name in _called(unread.pop()) & self._bodies.keys() - found.keys():
                found[name] = self._bodies[name]
                unread.append(found[name])
        return list(found.values())

    def is_applications(self, statement: str, relations: Iterable[Relation]) -> bool:
        return any(each.is_users for each in relations) or bool(self._bodies_behind(statement))

    def stays_behind(self, relations: Iterable[Relation]) -> bool:
        return any(each.is_users and each.kind in "rp" and each.oid not in self._moving for each in relations)

    def are_streamed(self, tables: Iterable[TableName]) -> bool:
        return self._streamed.issuperset(tables)

    def hides_an_effect(self, explained: str) -> bool:
        """A function that is declared stable can still call a volatile one, which the planner does not see."""
        return any(_called(body) & self._volatile for body in self._bodies_behind(explained))

    def _behind(self, query: str, relations: Iterable[Relation]) -> list[str]:
        code = [each.code for each in relations]
        return [*code, *self._bodies_behind(";".join([query, *code]))]

    def has_defined_answer(self, query: str, relations: Iterable[Relation]) -> bool:
        """Ties in the query's own ORDER BY do not count here, since `text.without_ties` breaks them."""
        behind = self._behind(query, relations)
        if text.picks_rows(query, in_subquery=True) or any(map(text.picks_rows, behind)):
            return False
        code = _ORDERED_BY_ITSELF.sub("", " ".join(";".join([query, *behind]).split()))
        return not (_OF_THE_MOMENT_OR_SERVER.search(code) or _BY_ORDER_OF_ROWS.search(code))

    def adds_up(self, query: str, relations: Iterable[Relation]) -> bool:
        """A sum of floats depends on the order of the rows."""
        return any(map(_SUMS.search, [query, *self._behind(query, relations)]))


def _called(code: str) -> set[str]:
    return {name.lower() for name in _CALL.findall(code)}


def _is_streamed_whole(rel: Rel) -> bool:
    table = rel.source
    left_out = {column.name for column in table.columns if not column.generated} - set(table.published)
    return not (table.row_filter or left_out)
