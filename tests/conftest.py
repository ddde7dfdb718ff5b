import itertools
import signal
import subprocess
import tempfile
from contextlib import ExitStack
from functools import cache
from pathlib import Path

import pytest
import selection
from forks import ForkServer
from hypothesis import HealthCheck, settings
from lab import SETTINGS, Db, Lab, need, settings_for

from pgsub.sandbox.server import Server, find_programs

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it, and so would its children
numbers = itertools.count()
TRANSLATED = Path("/usr/lib/postgresql/15/bin")  # Debian's build. Those from conda-forge speak English alone.


def pytest_addoption(parser):
    parser.addoption("--pairs", default="18:18,14:18", help="source:target versions for the cases")
    parser.addoption("--quick", action="store_true", help="run only a share of the tests that are marked long")
    turns = range(selection.TURNS)
    parser.addoption("--turn", type=int, choices=turns, default=selection.turn_of_the_commit(), help="which share")


def pytest_collection_modifyitems(config, items):
    if config.getoption("quick"):
        items[:] = selection.quick(items, config.getoption("turn"))


def pytest_terminal_summary(config, terminalreporter):
    if config.getoption("quick"):
        terminalreporter.write_line(f"to run the same tests: --quick --turn {config.getoption('turn')}")


@pytest.fixture(scope="session")
def new_server():
    """Makes a server that is not started yet. Copying a data folder takes a tenth of initdb's time."""
    with ExitStack() as stack:

        @cache
        def template(major):
            stack.push(server := Server(find_programs(major))).initdb()
            return server

        def make(major=18, **more):
            server = Server(template(major).bin, settings_for(major) | more)
            subprocess.run(["cp", "-a", template(major).data, server.data], check=True)
            return server

        yield make


@pytest.fixture(scope="session")
def shared_server(new_server):
    """Servers that tests share, by side and version. Each test has databases of its own in them."""
    with ExitStack() as stack:
        yield cache(lambda _side, major: stack.enter_context(new_server(major)))


@pytest.fixture
def own_server(new_server):
    """Starts a server that the test may crash or reconfigure."""
    with ExitStack() as stack:
        yield lambda major=18, **more: stack.enter_context(new_server(major, **more))


@pytest.fixture(scope="session")
def built_locales():
    with tempfile.TemporaryDirectory(prefix="pgsub-") as folder:
        Path(folder).chmod(0o755)
        yield Path(folder)


@pytest.fixture
def locale(built_locales, monkeypatch):
    """Builds a locale for the servers that start afterwards, and returns its name: own_server(lc_monetary=locale("ja_JP"))"""

    def build(name):
        need(Path("/usr/share/i18n/locales", name).exists(), "the system's locale sources")
        if not (built := built_locales / f"{name}.UTF-8").exists():
            subprocess.run(["localedef", "-i", name, "-f", "UTF-8", built], check=True)
        monkeypatch.setenv("LOCPATH", str(built_locales))
        return built.name

    return build


@pytest.fixture
def translated_server(locale):
    """Starts a server of version 15 whose messages are in the language of a locale, such as "de_DE"."""
    need((TRANSLATED / "postgres").exists(), "Debian's postgresql-15, which has translations")
    with ExitStack() as stack:
        yield lambda name: stack.enter_context(Server(TRANSLATED, SETTINGS | {"lc_messages": locale(name)}))


@pytest.fixture(scope="session")
def forks():
    with ForkServer() as server:
        yield server


@pytest.fixture
def make_lab(shared_server, own_server, forks, tmp_path):
    """Each side is a version, or a server."""
    labs = []

    def make(source=18, target=18, database=""):
        number = next(numbers)
        sides = {"source": source, "target": target}
        dbs = [
            Db(shared_server(side, each) if isinstance(each, int) else each, f"{side}{number}", database)
            for side, each in sides.items()
        ]
        (folder := tmp_path / str(number)).mkdir()
        labs.append(Lab(*dbs, folder, forks))
        return labs[-1]

    yield make
    for lab in labs:
        lab.close()
        print(lab.log)
        assert "Traceback" not in lab.log
        assert "internal error" not in lab.log


@pytest.fixture
def lab(make_lab):
    return make_lab()
