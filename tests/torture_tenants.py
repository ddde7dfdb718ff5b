"""A tenant moves and comes back, with a fault in each switch, while other tenants write on both sides.

A round fails if another tenant sees an error or loses a row, if a write that the moving tenant has seen acknowledged
is missing where it belongs, if both sides take its writes, or if neither does again with no command.
"""

import argparse
import itertools
import random
import signal
import tempfile
from contextlib import ExitStack
from pathlib import Path

import psycopg
from forks import ForkServer
from lab import SETTINGS, Db, Lab, kill_with_watchdog, until
from torture import Violation
from torture_shop import Client

from pgsub.sandbox.server import Server, find_programs

MAX_PAUSE = 5
SLACK = 20  # for a busy machine
MOVING, ON_SOURCE, ON_TARGET = 1, 2, 3
SCHEMA = """CREATE TABLE plan (id int PRIMARY KEY); INSERT INTO plan VALUES (1);
CREATE TABLE sale (mark int PRIMARY KEY, org int, plan int DEFAULT 1 REFERENCES plan, n int DEFAULT 0)"""
FAULTS = ["kill", "kill_with_watchdog", "suspend", "terminate", "kill_runner"]
POINTS = ["prepared", "fenced", "drained", "closed", "finishing", "decided", "done"]


def writes_of(org):
    insert = f"INSERT INTO sale (mark, org) VALUES ({{0}}, {org})"
    return [insert, f"UPDATE sale SET n = n + 1 WHERE org = {org} AND mark > {{0}} - 20; {insert}"]


def takes_writes(db):
    try:
        db.sql(f"INSERT INTO sale VALUES (0, {MOVING}); DELETE FROM sale WHERE mark = 0")
    except psycopg.errors.ReadOnlySqlTransaction:
        return False
    return True


class Round:
    def __init__(self, stack, lab, chance):
        self.stack, self.lab, self.chance = stack, lab, chance
        self.numbers = itertools.count(1)
        self.faults = []
        self.moving = []
        lab.both(SCHEMA)
        self.others = {
            org: (db, self.client(db, org)) for db, org in ((lab.source, ON_SOURCE), (lab.target, ON_TARGET))
        }

    def client(self, db, org):
        client = Client(db.conninfo, writes_of(org), self.numbers).start(minds_the_fence=org != MOVING)
        self.stack.callback(client.stop)
        return client

    def play(self):
        lab = self.lab
        self.moving.append(self.client(lab.source, MOVING))
        lab.start("--tenant", f"org={MOVING}")
        self.switch(lab.source, lab.target, "cutover", "--reverse")
        lab.stop(signal.SIGKILL)
        self.switch(lab.target, lab.source, "rollback")
        for org, (db, client) in self.others.items():
            client.more()
            client.stop()
            if client.errors:
                raise Violation(f"another tenant has seen: {client.errors[0]!r}")
            self.require_marks(db, org, [client])
            if db.rows("SELECT FROM sale WHERE org NOT IN (%s, %s)", org, MOVING):
                raise Violation("another tenant's rows have moved")

    def switch(self, left, entered, *words):
        lab = self.lab
        command = [*words, "--yes", "--max-pause", str(MAX_PAUSE)]
        fault, point = self.chance.choice(FAULTS), f"cutover_{self.chance.choice(POINTS)}"
        self.faults.append(f"{fault} at {point}")
        lab.arm(point, "pause")
        process = lab.spawn(*command)
        self.stack.callback(process.kill)
        lab.hit(point)
        for _, client in self.others.values():
            client.more()
        if fault == "kill_with_watchdog":
            kill_with_watchdog(process)
        elif fault == "kill_runner":
            lab.stop(signal.SIGKILL)
        else:
            process.send_signal({"terminate": signal.SIGTERM, "suspend": signal.SIGSTOP}.get(fault, signal.SIGKILL))
        lab.release(point)
        has_survivor = fault != "kill_with_watchdog" or lab.runners or point != "cutover_decided"
        if has_survivor and point != "cutover_prepared":
            until(lambda: takes_writes(left) or takes_writes(entered), "the tenant's writes", MAX_PAUSE + SLACK)
        process.send_signal(signal.SIGCONT)
        process.wait(120)
        if not any(lab.spawn(*command).wait(120) == 0 for _ in range(3)):
            raise Violation(f"{words[0]} does not finish")
        if takes_writes(left) or not takes_writes(entered):
            raise Violation("after done, the wrong database takes the tenant's writes")
        self.moving[-1].stop()
        self.require_marks(entered, MOVING, self.moving)
        self.moving.append(self.client(entered, MOVING))
        self.moving[-1].more()

    def require_marks(self, db, org, clients):
        acknowledged = {each.number for client in clients for each in client.log}
        if differing := acknowledged ^ set(db.column("SELECT mark FROM sale WHERE org = %s", org)):
            raise Violation(f"tenant {org} lacks these in {db.name}, or has never written them: {sorted(differing)}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=50)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--source", type=int, default=18, help="major version")
    args = parser.parse_args()
    folder = Path(tempfile.mkdtemp(prefix="pgsub-torture-"))
    print(f"pgsub logs to {folder}/ROUND/log", flush=True)
    settings = {name: value for name, value in SETTINGS.items() if name != "logical_decoding_work_mem"}
    with (
        Server(find_programs(args.source), settings) as source,
        Server(find_programs(18), settings) as target,
        ForkServer() as forks,
    ):
        for number in range(1, args.rounds + 1):
            (own := folder / str(number)).mkdir()
            lab = Lab(Db(source, f"old{number}"), Db(target, f"new{number}"), own, forks)
            with ExitStack() as stack:
                stack.callback(lab.close)
                current = Round(stack, lab, random.Random(f"{args.seed} {number}"))
                try:
                    current.play()
                finally:
                    print(f"{number}: {', then '.join(current.faults)}", flush=True)
            if "Traceback" in lab.log or "internal error" in lab.log:
                raise Violation("the log has a traceback or an internal error")
    print(f"{args.rounds} rounds, none failed")


if __name__ == "__main__":
    main()
