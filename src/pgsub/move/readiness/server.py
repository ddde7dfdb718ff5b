"""The findings about the two servers, for all the databases that move together."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from pgsub.core.codes import Code
from pgsub.core.errors import Error, Refused
from pgsub.core.findings import Finding, blocker, warning
from pgsub.model.reading import USER_SCHEMA
from pgsub.move.readiness import server_objects, settings
from pgsub.move.readiness.access import Judge
from pgsub.move.readiness.host_rules import HostRules
from pgsub.pg.sessions import Endpoints, Session
from pgsub.schema import roles
from pgsub.schema.archive.roles import lacking
from pgsub.schema.roles import catalog
from pgsub.source import databases, services
from pgsub.source.selection import Definition

# The roles that use the databases $1, with their members. If only the tables $2 move, then those that use these.
_USERS = """
    WITH RECURSIVE moving AS (SELECT oid FROM pg_database WHERE datname = ANY ($1)),
    used (role) AS (
        SELECT refobjid FROM pg_shdepend WHERE refclassid = 'pg_authid'::regclass AND CASE WHEN $2::oid[] IS NULL
            THEN dbid IN (TABLE moving) OR classid = 'pg_database'::regclass AND objid IN (TABLE moving)
            ELSE dbid IN (TABLE moving) AND (classid = 'pg_largeobject'::regclass
                                             OR classid = 'pg_class'::regclass AND objid = ANY ($2::oid[])) END
        UNION SELECT usesysid FROM pg_stat_activity WHERE datid IN (TABLE moving) AND $2::oid[] IS NULL
            AND pid NOT IN (SELECT pid FROM pg_stat_replication)
        UNION SELECT oid FROM pg_roles WHERE rolname IN ('pg_read_all_data', 'pg_write_all_data')
        UNION SELECT member FROM pg_auth_members JOIN used ON roleid = role)
    SELECT rolname FROM pg_roles WHERE oid IN (TABLE used)"""
_OWN = "SELECT session_user::text UNION SELECT current_user::text UNION SELECT pg_get_userbyid(10)::text"
_HAS_OBJECTS = f"""SELECT EXISTS (SELECT FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
                                  WHERE {USER_SCHEMA} AND relkind IN ('r', 'p', 'v', 'm')
                                    AND c.oid NOT IN (SELECT objid FROM pg_depend WHERE deptype = 'e'))"""


@dataclass(frozen=True)
class Move:
    endpoints: Endpoints
    definition: Definition
    source: Session  # in any of the databases
    targets: Sequence[Session]  # in each database that has a subscription, or else in any
    databases: dict[str, str]  # the target's name for each of the source's
    tables: list[int] | None = None  # the source's, if others stay
    is_new: bool = field(default=False, kw_only=True)  # whether there is no subscription yet

    def users_by_database(self) -> dict[str, set[str]]:
        providers = services.own_roles(self.source)
        return {name: set(self.source.column(_USERS, [name], self.tables)) - providers for name in self.databases}

    def users(self) -> set[str]:
        return set[str]().union(*self.users_by_database().values())


def of_server(move: Move, *, rehearse: bool) -> list[Finding]:
    """Bring what belongs to the server, and judge the result. A rehearsal does that in a transaction that it undoes."""
    source, target = move.source, move.targets[0]
    brings = move.definition.brings_roles
    findings = [*settings.tuning(source, target), *server_objects.tablespaces(source, target, move.databases)]
    findings += _databases_left_out(move) if move.definition.all_databases else ()
    if brings and move.is_new and move.definition.from_clone:  # whose roles will all follow the source's
        return findings + [each for each in of_roles(move) if each.code is Code.LOGIN]
    try:
        statements = server_objects.lacking(move.endpoints, source, target)
    except Refused as error:
        findings.append(warning(Code.SERVER_OBJECT, f"the servers cannot be compared: {error.message}", error.hint))
        statements = []
    spared = {*source.column(_OWN), *services.own_roles(source)}
    statements = [each for each in statements if not server_objects.names_any(each, spared)]
    existing = set(catalog.read(target))
    if brings and not rehearse:
        findings += roles.bring(source, move.targets, everything=True)
    with target.atomic(keep=False) if rehearse else target.atomic():
        findings += roles.rehearse(source, move.targets) if brings and rehearse else ()
        users = move.users()
        for statement in statements:
            if brings:
                findings += server_objects.carry(source, target, statement)
            elif statement.endswith(" TO PUBLIC") or server_objects.names_any(statement, users):
                findings.append(server_objects.report(source, statement))
        return findings + of_roles(move, created=set(catalog.read(target)) - existing)


def of_roles(move: Move, created: set[str] | None = None) -> list[Finding]:
    """This part is quick, and is asked again in the pause if a role has changed."""
    source, target = move.source, move.targets[0]
    wanted, present = catalog.movable(source), catalog.read(target)
    users_of = move.users_by_database()
    users = set[str]().union(*users_of.values())
    exempt = {*source.column(_OWN), *target.column(_OWN)}
    made = roles.followed(move.targets).union(created or ())
    if move.definition.from_clone:  # those that it has inherited have their passwords
        made = {name for name in made & wanted.keys() & present.keys() if wanted[name].oid != present[name].oid}
    judge = Judge(wanted, present, users, made, exempt)
    needed = (users & wanted.keys()) - exempt
    return [
        *(
            ()
            if move.definition.brings_roles
            else lacking(source, needed, {*present, *_never_made(source)}, "uses the database")
        ),
        *judge.attributes(),
        *judge.memberships(target.major),
        *judge.logins(HostRules(source), HostRules(target), move.databases, users_of),
    ]


def _never_made(source: Session) -> list[str]:
    return [*source.column("SELECT rolname FROM pg_roles WHERE rolname ~ '^pg_'"), *services.own_roles(source)]


def _databases_left_out(move: Move) -> Iterator[Finding]:
    """A stream's connection would keep anyone from creating a database from a template."""
    for name, is_open in databases.unmovable(move.source, move.definition.exclude_databases):
        if name == "template1" and not (is_open and _has_objects(move.endpoints.of_database(name))):
            continue
        what = "is a template" if is_open else "takes no connections"
        way = "IS_TEMPLATE false" if is_open else "ALLOW_CONNECTIONS true"
        hint = f"To move it, give it {way} for the time. Or leave it out with --exclude-database."
        if name == "template1":
            hint = "Bring them with pg_dump, and then pass --exclude-database template1."
            what = "has objects of yours"
        yield blocker(Code.DATABASE_LEFT_OUT, f"the database {name} {what}, and would stay behind", hint)


def _has_objects(endpoints: Endpoints) -> bool:
    try:
        with endpoints.source("check") as session:
            return bool(session.value(_HAS_OBJECTS))
    except Error:  # a provider may let nobody in
        return False
