"""Who may read a table of the source, and which of its rows. Nothing here but `policy_statements` locks a table."""

import json
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from pgsub.pg.sessions import Session


class Reader(NamedTuple):
    role: str  # empty for PUBLIC
    column: str  # empty for all


class RowPolicy(NamedTuple):
    name: str
    is_permissive: bool
    digest: str  # A rename of what the policy uses leaves this as it is.


@dataclass(frozen=True)
class Access:
    schema: str
    name: str
    readers: frozenset[Reader]  # besides the owner
    is_secured: bool  # by row security
    is_forced: bool
    policies: frozenset[RowPolicy]  # those that apply to SELECT

    @classmethod
    def load(cls, text: str) -> Self:
        fields: dict[str, Any] = json.loads(text)
        readers = frozenset(Reader(*each) for each in fields.pop("readers"))
        policies = frozenset(RowPolicy(*each) for each in fields.pop("policies"))
        return cls(**fields, readers=readers, policies=policies)

    def dump(self) -> str:
        return json.dumps(vars(self), default=sorted, ensure_ascii=False)

    @property
    def permissive(self) -> frozenset[RowPolicy]:
        return frozenset(policy for policy in self.policies if policy.is_permissive)

    def revoked_since(self, earlier: "Access") -> frozenset[Reader]:
        return earlier.readers - self.readers

    def hides_more_than(self, earlier: "Access") -> bool:
        """Whether row security may now hide a row that `earlier` showed.

        A permissive policy that is gone counts even while row security is off, or it would be forgotten.
        """
        is_new = not earlier.is_secured or (self.is_forced and not earlier.is_forced)
        has_restriction = bool(self.policies - self.permissive - earlier.policies)
        return (self.is_secured and (is_new or has_restriction)) or not earlier.permissive <= self.policies

    def is_narrower_than(self, earlier: "Access") -> bool:
        return bool(self.revoked_since(earlier)) or self.hides_more_than(earlier)


class Place(NamedTuple):
    """Where a table is, which decides who can name it and which other tables show its rows."""

    oid: int
    schema: str
    users: list[str]  # those with USAGE of the schema, besides its owner
    ancestors: dict[str, int]  # the OIDs by the labels


_PLACES = """
    SELECT c.oid, nspname,
        ARRAY(SELECT grantee::regrole::text FROM aclexplode(nspacl)
              WHERE privilege_type = 'USAGE' AND grantee <> nspowner),
        (WITH RECURSIVE above (oid) AS (
             SELECT inhparent FROM pg_inherits WHERE inhrelid = c.oid
             UNION SELECT inhparent FROM above JOIN pg_inherits ON inhrelid = above.oid)
         SELECT coalesce(json_object_agg(oid::regclass, oid::int8), '{}') FROM above)
    FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace WHERE c.oid = ANY ($1::oid[])"""
_ACCESS = """
    SELECT c.oid, json_build_object(
        'schema', nspname, 'name', relname, 'is_secured', relrowsecurity, 'is_forced', relforcerowsecurity,
        'readers', ARRAY(
            SELECT json_build_array(CASE grantee WHEN 0 THEN '' ELSE pg_get_userbyid(grantee) END, part)
            FROM (SELECT relacl, ''::name UNION ALL SELECT attacl, attname FROM pg_attribute
                  WHERE attrelid = c.oid AND attacl IS NOT NULL AND NOT attisdropped) parts (acl, part), aclexplode(acl)
            WHERE privilege_type = 'SELECT' AND grantee <> relowner),
        'policies', ARRAY(SELECT json_build_array(polname, polpermissive, md5(concat(polroles, polqual)))
                          FROM pg_policy WHERE polrelid = c.oid AND polcmd IN ('r', '*')))::text AS access
    FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace WHERE c.oid = ANY ($1::oid[])"""
_OF_SCHEMAS = """
    SELECT oid, json_build_object(
        'schema', nspname, 'name', '', 'is_secured', false, 'is_forced', false, 'policies', '[]'::json,
        'readers', ARRAY(SELECT json_build_array(CASE grantee WHEN 0 THEN '' ELSE pg_get_userbyid(grantee) END, '')
                         FROM aclexplode(nspacl) WHERE privilege_type = 'USAGE' AND grantee <> nspowner)
        )::text AS access
    FROM pg_namespace WHERE nspname = ANY ($1)"""
# The catalog does not tell what a function reads, so a policy that calls one or uses a view may read any table.
_DEPENDING = """
    SELECT DISTINCT polrelid FROM pg_policy p JOIN pg_class ON pg_class.oid = polrelid AND relrowsecurity
    JOIN pg_depend ON (classid, objid) = (p.tableoid, p.oid)
    WHERE polcmd IN ('r', '*') AND CASE refclassid
        WHEN 'pg_class'::regclass THEN refobjid <> polrelid AND (
            refobjid = ANY ($1::oid[]) OR refobjid IN (SELECT oid FROM pg_class WHERE relkind = 'v'))
        WHEN 'pg_proc'::regclass THEN refobjid IN (SELECT oid FROM pg_proc WHERE provolatile <> 'i') END"""
_STATEMENTS = """
    SELECT p.oid, polname AS name, concat(
        ' AS ', CASE WHEN polpermissive THEN 'PERMISSIVE' ELSE 'RESTRICTIVE' END,
        ' FOR ', CASE polcmd WHEN 'r' THEN 'SELECT' ELSE 'ALL' END,
        ' TO ', (SELECT string_agg(CASE role WHEN 0 THEN 'PUBLIC' ELSE role::regrole::text END, ', ')
                 FROM unnest(polroles) role),
        ' USING (' || pg_get_expr(polqual, polrelid) || ')',
        ' WITH CHECK (' || pg_get_expr(polwithcheck, polrelid) || ')') AS definition
    FROM pg_policy p WHERE polrelid = $1::oid AND polcmd IN ('r', '*')"""


def read(source: Session, oids: Collection[int]) -> dict[int, Access]:
    return {oid: Access.load(text) for oid, text in source.rows(_ACCESS, list(oids))} if oids else {}


def of_schemas(source: Session, names: Collection[str]) -> dict[int, Access]:
    """The readers of a schema are those with USAGE."""
    return {oid: Access.load(text) for oid, text in source.rows(_OF_SCHEMAS, list(names))} if names else {}


def places(session: Session, oids: Collection[int]) -> list[Place]:
    """Works on the target too."""
    return [Place(*row) for row in session.rows(_PLACES, list(oids))] if oids else []


def depending_on(source: Session, oids: Collection[int]) -> set[int]:
    """The tables whose policies may read one of these."""
    return set(source.column(_DEPENDING, list(oids))) if oids else set()


def policy_statements(source: Session, oid: int) -> list[Any]:
    """Each of a table's policies for SELECT: its `oid`, its `name`, and as `definition` the rest of CREATE POLICY."""
    return source.rows(_STATEMENTS, oid)
