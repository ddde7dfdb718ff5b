"""Gives another reader's logical slot a successor on the target, for --carry-slot.

A slot cannot be moved. Its successor is created in the pause, after the stream has ended and before the application
can write. So the old slot has every change up to the fence, the new one every later change, and no change is in both.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from pgsub.core.codes import Code
from pgsub.core.errors import LOCK_NOT_AVAILABLE, Error, Refused
from pgsub.core.findings import Finding, blocker, some, warning
from pgsub.pg.sessions import Session
from pgsub.source import server, services, slots
from pgsub.state import store, subscriptions

_OF_OTHERS = "slot_type = 'logical' AND NOT temporary AND slot_name !~ '^pgsub_.*_[0-9a-f]{8}(_|$)'"


@dataclass(frozen=True)
class Slot:
    name: str
    plugin: str
    two_phase: bool
    failover: bool


def of_others(source: Session) -> list[Slot]:
    """The logical slots of this database that are not pgsub's."""
    return source.records(
        Slot,
        f"""SELECT slot_name AS name, plugin, coalesce((to_jsonb(s) ->> 'two_phase')::bool, false) AS two_phase,
                   coalesce((to_jsonb(s) ->> 'failover')::bool, false) AS failover
            FROM pg_replication_slots s WHERE database = current_database() AND {_OF_OTHERS} ORDER BY 1""",
    )


def left_behind(source: Session, besides: Sequence[str]) -> Iterator[Finding]:
    """Name the source's other readers. A subscriber that is connected is named with its slot."""
    for slot in (slot for slot in of_others(source) if slot.name not in besides):
        reader = source.value(
            """SELECT nullif(application_name, '') FROM pg_replication_slots JOIN pg_stat_activity ON pid = active_pid
               WHERE slot_name = $1""",
            slot.name,
        )
        yield warning(
            Code.SLOT_LEFT_BEHIND,
            f"the slot {slot.name} ({slot.plugin}{f', read by {reader}' if reader else ''}) stays behind on the source",
            f"To let its reader go on from the target: pgsub cutover --carry-slot {slot.name}",
        )


def find(sources: Sequence[Session], names: Sequence[str]) -> list[list[Slot]]:
    """For each database, those of the named slots that are its own."""
    found = [of_others(source) if names else [] for source in sources]
    known = sorted(slot.name for each in found for slot in each)
    for name in sorted(set(names) - set(known)):
        hint = f"These can be carried: {some(known)}" if known else "There is none that pgsub has not made."
        raise Refused(f"the source has no logical slot {name} in a database that moves", hint=hint)
    return [[slot for slot in each if slot.name in names] for each in found]


def obstacles(target: Session, carried: Sequence[Slot]) -> Iterator[Finding]:
    if not carried:
        return
    if level := server.too_low_wal_level(target):
        too_low = blocker(Code.CARRIED_SLOT, f"no slot can be carried, since wal_level on the target is {level}")
        yield services.setting(target, too_low, "wal_level", "logical", restarts=True)
        return
    if server.room(target).slots < len(carried):
        yield blocker(
            Code.CARRIED_SLOT, "the target has too few free slots for --carry-slot", "Raise its max_replication_slots."
        )
        return
    for slot in carried:
        if slot.name in slots.read(target, slot.name):
            drop = f"SELECT pg_drop_replication_slot('{slot.name}');"
            yield blocker(
                Code.CARRIED_SLOT, f"the target has a slot {slot.name} already", "If nobody needs it.", target=drop
            )
        elif error := _trial(target, slot):
            yield blocker(
                Code.CARRIED_SLOT, f"the slot {slot.name} cannot be made with the plugin {slot.plugin}: {error.message}"
            )


def _trial(target: Session, slot: Slot) -> Error | None:
    """The plugin is loaded before the slot waits for open transactions, so a timeout counts as success."""
    query = "SELECT pg_drop_replication_slot(slot_name) FROM pg_create_logical_replication_slot($1, $2, true)"
    try:
        with target.atomic(keep=False):
            target.set_local(lock_timeout="100ms")
            target.run(query, f"pgsub_probe_{target.backend}", slot.plugin)
    except Error as error:
        if target.lost:
            raise
        return None if error.sqlstate == LOCK_NOT_AVAILABLE else error
    return None


def create(target: Session, carried: Sequence[Slot]) -> None:
    """The names are stored first, so that whoever undoes the cutover finds the slots."""
    if carried:
        with target.atomic(durable=True):
            subscriptions.update(target.state, carried_slots=[slot.name for slot in carried])
    for slot in carried:
        flags = [False, *([slot.two_phase] * (target.major >= 14)), *([slot.failover] * (target.major >= 17))]
        arguments = ", ".join(map(str, flags))
        target.run(f"SELECT pg_create_logical_replication_slot($1, $2, {arguments})", slot.name, slot.plugin)


def discard(target: Session) -> None:
    """Drop the slots of a cutover that is not done. They would send the rows that the stream writes from now on."""
    if names := subscriptions.carried_slots(target.state):
        for slot in names:
            slots.drop(target, slot)
        with target.atomic(durable=True):
            subscriptions.update(target.state, carried_slots=[])


def ends(target: Session) -> dict[str, str]:
    """For each carried slot, a position of the source after which it has no change."""
    return dict.fromkeys(subscriptions.carried_slots(target.state), str(store.applied(target.state)))
