"""`pgsub reserve`: the publication and the slot of a subscription whose target does not exist yet.

With no target, the source must hold what `run` will need to know. That is the comment of a second, empty publication.
It is made first and dropped last, so that `drop` finds whatever a crash has left. It also tells a reservation from the
slot of a subscription that is running elsewhere.
"""

import json
import secrets
from dataclasses import asdict, dataclass, replace

from psycopg import sql

from pgsub.core.codes import Code
from pgsub.core.errors import Refused, Usage
from pgsub.core.failpoints import Failpoint
from pgsub.core.findings import Finding, log_summary, raise_blockers, warning
from pgsub.pg.sessions import Endpoints, Session
from pgsub.source import ddl_triggers, publication, server, slots
from pgsub.source.event_triggers import run_ddl
from pgsub.source.selection import Definition
from pgsub.state.store import Subscription
from pgsub.subscription import agreement, publishing
from pgsub.subscription.planning import checks, plan
from pgsub.subscription.status import Problem, SlotStatus, Status


@dataclass(frozen=True)
class Reserved:
    name: str
    slots: dict[str, str]  # each slot's position, which the clone must be younger than
    tables: int


def _marker(subscription: Subscription) -> str:
    return f"pgsub_{subscription.name}_reserved_{subscription.id}"


def find(source: Session, name: str) -> Subscription | None:
    """The subscription that has been reserved under this name. Another role's publication is not trusted."""
    for marker, comment in source.rows(
        """SELECT pubname, obj_description(oid, 'pg_publication') AS comment FROM pg_publication
           WHERE pubname ~ $1 AND pg_has_role(pubowner, session_user, 'MEMBER') ORDER BY 1""",
        f"^pgsub_{name}_reserved_[0-9a-f]{{8}}$",
    ):
        try:
            note = json.loads(comment)
            definition = Definition(**note.pop("definition"))
            return Subscription(name, marker[-8:], definition, server.identity(source), **note)
        except (TypeError, ValueError, KeyError, AttributeError):
            raise Refused(f"the comment of the publication {marker} has been changed", hint="Drop it.") from None
    return None


def survey(
    endpoints: Endpoints, source: Session, definition: Definition, set_identity: bool, failover: bool
) -> tuple[Subscription, list[Finding]]:
    if definition.publications or definition.mapping or definition.no_copy_data:
        raise Usage("a clone has the source's own tables, so reserve takes no --publication, mapping or --no-copy-data")
    if definition.widen_keys:
        raise Usage("a clone has the source's own types, so reserve takes no --widen-keys")
    if definition.exclude_table_data:
        raise Usage("a clone has the rows of every table, so reserve takes no --exclude-table-data")
    subscription = Subscription(endpoints.name, secrets.token_hex(4), definition, server.identity(source))
    if findings := list(checks.versions(source)):
        return subscription, findings
    findings += checks.of_the_source(endpoints, source)
    if reserved := find(source, endpoints.name):
        agreement.require_same(reserved, definition)
        subscription = reserved
    else:
        findings += checks.for_a_new_slot(endpoints, source, subscription)
        following = definition.follow_ddl and ddl_triggers.can_install(source, endpoints.name)
        subscription = replace(subscription, failover=failover, has_ddl_triggers=following)
    if server.archiving(source) is not None:
        message = "the source archives its WAL, and a clone with its configuration would write into the same archive"
        hint = "Turn archive_mode off on the clone, or give it an archive of its own, before it is promoted."
        findings.append(warning(Code.WAL_ARCHIVE, message, hint))
    findings += checks.failover(source) if failover else ()
    selected = plan.select(source, subscription, strict=True)
    tables = list(selected.published_tables.values())
    return subscription, [
        *findings,
        *checks.source_tables(source, subscription, tables, selected.catalog, set_identity),
    ]


def make(endpoints: Endpoints, definition: Definition, set_identity: bool, failover: bool) -> Reserved:
    """Called again, it finishes what is missing, and leaves a slot that exists where it is."""
    with endpoints.source("reserve") as source:
        subscription, findings = survey(endpoints, source, definition, set_identity, failover)
        raise_blockers(findings)
        log_summary(findings)
        _store(source, subscription)
        Failpoint.SUBSCRIPTION_STORED.reach()
        slot = slots.read(source, subscription.slot).get(subscription.slot)
        if not (slot and slot.confirmed and not slot.lost):
            tables = plan.select(source, subscription).published_tables.values()
            publishing.publish_all(source, subscription, list(tables), set_identity, insists=True)
            if subscription.has_ddl_triggers:
                ddl_triggers.install(source, endpoints.name)
            Failpoint.PUBLICATION_CREATED.reach()
        position = publishing.open_slot(endpoints, source, subscription)
        published = len(publication.members(source, subscription.slot))
        return Reserved(endpoints.name, {subscription.slot: str(position)}, published)


def _store(source: Session, subscription: Subscription) -> None:
    if publication.absent(source, [_marker(subscription)]):
        note = {"definition": asdict(subscription.definition)}
        note |= {key: getattr(subscription, key) for key in ("has_ddl_triggers", "failover")}
        statement = sql.SQL("CREATE PUBLICATION {0}; COMMENT ON PUBLICATION {0} IS {1}")
        run_ddl(source, statement.format(sql.Identifier(_marker(subscription)), json.dumps(note)))


def forget(session: Session, subscription: Subscription) -> None:
    """From here on, the publication and the slot are the subscription's."""
    publication.drop(session, _marker(subscription))


def drop(source: Session, name: str) -> bool:
    """Returns whether there was one."""
    if reserved := find(source, name):
        publishing.remove_from_source(source, reserved)
        forget(source, reserved)
    return reserved is not None


def status(source: Session, name: str) -> Status | None:
    """A reservation is healthy while its slot can still serve. It keeps all WAL since it was made."""
    if not (reserved := find(source, name)):
        return None
    found = Status(name, source_lsn=str(server.position(source)))
    found.progress.phase = "reserved"
    if slot := slots.read(source, reserved.slot).get(reserved.slot):
        found.slots = [SlotStatus(slot.name, slot.pid is not None, slot.retained, slot.waiting_for)]
        found.progress.wal_allowance_bytes = slot.allowance
    if fault := slots.fault(reserved.slot, slot, server.position(source)):
        found.problems = [
            Problem(fault.message, fault.detail, "Run pgsub reserve again, and take the clone afterwards.")
        ]
    found.healthy = not found.problems
    return found
