"""Lets an index find rows by a key that has an enum or an extension's type, such as citext.

repair.py compares such keys as text, which alone would read the whole table for each batch of keys. Here the values are
literals, so only a type's input function reads them, and the operator is an operator class's. Only a superuser
can define those.
"""

from collections.abc import Collection, Iterable, Sequence

from psycopg import sql

from pgsub.model.forms import PORTABLE
from pgsub.model.objects import BasicColumn
from pgsub.pg.sessions import Session, commas
from pgsub.state.changed_keys import Key

_ANY_ROW = sql.SQL("true")
_EQUALITY = """
    SELECT format('%I.%I[]', n.nspname, t.typname) AS array_type,
           'OPERATOR(' || quote_ident(n.nspname) || '.' || oprname || ')' AS own, t.typtype = 'e' AS is_enum
    FROM pg_type t JOIN pg_namespace n ON n.oid = t.typnamespace
    LEFT JOIN (pg_opclass c JOIN pg_am ON pg_am.oid = opcmethod AND amname = 'btree' AND opcdefault
               JOIN pg_amop ON (amopfamily, amopstrategy, amoplefttype, amoprighttype)
                               = (opcfamily, 3, opcintype, opcintype)
               JOIN pg_operator o ON o.oid = amopopr) ON opcintype = t.oid AND oprnamespace = n.oid
    WHERE t.oid = $1 AND t.typtype IN ('b', 'e') AND typarray <> 0 AND has_schema_privilege(n.oid, 'USAGE')"""


def condition(
    described: Iterable[BasicColumn], names: Sequence[str], keys: Collection[Key], codec: str, session: Session
) -> sql.Composable:
    """A condition that the rows with these keys meet. It is `true` where none is needed, or none can be had."""
    types = {column.name: column.base_oid for column in described}
    if all(types[name] in PORTABLE for name in names):
        return _ANY_ROW
    try:
        columns = [[value.decode(codec) for value in values] for values in zip(*keys, strict=True)]
    except UnicodeDecodeError:
        return _ANY_ROW
    arrays = []
    parts = [sql.Identifier(f"pgsub_key_{number}") for number in range(len(names))]
    comparisons = []
    for name, values, part in zip(names, columns, parts, strict=True):
        found = next(iter(session.rows(_EQUALITY, types[name])), None)
        operator = found and ("OPERATOR(pg_catalog.=)" if found.is_enum or types[name] in PORTABLE else found.own)
        if not (found and operator):
            return _ANY_ROW
        arrays.append(sql.SQL("pg_catalog.unnest({}::{})").format(values, sql.SQL(found.array_type)))
        comparisons.append(sql.SQL("{} {} {}").format(sql.Identifier(name), sql.SQL(operator), part))
    return sql.SQL("EXISTS (SELECT FROM ROWS FROM ({}) pgsub_keys ({}) WHERE {})").format(
        commas(arrays), commas(parts), sql.SQL(" AND ").join(comparisons)
    )
