"""The settings that the application's sessions begin with, and how the target's database gets the same.

They come from five places, of which the first wins: a role in the database, a role, the database, all roles, and the
server's configuration. pgsub writes only to the first and the third, which reach no other database of the target.
"""

import os
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from psycopg import sql

from pgsub.core.codes import Code
from pgsub.pg.sessions import Session
from pgsub.schema.archive.steps import Step
from pgsub.schema.archive.toc import hashed
from pgsub.source import services
from pgsub.target.settings import alteration

# Under another value of these, a statement gives another answer or fails.
ANSWERS = (
    *("DateStyle", "IntervalStyle", "TimeZone", "timezone_abbreviations", "search_path", "default_text_search_config"),
    *("default_transaction_isolation", "default_transaction_deferrable", "lc_monetary", "lc_numeric", "lc_time"),
    *("bytea_output", "extra_float_digits", "standard_conforming_strings", "backslash_quote", "array_nulls"),
    *("transform_null_equals", "xmlbinary", "xmloption", "lo_compat_privileges", "gin_fuzzy_search_limit"),
    *("row_security", "quote_all_identifiers"),
)
# For a whole database or for pgsub's own role, these may have been set only for the sake of the move.
_FOR_THE_MOVE = ("session_replication_role", "default_transaction_read_only", "role")
_BY_VARIABLE = {"TimeZone": "PGTZ", "DateStyle": "PGDATESTYLE"}  # libpq sends these as it connects
_UTC = re.compile(r"(etc/)?(utc|uct|gmt[+-]?0?|universal|zulu|greenwich)")
_STORED = """
    SELECT coalesce(rolname, '') AS role, setdatabase = 0 AS everywhere, unnest(setconfig) AS setting
    FROM pg_db_role_setting LEFT JOIN pg_roles r ON r.oid = setrole
    WHERE setdatabase IN (0, (SELECT oid FROM pg_database WHERE datname = current_database()))
      AND (setdatabase <> 0 OR setrole = 0
           OR rolcanlogin AND has_database_privilege(r.oid, current_database(), 'CONNECT') AND rolname <> ALL ($1))"""
_MAY_READ_FILES = """SELECT has_table_privilege('pg_file_settings', 'SELECT')
                            AND has_function_privilege('pg_show_all_file_settings()', 'EXECUTE')"""
_IN_FILES = "SELECT lower(name), setting FROM pg_file_settings WHERE applied ORDER BY seqno"
# An application's own settings, and those of libraries that a session loads for itself.
_CUSTOM = """SELECT name, setting FROM pg_file_settings WHERE applied AND strpos(name, '.') > 0
               AND strpos(current_setting('shared_preload_libraries'), split_part(name, '.', 1)) = 0 ORDER BY seqno"""
# A role that cannot read the files can still ask for a setting by name: for one that a function or a policy reads, or
# by which a common extension's operators answer.
_CUSTOM_BY_NAME = r"""
    SELECT name, current_setting(name, true) AS value FROM (
        SELECT (regexp_matches(body, $$current_setting\s*\(\s*'(\w+\.[\w.]+)'$$, 'gi'))[1] FROM (
            SELECT prosrc FROM pg_proc WHERE oid >= 16384 AND pronamespace::regnamespace::text !~ '^pgsub'
            UNION ALL SELECT concat(pg_get_expr(polqual, polrelid), pg_get_expr(polwithcheck, polrelid)) FROM pg_policy
        ) code (body)
        UNION SELECT unnest(ARRAY['pg_trgm.similarity_threshold', 'pg_trgm.word_similarity_threshold',
            'pg_trgm.strict_word_similarity_threshold', 'hnsw.ef_search', 'ivfflat.probes'])) names (name)
    WHERE current_setting(name, true) <> '' AND name !~ '^pgsub\.'
      AND name NOT IN (SELECT name FROM pg_settings WHERE source = 'default')"""


@dataclass(frozen=True)
class Setting:
    role: str  # empty for all roles
    name: str

    @property
    def key(self) -> str:
        return hashed("setting", self.role, self.name)

    @property
    def title(self) -> str:
        return f"the setting {self.name} of {self.role or 'the database'}"

    @property
    def is_secret(self) -> bool:
        """An application's own setting may hold a key."""
        return "." in self.name

    def step(self, database: str, value: str | None) -> Step:
        whose = sql.SQL("ROLE {0} IN DATABASE {1}" if self.role else "DATABASE {1}")
        statement = alteration(whose.format(sql.Identifier(self.role), sql.Identifier(database)), self.name, value)
        problem = f"{self.title} differs on the target"
        text = f"{statement.as_string()};"
        return Step(self.title, text, problem, self.key, secret=self.is_secret, code=Code.SETTING)


