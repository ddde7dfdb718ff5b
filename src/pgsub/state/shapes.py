"""Stores the definitions of the source's tables, types and schemas, as far as the target has followed them."""

from collections.abc import Iterable, Iterator

from pgsub.core.codes import Code
from pgsub.core.findings import Finding, blocker
from pgsub.model import wire
from pgsub.model.objects import KeptTable, Known, Table
from pgsub.pg.sessions import State


def read(state: State) -> dict[int, Known]:
    found = state.column("SELECT shape::text FROM pgsub.shape WHERE subscription = $1")
    return {each.oid: each for each in map(wire.load, found)}


def store(state: State, objects: Iterable[Known]) -> None:
    by_oid = {each.oid: wire.dump(each) for each in objects}
    state.run(
        """INSERT INTO pgsub.shape SELECT $1, * FROM ROWS FROM (unnest($2::oid[]), json_array_elements($3::json))
           ON CONFLICT (subscription, oid) DO UPDATE SET shape = excluded.shape""",
        list(by_oid),
        f"[{', '.join(by_oid.values())}]",
    )


def delete(state: State, oid: int) -> None:
    state.run("DELETE FROM pgsub.shape WHERE subscription = $1 AND oid = $2", oid)


def kept(state: State) -> Iterator[Finding]:
    """Report the tables and columns that the source has dropped, and that the target keeps as the user's own."""
    columns = """SELECT quote_ident(attname) FROM pg_attribute
                 WHERE attrelid = to_regclass($1::text) AND attname = ANY ($2)"""
    problem = "has been dropped on the source, and kept on the target"
    for each in read(state).values():
        if isinstance(each, KeptTable) and state.session.value("SELECT to_regclass($1::text)::oid", each.label):
            yield blocker(Code.DRIFT, f"{each.label} {problem}", target=f"DROP TABLE {each.label};")
        elif isinstance(each, Table) and each.kept_columns:
            for column in state.session.column(columns, each.label, list(each.kept_columns)):
                drop = f"ALTER TABLE {each.label} DROP COLUMN {column};"
                yield blocker(Code.DRIFT, f"column {column} of {each.label} {problem}", target=drop)
