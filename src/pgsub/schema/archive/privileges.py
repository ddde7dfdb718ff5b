"""Privileges, which get a diff of their own: an archive's ACL entry only adds to what a new object is taken to have.

A privilege that an object's owner has or has granted names no role here, so it stays the same under another owner.
"""

import json
import re
import sys
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from importlib.resources import files
from typing import Any, NamedTuple

from pgsub.model.reading import USER_SCHEMA
from pgsub.model.statements import quoted
from pgsub.pg.sessions import Session
from pgsub.schema.archive import catalog
from pgsub.schema.archive.toc import NO_ADDRESS, Address, address

PUBLIC, OWNER = "", "\0"  # no role can have these names

_QUERY = (files(__package__) / "privileges.sql").read_text().format(user_schema=USER_SCHEMA)
_DEFAULTS = f"""
    SELECT pg_get_userbyid(defaclrole) AS owner, coalesce(nspname, '') AS schema, defaclobjtype AS letter,
           defaclacl::text[] AS acl, pg_has_role(defaclrole, 'USAGE') AS manageable
    FROM pg_default_acl LEFT JOIN pg_namespace n ON n.oid = defaclnamespace WHERE n.oid IS NULL OR {USER_SCHEMA}"""
_WORDS = {
    "r": "SELECT",
    "a": "INSERT",
    "w": "UPDATE",
    "d": "DELETE",
    "D": "TRUNCATE",
    "x": "REFERENCES",
    "t": "TRIGGER",
    "m": "MAINTAIN",
    "X": "EXECUTE",
    "U": "USAGE",
    "C": "CREATE",
    "T": "TEMPORARY",
    "c": "CONNECT",
}
_ALL_ON_TABLES = frozenset(_WORDS[letter] for letter in "rawdDxt")  # as ALL was before 17
# By pg_default_acl's letter: the objects, their kind, and what the owner and everyone else start with.
_DEFAULTS_FOR = {
    "r": ("TABLES", "TABLE", "arwdDxtm", ""),
    "S": ("SEQUENCES", "SEQUENCE", "rwU", ""),
    "f": ("FUNCTIONS", "ROUTINE", "X", "X"),
    "T": ("TYPES", "TYPE", "U", "U"),
    "n": ("SCHEMAS", "SCHEMA", "UC", ""),
    "L": ("LARGE OBJECTS", "LARGE OBJECT", "rw", ""),
}
_ROLE = r'((?:"(?:[^"]|"")*"|[^=/"])*)'
_ITEM = re.compile(rf"{_ROLE}=([^/]*)/{_ROLE}", re.DOTALL)


class Grant(NamedTuple):
    grantee: str
    privilege: str
    grantable: bool = False
    grantor: str = OWNER
    column: str = ""


Grants = frozenset[Grant]


@dataclass(frozen=True, slots=True)
class Acl:
    kind: str  # as GRANT calls it
    label: str
    owner: str
    grants: Grants
    initial: Grants  # what it had when it was made
    address: Address = NO_ADDRESS
    given: bool = False  # whether initdb or an extension has made it
    extension: int | None = None
    manageable: bool = True  # by the session's role
    prefix: str = ""  # for default privileges, the words before GRANT
    schema: str = ""  # to which those are limited
    with_maintain: bool = True  # else that privilege is not compared, and goes with all the others

    @property
    def key(self) -> tuple[str, str, str]:
        return self.prefix, self.kind, "" if self.kind == "DATABASE" else self.label

    @property
    def identity(self) -> str:
        """Marks the queued steps that grant on this object."""
        return " ".join(("privileges", *self.key))

    @property
    def title(self) -> str:
        if self.prefix:
            place = f" in schema {self.schema}" if self.schema else ""
            return f"the default privileges of {self.owner} on {self.kind.lower()}{place}"
        return f"the privileges on {self.kind.lower()} {self.label}".replace('"', "")


def read(session: Session, with_maintain: bool) -> list[Acl]:
    """Read every ACL of a database. Without `with_maintain`, MAINTAIN goes with ALL and is not compared."""
    with catalog.quoting(session):
        acls = session.converted(lambda row: _acl(row, with_maintain), _QUERY)
    for row in session.rows(_DEFAULTS):
        acls.append(_default_acl(row.owner, row.schema, row.letter, row.acl, row.manageable, with_maintain))
    return acls if with_maintain else [replace(acl, with_maintain=False) for acl in acls]


def _acl(row: Any, with_maintain: bool) -> Acl:
    grants = _parse(tuple(row.acl), row.owner, with_maintain)
    initial = _parse(tuple(row.initial), _first_owner(row.initial) or row.owner, with_maintain)
    for column, items, initial_items in json.loads(row.columns):
        grants |= _parse(tuple(items or ()), row.owner, with_maintain, column)
        initial |= _parse(tuple(initial_items or ()), row.owner, with_maintain, column)
    place = address(row.catalog, row.oid)
    kind, label, owner = map(sys.intern, (row.kind, row.label, row.owner))
    return Acl(kind, label, owner, grants, initial, place, row.given, row.extension, row.manageable)


def _first_owner(initial: list[str]) -> str | None:
    """An object's first privileges were granted by its owner of that time, who may have changed since."""
    grantors = {grant.grantor for grant in _parse(tuple(initial), OWNER, True)}
    return grantors.pop() if len(grantors) == 1 else None


