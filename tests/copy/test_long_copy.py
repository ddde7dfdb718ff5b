"""A copy changes its snapshot, confirms WAL, and keeps to a rate."""

import math
import signal

import pytest
from lab import until

from pgsub.core.errors import Usage
from pgsub.core.units import parse_rate

KEYS = {
    "integer": ("id int PRIMARY KEY", "g", "id = -id"),
    "two columns": ("""a text COLLATE "en-x-icu", id numeric, PRIMARY KEY (a, id)""", """'"ä'',\\{' || g / 10, g""", "id = -id"),
    "enum": ("a mood, id int, PRIMARY KEY (id, a)", "'ok', g", "a = 'so so'"),
}  # fmt: skip
SLOWLY = "--max-rate", "2MB", "--max-snapshot-age", "1"
SNAPSHOTS = "SELECT pid FROM pg_stat_activity WHERE application_name = 'pgsub default snapshot' AND datname = current_database()"
READING = "SELECT count(*) FROM pg_locks WHERE relation = 'big'::regclass AND database = (SELECT oid FROM pg_database WHERE datname = current_database())"


def create(lab, key="integer"):
    """About 10 MB. Returns the application's writes, which move keys, unique values and rows with a toasted value."""
    columns, values, change = KEYS[key]
    lab.source.sql(
        "CREATE TYPE mood AS ENUM ('ok', 'so so')",
        f"""CREATE TABLE big ({columns}, n int UNIQUE, code int UNIQUE, pad text) WITH (fillfactor = 90);
            ALTER TABLE big ALTER pad SET STORAGE EXTERNAL;
            INSERT INTO big SELECT {values}, g, g, repeat('x', CASE WHEN g % 50 = 0 THEN 3000 ELSE 400 END) FROM generate_series(1, 20000) g""",
    )
    return (
        f"UPDATE big SET {change} WHERE n = (SELECT 50 * floor(random() * 400)::int)",
        "DELETE FROM big WHERE n = (SELECT floor(random() * 20000)::int)",
        """DO $$ DECLARE x int := random() * 9000; was int; BEGIN
           DELETE FROM big WHERE n = x RETURNING code INTO was; UPDATE big SET code = was WHERE n = 20000 - x; END $$""",
    )


def snapshots_until_ready(lab):
    seen = set()
    until(lambda: seen.update(lab.source.column(SNAPSHOTS)) or lab.states() == {"public.big": "r"})
    return len(seen)


@pytest.mark.long
@pytest.mark.parametrize(("major", "key"), [(18, "integer"), (13, "integer"), (18, "two columns"), (18, "enum")])
def test_rows_of_many_snapshots_become_exact(make_lab, major, key):
    lab = make_lab(major, 18)
    with lab.source.writing(*create(lab, key), pause=0.01):
        lab.run(*SLOWLY)
        assert snapshots_until_ready(lab) >= 3
    lab.assert_equal()
    assert "ERROR" not in lab.log and "starts over" not in lab.log
    assert not lab.target.value("SELECT count(*) FROM pgsub.changed_keys")


@pytest.mark.long
def test_a_resync_changes_its_snapshot_under_unique_indexes_and_shows_the_old_rows_meanwhile(lab):
    writes = create(lab)
    lab.start("--max-snapshot-age", "1")
    lab.api.throttle("2MB")
    until(lambda: "limited to" in lab.log)
    with lab.source.writing(*writes, pause=0.01):
        lab.api.resync("big")
        lab.reaches("big", "d")
        assert lab.target.value("SELECT count(*) FROM big") > 15000
        assert snapshots_until_ready(lab) >= 3
    lab.assert_equal()
    assert "ERROR" not in lab.log


@pytest.mark.long
def test_wal_is_confirmed_and_no_snapshot_is_held_while_indexes_are_built(lab):
    writes = create(lab)
    lab.arm("index_built", "pause")
    with lab.source.writing(*writes, pause=0.01):
        lab.run("--max-rate", "20MB", "--max-snapshot-age", "1")
        lab.hit("index_built")
        now = lab.source.value("SELECT pg_current_wal_lsn()::text")
        behind = "SELECT count(*) FROM pg_replication_slots WHERE database = current_database() AND confirmed_flush_lsn < %s::pg_lsn"
        until(lambda: not lab.source.value(behind, now))
        assert not lab.source.column(SNAPSHOTS)
        lab.stop(signal.SIGKILL)
        lab.release("index_built")
        lab.start()
    lab.assert_equal()
    assert "starts over" not in lab.log


