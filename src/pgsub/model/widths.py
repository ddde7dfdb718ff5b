"""The integer columns and sequences whose type on the target is meant to differ from the source's, by --widen-keys.

The source's descriptions are given those types before they are compared, so no comparison knows of the option.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

from psycopg.postgres import types as builtin

from pgsub.model import statements
from pgsub.model.objects import Column, NumberSequence, Table
from pgsub.model.statements import Change, Kind, Obstacle

BIGINT = "bigint"
NARROW = ("smallint", "integer")
LARGEST = {"smallint": 2**15 - 1, "integer": 2**31 - 1, BIGINT: 2**63 - 1}


@dataclass(frozen=True)
class Widths:
    """The types on the target. Tables and sequences go by their OIDs on the source."""

    columns: Mapping[int, Mapping[str, str]] = field(default_factory=dict)
    sequences: Mapping[int, str] = field(default_factory=dict)
    inherited: frozenset[tuple[int, str]] = frozenset()  # CREATE TABLE ... INHERITS brings these columns

    def __bool__(self) -> bool:
        return bool(self.columns or self.sequences)

    def of_column(self, relid: int, column: Column) -> Column:
        if not (name := self.columns.get(relid, {}).get(column.name)):
            return column
        return replace(column, type=name, type_oid=builtin[name].oid, base_oid=builtin[name].oid)

    def of_table(self, table: Table) -> Table:
        return replace(table, columns=[self.of_column(table.oid, column) for column in table.columns])

    def of_sequence(self, sequence: NumberSequence) -> NumberSequence:
        """As in ALTER SEQUENCE ... AS, a bound that is the type's own moves with the type."""
        name = self.sequences.get(sequence.oid, sequence.type)
        was, now = LARGEST[sequence.type], LARGEST[name]
        least = -now - 1 if sequence.least == -was - 1 else max(sequence.least, -now - 1)
        most = now if sequence.most == was else min(sequence.most, now)
        return replace(sequence, type=name, least=least, most=most)

    def lacking(self, relid: int, on_target: Table) -> Iterator[Change]:
        """Widen the columns that have become keys, or have come to refer to one, since the table was created."""
        for column in on_target.columns:
            wide = self.of_column(relid, column)
            if column.type in NARROW and wide.type == BIGINT and not column.inherited:
                yield Change(
                    Kind.SET,
                    statements.retype(on_target.label, wide, with_cast=False),
                    f"column {column.name}, which is to be bigint",
                    clears=(Obstacle.READERS, column.name),
                )

    def once_widened(self, relid: int, on_target: Table) -> Table:
        """The target's table after the changes of `lacking`, its parents' included."""
        columns = [self.of_column(relid, each) if each.type in NARROW else each for each in on_target.columns]
        return replace(on_target, columns=columns)
