"""A cheap sign of whether a database's schema has changed: the count and the sum of xmin of each catalog's rows.

It covers the catalogs of one database that pg_dump reads, less temporary objects, large objects and pgsub's own schemas
and triggers. Any role can read it. VACUUM, ANALYZE, TRUNCATE and REFRESH do not move it.
"""

import itertools

from pgsub.model.reading import OWN_SCHEMAS
from pgsub.pg.sessions import Session
from pgsub.pg.versions import MATERIALIZED, since

Fingerprint = dict[str, tuple[int, int]]
_serials = itertools.count()

_OF_RELATION = "IN (SELECT oid FROM relations)"
_IN_SCHEMA = "IN (TABLE schemas)"
_OF_TYPE = f"IN (SELECT oid FROM pg_type WHERE typnamespace {_IN_SCHEMA})"
_ABOUT_SCHEMA = (
    f"classoid <> 'pg_largeobject'::regclass AND (classoid <> 'pg_class'::regclass OR objoid {_OF_RELATION})"
)

# Each catalog, with the rows of it that count.
_CATALOGS = {
    "pg_namespace": f"oid {_IN_SCHEMA}",
    "pg_attribute": f"attnum > 0 AND attrelid {_OF_RELATION}",
    "pg_attrdef": f"adrelid {_OF_RELATION}",
    "pg_index": f"indrelid {_OF_RELATION}",
    "pg_inherits": f"inhrelid {_OF_RELATION}",
    "pg_partitioned_table": f"partrelid {_OF_RELATION}",
    "pg_policy": f"polrelid {_OF_RELATION}",
    "pg_rewrite": f"ev_class {_OF_RELATION}",
    "pg_sequence": f"seqrelid {_OF_RELATION}",
    "pg_statistic_ext": f"stxrelid {_OF_RELATION}",
    "pg_trigger": f"tgrelid {_OF_RELATION} AND tgname !~ '^pgsub_fence_'",
    "pg_constraint": f"connamespace {_IN_SCHEMA}",
    "pg_type": f"typnamespace {_IN_SCHEMA}",
    "pg_enum": f"enumtypid {_OF_TYPE}",
    "pg_range": f"rngtypid {_OF_TYPE}",
    "pg_proc": f"pronamespace {_IN_SCHEMA}",
    "pg_aggregate": f"aggfnoid IN (SELECT oid FROM pg_proc WHERE pronamespace {_IN_SCHEMA})",
    "pg_operator": f"oprnamespace {_IN_SCHEMA}",
    "pg_collation": f"collnamespace {_IN_SCHEMA}",
    "pg_description": _ABOUT_SCHEMA,
    "pg_seclabel": _ABOUT_SCHEMA,
    # An extension's members and OWNED BY show in no other catalog.
    "pg_depend": f"deptype IN ('e', 'x') OR deptype = 'a' AND classid = 'pg_class'::regclass AND objid {_OF_RELATION}",
    **dict.fromkeys(
        (
            *("pg_am", "pg_amop", "pg_amproc", "pg_opclass", "pg_opfamily", "pg_cast", "pg_conversion", "pg_transform"),
            *("pg_extension", "pg_language", "pg_default_acl", "pg_init_privs", "pg_publication", "pg_publication_rel"),
            *("pg_foreign_data_wrapper", "pg_foreign_server", "pg_foreign_table"),
            *("pg_ts_config", "pg_ts_config_map", "pg_ts_dict", "pg_ts_parser", "pg_ts_template"),
        ),
        "true",
    ),
}
_CATALOGS_SINCE_15 = {"pg_publication_namespace": "true"}

# These catalogs are hashed by content instead. A row of pg_class is also written for a new file, trigger or child, only
# a superuser may read pg_user_mapping, and pgsub turns an event trigger off for its own DDL.
_CLASS = """oid, relname, relnamespace, reloftype, relowner, relam, reltablespace, relpersistence, relkind,
            relrowsecurity, relforcerowsecurity, relispopulated, relreplident, relispartition, relacl, reloptions"""
_SUM_OF_HASHES = since(11, "sum(hashtextextended({0}::text, 0))", "sum(hashtext({0}::text))")
_BY_CONTENT = f"""
    SELECT 'pg_class' AS catalog, count(*), {_SUM_OF_HASHES.format(f"ROW({_CLASS})")} FROM relations
    UNION ALL SELECT 'pg_event_trigger', count(*), {_SUM_OF_HASHES.format("e")}
    FROM pg_event_trigger e WHERE evtname !~ '^pgsub_fence_'"""
_FILES = """SELECT 'files of tables', count(*), sum(relfilenode::int8) FROM relations
            WHERE relkind = 'r' AND relpersistence = 'p'"""  # Version 10 streams no TRUNCATE.
_USER_MAPPINGS = f"""SELECT 'pg_user_mapping', count(*), {_SUM_OF_HASHES.format("ROW(umid, umoptions)")}
                     FROM pg_user_mappings"""


def read(session: Session) -> Fingerprint:
    """Return each catalog's count and sum, under one snapshot. No user's schema may be in the search_path."""
    catalogs = _CATALOGS | (_CATALOGS_SINCE_15 if session.major >= 15 else {})
    sums = (
        f"SELECT '{name}', count(*), sum(xmin::text::int8) FROM {name} WHERE {rows}" for name, rows in catalogs.items()
    )
    parts = [_BY_CONTENT, _USER_MAPPINGS, *sums, *([_FILES] if session.major == 10 else [])]
    found = session.rows(
        f"""WITH schemas AS {MATERIALIZED} (
                SELECT oid FROM pg_namespace WHERE nspname !~ '^(pg_temp_.*|pg_toast.*|{"|".join(OWN_SCHEMAS)})$'),
            relations AS {MATERIALIZED} (SELECT {_CLASS}, relfilenode FROM pg_class WHERE relnamespace {_IN_SCHEMA})
            {" UNION ALL ".join(parts)}"""
    )
    return {catalog: (count, int(total or 0)) for catalog, count, total in found}


class Watch:
    """Compares the schema with a fingerprint again and again, fast enough for a cutover's pause.

    A cheaper summary of the same catalogs comes first. It leaves out no row, so it needs no join, and it sums only the
    few xids that are younger than the watch. If the summary is as it was before the last full read, so is the
    fingerprint.
    """

    def __init__(self, session: Session) -> None:
        self._session = session
        xid = session.value("SELECT txid_snapshot_xmin(txid_current_snapshot())") % 2**32
        young = f"sum(xmin::text::int8) FILTER (WHERE age(xmin) <= (SELECT age('{xid}'::xid)))"
        names = ["pg_class", "pg_event_trigger", *_CATALOGS, *(_CATALOGS_SINCE_15 if session.major >= 15 else ())]
        sums = [f"SELECT '{name}' AS catalog, count(*), {young} FROM {name}" for name in names]
        statement = f"pgsub_summary_{next(_serials)}"  # Planning it takes as long as running it.
        query = " UNION ALL ".join([*sums, _USER_MAPPINGS])
        session.run(f"PREPARE {statement} AS {query}")
        self._query = f"EXECUTE {statement}"
        self._summary = set(session.rows(self._query))
        self.fingerprint = read(session)

    def moved(self) -> list[str]:
        """The catalogs that differ from when the watch began."""
        if (summary := set(self._session.rows(self._query))) == self._summary:
            return []
        if not (catalogs := moved(self.fingerprint, read(self._session))):
            self._summary = summary
        return catalogs


def moved(before: Fingerprint, after: Fingerprint) -> list[str]:
    """The catalogs that differ."""
    return [catalog for catalog in before if before[catalog] != after[catalog]]
