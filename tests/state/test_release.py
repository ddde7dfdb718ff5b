"""Today's code continues what each release has left in both databases. The release's own code makes each state."""

import shlex
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import psycopg
import pytest
from lab import until

RELEASES = {1: "b0d6b68", 2: "76708e9"}  # by their formats
TABLE = "CREATE TABLE t (id serial PRIMARY KEY, v int); INSERT INTO t (v) VALUES (1), (2)"
INSERT = "INSERT INTO t (v) VALUES (0)"


@pytest.fixture(scope="session", params=RELEASES)
def format_(request):
    return request.param


@pytest.fixture(scope="session")
def released_source(tmp_path_factory, format_):
    folder, root = tmp_path_factory.mktemp("release"), Path(__file__).parents[2]
    try:
        archive = subprocess.run(
            ["git", "archive", RELEASES[format_], "src"], cwd=root, capture_output=True, check=True
        )
    except (FileNotFoundError, subprocess.CalledProcessError):
        pytest.skip("needs the git history")
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=folder, check=True)
    subprocess.run([sys.executable, "-m", "compileall", "-q", folder], check=True)
    return folder / "src"


@pytest.fixture
def release(lab, released_source):
    """Inside, the lab's commands are the release's, and its runner is killed at the end. `lab.api` is always today's."""

    @contextmanager
    def running():
        today = lab.env
        lab.env = today | {"PYTHONPATH": str(released_source), "PGSUB_PURE_PYTHON": "1"}
        where = [sys.executable, "-c", "import pgsub; print(pgsub.__file__)"]
        assert subprocess.check_output(where, env=lab.environment(), text=True).startswith(str(released_source))
        yield
        lab.stop(signal.SIGKILL)
        lab.env = today

    return running


def assert_fenced(db):
    with pytest.raises(psycopg.errors.ReadOnlySqlTransaction):
        db.sql("DELETE FROM t WHERE false")


def assert_same_schema(lab):
    assert lab.target.schema(lab.target.server.bin) == lab.source.schema(lab.target.server.bin)


def test_half_a_copy_keeps_its_chunks_and_gets_its_indexes_and_keys(lab, release):
    lab.source.sql(
        TABLE,
        """CREATE TABLE big (id int PRIMARY KEY, t int REFERENCES t, pad text) WITH (fillfactor = 10);
           INSERT INTO big SELECT g, 1, repeat('x', 300) FROM generate_series(1, 12000) g; CREATE INDEX ON big (t)""",
    )
    with release():
        lab.arm("chunk_committed", "pause")
        lab.run("--jobs", "1")
        lab.hit("chunk_committed")
    lab.release("chunk_committed")
    assert lab.target.value("SELECT count(*) FROM pgsub.todo") > 0
    assert 0 < lab.target.value("SELECT count(*) FROM big") < 12000
    copied_by = lab.target.value("SELECT xmin::text FROM big WHERE id = 3")
    lab.source.sql("DELETE FROM big WHERE id = 1; UPDATE big SET id = -id WHERE id IN (2, 12000)")
    lab.start()
    lab.assert_equal()
    assert lab.target.value("SELECT xmin::text FROM big WHERE id = 3") == copied_by
    assert_same_schema(lab)


def test_its_event_triggers_are_followed_and_dropped(lab, release):
    lab.source.sql(TABLE)
    with release():
        lab.cli("run", "--follow-ddl", "--endpos", "now")
    lab.source.sql("ALTER TABLE t ADD w int DEFAULT 5", INSERT, "CREATE TABLE u (id int PRIMARY KEY)")
    lab.start("--follow-ddl")
    lab.source.sql("ALTER TABLE t RENAME w TO x; CREATE INDEX ON t (x)", INSERT, "INSERT INTO u VALUES (1)")
    lab.assert_equal()
    assert lab.api.verify().equal
    lab.api.drop()
    assert lab.source.column("SELECT evtname FROM pg_event_trigger") == []
    assert_same_schema(lab)


def test_its_request_to_add_a_table_is_served(lab, release):
    lab.source.sql(TABLE, "CREATE TABLE u (id int PRIMARY KEY); INSERT INTO u VALUES (1)")
    with release():
        lab.cli("run", "--table", "t", "--endpos", "now")
        lab.cli("add", "u")
    assert lab.target.value("SELECT count(*) FROM pgsub.request") == 1
    lab.start()
    lab.assert_equal()


