"""Says beforehand which tables cannot be queried without lending pgsub's rights to their owners' code."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from pgsub.copy.pipe import needs_query
from pgsub.core.findings import Finding
from pgsub.core.sync import TableState
from pgsub.pg.sessions import Session
from pgsub.state.store import Rel
from pgsub.target import planning, reads
from pgsub.target.catalog import describe


def findings(source: Session, target: Session, rels: Sequence[Rel]) -> Iterator[Finding]:
    """Yield a blocker for each such table whose copy needs a query, and a warning where only `verify` needs one."""
    tables = describe(target, [rel.target for rel in rels], replica=True)
    queried: set[int] = set()
    for rel in rels:
        table = tables.get(rel.target)
        generated = [each for each in (table.columns.values() if table else rel.source.columns) if each.generated]
        columns = set(rel.source.published) - {column.name for column in generated}
        if rel.state in (TableState.INIT, TableState.DATASYNC) and needs_query(rel.source, columns):
            queried.update(rel.source.leaves.values())
    for relid, refusal in _refusals(source, [relid for rel in rels for relid in rel.source.leaves.values()]):
        yield refusal if relid in queried else _only_for_verify(refusal)
    for _, refusal in _refusals(target, [relid for table in tables.values() for relid in table.members]):
        yield _only_for_verify(refusal)


def _refusals(session: Session, relids: list[int]) -> Iterator[tuple[int, Finding]]:
    if not planning.functions(session, relids):
        return
    for relid in session.column("SELECT oid FROM pg_class WHERE oid = ANY ($1::oid[]) AND relkind = 'r'", relids):
        if refusal := reads.access(session, relid).refusal:
            yield relid, refusal


def _only_for_verify(refusal: Finding) -> Finding:
    return replace(refusal, level="warning", message=f"verify will fail, since {refusal.message}")
