"""Starting from rows that the target has already: a physical clone, a built-in subscription, an earlier attempt."""

import os
import random
import signal
import subprocess
import threading
import time
from contextlib import ExitStack, contextmanager

import pytest
from lab import SETTINGS, Db, until
from traffic import SALE, Sales

from pgsub.sandbox.server import Server, find_programs

VISIT = "INSERT INTO visit VALUES ('home')"
SCHEMA = f"""{SALE} CREATE TABLE archive (id int PRIMARY KEY);
             CREATE TABLE visit (page text); ALTER TABLE visit REPLICA IDENTITY FULL;"""
TABLES = f"{SCHEMA} INSERT INTO archive SELECT generate_series(1, 1000)"
ARCHIVE_VERSION = "SELECT DISTINCT xmin::text FROM archive"  # It changes if the rows are written again.


@pytest.fixture
def lab(make_lab, own_server):
    """Its target is a stand-in, until a clone takes that place."""
    lab = make_lab(own_server(), 18)
    lab.source.sql(TABLES)
    stand_in = lab.target
    yield lab
    lab.target = stand_in


@contextmanager
def standby(lab):
    with Server(lab.source.server.bin, SETTINGS).as_standby_of(lab.source.server) as clone:
        lab.target = lab.source.on(clone)
        try:
            yield clone
        finally:
            lab.stop(signal.SIGKILL)


@contextmanager
def disk_snapshot(lab):
    """The files as of one moment, at which all of the source's processes stand still."""
    source, clone = lab.source.server, Server(lab.source.server.bin, SETTINGS)
    postmaster = int((source.data / "postmaster.pid").read_text().split()[0])
    os.kill(postmaster, signal.SIGSTOP)
    subprocess.run(["pkill", "-STOP", "-P", str(postmaster)], check=True)
    try:
        subprocess.run(["cp", "-a", source.data, clone.data], check=True)
    finally:
        subprocess.run(["pkill", "-CONT", "-P", str(postmaster)], check=True)
        os.kill(postmaster, signal.SIGCONT)
    (clone.data / "postmaster.pid").unlink()
    with clone:
        lab.target = lab.source.on(clone)
        try:
            yield clone
        finally:
            lab.stop(signal.SIGKILL)


def assert_not_copied(lab):
    assert lab.target.digests() == lab.source.digests()
    assert lab.target.rows(ARCHIVE_VERSION) == lab.source.rows(ARCHIVE_VERSION)


def test_a_reservation_needs_only_the_source(make_lab):
    lab = make_lab()
    lab.source.sql(TABLES)
    lab.env["PGSUB_TARGET"] = None
    assert list(lab.json("reserve")["slots"]) == lab.slots()
    assert lab.json("status")["progress"]["phase"] == "reserved"
    lab.cli("drop", "--yes")
    assert lab.slots() == lab.source.rows("TABLE pg_publication") == []


def test_a_promoted_clone_is_followed_with_all_that_it_has_inherited(lab):
    lab.source.sql(
        f"""CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql AS $$BEGIN {VISIT.replace("visit", "public.visit")}; RETURN NULL; END$$;
            CREATE TRIGGER note AFTER INSERT ON sale FOR EACH ROW EXECUTE FUNCTION note();
            ALTER TABLE sale ENABLE ALWAYS TRIGGER note"""
    )
    lab.cli("reserve", "--follow-ddl")
    lab.source.sql(f"BEGIN; {VISIT}; PREPARE TRANSACTION 'late'")
    with ExitStack() as stack:
        with Sales(lab.source.conninfo) as sales:
            clone = stack.enter_context(standby(lab))
            assert "still in recovery" in lab.cli("run", "--from-clone", code=3).stderr
            with lab.source.holding(VISIT):
                clone.promote()
            lab.source.sql(
                "COMMIT PREPARED 'late'", "ALTER TABLE archive ADD note text", "CREATE TABLE later (id int PRIMARY KEY)"
            )
            clone.stop("immediate")  # Its timeline still tells the position.
            clone.start()
            lab.arm("clone_cleared", "kill")
            lab.start("--from-clone")
            assert "compar" in lab.cli("cutover", "--yes").stderr
        assert not sales.missing_in(lab.target)
        assert_not_copied(lab)
        assert lab.target.column("SELECT tgenabled FROM pg_trigger WHERE tgname = 'note'") == ["A"]
        lab.cli("drop", "--yes")
        for catalog in ("pg_publication", "pg_event_trigger", "pg_prepared_xacts", "pg_replication_slots"):
            assert lab.target.rows(f"TABLE {catalog}") == []


