"""What is tried when the target refuses a change, a row or a copy, and a schema change may be the cause.

The mildest remedy comes first. Each returns whether it has done anything, so that the caller should try again.
"""

from typing import Protocol

from pgsub.core.errors import (
    CHECK_VIOLATION,
    DENIED,
    UNDEFINED,
    UNDEFINED_COLUMN,
    Blocked,
    Error,
    Transient,
)
from pgsub.model import inference
from pgsub.model.changes import affects_rows
from pgsub.model.objects import Description, Known, Table, Type, tables_among
from pgsub.model.reading import read_definition, read_definitions
from pgsub.pg.sessions import Session
from pgsub.runner.context import Context
from pgsub.runner.following.fallback import MID_COPY, Fallback
from pgsub.runner.following.tables import Tree
from pgsub.schema.archive import converge
from pgsub.schema.follow.editor import Unplaced
from pgsub.state import followed, objects, shapes
from pgsub.state.store import Rel
from pgsub.subscription.planning import plan, scope
from pgsub.write import unvalidated

_NOT_NULL_VIOLATION = "23502"
_GRANTEES = """SELECT DISTINCT CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END
               FROM pg_class, aclexplode(relacl) WHERE oid = $1::text::regclass AND grantee <> relowner"""


class _Follower(Protocol):
    relid: int | None

    @property
    def known(self) -> dict[int, Known]: ...

    def apply_between_batches(self, descriptions: list[Description]) -> bool: ...

    def forget(self) -> None: ...


