"""What a copy needs from the worker that runs it, and what it tells that worker."""

from dataclasses import dataclass
from typing import Protocol

from pgsub.core.errors import Error
from pgsub.state.store import Rel


@dataclass
class CopyProgress:
    """How far one table's copy has come."""

    rows: int = 0
    bytes: int = 0
    done: float = 0.0  # This share of the table is in finished chunks.
    kept: float = 0.0  # This share was copied by an earlier attempt.


class Supervisor(Protocol):
    """The worker, as its copy sees it."""

    jobs: int  # This many chunks may be copied at once. It changes as other workers come and go.
    doing: str  # for `status`

    def copying(self, rel: Rel) -> CopyProgress: ...

    def build_indexes(self, rel: Rel) -> None: ...

    def blocked(self) -> None:
        """A lock on the source has not come in time, and is asked for again."""

    def close_access(self, relids: list[int]) -> None: ...

    def failed(self, rel: Rel, error: Error) -> None:
        """One table has failed. The others go on, unless this raises."""
