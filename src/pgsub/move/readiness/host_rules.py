"""What a server's pg_hba.conf asks of a role. Only a superuser can read it."""

import re
from collections.abc import Collection
from typing import Any, NamedTuple

from pgsub.pg.sessions import Session

_MAY_READ = """SELECT has_table_privilege('pg_hba_file_rules', 'SELECT')
                      AND has_function_privilege('pg_hba_file_rules()', 'EXECUTE')"""
_RULES = (
    """SELECT type, database, user_name, address, netmask, auth_method FROM pg_hba_file_rules WHERE error IS NULL"""
)
_LOOPBACK = ("127.0.0.1", "::1", "localhost", "samehost")


class Admission(NamedTuple):
    """How a role's clients are let into a database."""

    methods: set[str]  # empty if they are not
    is_remote: bool  # whether these are the rules for other hosts
    is_rejected: bool  # whether a rule keeps them out in so many words


class HostRules:
    def __init__(self, session: Session) -> None:
        self._rules = session.rows(_RULES) if session.value(_MAY_READ) else None

    def admission(self, role: str, groups: Collection[str], databases: Collection[str]) -> Admission | None:
        """Returns None if the rules cannot be read.

        Nothing tells where the clients are. So the rules for other hosts count, if there are any for the role.
        """
        if self._rules is None:
            return None
        first: dict[tuple[str, ...], Any] = {}
        for rule in self._rules:
            is_for_role = any(
                _matches(word, role) or (word[0] == "+" and word[1:] in groups) for word in rule.user_name
            )
            for database in databases if is_for_role else ():
                same = {"sameuser": database == role, "samerole": database in groups, "replication": False}
                if any(same.get(word, _matches(word, database)) for word in rule.database):
                    first.setdefault((database, rule.type, rule.address, rule.netmask), rule)
        rules = [rule for rule in first.values() if rule.auth_method != "reject"]
        by_tcp = [rule for rule in rules if rule.type != "local"]
        remote = [rule for rule in by_tcp if rule.address not in _LOOPBACK]
        return Admission(
            {rule.auth_method for rule in remote or by_tcp or rules}, bool(remote), bool(first) and not rules
        )


def _matches(word: str, name: str) -> bool:
    try:
        return word in ("all", name) or (word.startswith("/") and bool(re.search(word[1:], name)))
    except re.error:  # PostgreSQL has syntax of its own
        return True
