"""Postpones the CHECK constraints that the source's own rows do not pass.

Older rows may violate a NOT VALID check. And a valid one may read the clock, another table or a session's settings.

This is done only on tables that pgsub has created. A check is dropped in the transaction that queues the step to add it
again, so no crash loses it.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

from pgsub.core.errors import CHECK_VIOLATION, Blocked, Error
from pgsub.pg.sessions import Session
from pgsub.state import step_queue, store
from pgsub.state.step_queue import QueuedStep, Stage
from pgsub.state.store import Rel
from pgsub.target import settings
from pgsub.target.catalog import CALLS_CODE

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Check:
    identity: str  # Its type and identity from pg_identify_object, which is how queued steps name an object.
    relids: list[int]  # It applies to the rows of these subscribed tables.
    name: str
    valid: bool
    has_code: bool
    drop: str
    create: str  # This adds it as NOT VALID.
    validate: str

    def step(self, stage: Stage, validation: str | None = None) -> QueuedStep:
        identity = self.identity
        return QueuedStep(stage, self.relids, identity, identity, self.create, validation, kind=step_queue.CHECK)


_CHECKS = f"""
    WITH RECURSIVE mine AS (
        SELECT relid, c.oid FROM unnest($1::oid[], $2::name[], $3::name[]) rel (relid, schema, name)
        JOIN pg_namespace n ON nspname = schema JOIN pg_class c ON (relnamespace, relname) = (n.oid, name)),
    above (relid, oid) AS (TABLE mine UNION SELECT relid, inhparent FROM above JOIN pg_inherits ON inhrelid = oid),
    types (relid, oid) AS (
        SELECT relid, atttypid FROM mine JOIN pg_attribute ON attrelid = oid AND atttypid >= 16384
        UNION SELECT relid, greatest(typbasetype, typelem) FROM types JOIN pg_type t ON t.oid = types.oid)
    SELECT i.type || ' ' || i.identity AS identity, relids, conname AS name, convalidated AS valid,
           {CALLS_CODE.format(types="ARRAY[]::oid[]")} AS has_code,
           format('ALTER %s DROP CONSTRAINT IF EXISTS %I;', holder, conname) AS drop,
           format('ALTER %s ADD CONSTRAINT %I %s; COMMENT ON CONSTRAINT %2$I ON %4$s IS %5$L;', holder, conname,
                  pg_get_constraintdef(k.oid) || CASE WHEN convalidated THEN ' NOT VALID' ELSE '' END,
                  regexp_replace(holder, '^TABLE ', ''), obj_description(k.oid, 'pg_constraint')) AS create,
           format('ALTER %s VALIDATE CONSTRAINT %I', holder, conname) AS validate
    FROM pg_constraint k, pg_identify_object(k.tableoid, k.oid, 0) i, LATERAL (
        SELECT CASE contypid WHEN 0 THEN 'TABLE ' || conrelid::regclass ELSE 'DOMAIN ' || contypid::regtype END,
               ARRAY(SELECT relid FROM above WHERE oid = conrelid
                     UNION SELECT relid FROM types WHERE oid = contypid AND oid <> 0), conbin) of (holder, relids, tree)
    WHERE (contype = 'c' OR (contype = 'n' AND NOT convalidated)) AND ($4 OR NOT convalidated) AND coninhcount = 0
      AND relids <> '{{}}' AND coalesce((to_jsonb(k) ->> 'conenforced')::bool, true) ORDER BY 1"""

_ON_THE_SOURCE = """SELECT i.type || ' ' || i.identity FROM pg_constraint k, pg_identify_object(k.tableoid, k.oid, 0) i
                    WHERE contype = 'c' AND conname = ANY ($1)"""
_SETTING_ASIDE = "1885827971, pg_catalog.hashtext($1)"
_INVALID_TEXT = "22P02"


def find(target: Session, rels: Sequence[Rel], *, valid_too: bool = False) -> list[Check]:
    """Return the NOT VALID checks of these tables, of their parents and of their columns' domains."""
    schemas = [rel.target.schema for rel in rels]
    names = [rel.target.name for rel in rels]
    with target.atomic(), settings.of_the_source(target):  # Queued steps run under these.
        return target.records(Check, _CHECKS, [rel.relid for rel in rels], schemas, names, valid_too)


def suspects(target: Session, rel: Rel, error: Error) -> list[Check]:
    """Return the checks that may have rejected a row.

    An error from within a function names no check, so then every check that calls a function is a suspect.
    """
    violation = error.sqlstate == CHECK_VIOLATION
    from_function = error.sqlstate[:2] not in ("", "23") and error.sqlstate != _INVALID_TEXT
    rejected_by_target = isinstance(error, Blocked) and error.side == "target"
    may_be_a_check = rejected_by_target and (violation or from_function)
    if not (rel.created and may_be_a_check):
        return []
    rels = store.read_rels(target.state)
    return [
        check
        for check in find(target, list(rels.values()), valid_too=True)
        if rel.relid in check.relids and all(rels[relid].created for relid in check.relids)
        if (check.name == error.constraint if violation else check.has_code)
    ]


def set_aside_failing(target: Session, rel: Rel, error: Error) -> bool:
    """Postpone until cutover each suspect that the source has too. Returns whether there was one.

    The caller must have a transaction open.
    """
    if not (found := suspects(target, rel, error)):
        return False
    with target.other_side() as source:
        on_source = source.column(_ON_THE_SOURCE, [check.name for check in found])
    failing = [check for check in found if check.identity in on_source]
    for check in failing:
        log.warning("%s is held back until cutover, since it fails on a row of the source", check.identity)
        target.run(check.drop)
        step_queue.insert(target.state, [check.step(Stage.CUTOVER, check.validate if check.valid else None)])
    return bool(failing)


def set_aside(target: Session, copying: Sequence[Rel]) -> None:
    """Before a copy, drop the NOT VALID checks of its tables. They are added again once their tables are ready."""
    if not target.value("SELECT true FROM pg_catalog.pg_constraint WHERE NOT convalidated AND contype <> 'f' LIMIT 1"):
        return
    # One worker at a time, since a check that another has just dropped would be read without its definition.
    target.state.run(f"SELECT pg_catalog.pg_advisory_lock({_SETTING_ASIDE})")
    try:
        _set_aside(target, copying)
    finally:
        if not target.lost:
            target.state.run(f"SELECT pg_catalog.pg_advisory_unlock({_SETTING_ASIDE})")


def _set_aside(target: Session, copying: Sequence[Rel]) -> None:
    rels = store.read_rels(target.state)
    for check in find(target, list(rels.values())):
        if any(rel.relid in check.relids for rel in copying) and all(rels[relid].created for relid in check.relids):
            with target.atomic():
                target.set_local(lock_timeout="1s")  # The table's readers queue behind this lock.
                target.run(check.drop)
                step_queue.insert(target.state, [check.step(Stage.POST_DATA)])
