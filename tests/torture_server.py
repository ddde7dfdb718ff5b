"""A server of three databases goes to and fro behind PgBouncer, with a seeded fault in each cutover and rollback.

Each database has a client of the pooler, and one that passes it by. A round fails if an acknowledged
write is missing where the databases are live, if they are not all live on one server, or if the pooler's clients see an
error or keep waiting although both servers have stayed up.
"""

import argparse
import itertools
import random
import signal
import tempfile
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

from lab import SETTINGS, Db, Lab, until
from torture import Violation
from traffic import SALE, Sales

from pgsub.sandbox.pooler import Pooler
from pgsub.sandbox.server import Server, find_programs

MAX_PAUSE = 5
PATIENCE = 30  # for a busy machine, and far less than for ever
POINTS = [
    "prepared",
    "fenced",
    "drained",
    "closed",
    "reversed",
    "finishing",
    "switched",
    "decided",
    "first_done",
    "done",
]
FAULTS = ["kill", "terminate", "suspend", "crash_old", "crash_new", "kill_runner"]
ALL = "--all-databases"


class Site:
    def __init__(self, lab, databases, pooler, pooled):
        self.lab, self.databases, self.pooler, self.pooled = lab, databases, pooler, pooled
        self.old, self.new = lab.source, lab.target

    def revive(self):
        self.lab.runners = [runner for runner in self.lab.runners if runner.poll() is None]
        if not self.lab.runners:
            self.lab.run(ALL, "--source", self.old.conninfo, "--target", self.new.conninfo)

    @property
    def verb(self):
        return "cutover" if self.old is self.lab.source else "rollback"

    def start(self):
        self.revive()
        return self.lab.spawn(self.verb, ALL, "--reverse", "--yes", "--max-pause", str(MAX_PAUSE), *self.pooler.options)

    def round(self, point, fault):
        lab, failpoint = self.lab, f"cutover_{point}"
        with ExitStack() as stack:
            direct = [stack.enter_context(Sales(db.on(self.old.server).conninfo)) for db in self.databases]
            for sales in self.pooled:
                sales.more(PATIENCE)
                sales.errors.clear()
            lab.arm(failpoint, "pause")
            process = self.start()
            until(lambda: (lab.folder / f"{failpoint}.hit").exists() or process.poll() is not None, failpoint)
            if process.poll() is not None:
                raise Violation(f"{self.verb} has failed with no fault")
            self.inflict(fault, process, lambda: lab.release(failpoint), point)
            process.wait(120)
            if not fault.startswith("crash") and point != "first_done":
                for sales in self.pooled:
                    sales.more(PATIENCE)
            self.finish()
        for db, pooled, own in zip(self.databases, self.pooled, direct, strict=True):
            pooled.more(PATIENCE)
            live = db.on(self.new.server)
            if lost := pooled.missing_in(live) | own.missing_in(live):
                raise Violation(f"{len(lost)} acknowledged writes are not in {db.name}")
            if pooled.errors and not fault.startswith("crash"):
                raise Violation(f"a client of the pooler has seen: {pooled.errors[0]}")
        self.old, self.new = self.new, self.old
        lab.stop(signal.SIGKILL)
        return sum(len(own.acknowledged) for own in direct)

    def inflict(self, fault, process, go_on, point):
        if fault.startswith("crash"):
            server = (self.old if fault == "crash_old" else self.new).server
            server.stop("immediate")
            go_on()
            server.start()
            return
        if fault == "kill_runner":
            self.lab.stop(signal.SIGKILL)
            self.revive()
        else:
            process.send_signal({"kill": signal.SIGKILL, "terminate": signal.SIGTERM}.get(fault, signal.SIGSTOP))
        go_on()
        if fault == "suspend":
            if point == "first_done":
                until(lambda: process.poll() is not None, "the watchdog", PATIENCE)
                return
            self.pooled[0].more(PATIENCE)
            if process.poll() is None:
                process.send_signal(signal.SIGCONT)

    def finish(self):
        """With no fault, the same command must get there."""
        for _ in range(3):
            if self.start().wait(120) == 0:
                return
        raise Violation(f"{self.verb} does not finish")


def run(source, target, folder, rounds, seed):
    """Returns a line about what happened. Raises Violation."""
    pairs = list(itertools.product(POINTS, FAULTS))
    plan = itertools.cycle(random.Random(seed).sample(pairs, len(pairs)))
    databases = [Db(source, name) for name in ("shop", "crm")]
    lab = Lab(databases[0], Db(target, "shop"), folder)
    databases.append(databases[0].on(source, "postgres"))
    for db in databases:
        db.sql(SALE)
    tally = Counter()
    writes = 0
    with ExitStack() as stack:
        stack.callback(lab.stop, signal.SIGKILL)
        pooler = stack.enter_context(Pooler(source, target, {db.name: db.name for db in databases}))
        pooled = [stack.enter_context(Sales(pooler.conninfo(db.name))) for db in databases]
        site = Site(lab, databases, pooler, pooled)
        site.revive()
        lab.cli("wait", ALL)
        for number, (point, fault) in enumerate(itertools.islice(plan, rounds), 1):
            print(f"{number}: {site.verb}, {fault} at {point}", flush=True)
            tally[site.verb] += 1
            writes += site.round(point, fault)
    if "Traceback" in lab.log or "internal error" in lab.log:
        raise Violation("the log has a traceback or an internal error")
    writes += sum(len(sales.acknowledged) for sales in pooled)
    return f"{rounds} rounds {dict(tally)} behind a pooler, {writes} acknowledged writes: none lost"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=len(POINTS) * len(FAULTS))
    parser.add_argument("--seed", type=int, default=1)
    args = parser.parse_args()
    folder = Path(tempfile.mkdtemp(prefix="pgsub-torture-"))
    print(f"pgsub logs to {folder / 'log'}", flush=True)
    with Server(find_programs(18), SETTINGS) as source, Server(find_programs(18), SETTINGS) as target:
        print(run(source, target, folder, args.rounds, args.seed))


if __name__ == "__main__":
    main()
