"""Records which of the target's large objects a cutover has copied there.

A cutover may copy some and then give up. The record lets the next one tell those from the target's own, which it must
not overwrite. So an object is recorded in the transaction that creates it.
"""

from collections.abc import Mapping

from pgsub.pg.sessions import State

_COPIED = "SELECT oid FROM pgsub.large_object WHERE subscription = $1"


def copied(state: State) -> list[int]:
    return state.column(_COPIED)


def not_copied(state: State) -> list[int]:
    """The large objects that the target has from elsewhere."""
    return state.column(f"SELECT oid FROM pg_catalog.pg_largeobject_metadata EXCEPT {_COPIED}")


def versions(state: State) -> dict[int, str]:
    query = "SELECT oid, version FROM pgsub.large_object WHERE subscription = $1 AND version IS NOT NULL"
    return dict(state.rows(query))


def record_copied(state: State, by_oid: Mapping[int, str | None]) -> None:
    """Each comes with its version on the source, if that is known."""
    query = """INSERT INTO pgsub.large_object SELECT $1, * FROM unnest($2::oid[], $3::text[])
               ON CONFLICT (subscription, oid) DO UPDATE SET version = excluded.version"""
    state.run(query, list(by_oid), list(by_oid.values()))


def record_all(state: State) -> None:
    """For a target that has begun as the source's equal."""
    record_copied(state, dict.fromkeys(not_copied(state)))
