"""check-queries names the statements that the target refuses, answers otherwise or runs worse, and harms nothing."""

import json
import signal

import psycopg
import pytest
from cli.test_service import standby_of
from lab import until

STATISTICS = {"shared_preload_libraries": "pg_stat_statements"}
SHOP = """CREATE TABLE purchase (id int PRIMARY KEY, buyer int, at timestamptz, note text, price float8);
CREATE INDEX by_buyer ON purchase (buyer);
INSERT INTO purchase SELECT g, g % 5000, '2026-01-01'::timestamptz + g * interval '1 minute', md5(g::text), 1.0 / g
FROM generate_series(1, 50000) g;
ANALYZE"""


def kinds(report):
    return {
        each["text"]: [problem["kind"] for problem in each["problems"]]
        for each in report["statements"]
        if each["problems"]
    }


def script(tmp_path, *statements):
    (tmp_path / "app.sql").write_text(";\n".join(statements))
    return "--file", str(tmp_path / "app.sql")


@pytest.fixture
def upgrade(own_server, make_lab):
    lab = make_lab(own_server(13, **STATISTICS), 18)
    lab.source.sql("CREATE EXTENSION pg_stat_statements", SHOP, "SELECT pg_stat_statements_reset()")
    return lab


def streaming(lab, *flags):
    lab.start(*flags)
    lab.wait()


def test_an_upgrade_is_judged_by_the_recorded_statements(upgrade):
    upgrade.source.sql(
        "SELECT note FROM purchase WHERE id = 7",
        "UPDATE purchase SET note = concat('a', 'b') WHERE at > now() - interval '1 day' AND id = 1",
        "SELECT buyer ! FROM purchase WHERE id = 3",
        "UPDATE purchase SET buyer = 1 WHERE id = 0 RETURNING extract(day FROM at) AS day",
        "SELECT count(*) FROM purchase WHERE buyer = 7",
        "SELECT checkpoints_timed FROM pg_stat_bgwriter",
    )
    streaming(upgrade, "--skip-object", "by_buyer")
    report = upgrade.json("check-queries", code=3)
    assert kinds(report) == {
        "SELECT buyer ! FROM purchase WHERE id = $1": ["refused"],
        "UPDATE purchase SET buyer = $1 WHERE id = $2 RETURNING extract($3 FROM at) AS day": ["other_type"],
        "SELECT count(*) FROM purchase WHERE buyer = $1": ["worse_plan"],
        "SELECT checkpoints_timed FROM pg_stat_bgwriter": ["refused"],
    }
    assert {(each["code"], each["level"]) for each in report["findings"]} == {
        ("statement", "blocker"),
        ("result_type", "warning"),
        ("plan", "warning"),
        ("monitoring", "warning"),
    }
    assert not any(
        each["untried"] for each in report["statements"] if "concat($" in each["text"] and "purchase" in each["text"]
    )
    assert upgrade.api.check_queries(accept=["statement"]).ok


@pytest.mark.long
def test_migrate_stops_before_the_fence_for_a_refused_statement(upgrade):
    upgrade.source.sql("SELECT buyer ! FROM purchase WHERE id = 3")
    assert [each["code"] for each in upgrade.json("migrate", "--yes", code=3)["findings"]] == ["statement"]
    upgrade.source.sql("UPDATE purchase SET note = 'still writable' WHERE id = 1")
    assert "statement" in [
        each["code"] for each in upgrade.json("migrate", "--yes", "--accept", "statement")["warnings"]
    ]


@pytest.mark.long
def test_migrate_brings_a_new_function_before_it_judges_a_call(upgrade):
    streaming(upgrade)
    upgrade.source.sql(
        "CREATE FUNCTION total() RETURNS bigint LANGUAGE sql AS 'SELECT count(*) FROM purchase'", "SELECT total()"
    )
    upgrade.cli("check-queries", code=3)
    upgrade.cli("migrate", "--yes")


