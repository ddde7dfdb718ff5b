"""What it takes to alter the target's tables, sequences and types, which cannot be dropped and created again.

An archive's entry has no ALTER. So where two entries differ, both objects are described and given to `model.changes`.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from pgsub.core.errors import Blocked
from pgsub.model import settings
from pgsub.model.objects import Column, Constraint, NumberSequence, Table, Type
from pgsub.model.reading import read_with_settings
from pgsub.model.statements import Change, Kind
from pgsub.model.widths import Widths
from pgsub.pg.sessions import Session
from pgsub.schema.archive import catalog
from pgsub.schema.archive.toc import NO_ADDRESS, TABLES, Address, Archive, TocEntry
from pgsub.source import identities

KINDS = (*TABLES, "SEQUENCE", "TYPE", "DOMAIN")
_PG_TYPE = 1247
_PG_CLASS = 1259
_PG_ATTRDEF = 2604
_PG_CONSTRAINT = 2606
_AT_A_TIME = 500  # objects. Describing one locks it until the transaction ends.
_SEPARATE = ""  # stands for a default that has an entry of its own
_Object = Table | Type | NumberSequence


@dataclass(frozen=True)
class Side:
    session: Session
    archive: Archive
    originals: Mapping[Address, Address] = field(default_factory=dict)  # if it is a scratch copy of the source


@dataclass(frozen=True)
class Alteration:
    changes: Sequence[Change] = ()
    checks: Mapping[str, Address] = field(default_factory=dict)  # the source's, by name

    @property
    def possible(self) -> list[Change]:
        return [change for change in self.changes if change.sql]

    @property
    def impossible(self) -> list[str]:
        """The names of what differs, and no statement changes."""
        return [change.problem for change in self.changes if change.kind is Kind.UNALTERABLE]

    @property
    def extra(self) -> list[str]:
        """The names of what only the target has, and keeps."""
        return [change.problem for change in self.changes if change.kind is Kind.ONLY_ON_TARGET]

    @property
    def differs(self) -> bool:
        return bool(self.possible or self.impossible)


def find(
    source: Side,
    target: Side,
    entries: Sequence[TocEntry],
    currency: str,
    former_checks: Callable[[TocEntry], Sequence[str]],
    widths: Widths,
) -> Iterator[tuple[str, Alteration]]:
    """Yield the key of each of the source's entries, with the alteration of the target's object of that name."""
    for at in range(0, len(entries), _AT_A_TIME):
        some = entries[at : at + _AT_A_TIME]
        wanted, present = (_read(side, some, currency) for side in (source, target))
        for entry in (entry for entry in some if entry.label in wanted and entry.label in present):
            new, on_target = wanted[entry.label], present[entry.label]
            changes: list[Change] = []
            if isinstance(new, NumberSequence):
                new = widths.of_sequence(new)
            if isinstance(new, Table) and isinstance(on_target, Table):
                changes += widths.lacking(new.oid, on_target)
                new, on_target = widths.of_table(new), widths.once_widened(new.oid, on_target)
                with catalog.quoting(target.session, currency):
                    on_target = _Rewording(target.session, entry.label).of_table(new, on_target)
            constraints = () if isinstance(new, NumberSequence) else new.constraints
            checks = {check.name: (_PG_CONSTRAINT, check.oid) for check in constraints}
            changes += settings.differences(new, on_target, former_checks(entry))
            yield entry.key, Alteration(changes, checks)


def _read(side: Side, entries: Sequence[TocEntry], currency: str) -> dict[str, _Object]:
    """Describe objects as they are without pgsub, less the checks and defaults that have entries of their own."""
    session, archive = side.session, side.archive
    relations = [entry.label for entry in entries if entry.kind not in ("TYPE", "DOMAIN")]
    types = [entry.label for entry in entries if entry.kind in ("TYPE", "DOMAIN")]
    former_identities = identities.altered(session)
    with catalog.quoting(session, currency):
        found = read_with_settings(session, relations, types)
    for label, each in found.items():
        if isinstance(each, Table):
            columns = [
                replace(column, default=_SEPARATE) if (_PG_ATTRDEF, column.default_oid) in archive.addresses else column
                for column in each.columns
            ]
            identity = former_identities.get(each.oid, each.identity)[0].lower()
            each = replace(each, columns=columns, identity=identity)
        if not isinstance(each, NumberSequence):
            own = [check for check in each.constraints if (_PG_CONSTRAINT, check.oid) not in archive.addresses]
            found[label] = replace(each, constraints=own)
    return {label: _as_original(each, side.originals) for label, each in found.items()} if side.originals else found


def _as_original(copy: _Object, originals: Mapping[Address, Address]) -> _Object:
    """Give an object of a scratch database, and its constraints, the OIDs that they have on the source."""

    def original(catalog: int, oid: int) -> int:
        return originals.get((catalog, oid), NO_ADDRESS)[1]

    copy = replace(copy, oid=original(_PG_TYPE if isinstance(copy, Type) else _PG_CLASS, copy.oid))
    if isinstance(copy, NumberSequence):
        return copy
    return replace(copy, constraints=[replace(c, oid=original(_PG_CONSTRAINT, c.oid)) for c in copy.constraints])


class _Rewording:
    """Gives the target's expressions the source's text, where the two differ only in how they are printed."""

    def __init__(self, target: Session, table: str) -> None:
        self._target = target
        self._table = table

    def of_table(self, new: Table, on_target: Table) -> Table:
        columns = new.by_name
        checks = {check.name: check for check in new.constraints}
        return replace(
            on_target,
            columns=[self._of_column(columns.get(each.name, each), each) for each in on_target.columns],
            constraints=[self._of_check(checks.get(each.name, each), each) for each in on_target.constraints],
        )

    def _of_column(self, new: Column, present: Column) -> Column:
        is_equal = new.default == _SEPARATE or self._is_reworded(new.default, present.default)
        return replace(present, default=new.default) if is_equal else present

    def _of_check(self, new: Constraint, present: Constraint) -> Constraint:
        is_equal = self._is_reworded(new.expression, present.expression)
        return replace(present, expression=new.expression) if is_equal else present

    def _is_reworded(self, new: str | None, present: str | None) -> bool:
        if new and present and new != present:
            with suppress(Blocked):
                again = self._printed(new)
                return again == f"({present} IS NULL)" or again == self._printed(present)
        return False

    def _printed(self, expression: str) -> str:
        """A NOT VALID check on an empty table is parsed and never evaluated."""
        with self._target.atomic(keep=False):
            self._target.run(
                f"""CREATE TABLE pg_temp.pgsub_probe (LIKE {self._table});
                    ALTER TABLE pg_temp.pgsub_probe ADD CHECK (({expression}) IS NULL) NOT VALID"""
            )
            query = """SELECT pg_get_expr(conbin, conrelid) FROM pg_constraint
                       WHERE conrelid = 'pg_temp.pgsub_probe'::regclass AND contype = 'c'"""
            return str(self._target.value(query))
