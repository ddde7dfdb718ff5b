"""Builds the compiled row loop. It is optional: without a C compiler the Python path serves.

Each version of Python has a wheel of its own. Built for the stable ABI, the loop takes 1.5 to 2 times as long.
"""

import os

from Cython.Build import cythonize
from setuptools import Extension, setup

extensions = cythonize([Extension("pgsub.pg.protocol._rows", ["src/pgsub/pg/protocol/_rows.pyx"])], build_dir="build")
for extension in extensions:
    extension.optional = True  # cythonize does not carry this over
# psycopg[binary] brings a libpq of its own. A packager sets this variable to use the system's.
psycopg = "psycopg" if os.environ.get("PGSUB_SYSTEM_LIBPQ") else "psycopg[binary]"
setup(
    ext_modules=extensions,
    install_requires=[
        "prometheus-client>=0.20",
        f"{psycopg}>=3.2.3",
        "rich>=13.7",
        "setproctitle>=1.3",
        "sqlglot>=27",
        "typer>=0.16,<0.29",  # later ones load pydantic, which adds a quarter to every command's start
    ],
)
