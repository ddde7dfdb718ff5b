"""Lets one catalog query serve every version, through holes for what the older ones lack.

`since` returns a hole as text, so that it can be put into a query anywhere. The session fills it when the query runs. A
hole is marked by NUL characters, which PostgreSQL allows in no name and no value. So a user's SQL is never touched.
"""

from importlib.resources import files


def since(major: int, sql: str, before: str = "") -> str:
    """Stands for `sql` from this major version on, and for `before` on older ones. Holes cannot be nested."""
    return f"\0{major}\0{sql}\0{before}\0"


def filled(query: str, major: int) -> str:
    text, *rest = query.split("\0")
    for at in range(0, len(rest), 4):
        first_major, sql, before, following = rest[at : at + 4]
        text += (sql if major >= int(first_major) else before) + following
    return text


MATERIALIZED = since(12, "MATERIALIZED")
GENERATED = since(12, "attgenerated", """''::"char\"""")
KEY_COLUMNS = since(11, "indnkeyatts", "indnatts")
PARENT_CONSTRAINT = since(11, "conparentid", "0::oid")
PUBLISHES_TRUNCATE = since(11, "pubtruncate", "pubdelete")  # pgsub finds the TRUNCATEs of version 10 by itself.


def collation_name(oid: str) -> str:
    identity = f"(pg_identify_object('pg_collation'::regclass, {oid}, 0)).identity"
    return since(13, f"{oid}::regcollation::text", f"""regexp_replace({identity}, '^"?pg_catalog"?[.]', '')""")


def digest(data: str) -> str:
    """A hash of a bytea. For a comparison between servers, fill it for the older of the two."""
    return since(11, f"sha256({data})", f"decode(md5({data}), 'hex')")


def with_ancestors(table: str) -> str:
    """An array of a table and the partitioned tables above it, nearest first. Unlike the built-in, it takes no lock."""
    return _walk(table, "inhrelid", "inhparent")


def with_partitions(table: str) -> str:
    return _walk(table, "inhparent", "inhrelid")


def _walk(table: str, start: str, end: str) -> str:
    return f"""ARRAY(WITH RECURSIVE walk (reached) AS (SELECT {table}::oid UNION ALL
        SELECT link.{end} FROM walk JOIN pg_catalog.pg_inherits link ON link.{start} = reached
        JOIN pg_catalog.pg_class part ON part.oid = link.inhrelid AND part.relispartition) TABLE walk)"""


def sql_file(package: str, name: str, **holes: str) -> str:
    """Read a query that is too long for its module. It may also use this module's constants, in lower case."""
    common = {"materialized": MATERIALIZED, "generated": GENERATED, "key_columns": KEY_COLUMNS}
    return (files(package) / name).read_text().format(**common, parent_constraint=PARENT_CONSTRAINT, **holes)
