"""Disarms what a target has from a life as a primary, and that would act a second time on replicated rows."""

import logging

from psycopg import sql

from pgsub.core.errors import Error
from pgsub.core.lsn import Lsn
from pgsub.pg.sessions import Session
from pgsub.source import slots
from pgsub.source.event_triggers import run_ddl
from pgsub.state import overview, step_queue
from pgsub.state.step_queue import QueuedStep, Stage

log = logging.getLogger(__name__)

# The triggers and rules of the tables $1 and of their roots, and the event triggers, that fire in replica mode.
_ACTING = """
    WITH RECURSIVE tables (oid) AS (
        SELECT unnest($1::oid[]) UNION SELECT inhparent FROM tables JOIN pg_inherits ON inhrelid = tables.oid)
    SELECT lower(kind) || ' ' || name || place AS title, format('DROP %s %s%s', kind, name, place) AS drop,
           format('%s; ALTER TABLE %s ENABLE %s %s %s;', rtrim(definition, ';'), relid::regclass,
                  CASE enabled WHEN 'A' THEN 'ALWAYS' ELSE 'REPLICA' END, kind, name) AS create,
           format('ALTER TABLE %s DISABLE %s %s', relid::regclass, kind, name) AS disable, is_part
    FROM (SELECT 'TRIGGER', quote_ident(tgname), tgrelid, tgenabled, pg_get_triggerdef(oid),
                 tgisinternal OR coalesce((to_jsonb(t) ->> 'tgparentid')::oid, 0) <> 0
          FROM pg_trigger t WHERE tgname !~ '^pgsub_fence_'
          UNION ALL SELECT 'RULE', quote_ident(rulename), ev_class, ev_enabled, pg_get_ruledef(oid), false
          FROM pg_rewrite
         ) found (kind, name, relid, enabled, definition, is_part), concat(' ON ', relid::regclass) place
    WHERE enabled IN ('A', 'R') AND relid IN (TABLE tables) ORDER BY is_part, 1"""


def hold_back_triggers(target: Session) -> None:
    """Inside the caller's transaction, drop what replica mode does not silence. A cutover creates it again."""
    tables = overview.target_oids(target.state)
    held = [each for each in target.rows(_ACTING, tables) if not each.is_part]
    for each in held:
        log.info("%s is held back until cutover", each.title)
        run_ddl(target, each.drop)
    step_queue.insert(target.state, [QueuedStep(Stage.CUTOVER, [], each.title, None, each.create) for each in held])
    for each in target.rows(_ACTING, tables):  # a partition's copy of a trigger that is otherwise silent
        run_ddl(target, each.disable)


def end_prepared_transactions(clone: Session) -> None:
    """The source decides each of them. If it commits one, the stream brings it whole."""
    for gid in clone.column("SELECT gid FROM pg_prepared_xacts WHERE database = current_database()"):
        log.info("rolling back a prepared transaction that the clone has inherited")
        clone.run(sql.SQL("ROLLBACK PREPARED {}").format(gid))


def drop_slots(clone: Session, forked_at: Lsn) -> None:
    """A disk snapshot has the source's slots, which nobody reads here, and which would keep WAL for ever.

    Those of pgsub in other databases are left to their own subscriptions. Any other goes, if the role can drop it.
    """
    query = """SELECT slot_name, database FROM pg_replication_slots WHERE NOT active AND restart_lsn <= $1
                 AND (coalesce(database = current_database(), true) OR slot_name !~ '^pgsub_')"""
    for slot, database in clone.rows(query, forked_at):
        log.info("dropping the slot %s, which the clone has inherited", slot)
        if database in (None, clone.conn.info.dbname):
            slots.drop(clone, slot)
            continue
        try:
            with clone.endpoints.of_database(database).target("setup") as elsewhere:
                slots.drop(elsewhere, slot)
        except Error as error:
            log.warning("the slot %s of the database %s keeps the clone's WAL: %s", slot, database, error.message)


def detach_subscriptions(clone: Session) -> None:
    """The source's own subscriptions would write a second time, and compete with it for their slots."""
    for name in clone.column(
        """SELECT subname FROM pg_subscription JOIN pg_database d ON d.oid = subdbid
           WHERE datname = current_database() AND (subenabled OR subslotname IS NOT NULL)"""
    ):
        log.warning("disabling the subscription %s, which the clone has inherited", name)
        detach = "ALTER SUBSCRIPTION {0} DISABLE; ALTER SUBSCRIPTION {0} SET (slot_name = NONE)"
        run_ddl(clone, sql.SQL(detach).format(sql.Identifier(name)))
