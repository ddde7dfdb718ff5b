"""Reads what the event triggers send, whose function may be older than pgsub.

No migration can replace this: an administrator may own the function, and WAL keeps what it has sent.
"""

import json
from typing import Any

from pgsub.model import wire

Fields = dict[str, Any]
_EVENTS = {"drop": "Drop", "rewrite": "Rewrite", "index": "IndexRename", "schema": "Schema"}
_IDENTITIES = {"DEFAULT": "d", "FULL": "f", "NOTHING": "n"}


def load(text: str) -> Any:
    """Returns None for something that an older function describes, and that is of no use."""
    given = json.loads(text)
    current = given if "class" in given else converted(given)
    return wire.from_fields(current) if current else None


def converted(old: Fields) -> Fields | None:
    what = old["what"]
    if what in _EVENTS:
        return {"class": _EVENTS[what]} | {key: value for key, value in old.items() if key != "what"}
    if what == "table":
        return _table(old)
    return _type(old) if what == "type" else None  # Format 1 has described views and sequences too.


def _only(old: Fields, *keys: str) -> Fields:
    return {key: old.get(key) for key in keys}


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
