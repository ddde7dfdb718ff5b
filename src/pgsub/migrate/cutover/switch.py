"""Moves the clients: pauses a pooler's pools, has the user's command point them elsewhere, and resumes them.

The rule is that a pool is resumed only where it is seen to lead to the database that takes writes. Nothing is stored:
PgBouncer itself tells a later command which pools are paused, and where they lead.
"""

import os
import signal
import subprocess
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

from pgsub.db import Session
from pgsub.errors import Blocked, Error, Refused
from pgsub.findings import Finding, some, warning
from pgsub.migrate.cutover import pgbouncer
from pgsub.migrate.cutover.options import Options
from pgsub.migrate.cutover.pgbouncer import Console, Place, Pool

_RESUME_SECONDS = 10.0
_COMMAND_SECONDS = 60.0  # Outside the pause, the command may take this long.


@dataclass(frozen=True)
class _Side:
    word: str  # source or target, as the user has given them to this command
    variables: dict[str, str]
    places: list[Place]  # one for each database


def _side(word: str, sessions: Sequence[Session], places: list[Place], others: list[Place]) -> _Side:
    if not sessions:
        return _Side(word, {}, places)
    info = sessions[0].conn.info
    variables = {"PGSUB_SWITCH_TO": word, "PGSUB_SWITCH_HOST": info.host, "PGSUB_SWITCH_PORT": str(info.port)}
    variables["PGSUB_SWITCH_DATABASE"] = info.dbname if len(sessions) == 1 else ""
    return _Side(word, variables, [own - other for own, other in zip(places, others, strict=True)])


