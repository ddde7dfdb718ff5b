"""pgsub.changed_keys: the keys whose rows a long copy must read again. They are stored in numbered batches.

One session adds batches, and another removes them, so neither ever waits for the other. A key may be in several.
"""

from collections.abc import Collection

from pgsub.pg.sessions import State

Key = tuple[bytes, ...]  # each value as text, in the encoding in which rows travel
_BATCH = 5000
_OF_TABLE = "FROM pgsub.changed_keys WHERE subscription = $1 AND relid = $2"


def add(state: State, relid: int, keys: Collection[Key]) -> None:
    in_order = sorted(keys)  # Keys that are near each other often share pages.
    for at in range(0, len(in_order), _BATCH):
        query = "INSERT INTO pgsub.changed_keys (subscription, relid, keys) VALUES ($1, $2, $3)"
        state.run(query, relid, [list(key) for key in in_order[at : at + _BATCH]])


def numbers(state: State, relid: int, after: int = 0) -> list[int]:
    return state.column(f"SELECT number {_OF_TABLE} AND number > $3 ORDER BY number", relid, after)


def count(state: State, relid: int) -> int:
    return int(state.value(f"SELECT coalesce(sum(array_length(keys, 1)), 0) {_OF_TABLE}", relid))


def take(state: State, relid: int, number: int) -> list[Key]:
    """Remove a batch, in the transaction that copies its rows."""
    return list(map(tuple, state.value(f"DELETE {_OF_TABLE} AND number = $3 RETURNING keys", relid, number)))


def unpack(state: State, relid: int, batches: list[int], width: int, into: str) -> None:
    """Fill a table that has a bytea column for each part of the key."""
    parts = ", ".join(f"pg_catalog.unnest(keys[:][{part}:{part}])" for part in range(1, width + 1))
    state.run(f"INSERT INTO {into} SELECT {parts} {_OF_TABLE} AND number = ANY ($3)", relid, batches)
