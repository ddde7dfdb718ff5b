"""Lets pgsub's catalog queries, which are written for PostgreSQL 13 and later, run on 10, 11 and 12.

Each rule spells out one thing that those versions lack: a keyword, a function, or a catalog's column, which is replaced
by the value that it would have there. Only pgsub's own text passes through here, and never a user's SQL or value.
"""

import re
from functools import lru_cache

NATIVE_SINCE = 13

_NESTED = r"\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\)"  # parentheses with up to two levels inside
_COLLATION_NAME = r"""(CASE WHEN \1 = 0 THEN '-' ELSE regexp_replace(
    (pg_identify_object('pg_collation'::regclass, \1, 0)).identity, '^"?pg_catalog"?[.]', '') END)"""
_TREE = """unnest(ARRAY(WITH RECURSIVE walk (pgsub_oid) AS (SELECT \\1::oid UNION ALL
    SELECT {next} FROM walk JOIN pg_inherits link ON link.{this} = pgsub_oid
    JOIN pg_class part ON part.oid = link.inhrelid AND part.relispartition) TABLE walk)::regclass[])"""
_ANCESTORS = _TREE.format(this="inhrelid", next="link.inhparent")
_DESCENDANTS = _TREE.format(this="inhparent", next="link.inhrelid")


def _column(name: str) -> str:
    return rf"\b(?:\w+\.)?{name}\b"


# The version that brought the thing, what stands for it in a query, and what takes its place before that version.
_RULES = [
    (13, rf"(nullif{_NESTED}|[\w.]+)::regcollation", _COLLATION_NAME),
    (13, r"\bSET TimeZone = UTC\b", "SET TimeZone = GMT"),  # see db.py
    (13, _column("safe_wal_size"), "NULL::int8"),
    (13, _column("wal_status"), "NULL::text"),
    (12, r"\bAS (NOT )?MATERIALIZED \(", "AS ("),
    (12, _column("attgenerated"), "''::\"char\""),
    (12, _column("collisdeterministic"), "true"),
    (12, rf"\bFROM pg_partition_ancestors({_NESTED})", f"FROM {_ANCESTORS} relid"),
    (12, rf"\b(?:pg_catalog\.)?pg_partition_ancestors({_NESTED})", _ANCESTORS),
    (12, rf"\bFROM pg_partition_tree({_NESTED})", f"FROM {_DESCENDANTS} relid"),
    (12, r"\b([ct])\.\*", r"\1.oid, \1.*"),  # oid was a hidden column
    (12, r"\bSELECT \* FROM (pg_class|pg_catalog\.pg_proc)\b", r"SELECT oid, * FROM \1"),
    (12, r"\bSET plan_cache_mode = \w+", ""),
    (11, r"\bSET jit = \w+", ""),
    (11, r"\bstarts_with\(", "1 = strpos("),
    (11, rf"\bhashtextextended\(((?:[^(),]|{_NESTED})+), 0\)", r"hashtext(\1)"),
    (11, rf"\bsha256({_NESTED})", r"decode(md5\1, 'hex')"),
    (11, r"\bindnkeyatts\b", "indnatts"),
    (11, _column("attmissingval"), "(NULL::text[])"),
    (11, _column("atthasmissing"), "false"),
    (11, _column("conparentid"), "0::oid"),
    (11, r"\bpubtruncate\b", "pubdelete"),  # see drift/truncation.py
]


@lru_cache(maxsize=256)
def for_version(query: str, major: int) -> str:
    for since, pattern, replacement in _RULES:
        if major < since:
            query = re.sub(pattern, replacement, query)
    return query
