"""Prepares the target's server for a runner of --all-databases."""

from dataclasses import replace
from functools import partial

from pgsub.core.findings import raise_blockers
from pgsub.core.phases import Phase
from pgsub.move.check import CheckRequest
from pgsub.move.databases import AllDatabases
from pgsub.move.servers.checks import check_all
from pgsub.move.servers.members import Server
from pgsub.pg.narration import narrating
from pgsub.pg.sessions import Endpoints
from pgsub.runner.options import RunOptions, WholeServer


def provide(endpoints: Endpoints, options: RunOptions) -> tuple[list[Endpoints], RunOptions, WholeServer]:
    """Make the target's roles and databases, and return what the runner needs.

    The first time, nothing is made before all databases have passed their checks.
    """
    server = Server(endpoints, options.definition.exclude_databases)
    AllDatabases(server).activate_next_attempt()
    members = server.members()
    definition = server.definition(options.definition, members)
    server.store_exclusions(members)
    with narrating(endpoints, "preparing the target's server"):
        if not members:
            request = CheckRequest(options.set_identity, options.failover, only_for_run=True)
            raise_blockers(check_all(server, definition, request, options.jobs).findings)
        has_scout = bool(members) and not options.endpos  # which adds further databases without failing the run
        new = [] if has_scout else server.unsubscribed(members, definition)
        server.provide(new, with_roles=not (members or definition.from_clone))
    unfinished = [name for name, member in members.items() if member.cutover is not Phase.DONE]
    whole = WholeServer(endpoints, partial(server.scout, definition))
    return server.of([*(unfinished or members), *new]), replace(options, definition=definition), whole
