"""Sources that a plain subscription or a plain restore cannot move."""

import pytest

T = "CREATE TABLE t (id int PRIMARY KEY);"


def test_hash_partitions_on_an_enum_go_through_their_root(lab):
    labels = ", ".join(f"'r{n}'" for n in range(20))
    lab.source.sql(
        f"""CREATE TYPE region AS ENUM ({labels}); CREATE DOMAIN regions AS region[];
            CREATE TABLE parcel (day int, r regions, n int, PRIMARY KEY (day, r)) PARTITION BY LIST (day)"""
    )

    def add_day(day):
        leaf = "CREATE TABLE day{0}_{1} PARTITION OF day{0} FOR VALUES WITH (MODULUS 2, REMAINDER {1});"
        lab.source.sql(
            f"""CREATE TABLE day{day} PARTITION OF parcel FOR VALUES IN ({day}) PARTITION BY HASH (r);
                {leaf.format(day, 0)} {leaf.format(day, 1)}
                INSERT INTO parcel SELECT {day}, ARRAY[r], 0 FROM unnest(enum_range(NULL::region)) r"""
        )

    add_day(1)
    lab.start()
    add_day(2)
    lab.wait()
    lab.source.sql("UPDATE parcel SET n = 1; DELETE FROM parcel WHERE r[1] = 'r3'")
    lab.cli("verify")
    lab.api.cutover()
    assert lab.target.rows("TABLE parcel ORDER BY 1, 2") == lab.source.rows("TABLE parcel ORDER BY 1, 2")
    assert (
        lab.target.value("SELECT count(*) FROM pg_index WHERE indisvalid AND indrelid >= 16384 AND indisprimary") >= 7
    )


@pytest.mark.parametrize("enabled", ["ENABLE", "ENABLE ALWAYS"])
def test_an_event_trigger_that_needs_the_search_path_notes_the_same_on_both_sides(lab, enabled):
    lab.source.sql(
        f"""CREATE TABLE bare (n int); CREATE MATERIALIZED VIEW m AS TABLE bare;
            CREATE TABLE ddl_log (id serial PRIMARY KEY, tag text);
            CREATE FUNCTION note() RETURNS event_trigger LANGUAGE plpgsql
                AS 'BEGIN INSERT INTO ddl_log (tag) VALUES (tg_tag); END';
            CREATE EVENT TRIGGER note ON ddl_command_end EXECUTE FUNCTION note(); ALTER EVENT TRIGGER note {enabled}"""
    )
    lab.start("--set-replica-identity", "--follow-ddl")
    assert lab.api.cutover().outcome == "done"
    assert lab.source.rows("SELECT FROM pg_publication") == []
    lab.api.drop(lift_fence=True)
    for query in ("TABLE ddl_log ORDER BY 1", "SELECT evtname, evtenabled FROM pg_event_trigger"):
        assert lab.target.rows(query) == lab.source.rows(query) != []


def test_check_foresees_a_refresh_that_needs_the_search_path(make_lab):
    lab = make_lab(14, 18)
    lab.source.sql(
        f"""{T} CREATE FUNCTION total() RETURNS int8 LANGUAGE plpgsql AS 'BEGIN RETURN (SELECT count(*) FROM t); END';
            CREATE FUNCTION twice() RETURNS int8 LANGUAGE plpgsql AS 'BEGIN RETURN 2 * public.total(); END';
            CREATE VIEW plain AS SELECT twice(); CREATE MATERIALIZED VIEW m AS TABLE plain;
            CREATE MATERIALIZED VIEW fine AS SELECT * FROM ts_stat('SELECT id::text::tsvector FROM public.t')"""
    )
    (found,) = (each for each in lab.api.check().findings if "no search path" in each.message)
    lab.source.sql(found.sql)
    lab.start()
    lab.api.cutover()
    assert lab.target.column("TABLE m") == [0]


def test_check_notices_that_pgoutput_is_not_allowed(make_lab, own_server):
    lab = make_lab(own_server())
    if not lab.source.rows("SELECT FROM pg_settings WHERE name = 'output_plugin_libraries'"):
        pytest.skip("this minor version allows every plugin")
    lab.source.sql(
        "CREATE ROLE mover LOGIN REPLICATION",
        "ALTER SYSTEM SET output_plugin_libraries = test_decoding",
        "SELECT pg_reload_conf()",
    )
    for lab.source.user in ("mover", "postgres"):
        (found,) = (each for each in lab.api.check().findings if "output_plugin_libraries" in each.message)
    lab.source.psql(found.sql)
    assert lab.source.value("SHOW output_plugin_libraries") == "test_decoding, pgoutput"


def test_verify_passes_a_foreign_partition(lab):
    lab.source.sql(
        """CREATE FOREIGN DATA WRAPPER nowhere; CREATE SERVER far FOREIGN DATA WRAPPER nowhere;
           CREATE TABLE event (id int NOT NULL) PARTITION BY LIST (id);
           CREATE FOREIGN TABLE event_1 PARTITION OF event FOR VALUES IN (1) SERVER far;
           CREATE TABLE event_2 PARTITION OF event (PRIMARY KEY (id)) FOR VALUES IN (2); INSERT INTO event_2 VALUES (2)"""
    )
    lab.start()
    lab.cli("verify")
    assert lab.api.cutover().outcome == "done"
