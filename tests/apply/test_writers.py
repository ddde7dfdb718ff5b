"""Several writers: each change takes effect once, whatever comes between their commits."""

import signal
from uuid import UUID

import pytest
from hypothesis import given
from hypothesis import strategies as st
from lab import until

import pgsub
from pgsub.apply.shares import Rule
from pgsub.pg.protocol import pgoutput as pg

TABLES = """
    CREATE TABLE items (id int PRIMARY KEY, code int UNIQUE, n int);
    INSERT INTO items SELECT g, g, 0 FROM generate_series(1, 2000) g;
    CREATE TABLE tokens (id uuid, name text, PRIMARY KEY (id, name));
    CREATE TABLE ledger (n int); ALTER TABLE ledger REPLICA IDENTITY FULL"""
# Any part of this that is written twice stops the stream or shows in the ledger.
WORK = """
    UPDATE items SET n = n + 1;
    INSERT INTO items SELECT g, g, 0 FROM generate_series((SELECT max(id) + 1 FROM items), (SELECT max(id) + 500 FROM items)) g;
    INSERT INTO tokens SELECT gen_random_uuid(), E'a\\\\\\t\\u00e4' || g FROM generate_series(1, 500) g;
    INSERT INTO ledger SELECT g % 7 FROM generate_series(1, 500) g"""
TRANSACTIONS = "SELECT count(DISTINCT xmin::text) FROM {}"
SHARES = "SELECT count(*) FROM pgsub.share"


def subscribed(lab, tables=TABLES, on_target=""):
    lab.both(tables)
    lab.target.sql(on_target or "SELECT")
    lab.cli("run", "--no-copy-data", "--endpos", "now")
    return lab


def interrupted(lab, writers="3"):
    """Leave one share of a batch committed."""
    lab.source.sql(WORK)
    lab.arm("share_committed", "pause")
    lab.run("--writers", writers)
    lab.hit("share_committed")
    lab.stop(signal.SIGKILL)
    lab.release("share_committed")
    assert lab.target.value(SHARES) == 1
    assert 0 < lab.target.value("SELECT count(*) FROM tokens") < 500


def assert_finished(lab, *flags):
    lab.cli("run", "--endpos", "now", *flags)
    assert lab.source.digests() == lab.target.digests()
    assert lab.target.value(SHARES) == 0
    assert lab.target.value("SELECT count(*) FROM pgsub.conflict") == 0


def test_a_large_batch_has_several_writers_and_a_small_one_has_one(lab):
    subscribed(lab).source.sql(WORK)
    assert_finished(lab, "--writers", "3")
    assert lab.target.value(TRANSACTIONS.format("items")) == 3
    lab.source.sql("UPDATE items SET n = -1 WHERE id % 5 = 0")
    assert_finished(lab, "--writers", "3")
    assert lab.target.value(TRANSACTIONS.format("items WHERE n = -1")) == 1


@pytest.mark.long
@pytest.mark.parametrize("writers", ["1", "2", "5"])
def test_any_number_of_writers_finishes_an_interrupted_batch(lab, writers):
    interrupted(subscribed(lab))
    lab.source.sql(WORK)
    assert_finished(lab, "--writers", writers)


def test_an_interrupted_batch_is_finished_in_the_text_format_and_past_the_end_position(lab):
    position = subscribed(lab).source.value("SELECT pg_current_wal_flush_lsn()")
    interrupted(lab)
    lab.target.sql("ALTER TABLE items ALTER id TYPE int8")
    lab.cli("run", "--endpos", position)
    assert lab.source.digests() == lab.target.digests()


