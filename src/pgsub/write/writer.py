"""A connection that writes rows to the target's tables.

It runs in replica mode where its role may, so that ordinary triggers and foreign keys do not act a second time on
replicated rows. Where it may not, tables that have them are refused.
"""

import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Self

from psycopg import sql

from pgsub.core.codes import Code
from pgsub.core.errors import DENIED, Blocked, tolerating
from pgsub.core.findings import Finding, blocker, raise_blockers, some
from pgsub.pg.sessions import Endpoints, Session, commas, identifiers
from pgsub.state.store import Rel, Subscription
from pgsub.target import settings
from pgsub.target.catalog import STAMP, STAMP_WITHOUT_TYPES, TableName, TargetTable, describe, pinned_by_others
from pgsub.write import origins, write_context
from pgsub.write.sharing import require_separable
from pgsub.write.write_context import PLAIN, WriteContext, owner_findings

# The subqueries hide the arrays' lengths from the planner, which would otherwise plan this anew for each batch.
UNALTERED = STAMP.format(members="(SELECT $1::oid[])", types="(SELECT $2::oid[])") + " = $3::numeric"
UNALTERED_WITHOUT_TYPES = STAMP_WITHOUT_TYPES.format(members="(SELECT $1::oid[])") + " = $3::numeric"
BINARY_HEADER = b"PGCOPY\n\xff\r\n\0" + bytes(8)
BINARY_TRAILER = b"\xff\xff"


def enter_replica_mode(target: Session) -> bool:
    """Silence ordinary triggers, rules and foreign keys, if the role may. Its settings may have done so already."""
    if target.value("SHOW session_replication_role") == "replica":
        return True
    with tolerating(DENIED):
        target.run("SET session_replication_role = replica")
        return True
    return False


def can_enter_replica_mode(target: Session) -> bool:
    with target.atomic(keep=False):
        return enter_replica_mode(target)


def way_to_replica_mode(session: Session) -> tuple[str, str, str]:
    """The session's role, a hint, and the SQL if any is safe to run as it is."""
    role, database = session.rows("SELECT quote_ident(session_user) AS r, quote_ident(current_database()) AS d")[0]
    if session.major >= 15:
        return role, "That takes an administrator.", f"GRANT SET ON PARAMETER session_replication_role TO {role};"
    hint = (
        f"Before version 15 that takes a role that only pgsub uses, such as a new member of {role}, since all its "
        f"sessions then write without triggers and foreign keys. An administrator gives it that on the {session.side} "
        f"by ALTER ROLE ... IN DATABASE {database} SET session_replication_role = replica."
    )
    return role, hint, ""


def unsilenced_finding(target: Session, table: TargetTable) -> Finding:
    role, hint, fix = way_to_replica_mode(target)
    return blocker(
        Code.PRIVILEGE,
        f"{table.label} on the target has triggers or foreign keys that {role} cannot silence, and they would act a "
        f"second time on replicated changes: {some(table.unsilenced)}",
        f"{hint} Or drop them until cutover.",
        target=fix,
    )


def missing_table_error(rel: Rel) -> Blocked:
    return Blocked(
        f"the target has no table {rel.target.schema}.{rel.target.name}",
        hint=f"Create it and run: pgsub resync {rel.argument}. Or stop replicating it: pgsub remove {rel.argument}",
    )