class Defaults:
    """One database's."""

    def __init__(self, session: Session) -> None:
        self.user: str = session.value("SELECT session_user::text")
        self.in_database: dict[Setting, str] = {}
        self.everywhere: dict[Setting, str] = {}
        for role, everywhere, text in session.rows(_STORED, list(services.own_roles(session))):
            name, value = text.split("=", 1)
            (self.everywhere if everywhere else self.in_database)[Setting(role, name)] = value
        self.of_server: dict[str, str] = {}  # without those that this session cannot see
        self.built_in: set[str] = set()  # those that nobody has configured
        self._read_server(session)

    def _read_server(self, session: Session) -> None:
        may_read_files = session.value(_MAY_READ_FILES)
        in_files = dict(session.rows(_IN_FILES)) if may_read_files else {}
        for name, value in session.rows(_CUSTOM if may_read_files else _CUSTOM_BY_NAME):
            if may_read_files or not self._is_stored_for_this_session(name):
                self.of_server[name] = value
        options = session.conn.info.options.lower()
        query = "SELECT name, reset_val, boot_val FROM pg_settings WHERE name = ANY ($1)"
        for name, value, built_in in session.rows(query, list(ANSWERS)):
            is_sent = name.lower() in options or os.environ.get(_BY_VARIABLE.get(name, ""))
            if is_sent or self._is_stored_for_this_session(name):
                if not may_read_files:
                    continue
                value = in_files.get(name.lower(), built_in)
            self.of_server[name] = value
            if value == built_in:
                self.built_in.add(name)

    def _is_stored_for_this_session(self, name: str) -> bool:
        return any(self._stored(Setting(role, name)) is not None for role in (self.user, ""))

    def _stored(self, setting: Setting) -> str | None:
        return self.in_database.get(setting, self.everywhere.get(setting))

    def value(self, setting: Setting) -> str | None:
        """What a session of the role begins with. None is unknown, or the server's value of a harmless setting."""
        found = (self._stored(setting), self._stored(Setting("", setting.name)), self.of_server.get(setting.name))
        return next((value for value in found if value is not None), None)

    def unseen(self) -> list[str]:
        return [name for name in ANSWERS if self.value(Setting("", name)) is None]


def _meaning(name: str, value: str | None) -> str | None:
    if value is None or name not in ANSWERS:
        return value
    if name.startswith("lc_"):
        return value.partition(".")[0].replace("POSIX", "C")
    plain = value.replace(" ", "") if name == "search_path" else value.replace(" ", "").lower()
    return "utc" if name == "TimeZone" and _UTC.fullmatch(plain) else plain


def is_same(setting: Setting, here: Defaults, there: Defaults) -> bool:
    return _meaning(setting.name, here.value(setting)) == _meaning(setting.name, there.value(setting))


def wanted(here: Defaults, there: Defaults, roles: Collection[str], recorded: Collection[str]) -> dict[Setting, str]:
    """What the target's database must store, so that sessions of the `roles` begin as they do on the source.

    `recorded` has the keys of the settings that pgsub has stored there before.
    """
    found = dict(here.in_database)
    for setting in _from_outside(here, there, roles):
        is_ours = setting.key in recorded and setting in there.in_database
        if (value := here.value(setting)) is not None and (is_ours or not is_same(setting, here, there)):
            found.setdefault(setting, value)
    return {
        setting: value
        for setting, value in found.items()
        if setting.name not in _FOR_THE_MOVE or setting.role not in ("", here.user, there.user)
    }


def _from_outside(here: Defaults, there: Defaults, roles: Collection[str]) -> Iterator[Setting]:
    """The settings that the source's sessions get from somewhere other than their database."""
    others = {"", *roles} - {here.user, there.user}
    yield from (setting for setting in here.everywhere if setting.role in others)
    # The application may log in as pgsub's own role, whose other settings may be meant for the move alone.
    of_roles = (setting for setting in (*here.everywhere, *there.everywhere) if setting.role in roles)
    yield from (setting for setting in of_roles if setting.name in ANSWERS)
    for name in here.of_server:
        setting = Setting("", name)
        is_unconfigured = name in here.built_in & there.built_in and there.value(setting) == there.of_server[name]
        if not is_unconfigured and (name not in ANSWERS or there.value(setting) is not None):
            yield setting
