"""The result of `check-queries`, and the findings that it makes. No I/O."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from enum import StrEnum, auto

from pgsub.core.codes import DIFFERENCES, Code
from pgsub.core.findings import Finding, accepting, blocker, blocking, counted, warning

_MOST_FINDINGS_OF_A_CODE = 8
_WIDTH = 110


class Obstacle(StrEnum):
    """Why a statement was not tried, or was planned and has no answers to compare."""

    NO_PLAN = auto()
    OPEN_QUOTE = auto()
    TOO_MUCH = auto()
    HIDDEN = auto()
    UNKNOWN_ROLE = auto()
    OTHER_ROLE = auto()
    SOURCE_REFUSES = auto()
    STAYS_BEHIND = auto()
    BUSY = auto()
    OUT_OF_TIME = auto()
    REFUSED = auto()
    NO_VALUES = auto()
    HAS_EFFECT = auto()
    NOT_STREAMED = auto()
    UNDEFINED_ANSWER = auto()
    NO_POSITION = auto()

    @property
    def words(self) -> str:
        return _WORDS[self]


_WORDS = {
    Obstacle.NO_PLAN: "commands with no plan, such as BEGIN or DDL",
    Obstacle.OPEN_QUOTE: "with a quote that is not closed, and so the rest of the file",
    Obstacle.TOO_MUCH: "over 1 MB long, or beyond the 20,000 that are kept",
    Obstacle.HIDDEN: "hidden from pgsub's role (grant it pg_read_all_stats)",
    Obstacle.UNKNOWN_ROLE: "whose role the log does not name (pass --role)",
    Obstacle.OTHER_ROLE: "of a role that pgsub's is no member of, or that lacks TEMPORARY, on either side",
    Obstacle.SOURCE_REFUSES: "refused by the source too",
    Obstacle.STAYS_BEHIND: "on tables that are not part of the move",
    Obstacle.BUSY: "stopped by a lock or by --timeout",
    Obstacle.OUT_OF_TIME: "left when --budget ran out",
    Obstacle.REFUSED: "refused by the target",
    Obstacle.NO_VALUES: "with no values (--log has them)",
    Obstacle.HAS_EFFECT: "writes, or calls of volatile functions",
    Obstacle.NOT_STREAMED: "on rows that the stream does not carry, such as the catalogs'",
    Obstacle.UNDEFINED_ANSWER: "whose answer depends on the clock, the server or the order of equal rows",
    Obstacle.NO_POSITION: "since the source is older than 12, or has been cut over",
}


class Kind(StrEnum):
    REFUSED = auto()
    OTHER_ANSWER = auto()
    OTHER_TYPE = auto()
    WORSE_PLAN = auto()
    MORE_WORK = auto()


_CODES = {
    Kind.REFUSED: Code.STATEMENT,
    Kind.OTHER_ANSWER: Code.ANSWER,
    Kind.OTHER_TYPE: Code.RESULT_TYPE,
    Kind.WORSE_PLAN: Code.PLAN,
    Kind.MORE_WORK: Code.PLAN,
}


@dataclass(frozen=True)
class StatementProblem:
    kind: Kind
    message: str
    cause: str = ""  # the likely one
    source_plan: Sequence[str] = ()  # a line for each node, with no condition, since that may hold a value
    target_plan: Sequence[str] = ()
    example: str = ""  # the statement with its values, if the user has asked for that


@dataclass
class StatementVerdict:
    text: str  # with ? for each value
    role: str
    database: str  # with --all-databases
    calls: int
    milliseconds: float
    share: float = 0.0  # of the source's time, or of the calls if no times are known
    problems: list[StatementProblem] = field(default_factory=list)
    monitoring: bool = False  # whether it has a problem, and uses none of the user's tables and functions
    untried: Obstacle | None = None
    not_run: Obstacle | None = None  # it was tried, and only planned

    def code_of(self, problem: StatementProblem) -> Code:
        return Code.MONITORING if self.monitoring else _CODES[problem.kind]

    def blocks_by(self, problem: StatementProblem) -> bool:
        return self.code_of(problem) in DIFFERENCES

    @property
    def is_blocker(self) -> bool:
        return any(map(self.blocks_by, self.problems))


@dataclass(frozen=True)
class QueryCheck:
    ok: bool  # whether there is no blocker
    tried: int
    run: int  # so many of them were run on both sides, and their answers compared
    tried_share: float
    untried: dict[str, int]  # by obstacle. It also counts what is not listed in `statements`.
    not_run: dict[str, int]
    statements: list[StatementVerdict]  # the heaviest first
    findings: list[Finding]  # the worst few of each kind

    @property
    def coverage(self) -> str:
        total = counted(len(self.statements), "distinct statement")
        return f"tried {self.tried:,} of {total} ({self.tried_share:.0%} of their time), and ran {self.run:,}"

    @property
    def troubled(self) -> list[StatementVerdict]:
        """Blockers first, and monitoring queries last."""
        found = (each for each in self.statements if each.problems)
        return sorted(found, key=lambda each: (not each.is_blocker, each.monitoring))


def result(verdicts: list[StatementVerdict], passed_over: Counter[Obstacle], accepted: Collection[Code]) -> QueryCheck:
    milliseconds, calls = sum(each.milliseconds for each in verdicts), sum(each.calls for each in verdicts)
    for each in verdicts:
        each.share = each.milliseconds / milliseconds if milliseconds else each.calls / (calls or 1)
    verdicts = sorted(verdicts, key=lambda each: (-each.share, -each.calls))
    tried = [each for each in verdicts if not each.untried]
    untried = passed_over + Counter(each.untried for each in verdicts if each.untried)
    not_run = Counter(each.not_run for each in tried if each.not_run)
    findings = accepting(_findings(verdicts), accepted)
    return QueryCheck(
        not blocking(findings),
        len(tried),
        len(tried) - not_run.total(),
        sum(each.share for each in tried),
        {str(obstacle): count for obstacle, count in untried.most_common()},
        {str(obstacle): count for obstacle, count in not_run.most_common()},
        verdicts,
        findings,
    )


def shortened(line: str) -> str:
    """The middle goes, since a query's tables and conditions are at its end."""
    return line if len(line) <= _WIDTH else f"{line[: _WIDTH // 2 - 5]} ... {line[-_WIDTH // 2 :]}"


def _findings(verdicts: list[StatementVerdict]) -> Iterator[Finding]:
    seen: Counter[Code] = Counter()
    for verdict in verdicts:
        for problem in verdict.problems:
            code = verdict.code_of(problem)
            seen[code] += 1
            if seen[code] <= _MOST_FINDINGS_OF_A_CODE:
                place = f"in database {verdict.database}: " if verdict.database else ""
                message = f"{place}{problem.message}\n{shortened(verdict.text)}"
                yield (blocker if code in DIFFERENCES else warning)(code, message, problem.cause)
    for code, count in seen.items():
        if count > _MOST_FINDINGS_OF_A_CODE:
            more = counted(count - _MOST_FINDINGS_OF_A_CODE, "more statement")
            yield (blocker if code in DIFFERENCES else warning)(
                code, f"{more} of this kind", "pgsub check-queries --json lists them."
            )
