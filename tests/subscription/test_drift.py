"""Changes that alter the source's rows and send none. Each is reported, and its fix makes the rows equal."""

import pytest
from lab import until

import pgsub

TREE = """CREATE TABLE log (day int PRIMARY KEY, size int) PARTITION BY RANGE (day);
          CREATE TABLE log_1 PARTITION OF log FOR VALUES FROM (0) TO (10);
          CREATE TABLE log_2 PARTITION OF log FOR VALUES FROM (10) TO (20);
          CREATE TABLE log_3 PARTITION OF log FOR VALUES FROM (20) TO (30);
          INSERT INTO log VALUES (1, 1), (11, 1);"""
VIA_ROOT = "CREATE PUBLICATION mine FOR TABLE log WITH (publish_via_partition_root)"


def mend(lab, *, copies):
    """Do as check says. Returns what it has said."""
    with pytest.raises(pgsub.Blocked):
        lab.wait()
    found = [each for each in lab.api.check().findings if each.level == "blocker"]
    assert found and any("resync" in each.hint for each in found) == bool(copies)
    lab.target.sql(*dict.fromkeys(each.sql for each in found if each.sql))
    if copies:
        lab.api.resync(*copies)
    lab.assert_equal()
    return " ".join(each.message for each in found)


def noted(lab):
    """Wait until the runner has compared the catalogs as they are now."""
    xid = lab.source.value("SELECT txid_current()")
    until(lambda: lab.wait() and lab.target.rows("SELECT FROM pgsub.horizon WHERE xid > %s", xid))


def test_a_rewrite_is_told_from_vacuum_full_and_truncate(lab):
    lab.source.sql(
        """CREATE TABLE t (id int PRIMARY KEY, n int); INSERT INTO t VALUES (1, 1);
           ALTER TABLE t ADD fee int DEFAULT 5, ADD tax int DEFAULT 1; CREATE TABLE u (LIKE t INCLUDING ALL, note text);
           CREATE TABLE v (id int PRIMARY KEY); INSERT INTO v VALUES (1); ALTER TABLE v ADD fee int DEFAULT 5"""
    )
    lab.start()
    lab.source.sql("VACUUM FULL t", "CLUSTER t USING t_pkey")
    lab.source.sql("ALTER TABLE u ALTER n SET NOT NULL; TRUNCATE u; INSERT INTO u VALUES (2, 2)")
    lab.assert_equal()
    lab.source.sql("ALTER TABLE v ALTER fee TYPE int USING fee * 100", "VACUUM FULL v")
    assert "public.t" not in mend(lab, copies=["v"])


def test_changed_types_are_found_wherever_they_are_nested(lab):
    lab.source.sql(
        """CREATE TYPE stage AS ENUM ('open', 'paid'); CREATE DOMAIN stages AS stage[];
           CREATE TYPE pair AS (s stages, n int); CREATE TABLE t (id int PRIMARY KEY, p pair[]);
           INSERT INTO t VALUES (1, ARRAY[('{open,paid}', 1)::pair])"""
    )
    lab.start()
    for change, copies in (
        ("ALTER TYPE stage RENAME VALUE 'open' TO 'it''s due'", []),
        ('ALTER TYPE pair RENAME ATTRIBUTE n TO m; ALTER TYPE pair ADD ATTRIBUTE o text COLLATE "C"', []),
        ("ALTER TYPE pair DROP ATTRIBUTE m, ADD ATTRIBUTE m int", ["t"]),
        (
            """ALTER TYPE stage RENAME VALUE 'paid' TO 'x'; ALTER TYPE stage RENAME VALUE 'it''s due' TO 'paid';
               ALTER TYPE stage RENAME VALUE 'x' TO 'it''s due'""",
            ["t"],
        ),
    ):
        lab.source.sql(change)
        mend(lab, copies=copies)
        noted(lab)
    assert lab.target.schema(lab.target.server.bin) == lab.source.schema(lab.target.server.bin)


