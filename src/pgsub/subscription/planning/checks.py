"""Checks what must hold of the servers and the tables, for `check`, `run` and `add`.

Each check yields findings and changes nothing, so that one pass can report every obstacle with its fix.
"""

import secrets
from collections.abc import Iterable, Iterator, Sequence

from psycopg import sql

from pgsub.core.codes import Code
from pgsub.core.errors import Error
from pgsub.core.findings import Finding, blocker, some, warning
from pgsub.model.objects import SourceTable
from pgsub.model.reading import USER_SCHEMA
from pgsub.pg.sessions import Endpoints, Session, Side, commas
from pgsub.source import ddl_triggers, publication, row_fences, server, services, slots
from pgsub.state import subscriptions
from pgsub.state.store import Rel, Subscription
from pgsub.stream import local_changes
from pgsub.target import reads, settings
from pgsub.target.catalog import TargetTable
from pgsub.target.fit import check_columns, too_large
from pgsub.write import doubling, unlogged, unvalidated
from pgsub.write.write_context import owner_findings
from pgsub.write.writer import unsilenced_finding

OLDEST_SOURCE = 10
OLDEST_TARGET = 13  # A reverse subscription may write to any server that has been a source.
NEWEST_TESTED = 18
_NO_PGOUTPUT = "output_plugin_libraries on the source does not allow pgoutput, by which pgsub reads changes"


def versions(source: Session, target: Session | None = None, *, is_reverse: bool = False) -> Iterator[Finding]:
    for session, oldest in ((source, OLDEST_SOURCE), (target, OLDEST_SOURCE if is_reverse else OLDEST_TARGET)):
        if session and session.major < oldest:
            yield blocker(
                Code.VERSION,
                f"the {session.side} is PostgreSQL {session.major}, and pgsub needs {oldest} or later there",
            )


def on_every_run(endpoints: Endpoints, source: Session, target: Session) -> Iterator[Finding]:
    if server.is_standby(target):
        yield blocker(Code.SERVER, "the target is a standby, which cannot be written to", "Give --target the primary.")
    if (newest := max(source.major, target.major)) > NEWEST_TESTED:
        yield warning(
            Code.VERSION,
            f"pgsub has not been tested with PostgreSQL {newest}",
            "Rehearse the move, and run pgsub verify.",
        )
    yield from of_the_source(endpoints, source)


def stale_rows(source: Session, subscription: Subscription, tables: Iterable[SourceTable]) -> Iterator[Finding]:
    """Warn of tables that are taken whole, although some of their rows have moved to another database."""
    closed = set() if subscription.reverses else row_fences.closed_tables(source)
    if labels := sorted({table.label for table in tables if table.relid in closed and not table.row_filter}):
        yield warning(
            Code.TENANT,
            "an earlier move has fenced rows on the source, such as a tenant's. Unless they have been deleted, their "
            f"stale copies reach the target, where nothing refuses a write to them: {some(labels)}",
            "Run the deletions that its cutover has printed.",
        )


def absent_standby(target: Session) -> Iterator[Finding]:
    if names := server.absent_synchronous_standbys(target):
        message = f"synchronous_standby_names on the target is {names}, and no standby is connected, so commits hang"
        absent = blocker(Code.SYNCHRONOUS_STANDBY, message, "Or connect that standby. A clone inherits the setting.")
        yield services.setting(target, absent, "synchronous_standby_names", "''")


def of_the_source(endpoints: Endpoints, source: Session) -> Iterator[Finding]:
    if server.is_standby(source) and source.major < 16:
        yield blocker(
            Code.SERVER, "the source is a standby, which can be read from only since 16", "Give --source the primary."
        )
    if level := server.too_low_wal_level(source):
        message = f"wal_level on the source is {level}, and logical replication needs logical"
        yield services.setting(source, blocker(Code.DECODING, message), "wal_level", "logical", restarts=True)
    yield from _output_plugin(source)
    yield from synchronous_standby(endpoints, source)
    yield from _assumed_role(source)


