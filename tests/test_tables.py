"""add, remove, resync and refresh."""

from lab import until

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
