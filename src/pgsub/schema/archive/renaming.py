"""The source's schema under the names that --map-schema gives it. The server does the renaming.

The wanted entries are restored into a scratch database, moved there with ALTER ... SET SCHEMA, and dumped again. That
archive then stands for the source's, so its entries get back the source's addresses and owners. Objects are paired by
their identities, which are the same on both servers until the move.

The objects are moved and the schema is not renamed, so that several schemas can become one, and extensions stay where
they are: a database has each only once, however many sources need it.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

from pgsub.core.errors import Blocked, Refused
from pgsub.core.findings import Finding
from pgsub.model.statements import literal, quoted
from pgsub.pg.sessions import Session
from pgsub.schema.archive import catalog, privileges, reprinting, roles, running, selection
from pgsub.schema.archive.alterations import Side
from pgsub.schema.archive.catalog import Facts
from pgsub.schema.archive.dumper import Dumper
from pgsub.schema.archive.privileges import OWNER, Acl, Grant
from pgsub.schema.archive.running import Failure
from pgsub.schema.archive.selection import Scope
from pgsub.schema.archive.skipping import PG_CLASS
from pgsub.schema.archive.steps import Builder, Rights, Step
from pgsub.schema.archive.toc import NO_ADDRESS, Address, Archive, TocEntry
from pgsub.state.store import Subscription

_PG_NAMESPACE = 2615
_LAST_OID = 2**32 - 1
_OF_NEW_SCHEMA = frozenset({Grant(OWNER, "USAGE"), Grant(OWNER, "CREATE")})

_SCHEMAS = """
    SELECT n.oid, nspname AS name, obj_description(n.oid, 'pg_namespace') AS comment, pg_get_userbyid(
        CASE pg_get_userbyid(nspowner) WHEN 'pg_database_owner' THEN datdba ELSE nspowner END) AS owner
    FROM pg_namespace n, pg_database WHERE datname = current_database() AND nspname = ANY ($1)"""
# A column's sequence moves with its table. Before 17, a multirange type has no dependency on its schema. Only a
# superuser can move the constructors of a range, which are in no archive, so they stay unless an expression calls them.
_CONTENTS = """
    SELECT classid, objid FROM (
        SELECT classid, objid, refobjid FROM pg_depend WHERE refclassid = 'pg_namespace'::regclass
        UNION SELECT tableoid, oid, typnamespace FROM pg_type WHERE typtype = 'm') contents
    JOIN pg_namespace n ON n.oid = refobjid AND nspname = $1
    WHERE classid <> 'pg_extension'::regclass AND NOT EXISTS (
        SELECT FROM pg_depend d LEFT JOIN pg_class c ON (c.tableoid, c.oid) = (d.classid, d.objid)
        WHERE (d.classid, d.objid) = (contents.classid, contents.objid)
          AND (deptype = 'e' OR (relkind = 'S' AND deptype IN ('a', 'i'))
               OR (d.classid = 'pg_proc'::regclass AND deptype = 'i' AND (d.classid, d.objid) NOT IN (
                   SELECT refclassid, refobjid FROM pg_depend WHERE classid <> 'pg_cast'::regclass))))"""
# Each name is read just before it is used, since moving a type changes the names of the functions that take it.
_MOVE = """
    DECLARE moving record; BEGIN FOR moving IN SELECT * FROM unnest({catalogs}::oid[], {oids}::oid[]) a (classid, objid)
    LOOP EXECUTE (SELECT format('ALTER %s %s SET SCHEMA %I', replace(type, 'statistics object', 'statistics'),
                                identity, {schema}) FROM pg_identify_object(moving.classid, moving.objid, 0));
    END LOOP; END"""
_EXTENSIONS = "SELECT extname, nspname FROM pg_extension JOIN pg_namespace n ON n.oid = extnamespace"


def scratch_name(subscription: Subscription) -> str:
    return f"{reprinting.scratch_name(subscription)}_names"


@dataclass(frozen=True)
class Original:
    """What a comparison has read of the source."""

    session: Session
    archive: Archive
    wanted: Sequence[TocEntry]
    facts: Facts
    scope: Scope


@contextmanager
def renamed(dumper: Dumper, target: Session, subscription: Subscription, source: Original) -> Iterator["Renamed"]:
    if not reprinting.has_scratch(target):
        raise Refused(
            "--map-schema renames objects in a scratch database, which the target's role cannot create or connect to",
            hint="Give the role CREATEDB, and let pg_hba.conf admit it to databases named pgsub_scratch_*. "
            "Or create the mapped tables yourself, and do without --follow-ddl.",
        )
    with reprinting.scratch_database(dumper, target, scratch_name(subscription)) as scratch:
        yield Renamed(dumper, target, scratch, subscription.definition.renamed, source)


class Renamed:
    """`archive`, `facts` and `scope` take the place of the source's."""

    def __init__(
        self, dumper: Dumper, target: Session, scratch: Session, schemas: Mapping[str, str], source: Original
    ) -> None:
        self._scratch = scratch
        self._source = source
        self._rights = replace(roles.read_rights(target, (), ()), closed=set())
        needed = {entry.schema for entry in source.wanted}.union(source.scope.schemas or ())
        self._schemas = {old: new for old, new in schemas.items() if old in needed}
        self._origins = self._read_origins()

        failures = _restore(scratch, source, self._rights)
        lost = source.archive.with_dependents(source.archive.by_key[each.step.key] for each in failures)
        self.failures = _findings(source, failures, self._rights)
        self.closed = selection.closing(source.archive, lost)

        on_source = {identity: address for address, identity in source.facts.identities.items()}
        self._addresses = {a: on_source[name] for a, name in catalog.identities(scratch).items() if name in on_source}
        self._move()
        _place_extensions(scratch, target)
        for schema in scratch.rows(_SCHEMAS, list(self._origins)):
            self._addresses[_PG_NAMESPACE, schema.oid] = _address_of_new(self._origins[schema.name].oid)

        self._in_scratch = dumper.read(scratch)
        self.archive = Archive(map(self._as_the_sources, self._in_scratch.without(self._unwanted())))
        self.facts = self._read_facts(target.major)
        names = source.scope.schemas
        self.scope = replace(source.scope, schemas=names and {schemas.get(name, name) for name in names})

    def _read_origins(self) -> dict[str, Any]:
        """For each new schema, the old one whose owner and privileges it gets. The target's `public` keeps its own."""
        found = {row.name: row for row in self._source.session.rows(_SCHEMAS, list(self._schemas))}
        staying = {entry.name for entry in self._source.wanted if entry.kind == "SCHEMA"} - self._schemas.keys()
        pairs = sorted(self._schemas.items(), reverse=True)
        return {new: found[old] for old, new in pairs if old in found and new not in (*staying, "public")}

    def _move(self) -> None:
        """Objects go by way of a further schema, since a new name may be another schema's old one."""
        scratch = self._scratch
        contents = {old: scratch.rows(_CONTENTS, old) for old in self._schemas}
        for number, old in enumerate(self._schemas):
            if old in self._schemas.values():
                _set_schema(scratch, contents[old], f"pgsub_renaming_{number}")
        for old, new in self._schemas.items():
            try:
                _set_schema(scratch, contents[old], new)
            except Blocked as error:
                hint = "Rename one of the two on the source, or leave it out." if error.sqlstate[:2] == "42" else ""
                raise Refused(f"cannot move the objects of {old} to {new}: {error.message}", hint=hint) from None
        for new, origin in self._origins.items():
            comment = literal(origin.comment) if origin.comment and origin.name != "public" else "NULL"
            scratch.run(f"COMMENT ON SCHEMA {quoted(new)} IS {comment}")

    def _unwanted(self) -> set[int]:
        """The policies that must go, `public`, and the schemas that the move has emptied, with their comments."""
        archive = self._in_scratch
        closed = {entry.address for entry in self.closed}
        wanted = {entry.name for entry in self._source.wanted if entry.kind == "SCHEMA"} - self._schemas.keys()
        wanted.update(self._origins)
        unwanted = archive.with_dependents(e for e in archive if self._addresses.get(e.address) in closed)
        for schema in (entry for entry in archive if entry.kind == "SCHEMA"):
            comments = [each for each in archive.needed_by(schema) if each.kind == "COMMENT"]
            is_empty = len(comments) == len(archive.needed_by(schema))
            if schema.is_public or (is_empty and schema.name not in wanted):
                unwanted += [schema, *comments]
        return {entry.id for entry in unwanted}

    def _as_the_sources(self, entry: TocEntry) -> TocEntry:
        address = self._addresses.get(entry.address, NO_ADDRESS)
        table = self._addresses.get((PG_CLASS, entry.table), NO_ADDRESS)[1]
        entry = replace(entry, address=address, table=table)
        if entry.kind == "SCHEMA" and (origin := self._origins.get(entry.name)):
            # Nobody has chosen the owner of `public`, so its successor does without one that cannot be had.
            has_owner = origin.name != "public" or origin.owner in self._rights.assignable
            return replace(entry, owner=origin.owner if has_owner else "")
        original = self._source.archive.addresses.get(address)
        return replace(entry, owner=original.owner, tablespace=original.tablespace) if original else entry

    def _read_facts(self, target_major: int) -> Facts:
        """The source's facts, with the scratch's in place of those that hold names."""
        facts = self._source.facts
        tables = self._source.scope.large
        large = [own[1] for own, (kind, oid) in self._addresses.items() if kind == PG_CLASS and oid in tables]
        found = catalog.read(self._scratch, target_major, large)
        validations = self._by_source_address(found.validations)
        return replace(
            facts,
            identities=facts.identities | self._by_source_address(found.identities),
            validations={address: sql for address, sql in validations.items() if address in facts.validations},
            keys=self._by_source_address(found.keys),
        )

    def _by_source_address(self, found: Mapping[Address, Any]) -> dict[Address, Any]:
        return {self._addresses[own]: value for own, value in found.items() if own in self._addresses}

    def acls(self, on_source: Sequence[Acl]) -> list[Acl]:
        """The source's privileges, on the objects of the new names."""
        labels = self._by_source_address({acl.address: acl.label for acl in privileges.read(self._scratch, True)})
        successors = {(_PG_NAMESPACE, origin.oid): (new, origin) for new, origin in self._origins.items()}
        acls = []
        for acl in on_source:
            if acl.prefix and acl.schema in self._schemas:
                acls.append(privileges.in_schema(acl, self._schemas[acl.schema]))
            else:
                acls.append(replace(acl, label=labels.get(acl.address, acl.label)) if acl.kind != "SCHEMA" else acl)
            if acl.address in successors:
                new, origin = successors[acl.address]
                successor = replace(acl, label=quoted(new), owner=origin.owner, address=_address_of_new(origin.oid))
                acls.append(replace(successor, initial=_OF_NEW_SCHEMA, given=False))
        return acls

    @property
    def described(self) -> Side:
        """Where the source's tables and types can be described under their new names."""
        return Side(self._scratch, self._in_scratch, self._addresses)


