"""What `check` and `run` say of the tables that come without their rows, by --exclude-table-data."""

from collections.abc import Iterator

from pgsub.core.codes import Code
from pgsub.core.findings import Finding, blocker, some, warning
from pgsub.pg.sessions import Session
from pgsub.pg.versions import PARENT_CONSTRAINT
from pgsub.source.selection import Definition, match, search_path, with_partitions
from pgsub.subscription.planning.scope import Selection

_FOREIGN_KEYS = f"""
    SELECT tableoid::int8 AS catalog, oid, quote_ident(conname) AS name, conrelid, confrelid FROM pg_constraint
    WHERE contype = 'f' AND convalidated AND {PARENT_CONSTRAINT} = 0 AND confrelid = ANY ($1::oid[]) ORDER BY 3"""


def findings(source: Session, definition: Definition, selected: Selection) -> Iterator[Finding]:
    if not definition.exclude_table_data:
        return
    catalog = selected.catalog
    path = search_path(source)
    for pattern in definition.exclude_table_data:
        if selected.rowless.isdisjoint(with_partitions(match(pattern, catalog.values(), path), catalog)):
            yield warning(Code.NO_MATCH, f"--exclude-table-data {pattern} matches no selected table")
    if labels := sorted(catalog[relid].label for relid in selected.rowless if catalog[relid].kind == "r"):
        yield warning(Code.LEFT_OUT, f"these come without their rows, old or new, as asked: {some(labels)}")
    yield from _dangling_keys(source, selected)


def _dangling_keys(source: Session, selected: Selection) -> Iterator[Finding]:
    """A foreign key from rows that come to rows that do not would fail, and only once all has been copied."""
    catalog = selected.catalog
    lacking = selected.rowless.union(*(catalog[relid].ancestors for relid in selected.rowless))
    for key in source.rows(_FOREIGN_KEYS, list(lacking)):
        holders = {relid for relid in with_partitions({key.conrelid}, catalog) if catalog[relid].kind == "r"}
        if holders.isdisjoint(selected.with_rows) or (key.catalog, key.oid) in selected.skipped.addresses:
            continue
        label = catalog[key.conrelid].label
        message = f"the foreign key {key.name} of {label} refers to {catalog[key.confrelid].label}"
        skipping = f"leave the key out with --skip-object {label}.{key.name}"
        # Where partitions of both tables stay behind, the rest may refer only to each other.
        if key.confrelid not in selected.rowless and not holders.isdisjoint(selected.rowless):
            hint = f"It fails on the target if a row that comes refers to one that does not. If so, {skipping}"
            yield warning(Code.LEFT_OUT, f"{message}, of whose rows only a part comes", hint)
        else:
            hint = f"Exclude the data of {label} too, or {skipping}"
            yield blocker(Code.SCHEMA, f"{message}, whose rows --exclude-table-data leaves behind", hint)
