"""The fence's two promises: an acknowledged write arrives, and a cutover that is not done leaves the source writable."""

import os
import signal
import subprocess
from contextlib import ExitStack, contextmanager, suppress

import psycopg
import pytest
import torture_cutover
from lab import kill_with_watchdog, until
from schema.test_schema import as_plain_role

import pgsub
from pgsub.core import phases
from pgsub.core.phases import Fence, Phase, Standing
from pgsub.pg.sessions import Endpoints
from pgsub.sandbox import processes
from pgsub.source import fingerprint

SHOP = """
CREATE TABLE item (id int PRIMARY KEY, price int DEFAULT 1); INSERT INTO item VALUES (1); CREATE INDEX cheap ON item (price);
CREATE TABLE event (id int PRIMARY KEY) PARTITION BY LIST (id); CREATE TABLE event_1 PARTITION OF event FOR VALUES IN (1);
CREATE UNLOGGED TABLE cache (id int); CREATE SEQUENCE ticket; CREATE MATERIALIZED VIEW stock AS TABLE item;
SELECT lo_from_bytea(4242, 'old')"""
INSERT = "INSERT INTO item VALUES (2)"
SNEAK = f"ALTER TABLE item DISABLE TRIGGER ALL; {INSERT}; ALTER TABLE item ENABLE TRIGGER ALL"
ON_MOVED_TABLES = [
    INSERT,
    SNEAK,
    "TRUNCATE event_1",
    "CREATE TABLE event_2 PARTITION OF event FOR VALUES IN (2)",
    "CREATE TABLE event_2 (LIKE event); ALTER TABLE event ATTACH PARTITION event_2 FOR VALUES IN (2)",
    "ALTER TABLE event DETACH PARTITION event_1",
    "DROP TABLE event_1",
    "CREATE TABLE gift () INHERITS (item)",
    "CREATE TABLE ware (id int); ALTER TABLE item INHERIT ware",
    "ALTER TABLE item RENAME TO former",
    "ALTER TABLE cache ALTER id TYPE bigint USING id * 100",
    "DROP INDEX cheap",
    "DROP TRIGGER pgsub_fence_default ON item",
]
ON_THE_REST = [
    "CREATE TABLE late AS SELECT 1 AS id; ALTER TABLE late ADD PRIMARY KEY (id); DROP TABLE late",
    "CREATE SCHEMA late",
    "REFRESH MATERIALIZED VIEW stock",
    "SELECT lo_put(4242, 0, 'new')",
]
TEMPORARY = """CREATE TEMP TABLE cart (id serial PRIMARY KEY, v int DEFAULT 1); CREATE INDEX ON cart (v);
               INSERT INTO cart DEFAULT VALUES; ALTER TABLE cart DROP v; DROP TABLE cart"""
PAUSE = ("--max-pause", "3")


def shop(lab, *flags, more=""):
    """Owned by a role that is no superuser. Returns its name."""
    app = f"app_{lab.source.name}"
    lab.both(f"CREATE ROLE {app} LOGIN")
    for db in (lab.source, lab.target):
        db.sql(f"ALTER DATABASE {db.name} OWNER TO {app}; ALTER SCHEMA public OWNER TO {app}")
    lab.source.sql(f"{SHOP}; {more}", user=app)
    lab.start(*flags)
    return app


def accepted(db, statements, user="postgres"):
    """Those that pass, each in a transaction that is rolled back."""
    passed = []
    with db.connect(user) as conn:
        for statement in statements:
            refusals = (psycopg.errors.ReadOnlySqlTransaction, psycopg.errors.InsufficientPrivilege)
            with suppress(*refusals), conn.transaction(force_rollback=True):
                conn.execute(statement)
                passed.append(statement)
    return passed


def takes_writes(db):
    """A fence that is raised or lifted ends the open sessions, which do not always get to read why."""
    for _ in range(3):
        with suppress(psycopg.OperationalError):
            return bool(accepted(db, ["DELETE FROM item"]))
    return bool(accepted(db, ["DELETE FROM item"]))


@contextmanager
def held_at(lab, point, *flags, command="cutover"):
    """Yields the process, and a call that lets it go on and returns its exit code and all that it has said."""
    lab.arm(f"cutover_{point}", "pause")
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(processes.command(command, "--yes", *flags), env=lab.environment(), **output) as process:

        def go_on():
            lab.release(f"cutover_{point}")
            said = process.communicate(timeout=90)[0]
            return process.returncode, said

        try:
            lab.hit(f"cutover_{point}")
            yield process, go_on
        finally:
            process.kill()
            (lab.folder / f"cutover_{point}").unlink(missing_ok=True)


