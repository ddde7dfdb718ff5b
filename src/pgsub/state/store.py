"""A subscription and its tables, as they are stored on the target."""

import hashlib
import json
import shlex
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from datetime import datetime
from typing import Any, Self
from weakref import WeakValueDictionary

from pgsub.core.errors import Blocked, Refused, Transient
from pgsub.core.findings import some
from pgsub.core.lsn import FOREVER, Lsn
from pgsub.core.phases import Phase
from pgsub.core.sync import ENTERED_FROM, TableState
from pgsub.model import wire
from pgsub.model.objects import SourceTable
from pgsub.model.reading import read_tables
from pgsub.pg.sessions import Session, State, assignments
from pgsub.source import ddl_triggers, fence, publication, tenants
from pgsub.source.selection import Definition
from pgsub.source.server import Identity
from pgsub.state import layout
from pgsub.target.catalog import TableName

IN_REVERSE = "on the reverse subscription, whose source is the new database and whose target is the old one"


@dataclass(frozen=True)
class Subscription:
    name: str
    id: str
    definition: Definition
    source: Identity
    added: Sequence[str] = ()
    removed: Sequence[str] = ()
    dropping: bool = False
    cutover: Phase | None = None
    reverses: str | None = None  # for a reverse subscription, the id of the one whose cutover has made it
    has_ddl_triggers: bool = False  # whether event triggers put its schema changes into the stream
    failover: bool = False
    anchors: Sequence[int] = ()
    passes_fence_of: str | None = None  # after `rollback --reverse`, the id of the one that has fenced its target
    carrying: bool = False  # whether a cutover has asked the runner to follow the schema changes that are left

    @property
    def follows(self) -> bool:
        return self.definition.follow_ddl or self.carrying

    @property
    def inherits_fence(self) -> bool:
        """A reverse subscription and a second attempt write to a database that an earlier cutover has fenced."""
        return bool(self.reverses or self.passes_fence_of)

    @property
    def move(self) -> str:
        """The name that the commands of its move are given."""
        return self.definition.move or self.name

    @property
    def source_fence(self) -> str:
        """The name of the fence that its cutover leaves on the source."""
        return fence.name_for(self.move, self.definition.tenants)

    @property
    def spare_name(self) -> str:
        """What its reverse subscription is called if a tenant's move finds its own name taken on the source."""
        return fence.name_for(self.name[:21], self.definition.tenants)

    @property
    def target_fence(self) -> str:
        """The name of the fence that keeps clients off the target until its cutover is done."""
        return self.source_fence if self.inherits_fence else f"{self.name}_{self.id}"

    @property
    def fence_password(self) -> str:
        """What lets its sessions write through that fence."""
        return self.reverses or self.passes_fence_of or self.id

    @property
    def slot(self) -> str:
        """The main slot's name. Every other slot's name starts with it."""
        return f"pgsub_{self.name}_{self.id}"

    @property
    def reverse_id(self) -> str:
        """The reverse subscription's ID. It is derived, so that its slot can be found when the old server is gone."""
        return f"{int(self.id, 16) ^ 0xFFFFFFFF:08x}"

    def sync_slot(self, suffix: object) -> str:
        return f"{self.slot}_sync_{suffix}"

    @property
    def partial(self) -> bool:
        """Whether tables may stay behind, and stay in use, when it is cut over."""
        definition = self.definition
        return bool(definition.narrowed or definition.exclude_tables or definition.tenants or self.removed)

    @property
    def tenant_options(self) -> list[tenants.Option]:
        way_back = self.definition.mapping if self.reverses else None
        return [replace(tenants.parse(each), way_back=way_back) for each in self.definition.tenants]

    @property
    def own_publication(self) -> str | None:
        return None if self.definition.publications else self.slot

    @property
    def publications(self) -> Sequence[str]:
        return self.definition.publications or (self.slot,)

    @property
    def awaits_triggers(self) -> bool:
        return self.definition.follow_ddl and not self.has_ddl_triggers

    @property
    def streamed(self) -> Sequence[str]:
        """The publications that the main slot is read with."""
        return [*self.publications, *([ddl_triggers.object_name(self.name)] if self.has_ddl_triggers else [])]

    def published(self, source: Session, relids: Sequence[int]) -> dict[int, SourceTable]:
        """Describe these tables as the source would send them, leaving out any that it no longer has or publishes."""
        if self.own_publication:
            return self.as_own(source, read_tables(source, list(relids)).values())
        tables = self.as_defined(source, read_tables(source))
        return {relid: tables[relid] for relid in relids if relid in tables}

    def as_defined(self, source: Session, catalog: dict[int, SourceTable]) -> dict[int, SourceTable]:
        """Describe the tables that this subscription takes from the user's publications."""
        tables = publication.as_defined(source, self.publications, catalog)
        return tenants.restricted(source, self.tenant_options, tables)

    def as_own(self, source: Session, tables: Iterable[SourceTable]) -> dict[int, SourceTable]:
        """Describe tables as this subscription takes them from its own publication."""
        described = publication.as_own(source, self.slot, tables)
        left = set(self.definition.left_columns)
        for relid, table in described.items() if left else ():
            ignored = [column.name for column in table.columns if f"{relid}.{column.attnum}" in left]
            published = [name for name in table.published if name not in ignored]
            described[relid] = replace(table, published=tuple(published), ignored=tuple(ignored))
        return tenants.restricted(source, self.tenant_options, described)

    def target_of(self, table: SourceTable) -> TableName:
        return TableName(*self.definition.mapping.of(table.schema, table.name))

    def with_added(self, labels: Sequence[str]) -> Self:
        return replace(self, added=[*self.added, *labels], removed=list(set(self.removed) - set(labels)))

    def command(self, words: str) -> str:
        """A command line for a hint."""
        name = self.move
        if self.reverses and words.split()[0] not in ("drop", "rollback", "status", "verify"):
            # Those four commands find the reverse subscription by themselves. The others need the sides swapped.
            words += " --source NEW_DATABASE --target OLD_DATABASE"
            name = self.name
        if words.startswith("drop --lift-fence"):
            words += tenants.as_options(self.definition.tenants)
        is_for_all = words.startswith(("run", "wait", "status", "cutover", "rollback", "drop --lift-fence"))
        if self.definition.all_databases and is_for_all:
            words += " --all-databases"
        return f"pgsub {words}" + ("" if name == "default" else f" --name {name}")


