"""Deals one runner's --jobs out among its databases. No I/O.

A database keeps the jobs that its workers use until it asks for fewer, so all of them together never exceed the limit.
"""

from collections.abc import Mapping

from pgsub.runner.channel import Allowance, Demand


def deal(jobs: int, demands: Mapping[str, Demand], before: Mapping[str, Allowance]) -> dict[str, Allowance]:
    workers = {name: min(before.get(name, Allowance()).workers, demand.workers) for name, demand in demands.items()}
    while sum(workers.values()) < jobs and (wanting := [n for n in workers if workers[n] < demands[n].workers]):
        workers[min(wanting, key=workers.__getitem__)] += 1
    # Jobs that no table is waiting for go to the chunks and indexes of large tables.
    spare = jobs - sum(workers.values())
    large = [name for name, demand in demands.items() if demand.has_large]
    shares = {name: len(range(place, spare, len(large))) for place, name in enumerate(large)}
    return {name: Allowance(workers[name], shares.get(name, 0)) for name in demands}
