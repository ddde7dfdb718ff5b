"""Bank transfers under seeded faults, from the first second of the copy.

Money only moves, and the keyless ledger records every move, so a transaction that is lost, split or applied twice
shows. The seed fixes the faults and their pauses; what each one hits depends on timing.
"""

import argparse
import os
import random
import signal
import tempfile
import threading
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psycopg
from lab import Db, Lab, until

import pgsub
from pgsub.sandbox import processes
from pgsub.sandbox.proxy import Proxy
from pgsub.sandbox.server import Server, find_programs

SETTINGS = {"logical_decoding_work_mem": "64kB", "autovacuum": "on", "bgwriter_delay": "200ms", "max_wal_size": "96MB"}
ACCOUNTS = 20000
# The padding makes `accounts` large enough for chunks.
BANK = f"""
CREATE TABLE accounts (id int PRIMARY KEY, number int UNIQUE, balance bigint, pad text) WITH (fillfactor = 10);
INSERT INTO accounts SELECT g, g, 0, repeat('x', 300) FROM generate_series(1, {ACCOUNTS}) g;
CREATE TABLE vault (id int PRIMARY KEY, balance bigint); INSERT INTO vault SELECT generate_series(0, 9), 0;
CREATE TABLE ledger (amount int); ALTER TABLE ledger REPLICA IDENTITY FULL;
CREATE FUNCTION transfer(who int, amount int) RETURNS void LANGUAGE sql AS $$
    UPDATE accounts SET balance = balance + amount, id = CASE WHEN amount % 10 = 0 THEN -id ELSE id END WHERE number = who;
    UPDATE vault SET balance = balance - amount WHERE id = who % 10;
    INSERT INTO ledger VALUES (amount) $$;
CREATE PROCEDURE pay_interest(first int) LANGUAGE sql AS $$
    UPDATE accounts SET balance = balance + 1 WHERE number BETWEEN first AND first + 1199;
    UPDATE vault SET balance = balance - 1200 WHERE id = 0;
    INSERT INTO ledger VALUES (1200) $$;
CREATE PROCEDURE consolidate() LANGUAGE sql AS $$
    WITH gone AS (DELETE FROM ledger WHERE ctid IN (SELECT ctid FROM ledger LIMIT 900) RETURNING amount)
    INSERT INTO ledger SELECT coalesce(sum(amount), 0) FROM gone $$"""
# Between the commits of several writers, pgsub.share has rows.
BALANCE = """
SELECT (SELECT bool_and(state = 'r') AND NOT EXISTS (TABLE pgsub.share) FROM pgsub.subscription_rel), (SELECT count(*) FROM accounts),
       (SELECT sum(balance) FROM accounts), (SELECT -sum(balance) FROM vault), (SELECT coalesce(sum(amount), 0) FROM ledger)"""


class Violation(AssertionError):
    pass


