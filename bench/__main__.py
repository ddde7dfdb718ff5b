import argparse
import os

from bench import (
    backlogs,
    catalogs,
    ceiling,
    copies,
    first_reads,
    following,
    latency,
    operations,
    servers,
    snapshots,
    start,
    statements,
    tenants,
)
from bench.arena import arena
from bench.measure import report
from bench.workloads import CLIFFS, MAIN, Backlog
from pgsub.sandbox.server import find_programs

WORKLOADS = MAIN | CLIFFS
# These start servers of their own.
APART = {
    **catalogs.WORKLOADS,
    **servers.WORKLOADS,
    **statements.WORKLOADS,
    "following": following.run,
    "ceiling": ceiling.run,
    "snapshots": snapshots.run,
    "start": start.run,
    "tenants": tenants.run,
    "first_reads": first_reads.run,
}
OTHERS = ("latency", "operations")

parser = argparse.ArgumentParser(prog="python -m bench", description="pgsub beside its peers, on PostgreSQL 18.")
parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(["cliffs", *OTHERS, *APART, *WORKLOADS]))
parser.add_argument("--rounds", type=int, default=3)
parser.add_argument(
    "--quick", action="store_true", help="only the default built-in subscriber as a peer, and no floors"
)
args = parser.parse_args()
names = [each for name in args.names or [*MAIN, *OTHERS] for each in (CLIFFS if name == "cliffs" else [name])]
if unknown := set(names) - {*WORKLOADS, *OTHERS, *APART}:
    parser.error(f"no such workload: {', '.join(unknown)}")

print(f"{os.cpu_count()} cores, shared by both servers and the client. Medians of {args.rounds} rounds.")
for name in names:
    if name in APART:
        APART[name](args.rounds)
        continue
    work = WORKLOADS.get(name)
    buffers = {"shared_buffers": "128MB"} if isinstance(work, Backlog) and work.slow_disk else {}
    with arena(find_programs(18), **buffers) as here:
        if name == "latency":
            latency.run(here)
        elif name == "operations":
            operations.run(here, args.rounds)
        elif isinstance(work, Backlog):
            far = f", {work.round_trip * 1000:.0f} ms between pgsub and the target" if work.round_trip else ""
            report(work.title + far, backlogs.run(here, work, args.rounds, args.quick), work.goal)
        else:
            peers = ["built-in", "pgsub"] if args.quick else [peer for peer in copies.PEERS if peer != "pgcopydb"]
            report(work.title, copies.run(here, work, args.rounds, peers, floors=not args.quick), work.goal)
    if name in MAIN and not isinstance(work, Backlog) and not args.quick:
        if not copies.has_pgcopydb():
            print("  pgcopydb is left out: install Debian's packages pgcopydb and postgresql-15")
            continue
        with arena(copies.DEBIAN) as here:
            samples = copies.run(here, work, args.rounds, ["built-in", "pgcopydb", "pgsub"], floors=False)
            report(f"{work.title}, on Debian's PostgreSQL 15", samples, None)