def _default_acl(owner: str, schema: str, letter: str, items: list[str], manageable: bool, with_maintain: bool) -> Acl:
    """Make an Acl from a row of pg_default_acl. A schema's defaults add to the global ones, and so start empty."""
    objects, _, of_owner, of_all = _DEFAULTS_FOR[letter]
    standard = {Grant(who, _WORDS[each]) for who, letters in ((OWNER, of_owner), (PUBLIC, of_all)) for each in letters}
    initial = frozenset(each for each in standard if not schema and (with_maintain or each.privilege != "MAINTAIN"))
    grants = _parse(tuple(items), owner, with_maintain)
    return in_schema(Acl(objects, "", owner, grants, initial, manageable=manageable), schema)


def in_schema(defaults: Acl, schema: str) -> Acl:
    """These default privileges, for one schema or, without a name, for all."""
    place = f" IN SCHEMA {quoted(schema)}" if schema else ""
    prefix = f"ALTER DEFAULT PRIVILEGES FOR ROLE {quoted(defaults.owner)}{place} "
    return replace(defaults, prefix=prefix, schema=schema)


@cache
def _parse(items: tuple[str, ...], owner: str, with_maintain: bool, column: str = "") -> Grants:
    """Parse aclitems such as `reader=r*w/owner`. The result is cached, since most objects have one of a few ACLs."""

    def role(text: str) -> str:
        name = text[1:-1].replace('""', '"') if text.startswith('"') else text
        return OWNER if name == owner else name

    return frozenset(
        Grant(role(item[1]), _WORDS[letter], bool(star), role(item[3]), column)
        for item in filter(None, map(_ITEM.fullmatch, items))
        for letter, star in re.findall(r"(\w)(\*?)", item[2])
        if letter != "m" or with_maintain
    )


def granted_by_default(defaults: Iterable[Acl], kind: str) -> set[str] | None:
    """The roles to which default privileges may open a new object of a kind. None if there are no such defaults."""
    objects = [objects for objects, of_kind, _, _ in _DEFAULTS_FOR.values() if of_kind == kind]
    acls = [acl for acl in defaults if acl.prefix and acl.kind in objects]
    return {acl.owner if g.grantee == OWNER else g.grantee for acl in acls for g in acl.grants} if acls else None


def relative(wanted: Acl, present: Acl) -> Grants:
    """Apply the source's changes since an object was made to the privileges that the target's started with.

    This is for objects of initdb or an extension, whose initial privileges may differ between the servers.
    """
    return (present.initial - (wanted.initial - wanted.grants)) | (wanted.grants - wanted.initial)


def diff(acl: Acl, present: Grants, wanted: Grants, suspects: Collection[str] = ()) -> tuple[str, str]:
    """The SQL that revokes, and the SQL that then grants. `suspects` may have privileges beyond `present`.

    A role that has too much loses everything, and gets back what it should have. That also takes what it has passed on.
    """
    losing = {grant.grantee for grant in present - wanted}.union(suspects)
    if losing and any(grant.grantor != OWNER for grant in present):
        losing |= {grant.grantee for grant in present if grant.grantee != OWNER}
    revoke = ""
    if losing:
        roles = ", ".join(dict.fromkeys(_role(acl, name) for name in sorted(losing)))
        revoke = f"{acl.prefix}REVOKE ALL ON {_object(acl)} FROM {roles} CASCADE;"
    kept = {grant for grant in present if grant.grantee not in losing}
    return revoke, " ".join(_grant_statements(acl, wanted - kept))


def _grant_statements(acl: Acl, grants: Collection[Grant]) -> Iterator[str]:
    """Yield the GRANTs. Each grantor's statements come after those that give it the right to grant."""
    by_grantor: defaultdict[str, list[Grant]] = defaultdict(list)
    for grant in sorted(grants):
        by_grantor[grant.grantor].append(grant)
    while by_grantor:
        waiting = {
            g.grantee for grantor, made in by_grantor.items() for g in made if g.grantable and g.grantee != grantor
        }
        grantor = min(by_grantor, key=lambda name: (name != OWNER, name in waiting, name))
        statements = list(_statements_of_grantor(acl, by_grantor.pop(grantor)))
        yield from statements if grantor == OWNER else [f"SET ROLE {quoted(grantor)};", *statements, "RESET ROLE;"]


def _statements_of_grantor(acl: Acl, grants: list[Grant]) -> Iterator[str]:
    grouped: defaultdict[tuple[str, bool], list[str]] = defaultdict(list)
    for grant in grants:
        column = f" ({quoted(grant.column)})" if grant.column else ""
        grouped[grant.grantee, grant.grantable].append(grant.privilege + column)
    for (grantee, grantable), words in grouped.items():
        option = " WITH GRANT OPTION" if grantable else ""
        to = f"ON {_object(acl)} TO {_role(acl, grantee)}{option};"
        if not acl.with_maintain and _ALL_ON_TABLES.issubset(words):
            yield f"{acl.prefix}GRANT ALL {to}"
            words = [word for word in words if word not in _ALL_ON_TABLES]
        if words:
            yield f"{acl.prefix}GRANT {', '.join(words)} {to}"


def _object(acl: Acl) -> str:
    return f"{acl.kind} {acl.label}".strip()


def _role(acl: Acl, name: str) -> str:
    return quoted_grantee(acl.owner if name == OWNER else name)


def quoted_grantee(name: str) -> str:
    return "PUBLIC" if name == PUBLIC else quoted(name)


def roles(acl: Acl) -> set[str]:
    named = {name for grant in acl.grants - acl.initial for name in (grant.grantee, grant.grantor)}
    return (named | ({acl.owner} if acl.prefix else set())) - {PUBLIC, OWNER}


def among(grants: Grants, existing: Collection[str]) -> Grants:
    """Leave out the grants that name a role which does not exist. That can only reduce access."""
    return frozenset(g for g in grants if all(n in existing or n in (PUBLIC, OWNER) for n in (g.grantee, g.grantor)))
