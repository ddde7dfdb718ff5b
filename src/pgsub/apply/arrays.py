"""Passes many rows to one statement, as one array parameter for each column."""

from collections.abc import Sequence

from psycopg import sql
from psycopg.postgres import types as builtin

from pgsub.apply.binding import Binding, Field
from pgsub.apply.pipeline import Statement
from pgsub.pg.protocol import loop


def places(fields: Sequence[Field]) -> list[int]:
    return [each.place for each in fields]


def with_arrays(binding: Binding, query: bytes, fields: Sequence[Field], messages: list[bytes]) -> Statement:
    columns = places(fields)
    elements, types = binding.cached(
        ("types", *columns), lambda: (list(map(binding.element_type, fields)), array_types(binding, fields))
    )
    arrays = loop.arrays(messages, binding.width, columns, elements)
    return Statement(query, arrays, types, [1] * len(fields), binding.context, changes=len(messages))


def array_types(binding: Binding, fields: Sequence[Field]) -> tuple[int, ...]:
    return tuple(builtin[binding.element_type(each)].array_oid for each in fields)


def unnest(
    binding: Binding, fields: Sequence[Field], more: str = "", *, sized: bool = False
) -> tuple[sql.Composable, dict[Field, sql.Composable]]:
    """The rows of the parameters' arrays under the alias `u`, and each field's value in them.

    Unless `sized`, subqueries hide the number of rows from the planner. It then keeps one plan for every number.
    """
    array = "${}" if sized else "(SELECT ${})"
    columns = ", ".join(f"pg_catalog.unnest({array.format(n)}) AS pgsub_{n}" for n in range(1, len(fields) + 1))
    values = {each: binding.from_element(each, sql.SQL(f"u.pgsub_{n}")) for n, each in enumerate(fields, 1)}
    return sql.SQL(f"(SELECT {columns}{more}) u"), values
