"""The sdist and the wheel install and run outside the checkout."""

import ctypes.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from lab import need

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def sdist(tmp_path_factory):
    folder = tmp_path_factory.mktemp("package")
    shutil.copytree(ROOT, folder / "tree", ignore=shutil.ignore_patterns(".*", "build", "*.so", "*.egg-info"))
    subprocess.run([sys.executable, "-m", "build", "--sdist", "--outdir", folder, folder / "tree"], check=True)
    return next(folder.glob("*.tar.gz"))


@pytest.mark.parametrize(("compiler", "loop"), [({"CFLAGS": "-O0"}, "compiled"), ({"CC": "/nonexistent"}, "Python")])
@pytest.mark.long
def test_a_wheel_from_the_sdist_replicates(lab, sdist, tmp_path, compiler, loop):
    install = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-cache-dir",
        "--target",
        tmp_path / "site",
        sdist,
    ]
    subprocess.run(install, env=os.environ | compiler, check=True)
    assert (tmp_path / "site" / "pgsub" / "py.typed").exists()
    lab.env["PYTHONPATH"] = str(tmp_path / "site")
    assert f"row loop: {loop}" in lab.cli("--version").stdout
    lab.source.sql("CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (1)")
    lab.start("--follow-ddl")
    lab.source.sql("INSERT INTO t VALUES (2)")
    lab.assert_equal()


def test_the_systems_libpq_serves(lab):
    need(ctypes.util.find_library("pq"), "the system's libpq")
    lab.env["PSYCOPG_IMPL"] = "python"
    lab.source.sql("CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (1)")
    lab.start()
    lab.source.sql("INSERT INTO t VALUES (2)")
    lab.assert_equal()


def test_check_names_the_slow_loop(lab):
    lab.env["PGSUB_PURE_PYTHON"] = "1"
    assert "not compiled" in lab.cli("check").stdout


@pytest.mark.parametrize("home", [None, "closed"])
def test_a_user_without_a_home_finds_the_programs_on_the_path(lab, tmp_path, monkeypatch, home):
    if os.geteuid():
        pytest.skip("only root can become another user")
    (tmp_path / "closed").mkdir(0o700)
    monkeypatch.delenv("HOME")
    for name, value in {"PATH": lab.source.server.bin, "HOME": home and tmp_path / home}.items():
        if value:
            monkeypatch.setenv(name, str(value))
    script = """import os; from pgsub.pg import programs; programs.find(["pg_dump"], [18])
os.setuid(54321); print(programs.find(["pg_dump"], [18]))"""
    found = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert found.stdout.strip() == str(lab.source.server.bin)


@pytest.mark.long
def test_the_example_moves_a_database(lab):
    lab.source.sql("CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (1)")
    addresses = lab.source.conninfo, lab.target.conninfo
    subprocess.run([sys.executable, ROOT / "examples" / "migrate.py", *addresses], check=True, timeout=120)
    lab.target.sql("INSERT INTO t VALUES (2)")
    assert lab.target.column("SELECT id FROM t ORDER BY 1") == [1, 2]


def test_run_does_not_load_the_other_commands(lab):
    lab.source.sql("CREATE TABLE item (id int PRIMARY KEY)")
    lab.env["PYTHONPROFILEIMPORTTIME"] = "1"
    loaded = {line.split()[-1] for line in lab.cli("run", "--endpos", "now").stderr.splitlines()}
    assert "pgsub.runner.launcher" in loaded
    assert loaded.isdisjoint({"pgsub.api", "pgsub.move.verify", "pgsub.move.check"})
