"""Moving a whole server with its roles, and moving from old versions."""

import urllib.request

import pytest
from hypothesis import given
from hypothesis import strategies as st
from lab import Db, until
from move.test_fence import killed_alone
from traffic import SALE, Sales

import pgsub
from pgsub.runner import budget
from pgsub.runner.channel import Demand
from pgsub.sandbox.server import free_port

ALL = "--all-databases"
ROLES = """
CREATE ROLE staff; GRANT pg_monitor TO staff; COMMENT ON ROLE staff IS 'it''s everyone';
CREATE ROLE app LOGIN PASSWORD 'not a secret' CONNECTION LIMIT 40 VALID UNTIL '2099-01-01' IN ROLE staff;
ALTER ROLE app SET work_mem = '9MB'; ALTER ROLE app SET search_path = "$user", "A b"; CREATE ROLE "o'dd %s" IN ROLE app"""
ROLE_FACTS = """
SELECT rolname, rolcanlogin, rolconnlimit, rolpassword, rolvaliduntil, shobj_description(oid, 'pg_authid'),
       (SELECT rolconfig FROM pg_roles WHERE oid = a.oid),
       ARRAY(SELECT DISTINCT roleid::regrole::text FROM pg_auth_members WHERE member = a.oid ORDER BY 1)
FROM pg_authid a WHERE oid >= 16384 ORDER BY 1"""
DATABASE_FACTS = """
SELECT datname, datdba::regrole::text, encoding, datconnlimit, has_database_privilege('staff', oid, 'CONNECT'),
       ARRAY(SELECT unnest(setconfig) FROM pg_db_role_setting WHERE setdatabase = d.oid ORDER BY 1)
FROM pg_database d WHERE datname !~ '^(template|target|scratch)' ORDER BY 1"""


@pytest.fixture
def two_databases(make_lab, own_server):
    """Streaming. The database postgres is left out."""
    lab = make_lab(own_server(), own_server())
    databases = [lab.source, Db(lab.source.server, "other")]
    for db in databases:
        db.sql(SALE)
    lab.run(ALL, "--exclude-database", "postgres")
    lab.cli("wait", ALL, "--timeout", "90")
    return lab, databases


