"""Reads and changes single columns of pgsub.subscription. `store` reads and creates whole rows.

Nothing here commits. A caller whose change must survive a crash makes it in a durable transaction.
"""

from collections.abc import Sequence

from pgsub.db import Session
from pgsub.errors import Transient
from pgsub.phases import ENTERED_FROM, Phase
from pgsub.source.server import Identity
from pgsub.state import layout


def any_exist(target: Session) -> bool:
    return bool(layout.version(target) and target.value("SELECT count(*) FROM pgsub.subscription"))


def mark_dropping(target: Session, name: str) -> None:
    target.run("UPDATE pgsub.subscription SET dropping = true WHERE name = $1", name)


def mark_failover(target: Session, name: str) -> None:
    target.run("UPDATE pgsub.subscription SET failover = true WHERE name = $1", name)


def mark_following(target: Session, name: str) -> None:
    target.run("UPDATE pgsub.subscription SET following = true WHERE name = $1", name)


def record_added(target: Session, name: str, labels: Sequence[str]) -> None:
    """Remember the tables that `add` was given, so that `refresh` does not remove them."""
    _move_tables(target, name, labels, into="added", out_of="removed")


def record_removed(target: Session, name: str, labels: Sequence[str]) -> None:
    """Remember the tables that `remove` was given, so that `refresh` does not add them again."""
    _move_tables(target, name, labels, into="removed", out_of="added")


def _move_tables(target: Session, name: str, labels: Sequence[str], *, into: str, out_of: str) -> None:
    target.run(
        f"""UPDATE pgsub.subscription SET {into} = ARRAY(SELECT unnest({into}) UNION SELECT unnest($2::text[])),
                {out_of} = ARRAY(SELECT unnest({out_of}) EXCEPT SELECT unnest($2::text[])) WHERE name = $1""",
        name,
        list(labels),
    )


def carried_slots(target: Session, name: str) -> list[str]:
    return list(target.value("SELECT carried_slots FROM pgsub.subscription WHERE name = $1", name) or ())


def store_carried_slots(target: Session, name: str, slots: Sequence[str]) -> None:
    target.run("UPDATE pgsub.subscription SET carried_slots = $2::text[] WHERE name = $1", name, list(slots))


def leftover_slots(target: Session, name: str) -> list[str]:
    return list(target.value("SELECT leftover_slots FROM pgsub.subscription WHERE name = $1", name) or ())


def store_leftover_slots(target: Session, name: str, slots: Sequence[str]) -> None:
    target.run("UPDATE pgsub.subscription SET leftover_slots = $2::text[] WHERE name = $1", name, list(slots))


def is_verified(target: Session, name: str) -> bool:
    return bool(target.value("SELECT verified FROM pgsub.subscription WHERE name = $1", name))


def store_verified(target: Session, name: str, is_equal: bool) -> None:
    target.run("UPDATE pgsub.subscription SET verified = $2 WHERE name = $1", name, is_equal)


def swap_target_major(target: Session, name: str) -> int | None:
    """Store the target's version, and return the one that was stored before."""
    former: int | None = target.value("SELECT target_major FROM pgsub.subscription WHERE name = $1", name)
    if former != target.major:
        target.run("UPDATE pgsub.subscription SET target_major = $2 WHERE name = $1", name, target.major)
    return former


def store_phase(target: Session, name: str, phase: Phase | None) -> None:
    """Store a cutover's phase, if the stored one may lead to it.

    The row stays locked until the transaction ends, whose commit waits for the disk.
    """
    query = """UPDATE pgsub.subscription SET cutover = $2 WHERE name = $1 AND coalesce(cutover, '') = ANY ($3)
               RETURNING pg_catalog.set_config('synchronous_commit', 'on', true)"""
    predecessors = [str(each or "") for each in ENTERED_FROM[phase]]
    if not target.run(query, name, phase and str(phase), predecessors):
        raise Transient("another command has changed the cutover's phase")


def settled_phase(target: Session, name: str) -> Phase | None:
    """Read a cutover's phase, after waiting for any transaction that is changing it.

    The transaction that commits `done` locks the subscription's row before the source makes its fence permanent. So if
    this finds another phase, no commit of `done` can follow from a decision that has been made so far.
    """
    phase = target.value("SELECT cutover FROM pgsub.subscription WHERE name = $1 FOR UPDATE", name)
    return Phase(phase) if phase else None


def awaits_second_attempt(session: Session, name: str, source: Identity) -> bool:
    """Whether a rollback has left this database as the target of `source`. Another role's state is not read."""
    is_own = """SELECT pg_get_userbyid(relowner) = current_user
                FROM pg_namespace n JOIN pg_class c ON relnamespace = n.oid JOIN pg_attribute ON attrelid = c.oid
                WHERE (nspname, relname, attname) = ('pgsub', 'subscription', 'passes')"""
    query = """SELECT true FROM pgsub.subscription WHERE name = $1 AND passes IS NOT NULL AND cutover IS NULL
               AND (source_system, source_database) = ($2, $3)"""
    return bool(session.value(is_own) and session.value(query, name, source.system, source.database))


def databases_since_last_change(target: Session, name: str) -> list[str]:
    """The server's databases that were created or altered after this subscription, as by its cutover, last was."""
    query = (
        """SELECT datname FROM pg_database d, pgsub.subscription s WHERE s.name = $1 AND age(d.xmin) < age(s.xmin)"""
    )
    return target.column(query, name) if layout.version(target) else []
