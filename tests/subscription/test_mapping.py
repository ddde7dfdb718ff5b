"""Other names on the target, and tables of the target that several write to."""

import pytest
from lab import Db, Lab

import pgsub

pytestmark = pytest.mark.long

TABLE = "CREATE TABLE t (id serial PRIMARY KEY, v int); INSERT INTO t (v) VALUES (1)"
INSERT = "INSERT INTO t (v) VALUES (2)"


@pytest.mark.long
def test_two_sources_feed_one_target_under_other_names(lab):
    other = Lab(Db(lab.source.server, lab.source.name + "_b"), lab.target, lab.folder)
    for source in (lab.source, other.source):
        source.sql(TABLE)
    lab.target.sql(
        'CREATE SCHEMA east; CREATE TABLE east.t (id serial PRIMARY KEY, v int); CREATE TABLE "West" (id serial PRIMARY KEY, v int)'
    )
    assert "no table nowhere.t" in lab.cli("check", "--map-table", "t=nowhere.t", code=3).stdout
    lab.cli("run", "--map-table", "absent=t", code=2)
    lab.start("--map-schema", "public=east")
    other.cli("run", "--name", "west", "--map-table", 't="West"', "--endpos", "now")
    other.source.sql(INSERT, INSERT)
    lab.source.sql("TRUNCATE t", INSERT)
    lab.wait()
    lab.target.sql("UPDATE east.t SET v = 0")
    lab.cli("verify", "--repair", "--yes")
    lab.cli("resync", "t", "--yes")
    other.cli("cutover", "--name", "west", "--yes")
    lab.cli("cutover", "--reverse", "--yes")
    lab.target.sql("INSERT INTO east.t (v) VALUES (3)", 'INSERT INTO "West" (v) VALUES (3)')
    lab.cli("rollback", "--yes")
    assert lab.source.rows("TABLE t ORDER BY 1") == [(2, 2), (3, 3)]
    assert lab.target.column('SELECT id FROM "West" ORDER BY 1') == [1, 2, 3, 4]


def test_two_tables_that_are_merged_never_remove_each_others_rows(lab):
    lab.source.sql(TABLE, "CREATE TABLE u (LIKE t INCLUDING ALL); INSERT INTO u VALUES (9, 9)")
    lab.target.sql("CREATE TABLE merged (id int PRIMARY KEY, v int)")
    lab.start("--map-table", "t=merged", "--map-table", "u=merged")
    assert "cannot be told from those of public.u" in lab.cli("resync", "t", "--yes", code=3).stderr
    assert "are merged" in lab.cli("cutover", "--reverse", "--yes", code=3).stderr
    lab.source.sql("TRUNCATE t")
    assert "cannot be told" in lab.blocked().message
    assert lab.target.column("SELECT id FROM merged ORDER BY 1") == [1, 9]
    lab.api.resync("t", "u")
    lab.wait()
    assert lab.target.column("SELECT id FROM merged") == [9]


@pytest.mark.parametrize(
    "bounds", [("IN (1)", "IN (2)"), ("WITH (MODULUS 2, REMAINDER 0)", "WITH (MODULUS 2, REMAINDER 1)")]
)
def test_leaves_that_go_to_one_flat_table(lab, bounds):
    by_list = bounds[0].startswith("IN")
    lab.source.sql(
        f"CREATE TABLE p (id int PRIMARY KEY) PARTITION BY {'LIST' if by_list else 'HASH'} (id)",
        *(f"CREATE TABLE p{n} PARTITION OF p FOR VALUES {bound}" for n, bound in enumerate(bounds, 1)),
        "INSERT INTO p VALUES (1), (2)",
    )
    lab.target.sql("CREATE TABLE p (id int PRIMARY KEY)")
    lab.start()
    lab.target.sql("DELETE FROM p WHERE id = 1")
    lab.api.resync("p")
    lab.wait()
    assert lab.target.column("SELECT id FROM p ORDER BY 1") == [1, 2]
    if by_list:  # a leaf is truncated while its own worker has it
        lab.arm("finishedcopy_stored", "pause")
        lab.api.resync("p1")
        lab.hit("finishedcopy_stored")
        lab.source.sql("TRUNCATE p1")
        lab.release("finishedcopy_stored")
        lab.wait()
        assert lab.target.column("SELECT id FROM p") == [2]
    else:
        with pytest.raises(pgsub.Blocked, match="Resync together"):
            lab.api.resync("p1")


def test_a_table_that_two_subscriptions_share_has_no_way_back_and_no_resync(lab):
    other = Lab(Db(lab.source.server, lab.source.name + "_b"), lab.target, lab.folder)
    lab.source.sql(TABLE)
    other.source.sql(TABLE, "UPDATE t SET id = 100")
    lab.start()
    other.cli("run", "--name", "west", "--endpos", "now")
    for command in (["cutover", "--reverse"], ["resync", "t"]):
        assert "subscription west writes to public.t too" in lab.cli(*command, "--yes", code=3).stderr
    other.cli("drop", "--name", "west", "--yes")


