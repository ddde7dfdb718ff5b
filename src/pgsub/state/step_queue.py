"""The queue of DDL that the target is still to run, in pgsub.todo.

A queued step is the SQL for one object that cannot be created yet, such as an index that waits for its table's copy.
Its stage says when it runs and who runs it, and `needs` names the tables that it waits for.

A step leaves the queue in the transaction that runs it, so a crash neither loses nor repeats it. The exception is
CREATE INDEX CONCURRENTLY, which runs outside a transaction. Its step first drops what an earlier attempt has left.
"""

from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from enum import StrEnum, auto

import psycopg

from pgsub.core.errors import DENIED, UNDEFINED, UNDEFINED_COLUMN, UNIQUE_VIOLATION, Blocked, Error, tolerating
from pgsub.pg.sessions import Session, State, Undo
from pgsub.target import owners, settings


class Stage(StrEnum):
    PRE_DATA = "early"  # before any row
    INDEXES = "table"  # by the worker of the one table that it needs, after the copy
    POST_DATA = "late"  # between the apply worker's batches, once the tables that it needs are ready
    ACCESS = auto()  # once every table is ready: a grant, or a publication
    VALIDATE = auto()  # a foreign key that has been added NOT VALID
    CONCURRENT = auto()  # an index that a schema change has added. Its identity is its quoted name.
    CUTOVER = auto()  # held back, since it would act on replicated rows


@dataclass(frozen=True)
class QueuedStep:
    stage: str
    needs: list[int]
    title: str
    identity: str | None  # as OBJECTS gives it
    statement: str
    validation: str | None = None
    owner: int | None = None  # the role to run it as
    kind: str = ""  # as the archive calls its object
    number: int = 0


# Every object that a user has made, by catalog and OID, with a name that means the same on any server.
OBJECTS = """
    SELECT classid, objid, found.type || ' ' || found.identity AS identity
    FROM (SELECT DISTINCT classid, objid FROM pg_catalog.pg_depend WHERE objid >= 16384
            AND classid <> ALL (ARRAY(SELECT oid FROM pg_catalog.pg_class WHERE relnamespace = 11  -- parts of a graph,
                                      AND relname ~ '^pg_propgraph_'))  -- some of which pg_identify_object refuses
          UNION SELECT tableoid, oid FROM pg_catalog.pg_namespace
          UNION SELECT tableoid, oid FROM pg_catalog.pg_extension
          UNION SELECT tableoid, oid FROM pg_catalog.pg_language
          UNION SELECT tableoid, oid FROM pg_catalog.pg_foreign_data_wrapper) made,
         pg_catalog.pg_identify_object(classid, objid, 0) found"""

CHECK = "CHECK CONSTRAINT"  # A step of this kind in the stage CUTOVER has been set aside, since a row has failed it.
LARGE_BYTES = 16 << 20  # from here on, a table's indexes are worth building side by side
DUPLICATES = (
    "The target has this key twice. If the source has too, its index is corrupt or sorts otherwise: delete one of the "
    "rows on both sides, and REINDEX there. If not, delete the target's own row. pgsub then goes on."
)
_GONE = (*UNDEFINED, UNDEFINED_COLUMN)
_NOT_GRANTED = ("01006", "01007")
_EXISTS_ALREADY = ("42P06", "42P07", "42710", "42723")


def insert(state: State, steps: Iterable[QueuedStep]) -> None:
    state.run_in_parts(
        """INSERT INTO pgsub.todo (subscription, stage, needs, title, identity, statement, validation, owner, kind)
           SELECT $1, stage, needs, title, identity, statement, validation, owner, kind
           FROM json_array_elements($2::json) WITH ORDINALITY each (fields, n),
                json_populate_record(NULL::pgsub.todo, fields)
           ORDER BY n""",
        map(vars, steps),
    )


def read(
    state: State, *stages: Stage, needing: Sequence[int] | None = None, limit: int | None = None
) -> list[QueuedStep]:
    return state.records(
        QueuedStep,
        """SELECT stage, needs, title, identity, statement, validation, owner, kind, number FROM pgsub.todo
           WHERE subscription = $1 AND stage = ANY ($2) AND (needs && $3::oid[] OR $4) ORDER BY number LIMIT $5""",
        [str(stage) for stage in stages],
        list(needing or ()),
        needing is None,
        limit,
    )


