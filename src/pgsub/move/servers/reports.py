"""`reserve`, `status`, `verify` and `drop` for a whole server, each with one result."""

from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial

from pgsub.core.codes import Code
from pgsub.core.errors import Error
from pgsub.core.findings import blocker, raise_blockers
from pgsub.core.phases import Phase
from pgsub.move import dropping
from pgsub.move.servers import checks
from pgsub.move.servers.members import AT_ONCE, Server
from pgsub.move.side_by_side import side_by_side
from pgsub.move.verify import Verification
from pgsub.pg.sessions import Endpoints, Reconnecting
from pgsub.schema import roles
from pgsub.source import databases as source_databases
from pgsub.source.selection import Definition
from pgsub.state import store
from pgsub.subscription import status
from pgsub.subscription.dropping import Dropped
from pgsub.subscription.merging import merged
from pgsub.subscription.starts import reservation
from pgsub.subscription.starts.reservation import Reserved
from pgsub.subscription.status import Problem, Status


def status_of(endpoints: Endpoints) -> Status:
    with endpoints.target("status") as target, closing(Reconnecting(partial(endpoints.source, "command"))) as source:
        return status.read(source, target, store.require(target.state))


def status_of_all(server: Server) -> Status:
    members = server.require_members()
    databases = server.of(list(members))
    statuses = side_by_side([(each, partial(status_of, each)) for each in databases], AT_ONCE)
    whole = merged(server.endpoints.name, dict(zip(sorted(members), statuses, strict=True)))
    first = next(iter(members.values()))
    problems = []
    if len({each.cutover is Phase.DONE for each in members.values()}) > 1:
        problems.append(
            Problem("only some databases have been cut over", hint=f"Finish that: {first.command('cutover')}")
        )
    try:
        hint = "A runner adds it, unless something stands in its way, which its log and pgsub check then name."
        problems += [
            Problem(f"the database {name} is not subscribed", hint=hint) for name in server.unsubscribed(members)
        ]
    except Error as error:
        problems.append(Problem(error.message, error.detail, error.hint))
    whole.problems += problems
    whole.healthy &= not problems
    return whole


def reserve_all(server: Server, definition: Definition, set_identity: bool, failover: bool) -> Reserved:
    """Nothing is made before all databases have passed."""
    databases = server.of(server.wanted({}))
    with server.endpoints.source("reserve") as source:
        findings = list(checks.free_slots(source, len(databases) - len(server.reservations()), 1))
    for endpoints in databases:
        with endpoints.naming_errors(), endpoints.source("reserve") as source:
            findings += map(
                endpoints.placed, reservation.survey(endpoints, source, definition, set_identity, failover)[1]
            )
    raise_blockers(findings)
    made = side_by_side(
        [(each, partial(reservation.make, each, definition, set_identity, failover)) for each in databases], 1
    )
    slots = {slot: position for each in made for slot, position in each.slots.items()}
    return Reserved(server.endpoints.name, slots, sum(each.tables for each in made))


def verify_all(
    server: Server,
    verify: Callable[[Endpoints, Callable[[float], None]], Verification],
    on_progress: Callable[[float], None],
) -> Verification:
    """One database after the other, since each comparison uses all the jobs."""
    members = server.require_members()
    databases = server.of(list(members))
    tables = []
    schema = [
        blocker(Code.UNSUBSCRIBED, f"the database {name} is not subscribed") for name in server.unsubscribed(members)
    ]
    is_equal = not schema
    lsn = ""
    for number, endpoints in enumerate(databases):
        with endpoints.naming_errors():
            found = verify(endpoints, partial(lambda done, share: on_progress((done + share) / len(databases)), number))
        tables += [replace(table, name=f"{endpoints.database}.{table.name}") for table in found.tables]
        schema += map(endpoints.placed, found.schema)
        is_equal &= found.equal
        lsn = found.lsn
    with server.endpoints.source("verify") as source, ExitStack() as stack:
        targets = [stack.enter_context(each.target("verify")) for each in databases]
        schema += roles.differences(source, targets)
    return Verification(is_equal, lsn, tables, schema)


def drop_all(server: Server, target_only: bool, lift_fence: bool) -> Dropped | None:
    """The roles and databases stay. A fence outlives its subscription, so `lift_fence` looks beyond the members."""
    names = set(server.members())
    if lift_fence and not target_only:
        with server.target("drop") as target:
            names |= set(server.wanted({})).intersection(source_databases.movable(target))
    dropped = {}
    for endpoints in server.of(list(names)):
        with endpoints.naming_errors():
            if result := dropping.drop(endpoints, target_only, lift_fence):
                dropped[endpoints.database] = result
    left = [
        line
        for database, result in dropped.items()
        if result.never_created
        for line in (f"-- In the database {' '.join(database.split())}:", *result.never_created)
    ]
    side = max((each.fenced_side for each in dropped.values()), default="")
    return Dropped(server.endpoints.name, left, bool(side), side) if dropped else None
