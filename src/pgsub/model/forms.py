"""The types whose values may travel in the binary format, since that means the same on every server."""

from psycopg.postgres import types as builtin

# Not interval: an older server reads 17's infinity as a number.
_NAMES = (
    "bit bool bpchar bytea cidr date float4 float8 inet int2 int4 int8 json jsonb macaddr money numeric oid pg_lsn "
    "text time timestamp timestamptz timetz uuid varbit varchar"
)
PORTABLE = frozenset(builtin[name].oid for name in _NAMES.split())
TEXT = builtin["text"].oid
