"""Records which of the target's large objects a cutover has copied there.

A cutover may copy some and then give up. The record lets the next one tell those from the target's own, which it must
not overwrite. So an object is recorded in the transaction that creates it.
"""

from collections.abc import Mapping

from pgsub.db import Session

_COPIED = "SELECT oid FROM pgsub.large_object WHERE subscription = $1"


def copied(target: Session, name: str) -> list[int]:
    return target.column(_COPIED, name)


def not_copied(target: Session, name: str) -> list[int]:
    """The large objects that the target has from elsewhere."""
    return target.column(f"SELECT oid FROM pg_catalog.pg_largeobject_metadata EXCEPT {_COPIED}", name)


def versions(target: Session, name: str) -> dict[int, str]:
    query = "SELECT oid, version FROM pgsub.large_object WHERE subscription = $1 AND version IS NOT NULL"
    return dict(target.rows(query, name))


def record_copied(target: Session, name: str, by_oid: Mapping[int, str | None]) -> None:
    """Each comes with its version on the source, if that is known."""
    query = """INSERT INTO pgsub.large_object SELECT $1, * FROM unnest($2::oid[], $3::text[])
               ON CONFLICT (subscription, oid) DO UPDATE SET version = excluded.version"""
    target.run(query, name, list(by_oid), list(by_oid.values()))


def record_all(target: Session, name: str) -> None:
    """For a target that has begun as the source's equal."""
    record_copied(target, name, dict.fromkeys(not_copied(target, name)))
