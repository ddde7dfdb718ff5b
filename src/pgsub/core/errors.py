"""Errors with a message, a detail and a hint, and the one place that decides between retry and stop.

A server's error may quote a row, in any language and with any quotes, so its text is never searched for values. It is
passed on whole where the fields that no translation touches (the SQLSTATE, the source file, whether there is a context)
show that it cannot hold one. Every other error is told in pgsub's own words.
"""

import logging
import re
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Self

import psycopg
from psycopg.errors import Diagnostic


class Error(Exception):
    """Anything that pgsub reports. The text holds no password and no row value other than a conflict's key."""

    exit_code = 1
    constraint: str | None = None  # The name of the violated constraint.
    side: str | None = None  # The server whose connection has failed: "source" or "target".
    routine: str | None = None  # The function in the server's source code that has raised the error.
    findings: Sequence[Any] = ()  # The blockers that have stopped a cutover, a rollback or migrate.

    def __init__(self, message: str, detail: str = "", hint: str = "", sqlstate: str = "") -> None:
        super().__init__(message, detail, hint, sqlstate)
        self.message = message
        self.detail = detail
        self.hint = hint
        self.sqlstate = sqlstate

    def __str__(self) -> str:
        labelled = (("", self.message), ("DETAIL: ", self.detail), ("HINT: ", self.hint))
        return "\n".join(label + text for label, text in labelled if text)

    def within(self, place: str, hint: str = "") -> Self:
        """The same error, saying where it happened."""
        placed = type(self)(f"{place}: {self.message}", self.detail, self.hint or hint, self.sqlstate)
        placed.findings = self.findings
        return placed


class Transient(Error):
    """A retry may help: a lost connection, a timeout, a lock that was not free."""


class Usage(Error):
    """The arguments are wrong."""

    exit_code = 2

    def __init__(self, message: str, detail: str = "", hint: str = "", sqlstate: str = "") -> None:
        super().__init__(hide_passwords(message), detail, hint, sqlstate)


class Blocked(Error):
    """A person is needed. A runner stays up and retries, since it cannot tell when the cause has been fixed."""

    exit_code = 3


class Refused(Blocked):
    """A person is needed, and a runner stops: going on could lose rows or harm the source."""


class ProtocolError(Blocked):
    """The source sent bytes that are not what the protocol describes."""


LOCK_NOT_AVAILABLE = "55P03"
UNIQUE_VIOLATION = "23505"
CHECK_VIOLATION = "23514"
DENIED = "42501"
UNDEFINED = ("42883", "42P01", "42704", "3F000")  # A function, table, other object or schema does not exist.
UNDEFINED_COLUMN = "42703"
FENCED = "25006"

# A retry may help with these: a lost connection, a serialization failure, too many connections, an object in use, a
# lock timeout, operator intervention, a read-only server, and a transaction that was idle for too long.
_TRANSIENT = ("08", "40", "53300", "55006", LOCK_NOT_AVAILABLE, "57", "25006", "25P03")
_WITHHELD = "(value withheld)"

# These source files of the server report on sessions, rights, storage and replication, and never on a value.
_SESSION_FILES = re.compile(
    r"(postgres|utility|aclchk|rls|deadlock|lock|proc|md|fd|mcxt|snapmgr"
    r"|walsender|slot|slotfuncs|logical|logicalfuncs|pgoutput|reorderbuffer|xlogutils|lsyscache|pg_publication)\.c"
)
# These check constraints. Their messages name the table, column and constraint, and their details quote the row.
_CONSTRAINT_FILES = re.compile(
    r"(execMain|execIndexing|execPartition|execExprInterp|domains|ri_triggers|nbtinsert|nbtutils|tuplesort\w*"
    r"|tablecmds|typecmds|partbounds)\.c"
)
# These carry out DDL.
_DDL_FILES = re.compile(r"(\w+cmds|parse_utilcmd|extension|heap|index|trigger|view|reloptions|copy|rewrite\w+)\.c")
# These look up the names in a statement. Other files look up the values of types such as regclass.
_ANALYSIS_FILES = re.compile(r"(analyze|parse_(relation|target|expr|oper|func|coerce|collate|clause))\.c")
# The innermost context of a statement that pgsub runs as a table's owner: the function that does so, or the statement.
_OWN_STATEMENT = re.compile(r"\bpgsub_(execute|read)\(|SELECT pg_catalog\.set_config\('TimeZone'")
# These SQLSTATE classes are about connections, transactions, objects and resources.
_OBJECT_CLASSES = ("08", "0L", "0P", "25", "26", "28", "2B", "3B", "3D", "3F", "40", "42", "53", "55", "57", "58")
# Input functions raise these two for a bad value as well.
_SYNTAX_ERROR = "42601"
_NOT_SUPPORTED = "0A000"
# libpq may put the server's last error among its own words, so only these are taken from it.
_CONNECTION_TROUBLE = re.compile(
    r"server closed the connection unexpectedly|[Cc]onnection (timed out|refused|reset by peer|is closed|is lost)"
    r"|SSL connection has been closed unexpectedly|EOF detected|No route to host|Broken pipe"
)


@contextmanager
def tolerating(*sqlstates: str) -> Iterator[None]:
    """Like `suppress`, for the errors with these SQLSTATEs."""
    try:
        yield
    except Error as error:
        if error.sqlstate not in sqlstates:
            raise