@pytest.mark.parametrize("major", [17, 18])
def test_changed_expressions_and_parents(make_lab, major):
    lab = make_lab(major)
    lab.source.sql(
        TREE,
        """CREATE TABLE parent (id int PRIMARY KEY); CREATE TABLE heir (id int PRIMARY KEY); INSERT INTO heir VALUES (1);
           CREATE TABLE t (id int PRIMARY KEY, g int GENERATED ALWAYS AS (id * 2) STORED); INSERT INTO t VALUES (1)""",
    )
    lab.start()
    lab.source.sql(
        """ALTER TABLE t ALTER g SET EXPRESSION AS (id * 3); ALTER TABLE heir INHERIT parent;
           ALTER TABLE log DETACH PARTITION log_2; ALTER TABLE log ADD note text COLLATE "C" DEFAULT 'a'"""
    )
    mend(lab, copies=[])
    assert lab.target.rows("SELECT (SELECT count(*) FROM parent), pg_collation_for(note) FROM log") == [(1, '"C"')]
    lab.source.sql("ALTER TABLE t ALTER g DROP EXPRESSION; UPDATE t SET g = 7")
    mend(lab, copies=["t"])


def test_changes_below_a_published_root(lab):
    lab.source.sql(TREE, VIA_ROOT)
    lab.start("--publication", "mine")
    for harmless in (
        "VACUUM FULL log",
        "TRUNCATE log; INSERT INTO log VALUES (2, 2), (12, 2)",
        "CREATE TABLE log_4 PARTITION OF log FOR VALUES FROM (30) TO (40)",
    ):
        lab.source.sql(harmless)
        lab.wait()
    lab.target.sql("CREATE TABLE log_4 PARTITION OF log FOR VALUES FROM (30) TO (50)")
    lab.source.sql("ALTER TABLE log ADD kind int DEFAULT 3")
    lab.target.sql(*(each.sql for each in lab.api.check().findings if each.level == "blocker" and each.sql))
    assert lab.target.column("SELECT kind FROM log") == [3, 3]
    lab.api.resync("log")
    for change in (
        "TRUNCATE log_1; INSERT INTO log VALUES (3, 3)",
        "ALTER TABLE log ALTER size TYPE int USING size * 8",
        """ALTER TABLE log DETACH PARTITION log_2; UPDATE log_2 SET size = 0;
           ALTER TABLE log ATTACH PARTITION log_2 FOR VALUES FROM (10) TO (20)""",
        """CREATE TABLE log_5 (LIKE log); INSERT INTO log_5 VALUES (41);
           ALTER TABLE log ATTACH PARTITION log_5 FOR VALUES FROM (40) TO (50)""",
    ):
        lab.wait()
        lab.source.sql(change)
        assert "resync" in lab.blocked().hint
        lab.api.resync("log")
        lab.wait()
        assert lab.target.rows("TABLE log ORDER BY 1") == lab.source.rows("TABLE log ORDER BY 1")


def test_following_ddl_reports_what_it_cannot_follow(lab):
    lab.source.sql(
        TREE, "CREATE TYPE stage AS ENUM ('open'); CREATE TABLE t (s stage PRIMARY KEY); INSERT INTO t VALUES ('open')"
    )
    lab.target.sql("CREATE TABLE log (day int PRIMARY KEY, size int); CREATE TABLE t (s text PRIMARY KEY)")
    lab.start("--follow-ddl")
    lab.source.sql("ALTER TYPE stage RENAME VALUE 'open' TO 'due'; DROP TABLE log_1")
    assert "log_1 has been dropped" in lab.blocked().message
    lab.api.refresh()
    lab.wait()
    assert lab.target.column("TABLE t") == ["due"]


def test_cutover_carries_a_renamed_label_over_between_the_rows_before_and_after(lab):
    lab.source.sql("CREATE TYPE stage AS ENUM ('open'); CREATE TABLE t (id int PRIMARY KEY, s stage)")
    lab.cli("run", "--endpos", "now")
    lab.source.sql(
        "INSERT INTO t VALUES (1, 'open')",
        "ALTER TYPE stage RENAME VALUE 'open' TO 'due'",
        "INSERT INTO t VALUES (2, 'due')",
    )
    lab.cli("cutover", "--yes")
    assert lab.target.column("SELECT s FROM t") == ["due", "due"]
