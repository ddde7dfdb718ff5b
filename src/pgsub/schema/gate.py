"""Closes a table of the target before it gets a row that the source no longer shows to a role.

The stream carries no REVOKE and no policy. But after either, the source sends a Relation message before the table's
next row. That is the moment to look at its catalog, which is then at least as new as the row.

Closing only takes away: grants are revoked, row security is enabled, and permissive policies are dropped. That is safe
ahead of the stream. Opening is not, so it waits until the stream has passed the moment at which the catalog was read.
Only tables that pgsub has created are concerned, and only what has come from the source is taken away.
"""

import logging
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import replace
from typing import Any

from pgsub.core.errors import Blocked, Transient
from pgsub.core.polling import poll
from pgsub.core.sync import TableState
from pgsub.model.names import Names, mentioned
from pgsub.model.statements import quoted
from pgsub.pg.sessions import Session
from pgsub.schema.archive import privileges, roles
from pgsub.schema.archive.privileges import PUBLIC, quoted_grantee
from pgsub.schema.archive.toc import PG_POLICY, key_of
from pgsub.source import access, server
from pgsub.source.access import Access, Reader
from pgsub.state import access as stored_access
from pgsub.state import objects, requests, step_queue, store
from pgsub.state.objects import Record
from pgsub.state.store import Rel

log = logging.getLogger(__name__)

_VISIBLE_SECONDS = 2.0
_FIND = """SELECT c.oid, nspname AS schema, relname AS name, format('%I.%I', nspname, relname) AS label
           FROM unnest($1::oid || ARRAY(SELECT to_regclass(label)::oid FROM unnest($2::text[]) label))
               WITH ORDINALITY candidates (oid, place)
           JOIN pg_class c ON c.oid = candidates.oid JOIN pg_namespace n ON n.oid = relnamespace
           WHERE relkind IN ('r', 'p') ORDER BY place LIMIT 1"""


def showing(rels: Iterable[Rel]) -> set[int]:
    """The source's tables through which the rows of these can be read: they, their parents and their partitions."""
    return _with_linked(rel for rel in rels if rel.created)


def _with_linked(rels: Iterable[Rel]) -> set[int]:
    tables = [rel.source for rel in rels]
    return {table.oid for table in tables} | {oid for table in tables for link in table.links for oid in link[:2]}


def first_look(source: Session, rels: Collection[Rel]) -> dict[int, Access]:
    """What to store with new tables. Read it before the archive that brings their grants."""
    return access.read(source, showing(rels)) | access.of_schemas(source, _schemas(rels))


def _schemas(rels: Iterable[Rel]) -> set[str]:
    return {rel.source.schema for rel in rels if rel.created}


def _names(target: Session) -> Names:
    return Names.read(target, store.require(target.state).definition.renamed)


def misplaced(source: Session, target: Session, rels: Iterable[Rel]) -> set[int]:
    """The tables through which the target alone still shows the rows of these.

    They are the former parents of a table, and a table that has moved to a schema which fewer roles may use.
    """
    ours = {rel.relid: rel for rel in rels if rel.created}
    found: set[int] = set()
    for now in access.places(source, ours):
        rel = ours[now.oid]
        left = {link.parent for link in rel.source.links}.difference(now.ancestors.values())
        if not left and now.schema == rel.source.schema:
            continue
        names = _names(target)
        for there in access.places(target, [target.value("SELECT to_regclass($1::text)::oid", quoted(*rel.target))]):
            if there.ancestors.keys() - map(names.label, now.ancestors):
                found |= left
            if there.schema != names.schema(now.schema) and set(there.users) - set(now.users):
                found.add(now.oid)
    return found


def awaits_opening(source: Session, target: Session) -> bool:
    """Whether a table is closed that the runner can open with no word from a person."""
    closed = stored_access.closed(target.state).keys()
    return bool(closed and closed - misplaced(source, target, store.read_rels(target.state).values()))


def close_schemas(source: Session, target: Session, rels: Iterable[Rel]) -> None:
    """Revoke USAGE where the source has. That sends no message, so this is called every few seconds."""
    current = access.of_schemas(source, _schemas(rels))
    stored = stored_access.read(target.state, current)
    for oid, now in ((oid, now) for oid, now in current.items() if now != stored.get(oid)):
        with target.atomic():
            if lost := {reader.role for reader in now.revoked_since(stored.get(oid, now))}:
                # Those who keep it on the source have had it through PUBLIC.
                keeping = {reader.role for reader in now.readers} if PUBLIC in lost else set()
                _revoke_usage(target, _names(target).schema(now.schema), lost, keeping)
            stored_access.store(target.state, {oid: now})


