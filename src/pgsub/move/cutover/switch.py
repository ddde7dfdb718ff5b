"""Moves the clients: pauses a pooler's pools, has the user's command point them elsewhere, and resumes them.

The fences keep writes safe whatever happens here, so this only spares the clients their errors. The rule is that a pool
is resumed only where it is seen to lead to the database that takes writes. PgBouncer itself tells a later command which
pools are paused, and where they lead.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Self

from pgsub.core.codes import Code
from pgsub.core.errors import Blocked, Error, Refused, Transient
from pgsub.core.findings import Finding, some, warning
from pgsub.move.cutover import pgbouncer, switch_command
from pgsub.move.cutover.options import CutoverOptions
from pgsub.move.cutover.pgbouncer import Check, Console, Place, Pool, never
from pgsub.pg.sessions import Session
from pgsub.state import pauses
from pgsub.state.pauses import SwitchedBy

# After so many seconds PgBouncer disconnects a client that waits. It checks three times a second.
_TIMEOUTS = ("query_wait_timeout", "query_timeout")


@dataclass(frozen=True)
class Side:
    word: str  # source or target, as the user has given them to this command
    variables: dict[str, str]
    places: list[Place]  # one for each database


def _side(word: str, sessions: Sequence[Session], places: list[Place], others: list[Place]) -> Side:
    if not sessions:
        return Side(word, {}, places)
    info = sessions[0].conn.info
    variables = {"PGSUB_SWITCH_TO": word, "PGSUB_SWITCH_HOST": info.host, "PGSUB_SWITCH_PORT": str(info.port)}
    variables["PGSUB_SWITCH_DATABASE"] = info.dbname if len(sessions) == 1 else ""
    return Side(word, variables, [own - other for own, other in zip(places, others, strict=True)])


@dataclass
class Pools:
    """Those of one console that are paused for the cutover, each with the number of its database."""

    moving: dict[str, int] = field(default_factory=dict)
    # These are for a database of the same name at an address that pgsub does not know. The command may switch them too.
    uncertain: dict[str, int] = field(default_factory=dict)
    staying: set[str] = field(
        default_factory=set
    )  # These lead to the old server's other databases, and are not paused.

    @property
    def names(self) -> list[str]:
        return [*self.moving, *self.uncertain]


@dataclass
class SwitchState:
    """All that another process needs to go on with a switch."""

    command: str | None
    old: Side
    new: Side
    consoles: dict[str, Pools] = field(repr=False)  # by their connection strings
    suspects: set[str] = field(default_factory=set)  # the pools that an interrupted cutover may have switched
    has_paused: bool = False  # whether any pool may be paused
    has_run: bool = False  # whether the command may have pointed anything at the new databases
    has_finished: bool = False  # whether the clients have been sent to the new databases
    has_succeeded: bool = False  # whether that was done by a command, and nothing has gone wrong
    running: int | None = None  # the command's process group


class Switch:
    def __init__(self, state: SwitchState) -> None:
        self.state = state
        self.on_change: Callable[[], None] = never  # is called before each step that must not be left half done
        self._consoles = {conninfo: Console(conninfo) for conninfo in state.consoles}

    @classmethod
    def between(
        cls, options: CutoverOptions, old: Sequence[Session], new: Sequence[Session], *, is_rollback: bool
    ) -> Self:
        """`old` are the databases that the clients leave. `new` is empty if those cannot be reached."""
        here = [pgbouncer.place_of(each) if options.pgbouncers else Place() for each in old]
        there = [pgbouncer.place_of(each) if options.pgbouncers else Place() for each in new] or [Place()] * len(old)
        leaving = _side("target" if is_rollback else "source", old, here, there)
        entering = _side("source" if is_rollback else "target", new, there, here)
        return cls(
            SwitchState(options.switch_command, leaving, entering, {each: Pools() for each in options.pgbouncers})
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for console in self._consoles.values():
            console.close()

    @property
    def has_pooler(self) -> bool:
        return bool(self._consoles)

    @property
    def means(self) -> SwitchedBy | None:
        return SwitchedBy.PGBOUNCER if self.has_pooler else SwitchedBy.COMMAND if self.state.command else None

    @property
    def timeout(self) -> tuple[float, str] | None:
        """The shortest time after which PgBouncer gives a waiting client an error, and the name of that setting."""
        found = ((float(each.settings.get(name, 0)), name) for each in self._consoles.values() for name in _TIMEOUTS)
        return min((each for each in found if each[0] > 0), default=None)

    def _each(self) -> Iterator[tuple[Console, Pools]]:
        return ((console, self.state.consoles[conninfo]) for conninfo, console in self._consoles.items())

    def connect(self, *, to_pause: bool) -> None:
        for console, pools in self._each():
            console.open(len(pools.names) if to_pause else 0)

    @property
    def pool_names(self) -> list[str]:
        return sorted({name for pools in self.state.consoles.values() for name in pools.names})

    def recall(self, records: Iterable[pauses.StoredPause | None]) -> None:
        """Before a survey. PgBouncer may have been restarted after a switch, and then no paused pool shows that."""
        for record in records:
            if record and not record.ended and record.switched_by == SwitchedBy.PGBOUNCER and self.means:
                self.state.suspects.update(record.remainder["pools"])
                self.state.has_run = True

    def survey(self, *, strict: bool) -> list[Finding]:
        """Find the pools that lead to the old databases, and those that an interrupted command has left paused."""
        self.connect(to_pause=False)
        findings = list(self._add_shared_ports())
        for console, pools in self._each():
            found = self._sort(console, pools)
            if strict and not pools.moving:
                raise Refused(
                    f"no pool of {console.label} leads to the {self.state.old.word}",
                    f"It has: {some(sorted({f'{pool.name} to {pool.shown}' for pool in found})) or 'no pool'}.",
                    f"Give --{self.state.old.word} the host and port that PgBouncer uses.",
                )
            if strict and (held := pools.moving.keys() & console.held_by_sessions()):
                raise Refused(
                    f"the pool {min(held)} of {console.label} is in session mode, and has clients",
                    hint="It pauses only once they have left. Stop them, or leave --pgbouncer out.",
                )
        return findings

    def _add_shared_ports(self) -> Iterator[Finding]:
        """A socket leads to one process, and the user may not have given those of all."""
        for console in list(self._consoles.values()):
            if (address := console.shared_port) and address not in self._consoles:
                try:
                    (shared := Console(address)).open()
                except Transient as error:
                    hint = "With so_reuseport, give --pgbouncer the socket of every process."
                    yield warning(
                        Code.POOLER, f"cannot tell whether {console.label} shares its port: {error.message}", hint
                    )
                else:
                    self._consoles[address] = shared
                    self.state.consoles[address] = Pools()

    def _sort(self, console: Console, pools: Pools) -> list[Pool]:
        state = self.state
        sides = list(zip(state.old.places, state.new.places, strict=True))
        found = console.pools({*pools.names, *state.suspects, *(database for old, _ in sides for *_, database in old)})
        held = console.held_by_sessions()
        for pool in found:
            for number, (old, new) in enumerate(sides):
                has_its_name = pool.database in {database for *_, database in old | new}
                has_been_switched = pool.place & new if new else (has_its_name or len(sides) == 1)
                if pool.place & old or (has_been_switched and (pool.paused or pool.name in state.suspects)):
                    pools.moving[pool.name] = number
                    state.has_paused |= pool.paused
                    state.has_run |= not pool.place & old
                elif has_its_name and not (pool.place & new or pool.paused or pool.name in held):
                    pools.uncertain[pool.name] = number
        pools.uncertain = {name: number for name, number in pools.uncertain.items() if name not in pools.moving}
        pools.staying = {pool.name for pool in found if _is_on(state.old, pool)} - pools.moving.keys()
        return found

    def pause(self, check: Check) -> None:
        """Pause all pools at the same time, and wait until none has an open transaction."""
        self.state.has_paused = True
        self.on_change()
        left = list(self._each())
        while left:
            for console, pools in left:
                console.start_pausing(pools.names, check)
            left = [(console, pools) for console, pools in left if not console.await_paused(check)]

    def forward(self, check: Check) -> list[Finding]:
        """Point the paused pools at the new databases, or raise."""
        self._keep_paused(check)
        self._point_at_new(check)
        self._keep_paused(check)
        return list(self._taken_along(check))

    def _keep_paused(self, check: Check) -> None:
        """A restart of PgBouncer, or a command that resumes, has let the clients run into a fence."""
        for console, pools in self._each():
            if any(not pool.paused for pool in console.pools(pools.moving, check) if pool.name in pools.moving):
                self.pause(check)

    def _point_at_new(self, check: Check) -> None:
        self.state.has_run = True
        self._run(self.state.new, check)
        self._reload(check)
        for console, pool in self._elsewhere(self.state.new, check):
            raise Blocked(
                f"after --switch-command, the pool {pool.name} of {console.label} leads to {pool.shown}, "
                f"and not to the {self.state.new.word}",
                hint="The command must change PgBouncer's configuration file. pgsub reloads that.",
            )

    def _taken_along(self, check: Check) -> Iterator[Finding]:
        state = self.state
        for console, pools in (each for each in self._each() if each[1].staying):
            found = (pool for pool in console.pools(pools.staying, check) if pool.name in pools.staying)
            if names := sorted(
                {pool.name for pool in found if _is_on(state.new, pool) and not _is_on(state.old, pool)}
            ):
                message = f"--switch-command has also switched pools whose databases have not moved: {some(names)}"
                yield warning(
                    Code.POOLER, message, f"Give each an entry of its own in {console.label}, to the {state.old.word}."
                )

    def finish(self) -> list[Finding]:
        """Once the cutover is done: let the clients go to the new databases. Returns what has gone wrong."""
        state = self.state
        findings = []
        try:
            if state.command and (not self.has_pooler or any(self._elsewhere(state.new))):
                self._point_at_new(never)
        except Error as error:
            findings.append(
                warning(Code.POOLER, error.message, "The cutover is done, so clients that stay behind cannot write.")
            )
        findings += self._resume(state.new)
        state.has_finished = True
        state.has_succeeded = bool(state.command) and not findings
        return findings

    def back(self) -> list[Finding]:
        """Once the old databases take writes again: return the clients to them. Returns what has gone wrong.

        Afterwards `has_run` tells whether a pool may still lead to the new databases.
        """
        state = self.state
        findings = []
        if state.has_run:
            if self._are_all_on(state.old):  # PgBouncer has not read the file, so its clients need not wait for this
                self._resume(state.old)
            try:
                self._run(state.old, never)
            except Error as error:
                hint = f"See that PgBouncer's configuration file points at the {state.old.word}."
                findings.append(
                    warning(Code.POOLER, f"to switch back, {error.message}", hint if self.has_pooler else "")
                )
            if not self._are_all_on(state.old):
                with suppress(Error):  # whatever goes wrong here shows below
                    self._reload(never)
        findings += self._resume(state.old) if state.has_paused or state.has_run else ()
        state.has_run = state.has_run and not self._are_all_on(state.old)
        self.on_change()
        return findings

    def _are_all_on(self, side: Side) -> bool:
        with suppress(Error):
            return not any(self._elsewhere(side))
        return False

    def _resume(self, side: Side) -> list[Finding]:
        findings: list[Finding] = []
        for console, pools in self._each():
            try:
                findings += self._resume_at(console, pools, side)
            except Error as error:
                findings.append(
                    warning(Code.POOLER, f"pools may still be paused: {error.message}", "RESUME them on the console.")
                )
        self.state.has_paused = bool(findings)
        return findings

    def _resume_at(self, console: Console, pools: Pools, side: Side) -> list[Finding]:
        other = self.state.new if side is self.state.old else self.state.old

        def is_wrong(pool: Pool) -> bool:
            if pool.name in pools.moving:
                return not pool.place & side.places[pools.moving[pool.name]]
            return pool.name in pools.uncertain and bool(pool.place & other.places[pools.uncertain[pool.name]])

        wrong = {pool.name: pool for pool in console.pools(pools.names) if is_wrong(pool)}
        console.resume([name for name in pools.names if name not in wrong])
        return [
            warning(
                Code.POOLER,
                f"the pool {name} of {console.label} {'stays paused, since it ' * pool.paused}leads to {pool.shown}",
                f"Point it at the {side.word}, then RELOAD and RESUME it.",
            )
            for name, pool in wrong.items()
        ]

    def _reload(self, check: Check) -> None:
        for console in self._consoles.values():
            console.ask("RELOAD", check)

    def _elsewhere(self, side: Side, check: Check = never) -> Iterator[tuple[Console, Pool]]:
        for console, pools in self._each():
            for pool in console.pools(pools.moving, check):
                if pool.name in pools.moving and not pool.place & side.places[pools.moving[pool.name]]:
                    yield console, pool

    def _run(self, side: Side, check: Check) -> None:
        def note_group(group: int | None) -> None:
            self.state.running = group
            self.on_change()

        assert self.state.command
        self.on_change()
        switch_command.run(self.state.command, side.variables, check, note_group)


def _is_on(side: Side, pool: Pool) -> bool:
    """Whether a pool leads to any database of a side's server."""
    servers = {(address, port) for place in side.places for address, port, _ in place}
    return any((address, port) in servers for address, port, _ in pool.place)


def renumbered_types(old: Session, new: Session) -> Iterator[Finding]:
    """A client of a pooler keeps its connection through the switch, and with it the OIDs that its driver has cached."""
    query = """SELECT t.oid, t.oid::regtype::text AS label FROM pg_type t LEFT JOIN pg_class c ON c.oid = typrelid
               WHERE t.oid >= 16384 AND typarray <> 0 AND coalesce(relkind = 'c', true)"""
    here, there = ({label: oid for oid, label in side.rows(query)} for side in (old, new))
    if labels := sorted(label for label in here.keys() & there.keys() if here[label] != there[label]):
        yield warning(
            Code.POOLER,
            f"these types have other OIDs after the switch, and the pooler's clients stay connected: {some(labels)}",
            "If a driver sends such a type by its OID, have that application connect again.",
        )
