"""The settings that users' checks, generated columns, indexes and triggers depend on.

pgsub's sessions pin them, so that values travel unharmed and its own SQL means one thing. But an expression must give
what it gives for the application's writes. So around each statement that writes rows, they are the database's again.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from psycopg import sql

from pgsub.core.codes import Code
from pgsub.core.errors import Blocked
from pgsub.core.findings import Finding, blocker
from pgsub.pg.sessions import Session, commas

# Built-in functions and casts read these. None changes how the text of a value is read, but for the currency.
FOR_EXPRESSIONS = ("TimeZone", "lc_monetary", "lc_numeric", "lc_time", "default_text_search_config")
# These matter only inside users' functions.
FOR_FUNCTIONS = (*FOR_EXPRESSIONS, "search_path", "DateStyle", "IntervalStyle", "bytea_output")

_LIBRARIES = {"session_preload_libraries": "", "local_preload_libraries": "$libdir/plugins/"}
_LISTS = ("search_path", "temp_tablespaces", *_LIBRARIES)
_CURRENT = "SELECT name, setting FROM pg_catalog.pg_settings WHERE name = ANY ($1)"
# reset_val is as old as the session, and pgsub may have run ALTER DATABASE ... SET since. So the catalog comes first.
_DEFAULTS = """
    SELECT name, coalesce((SELECT substr(entry, length(name) + 2) FROM pg_db_role_setting, unnest(setconfig) AS entry
                           WHERE strpos(lower(entry), lower(name) || '=') = 1
                             AND setdatabase IN (0, (SELECT oid FROM pg_database WHERE datname = current_database()))
                             AND setrole IN (0, (SELECT oid FROM pg_roles WHERE rolname = session_user))
                           ORDER BY setrole = 0, setdatabase = 0 LIMIT 1), reset_val) AS value
    FROM pg_settings WHERE name = ANY ($1)"""
_USES_MONEY = """
    SELECT attrelid::regclass::text FROM pg_attribute JOIN pg_class c ON c.oid = attrelid
    WHERE c.oid >= 16384 AND relkind IN ('r', 'p', 'c') AND atttypid IN ('money'::regtype, 'money[]'::regtype)
    UNION ALL SELECT oid::regtype::text FROM pg_type WHERE typbasetype IN ('money'::regtype, 'money[]'::regtype)
    ORDER BY 1 LIMIT 1"""


@dataclass(frozen=True)
class SessionSettings:
    pinned: dict[str, str]  # The values in pgsub's session.
    target: dict[str, str]  # The values in the target's other sessions.
    source: dict[str, str]  # The source's values, but the target's where it lacks the source's locale or time zone.
    currency: str  # Both sides write money under this lc_monetary, which is the source's if the target has it.
    other_fractions: bool  # Money's stored integer means another amount on the target, as with cents and yen.


_known: WeakKeyDictionary[Session, SessionSettings] = WeakKeyDictionary()


def of(target: Session) -> SessionSettings:
    """Return the settings for a session on the target. They are read only once."""
    if target not in _known:
        with target.other_side() as source:
            _known[target] = _compare(source, target, defaults(target))
    return _known[target]


def defaults(session: Session) -> dict[str, str]:
    found = dict(session.rows(_DEFAULTS, list(FOR_FUNCTIONS)))
    # Unless it is named, pg_temp comes first, and an owner's code could hide a built-in type with a temporary one.
    return found | {"search_path": f"{found['search_path'] or 'pg_catalog'}, pg_temp"}


def current(session: Session) -> dict[str, str]:
    return dict(session.rows(_CURRENT, list(FOR_FUNCTIONS)))


def _compare(source: Session, target: Session, own: dict[str, str]) -> SessionSettings:
    pinned = current(target)
    wanted = defaults(source)
    usable = {name: value for name, value in wanted.items() if value == own[name] or _accepts(target, name, value)}
    currency = usable.get("lc_monetary", pinned["lc_monetary"])
    money = {"lc_monetary": currency}
    source_locale = wanted["lc_monetary"]
    target_locale = own["lc_monetary"]
    other_fractions = source_locale != target_locale and (
        _fraction_digits(source, source_locale) != _fraction_digits(target, target_locale)
    )
    return SessionSettings(pinned, own | money, own | usable | money, currency, other_fractions)


def _fraction_digits(session: Session, locale: str) -> int:
    with session.atomic(keep=False):
        session.set_local(lc_monetary=locale)
        return int(session.value("SELECT scale(1::money::numeric)"))


def money_findings(target: Session) -> Iterator[Finding]:
    """Money is stored without its currency's number of decimals, so both sides must agree on that."""
    if not of(target).other_fractions:
        return
    with target.other_side() as source:
        locale = defaults(source)["lc_monetary"]
        used = source.value(_USES_MONEY)
    if used:
        fix = "SELECT format('ALTER DATABASE %I SET lc_monetary = %L;', current_database(), $1::text)"
        yield blocker(
            Code.CURRENCY,
            f"the source keeps money in {used} under lc_monetary {locale}, and the target's currency has another "
            "number of decimals, so every amount would change",
            "The target's server must have that locale. Then restart any runner.",
            target=target.value(fix, locale),
        )


def _accepts(target: Session, name: str, value: str) -> bool:
    try:
        with target.atomic(keep=False):
            target.set_local(**{name: value})
    except Blocked:
        return False
    return True


@contextmanager
def of_the_source(target: Session, names: Sequence[str] = FOR_EXPRESSIONS) -> Iterator[None]:
    """Use the source's values of these settings, inside a transaction. After an error the caller must roll back."""
    known = of(target)
    differing = differences({name: known.source[name] for name in names}, known.pinned)
    if differing:
        target.set_local(**differing)
    yield
    if differing:
        target.set_local(**{name: known.pinned[name] for name in differing})


def differences(wanted: Mapping[str, str], present: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in wanted.items() if value != present[name]}


def alteration(whose: sql.Composable, name: str, value: str | None) -> sql.Composable:
    """Compose ALTER ROLE or ALTER DATABASE, for a value as pg_db_role_setting has it.

    A library that cannot be preloaded would end every new session, so the statement first loads it.
    """
    setting = sql.Identifier(*name.split("."))
    if value is None:
        return sql.SQL("ALTER {} RESET {}").format(whose, setting)
    words = re.findall(r'"(?:[^"]|"")*"|[^\s,]+', value) if name in _LISTS else []
    values = [word[1:-1].replace('""', '"') if word.startswith('"') else word for word in words] or [value]
    statement = sql.SQL("ALTER {} SET {} TO {}").format(whose, setting, commas(map(sql.Literal, values)))
    if name not in _LIBRARIES or not any(values):
        return statement
    loads = [sql.SQL("LOAD {}; ").format(each if "/" in each else _LIBRARIES[name] + each) for each in values]
    return sql.SQL("DO {}").format(sql.SQL("BEGIN {}{}; END").format(sql.Composed(loads), statement).as_string())
