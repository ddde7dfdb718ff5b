"""What an object is like at one moment, as describe.sql gives it, and the events that go between those descriptions.

A `name` is bare, and a `label` is qualified and quoted for SQL. An OID or an attnum outlasts a rename, but means
nothing on the other server. Fields marked *text* or *settings* stay empty unless reading.py was asked for them.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Literal, NamedTuple

from psycopg import sql
from psycopg.postgres import types as builtin

from pgsub.model.forms import PORTABLE

FIRST_USER_OID = 16384
_PORTABLE_ARRAYS = frozenset(builtin[oid].array_oid for oid in PORTABLE)
_ANY_ENUM = 3500


@dataclass(frozen=True, slots=True, kw_only=True)
class Settings:
    """The attributes of an object that no row depends on. Each mapping goes by the name that messages use."""

    clauses: Mapping[str, str] = field(default_factory=dict)  # the clause of ALTER that gives the attribute its value
    fixed: Mapping[str, str] = field(default_factory=dict)  # the values of those that no statement can change
    options: Mapping[str, str] = field(default_factory=dict)  # those of SET (...)


NO_SETTINGS = Settings()


@dataclass(frozen=True, slots=True, kw_only=True)
class BasicColumn:
    """What decides whether a column can hold another's values."""

    name: str
    label: str
    type: str
    type_oid: int
    base_oid: int  # The type under any domains.
    typmod: int = -1  # The modifier of that base type.
    is_enum: bool = False
    generated: str = ""  # 's' for stored, and 'v' for virtual.
    not_null: bool = False

    @property
    def stream_form(self) -> int | None:
        """Identifies the binary format in the stream. Columns can share values if this is equal, and not None."""
        if self.is_enum:
            return _ANY_ENUM
        return self.base_oid if self.base_oid in PORTABLE else None

    @property
    def copy_form(self) -> int | None:
        """Identifies the binary format in COPY. Arrays have one here, whereas apply's `unnest` would flatten them."""
        return self.base_oid if self.base_oid in _PORTABLE_ARRAYS else self.stream_form


@dataclass(frozen=True, slots=True, kw_only=True)
class Column(BasicColumn):
    attnum: int
    version: int = 0  # The xmin of its row in pg_attribute, which every ALTER of the column writes.
    is_fresh: bool = field(default=False, compare=False)  # The transaction that describes it has written that row.
    inherited: bool = False
    element_oid: int = 0  # For an array, the type of its elements.
    inner_types: Sequence[int] = ()  # The enums and composite types that its values hold, at any depth.
    collate: str = ""  # Its COLLATE clause, unless it has the collation of its type.
    identity: str = ""  # as attidentity
    missing: str | None = None  # As a literal, its value in the rows that are older than the column.
    default_oid: int = 0  # SET DEFAULT and SET EXPRESSION replace this row of pg_attrdef.
    default: str | None = None  # text. For a generated column, this is its expression.
    not_null_name: str = ""  # settings
    settings: Settings = NO_SETTINGS

    @property
    def declared_type(self) -> tuple[int, int]:
        """Its type and typmod as a Relation message has them. A column of a domain has no typmod of its own."""
        return self.type_oid, self.typmod if self.type_oid == self.base_oid else -1

    @property
    def written_type(self) -> str:
        """Its type and collation as SQL, which means the same on both servers."""
        return f"{self.type} {self.collate}".rstrip()

    @property
    def needed_type(self) -> int:
        return self.element_oid or self.type_oid


@dataclass(frozen=True, slots=True, kw_only=True)
class Index:
    oid: int
    name: str
    label: str  # without its schema
    definition: str  # what follows the table's name in CREATE INDEX
    unique: bool = False
    inherited: bool = False