def _output_plugin(source: Session) -> Iterator[Finding]:
    """Check output_plugin_libraries. Only newer minor versions have it, and they hide it from some roles."""
    setting = source.value("SELECT setting FROM pg_settings WHERE name = 'output_plugin_libraries'")
    allowed = [name.strip().strip('"') for name in (setting or "").split(",") if name.strip()]
    if setting is not None and "pgoutput" not in allowed:
        names = commas(map(sql.Literal, [*allowed, "pgoutput"])).as_string()
        yield services.setting(source, blocker(Code.DECODING, _NO_PGOUTPUT), "output_plugin_libraries", names)


def _hidden_output_plugin(source: Session) -> Iterator[Finding]:
    if slots.is_plugin_refused(source):
        yield blocker(
            Code.DECODING, _NO_PGOUTPUT, "Have an administrator add it to that list, and reload the configuration."
        )


def _assumed_role(source: Session) -> Iterator[Finding]:
    """Check the role that the login becomes. Functions on slots go by it, unlike a replication connection."""
    login, role, database = source.rows(
        """SELECT quote_ident(session_user) AS login, quote_ident(current_user) AS role,
                  quote_ident(current_database()) AS database"""
    )[0]
    if login != role and not slots.may_use(source):
        yield blocker(
            Code.PRIVILEGE,
            f"the role {login} becomes {role} on the source, which may not use replication slots",
            "If the connection string sets the role, leave that out instead.",
            source=f"ALTER ROLE {login} IN DATABASE {database} SET role = {login};",
        )


def synchronous_standby(endpoints: Endpoints, source: Session) -> Iterator[Finding]:
    if setting := server.synchronous_match(source, [endpoints.application(role) for role in ("apply", "sync")]):
        message = (
            f"synchronous_standby_names on the source ({setting}) matches pgsub, so pgsub would become a synchronous "
            "standby and each of its pauses would hang the application's commits"
        )
        example = services.setting(
            source, blocker(Code.SYNCHRONOUS_STANDBY, message), "synchronous_standby_names", "'name, ...'"
        )
        yield blocker(
            Code.SYNCHRONOUS_STANDBY, message, f"List the real standbys by name: {example.sql or example.hint}"
        )


def same_database(source: Session, target: Session) -> Iterator[Finding]:
    """Test with an advisory lock, since a server restored from the source's backup has the same identifier."""
    key = secrets.randbits(62)
    with target.atomic():
        target.run("SELECT pg_advisory_xact_lock($1)", key)
        same = not source.value("SELECT pg_try_advisory_xact_lock($1)", key)
    if same:
        yield blocker(Code.SERVER, "the source and the target are the same database", "Give --target another database.")


def on_creation(
    endpoints: Endpoints, source: Session, target: Session, subscription: Subscription
) -> Iterator[Finding]:
    yield from for_a_new_slot(endpoints, source, subscription)
    yield from absent_standby(target)
    is_way_back = subscriptions.awaits_second_attempt(source.state, server.identity(target))
    if is_way_back and not subscription.reverses:
        message = "the move between these databases has been rolled back, so its reverse subscription has ended"
        yield blocker(Code.START, message, "For the second attempt, swap --source and --target again.")
    if not subscription.reverses and (name := subscriptions.renamed_reverse(target.state, subscription.source)):
        yield blocker(Code.START, f"the reverse subscription of this move is named {name}", f"Pass --name {name}.")
    if not target.value("SELECT to_regnamespace('pgsub') IS NOT NULL"):
        yield from _may_create(target, "the schema pgsub")
    yield from state_published(target, "target")
    yield from _encoding(source, target)
    yield from settings.money_findings(target)
    if not subscription.definition.no_copy_data:
        yield from _not_streamed(source)


