"""Records: which of the target's objects have come from the source.

pgsub keeps a record for each object that it has restored, or has found equal on both sides. When the source drops an
object, its record is what allows pgsub to drop it on the target too. An object that a user has made only on the target
has none, and stays.

This module also stores pairs of equal digests. A server may print a restored object's SQL otherwise than the source
does, and such a pair says that the two texts mean the same. schema/archive/reprinting.py finds them.
"""

import sys
from collections.abc import Collection, Iterable
from dataclasses import asdict, dataclass
from typing import Any

from pgsub.pg.sessions import State
from pgsub.pg.versions import MATERIALIZED
from pgsub.state import layout
from pgsub.state.step_queue import OBJECTS


@dataclass(frozen=True, slots=True)
class Record:
    """One row of pgsub.object. format_2.sql explains the fields."""

    key: str
    catalog: int = 0
    oid: int = 0
    digest: str = ""
    checks: tuple[str, ...] = ()
    accepted: bool = False
    unspelled: bool = False
    identity: str = ""
    anchor: str = ""


_FIELDS = "catalog, oid, digest, checks, accepted, unspelled, identity, anchor"


def read(state: State) -> dict[str, Record]:
    query = f"SELECT key, {_FIELDS} FROM pgsub.object WHERE subscription = $1"
    records = state.converted(_record, query)
    return {record.key: record for record in records}


def _record(row: Any) -> Record:
    key, digest, identity = map(sys.intern, (row.key, row.digest, row.identity))  # A comparison has these texts too.
    checks = tuple(row.checks)
    return Record(key, row.catalog, row.oid, digest, checks, row.accepted, row.unspelled, identity, row.anchor)


def store(state: State, records: Iterable[Record]) -> None:
    by_key = {record.key: record for record in records}
    state.run_in_parts(
        f"""INSERT INTO pgsub.object SELECT $1, key, {_FIELDS}
            FROM json_populate_recordset(NULL::pgsub.object, $2::json)
            ON CONFLICT (subscription, key) DO UPDATE
            SET ({_FIELDS}) = (SELECT {_FIELDS} FROM (SELECT excluded.*) e)""",
        (asdict(by_key[key]) for key in sorted(by_key)),  # in one order, so that two writers cannot deadlock
    )


def forget(state: State, keys: Collection[str]) -> None:
    if keys:
        state.run("DELETE FROM pgsub.object WHERE subscription = $1 AND key = ANY ($2)", list(keys))


def disown(state: State, oid: int) -> None:
    """Forget the record of the source's table with this OID, so that the target's table counts as the user's."""
    query = "DELETE FROM pgsub.object WHERE subscription = $1 AND (catalog, oid) = ('pg_class'::regclass, $2)"
    state.run(query, oid)


def any_to_read_back(state: State) -> bool:
    """Whether an object has been restored whose SQL has not been read back from the target yet."""
    return bool(state.value("SELECT true FROM pgsub.object WHERE subscription = $1 AND unspelled LIMIT 1"))


def has_record(state: State, oid: int) -> bool:
    """Whether the source's object with this OID has a record."""
    query = "SELECT true FROM pgsub.object WHERE subscription = $1 AND oid = $2 AND NOT accepted LIMIT 1"
    return bool(state.value(query, oid))


def anchor(catalog: int, oid: int) -> str:
    """An anchor is an object's catalog and OID on the target. Unlike its name, that outlasts a rename."""
    return f"{catalog}:{oid}"


def anchor_all(state: State) -> None:
    """Give each record that lacks one its anchor.

    Call this before a rename, which outdates the keys and identities of the object, its parts and its dependents.
    """
    if state.value("SELECT true FROM pgsub.object WHERE subscription = $1 AND anchor = '' AND identity <> ''"):
        state.run(
            f"""WITH present AS {MATERIALIZED} ({OBJECTS}) UPDATE pgsub.object o SET anchor = coalesce(found, 'none')
                FROM (SELECT key, classid || ':' || objid AS found FROM pgsub.object LEFT JOIN present USING (identity)
                      WHERE subscription = $1 AND anchor = '' AND identity <> '') each
                WHERE subscription = $1 AND o.key = each.key""",
        )


def recorded(state: State, identities: list[str], anchors: list[str], checks: list[str]) -> set[str]:
    """Return those of the identities, anchors and check names that belong to an object from the source."""
    query = """WITH known AS (SELECT * FROM pgsub.object WHERE subscription = $1 AND NOT accepted AND oid <> 0)
               SELECT identity FROM known WHERE identity = ANY ($2)
               UNION SELECT anchor FROM known WHERE anchor = ANY ($3)
               UNION SELECT one FROM known, unnest(checks) one WHERE one = ANY ($4)"""
    return set(state.column(query, identities, anchors, checks))


def equal_digests(state: State) -> set[frozenset[str]]:
    """The pairs of digests that stand for the same object: as the source prints it, and as its restore is printed."""
    if not layout.version(state.session):
        return set()
    pairs = state.rows("SELECT digest, spelled FROM pgsub.spelling WHERE subscription = $1")
    return set(map(frozenset, pairs))


def store_equal_digests(state: State, spelled: dict[str, str]) -> None:
    query = "INSERT INTO pgsub.spelling SELECT $1, * FROM unnest($2::text[], $3::text[]) ON CONFLICT DO NOTHING"
    state.run(query, list(spelled), list(spelled.values()))
