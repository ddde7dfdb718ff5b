"""Decides which tables a cutover fences, and finds what would get past the fence or be broken by it.

A write to the source behind the fence would be lost. So every way to write a moved table must be fenced, or be reported
before the pause begins. source/fence.py has the fence itself.
"""

import re
from collections.abc import Collection, Iterator

from pgsub import drift
from pgsub.db import Endpoints, Session
from pgsub.errors import Refused, Transient
from pgsub.findings import Finding, blocker, warning
from pgsub.source import fence, revoked, server
from pgsub.source.catalog import USER_SCHEMA, SourceTable
from pgsub.state.store import Subscription

_LOGIN_TRIGGERS = """SELECT quote_ident(evtname) AS name, evtfoid FROM pg_event_trigger
                     WHERE evtevent = 'login' AND evtenabled IN ('O', 'A') ORDER BY 1"""
_WRITING_WORDS = {"insert", "update", "delete", "merge", "truncate", "copy"}


def is_whole(subscription: Subscription, comparison: drift.Comparison) -> bool:
    """Whether nothing stays in use on the source."""
    selected = comparison.selected
    leaves_tables = subscription.definition.exclude_tables or subscription.removed
    return selected.whole and not leaves_tables and selected.skipped.relids.isdisjoint(selected.catalog)


def tables(source: Session, comparison: drift.Comparison, of_extensions: Collection[int] = ()) -> list[SourceTable]:
    """The tables to fence: leaves, unlogged tables, and every ancestor through which they can be written."""
    catalog = comparison.selected.catalog
    leaves: set[int] = set()
    for rel in comparison.rels.values():
        table = comparison.selected.published_tables.get(rel.relid, rel.source)
        leaves.update(table.leaves.values())
    leaves |= {relid for relid in comparison.selected.taken if catalog[relid].unlogged}
    leaves |= {relid for relid in of_extensions if relid in catalog and catalog[relid].owned}
    query = """WITH RECURSIVE above (oid) AS (
                   SELECT unnest($1::oid[]) UNION SELECT inhparent FROM pg_inherits JOIN above ON inhrelid = above.oid)
               SELECT oid FROM above ORDER BY 1"""
    return [catalog[relid] for relid in source.column(query, list(leaves)) if relid in catalog]


def obstacles(source: Session, tables: list[SourceTable]) -> Iterator[Finding]:
    if server.is_standby(source):
        yield blocker("the source is a standby, which cannot be fenced", "Give --source the primary.")
    for name in source.column(
        """SELECT DISTINCT quote_ident(subname) FROM pg_subscription
           JOIN pg_stat_subscription USING (subname) JOIN pg_subscription_rel ON srsubid = subid
           JOIN pg_database d ON d.oid = subdbid AND datname = current_database()
           WHERE subenabled AND srrelid = ANY ($1::oid[])""",
        [table.relid for table in tables],
    ):
        message = f"the source's own subscription {name} would write past the fence"
        yield blocker(message, source=f"ALTER SUBSCRIPTION {name} DISABLE;")
    yield from writing_login_triggers(source, tables)
    user = source.value("SELECT quote_ident(user)")
    for owner in sorted({table.owner for table in tables if not table.owned}):
        yield blocker(f"the role cannot fence the tables of {owner}", source=f"GRANT {owner} TO {user};")
    if database := source.value(
        "SELECT quote_ident(d) FROM current_database() d WHERE NOT has_database_privilege(d, 'CREATE')"
    ):
        yield blocker(
            "the role cannot create the fence's schema", source=f"GRANT CREATE ON DATABASE {database} TO {user};"
        )


def left_open(source: Session) -> Iterator[Finding]:
    """Warn of the kinds of write that this role cannot fence."""
    if revoked.can_revoke(source) or server.is_standby(source):
        return
    what = "writes to large objects" if fence.can_refuse_ddl(source) else "schema changes and writes to large objects"
    yield warning(
        f"the role is no superuser, so a cutover cannot fence {what} on the source",
        "It finds those that are made before it is done. Stop later ones yourself, or cut over as a superuser.",
    )


def writing_login_triggers(source: Session, fenced: list[SourceTable]) -> Iterator[Finding]:
    """Find login triggers that may write to a fenced table. Behind the fence they would fail every login.

    Such a trigger may write only for some roles, so a trial login proves nothing. This searches the text of its
    function, and of the functions and views which that text names.
    """
    if not (triggers := source.rows(_LOGIN_TRIGGERS)):
        return
    definitions = source.rows(
        f"""SELECT p.oid, proname AS name, CASE prosrc WHEN '' THEN pg_get_functiondef(p.oid) ELSE prosrc END AS text
            FROM pg_proc p JOIN pg_namespace n ON n.oid = pronamespace WHERE {USER_SCHEMA}
            UNION ALL SELECT 0, relname, pg_get_viewdef(c.oid)
            FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace WHERE relkind = 'v' AND {USER_SCHEMA}"""
    )
    for trigger in triggers:
        words: set[str] = set()
        reached = [each for each in definitions if each.oid == trigger.evtfoid]
        while new := {word for each in reached for word in _words(each.text)} - words:
            words |= new
            reached = [each for each in definitions if _words(each.name) <= words]
        names_a_table = "execute" in words or any(_words(table.name) <= words for table in fenced)
        if names_a_table and words & _WRITING_WORDS:
            yield blocker(
                f"the login trigger {trigger.name} may write to a table, so the fence would lock everyone out",
                source=f"ALTER EVENT TRIGGER {trigger.name} DISABLE;",
            )


def _words(text: str) -> set[str]:
    return set(re.findall(r"\w+", text.lower()))


def require_logins(endpoints: Endpoints, source: Session) -> None:
    """Try a login behind the fence, to catch a login trigger whose text does not show that it writes."""
    if not (triggers := source.rows(_LOGIN_TRIGGERS)):
        return
    try:
        endpoints.source("cutover").close()
    except Transient as error:
        if "pgsub has fenced this database" in error.message:
            fix = " ".join(f"ALTER EVENT TRIGGER {trigger.name} DISABLE;" for trigger in triggers)
            message = "a login trigger writes to a table, so the fence would lock everyone out"
            raise Refused(message, hint=f"Run on the source: {fix}") from None
