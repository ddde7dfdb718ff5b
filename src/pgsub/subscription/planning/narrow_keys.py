"""Finds what would stay narrow in spite of --widen-keys, and what may fail on a wide key."""

import re
from collections.abc import Iterator, Sequence

from pgsub.core.codes import Code
from pgsub.core.findings import Finding, blocker, some, warning
from pgsub.model.reading import USER_SCHEMA, read_tables
from pgsub.model.widths import BIGINT, LARGEST, NARROW
from pgsub.pg.sessions import Session
from pgsub.source.keys import Keys, Place
from pgsub.state.store import Rel, Subscription
from pgsub.subscription.planning import widening
from pgsub.target.catalog import describe

_NARROW_FUNCTIONS = f"""
    SELECT p.oid, p.oid::regprocedure::text AS label, proname AS name, prosrc AS body, ARRAY(
        SELECT refobjid FROM pg_depend WHERE (classid, objid) = (p.tableoid, p.oid)) AS needs
    FROM pg_proc p JOIN pg_namespace n ON n.oid = pronamespace AND {USER_SCHEMA}
    WHERE (coalesce(proallargtypes, proargtypes::oid[]) || prorettype)
          && '{{int2, int4, int2[], int4[]}}'::regtype[]::oid[]
      AND NOT EXISTS (SELECT FROM pg_depend WHERE (classid, objid, deptype) = (p.tableoid, p.oid, 'e')) ORDER BY 2"""
# In the default's tree, 480 and 714 are the casts from bigint to integer and smallint. The format 2 is an implicit one.
_NARROW_DEFAULTS = """
    SELECT adrelid, attname FROM pg_attrdef d JOIN pg_attribute ON (attrelid, attnum) = (adrelid, adnum)
    WHERE adbin::text ~ ':funcid (480|714) [^{]*:funcformat [01] ' OR EXISTS (
        SELECT FROM pg_depend WHERE (classid, objid, refclassid) = (d.tableoid, d.oid, 'pg_proc'::regclass)
          AND refobjid = ANY ($1::oid[]))"""


def moving_tables(rels: Sequence[Rel]) -> set[int]:
    return {relid for rel in rels for relid in (rel.relid, *rel.source.ancestors)}


def obstacles(source: Session, target: Session, subscription: Subscription, rels: Sequence[Rel]) -> Iterator[Finding]:
    if not subscription.definition.widen_keys or subscription.reverses:
        return
    catalog = read_tables(source)
    keys = Keys(source, catalog)
    moving = moving_tables(rels)
    narrow = {place for place in keys.narrow if place[0] in moving}
    yield from dict.fromkeys(_columns(target, keys, rels))
    made_by_user = moving_tables([rel for rel in rels if not rel.created])
    lagging = widening.of_sequences(source, target, subscription, list(NARROW), list(NARROW))
    for key in (key for key in keys.all if any(relid in moving for relid, _ in key.drawing)):
        if key.oid in lagging and not key.is_identity and any(relid in made_by_user for relid, _ in key.drawing):
            message = f"the sequence {key.label} is {lagging[key.oid]} on the target, where pgsub has not created it"
            yield blocker(Code.NARROW_KEY, message, target=f"ALTER SEQUENCE {key.label} AS bigint;")
        if key.type == BIGINT and abs(key.bound) in (LARGEST["integer"], LARGEST["integer"] + 1):
            fix = f"ALTER SEQUENCE {key.label} NO {'MAXVALUE' if key.ascending else 'MINVALUE'};"
            yield blocker(Code.NARROW_KEY, f"the sequence {key.label} is bigint, and ends at {key.bound}", source=fix)
    widened = narrow - keys.unalterable.keys()
    names = {relid: catalog[relid].name for relid, _ in widened}
    names |= {key.oid: key.label.rpartition(".")[2].strip('"') for key in keys.all if key.columns & widened}
    yield from _functions(source, keys, widened, names) if widened else ()


def _columns(target: Session, keys: Keys, rels: Sequence[Rel]) -> Iterator[Finding]:
    """pgsub alters no table that the user has made, and cannot widen every column of its own."""
    tables = describe(target, (rel.target for rel in rels), replica=True)
    for rel in rels:
        table = tables.get(rel.target)
        for column in (each for each in rel.source.columns if (rel.relid, each.name) in keys.narrow):
            place = rel.relid, column.name
            present = table.columns.get(column.name) if table else None
            if present and present.base_type not in NARROW:
                continue
            if reason := keys.unalterable.get(place):
                message = f"{some(keys.labels(keys.with_relatives([place])))} cannot be widened, since {reason}"
                yield blocker(Code.NARROW_KEY, message, "Create the table on the target yourself, with bigint.")
            elif table and present and not rel.created:
                holder = table.holder(column.name)
                message = f"{holder}.{column.label} is {present.type} on the target, where pgsub has not created it"
                yield blocker(
                    Code.NARROW_KEY, message, target=f"ALTER TABLE {holder} ALTER {column.label} TYPE bigint;"
                )


def _functions(source: Session, keys: Keys, widened: set[Place], names: dict[int, str]) -> Iterator[Finding]:
    """The server does not know what a function's body uses. So look there for the keys' tables and sequences."""
    functions = source.rows(_NARROW_FUNCTIONS)
    words = {name.lower() for name in names.values()}
    odd_names = [name for name in words if not name.isidentifier()]
    others = []
    hint = "Give it bigint on the source, which takes narrow values too."
    for function in functions:
        body = function.body.lower()
        names_one = not words.isdisjoint(re.findall(r"\w+", body)) or any(name in body for name in odd_names)
        if names_one or not names.keys().isdisjoint(function.needs):
            message = f"the function {function.label} takes or returns a narrow integer, and may use a widened key"
            yield blocker(Code.NARROW_KEY, message, hint)
        else:
            others.append(function.label)
    if others:
        message = f"no widened key can be passed without a cast to what these have as a narrow integer: {some(others)}"
        yield warning(Code.KEYS, message)
    defaults = widened.intersection(map(tuple, source.rows(_NARROW_DEFAULTS, [each.oid for each in functions])))
    for label in keys.labels(defaults):
        message = f"the default of {label} passes its value through a narrow integer"
        yield blocker(Code.NARROW_KEY, message, "Change it on the source.")
