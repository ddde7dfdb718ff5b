"""The command `verify`, which compares every row while the application writes, and can fix what differs.

Both sides are read under snapshots of the same position, so a difference is never just lag. snapshots.py takes the
snapshots, table_by_table.py decides what is read under each pair, and checksums.py compares.
"""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from functools import partial
from sys import intern
from typing import NamedTuple

from psycopg import sql

from pgsub.copy import repair
from pgsub.copy.chunks import Chunk
from pgsub.copy.pipe import CopyPipe, Job
from pgsub.core.codes import Code
from pgsub.core.errors import Blocked, Error, Refused, Usage
from pgsub.core.findings import Finding, blocker, some, warning
from pgsub.core.phases import Phase
from pgsub.move import lost_slot, snapshots
from pgsub.move.checksums import Differences
from pgsub.move.pacing import Pacer
from pgsub.move.table_by_table import Report, Setting, TableByTable, units_of
from pgsub.pg.narration import narrating
from pgsub.pg.sessions import Endpoints, Session
from pgsub.pg.versions import with_ancestors, with_partitions
from pgsub.runner.options import DEFAULT_JOBS
from pgsub.schema import roles
from pgsub.schema.archive import report
from pgsub.state import other_writes, requests, shapes, store, subscriptions
from pgsub.state.store import IN_REVERSE, Rel, Subscription
from pgsub.subscription import drift, tables, waiting
from pgsub.subscription.connecting import connected
from pgsub.subscription.extension_data import ExtensionData
from pgsub.subscription.planning import plan, scope
from pgsub.target import reads
from pgsub.target.catalog import TableName
from pgsub.write import sharing
from pgsub.write.writer import Writer

log = logging.getLogger(__name__)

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
    remembered: bool = False  # whether an earlier comparison has found it equal, and it was not read again


class _EqualTable(NamedTuple):
    """A verdict with nothing to list. It takes a third of the memory, while the schemas need the most."""

    name: str
    rows: int
    key: tuple[str, ...]
    remembered: bool

    def verdict(self) -> TableVerdict:
        return TableVerdict(
            self.name, True, self.rows, self.rows, list(self.key), [], [], [], True, False, self.remembered
        )


@dataclass(frozen=True)
class Verification:
    equal: bool
    lsn: str
    tables: list[TableVerdict]
    schema: list[Finding]  # a blocker is a difference, and a warning is one that may be meant


@dataclass(frozen=True)
class VerifyOptions:
    jobs: int = DEFAULT_JOBS
    repairs: bool = False
    patterns: Sequence[str] = ()  # With these, only the rows of the matching tables are compared.
    trusts_finished: bool = False  # whether what a finished comparison has found equal counts too
    pacer: Pacer = field(default_factory=Pacer)


def verify(options: VerifyOptions, endpoints: Endpoints, progress: Callable[[float], None]) -> Verification:
    """After a cutover with --reverse, it is the reverse subscription that is verified."""
    with connected(endpoints) as (source, target, subscription), options.pacer.following(endpoints):
        found = store.find_reverse(source, subscription) if subscription.cutover is Phase.DONE else None
        if not found:
            return Verifier(endpoints, source, target, subscription, options, progress).run()
        try:
            with connected(way_back := endpoints.reversed_as(found.name)) as reverse:
                return Verifier(way_back, *reverse, options, progress).run()
        except Error as error:
            raise error.within(IN_REVERSE) from None


def compare_rows(endpoints: Endpoints) -> list[TableVerdict]:
    options = VerifyOptions()
    with connected(endpoints) as sides, options.pacer.following(endpoints):
        verifier = Verifier(endpoints, *sides, options, lambda _: None)
        verifier.compare_rows()
        return verifier.verdicts()


