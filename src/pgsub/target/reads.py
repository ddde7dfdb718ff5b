"""Reads a table, on either side, without lending pgsub's rights to code that its owner has written.

Planning a query can run such code (see planning.py). Where it may, the query runs inside a SECURITY DEFINER function of
the owner. That is a whole barrier here: the code cannot change its role, the transaction only reads, the query is its
last statement, and its rollback undoes any setting. The function is made inside that transaction, so no other session
ever sees it, and no other owner's code can call it.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

from psycopg import sql

from pgsub.core.codes import Code
from pgsub.core.errors import FENCED, Blocked, Error
from pgsub.core.findings import Finding, raise_blockers, some
from pgsub.pg.sessions import Session
from pgsub.target import planning
from pgsub.target.owners import TRUSTED

_OWNER = f"""
    SELECT relowner::regrole::text AS label, oid::regclass::text AS table, quote_ident(current_user) AS user,
           pg_has_role(relowner, 'MEMBER') AS assumable, {TRUSTED.format("relowner")} AS trusted,
           NOT pg_is_in_recovery() AND has_table_privilege(relowner, oid, 'SELECT')
               AND has_schema_privilege(relowner, relnamespace, 'USAGE')
               AND (NOT (relrowsecurity AND relforcerowsecurity)
                    OR (SELECT rolbypassrls FROM pg_roles WHERE oid = relowner)) AS can_read
    FROM pg_class WHERE oid = $1"""
# Event triggers are for the application's DDL. Where they cannot be silenced, what they write is rolled back.
_SILENCE = """DO $$ BEGIN SET LOCAL session_replication_role = replica;
              EXCEPTION WHEN insufficient_privilege THEN END $$"""
# Ends the part of a transaction that may write. The planner must not evaluate a table's checks either.
SEAL = "SET TRANSACTION READ ONLY; SET LOCAL constraint_exclusion = off"
_READ = "pg_temp.pgsub_read(pg_catalog.text)"
_READ_BODY = "RETURNS SETOF record LANGUAGE plpgsql AS 'BEGIN RETURN QUERY EXECUTE $1; END'"


@dataclass(frozen=True)
class AccessPath:
    """How queries on one table are run."""

    owner: str | None = None  # Queries run as this role, or else as pgsub's.
    refusal: Finding | None = None  # This says why no query may be run.
    needs_path: str | None = None  # The table's name, if a function in its indexes needs the database's search path.

    def prepare(self, session: Session) -> None:
        """Set up what `wrap` needs, inside a transaction that can still write and that will be rolled back."""
        if self.owner:
            create_definer(session, _READ, _READ_BODY, self.owner)
        if self.needs_path:
            # The planner inlines such a function once, and keeps the result. So no query of pgsub's needs that path.
            with session.atomic(keep=False):
                session.run(f"{SEAL}; SET LOCAL search_path TO DEFAULT")
                session.run(self.wrap(sql.SQL(f"SELECT true FROM ONLY {self.needs_path} LIMIT 0"), ["pg_catalog.bool"]))

    @property
    def preparation(self) -> list[Callable[[Session], None]]:
        return [self.prepare] if self.owner or self.needs_path else []

    def wrap(self, query: sql.Composable, types: Sequence[str]) -> sql.Composable:
        """Return the query as it must be sent, or raise the refusal. `types` are those of the query's columns."""
        raise_blockers([self.refusal] if self.refusal else [], Blocked)
        if not self.owner:
            return query
        columns = ", ".join(f"column{number} {name}" for number, name in enumerate(types))
        return sql.SQL("SELECT * FROM pg_temp.pgsub_read({}) AS ({})").format(query.as_string(), sql.SQL(columns))


DIRECT = AccessPath()


def create_definer(session: Session, signature: str, definition: str, owner: str) -> None:
    session.run(
        f"""{_SILENCE}; CREATE FUNCTION {signature} {definition} SECURITY DEFINER;
            ALTER FUNCTION {signature} OWNER TO {owner}"""
    )


def lock(*labels: str) -> str:
    """SQL that takes a reader's locks and plans nothing. LOCK TABLE is refused to a role that may read only columns."""
    tables = ", ".join(f"ONLY {label} t{number}" for number, label in enumerate(labels))
    return f"PREPARE pgsub_lock AS SELECT FROM {tables}; DEALLOCATE pgsub_lock"


