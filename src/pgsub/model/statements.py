"""A change of an object on the target, and the statements that more than one kind of change is written with."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from enum import Enum, auto

from psycopg import sql

from pgsub.model.objects import BasicColumn, Column, Definition, Schema, Table, Type


class Kind(Enum):
    # Rows depend on these, so they belong at their place in the stream.
    RENAME = auto()
    ADD_COLUMN = auto()  # or a label or an attribute, as are the next two
    DROP_COLUMN = auto()
    ALTER_COLUMN = auto()
    SET_EXPRESSION = auto()
    LOOSEN = auto()  # The target takes rows afterwards that it would have refused.
    ADD_KEY = auto()
    LEAVE_PARENT = auto()
    INHERIT = auto()
    ATTACH = auto()  # The follower leaves this to the archive, which first gives the partition its indexes.
    CREATE = auto()
    DROP = auto()

    # No statement makes up for these. Only a new copy or a person can.
    ADDED_OTHERWISE = auto()  # A person has added the column, and the SQL would undo that.
    STILL_INHERITED = auto()  # The parent's change has to come first.

    # These come from comparing settings.
    ADD_LABEL = auto()
    ADD_CHECK = auto()
    DROP_CHECK = auto()
    SET_NOT_NULL = auto()
    SET = auto()
    UNALTERABLE = auto()
    ONLY_ON_TARGET = auto()  # It is taken to be meant, and stays.


class Obstacle(Enum):
    """What must be cleared of its dependents before a statement can run."""

    COLUMN = auto()  # of this table alone
    COLUMN_OF_ALL = auto()  # and of all tables that inherit it
    READERS = auto()  # the views, policies and triggers that use such columns
    CONSTRAINT = auto()
    INDEX = auto()


@dataclass(frozen=True)
class Change:
    kind: Kind
    sql: str  # Empty if there is nothing to run.
    problem: str = ""  # For a person. Among the changes that rows depend on, only drift has one.
    column: str = ""  # The name of the column or the check that it is about.
    needs_copy_if_late: bool = False  # Made anywhere but at its place in the stream, it may leave wrong rows.
    clears: tuple[Obstacle, str] | None = None  # with the name of the column, constraint or index
    needs_type: int = 0  # by its OID on the source
    evaluates: bool = False  # It may run the code of the table's owner.
    optional: bool = False  # No row depends on it, and the archive makes up for its failure.
    otherwise: str = ""  # What to run if it fails.


def quoted(*names: str) -> str:
    return sql.Identifier(*names).as_string()


def literal(text: str) -> str:
    return sql.Literal(text).as_string().strip()


def script(changes: Iterable[Change]) -> str:
    """The changes as a person runs them. A default that draws from a sequence waits for the cutover to bring that."""
    shown = (change for change in changes if change.sql and not (change.optional and "nextval(" in change.sql))
    return " ".join(f"{change.sql};" for change in shown)


def add_column(table: str, column: Column, *, complete: bool = False) -> Iterator[Change]:
    """Add a column so that the older rows get the value that they have on the source, and then set its default.

    `complete` adds its identity and NOT NULL too, which the archive otherwise brings once the rows are right.
    """
    value = f"DEFAULT {column.missing or 'NULL'}"  # which overrides a domain's
    if complete and column.identity:
        value = f"GENERATED {'ALWAYS' if column.identity == 'a' else 'BY DEFAULT'} AS IDENTITY"
    elif complete and column.not_null and column.missing:
        value += " NOT NULL"
    if column.generated:
        value = f"GENERATED ALWAYS AS ({column.default}) {'STORED' if column.generated == 's' else 'VIRTUAL'}"
    yield Change(
        Kind.ADD_COLUMN,
        f"ALTER TABLE {table} ADD COLUMN IF NOT EXISTS {column.label} {column.written_type} {value}",
        f"the target lacks column {column.label} of {table}",
        column=column.name,
        needs_type=column.needed_type,
        evaluates=True,
    )
    if not column.generated and column.default != column.missing:
        yield set_default(table, column)


def set_default(table: str, column: Column) -> Change:
    action = f"SET DEFAULT {column.default}" if column.default else "DROP DEFAULT"
    return Change(
        Kind.SET, f"ALTER TABLE {table} ALTER COLUMN {column.label} {action}", column=column.name, optional=True
    )


def retype(table: str, column: Column, *, with_cast: bool) -> str:
    using = f" USING {column.label}::{column.type}" if with_cast and not column.generated else ""
    return f"ALTER TABLE {table} ALTER COLUMN {column.label} TYPE {column.written_type}{using}"


def drop_expression(table: str, column: BasicColumn) -> str:
    return f"ALTER TABLE {table} ALTER COLUMN {column.label} DROP EXPRESSION"


def rename_column(table: str, old_label: str, new_label: str) -> str:
    return f"ALTER TABLE {table} RENAME COLUMN {old_label} TO {new_label}"


def rename(old: Definition, new: Definition) -> Iterator[Change]:
    """Give a table, a type or a schema its new name and schema."""
    if isinstance(old, Schema) or isinstance(new, Schema):
        yield Change(Kind.RENAME, f"ALTER SCHEMA {old.label} RENAME TO {new.label}")
        return
    alter = "ALTER TABLE" if isinstance(new, Table) else f"ALTER {new.keyword}"
    name = old.name
    if old.schema != new.schema:
        if name != new.name:  # Either schema may have another object of the other name.
            name = temporary_name(old)
            yield Change(Kind.RENAME, f"{alter} {old.label} RENAME TO {name}")
        yield Change(Kind.RENAME, f"{alter} {quoted(old.schema, name)} SET SCHEMA {quoted(new.schema)}")
    if name != new.name:
        yield Change(Kind.RENAME, f"{alter} {quoted(new.schema, name)} RENAME TO {quoted(new.name)}")


def temporary_name(renamed: Definition) -> str:
    """A name for the moment in which two objects trade theirs."""
    return f"pgsub_renaming_{renamed.oid}"


def ordered_renames(renames: Mapping[str, str]) -> list[tuple[str, str]]:
    """Order renames so that no name is taken when it is needed. Traded names go through temporary ones."""
    if renames.keys().isdisjoint(renames.values()):
        return list(renames.items())
    temporary = {was: f"pgsub_renaming_{number}" for number, was in enumerate(renames)}
    return [*temporary.items(), *((temporary[was], now) for was, now in renames.items())]


def create_type(new: Type) -> Change:
    if new.kind == "enum":
        body = f"ENUM ({', '.join(map(literal, new.names))})"
    elif new.kind == "composite":
        body = f"({', '.join(f'{quoted(each.name)} {each.definition}' for each in new.members)})"
    else:  # A domain's checks come with the archive.
        body = new.body
    return Change(Kind.CREATE, f"CREATE {new.keyword} {new.label} AS {body}")
