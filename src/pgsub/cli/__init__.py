"""The command line: arguments in, text out."""

import gc
import os
import signal
import sys
from contextlib import suppress

from setproctitle import setproctitle


def main() -> None:
    # A connection string among the arguments may hold a password, which `ps` would show.
    setproctitle(" ".join(["pgsub", *(word for word in sys.argv[1:2] if word.isalpha())]))
    if sys.argv[1:2] == ["run"]:  # `run` exits 0 when it is stopped, even before it has begun
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: os._exit(0))
    for variable in ("PGTZ", "PGDATESTYLE"):  # pgsub sets both itself, and they would hide the servers' own values
        os.environ.pop(variable, None)
    # Collecting garbage among the modules, and taking them apart at exit, would add half again to a short command.
    gc.set_threshold(200_000)
    from pgsub.cli.app import execute

    code = execute()
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError):
            stream.flush()
    os._exit(code)
