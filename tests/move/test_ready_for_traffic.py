"""After `done` the target is vacuumed, has its statistics, and has in its cache what the source reads most."""

import pytest

pytestmark = pytest.mark.long


def test_tables_are_vacuumed_and_late_objects_have_statistics(make_lab, own_server):
    lab = make_lab(18, own_server(autovacuum="off"))
    lab.source.sql(
        """CREATE TABLE item (id int PRIMARY KEY, a int); CREATE TABLE other (LIKE item INCLUDING ALL);
           CREATE TABLE grown (LIKE item INCLUDING ALL); CREATE TABLE idle (LIKE item INCLUDING ALL);
           INSERT INTO item SELECT g, g % 7 FROM generate_series(1, 5000) g; INSERT INTO other TABLE item;
           INSERT INTO idle TABLE item; CREATE UNLOGGED TABLE u AS TABLE item; CREATE MATERIALIZED VIEW m AS TABLE item"""
    )
    lab.start()
    lab.target.sql("VACUUM ANALYZE idle", "ANALYZE item, other")
    lab.source.sql(
        """CREATE STATISTICS late ON id, a FROM item; CREATE INDEX doubled ON other ((a * 2));
           INSERT INTO grown TABLE item"""
    )
    lab.api.cutover()
    visible = lab.target.column("SELECT relname FROM pg_class WHERE relallvisible >= 23")  # the pages of 5,000 rows
    assert {"item", "other", "grown", "u", "m"} <= set(visible)
    assert {"doubled", "grown", "u", "m"} <= set(lab.target.column("SELECT tablename FROM pg_stats"))
    assert lab.target.column("SELECT statistics_name FROM pg_stats_ext") == ["late"]
    assert lab.target.value("SELECT pg_stat_get_vacuum_count('idle'::regclass)") == 1


@pytest.mark.parametrize("prewarm", [False, True])
def test_the_cache_has_what_the_source_reads_most(make_lab, own_server, prewarm):
    lab = make_lab(18, own_server(shared_buffers="32MB", autovacuum="off"))
    lab.both("CREATE EXTENSION pg_buffercache", *["CREATE EXTENSION pg_prewarm"] * prewarm)
    lab.source.sql(
        """CREATE TABLE hot (id int PRIMARY KEY, name varchar, note text); CREATE TABLE cold (LIKE hot INCLUDING ALL);
           INSERT INTO hot SELECT g, g, repeat('x', 300) FROM generate_series(1, 30000) g;
           INSERT INTO cold SELECT g, g, repeat('x', 1000) FROM generate_series(1, 40000) g;
           CREATE INDEX pattern ON hot (name varchar_pattern_ops DESC, id) WHERE id > 5;
           CREATE INDEX lowered ON hot (lower(name) COLLATE "C")""",
        "SELECT pg_stat_force_next_flush()",
        "SELECT pg_stat_reset()",
        """SET enable_seqscan = off; SELECT (SELECT note FROM hot WHERE id = g),
                  (SELECT note FROM hot WHERE name ~>=~ g::text AND name ~<=~ g::text AND id > 5),
                  (SELECT note FROM hot WHERE lower(name) COLLATE "C" = g::text) FROM generate_series(1, 3000) g""",
    )
    lab.start()
    lab.target.sql("VACUUM ANALYZE", "CHECKPOINT", "SELECT pg_buffercache_evict_all()")
    lab.api.cutover()
    cached = lab.target.column(
        """SELECT relname FROM pg_class c JOIN pg_buffercache b ON b.relfilenode = c.relfilenode AND relforknumber = 0
           GROUP BY relname, relpages HAVING count(*) > 0.9 * relpages"""
    )
    assert {"hot", "hot_pkey", "pattern", "lowered"} <= set(cached)
    assert "cold" not in cached