def _address_of_new(old_schema: int) -> Address:
    """The source has no such schema, and the old one's address is still needed if an extension stays in it."""
    return _PG_NAMESPACE, _LAST_OID - old_schema


def _restore(scratch: Session, source: Original, rights: Rights) -> list[Failure]:
    """Every owner may create in every schema here. No other role can connect."""
    builder = Builder(source.archive, source.scope, source.facts, rights, converging=True)
    with suppress(Blocked):  # Before 15 it is not the role's, and open already.
        scratch.run("GRANT ALL ON SCHEMA public TO PUBLIC")
    steps = []
    for entry in source.wanted:
        about = source.archive.needs(entry) if entry.kind == "COMMENT" else [entry]
        if any(each.is_public or (each.kind == "EXTENSION" and each is not entry) for each in about):
            continue
        statement = builder.creation(entry)
        if entry.kind == "SCHEMA":
            statement += f"\nGRANT ALL ON {entry.subject} TO PUBLIC;"
        owner = builder.evaluator(entry)
        steps.append(Step(entry.title, statement, "", entry.key, kind=entry.kind, owner=owner, secret=entry.is_secret))
    return running.run_in_parts(scratch, steps, source.archive)


def _findings(source: Original, failures: Sequence[Failure], rights: Rights) -> list[Finding]:
    """A policy or a user mapping that fails for a missing role is reported by that role."""
    naming = [each for each in failures if each.step.kind in ("POLICY", "USER MAPPING")]
    entries = [source.archive.by_key[each.step.key] for each in naming]
    missing = list(roles.missing(source.session, entries, (), rights)) if entries else []
    return [*missing, *(each.finding for each in failures if not (missing and each in naming))]


def _set_schema(scratch: Session, objects: Sequence[Address], schema: str) -> None:
    scratch.run(f"CREATE SCHEMA IF NOT EXISTS {quoted(schema)}")
    size = running.most_relations(scratch)
    for at in range(0, len(objects), size):
        catalogs, oids = (f"ARRAY{list(column)}" for column in zip(*objects[at : at + size], strict=True))
        scratch.run(f"DO {literal(_MOVE.format(catalogs=catalogs, oids=oids, schema=literal(schema)))}")


def _place_extensions(scratch: Session, target: Session) -> None:
    """Put each extension where the target has it. If that fails, the comparison reports the difference."""
    on_target = dict(target.rows(_EXTENSIONS))
    for name, schema in scratch.rows(_EXTENSIONS):
        if (wanted := on_target.get(name, schema)) != schema:
            with suppress(Blocked), scratch.atomic():
                scratch.run(f"CREATE SCHEMA IF NOT EXISTS {quoted(wanted)}")
                scratch.run(f"ALTER EXTENSION {quoted(name)} SET SCHEMA {quoted(wanted)}")
