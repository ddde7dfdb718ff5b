"""Cutover, and the reverse subscription."""

import shlex
import signal
import subprocess
import threading
import time
from contextlib import suppress

import psycopg
import pytest
from lab import INSIST, codes, until
from move.test_fence import killed_alone
from schema.test_schema import PAGILA_WRITES, as_plain_role, load_pagila, needs_datasets

import pgsub
from pgsub.sandbox import processes

pytestmark = pytest.mark.long

SHOP = """
CREATE TABLE t (id int GENERATED ALWAYS AS IDENTITY PRIMARY KEY, v int);
CREATE TABLE p (id int PRIMARY KEY, t int REFERENCES t) PARTITION BY LIST (id); CREATE TABLE p0 PARTITION OF p DEFAULT;
CREATE UNLOGGED TABLE scratch (v text); INSERT INTO scratch VALUES ('kept');
CREATE SEQUENCE down INCREMENT -2; CREATE SEQUENCE unused START 7; SELECT nextval('down'), nextval('down');
INSERT INTO t (v) VALUES (1), (2);
CREATE MATERIALIZED VIEW total AS SELECT count(*) FROM t; CREATE MATERIALIZED VIEW hollow AS SELECT 1 WITH NO DATA;
SELECT lo_from_bytea(4242, repeat('x', 2500000)::bytea); GRANT SELECT ON LARGE OBJECT 4242 TO PUBLIC"""
INSERT = "INSERT INTO t (v) VALUES (0)"


def is_fenced(db):
    try:
        db.sql("DELETE FROM t WHERE false")
    except psycopg.errors.ReadOnlySqlTransaction:
        return True
    return False


def test_cutover_ends_open_sessions_and_finishes_the_target(lab):
    lab.source.sql(SHOP, f'ALTER DATABASE {lab.source.name} SET search_path = "$user", public, "A b"')
    runner = lab.start()
    assert lab.json("cutover", "--rehearse")["outcome"] == "rehearsed"
    assert not is_fenced(lab.source) and lab.target.value("SELECT count(*) FROM scratch") == 0
    lab.cli("cutover", code=2)
    with lab.source.connect() as session:
        session.execute(f"SET synchronous_commit = off; {INSERT}")
        lab.source.sql("SELECT lo_put(4242, 0, 'y')")
        assert "move the application" in lab.cli("cutover", "--yes").stdout
        with pytest.raises(psycopg.errors.AdminShutdown):
            session.execute("SELECT nextval('down')")
    with lab.source.connect() as session:
        session.execute("SET default_transaction_read_only = off")
        for write in (
            INSERT,
            "INSERT INTO p VALUES (1)",
            "TRUNCATE p0",
            "SET session_replication_role = replica; DELETE FROM scratch",
        ):
            with pytest.raises(psycopg.errors.ReadOnlySqlTransaction):
                session.execute(write)
    assert runner.wait(60) == 0
    assert lab.source.digests() == lab.target.digests()
    assert lab.target.rows("SELECT nextval('down'), nextval('unused'), nextval('t_id_seq')") == [(-5, 7, 4)]
    assert lab.target.rows("SELECT FROM pg_trigger WHERE NOT tgisinternal UNION ALL SELECT FROM pg_event_trigger") == []
    for query in ("TABLE scratch", "SHOW search_path",
                  "SELECT md5(lo_get(oid)), lomacl::text FROM pg_largeobject_metadata",
                  "SELECT relname, relispopulated FROM pg_class WHERE relkind = 'm' ORDER BY 1"):  # fmt: skip
        assert lab.target.rows(query) == lab.source.rows(query)
    assert lab.target.value("TABLE total") == 3 and not is_fenced(lab.target)
    assert lab.slots() == [] and lab.json("status")["cutover"] == "done"
    lab.cli("run", code=3)
    lab.cli("cutover", "--yes")
    assert "without --reverse" in lab.cli("rollback", "--yes", code=3).stderr
    assert lab.json("drop", "--yes")["fenced"] and is_fenced(lab.source)
    lab.cli("drop", "--yes", "--lift-fence")
    assert lab.source.value("SELECT count(*) FROM pg_trigger WHERE NOT tgisinternal") == 0


