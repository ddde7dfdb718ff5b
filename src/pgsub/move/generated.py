"""Whether a generated value on the target is what the target itself computes from the row.

The same expression may give another value on another version, as to_tsvector does, and no copy changes that. The
expression is the table owner's code. So it runs behind the barrier that target/reads.py explains.
"""

from dataclasses import dataclass

from psycopg import sql

from pgsub.pg.sessions import Session
from pgsub.pg.versions import GENERATED
from pgsub.state.store import Rel
from pgsub.target import reads, settings
from pgsub.target.catalog import TargetTable

_FORMULAS = f"""
    SELECT attname AS name, pg_get_expr(adbin, adrelid) AS formula, format_type(atttypid, atttypmod) AS type
    FROM pg_attribute JOIN pg_attrdef ON (adrelid, adnum) = (attrelid, attnum)
    WHERE attrelid = $1 AND {GENERATED} <> ''"""
_FUNCTION = "pg_temp.pgsub_recomputes"


@dataclass(frozen=True)
class Recomputation:
    table: TargetTable
    formulas: dict[str, str]  # by column
    settings: dict[str, str]  # under which rows are written

    def prepare(self, target: Session) -> None:
        """Create the checking function, inside the transaction that will call it."""
        stored = ", ".join(sql.Identifier(name).as_string() for name in self.formulas)
        computed = ", ".join(self.formulas.values())
        body = f"""SELECT ROW({stored})::pg_catalog.text COLLATE pg_catalog."C"
                   OPERATOR(pg_catalog.=) ROW({computed})::pg_catalog.text FROM (SELECT ($1).*) t"""
        kept = " ".join(f"SET {name} FROM CURRENT" for name in self.settings)
        definition = f"RETURNS pg_catalog.bool LANGUAGE sql {kept} AS {sql.Literal(body).as_string()}"
        pinned = settings.current(target)
        target.set_local(**self.settings)
        reads.create_definer(target, f"{_FUNCTION}(pg_catalog.anyelement)", definition, self.table.owner.label)
        target.set_local(**pinned)

    def holds(self, alias: str) -> sql.Composable:
        """SQL that is true for a row whose generated values are right."""
        return sql.SQL("{}({}.*)").format(sql.SQL(_FUNCTION), sql.Identifier(alias))


def find(source: Session, rel: Rel, target: Session, table: TargetTable) -> Recomputation | None:
    """Build the check for the generated columns that have the same expression and type on both sides, if any."""
    alike = set(source.rows(_FORMULAS, rel.relid)) & set(target.rows(_FORMULAS, table.oid))
    formulas = {row.name: f"CAST({row.formula} AS {row.type})" for row in sorted(alike)}
    if not formulas:
        return None
    known = settings.of(target)
    return Recomputation(table, formulas, known.source if rel.created else known.target)