PLANTED = {
    "index": ("DROP INDEX by_buyer", "SELECT note FROM purchase WHERE buyer = 7", "more_work", "by_buyer"),
    "index of a write": ("DROP INDEX by_buyer", "DELETE FROM purchase WHERE buyer = 7", "worse_plan", "by_buyer"),
    "index in a function": ("DROP INDEX by_buyer", "SELECT bought(7)", "more_work", "by_buyer"),
    "setting": ("ALTER DATABASE {} SET random_page_cost = 10000", "SELECT note FROM purchase WHERE id = 7", "more_work", "random_page_cost"),
    "join": (
        "ALTER DATABASE {0} SET enable_hashjoin = off; ALTER DATABASE {0} SET enable_mergejoin = off",
        "UPDATE purchase a SET price = 0 FROM purchase b WHERE a.note = b.note",
        "worse_plan",
        "enable_hashjoin",
    ),
    "statistics": ("ALTER TABLE purchase ALTER buyer SET (n_distinct = 1); ANALYZE purchase", "SELECT note FROM purchase WHERE buyer = $1", "worse_plan", "statistics"),
    "privilege": ("REVOKE SELECT ON purchase FROM pg_monitor", "SET ROLE pg_monitor; SELECT count(*) FROM purchase", "refused", "permission denied"),
    "row security": ("ALTER TABLE purchase ENABLE ROW LEVEL SECURITY", "SET ROLE pg_monitor; SELECT id FROM purchase", "other_answer", "0 rows"),
    "function": ("DROP FUNCTION bought", "SELECT bought(7)", "refused", "bought"),
    "body": ("CREATE OR REPLACE FUNCTION bought(int) RETURNS bigint STABLE LANGUAGE sql AS 'SELECT 1::int8'", "SELECT bought(7)", "other_answer", "other values"),
    "failing body": ("CREATE OR REPLACE FUNCTION bought(int) RETURNS bigint STABLE LANGUAGE plpgsql AS 'BEGIN RETURN (SELECT note::int FROM purchase WHERE id = 1); END'", "SELECT bought(7)", "refused", "22P02"),
    "collation": ('ALTER TABLE word ALTER text TYPE text COLLATE "en-x-icu"', "SELECT text FROM word ORDER BY text", "other_answer", "another order"),
    "type": ("ALTER TABLE purchase ALTER buyer TYPE bigint", "SELECT buyer FROM purchase WHERE id = 1", "other_type", "bigint"),
}  # fmt: skip


@pytest.mark.long
@pytest.mark.parametrize("name", PLANTED)
def test_a_planted_regression_is_found_with_its_cause(lab, tmp_path, name):
    change, statement, kind, cause = PLANTED[name]
    lab.source.sql(
        SHOP,
        "GRANT SELECT ON purchase TO pg_monitor",
        """CREATE TABLE word (text text COLLATE "C" PRIMARY KEY); INSERT INTO word VALUES ('aardwolf'), ('Zebu')""",
        "CREATE FUNCTION bought(int) RETURNS bigint STABLE LANGUAGE plpgsql AS 'BEGIN RETURN (SELECT count(note) FROM purchase WHERE buyer = $1); END'",
    )
    lab.cli("run", "--endpos", "now")
    lab.cli("check-queries", *script(tmp_path, statement))
    lab.target.sql(change.format(lab.target.name))
    report = lab.json(
        "check-queries", *script(tmp_path, statement), code=3 if kind in ("refused", "other_answer") else 0
    )
    (problem,) = report["statements"][0]["problems"]
    assert problem["kind"] == kind and cause in problem["message"] + problem["cause"]
    assert not any(value in json.dumps(report) for value in ("aardwolf", "c4ca4238", "= 7"))


