"""pgsub.verified: the tables, and the leading parts of large ones, that `verify` has found equal.

Each row has a stamp of all that pgsub knows could make the table differ, and counts only while that stamp is the same.
"""

from collections.abc import Iterable, Sequence
from dataclasses import astuple, dataclass

from pgsub.pg.sessions import State


@dataclass(frozen=True, slots=True)
class Equal:
    relid: int
    stamp: str
    through: list[str] | None  # the last key that has been compared, or None for the whole table
    rows: int
    recomputed: list[str]


def begin(state: State, relids: Sequence[int], *, trusts_finished: bool) -> None:
    """Forget what a new comparison must not rely on. A comparison counts for a day from its last sign of life."""
    state.run(
        """DELETE FROM pgsub.verified WHERE subscription = $1 AND CASE
               WHEN finished THEN relid = ANY ($2::oid[]) OR at < now() - interval '1 day'
               ELSE (SELECT max(at) FROM pgsub.verified WHERE subscription = $1 AND NOT finished)
                    < now() - interval '1 day' END""",
        [] if trusts_finished else list(relids),
    )


def read(state: State, relids: Iterable[int]) -> dict[int, Equal]:
    query = """SELECT relid, stamp, through, rows, recomputed FROM pgsub.verified
               WHERE subscription = $1 AND relid = ANY ($2::oid[])"""
    return {each.relid: each for each in state.records(Equal, query, list(relids))}


def store(state: State, found: Iterable[Equal]) -> None:
    state.run_in_parts(
        """INSERT INTO pgsub.verified (subscription, relid, stamp, through, rows, recomputed)
           SELECT $1, (r ->> 0)::oid, r ->> 1, (r ->> 2)::json, (r ->> 3)::int8, r -> 4
           FROM json_array_elements($2::json) r ON CONFLICT (subscription, relid) DO UPDATE
           SET (stamp, through, rows, recomputed, finished, at)
               = (excluded.stamp, excluded.through, excluded.rows, excluded.recomputed, false, now())""",
        map(astuple, found),
    )


def finish(state: State, relids: Sequence[int]) -> None:
    query = """UPDATE pgsub.verified SET finished = true, at = now()
               WHERE subscription = $1 AND relid = ANY ($2::oid[]) AND NOT finished"""
    state.run(query, list(relids))


def forget_all(state: State) -> None:
    state.run("DELETE FROM pgsub.verified WHERE subscription = $1")


def incidents(state: State, labels: Sequence[str]) -> dict[str, int]:
    """For each of these tables that has had any, a number that grows with each conflict and each skipped change."""
    query = """SELECT table_name, sum(number)::text FROM (
                   SELECT table_name, number FROM pgsub.conflict WHERE subscription = $1
                   UNION ALL SELECT table_name, number FROM pgsub.skipped WHERE subscription = $1) incident
               WHERE table_name = ANY ($2::text[]) GROUP BY 1"""
    return {label: int(total) for label, total in state.rows(query, list(labels))}
