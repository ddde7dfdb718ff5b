"""The triggers by which a fence covers only some rows of a table: a tenant's, or those of a row filter.

Other rows are written for ever after, and many tenants may leave. So all fences of a database share these triggers. A
trigger's WHEN clause works out a row's key, which is its tenant's value, or whether it meets a row filter. It gives
that to one small function, which has the keys of all fences, and returns false at once for any other. Otherwise it asks
the fences that have this key, each of which has its own deadline and password: see fence.py.

A place is one way to work out the key in one table. The triggers carry its name, so they keep their meaning when a
table or a column is renamed, and in a partition that inherits them. Each fence lists its places with their keys.

The lists are constants in functions, since a table's rows would be hidden from a transaction with an older snapshot.
A session sees a replaced function once it next locks a table. One that has its lock already is waited for in the pause.
"""

import hashlib
import json
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from importlib.resources import files
from itertools import product

from psycopg import sql
from psycopg.postgres import types as builtin

from pgsub.model.objects import Column, SourceTable
from pgsub.model.reading import read_tables
from pgsub.pg.sessions import Session, commas
from pgsub.pg.versions import with_partitions
from pgsub.source import fence, fence_triggers, own_schemas
from pgsub.source.altering import altering
from pgsub.source.event_triggers import run_ddl
from pgsub.source.fence_triggers import Cover

SCHEMA = "pgsub_fences"
_LOCK = "SELECT pg_catalog.pg_advisory_xact_lock(482771957092)"  # This is held from reading the lists to writing them.
_SEPARATOR = "\x1f"  # between the values of several columns
_ROWS_OF_EVENTS = {"insert": (None, "NEW"), "update": ("OLD", "NEW"), "delete": ("OLD", None)}
_IS_FENCED = """BEGIN
    RETURN pg_catalog.jsonb_exists_any({}, ARRAY[$2, $3]) AND pgsub_fences.is_held($1, ARRAY[$2, $3]);
END"""
_IS_HELD = """DECLARE
    fences CONSTANT jsonb := {};
    fence text;
    holds bool;
BEGIN
    keys := coalesce(keys, ARRAY(SELECT jsonb_object_keys(fences)));
    FOR fence IN SELECT DISTINCT jsonb_array_elements_text(fences -> key) FROM unnest(keys) key LOOP
        BEGIN
            EXECUTE format('SELECT %I.holds($1, $2)', fence) INTO holds USING place, keys;
        EXCEPTION WHEN invalid_schema_name OR undefined_function OR undefined_table THEN
            holds := false;  -- It has been removed during this transaction.
        END;
        IF holds THEN
            RETURN true;
        END IF;
    END LOOP;
    RETURN false;
END"""
_FENCES = """SELECT substring(nspname FROM '^pgsub_fence_([a-z0-9_]+)$') FROM pg_proc
             JOIN pg_namespace n ON n.oid = pronamespace
             WHERE proname = 'places' AND nspname ~ '^pgsub_fence_[a-z0-9_]+$'
               AND pg_get_userbyid(nspowner) = current_user AND proowner = nspowner ORDER BY 1"""
# A partition's copy of its parent's row trigger comes and goes with that one.
_TRIGGERS = f"""
    SELECT tgrelid AS relid, tgname AS name, substring(tgname FROM '[$](.*)_') AS place, tgenabled = 'A' AS is_enabled,
           xmin::text::int8 AS version
    FROM pg_trigger t WHERE tgfoid = (
        SELECT p.oid FROM pg_proc p WHERE proname = 'refuse' AND pronamespace = to_regnamespace('{SCHEMA}'))
      AND (tgrelid = $1::oid OR $1 IS NULL) AND NOT EXISTS (
        SELECT FROM pg_depend WHERE (classid, objid, refclassid) = (t.tableoid, t.oid, t.tableoid))"""
