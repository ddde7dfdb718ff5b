"""What a cutover is asked for, and what comes of it."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from pgsub import conninfos
from pgsub.errors import Usage
from pgsub.findings import Finding

DEFAULT_MAX_PAUSE = 60.0


@dataclass
class Cutover:
    """The result of a cutover or a rollback."""

    outcome: str  # done, rehearsed, or undone
    pause_seconds: float | None = None  # for how long the clients could not write, whichever process has ended that
    steps: dict[str, float] = field(default_factory=dict)  # the seconds that each step took
    reverse_command: str | None = None  # The command that streams the reverse subscription. It holds no password.
    warnings: list[Finding] = field(default_factory=list)
    carried_slots: dict[str, str] = field(default_factory=dict)  # up to where each old slot is to be read


@dataclass(frozen=True)
class Options:
    """The keywords of `Subscriber.cutover`."""

    reverse: bool = False
    rehearse: bool = False
    max_pause: float = DEFAULT_MAX_PAUSE
    set_replica_identity: bool = False
    accept_differences: bool = False
    pgbouncers: Sequence[str] = ()
    switch_command: str | None = None
    carry_slots: Sequence[str] = ()

    def __post_init__(self) -> None:
        if not 0 < self.max_pause <= 86400:
            raise Usage("--max-pause must be more than zero seconds, and a day at most")
        if isinstance(self.pgbouncers, str) or isinstance(self.carry_slots, str):
            raise Usage("pgbouncers and carry_slots take a list, not one string")
        if self.pgbouncers and not self.switch_command:
            raise Usage(
                "--pgbouncer needs --switch-command, which points PgBouncer's configuration at the other server"
            )
        for console in self.pgbouncers:
            conninfos.parse(console, "PgBouncer console")
