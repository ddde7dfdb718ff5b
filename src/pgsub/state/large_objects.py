"""Records which of the target's large objects a cutover has copied there.

A cutover may copy some and then give up. The record lets the next one tell those from the target's own, which it must
not overwrite. So an object is recorded in the transaction that creates it.
"""

from collections.abc import Iterable

from pgsub.db import Session

_COPIED = "SELECT oid FROM pgsub.large_object WHERE subscription = $1"


def copied(target: Session, name: str) -> list[int]:
    return target.column(_COPIED, name)


def not_copied(target: Session, name: str) -> list[int]:
    """The large objects that the target has from elsewhere."""
    return target.column(f"SELECT oid FROM pg_catalog.pg_largeobject_metadata EXCEPT {_COPIED}", name)


def record_copied(target: Session, name: str, oids: Iterable[int]) -> None:
    query = "INSERT INTO pgsub.large_object SELECT $1, pg_catalog.unnest($2::oid[]) ON CONFLICT DO NOTHING"
    target.run(query, name, list(oids))


def record_all(target: Session, name: str) -> None:
    """For a target that has begun as the source's equal."""
    record_copied(target, name, not_copied(target, name))