@pytest.mark.parametrize("prepared", [False, True])
@pytest.mark.long
def test_a_writer_from_before_the_fence_is_waited_for_but_not_past_max_pause(lab, prepared):
    lab.source.sql(SHOP)
    lab.start()

    def cutover_behind_a_writer(*flags):
        lab.arm("cutover_prepared", "pause")
        cutover = subprocess.Popen(processes.command("cutover", "--yes", *flags), env=lab.environment())
        lab.hit("cutover_prepared")
        session.execute(f"BEGIN; {INSERT}" + "; PREPARE TRANSACTION 'sale'" * prepared)
        lab.release("cutover_prepared")
        until(lambda: is_fenced(lab.source))
        return cutover

    with lab.source.connect() as session:
        commit = "COMMIT PREPARED 'sale'" if prepared else "COMMIT"
        assert cutover_behind_a_writer("--max-pause", "2").wait() == 1
        assert not is_fenced(lab.source)
        session.execute(commit)
        lab.assert_equal()
        assert lab.api.status().healthy
        cutover = cutover_behind_a_writer()
        session.execute(commit)
        assert cutover.wait() == 0
    assert lab.target.value("SELECT count(*) FROM t") == 4


@pytest.mark.parametrize(
    "point", ["prepared", "fenced", "drained", "closed", "reversed", "finishing", "decided", "done"]
)
@pytest.mark.long
def test_a_kill_in_any_phase_is_explained_and_then_finished_or_undone(lab, point):
    lab.source.sql(SHOP)
    lab.start()

    def killed():
        killed_alone(lab, point, "--reverse")

    killed()
    assert ("the source is fenced" in lab.problems()) == (point not in ("prepared", "done"))
    if point != "done":
        assert lab.api.rollback().outcome == "undone"
        lab.source.sql(INSERT)
        lab.start()
        lab.assert_equal()
        assert lab.target.value("SELECT count(*) FROM pg_publication") == 0
        killed()
    assert lab.api.cutover(reverse=True).reverse_command
    lab.target.sql(INSERT, "UPDATE scratch SET v = 'new'", "SELECT lo_unlink(4242)")
    assert lab.api.rollback().outcome == "done"
    assert lab.source.digests() == lab.target.digests()
    assert lab.source.rows("SELECT v, (SELECT count(*) FROM pg_largeobject_metadata) FROM scratch") == [("new", 0)]
    lab.source.sql(INSERT)
    assert is_fenced(lab.target)
    assert lab.api.status().cutover == "rolled_back"
    with pytest.raises(pgsub.Blocked, match="rolled back"):
        lab.api.cutover()


def test_what_would_fail_later_is_refused_before_the_fence(make_lab, own_server):
    lab = make_lab(18, own_server(wal_level="replica"))
    lab.source.sql(SHOP)
    assert "wal_level on the target is replica" in lab.cli("migrate", "--reverse", "--yes", code=3).stderr
    assert not lab.slots()
    lab.start()
    said = lab.cli("cutover", "--reverse", "--yes", code=3).stderr
    for part in ("new database is the source", "wal_level on the source is replica", "Run on the target: ALTER SYSTEM"):
        assert part in said
    lab.source.sql("CREATE TABLE late (id int)")
    assert "public.late has no replica identity" in lab.cli("cutover", "--yes", code=3).stderr
    assert lab.source.value("SELECT count(*) FROM pg_trigger WHERE NOT tgisinternal") == 0


def test_a_source_that_is_itself_a_subscriber_cannot_be_fenced(make_lab, own_server):
    lab, upstream = make_lab(own_server()), make_lab().source
    for db in (upstream, lab.source):
        db.sql("CREATE TABLE t (id int PRIMARY KEY)")
    upstream.sql("CREATE PUBLICATION p FOR TABLE t")
    lab.source.sql(f"CREATE SUBSCRIPTION feed CONNECTION '{upstream.conninfo}' PUBLICATION p WITH (copy_data = false)")
    lab.start()
    assert "ALTER SUBSCRIPTION feed DISABLE;" in lab.cli("cutover", "--yes", code=3).stderr
    lab.source.sql("ALTER SUBSCRIPTION feed DISABLE")
    assert lab.api.cutover().outcome == "done"


def test_held_back_triggers_and_foreign_keys_come_with_cutover(lab):
    as_plain_role(lab, "mover")
    lab.source.sql(SHOP, user="mover")
    lab.start()
    keys = "SELECT count(*) FROM pg_constraint WHERE contype = 'f' AND convalidated"
    assert lab.target.value(keys) == 0 and lab.api.verify().equal
    told = []
    done = lab.api.cutover(on_result=lambda done: told.append((done.outcome, lab.target.value(keys))))
    assert codes(done.warnings) == ["open_sessions"]
    assert told == [("done", 0)]  # so the application need not wait for the validation
    assert lab.target.value(keys) == lab.source.value(keys)