class Torture:
    def __init__(self, lab, seed, proxies, patience):
        self.lab, self.random, self.proxies, self.patience = lab, random.Random(seed), proxies, patience
        self.over = threading.Event()
        self.transfers = self.balanced_reads = self.interrupted_batches = 0
        self.violations = []
        self.writers = "1"  # of the last runner
        self.addresses = [
            f"{db.conninfo} port={proxy.port}" for db, proxy in zip((lab.source, lab.target), proxies, strict=True)
        ]

    def keep(self, db, work):
        """Across the server's crashes."""
        while not self.over.is_set():
            with suppress(psycopg.Error, psycopg.Rollback), db.connect() as conn:
                while not self.over.is_set():
                    work(conn)
            time.sleep(0.05)

    def transfer(self, conn):
        draw = random.random()
        with conn.transaction():
            conn.execute("SELECT transfer(%s, %s)", [random.randint(1, ACCOUNTS), random.randint(1, 99)])
            if draw < 0.01:  # large enough to be streamed, and partly or wholly undone
                with conn.transaction():
                    conn.execute("INSERT INTO ledger SELECT 1 FROM generate_series(1, 1000)")
                    raise psycopg.Rollback
                conn.execute("CALL consolidate()")
                if draw < 0.003:
                    raise psycopg.Rollback
        self.transfers += 1
        time.sleep(0.03)

    def audit(self, conn):
        ready, accounts, *sums = conn.execute(BALANCE).fetchone()
        if ready and (accounts != ACCOUNTS or len(set(sums)) > 1):
            self.violations.append(f"a reader saw {accounts} accounts and the sums {sums}")
        self.balanced_reads += bool(ready)
        time.sleep(0.3)

    def run_pgsub(self):
        writers = self.writers = self.random.choice("1234")
        return self.lab.run("--source", self.addresses[0], "--target", self.addresses[1], "--writers", writers)

    def revive(self):
        for runner in self.lab.runners[:]:
            if runner.poll() is not None:
                self.lab.runners.remove(runner)
                if runner.returncode not in (0, 1, -signal.SIGKILL, -signal.SIGTERM):
                    raise Violation(f"a runner exited with {runner.returncode}")
        if not self.lab.runners:
            self.run_pgsub()

    def request(self, call):
        with suppress(pgsub.Transient, pgsub.Blocked):  # before the subscription exists, say
            call()

    def until(self, condition):
        until(condition, seconds=self.patience)

    # The faults.

    def kill_worker(self):
        workers = [pid for runner in self.lab.runners for pid in processes.workers(runner.pid)]
        with suppress(ProcessLookupError, IndexError):
            os.kill(self.random.choice(workers), signal.SIGKILL)

    def kill_everything(self):
        self.lab.stop(signal.SIGKILL)

    def kill_launcher(self):
        self.lab.runners[0].kill()
        self.lab.runners[0].wait()

    def end_backend(self):
        query = "SELECT pid FROM pg_stat_activity WHERE application_name LIKE 'pgsub %' ORDER BY pid"
        db = self.random.choice([self.lab.source, self.lab.target])
        if pids := db.column(query):
            db.value("SELECT pg_terminate_backend(%s)", self.random.choice(pids))

    def crash_source(self):
        self.lab.source.server.stop("immediate")
        self.lab.source.server.start()

    def crash_target(self):
        self.lab.target.server.stop("immediate")
        self.lab.target.server.start()

    def cut(self):
        self.random.choice(self.proxies).cut()

    def stall(self):
        proxy = self.random.choice(self.proxies)
        proxy.stalled = True
        time.sleep(self.random.uniform(0.1, 1))
        if self.random.random() < 0.5:
            proxy.cut()
        proxy.stalled = False

    def fall_behind(self):
        """By enough WAL for the next runner to read it in slices."""
        self.kill_everything()
        for _ in range(4):
            time.sleep(0.05)
            self.lab.source.sql("SELECT pg_switch_wal()")

    def large_batch(self):
        with suppress(psycopg.Error):
            self.lab.source.sql(f"CALL pay_interest({self.random.randint(1, ACCOUNTS - 1200)})")

    def fail_between_shares(self):
        lab = self.lab
        fault = self.random.choice([self.kill_everything, self.crash_target, self.end_backend, self.cut, self.resync])
        while self.writers == "1":
            self.kill_everything()
            self.run_pgsub()
        with suppress(pgsub.Transient, pgsub.Blocked):
            lab.wait(self.patience)  # Only ready tables have several writers.
        lab.arm("share_committed", "pause")
        self.large_batch()
        with suppress(TimeoutError):  # The runner may not be at work.
            until((lab.folder / "share_committed.hit").exists, seconds=3)
            fault()
            self.interrupted_batches += 1
        lab.release("share_committed")

    def second_runner(self):
        if len(self.lab.runners) < 2:
            self.run_pgsub()

    def resync(self):
        self.request(lambda: self.lab.api.resync(self.random.choice(["ledger", "ledger", "vault", "accounts"])))

    def resync_behind_apply(self):
        """The table is handed over ahead of the apply worker, which a lock keeps back."""
        lab = self.lab
        blocked = "SELECT FROM pg_locks WHERE relation = 'vault'::regclass AND NOT granted"
        with suppress(pgsub.Transient, pgsub.Blocked, psycopg.Error, TimeoutError):
            lab.wait(self.patience)
            lab.arm("finishedcopy_stored", "pause")
            lab.api.resync("ledger")
            self.until((lab.folder / "finishedcopy_stored.hit").exists)
            with lab.target.holding("LOCK vault IN EXCLUSIVE MODE"):
                self.until(lambda: lab.target.rows(blocked))
                later = self.transfers + 10
                self.until(lambda: self.transfers > later)
                lab.release("finishedcopy_stored")
                self.until(lambda: lab.states().get("public.ledger") == "w")
        (lab.folder / "finishedcopy_stored").unlink(missing_ok=True)