_IDLE_FILTERS = f"""
    SELECT oid::regprocedure::text FROM pg_proc p WHERE pronamespace = to_regnamespace('{SCHEMA}')
    AND proname ~ '^filter_'
    AND NOT EXISTS (SELECT FROM pg_depend WHERE (refclassid, refobjid) = (p.tableoid, p.oid))"""

Places = dict[str, list[str]]  # the keys that a fence has in each


def covers(session: Session, leaves: Mapping[int, SourceTable]) -> list[Cover]:
    """How to fence some rows of tables. `leaves` maps each one's relid to a description whose filter selects them.

    A partitioned table has the row triggers if all below it have the same filter, so that later partitions get them.
    """
    by_filter = defaultdict(set)
    for relid, described in leaves.items():
        by_filter[described.row_filter].add(relid)
    found = []
    for relids in by_filter.values():
        described = leaves[min(relids)]
        tables = [each.table for each in fence_triggers.covers(session, relids)]
        parents = {table.relid for table in tables if table.kind == "p" and session.major >= 11}
        for table in (table for table in tables if table.kind == "r" or table.relid in parents):
            filtered = replace(table, tenant=described.tenant, row_filter=described.row_filter)
            found.append(Cover(filtered, by_row=parents.isdisjoint(table.ancestors)))
    return found


def _columns(table: SourceTable) -> list[Column]:
    """Those that make up the key. For a row filter, one too many does no harm."""
    if not table.has_publications_filter:
        return [column for column in table.columns if column.name in table.tenant]
    words = set(re.findall(r'"(?:[^"]|"")*"|\w+', re.sub("'[^'\"]*'", "", table.row_filter or "")))
    return [each for each in table.columns if words & {each.name, sql.Identifier(each.name).as_string()}]


def _place(table: SourceTable) -> str:
    way = table.row_filter if table.has_publications_filter else [column.attnum for column in _columns(table)]
    return hashlib.sha256(f"{table.relid} {way}".encode()).hexdigest()[:12]


def _keys(table: SourceTable) -> list[str]:
    if table.has_publications_filter:
        return ["true"]
    values = (
        [each.rstrip(" ") if column.base_oid == builtin["bpchar"].oid else each for each in table.tenant[column.name]]
        for column in _columns(table)
    )
    return [_SEPARATOR.join(each) for each in product(*values)]


def _key(table: SourceTable, row: str | None) -> sql.Composable:
    """The expression for the key of OLD or NEW."""
    if not row:
        return sql.NULL
    fields = [sql.SQL("{}.{}").format(sql.SQL(row), sql.Identifier(column.name)) for column in _columns(table)]
    if table.has_publications_filter:
        return sql.SQL(f"{SCHEMA}.filter_{_place(table)}({{}})::pg_catalog.text").format(commas(fields))
    joint = sql.SQL(f" OPERATOR(pg_catalog.||) '{_SEPARATOR}'::pg_catalog.text OPERATOR(pg_catalog.||) ")
    return joint.join(sql.SQL("{}::pg_catalog.text").format(each) for each in fields)


def _filter_function(table: SourceTable) -> sql.Composable:
    """A row filter names bare columns, and a WHEN clause must say OLD or NEW. So they become parameters."""
    parameters = (sql.SQL("{} {}").format(sql.Identifier(each.name), sql.SQL(each.type)) for each in _columns(table))
    function = sql.SQL(f"{SCHEMA}.filter_{_place(table)}({{}})").format(commas(parameters))
    create = "CREATE OR REPLACE FUNCTION {0} RETURNS bool LANGUAGE sql AS {1}; GRANT EXECUTE ON FUNCTION {0} TO PUBLIC"
    return sql.SQL(create).format(function, f"SELECT {table.row_filter}")


# The lists


def owner_if_another(session: Session) -> str | None:
    """The role that has made the shared schema, unless it is this one. Its code runs in everyone's sessions."""
    query = "SELECT nspowner::regrole::text FROM pg_namespace WHERE nspname = $1 AND pg_get_userbyid(nspowner) <> user"
    owner: str | None = session.value(query, SCHEMA)
    return owner