def test_answers_that_differ_by_chance_raise_no_alarm(lab, tmp_path):
    lab.source.sql(
        SHOP, "CREATE VIEW any_one AS SELECT id FROM purchase LIMIT 1", "CREATE UNLOGGED TABLE cache AS SELECT 1 AS n"
    )
    lab.source.sql(
        "CREATE FUNCTION cached() RETURNS int STABLE LANGUAGE plpgsql AS 'BEGIN RETURN (SELECT n FROM cache); END'"
    )
    streaming(lab)
    lab.target.sql(
        "CREATE INDEX backwards ON purchase (id DESC); CLUSTER purchase USING backwards; DROP INDEX backwards"
    )
    statements = [
        "SELECT count(*), max(id) FROM purchase",
        "SELECT id FROM purchase LIMIT 3",
        "SELECT id FROM purchase ORDER BY buyer LIMIT 3 OFFSET 1",
        "SELECT id FROM purchase ORDER BY buyer",
        "SELECT DISTINCT ON (buyer) id FROM purchase ORDER BY buyer",
        "SELECT sum(price) FROM purchase",
        "SELECT array_agg(id) FROM purchase",
        "SELECT id, row_number() OVER (ORDER BY buyer) FROM purchase",
        "SELECT now(), ctid FROM purchase WHERE id = 1",
        "SELECT count(*) FROM pg_class",
        "SELECT cached()",
        "TABLE any_one",
        "TABLE cache",
    ]
    with lab.source.writing("INSERT INTO purchase (id, price) SELECT max(id) + 1, 0 FROM purchase"):
        report = lab.json("check-queries", *script(tmp_path, *statements))
    assert kinds(report) == {}
    assert [each["not_run"] for each in report["statements"][:6]] == [None] * 6


@pytest.mark.parametrize("role", ["postgres", "pg_signal_backend"])
def test_no_statement_has_an_effect(lab, tmp_path, role):
    lab.source.sql(
        "CREATE TABLE t (id serial PRIMARY KEY); INSERT INTO t DEFAULT VALUES; GRANT ALL ON t, t_id_seq TO PUBLIC"
    )
    ending = "SELECT bool_or(pg_terminate_backend(pid)) FROM pg_stat_activity WHERE application_name = 'bystander'"
    lab.source.sql(
        f"CREATE FUNCTION harmless() RETURNS bool STABLE SECURITY DEFINER LANGUAGE plpgsql AS $$ BEGIN RETURN ({ending}); END $$"
    )
    lab.cli("run", "--endpos", "now")
    statements = [
        "INSERT INTO t DEFAULT VALUES RETURNING id",
        "SELECT nextval('t_id_seq')",
        "WITH gone AS (DELETE FROM t RETURNING id) TABLE gone",
    ]
    statements += [
        "COMMIT",
        "DROP TABLE t",
        "SELECT * INTO u FROM t",
        "SELECT FROM t FOR UPDATE",
        ending,
        "SELECT harmless()",
    ]
    with psycopg.connect(lab.source.conninfo, application_name="bystander") as bystander:
        report = lab.json("check-queries", "--role", role, *script(tmp_path, *statements))
        assert bystander.execute(
            "SELECT count(*), (SELECT last_value FROM t_id_seq), to_regclass('u') FROM t"
        ).fetchone() == (1, 1, None)
    assert (report["run"], report["untried"]) == (0, {"no_plan": 2})
    assert lab.target.digests() == lab.source.digests()


def test_a_roles_code_cannot_take_pgsubs_rights(lab, tmp_path):
    lab.source.sql(
        """CREATE TABLE t (id int PRIMARY KEY); GRANT SELECT ON t TO PUBLIC;
           CREATE FUNCTION probe() RETURNS int LANGUAGE plpgsql IMMUTABLE AS $$ BEGIN
             BEGIN PERFORM set_config('role', 'none', true); EXCEPTION WHEN OTHERS THEN NULL; END;
             IF current_user <> 'pg_monitor' THEN RAISE 'escaped'; END IF; RETURN 1; END $$"""
    )
    lab.cli("run", "--endpos", "now")
    report = lab.json(
        "check-queries",
        "--role",
        "pg_monitor",
        *script(tmp_path, "SELECT id FROM t WHERE id = probe()", "SET ROLE postgres", "TABLE t"),
    )
    assert [each["untried"] for each in report["statements"]] == [None, "other_role"]


