"""Turns a subscription's tables into the scope of a schema comparison: what the target is to have, and what not.

The package `schema` knows nothing of patterns or routing. It gets sets of tables, which say above all who has created
each on the target: pgsub or the user.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from pgsub.core.graphs import closure
from pgsub.core.phases import Phase
from pgsub.core.sync import TableState
from pgsub.model.objects import SourceTable
from pgsub.model.reading import USER_SCHEMA, sizes
from pgsub.pg.sessions import Endpoints, Session
from pgsub.schema.archive.comparison import Purpose, SchemaComparison
from pgsub.schema.archive.selection import Scope, Syncing
from pgsub.schema.archive.skipping import Skipped
from pgsub.source import publication
from pgsub.source.selection import Definition, with_partitions
from pgsub.state import step_queue
from pgsub.state.step_queue import Stage
from pgsub.state.store import Rel, Subscription
from pgsub.subscription.planning import widening
from pgsub.target.catalog import describe
from pgsub.write.writer import can_enter_replica_mode


@dataclass(frozen=True)
class Selection:
    catalog: dict[int, SourceTable]
    taken: set[int]  # every table that the definition covers, of any kind
    published_tables: dict[int, SourceTable]  # those that are copied and streamed
    whole: bool  # whether the database moves as it is, apart from excluded tables
    anchors: Sequence[int] = ()  # the partitioned tables and the schemas that patterns have taken
    skipped: Skipped = field(default_factory=Skipped)
    schemas: Sequence[str] = ()  # those that patterns have taken, with or without tables
    mapped: Collection[int] = ()  # the tables that have other names on the target
    rowless: frozenset[int] = frozenset()  # the taken tables whose rows are neither copied nor streamed

    def left_to_user(self, definition: Definition) -> set[int]:
        """The mapped tables that pgsub neither creates nor alters."""
        renamed = definition.renamed
        tables = map(self.catalog.__getitem__, self.mapped)
        return {t.relid for t in tables if t.schema not in renamed or (t.schema, t.name) in definition.mapping.tables}

    @property
    def with_rows(self) -> set[int]:
        return self.taken - self.rowless


def compare(
    endpoints: Endpoints,
    source: Session,
    target: Session,
    subscription: Subscription,
    selected: Selection,
    rels: Collection[Rel],
    purpose: Purpose = Purpose.CONVERGE,
    new: Collection[int] = (),
) -> SchemaComparison:
    """`rels` are all of the subscription's tables. `new` are those that are being added, or that wait to be copied."""
    tables = _Tables(source, subscription, selected, rels, purpose, new)
    return SchemaComparison(endpoints, source, target, subscription, _scope(target, tables), purpose)


@dataclass
class _Tables:
    """Sorts the source's tables, by OID, into those that the target is to have and by who has made them there."""

    source: Session
    subscription: Subscription
    selected: Selection
    rels: Collection[Rel]
    purpose: Purpose
    new: Collection[int]

    def __post_init__(self) -> None:
        self.catalog = catalog = self.selected.catalog
        self.rels = [rel for rel in self.rels if rel.relid in catalog]
        self.streamed_by = _streamed_by(self.rels, catalog)
        self._parents = dict(self.source.rows("SELECT inhrelid, array_agg(inhparent) FROM pg_inherits GROUP BY 1"))
        # What needs a table that the user has made under another name is left out, or it would get an empty one.
        self._same_name = {relid for relid, table in catalog.items() if table.readable}
        self._same_name -= self.selected.left_to_user(self.subscription.definition)
        self.created = with_partitions({self._receiving_table(rel) for rel in self.rels if rel.created}, catalog)
        self._by_user = {rel.relid for rel in self.rels if not rel.created and rel.scope is None} & self._same_name
        self._roots = {root for rel in self.rels for root in catalog[rel.relid].ancestors} & self._same_name
        self._unstreamed = self._find_unstreamed()
        self.kept = self._above(self.created | self._by_user | self._unstreamed | self._roots | set(self.new))

    def _receiving_table(self, rel: Rel) -> int:
        """The source's table under whose name the target gets this table's rows: itself, or an ancestor."""
        roots = () if rel.scope is None else (self.catalog[relid] for relid in self.catalog[rel.relid].ancestors)
        return next((root.relid for root in roots if self.subscription.target_of(root) == rel.target), rel.relid)

    def _above(self, relids: set[int]) -> set[int]:
        """These tables, together with every table that they inherit from."""
        return closure(relids, lambda relid: self._parents.get(relid, ())) & self.catalog.keys()

    def _find_unstreamed(self) -> set[int]:
        """The tables that move without a stream of their own, such as partitioned, unlogged and rowless ones."""
        streamed = self.streamed_by.keys() | self.selected.published_tables.keys()
        tables = [self.catalog[relid] for relid in (self.selected.taken & self._same_name) - streamed]
        if self.purpose.converges:  # the package `drift` reports a partition that is not subscribed
            rowless = self.selected.rowless
            tables = [table for table in tables if table.kind != "r" or table.unlogged or table.relid in rowless]
        return {table.relid for table in tables if not table.in_extension}

    def compared(self) -> set[int]:
        """`add` compares only the tables that arrive with it."""
        if self.purpose is not Purpose.ADD:
            return self.kept
        arriving = {*self.new, *(self._receiving_table(rel) for rel in self.rels if rel.relid in self.new)}
        return self._above(with_partitions(arriving, self.catalog) & self.kept)

    def made_by_user(self, target: Session) -> set[int]:
        """pgsub alters only its own tables freely."""
        above_users = {root for rel in self.rels if not rel.created for root in rel.source.ancestors}
        ours = self._above(self.created) - above_users
        undecided = self.kept - self.created - self._by_user
        found = self._by_user | (undecided & self._roots) - ours
        if self.purpose.converges:
            return found | self._unstreamed  # unless a record says otherwise
        names = {relid: self.subscription.target_of(self.catalog[relid]) for relid in undecided}
        present = describe(target, names.values(), replica=True)
        return found | {relid for relid, name in names.items() if name in present}

    def left_out(self) -> set[int]:
        return {relid for relid, table in self.catalog.items() if relid not in self.kept and not table.in_extension}