@pytest.mark.long
def test_a_conflict_in_a_missing_share_is_reported_and_resolved(lab):
    interrupted(subscribed(lab))
    absent = lab.target.value("SELECT min(g) FROM generate_series(2001, 2500) g WHERE g NOT IN (SELECT id FROM items)")
    lab.target.sql(f"INSERT INTO items VALUES ({absent}, -1, -1)")
    lab.run("--writers", "2")
    assert f"(id)=({absent})" in str(lab.blocked())
    lab.target.sql(f"DELETE FROM items WHERE id = {absent}")
    lab.stop()
    lab.cli("run", "--endpos", "now")
    assert lab.source.digests() == lab.target.digests()


@pytest.mark.long
def test_nothing_takes_an_interrupted_batch_for_applied(lab):
    interrupted(subscribed(lab))
    assert lab.api.status().lag_bytes > 0
    with pytest.raises(pgsub.Error):
        lab.wait(1)
    with pytest.raises(pgsub.Error):
        lab.api.verify()
    lab.api.resync("ledger")
    lab.start()
    assert lab.api.verify().equal
    lab.assert_equal()


@pytest.mark.long
def test_a_cutover_finishes_an_interrupted_batch(lab):
    interrupted(subscribed(lab))
    lab.cli("cutover", "--yes")
    assert lab.source.digests() == lab.target.digests()


@pytest.mark.long
@pytest.mark.parametrize("fault", ["crash", "writer", "apply"])
def test_the_target_fails_between_the_commits(make_lab, own_server, fault):
    lab = subscribed(make_lab(target=own_server()))
    lab.source.sql(WORK)
    lab.arm("share_committed", "pause")
    lab.run("--writers", "3")
    lab.hit("share_committed")
    if fault == "crash":
        lab.target.sql("CHECKPOINT")
        lab.target.server.stop("immediate")
        lab.target.server.start()
    else:
        backends = f"FROM pg_stat_activity WHERE application_name LIKE 'pgsub default {fault}%'"
        lab.target.sql(f"SELECT pg_terminate_backend(pid) {backends}")
    lab.release("share_committed")
    lab.assert_equal()


@pytest.mark.long
def test_a_successor_ends_the_writers_of_a_runner_that_has_lost_its_lock(lab):
    subscribed(lab).source.sql(WORK)
    lab.arm("share_committed", "pause")
    lab.run("--writers", "3")
    lab.hit("share_committed")
    lab.target.sql("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE application_name ~ 'default apply'")
    assert_finished(lab)
    lab.release("share_committed")
    lab.source.sql(WORK)
    lab.assert_equal()


@pytest.mark.long
@pytest.mark.parametrize(
    "change",
    [
        "UPDATE items SET code = -code WHERE id > 1000; UPDATE items SET code = code + 1000 WHERE id <= 1000",
        "UPDATE items SET code = -id WHERE id > 1000; UPDATE items SET code = 2001 - id WHERE id <= 1000",
        "UPDATE items SET id = -id; INSERT INTO ledger SELECT generate_series(1, 1000)",
        "UPDATE items SET n = 1; TRUNCATE tokens; UPDATE items SET n = 2",
    ],
)
def test_changes_that_depend_on_each_other(lab, change):
    subscribed(lab).source.sql(change)
    assert_finished(lab, "--writers", "4")


@pytest.mark.long
@pytest.mark.parametrize("end", ["SELECT", "TRUNCATE ledger", "UPDATE wide SET id = -id WHERE id < 50"])
def test_a_transaction_of_several_segments(lab, end):
    subscribed(lab, f"{TABLES}; CREATE TABLE wide (id int PRIMARY KEY, pad text)")
    lab.source.sql(f"INSERT INTO wide SELECT g, repeat('x', 1900) FROM generate_series(1, 10000) g; {end}")
    if end == "SELECT":
        lab.arm("share_committed", "kill")
    lab.start("--writers", "2")
    lab.assert_equal()
    assert (lab.target.value(TRANSACTIONS.format("wide")) > 1) or end != "SELECT"


