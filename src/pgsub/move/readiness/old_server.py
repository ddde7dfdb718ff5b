"""Finds the objects that name the source's server, and would go on using it from the target."""

from collections.abc import Iterator

from psycopg import sql

from pgsub.core.codes import Code
from pgsub.core.findings import Finding, blocker, counted
from pgsub.pg.sessions import Session
from pgsub.source import databases
from pgsub.state.store import Subscription

_LOOPBACK = ("", "localhost", "127.0.0.1", "::1")
_FOREIGN_SERVERS = """
    SELECT srvname AS name, (SELECT coalesce(jsonb_object_agg(option_name, option_value), '{}')
                             FROM pg_options_to_table(srvoptions)) AS options
    FROM pg_foreign_server s JOIN pg_foreign_data_wrapper w ON w.oid = srvfdw
    WHERE concat(fdwhandler::regproc, fdwvalidator::regproc) ~ 'postgres_fdw|dblink_fdw' ORDER BY 1"""
_HAS_JOBS = """SELECT has_table_privilege(c.oid, 'SELECT') FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
               WHERE (nspname, relname) = ('cron', 'job') AND has_schema_privilege(n.oid, 'USAGE')"""
_WHEN = "Accept this, and once the cutover is done run on the target:"


class _Address:
    """The ways in which a server is known to be reached."""

    def __init__(self, session: Session) -> None:
        info = session.conn.info
        seen = session.value("SELECT host(inet_server_addr())")
        self.host = info.host
        self.port = str(info.port)
        self.own_port: str = session.value("SHOW port")
        self._hosts = {info.host.lower(), info.hostaddr, seen}

    def is_named_by(self, host: str, port: str) -> bool:
        """For a connection that this server makes itself."""
        if _is_local(host):
            return port == self.own_port
        return host.lower() in self._hosts and port in (self.port, self.own_port)


def _is_local(host: str) -> bool:
    return host.lower() in _LOOPBACK or host.startswith(("/", "@"))


def _stays_on_old(host: str, port: str, old: _Address, new: _Address) -> bool:
    """A loopback to the same port leads each server to itself."""
    return old.is_named_by(host, port) and not new.is_named_by(host, port)


def foreign_servers(source: Session, target: Session, subscription: Subscription) -> Iterator[Finding]:
    if not (servers := source.rows(_FOREIGN_SERVERS)):
        return
    old, new = _Address(source), _Address(target)
    definition = subscription.definition
    moving = databases.selected(source, definition.exclude_databases) if definition.all_databases else []
    for name, options in servers:
        host = options.get("hostaddr") or options.get("host", "")
        port = options.get("port", "5432")
        database = options.get("dbname")
        if database in (None, source.conn.info.dbname, *moving):
            if not _stays_on_old(host, port, old, new):
                continue
            fate = "would go on leading to the old server"
            address = {"port": new.own_port} if _is_local(host) else {"host": new.host, "port": new.port}
        elif _is_local(host) and old.is_named_by(host, port) and new.is_named_by(host, port):
            fate = f"would look for the database {database} on the new server, and that stays on the old one"
            address = {"host": old.host, "port": old.port}
        else:
            continue
        changes = [sql.SQL(f"{'SET' if key in options else 'ADD'} {key} {{}}").format(v) for key, v in address.items()]
        changes += [sql.SQL("DROP hostaddr").format()] if "hostaddr" in options and "host" in address else []
        fix = sql.SQL("ALTER SERVER {} OPTIONS ({});").format(sql.Identifier(name), sql.SQL(", ").join(changes))
        yield blocker(Code.OLD_SERVER, f"the foreign server {name} {fate}", f"{_WHEN} {fix.as_string()}")


def scheduled_jobs(source: Session, target: Session) -> Iterator[Finding]:
    """pg_cron stores with each job the address at which it connects."""
    if not source.value(_HAS_JOBS):
        return
    old, new = _Address(source), _Address(target)
    with source.atomic(keep=False):
        source.set_local(row_security="on")  # a role sees its own jobs
        addresses = source.rows("SELECT nodename, nodeport::text, count(*) AS jobs FROM cron.job GROUP BY 1, 2")
    for host, port, jobs in addresses:
        if _stays_on_old(host, port, old, new):
            fix = "UPDATE cron.job SET (nodename, nodeport) = ('localhost', {}) WHERE (nodename, nodeport) = ({}, {});"
            yield blocker(
                Code.OLD_SERVER,
                f"pg_cron would run {counted(jobs, 'job')} on the old server, by nodename {host} and nodeport {port}",
                f"{_WHEN} {sql.SQL(fix).format(int(new.own_port), host, int(port)).as_string()}",
            )
