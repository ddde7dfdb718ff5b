"""Whole moves in seeded combinations of features, each with one fault in its cutover or its rollback.

A round draws how the move starts, what it selects, how many databases it has, what becomes of schema changes, how the
clients are switched, and whether it comes back. Nothing that pgsub says is a judge. A round fails if

- a write that a client has seen acknowledged is missing where the application belongs, or a number is handed out twice;
- both sides acknowledge writes at once;
- writes do not resume in time with no command, or a pooler's client sees an error that the fault does not explain;
- pg_dump tells the two sides apart;
- anything that was not selected has changed, or has refused a write.
"""

import argparse
import random
import re
import signal
import subprocess
import tempfile
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import astuple, dataclass
from functools import partial
from pathlib import Path

import psycopg
from forks import ForkServer
from lab import SETTINGS, Db, Lab, kill_with_watchdog, until
from torture import Violation
from torture_shop import PUBLICATIONS, SHOP, Shop, takes_writes

from pgsub.sandbox.pooler import Pooler, find_pgbouncer
from pgsub.sandbox.proxy import Proxy
from pgsub.sandbox.server import Server, find_programs

MAX_PAUSE = 5
SLACK = 10  # for a busy machine, and far less than for ever
POOLERS = {  # the keywords of each set-up
    "plain": {},
    "wildcard": {},
    "reuseport": {"processes": 3},
    "impatient": {"settings": "query_wait_timeout = 8"},
    "auth_dbname": {"settings": "auth_user = postgres\nauth_dbname = shop\nadmin_users = postgres, operator"},
}
FAULTS = ["kill", "kill_with_runner", "kill_with_watchdog", "suspend", "terminate", "kill_runner", "cut", "stall"]
FAULTS += ["crash_old", "crash_new"]
POOLER_FAULTS = ["restart_pooler", "resume_pooler"]


@dataclass(frozen=True)
class Draw:
    start: str
    selection: str
    databases: int
    schema_changes: str
    clients: str
    faulty: str  # the command that gets the fault. "cutover --reverse" is rolled back too, with none.
    fault: str
    point: str

    def __str__(self):
        return "{}, {}, {} db, changes {}, clients {}: {}, {} at {}".format(*astuple(self))


def poolers():
    if not find_pgbouncer():
        return []
    version = re.search(r"\d+\.(\d+)", subprocess.check_output([find_pgbouncer(), "--version"], text=True))
    return [name for name in POOLERS if name != "auth_dbname" or int(version[1]) >= 19]


def draw(chance):
    selection = chance.choice(["all"] * 5 + ["tables"] * 3 + ["columns"] * 2 + ["rows"])
    start = chance.choice(
        ["copy", "adoption"] + ["clone"] * (selection in ("all", "tables"))
    )  # it takes no publication
    can_be_several = selection == "all" or (selection == "tables" and start != "adoption")
    databases = chance.choice([1, 2]) if can_be_several else 1
    changes = chance.choice(["none", "carried"] + ["followed"] * (selection != "columns"))
    clients = chance.choice(["direct", "command", *poolers()])
    faulty = chance.choice(["cutover", "cutover --reverse", "rollback"])
    if selection == "rows":  # which has no way back
        faulty = "cutover"
    is_pooled = clients in POOLERS
    points = ["prepared", "fenced", "drained", "closed", "finishing", "decided", "decided", "done"]
    points += ["reversed"] * (faulty == "cutover --reverse") + ["switched"] * 2 * is_pooled
    points += ["first_done"] * 2 * (databases > 1)
    fault = chance.choice(FAULTS + POOLER_FAULTS * is_pooled)
    return Draw(start, selection, databases, changes, clients, faulty, fault, chance.choice(points))