def test_a_server_moves_with_its_roles_and_with_what_has_changed_meanwhile(make_lab, own_server):
    lab = make_lab(own_server(14), own_server())
    source, target = lab.source.server, lab.target.server
    lab.source.sql(ROLES)
    crm = Db(source, "Crm EU", "OWNER app CONNECTION LIMIT 50")
    Db(source, "scratch")
    lab.source.sql('REVOKE CONNECT ON DATABASE "Crm EU" FROM PUBLIC; ALTER DATABASE "Crm EU" SET work_mem = 777')
    crm.sql(SALE + "ALTER TABLE sale OWNER TO app")
    scope, port = [ALL, "--exclude-database", "scr*"], free_port()
    said = lab.cli("check", *scope).stdout
    assert said.count("may create in the schema public") == 1
    lab.run(*scope, "--metrics", f"127.0.0.1:{port}", "--target", crm.on(target).conninfo)  # which it still lacks
    with Sales(crm.conninfo) as sales:
        lab.cli("wait", ALL, "--timeout", "90")
        late = Db(source, "late", "TEMPLATE template0 ENCODING 'LATIN1'")
        late.sql("CREATE TABLE word (it text PRIMARY KEY); INSERT INTO word VALUES ('æ')")
        lab.source.sql("ALTER ROLE app PASSWORD 'rotated'; CREATE ROLE late LOGIN; REVOKE pg_monitor FROM staff")
        lab.cli("wait", ALL, "--timeout", "90")
        assert pgsub.Subscriber(lab.source.conninfo, lab.target.conninfo, all_databases=True).verify().equal
        until(lambda: 'database="late"' in urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics").read().decode())
        said += "".join(lab.cli(*command, ALL).stderr for command in (["status"], ["cutover", "--yes"]))
    assert not sales.missing_in(crm.on(target))
    for db in (crm, late):
        assert db.on(target).digests() == db.digests()
    assert lab.target.rows("SELECT FROM pg_database WHERE datname = 'scratch'") == []
    assert "SCRAM-SHA" not in said + lab.log
    lab.cli("drop", ALL, "--yes", "--lift-fence")
    assert lab.source.rows("TABLE pg_replication_slots") == []
    for facts in (ROLE_FACTS, DATABASE_FACTS):
        assert lab.target.rows(facts) == lab.source.rows(facts)


@pytest.mark.long
def test_one_database_that_cannot_drain_leaves_all_on_the_source(two_databases):
    lab, databases = two_databases
    write = "INSERT INTO sale (mark) VALUES (gen_random_uuid())"
    lab.arm("cutover_prepared", "pause")
    command = lab.spawn("cutover", ALL, "--yes", "--max-pause", "1")
    lab.hit("cutover_prepared")
    with databases[1].holding(write):
        lab.release("cutover_prepared")
        assert command.wait(60) == 1
    for db in databases:
        db.sql(write)
    lab.cli("wait", ALL, "--timeout", "90")
    for db in databases:
        assert db.on(lab.target.server).digests() == db.digests()


def test_the_pause_waits_for_the_databases_that_move_and_brings_late_roles(two_databases):
    lab, (_, other) = two_databases
    unfenced_write = "SELECT lo_from_bytea(4242, 'late')"
    with other.holding(unfenced_write) as conn:
        said = lab.cli("cutover", ALL, "--yes", "--max-pause", "2", code=1).stderr
        assert f"in database other: waiting for the transaction of pid {conn.info.backend_pid}" in said
    lab.arm("cutover_prepared", "pause")
    command = lab.spawn("cutover", ALL, "--yes")
    lab.hit("cutover_prepared")
    lab.source.sql("CREATE ROLE latest")
    with lab.source.server.connect("postgres") as left_out, left_out.transaction():
        left_out.execute(unfenced_write)
        lab.release("cutover_prepared")
        assert command.wait(60) == 0
    assert other.on(lab.target.server).rows("SELECT lo_get(4242), to_regrole('latest')::text") == [(b"late", "latest")]


def test_once_one_database_is_done_the_others_only_go_forward(two_databases):
    lab, databases = two_databases
    with Sales(databases[0].conninfo) as one, Sales(databases[1].conninfo) as other:
        killed_alone(lab, "first_done", ALL)
        assert "only some databases" in lab.cli("status", ALL, code=3).stdout
        assert lab.json("status", ALL, code=3)["cutover"] == "closed"
        lab.cli("cutover", "--yes", code=3)  # one of them alone
        assert lab.run(ALL).wait(60) == 0
        assert lab.json("status", ALL)["cutover"] == "done"
    for sales, db in zip((one, other), databases, strict=True):
        assert not sales.missing_in(db.on(lab.target.server))
        db.on(lab.target.server).sql("INSERT INTO sale (mark) VALUES (gen_random_uuid())")


@pytest.mark.long
def test_no_database_stays_behind_unnamed_in_either_direction(two_databases):
    lab, _ = two_databases
    lab.stop()
    Db(lab.source.server, "late")
    assert "late" in lab.cli("cutover", ALL, "--yes", "--rehearse", code=3).stderr
    lab.cli("cutover", ALL, "--yes", "--reverse", "--exclude-database", "late")
    Db(lab.target.server, "newborn")
    assert "stay behind: newborn" in lab.cli("rollback", ALL, "--yes", code=3).stderr
    lab.cli("rollback", ALL, "--yes", "--accept-differences")
    assert lab.target.rows("SELECT FROM pg_database WHERE datname = 'late'") == []


def test_a_role_that_cannot_silence_the_targets_log_puts_no_hash_there(make_lab, own_server):
    lab = make_lab(own_server(), own_server(log_statement="ddl"))
    lab.source.sql(SALE, "CREATE ROLE new PASSWORD 'a'; SET password_encryption = md5; CREATE ROLE old PASSWORD 'b'")
    lab.target.sql(f"CREATE ROLE mover LOGIN CREATEROLE; ALTER DATABASE {lab.target.name} OWNER TO mover")
    lab.target.user = "mover"
    lab.cli("run", "--roles", "--endpos", "now")
    hashes = "SELECT rolpassword FROM pg_authid WHERE rolname IN ('new', 'old') ORDER BY 1"
    assert lab.target.column(hashes) == lab.source.column(hashes)
    logged = lab.target.server.log.read_text()
    assert "CREATE ROLE" in logged and not any(each in logged for each in lab.source.column(hashes))


def test_check_counts_the_slots_of_all_databases(make_lab, own_server):
    lab = make_lab(own_server(max_replication_slots=2), own_server())
    Db(lab.source.server, "other")
    assert "max_replication_slots" in lab.cli("check", ALL, code=3).stdout
    assert lab.target.rows("SELECT FROM pg_database WHERE datname = 'other'") == []


def test_one_database_brings_its_roles_and_leaves_those_of_the_target(make_lab, own_server):
    lab = make_lab(own_server(), own_server())
    lab.source.sql(ROLES, SALE + "ALTER TABLE sale OWNER TO app; CREATE ROLE admin LOGIN PASSWORD 'old'")
    lab.target.sql("CREATE ROLE admin PASSWORD 'new'")
    kept = lab.target.rows(ROLE_FACTS)
    lab.start("--roles")
    lab.source.sql('DROP ROLE "o\'dd %s"; ALTER ROLE staff RENAME TO crew')
    lab.cli("cutover", "--yes")
    assert lab.target.rows(ROLE_FACTS) == kept + lab.source.rows(ROLE_FACTS)[1:]


@given(st.integers(1, 8), st.lists(st.lists(st.tuples(st.integers(0, 5), st.booleans()), min_size=3, max_size=3)))
def test_jobs_are_one_budget_for_all_databases(jobs, turns):
    dealt = {}
    for turn in turns:
        demands = {name: Demand(*demand) for name, demand in zip("abc", turn, strict=True)}
        dealt = budget.deal(jobs, demands, dealt)
        assert sum(each.workers for each in dealt.values()) == min(jobs, sum(workers for workers, _ in turn))
        assert sum(sum(vars(each).values()) for each in dealt.values()) <= jobs


@pytest.mark.parametrize("major", [10, 11, 12])
@pytest.mark.long
def test_an_old_source_is_upgraded_and_rolled_back(make_lab, major):
    """Version 10 streams no TRUNCATE."""
    lab = make_lab(major, 18)
    lab.source.sql(
        SALE,
        """CREATE TABLE queue (id int PRIMARY KEY, job text COLLATE "C"); INSERT INTO queue SELECT generate_series(1, 9);
           CREATE TABLE log (day int NOT NULL, line text) PARTITION BY RANGE (day);
           CREATE TABLE log_1 PARTITION OF log (PRIMARY KEY (day)) FOR VALUES FROM (0) TO (9); INSERT INTO log VALUES (1);
           CREATE MATERIALIZED VIEW latest AS SELECT max(day) FROM log; SELECT lo_from_bytea(0, 'receipt')""",
    )
    with Sales(lab.source.conninfo) as sales:
        lab.start("--follow-ddl")
        assert "may create in the schema public" in lab.log
        lab.source.sql("TRUNCATE queue; INSERT INTO queue VALUES (10)", "ALTER TABLE log ADD level int DEFAULT 3")
        lab.source.sql("ALTER TABLE queue RENAME TO jobs; ALTER TABLE jobs ALTER job SET DEFAULT 'none'")
        lab.wait()
        assert lab.api.verify().equal
        lab.cli("cutover", "--yes", "--reverse")
    assert not sales.missing_in(lab.target)
    assert lab.target.digests() == lab.source.digests()
    assert lab.target.value("TABLE latest") == 1
    lab.target.sql("TRUNCATE log; INSERT INTO jobs VALUES (11)")
    lab.cli("rollback", "--yes")
    assert lab.target.digests() == lab.source.digests()