@dataclass(frozen=True, slots=True)
class Rel:
    """A subscribed table. format_1.sql explains the fields."""

    source: SourceTable
    target: TableName
    scope: str | None
    created: bool
    size: int
    state: TableState = TableState.INIT
    lsn: Lsn | None = None
    slot: str | None = None
    attempt: int = 0
    replace: bool = False
    target_oid: int = 0

    @property
    def relid(self) -> int:
        return self.source.relid

    @property
    def label(self) -> str:
        return self.source.label

    @property
    def bounds(self) -> str | None:
        """A condition for the rows of the target's table that are this table's. No other row may be touched."""
        return " AND ".join(f"({each})" for each in (self.scope, self.source.tenant_filter) if each) or None

    @property
    def merges(self) -> bool:
        """Whether it is a shared table that the target had already, for its other tenants. Their rows stay."""
        return self.source.is_shared and not self.created

    @property
    def is_filtered_here(self) -> bool:
        return bool(self.source.tenant) or self.merges

    @property
    def argument(self) -> str:
        """The table's name, quoted for a command line."""
        return shlex.quote(self.label)

    def require_copyable(self) -> None:
        if self.source.ignored:
            raise Blocked(
                f"a new copy of {self.label} would empty the columns that have not moved: {some(self.source.ignored)}",
                hint="Mend its rows on the old database by hand, or remove the table from the reverse subscription.",
            )

    def dump(self) -> dict[str, Any]:
        """The fields of a table that is not stored yet, for the JSON of a request."""
        kept = {name: getattr(self, name) for name in ("target", "scope", "created", "size", "target_oid")}
        return kept | {"source": json.loads(wire.dump(self.source))}

    @classmethod
    def load(cls, fields: dict[str, Any]) -> Self:
        source = wire.from_fields(fields["source"])
        target = TableName(*fields["target"])
        return cls(source, target, fields["scope"], fields["created"], fields["size"], target_oid=fields["target_oid"])


def find(state: State) -> Subscription | None:
    if not layout.version(state.session):
        return None
    query = """SELECT name, id, definition::text, source_system, source_database, added, removed, dropping, cutover,
                      reverses, following AS has_ddl_triggers, failover, anchors, passes AS passes_fence_of, carrying
               FROM pgsub.subscription WHERE name = $1"""
    for row in state.rows(query):
        fields = row._asdict()
        fields["source"] = Identity(fields.pop("source_system"), fields.pop("source_database"))
        fields["definition"] = Definition(**json.loads(row.definition))
        fields["cutover"] = Phase(row.cutover) if row.cutover else None
        return Subscription(**fields)
    return None


