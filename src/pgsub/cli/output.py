"""Results on stdout; logs, questions and errors on stderr."""

import json
import logging
import os
import re
import socket
import sys
from contextlib import suppress
from dataclasses import asdict
from datetime import UTC, datetime
from typing import Any

import typer

from pgsub.core.errors import Error, Usage


def printable(text: str) -> str:
    """A name or key may hold control characters, which must not reach a terminal or start a log line."""
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", lambda found: repr(found[0])[1:-1], text)


class _Lines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record)).replace("\n", "\n    ")


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        return json.dumps(
            {"time": time, "level": record.levelname.lower(), "pid": record.process, "message": record.getMessage()}
        )


class _Stderr(logging.Handler):
    """Looks the stream up each time, since a progress display replaces it."""

    lines = 0

    def emit(self, record: logging.LogRecord) -> None:
        _Stderr.lines += 1 + record.getMessage().count("\n")
        try:
            print(self.format(record), file=sys.stderr, flush=True)
        except OSError:
            self.handleError(record)


def lines_logged() -> int:
    return _Stderr.lines


def start_logging(verbose: bool = False, as_json: bool = False) -> None:
    handler = _Stderr()
    logger = logging.getLogger("pgsub")
    handler.setFormatter(_Json() if as_json else _Lines("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    logger.handlers = [handler]
    logger.setLevel(logging.DEBUG if verbose else logging.INFO)


def result(value: Any, text: str, as_json: bool, *, verbatim: bool = False) -> None:
    """`verbatim` is for SQL that goes to a file or a pipe, where a function's body must keep its tabs."""
    shown = text if verbatim and not sys.stdout.isatty() else printable(text)
    print(json.dumps(value if isinstance(value, dict) else asdict(value)) if as_json else shown, flush=True)


def note(text: str) -> None:
    print(printable(text), file=sys.stderr)


def fail(error: Error) -> int:
    logger = logging.getLogger("pgsub")
    if any(isinstance(handler.formatter, _Json) for handler in logger.handlers):
        logger.critical("%s", error)
    else:
        note(f"pgsub: error: {error}")
    return error.exit_code


def tell_systemd_ready() -> None:
    if address := os.environ.get("NOTIFY_SOCKET"):
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as notifier, suppress(OSError):
            notifier.sendto(b"READY=1", re.sub("^@", "\0", address))


def require_someone_to_ask(yes: bool) -> None:
    if not yes and not sys.stdin.isatty():
        raise Usage("this command asks first, and there is no terminal to ask on", hint="Pass --yes to go ahead.")


def confirm(question: str, yes: bool) -> None:
    require_someone_to_ask(yes)
    if not yes and not typer.confirm(question, err=True):
        raise Error("nothing was done")
