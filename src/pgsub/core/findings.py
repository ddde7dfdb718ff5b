"""What a check has found wrong, with its fix."""

import logging
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from pgsub.core import causes
from pgsub.core.codes import DIFFERENCES, Code
from pgsub.core.errors import Error, Refused

log = logging.getLogger(__name__)

Side = Literal["source", "target"] | None

_MOST_LINES = 20
_EVERY_FIX = "Each object has such a fix: see --sql of check or verify."


@dataclass(frozen=True)
class Finding:
    level: Literal["blocker", "warning"]
    code: Code
    message: str
    hint: str = ""
    side: Side = None  # where the SQL is to run
    sql: str = ""
    database: str = ""  # with --all-databases, unless it is about the whole server
    accepted: bool = False  # whether it is a warning only because the user has accepted its code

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


def blocker(code: Code, message: str, hint: str = "", *, source: str = "", target: str = "") -> Finding:
    side: Side = "source" if source else "target" if target else None
    return Finding("blocker", code, message, hint, side, source or target)


def warning(code: Code, message: str, hint: str = "", *, source: str = "", target: str = "") -> Finding:
    return replace(blocker(code, message, hint, source=source, target=target), level="warning")


def blocking(findings: Iterable[Finding]) -> list[Finding]:
    return [finding for finding in dict.fromkeys(findings) if finding.level == "blocker"]


def raise_blockers(findings: Sequence[Finding], kind: type[Error] = Refused, hint: str = "") -> None:
    blockers = blocking(findings)
    if len(blockers) == 1:
        raise kind(blockers[0].placed_message, hint=f"{blockers[0].fix} {hint}".strip())
    if blockers:
        lines = [f"{len(blockers)} things stand in the way:", *map(str, summarized(blockers))]
        raise kind("\n".join(lines), hint=hint)


def accepting(findings: Iterable[Finding], accepted: Collection[Code]) -> list[Finding]:
    return [
        replace(each, level="warning", accepted=True) if each.level == "blocker" and each.code in accepted else each
        for each in findings
    ]


def require_accepted(findings: Iterable[Finding], accepted: Collection[Code]) -> list[Finding]:
    """Raise unless every blocker is of an accepted kind. Returns the findings, all of which are warnings then."""
    found = accepting(findings, accepted)
    try:
        coded = [replace(each, message=f"{each.message} [{each.code}]") for each in found]
        raise_blockers(coded, hint=how_to_accept(found))
    except Refused as error:
        error.findings = blocking(found)
        raise
    return found


def how_to_accept(findings: Iterable[Finding]) -> str:
    codes = sorted({finding.code for finding in blocking(findings)} & DIFFERENCES)
    return f"To move regardless: --accept {','.join(codes)} (or --accept-differences)" if codes else ""


def _one_for_each_fix(findings: Sequence[Finding]) -> Iterator[Finding]:
    groups: dict[object, list[Finding]] = {}
    for each in findings:
        # Where no SQL is safe to run as it is, the hint has the way to a right.
        fix = each.sql or (each.hint if each.code in (Code.PRIVILEGE, Code.REVERSE) else "")
        groups.setdefault((each.level, each.side, fix, each.database) if fix else each, []).append(each)
    for first, *rest in groups.values():
        yield replace(first, message=first.message + f"\nThe same fix serves {len(rest):,} more." * bool(rest))


def summarized(findings: Sequence[Finding]) -> list[Finding]:
    """For a person: one finding for each cause, with the fix of its first object."""
    summary = []
    for group in causes.grouped(
        _one_for_each_fix(findings), lambda finding: f"{finding.level} {finding.code} {finding.message}"
    ):
        first = group[0]
        if len({finding.sql for finding in group}) > 1:
            first = replace(first, hint=f"{first.hint} {_EVERY_FIX}".strip())
        databases = some(list(dict.fromkeys(each.database for each in group if each.database)), 3)
        others = causes.others(list(dict.fromkeys(each.message for each in group)))
        summary.append(replace(first, message=first.message + others, database=databases))
    return summary


def log_summary(findings: Sequence[Finding]) -> None:
    for finding in summarized(findings):
        log.warning("%s", finding)


def some(names: Sequence[str], most: int = 10) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