@pytest.mark.parametrize("following", [False, True])
@pytest.mark.long
def test_what_is_held_back_keeps_up_with_schema_changes(lab, following):
    as_plain_role(lab, role := f"renamer{int(following)}")
    lab.source.sql(
        "CREATE TABLE t (id int PRIMARY KEY); CREATE TABLE u (id int PRIMARY KEY REFERENCES t, t int REFERENCES t)",
        user=role,
    )
    if following:
        lab.source.psql(lab.cli("check", "--follow-ddl", "--sql").stdout)
    lab.start(*["--follow-ddl"] * following)
    for db in [lab.source] if following else [lab.source, lab.target]:
        db.sql("ALTER TABLE u RENAME t TO up; ALTER TABLE u RENAME TO v", user=role)
    lab.source.sql(
        "ALTER TABLE v DROP CONSTRAINT u_id_fkey",
        """CREATE FUNCTION f() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NEW; END'; REVOKE ALL ON FUNCTION f FROM PUBLIC;
           CREATE TRIGGER g BEFORE INSERT ON v FOR EACH ROW EXECUTE FUNCTION f()""",
        user=role,
    )
    if following:
        lab.wait()
        until(lambda: lab.problems() == "")
    assert codes(lab.api.cutover().warnings) == ["open_sessions"]
    for query in (
        "SELECT pg_get_constraintdef(oid) FROM pg_constraint WHERE contype = 'f' AND conrelid = 'v'::regclass",
        "SELECT tgname, proacl::text FROM pg_trigger JOIN pg_proc p ON p.oid = tgfoid WHERE tgname = 'g'",
    ):
        assert lab.target.rows(query) == lab.source.rows(query) != []


def test_a_partial_move_and_its_rollback_spare_what_stays_behind(lab):
    lab.source.sql(
        """CREATE TABLE t (id serial PRIMARY KEY, v int); CREATE SEQUENCE shared; SELECT lo_from_bytea(20000, 'old');
           CREATE TABLE docs (id int PRIMARY KEY DEFAULT nextval('shared'))"""
    )
    lab.start("--exclude-table", "docs")
    lab.api.cutover(reverse=True)
    assert "no runner is alive" in lab.problems()
    lab.source.sql("INSERT INTO docs DEFAULT VALUES; SELECT lo_put(20000, 0, 'new'), lo_create(20001)")
    with pytest.raises(pgsub.Blocked, match="they differ: 20000"):
        lab.api.rollback()
    lab.target.sql("SELECT lo_unlink(20000)")
    lab.api.rollback()
    assert lab.source.rows("SELECT nextval('shared'), lo_get(20000), lo_get(20001)") == [(2, b"new", b"")]
    assert lab.api.drop().fenced and is_fenced(lab.target)
    assert not lab.api.check(exclude_tables=["docs"]).ok
    lab.api.drop(lift_fence=True)
    assert not is_fenced(lab.target)


def test_the_runner_that_a_cutover_starts_does_not_outlive_it(lab):
    lab.source.sql(SHOP)
    lab.start()
    lab.stop()
    sessions = "SELECT true FROM pg_stat_activity WHERE datname = current_database() AND application_name ~ '^pgsub'"
    until(lambda: not lab.target.rows(sessions))
    lab.arm("cutover_drained", "kill")
    lab.cli("cutover", "--yes", code=-signal.SIGKILL)  # This returns only once nobody has its output open.
    until(lambda: not lab.target.rows(sessions))


def test_a_lost_way_back_does_not_ask_to_empty_anything(lab):
    lab.source.sql(SHOP)
    lab.start()
    lab.api.cutover(reverse=True)
    lab.target.sql(
        "SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots WHERE database = current_database()"
    )
    assert "The new database is intact" in lab.problems() and "empty" not in lab.problems()


