"""Connection strings. libpq reads them, and its complaints are not passed on, since they quote the password."""

import re
from typing import Any

import psycopg
from psycopg import pq
from psycopg.conninfo import conninfo_to_dict, make_conninfo

from pgsub.core.errors import Usage, hide_passwords, one_line

_ADDRESS = ("host", "hostaddr", "port", "target_session_attrs")
_OTHER_DRIVERS = re.compile(r"^(?!postgres(ql)?://)[\w+:]+://|\b(database|db|username|server|ssl|schema)=", re.I)


def parse(text: str, side: str) -> dict[str, Any]:
    text = text.strip()
    try:
        options = conninfo_to_dict(text) if not text or re.search("[=:@]", text) else {"dbname": text}
    except (psycopg.ProgrammingError, UnicodeError):
        options = None
    if options is None or _is_misread(options):
        foreign = _OTHER_DRIVERS.search(text)
        raise Usage(
            f"the {side} is not a valid connection string" + (f": libpq does not know {foreign[0]}" if foreign else ""),
            hint="Use postgresql://user@host:port/dbname or 'host=... dbname=...'. "
            "In a URI, percent-encode a password's special characters, such as @ (%40) and / (%2F).",
        )
    return options


def _is_misread(options: dict[str, Any]) -> bool:
    """A password with an unescaped @ or / ends up in the host or the port, which libpq's errors would quote."""
    at_sign_in_host = "@" in str(options.get("host", ""))[1:]  # A leading @ names an abstract socket.
    text_in_port = bool(str(options.get("port", "")).strip("0123456789,"))
    return at_sign_in_host or text_in_port


def without_secrets(text: str, side: str) -> str:
    return make_conninfo(**{key: value for key, value in parse(text, side).items() if "password" not in key})


def with_defaults(text: str, side: str, defaults: dict[str, str]) -> dict[str, Any]:
    """Parse a connection string, and add those defaults that no service file or PG* variable overrides.

    If it names several hosts and no preference, the primary is chosen. So it is for `read-write`, which would pass
    over a database that a cutover has made read-only.
    """
    given = parse(text, side)
    # libpq resolves and checks every option, and then stops at this port, before it has connected anywhere.
    if "0-none" not in (complaint := _probe(given, port="0-none").get_error_message()):
        raise Usage(f"cannot connect to the {side}: {hide_passwords(one_line(complaint))}")
    found = _resolved(given)
    # psycopg would take these from PG* variables even where a service file has them.
    given |= {name: found[name] for name in _ADDRESS if name in found}
    if "," in found.get("host", "") + found.get("hostaddr", "") and found.get("target_session_attrs") == "any":
        given["target_session_attrs"] = parse(text, side).get("target_session_attrs", "primary")
    if found.get("target_session_attrs") == "read-write":
        given["target_session_attrs"] = "primary"
    return {name: found.get(name, value) for name, value in defaults.items()} | given


def _probe(given: dict[str, Any], **wrong: str) -> pq.abc.PGconn:
    return pq.PGconn.connect_start(make_conninfo(**{**given, **wrong, "password": "unused"}).encode())


def _resolved(given: dict[str, Any]) -> dict[str, str]:
    """The options once libpq has added those of the service file and of the variables."""
    options = _probe(given, sslmode="stop here").info
    return {option.keyword.decode(): option.val.decode(errors="replace") for option in options if option.val}


def address(text: str, side: str) -> str:
    """Where a connection string leads, for a person to read."""
    found = _resolved(parse(text, side))
    host = found.get("host") or found.get("hostaddr") or "the local socket"
    return f"{found.get('dbname') or found.get('user')} on {host}:{found.get('port')}"
