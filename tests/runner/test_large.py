"""Transactions that the source streams while they are in progress, read as a backlog."""

import pytest

TABLE = "CREATE TABLE t (id int PRIMARY KEY, v int, pad text DEFAULT repeat('.', 200)); CREATE TABLE other (id int PRIMARY KEY)"
FILL = "INSERT INTO t SELECT generate_series(1, 20000), 0"
UPDATE = "UPDATE t SET v = v + 1"


@pytest.fixture
def lab(lab):
    lab.both(TABLE)
    lab.cli("run", "--endpos", "now")
    return lab


def streamed(lab):
    return lab.source.value("SELECT stream_txns FROM pg_stat_replication_slots WHERE slot_name = %s", min(lab.slots()))


@pytest.mark.parametrize(
    "middle",
    [
        "SELECT",  # nothing stands in the way of writing it while it arrives
        f"SAVEPOINT s; {UPDATE}; ROLLBACK TO s",
        "UPDATE t SET id = -id WHERE id < 5000",
        f"TRUNCATE t; {FILL}",
        None,  # another transaction commits
    ],
)
@pytest.mark.long
def test_a_large_transaction_that_has_committed(lab, middle):
    with lab.source.holding(FILL) as conn:
        conn.execute(middle) if middle else lab.source.sql("INSERT INTO other VALUES (1)")
        conn.execute(UPDATE)
    lab.source.sql("UPDATE t SET v = 7 WHERE id = 6000")
    lab.start()
    lab.assert_equal()
    assert streamed(lab)
    assert "ERROR" not in lab.log


def test_endpos_inside_a_large_transaction_leaves_it_out(lab):
    with lab.source.holding(FILL) as conn:
        endpos = lab.source.value("SELECT pg_current_wal_insert_lsn()")
        conn.execute(UPDATE)
    lab.cli("run", "--endpos", endpos)
    assert lab.target.value("SELECT count(*) FROM t") == 0
    lab.start()
    lab.assert_equal()


def test_a_conflict_in_a_large_transaction_has_its_true_position(lab):
    lab.target.sql("INSERT INTO t VALUES (19999)")
    lab.source.sql(FILL)
    lab.run()
    assert "20000 inserts on public.t" in lab.blocked().detail
    lab.api.resolve("source")
    lab.assert_equal()


def test_tablesync_takes_a_large_transaction_in_progress_too(lab):
    lab.start()
    lab.arm("syncwait", "pause")
    lab.api.resync("t")
    lab.hit("syncwait")
    with lab.source.holding(FILL) as conn:
        conn.execute(f"SAVEPOINT s; {UPDATE}; ROLLBACK TO s; INSERT INTO other VALUES (1)")
    while not lab.target.value("SELECT count(*) FROM other"):
        assert lab.target.value("SELECT count(*) FROM t") == 0
    lab.release("syncwait")
    lab.assert_equal()


@pytest.mark.parametrize("live", [False, True])
def test_a_rollback_to_a_savepoint_that_the_source_does_not_announce(make_lab, live):
    """It sends no StreamAbort for a subtransaction of over 4096 changes that it has spilled."""
    lab = make_lab(17, 18)
    lab.source.sql(TABLE, "INSERT INTO t SELECT -generate_series(1, 100)")
    lab.start() if live else lab.cli("run", "--endpos", "now")
    with lab.source.holding("INSERT INTO t VALUES (0) ON CONFLICT DO NOTHING; SAVEPOINT s") as conn:
        conn.execute(f"DELETE FROM t WHERE id < 0; {FILL} ON CONFLICT DO NOTHING")
        if live:
            lab.wait()
        conn.execute("ROLLBACK TO s")
    live or lab.run()
    lab.assert_equal()
    assert "ERROR" not in lab.log