def access(session: Session, relid: int) -> AccessPath:
    """Decide how to query a table. Call it outside a transaction and just before the read, so that it is current."""
    functions = planning.functions(session, [relid])
    inlined = planning.inlined(session, [relid])
    if not functions and not inlined:
        return DIRECT
    (owner,) = session.rows(_OWNER, relid)
    if not functions and _is_planned(session, owner.table):
        return DIRECT
    needs_path = owner.table if inlined else None
    if owner.trusted:
        return AccessPath(needs_path=needs_path)
    if (
        owner.can_read
        and owner.assumable
        and _works(session, as_owner := AccessPath(owner.label, needs_path=needs_path))
    ):
        return as_owner
    labels = [function.label for function in functions if not function.trusted] if functions else inlined
    if not labels:
        return DIRECT
    message = (
        f"a query on {owner.table} on the {session.side} may run {some(labels)} with the rights of {owner.user}, "
        f"and pgsub cannot read as the table's owner {owner.label} there"
    )
    hint = "A function then always runs as its own owner. If the other side has it, alter it there too."
    if owner.can_read and not owner.assumable:
        hint += f" Or: GRANT {owner.label} TO {owner.user};"
    fix = " ".join(f"ALTER FUNCTION {label} SECURITY DEFINER;" for label in labels)
    return AccessPath(refusal=Finding("blocker", Code.OWNERS_CODE, message, hint, session.side, fix))


def _is_planned(session: Session, label: str) -> bool:
    with suppress(Blocked):
        session.run(f"SELECT FROM ONLY {label} LIMIT 0")
        return True
    return False


def _works(session: Session, wanted: AccessPath) -> bool:
    """Try reading as the owner, since a privilege may be lacking or an event trigger may object."""
    try:
        with session.atomic(keep=False):
            wanted.prepare(session)
    except Error as error:
        if isinstance(error, Blocked) or error.sqlstate == FENCED:
            return False
        raise
    return True


def has_rows(session: Session, label: str, lock_timeout: str = "0") -> bool:
    """Return whether a table or any of its partitions has a row. Call it outside a transaction.

    Inheritance children do not count.
    """
    members = session.rows(
        """SELECT oid, oid::regclass::text AS label, relkind = 'p' AS partitioned FROM pg_class WHERE oid IN (
               WITH RECURSIVE tree (oid) AS (
                   SELECT $1::regclass::oid UNION ALL
                   SELECT inhrelid FROM tree JOIN pg_class c ON c.oid = tree.oid JOIN pg_inherits ON inhparent = c.oid
                   WHERE relkind = 'p')
               TABLE tree) ORDER BY oid <> $1::regclass""",
        label,
    )

    def query_finds_row(table: str, table_access: AccessPath) -> bool:
        with session.atomic(keep=False):
            session.set_local(lock_timeout=lock_timeout)
            table_access.prepare(session)
            session.run(SEAL)
            return bool(session.value(table_access.wrap(sql.SQL(f"SELECT true FROM {table} LIMIT 1"), ["bool"])))

    relids = [member.oid for member in members]
    if not planning.functions(session, relids) and not planning.inlined(session, relids):
        return query_finds_row(label if members[0].partitioned else f"ONLY {label}", DIRECT)
    for leaf in (member for member in members if not member.partitioned):  # Each may have another owner.
        table_access = access(session, leaf.oid)
        found = (
            _copy_finds_row(session, leaf.label, lock_timeout)
            if table_access.refusal
            else query_finds_row(f"ONLY {leaf.label}", table_access)
        )
        if found:
            return True
    return False


def _copy_finds_row(session: Session, label: str, lock_timeout: str) -> bool:
    """COPY of a whole table is not planned. It has no LIMIT, so it is cancelled at its first row."""
    found = False
    with session.atomic(keep=False):
        session.set_local(lock_timeout=lock_timeout)
        with suppress(_Enough), session.conn.cursor().copy(session.encode(f"COPY {label} TO STDOUT")) as rows:
            if found := bool(rows.read()):
                raise _Enough
    return found


class _Enough(Exception):
    pass