class Application(threading.Thread):
    """Writes to one database until told to move. It may meet only the fence's error, and the end of its session."""

    def __init__(self, db):
        super().__init__()
        self.db, self.acknowledged, self.errors, self.over = db, [], [], False

    def run(self):
        while not self.over:
            with (db := self.db).connect(db.user) as conn:
                while self.db is db and not self.over and not conn.closed:
                    time.sleep(0.005)
                    try:
                        with suppress(psycopg.errors.ReadOnlySqlTransaction, psycopg.errors.AdminShutdown):
                            self.acknowledged += conn.execute(PAGILA_WRITES[0] + " RETURNING rental_id").fetchone()
                            conn.execute(PAGILA_WRITES[1])
                    except psycopg.Error as error:
                        self.errors += [error] if error.sqlstate or not conn.closed else []

    def writes_more(self):
        seen = len(self.acknowledged)
        until(lambda: len(self.acknowledged) > seen + 30)


@needs_datasets
@pytest.mark.parametrize("role", ["postgres", "managed"])
@pytest.mark.long
def test_pagila_moves_from_14_to_18_and_back_under_live_writes(make_lab, role):
    lab = make_lab(14, 18)
    if role != "postgres":
        as_plain_role(lab, role)
        lab.source.sql(
            f"ALTER ROLE {role} SET session_replication_role = replica", f"ALTER SCHEMA public OWNER TO {role}"
        )
        lab.target.sql(f"GRANT SET ON PARAMETER session_replication_role TO {role}")
    load_pagila(lab.source, role)
    application = Application(lab.source)
    application.start()
    try:
        lab.cli("check")
        lab.start()
        lab.cli("verify")
        moved = lab.json("cutover", "--reverse", "--yes")
        application.db = lab.target
        lab.run(*shlex.split(moved["reverse_command"])[2:])
        application.writes_more()
        lab.cli("verify")
        lab.cli("rollback", "--yes")
        application.db = lab.source
        application.writes_more()
    finally:
        application.over = True
        application.join()
        lab.source.sql(INSIST, f"ALTER ROLE {role} RESET ALL")  # which other tests on this server would see
    assert application.errors == []
    assert (
        lab.source.column("SELECT rental_id FROM rental WHERE rental_id > 16049 ORDER BY 1") == application.acknowledged
    )
    lab.cli("drop", "--yes")
    for db in (lab.source, lab.target):
        assert db.value("SELECT count(*) FROM pg_replication_slots WHERE database = current_database()") == 0


@pytest.mark.parametrize("selection", [("--exclude-table", "junk*"), ("--schema", "public"), ("--table", "ev*")])
@pytest.mark.long
def test_the_way_back_of_a_partial_move_takes_what_is_created_later(lab, selection):
    lab.source.sql(
        """CREATE SCHEMA other; CREATE TABLE other.junk (id int PRIMARY KEY); CREATE TABLE junk_kept (id int PRIMARY KEY);
           CREATE TABLE ev (id int PRIMARY KEY) PARTITION BY LIST (id); CREATE TABLE p1 PARTITION OF ev FOR VALUES IN (1)"""
    )
    lab.target.sql("CREATE TABLE ev_of_another (id int)")
    lab.start(*selection)
    lab.api.add("junk_kept")
    lab.api.cutover(reverse=True)
    lab.target.sql(
        """CREATE TABLE p2 PARTITION OF ev FOR VALUES IN (2); INSERT INTO ev VALUES (1), (2);
           INSERT INTO junk_kept VALUES (1); CREATE TABLE events (id int PRIMARY KEY); INSERT INTO events VALUES (3)"""
    )
    lab.api.rollback()
    everything = "TABLE ev UNION ALL TABLE events UNION ALL TABLE junk_kept ORDER BY 1"
    assert lab.source.column(everything) == [1, 1, 2, 3]
    assert lab.source.value("SELECT to_regclass('ev_of_another')") is None


AUDIT = """CREATE TABLE t (id int PRIMARY KEY); CREATE TABLE ddl_log (id serial PRIMARY KEY, tag text);
CREATE FUNCTION note() RETURNS event_trigger LANGUAGE plpgsql AS 'BEGIN INSERT INTO public.ddl_log (tag) VALUES (tg_tag); END';
CREATE EVENT TRIGGER note ON {} EXECUTE FUNCTION note()"""


@pytest.mark.parametrize("event", ["ddl_command_start", "ddl_command_end", "sql_drop"])
@pytest.mark.long
def test_an_event_trigger_that_logs_ddl_does_not_jam_the_fence(lab, event):
    lab.source.sql(AUDIT.format(event))
    lab.start()
    lab.source.sql("INSERT INTO t VALUES (1)")
    lab.arm("cutover_fenced", "kill")
    lab.cli("cutover", "--yes", code=-9)
    assert lab.api.rollback().outcome == "undone" and not is_fenced(lab.source)
    assert lab.api.cutover(reverse=True).outcome == "done" and lab.slots() == []
    lab.target.sql("CREATE VIEW v AS SELECT; DROP VIEW v; INSERT INTO t VALUES (2)")
    assert lab.api.rollback().outcome == "done"
    assert lab.source.column("SELECT id FROM t ORDER BY 1") == [1, 2]
    lab.api.drop(lift_fence=True)
    for db in (lab.source, lab.target):
        assert not is_fenced(db) and db.rows("SELECT FROM pg_publication") == []


