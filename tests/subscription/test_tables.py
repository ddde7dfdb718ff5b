"""add, remove, resync and refresh."""

import pytest
from lab import until

pytestmark = pytest.mark.long

TABLES = [f"CREATE TABLE {name} (id int PRIMARY KEY, v int); INSERT INTO {name} VALUES (1, 0)" for name in "abc"]
WRITES = ("UPDATE a SET v = v + 1", "UPDATE b SET v = v + 1")


def published(lab):
    return lab.source.column("SELECT tablename::text FROM pg_publication_tables ORDER BY 1")


def test_add_remove_and_resync_under_writes(lab):
    lab.source.sql(*TABLES)
    lab.start("--table", "a")
    with lab.source.writing(*WRITES):
        assert lab.cli("add", "b", "public.c").stdout == "added public.b\nadded public.c\n"
        lab.wait()
        lab.target.sql("INSERT INTO b VALUES (5, 5)")
        lab.cli("resync", "b", code=2)
        lab.cli("resync", "b", "--yes")
        lab.cli("remove", "c")
        lab.cli("remove", "c", code=2)
        lab.wait()
    lab.assert_equal()
    assert published(lab) == ["a", "b"]
    assert lab.cli("refresh").stdout == "nothing to change\n"  # it undoes neither


def test_requests_are_served_in_order_by_a_later_runner(lab):
    lab.source.sql(*TABLES)
    lab.cli("run", "--endpos", "now")
    assert "no runner is alive" in lab.cli("remove", "a").stderr
    lab.source.sql(*WRITES)
    assert lab.api.add("a").added == ["public.a"]
    lab.api.resync("a")
    lab.start()
    lab.source.sql(*WRITES)
    lab.assert_equal()


def test_readers_keep_the_old_rows_during_a_resync(lab):
    lab.source.sql(*TABLES)
    lab.start()
    lab.target.sql("UPDATE a SET v = 7")
    lab.arm("chunk_written", "pause")
    lab.api.resync("a")
    lab.hit("chunk_written")
    assert lab.target.column("SELECT v FROM a") == [7]
    lab.release("chunk_written")
    lab.assert_equal()


def test_removing_a_table_ends_its_worker_and_its_slot(lab):
    lab.source.sql(*TABLES)
    lab.start("--exclude-table", "c")
    lab.arm("finishedcopy_stored", "pause")
    lab.api.add("c")
    lab.hit("finishedcopy_stored")
    lab.api.remove("c")
    lab.wait()
    until(lambda: len(lab.slots()) == 1 and len(lab.workers()) == 1)


def test_add_refuses_a_table_with_no_identity(lab):
    lab.source.sql(*TABLES)
    lab.start()
    lab.source.sql("CREATE TABLE bare (v int); INSERT INTO bare VALUES (1)")
    assert "no replica identity" in lab.cli("add", "bare", code=3).stderr
    lab.source.sql("UPDATE bare SET v = 2")
    lab.cli("add", "bare", "--set-replica-identity")
    lab.assert_equal()


def test_refresh_follows_the_patterns(lab):
    lab.source.sql(*TABLES)
    lab.start("--schema", "PUB*", "--exclude-table", "public.c*")
    lab.source.sql("DROP TABLE b", 'CREATE TABLE "D" (id int PRIMARY KEY); CREATE TABLE cc (id int PRIMARY KEY)')
    assert "dropped on the source" in lab.blocked().message
    assert lab.api.status().unsubscribed_tables == ['public."D"']
    changes = lab.json("refresh")
    assert (changes["added"], changes["removed"]) == (['public."D"'], ["public.b"])
    lab.wait()
    assert lab.target.value("SELECT count(*) FROM b") == 1


def test_a_users_publication_is_followed_and_never_altered(lab):
    lab.source.sql(*TABLES, "CREATE PUBLICATION \"My 'own'\" FOR TABLE a")
    lab.start("--publication", "My 'own'")
    lab.cli("add", "b", code=3)
    lab.cli("remove", "a", code=3)
    lab.source.sql("ALTER PUBLICATION \"My 'own'\" ADD TABLE b", *WRITES)
    lab.api.refresh()
    lab.source.sql(*WRITES)
    lab.wait()
    assert lab.target.value("SELECT v FROM b") == 2
    lab.api.drop()
    assert published(lab) == ["a", "b"]


def identities(db):
    return dict(db.rows("SELECT relname, relreplident::text FROM pg_class WHERE relname ~ '^bare_.$'"))


