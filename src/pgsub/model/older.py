"""Converts what the trigger functions of formats 1 and 2 send, and what those formats have stored of it."""

from itertools import pairwise
from typing import Any

Fields = dict[str, Any]
_EVENTS = {"drop": "Drop", "rewrite": "Rewrite", "index": "IndexRename", "schema": "Schema"}
_IDENTITIES = {"DEFAULT": "d", "FULL": "f", "NOTHING": "n"}


def converted(old: Fields) -> Fields | None:
    if "relid" in old:
        return _source_table(old)
    what = old["what"]
    if what in _EVENTS:
        return {"class": _EVENTS[what]} | {key: value for key, value in old.items() if key != "what"}
    if what == "kept":
        return {"class": "KeptTable"} | _only(old, "oid", "label")
    if what == "table":
        return _table(old)
    return _type(old) if what == "type" else None  # Format 1 has described views and sequences too.


def _only(old: Fields, *keys: str) -> Fields:
    return {key: old.get(key) for key in keys}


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


def _table(old: Fields) -> Fields:
    identity = old["identity"]
    parts = (*old["constraints"], *old["indexes"])
    return _only(old, "oid", "schema", "name", "label", "parents", "bound", "dropped", "since") | {
        "class": "Table",
        "kind": "p" if old["partitioned"] else "r",
        "identity": _IDENTITIES.get(identity, "i"),
        "identity_index": next((part["name"] for part in parts if identity == f"USING INDEX {part['label']}"), None),
        "columns": list(map(_column, old["columns"])),
        "constraints": [_part(each, "index", "inherited") | {"kind": each["type"]} for each in old["constraints"]],
        "indexes": [_part(each, "unique", "inherited") for each in old["indexes"]],
        "kept_columns": old.get("kept"),
    }


def _column(old: Fields) -> Fields:
    same = ("name", "label", "type", "type_oid", "typmod", "generated", "not_null", "inherited", "collate", "identity")
    return _only(old, *same, "missing", "default") | {
        "attnum": old["id"],
        "base_oid": old["type_oid"],
        "element_oid": old["needs"] if old["needs"] != old["type_oid"] else 0,
        "default_oid": old.get("expression"),
        "is_fresh": True,
    }


def _part(old: Fields, *more: str) -> Fields:
    return _only(old, "name", "label", "definition", *more) | {"oid": old["id"]}


def _type(old: Fields) -> Fields | None:
    body = old["body"]
    kind = "domain" if old["kind"] == "DOMAIN" else {"ENUM": "enum", "RANG": "range"}.get(body[:4], "composite")
    if kind in ("domain", "composite") and "attributes" not in old:
        return None  # Format 1 says too little of these. The catalog tells the rest.
    members = [{"id": oid, "name": label} for oid, label in old["labels"] or ()]
    members += [
        _only(each, "id", "name", "definition") | {"signature": each.get("type"), "needed_type": each.get("needs")}
        for each in old.get("attributes", ())
    ]
    return _only(old, "oid", "schema", "name", "label", "needs", "not_null") | {
        "class": "Type",
        "kind": kind,
        "members": [member | {"is_fresh": True} for member in members],
        "body": body if kind in ("domain", "range") else "",
        "constraints": list(map(_part, old.get("constraints", ()))),
    }
