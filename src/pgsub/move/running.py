"""`run`: checks its options, prepares the target, and makes this process the runner's launcher.

The launcher forks, so this is only for a process of pgsub's own, with no threads. Any other starts one, through
runner/process.py.

Loading modules is most of a runner's start. What only some runs need is therefore imported where it is used.
"""

import threading
from collections.abc import Callable
from functools import partial
from typing import Literal

from pgsub.apply.policy import OnConflict, OnMissing, Policy
from pgsub.apply.read_ahead import DEFAULT_READERS
from pgsub.copy.throttle import Throttle
from pgsub.core import units
from pgsub.core.errors import Usage
from pgsub.core.lsn import Lsn
from pgsub.move.reverse import next_attempt
from pgsub.pg.sessions import Endpoints
from pgsub.runner.options import DEFAULT_JOBS, DEFAULT_SNAPSHOT_AGE, RunOptions, check_age, check_count
from pgsub.source.selection import Definition
from pgsub.subscription.status import Status


def run(
    endpoints: Endpoints,
    definition: Definition,
    *,
    jobs: int = DEFAULT_JOBS,
    loop: bool = True,
    on_conflict: str = "stop",
    on_missing: str = "stop",
    set_replica_identity: bool = False,
    endpos: str | None = None,
    failover: bool = False,
    metrics: str | None = None,
    read_ahead: int = DEFAULT_READERS,
    writers: int = 1,
    max_rate: str | float | None = None,
    max_snapshot_age: float = DEFAULT_SNAPSHOT_AGE,
    stop: threading.Event,
    on_ready: Callable[[], None],
    on_status: Callable[[Status], None] | None,
) -> None:
    """The library shows these defaults as its own."""
    from pgsub.runner.launcher import Launcher

    check_count("--jobs", jobs)
    check_count("--writers", writers)
    check_count("--read-ahead", read_ahead, least=0)
    check_age(max_snapshot_age)
    rate = None if max_rate is None else units.parse_rate(max_rate)
    options = RunOptions(
        definition,
        _parse_policy(on_conflict, on_missing),
        jobs,
        loop,
        set_replica_identity,
        _parse_endpos(endpos),
        failover,
        metrics,
        read_ahead,
        max_snapshot_age,
        rate,
        Throttle() if rate is None else Throttle(rate),
        writers,
    )
    if definition.all_databases:
        from pgsub.move.servers import providing

        first, options, whole_server = providing.provide(endpoints, options)
    else:
        first, whole_server = [endpoints], None
        next_attempt.activate_all(first)
    Launcher(first, options, on_status, on_ready, partial(_recover, endpoints, definition), whole_server).run(stop)


def _recover(endpoints: Endpoints, definition: Definition) -> None:
    from pgsub.move.databases import databases_of

    databases_of(endpoints, definition).recover()


def _parse_policy(on_conflict: str, on_missing: str) -> Policy:
    try:
        return Policy(OnConflict(on_conflict), OnMissing(on_missing))
    except ValueError as error:
        raise Usage(str(error)) from None


def _parse_endpos(endpos: str | None) -> Lsn | Literal["now"] | None:
    if endpos is None:
        return None
    return "now" if endpos.lower() == "now" else Lsn.parse(endpos)
