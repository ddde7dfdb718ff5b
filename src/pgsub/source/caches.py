"""Makes sessions that are idle in a transaction notice a new event trigger, or a revoked privilege.

A session reads the server's queue of catalog changes when it begins a transaction or takes a new lock. So one whose
transaction is open could run one more command on what it had cached, and get past the fence. No function makes it read
the queue. But the server signals each session that falls half a queue behind, and temporary tables fill the queue.
"""

import time
from collections.abc import Sequence

from pgsub.pg.sessions import Session
from pgsub.source import event_triggers

# The queue holds 4,096 messages, and a column that comes and goes takes four. It is filled in steps, since a session
# that falls a whole queue behind is no longer signalled.
_COLUMNS = ", ".join(f"c{number} int" for number in range(50))
_STEPS = 14


def refresh(source: Session, databases: Sequence[int]) -> None:
    """Fill the server's queue, if another session of these databases is in a transaction. This takes a superuser."""
    others = """SELECT true FROM pg_stat_activity WHERE datid = ANY ($1::oid[]) AND pid <> pg_backend_pid()
                AND backend_type = 'client backend' AND xact_start IS NOT NULL LIMIT 1"""
    if not source.value(others, list(databases)):
        return
    filling = f"""SET LOCAL session_replication_role = replica;  -- which hides this from a user's event triggers
                  CREATE TEMPORARY TABLE pgsub_filler ({_COLUMNS}) ON COMMIT DROP"""
    step = event_triggers.around(source, filling, replica=True)
    for _ in range(_STEPS):
        source.run(step)
        time.sleep(0.002)