def killed_alone(lab, point, *flags, command="cutover"):
    """Leaves a cutover at a point with no process of pgsub alive."""
    with held_at(lab, point, *flags, command=command) as (process, _):
        lab.stop(signal.SIGKILL)
        kill_with_watchdog(process)


def test_the_table_of_phases():
    for reverse in (False, True):
        route = [None, Phase.PREPARED, *phases.pause(reverse), Phase.DONE]
        assert all(route[n] in phases.ENTERED_FROM[phase] for n, phase in enumerate(route[1:]))
        assert (Phase.REVERSED in route) == reverse
    assert not any(Phase.DONE in before for before in phases.ENTERED_FROM.values())
    assert {phases.standing(Phase.DONE, fence) for fence in Fence} == {Standing.DONE}
    assert [phases.standing(Phase.CLOSED, fence) for fence in Fence] == ["abandoned", "abandoned", "decided"]
    assert [phases.standing(None, fence) for fence in Fence] == ["open", "abandoned", "foreign"]


@pytest.mark.parametrize("major", [13, 18])
def test_the_fingerprint_moves_with_the_schema_and_with_nothing_else(make_lab, major):
    lab = make_lab(major)
    as_plain_role(lab, role := f"looker{major}")
    lab.source.sql(SHOP, "CREATE TYPE mood AS ENUM ('sad'); CREATE TABLE note (t text); CREATE TABLE heir () INHERITS (note)",
                   "DROP TABLE heir", user=role)  # fmt: skip
    with Endpoints(lab.source.conninfo, "", "default").source("test") as session, lab.source.connect() as app:
        before = fingerprint.read(session)
        for statement in ("CREATE TEMP TABLE cart (id serial PRIMARY KEY, t text CHECK (t > '')); CREATE TEMP VIEW v AS TABLE item",
                          "ANALYZE", "VACUUM FREEZE", "TRUNCATE note, event", "REFRESH MATERIALIZED VIEW stock",
                          "SELECT lo_create(0), nextval('ticket')"):  # fmt: skip
            app.execute(statement)
            assert fingerprint.read(session) == before, statement
        for statement in ("ALTER TYPE mood RENAME VALUE 'sad' TO 'ok'", "ALTER TABLE note ALTER t TYPE text USING t || 'x'",
                          "GRANT SELECT ON item TO PUBLIC", "COMMENT ON TABLE item IS 'x'", "ALTER SEQUENCE ticket OWNED BY item.id",
                          "ALTER TABLE item RENAME TO ware", "CREATE FUNCTION f() RETURNS int LANGUAGE sql AS 'SELECT 1'"):  # fmt: skip
            app.execute(statement)
            assert fingerprint.moved(before, before := fingerprint.read(session)), statement


@pytest.mark.parametrize("major", [13, 18])
@pytest.mark.long
def test_ddl_and_large_objects_are_fenced_on_either_side_and_opened_again(make_lab, major):
    lab = make_lab(major, major)
    lab.source.sql(*(f"ALTER DEFAULT PRIVILEGES GRANT ALL ON {each} TO PUBLIC" for each in ("SEQUENCES", "SCHEMAS")))
    app = shop(lab)
    lab.source.sql(f"REVOKE ALL ON FUNCTION lo_unlink FROM PUBLIC; GRANT ALL ON FUNCTION lo_unlink TO {app} WITH GRANT OPTION",
                   f"SET ROLE {app}; GRANT ALL ON FUNCTION lo_unlink TO pg_monitor")  # fmt: skip
    privileges = """SELECT p.oid, a::text FROM pg_proc p, unnest(coalesce(proacl, acldefault('f', proowner))) a
                    WHERE p.oid < 16384 ORDER BY 1, 2"""
    before = lab.source.rows(privileges)
    ways_round = [
        f"SET pgsub.pass = '{lab.target.value('SELECT id FROM pgsub.subscription')}'; {INSERT}",
        "SET application_name = 'pgsub default apply'; CREATE SCHEMA late",
        "SELECT nextval('pgsub_fence_default.deadline')",
    ]
    writes = [*ON_MOVED_TABLES, *ON_THE_REST]
    with held_at(lab, "finishing", "--reverse") as (_, go_on):
        assert accepted(lab.source, [*ON_MOVED_TABLES, *ON_THE_REST[:3], TEMPORARY], app) == [TEMPORARY]
        lab.source.sql(*ON_THE_REST[3:], "SELECT setval('ticket', 7)", user=app)
        assert go_on()[0] == 0
    insisting = [f"SET TRANSACTION READ WRITE; {each}" for each in (*writes, *ways_round, TEMPORARY)]
    assert accepted(lab.source, insisting, app) == insisting[-1:]
    assert lab.target.rows("SELECT lo_get(4242), nextval('ticket')") == [(b"new", 8)]
    dump = [lab.source.server.bin / "pg_dump", "-N", "pgsub", lab.source.server.conninfo(lab.source.name, app)]
    subprocess.run(dump, check=True, stdout=subprocess.DEVNULL)

    lab.target.sql("CREATE TABLE event_3 PARTITION OF event FOR VALUES IN (3); INSERT INTO event VALUES (3)", user=app)
    assert lab.api.rollback().outcome == "done"
    writes.remove("DROP TRIGGER pgsub_fence_default ON item")  # which is gone
    assert accepted(lab.target, writes, app) == [] and accepted(lab.source, writes, app) == writes
    assert lab.source.column("TABLE event") == [3] and lab.source.rows(privileges) == before
    lab.api.drop(lift_fence=True)
    assert accepted(lab.target, ON_THE_REST, app) == ON_THE_REST
    assert lab.source.rows("SELECT FROM pg_event_trigger") == lab.target.rows("SELECT FROM pg_event_trigger") == []


