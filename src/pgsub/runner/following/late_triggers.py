"""Begins to read the event triggers' descriptions, where the triggers have come only after the subscription.

The descriptions travel in a publication of their own. The stream asks for it only once every transaction that is older
than that publication has ended and been applied.
"""

import logging
from dataclasses import replace

from pgsub.runner.context import Context
from pgsub.runner.following.follower import Follower
from pgsub.source import ddl_triggers, server
from pgsub.state import progress, store, subscriptions
from pgsub.subscription import drift

log = logging.getLogger(__name__)


class LateTriggers:
    def __init__(self, context: Context, follower: Follower) -> None:
        self._context = context
        self._follower = follower
        self._newer: int | None = None  # transactions from this one on began with the triggers in place

    def is_due(self) -> bool:
        """Whether the triggers exist and all transactions from before them have ended.

        The source cannot decode a transaction for a publication that was created after the transaction began.
        """
        context = self._context
        if context.subscription.has_ddl_triggers:
            return False
        source = context.source()
        if not ddl_triggers.are_enabled(source, context.name) or server.is_standby(source):  # a standby assigns no xid
            return False
        self._newer = self._newer or source.value("SELECT txid_current()")
        return not source.value("SELECT txid_snapshot_xmin(txid_current_snapshot()) < $1", self._newer)

    def begin(self) -> None:
        """Switch to the triggers. Call this when no schema change lies between the stream and the catalog.

        It does nothing while a table rewrite from before the triggers may be undiscovered.
        """
        context = self._context
        writer = self._context.writer
        name = self._context.name
        with context.endpoints.target("setup") as target:
            subscription = store.require(target.state)
            if subscription.cutover or not drift.compare(context.source(), target, subscription).horizon:
                return
        context.engine.store()
        with writer.atomic(durable=True):
            subscriptions.update(writer.state, following=True)
            progress.update(writer.state, trace=None)  # Its commit is too old to come again with the new publication.
        context.subscription = replace(context.subscription, has_ddl_triggers=True)
        self._follower.relid = ddl_triggers.table(context.source(), name)
        context.engine.set_follower(context.subscription, self._follower)
        log.info("schema changes are followed through event triggers from %s on", context.engine.position)
