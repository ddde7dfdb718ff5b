"""Reading ahead of the writer, on a target whose every read is slow."""

import shutil
import subprocess
from pathlib import Path

import pytest
from lab import need, until

ITEMS = """CREATE TABLE items (id int PRIMARY KEY, email text, note text) WITH (fillfactor = 10);
           CREATE INDEX ON items (lower(email)) WHERE id > 0;
           INSERT INTO items SELECT n, md5(n::text), repeat('.', 400) FROM generate_series(1, 12000) n ORDER BY 2"""
# The last statement of a lookup may be the one that leaves its table's settings.
READERS = """SELECT count(*) FROM pg_stat_activity
             WHERE application_name = 'pgsub default read-ahead' AND query ~ 'wanted|set_config'"""
SCATTERED = "UPDATE items SET email = md5(email) WHERE id % 6 = 0"


@pytest.fixture
def make_slow_lab(own_server, make_lab):
    need(shutil.which("cc"), "a C compiler")
    target = own_server(shared_buffers="16MB", log_min_messages="error")
    library = target.home / "slow_disk.so"
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-o", library, Path(__file__).parents[1] / "slow_disk.c", "-ldl"], check=True
    )

    def make(*on_target, on_both=()):
        lab = make_lab(target=target)
        lab.both(ITEMS, *on_both)
        lab.target.sql(*on_target)
        lab.cli("run", "--no-copy-data", "--endpos", "now")
        target.stop()
        target.environment["LD_PRELOAD"] = str(library)
        target.start()
        return lab

    return make


@pytest.fixture
def slow_lab(make_slow_lab):
    return make_slow_lab()


@pytest.mark.long
@pytest.mark.parametrize("trigger", [False, True], ids=["folded", "ordered"])
def test_other_connections_read_the_pages_and_keep_no_lock(slow_lab, trigger):
    lab = slow_lab
    if trigger:
        lab.target.sql(
            """CREATE FUNCTION nothing() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NULL; END';
               CREATE TRIGGER nothing AFTER UPDATE ON items FOR EACH ROW EXECUTE FUNCTION nothing();
               ALTER TABLE items ENABLE REPLICA TRIGGER nothing"""
        )
    lab.source.sql(SCATTERED)
    lab.start("--verbose")
    assert lab.target.value(READERS) > 1
    assert "cannot read ahead" not in lab.log
    lab.target.sql("LOCK items NOWAIT; SELECT")
    lab.target.sql(READERS.replace("count(*)", "pg_terminate_backend(pid)"))
    lab.source.sql(SCATTERED, "DELETE FROM items WHERE id % 7 = 0")
    lab.assert_equal()
    assert "ERROR" not in lab.log


PARTITIONED = """
    ALTER TABLE items RENAME TO whole; CREATE TABLE items (LIKE whole, PRIMARY KEY (id)) PARTITION BY HASH (id);
    DO $$ BEGIN FOR n IN 0..39 LOOP EXECUTE format(
        'CREATE TABLE p%s PARTITION OF items FOR VALUES WITH (MODULUS 40, REMAINDER %1$s) WITH (fillfactor = 10)', n);
    END LOOP; END $$;
    INSERT INTO items TABLE whole; DROP TABLE whole; CREATE INDEX ON items (email)"""
# Planning any query of the table calls the function.
OWNED = """
    CREATE FUNCTION only_as_owner() RETURNS int IMMUTABLE LANGUAGE plpgsql AS $$ BEGIN
        IF current_user <> 'application' AND current_setting('application_name') ~ 'pgsub' THEN RAISE 'wrong role'; END IF;
        RETURN 0;
    END $$;
    CREATE ROLE application; CREATE INDEX ON items (id) WHERE id < only_as_owner();
    DO $$ DECLARE t regclass; BEGIN FOR t IN SELECT 'items' UNION SELECT relid FROM pg_partition_tree('items') LOOP
        EXECUTE format('ALTER TABLE %s OWNER TO application', t);
    END LOOP; END $$"""


@pytest.mark.long
@pytest.mark.parametrize(
    ("on_target", "on_both"),
    [([], [PARTITIONED]), ([PARTITIONED], []), ([OWNED], []), ([PARTITIONED, OWNED], [])],
    ids=["leaves", "root", "owner", "owners-root"],
)
def test_many_partitions_and_an_owners_table_are_read_ahead(make_slow_lab, on_target, on_both):
    lab = make_slow_lab(*on_target, on_both=on_both)
    lab.source.sql("UPDATE items SET email = md5(email) WHERE id % 5 = 0")
    lab.start("--verbose")
    assert "cannot read ahead" not in lab.log
    assert lab.target.rows("TABLE items ORDER BY id") == lab.source.rows("TABLE items ORDER BY id")
    lab.stop()
    scans = "SELECT sum(idx_scan) FROM pg_stat_user_indexes WHERE indexrelname ~ 'email|lower'"
    until(lambda: lab.target.value(scans) > 100, "lookups in an index that only the readers search", 30)


@pytest.mark.long
def test_it_leaves_scarce_connections_alone(slow_lab):
    lab = slow_lab
    lab.target.sql("ALTER SYSTEM SET max_connections = 8")
    lab.target.server.stop()
    lab.target.server.start()
    lab.source.sql(SCATTERED)
    lab.run("--verbose")
    until(lambda: "not reading ahead" in lab.log, seconds=30)
    lab.assert_equal()
    assert lab.target.value(READERS) == 0