def add_anchors(state: State, oids: Sequence[int]) -> None:
    query = """UPDATE pgsub.subscription SET anchors = ARRAY(SELECT unnest(anchors) UNION SELECT unnest($2::oid[]))
               WHERE name = $1 AND NOT anchors @> $2::oid[]"""
    state.run(query, list(oids))


def find_reverse(source: Session, forward: Subscription) -> Subscription | None:
    """The reverse subscription, which is stored on the forward subscription's source."""
    return _find_by(source, "reverses", forward.id)


def find_by_id(session: Session, identifier: str | None) -> Subscription | None:
    return _find_by(session, "id", identifier)


def _find_by(session: Session, column: str, value: str | None) -> Subscription | None:
    query = f"SELECT name FROM pgsub.subscription WHERE {column} = $2 ORDER BY name <> $1"
    name = layout.version(session) and session.state.value(query, value)
    return find(session.state.named(name)) if name else None


def require(state: State) -> Subscription:
    if subscription := find(state):
        return subscription
    others = (
        state.session.column("SELECT name FROM pgsub.subscription ORDER BY 1") if layout.version(state.session) else []
    )
    raise Refused(
        f"the target has no subscription named {state.name}",
        hint=f"Choose one with --name: {', '.join(others)}" if others else "Create it with: pgsub run",
    )


def create(state: State, subscription: Subscription) -> None:
    state.run(
        """INSERT INTO pgsub.subscription (name, id, definition, source_system, source_database, reverses,
                                           following, failover, passes, added, removed, anchors, target_major)
           VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10::text[], $11::text[], $12::oid[], $13)""",
        subscription.id,
        json.dumps(asdict(subscription.definition)),
        subscription.source.system,
        subscription.source.database,
        subscription.reverses,
        subscription.has_ddl_triggers,
        subscription.failover,
        subscription.passes_fence_of,
        *map(list, (subscription.added, subscription.removed, subscription.anchors)),
        state.session.major,
    )
    state.run("INSERT INTO pgsub.progress (subscription) VALUES ($1)")


def store_definition(state: State, definition: Definition) -> None:
    state.run("UPDATE pgsub.subscription SET definition = $2 WHERE name = $1", json.dumps(asdict(definition)))


def applied(state: State) -> Lsn | None:
    position: Lsn | None = state.value("SELECT lsn FROM pgsub.progress WHERE subscription = $1")
    return position


def store_start(state: State, position: Lsn, source_clock: datetime | None) -> None:
    """Store where the main slot starts. From this commit on, the subscription counts as fully created."""
    state.run("UPDATE pgsub.progress SET lsn = $2, as_of = $3 WHERE subscription = $1", position, source_clock)


def mark_ready(state: State, since: Mapping[int, Lsn], beyond: Lsn = FOREVER) -> None:
    """Skip the states of a copy, for tables that have every commit before their positions.

    One whose position is past `beyond`, the stream's, waits in SYNCDONE until the stream gets there.
    """
    query = """UPDATE pgsub.rel SET state = CASE WHEN given.lsn > $4 THEN 's' ELSE 'r' END::"char", lsn = given.lsn
               FROM unnest($2::oid[], $3::text[]::pg_lsn[]) given (relid, lsn)
               WHERE subscription = $1 AND rel.relid = given.relid"""
    state.run(query, list(since), list(map(str, since.values())), beyond)


def read_rels(state: State, relids: Iterable[int] | None = None) -> dict[int, Rel]:
    rels = state.converted(
        _rel,
        """SELECT relid, description::text, target_schema, target_table, scope, created, size, state, lsn, slot,
                  attempt, replace, target_oid::oid
           FROM pgsub.rel WHERE subscription = $1 AND (relid = ANY ($2::oid[]) OR $3) ORDER BY table_name""",
        list(relids or ()),
        relids is None,
    )
    return dict(rels)


def _rel(row: Sequence[Any]) -> tuple[int, Rel]:
    relid, text, schema, table, scope, made, size, code, *rest = row
    return relid, Rel(_described(text), TableName(schema, table), scope, made, size, TableState(code), *rest)


_parsed: WeakValueDictionary[bytes, SourceTable] = WeakValueDictionary()


def _described(description: str) -> SourceTable:
    """A table's row is read at each change of its state, and parsing its description is most of that."""
    key = hashlib.sha1(description.encode(), usedforsecurity=False).digest()
    table: SourceTable = _parsed.get(key) or _parsed.setdefault(key, wire.load(description))
    return table


