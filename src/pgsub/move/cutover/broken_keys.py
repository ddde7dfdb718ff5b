"""Names the foreign keys that replicated rows break, since those are written without checking them."""

from collections.abc import Iterator
from dataclasses import replace

from psycopg import sql

from pgsub.core.codes import Code
from pgsub.core.findings import Finding, warning
from pgsub.pg.sessions import Session
from pgsub.source import foreign_keys
from pgsub.source.foreign_keys import ForeignKey
from pgsub.state import overview, store
from pgsub.state.store import Subscription
from pgsub.target.catalog import describe


def before_the_fence(target: Session, subscription: Subscription) -> list[Finding]:
    """A tenant's rows that lack their parents stop its cutover. They do not hold up its way back."""
    if subscription.reverses or not subscription.definition.tenants:
        return []
    return [replace(each, level="blocker") for each in findings(target, subscription)]


def findings(target: Session, subscription: Subscription) -> Iterator[Finding]:
    """Checks the keys that cross a rollback's tables, and a tenant's rows, which may refer to those of another."""
    crossing = foreign_keys.crossing(target, overview.target_oids(target.state)) if subscription.reverses else []
    filters = _tenant_filters(target) if subscription.definition.tenants else {}
    place = "the old database" if subscription.reverses else "the target"
    for key in foreign_keys.read(target):
        if key in crossing:
            yield from _broken(target, key, key.is_set, place)
        elif own := sorted({filters[relid] for relid in key.from_relids if relid in filters}):
            yield from _broken(target, key, f"{key.is_set} AND ({' OR '.join(own)})", place)


def _tenant_filters(target: Session) -> dict[int, str]:
    """By the OID of the target's table."""
    filters = {
        rel.target: found for rel in store.read_rels(target.state).values() if (found := rel.source.tenant_filter)
    }
    tables = describe(target, filters, replica=True)
    return {relid: filters[name] for name, table in tables.items() for relid in table.members}


def _broken(target: Session, key: ForeignKey, condition: str, place: str) -> Iterator[Finding]:
    orphans = f"FROM {key.rows} c WHERE {condition} AND NOT EXISTS (SELECT FROM {key.parents} p WHERE {key.joins})"
    if target.value(sql.SQL(f"SELECT true {orphans} LIMIT 1")):
        yield warning(
            Code.CROSSING_KEY,
            f"rows of {key.label} break its foreign key {key.name}, and have no row in {key.referenced}",
            f"To list them on {place}: SELECT * {orphans};",
        )