def test_a_rollback_drops_the_slot_that_a_killed_cutover_has_left(lab):
    lab.source.sql(SHOP)
    lab.start()
    killed_alone(lab, "done", "--reverse")
    lab.api.rollback()
    assert lab.slots() == []


def test_a_trigger_that_would_act_again_bars_the_way_back(lab):
    lab.source.sql(
        """CREATE TABLE t (id int PRIMARY KEY); CREATE FUNCTION f() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NULL; END';
           CREATE TRIGGER g AFTER INSERT ON t EXECUTE FUNCTION f(); ALTER TABLE t ENABLE ALWAYS TRIGGER g"""
    )
    (found,) = (each for each in lab.api.check().findings if "ENABLE ALWAYS" in each.message)
    lab.start()
    assert "would act again" in lab.cli("cutover", "--yes", "--reverse", code=3).stderr
    lab.source.sql(found.sql)
    assert lab.api.cutover(reverse=True).outcome == "done"


@pytest.mark.long
def test_the_way_back_leaves_alone_what_has_stayed(make_lab):
    tables = """CREATE TABLE {0}.ev (id int PRIMARY KEY) PARTITION BY LIST (id);
                CREATE TABLE {0}.ev1 PARTITION OF {0}.ev FOR VALUES IN (1);"""
    sibling = "CREATE TABLE {0}.ev2 PARTITION OF {0}.ev DEFAULT; INSERT INTO {0}.ev VALUES ({1})"
    for schema, selection in (
        ("public", ("--table", "ev1")),
        ("n", ("--map-schema", "public=n", "--exclude-table", "ev2")),
    ):
        lab = make_lab()
        lab.source.sql(tables.format("public"), sibling.format("public", 2))
        lab.target.sql("CREATE SCHEMA n", tables.format(schema))
        lab.start(*selection)
        lab.api.cutover(reverse=True)
        lab.target.sql(sibling.format(schema, "1), (3"))
        lab.api.rollback()
        assert lab.source.column("SELECT id FROM ev ORDER BY 1") == [1, 2]


@pytest.mark.parametrize("selection", [("--publication", "mine"), ("--schema", "a", "--follow-ddl")])
@pytest.mark.long
def test_the_way_back_watches_the_schemas_that_have_moved(lab, selection):
    lab.source.sql(
        "CREATE SCHEMA a; CREATE TABLE a.t (id int PRIMARY KEY); CREATE TABLE stay (id int PRIMARY KEY)",
        "CREATE PUBLICATION mine FOR TABLES IN SCHEMA a",
    )
    lab.start(*selection)
    if "--follow-ddl" in selection:
        lab.source.sql("ALTER SCHEMA a RENAME TO b")
    lab.api.cutover(reverse=True)
    schema = "b" if "--follow-ddl" in selection else "a"
    lab.target.sql(f"CREATE TABLE {schema}.later (id int PRIMARY KEY); CREATE TABLE unrelated (id int)")
    lab.api.rollback()
    assert lab.source.rows(f"SELECT to_regclass('{schema}.later') IS NULL, to_regclass('unrelated') IS NULL") == [
        (False, True)
    ]


def test_the_way_backs_slot_is_neither_waited_for_behind_the_fence_nor_left_when_the_old_server_is_gone(lab):
    lab.source.sql(SHOP)
    lab.start()
    with lab.target.server.connect() as other, other.transaction():
        other.execute("SELECT txid_current()")
        with lab.source.writing(INSERT), pytest.raises(pgsub.Transient, match=f"pid {other.info.backend_pid} "):
            lab.api.cutover(reverse=True, max_pause=0.5)
    lab.api.cutover(reverse=True)
    left = "SELECT slot_name FROM pg_replication_slots WHERE database = current_database()"
    left += " UNION ALL SELECT pubname FROM pg_publication"
    assert len(lab.target.rows(left)) == 2
    lab.api.drop(target_only=True)
    assert lab.target.rows(left) == []
