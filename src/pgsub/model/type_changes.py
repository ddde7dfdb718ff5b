"""The changes of a type that rows depend on.

Values travel as text: a label by its name, and an attribute by its place. If a change gives a name or a place another
meaning, and the target makes it late, rows arrive wrong with no error.
"""

from collections.abc import Iterator
from dataclasses import replace

from pgsub.model.objects import Type
from pgsub.model.statements import Change, Kind, literal, ordered_renames, quoted


def between(old: Type, new: Type, on_target: Type) -> Iterator[Change]:
    """An enum's new labels are not among these, since they must be committed beforehand. See `add_labels`."""
    if new.kind == "enum":
        yield from _rename_labels(old, new, on_target)
    elif new.kind == "domain":
        yield from _loosen_domain(old, new, on_target)
    elif old.members != new.members:
        yield from _alter_attributes(old, new, on_target)


def problem(changed: Type) -> str:
    if changed.kind == "enum":
        return f"labels of the enum {changed.label} have been renamed"
    return f"the attributes of the type {changed.label} have changed"


def renames(old: Type, new: Type) -> dict[str, str]:
    names = {member.id: member.name for member in new.members}
    return {each.name: names[each.id] for each in old.members if names.get(each.id, each.name) != each.name}


def changes_text(old: Type, new: Type) -> bool:
    """Whether the values that are stored already are written otherwise from now on."""
    if new.kind == "enum":
        return bool(renames(old, new))
    return [member.id for member in old.members] != [member.id for member in new.members]


def gives_new_meaning(old: Type, new: Type) -> bool:
    """Whether a label's name has passed to another label, or an attribute's place may have to another attribute."""
    if new.kind == "enum":
        return not renames(old, new).keys().isdisjoint(new.names)
    before, after = ({member.id for member in each.members} for each in (old, new))
    return bool(before - after and after - before)


def with_new_labels(old: Type, new: Type) -> Type:
    """The enum as `add_labels` leaves it. A new label has a temporary name until an older one has given its own up."""
    before = {member.id: member for member in old.members}
    taken = set(old.names)
    members = (
        before.get(each.id) or (replace(each, name=f"pgsub_label_{each.id}") if each.name in taken else each)
        for each in new.members
    )
    return replace(old, members=tuple(members))


def add_labels(old: Type, new: Type, on_target: Type) -> Iterator[Change]:
    """Add the labels that the target's enum lacks, and leave its older labels as they are."""
    present = set(on_target.names)
    renamed_by_hand = {was for was, now in renames(old, new).items() if now in present}
    wanted = with_new_labels(old, new).names
    for place, label in enumerate(wanted):
        if label not in present | renamed_by_hand:
            following = next((f" BEFORE {literal(each)}" for each in wanted[place:] if each in present), "")
            add = f"ALTER TYPE {on_target.label} ADD VALUE IF NOT EXISTS {literal(label)}{following}"
            yield Change(Kind.ADD_LABEL, add, f"label {label}")


def _rename_labels(old: Type, new: Type, on_target: Type) -> Iterator[Change]:
    is_done_by_hand = on_target.names == new.names != old.names
    pending = {was: now for was, now in renames(old, new).items() if was in on_target.names and not is_done_by_hand}
    is_name_taken = any(now in on_target.names for now in pending.values())
    if pending or gives_new_meaning(old, new):
        steps = ordered_renames(pending)
        yield Change(
            Kind.RENAME,
            "; ".join(f"ALTER TYPE {on_target.label} RENAME VALUE {literal(a)} TO {literal(b)}" for a, b in steps),
            problem(new),
            needs_copy_if_late=is_name_taken or gives_new_meaning(old, new),
        )


def _loosen_domain(old: Type, new: Type, on_target: Type) -> Iterator[Change]:
    alter = f"ALTER DOMAIN {on_target.label}"
    present = {check.name for check in on_target.constraints}
    remaining = {check.name: check for check in new.constraints}
    for check in old.constraints:
        later = remaining.get(check.name)
        is_the_same = later and (later.oid == check.oid or later.definition == check.definition)
        if check.name in present and not is_the_same:
            yield Change(Kind.LOOSEN, f"{alter} DROP CONSTRAINT IF EXISTS {check.label}")
    if old.not_null and on_target.not_null and not new.not_null:
        yield Change(Kind.LOOSEN, f"{alter} DROP NOT NULL")


def _alter_attributes(old: Type, new: Type, on_target: Type) -> Iterator[Change]:
    """CASCADE takes a change to the tables that are OF this type, and drops nothing."""
    alter = f"ALTER TYPE {on_target.label}"
    before, after = ({member.id: member for member in each.members} for each in (old, new))

    def change(kind: Kind, statement: str, needs_type: int = 0) -> Change:
        is_risky = gives_new_meaning(old, new)
        return Change(kind, statement, problem(new), "", is_risky, needs_type=needs_type, evaluates=bool(needs_type))

    if old.names != new.names == on_target.names:  # A person has made this change already.
        yield from [change(Kind.ALTER_COLUMN, "")] if gives_new_meaning(old, new) else ()
        return
    for number in sorted(before.keys() - after.keys()):
        yield change(Kind.DROP_COLUMN, f"{alter} DROP ATTRIBUTE IF EXISTS {quoted(before[number].name)} CASCADE")
    for was, now in ordered_renames(renames(old, new)):
        yield change(Kind.RENAME, f"{alter} RENAME ATTRIBUTE {quoted(was)} TO {quoted(now)} CASCADE")
    for number, member in after.items():
        name = quoted(member.name)
        if number not in before:
            add = f"{alter} ADD ATTRIBUTE {name} {member.definition} CASCADE"
            if member.name not in on_target.names[len(old.names) :]:
                yield change(Kind.ADD_COLUMN, add, member.needed_type)
        elif before[number].signature not in ("", member.signature):
            retype = f"{alter} ALTER ATTRIBUTE {name} TYPE {member.definition} CASCADE"
            yield change(Kind.ALTER_COLUMN, retype, member.needed_type)
