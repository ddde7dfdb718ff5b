"""Finds the records of renamed objects again. No I/O.

A record's key is made from its object's name, so a rename by the follower outdates it. The follower first stores each
record's anchor, which is the object's address on the target, and that leads to the entry with the new name.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

from pgsub.schema.archive.toc import ANNOTATIONS, NO_ADDRESS, Address, Archive, TocEntry
from pgsub.state import objects
from pgsub.state.objects import Record


def subject(archive: Archive, entry: TocEntry) -> Address:
    """The entry's own address, or that of the object which a comment or the like is about."""
    about = [entry] if entry.kind not in ANNOTATIONS else archive.needs(entry)
    return next((each.address for each in about if each.address != NO_ADDRESS), NO_ADDRESS)


def is_needed(records: Mapping[str, Record], target: Archive) -> bool:
    return any(record.anchor or (record.identity and key not in target.by_key) for key, record in records.items())


def rekeyed(records: Mapping[str, Record], target: Archive, identities: Mapping[Address, str]) -> dict[str, Record]:
    """Return the records under the keys that their objects have now. `identities` are the target's."""
    anchors = {identity: objects.anchor(*address) for address, identity in identities.items()}
    entries = {objects.anchor(*address): entry for address, entry in target.addresses.items()}
    unrecorded = defaultdict(list)
    for entry in target:
        if entry.kind in ANNOTATIONS and entry.key not in records:
            unrecorded[objects.anchor(*subject(target, entry))].append(entry)
    staying = {}
    moved = {}
    for key, record in records.items():
        is_lost = key not in target.by_key
        anchor = record.anchor or (anchors.get(record.identity, "") if is_lost else "")
        if record.oid:
            entry_now = entries.get(anchor)
        else:
            entry_now = unrecorded[anchor].pop(0) if record.anchor and is_lost and unrecorded[anchor] else None
        if entry_now and entry_now.key != key:
            moved[entry_now.key] = replace(record, key=entry_now.key)
        else:
            staying[key] = record
    return staying | moved
