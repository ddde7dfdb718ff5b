"""Stores transaction IDs of the source, by which `drift` tells whether a table's new file holds the same rows."""

from pgsub.pg.sessions import State


def horizon(state: State) -> int:
    """No transaction before this one has changed a subscribed table's rows without sending them."""
    return int(state.value("SELECT xid FROM pgsub.horizon WHERE subscription = $1") or 0)


def store_horizon(state: State, xid: int) -> None:
    state.run(
        """INSERT INTO pgsub.horizon VALUES ($1, $2)
           ON CONFLICT (subscription) DO UPDATE SET xid = $2 WHERE horizon.xid <> $2""",
        xid,
    )


def truncated_by(state: State, relid: int) -> int | None:
    """The last TRUNCATE that the stream has brought for a table that is published through its root."""
    xid: int | None = state.value("SELECT xid FROM pgsub.truncation WHERE subscription = $1 AND relid = $2::oid", relid)
    return xid


def store_truncation(state: State, relid: int, xid: int) -> None:
    state.run(
        """INSERT INTO pgsub.truncation VALUES ($1, $2::pg_catalog.oid, $3)
           ON CONFLICT (subscription, relid) DO UPDATE SET xid = excluded.xid""",
        relid,
        xid,
    )


def leaves(state: State) -> dict[int, set[int]]:
    """For each published root, the partitions that have sent rows since its copy, and that its description lacked."""
    query = "SELECT relid, array_agg(leaf) FROM pgsub.leaf WHERE subscription = $1 GROUP BY relid"
    return {relid: set(found) for relid, found in state.rows(query)}


def store_leaf(state: State, root: int, leaf: int) -> None:
    state.run("INSERT INTO pgsub.leaf VALUES ($1, $2::oid, $3::oid) ON CONFLICT DO NOTHING", root, leaf)