def from_database(error: psycopg.Error, side: str) -> Error:
    """Classify an error of the server or of libpq, and keep row values out of its text."""
    sqlstate = error.sqlstate or ""
    diag = error.diag
    if not sqlstate and not _is_about_the_connection(error):  # Its text may quote a value.
        return Blocked(f"the client library cannot handle what it has for the {side}: {type(error).__name__}")
    if not sqlstate:
        reason = _CONNECTION_TROUBLE.search(str(error))
        lost = Transient(f"lost the connection to the {side}" + (f": {reason[0]}" if reason else ""))
        lost.side = side
        return lost
    message = diag.message_primary or ""
    detail = diag.message_detail or ""
    hint = diag.message_hint or ""
    violation = sqlstate.startswith(("23", "54")) and _CONSTRAINT_FILES.fullmatch(diag.source_file or "")
    if violation:
        if diag.source_function != "_bt_check_unique":  # That one's detail is a conflict's key, which may be shown.
            detail = ""
    elif not _holds_no_value(sqlstate, diag):
        message = _in_own_words(sqlstate, diag)
        detail = ""
        hint = "The server's log has its words, which may quote a row."
    kind = Transient if sqlstate.startswith(_TRANSIENT) else Blocked
    classified = kind(f"{message} (on the {side})", detail, hint, sqlstate)
    classified.constraint = diag.constraint_name if violation else None  # RAISE can put any text there.
    classified.side = side
    classified.routine = diag.source_function
    return classified


def _is_about_the_connection(error: psycopg.Error) -> bool:
    """An error that libpq has put in a result has the plain class."""
    return isinstance(error, psycopg.OperationalError | psycopg.InterfaceError) or type(error) is psycopg.DatabaseError


def _holds_no_value(sqlstate: str, diag: Diagnostic) -> bool:
    file = diag.source_file or ""
    if _SESSION_FILES.fullmatch(file):
        return True
    if _OWN_STATEMENT.search((diag.context or "").partition("\n")[0]) and not sqlstate.startswith("22"):
        return bool(_ANALYSIS_FILES.fullmatch(file) or _DDL_FILES.fullmatch(file))
    if diag.context:
        # The error comes from a line of COPY, a parameter or a function, where any name may be a row's value. Only
        # pgsub's own functions are trusted not to quote one.
        return bool(re.fullmatch(r"pgsub(_(fence|ddl)_\w+)?\.\w+\(.*\)", _raising_function(diag) or ""))
    if sqlstate.startswith("22") and file != "reloptions.c":
        return False
    if _DDL_FILES.fullmatch(file):
        return True
    if sqlstate in (_SYNTAX_ERROR, _NOT_SUPPORTED):
        return diag.statement_position is not None and file.startswith(("scan.", "gram.", "parse_"))
    return sqlstate.startswith(_OBJECT_CLASSES)


def _raising_function(diag: Diagnostic) -> str | None:
    """After RAISE, the context's first line is PL/pgSQL's own, with the function's signature and no argument."""
    if diag.source_function not in ("exec_stmt_raise", "exec_stmt_assert"):
        return None
    signature = re.search(r'[\w."$]+\([^()]*\)', (diag.context or "").partition("\n")[0])
    return signature[0] if signature else None


def _in_own_words(sqlstate: str, diag: Diagnostic) -> str:
    try:
        name = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", psycopg.errors.lookup(sqlstate).__name__).lower().rstrip("_")
    except KeyError:
        name = "error"
    if function := _raising_function(diag):
        return f"the function {function} has raised an error {_WITHHELD}: {name}, SQLSTATE {sqlstate}"
    if name == "internal error":  # pgsub keeps these words for its own bugs.
        name = "error"
    # Most languages keep the form of `COPY table, line 1, column name: "value"`. The value comes after the colon.
    column = re.match(r"COPY [^,:\n]+, \w+ \d+, \w+ ([^:\n]+?)\s?:", diag.context or "")
    where = f", in column {column[1]}" if column else ""
    return f"{name} {_WITHHELD}{where}: SQLSTATE {sqlstate} from {diag.source_function or 'the server'}"


def explain(error: Exception) -> Error:
    """Turn any exception into one that can be shown."""
    if isinstance(error, Error):
        return error
    if isinstance(error, psycopg.Error):
        return from_database(error, "server")
    if isinstance(error, OSError):
        return Blocked(str(error))
    # The exception's own text is left out, since it may hold a value.
    frames = "".join(traceback.format_tb(error.__traceback__))
    logging.getLogger(__name__).debug("Traceback (most recent call last):\n%s%s", frames, type(error).__name__)
    trace = error.__traceback__
    while trace and trace.tb_next:
        trace = trace.tb_next
    where = f" at {trace.tb_frame.f_globals['__name__']}:{trace.tb_lineno}" if trace else ""
    return Blocked(
        f"internal error: {type(error).__name__}{where}",
        hint="This is a bug in pgsub. Please report it, with the traceback that --verbose prints.",
    )


def hide_passwords(text: str) -> str:
    """For a message that may quote a mistyped or misplaced connection string."""
    return re.sub(r"""(?i:(?<=password=))('.*'|[^\s"]+)|(?<=:)(?!//)\S*(?=@)""", "***", text)


def one_line(text: str) -> str:
    return " ".join(text.split())
