"""Which of a server's databases move with --all-databases, and how each is created."""

from collections.abc import Sequence

from psycopg import sql

from pgsub.pg.sessions import Session
from pgsub.source.patterns import parse_pattern

# Left out are pgsub's scratch databases, and those of managed services, which let no customer in.
_OF_USERS = """datconnlimit <> -2
    AND datname !~ '^(template0|pgsub_scratch_[0-9a-f]{8}|rdsadmin|cloudsqladmin|azure_(maintenance|sys))$'"""
_MOVABLE = f"SELECT datname FROM pg_database WHERE datallowconn AND NOT datistemplate AND {_OF_USERS} ORDER BY 1"
_UNMOVABLE = f"""SELECT datname, datallowconn FROM pg_database
                 WHERE (datistemplate OR NOT datallowconn) AND {_OF_USERS} ORDER BY 1"""
_PROVIDERS = {"i": "ICU", "b": "BUILTIN"}


def movable(session: Session) -> list[str]:
    """The databases that take connections, templates aside."""
    return session.column(_MOVABLE)


def is_excluded(name: str, excluded: Sequence[str]) -> bool:
    """A database's exact name matches too, since one such as Crm-EU would otherwise need quotes."""
    return name in excluded or any(parse_pattern(each, 1)[0].fullmatch(name) for each in excluded if "." not in each)


def selected(session: Session, excluded: Sequence[str]) -> list[str]:
    names = movable(session)
    patterns = [each for each in excluded if each not in names]
    return [name for name in names if name not in excluded and not is_excluded(name, patterns)]


def unmovable(session: Session, excluded: Sequence[str]) -> list[tuple[str, bool]]:
    """The templates and the closed databases that are not excluded, each with whether it takes connections."""
    return [(name, is_open) for name, is_open in session.rows(_UNMOVABLE) if not is_excluded(name, excluded)]


def creation(source: Session, target: Session, database: str, as_name: str) -> sql.Composable:
    """Compose CREATE DATABASE with the source's encoding and locale. Its other properties come with its schema."""
    facts = source.value("SELECT to_jsonb(d) FROM pg_database d WHERE datname = $1", database)
    encoding, tablespace = source.rows(
        """SELECT pg_encoding_to_char(encoding) AS encoding, spcname FROM pg_database
           JOIN pg_tablespace t ON t.oid = dattablespace WHERE datname = $1""",
        database,
    )[0]
    options = {"ENCODING": encoding, "LC_COLLATE": facts["datcollate"], "LC_CTYPE": facts["datctype"]}
    if provider := _PROVIDERS.get(facts.get("datlocprovider")):
        options["LOCALE_PROVIDER"] = provider.lower()
        options[f"{provider}_LOCALE"] = facts.get("datlocale") or facts["daticulocale"]
        options |= {"ICU_RULES": facts["daticurules"]} if facts.get("daticurules") else {}
    elif target.major >= 15:  # template0 may have another provider
        options["LOCALE_PROVIDER"] = "libc"
    query = "SELECT true FROM pg_tablespace WHERE spcname = $1 AND has_tablespace_privilege(oid, 'CREATE')"
    if tablespace != "pg_default" and target.value(query, tablespace):
        options["TABLESPACE"] = tablespace
    clauses = sql.SQL(" ").join(sql.SQL(name + " {}").format(value) for name, value in options.items())
    return sql.SQL("CREATE DATABASE {} TEMPLATE template0 {}").format(sql.Identifier(as_name), clauses)