def for_a_new_slot(endpoints: Endpoints, source: Session, subscription: Subscription) -> Iterator[Finding]:
    yield from _free_slots(endpoints, source, 1 if subscription.definition.no_copy_data else 2)
    yield from _hidden_output_plugin(source)
    if subscription.own_publication:
        if server.is_standby(source):
            message = "the source is a standby, where pgsub cannot create a publication"
            yield blocker(Code.PUBLICATION, message, "Create one on the primary, and pass it with --publication.")
        yield from _may_create(source, "a publication")
    yield from publications_exist(source, subscription)
    if subscription.definition.local_only and source.major < local_changes.OLDEST_SOURCE:
        yield blocker(Code.VERSION, f"--origin none needs a source of version {local_changes.OLDEST_SOURCE} or later")
    if source.major < 13:
        message = "the source cannot limit a slot's WAL before version 13, so a stopped subscription can fill its disk"
        yield warning(Code.WAL_RETENTION, message, "Watch the retained WAL in pgsub status.")
    elif source.value("SHOW max_slot_wal_keep_size") == "-1":
        message = "max_slot_wal_keep_size is unlimited, so a stopped subscription can fill the source's disk"
        unlimited = warning(Code.WAL_RETENTION, message, "Choose a size that the disk has free.")
        yield services.setting(source, unlimited, "max_slot_wal_keep_size", "'100GB'")
    if timeout := server.idle_slot_timeout(source):
        message = (
            f"idle_replication_slot_timeout on the source is {timeout}: a table whose copy takes longer loses its "
            "slot, and so does a subscription that is stopped for longer"
        )
        yield services.setting(source, warning(Code.WAL_RETENTION, message), "idle_replication_slot_timeout", "0")
    if server.has_decoding_bugs(source):
        message = f"the source's version ({source.value('SHOW server_version')}) has known replication bugs"
        hint = "Update it." if source.major >= 13 else "pgsub locks such a table briefly, which avoids that."
        yield warning(Code.VERSION, f"{message}: it can lose changes of a table that is added to a publication", hint)


def publications_exist(source: Session, subscription: Subscription) -> Iterator[Finding]:
    for name in publication.absent(source, subscription.definition.publications):
        yield blocker(
            Code.PUBLICATION, f"the source has no publication {name}", "Names are taken as typed, capitals included."
        )


def _free_slots(endpoints: Endpoints, source: Session, needed: int) -> Iterator[Finding]:
    room = server.room(source)
    for setting, free, what in (
        ("max_replication_slots", room.slots, "replication slots"),
        ("max_wal_senders", room.walsenders, "walsenders"),
    ):
        if free < needed:
            lack = blocker(
                Code.CAPACITY,
                f"the source has {free} free {what}, and pgsub needs {needed}",
                "Or free some that are in use.",
            )
            more = int(source.value(f"SHOW {setting}")) + 8
            yield services.setting(source, lack, setting, str(more), restarts=True)
    if room.walsenders > 0:
        try:
            slots.connect(endpoints, "check").close()
        except Error as error:
            user, allowed = source.rows(
                """SELECT quote_ident(rolname) AS user, rolsuper OR rolreplication AS allowed FROM pg_roles
                   WHERE rolname = session_user"""
            )[0]
            fix = "" if allowed else services.replication_grant(source, user)
            yield blocker(Code.DECODING, f"a replication connection is refused: {error.message}", source=fix)


def _may_create(session: Session, what: str) -> Iterator[Finding]:
    for database, user in session.rows(
        """SELECT quote_ident(current_database()) AS database, quote_ident(current_user) AS user
           WHERE NOT has_database_privilege(current_database(), 'CREATE')"""
    ):
        grant = f"GRANT CREATE ON DATABASE {database} TO {user};"
        message = f"the role {user} cannot create {what} on the {session.side}"
        yield Finding("blocker", Code.PRIVILEGE, message, side=session.side, sql=grant)


def state_published(session: Session, side: Side) -> Iterator[Finding]:
    """Warn if a publication FOR ALL TABLES would send the schema pgsub, which stops a built-in subscriber."""
    for name, slot in session.rows(
        """SELECT quote_ident(pubname) AS name, min(slot_name::text) AS slot FROM pg_publication, pg_replication_slots
           WHERE puballtables AND database = current_database() AND plugin = 'pgoutput'
             AND slot_name !~ '^pgsub_' AND to_regnamespace('pgsub') IS NULL AND NOT EXISTS (
                 SELECT FROM pg_stat_activity, substring(query FROM 'publication_names"? (.*)') names
                 WHERE pid = active_pid AND strpos(lower(names), lower(pubname)) = 0)
           GROUP BY 1 ORDER BY 1"""
    ):
        yield warning(
            Code.PUBLICATION,
            f"the publication {name} on the {side} is FOR ALL TABLES, so it would send pgsub's own tables, "
            f"which can stop the subscriber of slot {slot}",
            "Have that subscriber use a publication that lists its tables or schemas. If it does, then pgsub can see "
            "that while it is connected, with the role pg_read_all_stats.",
        )