def names(session: Session) -> list[str]:
    """The fences that this role has given rows."""
    return session.column(_FENCES)


def _lists(session: Session) -> dict[str, Places]:
    selects = [f"SELECT '{name}' AS name, {fence.schema(name)}.places()::text AS places" for name in names(session)]
    return {name: json.loads(places) for name, places in session.rows(" UNION ALL ".join(selects))} if selects else {}


def _constant(value: object) -> str:
    return sql.SQL("{}::pg_catalog.jsonb").format(json.dumps(value, ensure_ascii=False)).as_string()


def _places_of(wanted: Sequence[Cover]) -> Places:
    return {_place(each.table): _keys(each.table) for each in wanted}


def enlist(session: Session, name: str, wanted: Sequence[Cover]) -> None:
    """Give an installed fence these rows. One that is up keeps those that it has."""
    if not wanted and name not in names(session):
        return
    with session.atomic():
        session.run(_LOCK)
        lists = _lists(session)
        lists[name] = (lists.get(name, {}) if fence.is_permanent(session, name) else {}) | _places_of(wanted)
        fences = defaultdict(list)
        for other, places in lists.items():
            for key in {key for keys in places.values() for key in keys}:
                fences[key].append(fence.schema(other))
        own = f"CREATE OR REPLACE FUNCTION {fence.schema(name)}.places() RETURNS jsonb IMMUTABLE LANGUAGE sql AS {{}}"
        run_ddl(session, sql.SQL(own).format(f"SELECT {_constant(lists[name])}"))
        script = sql.SQL((files(__package__) / "row_fences.sql").read_text()).format(
            is_held=_IS_HELD.format(_constant(fences)), is_fenced=_IS_FENCED.format(_constant(dict.fromkeys(fences)))
        )
        run_ddl(session, script)
        run_ddl(session, f"{own_schemas.revocation(SCHEMA)} GRANT USAGE ON SCHEMA {SCHEMA} TO PUBLIC")


def overlapping(session: Session, name: str, tables: Collection[SourceTable]) -> list[str]:
    """The other fences that have some of the rows that these tables' filters select."""
    wanted = {_place(table): set(_keys(table)) for table in tables if table.row_filter}
    return [
        other
        for other, places in (_lists(session) if wanted else {}).items()
        if other != name and any(keys.intersection(places.get(place, ())) for place, keys in wanted.items())
    ]


def closed_tables(session: Session) -> set[int]:
    """The tables in which a finished move has fenced rows. Another role's lists are not read, so all of its count."""
    if not (triggers := session.rows(_TRIGGERS, None)) or owner_if_another(session):
        return {each.relid for each in triggers}
    closed = {
        place for name, places in _lists(session).items() if fence.is_permanent(session, name) for place in places
    }
    return {each.relid for each in triggers if each.place in closed}


# The triggers


def _triggers(wanted: Cover) -> dict[str, str]:
    """The event of each trigger, by its name. TRUNCATE of a parent fires its partitions' triggers."""
    events = [*(_ROWS_OF_EVENTS if wanted.by_row else ()), *(["truncate"] if wanted.table.kind == "r" else ())]
    return {f"pgsub_fence_${_place(wanted.table)}_{event}": event for event in events}


def lacking(session: Session, wanted: Sequence[Cover]) -> list[Cover]:
    """Those whose triggers are not all in place and enabled."""
    present = {(each.relid, each.name) for each in (session.rows(_TRIGGERS, None) if wanted else ()) if each.is_enabled}
    return [each for each in wanted if any((each.table.relid, name) not in present for name in _triggers(each))]


def version(session: Session, wanted: Sequence[Cover]) -> str:
    """Return a value that changes when one of these triggers is disabled or dropped, even if it is put back."""
    places = _places_of(wanted)
    versions = [each.version for each in (session.rows(_TRIGGERS, None) if places else ()) if each.place in places]
    return f"{len(versions)}:{sum(versions)}"


