"""Tells an object that differs from one that a restore has only written anew.

A restore parses each expression again, and a server may then print it with other casts and parentheses. So the
source's text is restored into a scratch database and read back. A role that may create none remembers instead how
the target has written what pgsub restored. No pattern judges SQL.
"""

import logging
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace

from psycopg import sql

from pgsub.core.errors import Error, Transient
from pgsub.pg.sessions import Session
from pgsub.schema.archive import running
from pgsub.schema.archive.dumper import Dumper
from pgsub.schema.archive.steps import Builder, Step
from pgsub.schema.archive.toc import Archive, TocEntry
from pgsub.state import objects
from pgsub.state.objects import Record
from pgsub.state.store import Subscription

log = logging.getLogger(__name__)

_VERBATIM = ("COMMENT", "SECURITY LABEL", "USER MAPPING", "EVENT TRIGGER", "EXTENSION", "SERVER", "SEQUENCE OWNED BY")
_LOCK = "SELECT pg_advisory_lock(1885827960, hashtext($1))"


def may_be_reprinted(entry: TocEntry) -> bool:
    return entry.kind not in _VERBATIM


def scratch_name(subscription: Subscription) -> str:
    return f"pgsub_scratch_{subscription.id}"


def has_scratch(target: Session) -> bool:
    """Whether the role can create a database, and pg_hba.conf would let it in there. Every language names that file."""
    if not target.value("SELECT rolsuper OR rolcreatedb FROM pg_roles WHERE rolname = current_user"):
        return False
    try:
        Session(target.conninfo_of_scratch("pgsub_scratch_00000000"), "target", "pgsub scratch").close()
    except Transient as error:
        return "pg_hba.conf" not in error.message
    return True


def read_back(target: Session, archive: Archive, records: Mapping[str, Record]) -> None:
    """Remember how the target's archive has the objects that pgsub has restored since it was last read."""
    restored = [record for record in records.values() if record.unspelled and record.key in archive.by_key]
    spelled = {record.digest: archive.by_key[record.key].digest for record in restored}
    with target.atomic():
        objects.store_equal_digests(
            target.state, {digest: found for digest, found in spelled.items() if digest != found}
        )
        objects.store(target.state, (replace(record, unspelled=False) for record in restored))


def through_scratch(
    dumper: Dumper,
    target: Session,
    subscription: Subscription,
    archive: Archive,
    entries: Sequence[TocEntry],
    builder: Builder,
) -> dict[str, str]:
    """Restore the entries into a scratch database, and map each one's digest to the digest of its restore.

    The result is empty if no scratch database can be used.
    """
    needed = archive.with_prerequisites(entries)
    steps = [
        Step(entry.title, builder.creation(entry), "", entry.key, owner=builder.evaluator(entry)) for entry in needed
    ]
    try:
        with scratch_database(dumper, target, scratch_name(subscription)) as scratch:
            running.run_in_parts(scratch, steps, Archive())
            restored = dumper.read(scratch).by_key
    except Error as error:
        log.warning("cannot compare through a scratch database: %s", error.message)
        return {}
    return {entry.digest: restored[entry.key].digest for entry in entries if entry.key in restored}


@contextmanager
def scratch_database(dumper: Dumper, target: Session, name: str) -> Iterator[Session]:
    """Create a scratch database. Other roles are kept out, since it has the source's functions without their ACLs."""
    database = sql.Identifier(name)
    with dumper.endpoints.target("scratch") as keeper:
        keeper.run(_LOCK, name)
        drop_scratch(keeper, [name])
        keeper.run(sql.SQL("CREATE DATABASE {} TEMPLATE template0").format(database))
        try:
            keeper.run(sql.SQL("REVOKE ALL ON DATABASE {} FROM PUBLIC").format(database))
            endpoints = replace(dumper.endpoints, target_conninfo=keeper.conninfo_of_scratch(name))
            with endpoints.target("scratch") as scratch:
                yield scratch
        finally:
            with suppress(Error):
                drop_scratch(keeper, [name])


def drop_scratch(target: Session, names: Collection[str]) -> None:
    """Drop those of these scratch databases that exist. A killed command may have left one."""
    for name in target.column("SELECT datname FROM pg_database WHERE datname = ANY ($1)", list(names)):
        target.run(
            sql.SQL("DROP DATABASE IF EXISTS {}" + " WITH (FORCE)" * (target.major >= 13)).format(sql.Identifier(name))
        )
