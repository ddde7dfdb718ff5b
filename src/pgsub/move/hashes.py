"""SQL for a 64-bit hash of some columns, which comes out the same on both servers exactly if the values are."""

import secrets
from collections.abc import Sequence

from psycopg import sql
from psycopg.postgres import types as builtin

from pgsub.model.objects import BasicColumn
from pgsub.move.equality import SOURCE, Forms
from pgsub.pg import versions
from pgsub.pg.sessions import Session, commas
from pgsub.target.catalog import TargetColumn

Twins = tuple[BasicColumn, TargetColumn]  # one column, on each side

_OF_TEXT = 'hashtextextended({value}::text COLLATE "C", {seed})'
# A type's own hash function will not do: it may take 1.0 for 1.00, or fold 64 bits into 32. A seed keeps all 64.
_OF_INTEGER = "hashint4extended({seed}, {value})"
_BY_TYPE = {
    builtin[name].oid: template
    for names, template in {
        "int2 int4 int8": _OF_INTEGER,
        "text varchar numeric": _OF_TEXT,
        "bytea": "hash_array_extended(ARRAY[{value}::bytea], {seed})",
        "timestamp": "hash_array_extended(ARRAY[timestamp_send({value})], {seed})",
        "timestamptz": "hash_array_extended(ARRAY[timestamptz_send({value})], {seed})",
    }.items()
    for name in names.split()
}
_PORTABLE = f"('x' || left(encode({versions.digest('convert_to({}::text, {})')}, 'hex'), 16))::bit(64)::int8"
_PROBE = """SELECT hashtextextended('the same on both sides?', 1), hashint4extended(1, 1),
                   hash_array_extended(ARRAY['and this?'::bytea], 1)"""


class Hasher:
    def __init__(self, source: Session, target: Session) -> None:
        self._seed = secrets.randbits(30)
        oldest = min(source.major, target.major)
        self._portable = versions.filled(_PORTABLE, oldest)
        has_same_hashes = oldest >= 11 and source.rows(_PROBE) == target.rows(_PROBE)
        has_same_encoding = source.server_encoding == target.server_encoding
        self._alike = has_same_hashes and has_same_encoding
        self._encoding = source.server_encoding if has_same_encoding else "UTF8"  # SQL_ASCII may hold any bytes.

    def of(self, columns: Sequence[Twins], forms: Forms, side: int, *more: sql.Composable) -> sql.Composable:
        """SQL for the hash of these columns. Printing a row is slow, so columns of common types are hashed directly."""
        parts: list[sql.Composable] = []
        rest = list(more)
        for number, twins in enumerate(columns, 1):
            here, there = twins
            both = values(twins, forms)
            template = _BY_TYPE.get(here.base_oid)
            as_stored = here.base_oid == there.base_oid and set(both) == {sql.Identifier(here.name).as_string()}
            if self._alike and template and as_stored:
                hashed = sql.SQL(template).format(value=sql.SQL(both[side]), seed=self._seed + number)
                parts.append(sql.SQL("coalesce({}, 0)").format(hashed))
            else:
                rest.append(sql.SQL(both[side]))
        if rest or not parts:
            parts.append(self.of_row(sql.SQL("ROW({})").format(commas(rest))))
        # Hashed once more, or a sum over rows could miss two of them trading one column's values.
        return sql.SQL(_OF_INTEGER).format(value=sql.SQL(" # ").join(parts), seed=self._seed) if parts[1:] else parts[0]

    def of_row(self, row: sql.Composable) -> sql.Composable:
        """SQL for the hash of a row as it is printed."""
        if self._alike:
            return sql.SQL(_OF_TEXT).format(value=row, seed=self._seed)
        return sql.SQL(self._portable).format(row, self._encoding)


def values(twins: Twins, forms: Forms) -> tuple[str, str]:
    """SQL for a column in its common form, on each side."""
    here, there = (
        catalog.type(column.base_oid, column.typmod) for catalog, column in zip(forms.catalogs, twins, strict=True)
    )
    return forms.common(sql.Identifier(twins[SOURCE].name).as_string(), here, there)
