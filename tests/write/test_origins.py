"""--origin none, and the marks by which a subscriber tells what pgsub has written."""

import signal

import pytest
from lab import Lab, until

pytestmark = pytest.mark.long

VISIT = "CREATE TABLE visit (page text); ALTER TABLE visit REPLICA IDENTITY FULL"  # An echo would double a row.
ITEM = "CREATE TABLE item (id int PRIMARY KEY, v text); INSERT INTO item VALUES (1, 'copied')"
NONE = ("--origin", "none", "--no-copy-data")
LARGE = "INSERT INTO visit SELECT '{}' FROM generate_series(1, 20000)"  # which the source streams in progress


def pages(db):
    return dict(db.rows("SELECT page, count(*) FROM visit GROUP BY 1"))


def origins(db):
    return db.column("SELECT roname FROM pg_replication_origin WHERE roname ~ '^pgsub'")


def without_superuser(db):
    role = f"mover_{db.name}"
    db.sql(f"CREATE ROLE {role} LOGIN REPLICATION", f"ALTER DATABASE {db.name} OWNER TO {role}")
    db.user = role


@pytest.fixture
def way_back(tmp_path):
    labs = []

    def make(lab):
        (folder := tmp_path / "back").mkdir()
        labs.append(Lab(lab.target, lab.source, folder, lab.forks))
        return labs[-1]

    yield make
    for lab in labs:
        lab.stop(signal.SIGKILL)
        print(lab.log)
        assert "Traceback" not in lab.log


@pytest.mark.parametrize(("major", "is_superuser"), [(14, False), (14, True), (18, False), (18, True)])
def test_two_servers_take_writes_and_nothing_comes_back(make_lab, way_back, major, is_superuser):
    there = make_lab(major, major)
    back = way_back(there)
    for db in (there.source, there.target):
        if not is_superuser:
            without_superuser(db)
        db.sql(VISIT, user=db.user)
    there.start(*NONE, "--writers", "2")
    back.start(*NONE)
    message = "SELECT pg_logical_emit_message({}, 'application', 'hello')"
    there.source.sql("INSERT INTO visit VALUES ('gone')")
    there.wait()
    back.stop()
    there.source.sql(f"TRUNCATE visit; {LARGE.format('here')}")  # whose first record on the target has no origin
    there.wait()
    back.start()
    there.wait()
    there.target.sql(message.format("false"), f"{message.format('true')}; {LARGE.format('there')}")
    back.wait()
    there.source.sql("INSERT INTO visit VALUES ('last')")
    there.wait()
    back.wait()
    back.stop(signal.SIGKILL)  # Its successor has the source prove a history that ends with a passed-over commit.
    back.start()
    there.wait()
    assert pages(there.source) == pages(there.target) == {"here": 20000, "there": 20000, "last": 1}
    assert there.api.status().healthy
    assert "someone else" not in there.log + back.log


@pytest.mark.parametrize("is_superuser", [False, True])
def test_a_copy_its_catch_up_and_a_repair_are_passed_over(make_lab, is_superuser):
    first = make_lab(14, 14)
    second = make_lab(14, 18)
    second.source = first.target
    if not is_superuser:
        without_superuser(first.target)
    first.source.sql(ITEM)
    for db in (first.target, second.target):
        db.sql("CREATE TABLE item (id int PRIMARY KEY, v text)", user=db.user)
    second.cli("run", *NONE, "--endpos", "now")
    first.arm("finishedcopy_stored", "pause")
    first.run()
    first.hit("finishedcopy_stored")
    first.source.sql("INSERT INTO item VALUES (2, 'caught up')")
    first.release("finishedcopy_stored")
    first.wait()
    first.target.sql("INSERT INTO item VALUES (3, 'local')")
    first.api.verify(repair=True)
    first.assert_equal()
    second.start()  # by when the origins of the copy and the repair are dropped
    assert second.target.rows("TABLE item") == [(3, "local")]


def test_a_built_in_subscription_and_pgsub_pass_over_each_other(make_lab, own_server):
    lab = make_lab(16, own_server(18, track_commit_timestamp="on"))
    lab.both(VISIT)
    lab.target.sql("CREATE PUBLICATION back FOR TABLE visit")
    create = f"CREATE SUBSCRIPTION back CONNECTION '{lab.target.conninfo}' PUBLICATION back"
    lab.source.sql(f"{create} WITH (copy_data = false)")
    try:
        assert "would bring the source's own changes back" in lab.cli("check", *NONE, code=3).stdout
        lab.cli("run", *NONE, "--endpos", "now", code=3)
        lab.source.sql("ALTER SUBSCRIPTION back SET (origin = none)")
        lab.cli("run", *NONE, "--endpos", "now")
        before = lab.source.value("SELECT clock_timestamp()")
        lab.source.sql("INSERT INTO visit VALUES ('here')")
        after = lab.source.value("SELECT clock_timestamp()")
        lab.cli("run", "--endpos", lab.source.value("SELECT pg_current_wal_lsn()::text"))  # so no later commit joins it
        assert before <= lab.target.value("SELECT pg_xact_commit_timestamp(xmin) FROM visit") <= after
        lab.start()
        lab.target.sql("INSERT INTO visit VALUES ('there')")
        until(lambda: "there" in pages(lab.source))
        lab.wait()
        assert pages(lab.source) == pages(lab.target) == {"here": 1, "there": 1}
    finally:
        lab.source.sql("DROP SUBSCRIPTION back")


def test_no_origin_is_left_behind(make_lab, own_server):
    lab = make_lab(18, own_server())
    lab.source.sql(ITEM)
    lab.start()
    until(lambda: len(origins(lab.target)) == 1, "the copy's origin to be dropped")
    lab.stop()
    assert not origins(lab.target)
    lab.start()
    lab.stop(signal.SIGKILL)
    assert origins(lab.target)
    lab.cli("drop", "--yes")
    assert not origins(lab.target)


@pytest.mark.parametrize("most", [0, 1])
def test_a_target_without_a_free_origin(make_lab, own_server, most):
    lab = make_lab(18, own_server(max_active_replication_origins=most))
    lab.source.sql(ITEM)
    lab.start("--origin", "none")
    lab.source.sql("UPDATE item SET v = 'streamed'")
    lab.assert_equal()
    assert "no replication origin to spare" in lab.log
    assert len(origins(lab.target)) == most
    if not most:
        lab.stop()
        lab.target.sql("SELECT pg_create_logical_replication_slot('of_a_built_in', 'pgoutput')")
        assert "max_active_replication_origins" in lab.cli("run", "--endpos", "now", "--no-loop", code=3).stderr


def test_origin_none_is_refused_where_it_cannot_hold(make_lab):
    lab = make_lab(13, 18)
    lab.source.sql(ITEM)
    lab.cli("run", "--origin", "some", code=2)
    lab.cli("run", "--origin", "none", "--follow-ddl", code=2)
    assert "version 14 or later" in lab.cli("run", "--origin", "none", code=3).stderr
    lab.cli("run", "--endpos", "now")
    lab.cli("run", "--origin", "any", "--endpos", "now")
    assert "contradicts" in lab.cli("run", "--origin", "none", code=3).stderr