class Remedies:
    def __init__(self, context: Context, fallback: Fallback, follower: _Follower) -> None:
        self._context = context
        self._fallback = fallback
        self._follower = follower
        self._tried: set[object] = set()

    def claim_attempt(self, *remedy: object) -> bool:
        """Returns whether a remedy may be tried: once for each schema of the source, so that none goes in a circle."""
        attempt = (followed.digest(self._context.source()), *remedy)
        is_new = attempt not in self._tried
        self._tried.add(attempt)
        return is_new

    def for_change(self, error: Unplaced) -> bool:
        """Get past a schema change that the target has refused: by creating what it needs, or by a new copy."""
        known = self._follower.known
        if error.needs_only_copy:
            relids = Tree(known).holding(error.oids, self._context.rels) - self._context.awaiting_schema
            self._fallback.copy_again(known, dict.fromkeys(relids, error.reason))
            return bool(relids)
        if error.sqlstate in UNDEFINED and self.claim_attempt("provide", error.reason) and self._provide():
            return True
        return self._fallback.rebuild(known, error.oids, error.reason)

    def _provide(self) -> bool:
        """Restore the extensions, functions and the like that the source has today."""
        context = self._context
        source = context.source()
        selected = plan.select(source, context.subscription)
        with context.endpoints.target("setup") as target:
            compared = scope.compare(
                context.endpoints, source, target, context.subscription, selected, context.rels.values()
            )
            return converge.provide(context.writer, compared)

    def for_rejection(self, rel: Rel, error: Blocked) -> bool:
        """Get past a row that the target has rejected, if the source's schema has changed since the last comparison."""
        context = self._context
        if not followed.has_moved(context.source(), context.writer.state):
            return False
        if self._loosen(rel) or self._add_partitions(rel, error) or self._drop_checks(rel, error):
            return True
        if error.sqlstate in UNDEFINED and self.claim_attempt("provide", error.message) and self._provide():
            return True
        if not self._may_have_outgrown(rel, error):
            return False
        reason = f"a row does not fit it while its schema changes: {error.message}"
        self._fallback.copy_again(self._follower.known, {rel.relid: reason})
        return True

    def _may_have_outgrown(self, rel: Rel, error: Blocked) -> bool:
        """Whether the row may be right for what the source's table has become. A conflict never is."""
        if not rel.created:
            return False
        # A dropped column is no longer sent, and its domain may reject the NULL that it gets instead.
        if error.sqlstate == _NOT_NULL_VIOLATION:
            stored = self._follower.known[rel.relid]
            current = read_definition(self._context.source(), rel.relid)
            return not (isinstance(current, Table) and isinstance(stored, Table) and current.dropped == stored.dropped)
        is_misread = error.sqlstate.startswith("22")
        return is_misread or error.sqlstate in UNDEFINED or _has_no_partition(error)

    def _loosen(self, rel: Rel) -> bool:
        """Drop the constraints that the source has given up by now.

        Without event triggers, changed types are followed here too. With them, those changes arrive in time.
        """
        known = self._follower.known
        family = Tree(known).family([rel.relid])
        changed: list[Description] = []
        for oid, current in read_definitions(self._context.source()).items():
            stored = known.get(oid)
            if isinstance(stored, Table) and isinstance(current, Table) and oid in family:
                changed.append(inference.loosened(stored, current))
            elif not isinstance(current, Table) and not self._follower.relid:
                changed.append(current)
        changed = [new for new in changed if known.get(new.oid) != new]
        if not any(_lets_more_in(known.get(new.oid), new) for new in changed):
            return False
        self._follower.apply_between_batches(changed)
        return True

    def _add_partitions(self, rel: Rel, error: Blocked) -> bool:
        """Below a table that is published through its root, a new partition's rows come before anyone has seen it."""
        if not (rel.source.kind == "p" and rel.created and _has_no_partition(error)):
            return False
        context = self._context
        known = self._follower.known
        below = Tree(known).below([rel.relid])
        new = [
            table
            for oid, table in tables_among(read_definitions(context.source())).items()
            if oid not in known and table.bound and table.parents[0] in below and not table.is_partitioned
        ]
        try:
            with context.writer.atomic():
                for table in new:
                    parent = context.names.label(known[table.parents[0]].label)
                    _create_partition(context.writer, context.names.of(table), parent)
                shapes.store(context.writer.state, new)
        except Blocked:
            return False
        self._follower.forget()
        return bool(new)

    def _drop_checks(self, rel: Rel, error: Blocked) -> bool:
        """Drop the checks from the source that may have rejected the row.

        The source may have replaced a check, or a function in it. The reconciler adds back what the source still has.
        """
        writer = self._context.writer
        with writer.atomic():
            suspects = unvalidated.suspects(writer, rel, error)
            theirs = objects.recorded(writer.state, [], [], [check.name for check in suspects])
            checks = [check for check in suspects if check.name in theirs]
            for check in checks:
                writer.run(check.drop)
        return bool(checks)

    def for_copy(self, relids: list[int], error: Error) -> Error | None:
        """Return the error to report for a tablesync worker's failure, or None if it has been remedied."""
        context = self._context
        if not isinstance(error, Blocked) or error.sqlstate == DENIED:
            return error
        if followed.has_moved(context.source(), context.writer.state):
            return Transient("its copy waits until a schema change has been followed")
        if error.sqlstate in (*UNDEFINED, UNDEFINED_COLUMN) and self.claim_attempt("copy", *relids):
            self._fallback.copy_again(self._follower.known, dict.fromkeys(context.rels.keys() & relids, MID_COPY))
            return None
        return error


def _has_no_partition(error: Error) -> bool:
    return error.sqlstate == CHECK_VIOLATION and not error.constraint


def _lets_more_in(old: Known | None, new: Description) -> bool:
    has_new_labels = isinstance(old, Type) and isinstance(new, Type) and len(new.members) > len(old.members)
    return has_new_labels or affects_rows(old, new)


def _create_partition(target: Session, partition: Table, parent: str) -> None:
    """Create a partition with no grants. Default privileges must not open it before it has the source's."""
    label = partition.label
    target.run(f"CREATE TABLE {label} PARTITION OF {parent} {partition.bound}")
    for grantee in target.column(_GRANTEES, label):
        target.run(f"REVOKE ALL ON {label} FROM {grantee}")
    owner = target.value("SELECT relowner::regrole::text FROM pg_class WHERE oid = $1::text::regclass", parent)
    target.run(f"ALTER TABLE {label} OWNER TO {owner}")