class Writer(Session):
    """A session on the target whose commits do not wait for the disk, unless a transaction asks for that."""

    def __init__(self, endpoints: Endpoints, role: str, encoding: str) -> None:
        # The server reads nothing while it waits for a lock, which is no reason to hang up.
        super().__init__(
            endpoints.target_conninfo,
            "target",
            endpoints.application(role),
            client_encoding=encoding,
            tcp_user_timeout="0",
        )
        self.pin(synchronous_commit="off")
        if self.major >= 14:
            self.set(client_connection_check_interval="1s")  # This ends the index build of a dead worker.
        self.replica = enter_replica_mode(self)
        began = time.monotonic()
        self.run("SELECT")
        self.round_trip = time.monotonic() - began
        self.endpoints = endpoints
        self.has_origin = False
        self.mark = ""  # Where it has no origin, this statement must begin each transaction that writes rows.

    def serving(self, subscription: Subscription) -> Self:
        """Let the subscription write through the fence on its target."""
        self.set(**{"pgsub.pass": subscription.fence_password})
        return self

    def replicating(self, subscription: Subscription) -> Self:
        """Mark what it writes from now on as replicated (origins.py)."""
        self.has_origin = origins.take(self, is_two_way=subscription.definition.local_only)
        if not self.has_origin and origins.needs_message(self):
            self.mark = origins.MESSAGE
        return self

    def leave(self) -> None:
        """Close the connection, and leave no origin behind."""
        if self.has_origin and not self.lost:
            origins.give_back(self)
        self.close()

    @contextmanager
    def atomic(self, *, durable: bool = False, keep: bool = True) -> Iterator[None]:
        """A session with an origin must give each commit a time, or that would get the last one again."""
        first = origins.COMMIT_TIME.format("pg_catalog.now()") if self.has_origin else self.mark
        is_nested = self._is_in_transaction
        with super().atomic(durable=durable, keep=keep):
            if first and not is_nested:
                self.run(first)
            yield

    def describe(self, rels: Iterable[Rel]) -> dict[TableName, TargetTable]:
        return describe(self, {rel.target for rel in rels}, self.replica)

    def require(self, rel: Rel, table: TargetTable | None) -> TargetTable:
        """Raises unless rows may be written to the table."""
        if table is None:
            raise missing_table_error(rel)
        if table.unsilenced:
            raise_blockers([unsilenced_finding(self, table)], Blocked)
        raise_blockers(list(owner_findings(self, table, rel.source.published)), Blocked)
        return table

    def context(self, rel: Rel, table: TargetTable) -> WriteContext:
        raise_blockers(list(settings.money_findings(self)), Blocked)
        return write_context.of(rel, table, settings.of(self))

    @property
    def currency(self) -> str:
        """The lc_monetary in which the source must write the rows that are meant for this session."""
        return settings.of(self).currency

    @contextmanager
    def within(self, context: WriteContext) -> Iterator[None]:
        """Enter a context, inside a transaction. After an error it is not left, so the caller must roll back."""
        if context.enter:
            self.run("; ".join(context.enter))
        yield
        if context.leave:
            self.run("; ".join(context.leave))

    def write(self, context: WriteContext, statement: sql.Composable) -> int:
        with self.within(context):
            return self.run(context.wrap(statement.as_string()))

    def lock(self, rel: Rel, table: TargetTable) -> TargetTable:
        """Keep anyone from giving the table new code until the transaction ends. Returns the table as it then is."""
        if self.lock_unaltered([table]):
            return table
        return self.require(rel, self.describe([rel]).get(rel.target))

    def lock_unaltered(self, tables: Sequence[TargetTable]) -> bool:
        """Lock the tables in the same way, and return whether all are still as described."""
        self.run(lock_tables(tables))
        members = [oid for table in tables for oid in table.members]
        types = [oid for table in tables for oid in table.types]
        return bool(self.value(f"SELECT {UNALTERED}", members, types, sum(table.stamp for table in tables)))

    def empty(
        self, tables: Sequence[tuple[Rel, TargetTable]], *, truncate: bool, restart: bool = False, chunks: bool = False
    ) -> None:
        """Remove the rows that come from these source tables, and never those of any other."""
        tables = [(rel, table) for rel, table in tables if not rel.merges]
        require_separable(self, [rel for rel, _ in tables], chunks=chunks)
        tables = [(rel, self.lock(rel, table)) for rel, table in tables]
        by_context: defaultdict[WriteContext, list[TargetTable]] = defaultdict(list)
        for rel, table in tables:
            if truncate and rel.scope is None and not rel.bounds:  # TRUNCATE runs no code unless a trigger fires.
                by_context[self.context(rel, table) if table.firing_triggers else PLAIN].append(table)
        truncated: set[int] = set()
        for context, whole in by_context.items():
            referenced = pinned_by_others(self, whole)  # TRUNCATE would refuse these, so they get a DELETE.
            if free := {table.oid: table.only for table in whole if table.oid not in referenced}:
                options = sql.SQL(" RESTART IDENTITY" if restart else "")
                self.write(context, sql.SQL("TRUNCATE {}{}").format(commas(free.values()), options))
                truncated.update(free)
        for rel, table in tables:
            if table.oid not in truncated:
                delete = sql.SQL("DELETE FROM {} WHERE {}").format(table.only, sql.SQL(rel.bounds or "true"))
                self.write(self.context(rel, table) if table.has_code or rel.bounds else PLAIN, delete)
                if restart and rel.scope is None and not rel.bounds:
                    self._restart_sequences(table)

    def _restart_sequences(self, table: TargetTable) -> None:
        for schema, name in self.rows(
            """SELECT nspname, relname FROM pg_catalog.pg_depend JOIN pg_catalog.pg_class s ON s.oid = objid
               JOIN pg_catalog.pg_namespace n ON n.oid = relnamespace
               WHERE relkind = 'S' AND classid = s.tableoid AND refclassid = s.tableoid AND refobjid = $1""",
            table.oid,
        ):
            self.run(sql.SQL("ALTER SEQUENCE {} RESTART").format(sql.Identifier(schema, name)))


def lock_tables(tables: Iterable[TargetTable]) -> sql.Composable:
    return sql.SQL("LOCK TABLE {} IN ROW EXCLUSIVE MODE").format(commas(table.only for table in tables))


def unnested(values: Iterable[object]) -> sql.Composable:
    """SQL for a set of bytea. All but bytes is NULL. psycopg's own literal would double each apostrophe in them."""
    in_hex = ",".join([rf"\\x{value.hex()}" if isinstance(value, bytes) else "NULL" for value in values])
    return sql.SQL("pg_catalog.unnest({}::pg_catalog.bytea[])").format(f"{{{in_hex}}}")


def as_text(data: sql.Composable, encoding: str) -> sql.Composable:
    """SQL for a bytea of the stream as text. The way through cstring drops the collation of the encoding's name."""
    return sql.SQL("pg_catalog.textin(pg_catalog.textout(pg_catalog.convert_from({}, {})))").format(data, encoding)


def copy_from(table: sql.Composable, columns: Sequence[str], binary: bool) -> sql.Composable:
    query = sql.SQL("COPY {} ({}) FROM STDIN (FORMAT {})")
    return query.format(table, identifiers(columns), sql.SQL("binary" if binary else "text"))