def test_a_table_whose_trigger_fires_has_one_writer(lab):
    trigger = """CREATE FUNCTION nothing() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NULL; END';
                 CREATE TRIGGER nothing AFTER INSERT ON ledger FOR EACH ROW EXECUTE FUNCTION nothing();
                 ALTER TABLE ledger ENABLE REPLICA TRIGGER nothing"""
    subscribed(lab, on_target=trigger).source.sql(WORK)
    lab.arm("share_committed", "kill")
    assert_finished(lab, "--writers", "3", "--no-loop")
    assert not (lab.folder / "share_committed.hit").exists()


@pytest.mark.long
def test_a_lock_is_waited_for_by_one_writer(lab):
    subscribed(lab).source.sql(WORK)
    with lab.target.holding("SELECT FROM items WHERE id = 1 FOR UPDATE"):
        lab.run("--writers", "3")
        waits = "SELECT FROM pg_stat_activity WHERE application_name ~ 'default apply' AND wait_event_type = 'Lock'"
        until(lambda: lab.target.rows(waits))
        assert lab.target.value("SELECT count(*) FROM tokens") == 0
    lab.assert_equal()


@pytest.mark.long
def test_migrate_has_several_writers_by_default(make_lab):
    lab = subscribed(make_lab(13, 13))
    lab.source.sql(WORK)
    lab.arm("share_committed", "kill")
    lab.cli("migrate", "--yes", "--no-copy-data", "--accept-differences")
    assert (lab.folder / "share_committed.hit").exists()
    assert lab.source.digests() == lab.target.digests()


@pytest.mark.long
def test_schema_changes_are_followed_behind_an_interrupted_batch(lab):
    lab.source.sql(TABLES)
    lab.cli("run", "--follow-ddl", "--endpos", "now")
    interrupted(lab)
    lab.source.sql(
        "ALTER TABLE items DROP code", "UPDATE items SET n = 5", "ALTER TABLE items ADD m int; UPDATE items SET m = id"
    )
    lab.cli("run", "--endpos", "now", "--writers", "2")
    lab.assert_same_database()


@pytest.mark.parametrize("command", [["run"], ["migrate", "--yes"]])
def test_a_wrong_number_of_writers(lab, command):
    assert "--writers must be from 1 to 64" in lab.cli(*command, "--writers", "0", code=2).stderr
    assert not lab.slots()


@given(st.lists(st.tuples(st.integers(-(2**63), 2**63 - 1), st.uuids(), st.text()), min_size=1), st.integers(0, 13))
def test_a_share_is_the_same_in_both_formats(keys, grain):
    columns = {"n": 20, "u": 2950, "s": 25}
    attributes = tuple(pg.Attribute(True, name.encode(), oid, -1) for name, oid in columns.items())
    relation = pg.Relation(1, b"public", b"t", pg.Identity.DEFAULT, attributes)

    def shares(rows, binary):
        messages = [pg.encode_insert(1, row) for row in rows]
        dealt = Rule(0, list(columns), grain).deal(messages, relation, "utf-8", binary, 5)
        return [[messages.index(message) for message in share] for share in dealt]

    as_text = shares([[str(value).encode() for value in key] for key in keys], False)
    assert as_text == shares([[n.to_bytes(8, signed=True), u.bytes, s.encode()] for n, u, s in keys], True)


def test_stored_rules_keep_their_meaning():
    attributes = (pg.Attribute(True, b"n", 20, -1), pg.Attribute(True, b"u", 2950, -1))
    relation = pg.Relation(1, b"public", b"t", pg.Identity.DEFAULT, attributes)
    messages = [pg.encode_insert(1, [b"%d" % (n * 3**n), str(UUID(int=n)).encode()]) for n in range(12)]
    dealt = Rule(0, ["n", "u"], 2).deal(messages, relation, "utf-8", False, 3)
    assert [[messages.index(message) for message in share] for share in dealt] == [
        [3, 4],
        [5, 9],
        [0, 1, 2, 6, 7, 8, 10, 11],
    ]
