"""Builds the indexes and constraints that a table was created without, once its rows are there."""

from collections.abc import Callable
from contextlib import ExitStack

from psycopg import sql

from pgsub.copy.parallel import in_parallel
from pgsub.failpoints import Failpoint
from pgsub.target import store, todos
from pgsub.target.store import Rel
from pgsub.target.todos import Todo
from pgsub.target.writer import Writer

LARGE_BYTES = 16 << 20

# A sort is given up to the table's size. All builds together stay within a quarter of what the server takes its cache
# to be, unless its own setting is higher.
_MEMORY = """
    SELECT pg_catalog.set_config('maintenance_work_mem', greatest(
        pg_catalog.pg_size_bytes(pg_catalog.current_setting('maintenance_work_mem')),
        least($1::int8, 1 << 30, pg_catalog.pg_size_bytes(pg_catalog.current_setting('effective_cache_size')) / 4 / $2)
    ) / 1024 || 'kB', true)"""


def build(
    writer: Writer, name: str, rel: Rel, pending: list[Todo], another: Callable[[], Writer], jobs: Callable[[], int]
) -> None:
    large = rel.size > LARGE_BYTES

    def perform(session: Writer, todo: Todo) -> None:
        with session.atomic():
            if large:
                session.run(_MEMORY, rel.size, jobs())
            todos.perform(session, name, todo)
        Failpoint.INDEX_BUILT.reach()

    # A bare CREATE INDEX shares its lock with others of its kind. Everything else needs the table to itself.
    shared = [todo for todo in pending if large and todo.statement.startswith("CREATE") and ";\n" not in todo.statement]
    with ExitStack() as opened:
        in_parallel(perform, shared, writer, lambda: opened.enter_context(another()), jobs)
    for todo in pending:
        if todo not in shared:
            perform(writer, todo)
    if pending:
        store.delete_for(writer, name, [rel.relid], "error")
    writer.run(sql.SQL("ANALYZE {}").format(sql.Identifier(*rel.target)))