def _encoding(source: Session, target: Session) -> Iterator[Finding]:
    have = source.server_encoding
    get = target.server_encoding
    if have != get and (get != "UTF8" or have == "SQL_ASCII"):
        yield warning(
            Code.ENCODING,
            f"the source's encoding is {have} and the target's is {get}, so a value that does not convert would stop "
            "its table",
            f"Create the target database with ENCODING '{have}'.",
        )


def _not_streamed(source: Session) -> Iterator[Finding]:
    for kind, what, flag in (
        ("S", "the values of sequences", "--sequences"),
        ("m", "the rows of materialized views", "--materialized-views"),
    ):
        hint = f"A replica gets them with: pgsub refresh {flag}"
        if names := source.column(
            f"""SELECT c.oid::regclass::text FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
                WHERE relkind = $1 AND {USER_SCHEMA} ORDER BY 1""",
            kind,
        ):
            yield warning(Code.AT_CUTOVER, f"{what} are not streamed, and come with cutover: {some(names, 3)}", hint)
    if source.value("SELECT EXISTS (SELECT FROM pg_largeobject_metadata)"):
        yield warning(Code.AT_CUTOVER, "large objects are not streamed, and come with cutover")


def source_tables(
    source: Session,
    subscription: Subscription,
    tables: Sequence[SourceTable],
    catalog: dict[int, SourceTable],
    set_identity: bool,
) -> Iterator[Finding]:
    user = source.value("SELECT quote_ident(current_user)")
    identifies = bool(publication.operations(source, subscription.publications) & {"update", "delete"})
    for table in tables if set_identity and subscription.own_publication else ():
        if not table.has_identity:
            yield warning(
                Code.REPLICA_IDENTITY,
                f"--set-replica-identity alters {table.label} on the source to REPLICA IDENTITY FULL",
                "Its updates and deletes write more WAL then. remove, drop and cutover undo it.",
            )
    with_oids = source.column("SELECT oid FROM pg_class WHERE relhasoids") if source.major < 12 else []
    for table in (table for table in tables if table.relid in with_oids):
        yield blocker(
            Code.COLUMN,
            f"{table.label} is WITH OIDS, and the target has no place for its rows' OIDs",
            "If the application reads them, first copy them to an ordinary column.",
            source=f"ALTER TABLE {table.label} SET WITHOUT OIDS;",
        )
    yield from publication.failing_writes(source, subscription.definition.publications, tables, catalog)
    for table in tables:
        if subscription.own_publication:
            yield from publication.check_identity(source, table, set_identity)
            if not table.owned:
                yield blocker(
                    Code.PRIVILEGE,
                    f"the role {user} does not own {table.label}, so it cannot publish it",
                    "Or have its owner create a publication, and pass that with --publication.",
                    source=f"GRANT {table.owner} TO {user};",
                )
        elif identifies and table.leaf_key == ():
            yield blocker(
                Code.REPLICA_IDENTITY,
                f"the partitions of {table.label}, which is published through its root, differ in replica identity",
                "Give them all the same one.",
            )
        elif identifies and table.kind == "r" and not table.has_identity:
            message = f"{table.label} is published with no replica identity, so UPDATE and DELETE on it fail"
            yield warning(Code.REPLICA_IDENTITY, message, source=publication.identity_fix(table))
        for leaf in () if subscription.definition.no_copy_data else map(catalog.__getitem__, table.leaves.values()):
            if not leaf.readable:
                schema = sql.Identifier(leaf.schema).as_string()
                grant = f"GRANT USAGE ON SCHEMA {schema} TO {user}; GRANT SELECT ON {leaf.label} TO {user};"
                yield blocker(Code.PRIVILEGE, f"the role {user} cannot read {leaf.label} on the source", source=grant)
            if leaf.rows_hidden:
                message = f"row security on the source would hide rows of {leaf.label} from {user}"
                yield blocker(Code.PRIVILEGE, message, source=f"ALTER ROLE {user} BYPASSRLS;")


