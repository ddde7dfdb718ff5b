"""`verify --repair` replaces a slot that cannot go on, and writes only the rows that differ."""

import signal

import pytest
from lab import SETTINGS, until

from pgsub.sandbox.server import Server

pytestmark = pytest.mark.long

TABLES = """
CREATE TABLE big (id int PRIMARY KEY, code int UNIQUE, n int);
INSERT INTO big SELECT g, g, 0 FROM generate_series(1, {rows}) g;
CREATE TABLE same (id int PRIMARY KEY); INSERT INTO same VALUES (1);
CREATE TABLE emptied (id int PRIMARY KEY); INSERT INTO emptied VALUES (1);
CREATE TABLE bag (n int); ALTER TABLE bag REPLICA IDENTITY FULL; INSERT INTO bag VALUES (1), (1); ANALYZE"""
MISSED = """UPDATE big SET code = 0 WHERE id = 2; UPDATE big SET code = 2 WHERE id = {rows};
            UPDATE big SET code = {rows} WHERE id = 2; DELETE FROM big WHERE id BETWEEN 200 AND {rows} - 10;
            INSERT INTO big VALUES (-1); TRUNCATE emptied; INSERT INTO bag VALUES (1)"""
WRITES = "UPDATE big SET n = n + 1 WHERE id = (SELECT 10 + floor(random() * 100)::int); INSERT INTO bag VALUES (2)"
UNTOUCHED = "SELECT xmin::text FROM big WHERE id = 1 UNION ALL SELECT xmin::text FROM same"
REPAIR = ("verify", "--repair", "--yes")


def lose_slot(lab, harm="SELECT pg_drop_replication_slot('{}')"):
    (slot,) = lab.slots()
    until(lambda: not lab.source.value("SELECT active FROM pg_replication_slots WHERE slot_name = %s", slot))
    lab.source.sql(harm.format(slot))


def with_missed_changes(lab, rows=300):
    lab.source.sql(TABLES.format(rows=rows))
    lab.cli("run", "--endpos", "now")
    lab.source.sql(MISSED.format(rows=rows))
    return lab.target.column(UNTOUCHED)


@pytest.mark.parametrize(("major", "rows"), [(13, 60_000), (18, 130_000)])
def test_an_invalidated_slot_is_replaced_under_writes(make_lab, own_server, major, rows):
    lab = make_lab(own_server(major))
    untouched = with_missed_changes(lab, rows)
    lab.source.sql("ALTER SYSTEM SET max_slot_wal_keep_size = '1MB'", "SELECT pg_reload_conf()")
    lab.source.sql(*["INSERT INTO bag VALUES (1)", "SELECT pg_switch_wal()", "CHECKPOINT"] * 4)
    lab.source.sql("ALTER SYSTEM RESET max_slot_wal_keep_size", "SELECT pg_reload_conf()")
    for said in (lab.problems(), lab.cli("run", code=3).stderr, lab.cli("verify", code=3).stderr):
        assert "is lost" in said and "pgsub verify --repair" in said
    lab.cli(*REPAIR, "--table", "big", code=2)
    with lab.source.writing(WRITES):
        assert "public.big: repaired, and equal" in lab.cli(*REPAIR, "--max-snapshot-age", "1").stdout
        lab.start()
    lab.assert_equal()
    assert lab.target.column(UNTOUCHED) == untouched
    assert lab.api.status().healthy and len(lab.slots()) == 1


def test_a_kill_at_any_step_leaves_it_unhealthy_and_the_same_command_goes_on(lab):
    untouched = with_missed_changes(lab)
    lose_slot(lab, "SELECT pg_replication_slot_advance('{}', pg_current_wal_flush_lsn())")
    with lab.source.writing(WRITES, pause=0.02):
        for point in ("slot_given_up", "main_slot_created", "repair_written", "repair_committed", "syncdone_stored"):
            lab.arm(point, "kill")
            lab.cli(*REPAIR, code=-signal.SIGKILL)
            assert "is unfinished" in lab.problems()
            assert "is unfinished" in lab.cli("run", "--endpos", "now", code=3).stderr
        assert "earlier attempt" in lab.cli(*REPAIR).stderr
        lab.start()
    lab.assert_equal()
    assert lab.target.column(UNTOUCHED) == untouched


def test_the_new_slot_may_be_lost_too(lab):
    with_missed_changes(lab)
    lose_slot(lab)
    lab.arm("syncdone_stored", "kill")
    lab.cli(*REPAIR, code=-signal.SIGKILL)
    lab.source.sql("INSERT INTO same VALUES (2)")
    until(lambda: len(lab.slots()) == 1)
    lose_slot(lab)
    lab.cli(*REPAIR)
    lab.start()
    lab.assert_equal()


def test_a_missed_column_must_be_added_first(lab):
    with_missed_changes(lab)
    lose_slot(lab)
    lab.source.sql("ALTER TABLE big ADD note text DEFAULT random()")
    assert "one of its columns" in lab.cli(*REPAIR, code=3).stderr
    assert "ADD COLUMN" in lab.problems()
    lab.target.sql("ALTER TABLE big ADD note text DEFAULT random()")
    lab.cli(*REPAIR)
    lab.start()
    lab.assert_equal()
    assert lab.api.status().healthy


def test_missed_schema_changes_are_followed(lab):
    lab.source.sql(TABLES.format(rows=300))
    lab.cli("run", "--endpos", "now", "--follow-ddl")
    lose_slot(lab)
    lab.source.sql(
        "ALTER TABLE big ADD note text DEFAULT random()",
        "DROP TABLE emptied; CREATE TABLE later (id int PRIMARY KEY); INSERT INTO later VALUES (1)",
        "INSERT INTO same VALUES (2); CREATE INDEX ON bag (n)",
    )
    assert "The runner copies them again" in lab.cli(*REPAIR, code=3).stdout
    lab.start()
    lab.assert_same_database()


def test_a_new_primary_without_the_slot_may_lack_commits_that_the_target_has(make_lab, own_server):
    primary = own_server()
    lab = make_lab(primary)
    lab.source.sql(TABLES.format(rows=300))
    lab.cli("run", "--endpos", "now")
    with Server(primary.bin, SETTINGS).as_standby_of(primary) as standby:
        standby.promote()
        lab.source.sql("UPDATE big SET n = 1 WHERE id = 5", "SELECT pg_switch_wal()")
        lab.cli("run", "--endpos", "now")
        former, lab.source = lab.source, lab.source.on(standby)
        lab.source.sql(MISSED.format(rows=300))
        assert "pgsub verify --repair" in lab.problems()
        lab.cli(*REPAIR)
        lab.source.sql(WRITES)
        lab.start()
        lab.assert_equal()
        lab.stop()
        lab.source = former
        assert "former primary" in lab.cli(*REPAIR, code=3).stderr