class Switch:
    """It holds no connection, so it can be handed to another process."""

    def __init__(self, options: Options, old: Sequence[Session], new: Sequence[Session], *, is_rollback: bool) -> None:
        """`old` are the databases that the clients leave. `new` is empty if those cannot be reached."""
        self._command = options.switch_command
        self._consoles = [Console(conninfo) for conninfo in dict.fromkeys(options.pgbouncers)]
        here = [pgbouncer.place_of(each) if self._consoles else Place() for each in old]
        there = [pgbouncer.place_of(each) if self._consoles else Place() for each in new] or [Place()] * len(old)
        self._old = _side("target" if is_rollback else "source", old, here, there)
        self._new = _side("source" if is_rollback else "target", new, there, here)
        self._pools: dict[tuple[Console, str], int] = {}  # those to move, each with the number of its database
        # Pools for a database of the same name at an address that pgsub does not know. The command may switch them too.
        self._namesakes: dict[tuple[Console, str], int] = {}
        self.has_paused = False  # whether any pool may be paused
        self.has_run = False  # whether the command may have changed something
        self._running: int | None = None  # the command's process group

    @property
    def has_pooler(self) -> bool:
        return bool(self._consoles)

    def survey(self, *, strict: bool) -> None:
        """Find the pools that lead to the old databases, and those that an interrupted command has left paused."""
        for console in self._consoles:
            pools = console.pools()
            held = console.held_by_sessions()
            for pool in pools:
                for number, (old, new) in enumerate(zip(self._old.places, self._new.places, strict=True)):
                    is_namesake = pool.database in {database for *_, database in old | new}
                    has_been_switched = pool.place & new if new else (is_namesake or len(self._old.places) == 1)
                    if pool.place & old or (has_been_switched and pool.paused):
                        self._pools[console, pool.name] = number
                        self.has_paused |= pool.paused
                        self.has_run |= not pool.place & old
                    elif is_namesake and not (pool.place & new or pool.paused or pool.name in held):
                        self._namesakes[console, pool.name] = number
            names = {name for each, name in self._pools if each is console}
            if strict and not names:
                raise Refused(
                    f"no pool of {console.label} leads to the {self._old.word}",
                    f"It has: {some([f'{pool.name} to {pool.shown}' for pool in pools]) or 'no pool'}.",
                    f"Give --{self._old.word} the host and port that PgBouncer uses.",
                )
            if strict and names & held:
                raise Refused(
                    f"the pool {min(names & held)} of {console.label} is in session mode, and has clients",
                    hint="It pauses only once they have left. Stop them, or leave --pgbouncer out.",
                )

    def pause(self, check: Callable[[], None]) -> None:
        self.has_paused = True
        pgbouncer.pause_all(list(self._pools | self._namesakes), check)

    def forward(self, check: Callable[[], None]) -> None:
        """Point the paused pools at the new databases, or raise."""
        self.has_run = True
        self._run(self._new, check)
        self._reload(check)
        for console, pool in self._elsewhere(self._new, check):
            raise Blocked(
                f"after --switch-command, the pool {pool.name} of {console.label} leads to {pool.shown}, "
                f"and not to the {self._new.word}",
                hint="The command must change PgBouncer's configuration file. pgsub reloads that.",
            )

    def finish(self) -> list[Finding]:
        """Once the cutover is done: let the clients go to the new databases. Returns what has gone wrong."""
        try:
            if self._command and (not self._consoles or any(self._elsewhere(self._new))):
                self.forward(lambda: None)
        except Error as error:
            hint = "The cutover is done, so clients that stay behind cannot write. Run the same command again."
            return [warning(error.message, hint), *self._resume(self._new)]
        return self._resume(self._new)

    def back(self) -> list[Finding]:
        """Once the old databases take writes again: return the clients to them. Returns what has gone wrong."""
        findings = []
        if self.has_run:
            try:
                self._run(self._old, lambda: None)
            except Error as error:
                hint = f"See that PgBouncer's configuration file points at the {self._old.word}."
                findings.append(warning(f"to switch back, {error.message}", hint))
            with suppress(Error):  # whatever goes wrong here shows below
                # After a failed command, its file is read only if the pools are wrong anyway.
                if not findings or any(self._elsewhere(self._old)):
                    self._reload(lambda: None)
        findings += self._resume(self._old) if self.has_paused or self.has_run else ()
        self.has_run = False
        return findings

    def end_command(self) -> None:
        if self._running:
            with suppress(ProcessLookupError):
                os.killpg(self._running, signal.SIGKILL)

    def _resume(self, side: _Side) -> list[Finding]:
        findings = []
        deadline = time.monotonic() + _RESUME_SECONDS
        waiting = deque(self._consoles)
        while waiting:
            console = waiting.popleft()
            try:
                findings += self._resume_at(console, side)
            except Error as error:
                if time.monotonic() < deadline:
                    waiting.append(console)
                    time.sleep(0.1)
                else:
                    findings.append(
                        warning(f"pools may still be paused: {error.message}", "RESUME them on the console.")
                    )
        self.has_paused = bool(findings)
        return findings

    def _resume_at(self, console: Console, side: _Side) -> list[Finding]:
        findings = []
        other = self._new if side is self._old else self._old
        for pool in (pool for pool in console.pools() if pool.paused):
            if (number := self._pools.get((console, pool.name))) is not None:
                is_safe = bool(pool.place & side.places[number])
            elif (number := self._namesakes.get((console, pool.name))) is not None:
                is_safe = not pool.place & other.places[number]
            else:
                continue
            if is_safe:
                console.resume(pool.name)
            else:
                message = f"the pool {pool.name} of {console.label} stays paused, since it leads to {pool.shown}"
                findings.append(warning(message, f"Point it at the {side.word}, then RELOAD and RESUME it."))
        return findings

    def _reload(self, check: Callable[[], None]) -> None:
        for console in self._consoles:
            console.ask("RELOAD", check)

    def _elsewhere(self, side: _Side, check: Callable[[], None] = lambda: None) -> Iterator[tuple[Console, Pool]]:
        for console in self._consoles:
            for pool in console.pools(check):
                number = self._pools.get((console, pool.name))
                if number is not None and not pool.place & side.places[number]:
                    yield console, pool

    def _run(self, side: _Side, check: Callable[[], None]) -> None:
        """The command's output goes to stderr, since stdout may be JSON."""
        assert self._command
        process = subprocess.Popen(
            self._command,
            shell=True,
            env=os.environ | side.variables,
            stdin=subprocess.DEVNULL,
            stdout=sys.__stderr__,
            start_new_session=True,
        )
        self._running = process.pid
        try:
            for _ in range(int(_COMMAND_SECONDS * 100)):
                with suppress(subprocess.TimeoutExpired):
                    process.wait(0.01)
                    break
                check()
            else:
                raise Blocked(f"--switch-command has not ended within {_COMMAND_SECONDS:.0f} s")
        finally:
            if process.returncode is None:
                self.end_command()
                process.wait()
            self._running = None
        if process.returncode:
            raise Blocked(f"--switch-command has failed, with exit code {process.returncode}")
