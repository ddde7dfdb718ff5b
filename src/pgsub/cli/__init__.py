"""The command line: arguments in, text out."""

import re
import sys

import typer
from setproctitle import setproctitle

from pgsub.cli.commands import app
from pgsub.cli.output import fail
from pgsub.errors import Usage, explain


def main() -> None:
    # A connection string among the arguments may hold a password, which `ps` would show.
    setproctitle(" ".join(["pgsub", *(word for word in sys.argv[1:2] if word.isalpha())]))
    try:
        sys.exit(app(prog_name="pgsub", standalone_mode=False))
    except (KeyboardInterrupt, typer.Abort):
        sys.exit(1)
    except BrokenPipeError:
        sys.exit(1)
    except Exception as error:
        if hasattr(error, "format_message"):  # the parser's, which may quote a misplaced connection string
            message = re.sub(r"(?<=password=)('.*'|\S+)|(?<=:)(?!//)[^\s]*(?=@)", "***", error.format_message())
            error = Usage(message, hint="See: pgsub --help")
        sys.exit(fail(explain(error)))
