"""Finds what would keep the application from working after `done`, though every row and object has arrived.

`check`, `migrate`, a rehearsal and a cutover all ask `of_server` and `of_database`, so none passes what another
refuses. Where the application would fail, get other answers or have other access, the finding is a blocker. Most of
those can be accepted by their code. A warning is for what is merely slower or inconvenient.
"""

from pgsub.move.readiness.database import of_database
from pgsub.move.readiness.server import Move, of_roles, of_server

__all__ = ["Move", "of_database", "of_roles", "of_server"]
