"""Decides which columns and sequences have another integer type on the target, under --widen-keys.

Nothing is stored. The keys come from the source's catalog as it is now, and what is bigint on the target stays so,
though it may have ceased to be a key. A reverse subscription keeps whatever is narrow in the old database as it is.
"""

from collections import defaultdict
from collections.abc import Mapping

from pgsub.model.objects import SourceTable
from pgsub.model.reading import USER_SCHEMA
from pgsub.model.widths import BIGINT, NARROW, Widths
from pgsub.pg.sessions import Session
from pgsub.source.keys import Keys, Place
from pgsub.state.store import Subscription

_COLUMNS = f"""
    SELECT nspname, relname, attname, atttypid::regtype::text AS type
    FROM pg_attribute JOIN pg_class c ON c.oid = attrelid JOIN pg_namespace n ON n.oid = relnamespace
    WHERE relkind IN ('r', 'p', 'f') AND attnum > 0 AND atttypid = ANY ($1::text[]::regtype[]) AND {USER_SCHEMA}"""
_SEQUENCES = """
    SELECT c.oid, nspname, relname, seqtypid::regtype::text AS type
    FROM pg_sequence JOIN pg_class c ON c.oid = seqrelid JOIN pg_namespace n ON n.oid = relnamespace
    WHERE seqtypid = ANY ($1::text[]::regtype[])"""


def widths(source: Session, target: Session, subscription: Subscription, catalog: Mapping[int, SourceTable]) -> Widths:
    if not subscription.definition.widen_keys:
        return Widths()
    keys = Keys(source, catalog)
    here, there = ([BIGINT], list(NARROW)) if subscription.reverses else (list(NARROW), [BIGINT])
    present = {(row.nspname, row.relname, row.attname): row.type for row in target.rows(_COLUMNS, there)}
    columns: dict[Place, str] = {}
    for place, column in keys.columns.items():
        name = present.get((*subscription.target_of(catalog[place[0]]), column.name))
        if name and column.type in here and place not in columns:
            columns |= dict.fromkeys(keys.with_relatives([place]), name)
    sequences = of_sequences(source, target, subscription, here, there)
    if not subscription.reverses:
        columns |= dict.fromkeys(keys.narrow - keys.unalterable.keys(), BIGINT)
        for key in (key for key in keys.all if key.type != BIGINT):
            if not key.is_identity or key.drawing[0] in columns:  # An identity's sequence has its column's type.
                sequences[key.oid] = BIGINT
    by_table: defaultdict[int, dict[str, str]] = defaultdict(dict)
    for (relid, column_name), type_name in sorted(columns.items()):
        by_table[relid][column_name] = type_name
    inherited = (place for place in columns if keys.columns[place].inherited and not catalog[place[0]].ancestors)
    return Widths(dict(by_table), sequences, frozenset(inherited))


def of_sequences(
    source: Session, target: Session, subscription: Subscription, here: list[str], there: list[str]
) -> dict[int, str]:
    """The source's sequences of the types `here` that have one of the types `there` on the target, with that type."""
    present = {(row.nspname, row.relname): row.type for row in target.rows(_SEQUENCES, there)}
    mapped = subscription.definition.mapping.of
    names = {row.oid: mapped(row.nspname, row.relname) for row in source.rows(_SEQUENCES, here)}
    return {oid: present[name] for oid, name in names.items() if name in present}
