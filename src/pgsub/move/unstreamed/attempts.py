"""Runs statements whose failure is worth a warning, and not worth giving up a cutover."""

from collections.abc import Iterator

from psycopg import sql

from pgsub.core.codes import Code
from pgsub.core.errors import Error
from pgsub.core.findings import Finding, warning
from pgsub.pg.sessions import Session


def attempt(target: Session, statement: sql.Composable, what: str) -> Iterator[Finding]:
    """Run a statement under a savepoint of the caller's transaction. Yields a warning if it fails."""
    try:
        with target.atomic():
            target.run(statement)
    except Error as error:
        if target.lost:
            raise
        yield warning(
            Code.LARGE_OBJECT_ACCESS, f"cannot set {what}: {error.message}", target=statement.as_string() + ";"
        )
