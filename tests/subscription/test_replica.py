"""What a replica's owner does with refresh, and learns from status."""

import signal

import psycopg
import pytest
from lab import until

pytestmark = pytest.mark.long

TABLES = [f"CREATE TABLE {name} (id int PRIMARY KEY, v int); INSERT INTO {name} VALUES (1, 0)" for name in "abc"]


@pytest.mark.parametrize("major", [14, 18])
def test_the_publications_change_under_writes(make_lab, major):
    lab = make_lab(major)
    lab.source.sql(*TABLES, "CREATE PUBLICATION old FOR TABLE a, b")
    lab.start("--publication", "old")
    copied_by = lab.target.value("SELECT xmin::text FROM a WHERE id = 1")
    assert "no publication nothing" in lab.cli("refresh", "--publication", "nothing", code=3).stderr
    with lab.source.writing("UPDATE c SET v = v + 1"):
        with lab.source.holding("INSERT INTO a VALUES (2, 0)"):  # a change that is older than the publication
            lab.source.sql("CREATE PUBLICATION new FOR TABLE a, c")
            refresh = lab.spawn("refresh", "--publication", "new")
            until(lambda: any(slot.endswith("refresh") for slot in lab.slots()))
        assert refresh.wait(60) == 0
        lab.wait()
    lab.source.sql("DROP PUBLICATION old", "INSERT INTO a VALUES (3, 0)", "UPDATE b SET v = 1")
    lab.target.sql("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE application_name ~ 'default apply'")
    lab.wait()  # The run has the old list among its options, and relaunches its worker.
    assert lab.target.column("SELECT id FROM a ORDER BY 1") == [1, 2, 3]
    assert lab.target.value("SELECT xmin::text FROM a WHERE id = 1") == copied_by
    assert lab.target.rows("TABLE b") == [(1, 0)]
    assert lab.target.rows("TABLE c") == lab.source.rows("TABLE c")
    assert not lab.problems()
    assert lab.cli("refresh", "--publication", "new").stdout == "nothing to change\n"
    lab.stop(signal.SIGKILL)
    assert "refresh --publication" in lab.cli("run", "--publication", "old", code=3).stderr


def test_a_list_with_a_table_that_cannot_be_added_changes_nothing(lab):
    lab.source.sql(*TABLES, "CREATE PUBLICATION old FOR TABLE a", "CREATE PUBLICATION new FOR TABLE b")
    lab.target.sql("CREATE TABLE b (id int PRIMARY KEY)")
    lab.start("--publication", "old")
    lab.cli("refresh", "--publication", "new", code=3)
    lab.source.sql("UPDATE a SET v = 1")
    lab.wait()
    assert lab.target.rows("TABLE a") == [(1, 1)]


def test_refresh_brings_sequences_and_materialized_views(lab):
    lab.source.sql(
        "CREATE TABLE item (id serial PRIMARY KEY); INSERT INTO item SELECT FROM generate_series(1, 5)",
        "CREATE MATERIALIZED VIEW total AS SELECT count(*) AS n FROM item",
        "CREATE MATERIALIZED VIEW doubled AS SELECT 2 * n AS n FROM total",
    )
    lab.start()
    with pytest.raises(psycopg.errors.ObjectNotInPrerequisiteState):
        lab.target.rows("TABLE doubled")
    assert "of pgsub's own" in lab.cli("refresh", "--publication", "mine", code=3).stderr
    lab.source.sql("INSERT INTO item DEFAULT VALUES")
    changes = lab.json("refresh", "--sequences", "--materialized-views")
    assert changes["sequences"] == ["public.item_id_seq"]
    assert changes["materialized_views"] == ["public.total", "public.doubled"]
    assert lab.target.value("TABLE doubled") == 12
    assert lab.target.value("SELECT nextval('item_id_seq')") == 7
    lab.stop()
    lab.api.refresh(sequences=True, materialized_views=True)
    assert lab.target.value("SELECT nextval('item_id_seq')") == 8


def written_by_others(lab):
    return {table.name: table.written_by_others for table in lab.api.status().tables if table.written_by_others}


def notices_a_write(lab, table):
    """The runner must have looked at the table once before, so this writes until it notices."""

    def is_noticed():
        lab.target.sql(f"UPDATE {table} SET v = v")
        return f"public.{table}" in written_by_others(lab)

    until(is_noticed, "the write to be noticed")


@pytest.mark.parametrize("major", [14, 18])
def test_status_notices_only_the_writes_of_others(make_lab, major):
    lab = make_lab(18, major)
    lab.source.sql(
        *TABLES,
        "CREATE TABLE bag (v int); ALTER TABLE bag REPLICA IDENTITY FULL; INSERT INTO bag VALUES (0)",
        "CREATE TABLE swap (id int PRIMARY KEY, u int UNIQUE); INSERT INTO swap VALUES (1, 1), (2, 2)",
        "CREATE TABLE numbered (id int GENERATED ALWAYS AS IDENTITY PRIMARY KEY); INSERT INTO numbered DEFAULT VALUES",
    )
    lab.start("--writers", "2")
    swap = "UPDATE swap SET u = -u; UPDATE swap SET u = 3 + u"
    with lab.source.writing(
        "UPDATE a SET v = v + 1", "UPDATE bag SET v = v + 1", "UPDATE numbered SET id = DEFAULT", swap, pause=0.05
    ):
        lab.api.resync("b")
        notices_a_write(lab, "c")
        if major >= 15:
            notices_a_write(lab, "a")
    assert written_by_others(lab).keys() - {"public.a"} == {"public.c"}
    said = lab.cli("status").stdout
    assert "WARNING: someone else has written to" in said and "public.c" in said


def test_a_repair_ends_the_warning_and_raises_none(lab):
    lab.source.sql(*TABLES)
    lab.start()
    notices_a_write(lab, "a")
    lab.stop()
    lab.target.sql("DELETE FROM a")
    lab.start()
    assert lab.api.verify(repair=True).equal
    notices_a_write(lab, "b")
    assert written_by_others(lab).keys() == {"public.b"}


def test_migrate_reads_a_verified_table_again_once_someone_else_has_written_to_it(lab):
    lab.source.sql(*TABLES)
    lab.start()
    lab.cli("verify")
    notices_a_write(lab, "a")
    lab.target.sql("UPDATE a SET v = -1")
    assert "rows differ" in lab.cli("migrate", "--rehearse", "--accept-differences", code=3).stderr


def test_a_second_subscription_is_no_stranger(lab, make_lab):
    other = make_lab()
    other.target = lab.target
    lab.source.sql(*TABLES)
    other.source.sql("CREATE TABLE a (id int PRIMARY KEY, v int); INSERT INTO a VALUES (2, 0)")
    lab.start()
    other.run("--name", "other")
    with other.source.writing("UPDATE a SET v = v + 1", pause=0.05):
        until(lambda: lab.target.rows("SELECT FROM a WHERE v > 0"))
        notices_a_write(lab, "b")
        notices_a_write(lab, "c")
    other.stop()
    assert "public.a" not in written_by_others(lab)
