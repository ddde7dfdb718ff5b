"""pgsub.skipped: the changes of each transaction that `pgsub skip` has dropped.

They are inserted in the transaction that moves the position past them, so nothing is dropped without a record.
"""

from collections.abc import Sequence
from typing import NamedTuple

from pgsub.core.lsn import Lsn
from pgsub.pg.sessions import State


class SkippedChange(NamedTuple):
    table_name: str
    operation: str
    old_row: str | None = None  # as JSON
    new_row: str | None = None


def insert(state: State, final_lsn: Lsn, changes: Sequence[SkippedChange]) -> None:
    query = """INSERT INTO pgsub.skipped (subscription, final_lsn, table_name, operation, old_row, new_row)
               SELECT $1, $2, pg_catalog.unnest($3::text[]), pg_catalog.unnest($4::text[]),
                      pg_catalog.unnest($5::json[]), pg_catalog.unnest($6::json[])"""
    columns = [list(column) for column in zip(*changes, strict=True)]
    state.run(query, final_lsn, *columns)
