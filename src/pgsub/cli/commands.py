"""The commands that look after a subscription. Each calls the library and prints what it returns."""

import math
import sys
import time
from enum import StrEnum, auto
from functools import partial
from typing import Annotated, Any

import typer
from typer import Argument, Option

from pgsub.api import Subscriber
from pgsub.cli import output, report
from pgsub.cli.options import (
    SERVER,
    TENANT,
    Json,
    Name,
    OptionalTarget,
    Patterns,
    SetIdentity,
    Source,
    Target,
    Yes,
    taking,
)
from pgsub.cli.options import subscriber as subscriber_for
from pgsub.core import units
from pgsub.core.errors import Blocked, Transient
from pgsub.core.findings import some
from pgsub.pg import conninfos
from pgsub.source.tenants import as_options
from pgsub.subscription.resolving import Decision
from pgsub.subscription.status import Status
from pgsub.subscription.tables import TableChanges


class Side(StrEnum):
    SOURCE = auto()
    TARGET = auto()


def demo() -> None:
    """Replicate a busy shop between two throwaway servers, kill a worker on the way, and compare both sides."""
    from pgsub.sandbox.demo import run_demo

    run_demo(partial(print, flush=True))


@taking(SERVER, TENANT)
def status(
    source: Source,
    target: OptionalTarget = None,
    name: Name = "default",
    watch: Annotated[bool, Option("--watch", help="Show it again every second, until interrupted.")] = False,
    everything: Annotated[bool, Option("--all", help="List every table and slot.")] = False,
    as_json: Json = False,
    **options: Any,
) -> None:
    """Show health, progress, lag, retained WAL, and the tables at work or in trouble. Exits 3 if unhealthy."""
    subscriber = subscriber_for(source, target, name, options)
    found = subscriber.status()
    try:
        while True:
            if watch and not as_json:
                print("\x1b[2J\x1b[H" if sys.stdout.isatty() else "\n", end="")
            output.result(found, report.text(found, everything=everything), as_json)
            if not watch:
                raise typer.Exit(0 if found.healthy else Blocked.exit_code)
            found = _next_status(subscriber)
    except KeyboardInterrupt:
        return


@taking(SERVER, TENANT)
def throttle(
    source: Source,
    target: Target,
    max_rate: Annotated[str, Option(metavar="RATE|none", help="Bytes a second, such as 50MB. 0 pauses.")],
    name: Name = "default",
    as_json: Json = False,
    **options: Any,
) -> None:
    """Change how fast the copy and verify read, while they run."""
    subscriber_for(source, target, name, options).throttle(max_rate)
    rate = units.parse_rate(max_rate)
    output.result({"max_rate": rate if math.isfinite(rate) else None}, f"reading is {units.limit(rate)}", as_json)


def _next_status(subscriber: Subscriber) -> Status:
    while True:
        time.sleep(1)
        try:
            return subscriber.status()
        except Transient as error:
            output.fail(error)


@taking(SERVER, TENANT)
def wait(
    source: Source,
    target: Target,
    name: Name = "default",
    timeout: Annotated[float | None, Option(metavar="SECONDS", help="Exit 1 after this long.")] = None,
    as_json: Json = False,
    **options: Any,
) -> None:
    """Wait until every table is ready and the target shows all that the source has committed so far."""
    lsn = subscriber_for(source, target, name, options).wait(timeout)
    output.result({"lsn": lsn}, f"the target has everything up to {lsn}", as_json)


def _requested(outcome: TableChanges | Decision, text: str, as_json: bool) -> None:
    output.result(outcome, text, as_json)
    if not outcome.runner_alive:
        output.note("no runner is alive: the request is stored, and the next pgsub run serves it")


def _changed(changes: TableChanges, as_json: bool) -> None:
    verbs = {
        "following": changes.publications,
        "added": changes.added,
        "removed": changes.removed,
        "resyncing": changes.resynced,
        "brought": changes.sequences,
        "refreshed": changes.materialized_views,
    }
    lines = []
    for verb, labels in verbs.items():
        named = labels if len(labels) <= report.MOST_TABLES else [some(labels, 3)]
        lines += [f"{verb} {each}" for each in named]
    text = "\n".join(lines) or "nothing to change"
    if changes.publications or changes.added or changes.removed or changes.resynced:
        _requested(changes, text, as_json)
    else:
        output.result(changes, text, as_json)


