"""pgsub.role: which of the target's roles follow the source's. The package `roles` explains them."""

import json
from collections.abc import Iterable
from dataclasses import dataclass

from pgsub.db import Session
from pgsub.state import layout


@dataclass(frozen=True)
class Record:
    source_oid: int
    name: str
    kept: bool
    digest: str = ""  # of the source's role, when it was last followed


def lock(target: Session) -> None:
    """Keep other sessions of this database from bringing roles until the transaction ends."""
    target.run("LOCK TABLE pgsub.role IN SHARE ROW EXCLUSIVE MODE")


def read(target: Session, name: str) -> dict[int, Record]:
    query = "SELECT source_oid, name, kept, digest FROM pgsub.role WHERE subscription = $1"
    return {each.source_oid: each for each in target.records(Record, query, name)} if layout.version(target) else {}


def own_names(target: Session, name: str) -> list[str]:
    return [record.name for record in read(target, name).values() if not record.kept]


def store(target: Session, name: str, records: Iterable[Record]) -> None:
    """Replace all of a subscription's records."""
    target.run("DELETE FROM pgsub.role WHERE subscription = $1", name)
    target.run(
        """INSERT INTO pgsub.role SELECT $1, source_oid, name, kept, digest
           FROM json_populate_recordset(NULL::pgsub.role, $2::json)""",
        name,
        json.dumps([vars(record) for record in records], ensure_ascii=False),
    )