class Round:
    def __init__(self, stack, templates, forks, folder, chance):
        self.stack, self.chance, self.draw = stack, chance, draw(chance)
        self.names = ["shop", "crm"][: self.draw.databases]
        self.scope = ["--all-databases", "--exclude-database", "postgres"] * (self.draw.databases > 1)
        self.old = source = stack.enter_context(copy_of(templates[0]))
        with source.connect() as conn:
            conn.execute("CREATE ROLE app LOGIN; CREATE ROLE operator LOGIN PASSWORD 'none needed'")
        first, *_ = self.sources = [Db(source, name, "OWNER app") for name in self.names]
        for db in self.sources:
            db.sql(SHOP, user="app")
        self.lab = Lab(first, first, folder, forks)
        stack.callback(self.lab.stop, signal.SIGKILL)
        self.proxies = {}
        self.pooler = None
        self.template = templates[1]

    def address(self, server):
        """For a fault of the network, pgsub reaches each server through a proxy. The clients never do."""
        if self.draw.fault not in ("cut", "stall"):
            return server.conninfo("shop")
        if server not in self.proxies:
            self.proxies[server] = self.stack.enter_context(Proxy(server.port))
        return f"{server.conninfo('shop')} port={self.proxies[server].port}"

    def selecting(self):
        selection = self.draw.selection
        if self.draw.start == "adoption" or selection in ("rows", "columns"):
            for db in self.sources:
                db.sql(f"CREATE PUBLICATION moving {PUBLICATIONS[selection]}")
            return [] if self.draw.start == "adoption" else ["--publication", "moving"]
        return ["--exclude-table", "stay"] * (selection == "tables")

    def start(self):
        lab, source = self.lab, self.old
        options = [*self.selecting(), *["--follow-ddl"] * (self.draw.schema_changes == "followed")]
        if self.draw.start == "clone":
            lab.cli("reserve", "--source", self.address(source), *self.scope, *options)
            target = self.stack.enter_context(Server(source.bin, SETTINGS).as_standby_of(source))
            target.promote()
            options.append("--from-clone")
        else:
            target = self.stack.enter_context(copy_of(self.template))
            with target.connect() as conn:
                conn.execute("CREATE ROLE app LOGIN; CREATE ROLE operator LOGIN PASSWORD 'none needed'")
            targets = [Db(target, name, "OWNER app") for name in self.names]
            if self.draw.start == "adoption":
                for here, there in zip(self.sources, targets, strict=True):
                    subscribe(here, there)
                options += ["--adopt", "feed_*" if self.scope else "feed_shop"]
        self.new = target
        lab.target = lab.source.on(target)
        self.addresses = ["--source", self.address(source), "--target", self.address(target), *self.scope]
        self.switching = []
        if self.draw.clients in POOLERS:
            pools = {} if self.draw.clients == "wildcard" else {name: name for name in self.names}
            self.pooler = self.stack.enter_context(Pooler(source, target, pools, **POOLERS[self.draw.clients]))
            user = "operator" if self.draw.clients == "auth_dbname" else "postgres"
            self.switching = ["--pgbouncer", f"{self.pooler.console} user={user}", *self.pooler.options[2:]]
        elif self.draw.clients == "command":
            self.switching = ["--switch-command", f'echo "$PGSUB_SWITCH_TO" > {lab.folder / "switched"}']
        self.shops = [self.stack.enter_context(Shop(db, self.draw.selection, self.pooler)) for db in self.sources]
        lab.run(*self.addresses, *options)
        lab.cli("wait", "--timeout", "60", *self.addresses)

    def play(self):
        self.start()
        self.change_schema()
        comes_back = self.draw.faulty != "cutover"
        self.switch("cutover", *["--reverse"] * comes_back)
        if comes_back:
            self.lab.stop(signal.SIGKILL)
            self.revive()
            self.change_schema()
            for shop in self.shops:
                shop.use_both(self.old)
            self.switch("rollback")
        return self.judge(self.old)

    def change_schema(self):
        for shop in self.shops if self.draw.schema_changes != "none" else ():
            shop.change_schema(self.chance)

    def revive(self):
        self.lab.runners = [runner for runner in self.lab.runners if runner.poll() is None]
        if not self.lab.runners:
            self.lab.run("--source", self.address(self.old), "--target", self.address(self.new), *self.scope)

    def command(self, *words):
        limit = 60 if self.draw.clients == "impatient" else MAX_PAUSE
        return [*words, "--yes", "--max-pause", str(limit), *self.addresses, *self.switching]

    def phases(self):
        def look():
            with suppress(psycopg.OperationalError):  # A database that opens again ends its sessions.
                return {db.on(self.new).value("SELECT cutover FROM pgsub.subscription") for db in self.sources}

        return until(look, "the phases", SLACK)

    def switch(self, *words):
        """Afterwards `old` is where the application is."""
        if self.draw.faulty.startswith(words[0]):
            self.with_fault(self.command(*words))
            if self.pooler:  # a pool that has stayed paused may be the one that looks the operator up
                self.switching = self.pooler.options
        for _ in range(3):  # with no fault, the same command must get there
            if self.lab.spawn(*self.command(*words)).wait(120) == 0:
                break
        else:
            raise Violation(f"{words[0]} does not finish")
        if self.draw.clients == "command":
            told = (self.lab.folder / "switched").read_text().strip()
            assert told == ("target" if words[0] == "cutover" else "source")
        for shop in self.shops:
            shop.move(self.old, self.new)
        self.old, self.new = self.new, self.old

    def with_fault(self, command):
        lab, point = self.lab, self.draw.point
        failpoint = f"cutover_{point}"
        lab.arm(failpoint, "pause")
        process = lab.spawn(*command)
        self.stack.callback(process.kill)
        until(lambda: (lab.folder / f"{failpoint}.hit").exists() or process.poll() is not None, failpoint)
        if process.poll() is not None:
            raise Violation(f"{command[0]} has failed with no fault")
        if point not in ("prepared", "first_done", "done"):
            self.require_fenced_target()
        if self.chance.random() < 0.5:
            self.change_schema()
        with self.inflicted(process, partial(lab.release, failpoint)):
            self.require_writes()
        code = process.wait(120)
        self.require_writes()
        is_done = self.phases() == {"done"}
        if code >= 0 and (code == 0) != is_done and not (self.draw.fault == "terminate" and is_done):
            raise Violation(f"the exit code is {code}, and the databases' phases are {self.phases()}")

    @contextmanager
    def inflicted(self, process, go_on):
        """Inside, both servers and at least one process of pgsub are up."""
        fault = self.draw.fault
        if fault.startswith("crash") or fault in POOLER_FAULTS:
            for shop in self.shops:
                shop.excuse_errors(all_clients=fault.startswith("crash"))
        if fault in ("kill_runner", "kill_with_runner"):
            self.lab.stop(signal.SIGKILL)
        if fault == "kill_with_watchdog":
            kill_with_watchdog(process)
        elif fault in ("kill", "kill_with_runner", "terminate", "suspend"):
            process.send_signal({"terminate": signal.SIGTERM, "suspend": signal.SIGSTOP}.get(fault, signal.SIGKILL))
        elif fault.startswith("crash"):
            server = self.old if fault == "crash_old" else self.new
            server.stop("immediate")
        elif fault == "restart_pooler":
            self.pooler.restart()
        elif fault == "resume_pooler":
            for console in self.pooler.own_consoles:
                with psycopg.connect(console, autocommit=True) as conn, suppress(psycopg.Error):
                    conn.pgconn.exec_(b"RESUME shop")
        elif fault in ("cut", "stall"):
            proxy = self.proxies[self.chance.choice([self.old, self.new])]
            proxy.stalled = fault == "stall"
            if fault == "cut":
                proxy.cut()
        go_on()
        if fault.startswith("crash"):
            time.sleep(self.chance.choice([0, 2]))
            server.start()
        elif fault == "stall":
            if self.draw.point in ("decided", "first_done"):  # nobody can tell what the stalled server has done
                time.sleep(MAX_PAUSE)
            else:
                self.require_writes()
            if self.chance.random() < 0.5:
                proxy.cut()
            proxy.stalled = False
        yield
        process.send_signal(signal.SIGCONT)

    def require_fenced_target(self):
        """Unless the pause has run out on a busy machine."""
        if any(takes_writes(db.on(self.new)) for db in self.sources) and self.phases() - {None, "done"}:
            raise Violation("the database that is being entered takes writes during the pause")

    def require_writes(self):
        """With no command, one side or the other takes writes, the same for all databases."""
        deadline = time.monotonic() + MAX_PAUSE + SLACK

        def is_live(server):
            return all(takes_writes(db.on(server)) for db in self.sources)

        while not (is_live(self.old) or (self.phases() == {"done"} and is_live(self.new))):
            if time.monotonic() > deadline:
                raise Violation("neither side takes writes")
            time.sleep(0.05)
        if self.pooler and self.draw.fault == "kill_with_watchdog":  # no other process knows the pooler
            for shop in self.shops:
                shop.excuse_errors(all_clients=False)
        elif self.pooler:
            for shop in self.shops:
                shop.require_pooled_writes(deadline - time.monotonic() + 1)

    def judge(self, live):
        """Returns the number of acknowledged writes."""
        if "Traceback" in self.lab.log or "internal error" in self.lab.log:
            raise Violation("the log has a traceback or an internal error")
        return sum(shop.judge(live) for shop in self.shops)


