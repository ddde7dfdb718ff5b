"""The row loop in use: the compiled one where it was built, else the Python one."""

import os
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING

from pgsub.pg.protocol import rows

COMPILED = not os.environ.get("PGSUB_PURE_PYTHON") and find_spec("pgsub.pg.protocol._rows") is not None

if COMPILED and not TYPE_CHECKING:
    rows = import_module("pgsub.pg.protocol._rows")

pull = rows.pull
push = rows.push
scan = rows.scan
skip = rows.skip
unstream = rows.unstream
route = rows.route
census = rows.census
fold = rows.fold
around_moves = rows.around_moves
changes = rows.changes
copy_data = rows.copy_data
arrays = rows.arrays
