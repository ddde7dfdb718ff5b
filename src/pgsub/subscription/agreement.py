"""Refuses options that contradict what a subscription was created with."""

from pgsub.core.errors import Refused
from pgsub.source.selection import Definition
from pgsub.state.store import Subscription


def require_same(subscription: Subscription, given: Definition) -> None:
    """Refuse options that contradict the stored ones. Only --follow-ddl and --exclude-database can be added."""
    if given.follow_ddl and subscription.definition.map_tables:
        raise Refused(f"--follow-ddl cannot be turned on for subscription {subscription.name}, which has --map-table")
    if given.follow_ddl and subscription.definition.local_only:
        raise Refused(f"--follow-ddl cannot be turned on for subscription {subscription.name}, which has --origin none")
    stored = subscription.definition.flags()
    ours = given.mapping
    theirs = subscription.definition.mapping
    same_meaning = {"--map-schema": ours.schemas == theirs.schemas, "--map-table": ours.tables == theirs.tables}
    same_meaning["--origin"] = given.local_only == subscription.definition.local_only
    # These say how it has begun. A second attempt and a whole server's later databases have begun otherwise.
    ignored = ["--follow-ddl", "--exclude-database"]
    if subscription.passes_fence_of or subscription.definition.all_databases:
        ignored += ["--from-clone", "--clone-lsn", "--adopt"]
    for flag, value in given.flags().items():
        if not value or flag in ignored:
            continue
        if not same_meaning.get(flag, value == stored[flag]):
            was = stored[flag]
            how = "without it" if not was else f"with {' '.join(f'{flag} {each}' for each in was)}"
            changers = "refresh --publication" if flag == "--publication" and was else "add and remove"
            raise Refused(
                f"{flag} contradicts subscription {subscription.name}, which was created {how}",
                hint=f"Leave the option out. Change the tables with {changers}, or use another --name.",
            )
