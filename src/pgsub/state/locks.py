"""Advisory locks on the target, which keep two connections from doing the same work.

Each writing connection holds a lock for what it owns, and reads its progress only once it has that lock. So it sees the
last commit of its predecessor.
"""

import time
from collections.abc import Sequence

from pgsub.db import Session
from pgsub.errors import Transient

_HOLDERS = """
    FROM pg_catalog.pg_locks l LEFT JOIN pg_catalog.pg_stat_activity a USING (pid)
    WHERE l.locktype = 'advisory' AND l.objsubid = 2 AND l.granted AND l.pid <> pg_catalog.pg_backend_pid()
      AND l.database = (SELECT oid FROM pg_catalog.pg_database WHERE datname = pg_catalog.current_database())"""
_RUNNER = 1885827957  # 'pgsu' in ASCII, above every subscription's own keys
_RUNNER_KEY = "pg_catalog.hashtext($2)"


def try_runner(target: Session, name: str) -> bool:
    """Try to take the apply worker's lock. Its key is the name, since it is taken before the subscription exists."""
    return bool(target.value(f"SELECT pg_catalog.pg_try_advisory_lock($1, {_RUNNER_KEY})", _RUNNER, name))


def runner(target: Session, name: str) -> int | None:
    """The pid of the backend that holds the apply worker's lock."""
    query = f"SELECT pid {_HOLDERS} AND l.classid = $1::oid AND l.objid = {_RUNNER_KEY}::oid"
    pid: int | None = target.value(query, _RUNNER, name)
    return pid


def any_runner(session: Session) -> bool:
    """Whether a runner of any subscription writes to this database."""
    return bool(session.value(f"SELECT true {_HOLDERS} AND l.classid = $1::oid LIMIT 1", _RUNNER))


def end_runner(target: Session, name: str, application: str | None = None) -> None:
    """End the backend that holds the apply worker's lock, or only one with this application_name."""
    target.run(
        f"""SELECT pg_catalog.pg_terminate_backend(pid) {_HOLDERS} AND l.classid = $1::oid
            AND l.objid = {_RUNNER_KEY}::oid AND coalesce(a.application_name = $3, $3 IS NULL)""",
        _RUNNER,
        name,
        application,
    )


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
    deadline = time.monotonic() + 10
    keys = _keys(subscription_id)
    while target.column(
        f"""SELECT pg_catalog.pg_terminate_backend(pid) {_HOLDERS}
            AND l.classid = ANY ($1::oid[]) AND l.objid = ANY ($2::oid[])""",
        list(keys),
        list(relids),
    ):
        if time.monotonic() > deadline:
            raise Transient("an earlier tablesync worker's connection to the target has not ended yet")
        time.sleep(0.005)


def take_tables(target: Session, subscription_id: str, relids: Sequence[int]) -> None:
    end_tables(target, subscription_id, relids)
    _each(target, "pg_advisory_lock", _keys(subscription_id)[0], relids)


def join_table(target: Session, subscription_id: str, relid: int) -> None:
    """Mark a further connection of a table's worker, so that its successor can find it."""
    _each(target, "pg_advisory_lock_shared", _keys(subscription_id)[1], [relid])


def _each(target: Session, function: str, key: int, relids: Sequence[int]) -> None:
    query = f"SELECT pg_catalog.{function}($1, relid::int4) FROM pg_catalog.unnest($2::oid[]) relid"
    target.run(query, key, list(relids))


def cutover_holder(target: Session, name: str) -> str | None:
    """The application_name of the backend that holds the cutover's lock."""
    query = f"SELECT coalesce(application_name, '') {_HOLDERS} AND l.classid = $1::oid AND l.objid = {_RUNNER_KEY}::oid"
    holder: str | None = target.value(query, _RUNNER + 1, name)
    return holder


def try_cutover(target: Session, name: str) -> bool:
    return bool(target.value(f"SELECT pg_catalog.pg_try_advisory_lock($1, {_RUNNER_KEY})", _RUNNER + 1, name))
