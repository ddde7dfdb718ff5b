"""The changes that no row depends on. They are found by name, between the source's object and the target's.

pg_dump's archive can only create an object, so these are what alters a table, a type or a sequence. The `problem` of
each change is the name of what differs, such as `storage of column note`.
"""

from collections.abc import Collection, Iterator
from dataclasses import replace

from pgsub.model import statements, type_changes
from pgsub.model.objects import NO_SETTINGS, Column, Constraint, NumberSequence, Settings, Table, Type
from pgsub.model.statements import Change, Kind, literal, quoted

_IDENTITIES = {"f": "FULL", "n": "NOTHING"}  # The entry of an index makes that index the identity.


def differences(
    new: Table | Type | NumberSequence, on_target: Table | Type | NumberSequence, former_checks: Collection[str]
) -> Iterator[Change]:
    """A check that only the target has is the user's, unless it is among the `former_checks` of the source."""
    if new.settings is NO_SETTINGS:
        return
    if isinstance(new, Table) and isinstance(on_target, Table):
        yield from _of_table(new, on_target, former_checks)
    elif isinstance(new, Type) and isinstance(on_target, Type):
        yield from _of_type(new, on_target, former_checks)
    elif isinstance(new, NumberSequence) and isinstance(on_target, NumberSequence):
        yield from _of_sequence(new, on_target)
    else:
        yield Change(Kind.UNALTERABLE, "", "kind")


def _of_settings(alter: str, new: Settings, present: Settings, *, quotes_values: bool = True) -> Iterator[Change]:
    """An attribute that either server's version lacks is not compared."""
    for name, value in new.fixed.items():
        if present.fixed.get(name, value) != value:
            yield Change(Kind.UNALTERABLE, "", name)
    for name, clause in new.clauses.items():
        if present.clauses.get(name, clause) != clause:
            yield Change(Kind.SET, f"{alter} {clause}", name)
    for name in sorted(present.options.keys() - new.options.keys()):
        yield Change(Kind.SET, f"{alter} RESET ({name})", f"option {name}")
    for name, value in new.options.items():
        if present.options.get(name) != value:
            written = literal(value) if quotes_values else value
            yield Change(Kind.SET, f"{alter} SET ({name} = {written})", f"option {name}")


def _of_table(new: Table, on_target: Table, former_checks: Collection[str]) -> Iterator[Change]:
    alter = f"ALTER TABLE {new.label}"
    checks = list(_of_checks(alter, new, on_target, former_checks))
    yield from (change for change in checks if change.kind is not Kind.ADD_CHECK)
    for parent in (label for label in on_target.parent_labels if label not in new.parent_labels):
        yield Change(Kind.SET, f"{alter} NO INHERIT {parent}", f"parent {parent}")
    wanted, present = new.by_name, on_target.by_name
    yield from (Change(Kind.ONLY_ON_TARGET, "", f"column {name}") for name in present if name not in wanted)
    for column in new.columns:
        if column.name in present and _holds_the_same(column, present[column.name]):
            for change in _of_column(new.label, column, present[column.name]):
                yield replace(change, problem=f"{change.problem} of column {column.name}")
        else:
            yield Change(Kind.UNALTERABLE, "", f"column {column.name}")
    yield from (change for change in checks if change.kind is Kind.ADD_CHECK)
    for parent in (label for label in new.parent_labels if label not in on_target.parent_labels):
        yield Change(Kind.SET, f"{alter} INHERIT {parent}", f"parent {parent}")
    yield from _of_settings(alter, new.settings, on_target.settings)
    if (identity := _IDENTITIES.get(new.identity, "DEFAULT")) != _IDENTITIES.get(on_target.identity, "DEFAULT"):
        yield from [Change(Kind.SET, f"{alter} REPLICA IDENTITY {identity}", "replica identity")] * (new.kind != "f")
    if _has_other_order(list(wanted), list(present)):
        yield Change(Kind.ONLY_ON_TARGET, "", "another order of columns")


def _holds_the_same(new: Column, present: Column) -> bool:
    has_same_expression = not new.generated or new.default == present.default
    return (new.type, new.generated) == (present.type, present.generated) and has_same_expression


def _has_other_order(wanted: list[str], present: list[str]) -> bool:
    shared = set(wanted).intersection(present)
    return [name for name in wanted if name in shared] != [name for name in present if name in shared]