@dataclass(frozen=True, slots=True, kw_only=True)
class Constraint:
    oid: int
    name: str
    label: str
    definition: str  # without NOT VALID
    kind: str = "c"  # as contype
    index: int = 0
    inherited: bool = False
    # These four are settings.
    is_local: bool = False
    is_valid: bool = True
    no_inherit: bool = False
    expression: str | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Table:
    oid: int
    schema: str
    name: str
    label: str
    kind: str = "r"  # r, p or f, as relkind
    in_extension: bool = False
    parents: Sequence[int] = ()
    identity: str = "d"  # as relreplident
    identity_index: str | None = None
    columns: Sequence[Column] = ()
    dropped: Sequence[int] = ()  # The attnums of its dropped columns.
    bound: str | None = None  # text
    constraints: Sequence[Constraint] = ()  # text
    indexes: Sequence[Index] = ()  # text. The index of a constraint is not among them.
    parent_labels: Sequence[str] = ()  # settings
    settings: Settings = NO_SETTINGS
    # The follower keeps these two notes with a stored description.
    kept_columns: Sequence[str] = field(default=(), compare=False)  # dropped on the source, and still on the target
    since: int = field(default=0, compare=False)  # The position as of which the table was added.

    @property
    def identifier(self) -> sql.Identifier:
        return sql.Identifier(self.schema, self.name)

    @property
    def is_partitioned(self) -> bool:
        return self.kind == "p"

    @property
    def by_attnum(self) -> dict[int, Column]:
        return {column.attnum: column for column in self.columns}

    @property
    def by_name(self) -> dict[str, Column]:
        return {column.name: column for column in self.columns}


@dataclass(frozen=True, slots=True, kw_only=True)
class Member:
    """An enum's label, or a composite type's attribute."""

    id: int  # The label's OID, or the attribute's number.
    name: str
    is_fresh: bool = field(default=False, compare=False)
    definition: str = ""  # An attribute's type and collation, as SQL.
    signature: str = ""  # The same by OIDs, which a rename of that type leaves alone.
    needed_type: int = 0


@dataclass(frozen=True, slots=True, kw_only=True)
class Type:
    oid: int
    schema: str
    name: str
    label: str
    kind: Literal["enum", "composite", "domain", "range", "row", "base"]  # A row type is that of a table or a view.
    in_extension: bool = False
    members: Sequence[Member] = ()
    not_null: bool = False
    needs: Sequence[int] = ()  # text. It is made of these types.
    body: str = ""  # text. For a domain or a range, what follows AS in CREATE.
    constraints: Sequence[Constraint] = ()  # text
    settings: Settings = NO_SETTINGS

    @property
    def keyword(self) -> str:
        return "DOMAIN" if self.kind == "domain" else "TYPE"

    @property
    def names(self) -> list[str]:
        return [member.name for member in self.members]


@dataclass(frozen=True, slots=True, kw_only=True)
class Schema:
    oid: int
    name: str
    label: str
    owner: str = ""


@dataclass(frozen=True, slots=True, kw_only=True)
class NumberSequence:
    """A sequence has nothing but settings, since its value is no part of the schema."""

    oid: int
    label: str
    type: str
    least: int
    most: int
    steps: str  # its other options
    identity_clause: str = ""  # For an identity column's, the statement that says ALWAYS or BY DEFAULT.
    settings: Settings = NO_SETTINGS

    @property
    def options(self) -> str:
        """As ALTER SEQUENCE takes them."""
        return f"AS {self.type} MINVALUE {self.least} MAXVALUE {self.most} {self.steps}"


class Link(NamedTuple):
    """A row of pg_inherits."""

    child: int
    parent: int
    version: int  # Its xmin, or zero if that is not known.


