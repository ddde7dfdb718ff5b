"""The part of the migration to format 3 that SQL cannot do: it rewrites the stored descriptions in today's form."""

import json
from collections.abc import Callable
from itertools import pairwise

from pgsub.model import older
from pgsub.model.older import Fields
from pgsub.pg.sessions import Session
from pgsub.source.event_triggers import run_ddl


def convert_descriptions(target: Session) -> None:
    schema = target.state_schema
    _rewrite(target, f"{schema}.rel", "relid", "description", _source_table)
    _rewrite(target, f"{schema}.shape", "oid", "shape", _shape)
    _rewrite(target, f"{schema}.request", "number", "body", _request)
    target.run(f"DELETE FROM {schema}.shape WHERE shape::text = 'null'")
    # An older runner that has not been stopped must fail, and not store what nothing would convert again.
    run_ddl(
        target,
        f"""ALTER TABLE {schema}.rel ADD CHECK (description -> 'class' IS NOT NULL);
            ALTER TABLE {schema}.shape ADD CHECK (shape -> 'class' IS NOT NULL)""",
    )


def _rewrite(target: Session, table: str, key: str, column: str, convert: Callable[[Fields], Fields | None]) -> None:
    rows = target.rows(f"SELECT subscription, {key}, {column}::text FROM {table} FOR UPDATE")
    new = [(name, number, convert(json.loads(text))) for name, number, text in rows]
    target.run(
        f"""UPDATE {table} SET {column} = new -> 2 FROM pg_catalog.json_array_elements($1::json) new
            WHERE subscription = new ->> 0 AND {key}::int8 = (new ->> 1)::int8""",
        json.dumps(new, ensure_ascii=False),
    )


def _shape(old: Fields) -> Fields | None:
    if old["what"] == "kept":
        return {"class": "KeptTable", "oid": old["oid"], "label": old["label"]}
    return older.converted(old)


def _request(body: Fields) -> Fields:
    for rel in (*body.get("rels", ()), *body.get("rerouted", ())):
        rel["source"] = _source_table(rel["source"])
    return body


def _source_table(old: Fields) -> Fields:
    """Format 1 lacks the links, the inner types and the horizon."""
    chain = [old["relid"], *old["ancestors"]]
    links = old.get("links") or [[child, parent, 0] for child, parent in pairwise(chain)]
    numbers = {column["attnum"] for column in old["columns"]}
    types = {each["oid"]: each for column in old["columns"] for each in column.get("types", ())}
    return {key: value for key, value in old.items() if key != "relid"} | {
        "class": "SourceTable",
        "oid": old["relid"],
        "links": links,
        "parents": [parent for child, parent, _ in links if child == old["relid"]],
        "dropped": sorted(set(range(1, max(numbers, default=0))) - numbers),
        "columns": [_source_column(column) | {"inherited": bool(old["ancestors"])} for column in old["columns"]],
        "types": [_inner_type(types[oid]) for oid in sorted(types)],
    }


def _source_column(old: Fields) -> Fields:
    return {key: value for key, value in old.items() if key not in ("expression", "types")} | {
        "collate": old.get("collate", "").strip(),
        "default_oid": old.get("expression"),
        "inner_types": [each["oid"] for each in old.get("types", ())],
    }


def _inner_type(old: Fields) -> Fields:
    members = [{"id": number, "name": name, "definition": text} for number, name, text in old["members"]]
    return old | {"schema": "", "members": members}
