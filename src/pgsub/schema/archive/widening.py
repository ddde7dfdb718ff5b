"""Makes the source's archive create its keys as bigint, for --widen-keys. No I/O.

No definition is edited. A table or a sequence is created as pg_dump has it, and altered in the same step, before it has
a row or a dependent. The server then parses every view, index and policy against the wide columns.
"""

from collections.abc import Iterator
from dataclasses import replace

from pgsub.model.statements import quoted
from pgsub.model.widths import BIGINT, Widths
from pgsub.schema.archive.toc import TABLES, Archive, TocEntry, cut


def widened(archive: Archive, widths: Widths) -> Archive:
    archive = Archive(_with_alterations(entry, widths) for entry in archive)
    for rule in [entry for entry in archive if entry.is_query_of_view]:
        archive = _without_placeholder(archive, rule)
    return archive


def _with_alterations(entry: TocEntry, widths: Widths) -> TocEntry:
    more: list[str] = []
    if entry.kind == "SEQUENCE" and widths.sequences.get(entry.address[1]) == BIGINT:
        more = [f"ALTER SEQUENCE {entry.label} AS bigint;"]
    elif entry.kind in TABLES:
        wide = [name for name, type_name in widths.columns.get(entry.table, {}).items() if type_name == BIGINT]
        own = [quoted(name) for name in wide if (entry.table, name) not in widths.inherited]
        more = list(_of_table(entry, own)) if own else []
    return replace(entry, create="\n".join([entry.create, *more])) if more else entry


def _of_table(table: TocEntry, columns: list[str]) -> Iterator[str]:
    clauses = ", ".join(f"ALTER COLUMN {column} TYPE bigint" for column in columns)
    creation, settings = cut(table.create + "\n", ";\n")
    partition_key = cut(creation, "\nPARTITION BY ")[1]
    if not any(column in partition_key for column in columns):
        yield f"ALTER TABLE {table.label} {clauses};"
        return
    # No column of a partition key can be altered. So a plain table like it is, and the table is made again like that.
    plain = quoted(table.schema, f"pgsub_widening_{table.table}")
    yield f"CREATE TABLE {plain} (LIKE {table.label} INCLUDING ALL);"
    yield f"ALTER TABLE {plain} {clauses};"
    yield f"DROP TABLE {table.label};"
    yield f"CREATE TABLE {table.label} (LIKE {plain} INCLUDING ALL) PARTITION BY {partition_key};"
    yield f"DROP TABLE {plain};{settings.rstrip()}"


def _without_placeholder(archive: Archive, rule: TocEntry) -> Archive:
    """Create a view with its query at once, after all that the query needs.

    A view that groups by a primary key needs that key. So pg_dump first creates a placeholder, and gives it the query
    later. The placeholder has the source's types, which the query could not change.
    """
    view = archive.view_of(rule)
    if not view:
        return archive
    moving = archive.with_dependents([view])
    moving_ids = {entry.id for entry in moving}
    needs = tuple(number for number in rule.needs if number != view.id)
    if not moving_ids.isdisjoint(needs):  # a true cycle, as with a function that returns the view's rows
        return archive
    whole = replace(view, create=rule.create, needs=(*view.needs, *needs))
    return Archive([*archive.without(moving_ids), whole, *(entry for entry in moving if entry is not view)])