def test_an_identity_that_pgsub_sets_is_full_and_goes_when_nothing_needs_it(make_lab):
    lab, other = make_lab(), make_lab()
    other.source = lab.source
    lab.source.sql(
        *(f"CREATE TABLE bare_{name} (id int NOT NULL, v int); INSERT INTO bare_{name} VALUES (1)" for name in "abcd"),
        "CREATE UNIQUE INDEX old ON bare_a (id); ALTER TABLE bare_b REPLICA IDENTITY NOTHING",
    )
    before = identities(lab.source)
    said = lab.cli("check", "--set-replica-identity").stdout
    lab.start("--set-replica-identity", "--follow-ddl")
    for name in ("public.bare_a", "public.bare_b"):
        assert name in said and "REPLICA IDENTITY FULL" in said
        assert "to REPLICA IDENTITY FULL" in lab.log and name in lab.log
    assert [table.key for table in lab.api.verify().tables if table.name == "public.bare_a"] == [["id"]]
    lab.source.sql("CREATE UNIQUE INDEX new ON bare_a (id); DROP INDEX old", "UPDATE bare_a SET v = 1")
    lab.source.sql("CREATE PUBLICATION theirs FOR TABLE bare_c")
    other.cli("run", "--table", "bare_d", "--endpos", "now")
    lab.assert_equal()
    assert identities(lab.target) == before and identities(other.target) == {"bare_d": "d"}

    lab.api.remove("bare_b")
    until(lambda: identities(lab.source)["bare_b"] == "n")
    lab.api.drop()
    assert identities(lab.source) == before | {"bare_c": "f", "bare_d": "f"}
    other.api.drop()
    assert identities(lab.source) == before | {"bare_c": "f"}
    lab.source.sql(*(f"UPDATE bare_{name} SET v = 2" for name in "abcd"))


def test_the_reverse_subscription_has_the_identity_for_as_long_as_it_lasts(lab):
    lab.source.sql("CREATE TABLE bare_a (v int); INSERT INTO bare_a VALUES (1)")
    lab.start("--set-replica-identity")
    lab.cli("cutover", "--yes", "--reverse")
    assert (identities(lab.source), identities(lab.target)) == ({"bare_a": "d"}, {"bare_a": "f"})
    lab.target.sql("UPDATE bare_a SET v = 2")
    lab.cli("run", "--source", lab.target.conninfo, "--target", lab.source.conninfo, "--endpos", "now")
    assert lab.source.column("TABLE bare_a") == [2]
    lab.cli("drop", "--yes")
    assert identities(lab.target) == {"bare_a": "d"}


@pytest.mark.parametrize("key", ["", ", UNIQUE (v)", ", id serial PRIMARY KEY"])
def test_no_copy_doubles_rows_that_no_key_covers(lab, key):
    lab.source.sql("CREATE TABLE t (v int); ALTER TABLE t REPLICA IDENTITY FULL; INSERT INTO t VALUES (NULL)")
    lab.target.sql(f"CREATE TABLE t (v int{key})")
    lab.cli("run", "--endpos", "now")
    lab.api.drop()
    assert "DELETE FROM ONLY public.t;" in lab.cli("run", code=3).stderr
    if not key:
        lab.target.sql("DELETE FROM ONLY public.t")
        lab.start()
        lab.api.remove("t")
        assert "doubling" in lab.cli("add", "t", code=3).stderr
        lab.target.sql("DELETE FROM ONLY public.t")
        lab.arm("datasync_stored", "pause")
        lab.api.add("t")
        lab.hit("datasync_stored")
        lab.target.sql("INSERT INTO t VALUES (NULL)")  # after the check
        lab.release("datasync_stored")
        assert "doubling" in lab.blocked().message
        lab.api.resync("t")
        lab.assert_equal()
    assert lab.target.column("SELECT v FROM t") == [None]


def test_a_shared_table_with_no_key_takes_each_tables_rows_once(lab):
    for name in "ab":
        lab.source.sql(f"CREATE TABLE {name} AS SELECT '{name}' AS v; ALTER TABLE {name} REPLICA IDENTITY FULL")
    lab.target.sql("CREATE TABLE merged (v text)")
    flags = {name: ("--name", name, "-t", name, "--map-table", f"public.{name}=public.merged") for name in "ab"}
    for name in "ab":
        lab.cli("run", *flags[name], "--endpos", "now")
    lab.cli("drop", "--yes", "--name", "b")
    assert "earlier copy of public.b" in lab.cli("run", *flags["b"], code=3).stderr
    assert lab.target.column("SELECT v FROM merged ORDER BY 1") == ["a", "b"]


def test_a_leafs_rows_are_looked_for_within_its_bounds_and_as_the_owner(lab):
    bucket = """CREATE FUNCTION bucket(v int) RETURNS int IMMUTABLE LANGUAGE plpgsql AS $$ BEGIN
                    ASSERT current_user = 'parter' OR current_setting('application_name') !~ '^pgsub'; RETURN v; END $$;
                CREATE TABLE p (v int) PARTITION BY LIST (bucket(v))"""
    lab.both("CREATE ROLE parter", bucket, "ALTER TABLE p OWNER TO parter")
    for n in (1, 2):
        lab.source.sql(f"CREATE TABLE p{n} PARTITION OF p FOR VALUES IN ({n}); INSERT INTO p VALUES ({n})")
    lab.target.sql(
        "CREATE TABLE rest PARTITION OF p DEFAULT; ALTER TABLE rest OWNER TO parter; INSERT INTO p VALUES (2)"
    )
    lab.run("--set-replica-identity")
    lab.reaches("p1", "r")
    assert "doubling" in lab.blocked().message
    assert lab.target.column("SELECT v FROM p ORDER BY 1") == [1, 2]
