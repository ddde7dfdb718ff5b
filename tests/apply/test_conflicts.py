"""Conflicts, and the ways out of each."""

import re

import pytest
from lab import until

pytestmark = pytest.mark.long

ROWS = "SELECT id || ':' || code FROM t ORDER BY id"


@pytest.fixture
def lab(lab):
    lab.both(
        "CREATE TABLE t (id int PRIMARY KEY, code text UNIQUE, secret text); CREATE TABLE other (id int PRIMARY KEY)"
    )
    lab.source.sql("INSERT INTO t VALUES (1, 'a'), (2, 'b')")
    return lab


def diverge(lab):
    """One transaction with a duplicate key, a duplicate in another index, and a missing row."""
    lab.target.sql("INSERT INTO t VALUES (3, 'mine'), (9, 'd')", "DELETE FROM t WHERE id = 2")
    lab.source.sql(
        "INSERT INTO other VALUES (1)",
        """INSERT INTO other VALUES (2); INSERT INTO t VALUES (3, 'c', 'hunter2'), (4, 'd', 'hunter2');
           UPDATE t SET code = 'bb' WHERE id = 2; DELETE FROM t WHERE id = 1""",
        "INSERT INTO other VALUES (3)",
    )


SOURCE_WINS, TARGET_WINS = ["2:bb", "3:c", "4:d"], ["3:mine", "9:d"]


def test_a_conflict_stops_at_its_transaction_and_says_all_about_it(lab):
    runner = lab.start()
    diverge(lab)
    said = lab.cli("wait", code=3).stderr
    xid = lab.source.value("SELECT xmin::text FROM t WHERE id = 3")
    lsn = lab.target.value("SELECT final_lsn FROM pgsub.conflict")
    for part in ("public.t", "(id)=(3)", f"transaction {xid}, at {lsn}", "1 insert on public.other", "2 inserts on public.t",
                 "1 delete on public.t", "pgsub resolve --use source", f"pgsub skip {lsn}"):  # fmt: skip
        assert part in said
    assert lab.target.column("SELECT id FROM other") == [1]
    assert runner.poll() is None
    assert "(id)=(3)" in lab.cli("status", code=3).stdout
    assert "hunter2" not in said + lab.log
    lab.target.sql("DELETE FROM t WHERE id IN (3, 9); INSERT INTO t VALUES (2, 'b')")
    lab.assert_equal()
    assert lab.json("status")["conflicts"] == {"duplicate_key": 1}


@pytest.mark.parametrize(("use", "expected"), [("source", SOURCE_WINS), ("target", TARGET_WINS)])
def test_resolve(lab, use, expected):
    lab.start()
    lab.cli("resolve", "--use", use, code=3)
    diverge(lab)
    lab.blocked()
    lab.cli("resolve", "--use", use)
    lab.wait()
    assert lab.target.column(ROWS) == expected
    assert lab.api.status().conflicts == {"duplicate_key": 2, "update_missing": 1}
    lab.target.sql("INSERT INTO other VALUES (4)")
    lab.source.sql("INSERT INTO other VALUES (4)")
    assert "public.other" in lab.blocked().message  # the decision was about that transaction alone


@pytest.mark.parametrize(
    ("on_conflict", "on_missing", "expected"), [("source", "insert", SOURCE_WINS), ("target", "skip", TARGET_WINS)]
)
def test_policies(lab, on_conflict, on_missing, expected):
    lab.start("--on-conflict", on_conflict, "--on-missing", on_missing)
    diverge(lab)
    lab.wait()
    assert lab.target.column(ROWS) == expected
    assert lab.target.column("SELECT key FROM pgsub.conflict ORDER BY key") == ["(id)=(2)", "(id)=(3)", "(id)=(4)"]
    assert lab.api.status().healthy


@pytest.mark.parametrize("on_conflict", ["stop", "source", "target"])
def test_duplicates_deep_in_a_long_run_of_ordered_changes(lab, on_conflict):
    """The server fails while later statements are still being sent. Each row must reach the trigger once, in order."""
    lab.target.sql(
        """CREATE TABLE seen (number serial, id int);
           CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN INSERT INTO seen (id) VALUES (NEW.id); RETURN NULL; END';
           CREATE TRIGGER note AFTER INSERT ON t FOR EACH ROW EXECUTE FUNCTION note()"""
    )
    lab.cli("run", "--endpos", "now")
    taken = [1500, 1501, 1503, 9000, 20000]
    lab.target.sql(f"INSERT INTO t SELECT -n, n FROM unnest(ARRAY{taken}) n", "TRUNCATE seen")
    lab.target.sql("ALTER TABLE t ENABLE REPLICA TRIGGER note")
    lab.source.sql(
        """DO $$ BEGIN FOR top IN 10..20000 BY 5 LOOP
               INSERT INTO t SELECT n, n FROM generate_series(top - 4, top) n; COMMIT; END LOOP; END $$"""
    )
    lab.cli("run", "--endpos", "now", "--no-loop", "--on-conflict", on_conflict, code=3 if on_conflict == "stop" else 0)
    everything = range(6, 20001)
    expected = {"stop": range(6, 1496), "source": everything, "target": [n for n in everything if n not in taken]}
    assert lab.target.column("SELECT id FROM seen ORDER BY number") == list(expected[on_conflict])
    conflicts = taken[:1] if on_conflict == "stop" else taken
    assert sorted(lab.target.column("SELECT key FROM pgsub.conflict")) == sorted(f"(id)=({n})" for n in conflicts)


def test_an_update_that_collides_takes_the_other_row_out(lab):
    lab.start("--on-conflict", "source")
    lab.target.sql("INSERT INTO t VALUES (7, 'x'), (8, 'y')")
    lab.source.sql("UPDATE t SET id = 7, code = 'y' WHERE id = 1")
    lab.assert_equal()


