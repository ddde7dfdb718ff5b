"""Stores the definitions of the source's tables and types, as far as the target has followed them."""

import json
from collections.abc import Iterable, Iterator

from pgsub.codes import Code
from pgsub.db import Session
from pgsub.findings import Finding, blocker
from pgsub.source.shapes import Shape


def read(target: Session, name: str) -> dict[int, Shape]:
    found = target.column("SELECT shape::text FROM pgsub.shape WHERE subscription = $1", name)
    return {shape["oid"]: shape for shape in map(json.loads, found)}


def store(target: Session, name: str, shapes: Iterable[Shape]) -> None:
    by_oid = {shape["oid"]: shape for shape in shapes}
    target.run(
        """INSERT INTO pgsub.shape SELECT $1, * FROM ROWS FROM (unnest($2::oid[]), json_array_elements($3::json))
           ON CONFLICT (subscription, oid) DO UPDATE SET shape = excluded.shape""",
        *(name, list(by_oid), json.dumps(list(by_oid.values()))),
    )


def delete(target: Session, name: str, oid: int) -> None:
    target.run("DELETE FROM pgsub.shape WHERE subscription = $1 AND oid = $2", name, oid)


def delete_unfollowed(target: Session, name: str) -> None:
    """Delete the shapes of views and sequences, which only a state from format 1 has."""
    target.run("DELETE FROM pgsub.shape WHERE subscription = $1 AND shape ->> 'what' IN ('view', 'sequence')", name)


def same(stored: Shape, found: Shape) -> bool:
    """Whether two shapes are equal, apart from pgsub's own notes in them."""
    notes: Shape = {"kept": [], "since": 0}
    return json.dumps(stored | notes, sort_keys=True) == json.dumps(found | notes, sort_keys=True)


def kept(target: Session, name: str) -> Iterator[Finding]:
    """Report the tables and columns that the source has dropped, and that the target keeps as the user's own."""
    for shape in read(target, name).values():
        label = shape["label"]
        if shape["what"] == "kept" and target.value("SELECT to_regclass($1::text)::oid", label):
            yield blocker(
                Code.DRIFT,
                f"{label} has been dropped on the source, and kept on the target",
                target=f"DROP {shape['kind']} {label};",
            )
        query = """SELECT quote_ident(attname) FROM pg_attribute
                   WHERE attrelid = to_regclass($1::text) AND attname = ANY ($2)"""
        for column in target.column(query, label, shape["kept"]) if shape.get("kept") else ():
            message = f"column {column} of {label} has been dropped on the source, and kept on the target"
            yield blocker(Code.DRIFT, message, target=f"ALTER TABLE {label} DROP COLUMN {column};")
