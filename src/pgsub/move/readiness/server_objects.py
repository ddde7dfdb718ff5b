"""What pg_dumpall finds on a server besides its roles: security labels, and grants on parameters and tablespaces.

No list of kinds is kept. A statement that only the source's dump has is run on the target, or else reported.
"""

import re
from collections.abc import Collection, Iterator

from psycopg import sql

from pgsub.core.codes import Code
from pgsub.core.errors import Blocked
from pgsub.core.findings import Finding, blocker, some, warning
from pgsub.pg.sessions import Endpoints, Session
from pgsub.schema.archive.dumper import Dumper

_NAME = r'"(?:[^"]|"")*"'
_STATEMENT = re.compile(rf"""(?:--.*|\\.*|\s)*+((?:'[^']*'|{_NAME}|[^;'"])++);""")
# The package `roles` has these, and can tell a difference from another way of printing them.
_OF_ROLES = re.compile(rf'(SET|RESET|(CREATE|ALTER|COMMENT ON) ROLE) |GRANT {_NAME} TO (?!"pg_)')
_OF_PLACEMENT = re.compile(r"(CREATE|ALTER|COMMENT ON) TABLESPACE ")  # these are about the machine's disks
_OPTIONS = re.compile(rf"(?<=\") WITH INHERIT TRUE(?= GRANTED|$)| GRANTED BY {_NAME}$")
_TABLESPACES = "SELECT spcname FROM pg_tablespace"
_NOT_LOADED = "22023"


def _statements(dumper: Dumper, session: Session) -> list[str]:
    found = _STATEMENT.findall(dumper.read_server(session))
    return [_OPTIONS.sub("", each) for each in found if not (_OF_ROLES.match(each) or _OF_PLACEMENT.match(each))]


def names_any(statement: str, names: Collection[str]) -> bool:
    return any(sql.Identifier(name).as_string() in statement for name in names)


def lacking(endpoints: Endpoints, source: Session, target: Session) -> list[str]:
    dumper = Dumper.between(endpoints, source, target)
    absent = set(source.column(_TABLESPACES)).difference(target.column(_TABLESPACES))
    wanted = [each for each in _statements(dumper, source) if not (" TABLESPACE " in each and names_any(each, absent))]
    present = set(_statements(dumper, target)) if wanted else set()
    return [each for each in wanted if each not in present]


def carry(source: Session, target: Session, statement: str) -> Iterator[Finding]:
    """Inside the target's open transaction."""
    try:
        with target.atomic():
            target.run(sql.SQL(statement))
    except Blocked as error:
        yield report(source, statement, f": {error.message}")


def report(source: Session, statement: str, why: str = "") -> Finding:
    level = blocker if _has_effect(source, statement) else warning
    return level(Code.SERVER_OBJECT, f"the target's server lacks {statement}{why}", target=f"{statement};")


def _has_effect(source: Session, statement: str) -> bool:
    """A label means nothing where its provider is not loaded, which the server says before it looks for the object."""
    if label := re.match(rf"SECURITY LABEL FOR {_NAME}", statement):
        try:
            with source.atomic(keep=False):
                source.run(sql.SQL(f'{label[0]} ON ROLE "pg_ no such role" IS NULL'))
        except Blocked as error:
            return error.sqlstate != _NOT_LOADED
    return True


def tablespaces(source: Session, target: Session, databases: Collection[str]) -> Iterator[Finding]:
    """Objects whose tablespace the target lacks go to its default one."""
    query = """SELECT spcname FROM pg_tablespace t WHERE spcname !~ '^pg_' AND (
                   $2 OR oid IN (SELECT reltablespace FROM pg_class)
                   OR oid IN (SELECT dattablespace FROM pg_database WHERE datname = ANY ($1))) ORDER BY 1"""
    used = source.column(query, list(databases), len(databases) > 1)
    if absent := [name for name in used if name not in target.column(_TABLESPACES)]:
        message = f"the target lacks these tablespaces, so their objects go to its default one: {some(absent)}"
        yield warning(Code.TUNING, message, "Create them before the copy, if that disk is too small or too slow.")
