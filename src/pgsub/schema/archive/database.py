"""Plans the database's own properties: its owner, comment and connection limit, and the settings of ALTER DATABASE.

They are read from the catalogs and not from the archive, since the target's database may have another name.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from psycopg import sql

from pgsub.pg.sessions import Session
from pgsub.pg.versions import GENERATED
from pgsub.schema.archive import defaults
from pgsub.schema.archive.defaults import Defaults, Setting
from pgsub.schema.archive.steps import Rights, Step
from pgsub.schema.archive.toc import hashed
from pgsub.state.step_queue import Stage
from pgsub.target.catalog import CALLS_CODE

_PROPERTIES = """
    SELECT datname AS name, pg_get_userbyid(datdba) AS owner, datconnlimit AS connections,
           shobj_description(oid, 'pg_database') AS comment
    FROM pg_database WHERE datname = current_database()"""
_STORES_WHAT_CODE_COMPUTES = f"""
    SELECT true FROM (
        SELECT adbin FROM pg_attrdef JOIN pg_attribute ON (attrelid, attnum) = (adrelid, adnum) WHERE {GENERATED} <> ''
        UNION ALL SELECT indexprs FROM pg_index UNION ALL SELECT indpred FROM pg_index) expressions (tree)
    WHERE tree::text ~ ':vartype 1184 ' AND {CALLS_CODE.format(types="ARRAY[]::oid[]")} LIMIT 1"""


@dataclass
class PropertiesPlan:
    steps: list[Step] = field(default_factory=list)
    keys: list[str] = field(default_factory=list)  # of the settings that are carried


def plan(
    source: Session, target: Session, rights: Rights, recorded: Collection[str], *, is_reverse: bool
) -> PropertiesPlan:
    """For a database that moves whole. Otherwise its settings would reach past what moves."""
    (properties,) = target.rows(_PROPERTIES)
    found = PropertiesPlan(list(_properties(source.rows(_PROPERTIES)[0], properties, rights)))
    here, there = Defaults(source), Defaults(target)
    wanted = defaults.wanted(here, there, rights.roles, recorded)
    for setting, value in wanted.items():
        present = there.in_database.get(setting)
        if is_reverse and present is None and defaults.is_same(setting, here, there):
            continue  # the old database has it from where the move has taken it
        step = replace(setting.step(properties.name, value), from_server=setting not in here.in_database)
        is_the_users = present is not None and setting.key not in recorded and setting not in here.in_database
        if is_the_users and not _cannot_wait(source, setting):
            found.steps.append(replace(step, stage=Stage.CUTOVER))  # a replica keeps it
            continue
        found.keys.append(setting.key)
        found.steps += [step] if present != value else []
    gone = (setting for setting in there.in_database if setting not in wanted and setting.key in recorded)
    found.steps += (setting.step(properties.name, None) for setting in gone)
    return found


def _cannot_wait(source: Session, setting: Setting) -> bool:
    """An index or a generated column whose function reads the time zone is only right under the source's."""
    is_zone = setting == Setting("", "TimeZone") and bool(source.value(_STORES_WHAT_CODE_COMPUTES))
    return is_zone or setting.is_secret  # which is never queued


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
