"""pgsub.role: which of the target's roles follow the source's. The package `roles` explains them."""

import json
from collections.abc import Iterable
from dataclasses import dataclass

from pgsub.pg.sessions import Session, State
from pgsub.state import layout


@dataclass(frozen=True)
class StoredRole:
    source_oid: int
    name: str
    kept: bool
    digest: str = ""  # of the source's role, when it was last followed


def lock(target: Session) -> None:
    """Keep other sessions of this database from bringing roles until the transaction ends."""
    target.run("LOCK TABLE pgsub.role IN SHARE ROW EXCLUSIVE MODE")


def read(state: State) -> dict[int, StoredRole]:
    query = "SELECT source_oid, name, kept, digest FROM pgsub.role WHERE subscription = $1"
    return {each.source_oid: each for each in state.records(StoredRole, query)} if layout.version(state.session) else {}


def own_names(state: State) -> list[str]:
    return [record.name for record in read(state).values() if not record.kept]


def store(state: State, records: Iterable[StoredRole]) -> None:
    """Replace all of a subscription's records."""
    state.run("DELETE FROM pgsub.role WHERE subscription = $1")
    state.run(
        """INSERT INTO pgsub.role SELECT $1, source_oid, name, kept, digest
           FROM json_populate_recordset(NULL::pgsub.role, $2::json)""",
        json.dumps([vars(record) for record in records], ensure_ascii=False),
    )
