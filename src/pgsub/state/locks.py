"""Advisory locks on the target, which keep two connections from doing the same work.

Each writing connection holds a lock for what it owns, and reads its progress only once it has that lock. So it sees the
last commit of its predecessor.
"""

from collections.abc import Sequence

from pgsub.core.errors import Transient
from pgsub.core.polling import poll
from pgsub.pg.sessions import Session, State

_HOLDERS = """
    FROM pg_catalog.pg_locks l LEFT JOIN pg_catalog.pg_stat_activity a USING (pid)
    WHERE l.locktype = 'advisory' AND l.objsubid = 2 AND l.granted AND l.pid <> pg_catalog.pg_backend_pid()
      AND l.database = (SELECT oid FROM pg_catalog.pg_database WHERE datname = pg_catalog.current_database())"""
_HOLDER = f"{_HOLDERS} AND l.objid = pg_catalog.hashtext($1)::oid AND l.classid = $2::oid"
_TRY = "SELECT pg_catalog.pg_try_advisory_lock($2, pg_catalog.hashtext($1))"
_RUNNER = 1885827957  # 'pgsu' in ASCII, above every subscription's own keys
_CUTOVER = _RUNNER + 1
_ORIGIN = _RUNNER + 2
_NO_TABLE = 0  # The apply worker's further writers are marked as the helpers of this relid.


def try_runner(state: State) -> bool:
    """Try to take the apply worker's lock. Its key is the name, since it is taken before the subscription exists."""
    return bool(state.value(_TRY, _RUNNER))


def runner(state: State) -> int | None:
    """The pid of the backend that holds the apply worker's lock."""
    pid: int | None = state.value(f"SELECT pid {_HOLDER}", _RUNNER)
    return pid


def any_runner(session: Session) -> bool:
    """Whether a runner of any subscription writes to this database."""
    return bool(session.value(f"SELECT true {_HOLDERS} AND l.classid = $1::oid LIMIT 1", _RUNNER))


def end_runner(state: State, application: str | None = None) -> None:
    """End the backend that holds the apply worker's lock, or only one with this application_name."""
    query = f"SELECT pg_catalog.pg_terminate_backend(pid) {_HOLDER} AND coalesce(a.application_name = $3, $3 IS NULL)"
    state.run(query, _RUNNER, application)


def _keys(subscription_id: str) -> tuple[int, int]:
    """The first key of a table's lock, which the view subscription_rel knows too, and of its helpers' lock."""
    key = int(subscription_id[:7], 16)
    return key, key | 1 << 28


def tables_by_backend(target: Session, subscription_id: str) -> dict[int, list[int]]:
    """The relids that each connection of a tablesync worker works on, by pid."""
    query = f"SELECT pid, array_agg(objid) AS relids {_HOLDERS} AND l.classid = ANY ($1::oid[]) GROUP BY pid"
    return dict(target.rows(query, list(_keys(subscription_id))))


def end_tables(target: Session, subscription_id: str, relids: Sequence[int]) -> None:
    """End every other connection that works on these tables. Its last commit is visible afterwards."""
    query = f"""SELECT pg_catalog.pg_terminate_backend(pid) {_HOLDERS}
                AND l.classid = ANY ($1::oid[]) AND l.objid = ANY ($2::oid[])"""
    if not poll(lambda: not target.run(query, list(_keys(subscription_id)), list(relids)), 10):
        raise Transient("an earlier worker's connection to the target has not ended yet")


def take_tables(target: Session, subscription_id: str, relids: Sequence[int]) -> None:
    end_tables(target, subscription_id, relids)
    _each(target, "pg_advisory_lock", _keys(subscription_id)[0], relids)


def join_table(target: Session, subscription_id: str, relid: int) -> None:
    """Mark a further connection of a table's worker, so that its successor can find it."""
    _each(target, "pg_advisory_lock_shared", _keys(subscription_id)[1], [relid])


def join_writers(target: Session, subscription_id: str) -> None:
    """Mark a further writer of the apply worker, so that its successor can find it."""
    join_table(target, subscription_id, _NO_TABLE)


def end_writers(target: Session, subscription_id: str) -> None:
    """End the further writers of earlier apply workers. Their last commits are visible afterwards."""
    end_tables(target, subscription_id, [_NO_TABLE])


def _each(target: Session, function: str, key: int, relids: Sequence[int]) -> None:
    query = f"SELECT pg_catalog.{function}($1, relid::int4) FROM pg_catalog.unnest($2::oid[]) relid"
    target.run(query, key, list(relids))


def try_origin(target: Session, origin: str) -> bool:
    return bool(target.value(_TRY, origin, _ORIGIN))


def unlock_origin(target: Session, origin: str) -> None:
    target.run("SELECT pg_catalog.pg_advisory_unlock($2, pg_catalog.hashtext($1))", origin, _ORIGIN)


def cutover_holder(state: State) -> str | None:
    """The application_name of the backend that holds the cutover's lock."""
    holder: str | None = state.value(f"SELECT coalesce(application_name, '') {_HOLDER}", _CUTOVER)
    return holder


def try_cutover(state: State) -> bool:
    return bool(state.value(_TRY, _CUTOVER))