class Verifier:
    def __init__(
        self,
        endpoints: Endpoints,
        source: Session,
        target: Session,
        subscription: Subscription,
        options: VerifyOptions,
        progress: Callable[[float], None],
    ) -> None:
        self._endpoints = endpoints
        self._source = source
        self._target = target
        self._subscription = subscription
        self._options = options
        self._setting = Setting(endpoints, source, target, subscription, options.jobs, options.pacer, progress)
        self._lsn = ""
        self._equal: list[_EqualTable] = []
        self._verdicts: dict[int, TableVerdict] = {}  # of the tables that have differed
        self._damaged: list[tuple[Rel, Differences]] = []
        self._remarks: list[Finding] = []

    def run(self) -> Verification:
        throttle = self._options.pacer.throttle
        with narrating(self._endpoints, lambda: "paused" if throttle.is_paused else "comparing"):
            self.compare_rows()
            schema = ([] if self._options.patterns else self._compare_schemas()) + self._remarks
        verdicts = self.verdicts()
        equal = all(each.equal for each in verdicts) and all(each.level != "blocker" for each in schema)
        return Verification(equal, self._lsn, verdicts, schema)

    def verdicts(self) -> list[TableVerdict]:
        return sorted([*(each.verdict() for each in self._equal), *self._verdicts.values()], key=lambda each: each.name)

    def compare_rows(self) -> None:
        subscription = self._subscription
        is_whole = not self._options.patterns
        if fault := lost_slot.fault(self._source, self._target, subscription):
            self._replace_slot(fault)
        else:
            self._compare_and_repair()
        if is_whole and not (subscription.partial or subscription.definition.leaves_rows):
            self._remarks += self._unsubscribed_partitions()
        is_equal = all(each.equal for each in self._verdicts.values())
        # A cutover asks whether a clone has been found equal.
        if subscription.definition.from_clone and (is_whole or not is_equal):
            subscriptions.update(self._target.state, verified=is_equal)

    def _compare_and_repair(self) -> None:
        self._compare(self._chosen(), self._note)
        if not self._damaged:
            return
        self._repair(self._damaged)

        def note_again(rel: Rel, after: Differences) -> None:
            self._verdicts[rel.relid] = replace(self._verdicts[rel.relid], equal=not after.any, repaired=True)

        self._compare({rel.target for rel, _ in self._damaged}, note_again)

    def _chosen(self) -> set[TableName] | None:
        if not (patterns := self._options.patterns):
            return None
        return {rel.target for rel in tables.subscribed(self._source, self._target, self._subscription, patterns)[0]}

    def _compare(self, targets: set[TableName] | None, report: Report) -> None:
        """Compare the tables that go to these of the target, or all."""
        state = self._target.state
        units = units_of(
            self._source, (rel for rel in store.read_rels(state).values() if targets is None or rel.target in targets)
        )
        written_by_others = other_writes.read(state)
        by_relid = {relid: unit.relids for unit in units for relid in unit.relids}

        def note(rel: Rel, found: Differences) -> None:
            report(rel, found)
            if rel.relid in written_by_others and not (found.any or found.is_remembered):
                store.delete_for(state, by_relid[rel.relid], "other_write")

        self._lsn = TableByTable(self._setting, units, note).run(trusts_finished=self._options.trusts_finished)

    def _note(self, rel: Rel, found: Differences) -> None:
        if found.any:
            self._verdicts[rel.relid] = _verdict(rel, found)
        else:
            key = tuple(map(intern, rel.source.row_key))
            self._equal.append(_EqualTable(_name(rel), found.rows, key, found.is_remembered))
        if found.any and self._options.repairs:
            self._damaged.append((rel, found))
        if columns := found.recomputed:
            message = f"the two versions compute other values for a generated column of {rel.label}: {some(columns)}"
            self._remarks.append(warning(Code.COLUMN, message))

    def _replace_slot(self, fault: Refused) -> None:
        if not self._options.repairs or self._subscription.reverses:
            raise fault
        if self._options.patterns:
            raise Usage(f"{fault.message}, so every table needs the repair", hint="Leave --table out.")
        log.info("%s. A new one is created, and the rows that differ are repaired.", fault.message)

        def note(rel: Rel, found: Differences) -> None:
            self._verdicts[rel.relid] = replace(_verdict(rel, found), equal=True, repaired=found.any)

        replacement = lost_slot.Replacement(self._setting, note)
        self._lsn = str(replacement.run())
        if labels := replacement.left_to_copy:
            hint = f"The runner copies them again: {self._subscription.command('run')}"
            self._remarks.append(blocker(Code.ROWS_DIFFER, f"tables could not be repaired: {some(labels)}", hint))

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

    def _unsubscribed_partitions(self) -> Iterator[Finding]:
        """Report rows in a partition that only the target has, since queries of its root show them."""
        for label in self._target.column(
            f"""WITH mine AS (SELECT to_regclass(unnest($1::text[])) AS own),
               above AS (SELECT DISTINCT unnest({with_ancestors("own")}) AS ancestor FROM mine),
               family AS (SELECT unnest({with_partitions("ancestor")}) FROM above
                          EXCEPT SELECT unnest({with_partitions("own")}) FROM mine)
               SELECT oid::regclass::text FROM pg_class
               WHERE oid IN (TABLE family) AND relkind = 'r' AND relpersistence <> 'u' ORDER BY 1""",
            [sql.Identifier(*rel.target).as_string() for rel in store.read_rels(self._target.state).values()],
        ):
            if reads.has_rows(self._target, label):
                yield blocker(
                    Code.ROWS_DIFFER, f"the target has rows in the partition {label}, which is not subscribed"
                )

    def _repair(self, damaged: list[tuple[Rel, Differences]]) -> None:
        """Copy the differing rows again by key. Where that is impossible, resync their tables."""
        target = self._target
        if self._subscription.cutover is Phase.DONE:
            raise Refused("rows differ, and after a cutover the source's are no longer the ones to trust")
        for rel, _ in damaged:
            rel.require_copyable()
        waiting.require_runner(target, self._subscription, "a repair needs one")
        rels = store.read_rels(target.state).values()
        # A repair takes every row of a table for this subscription's.
        for table in {rel.target for rel, _ in damaged}:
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
            keep.callback(writer.replicating(self._subscription).leave)
            other_writes.announce_repair(writer.state)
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
                    keys = {tuple(map(str.encode, key)) for key in found.keys}
                    job = Job(snapshot.name, rel, table)
                    repair.recopy(pipe, job, [Chunk(leaf, n, 0) for leaf, n in rel.source.leaves.items()], keys)


def _name(rel: Rel) -> str:
    return rel.label if rel.target == (rel.source.schema, rel.source.name) else ".".join(rel.target)


def _verdict(rel: Rel, found: Differences) -> TableVerdict:
    lists = (found.missing, found.extra, found.different)
    missing, extra, different = ([list(key) for key in keys[:MOST_KEYS_SHOWN]] for keys in lists)
    complete = found.complete and max(map(len, lists)) <= MOST_KEYS_SHOWN
    listed = (rel.source.row_key, missing, extra, different, complete)
    return TableVerdict(_name(rel), not found.any, found.rows, found.target_rows, *listed)