def test_what_needs_a_renamed_table_is_left_out(lab):
    lab.source.sql(TABLE, "CREATE TABLE u (id int PRIMARY KEY REFERENCES t); CREATE VIEW v AS TABLE t")
    lab.target.sql("CREATE TABLE renamed (id int PRIMARY KEY, v int)")
    lab.cli("run", "--map-table", "t=renamed", "--endpos", "now")
    lab.cli("run", "--map-table", "public.t=public.renamed", "--endpos", "now")
    assert lab.target.rows("SELECT to_regclass('t'), to_regclass('v'), to_regclass('u')::text") == [(None, None, "u")]
    assert lab.api.verify().equal


def test_schemas_that_are_merged_move_there_and_back_whole(lab):
    objects = """CREATE TABLE {0}.k (id int PRIMARY KEY); CREATE MATERIALIZED VIEW {0}.total AS SELECT count(*) FROM {0}.k;
                 CREATE UNLOGGED TABLE {0}.u (id int); CREATE TABLE {1}.j (id int PRIMARY KEY);
                 CREATE TABLE public.y (id int PRIMARY KEY)"""
    lab.source.sql("CREATE SCHEMA a; CREATE SCHEMA b", objects.format("a", "b"), "INSERT INTO a.k VALUES (1)")
    lab.target.sql(objects.format("public", "public"))
    lab.start("--map-schema", "a=public", "--map-schema", "b=public")
    lab.api.cutover(reverse=True)
    assert lab.target.value("TABLE total") == 1
    lab.target.sql(*(f"INSERT INTO {table} VALUES (2)" for table in "kujy"))
    lab.api.rollback()
    assert [lab.source.value(f"SELECT max(id) FROM {table}") for table in ("a.k", "a.u", "b.j", "y")] == [2] * 4


PARTED = """CREATE TABLE {0}.p (id int PRIMARY KEY) PARTITION BY LIST (id);
            CREATE TABLE {0}.p1 PARTITION OF {0}.p FOR VALUES IN (1, 2);"""


def test_a_mapped_root_takes_its_leaves_past_their_namesakes(lab):
    lab.source.sql(PARTED.format("public"), "INSERT INTO p VALUES (2)")
    assert "no table west.p for public.p1" in lab.cli("check", "--map-table", "p=west.p", code=3).stdout
    lab.target.sql("CREATE SCHEMA west", PARTED.format("public"), PARTED.format("west"), "INSERT INTO p VALUES (1)")
    lab.start("--map-table", "p=west.p")
    assert lab.target.column("TABLE west.p") == [2]
    lab.source.sql("TRUNCATE p")
    lab.wait()
    assert (lab.target.column("TABLE p"), lab.target.column("TABLE west.p")) == ([1], [])


def test_a_partition_that_another_subscription_fills_is_shared_with_its_root(lab):
    other = Lab(Db(lab.source.server, lab.source.name + "_b"), lab.target, lab.folder)
    lab.source.sql("CREATE TABLE p (id int PRIMARY KEY)")
    other.source.sql("CREATE TABLE p1 (id int PRIMARY KEY); INSERT INTO p1 VALUES (1)")
    lab.target.sql(PARTED.format("public"))
    lab.start()
    other.cli("run", "--name", "west", "--endpos", "now")
    lab.source.sql("TRUNCATE p")
    assert "subscription west writes to public.p too" in lab.blocked().message
    assert "subscription default writes" in other.cli("resync", "p1", "--name", "west", "--yes", code=3).stderr
    assert lab.target.column("TABLE p") == [1]
    other.cli("drop", "--name", "west", "--yes")


@pytest.mark.parametrize("later", [False, True])
def test_a_leaf_that_goes_through_the_root_takes_its_siblings_along(lab, later):
    """Its rows land in a sibling's namesake."""
    lab.both(PARTED.format("public"), "CREATE TABLE rest PARTITION OF p DEFAULT")
    lab.source.sql("INSERT INTO p VALUES (1), (99)")
    lab.target.sql("CREATE TABLE own PARTITION OF p FOR VALUES IN (50)")
    if later:
        lab.start()
    lab.source.sql("CREATE TABLE p2 PARTITION OF p FOR VALUES IN (3, 4); INSERT INTO p VALUES (3)")
    lab.wait() if later else lab.start()
    assert not any(table.repaired for table in lab.api.verify(repair=True).tables)
    lab.api.resync("p1")
    for leaf, then in (("rest", 98), ("p2", 4), ("p1", 2)):
        lab.source.sql(f"TRUNCATE {leaf}; INSERT INTO p VALUES ({then})")
        lab.wait()
        assert lab.target.column("TABLE p ORDER BY 1") == lab.source.column("TABLE p ORDER BY 1")


def test_no_repair_takes_the_rows_of_a_table_that_is_mapped_into_a_partition(lab):
    lab.source.sql(
        "CREATE TABLE p (id int PRIMARY KEY); CREATE TABLE p1 (LIKE p INCLUDING ALL); INSERT INTO p1 VALUES (1)"
    )
    lab.target.sql(PARTED.format("public"))
    lab.start()
    assert "cannot be told from those of public.p1" in lab.cli("verify", "--repair", "--yes", code=3).stderr
    assert lab.target.column("TABLE p") == [1]
