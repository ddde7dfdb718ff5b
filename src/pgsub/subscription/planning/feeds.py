"""Finds the subscriptions, of pgsub or built in, that write to the source's tables.

One that reads from the target would send each change round in a circle, unless --origin none ends that.
Any other rules out a cutover, since its rows
would pass the fence, or stop at it.
"""

import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from pgsub.core.codes import Code
from pgsub.core.findings import Finding, blocker, some
from pgsub.model.objects import SourceTable
from pgsub.pg.sessions import Session
from pgsub.pg.versions import since
from pgsub.state import locks
from pgsub.state.store import Rel, Subscription
from pgsub.write import origins

_BUILT_IN = f"""
    SELECT quote_ident(subname) AS name, subslotname AS slot, array_agg(srrelid) AS relids,
           bool_and({since(16, "suborigin = 'none'", "false")}) AS local_only
    FROM pg_subscription JOIN pg_stat_subscription s USING (subname) JOIN pg_subscription_rel ON srsubid = subid
    JOIN pg_database d ON d.oid = subdbid AND datname = current_database()
    WHERE subenabled GROUP BY 1, 2"""
# The state may be another role's, and of any format. So only plain tables are read, which run none of that role's code.
_CAN_READ_STATE = """
    SELECT bool_and(relkind = 'r' AND NOT relrowsecurity AND NOT relhassubclass AND has_schema_privilege(n.oid, 'USAGE')
                    AND has_table_privilege(c.oid, 'SELECT') AND NOT EXISTS (
                        SELECT FROM pg_index WHERE indrelid = c.oid AND (indexprs IS NOT NULL OR indpred IS NOT NULL))
                    AND NOT EXISTS (SELECT FROM pg_statistic_ext WHERE stxrelid = c.oid)
                    AND NOT EXISTS (SELECT FROM pg_attribute WHERE attrelid = c.oid AND atttypid >= 16384))
    FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
    WHERE nspname = 'pgsub' AND relname IN ('subscription', 'rel')"""
_OF_PGSUB = """
    SELECT name, id, reverses, to_jsonb(s) ->> 'passes' AS passes, array_agg(c.oid) AS relids,
           bool_or(definition ->> 'origin' IS NOT DISTINCT FROM 'none') AS local_only,
           jsonb_agg(jsonb_build_array(c.oid::int8, to_jsonb(rel) #> '{description,tenant}'))::text AS tenants
    FROM pgsub.subscription s JOIN pgsub.rel ON subscription = name
    JOIN pg_namespace n ON nspname = target_schema
    JOIN pg_class c ON (relnamespace, relname) = (n.oid, target_table::name)
    WHERE cutover IS DISTINCT FROM 'done' AND NOT dropping GROUP BY 1, 2, 3, 4"""
_SLOTS = "SELECT slot_name FROM pg_replication_slots WHERE database = current_database()"


@dataclass(frozen=True)
class Feed:
    title: str
    slot: str | None  # on its own source. None if that cannot be read.
    relids: Collection[int] | None  # the tables that it writes to. None if those cannot be read.
    hint: str = ""
    disabling: str = ""  # SQL, for a built-in one
    local_only: bool | None = None  # whether it passes over replicated changes. None if that cannot be read.
    tenants: Mapping[int, Mapping[str, list[str]] | None] = field(default_factory=dict)  # whose rows, by table

    def writes_to(self, table: SourceTable) -> bool:
        relids = (table.relid, *table.ancestors, *table.leaves.values())
        return self.relids is None or any(relid in self.relids and not self._spares(relid, table) for relid in relids)

    def _spares(self, relid: int, table: SourceTable) -> bool:
        """Whether it writes only the rows of other tenants than the table's."""
        theirs = self.tenants.get(relid) or {}
        return any(set(theirs[name]).isdisjoint(values) for name, values in table.tenant.items() if name in theirs)


def _feeds(source: Session, besides: Subscription) -> Iterator[Feed]:
    """The subscriptions of one move take turns, and so are no feeds of each other."""
    for name, slot, relids, local_only in source.rows(_BUILT_IN):
        yield Feed(f"subscription {name}", slot, set(relids), "", f"ALTER SUBSCRIPTION {name} DISABLE;", local_only)
    can_read = source.value(_CAN_READ_STATE)
    for row in source.rows(_OF_PGSUB) if can_read else ():
        is_same_move = row.id in (besides.reverses, besides.passes_fence_of) or besides.id in (row.reverses, row.passes)
        if not is_same_move:
            ways = "Drop that subscription" if row.local_only else "Cut that subscription over first, or drop it"
            hint = f"{ways}: pgsub drop --name {row.name}, with its addresses."
            yield Feed(
                f"pgsub subscription {row.name}",
                f"pgsub_{row.name}_{row.id}",
                set(row.relids),
                hint,
                local_only=row.local_only,
                tenants=dict(json.loads(row.tenants)),
            )
    if can_read is False and locks.any_runner(source):
        yield Feed("pgsub subscription of another role", None, None, "Cut that subscription over first, or drop it.")


def any_exist(source: Session, *, besides: Subscription) -> bool:
    return any(_feeds(source, besides))


def into(source: Session, tables: Sequence[SourceTable], *, besides: Subscription) -> list[Feed]:
    return [feed for feed in _feeds(source, besides) if any(map(feed.writes_to, tables))]


def _from_target(
    source: Session, target: Session, subscription: Subscription, rels: Collection[Rel]
) -> Iterator[tuple[Feed, str]]:
    """The feeds that read from the target, each with the tables that it writes to. Their slots are there."""
    if not (found := into(source, [rel.source for rel in rels], besides=subscription)):
        return
    slots = target.column(_SLOTS)
    for feed in found:
        if feed.slot in slots if feed.slot else any(slot.startswith("pgsub_") for slot in slots):
            yield feed, some([rel.label for rel in rels if feed.writes_to(rel.source)], 3)


def circles(source: Session, target: Session, subscription: Subscription, rels: Collection[Rel]) -> Iterator[Finding]:
    """With --origin none no change goes round. But the way back must also pass over what this subscription writes."""
    for feed, tables in _from_target(source, target, subscription, rels):
        echo = f"the source's {feed.title} would bring the source's own changes back to it: {tables}"
        if not subscription.definition.local_only:
            yield blocker(
                Code.CIRCLE,
                f"the source's {feed.title} reads from the target, so changes would go round in a circle: {tables}",
                "Are --source and --target swapped? Only cutover --reverse makes a subscription for the way back. "
                "Two servers that both take writes need --origin none in each direction.",
                source=feed.disabling,
            )
        elif feed.local_only is False:
            hint = "It needs origin = none, from 16 on." if feed.disabling else "Create it anew with --origin none."
            yield blocker(Code.CIRCLE, echo, hint)
        elif feed.disabling and not origins.may_set(target):
            yield blocker(Code.CIRCLE, echo, "pgsub's role cannot set an origin.", target=origins.grant(target))
