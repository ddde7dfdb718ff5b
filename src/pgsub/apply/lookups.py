"""How a set-based statement finds the rows of many keys. The closer the keys lie, the less each needs to cost.

The keys choose, and not the planner, whose statistics may be from when the table was empty.
"""

from enum import Enum, auto

from psycopg import sql
from psycopg.postgres import types as builtin

from pgsub.apply.binding import Binding, Field, equals, stored
from pgsub.pg.protocol.rows import last_row

SCANNED_ROWS = 2000  # The hash table for so many fits in the cache of the target's processor.
_INTEGER_KEYS = [[builtin[name].oid] for name in ("int2", "int4", "int8")]
# Each way takes at least so many rows, whose keys are on average less than so far apart.
_RANGE_ROWS, _RANGE_GAP = 1000, 2
_LIST_ROWS, _LIST_GAP = 100, 200  # Such keys share pages of the index.


class Lookup(Enum):
    """All but PROBES join one scan of the index with the changes, so nested loops must be off."""

    PROBES = auto()  # one descent of the index for each key
    LIST = auto()  # one scan for the array of all keys, which from version 17 on descends once for each page
    RANGE = auto()  # one scan from the lowest key to the highest


def choose(binding: Binding, rows: list[bytes]) -> tuple[Lookup, list[bytes]]:
    """`rows` are sorted by key. Returns the way, and for RANGE the lowest and the highest key."""
    has_integer_key = binding.binary and [each.column.base_oid for each in binding.key] in _INTEGER_KEYS
    # A user's function would be planned without nested loops too.
    if len(rows) < _LIST_ROWS or not has_integer_key or binding.table.has_code:
        return Lookup.PROBES, []
    keys = (last_row(message, binding.width)[binding.key[0].place] for message in (rows[0], rows[-1]))
    ends = [key for key in keys if isinstance(key, bytes)]  # Both are, since no folded key is NULL.
    low, high = (int.from_bytes(end, signed=True) for end in ends)
    gap = (high - low) / len(rows)  # It is negative if the keys' signs differ.
    if 0 < gap < _RANGE_GAP and len(rows) >= _RANGE_ROWS:
        return Lookup.RANGE, ends
    if 0 < gap < _LIST_GAP and not binding.table.partitioned:  # Each partition would be searched for every key.
        return Lookup.LIST, []
    return Lookup.PROBES, []


def conditions(binding: Binding, lookup: Lookup, values: dict[Field, sql.Composable]) -> list[sql.Composable]:
    """`values` come from one array parameter each, the key's first. A range's ends are the two parameters after."""
    if lookup is Lookup.PROBES:
        return [binding.matches(each, values[each], probing=True) for each in binding.key]
    (key,) = binding.key
    if lookup is Lookup.LIST:
        # The subquery hides the array's length, so that one plan serves for all.
        scan = binding.matches(key, sql.SQL(f"ANY ((SELECT $1)::{key.column.base_type}[])"))
    else:
        first = len(values) + 1
        between = f"{{0}} OPERATOR(pg_catalog.>=) ${first} AND {{0}} OPERATOR(pg_catalog.<=) ${first + 1}"
        scan = sql.SQL(between).format(stored(key))
    return [equals(key, values[key]), scan]
