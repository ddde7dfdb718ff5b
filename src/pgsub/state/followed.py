"""How far --follow-ddl has come: the schemas that were last compared, and the tables that are to be copied again.

A schema is remembered by its fingerprint, a hash over its catalog. The outcome of a comparison holds only while the
fingerprints are unchanged, so two dumps are needed only after something has changed.
"""

import hashlib
import json
from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass
from datetime import datetime

from pgsub.core.codes import Code
from pgsub.core.findings import Finding
from pgsub.pg.sessions import Session, State
from pgsub.source import fingerprint
from pgsub.state import requests, step_queue

_PROPERTIES = """
    SELECT ROW(datdba, datacl, datconnlimit, shobj_description(oid, 'pg_database'), ARRAY(
        SELECT s::text FROM pg_db_role_setting s WHERE setdatabase = d.oid ORDER BY setrole))::text
    FROM pg_database d WHERE datname = current_database()"""


@dataclass(frozen=True)
class Schemas:
    """The fingerprints of the source's schema and of the target's."""

    source: str
    # This is empty while pgsub itself keeps changing the target: by a copy, a queued step, a request or a cutover.
    target: str

    @property
    def is_settled(self) -> bool:
        return bool(self.target)


@dataclass(frozen=True)
class Outcome:
    """The result of comparing the two schemas, as pgsub.comparison stores it."""

    schemas: Schemas
    differences: list[Finding]  # those that remain until a person acts
    began: datetime

    def holds_for(self, now: Schemas) -> bool:
        return now.source == self.schemas.source and now.target in ("", self.schemas.target)


def digest(session: Session) -> str:
    """The fingerprint of a database's schema, and of the properties that it keeps in the server's shared catalogs."""
    parts = (sorted(fingerprint.read(session).items()), session.value(_PROPERTIES))
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def look(source: Session, state: State) -> Schemas:
    """Take both fingerprints. The target's is left empty while pgsub's own work would outdate it at once."""
    syncing = state.value("SELECT true FROM pgsub.rel WHERE subscription = $1 AND state <> 'r' LIMIT 1")
    cutover = state.value("SELECT cutover FROM pgsub.subscription WHERE name = $1")
    is_busy = syncing or cutover or step_queue.outstanding(state) or requests.pending(state)
    return Schemas(digest(source), "" if is_busy else digest(state.session))


def last(state: State) -> Outcome | None:
    query = "SELECT source, target, findings::text, began FROM pgsub.comparison WHERE subscription = $1"
    for row in state.rows(query):
        differences = [Finding(**fields | {"code": Code(fields["code"])}) for fields in json.loads(row.findings)]
        return Outcome(Schemas(row.source, row.target), differences, row.began)
    return None


def store(state: State, outcome: Outcome) -> None:
    state.run(
        """INSERT INTO pgsub.comparison VALUES ($1, $2, $3, $4, $5) ON CONFLICT (subscription) DO UPDATE
           SET (source, target, findings, began) = ($2, $3, $4, $5)""",
        outcome.schemas.source,
        outcome.schemas.target,
        json.dumps(list(map(asdict, outcome.differences)), ensure_ascii=False),
        outcome.began,
    )


def has_moved(source: Session, state: State) -> bool:
    """Whether the source's schema may have changed since the target's was last made like it."""
    outcome = last(state)
    return not outcome or outcome.schemas.source != digest(source)


def await_schema(state: State, relids: Sequence[int], reason: str | None) -> None:
    """Keep tables from being copied until the target has their schema. A new table needs no reason."""
    state.run(
        """INSERT INTO pgsub.recopy SELECT $1, unnest($2::oid[]), $3, true ON CONFLICT (subscription, relid)
           DO UPDATE SET (reason, waits) = (CASE WHEN recopy.waits THEN recopy.reason ELSE $3 END, true)""",
        list(relids),
        reason,
    )


def awaiting_schema(state: State) -> set[int]:
    return set(state.column("SELECT relid FROM pgsub.recopy WHERE subscription = $1 AND waits"))


def release(state: State, relids: Collection[int]) -> None:
    """Let tables be copied, now that the target has their schema."""
    query = "UPDATE pgsub.recopy SET waits = false WHERE subscription = $1 AND relid = ANY ($2::oid[])"
    state.run(query, list(relids))
