"""Composes the SQL statement for a single insert, update or delete.

Each statement changes at most one row for its change, even in a table with no key. Its row count tells whether it met a
conflict, and its Verdict says which.
"""

from typing import NamedTuple

from psycopg import sql

from pgsub.apply.binding import Binding, Field, equals, same_row, stored
from pgsub.apply.pipeline import Statement
from pgsub.apply.policy import OnConflict, OnMissing, Policy
from pgsub.core.errors import Blocked
from pgsub.model.forms import TEXT
from pgsub.pg.protocol.pgoutput import UNCHANGED, Kind, Row, RowChange
from pgsub.pg.protocol.rows import old_and_new
from pgsub.pg.sessions import commas, identifiers
from pgsub.state.problems import ConflictKind
from pgsub.target.indexes import Index
from pgsub.write.write_context import WriteContext


class Verdict(NamedTuple):
    """What it means if a statement's row count is not the usual one."""

    usual: int
    kind: ConflictKind
    resolution: str | None  # None stops the stream.


class Template(NamedTuple):
    sql: bytes
    places: list[int]  # Each parameter's index in the old row followed by the new one.
    types: tuple[int, ...]
    formats: list[int]
    verdict: Verdict | None


class Composer:
    """Numbers the parameters of a statement about one change."""

    def __init__(self, binding: Binding) -> None:
        self.binding = binding
        self.fields: dict[int, Field] = {}
        self._numbers: dict[int, int] = {}

    def old(self, field: Field) -> sql.Composable:
        return self._parameter(field.place, field)

    def new(self, field: Field) -> sql.Composable:
        return self._parameter(self.binding.width + field.place, field)

    def _parameter(self, place: int, field: Field) -> sql.Composable:
        self.fields[place] = field
        return sql.SQL(f"${self._numbers.setdefault(place, len(self.fields))}")

    def template(self, query: sql.Composable, verdict: Verdict | None = None) -> Template:
        types = [field.column.base_oid for field in self.fields.values()]
        return self._template(self.binding.encode(query, types), bool(self.binding.context.owner), verdict)

    def own_template(self, query: sql.Composable) -> Template:
        """Make the template of a statement on pgsub's own tables, which only prints the row's values."""
        return self._template(self.binding.encode_own(query), True, None)

    def _template(self, query: bytes, as_text: bool, verdict: Verdict | None) -> Template:
        """`as_text` binds the values as text, since binding one as a user's type could run a domain's checks.

        The types that travel in the binary format have no such checks.
        """
        binary = self.binding.binary
        types = tuple(TEXT if as_text and not binary else field.column.base_oid for field in self.fields.values())
        return Template(query, list(self.fields), types, [int(binary)] * len(types), verdict)

    def finds(self, probes: list[Field]) -> sql.Composable:
        """The condition for the one row that the change is about."""
        binding = self.binding
        if binding.whole_row:
            found = binding.within_scope(same_row({field: self.old(field) for field in binding.key}, probes))
        elif binding.key:
            conditions = [binding.matches(field, self.old(field)) for field in binding.key]
            loose = {field: self.old(field) for field in binding.key if field.column.loose_equality}
            found = binding.within_scope(conditions + (same_row(loose, []) if loose and not binding.unique else []))
        else:
            raise Blocked("the source sent an update or delete that does not identify its row")
        if binding.unique:
            return found
        # A ctid alone can match a row in each partition.
        one = "(t.tableoid, t.ctid) OPERATOR(pg_catalog.=) (SELECT t.tableoid, t.ctid FROM {} t WHERE {} LIMIT 1)"
        return sql.SQL(one).format(binding.table.only, found)

    def update(self, fields: list[Field], condition: sql.Composable, returning: bool = False) -> sql.Composable:
        table = self.binding.table.only
        if not fields:
            return sql.SQL("SELECT FROM {} t WHERE {}").format(table, condition)
        settings = commas(sql.SQL("{} = {}").format(field.identifier, self.new(field)) for field in fields)
        query = "UPDATE {} t SET {} WHERE {}" + (" RETURNING 1" if returning else "")
        return sql.SQL(query).format(table, settings, condition)

    def insert(self, unless: str = "") -> sql.Composable:
        values = commas(map(self.new, self.binding.written))
        return self.binding.insert_into(sql.SQL("SELECT {} {}").format(values, sql.SQL(unless)))


def for_change(binding: Binding, change: RowChange, policy: Policy) -> Template:
    """The template for this change, and for all that have its signature. Raises if they lack a value that it needs."""
    old, new = old_and_new(change)
    probes = [field for field in binding.probes if old[field.place] is not None]
    if change.kind is Kind.INSERT:
        template = _insert(binding, policy)
    elif change.kind is Kind.DELETE:
        template = _delete(binding, probes)
    else:
        unsent = {place for place, value in enumerate(change.new or ()) if value is UNCHANGED}
        # Under any identity but FULL, nothing says whether a column outside the key has changed.
        identity_changes = any(
            old[field.place] != new[field.place] or not (binding.full or field in binding.key)
            for field in binding.identities
        )
        template = _update(binding, policy, probes, unsent, identity_changes, UNCHANGED not in new)
    bind(binding, template, old + new, binding.context)
    return template


def bind(binding: Binding, template: Template, row: Row, context: WriteContext) -> Statement:
    params = [value for place in template.places if (value := row[place]) is not UNCHANGED]
    if len(params) != len(template.places):
        raise Blocked(
            "the source left a large value out of a row that the target does not have",
            "This happens when an update moves a row into a publication's row filter.",
            f"Run on the source: ALTER TABLE {binding.rel.label} REPLICA IDENTITY FULL; "
            f"and then: pgsub resync {binding.rel.argument}",
        )
    return Statement(template.sql, params, template.types, template.formats, context)


