"""A PostgreSQL logical-replication subscriber that runs outside the server."""

from pgsub.api import Subscriber
from pgsub.control.conflicts import Decision
from pgsub.control.dropping import Dropped
from pgsub.control.status import Problem, Runner, SlotStatus, Status, TableStatus
from pgsub.control.tables import TableChanges
from pgsub.errors import Blocked, Error, Transient, Usage

__all__ = [
    "Blocked",
    "Decision",
    "Dropped",
    "Error",
    "Problem",
    "Runner",
    "SlotStatus",
    "Status",
    "Subscriber",
    "TableChanges",
    "TableStatus",
    "Transient",
    "Usage",
]
