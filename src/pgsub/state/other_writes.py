"""pgsub.other_write: how many rows of each subscribed table someone other than pgsub has written on the target."""

from collections.abc import Mapping

from pgsub.pg.sessions import State


def add(state: State, rows: Mapping[int, int]) -> None:
    """`rows` is by relid."""
    query = """INSERT INTO pgsub.other_write AS known SELECT $1, * FROM unnest($2::oid[], $3::int8[])
               ON CONFLICT (subscription, relid) DO UPDATE SET rows = known.rows + excluded.rows"""
    state.run(query, list(rows), list(rows.values()))


def read(state: State) -> dict[int, int]:
    return dict(state.rows("SELECT relid, rows FROM pgsub.other_write WHERE subscription = $1"))


def announce_repair(state: State) -> None:
    """Commit this before the repair writes, so that the runner does not take its rows for someone else's."""
    state.run("UPDATE pgsub.subscription SET repairs = repairs + 1 WHERE name = $1")


def circumstances(state: State) -> str | None:
    """A value that changes with each repair, and with the other subscriptions' tables. None during a cutover."""
    query = """SELECT concat_ws(' ', repairs, (SELECT count(*) FROM pgsub.rel WHERE subscription <> $1))
               FROM pgsub.subscription WHERE name = $1 AND cutover IS NULL"""
    found: str | None = state.value(query)
    return found