@pytest.mark.long
def test_a_paused_copy_holds_no_lock_and_stays_paused_through_a_restart(lab):
    create(lab)
    lab.run("--max-rate", "200kB", "--max-snapshot-age", "2")
    lab.reaches("big", "d")
    until(lambda: lab.source.value(READING))
    assert lab.json("throttle", "--max-rate", "0") == {"max_rate": 0}
    until(lambda: [table.activity for table in lab.api.status().tables] == ["paused"])
    until(lambda: not lab.source.value(READING))
    lab.stop()
    lab.run()
    until(lambda: [table.activity for table in lab.api.status().tables] == ["paused"])
    assert lab.target.value("SELECT count(*) FROM big") < 20000
    lab.cli("throttle", "--max-rate", "None")
    lab.assert_equal()


@pytest.mark.long
def test_an_open_transaction_delays_the_next_snapshot_and_not_the_copy(lab):
    create(lab)
    lab.source.sql("CREATE TABLE other (id int PRIMARY KEY)")
    lab.arm("chunk_committed", "pause")
    lab.run("--table", "big", *SLOWLY)
    lab.hit("chunk_committed")
    with lab.source.holding("INSERT INTO other VALUES (1)"):
        lab.release("chunk_committed")
        until(lambda: lab.states() == {"public.big": "r"})
    assert lab.target.value("SELECT count(*) FROM big") == 20000


@pytest.mark.parametrize(
    ("given", "rate"), [("50MB", 50 << 20), (" 1.5 gib/s", 3 << 29), ("0", 0), (4096, 4096), ("NONE", math.inf)]
)
def test_rates_as_people_write_them(given, rate):
    assert parse_rate(given) == rate


@pytest.mark.parametrize("given", ["50", "-1MB", "fast", "", "nan", "1,5MB"])
def test_a_rate_that_is_none_is_refused(given):
    with pytest.raises(Usage):
        parse_rate(given)


@pytest.mark.long
def test_status_says_what_a_table_does_after_its_last_chunk(lab):
    create(lab)
    lab.source.sql(
        """CREATE FUNCTION held(n int) RETURNS int IMMUTABLE LANGUAGE sql AS 'SELECT n FROM pg_advisory_xact_lock_shared(7)';
           CREATE INDEX ON big (held(n)) WHERE n < 5"""
    )
    with lab.target.holding("SELECT pg_advisory_xact_lock(7)"):
        lab.run("--max-rate", "8MB", "--max-snapshot-age", "4")
        lab.reaches("big", "d")
        until(lambda: lab.api.status().tables[0].activity == "building indexes")
        status = lab.api.status()
        assert (status.tables[0].state, status.tables[0].seconds_left) == ("d", None)
        assert (status.progress.phase, status.progress.copy_seconds_left) == ("indexing", None)
    lab.assert_equal()


@pytest.mark.long
@pytest.mark.parametrize("major", [18, 13])
def test_the_last_chunk_does_not_grow_with_what_is_appended(make_lab, major):
    lab = make_lab(major, 18)
    create(lab)
    lab.arm("chunk_committed", "pause")
    lab.arm("index_built", "pause")
    lab.run("--jobs", "1", "--max-rate", "8MB", "--max-snapshot-age", "1")
    lab.hit("chunk_committed")
    lab.stop(signal.SIGKILL)
    lab.release("chunk_committed")
    lab.source.sql("INSERT INTO big SELECT g, g, g, repeat('x', 400) FROM generate_series(20001, 30000) g")
    lab.run()
    lab.hit("index_built")
    assert lab.target.value("SELECT sum(copied_rows) FROM pgsub.chunk") < 24000  # Some fill gaps in the old pages.
    lab.release("index_built")
    lab.assert_equal()


@pytest.mark.long
def test_one_bulk_update_during_the_rounds_does_not_lift_the_bound(lab):
    create(lab)
    lab.arm("index_built", "pause")
    lab.run("--max-rate", "20MB", "--max-snapshot-age", "1")
    lab.hit("index_built")
    lab.source.sql("UPDATE big SET pad = 'first' WHERE id = 1")
    until(lambda: lab.target.value("SELECT count(*) FROM pgsub.changed_keys"))
    lab.api.throttle("0")
    until(lambda: "paused" in lab.log)
    lab.release("index_built")
    until(lambda: "1 changed row again" in lab.log)
    lab.source.sql("UPDATE big SET code = -code")
    lab.api.throttle("3MB")  # so that each of the four batches of keys outlasts a snapshot
    lab.assert_equal()
    assert lab.log.count("changed rows again") > 1


