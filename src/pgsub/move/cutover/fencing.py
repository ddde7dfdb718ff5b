"""Decides which tables a cutover fences, and finds what would get past the fence or be broken by it.

A write to the source behind the fence would be lost. So every way to write a moved table must be fenced, or be reported
before the pause begins. source/fence.py has the fence itself.
"""

import re
from collections.abc import Collection, Iterable, Iterator

from psycopg import sql

from pgsub.core.codes import Code
from pgsub.core.errors import Refused, Transient
from pgsub.core.findings import Finding, blocker, warning
from pgsub.core.phases import PAUSED
from pgsub.model.objects import SourceTable
from pgsub.model.reading import USER_SCHEMA, read_tables
from pgsub.pg.sessions import Endpoints, Session
from pgsub.source import fence, fence_triggers, read_only, revoked, row_fences, server
from pgsub.source.fence_triggers import Cover
from pgsub.state.store import Subscription
from pgsub.subscription import drift
from pgsub.subscription.planning import feeds
from pgsub.target.catalog import TargetTable

_LOGIN_TRIGGERS = """SELECT quote_ident(evtname) AS name, evtfoid FROM pg_event_trigger
                     WHERE evtevent = 'login' AND evtenabled IN ('O', 'A') ORDER BY 1"""
_WRITING_WORDS = {"insert", "update", "delete", "merge", "truncate", "copy"}


def is_whole(subscription: Subscription, comparison: drift.Drift) -> bool:
    """Whether nothing stays in use on the source. Whoever names tables or schemas means the rest to stay."""
    selected = comparison.selected
    definition = subscription.definition
    takes_all = selected.whole or not (definition.tables or definition.schemas or definition.publications)
    return takes_all and not definition.tenants and _are_all(selected.catalog.values(), selected.taken)


def fills(target: Session, covers: Iterable[Cover]) -> bool:
    """Whether the target has no tables besides these, and so serves no other application."""
    return _are_all(read_tables(target).values(), {each.table.relid for each in covers})


def _are_all(tables: Iterable[SourceTable], relids: Collection[int]) -> bool:
    return all(table.relid in relids for table in tables if table.kind == "r" and not table.in_extension)


def unstreamed(source: Session, subscription: Subscription, comparison: drift.Drift) -> list[SourceTable]:
    """The unlogged and rowless tables that move, each with the filter for its tenant."""
    selected = comparison.selected
    unlogged = (selected.catalog[relid] for relid in selected.taken if selected.catalog[relid].unlogged)
    return list(subscription.as_own(source, [*unlogged, *comparison.rowless]).values())


def _covers(session: Session, moving: dict[int, SourceTable], *, with_later_partitions: bool = False) -> list[Cover]:
    """`moving` maps relids to the descriptions that say which of their rows move. A shared table stays open."""
    whole = {relid for relid, table in moving.items() if not (table.row_filter or table.is_shared)}
    covers = fence_triggers.covers(session, whole, with_later_partitions=with_later_partitions)
    return covers + row_fences.covers(session, {relid: table for relid, table in moving.items() if table.row_filter})


def on_source(
    source: Session, subscription: Subscription, comparison: drift.Drift, of_extensions: Collection[int] = ()
) -> list[Cover]:
    """How the source is fenced: its subscribed tables, and the unlogged and rowless ones that move."""
    catalog = comparison.selected.catalog
    leaves: dict[int, SourceTable] = {}
    for rel in comparison.rels.values():
        table = comparison.selected.published_tables.get(rel.relid, rel.source)
        leaves |= dict.fromkeys(table.leaves.values(), table)
    leaves |= {table.relid: table for table in unstreamed(source, subscription, comparison)}
    leaves |= {relid: catalog[relid] for relid in of_extensions if relid in catalog and catalog[relid].owned}
    has_partitions = any(catalog[relid].ancestors for relid in leaves.keys() & catalog.keys())
    ddl_stays_open = has_partitions and not fence.can_refuse_ddl(source)
    return _covers(source, leaves, with_later_partitions=ddl_stays_open)


def on_target(
    target: Session, tables: Iterable[tuple[SourceTable, TargetTable]], *, is_needed: bool
) -> tuple[list[Cover] | None, list[Finding]]:
    """How the target is fenced, or None if it cannot be. The role may lack the rights for tables of the user's own.

    That blocks only a cutover for which the fence `is_needed`, since it switches clients before it is done.
    """
    covers = _covers(target, {relid: moving for moving, table in tables for relid in table.members})
    level = blocker if is_needed else warning
    hint = "" if is_needed else "Until the cutover is done, nothing then refuses a client that writes there."
    findings = [
        level(Code.FENCE, message, hint, target=fix)
        for message, fix in _lacking_rights(target, [each.table for each in covers])
    ]
    may_fence = _may_create(target) and not _others_row_fences(target, [each.table for each in covers])
    return ([each for each in covers if each.table.owned] if may_fence else None), findings


def _may_create(session: Session) -> bool:
    return bool(session.value("SELECT has_database_privilege(current_database(), 'CREATE')"))


def _others_row_fences(session: Session, tables: list[SourceTable]) -> str | None:
    return row_fences.owner_if_another(session) if any(table.row_filter for table in tables) else None