def test_after_a_partial_move_only_the_moved_tables_are_protected(lab):
    app = shop(lab, "--exclude-table", "stay", more="CREATE TABLE stay (id int PRIMARY KEY)")
    lab.api.cutover()
    staying = [*ON_THE_REST, TEMPORARY, "INSERT INTO stay VALUES (1); ALTER TABLE stay ADD v int REFERENCES item",
               "CREATE INDEX i ON stay (id); DROP INDEX i; DROP TABLE stay"]  # fmt: skip
    assert accepted(lab.source, [*ON_MOVED_TABLES, *staying], app) == staying


def test_a_transaction_that_has_made_a_table_is_waited_for_and_then_found(lab):
    shop(lab)
    with held_at(lab, "prepared") as (_, go_on), lab.source.connect() as app:
        app.execute("BEGIN; CREATE TABLE late (id int PRIMARY KEY); INSERT INTO late VALUES (1)")
        lab.arm("cutover_fenced", "pause")
        lab.release("cutover_prepared")
        lab.hit("cutover_fenced")
        lab.arm("cutover_prepared", "")
        lab.release("cutover_fenced")
        waiting = "SELECT FROM pg_stat_activity WHERE datname = current_database() AND query ~ 'WITH locks AS' AND pid <> pg_backend_pid()"
        until(lambda: lab.source.rows(waiting))
        app.execute("COMMIT")
        code, said = go_on()
    assert code == 0 and "starts over" in said and lab.target.column("TABLE late") == [1]


def test_what_a_plain_role_cannot_fence_is_said_and_is_found_before_the_decision(lab):
    as_plain_role(lab, "unfencing")
    lab.source.sql(SHOP, user="unfencing")
    assert "GRANT pg_signal_backend TO unfencing" in lab.cli("check").stdout
    lab.start()
    with held_at(lab, "finishing") as (_, go_on):
        lab.source.sql(SNEAK, "SELECT lo_put(4242, 0, 'new')", user="unfencing")
        code, said = go_on()
    assert code == 0 and "starts over" in said
    assert lab.target.rows("SELECT max(id), lo_get(4242) FROM item") == [(2, b"new")]


def test_an_old_snapshot_plan_and_lock_do_not_pass_a_decided_fence_after_its_deadline(lab):
    shop(lab, "--exclude-table", "stay", more="CREATE TABLE stay ()")  # so that the session is not ended
    with lab.source.connect() as app, held_at(lab, "finishing", "--max-pause", "6") as (_, go_on):
        deadline = lab.source.value("SELECT to_timestamp(last_value / 1e6) FROM pgsub_fence_default.deadline")
        app.execute(f"PREPARE sale AS {INSERT}")
        app.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; LOCK item IN ROW EXCLUSIVE MODE")
        app.execute("TABLE pgsub_fence_default.deadline; SAVEPOINT s")
        with pytest.raises(psycopg.errors.ReadOnlySqlTransaction):
            app.execute("EXECUTE sale")
        app.execute("ROLLBACK TO s")
        assert go_on()[0] == 0
        app.execute("SELECT pg_sleep_until(%s)", [deadline])
        with pytest.raises(psycopg.errors.ReadOnlySqlTransaction):
            app.execute("EXECUTE sale")


def test_a_transaction_that_is_idle_throughout_does_not_pass_on_what_it_has_cached(lab):
    app = shop(lab)
    with lab.source.connect(app) as first, lab.source.connect(app) as second:
        writes = {first: "DROP TABLE event_1", second: "SELECT lo_put(4242, 0, 'new')"}
        for session, write in writes.items():
            for statement in [f"BEGIN; {write}; ROLLBACK"] * 2 + ["BEGIN"]:
                session.execute(statement)
        lab.api.cutover()
        for session, write in writes.items():
            with pytest.raises(psycopg.errors.AdminShutdown):
                session.execute(write)


