"""After a move of some tables, finds what those share with the tables that have stayed in the old database. No I/O.

A function, a type or a schema has been copied, and both databases have gone on using it. The reverse subscription may
carry back only what has changed in the new database, and only where that changes nothing for the tables that stayed.
Here the source is the new database, and the target the old one.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from pgsub.schema.archive.toc import Archive, TocEntry
from pgsub.state.objects import Record


@dataclass(frozen=True)
class Sharing:
    """Each field has keys of entries."""

    shared: Collection[str] = ()  # These are never dropped, and keep their owners and privileges.
    unchanged: Collection[str] = ()  # on the source, so any difference is the target's own, and stays
    contested: Collection[str] = ()  # changed on the source, and the target has changed them too, or relies on them


def find(
    source: Archive,
    target: Archive,
    wanted: Sequence[TocEntry],
    records: Mapping[str, Record],
    coming: Collection[str],
    equal_digests: Collection[frozenset[str]],
) -> Sharing:
    """`coming` has the keys of entries that are queued to be created. `equal_digests` come in pairs."""
    moved = {entry.key for entry in wanted} | {key for key, record in records.items() if not record.accepted}
    staying = {table.table for table in target.tables.values() if table.key not in moved}
    if not staying:
        return Sharing()
    of_staying = [entry for entry in target if entry.table in staying]
    of_moved = target.with_dependents(entry for entry in target if entry.table and entry.table not in staying)
    own = {entry.key for entry in (*of_moved, *source.with_dependents(entry for entry in wanted if entry.table))}
    shared = {entry.key for entry in (*target, *wanted) if not entry.table} - own
    relied_on = {entry.key for entry in target.with_prerequisites(of_staying)}
    unchanged = set()
    contested = set()
    for entry in (entry for entry in wanted if not entry.table and entry.key not in coming):
        record = records.get(entry.key)
        old = target.by_key.get(entry.key)
        if record and record.digest == entry.digest:
            unchanged |= {entry.key} if old or entry.key in shared else set()
        elif record and record.digest and old:
            is_as_recorded = old.digest == record.digest or frozenset((old.digest, record.digest)) in equal_digests
            contested |= {entry.key} if entry.key in relied_on or not is_as_recorded else set()
    return Sharing(shared, unchanged, contested)
