"""Names the foreign keys that replicated rows break, since those are written without checking them."""

from collections.abc import Iterable, Iterator, Mapping

from psycopg import sql

from pgsub.core.codes import Code
from pgsub.core.findings import Finding, blocker, warning
from pgsub.model.objects import SourceTable
from pgsub.pg.sessions import Endpoints, Session
from pgsub.source import foreign_keys
from pgsub.source.foreign_keys import ForeignKey
from pgsub.source.guard import yielding_to_ddl
from pgsub.state import overview, store
from pgsub.state.store import Rel, Subscription
from pgsub.target import reads
from pgsub.target.catalog import describe


def between_tenants(endpoints: Endpoints, rels: Iterable[Rel], *, with_way_back: bool) -> list[Finding]:
    """Before the fence, find the references between a tenant's rows and those that stay.

    Those into the tenant matter only for a way back, which may delete the rows that they refer to.
    """
    filtered = {relid: rel.source for rel in rels if rel.source.tenant for relid in rel.source.leaves.values()}
    if not filtered:
        return []
    guard = yielding_to_ddl(lambda: endpoints.source("guard"), endpoints.application("keys"))
    with endpoints.source("keys") as source, guard:
        return list(_references(source, filtered, with_way_back))


def _references(source: Session, filtered: Mapping[int, SourceTable], with_way_back: bool) -> Iterator[Finding]:
    for key in foreign_keys.read(source):
        ends = [[filtered[relid] for relid in filtered.keys() & relids] for relids in (key.from_relids, key.to_relids)]
        is_within_tenants = all(table.tenant.keys() <= set(key.alike) for end in ends for table in end)
        if not all(ends) or is_within_tenants or not _may_join(source, key):
            continue
        for outward in (True, False) if with_way_back else (True,):
            references = key.across(filtered, outward=outward)
            if source.value(sql.SQL(f"SELECT true {references} LIMIT 1")):
                whose = "the tenant refer to rows that stay" if outward else "others refer to the tenant's"
                yield blocker(
                    Code.CROSSING_KEY,
                    f"rows of {whose}, by the foreign key {key.name} of {key.label}",
                    f"To list them on the source: SELECT c.* {references};",
                )


def _may_join(source: Session, key: ForeignKey) -> bool:
    """A join cannot run as two owners. A key of tables that need that is checked after `done`."""
    return all(reads.access(source, relid) == reads.DIRECT for relid in (*key.from_relids, *key.to_relids))


def findings(target: Session, subscription: Subscription) -> Iterator[Finding]:
    """Checks the keys that cross a rollback's tables, and a tenant's rows, which may refer to those of another."""
    crossing = foreign_keys.crossing(target, overview.target_oids(target.state)) if subscription.reverses else []
    filters = _tenant_filters(target) if subscription.definition.tenants else {}
    place = "the old database" if subscription.reverses else "the target"
    for key in foreign_keys.read(target):
        if key in crossing or (subscription.reverses and filters.keys() & key.to_relids):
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