def test_the_fence_ends_by_itself_and_a_suspended_command_then_decides_nothing(lab):
    shop(lab)
    with held_at(lab, "finishing", *PAUSE) as (cutover, go_on):
        cutover.send_signal(signal.SIGSTOP)
        for pid in processes.workers(cutover.pid):
            os.kill(pid, signal.SIGKILL)
        lab.stop(signal.SIGKILL)
        until(lambda: takes_writes(lab.source), seconds=30)
        lab.source.sql(INSERT, ON_THE_REST[0])
        assert "the source takes writes" in lab.problems()
        cutover.send_signal(signal.SIGCONT)
        assert go_on()[0] == 1
    lab.start()
    lab.assert_equal()


@pytest.mark.long
def test_the_cutover_after_a_killed_one_keeps_its_own_pause(lab):
    shop(lab)
    killed_alone(lab, "fenced", "--max-pause", "600")
    command = processes.command("cutover", "--yes", *PAUSE)
    with lab.target.holding("TABLE cache"), subprocess.Popen(command, env=lab.environment()) as second:
        assert second.wait(60) == 1 and takes_writes(lab.source)
    assert lab.api.cutover().outcome == "done"


def test_rollback_needs_the_target_only_after_the_decision(lab):
    shop(lab)
    blind = pgsub.Subscriber(lab.source.conninfo, lab.target.server.conninfo("absent"))
    killed_alone(lab, "closed")
    assert blind.rollback().outcome == "undone" and takes_writes(lab.source)
    killed_alone(lab, "decided")
    with pytest.raises(pgsub.Transient, match="stays fenced"):
        blind.rollback()
    assert not takes_writes(lab.source)
    assert lab.api.rollback().outcome == "undone"
    lab.source.sql(INSERT)
    lab.start()
    lab.assert_equal()


def test_a_source_with_no_connection_left_or_lost_after_done(make_lab, own_server):
    lab = make_lab(own_server(max_connections=20))
    shop(lab)
    with held_at(lab, "fenced") as (_, go_on), ExitStack() as pool:
        with suppress(psycopg.OperationalError):
            while True:
                session = pool.enter_context(lab.source.connect())
        assert go_on()[0] == 1  # the unlogged table's copy needs one
        session.execute(INSERT)
    with held_at(lab, "done") as (_, go_on):
        lab.source.server.stop("immediate")
        code, said = go_on()
    assert code == 0 and "\ndone" in said and "WARNING cannot connect to the source" in said
    assert "The cutover is done" in lab.cli("cutover", "--yes", code=1).stderr


def test_a_target_that_is_lost_before_the_decision_leaves_the_source_open(lab):
    shop(lab)
    with held_at(lab, "finishing") as (_, go_on), lab.target.server.connect() as admin:
        admin.execute(f"ALTER DATABASE {lab.target.name} ALLOW_CONNECTIONS false")
        admin.execute(
            "SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity WHERE datname = %s", [lab.target.name]
        )
        assert go_on()[0] == 1 and takes_writes(lab.source)


def test_a_login_trigger_that_writes_is_found(lab):
    shop(lab)
    audit = """CREATE OR REPLACE FUNCTION visit() RETURNS void LANGUAGE plpgsql AS $$ BEGIN {}; END $$"""
    lab.source.sql(
        audit.format("IF user <> 'postgres' THEN DELETE FROM public.cache; END IF"),
        """CREATE FUNCTION login() RETURNS event_trigger LANGUAGE plpgsql AS 'BEGIN PERFORM public.visit(); END';
           CREATE EVENT TRIGGER audit ON login EXECUTE FUNCTION login()""",
    )
    assert "login trigger audit" in lab.cli("check", code=3).stdout
    assert "ALTER EVENT TRIGGER audit DISABLE;" in lab.cli("cutover", "--yes", code=3).stderr
    lab.source.sql(audit.format("EXECUTE 'DEL' || 'ETE FROM public.cache'"))
    assert "lock everyone out" in lab.cli("cutover", "--yes", code=3).stderr and takes_writes(lab.source)


def test_a_slow_view_that_the_source_refreshes_meanwhile_is_refreshed_again(lab):
    shop(lab, more="CREATE MATERIALIZED VIEW slow AS SELECT count(*) FROM item, pg_sleep(0.6)")
    with held_at(lab, "prepared") as (_, go_on):
        lab.source.sql(INSERT, "REFRESH MATERIALIZED VIEW slow")
        assert go_on()[0] == 0
    assert lab.target.value("TABLE slow") == 2


@pytest.mark.long
def test_a_few_rounds_of_the_torture(tmp_path):
    assert torture_cutover.report(torture_cutover.run([1, 2, 3], 1, tmp_path)).endswith(" 0 failed")