def copy_of(template):
    server = Server(template.bin, SETTINGS | {"wal_retrieve_retry_interval": "100ms"})
    subprocess.run(["cp", "-a", template.data, server.data], check=True)
    return server


def subscribe(source, target):
    """A built-in subscription that has finished its copy."""
    dump = [source.server.bin / "pg_dump", "-s", "--no-publications", source.conninfo]
    target.psql(subprocess.check_output(dump, text=True))
    target.sql(f"CREATE SUBSCRIPTION feed_{source.name} CONNECTION '{source.conninfo}' PUBLICATION moving")
    until(lambda: not target.rows("SELECT FROM pg_subscription_rel WHERE srsubstate <> 'r'"), "the built-in copy")


def run(numbers, seed, folder, majors=(18, 18)):
    """Returns each round's draw with its acknowledged writes, or with what has gone wrong."""
    outcomes = []
    with ExitStack() as shared:
        templates = [Server(find_programs(major)) for major in majors]
        for template in templates:
            shared.push(template).initdb()
        forks = shared.enter_context(ForkServer())
        for number in numbers:
            (own := folder / str(number)).mkdir()
            began = time.monotonic()
            with ExitStack() as stack:
                current = Round(stack, templates, forks, own, random.Random(f"{seed} {number}"))
                try:
                    outcome = current.play()
                except Exception as error:
                    outcome = error
            failure = f"\n    FAILED: {outcome!r}" if isinstance(outcome, Exception) else ""
            print(f"{number}: {current.draw} ({time.monotonic() - began:.0f} s){failure}", flush=True)
            outcomes.append((current.draw, repr(outcome) if failure else outcome))
    return outcomes


