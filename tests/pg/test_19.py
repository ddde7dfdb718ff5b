"""What is new in PostgreSQL 19. PG19 names the folder of its programs, since no package has them yet."""

import os
from contextlib import ExitStack
from pathlib import Path

import pytest
from lab import settings_for

from pgsub.sandbox.server import Server

PG19 = os.environ.get("PG19", "")
pytestmark = pytest.mark.skipif(not PG19, reason="PG19 is not set")


@pytest.fixture
def nineteen(monkeypatch):
    monkeypatch.setenv("PATH", PG19 + os.pathsep + os.environ["PATH"])
    with ExitStack() as stack:
        yield lambda **more: stack.enter_context(Server(Path(PG19), settings_for(19) | more))


def test_a_property_graph_moves_with_its_owner_and_grants(nineteen, make_lab):
    lab = make_lab(nineteen(), nineteen())
    lab.source.sql(
        "CREATE TABLE t (id int PRIMARY KEY); CREATE PROPERTY GRAPH g VERTEX TABLES (t)",
        "ALTER PROPERTY GRAPH g OWNER TO pg_monitor; GRANT SELECT ON PROPERTY GRAPH g TO PUBLIC",
    )
    lab.cli("migrate", "--yes")
    facts = "SELECT relowner::regrole::text, relacl::text FROM pg_class WHERE relname = 'g'"
    assert lab.target.rows(facts) == lab.source.rows(facts)


def test_an_excepted_table_stays_behind_and_in_use(nineteen, make_lab):
    lab = make_lab(nineteen(), nineteen())
    lab.source.sql(
        "CREATE TABLE t (id int PRIMARY KEY); CREATE TABLE stays (id int); CREATE PUBLICATION most FOR ALL TABLES EXCEPT (TABLE stays)"
    )
    lab.cli("migrate", "--yes", "--publication", "most")
    lab.source.sql("INSERT INTO stays VALUES (1)")
    assert lab.target.rows("SELECT to_regclass('t')::text, to_regclass('stays')") == [("t", None)]


def test_a_standby_that_cannot_decode_is_refused(nineteen, make_lab):
    primary = nineteen(wal_level="replica")
    lab = make_lab(primary, nineteen())
    lab.source.sql("CREATE TABLE t (id int PRIMARY KEY); CREATE PUBLICATION mine FOR TABLE t")
    settings = settings_for(19) | {"wal_level": "replica", "hot_standby_feedback": "on"}
    with Server(primary.bin, settings).as_standby_of(primary) as standby:
        address = lab.source.on(standby).conninfo
        assert "wal_level" in lab.cli("check", "--source", address, "--publication", "mine", code=3).stdout
    lab.cli("check", "--publication", "mine")
