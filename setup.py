"""Builds the compiled row loop. It is optional: without a C compiler the Python path serves."""

from Cython.Build import cythonize
from setuptools import Extension, setup

extensions = cythonize([Extension("pgsub.pg.protocol._rows", ["src/pgsub/pg/protocol/_rows.pyx"])], build_dir="build")
for extension in extensions:
    extension.optional = True  # cythonize does not carry this over
setup(ext_modules=extensions)