def target_tables(
    source: Session, target: Session, subscription: Subscription, pairs: Sequence[tuple[Rel, TargetTable | None]]
) -> Iterator[Finding]:
    user, bypasses = target.rows(
        "SELECT quote_ident(rolname) AS user, rolsuper OR rolbypassrls AS bypasses FROM pg_roles WHERE rolname = user"
    )[0]
    yield from unlogged.refusals(target, [rel for rel, table in pairs if table])
    copied_into = [rel for rel, table in pairs if table and not subscription.definition.no_copy_data]
    for check in unvalidated.find(target, copied_into):
        message = f"the target's {check.identity} is NOT VALID, and an old row that violates it stops the copy"
        yield warning(Code.TARGET_TABLE, message, f"Once the tables are ready: {check.create}", target=check.drop)
    for rel, table in pairs:
        rows_hidden = table.rows_hidden if table else (rel.source.forces_row_security and not bypasses)
        if rows_hidden:
            message = f"row security on the target would hide rows of {rel.label} from {user}"
            yield blocker(Code.PRIVILEGE, message, target=f"ALTER ROLE {user} BYPASSRLS;")
        if table is None:
            continue
        yield from check_columns(source, rel.source, table)
        yield from too_large(source, rel.source, table)
        yield from owner_findings(target, table, rel.source.published)
        if table.unsilenced:
            yield unsilenced_finding(target, table)
        for column in table.columns.values():
            if column.not_null and not column.has_default and column.name not in rel.source.published:
                yield warning(
                    Code.COLUMN,
                    f"column {column.label} of {table.label} is NOT NULL, has no default and is not sent",
                    target=f"ALTER TABLE {table.label} ALTER COLUMN {column.label} DROP NOT NULL;",
                )
        key = rel.source.leaf_key or rel.source.key
        if key and not any(set(unique) <= set(key) for unique in table.unique_keys):
            columns = ", ".join(column.label for column in rel.source.columns if column.name in key)
            message = f"{table.label} on the target has no unique index on its key, so updates and deletes will be slow"
            yield warning(Code.SLOW, message, target=f"CREATE UNIQUE INDEX ON {table.label} ({columns});")
        if table.lacking:
            yield lacking_privileges(target, table)
        elif not (table.rows_hidden or subscription.definition.no_copy_data) and has_rows(target, rel, table):
            stay = f"{table.label} on the target is not empty: its rows stay"
            if doubling.has_key(rel, table):
                message = f"{stay}, and a duplicate key stops the copy"
                yield warning(
                    Code.TARGET_ROWS, message, "Unless those rows are wanted.", target=doubling.removal(rel, table)
                )
            else:
                yield doubling.obstacle(target, subscription, rel, table) or warning(
                    Code.TARGET_ROWS, f"{stay}, as other tables' rows"
                )


def lacking_privileges(target: Session, table: TargetTable) -> Finding:
    user, schema, usable = target.rows(
        """SELECT quote_ident(user) AS user, quote_ident($1) AS schema, has_schema_privilege($1, 'USAGE')""",
        table.schema,
    )[0]
    grant = f"GRANT {', '.join(table.lacking)} ON {table.label} TO {user};"
    grant = grant if usable else f"GRANT USAGE ON SCHEMA {schema} TO {user}; {grant}"
    return blocker(Code.PRIVILEGE, f"the role {user} lacks privileges on {table.label} on the target", target=grant)


def has_rows(target: Session, rel: Rel, table: TargetTable) -> bool:
    if rel.merges or (rel.bounds and table.has_code):
        return False  # the copy looks, with the owner's rights
    try:
        if not rel.bounds:
            return reads.has_rows(target, table.label, lock_timeout="50ms")
        with target.atomic():
            target.set_local(lock_timeout="50ms")
            return bool(target.run(doubling.any_row(rel, table)))
    except Error:
        return False  # the copy looks again, so this is not worth waiting for a lock


def no_tables() -> Finding:
    return warning(
        Code.NO_MATCH,
        "no table is selected",
        "Check the source's database name. Later tables can be added with refresh.",
    )


def cannot_have_triggers(source: Session, name: str) -> Finding:
    return warning(
        Code.EVENT_TRIGGERS,
        "the role cannot create event triggers on the source, so schema changes are followed from its catalog, and "
        "more of them have their tables copied again",
        "To spare those copies takes an administrator, once.",
        source=ddl_triggers.script(name, source.major),
    )


def failover(source: Session) -> Iterator[Finding]:
    if source.major < 17 or server.is_standby(source):
        yield blocker(Code.VERSION, "--failover needs a source that is a primary, of PostgreSQL 17 or later")