def insert_rels(state: State, rels: Sequence[Rel]) -> None:
    _with_rows(
        state,
        """INSERT INTO pgsub.rel (subscription, relid, table_name, description, target_schema, target_table, scope,
                                  created, size, attempt, target_oid) SELECT $1, * FROM new ON CONFLICT DO NOTHING""",
        rels,
    )


def store_table_definitions(state: State, rels: Sequence[Rel]) -> None:
    """Store what is known of each table now, unless another attempt to copy it has begun meanwhile.

    A table that has lost the tenant's column keeps its old description, by which the stream and the copy refuse it.
    One that has got the column is marked for good, since the target may have other tenants' rows from before.
    """
    _with_rows(
        state,
        """UPDATE pgsub.rel SET (table_name, description, target_schema, target_table, scope, target_oid)
               = (new.table_name,
                  CASE WHEN new.description -> 'tenant' IS NOT NULL
                        AND coalesce(rel.description -> 'is_shared', rel.description -> 'was_shared') IS NOT NULL
                       THEN (new.description::jsonb || '{"was_shared": true}')::json ELSE new.description END,
                  new.target_schema, new.target_table, new.scope, new.target_oid)
           FROM new WHERE rel.subscription = $1 AND rel.relid = new.relid AND rel.attempt = new.attempt
             AND (rel.description -> 'tenant' IS NULL OR new.description -> 'tenant' IS NOT NULL)""",
        rels,
    )


def outdate_descriptions(state: State) -> None:
    """Keep `store_table_definitions` from storing what has been read before now."""
    state.run("UPDATE pgsub.rel SET attempt = attempt + 1 WHERE subscription = $1")


def _with_rows(state: State, statement: str, rels: Sequence[Rel]) -> None:
    rows = (
        (r.relid, r.label, wire.dump(r.source), *r.target, r.scope, r.created, r.size, r.attempt, r.target_oid)
        for r in rels
    )
    new = """WITH new (relid, table_name, description, target_schema, target_table, scope, created, size, attempt,
                       target_oid)
             AS (SELECT (r ->> 0)::oid, r ->> 1, (r ->> 2)::json, r ->> 3, r ->> 4, r ->> 5, (r ->> 6)::bool,
                        (r ->> 7)::int8, (r ->> 8)::int4, (r ->> 9)::oid FROM json_array_elements($2::json) r) """
    state.run_in_parts(new + statement, rows)


def update_rels(state: State, relids: Sequence[int], /, **columns: object) -> None:
    """Set columns of the tables' rows. A change of state that the state machine lacks is refused."""
    entering = columns.get("state") or columns.get("handover")
    allowed = ENTERED_FROM[entering] if isinstance(entering, TableState) else tuple(TableState)
    count = state.run(
        f"""UPDATE pgsub.rel SET {assignments(columns, 4)}
            WHERE subscription = $1 AND relid = ANY ($2::oid[]) AND state::text = ANY ($3)""",
        list(relids),
        list(map(str, allowed)),
        *(str(value) if isinstance(value, TableState) else value for value in columns.values()),
    )
    if count != len(relids):
        raise Transient("a table was removed or resynced while it was being worked on")


def finish_copies(state: State, position: Lsn, copied: Mapping[int, tuple[int, int]]) -> None:
    """Store FINISHEDCOPY at a snapshot's position, with each table's rows and bytes."""
    update_rels(state, list(copied), state=TableState.FINISHEDCOPY, lsn=position, replace=False)
    query = """UPDATE pgsub.rel SET copied_rows = c.rows, copied_bytes = c.bytes
               FROM unnest($2::oid[], $3::int8[], $4::int8[]) c (relid, rows, bytes)
               WHERE subscription = $1 AND rel.relid = c.relid"""
    state.run(query, list(copied), *map(list, zip(*copied.values(), strict=True)))
    delete_for(state, list(copied), "chunk", "changed_keys", "error")


def clear_handover(state: State, relids: Sequence[int]) -> None:
    """Take tables out of SYNCWAIT and CATCHUP, which hold only while their worker lives."""
    query = """UPDATE pgsub.rel SET handover = NULL
               WHERE subscription = $1 AND relid = ANY ($2::oid[]) AND handover IS NOT NULL"""
    state.run(query, list(relids))


def delete_for(state: State, relids: Sequence[int], *tables: str) -> None:
    for table in tables:
        state.run(f"DELETE FROM pgsub.{table} WHERE subscription = $1 AND relid = ANY ($2::oid[])", list(relids))
