"""Plans the database's own properties: its owner, comment and connection limit, and the settings of ALTER DATABASE.

They are read from the catalogs and not from the archive, since the target's database may have another name.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

from psycopg import sql

from pgsub.db import Session
from pgsub.findings import Finding, warning
from pgsub.schema.steps import Rights, Step
from pgsub.schema.toc import hashed
from pgsub.state.step_queue import Stage
from pgsub.target.catalog import CALLS_CODE
from pgsub.target.settings import assignment

# These settings are never carried over, since they may have been set only for the sake of the move.
_FOR_THE_MOVE = ("session_replication_role", "default_transaction_read_only", "role")
_PROPERTIES = """
    SELECT datname AS name, pg_get_userbyid(datdba) AS owner, datconnlimit AS connections,
           shobj_description(oid, 'pg_database') AS comment, session_user AS user,
           (SELECT reset_val FROM pg_settings WHERE name = 'TimeZone') AS time_zone
    FROM pg_database WHERE datname = current_database()"""
_SETTINGS = """
    SELECT CASE setrole WHEN 0 THEN '' ELSE pg_get_userbyid(setrole) END AS role, setdatabase = 0 AS everywhere,
           unnest(setconfig) AS setting
    FROM pg_db_role_setting
    WHERE setdatabase IN (0, (SELECT oid FROM pg_database WHERE datname = current_database()))"""
_STORES_WHAT_CODE_COMPUTES = f"""
    SELECT true FROM (
        SELECT adbin FROM pg_attrdef JOIN pg_attribute ON (attrelid, attnum) = (adrelid, adnum) WHERE attgenerated <> ''
        UNION ALL SELECT indexprs FROM pg_index UNION ALL SELECT indpred FROM pg_index) expressions (tree)
    WHERE tree::text ~ ':vartype 1184 ' AND {CALLS_CODE.format(types="ARRAY[]::oid[]")} LIMIT 1"""


@dataclass(frozen=True)
class Setting:
    role: str  # empty for all roles
    everywhere: bool  # in every database of the server
    name: str

    @property
    def key(self) -> str:
        return hashed("setting", self.role, self.name)

    @property
    def title(self) -> str:
        return f"the setting {self.name} of {self.role or ('all roles' if self.everywhere else 'the database')}"

    @property
    def is_secret(self) -> bool:
        """An application's own setting may hold a key."""
        return "." in self.name


@dataclass
class Plan:
    steps: list[Step] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    keys: list[str] = field(default_factory=list)  # of the settings that are carried


def plan(source: Session, target: Session, rights: Rights, whole: bool, recorded: Collection[str]) -> Plan:
    """Unless the database moves whole, its settings are only reported, since they would reach past what moves."""
    (here,) = source.rows(_PROPERTIES)
    (there,) = target.rows(_PROPERTIES)
    database = sql.Identifier(there.name)
    found = Plan()
    if whole:
        found.steps += _properties(here, there, rights)
    wanted = _settings(source)
    present = _settings(target)
    zone = Setting("", False, "TimeZone")
    # An index or a generated column whose function reads the time zone is only right under the source's.
    zone_would_differ = here.time_zone != there.time_zone and zone not in wanted
    if whole and zone_would_differ and source.value(_STORES_WHAT_CODE_COMPUTES):
        found.steps.append(_step(database, zone, here.time_zone))
    for setting, value in wanted.items():
        is_carried = whole and not setting.everywhere and setting.name not in _FOR_THE_MOVE
        if is_carried:
            found.keys.append(setting.key)
        if present.get(setting) == value or (setting.role not in ("", *rights.roles) and not is_carried):
            continue
        step = _step(database, setting, value)
        if is_carried:
            found.steps.append(step)
        elif setting.name not in _FOR_THE_MOVE or setting.role not in ("", here.user):
            hint = "Its value is in the source's pg_db_role_setting." if step.secret else ""
            found.findings.append(warning(f"{setting.title} stays behind", hint, target=step.shown))
    for setting in present.keys() - wanted.keys():
        if not setting.everywhere and setting.key in recorded:
            found.steps.append(_step(database, setting, None))
    return found


def _properties(here: Any, there: Any, rights: Rights) -> Iterator[Step]:
    database = sql.Identifier(there.name)

    def step(what: str, statement: str, value: object, **more: Any) -> Step:
        text = sql.SQL(statement).format(database, value).as_string()
        return Step(
            f"the database's {what}", text, f"the database's {what} differs on the target", hashed(what), **more
        )

    if here.comment not in (None, there.comment):
        yield step("comment", "COMMENT ON DATABASE {} IS {};", here.comment, optional=True)
    if here.connections != there.connections:  # the limit waits for the cutover, or it could starve the copy
        limit = "ALTER DATABASE {} CONNECTION LIMIT {};"
        yield step("connection limit", limit, sql.SQL(str(here.connections)), stage=Stage.CUTOVER)
    if here.owner != there.owner and here.owner in rights.assignable:
        yield step("owner", "ALTER DATABASE {} OWNER TO {};", sql.Identifier(here.owner), optional=True)


def _settings(session: Session) -> dict[Setting, str]:
    parts = ((row, *row.setting.split("=", 1)) for row in session.rows(_SETTINGS))
    return {Setting(row.role, row.everywhere, name): value for row, name, value in parts}


def _step(database: sql.Identifier, setting: Setting, value: str | None) -> Step:
    role = sql.Identifier(setting.role) if setting.role else sql.SQL("ALL")
    if setting.everywhere:
        whose = sql.SQL("ROLE {}").format(role)
    else:
        whose = sql.SQL("ROLE {0} IN DATABASE {1}" if setting.role else "DATABASE {1}").format(role, database)
    statement = sql.SQL("ALTER {} {};").format(whose, assignment(setting.name, value))
    problem = f"{setting.title} differs on the target"
    return Step(setting.title, statement.as_string(), problem, setting.key, secret=setting.is_secret)
