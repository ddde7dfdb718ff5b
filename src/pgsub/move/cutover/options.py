"""What a cutover is asked for, and what comes of it."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from pgsub.core import codes
from pgsub.core.codes import Code
from pgsub.core.errors import Usage
from pgsub.core.findings import Finding
from pgsub.pg import conninfos

DEFAULT_MAX_PAUSE = 60.0


@dataclass
class Database:
    """One side of a move. `name` is empty if several databases move."""

    host: str
    port: int
    name: str
    version: str
    system_identifier: str


@dataclass
class Verified:
    """What `migrate` has found when it compared every row."""

    equal: bool
    lsn: str
    tables: int
    rows: int


@dataclass
class Cutover:
    """The result of a cutover or a rollback, and a record of it."""

    outcome: str  # done, rehearsed, or undone
    pause_seconds: float | None = None  # for how long the clients could not write, whichever process has ended that
    steps: dict[str, float] = field(default_factory=dict)  # the seconds that each step took
    reverse_command: str | None = None  # The command that streams the reverse subscription. It holds no password.
    warnings: list[Finding] = field(default_factory=list)
    carried_slots: dict[str, str] = field(default_factory=dict)  # up to where each old slot is to be read
    source: Database | None = None  # the side that the application has left
    target: Database | None = None
    started_at: str | None = None  # in ISO 8601, as are the next two
    paused_at: str | None = None
    finished_at: str | None = None
    source_lsn: str | None = None  # up to where the source's WAL was drained
    target_lsn: str | None = None  # where the target's WAL stood then
    verify: Verified | None = None
    deletions: list[str] = field(default_factory=list)  # SQL that would delete a tenant's rows where they have left

    @property
    def accepted(self) -> list[str]:
        return sorted({finding.code for finding in self.warnings if finding.accepted})


@dataclass(frozen=True)
class CutoverOptions:
    """The keywords of `Subscriber.cutover`."""

    reverse: bool = False
    rehearse: bool = False
    max_pause: float = DEFAULT_MAX_PAUSE
    set_replica_identity: bool = False
    accept_differences: bool = False
    accept: Sequence[str] = ()
    pgbouncers: Sequence[str] = ()
    switch_command: str | None = None
    carry_slots: Sequence[str] = ()

    @property
    def accepted(self) -> frozenset[Code]:
        return codes.accepted(self.accept, self.accept_differences)

    def __post_init__(self) -> None:
        codes.accepted(self.accept, self.accept_differences)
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