def _scope(target: Session, tables: _Tables) -> Scope:
    subscription, selected, rels, purpose = tables.subscription, tables.selected, tables.rels, tables.purpose
    adds = purpose is Purpose.ADD
    return Scope(
        tables.compared(),
        set() if adds else _schemas(subscription, selected),
        tables.left_out(),
        selected.skipped.addresses,
        selected.whole and not adds,
        tables.streamed_by,
        tables.made_by_user(target),
        vacant=_vacant(target, rels) if purpose.converges and subscription.definition.leaves_rows else set(),
        partial=_partial(tables.source, subscription, rels),
        large=_large(tables.source, rels, purpose),
        copies=adds or not subscription.definition.no_copy_data,
        creates=adds or (not subscription.reverses and (bool(tables.created) or not rels)),
        has_created=bool(tables.created),
        is_first=purpose is Purpose.CREATE,
        is_over=subscription.cutover is Phase.DONE,
        silenced=can_enter_replica_mode(target),
        syncing=_syncing(target, rels, tables.new) if purpose is Purpose.FOLLOW else None,
        widths=widening.widths(tables.source, target, subscription, selected.catalog),
    )


def _vacant(target: Session, rels: Collection[Rel]) -> set[int]:
    """The target's tables that get no rows, and have never had any. They can be made anew like any other object."""
    filled = describe(target, (rel.target for rel in rels), replica=True)
    members = [oid for table in filled.values() for oid in table.members]
    others = target.column(
        f"""SELECT c.oid FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
            WHERE relkind = 'r' AND {USER_SCHEMA} AND c.oid NOT IN (SELECT unnest($1::oid[]))""",
        members,
    )
    query = "SELECT relid FROM unnest($1::oid[]) relid WHERE pg_relation_size(relid) = 0"
    return set(target.column(query, others))


def _partial(source: Session, subscription: Subscription, rels: Collection[Rel]) -> set[int]:
    """The tables of which the target may have only some rows."""
    definition = subscription.definition
    sends_all = not definition.publications or len(publication.operations(source, definition.publications)) == 4
    return {rel.relid for rel in rels if rel.source.row_filter or not sends_all or definition.no_copy_data}


def _large(source: Session, rels: Collection[Rel], purpose: Purpose) -> set[int]:
    size = {rel.relid: rel.size for rel in rels} if purpose is not Purpose.CONVERGE else {}
    if purpose is Purpose.FOLLOW:
        size = sizes(source, list(size))
    return {relid for relid in size if size[relid] > step_queue.LARGE_BYTES}


def _syncing(target: Session, rels: Collection[Rel], waiting: Collection[int]) -> Syncing:
    unready = {rel.relid for rel in rels if rel.state is not TableState.READY}
    steps = step_queue.read(target.state, Stage.VALIDATE, Stage.CONCURRENT, Stage.CUTOVER)
    building = {relid for step in steps if step.stage != Stage.CUTOVER for relid in step.needs}
    set_aside = {step.identity for step in steps if step.stage == Stage.CUTOVER and step.kind == step_queue.CHECK}
    return Syncing(unready, (unready | building).difference(waiting), set(filter(None, set_aside)))


def _streamed_by(rels: Collection[Rel], catalog: dict[int, SourceTable]) -> dict[int, set[int]]:
    """Map each table, including roots, to the subscribed tables whose streams carry its rows."""
    streamed_by = defaultdict(set)
    for rel in rels:
        for relid in with_partitions({rel.relid}, catalog) if rel.source.kind == "p" else [rel.relid]:
            for holder in (relid, *catalog[relid].ancestors):
                streamed_by[holder].add(rel.relid)
    return dict(streamed_by)


def _schemas(subscription: Subscription, selected: Selection) -> set[str] | None:
    """The schemas whose objects move, or None for all."""
    definition = subscription.definition
    catalog = selected.catalog
    unpublished = (
        definition.publications
        and not selected.whole
        and any(t.kind == "r" and r not in selected.taken for r, t in catalog.items())
    )
    if not (definition.tables or definition.schemas or definition.mapping or unpublished):
        return None
    names = {catalog[relid].schema for relid in selected.taken} | set(selected.schemas)
    return names - (definition.mapping.schemas.keys() - definition.renamed.keys())