def add(
    patterns: Patterns,
    source: Source,
    target: Target,
    name: Name = "default",
    set_replica_identity: SetIdentity = False,
    as_json: Json = False,
) -> None:
    """Copy and stream more tables, while the others go on."""
    _changed(Subscriber(source, target, name).add(*patterns, set_replica_identity=set_replica_identity), as_json)


def remove(patterns: Patterns, source: Source, target: Target, name: Name = "default", as_json: Json = False) -> None:
    """Stop replicating tables. The target keeps them and their rows."""
    _changed(Subscriber(source, target, name).remove(*patterns), as_json)


def resync(
    patterns: Patterns, source: Source, target: Target, name: Name = "default", yes: Yes = False, as_json: Json = False
) -> None:
    """Replace the target's rows of some tables with a new copy. Readers see the old rows until it is done."""
    subscriber = Subscriber(source, target, name)
    output.confirm(f"Replace all of the target's rows of {', '.join(patterns)}?", yes)
    _changed(subscriber.resync(*patterns), as_json)


def refresh(
    source: Source,
    target: Target,
    name: Name = "default",
    set_replica_identity: SetIdentity = False,
    publications: Annotated[
        list[str] | None, Option("--publication", metavar="NAME", help="Follow these publications from now on.")
    ] = None,
    sequences: Annotated[bool, Option("--sequences", help="Also bring the values of the sequences.")] = False,
    materialized_views: Annotated[
        bool, Option("--materialized-views", help="Also refresh the target's materialized views.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Add the tables that the subscription's patterns or publications take now, and remove the others."""
    changes = Subscriber(source, target, name).refresh(
        set_replica_identity=set_replica_identity,
        publications=publications or (),
        sequences=sequences,
        materialized_views=materialized_views,
    )
    _changed(changes, as_json)


def resolve(
    use: Annotated[Side, Option(help="Whose rows stay.")],
    source: Source,
    target: Target,
    name: Name = "default",
    as_json: Json = False,
) -> None:
    """Settle the duplicate and missing rows of the transaction that blocks the stream."""
    decision = Subscriber(source, target, name).resolve("source" if use is Side.SOURCE else "target")
    _requested(decision, f"the {use}'s rows stay in the conflict on {decision.table} at {decision.lsn}", as_json)


def skip(
    lsn: Annotated[str, Argument(help="The position that the conflict's message gives.")],
    source: Source,
    target: Target,
    name: Name = "default",
    yes: Yes = False,
    as_json: Json = False,
) -> None:
    """Drop the transaction that blocks the stream. Its changes are kept in the table pgsub.skipped."""
    subscriber = Subscriber(source, target, name)
    output.confirm(f"Drop every change of the transaction at {lsn}? The target will differ from the source.", yes)
    decision = subscriber.skip(lsn)
    _requested(decision, f"skipping the transaction at {decision.lsn}; pgsub.skipped keeps its changes", as_json)


@taking(SERVER, TENANT)
def drop(
    source: Source,
    target: OptionalTarget = None,
    name: Name = "default",
    lift_fence: Annotated[bool, Option("--lift-fence", help="Let the source be written to after a cutover.")] = False,
    target_only: Annotated[bool, Option("--target-only", help="Leave the source alone, as it is gone.")] = False,
    yes: Yes = False,
    as_json: Json = False,
    **options: Any,
) -> None:
    """Remove the subscription's slots, publication and state. Tables and rows stay."""
    whole = " --all-databases" if options["all_databases"] else ""
    subscriber = subscriber_for(source, target, name, options)
    output.confirm(f"Drop subscription {name}? It cannot be resumed afterwards.", yes)
    dropped = subscriber.drop(target_only=target_only, lift_fence=lift_fence)
    if dropped is None:
        text = "the target has no subscription"
        if lift_fence:
            text += f" {name}, and no fence of that name is up any more"
        output.result(
            {"name": None, "never_created": [], "fenced": False, "fenced_side": "", "tenants": []}, text, as_json
        )
        return
    left = ["-- The target was still to get these objects:", *dropped.never_created] if dropped.never_created else []
    output.result(dropped, "\n".join([f"dropped subscription {name}", *left]), as_json)
    if dropped.fenced:
        where = conninfos.address(source if dropped.fenced_side == "source" else target or "", dropped.fenced_side)
        why = "for the tenant that has left it" if dropped.tenants else "since the application has left it"
        output.note(
            f"the {dropped.fenced_side} ({where}) stays fenced, {why}. "
            f"To lift that: pgsub drop --lift-fence --name {name}{whole}{as_options(dropped.tenants)}"
        )
