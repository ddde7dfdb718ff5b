"""`verify` spares the source: it is bounded in rate and in the age of its snapshots, and does not read twice."""

import signal

import pytest
from lab import until

import pgsub

pytestmark = pytest.mark.long

SMALL = """CREATE TABLE a (id int PRIMARY KEY, n int); INSERT INTO a SELECT g, 0 FROM generate_series(1, 100) g;
           CREATE TABLE b (LIKE a INCLUDING ALL); INSERT INTO b TABLE a"""
BIG = """CREATE TABLE big (id int PRIMARY KEY, n int, pad text);
         INSERT INTO big SELECT g, 0, repeat('x', 200) FROM generate_series(1, 20000) g; ANALYZE big"""
IN_PARTS = {"max_rate": "2MB", "max_snapshot_age": 1}
READING = """SELECT count(*) FROM pg_stat_activity
             WHERE datname = current_database() AND application_name ~ ' verify' AND backend_xmin IS NOT NULL"""


def verify_slots(lab):
    return {slot for slot in lab.slots() if "_verify_" in slot}


def remembered(lab):
    return lab.target.value("SELECT coalesce(sum(rows), 0) FROM pgsub.verified")


def write_unnoticed(lab, statement):
    """A runner that saw the write would have the table read again."""
    lab.stop()
    lab.target.sql(statement)
    lab.start()


def test_only_the_named_tables_are_compared(lab):
    lab.source.sql(SMALL)
    lab.start()
    lab.target.sql("DELETE FROM b WHERE id = 1")
    assert [table["name"] for table in lab.json("verify", "--table", "a")["tables"]] == ["public.a"]
    lab.cli("verify", "-t", "a", "-t", "b*", code=3)
    for bad in (["-t", "c"], ["-t", "a", "--sql"], ["--max-rate", "fast"], ["--max-snapshot-age", "0"]):
        lab.cli("verify", *bad, code=2)
    assert lab.api.verify(tables=["b"], repair=True).equal
    lab.assert_equal()


@pytest.mark.parametrize("major", [13, 18])
def test_a_large_table_is_compared_in_parts_under_writes_that_move_keys(make_lab, major):
    lab = make_lab(major, 18)
    lab.source.sql(BIG)
    lab.start()
    lab.target.sql(
        "DELETE FROM big WHERE id = 1; UPDATE big SET n = 1 WHERE id = 20000; INSERT INTO big VALUES (30000)"
    )
    seen = set()
    with lab.source.writing("UPDATE big SET id = -id WHERE id = (SELECT 2 + floor(random() * 19000)::int)", pause=0.01):
        (table,) = lab.api.verify(**IN_PARTS, on_progress=lambda _: seen.update(verify_slots(lab))).tables
    assert (table.missing, table.different, table.extra) == ([["1"]], [["20000"]], [["30000"]])
    assert len(seen) > 1


def test_parts_of_partitions_with_a_key_that_the_two_sides_sort_differently(lab):
    table = """CREATE TABLE t (kind int, name text COLLATE "{}", pad text, PRIMARY KEY (kind, name)) PARTITION BY HASH (name);
               CREATE TABLE t0 PARTITION OF t FOR VALUES WITH (MODULUS 2, REMAINDER 0);
               CREATE TABLE t1 PARTITION OF t FOR VALUES WITH (MODULUS 2, REMAINDER 1)"""
    rows = "SELECT g % 2, (ARRAY['a', 'B', '{''\\'])[1 + g % 3] || g, repeat('x', 500) FROM generate_series(1, 4000) g"
    lab.source.sql(table.format("C"), f"INSERT INTO t {rows}", "ANALYZE t")
    lab.source.sql("CREATE PUBLICATION p FOR TABLE t WITH (publish_via_partition_root)")
    lab.target.sql(table.format("und-x-icu"))
    lab.start("--publication", "p")
    lab.target.sql("DELETE FROM t WHERE name = 'B1'")
    (found,) = lab.api.verify(**IN_PARTS).tables
    assert (found.rows, found.missing, found.extra, found.different) == (4000, [["1", "B1"]], [], [])


