"""`check` for a whole server: what all databases need together, and then each one's own check.

A database that the target lacks is checked against a scratch database of the same encoding and locale.
"""

import secrets
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial

from psycopg import sql

from pgsub.core.codes import Code
from pgsub.core.errors import Blocked, Error
from pgsub.core.findings import Finding, accepting, blocker, counted, some, warning
from pgsub.core.phases import Phase
from pgsub.move import check, forecast, readiness
from pgsub.move.check import Check
from pgsub.move.servers.members import Server
from pgsub.move.side_by_side import side_by_side
from pgsub.pg.sessions import Endpoints, Session
from pgsub.schema import roles
from pgsub.schema.archive import reprinting
from pgsub.source import databases, server, services
from pgsub.source.selection import Definition
from pgsub.subscription.planning import checks
from pgsub.subscription.starts import builtin

# The connections that each side needs: for a database that streams, for its cutover besides, and for a copy's job.
_STREAMING = 3
_CUTOVER = 3
_JOB = 3
_AT_ONCE = 2
_OF_THE_SERVER = (
    Code.CAPACITY,
    Code.DECODING,
    Code.SYNCHRONOUS_STANDBY,
    Code.VERSION,
    Code.WAL_ARCHIVE,
    Code.WAL_RETENTION,
)


def check_all(whole: Server, given: Definition, request: check.CheckRequest, jobs: int) -> Check:
    endpoints = whole.endpoints
    with endpoints.source("check") as source, whole.target("check") as target:
        if findings := [*checks.versions(source, target), *_same_server(source, target)]:
            return Check(False, 0, findings)
        members = whole.members()
        definition = whole.definition(given, members)
        names = sorted({*members, *whole.unsubscribed(members, definition)})
        findings += _unmatched(source, whole.excluded)
        findings += builtin.unmatched(target, definition.adopt) if definition.adopt and not members else ()
        reserved = whole.reservations() if definition.from_clone else {}
        if definition.from_clone and not (members or reserved):
            return check.result(
                [blocker(Code.START, "the source has no reservation", "Run pgsub reserve, then take the clone.")], 0
            )
        findings += free_slots(source, len(set(names) - members.keys() - reserved.keys()), jobs)
        findings += _free_connections(source, target, len(names), len(names) - len(members), jobs)
        present = set(target.column("SELECT datname FROM pg_database"))
        if (lacking := sorted(set(names) - present)) and (refusal := list(_may_create_databases(target, lacking))):
            findings += refusal
            names = [name for name in names if name in present]
        with ExitStack() as stack:
            keepers = [stack.enter_context(each.target("check")) for each in whole.of(list(members))]
            same_names = {name: name for name in names}
            move = readiness.Move(endpoints, definition, source, keepers or [target], same_names, is_new=not members)
            if request.only_for_run:
                findings += roles.foresee(source, target)
            elif not any(member.reverses or member.cutover is Phase.DONE for member in members.values()):
                findings += accepting(readiness.of_server(move, rehearse=True), request.accepted)
        if (lacking := sorted(set(names) - present)) and not reprinting.has_scratch(target):
            message = f"pg_hba.conf allows no scratch database, so these are checked once they exist: {some(lacking)}"
            findings.append(warning(Code.SERVER, message))
        else:
            lacking = []

    def check_one(database: Endpoints) -> Check:
        try:
            with (
                database.source("check") as source,
                _with_a_target(database, source, whole, present) as reachable,
                reachable.target("check") as target,
            ):
                return check.check(reachable, source, target, definition, request)
        except Error as error:
            return Check(
                False,
                0,
                [blocker(Code.SERVER, error.message, error.hint or "Or leave it out with --exclude-database.")],
            )

    each = whole.of([name for name in names if name not in lacking])
    results = side_by_side([(database, partial(check_one, database)) for database in each], _AT_ONCE)
    for database, result in zip(each, results, strict=True):
        findings += (one if one.code in _OF_THE_SERVER else database.placed(one) for one in result.findings)
    if not names:
        findings.append(blocker(Code.START, "no database is left to move"))
    forecasts = {one.database: result.forecast for one, result in zip(each, results, strict=True) if result.forecast}
    return check.result(findings, sum(result.tables for result in results), forecast.merged(forecasts, request.limits))


