"""A PostgreSQL logical-replication subscriber that runs outside the server."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pgsub.api import *  # noqa: F403
else:

    def __getattr__(name: str) -> object:
        """The library is loaded on first use, which lets the command line choose how."""
        if not name[0].isupper() and name != "__all__":
            raise AttributeError(name)
        return getattr(import_module("pgsub.api"), name)
