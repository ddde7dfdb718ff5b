"""What `check-queries` is asked to do."""

import os
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from pgsub.core.codes import Code
from pgsub.core.errors import Usage

DEFAULT_TIMEOUT = 5.0
DEFAULT_BUDGET = 300.0


class NoStatements(Usage):
    """There is nothing to try."""


@dataclass(frozen=True)
class QueryOptions:
    logs: Sequence[str | os.PathLike[str]] = ()
    files: Sequence[str | os.PathLike[str]] = ()
    role: str | None = None
    timeout: float = DEFAULT_TIMEOUT
    budget: float = DEFAULT_BUDGET
    show_values: bool = False
    accepted: Collection[Code] = ()

    def __post_init__(self) -> None:
        if isinstance(self.logs, str | os.PathLike) or isinstance(self.files, str | os.PathLike):
            raise Usage("logs and files each take a list, not one path")
        if not (0 < self.timeout <= 86400 and self.budget > 0):
            raise Usage("--timeout and --budget must be more than zero seconds, and --timeout at most a day")