def _lacking_rights(session: Session, tables: list[SourceTable]) -> Iterator[tuple[str, str]]:
    """Yields messages, each with its fix."""
    user, database = session.rows("SELECT quote_ident(user) AS user, quote_ident(current_database()) AS database")[0]
    for owner in sorted({table.owner for table in tables if not table.owned}):
        yield f"the role cannot fence the tables of {owner} on the {session.side}", f"GRANT {owner} TO {user};"
    if other := _others_row_fences(session, tables):
        yield f"the fences of rows on the {session.side} belong to {other}, so only that role can add one", ""
    if not _may_create(session):
        message = f"the role cannot create the fence's schema on the {session.side}"
        yield message, f"GRANT CREATE ON DATABASE {database} TO {user};"


def obstacles(source: Session, subscription: Subscription, tables: list[SourceTable]) -> Iterator[Finding]:
    if server.is_standby(source):
        yield blocker(Code.FENCE, "the source is a standby, which cannot be fenced", "Give --source the primary.")
    yield from _fenced_rows(source, subscription, tables)
    for feed in feeds.into(source, tables, besides=subscription):
        yield blocker(
            Code.FENCE, f"the source's own {feed.title} would write past the fence", feed.hint, source=feed.disabling
        )
    for other in fence_triggers.other_fences(source, subscription.source_fence, [table.relid for table in tables]):
        if fence.is_permanent(source, other):
            yield blocker(
                Code.FENCE,
                f"the source's tables are fenced by the move named {other}, so another database takes their writes",
                f"Unless that move has been given up: pgsub drop --lift-fence --name {other}",
            )
    yield from writing_login_triggers(source, tables)
    yield from (blocker(Code.FENCE, message, source=fix) for message, fix in _lacking_rights(source, tables))


def _fenced_rows(source: Session, subscription: Subscription, tables: list[SourceTable]) -> Iterator[Finding]:
    """Find the earlier moves that have taken some of the same rows, or the name of the fence."""
    if subscription.cutover in PAUSED or not any(table.row_filter for table in tables):
        return
    name = subscription.source_fence
    is_taken = fence.is_permanent(source, name)
    if is_taken and not subscription.definition.tenants:
        yield blocker(Code.FENCE, f"the source has the fence of an earlier move named {name}", "Use another --name.")
    elif is_taken or any(fence.is_permanent(source, each) for each in row_fences.overlapping(source, name, tables)):
        yield blocker(
            Code.FENCE,
            "an earlier move has fenced some of these rows on the source, so another database takes their writes",
            "Unless that move has been given up: pgsub drop --lift-fence, with its addresses, --name and --tenant.",
        )


def _can_close_large_objects(source: Session) -> bool:
    return revoked.can_revoke(source) or (source.major >= 16 and read_only.can_set(source))


def has_large_objects(source: Session) -> bool:
    return bool(source.value("SELECT EXISTS (SELECT FROM pg_largeobject_metadata)"))


def open_large_objects(source: Session) -> Iterator[Finding]:
    """For a whole database. This is a difference that the user may accept."""
    if has_large_objects(source) and not _can_close_large_objects(source):
        yield blocker(
            Code.OPEN_LARGE_OBJECTS,
            "the role cannot keep the source from acknowledging writes to large objects after the cutover",
            f"That takes a superuser{', or the owner of the database' * (source.major >= 16)}.",
        )


def read_only_target(source: Session, target: Session, subscription: Subscription) -> Iterator[Finding]:
    """Neither database would take writes afterwards. The user may accept that."""
    is_guarded = read_only.is_set(target) and not fence.is_permanent(target, subscription.target_fence)
    if is_guarded and not read_only.is_set(source):
        database = sql.Identifier(target.conn.info.dbname).as_string()
        yield blocker(
            Code.READ_ONLY,
            "default_transaction_read_only is on in the target, so the application could not write there",
            "The cutover fences the target until it is done.",
            target=f"ALTER DATABASE {database} SET default_transaction_read_only = off;",
        )


def left_open(source: Session) -> Iterator[Finding]:
    """Warn of the kinds of write that this role cannot fence."""
    if revoked.can_revoke(source) or server.is_standby(source):
        return
    user, owner, may_signal = source.rows(
        """SELECT quote_ident(user) AS user, datdba::regrole::text AS owner,
                  pg_has_role('pg_signal_backend', 'USAGE') AS may_signal
           FROM pg_database WHERE datname = current_database()"""
    )[0]
    if not read_only.can_set(source):
        what = "sequences" if fence.can_refuse_ddl(source) else "schema changes, sequences"
        yield warning(
            Code.OPEN_SESSIONS,
            f"the role is no superuser and does not own the source, so a cutover cannot fence {what} and large objects",
            "It finds the changes that are made before it is done, and later ones are lost.",
            source=f"GRANT {owner} TO {user};",
        )
    elif not may_signal:
        yield warning(
            Code.OPEN_SESSIONS,
            "the role is no superuser, so a cutover can end only its own roles' sessions on the source",
            "Others cannot write to its tables, but can draw from its sequences until they disconnect.",
            source=f"GRANT pg_signal_backend TO {user};",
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
                Code.LOGIN_TRIGGER,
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
        if "pgsub has fenced" in error.message:
            fix = " ".join(f"ALTER EVENT TRIGGER {trigger.name} DISABLE;" for trigger in triggers)
            message = "a login trigger writes to a table, so the fence would lock everyone out"
            raise Refused(message, hint=f"Run on the source: {fix}") from None