def _insert(binding: Binding, policy: Policy) -> Template:
    """The policy settles a duplicate of the row's own key here. One in any other index fails the statement."""
    compose = Composer(binding)
    key = set(binding.key)
    rest = [field for field in binding.written if field not in key]
    overwrite = policy.on_conflict is OnConflict.SOURCE
    sets_identity = overwrite and any(field.column.always_identity for field in rest)
    settles_here = policy.on_conflict is not OnConflict.STOP and binding.unique and not sets_identity
    if not settles_here:
        return compose.template(compose.insert())
    fields = [field for field in binding.written if overwrite and not field.column.always_identity]
    query = sql.SQL("WITH found AS ({}) {}").format(
        compose.update(fields, compose.finds([]), True), compose.insert("WHERE NOT EXISTS (TABLE found)")
    )
    return compose.template(query, Verdict(1, ConflictKind.DUPLICATE_KEY, policy.on_conflict))


def _delete(binding: Binding, probes: list[Field]) -> Template:
    compose = Composer(binding)
    query = sql.SQL("DELETE FROM {} t WHERE {}").format(binding.table.only, compose.finds(probes))
    return compose.template(query, Verdict(1, ConflictKind.DELETE_MISSING, "passed"))


def _update(
    binding: Binding,
    policy: Policy,
    probes: list[Field],
    unsent: set[int],
    identity_changes: bool,
    insertable: bool,
) -> Template:
    compose = Composer(binding)
    sent = [field for field in binding.written if field.place not in unsent]
    fields = [field for field in sent if not field.column.always_identity]
    found = compose.finds(probes)
    inserts = policy.on_missing is OnMissing.INSERT and insertable
    missing = Verdict(1, ConflictKind.UPDATE_MISSING, "skip" if policy.on_missing is OnMissing.SKIP else None)
    if not identity_changes and not inserts:
        return compose.template(compose.update(fields, found), missing)

    if identity_changes:
        # No UPDATE can set a GENERATED ALWAYS identity. A row whose identity changes is deleted and inserted again.
        same = sql.SQL(" AND ").join(equals(f, compose.new(f)) for f in sent if f.column.always_identity)
        kept = [
            Field(-1, column)
            for column in binding.table.columns.values()
            if not column.generated and all(field.column is not column for field in sent)
        ]
        values = commas([*map(compose.new, sent), *map(stored, kept)])
        steps = sql.SQL(
            "WITH updated AS ({}), deleted AS (DELETE FROM {} t WHERE {} AND NOT ({}) RETURNING *), "
            "moved AS ({} RETURNING 1), found AS (SELECT FROM updated UNION ALL SELECT FROM moved)"
        ).format(
            compose.update(fields, sql.SQL("{} AND {}").format(found, same), True),
            *(binding.table.only, found, same),
            binding.insert_into(sql.SQL("SELECT {} FROM deleted t").format(values), [*sent, *kept]),
        )
    else:
        steps = sql.SQL("WITH found AS ({})").format(compose.update(fields, found, True))
    if inserts:
        query = sql.SQL("{} {}").format(steps, compose.insert("WHERE NOT EXISTS (TABLE found)"))
        return compose.template(query, Verdict(0, ConflictKind.UPDATE_MISSING, "insert"))
    return compose.template(steps + sql.SQL(" TABLE found"), missing)


def key_text(compose: Composer) -> sql.Composable:
    """An expression that writes the change's key as PostgreSQL's own messages do. NULL for a table with none."""
    binding = compose.binding
    if binding.whole_row or not binding.key:
        return sql.SQL("NULL")
    return sql.SQL("pg_catalog.left(pg_catalog.format('(%s)=(%s)', {}, pg_catalog.concat_ws(', ', {})), 500)").format(
        ", ".join(field.column.name for field in binding.key), commas(map(compose.old, binding.key))
    )


def delete_colliding(binding: Binding, change: RowChange, index: Index) -> Statement:
    """Deletes the rows that hold, in one unique index, the values which a change is about to write."""
    compose = Composer(binding)
    old, new = old_and_new(change)
    known = [field for field in binding.written if new[field.place] is not UNCHANGED]
    row = sql.SQL("(SELECT {}) new ({})").format(
        commas(map(compose.new, known)), identifiers([field.column.name for field in known])
    )
    # A name that the new row lacks would resolve to the outer row. The WITH keeps it from that.
    wanted = commas(sql.SQL(f"{expression} AS c{n}") for n, expression in enumerate(index.expressions))
    conditions: list[sql.Composable] = []
    for n, (expression, comparison) in enumerate(zip(index.expressions, index.comparisons, strict=True)):
        value = f"(SELECT c{n} FROM wanted)"
        or_null = f" OR (({expression}) IS NULL AND {value} IS NULL)" if index.nulls_collide else ""
        conditions.append(sql.SQL(f"(({expression}) {comparison} {value}{or_null})"))
    conditions.append(sql.SQL(f"({index.predicate})"))
    conditions.append(sql.SQL(binding.rel.source.tenant_filter or "true"))  # Another tenant's row stops the stream.
    if change.kind is Kind.UPDATE:
        conditions.append(sql.SQL("({}) IS NOT TRUE").format(compose.finds([])))
    query = sql.SQL("WITH wanted AS (SELECT {} FROM {}) DELETE FROM {} t WHERE {}").format(
        wanted, row, binding.table.only, sql.SQL(" AND ").join(conditions)
    )
    return bind(binding, compose.template(query), old + new, binding.context)
