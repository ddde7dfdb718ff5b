"""The options of one `pgsub run`. All but `definition`, which the subscription stores, may differ in the next run."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from pgsub.apply.policy import Policy
from pgsub.apply.read_ahead import DEFAULT_READERS
from pgsub.copy.throttle import Throttle
from pgsub.core.errors import Usage
from pgsub.core.lsn import Lsn
from pgsub.pg.sessions import Endpoints
from pgsub.source.selection import Definition

DEFAULT_JOBS = 4
MIGRATE_WRITERS = 4  # `run` has one unless it is asked for more, since its target may have readers.
DEFAULT_SNAPSHOT_AGE = 900.0
_MOST_CONNECTIONS = 64


def check_count(flag: str, count: int, least: int = 1) -> None:
    if not least <= count <= _MOST_CONNECTIONS:
        raise Usage(f"{flag} must be from {least} to {_MOST_CONNECTIONS}")


def check_age(seconds: float) -> None:
    if not 1 <= seconds <= 1e8:
        raise Usage("--max-snapshot-age must be from 1 to 100,000,000 seconds")


@dataclass(frozen=True)
class RunOptions:
    definition: Definition = field(default_factory=Definition)
    policy: Policy = field(default_factory=Policy)
    jobs: int = DEFAULT_JOBS
    loop: bool = True
    set_identity: bool = False
    endpos: Lsn | Literal["now"] | None = None
    failover: bool = False
    metrics: str | None = None  # HOST:PORT
    read_ahead: int = DEFAULT_READERS
    max_snapshot_age: float = DEFAULT_SNAPSHOT_AGE
    max_rate: float | None = None  # None leaves the stored one
    throttle: Throttle = field(default_factory=Throttle)  # which all workers share
    writers: int = 1
    reports: bool = False  # whether the launcher is to be sent the status, to show it
    until_now: bool = False  # whether `endpos` was given as now


@dataclass(frozen=True)
class WholeServer:
    """What a runner of --all-databases needs besides its first databases."""

    endpoints: Endpoints
    # Given the subscribed databases, this returns the new ones, which the target then has. It runs in a worker.
    scout: Callable[[list[str]], list[str]]