def test_a_delete_of_a_missing_row_passes_and_is_counted(lab):
    lab.start()
    lab.target.sql("DELETE FROM t")
    lab.source.sql("DELETE FROM t")
    lab.assert_equal()
    assert lab.api.status().conflicts == {"delete_missing": 2}


def test_skip_keeps_what_it_dropped_and_needs_no_runner(lab):
    lab.start()
    diverge(lab)
    lsn = re.search(r"pgsub skip (\S+?)\.", lab.blocked().hint)[1]
    lab.stop()
    lab.cli("skip", "0/1", "--yes", code=3)
    lab.cli("skip", lsn, code=2)
    assert "no runner is alive" in lab.cli("skip", lsn, "--yes").stderr
    lab.start()
    assert lab.target.column("SELECT id FROM other ORDER BY id") == [1, 3]
    kept = lab.target.rows("SELECT operation, coalesce(new_row, old_row) ->> 'id' FROM pgsub.skipped ORDER BY number")
    assert kept == [("insert", "2"), ("insert", "3"), ("insert", "4"), ("update", "2"), ("delete", "1")]


def test_a_conflict_in_catch_up_can_be_resolved(lab):
    lab.arm("finishedcopy_stored", "pause")
    lab.run("--table", "t")
    lab.hit("finishedcopy_stored")
    diverge(lab)
    lab.release("finishedcopy_stored")
    lab.blocked()
    lab.api.resolve("source")
    lab.wait()
    assert lab.target.column(ROWS) == SOURCE_WINS


def test_resync_is_served_while_the_stream_is_blocked(lab):
    lab.start()
    diverge(lab)
    lab.blocked()
    lab.cli("resync", "t", "--yes")
    lab.assert_equal()


def test_no_loop_exits_on_the_first_error(lab):
    runner = lab.start("--no-loop")
    diverge(lab)
    assert runner.wait(90) == 3
    assert "(id)=(3)" in lab.problems()


@pytest.mark.parametrize("column", ["varchar(3)", "short", "int", "text CHECK (length(secret) < 4)"])
def test_a_value_that_does_not_fit_stops_the_stream_and_is_not_shown(lab, column):
    lab.target.sql("CREATE DOMAIN short AS varchar(3)", f"ALTER TABLE t DROP secret, ADD secret {column}")
    lab.start()
    lab.source.sql("UPDATE t SET secret = 'hunter2'")
    assert "(id)=(1)" in lab.blocked().message
    assert "hunter2" not in lab.log + lab.problems()


def test_a_failure_at_commit_is_traced_to_its_transaction(lab):
    lab.target.sql(
        """CREATE FUNCTION veto() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN RAISE 'vetoed'; END $$;
           CREATE CONSTRAINT TRIGGER veto AFTER INSERT ON other INITIALLY DEFERRED FOR EACH ROW WHEN (NEW.id = 2)
           EXECUTE FUNCTION veto(); ALTER TABLE other ENABLE ALWAYS TRIGGER veto"""
    )
    lab.cli("run", "--endpos", "now")
    lab.source.sql(*(f"INSERT INTO other VALUES ({n})" for n in (1, 2, 3)))
    lab.run()
    assert "veto() has raised an error" in lab.blocked().message
    assert lab.target.column("SELECT id FROM other") == [1]


def test_a_trigger_that_is_added_on_the_target_sees_the_very_next_changes(lab):
    lab.start()
    lab.source.sql("UPDATE t SET secret = '0'")
    lab.wait()
    lab.target.sql(
        """CREATE TABLE seen (what text);
           CREATE FUNCTION see() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN INSERT INTO seen VALUES (NEW.secret); RETURN NULL; END';
           CREATE TRIGGER see AFTER UPDATE ON t FOR EACH ROW EXECUTE FUNCTION see(); ALTER TABLE t ENABLE REPLICA TRIGGER see"""
    )
    lab.source.sql("UPDATE t SET secret = '1' WHERE id = 1; UPDATE t SET secret = '2' WHERE id = 1")
    until(lambda: lab.target.column("SELECT what FROM seen") == ["1", "2"])


def test_a_column_that_is_retyped_on_the_target_gets_text(lab):
    lab.both("CREATE TABLE n (id int PRIMARY KEY, v int)")
    lab.start()
    lab.source.sql("INSERT INTO n VALUES (0, 1)")
    lab.wait()
    lab.target.sql("ALTER TABLE n ALTER v TYPE real")
    lab.source.sql("INSERT INTO n SELECT g, 1 FROM generate_series(1, 5000) g")
    lab.wait()
    assert lab.target.column("SELECT DISTINCT v FROM n") == [1.0]
    lab.source.sql("INSERT INTO n VALUES (-1, 16777216)", "INSERT INTO n VALUES (-2, -16777217)")
    assert "would round" in lab.blocked().message
    assert lab.target.column("SELECT id FROM n WHERE id < 0") == [-1]
    lab.target.sql("ALTER TABLE n ALTER v TYPE int")
    lab.assert_equal()


def test_a_row_without_its_large_value_among_many_inserts_is_explained(lab):
    lab.both("CREATE TABLE wide (id int PRIMARY KEY, v text); ALTER TABLE wide ALTER v SET STORAGE EXTERNAL")
    lab.source.sql(
        "INSERT INTO wide VALUES (-1, repeat('x', 9000)); CREATE PUBLICATION p FOR TABLE wide WHERE (id > 0)"
    )
    lab.start("--publication", "p")
    lab.source.sql(
        "INSERT INTO wide SELECT g, repeat('x', 100) FROM generate_series(2, 9000) g; UPDATE wide SET id = 1 WHERE id = -1"
    )
    assert "left a large value out" in lab.blocked().message