@contextmanager
def _with_a_target(database: Endpoints, source: Session, whole: Server, present: set[str]) -> Iterator[Endpoints]:
    if database.database in present:
        yield database
        return
    name = f"pgsub_scratch_{secrets.token_hex(4)}"
    with whole.target("check") as keeper:
        try:
            keeper.run(databases.creation(source, keeper, database.database, name))
        except Blocked as error:
            hint = "The target's server needs the same locale. Or create the database yourself, with another."
            raise error.within("the target cannot create it", hint) from None
        try:
            keeper.run(sql.SQL("REVOKE ALL ON DATABASE {} FROM PUBLIC").format(sql.Identifier(name)))
            yield replace(database, target_conninfo=keeper.conninfo_of_scratch(name))
        finally:
            with suppress(Error):
                reprinting.drop_scratch(keeper, [name])


def _same_server(source: Session, target: Session) -> Iterator[Finding]:
    if server.is_same(source, target):
        yield blocker(Code.SERVER, "the source and the target are the same server", "Give --target another server.")


def _unmatched(source: Session, patterns: Sequence[str]) -> Iterator[Finding]:
    names = source.column("SELECT datname FROM pg_database")
    for pattern in patterns:
        if not any(databases.is_excluded(name, [pattern]) for name in names):
            yield warning(Code.NO_MATCH, f"--exclude-database {pattern} matches no database")


def _may_create_databases(target: Session, names: list[str]) -> Iterator[Finding]:
    query = "SELECT quote_ident(rolname) FROM pg_roles WHERE rolname = user AND NOT (rolsuper OR rolcreatedb)"
    if user := target.value(query):
        yield blocker(
            Code.PRIVILEGE,
            f"the role {user} cannot create these databases: {some(names)}",
            target=f"ALTER ROLE {user} CREATEDB;",
        )


def free_slots(source: Session, new: int, jobs: int) -> Iterator[Finding]:
    """Each new database takes a slot and a walsender for good, and copying takes at least one more of each."""
    room = server.room(source)
    subject = counted(new, "database")
    for setting, free, what in (
        ("max_replication_slots", room.slots, "replication slots"),
        ("max_wal_senders", room.walsenders, "walsenders"),
    ):
        if new and free < new + 1:
            lack = blocker(
                Code.CAPACITY, f"{setting} on the source leaves {free} free {what}, and {subject} need {new + 1}"
            )
            enough = int(source.value(f"SHOW {setting}")) - free + new + jobs + 4
            yield services.setting(source, lack, setting, str(enough), restarts=True)


def _free_connections(source: Session, target: Session, total: int, new: int, jobs: int) -> Iterator[Finding]:
    subject = counted(total, "database")
    for session in (source, target):
        per_database = _STREAMING + (session is source and source.major < 12)  # whose walsenders count too
        streaming = new * per_database + (_JOB if new else 0)
        cutover = new * per_database + total * _CUTOVER + jobs * _JOB
        if (free := server.free_connections(session)) < cutover:
            level, needed, purpose = (
                (blocker, streaming, "stream") if free < streaming else (warning, cutover, "cut over")
            )
            lack = level(
                Code.CAPACITY,
                f"the {session.side} has {free} free connections, and {subject} need {needed} to {purpose}",
            )
            enough = int(session.value("SHOW max_connections")) + cutover - free + 10
            lack = replace(
                lack, hint="Or raise the limit of the role or the database, if that is what stands in the way."
            )
            yield services.setting(session, lack, "max_connections", str(enough), restarts=True)
