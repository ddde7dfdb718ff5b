"""Builds the indexes and constraints that a table was created without, once its rows are there.

Each is a queued step with a transaction of its own, so a crash loses only the builds that were under way.
"""

import logging
from collections.abc import Callable, Sequence
from contextlib import ExitStack

from psycopg import sql

from pgsub.copy.parallel import on_connections
from pgsub.core.errors import Error, Transient
from pgsub.core.failpoints import Failpoint
from pgsub.state import step_queue, store
from pgsub.state.step_queue import QueuedStep
from pgsub.state.store import Rel
from pgsub.target import settings
from pgsub.write.writer import Writer

log = logging.getLogger(__name__)

DEFAULT_BUILDS = 4  # Memory is divided by at least this, since other tables' workers may be building too.

# A sort gets as much memory as the table is large, up to 1 GB. All builds together stay within a quarter of
# effective_cache_size, unless maintenance_work_mem is higher already. Their parallel workers count as jobs.
_RESOURCES = """
    SELECT pg_catalog.set_config('maintenance_work_mem', greatest(
               pg_catalog.pg_size_bytes(pg_catalog.current_setting('maintenance_work_mem')),
               least($1::int8, 1 << 30,
                     pg_catalog.pg_size_bytes(pg_catalog.current_setting('effective_cache_size')) / 4 / $2)
           ) / 1024 || 'kB', true),
           pg_catalog.set_config(name, least(pg_catalog.current_setting(name)::int, $3)::text, true)
    FROM (VALUES ('max_parallel_maintenance_workers')) setting (name)"""


def build(
    writer: Writer,
    rel: Rel,
    pending: list[QueuedStep],
    another: Callable[[], Writer],
    jobs: Callable[[], int],
) -> None:
    large = rel.size > step_queue.LARGE_BYTES
    concurrent = [queued for queued in pending if large and _is_bare_create(queued)]

    def run(session: Writer, queued: QueuedStep) -> None:
        with session.atomic():
            if large:
                at_once = min(jobs(), len(concurrent)) if queued in concurrent else 1
                session.run(_RESOURCES, rel.size, max(DEFAULT_BUILDS, at_once), jobs() // at_once - 1)
            step_queue.run(session.state, queued)
        Failpoint.INDEX_BUILT.reach()

    with ExitStack() as opened:
        on_connections(run, concurrent, writer, lambda: opened.enter_context(another()), jobs)
    for queued in pending:
        if queued not in concurrent:
            run(writer, queued)
    if pending:
        store.delete_for(writer.state, [rel.relid], "error")
    _analyze(writer, rel)


def build_together(writer: Writer, rels: Sequence[Rel], pending: list[QueuedStep]) -> bool:
    """The same for small tables, in one transaction. Returns False after any error, and has then done nothing."""
    try:
        with writer.atomic():
            step_queue.run_all(writer.state, pending)
            store.delete_for(writer.state, [relid for queued in pending for relid in queued.needs], "error")
            _run_analyze(writer, rels)
    except Error:
        if writer.lost:
            raise
        return False
    Failpoint.INDEX_BUILT.reach()
    return True


def _run_analyze(writer: Writer, rels: Sequence[Rel]) -> None:
    tables = [sql.Identifier(*target) for target in dict.fromkeys(rel.target for rel in rels)]
    with settings.of_the_source(writer, settings.FOR_FUNCTIONS):  # An index may call functions.
        writer.run(sql.SQL("; ").join(sql.SQL("ANALYZE {}").format(table) for table in tables))


def _is_bare_create(queued: QueuedStep) -> bool:
    """A bare CREATE INDEX shares its lock with others of its kind. Everything else needs the table to itself."""
    return queued.statement.startswith("CREATE") and ";\n" not in queued.statement


def _analyze(writer: Writer, rel: Rel) -> None:
    """Analyze the table, and only warn if that fails.

    An expression of extended statistics may fail on a row that the source has accepted, which is no reason to stop.
    """
    try:
        with writer.atomic():
            _run_analyze(writer, [rel])
    except Error as error:
        if isinstance(error, Transient):
            raise
        log.warning("the planner has no statistics of %s: %s", rel.label, error.message)