def _of_column(table: str, new: Column, present: Column) -> Iterator[Change]:
    alone = f"ALTER TABLE ONLY {table} ALTER COLUMN {new.label}"
    if new.collate != present.collate:
        yield Change(Kind.SET, statements.retype(table, new, with_cast=False), "collation")
    if new.default != present.default and not new.generated:
        action = f"SET DEFAULT {new.default}" if new.default else "DROP DEFAULT"
        yield Change(Kind.SET, f"{alone} {action}", "default")
    clauses = dict(new.settings.clauses)
    if (not_null := clauses.pop("NOT NULL", None)) not in (None, present.settings.clauses.get("NOT NULL")):
        kind = Kind.SET_NOT_NULL if new.not_null else Kind.LOOSEN
        yield Change(kind, f"ALTER TABLE {table} ALTER COLUMN {new.label} {not_null}", "NOT NULL")
    yield from _of_settings(alone, replace(new.settings, clauses=clauses), present.settings)
    # The server adds a number to the name of a NOT NULL if the usual name is taken at that moment.
    names = present.not_null_name.strip('"'), present.not_null_name.strip('"').rstrip("0123456789")
    if new.not_null_name and present.not_null_name and new.not_null_name.strip('"') not in names:
        rename = f"ALTER TABLE {table} RENAME CONSTRAINT {present.not_null_name} TO {new.not_null_name}"
        yield Change(Kind.SET, rename, "name of NOT NULL")


def _of_checks(alter: str, new: Table | Type, on_target: Table | Type, former: Collection[str]) -> Iterator[Change]:
    wanted, present = (
        {check.name: check for check in each.constraints if check.kind == "c" and check.is_local}
        for each in (new, on_target)
    )

    def meaning(check: Constraint | None) -> object:
        return check and (check.expression or check.definition, check.is_valid, check.no_inherit)

    for name, check in present.items():
        if name not in wanted and name not in former:
            yield Change(Kind.ONLY_ON_TARGET, "", f"check {name}")
        elif meaning(check) != meaning(wanted.get(name)):
            yield Change(Kind.DROP_CHECK, f"{alter} DROP CONSTRAINT IF EXISTS {check.label}", f"check {name}", name)
    for name, check in wanted.items():
        if meaning(check) != meaning(present.get(name)):
            validity = "" if check.is_valid or check.definition.endswith(" NOT ENFORCED") else " NOT VALID"
            add = f"{alter} ADD CONSTRAINT {check.label} {check.definition}{validity}"
            yield Change(Kind.ADD_CHECK, add, f"check {name}", name)


def _of_type(new: Type, on_target: Type, former_checks: Collection[str]) -> Iterator[Change]:
    alter = f"ALTER {new.keyword} {new.label}"
    noun = "label" if new.kind == "enum" else "attribute"
    present = {member.name: member for member in on_target.members}
    yield from (Change(Kind.UNALTERABLE, "", f"{noun} {name}") for name in present if name not in new.names)
    if new.kind == on_target.kind == "enum":
        yield from type_changes.add_labels(new, new, on_target)
        if _has_other_order(new.names, on_target.names):  # by which its values sort
            yield Change(Kind.UNALTERABLE, "", "order of labels")
    for member in new.members if new.kind == "composite" else ():
        if member.name not in present:
            add = f"{alter} ADD ATTRIBUTE {quoted(member.name)} {member.definition} CASCADE"
            yield Change(Kind.ADD_COLUMN, add, f"attribute {member.name}")
        elif member.definition != present[member.name].definition:
            yield Change(Kind.UNALTERABLE, "", f"attribute {member.name}")
    yield from _of_settings(alter, new.settings, on_target.settings, quotes_values=False)
    if new.not_null != on_target.not_null:
        kind, verb = (Kind.SET, "SET") if new.not_null else (Kind.LOOSEN, "DROP")
        yield Change(kind, f"{alter} {verb} NOT NULL", "NOT NULL")
    yield from _of_checks(alter, new, on_target, former_checks)


def _of_sequence(new: NumberSequence, on_target: NumberSequence) -> Iterator[Change]:
    alter = f"ALTER SEQUENCE {new.label}"
    if new.options != on_target.options:  # It keeps its value, unless that is out of bounds. A cutover sets it later.
        statement = f"{alter} {new.options}"
        block = f"BEGIN {statement}; EXCEPTION WHEN invalid_parameter_value THEN {statement} RESTART; END"
        yield Change(Kind.SET, f"DO {literal(block)}", "options")
    if new.identity_clause != on_target.identity_clause:
        kind = Kind.SET if new.identity_clause and on_target.identity_clause else Kind.UNALTERABLE
        yield Change(kind, f"ALTER TABLE {new.identity_clause}" if kind is Kind.SET else "", "identity")
    yield from _of_settings(alter, new.settings, on_target.settings)
