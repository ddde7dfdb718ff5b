"""Reads and changes single columns of pgsub.subscription. `store` reads and creates whole rows.

Nothing here commits. A caller whose change must survive a crash makes it in a durable transaction.
"""

from collections.abc import Sequence

from pgsub.core.errors import Transient
from pgsub.core.phases import ENTERED_FROM, Phase
from pgsub.pg.sessions import Session, State, assignments
from pgsub.source.server import Identity
from pgsub.state import layout


def any_exist(target: Session) -> bool:
    return bool(layout.version(target) and target.value("SELECT count(*) FROM pgsub.subscription"))


def update(state: State, /, **columns: object) -> None:
    state.run(f"UPDATE pgsub.subscription SET {assignments(columns, 2)} WHERE name = $1", *columns.values())


def is_carrying(state: State) -> bool:
    return bool(state.value("SELECT carrying FROM pgsub.subscription WHERE name = $1"))


def switch_carrying(state: State, *, on: bool) -> None:
    """In the caller's transaction, begin or end following for a cutover. Nothing stored for it outlasts that."""
    update(state, carrying=on)
    for table in ("shape", "comparison", "recopy"):
        state.run(f"DELETE FROM pgsub.{table} WHERE subscription = $1")


def record_added(state: State, labels: Sequence[str]) -> None:
    """Remember the tables that `add` was given, so that `refresh` does not remove them."""
    _move_tables(state, labels, into="added", out_of="removed")


def record_removed(state: State, labels: Sequence[str]) -> None:
    """Remember the tables that `remove` was given, so that `refresh` does not add them again."""
    _move_tables(state, labels, into="removed", out_of="added")


def _move_tables(state: State, labels: Sequence[str], *, into: str, out_of: str) -> None:
    state.run(
        f"""UPDATE pgsub.subscription SET {into} = ARRAY(SELECT unnest({into}) UNION SELECT unnest($2::text[])),
                {out_of} = ARRAY(SELECT unnest({out_of}) EXCEPT SELECT unnest($2::text[])) WHERE name = $1""",
        list(labels),
    )


def carried_slots(state: State) -> list[str]:
    return list(state.value("SELECT carried_slots FROM pgsub.subscription WHERE name = $1") or ())


def leftover_slots(state: State) -> list[str]:
    return list(state.value("SELECT leftover_slots FROM pgsub.subscription WHERE name = $1") or ())


def max_rate(state: State) -> float:
    """Infinity is no limit."""
    return float(state.value("SELECT coalesce(min(max_rate), 'Infinity') FROM pgsub.subscription WHERE name = $1"))


def throttle(state: State, rate: float) -> None:
    state.run("UPDATE pgsub.subscription SET max_rate = $2, throttled_at = now() WHERE name = $1", rate)


def last_throttle(state: State) -> tuple[float, object]:
    """The rate, and a value that changes with each `pgsub throttle`, even one that repeats the rate."""
    at = state.value("SELECT throttled_at FROM pgsub.subscription WHERE name = $1")
    return max_rate(state), at


def store_rate_of_run(state: State, rate: float, run: str) -> None:
    """Once for each run, so that the restart of a worker does not undo `pgsub throttle`."""
    query = """UPDATE pgsub.subscription SET max_rate = $2, rate_from_run = $3
               WHERE name = $1 AND rate_from_run IS DISTINCT FROM $3"""
    state.run(query, rate, run)


def is_verified(state: State) -> bool:
    return bool(state.value("SELECT verified FROM pgsub.subscription WHERE name = $1"))


def swap_target_major(state: State) -> int | None:
    """Store the target's version, and return the one that was stored before."""
    former: int | None = state.value("SELECT target_major FROM pgsub.subscription WHERE name = $1")
    if former != state.session.major:
        update(state, target_major=state.session.major)
    return former


def store_phase(state: State, phase: Phase | None) -> None:
    """Store a cutover's phase, if the stored one may lead to it.

    The row stays locked until the transaction ends, whose commit waits for the disk.
    """
    query = """UPDATE pgsub.subscription SET cutover = $2 WHERE name = $1 AND coalesce(cutover, '') = ANY ($3)
               RETURNING pg_catalog.set_config('synchronous_commit', 'on', true)"""
    predecessors = [str(each or "") for each in ENTERED_FROM[phase]]
    if not state.run(query, phase and str(phase), predecessors):
        raise Transient("another command has changed the cutover's phase")


def settled_phase(state: State) -> Phase | None:
    """Read a cutover's phase, after waiting for any transaction that is changing it.

    The transaction that commits `done` locks the subscription's row before the source makes its fence permanent. So if
    this finds another phase, no commit of `done` can follow from a decision that has been made so far.
    """
    phase = state.value("SELECT cutover FROM pgsub.subscription WHERE name = $1 FOR UPDATE")
    return Phase(phase) if phase else None


def awaits_second_attempt(state: State, source: Identity) -> bool:
    """Whether a rollback has left this database as the target of `source`. Another role's state is not read."""
    is_own = """SELECT pg_get_userbyid(relowner) = current_user
                FROM pg_namespace n JOIN pg_class c ON relnamespace = n.oid JOIN pg_attribute ON attrelid = c.oid
                WHERE (nspname, relname, attname) = ('pgsub', 'subscription', 'passes')"""
    query = """SELECT true FROM pgsub.subscription WHERE name = $1 AND passes IS NOT NULL AND cutover IS NULL
               AND (source_system, source_database) = ($2, $3)"""
    return bool(state.session.value(is_own) and state.value(query, source.system, source.database))


def renamed_reverse(state: State, source: Identity) -> str | None:
    """The name of a reverse subscription from `source` whose move has this state's name."""
    query = """SELECT name FROM pgsub.subscription WHERE definition ->> 'move' = $1
               AND (source_system, source_database) = ($2, $3)"""
    return state.value(query, source.system, source.database) if layout.version(state.session) else None


def databases_since_last_change(state: State) -> list[str]:
    """The server's databases that were created or altered after this subscription, as by its cutover, last was."""
    query = "SELECT datname FROM pg_database d, pgsub.subscription s WHERE s.name = $1 AND age(d.xmin) < age(s.xmin)"
    return state.column(query) if layout.version(state.session) else []