def test_a_clone_that_cannot_be_exact_is_refused(lab):
    def refusal(*options):
        return lab.cli("run", "--from-clone", "--endpos", "now", *options, code=3).stderr

    assert "no reservation" in refusal()
    other = lab.target
    with standby(lab) as early:
        early.promote()
        lab.cli("reserve")
        assert "older than the reservation" in refusal()
    lab.target = other
    assert "no physical copy" in refusal()
    lab.source.sql(VISIT)
    with disk_snapshot(lab) as clone:
        forked_at = lab.target.value("SELECT pg_last_wal_replay_lsn()")
        lab.source.sql(VISIT, "SELECT pg_switch_wal()", VISIT)
        lab.target.sql("CREATE TABLE own AS SELECT generate_series(1, 1000); DROP TABLE own")
        clone.stop("immediate")
        clone.start()
        assert "lacks the commit" in refusal()
        clone.stop()
        clone.start()
        assert "is gone" in refusal()
        clone.stop()
        (clone.data / "standby.signal").touch()
        clone.start()
        clone.promote()  # Its timeline now begins in its own WAL.
        assert "lacks the commit" in refusal()
        lab.cli("run", "--from-clone", "--clone-lsn", forked_at, "--endpos", "now")
        assert_not_copied(lab)
        assert lab.target.rows("TABLE pg_replication_slots") == []


@pytest.mark.long
def test_a_clone_goes_on_after_pg_upgrade(make_lab, own_server):
    lab = make_lab(own_server(14), 18)
    lab.source.sql(TABLES)
    lab.cli("reserve")
    with standby(lab) as old:
        old.promote()
        lab.cli("run", "--from-clone", "--endpos", "now")
        old.stop()
        new = Server(find_programs(18), SETTINGS)
        new.call("initdb", "-D", new.data, "-U", "postgres", "-E", "UTF8", "--locale=C", "-N", "--no-data-checksums")
        ports = "-p", old.port, "-P", new.port
        new.call("pg_upgrade", "--link", "-N", "-U", "postgres", "-b", old.bin, "-d", old.data, "-D", new.data, *ports)
        with new:
            lab.target = lab.source.on(new)
            with Sales(lab.source.conninfo):
                lab.start()
                lab.cli("cutover", "--yes")
            assert_not_copied(lab)
            assert lab.target.rows("SELECT FROM pg_stats WHERE tablename = 'sale'")


@contextmanager
def long_transactions(db, chance):
    over = threading.Event()

    def work(seconds):
        with db.connect() as conn:
            while not over.is_set():
                with conn.transaction():
                    conn.execute("INSERT INTO visit SELECT 'long' FROM generate_series(1, 20)")
                    over.wait(seconds)
                    conn.execute(
                        "UPDATE visit SET page = 'seen' WHERE ctid = (SELECT ctid FROM visit LIMIT 1 FOR UPDATE SKIP LOCKED)"
                    )

    threads = [threading.Thread(target=work, args=[chance.uniform(0, most)]) for most in (0.1, 3)]
    for thread in threads:
        thread.start()
    try:
        yield
    finally:
        over.set()
        for thread in threads:
            thread.join()


@pytest.mark.parametrize("seed", range(int(os.environ.get("CLONES", "2"))))
@pytest.mark.long
def test_a_clone_from_a_random_moment_ends_equal(lab, seed):
    chance = random.Random(seed)
    with ExitStack() as stack:
        with lab.source.writing(VISIT), long_transactions(lab.source, chance), Sales(lab.source.conninfo):
            lab.cli("reserve")
            time.sleep(chance.uniform(0, 0.5))
            clone = stack.enter_context(standby(lab) if seed % 2 else disk_snapshot(lab))
            time.sleep(chance.uniform(0, 0.5))
            if seed % 2:
                clone.promote()
            lab.start("--from-clone")
        lab.wait()
        assert_not_copied(lab)


@pytest.mark.long
def test_a_whole_server_migrates_from_its_clone(lab):
    other = Db(lab.source.server, "other")
    other.sql(TABLES)
    other.sql("CREATE ROLE dismissed LOGIN")
    lab.cli("reserve", "--all-databases")
    Db(lab.source.server, "unreserved").sql(TABLES)
    with standby(lab) as clone:
        clone.promote()
        other.sql("DROP ROLE dismissed")
        lab.target.sql("CREATE ROLE own")
        assert "has no reservation" in lab.cli("check", "--all-databases", "--from-clone", code=3).stdout
        lab.target.sql("DROP DATABASE unreserved")
        with Sales(other.conninfo) as sales:
            lab.cli("migrate", "--all-databases", "--from-clone", "--yes")
        assert not sales.missing_in(other.on(clone))
        assert other.on(clone).rows(ARCHIVE_VERSION) == other.rows(ARCHIVE_VERSION)
        assert lab.source.on(clone, "unreserved").value("SELECT count(*) FROM archive") == 1000
        assert lab.target.column("SELECT rolname FROM pg_roles WHERE oid >= 16384") == ["own"]