def test_a_log_of_a_real_server_brings_the_values(own_server, make_lab):
    server = own_server(
        18,
        logging_collector="on",
        log_destination="stderr,csvlog,jsonlog",
        log_filename="app.log",
        log_line_prefix="%m [%p] %q%u@%d ",
    )
    lab = make_lab(server, 18)
    lab.source.sql(
        """CREATE TABLE word (id int PRIMARY KEY, text text COLLATE "en-x-icu"); INSERT INTO word VALUES (1, 'aardwolf'), (2, 'Zebu')"""
    )
    lab.target.sql('CREATE TABLE word (id int PRIMARY KEY, text text COLLATE "C")')
    with lab.source.connect() as conn:
        conn.execute("SET log_min_duration_statement = 0")
        conn.execute("SELECT text FROM word\nWHERE text <> %s ORDER BY text LIMIT 1", ["it's secret"])
    lab.cli("run", "--endpos", "now")
    for suffix in ("log", "csv", "json"):
        path = f"{lab.source.value('SHOW data_directory')}/log/app.{suffix}"
        report = lab.json("check-queries", "--log", path, code=3)
        assert kinds(report) == {"SELECT text FROM word WHERE text <> $1 ORDER BY text LIMIT ?": ["other_answer"]}
        assert "secret" not in json.dumps(report)
    assert "it''s secret" in lab.cli("check-queries", "--log", path, "--show-values", code=3).stdout


def test_the_timeout_and_the_budget_hold_and_a_part_is_judged_alone(lab, tmp_path):
    lab.source.sql("CREATE TABLE t (id int PRIMARY KEY); CREATE TABLE stays (id int)")
    lab.cli("run", "--endpos", "now", "--table", "t")
    endless = "WITH RECURSIVE r (n) AS (SELECT 1 UNION ALL SELECT n FROM r) SELECT count(*) FROM r"
    report = lab.json("check-queries", "--timeout", "0.3", *script(tmp_path, endless, "TABLE stays", "TABLE t"))
    assert (report["run"], report["not_run"], report["untried"]) == (1, {"busy": 1}, {"stays_behind": 1})
    assert lab.json("check-queries", "--budget", "0.000001", *script(tmp_path, "TABLE t"))["untried"] == {
        "out_of_time": 1
    }
    assert "pg_stat_statements" in lab.cli("check-queries", code=2).stderr


def test_a_roles_code_cannot_change_the_function_that_confines_it(make_lab, tmp_path):
    """Before 15, resetting transaction_read_only makes a transaction writable."""
    lab = make_lab(13, 13)
    lab.source.sql(
        """CREATE TABLE t (id int PRIMARY KEY); GRANT SELECT ON t TO PUBLIC; CREATE SEQUENCE witness;
           CREATE FUNCTION try() RETURNS int LANGUAGE plpgsql AS $$ BEGIN
             PERFORM set_config('transaction_read_only', NULL, true);
             EXECUTE format('ALTER FUNCTION pg_temp.pgsub_act_as_%s SECURITY INVOKER', 'pg_monitor'::regrole::oid);
             BEGIN PERFORM set_config('role', 'none', true), nextval('witness'); EXCEPTION WHEN OTHERS THEN NULL; END;
             RETURN 1; END $$;
           CREATE FUNCTION probe() RETURNS int LANGUAGE plpgsql IMMUTABLE AS 'BEGIN RETURN try(); END'"""
    )
    lab.cli("run", "--endpos", "now")
    report = lab.json("check-queries", "--role", "pg_monitor", *script(tmp_path, "SELECT FROM t WHERE id = probe()"))
    assert not lab.source.value("SELECT is_called FROM witness")
    assert report["untried"] == {"has_effect": 1}


def test_an_error_in_planning_quotes_no_row(lab, tmp_path):
    function = "CREATE OR REPLACE FUNCTION f() RETURNS int IMMUTABLE LANGUAGE plpgsql AS 'BEGIN RETURN ({}); END'"
    lab.source.sql("CREATE TABLE t (word text PRIMARY KEY); INSERT INTO t VALUES ('aardwolf')", function.format(1))
    lab.cli("run", "--endpos", "now")
    lab.target.sql(function.format("SELECT word::regclass FROM t"))
    said = lab.cli("check-queries", *script(tmp_path, "SELECT f()"), code=3).stdout
    assert "undefined table" in said and "aardwolf" not in said