@pytest.mark.long
def test_a_table_that_must_not_be_queried_is_copied_under_one_snapshot(lab):
    writes = create(lab)
    owner = f"{lab.source.name}_owner"
    lab.both(f"CREATE ROLE {owner}")
    lab.source.sql(
        f"""CREATE FUNCTION twice(n int) RETURNS int IMMUTABLE LANGUAGE plpgsql AS 'BEGIN RETURN 2 * n; END';
            CREATE INDEX ON big (n) WHERE n > twice(1); ALTER FUNCTION twice OWNER TO {owner}; ALTER TABLE big OWNER TO {owner};
            REVOKE SELECT ON big FROM {owner}"""
    )
    with lab.source.writing(*writes, pause=0.05):
        lab.run("--max-rate", "4MB", "--max-snapshot-age", "1")
        lab.wait()
    lab.assert_equal()
    assert "one snapshot serves the whole copy" in lab.log


@pytest.mark.long
def test_finished_chunks_outlast_a_moment_without_a_free_slot(make_lab, own_server):
    lab = make_lab(own_server(max_replication_slots=5), 18)
    create(lab)
    lab.arm("chunk_committed", "pause")
    lab.run("--max-rate", "1MB", "--max-snapshot-age", "60")
    lab.hit("chunk_committed")
    lab.stop(signal.SIGKILL)
    lab.release("chunk_committed")
    lab.source.sql("SELECT pg_create_physical_replication_slot('other' || n) FROM generate_series(1, 3) n")
    lab.run("--max-rate", "none")
    until(lambda: lab.source.column("SELECT pid FROM pg_stat_activity WHERE query ~ '^SELECT current_setting..max_rep' AND application_name ~ ' copy '"))  # fmt: skip
    lab.source.sql("SELECT pg_drop_replication_slot('other1')")
    lab.assert_equal()
    assert "starts over" not in lab.log


@pytest.mark.long
@pytest.mark.parametrize(
    ("columns", "values"),
    [
        ("id citext PRIMARY KEY", """'Ä"''\\,{%s $1 ' || g"""),
        ("a mood, id varchar, PRIMARY KEY (a, id)", "'NULL', g"),
    ],
)
def test_changed_rows_are_found_by_the_index_of_a_key_of_a_users_type(make_lab, columns, values):
    lab = make_lab(14, 18)
    lab.source.sql(
        f"""CREATE EXTENSION citext; CREATE TYPE mood AS ENUM ('NULL'); CREATE TABLE big ({columns}, n int UNIQUE, pad text);
            INSERT INTO big SELECT {values}, g, repeat('x', 200) FROM generate_series(1, 20000) g; ANALYZE big"""
    )
    lab.arm("index_built", "pause")
    lab.run("--max-rate", "20MB", "--max-snapshot-age", "1")
    lab.hit("index_built")
    lab.source.sql("UPDATE big SET id = lower(id), pad = '' WHERE n = 7")
    until(lambda: lab.target.value("SELECT count(*) FROM pgsub.changed_keys"))
    lab.release("index_built")
    lab.assert_equal()
    until(lambda: lab.source.value("SELECT idx_scan FROM pg_stat_user_indexes WHERE indexrelname = 'big_pkey'"))


@pytest.mark.long
def test_a_key_that_changes_under_another_replica_identity_leaves_no_old_row(lab):
    create(lab)
    lab.source.sql("ALTER TABLE big ALTER n SET NOT NULL")
    lab.arm("chunk_committed", "pause")
    lab.run("--max-rate", "8MB", "--max-snapshot-age", "1")
    lab.hit("chunk_committed")
    lab.stop(signal.SIGKILL)
    lab.release("chunk_committed")
    lab.source.sql(
        """ALTER TABLE big REPLICA IDENTITY USING INDEX big_n_key; UPDATE big SET id = -id WHERE id % 100 = 0;
           ALTER TABLE big REPLICA IDENTITY DEFAULT"""
    )
    lab.start("--max-rate", "none")
    lab.assert_equal()
