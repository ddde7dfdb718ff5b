"""Finds the target's roles that serve something besides this subscription. A role belongs to its whole server."""

from dataclasses import dataclass

from pgsub.pg.sessions import Session
from pgsub.source import databases
from pgsub.state import store

# The roles that own something in the databases $1, have privileges there or are connected to them, with their members.
_USED = """
    WITH RECURSIVE staying AS (SELECT oid FROM pg_database WHERE datname = ANY ($1)),
    used (role) AS (
        SELECT refobjid FROM pg_shdepend WHERE refclassid = 'pg_authid'::regclass
            AND (dbid IN (TABLE staying) OR classid = 'pg_database'::regclass AND objid IN (TABLE staying))
        UNION SELECT usesysid FROM pg_stat_activity WHERE datid IN (TABLE staying)
        UNION SELECT member FROM pg_auth_members JOIN used ON roleid = role)
    SELECT rolname FROM pg_roles WHERE oid IN (TABLE used)"""


@dataclass(frozen=True)
class Others:
    undroppable: frozenset[str] = frozenset()  # These roles keep their names and their logins.
    unalterable: frozenset[str] = frozenset()  # These keep their passwords, attributes and memberships too.


def read(target: Session) -> Others:
    """The roles of an old server were there before the move, so a reverse subscription spares more of them."""
    if not (subscription := store.find(target.state)):
        return Others()
    definition = subscription.definition
    own = target.conn.info.dbname
    moving = databases.selected(target, definition.exclude_databases) if definition.all_databases else [own]
    staying = set(databases.movable(target)).difference(moving)
    if subscription.reverses and definition.narrowed:
        staying.add(own)
    used = frozenset(target.column(_USED, list(staying)))
    if not subscription.reverses:
        return Others(used)
    # A role that has only the rights of PUBLIC leaves no trace in a database that it uses.
    logins = target.column("SELECT rolname FROM pg_roles WHERE rolcanlogin") if staying - {"postgres"} else []
    return Others(used.union(logins), used)
