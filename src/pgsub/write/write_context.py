"""What surrounds the statements that write to a table: the application's settings, and no more than its owner's rights.

A table with no code is written with pgsub's own rights, since nothing runs that could use them. Between two servers
whose settings are the ones that pgsub pins, its context is empty and costs nothing.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from psycopg import sql
from psycopg.postgres import types as builtin

from pgsub.core.codes import Code
from pgsub.core.findings import Finding, blocker
from pgsub.pg.sessions import Session, set_config
from pgsub.state.store import Rel
from pgsub.target import owners, settings
from pgsub.target.catalog import TargetTable
from pgsub.target.settings import SessionSettings

_ZONED = {oid for name in ("timestamptz", "timetz") for oid in (builtin[name].oid, builtin[name].array_oid)}

# Finds which of pgsub's role and the owner $1 lack the TEMPORARY privilege. A superuser needs it for neither, since it
# can give a temporary table to any role.
_LACK_TEMPORARY = """
    SELECT quote_ident(current_user) AS user, quote_ident(current_database()) AS database, ARRAY(
        SELECT quote_ident(rolname) FROM pg_roles
        WHERE (oid = $1 OR rolname = current_user) AND NOT has_database_privilege(oid, current_database(), 'TEMPORARY')
          AND NOT (SELECT rolsuper FROM pg_roles WHERE rolname = current_user)) AS lacking"""


@dataclass(frozen=True, eq=False)
class WriteContext:
    """The statements to run before and after a table's writes, in their transaction."""

    enter: Sequence[str] = ()
    leave: Sequence[str] = ()
    owner: int = 0  # Each statement runs as this role, since it may call that role's code. Zero means pgsub's role.
    preamble: str = ""  # This precedes each statement that runs as the owner.
    exclusive: bool = False  # Entering alters the table, which only one transaction at a time can do.
    defers: bool = False  # A deferred trigger may be left waiting for the commit.

    def wrap(self, statement: str, types: Sequence[int] = ()) -> str:
        return owners.call(self.owner, self.preamble + statement, types).as_string() if self.owner else statement


PLAIN = WriteContext()


def of(rel: Rel, table: TargetTable, known: SessionSettings) -> WriteContext:
    """A table that pgsub has created gets the source's settings, and one of the user's own gets the target's."""
    has_code = _runs_code(table, rel.source.published)
    values = known.source if rel.created else known.target
    wanted = {name: values[name] for name in (settings.FOR_FUNCTIONS if has_code else settings.FOR_EXPRESSIONS)}
    is_utc_anyway = wanted["TimeZone"] == "Etc/UTC" and not has_code  # Only code could tell the two names apart.
    if is_utc_anyway or _gains_a_time_zone(rel, table):
        wanted["TimeZone"] = known.pinned["TimeZone"]  # In UTC no hour is missing, and none comes twice.
    if has_code and not table.owner.trusted:
        return _as_owner(table, wanted, known)
    differing = settings.differences(wanted, known.pinned)
    if not differing:
        return PLAIN
    pinned = {name: known.pinned[name] for name in differing}
    return WriteContext([_set(differing)], [_set(pinned)], defers=has_code and bool(table.deferred))


def _as_owner(table: TargetTable, wanted: dict[str, str], known: SessionSettings) -> WriteContext:
    """Return the context in which statements run as the table's owner.

    The owner may lack a privilege on its own table, or be subject to row security. That is lifted and restored within
    one transaction, so no other session sees it.
    """
    owner = table.owner
    schema = sql.Identifier(table.schema).as_string()
    grants = [f"USAGE ON SCHEMA {schema}"] if owner.lacks_schema else []
    grants += [f"{', '.join(owner.lacking)} ON {table.label}"] if owner.lacking else []
    enter = [f"GRANT {grant} TO {owner.label}" for grant in grants]
    leave = [f"REVOKE {grant} FROM {owner.label}" for grant in grants]
    if owner.rows_hidden:
        enter.append(f"ALTER TABLE {table.label} NO FORCE ROW LEVEL SECURITY")
        leave.append(f"ALTER TABLE {table.label} FORCE ROW LEVEL SECURITY")
    exclusive = bool(enter)
    if table.deferred:
        # At the commit such a trigger would run with pgsub's rights, so the server refuses to defer it.
        enter.append(f"SET CONSTRAINTS {', '.join(table.deferred)} IMMEDIATE")
    # The parameters become literals outside the owner's statement, and money must be read as it was written.
    enter += [owners.INSTALL, _set({"lc_monetary": known.currency})]
    leave.append(_set({"lc_monetary": known.pinned["lc_monetary"]}))
    return WriteContext(enter, leave, owner.oid, f"{_set(wanted)}; ", exclusive)


def _set(values: dict[str, str]) -> str:
    return set_config(values, local=True).as_string()


def _runs_code(table: TargetTable, sent: Collection[str]) -> bool:
    return table.has_code or any(each.default_has_code and each.name not in sent for each in table.columns.values())


def _gains_a_time_zone(rel: Rel, table: TargetTable) -> bool:
    return any(
        column.base_oid not in _ZONED and table.columns[column.name].base_oid in _ZONED
        for column in rel.source.columns
        if column.name in table.columns
    )


def owner_findings(target: Session, table: TargetTable, sent: Collection[str]) -> Iterator[Finding]:
    owner = table.owner
    if owner.trusted or not _runs_code(table, sent):
        return
    user, database, lacking = target.rows(_LACK_TEMPORARY, owner.oid)[0]
    code = f"a write to {table.label} on the target runs code of its owner {owner.label}"
    if not owner.assumable:
        yield blocker(
            Code.OWNERS_CODE,
            f"{code}, which would have the rights of {user}",
            "pgsub then runs it with the owner's rights.",
            target=f"GRANT {owner.label} TO {user};",
        )
    if lacking:
        yield blocker(
            Code.OWNERS_CODE,
            f"{code}, and it takes a temporary table to run that with the owner's rights",
            target=f"GRANT TEMPORARY ON DATABASE {database} TO {', '.join(lacking)};",
        )
