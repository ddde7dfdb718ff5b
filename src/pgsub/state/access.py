"""Stores who could read each table on the source when pgsub last looked, and which tables are closed since."""

from collections.abc import Collection, Mapping

from pgsub.pg.sessions import State
from pgsub.source.access import Access


def read(state: State, relids: Collection[int]) -> dict[int, Access]:
    query = "SELECT relid, access::text FROM pgsub.access WHERE subscription = $1 AND relid = ANY ($2::oid[])"
    return {relid: Access.load(text) for relid, text in state.rows(query, list(relids))}


def store(state: State, tables: Mapping[int, Access], *, replacing: bool = True) -> None:
    if tables:
        state.run(
            """INSERT INTO pgsub.access (subscription, relid, access)
               SELECT $1, relid, access::json FROM unnest($2::oid[], $3::text[]) given (relid, access) ORDER BY relid
               ON CONFLICT (subscription, relid) DO UPDATE SET access = excluded.access WHERE $4""",
            list(tables),
            [access.dump() for access in tables.values()],
            replacing,
        )


def mark_closed(state: State, relid: int, policies: Collection[str]) -> None:
    """`policies` are the names of those that have come from the source, and are replaced when the table is opened."""
    query = "UPDATE pgsub.access SET closed = closed || $3::text[] WHERE subscription = $1 AND relid = $2::oid"
    state.run(query, relid, list(policies))


def mark_open(state: State, relid: int) -> None:
    state.run("UPDATE pgsub.access SET closed = NULL WHERE subscription = $1 AND relid = $2::oid", relid)


def closed(state: State) -> dict[int, list[str]]:
    """The tables that are to be opened again, each with the policies to replace."""
    return dict(state.rows("SELECT relid, closed FROM pgsub.access WHERE subscription = $1 AND closed IS NOT NULL"))
