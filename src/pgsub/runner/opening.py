"""Opens the tables that schema/gate.py has closed. Where schema changes are followed, the reconciler does that."""

from pgsub.core.lsn import Lsn
from pgsub.runner.context import Context
from pgsub.source import server
from pgsub.source.access import Access


class Opening:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._wanted: dict[int, Access] = {}
        self.goal = Lsn(0)  # the source's LSN when `_wanted` was read

    def run(self) -> bool:
        """Returns False while a table waits for the stream."""
        context = self._context
        if context.engine.position < self.goal:
            return False
        earlier, self._wanted = self._wanted, context.gate.openable()
        for relid, wanted in list(self._wanted.items()):
            if wanted == earlier.get(relid):  # Nothing has changed between the stream and the catalog.
                context.gate.open(relid, self._wanted.pop(relid))
        if self._wanted:
            self.goal = server.now(context.source())
        return not self._wanted