WEIGHTS = {
    "kill_worker": 8, "kill_everything": 2, "kill_launcher": 1, "end_backend": 8, "crash_source": 1, "crash_target": 1,
    "cut": 3, "stall": 2, "second_runner": 1, "resync": 3, "resync_behind_apply": 0.5, "fall_behind": 1,
    "large_batch": 2, "fail_between_shares": 3,
}  # fmt: skip


def run(lab, faults, seed, only=None, patience=3):
    """Returns a line about what happened. Raises Violation. A fault waits `patience` seconds for each of its steps."""
    lab.source.sql(BANK)
    weights = {name: weight for name, weight in WEIGHTS.items() if not only or name in only}
    done = Counter()
    with Proxy(lab.source.server.port) as near, Proxy(lab.target.server.port) as far:
        torture = Torture(lab, seed, [near, far], patience)
        work = [(lab.source, torture.transfer), (lab.source, torture.transfer), (lab.target, torture.audit)]
        threads = [threading.Thread(target=torture.keep, args=each) for each in work]
        for thread in threads:
            thread.start()
        try:
            while done.total() < faults and not torture.violations:
                torture.revive()
                time.sleep(torture.random.choice([0.02, 0.1, 0.2, 0.5]))
                (fault,) = torture.random.choices(list(weights), list(weights.values()))
                getattr(torture, fault)()
                done[fault] += 1
                if done.total() % 100 == 0:
                    print(f"{done.total()} faults", flush=True)
                if done.total() % 20 == 0:  # or the backlog and the back-offs would only grow
                    torture.revive()
                    with suppress(pgsub.Transient):
                        lab.wait(3)
            for _ in range(30):
                torture.revive()  # one that could not connect at its start has exited
                with suppress(pgsub.Transient):
                    lab.wait(3)
                    break
        finally:
            torture.over.set()
            for thread in threads:
                thread.join()
        if torture.violations:
            raise Violation(torture.violations[0])
        lab.wait()
        if lab.source.digests() != lab.target.digests():
            raise Violation("the target differs from the source")
        if len(lab.slots()) != 1 or lab.api.status().conflicts:
            raise Violation(f"left over: the slots {lab.slots()}, the conflicts {lab.api.status().conflicts}")
        lab.api.drop()
        lab.stop()
        if lab.slots():
            raise Violation(f"drop left the slots {lab.slots()}")
    return (
        f"{done.total()} faults {dict(done)}, {torture.interrupted_batches} of them between writers' commits, "
        f"{torture.transfers} transfers, {torture.balanced_reads} balanced reads: equal"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--source", type=int, default=18, help="major version")
    parser.add_argument("--target", type=int, default=18)
    args = parser.parse_args()
    folder = Path(tempfile.mkdtemp(prefix="pgsub-torture-"))
    print(f"pgsub logs to {folder / 'log'}", flush=True)
    with Server(find_programs(args.source), SETTINGS) as source, Server(find_programs(args.target), SETTINGS) as target:
        lab = Lab(Db(source, "bank"), Db(target, "bank"), folder)
        try:
            print(run(lab, args.faults, args.seed))
        finally:
            lab.stop(signal.SIGKILL)


if __name__ == "__main__":
    main()
