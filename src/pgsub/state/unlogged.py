"""pgsub.unlogged and pgsub.canary: which subscribed tables are unlogged on the target, and which a crash has emptied.

pgsub.canary is unlogged itself, and has one row for each subscription. A crash that empties the user's tables therefore
removes that row too.
"""

from pgsub.pg.sessions import Session, State
from pgsub.pg.versions import with_ancestors
from pgsub.target.catalog import TableName

# Lists each unlogged table under its own name, and under the name of each table that it is a partition of.
_UNLOGGED = f"""
    SELECT nspname::text AS schema, way.relname::text AS name, (
               SELECT pg_catalog.format('%I.%I', nspname, c.relname) FROM pg_catalog.pg_namespace
               WHERE oid = c.relnamespace) AS label
    FROM pg_catalog.pg_class c,
         LATERAL (SELECT pg_catalog.unnest({with_ancestors("c.oid")})) above (oid)
    JOIN pg_catalog.pg_class way ON way.oid = above.oid JOIN pg_catalog.pg_namespace n ON n.oid = way.relnamespace
    WHERE c.relpersistence = 'u' AND c.relkind = 'r'"""
_SUBSCRIBED = f"""SELECT relid FROM pgsub.rel JOIN ({_UNLOGGED}) u ON (target_schema, target_table) = (schema, name)
           WHERE subscription = $1 AND state <> 'i'"""
_CRASHED = "NOT EXISTS (SELECT FROM pgsub.canary WHERE subscription = $1)"


def tables(target: Session) -> list[tuple[TableName, str]]:
    """Return each name through which rows reach an unlogged table, with that table's qualified name."""
    return [(TableName(row.schema, row.name), row.label) for row in target.rows(_UNLOGGED)]


def emptied(state: State) -> list[int]:
    """Return the relids of the tables that have lost their rows, even if `record` has not run since the crash."""
    query = f"""SELECT relid FROM pgsub.unlogged WHERE subscription = $1 AND (emptied OR {_CRASHED})
                UNION {_SUBSCRIBED} AND {_CRASHED}"""
    return state.column(query)


def record(state: State) -> None:
    """Store which tables are unlogged now, and mark them as emptied if the canary's row was gone.

    This is one transaction, so the canary never comes back without the marks. A resync deletes a table's mark.
    """
    with state.session.atomic():
        crashed = bool(state.run("INSERT INTO pgsub.canary VALUES ($1) ON CONFLICT DO NOTHING"))
        relids = state.column(_SUBSCRIBED)
        insert = "INSERT INTO pgsub.unlogged SELECT $1, unnest($2::oid[]), false ON CONFLICT DO NOTHING"
        state.run(insert, relids)
        if crashed:
            state.run("UPDATE pgsub.unlogged SET emptied = true WHERE subscription = $1")
        delete = "DELETE FROM pgsub.unlogged WHERE subscription = $1 AND NOT emptied AND relid <> ALL ($2::oid[])"
        state.run(delete, relids)
