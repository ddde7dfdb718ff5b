"""A PgBouncer in front of two throwaway servers."""

import os
import shlex
import shutil
import subprocess
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Self

from psycopg.conninfo import make_conninfo

from pgsub.core.errors import Blocked
from pgsub.sandbox.server import Server, free_port


def find_pgbouncer() -> str | None:
    return shutil.which("pgbouncer", path=os.pathsep.join([*os.get_exec_path(), "/usr/sbin"]))


class Pooler:
    """It is in transaction mode, and its pools begin on the source.

    One process listens on a socket in the source's private folder. Several each have such a socket, and share a port.
    """

    def __init__(
        self, source: Server, target: Server, databases: Mapping[str, str], *, settings: str = "", processes: int = 1
    ) -> None:
        """Each pool is named after a database of the source, and `databases` gives the target's name for it.

        With no `databases`, there is one entry `*`. `settings` are further lines of the configuration file.
        """
        self._source = source
        self._port = free_port()
        folder = source.home / f"pgbouncer-{self._port}"
        self._homes = [folder / str(number) for number in range(processes)]
        self._processes: list[subprocess.Popen[bytes]] = []
        folder.mkdir()
        for side, server in (("source", source), ("target", target), ("pools", source)):
            names = {old: f"dbname={new if side == 'target' else old}" for old, new in databases.items()} or {"*": ""}
            lines = (f"{pool} = host={server.host} port={server.port} {name}\n" for pool, name in names.items())
            (folder / f"{side}.ini").write_text("[databases]\n" + "".join(lines))
        (folder / "users").write_text('"postgres" ""\n"app" ""\n')
        sharing = "listen_addr = 127.0.0.1\nso_reuseport = 1\n" if processes > 1 else ""
        for home in self._homes:
            home.mkdir()
            os.chown(home, source.owner.get("user", -1), -1)
            (home / "pgbouncer.ini").write_text(
                f"%include {folder}/pools.ini\n[pgbouncer]\nlisten_port = {self._port}\nunix_socket_dir = {home}\n"
                f"auth_type = trust\nauth_file = {folder}/users\nadmin_users = postgres\npool_mode = transaction\n"
                f"server_login_retry = 1\nmax_client_conn = 500\n{sharing}{settings}\n"
            )
        self.console = self.conninfo("pgbouncer")
        self.switch_command = (
            f'cd {shlex.quote(str(folder))} && cp "$PGSUB_SWITCH_TO.ini" new.ini && mv new.ini pools.ini'
        )

    @property
    def options(self) -> list[str]:
        """What `cutover` and `rollback` need to switch it."""
        return ["--pgbouncer", self.console, "--switch-command", self.switch_command]

    @property
    def own_consoles(self) -> list[str]:
        """One for each process."""
        return [make_conninfo(self.console, host=str(home)) for home in self._homes]

    def conninfo(self, pool: str, user: str = "postgres") -> str:
        host = "127.0.0.1" if self._homes[1:] else str(self._homes[0])
        return make_conninfo(host=host, port=self._port, user=user, dbname=pool)

    def _socket(self, home: Path) -> Path:
        return home / f".s.PGSQL.{self._port}"

    def __enter__(self) -> Self:
        for home in self._homes:
            self._socket(home).unlink(missing_ok=True)
            process = subprocess.Popen([str(find_pgbouncer()), "-q", str(home / "pgbouncer.ini")], **self._source.owner)
            self._processes.append(process)
            while not self._socket(home).exists():
                if process.poll() is not None:
                    self.__exit__()
                    raise Blocked("PgBouncer has not started")
                time.sleep(0.01)
        return self

    def __exit__(self, *_: object) -> None:
        for process in self._processes:
            process.kill()
            process.wait()
        self._processes.clear()

    def restart(self) -> None:
        self.__exit__()
        self.__enter__()