def replace_held_back(state: State, steps: Sequence[QueuedStep]) -> None:
    """Replace the steps that are held back until the cutover."""
    state.run("DELETE FROM pgsub.todo WHERE subscription = $1 AND stage = 'cutover'")
    insert(state, steps)


def prepare(target: Session) -> None:
    """Set up a transaction that restores objects. Function bodies go unchecked, as they may name later objects."""
    target.set_local(check_function_bodies="off", lock_timeout="10s", enable_seqscan="on")


def run_all(state: State, steps: Sequence[QueuedStep]) -> None:
    """Run steps in the caller's transaction. They are tried in one round trip first, and one by one if that fails."""
    if steps and not any(queued.owner or queued.validation for queued in steps):
        claim = "DELETE FROM pgsub.todo WHERE subscription = $1 AND number = ANY ($2)"
        with suppress(Blocked), state.session.atomic():
            if state.run(claim, [queued.number for queued in steps]) != len(steps):
                raise Undo
            _run_strictly(
                state.session, "\n".join(queued.statement + ";" for queued in steps), None, settings.FOR_EXPRESSIONS
            )
            return
    for queued in steps:
        run(state, queued)


def run(state: State, queued: QueuedStep) -> None:
    """Run one step in the caller's transaction. An object that a user has made meanwhile is left as it is.

    The step's row is claimed first, so two sessions cannot both run it. A constraint that is added NOT VALID stays in
    the queue, and moves to the stage VALIDATE.
    """
    validating = queued.stage == Stage.VALIDATE
    row = "WHERE subscription = $1 AND number = $2"
    if queued.validation and not validating:
        claimed = state.run(f"UPDATE pgsub.todo SET stage = 'validate' {row} AND stage <> 'validate'", queued.number)
    else:
        claimed = state.run(f"DELETE FROM pgsub.todo {row}", queued.number)
    if not claimed:
        return
    try:
        with state.session.atomic():
            if validating:
                owners.run_as(state.session, owners.of_check(state.session, queued.identity), str(queued.validation))
            else:
                run_definition(state.session, queued.statement, queued.owner)
    except Error as error:
        if queued.stage == Stage.ACCESS and error.sqlstate in _GONE:  # the object has been renamed or dropped meanwhile
            return
        if queued.identity and error.sqlstate in (*_EXISTS_ALREADY, "42P16", "42704"):
            exists = state.session.value(f"SELECT $1 IN (SELECT identity FROM ({OBJECTS}) objects)", queued.identity)
            # Nothing is left to do if a user has created the object by hand, or dropped the one to validate.
            if exists != validating:
                return
        hint = DUPLICATES if error.sqlstate == UNIQUE_VIOLATION else ""
        raise error.within(f"cannot {'validate' if validating else 'create'} {queued.title}", hint) from None


def run_definition(target: Session, statement: str, owner: int | None = None) -> None:
    """In the caller's transaction, run a statement that the source has written with every name qualified.

    A function that it calls, as in an index, may need the search path. That is tried only second, since under it
    another role's operator could stand in for a built-in one of the statement.
    """
    with tolerating(*UNDEFINED), target.atomic():
        _run_strictly(target, statement, owner, settings.FOR_EXPRESSIONS)
        return
    _run_strictly(target, statement, owner, settings.FOR_FUNCTIONS)


def _run_strictly(target: Session, statement: str, owner: int | None, names: Sequence[str]) -> None:
    """Run a statement, and raise if a GRANT or a REVOKE in it is not allowed. The server only warns of that."""
    refusals: list[str] = []

    def notice(diagnostic: psycopg.errors.Diagnostic) -> None:
        if diagnostic.sqlstate in _NOT_GRANTED:
            refusals.append(diagnostic.message_primary or "")

    target.conn.add_notice_handler(notice)
    try:
        owners.run_as(target, owner, statement, names)
    finally:
        target.conn.remove_notice_handler(notice)
    if refusals:
        raise Blocked(f"{refusals[0]} (on the target)", sqlstate=DENIED)


# Counts the steps that are still to run before a cutover. A removed table's steps do not count.
_OUTSTANDING = """SELECT count(*) FROM pgsub.todo WHERE subscription = $1 AND stage <> 'cutover'
                  AND needs <@ ARRAY(SELECT relid FROM pgsub.rel WHERE subscription = $1)"""


