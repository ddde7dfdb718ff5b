"""Finds what still names a schema that --map-schema has renamed, in text that the server does not parse.

On the target such a name leads to no object, or to another application's. The search only reports, so it may err on
the safe side: a comment in a function's body counts too.
"""

import re
from collections.abc import Iterator, Mapping

from pgsub.core.codes import Code
from pgsub.core.findings import Finding, blocker, some, warning
from pgsub.model.names import qualified_by
from pgsub.model.statements import quoted
from pgsub.pg.sessions import Session
from pgsub.schema.archive.toc import ROUTINES, Archive, TocEntry

_ROUTINES = """
    SELECT p.tableoid, p.oid, CASE WHEN lanname IN ('c', 'internal') THEN '' ELSE prosrc END AS body,
           coalesce((SELECT substr(s, 13) FROM unnest(proconfig) s WHERE s ~ '^search_path='), '') AS path
    FROM pg_proc p JOIN pg_language l ON l.oid = prolang WHERE p.oid = ANY ($1::oid[])"""
_OF_EXTENSIONS = """
    SELECT member.schema, coalesce(proname::text, member.name) AS name
    FROM pg_depend LEFT JOIN pg_proc p ON (p.tableoid, p.oid) = (classid, objid),
         pg_identify_object(classid, objid, 0) member WHERE deptype = 'e'"""
_ON_PATH = re.compile(r'"(?:[^"]|"")*"|[^\s,]+')


class OldNames:
    def __init__(self, source: Session, archive: Archive, schemas: Mapping[str, str]) -> None:
        """`archive` has the new names, and the source's addresses."""
        self._archive = archive
        self._schemas = schemas
        self._staying = {tuple(row) for row in source.rows(_OF_EXTENSIONS)}
        self._routines = dict(self._naming(source, archive))
        self.adapted: set[str] = set()  # the keys of the routines that the user has corrected on the target

    def _naming(self, session: Session, archive: Archive) -> Iterator[tuple[str, str]]:
        """Yield the key of each routine that names an old schema, and where it does."""
        oids = [entry.address[1] for entry in archive if entry.kind in ROUTINES]
        for routine in session.rows(_ROUTINES, oids):
            key = archive.addresses[routine.tableoid, routine.oid].key
            path = {name if name.startswith('"') else quoted(name.lower()) for name in _ON_PATH.findall(routine.path)}
            on_path = [old for old, new in self._schemas.items() if quoted(old) in path and quoted(new) not in path]
            if names := [old for old in self._schemas if self._names_moved(routine.body, old)]:
                yield key, f"the schema {names[0]} in its body"
            elif on_path:
                yield key, f"the schema {on_path[0]} in its search_path"

    def _names_moved(self, body: str, schema: str) -> bool:
        return any((schema, name) not in self._staying for name in qualified_by(body, schema))

    def look_at(self, target: Session, present: Archive) -> None:
        counterparts = Archive(entry for entry in present if entry.key in self._routines)
        self.adapted = counterparts.by_key.keys() - dict(self._naming(target, counterparts)).keys()

    def findings(self) -> Iterator[Finding]:
        for key, where in self._routines.items():
            problem = f"{self._archive.by_key[key].title} names {where}"
            if key in self.adapted:
                yield warning(Code.SCHEMA, f"{problem} on the source, so the target keeps its own version")
            else:
                hint = (
                    "Replace it on the target with a version that has the new name, which pgsub then leaves alone. "
                    "Or take the name out on the source, or leave it out with --skip-object."
                )
                yield blocker(Code.SCHEMA, f"{problem}, which --map-schema cannot change", hint)
        if titles := [entry.title for entry in self._archive if self._has_literal(entry)]:
            message = f"these have a literal that seems to name an old schema, and stays as it is: {some(titles)}"
            yield warning(Code.SCHEMA, message)

    def _has_literal(self, entry: TocEntry) -> bool:
        """The archive quotes every name that the server knows to be one."""
        is_searched = entry.kind not in (*ROUTINES, "COMMENT", "FOREIGN TABLE", "SERVER", "USER MAPPING")
        return is_searched and any(qualified_by(entry.create, old, unquoted_only=True) for old in self._schemas)