def _creation(table: SourceTable, trigger: str, event: str) -> sql.Composable:
    place = _place(table)
    when = sql.SQL("BEFORE TRUNCATE ON {} FOR EACH STATEMENT").format(table.identifier)
    if rows := _ROWS_OF_EVENTS.get(event):
        clause = f"AFTER {event} ON {{}} FOR EACH ROW WHEN ({SCHEMA}.is_fenced('{place}', {{}}, {{}}))"
        when = sql.SQL(clause).format(table.identifier, *(_key(table, row) for row in rows))
    create = f"CREATE TRIGGER {{}} {{}} EXECUTE PROCEDURE {SCHEMA}.refuse('{place}')"
    return sql.SQL(create).format(sql.Identifier(trigger), when)


def _enabling(session: Session, table: SourceTable, triggers: Collection[str]) -> Iterator[sql.Composable]:
    """Before version 15, only a superuser may have a partition's copy of a trigger fire in replica mode too."""
    query = f"""SELECT oid::regclass::text FROM pg_class WHERE oid = ANY ({with_partitions("$1")})
                AND (oid = $1::oid OR $2 OR current_setting('is_superuser')::bool)"""
    actions = commas(sql.SQL("ENABLE ALWAYS TRIGGER {}").format(sql.Identifier(name)) for name in triggers)
    for label in session.column(query, table.relid, session.major >= 15):
        yield sql.SQL("ALTER TABLE ONLY {} {}").format(sql.SQL(label), actions)


def cover(session: Session, wanted: Cover) -> None:
    """Give a table the triggers that it lacks. Raises Transient if its lock is not free soon."""
    table = wanted.table
    triggers = _triggers(wanted)
    with altering(session, [table]) as alteration:
        present = {each.name for each in session.rows(_TRIGGERS, table.relid)}
        if table.has_publications_filter:
            alteration.add(_filter_function(table))
        alteration.lock("SHARE ROW EXCLUSIVE")
        alteration.statements += (_creation(table, *each) for each in triggers.items() if each[0] not in present)
        alteration.statements += _enabling(session, table, triggers)


def _unused(session: Session, relid: int | None) -> list[tuple[int, str]]:
    if not (triggers := session.rows(_TRIGGERS, relid)) or owner_if_another(session):
        return []
    places = list({each.place for each in triggers})
    has = (f"{fence.schema(name)}.places() ? place" for name in names(session))
    used = set(
        session.column(f"SELECT place FROM unnest($1::text[]) place WHERE {' OR '.join(has) or 'false'}", places)
    )
    return [(each.relid, each.name) for each in triggers if each.place not in used]


def with_unused_triggers(session: Session) -> list[SourceTable]:
    relids = {relid for relid, _ in _unused(session, None)}
    return list(read_tables(session, list(relids)).values()) if relids else []


def uncover(session: Session, table: SourceTable) -> None:
    """Drop the table's triggers that no fence needs."""
    with altering(session, [table]) as alteration:
        alteration.lock("ACCESS EXCLUSIVE")
        for _, trigger in _unused(session, table.relid):
            alteration.add(sql.SQL("DROP TRIGGER {} ON {}").format(sql.Identifier(trigger), table.identifier))


def forget(session: Session) -> None:
    """Drop what no trigger needs any more, and after the last fence the shared schema."""
    if not session.value("SELECT to_regnamespace($1) IS NOT NULL", SCHEMA) or owner_if_another(session):
        return
    with session.atomic():
        session.run(_LOCK)
        for function in session.column(_IDLE_FILTERS):
            run_ddl(session, f"DROP FUNCTION {function}")
        if not (names(session) or session.rows(_TRIGGERS, None)):
            run_ddl(session, f"DROP SCHEMA IF EXISTS {SCHEMA} CASCADE")
