"""Runs the user's --switch-command."""

import logging
import os
import re
import signal
import subprocess
import tempfile
from collections.abc import Callable, Mapping
from contextlib import suppress

from pgsub.core.errors import Blocked, Refused, one_line
from pgsub.core.polling import attempts

log = logging.getLogger(__name__)

SECONDS = 60.0  # Outside the pause, the command may take this long.


def require_runnable(command: str) -> None:
    """Find the mistakes that show without running the command: its syntax, and a first program that is not there."""
    first_word = re.match(r"\s*([\w./+-]+)(\s|$)", command)
    probe = '"$0" -n -c "$1" && { test -z "$2" || command -v "$2" >/dev/null || { echo "$2: not found" >&2; false; }; }'
    done = subprocess.run(
        ["/bin/sh", "-c", probe, "/bin/sh", command, first_word[1] if first_word else ""],
        capture_output=True,
        text=True,
        check=False,
    )
    if done.returncode:
        raise Refused(f"--switch-command cannot be run: {one_line(done.stderr)}")


def run(
    command: str, variables: Mapping[str, str], check: Callable[[], None], on_group: Callable[[int | None], None]
) -> None:
    """Raises if it fails. `check` raises to give up, and `on_group` is told the process group while there is one.

    Its output is logged afterwards. It must not meet pgsub's own, whose reader may be gone.
    """
    with tempfile.TemporaryFile() as output:
        process = subprocess.Popen(
            command,
            shell=True,
            env={**os.environ, **variables},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
        try:
            on_group(process.pid)
            for _ in attempts(SECONDS, longest_pause=0.002):
                if process.poll() is not None:
                    break
                check()
            else:
                raise Blocked(f"--switch-command has not ended within {SECONDS:.0f} s")
        finally:
            if process.returncode is None:
                end(process.pid)
                process.wait()
            on_group(None)
            output.seek(0)
            for line in output.read().decode(errors="replace").splitlines():
                log.info("--switch-command: %s", line)
    if process.returncode:
        raise Blocked(f"--switch-command has failed, with exit code {process.returncode}")


def end(group: int) -> None:
    with suppress(ProcessLookupError):
        os.killpg(group, signal.SIGKILL)
