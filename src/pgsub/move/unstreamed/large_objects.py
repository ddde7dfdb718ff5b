"""Copies large objects before the fence, and during the pause those that have changed since.

An object's version is read before its content. So a change during the copy shows as a newer version at the next look,
and the object is copied again.
"""

import hashlib
from collections.abc import Collection, Iterator
from typing import Any

from psycopg import sql
from psycopg.postgres import types as builtin

from pgsub.core.codes import Code
from pgsub.core.findings import Finding, blocker, some
from pgsub.model.objects import SourceTable
from pgsub.move.unstreamed.attempts import attempt
from pgsub.pg import versions
from pgsub.pg.sessions import Session
from pgsub.state import large_objects


class LargeObjects:
    PIECE = 1 << 20
    _STATE = """SELECT m.oid, pg_get_userbyid(lomowner) AS owner, obj_description(m.oid, 'pg_largeobject') AS comment,
                       ARRAY(SELECT format('GRANT %s ON LARGE OBJECT %s TO %s%s', privilege_type, m.oid,
                                           CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END,
                                           CASE WHEN is_grantable THEN ' WITH GRANT OPTION' END)
                             FROM aclexplode(lomacl) WHERE grantee <> lomowner) AS grants, ({}) AS version
                FROM pg_largeobject_metadata m"""
    # Only a superuser sees the pages. Anyone else has to read an object to tell whether it has changed.
    _BY_PAGES = "SELECT count(*) || ':' || sum(xmin::text::int8) FROM pg_largeobject WHERE loid = m.oid"
    _BY_CONTENT = f"""WITH RECURSIVE pieces (n, digest) AS (SELECT 0::int8, ''::bytea UNION ALL
                          SELECT n + 1, {versions.digest("digest || piece")}
                          FROM pieces, lo_get(m.oid, n * {PIECE}, {PIECE}) piece
                          WHERE piece <> '') SELECT digest::text FROM pieces ORDER BY n DESC LIMIT 1"""

    def __init__(
        self,
        source: Session,
        mirror: bool,
        sparing: Collection[int] = (),
        named_in: Collection[SourceTable] | None = None,
    ) -> None:
        """With `mirror`, an object that only the target has is deleted. Those in `sparing` are left alone.

        If only some rows move, then so do only the objects that those of the tables `named_in` refer to.
        """
        self.spared = set(sparing)
        self._source = source
        self._mirror = mirror
        self._written: dict[int, str | None] = {}  # the version of each, or None if it has been deleted
        pages = source.value("SELECT has_table_privilege('pg_largeobject', 'SELECT')")
        self._moving = "true" if named_in is None else _are_named(named_in)
        self._query = f"{self._STATE.format(self._BY_PAGES if pages else self._BY_CONTENT)} WHERE {self._moving}"

    def read(self) -> dict[int, Any]:
        """Read the owner, comment, grants and version of each of the source's large objects."""
        return {row.oid: row for row in self._source.rows(self._query) if row.oid not in self.spared}

    def collisions(self, target: Session) -> Iterator[Finding]:
        """Find the objects that differ, and that no cutover has copied. From then on they are spared.

        It may be the target's own. After a partial move, it may also be the newer of the two.
        """
        if self._mirror:
            return
        listed = f"SELECT oid FROM pg_catalog.pg_largeobject_metadata m WHERE {self._moving}"
        shared = list(set(self._source.column(listed)) & set(large_objects.not_copied(target.state)) - self.spared)
        digests = f"SELECT oid, ({self._BY_CONTENT}) AS digest FROM pg_largeobject_metadata m WHERE oid = ANY ($1)"
        digests = versions.filled(digests, min(self._source.major, target.major))  # so that both hash alike
        if differing := sorted(set(self._source.rows(digests, shared)) - set(target.rows(digests, shared))):
            message = f"both sides have these large objects, and they differ: {some([str(r.oid) for r in differing])}"
            self.spared.update(row.oid for row in differing)
            yield blocker(Code.LARGE_OBJECT, message, "Remove each with lo_unlink on the side where it is stale.")

    def changes(self, target: Session, states: dict[int, Any]) -> dict[int, Any]:
        """The objects that have changed since they were last written. One that the source has deleted maps to None."""
        present = set(target.column("SELECT oid FROM pg_catalog.pg_largeobject_metadata"))
        known = present if self._mirror or not present else present.intersection(large_objects.copied(target.state))
        wanted = dict.fromkeys(known - self.spared) | states
        return {oid: state for oid, state in wanted.items() if self._written.get(oid, "") != _version(state)}

    def recall(self, target: Session) -> None:
        """Go on from what another process has written for the same cutover."""
        self._written = dict(large_objects.versions(target.state))

    def write(self, target: Session, changes: dict[int, Any]) -> Iterator[Finding]:
        """Replace or delete these objects on the target, inside the caller's transaction."""
        if not changes:
            return
        unlink = "SELECT pg_catalog.lo_unlink(oid) FROM pg_catalog.pg_largeobject_metadata WHERE oid = ANY ($1::oid[])"
        target.run(unlink, list(changes))
        states = {oid: state for oid, state in changes.items() if state}
        large_objects.record_copied(target.state, {oid: _version(state) for oid, state in states.items()})
        for oid, state in states.items():
            target.run("SELECT pg_catalog.lo_create($1::oid)", oid)
            at = 0
            while piece := self._source.value("SELECT lo_get($1::oid, $2::int8, $3::int4)", oid, at, self.PIECE):
                target.run("SELECT pg_catalog.lo_put($1::oid, $2::int8, $3)", oid, at, piece)
                at += len(piece)
            statements = [
                *map(sql.SQL, state.grants),
                sql.SQL("COMMENT ON LARGE OBJECT {} IS {}").format(oid, state.comment),
                sql.SQL("ALTER LARGE OBJECT {} OWNER TO {}").format(oid, sql.Identifier(state.owner)),
            ]
            what = f"the owner or a grant of large object {oid}"
            if any(attempt(target, sql.SQL("; ").join(statements), what)):  # one missing role must not cost the others
                yield from (finding for each in statements for finding in attempt(target, each, what))
        self._written |= {oid: _version(state) for oid, state in changes.items()}


def _are_named(tables: Collection[SourceTable]) -> str:
    """A condition that a column of type oid, such as one of the domain lo, holds the object's in a row that moves."""
    selects = [
        f"SELECT {column.label}::oid FROM {'' if table.is_partitioned else 'ONLY '}{table.label} "
        f"WHERE {table.row_filter or 'true'}"
        for table in tables
        for column in table.published_columns
        if column.base_oid == builtin["oid"].oid
    ]
    return f"m.oid IN ({' UNION ALL '.join(selects)})" if selects else "false"


def _version(state: Any) -> str | None:
    """A value that changes with an object's content, owner, comment and grants."""
    return state and hashlib.sha256(repr(tuple(state)).encode()).hexdigest()[:32]
