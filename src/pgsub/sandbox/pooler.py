"""A PgBouncer in front of two throwaway servers."""

import os
import shlex
import shutil
import subprocess
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Self

import psycopg
from psycopg.conninfo import make_conninfo

from pgsub.errors import Blocked
from pgsub.sandbox.server import Server, free_port


def find_pgbouncer() -> str | None:
    return shutil.which("pgbouncer", path=os.pathsep.join([*os.get_exec_path(), "/usr/sbin"]))


class Pooler:
    """It is in transaction mode, and listens on a socket in the source's private folder. Its pools begin there."""

    def __init__(self, source: Server, target: Server, databases: Mapping[str, str]) -> None:
        """Each pool is named after a database of the source, and `databases` gives the target's name for it."""
        self._source = source
        self._port = free_port()
        self._folder = folder = source.home / f"pgbouncer-{self._port}"
        folder.mkdir()
        for side, server in (("source", source), ("target", target), ("pools", source)):
            lines = (
                f"{old} = host={server.host} port={server.port} dbname={new if side == 'target' else old}\n"
                for old, new in databases.items()
            )
            (folder / f"{side}.ini").write_text("[databases]\n" + "".join(lines))
        (folder / "users").write_text('"postgres" ""\n"app" ""\n')
        (folder / "pgbouncer.ini").write_text(
            f"%include {folder}/pools.ini\n[pgbouncer]\nlisten_port = {self._port}\nunix_socket_dir = {source.home}\n"
            f"auth_type = trust\nauth_file = {folder}/users\nadmin_users = postgres\npool_mode = transaction\n"
            "server_login_retry = 1\n"
        )
        self.console = self.conninfo("pgbouncer")
        self.switch_command = f'cd {shlex.quote(str(folder))} && cp "$PGSUB_SWITCH_TO.ini" pools.ini'

    @property
    def options(self) -> list[str]:
        """What `cutover` and `rollback` need to switch it."""
        return ["--pgbouncer", self.console, "--switch-command", self.switch_command]

    def conninfo(self, pool: str, user: str = "postgres") -> str:
        return make_conninfo(host=str(self._source.home), port=self._port, user=user, dbname=pool)

    def __enter__(self) -> Self:
        command = [str(find_pgbouncer()), "-q", str(self._folder / "pgbouncer.ini")]
        self._process = subprocess.Popen(command, **self._source.owner)
        while self._process.poll() is None:
            with suppress(psycopg.OperationalError):
                psycopg.connect(self.console).close()
                return self
            time.sleep(0.01)
        raise Blocked("PgBouncer has not started")

    def __exit__(self, *_: object) -> None:
        self._process.kill()
        self._process.wait()
