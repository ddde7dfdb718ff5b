"""Decides whether a target table can hold a source table's rows unchanged.

A difference that would alter values without an error is a blocker. One that would raise an error is only a warning,
since the error stops the stream before anything is lost.
"""

from collections.abc import Iterator
from dataclasses import replace
from enum import Enum, auto

from psycopg.postgres import types as builtin

from pgsub.core.codes import Code
from pgsub.core.findings import Finding, blocker, warning
from pgsub.model import statements
from pgsub.model.names import Names
from pgsub.model.objects import BasicColumn, Column, SourceTable, Table
from pgsub.model.reading import read_definition
from pgsub.pg.sessions import Session
from pgsub.target.catalog import TargetTable


class Loss(Enum):
    SILENT = auto()  # The target would round ordinary values or drop part of them, with no error.
    POSSIBLE = auto()  # Values that do not fit raise an error.


_INTEGERS = ("int2", "int4", "int8")
_CLOCKS = ("time", "timetz", "timestamp", "timestamptz", "interval")
_SIZED = ("varchar", "bpchar", "bit", "varbit")
_DROPS_PART = {
    "float8": ("float4", "money"),
    "float4": ("money",),
    "numeric": ("float4", "float8", "money"),
    "timestamptz": ("timestamp", "date", "time", "timetz"),
    "timestamp": ("date", "time", "timetz"),
    "timetz": ("time",),
    **dict.fromkeys(("text", "varchar", "bpchar"), ("name", '"char"', "float4", "float8", "money", "date", *_CLOCKS)),
}
_EXACT_UP_TO = {("int4", "float4"): 2**24, ("int8", "float4"): 2**24, ("int8", "float8"): 2**53}
_HOLDS_ALL = {
    "int2": ("int4", "int8", "float4", "float8", "numeric"),
    "int4": ("int8", "float8", "numeric"),
    "int8": ("numeric",),
    "float4": ("float8", "numeric"),
    "float8": ("numeric",),
    "date": ("timestamp",),
}


def _name(oid: int) -> str:
    """Return the name of a built-in type, or of its element if it is an array. Any other type gets an empty name."""
    return info.name if (info := builtin.get(oid)) else ""


def _scale(typmod: int) -> int:
    """Extract a numeric's scale from its typmod, where it is a signed number of 11 bits."""
    return (((typmod - 4) & 0x7FF) ^ 1024) - 1024


def _integer_digits(typmod: int) -> int:
    return (typmod >> 16) - _scale(typmod)


def _fraction_digits(typmod: int) -> int:
    return 6 if typmod < 0 else min(6, typmod & 0xFFFF)


def exact_up_to(type_oid: int, column: BasicColumn) -> int | None:
    """Return up to which size a floating-point column holds integers of this type exactly, if it may round any."""
    return _EXACT_UP_TO.get((_name(type_oid), _name(column.base_oid)))


def too_large(source: Session, table: SourceTable, target: TargetTable) -> Iterator[Finding]:
    """Before a copy, look for integers that a floating-point column would round. That scans the source's table."""
    for column in table.published_columns:
        found = target.columns.get(column.name)
        if found and (limit := exact_up_to(column.base_oid, found)) and table.readable:
            within = f"{limit} >= ALL (ARRAY[{column.label}]) AND {-limit} <= ALL (ARRAY[{column.label}])"
            rows = table.label if table.kind == "p" else f"ONLY {table.label}"
            if source.value(f"SELECT true FROM {rows} WHERE NOT ({within}) AND {table.row_filter or 'true'} LIMIT 1"):
                message = f"column {column.label} of {target.label} is {found.type} on the target, and the source has"
                yield blocker(
                    Code.COLUMN, f"{message} integers that would be rounded", target=_retyping(column, target)
                )


def loss(type_oid: int, typmod: int, column: BasicColumn) -> Loss | None:
    """What may happen to a value of a source type on its way into a column."""
    source_type = _name(type_oid)
    target_type = _name(column.base_oid)
    target_typmod = column.typmod
    if not source_type or not target_type:
        return None
    if (source_type, typmod) == (target_type, target_typmod):
        return None
    if target_type in _DROPS_PART.get(source_type, ()):
        return Loss.SILENT
    is_limited = target_typmod >= 0
    if source_type in _CLOCKS and target_type in _CLOCKS:
        # The upper half of an interval's typmod is a mask of its fields, and 0x7FFF means all of them.
        fewer_fields = target_type == "interval" and is_limited and target_typmod >> 16 not in (0x7FFF, typmod >> 16)
        if fewer_fields or _fraction_digits(target_typmod) < _fraction_digits(typmod):
            return Loss.SILENT
        return None if source_type == target_type else Loss.POSSIBLE
    if target_type == "numeric" and is_limited:
        if source_type in _INTEGERS:
            return Loss.SILENT if _scale(target_typmod) < 0 else Loss.POSSIBLE
        has_any_scale = source_type != "numeric" or typmod < 0
        if has_any_scale or _scale(target_typmod) < _scale(typmod):
            return Loss.SILENT
        return Loss.POSSIBLE if _integer_digits(target_typmod) < _integer_digits(typmod) else None
    if target_type in _SIZED and is_limited:
        return None if source_type == target_type and 0 <= typmod <= target_typmod else Loss.POSSIBLE
    holds_all = (source_type, "text", "varchar", *_HOLDS_ALL.get(source_type, ()))
    return None if target_type in holds_all else Loss.POSSIBLE


def addition(source: Session, relid: int, column: Column, target: TargetTable, names: Names | None = None) -> str:
    """The SQL that gives the target a column that it lacks."""
    table = read_definition(source, relid)
    with_text = table.by_attnum.get(column.attnum, column) if isinstance(table, Table) else column
    with_text = names.as_advised(source, with_text) if names else with_text
    if target.is_partition or target.partitioned:  # Before 17, those cannot be given an identity.
        with_text = replace(with_text, identity="")
    return statements.script(statements.add_column(target.holder(column.name), with_text, complete=True))


def _retyping(column: Column, target: TargetTable) -> str:
    with_cast = target.columns[column.name].base_oid != column.base_oid
    return f"{statements.retype(target.holder(column.name), column, with_cast=with_cast)};"


def check_columns(source: Session, table: SourceTable, target: TargetTable) -> Iterator[Finding]:
    for column in table.columns:
        found = target.columns.get(column.name)
        holder = target.holder(column.name)
        where = f"column {column.label} of {holder}"
        if column.name not in table.published:
            if column.generated and found and not found.generated:
                yield blocker(
                    Code.COLUMN,
                    f"{where} is generated on the source and not on the target, and the source does not send it",
                    "Make it a generated column on the target too.",
                )
        elif found is None:
            hint = "" if _name(column.type_oid) else f"First create the type {column.type}, if the target lacks it."
            yield blocker(
                Code.COLUMN,
                f"the target lacks {where}",
                hint,
                target=addition(source, table.relid, column, target),
            )
        elif found.generated and not column.generated:
            message = f"{where} is generated on the target, so it cannot take the source's values"
            yield blocker(Code.COLUMN, message, target=f"{statements.drop_expression(holder, column)};")
        elif lost := loss(column.base_oid, column.typmod, found):
            message = f"{where} is {found.type} on the target and {column.type} on the source"
            if lost is Loss.SILENT:
                yield blocker(
                    Code.COLUMN, f"{message}, so values would be rounded or cut", target=_retyping(column, target)
                )
            else:
                yield warning(Code.COLUMN, f"{message}, so some values may not fit", target=_retyping(column, target))
