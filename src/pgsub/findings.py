"""What a check has found wrong, with its fix."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from pgsub import causes
from pgsub.errors import Error, Refused

_MOST_LINES = 20
_EVERY_FIX = "Each object has such a fix: see --sql of check or verify."


@dataclass(frozen=True)
class Finding:
    level: Literal["blocker", "warning"]
    message: str
    hint: str = ""
    side: Literal["source", "target"] | None = None  # where the SQL is to run
    sql: str = ""
    database: str = ""  # with --all-databases, unless it is about the whole server

    @property
    def placed_message(self) -> str:
        return f"in database {self.database}: {self.message}" if self.database else self.message

    @property
    def fix(self) -> str:
        return f"{f'Run on the {self.side}: {self.sql}' if self.sql else ''} {self.hint}".strip()

    def __str__(self) -> str:
        """SQL that would fill a screen is left to --sql."""
        is_long = self.sql.count("\n") > _MOST_LINES
        fix = f"--sql of check or verify prints the fix. {self.hint}".strip() if is_long else self.fix
        return self.placed_message + (f"\nHINT: {fix}" if fix else "")


def blocker(message: str, hint: str = "", *, source: str = "", target: str = "") -> Finding:
    return Finding("blocker", message, hint, "source" if source else "target" if target else None, source or target)


def warning(message: str, hint: str = "", *, source: str = "", target: str = "") -> Finding:
    return Finding("warning", message, hint, "source" if source else "target" if target else None, source or target)


def raise_blockers(findings: Sequence[Finding], kind: type[Error] = Refused) -> None:
    blockers = [finding for finding in dict.fromkeys(findings) if finding.level == "blocker"]
    if len(blockers) == 1:
        raise kind(blockers[0].placed_message, hint=blockers[0].fix)
    if blockers:
        raise kind("\n".join([f"{len(blockers)} things stand in the way:", *map(str, summarized(blockers))]))


def summarized(findings: Sequence[Finding]) -> list[Finding]:
    """For a person: one finding for each cause, with the fix of its first object."""
    summary = []
    for group in causes.grouped(findings, lambda finding: f"{finding.level} {finding.message}"):
        first = group[0]
        if len({finding.sql for finding in group}) > 1:
            first = replace(first, hint=f"{first.hint} {_EVERY_FIX}".strip())
        databases = some(list(dict.fromkeys(each.database for each in group if each.database)), 3)
        others = causes.others(list(dict.fromkeys(each.message for each in group)))
        summary.append(replace(first, message=first.message + others, database=databases))
    return summary


def some(names: Sequence[str], most: int = 10) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