def _revoke_usage(target: Session, schema: str, lost: set[str], keeping: set[str]) -> None:
    label = quoted(schema)
    if target.value("SELECT pg_has_role(nspowner, 'USAGE') FROM pg_namespace WHERE nspname = $1", schema):
        present = _grantees(target)
        for role in sorted(present & lost):
            target.run(f"REVOKE USAGE ON SCHEMA {label} FROM {quoted_grantee(role)} CASCADE")
        for role in sorted(present & keeping):
            target.run(f"GRANT USAGE ON SCHEMA {label} TO {quoted(role)}")
        log.info("schema %s: USAGE has been revoked, as on the source", schema)


def _grantees(target: Session) -> set[str]:
    return {PUBLIC, *roles.names(target)}


class Gate:
    def __init__(self, source: Callable[[], Session], target: Session, rels: Callable[[], Mapping[int, Rel]]) -> None:
        self._source = source
        self._target = target
        self._rels = rels
        self._seen: dict[int, Access | None] = {}  # a cache of pgsub.access
        self._misplaced: set[int] = set()  # what `close` has closed for the rows that `admits` is asked about next

    def admits(self, written: Collection[int], related: Collection[int], xid: int) -> bool:
        """Whether rows of the tables `written` may be committed. If not, roll them back and call `close`.

        `related` are the tables that have had a Relation message, and `xid` is the last transaction's.
        """
        rels = self._rels()
        concerned = showing(rels[relid] for relid in written if relid in rels)
        if unread := concerned - self._seen.keys():
            self._seen |= dict.fromkeys(unread) | stored_access.read(self._target.state, unread)
        exposed = {oid for oid in concerned if (seen := self._seen[oid]) and (seen.readers or seen.is_secured)}
        described = [rels[relid] for relid in related if relid in rels and relid in written]
        to_check = showing(described)
        to_check |= exposed.difference(written)  # A change of a parent sends no message for its partitions.
        if not to_check.isdisjoint(exposed):
            self._require_visible(xid)
            if misplaced(self._source(), self._target, described) & (exposed - self._misplaced):
                return False
        current = access.read(self._source(), to_check) if to_check else {}
        changed = {oid: now for oid, now in current.items() if now != self._seen[oid]}
        stored = stored_access.read(self._target.state, changed) if changed else {}
        if any(changed[oid].is_narrower_than(was) for oid, was in stored.items()):
            return False
        self._store(changed)
        self._misplaced.clear()
        return True

    def _require_visible(self, xid: int) -> None:
        """A commit reaches the stream a moment before the catalog shows it, or longer with a synchronous standby."""
        if not poll(lambda: not server.is_in_progress(self._source(), xid), _VISIBLE_SECONDS):
            raise Transient("a commit is not yet visible on the source, so its tables' privileges are not known")

    def close(self, relids: Iterable[int] | None = None) -> None:
        """Take from these tables, or from all, whatever access the source has taken since the last look."""
        rels = self._rels()
        chosen = [rels[relid] for relid in (rels if relids is None else relids)]
        self._misplaced = misplaced(self._source(), self._target, chosen)
        with self._target.atomic():
            self._close_for_all(stored_access.read(self._target.state, self._misplaced))
        now = access.read(self._source(), showing(chosen))
        stored = stored_access.read(self._target.state, now)
        narrower = [oid for oid, was in stored.items() if now[oid].is_narrower_than(was)]
        acls = self._acls() if narrower else {}
        for oid in narrower:
            with self._target.atomic():
                self._close(oid, stored[oid], now[oid], acls)
                self._store({oid: now[oid]})
        self._store({oid: each for oid, each in now.items() if oid not in narrower and each != stored.get(oid)})

    def close_dependents(self, relids: Collection[int]) -> None:
        """In the caller's transaction, close the tables whose policies read these, which are to be copied again."""
        oids = self._depending_on(relids) & showing(self._rels().values())
        stored = access.read(self._source(), oids) | stored_access.read(self._target.state, oids)
        stored_access.store(self._target.state, stored, replacing=False)
        self._close_for_all(stored)

    def _close_for_all(self, stored: Mapping[int, Access]) -> None:
        acls = self._acls() if stored else {}
        for oid, was in stored.items():
            self._close(oid, was, replace(was, readers=frozenset(), policies=was.policies - was.permissive), acls)

    def _depending_on(self, relids: Collection[int]) -> set[int]:
        return access.depending_on(self._source(), _with_linked(self._rels()[relid] for relid in relids))

    def _store(self, tables: Mapping[int, Access]) -> None:
        stored_access.store(self._target.state, tables)
        for oid in tables:  # The caller's transaction may yet be rolled back.
            self._seen.pop(oid, None)

    def _acls(self) -> dict[int, privileges.Acl]:
        acls = privileges.read(self._target, with_maintain=self._target.major >= 17)
        return {acl.address[1]: acl for acl in acls if acl.kind == "TABLE"}

    def _on_target(self, oid: int, *names: Access) -> Any:
        rel = self._rels().get(oid)
        own = rel if rel and rel.scope is None else None
        labels = [quoted(*own.target)] if own else []
        mapped = _names(self._target)
        labels += (quoted(mapped.schema(each.schema), each.name) for each in names)
        return next(iter(self._target.rows(_FIND, own.target_oid if own else 0, labels)), None)

    def _close(self, oid: int, was: Access, now: Access, acls: Mapping[int, privileges.Acl]) -> None:
        target = self._target
        if not (table := self._on_target(oid, was, now)) or not now.is_narrower_than(was):
            return
        # Without this lock, a query that has been let in already could see the rows that follow.
        target.set_local(lock_timeout="2s")
        target.run(f"LOCK TABLE ONLY {table.label} IN ACCESS EXCLUSIVE MODE")
        if (revoked := now.revoked_since(was)) and (acl := acls.get(table.oid)):
            step_queue.delete_grants(target.state, acl.identity)
            losers = {reader.role for reader in revoked}
            selects = (grant for grant in acl.grants if grant.privilege == "SELECT")
            # What such a role has passed on goes too, and is granted anew when the table is opened.
            lost = {grant for grant in selects if grant.grantee in losers or grant.grantor in losers}
            if statements := " ".join(privileges.diff(acl, acl.grants, acl.grants - lost)).strip():
                target.run(statements)
        if now.hides_more_than(was):
            if now.is_secured:
                force = ", FORCE ROW LEVEL SECURITY" if now.is_forced else ""
                target.run(f"ALTER TABLE ONLY {table.label} ENABLE ROW LEVEL SECURITY{force}")
            for policy in was.permissive:
                target.run(f"DROP POLICY IF EXISTS {quoted(policy.name)} ON {table.label}")
            if now.is_secured and not was.is_secured:
                objects.store(target.state, [Record(key_of("ROW SECURITY", table.schema, table.name))])
        stored_access.mark_closed(target.state, oid, [policy.name for policy in was.policies])
        requests.notify(target.state)
        log.info("%s: closed, until it has the source's privileges and policies", table.label)

    def openable(self) -> dict[int, Access]:
        """The closed tables that are in their place, and whose policies read no table that is being copied."""
        closed = set(stored_access.closed(self._target.state))
        if closed:
            closed -= misplaced(self._source(), self._target, self._rels().values())
        unready = [rel.relid for rel in self._rels().values() if rel.state is not TableState.READY] if closed else []
        now = access.read(self._source(), closed - self._depending_on(unready)) if closed else {}
        for oid in closed - now.keys() if not unready else ():  # The source has dropped it.
            stored_access.mark_open(self._target.state, oid)
        return now

    def open(self, oid: int, now: Access) -> None:
        """Give a closed table the source's readers and policies. If that fails, it is left for the cutover."""
        target = self._target
        stored = stored_access.read(target.state, [oid])[oid]
        if now.is_narrower_than(stored):
            self.close()
        with target.atomic():
            target.set_local(lock_timeout="200ms")  # The stream waits for this.
            try:
                if table := self._on_target(oid, stored, now):
                    with target.atomic():
                        self._replace_policies(oid, table, stored_access.closed(target.state).get(oid, ()))
                        self._grant(table.label, now.readers)
            except Blocked as error:
                log.warning("%s stays closed until the cutover: %s", table.label, error.message)
            self._store({oid: now})
            stored_access.mark_open(target.state, oid)

    def _replace_policies(self, oid: int, table: Any, former: Iterable[str]) -> None:
        policies = access.policy_statements(self._source(), oid)
        schemas = _names(self._target).schemas
        if any(mentioned(policy.definition, schemas) for policy in policies):
            raise Blocked("a policy names a mapped schema, so only a comparison of the schemas can bring it")
        for name in {*former, *(policy.name for policy in policies)}:
            self._target.run(f"DROP POLICY IF EXISTS {quoted(name)} ON {table.label}")
        for policy in policies:
            on_table = f"{quoted(policy.name)} ON {quoted(table.schema, table.name)}"
            self._target.run(f"CREATE POLICY {on_table}{policy.definition}")
            key = key_of("POLICY", table.schema, f"{table.name} {policy.name}", f"DROP POLICY {on_table};")
            identity = self._target.value(
                "SELECT format('policy %I on %s', $1::text, $2::text)", policy.name, table.label
            )
            objects.store(self._target.state, [Record(key, PG_POLICY, policy.oid, identity=identity)])

    def _grant(self, table: str, readers: Collection[Reader]) -> None:
        present = _grantees(self._target)
        for role, column in sorted(reader for reader in readers if reader.role in present):
            part = f" ({quoted(column)})" if column else ""
            self._target.run(f"GRANT SELECT{part} ON {table} TO {quoted_grantee(role)}")