@dataclass(frozen=True, slots=True, kw_only=True, weakref_slot=True)
class SourceTable(Table):
    """A table with all that a subscription must know of it: its keys, its files, and how it is published."""

    unlogged: bool = False
    ancestors: Sequence[int] = ()  # The partitioned tables above it, nearest first.
    key: Sequence[str] = ()  # The columns of the replica identity's index.
    spare_index: str | None = None  # A unique index that can serve as the key where the identity is FULL.
    spare_key: Sequence[str] = ()
    owner: str = ""  # quoted where SQL needs it
    owned: bool = True
    readable: bool = True
    rows_hidden: bool = False
    forces_row_security: bool = False
    types: Sequence[Type] = ()  # The `inner_types` of its columns.

    # The following fields reveal changes that the stream does not carry.
    filenode: int = 0
    toast: int = 0  # The OID of its TOAST table.
    links: Sequence[Link] = ()  # These lead to all that it inherits from. A published root has its leaves' too.
    horizon: int = field(default=0, compare=False)  # All xids before this one had ended when the table was read.

    # source/publication.py fills in the rest.
    published: Sequence[str] = ()
    ignored: Sequence[str] = ()  # Columns that the stream carries, and that are not written.
    row_filter: str | None = None  # The publication's and the tenant's together.
    tenant: Mapping[str, list[str]] = field(default_factory=dict)  # The values that --tenant allows for each column.
    is_shared: bool = False  # It moves with a tenant, and has no column for that.
    was_shared: bool = field(default=False, compare=False)  # It has got that column during the move.
    memberships: Sequence[int] = ()  # The catalog rows that publish it.
    by_parent: bool = False  # It is published only as a partition.
    leaves: Mapping[str, int] = field(default_factory=dict)  # The label and relid of each table that holds its rows.
    leaf_key: Sequence[str] | None = None  # For a published root, the columns that every leaf's old rows carry.
    leaf_files: Sequence[tuple[int, int]] = ()  # For a published root, each leaf's relid and filenode.

    @property
    def relid(self) -> int:
        return self.oid

    @property
    def definition(self) -> Table:
        return Table(**{each.name: getattr(self, each.name) for each in fields(Table)})

    @property
    def tenant_filter(self) -> str | None:
        """A condition that the tenant's rows meet, on either side."""
        conditions = (
            sql.SQL("{} IN ({})").format(sql.Identifier(name), sql.SQL(", ").join(values)).as_string()
            for name, values in self.tenant.items()
        )
        return " AND ".join(conditions) or None

    @property
    def has_publications_filter(self) -> bool:
        return self.row_filter not in (None, f"({self.tenant_filter})")

    @property
    def has_identity(self) -> bool:
        return self.identity == "f" or bool(self.key)

    @property
    def row_key(self) -> list[str]:
        """Unique columns that every change carries, for its old row and its new one. Empty if there are none."""
        if self.is_partitioned:
            key = self.spare_key if self.leaf_key is None or set(self.leaf_key) == set(self.spare_key) else ()
        else:
            key = self.spare_key if self.identity == "f" else self.key
        return list(key) if set(key) <= set(self.published) else []

    @property
    def published_columns(self) -> list[Column]:
        return [column for column in self.columns if column.name in self.published]

    def copies_like(self, other: "SourceTable") -> bool:
        """Whether a copy that has begun under one description can go on under the other."""

        def essentials(table: SourceTable) -> tuple[object, ...]:
            columns = [(each.attnum, each.name, each.declared_type) for each in table.columns]
            files = table.filenode, table.leaves, table.leaf_files
            return (
                table.label,
                columns,
                files,
                table.row_key,
                table.published,
                table.row_filter,
                table.memberships,
            )

        def members(table: SourceTable) -> set[tuple[int, object, str]]:
            return {(each.oid, member.id, member.name) for each in table.types for member in each.members}

        return essentials(self) == essentials(other) and members(self) <= members(other)


@dataclass(frozen=True, slots=True, kw_only=True)
class KeptTable:
    """A table that the source has dropped. The target keeps it, since the user has made it there."""

    oid: int
    label: str


@dataclass(frozen=True, slots=True, kw_only=True)
class Drop:
    oid: int
    kind: str  # table, index, type or schema
    label: str = ""


@dataclass(frozen=True, slots=True, kw_only=True)
class Rewrite:
    """A table's rows have changed, and none has been sent."""

    oid: int
    reason: str = "a schema change has rewritten its rows"


@dataclass(frozen=True, slots=True, kw_only=True)
class IndexRename:
    oid: int
    table: int
    name: str
    label: str


@dataclass(frozen=True, slots=True, kw_only=True)
class SentColumns:
    """The columns that a Relation message gives a table."""

    oid: int
    columns: tuple[tuple[str, int, int], ...]  # The name, type and typmod of each.


Definition = Table | Type | Schema
Known = Definition | KeptTable  # The follower stores these, as of the position that has been applied.
Description = Definition | Drop | Rewrite | IndexRename | SentColumns  # The stream says these about a schema change.


def tables_among(objects: Mapping[int, Known]) -> dict[int, Table]:
    return {oid: each for oid, each in objects.items() if isinstance(each, Table)}
