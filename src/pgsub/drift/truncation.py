"""Notices a TRUNCATE on a source of version 10, whose stream leaves it out.

It shows as a new file. So do VACUUM FULL and CLUSTER, but they keep each row's xid, and need no new copy. A runner
copies a truncated table again, and until then `status` is unhealthy and `wait` and `cutover` wait. A
publication that sends no deletes is taken to send no TRUNCATE either.
"""

from collections.abc import Iterable

from pgsub.db import Session
from pgsub.source import heaps, publication
from pgsub.state import xids
from pgsub.state.store import Rel, Subscription
from pgsub.sync import State

REASON = "it has been truncated or rewritten, which version 10 does not stream"


def truncated(source: Session, target: Session, subscription: Subscription, rels: Iterable[Rel]) -> list[Rel]:
    if source.major > 10 or "truncate" not in publication.operations(source, subscription.publications):
        return []
    copied = {rel.relid: rel for rel in rels if rel.state not in (State.INIT, State.DATASYNC)}
    horizon = xids.horizon(target, subscription.name)
    query = "SELECT oid, relfilenode, oid::regclass::text AS label FROM pg_class WHERE oid = ANY ($1::oid[])"
    return [
        rel
        for relid, filenode, label in source.rows(query, list(copied))
        if filenode != (rel := copied[relid]).source.filenode
        and not heaps.has_row_from_before(source, label, max(horizon, rel.source.horizon or 0))
    ]
