"""Shapes: what an object is like at some point, as shapes.sql gives it. They travel and are stored as JSON.

A `name` is bare, and a `label` is quoted for SQL.
"""

import json
from importlib.resources import files
from typing import Literal, NotRequired, TypedDict
from weakref import WeakSet

from pgsub import dialect
from pgsub.db import Session
from pgsub.source.catalog import USER_SCHEMA


class ColumnShape(TypedDict):
    id: int  # its attnum, which outlasts a rename
    name: str
    label: str
    inherited: bool
    type: str
    type_oid: int
    typmod: int
    needs: int  # its type, or that of its elements
    collate: str  # a clause, or empty
    default: str | None  # or the expression of a generated column
    generated: str  # attgenerated
    identity: str  # attidentity
    not_null: bool
    expression: NotRequired[int | None]  # the OID of that, which SET EXPRESSION replaces
    missing: str | None  # as a literal: its value in the rows that are older than it


class Part(TypedDict, total=False):
    """An index, a constraint, or a composite type's attribute."""

    id: int
    name: str
    label: str
    inherited: bool
    definition: str

    unique: bool  # of an index

    type: str  # of a constraint, as contype. Of an attribute, its type by OID.
    index: int  # of a constraint
    needs: int  # an attribute's type, or that of its elements


class Shape(TypedDict, total=False):
    """This is a wire format: an administrator's older trigger function may send it, so a new key is optional.

    `drop`, `rewrite`, `index` (renamed) and `relation` (a message) are events. `kept` was dropped, and has stayed.
    Only that older function describes a `view` or a `sequence`.
    """

    what: Literal["schema", "type", "table", "drop", "rewrite", "index", "relation", "kept", "view", "sequence"]
    oid: int
    kind: str  # as SQL calls it
    schema: str
    name: str
    label: str

    owner: str  # of a schema, quoted
    body: str  # of a type: the rest of its CREATE
    needs: list[int]  # the types that a type is made of
    labels: list[tuple[int, str]] | None  # an enum's, with their OIDs
    attributes: list[Part]
    not_null: bool  # of a domain
    table: int | None  # that has a renamed index
    reason: str  # for a rewrite that no trigger has seen
    sent: list[tuple[str, int, int]]  # the name, type and typmod of each column of a Relation message

    identity: str  # a table's replica identity
    partitioned: bool
    bound: str | None
    parents: list[int]
    columns: list[ColumnShape]
    dropped: list[int]  # the attnums of dropped columns
    constraints: list[Part]
    indexes: list[Part]

    # pgsub's own notes, in a stored shape.
    kept: list[str]  # the dropped columns that the target still has
    since: int  # the position as of which a table was added in this shape


def query(oids: str, every: str, leaves: str) -> str:
    """`leaves` limits the partitions that are asked for the value of a new column in older rows."""
    lines = (files(__package__) / "shapes.sql").read_text().splitlines()
    return "\n".join(lines[2:]).format(oids=oids, every=every, leaves=leaves, user_schema=USER_SCHEMA)


_ALL = query("'{}'::oid[]", "true", "ALL")
_SOME = query("$1::oid[]", "false", "ALL")
_PREPARE_ONE = f"PREPARE pgsub_shape (oid) AS {query('ARRAY[$1]', 'false', 'ALL')}"
_have_prepared: WeakSet[Session] = WeakSet()


def read_shape(session: Session, oid: int) -> Shape | None:
    """Planning the query takes far longer than running it for one object, so a connection keeps its plan."""
    if session not in _have_prepared:
        session.run(dialect.for_version(_PREPARE_ONE, session.major))
        _have_prepared.add(session)
    shapes = map(json.loads, session.column(f"EXECUTE pgsub_shape ({oid:d})"))
    return next((shape for shape in shapes if shape["oid"] == oid), None)


def read_shapes(session: Session, oids: list[int] | None = None) -> dict[int, Shape]:
    texts = session.column(_ALL) if oids is None else session.column(_SOME, oids)
    return {shape["oid"]: shape for shape in map(json.loads, texts)}