@pytest.mark.parametrize("point", ["builtin_adopted", "subscription_stored", "builtin_disabled", "main_slot_created"])
@pytest.mark.long
def test_a_built_in_subscription_is_taken_over_under_load_through_a_kill(make_lab, own_server, point):
    lab = make_lab(own_server(), own_server(wal_retrieve_retry_interval="100ms"))
    stuck = "CREATE TABLE stuck (id int PRIMARY KEY); INSERT INTO stuck VALUES (1)"  # so that its copy keeps failing
    lab.source.sql(TABLES, stuck, "INSERT INTO stuck VALUES (2)", "CREATE PUBLICATION own FOR ALL TABLES")
    lab.target.sql(SCHEMA, stuck, f"CREATE SUBSCRIPTION old CONNECTION '{lab.source.conninfo}' PUBLICATION own")
    with lab.source.writing(VISIT):
        until(lambda: lab.target.value("SELECT count(*) = 3 FROM pg_subscription_rel WHERE srsubstate = 'r'"))
        copied = lab.target.rows(ARCHIVE_VERSION)
        assert "It has: old" in lab.cli("run", "--adopt", "other", code=3).stderr
        assert "Take it over" in lab.cli("check", code=3).stdout
        lab.arm(point, "kill")
        lab.start("--adopt", "old")
        lab.hit(point)
    lab.assert_equal()
    assert lab.target.rows(ARCHIVE_VERSION) == copied
    assert lab.target.rows("SELECT subenabled, subslotname FROM pg_subscription") == [(False, None)]
    lab.stop()
    lab.cli("drop", "--yes")
    assert lab.slots() == []
    assert lab.source.column("SELECT pubname FROM pg_publication") == ["own"]


@pytest.mark.long
def test_a_whole_server_adopts_only_subscriptions_that_take_whole_databases(make_lab, own_server):
    lab = make_lab(own_server(), own_server(wal_retrieve_retry_interval="100ms"))
    there = Db(lab.target.server, lab.source.name)
    lab.source.sql(TABLES, "CREATE PUBLICATION part FOR TABLE archive", "CREATE PUBLICATION whole FOR ALL TABLES")
    there.sql(SCHEMA, f"CREATE SUBSCRIPTION old CONNECTION '{lab.source.conninfo}' PUBLICATION part")
    assert "matches no" in lab.cli("check", "--all-databases", "--adopt", "typo", code=3).stdout
    assert "only a part" in lab.cli("run", "--all-databases", "--adopt", "*", code=3).stderr
    there.sql("ALTER SUBSCRIPTION old SET PUBLICATION whole")
    until(lambda: there.value("SELECT count(*) = 3 FROM pg_subscription_rel WHERE srsubstate = 'r'"))
    copied = there.rows(ARCHIVE_VERSION)
    with Sales(lab.source.conninfo):
        lab.cli("migrate", "--all-databases", "--adopt", "*", "--follow-ddl", "--yes")
    assert there.digests() == lab.source.digests()
    assert there.rows(ARCHIVE_VERSION) == copied


def test_a_second_attempt_after_a_rollback_copies_nothing(make_lab):
    lab = make_lab()
    lab.source.sql(TABLES)
    lab.start("--follow-ddl")
    copied = lab.target.rows(ARCHIVE_VERSION)
    lab.cli("cutover", "--reverse", "--yes")
    lab.target.sql(VISIT)
    for _ in range(2):
        assert lab.json("rollback", "--reverse", "--yes")["outcome"] == "done"
    swapped = "--source", lab.target.conninfo, "--target", lab.source.conninfo
    assert "rolled back" in lab.cli("run", *swapped, code=3).stderr  # as a service manager would restart it
    lab.source.sql(VISIT, "ALTER TABLE visit ADD seconds int DEFAULT 1")
    lab.cli("migrate", "--reverse", "--yes")
    assert lab.target.digests() == lab.source.digests()
    assert lab.target.rows(ARCHIVE_VERSION) == copied
    lab.target.sql(VISIT)
    assert lab.target.value("SELECT count(*) FROM visit") == 3


HALVING = """CREATE FUNCTION halve() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN NEW.id := NEW.id / 2; RETURN NEW; END';
             CREATE TRIGGER halve BEFORE INSERT ON archive FOR EACH ROW EXECUTE FUNCTION halve()"""


@pytest.mark.parametrize("flags", [(), ("--follow-ddl",)], ids=["plain", "followed"])
def test_a_clone_loses_what_the_source_drops_and_keeps_its_own(lab, flags):
    lab.source.sql(HALVING, "CREATE TABLE draft (id serial PRIMARY KEY)")
    lab.cli("reserve", *flags)
    with standby(lab) as clone:
        clone.promote()
        lab.target.sql("CREATE VIEW own AS SELECT 1")
        lab.source.sql("DROP TRIGGER halve ON archive; DROP TABLE draft")
        lab.cli("migrate", "--from-clone", "--yes")
        assert lab.target.value("INSERT INTO archive VALUES (5000) RETURNING id") == 5000
        assert lab.target.rows("SELECT to_regclass('draft')::text, to_regclass('own')::text") == [(None, "own")]


def test_a_second_attempt_drops_what_has_come_by_the_way_back(make_lab):
    lab = make_lab()
    lab.source.sql(TABLES)
    lab.cli("migrate", "--reverse", "--yes")
    lab.target.sql(HALVING)
    lab.cli("rollback", "--reverse", "--yes")
    lab.source.sql("DROP TRIGGER halve ON archive")
    lab.cli("migrate", "--yes")
    assert lab.target.value("INSERT INTO archive VALUES (5000) RETURNING id") == 5000
