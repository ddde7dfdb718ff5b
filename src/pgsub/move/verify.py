"""The command `verify`, which compares every row while the application writes, and can fix what differs.

Both sides are read under snapshots of the same position, so a difference is never just lag. snapshots.py takes the
snapshots, and checksums.py compares the tables.
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial

from psycopg import sql

from pgsub.copy import repair
from pgsub.copy.chunks import Chunk, in_snapshot
from pgsub.copy.pipe import CopyPipe, Job
from pgsub.core.codes import Code
from pgsub.core.errors import Blocked, Error, Refused, Transient
from pgsub.core.findings import Finding, blocker, some, warning
from pgsub.core.phases import Phase
from pgsub.move import snapshots
from pgsub.move.checksums import Comparer, Differences
from pgsub.pg.narration import narrating
from pgsub.pg.sessions import Endpoints, Session
from pgsub.pg.versions import with_ancestors, with_partitions
from pgsub.schema import roles
from pgsub.schema.archive import report
from pgsub.state import requests, shapes, store, subscriptions
from pgsub.state.store import IN_REVERSE, Rel, Subscription
from pgsub.subscription import drift, waiting
from pgsub.subscription.connecting import connected
from pgsub.subscription.extension_data import ExtensionData
from pgsub.subscription.planning import plan, scope
from pgsub.target import reads
from pgsub.target.catalog import describe
from pgsub.write import sharing
from pgsub.write.writer import Writer

log = logging.getLogger(__name__)

ATTEMPTS = 4
MOST_KEYS_SHOWN = 1000


@dataclass(frozen=True)
class TableVerdict:
    name: str
    equal: bool
    rows: int
    target_rows: int
    key: list[str]  # the columns that the keys below are of. Empty if the table has none.
    missing: list[list[str]]  # on the target
    extra: list[list[str]]
    different: list[list[str]]
    complete: bool  # else more rows differ than are listed
    repaired: bool = False  # then the lists say what was found, and `equal` what a second comparison found


@dataclass(frozen=True)
class Verification:
    equal: bool
    lsn: str
    tables: list[TableVerdict]
    schema: list[Finding]  # a blocker is a difference, and a warning is one that may be meant


def verify(endpoints: Endpoints, jobs: int, repairs: bool, progress: Callable[[float], None]) -> Verification:
    """After a cutover with --reverse, it is the reverse subscription that is verified."""
    with connected(endpoints) as (source, target, subscription):
        if subscription.cutover is Phase.DONE and store.find_reverse(source, subscription):
            try:
                return verify(endpoints.reversed, jobs, repairs, progress)
            except Error as error:
                raise error.within(IN_REVERSE) from None
        with narrating(endpoints, "comparing"):
            return Verifier(endpoints, source, target, subscription, jobs, progress).run(repairs)


class Verifier:
    def __init__(
        self,
        endpoints: Endpoints,
        source: Session,
        target: Session,
        subscription: Subscription,
        jobs: int,
        progress: Callable[[float], None],
    ) -> None:
        self._endpoints = endpoints
        self._source = source
        self._target = target
        self._subscription = subscription
        self._name = subscription.name
        self._jobs = jobs
        self._progress = progress
        self._lsn = ""

    def compare_rows(self) -> list[TableVerdict]:
        return self._noted([_verdict(*each) for each in self._compare(None).values()])

    def _noted(self, verdicts: list[TableVerdict]) -> list[TableVerdict]:
        """A cutover asks whether a clone has been found equal."""
        if self._subscription.definition.from_clone:
            subscriptions.update(self._target.state, verified=all(each.equal for each in verdicts))
        return sorted(verdicts, key=lambda each: each.name)

    def run(self, repairs: bool) -> Verification:
        verdicts, remarks = self._compare_and_repair(repairs)
        schema = self._compare_schemas() + remarks
        equal = all(each.equal for each in verdicts) and all(each.level != "blocker" for each in schema)
        return Verification(equal, self._lsn, self._noted(verdicts), schema)

    def _compare_and_repair(self, repairs: bool) -> tuple[list[TableVerdict], list[Finding]]:
        found = self._compare(None)
        verdicts = {relid: _verdict(*each) for relid, each in found.items()}
        if repairs and (damaged := [found[relid] for relid, verdict in verdicts.items() if not verdict.equal]):
            self._repair(damaged)
            for relid, after in self._compare([rel.relid for rel, _ in damaged]).items():
                verdicts[relid] = replace(verdicts[relid], equal=_verdict(*after).equal, repaired=True)
        remarks = [
            warning(
                Code.COLUMN,
                f"the two versions compute other values for a generated column of {rel.label}: {some(columns)}",
            )
            for rel, differences in found.values()
            if (columns := differences.recomputed)
        ]
        if not (self._subscription.partial or self._subscription.definition.leaves_rows):
            remarks += self._unsubscribed_partitions([rel for rel, _ in found.values()])
        return list(verdicts.values()), remarks

    def _compare_schemas(self) -> list[Finding]:
        source = self._source
        target = self._target
        subscription = self._subscription
        is_over = subscription.cutover is Phase.DONE
        schema: list[Finding] = []
        if is_over:
            selected = plan.select(source, subscription)
        else:  # drift is listed first, since other objects may need a column that its fix adds
            drifted = drift.compare(source, target, subscription)
            schema += [*drifted.drift, *drift.unsubscribed(drifted, subscription)]
            selected = drifted.selected
        rels = store.read_rels(target.state).values()
        compared = scope.compare(self._endpoints, source, target, subscription, selected, rels)
        schema += report.differences(target, compared, is_over=is_over)
        schema += shapes.kept(target.state)
        if subscription.definition.roles and not subscription.definition.all_databases:
            schema += roles.differences(source, [target])
        for label in ExtensionData(source, target, mirror=selected.whole, taken=selected.with_rows).differing():
            message = f"the rows of {label}, which belongs to an extension, differ"
            schema.append(
                blocker(Code.EXTENSION_DATA, message)
                if is_over
                else warning(Code.EXTENSION_DATA, message, "They come with cutover.")
            )
        return schema

    def _unsubscribed_partitions(self, rels: list[Rel]) -> Iterator[Finding]:
        """Report rows in a partition that only the target has, since queries of its root show them."""
        for label in self._target.column(
            f"""WITH mine AS (SELECT to_regclass(unnest($1::text[])) AS own),
               above AS (SELECT DISTINCT unnest({with_ancestors("own")}) AS ancestor FROM mine),
               family AS (SELECT unnest({with_partitions("ancestor")}) FROM above
                          EXCEPT SELECT unnest({with_partitions("own")}) FROM mine)
               SELECT oid::regclass::text FROM pg_class
               WHERE oid IN (TABLE family) AND relkind = 'r' AND relpersistence <> 'u' ORDER BY 1""",
            [sql.Identifier(*rel.target).as_string() for rel in rels],
        ):
            if reads.has_rows(self._target, label):
                yield blocker(
                    Code.ROWS_DIFFER, f"the target has rows in the partition {label}, which is not subscribed"
                )

    def _compare(self, relids: list[int] | None) -> dict[int, tuple[Rel, Differences]]:
        """Compare these tables, or all. One that is rewritten meanwhile is compared again under new snapshots."""
        found: dict[int, tuple[Rel, Differences]] = {}
        for _ in range(ATTEMPTS):
            with snapshots.pair(self._endpoints, self._source, self._target, self._subscription) as pair:
                rels = self._as_of(pair.source, relids)
                targets = describe(self._target, (rel.target for rel in rels.values()), replica=True)
                for rel in rels.values():
                    if rel.target not in targets or set(rel.source.published) - set(targets[rel.target].columns):
                        message = f"the target lacks {rel.label}, or one of its columns"
                        raise Blocked(message, hint=f"See: {self._subscription.command('status')}")
                comparer = Comparer(self._endpoints, self._source, self._target, pair, self._jobs)
                with comparer.connected():
                    compared = comparer.compare(
                        [(rel, targets[rel.target]) for rel in _by_target(rels)], self._progress
                    )
            found |= {rel.relid: (rel, compared[rel.relid]) for rel in _by_target(rels) if rel.relid in compared}
            self._lsn = str(pair.position)
            if not comparer.rewritten:
                return found
            relids = [
                relid for relid, rel in rels.items() if any(rels[r].target == rel.target for r in comparer.rewritten)
            ]
        raise Transient(f"{rels[min(comparer.rewritten)].label} is truncated or rewritten too often to be compared")

    def _as_of(self, snapshot: str, relids: list[int] | None) -> dict[int, Rel]:
        """Describe the tables as the snapshot shows them, with any others that share their target tables."""
        rels = store.read_rels(self._target.state)
        targets = {rels[relid].target for relid in relids or rels if relid in rels}
        rels = {relid: rel for relid, rel in rels.items() if rel.target in targets}
        with in_snapshot(self._source, snapshot):
            tables = self._subscription.published(self._source, list(rels))
        if gone := rels.keys() - tables.keys():
            message = f"the source no longer has or publishes {rels[min(gone)].label}"
            raise Blocked(message, hint=f"Run: {self._subscription.command('refresh')}")
        return {relid: replace(rel, source=tables[relid]) for relid, rel in rels.items()}

    def _repair(self, damaged: list[tuple[Rel, Differences]]) -> None:
        """Copy the differing rows again by key. Where that is impossible, resync their tables."""
        target = self._target
        if self._subscription.cutover is Phase.DONE:
            raise Refused("rows differ, and after a cutover the source's are no longer the ones to trust")
        for rel, _ in damaged:
            rel.require_copyable()
        waiting.require_runner(target, self._subscription, "a repair needs one")
        rels = store.read_rels(target.state).values()
        tables = {rel.target for rel, _ in damaged}
        for table in tables:  # a repair takes every row of the table for this subscription's
            sharing.require_separable(target, [replace(rel, scope=None) for rel in rels if rel.target == table])
        by_key = [(rel, found) for rel, found in damaged if rel.source.row_key and found.complete and found.legible]
        try:
            self._recopy(by_key)
        except Blocked as error:
            log.warning("the rows cannot be fixed one by one, so their tables are copied again: %s", error.message)
            by_key = []
        if targets := {rel.target for rel, found in damaged if (rel, found) not in by_key}:
            relids = [rel.relid for rel in rels if rel.target in targets]
            requests.submit(target.state, requests.Kind.RESYNC, relids=relids)
        waiting.catch_up(self._endpoints)

    def _recopy(self, damaged: list[tuple[Rel, Differences]]) -> None:
        """Copy rows again from a new snapshot, with the apply worker paused at it. The compared one is stale by now."""
        with ExitStack() as keep:
            writer = keep.enter_context(Writer(self._endpoints, "repair", "UTF8")).serving(self._subscription)
            writer.set(idle_in_transaction_session_timeout="60s")  # it keeps the apply worker waiting
            pipe = keep.enter_context(
                closing(CopyPipe(partial(self._endpoints.source, "repair"), writer, set(), False))
            )
            targets = writer.describe(rel for rel, _ in damaged)
            with (
                snapshots.paused_at_snapshot(self._endpoints, writer, self._subscription, keep) as (snapshot, pause),
                writer.atomic(durable=True),
            ):
                pause.pin()
                snapshots.require_ready(writer)
                for rel, found in damaged:
                    table = writer.require(rel, targets.get(rel.target))
                    keys = {tuple(map(str.encode, key)) for key in (*found.missing, *found.extra, *found.different)}
                    job = Job(snapshot.name, rel, table)
                    repair.recopy(pipe, job, [Chunk(leaf, n, 0) for leaf, n in rel.source.leaves.items()], keys)


def _by_target(rels: dict[int, Rel]) -> list[Rel]:
    """Leaves that go through one root of the target are compared with it together."""
    merged: dict[object, Rel] = {}
    for rel in rels.values():
        first = merged.get(rel.target, rel)
        leaves = {**first.source.leaves, **rel.source.leaves}
        merged[rel.target] = replace(first, source=replace(first.source, leaves=leaves), scope=None)
    return list(merged.values())


def _verdict(rel: Rel, found: Differences) -> TableVerdict:
    lists = (found.missing, found.extra, found.different)
    missing, extra, different = ([list(key) for key in keys[:MOST_KEYS_SHOWN]] for keys in lists)
    complete = found.complete and max(map(len, lists)) <= MOST_KEYS_SHOWN
    name = rel.label if rel.target == (rel.source.schema, rel.source.name) else ".".join(rel.target)
    return TableVerdict(
        name, not found.any, found.rows, found.target_rows, rel.source.row_key, missing, extra, different, complete
    )