def test_an_interrupt_ends_the_statement_on_the_source(lab, tmp_path):
    lab.source.sql("CREATE TABLE t (id int PRIMARY KEY)")
    lab.cli("run", "--endpos", "now")
    endless = "WITH RECURSIVE r (n) AS (SELECT 1 UNION ALL SELECT n FROM r) SELECT count(*) FROM r"
    process = lab.spawn("check-queries", "--timeout", "200", *script(tmp_path, endless))
    running = "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND query ~ '^EXPLAIN .ANALYZE'"
    until(lambda: lab.source.value(running))
    process.send_signal(signal.SIGINT)
    assert process.wait(60) == 130
    until(lambda: not lab.source.value(running), "the statement's end")


@pytest.mark.long
@pytest.mark.parametrize("encoding", ["LATIN1", "SQL_ASCII"])
def test_statements_are_read_in_the_databases_encoding(own_server, make_lab, encoding):
    server = own_server(13, logging_collector="on", log_destination="csvlog", log_filename="app.log", **STATISTICS)
    lab = make_lab(server, 18, f"ENCODING '{encoding}' LOCALE 'C' TEMPLATE template0")
    lab.source.sql("CREATE EXTENSION pg_stat_statements; CREATE TABLE t (id int PRIMARY KEY)")
    lab.source.sql(f"ALTER DATABASE {lab.source.name} SET log_statement = 'all'")
    with psycopg.connect(lab.source.conninfo, client_encoding="LATIN1") as conn:
        conn.execute("SELECT id AS größe, id ! FROM t WHERE id::text = 'a'OR true")
    lab.cli("run", "--endpos", "now")
    name = "größe" if encoding == "LATIN1" else "gr\ufffd\ufffde"
    (logged,) = lab.json("check-queries", "--log", f"{server.data}/log/app.csv", code=3)["statements"]
    (recorded,) = (each for each in lab.json("check-queries", code=3)["statements"] if name in each["text"])
    assert name in logged["text"] and "--log tells" in recorded["problems"][0]["cause"]


@pytest.mark.long
def test_pgsubs_own_queries_of_the_catalogs_raise_no_alarm(own_server, make_lab):
    lab = make_lab(own_server(11, **STATISTICS), 18)
    lab.source.sql("CREATE EXTENSION pg_stat_statements; CREATE TABLE t (id int PRIMARY KEY)", "SELECT id ! FROM t")
    lab.cli("run", "--endpos", "now")
    assert kinds(lab.json("check-queries", code=3)) == {"SELECT id ! FROM t": ["refused"]}


@pytest.mark.long
def test_on_a_standby_only_pgsubs_own_role_is_tried(own_server, make_lab, tmp_path):
    lab = make_lab(own_server(18), 18)
    primary = lab.source
    primary.sql("CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (1); CREATE PUBLICATION p FOR ALL TABLES")
    with (
        standby_of(primary.server, primary.name) as standby,
        primary.writing("SELECT pg_log_standby_snapshot()", pause=0.1),
    ):
        lab.source = primary.on(standby)
        lab.start("--publication", "p")
        lab.target.sql("DELETE FROM t")
        report = lab.json("check-queries", *script(tmp_path, "TABLE t", "SET ROLE pg_monitor", "SELECT 1"), code=3)
        lab.stop()
    assert kinds(report) == {"TABLE t": ["other_answer"]} and report["untried"]["other_role"] == 1


def test_a_target_that_awaits_its_vacuum_has_no_worse_plan(make_lab, tmp_path):
    lab = make_lab(13, 18)
    lab.source.sql(SHOP, "VACUUM purchase")
    lab.cli("run", "--endpos", "now")
    lab.target.sql("UPDATE purchase SET note = note", "VACUUM FULL ANALYZE purchase")
    assert kinds(lab.json("check-queries", *script(tmp_path, "SELECT sum(buyer) FROM purchase"))) == {}
