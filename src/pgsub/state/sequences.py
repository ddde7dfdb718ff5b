"""Records the values that a cutover has given the target's sequences.

A cutover may set some and then give up. The record lets the next one tell those values from numbers that were drawn on
the target, which it must not hand out again.
"""

from collections.abc import Mapping

from pgsub.pg.sessions import State


def given(state: State) -> dict[int, tuple[int, bool]]:
    """The last_value and is_called of each."""
    query = "SELECT oid, last_value, is_called FROM pgsub.sequence WHERE subscription = $1"
    return {oid: (value, is_called) for oid, value, is_called in state.rows(query)}


def record_given(state: State, states: Mapping[int, tuple[int, bool]]) -> None:
    query = """INSERT INTO pgsub.sequence SELECT $1, * FROM unnest($2::oid[], $3::int8[], $4::bool[])
               ON CONFLICT (subscription, oid)
               DO UPDATE SET last_value = excluded.last_value, is_called = excluded.is_called"""
    if states:
        state.run(query, list(states), *map(list, zip(*states.values(), strict=True)))
