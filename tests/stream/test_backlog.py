"""A backlog that is large enough to be read through SQL. Switching WAL files makes one cheaply."""

import signal

import pytest
from lab import until

from pgsub.core.lsn import Lsn
from pgsub.pg.sessions import Endpoints
from pgsub.stream.backlog import Backlog

LEDGER = "CREATE TABLE ledger (n int, note text); ALTER TABLE ledger REPLICA IDENTITY FULL"
ROWS = "INSERT INTO ledger SELECT generate_series(1, {})"


@pytest.fixture(scope="module")
def server(new_server):
    with new_server() as server:
        yield server


@pytest.fixture
def lab(make_lab, server):
    lab = make_lab(server)
    lab.both(LEDGER)
    lab.cli("run", "--endpos", "now")
    return lab


def fall_behind(lab, files=3):
    for _ in range(files):
        lab.source.sql(ROWS.format(50), "DELETE FROM ledger WHERE n % 7 = 0", "SELECT pg_switch_wal()")


def slot(lab, column):
    return lab.source.value(f"SELECT {column} FROM pg_replication_slots WHERE slot_name = %s", min(lab.slots()))


def test_a_transaction_that_spans_slices_is_applied_once(lab):
    with lab.source.holding(ROWS.format(3)) as conn:
        fall_behind(lab)
        conn.execute(ROWS.format(3))
    lab.arm("slice_read", "pause")
    lab.run()
    lab.hit("slice_read")
    lab.release("slice_read")
    lab.source.sql(ROWS.format(5))
    lab.assert_equal()
    assert len(lab.slots()) == 1


def test_endpos_stops_inside_a_slice_and_confirms_no_more(lab):
    fall_behind(lab, 1)
    lab.source.sql(ROWS.format(1))
    endpos, expected = lab.source.value("SELECT pg_current_wal_lsn()"), lab.source.digests()
    fall_behind(lab)
    lab.cli("run", "--endpos", endpos)
    assert lab.target.digests() == expected
    assert len(lab.slots()) == 1
    until(lambda: slot(lab, "confirmed_flush_lsn") == endpos)
    lab.start()
    lab.assert_equal()


def test_what_is_applied_and_not_confirmed_is_not_applied_again(lab):
    fall_behind(lab, 6)
    lab.arm("slice_read", "pause")
    lab.run()
    until(lambda: lab.target.value("SELECT count(*) FROM ledger"))
    lab.stop(signal.SIGKILL)
    lab.release("slice_read")
    assert Lsn.parse(slot(lab, "confirmed_flush_lsn")) < Lsn.parse(lab.api.status().applied_lsn)
    lab.start()
    lab.assert_equal()


@pytest.mark.parametrize("obstacle", ["a large transaction", "a lost connection"])
def test_the_walsender_takes_over_without_an_error(lab, obstacle):
    fall_behind(lab, 3)
    lab.source.sql(ROWS.format(30000 if obstacle == "a large transaction" else 1))
    fall_behind(lab, 1)
    lab.arm("slice_read", "pause")
    lab.run()
    lab.hit("slice_read")
    if obstacle == "a lost connection":
        lab.source.sql("SELECT pg_terminate_backend(active_pid) FROM pg_replication_slots WHERE temporary")
    lab.release("slice_read")
    lab.assert_equal()
    assert "ERROR" not in lab.log


def test_changes_under_a_missing_publication_are_not_passed_over(lab):
    fall_behind(lab, 1)
    name = lab.source.value("SELECT pubname FROM pg_publication")
    lab.source.sql(f"ALTER PUBLICATION {name} RENAME TO away", ROWS.format(1))
    lab.source.sql(f"ALTER PUBLICATION away RENAME TO {name}")
    fall_behind(lab)
    assert "leaving changes out" in lab.cli("run", "--endpos", "now", code=3).stderr


def test_the_slot_follows_what_is_confirmed(lab, monkeypatch):
    monkeypatch.setattr("pgsub.stream.backlog._LARGEST_SLICE", 16 << 20)
    start = Lsn.parse(slot(lab, "confirmed_flush_lsn"))
    fall_behind(lab, 7)
    endpoints, name = Endpoints(lab.source.conninfo, "", "default"), min(lab.slots())
    backlog = Backlog(lambda: endpoints.source("test"), name, start, {"proto_version": "1", "publication_names": name})
    for _ in backlog.blocks():
        backlog.confirmed = backlog.position
    assert start < Lsn.parse(slot(lab, "confirmed_flush_lsn")) <= backlog.confirmed
