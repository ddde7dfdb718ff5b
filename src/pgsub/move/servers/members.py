"""Finds the databases of a whole server's move, and makes those that the target lacks."""

import logging
import math
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

from psycopg import sql

from pgsub.core.errors import Error, Refused, Transient
from pgsub.core.findings import log_summary, some
from pgsub.core.phases import Phase
from pgsub.core.polling import attempts
from pgsub.move.side_by_side import side_by_side
from pgsub.pg.sessions import Endpoints, Session
from pgsub.schema import roles
from pgsub.source import databases
from pgsub.source.selection import Definition
from pgsub.state import store
from pgsub.state.store import Subscription
from pgsub.subscription import agreement
from pgsub.subscription.starts import reservation

log = logging.getLogger(__name__)

AT_ONCE = 4
_EXISTS_ALREADY = ("42P04", "23505")


@dataclass(frozen=True)
class Server:
    """The two servers, reached through any one database of each."""

    endpoints: Endpoints
    excluded: Sequence[str]  # as given to this command

    def of(self, names: Sequence[str]) -> list[Endpoints]:
        return [self.endpoints.of_database(name) for name in sorted(names)]

    def target(self, role: str) -> Session:
        """The target may still lack the database that its address names, which is then one of those to create."""
        try:
            return self.endpoints.target(role)
        except Transient:
            with suppress(Transient):
                return self.endpoints.of_database("postgres").target(role)
            raise

    def store_exclusions(self, members: dict[str, Subscription]) -> None:
        """Make this command's --exclude-database hold for the runner and for later commands."""
        for endpoints in self.of(list(members)):
            member = members[endpoints.database]
            stored = member.definition
            if not set(self.excluded) <= set(stored.exclude_databases):
                definition = replace(stored, exclude_databases=[*stored.exclude_databases, *self.excluded])
                with endpoints.target("command") as target, target.atomic(durable=True):
                    store.store_definition(target.state, definition)

    def members(self) -> dict[str, Subscription]:
        """This needs only the target. A database that cannot be reached is an error, since it may be a member."""
        with self.target("command") as target:
            query = "SELECT name FROM unnest($1::text[]) name WHERE has_database_privilege(name, 'CONNECT')"
            candidates = self.of(target.column(query, databases.movable(target)))
            left_out = set(databases.movable(target)) - set(databases.selected(target, self.excluded))

        def find(endpoints: Endpoints) -> Subscription | None:
            try:
                with endpoints.target("command") as session:
                    return store.find(session.state)
            except Error:
                if endpoints.database in left_out:
                    return None
                raise

        members = {name: one for name, one in _found(find, candidates).items() if one.definition.all_databases}
        for name in sorted(left_out & members.keys()):
            hint = f"To take it out of the move, connect to it and run: {members[name].command('drop')}"
            raise Refused(f"--exclude-database leaves out the database {name}, which is subscribed", hint=hint)
        return members

    def require_members(self) -> dict[str, Subscription]:
        if members := self.members():
            return members
        name = self.endpoints.name
        raise Refused(f"no database of the target has a subscription named {name} that was made with --all-databases")

    def wanted(self, members: dict[str, Subscription], definition: Definition | None = None) -> list[str]:
        """The source's databases that are to move."""
        stored = {pattern for each in members.values() for pattern in each.definition.exclude_databases}
        with self.endpoints.source("command") as source:
            return databases.selected(
                source, [*stored, *self.excluded, *(definition.exclude_databases if definition else ())]
            )

    def unsubscribed(self, members: dict[str, Subscription], definition: Definition | None = None) -> list[str]:
        """None is added once a cutover has got past its preparation, nor to a reverse subscription."""
        if any(each.reverses or each.cutover not in (None, Phase.PREPARED) for each in members.values()):
            return []
        return [name for name in self.wanted(members, definition) if name not in members]

    def await_members(self, timeout: float | None) -> dict[str, Subscription]:
        """Wait until a runner has subscribed to every database."""
        for _ in attempts(math.inf if timeout is None else timeout, longest_pause=0.5):
            if not (lacking := self.unsubscribed(members := self.members())):
                return members
        raise Transient(f"timed out after {timeout:g} s: these databases have no subscription: {some(lacking)}")

    def definition(self, given: Definition, members: dict[str, Subscription]) -> Definition:
        """What a further database is subscribed with: the same as the first."""
        for member in members.values():
            agreement.require_same(member, given)
        stored = next((each.definition for each in members.values() if not each.reverses), given)
        if given.from_clone and not members:  # the reservation says which databases are left out
            reserved = next(iter(self.reservations().values()), None)
            stored = replace(given, exclude_databases=reserved.definition.exclude_databases) if reserved else given
        if members:  # an adopted subscription's publications are its own
            start = {key: getattr(given, key) for key in ("from_clone", "clone_lsn", "adopt")}
            stored = replace(stored, publications=(), **start)
        excluded = [*stored.exclude_databases, *given.exclude_databases]
        return replace(stored, follow_ddl=stored.follow_ddl or given.follow_ddl, exclude_databases=excluded)

    def reservations(self) -> dict[str, Subscription]:
        """This needs only the source."""

        def find(endpoints: Endpoints) -> Subscription | None:
            with endpoints.source("command") as source:
                return reservation.find(source, endpoints.name)

        return _found(find, self.of(self.wanted({})))

    def provide(self, names: Sequence[str], *, with_roles: bool) -> None:
        """Create those of the databases that the target lacks. `with_roles` is for the first start."""
        with self.endpoints.source("setup") as source, self.target("setup") as target:
            present = target.column("SELECT datname FROM pg_database")
            for name in (name for name in names if name not in present):
                try:
                    target.run(databases.creation(source, target, name, name))
                except Error as error:
                    if error.sqlstate not in _EXISTS_ALREADY:  # a standby runner may have been quicker
                        raise error.within(f"cannot create the database {sql.Identifier(name).as_string()}") from None
                log.info("created the database %s", name)
            if with_roles and names:  # here, so that the databases' workers do not race for them
                with self.endpoints.of_database(min(names)).target("setup") as first:
                    log_summary(roles.bring(source, [first]))

    def scout(self, definition: Definition, known: Collection[str]) -> list[str]:
        """Provide for the source's databases that have no subscription, and return them. The `known` ones have one."""
        with self.endpoints.source("scout") as source:
            if set(databases.selected(source, definition.exclude_databases)) <= set(known):
                return []
        new = self.unsubscribed(self.members(), definition)
        self.provide(new, with_roles=False)
        return new


def _found(find: Callable[[Endpoints], Subscription | None], candidates: list[Endpoints]) -> dict[str, Subscription]:
    found = side_by_side([(each, partial(find, each)) for each in candidates], AT_ONCE)
    return {each.database: one for each, one in zip(candidates, found, strict=True) if one}