def test_check_and_status_leave_its_state_as_it_is(lab, release, format_):
    lab.source.sql(TABLE)
    with release():
        lab.cli("run", "--no-loop", "--endpos", "now")
    lab.source.sql("ALTER TABLE t ADD later int")
    assert "lacks column later" in lab.problems()
    assert any("lacks column later" in finding.message for finding in lab.api.check().findings)
    assert lab.target.value("TABLE pgsub.format") == format_
    lab.cli("migrate", "--yes")
    assert lab.target.rows("INSERT INTO t (later) VALUES (7) RETURNING id, later") == [(3, 7)]


def test_its_conflict_is_shown_and_resolved(lab, release):
    lab.source.sql(TABLE)
    with release():
        lab.cli("run", "--endpos", "now")
        lab.target.sql("INSERT INTO t VALUES (3, -1)")
        lab.source.sql(INSERT, INSERT)
        lab.cli("run", "--no-loop", "--endpos", "now", code=3)
    assert "(id)=(3)" in lab.cli("status", code=3).stdout
    lab.cli("resolve", "--use", "source")
    lab.start()
    lab.assert_equal()
    assert lab.json("status")["conflicts"]["duplicate_key"] >= 1


@pytest.mark.parametrize("command", ["cutover", "rollback"])
def test_its_standing_fence_is_finished_or_lifted(lab, release, format_, command):
    lab.source.sql(TABLE)
    with release():
        lab.run()
        until(lambda: lab.states() == {"public.t": "r"})
        lab.arm("cutover_fenced" if format_ == 1 else "cutover_decided", "kill")  # after which it stays
        lab.cli("cutover", "--yes", code=-signal.SIGKILL)
    assert_fenced(lab.source)
    assert "fenced" in lab.problems()
    lab.run()
    lab.cli(command, "--yes")
    if command == "cutover":
        assert lab.source.digests() == lab.target.digests()
        lab.target.sql(INSERT)
        assert_fenced(lab.source)
    else:
        lab.source.sql(INSERT)
        lab.assert_equal()
    lab.cli("drop", "--yes", "--lift-fence")
    lab.source.sql(INSERT)
    assert lab.source.column("SELECT tgname FROM pg_trigger WHERE NOT tgisinternal") == []


@pytest.mark.long
def test_its_server_that_is_half_cut_over_is_finished(make_lab, own_server, released_source, format_):
    if format_ == 1:
        pytest.skip("it moved no whole server")
    lab = make_lab(own_server(), own_server())
    databases = [lab.source, lab.source.on(lab.source.server, "postgres")]
    for db in databases:
        db.sql(TABLE)
    today, lab.env = lab.env, lab.env | {"PYTHONPATH": str(released_source), "PGSUB_PURE_PYTHON": "1"}
    lab.arm("cutover_first_done", "kill")
    lab.cli("migrate", "--all-databases", "--reverse", "--yes", code=-signal.SIGKILL)
    lab.env = today
    lab.cli("cutover", "--all-databases", "--reverse", "--yes")
    for db in databases:
        assert_fenced(db)
        db.on(lab.target.server).sql(INSERT)
    lab.cli("rollback", "--all-databases", "--yes")
    assert [db.value("SELECT count(*) FROM t") for db in databases] == [3, 3]


def test_its_reverse_subscription_streams_and_rolls_back(lab, release):
    lab.source.sql(TABLE)
    with release():
        lab.run()
        until(lambda: lab.states() == {"public.t": "r"})
        reverse = lab.json("cutover", "--reverse", "--yes")["reverse_command"]
    lab.target.sql(INSERT)
    lab.run(*shlex.split(reverse)[2:])
    until(lambda: lab.source.value("SELECT count(*) FROM t") == 3)
    assert_fenced(lab.source)
    lab.target.sql(INSERT)
    lab.cli("rollback", "--yes")
    assert lab.source.digests() == lab.target.digests()
    lab.source.sql(INSERT)
    assert_fenced(lab.target)