def report(outcomes):
    failed = sum(isinstance(outcome, str) for _, outcome in outcomes)
    writes = sum(outcome for _, outcome in outcomes if not isinstance(outcome, str))
    lines = [f"{name}: {dict(Counter(getattr(each, name) for each, _ in outcomes))}" for name in Draw.__annotations__]
    return "\n".join([*lines, f"{len(outcomes)} rounds, {writes} acknowledged writes, {failed} failed"])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=300)
    parser.add_argument("--only", type=int, nargs="+", help="the numbers of single rounds")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--jobs", type=int, default=2, help="rounds at once")
    parser.add_argument("--source", type=int, default=18, help="major version, 15 or later")
    parser.add_argument("--target", type=int, default=18)
    args = parser.parse_args()
    folder = Path(tempfile.mkdtemp(prefix="pgsub-torture-"))
    print(f"pgsub logs to {folder}/ROUND/log", flush=True)
    numbers = args.only or range(1, args.rounds + 1)
    share = partial(run, seed=args.seed, folder=folder, majors=(args.source, args.target))
    with ProcessPoolExecutor(args.jobs) as pool:
        outcomes = [
            each for part in pool.map(share, (numbers[n :: args.jobs] for n in range(args.jobs))) for each in part
        ]
    print(report(outcomes))
    raise SystemExit(any(isinstance(outcome, str) for _, outcome in outcomes))


if __name__ == "__main__":
    main()
