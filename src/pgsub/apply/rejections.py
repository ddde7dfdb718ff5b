"""Reports a transaction that the target has rejected, or records its changes when the user skips it.

A report names the key of a conflict, and never any other value of a row.
"""

import json
from collections import Counter

from pgsub.apply.binding import MissingColumn
from pgsub.apply.policy import Rejection
from pgsub.apply.segments import Segment, SegmentWriter
from pgsub.core.errors import Blocked
from pgsub.core.lsn import Lsn
from pgsub.model import statements
from pgsub.model.names import Names
from pgsub.model.reading import read_tables
from pgsub.pg.protocol.pgoutput import UNCHANGED, Row, decode_change
from pgsub.pg.protocol.walsender import timestamp
from pgsub.pg.sessions import Session
from pgsub.state import skipped
from pgsub.state.problems import ConflictKind
from pgsub.state.skipped import SkippedChange
from pgsub.state.store import Rel, Subscription
from pgsub.target import fit

OPERATIONS = ("insert", "update", "delete", "truncate")
_OUT_OF_RANGE = "22003"
Tally = Counter[tuple[str, str]]  # Counts changes by table and operation.


def report(source: Session, subscription: Subscription, rejection: Rejection, contents: Tally) -> Blocked:
    error = rejection.error
    begin = rejection.begin
    rel = rejection.rel
    counts = [f"{count} {operation}{'s' * (count > 1)} on {table}" for (table, operation), count in contents.items()]
    transaction = (
        f"Source transaction {begin.xid}, at {begin.final_lsn}, committed {timestamp(begin.time):%Y-%m-%d %H:%M:%S} UTC"
        f", holds {', '.join(counts[:20])}{' and more' * (len(counts) > 20)}."
    )
    if isinstance(error, MissingColumn):
        hint = _missing_column_hint(source, subscription, rel, error)
    elif error.sqlstate == _OUT_OF_RANGE and subscription.reverses and subscription.definition.widen_keys:
        hint = (  # A resync would empty the old table, and then fail on the same value.
            "The new database has a value that does not fit the old one, whose keys --widen-keys has left narrow. "
            f"Keep the application on the new database. To give up the way back: {subscription.command('drop')}"
        )
    else:
        advice = [error.hint] if error.hint else []
        if rejection.kind is not ConflictKind.REJECTED:
            use_source, use_target = (subscription.command(f"resolve --use {side}") for side in ("source", "target"))
            advice.append(f"To take the source's row: {use_source}. To keep the target as it is: {use_target}.")
        elif error.routine in ("enum_in", "enum_recv"):
            advice.append("If the source's enum has a new label, add it on the target with ALTER TYPE ... ADD VALUE.")
        advice.append("If you fix the target, the stream goes on by itself.")
        advice.append(f"To drop the whole transaction: {subscription.command(f'skip {begin.final_lsn}')}.")
        hint = " ".join([*advice, f"To copy the table again: {subscription.command(f'resync {rel.argument}')}"])
    what = "cannot apply a change to" if rejection.kind is ConflictKind.REJECTED else "conflict on"
    key = f", key {rejection.key}" if rejection.key else ""
    detail = f"{error.detail} {transaction}".strip()
    return Blocked(f"{what} {rel.label}{key}: {error.message}", detail, hint, error.sqlstate)


def _missing_column_hint(source: Session, subscription: Subscription, rel: Rel, error: MissingColumn) -> str:
    name = error.column
    table = read_tables(source, [rel.relid]).get(rel.relid)
    column = next((column for column in table.columns if column.name == name), None) if table else None
    if column is None:
        resync = subscription.command(f"resync {rel.argument}")
        return f"The source has dropped or renamed the column since. Give the target the same columns, then: {resync}"
    fix = fit.addition(source, rel.relid, column, error.table, Names.read(source, subscription.definition.renamed))
    for earlier in rel.source.columns:
        if earlier.attnum == column.attnum and earlier.name != name:
            fix = statements.rename_column(error.table.holder(earlier.name), earlier.label, column.label) + ";"
    return f"The stream goes on by itself once this has run on the target: {fix}"


def record_skipped(target: Session, final_lsn: Lsn, segment: Segment, segments: SegmentWriter) -> None:
    """Keep the changes of a skipped transaction, which has been read in the text format."""

    def text(value: bytes | None) -> str | None:
        return None if value is None else value.decode(target.codec, "backslashreplace")

    def as_json(relid: int, row: Row | None) -> str | None:
        if row is None:
            return None
        pairs = zip(segments.relations[relid].attributes, row, strict=True)
        return json.dumps({text(column.name): text(value) for column, value in pairs if value is not UNCHANGED})

    rows = []
    for message in segment.log:
        if not message.startswith(b"B"):
            relid = int.from_bytes(message[1:5])
            change = decode_change(message, len(segments.relations[relid].attributes))
            operation = change.kind.name.lower()
            label = segments.rels[relid].label
            rows.append(SkippedChange(label, operation, as_json(relid, change.old), as_json(relid, change.new)))
    skipped.insert(target.state, final_lsn, rows)
