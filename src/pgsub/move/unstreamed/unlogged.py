"""Copies unlogged tables, which write no WAL and so are not streamed.

Nothing tells which of their rows have changed. So they are copied whole during the pause, while they are fenced.
"""

from contextlib import closing
from functools import partial

from pgsub.copy.chunks import Chunk
from pgsub.copy.pipe import CopyPipe, Job
from pgsub.core.codes import Code
from pgsub.core.findings import blocker
from pgsub.model.objects import SourceTable
from pgsub.pg.sessions import Endpoints, Session
from pgsub.state.store import Rel, Subscription
from pgsub.subscription.planning import checks
from pgsub.target.fit import check_columns, too_large
from pgsub.write.writer import Writer


class UnloggedTables:
    def __init__(
        self,
        endpoints: Endpoints,
        source: Session,
        writer: Writer,
        subscription: Subscription,
        tables: list[SourceTable],
    ) -> None:
        self._endpoints = endpoints
        self._source = source
        self._writer = writer
        described = subscription.as_own(source, tables).values()
        # A shared one may have other tenants' rows on the target, so it is merged, as by a resync.
        rels = [
            Rel(table, subscription.target_of(table), None, not table.is_shared, 0, replace=table.is_shared)
            for table in described
        ]
        targets = writer.describe(rels)
        self.pairs = [(rel, targets[rel.target]) for rel in rels if rel.target in targets]
        self.findings = [each for rel, table in self.pairs for each in check_columns(source, rel.source, table)]
        self.findings += [each for rel, table in self.pairs for each in too_large(source, rel.source, table)]
        self.findings += [checks.lacking_privileges(writer, table) for _, table in self.pairs if table.lacking]
        self.findings += [
            blocker(
                Code.UNLOGGED_ROWS, f"the target has no table for the unlogged {rel.label}, so its rows stay behind"
            )
            for rel in rels
            if rel.target not in targets
        ]

    def write(self) -> None:
        """Replace the target's rows, inside the writer's open transaction."""
        if not self.pairs:
            return
        writer = self._writer
        writer.empty(self.pairs, truncate=True)
        connect = partial(self._endpoints.source, "cutover", client_encoding=writer.encoding)
        with closing(CopyPipe(connect, writer, set(), patient=False)) as pipe, self._source.snapshot() as snapshot:
            for rel, table in self.pairs:
                pipe.copy(Job(snapshot, rel, table), Chunk(rel.label, rel.relid, 0))