def outstanding(state: State) -> int:
    return int(state.value(_OUTSTANDING))


def indexes_left(state: State) -> int:
    """Count the queued indexes and constraints, including foreign keys, since those also read whole tables."""
    return int(state.value(f"{_OUTSTANDING} AND kind IN ('INDEX', 'CONSTRAINT', 'FK CONSTRAINT', 'CHECK CONSTRAINT')"))


def delete(state: State, queued: QueuedStep) -> None:
    state.run("DELETE FROM pgsub.todo WHERE subscription = $1 AND number = $2", queued.number)


def delete_grants(state: State, identity: str) -> None:
    state.run("DELETE FROM pgsub.todo WHERE subscription = $1 AND stage = 'access' AND identity = $2", identity)


# The session that runs steps beside the stream holds this advisory lock, from reading the queue until it disconnects.
_BACKGROUND = "1885827959, pg_catalog.hashtext($1)"


def run_in_background(state: State) -> None:
    """Validate the foreign keys and build the indexes whose tables are ready."""
    state.run(f"SELECT pg_advisory_lock({_BACKGROUND})")
    ready = set(state.column("SELECT relid FROM pgsub.rel WHERE subscription = $1 AND state = 'r'"))
    for queued in read(state, Stage.VALIDATE, Stage.CONCURRENT):
        if queued.stage == Stage.CONCURRENT and ready.issuperset(queued.needs):
            state.session.run(f"DROP INDEX CONCURRENTLY IF EXISTS {queued.identity}")  # left by an interrupted build
            state.session.set(**settings.of(state.session).source)
            state.session.run(queued.statement)
            state.session.set(**settings.of(state.session).pinned)
            delete(state, queued)
        elif ready.issuperset(queued.needs):
            with state.session.atomic():
                run(state, queued)


def any_for(state: State, relids: Sequence[int]) -> bool:
    """Whether `discard` would find any step to remove for these tables."""
    query = "SELECT true FROM pgsub.todo WHERE subscription = $1 AND (needs && $2::oid[] OR stage = 'access') LIMIT 1"
    return bool(state.value(query, list(relids)))


def discard(state: State, relids: Sequence[int]) -> None:
    """Remove these tables' steps and all grants, in the caller's transaction, before the tables change.

    The steps may no longer fit afterwards. The next plan queues what is needed then.
    """
    _withdraw(state, [*read(state, *Stage, needing=relids), *read(state, Stage.ACCESS)])


def replace_queue(state: State, steps: Sequence[QueuedStep], busy: Collection[int]) -> None:
    """Replace the queue with a new plan's steps, in the caller's transaction.

    A plan says nothing about tables that other workers are `busy` with, or that are not subscribed. Their steps stay.
    """
    subscribed = set(state.column("SELECT relid FROM pgsub.rel WHERE subscription = $1"))
    idle = subscribed.difference(busy)
    current = read(state, *Stage)
    staying = {step.statement for step in current if not idle.issuperset(step.needs)}
    _withdraw(state, [step for step in current if idle.issuperset(step.needs)])
    insert(state, [step for step in steps if step.statement not in staying])


def _withdraw(state: State, steps: Sequence[QueuedStep]) -> None:
    if any(queued.stage in (Stage.VALIDATE, Stage.CONCURRENT) for queued in steps):
        _interrupt_background(state)
    query = "DELETE FROM pgsub.todo WHERE subscription = $1 AND number = ANY ($2) RETURNING stage, identity"
    for stage, identity in state.rows(query, [queued.number for queued in steps]):
        if stage == Stage.CONCURRENT:  # what an interrupted build has left
            state.session.run(f"DROP INDEX IF EXISTS {identity}")


def _interrupt_background(state: State) -> None:
    """End the session that runs steps beside the stream, and keep out the next until the caller's transaction ends."""
    while not state.value(f"SELECT pg_catalog.pg_try_advisory_xact_lock({_BACKGROUND})"):
        state.run(
            """SELECT pg_catalog.pg_terminate_backend(pid), pg_catalog.pg_sleep(0.005) FROM pg_catalog.pg_locks
               WHERE locktype = 'advisory' AND classid = 1885827959 AND objid = pg_catalog.hashtext($1)::oid AND granted
                 AND database = (SELECT oid FROM pg_catalog.pg_database
                                 WHERE datname = pg_catalog.current_database())""",
        )