def test_an_interrupted_verify_goes_on_and_the_next_one_reads_everything(lab):
    lab.source.sql(BIG)
    lab.start()
    verify = lab.spawn("verify", "--max-rate", "300kB", "--max-snapshot-age", "2")
    until(lambda: remembered(lab))
    verify.send_signal(signal.SIGKILL)
    verify.wait()
    write_unnoticed(lab, "UPDATE big SET n = 1 WHERE id = 1")  # which only a second reading can find
    (table,) = lab.api.verify().tables
    assert table.equal and table.rows == 20000
    assert lab.api.verify().tables[0].different == [["1"]]


@pytest.mark.parametrize("event", ["nothing", "resync", "conflict", "skip", "alter", "truncate", "a day"])
def test_what_a_repeated_migrate_trusts(lab, event):
    lab.source.sql(SMALL)
    lab.start("--on-conflict", "stop" if event == "skip" else "target")
    lab.cli("verify")
    if event == "resync":
        lab.api.resync("a")
    elif event in ("conflict", "skip"):
        lab.target.sql("INSERT INTO a VALUES (0, 0)")
        lab.source.sql("INSERT INTO a VALUES (0, 0)")
        if event == "skip":
            lab.blocked()
            lab.api.skip(lab.target.value("SELECT final_lsn::text FROM pgsub.conflict"))
    elif event == "alter":
        lab.both("ALTER TABLE a ADD note text")
    elif event == "truncate":
        lab.target.sql("TRUNCATE a")
    elif event == "a day":
        lab.target.sql("UPDATE pgsub.verified SET at = at - interval '25 h'")
        lab.cli("verify", "--table", "b")  # which renews no other table
    lab.wait()
    write_unnoticed(lab, "UPDATE a SET n = 1 WHERE id = 1")
    done = lab.cli("migrate", "--rehearse", "--accept-differences", code=0 if event == "nothing" else 3)
    assert ("not read again: 2 tables" if event == "nothing" else "rows differ") in done.stderr


def test_throttle_pauses_it_with_no_snapshot_held_and_lets_it_go_on(lab):
    lab.source.sql(BIG)
    lab.start()
    verify = lab.spawn("verify", "--max-rate", "10kB")
    until(lambda: lab.source.value(READING))
    lab.api.throttle(0)
    until(lambda: "verify is paused" in lab.log and not (verify_slots(lab) or lab.target.value(READING)))
    assert not lab.source.value(READING) and verify.poll() is None
    lab.api.throttle("none")
    assert verify.wait(60) == 0

    verify = lab.spawn("verify", "--max-rate", "1kB")
    until(lambda: verify_slots(lab))
    lab.api.throttle("none")  # which is what is stored already
    assert verify.wait(60) == 0

    lab.api.throttle("1GB")
    assert "limited to 1.0 GB/s" in lab.cli("verify").stderr


def test_long_transactions_delay_it_and_not_the_stream(make_lab, own_server):
    """The first is waited for before the slot is created, and the second while it is."""
    lab = make_lab(own_server())
    lab.source.sql(SMALL)
    lab.start()
    with lab.source.connect() as first, lab.source.connect() as second:
        first.execute("BEGIN; UPDATE a SET n = 1 WHERE id = 1")
        verify = lab.spawn("verify")
        for waited_for, then in ((first, "BEGIN; UPDATE a SET n = 1 WHERE id = 2"), (second, "SELECT")):
            until(lambda conn=waited_for: f"waits for the open transaction of pid {conn.info.backend_pid}" in lab.log)
            lab.source.sql("UPDATE b SET n = n + 1")
            lab.wait(20)
            second.execute(then)
            waited_for.execute("COMMIT")
    assert verify.wait(60) == 0


def test_a_string_is_no_list_of_tables(lab):
    with pytest.raises(pgsub.Usage):
        lab.api.verify(tables="ab")
