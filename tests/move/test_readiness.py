"""After `done` the application logs in, may do the same and gets the same answers, or pgsub has stopped first."""

import json
import os
import pty
import re
import subprocess
from pathlib import Path

import psycopg
import pytest
from lab import INSIST, Db
from move.test_fence import held_at, takes_writes
from schema.test_schema import as_plain_role

import pgsub
from pgsub.sandbox import processes
from pgsub.sandbox.server import Server

ITEM = "CREATE TABLE item (id int PRIMARY KEY);"


@pytest.fixture
def apart(make_lab, own_server):
    """Two servers whose roles and settings no other test sees."""

    def make(source=18, target=18, **settings):
        lab = make_lab(own_server(source, **settings), own_server(target))
        lab.source.sql(ITEM)
        return lab

    return make


def blockers(found):
    return sorted(each.code for each in found.findings if each.level == "blocker")


def follow(lab, found):
    lab.target.sql(*(each.sql for each in found.findings if each.level == "blocker"))


def put_rule(server, rule):
    rules = server.data / "pg_hba.conf"
    rules.write_text(f"{rule}\n{rules.read_text()}")
    server.call("pg_ctl", "reload", "-D", server.data)


def test_the_manual_has_every_code():
    manual = (Path(__file__).parents[2] / "docs/findings.md").read_text()
    assert [code for code in pgsub.Code if f"`{code}`" not in manual] == []


@pytest.mark.parametrize(("word", "why"), [("colour", "names no kind"), ("drift", "cannot be accepted")])
def test_only_a_difference_can_be_accepted(word, why):
    with pytest.raises(pgsub.Usage, match=why):
        pgsub.Subscriber("dbname=a", "dbname=b").cutover(accept=[word])


def test_every_command_stops_for_another_locale_until_its_code_is_accepted(lab):
    lab.source = Db(
        lab.source.server, f"{lab.source.name}_icu", "TEMPLATE template0 LOCALE_PROVIDER icu ICU_LOCALE 'sv'"
    )
    lab.source.sql(ITEM)
    assert [each["code"] for each in lab.json("check", code=3)["findings"] if each["level"] == "blocker"] == ["locale"]
    lab.start()
    for command in (
        ("check",),
        ("migrate", "--yes"),
        ("cutover", "--rehearse"),
        ("cutover", "--yes", "--accept", "role"),
    ):
        said = lab.cli(*command, code=3)
        assert "--accept locale" in said.stdout + said.stderr
    assert takes_writes(lab.source)
    record = lab.json("migrate", "--yes", "--accept", "Locale")
    assert [each["code"] for each in record["warnings"] if each["accepted"]] == ["locale"]
    assert record["verify"]["equal"] and record["source"]["port"] == lab.source.server.port
    assert record["started_at"] < record["paused_at"] < record["finished_at"] and "/" in record["source_lsn"]


def test_sessions_begin_as_on_the_source_and_no_other_database_changes(apart):
    lab = apart(13, DateStyle="ISO, DMY", max_connections=300, **{"app.tenant": "7"})
    lab.both("CREATE ROLE app LOGIN")
    lab.source.sql(
        "ALTER ROLE app SET search_path = live, public; ALTER ROLE app SET default_transaction_read_only = on",
        "ALTER ROLE ALL SET statement_timeout = '7min'",
    )
    tuning = [each.message for each in lab.api.migrate(reverse=True).warnings if each.code == "tuning"]
    assert len(tuning) == 1 and "max_connections 300" in tuning[0]
    ask = """SELECT extract(month FROM '03/04/2027'::date)::int, current_setting('search_path'),
             current_setting('transaction_read_only'), current_setting('statement_timeout'), current_setting('app.tenant', true)"""
    with lab.target.connect("app") as moved, lab.target.server.connect("postgres", "app") as other:
        assert moved.execute(ask).fetchone() == (4, "live, public", "on", "7min", "7")
        assert other.execute(ask).fetchone() == (3, '"$user", public', "off", "0", None)
    lab.api.rollback()
    assert lab.source.rows("SELECT * FROM pg_db_role_setting WHERE setdatabase <> 0") == []


def test_a_library_that_the_target_lacks_is_not_preloaded(apart):
    lab = apart(16)
    lab.source.sql(f"ALTER DATABASE {lab.source.name} SET session_preload_libraries = old_snapshot")
    assert blockers(lab.api.check()) == ["setting"]
    assert lab.api.migrate(accept=["setting"]).accepted == ["setting"] and takes_writes(lab.target)


def test_access_that_differs_is_put_right_by_following_the_advice(apart):
    lab = apart()
    lab.both("CREATE ROLE staff; CREATE ROLE ann LOGIN IN ROLE staff; CREATE ROLE bob LOGIN; CREATE ROLE stranger")
    lab.source.sql(
        "GRANT ALL ON item TO staff; REVOKE staff FROM ann; GRANT staff TO bob; CREATE ROLE cay LOGIN IN ROLE staff",
        "GRANT SET ON PARAMETER track_io_timing TO staff",
    )
    lab.target.sql("ALTER ROLE bob BYPASSRLS; ALTER ROLE stranger SUPERUSER")
    found = lab.api.check()
    assert blockers(found) == ["membership", "membership", "missing_role", "role", "server_object"]
    follow(lab, found)
    assert lab.api.migrate().outcome == "done"
    may = """SELECT rolname, has_table_privilege(oid, 'item', 'SELECT'), has_parameter_privilege(oid, 'track_io_timing', 'SET')
             FROM pg_roles WHERE rolcanlogin ORDER BY 1"""
    assert lab.target.rows(may) == lab.source.rows(may)


def test_a_membership_that_is_revoked_in_the_pause_stops_the_cutover(apart):
    lab = apart()
    lab.both("CREATE ROLE staff; CREATE ROLE ann LOGIN IN ROLE staff")
    lab.source.sql("GRANT ALL ON item TO staff")
    lab.start()
    with held_at(lab, "drained") as (_, go_on):
        lab.source.sql("REVOKE staff FROM ann")
        code, said = go_on()
    assert code == 3 and "--accept membership" in said and takes_writes(lab.source)


def test_a_password_that_the_targets_rules_refuse_is_a_blocker_until_it_is_renewed(apart):
    lab = apart(13)
    lab.source.sql("SET password_encryption = md5; CREATE ROLE web LOGIN PASSWORD 'one'; GRANT ALL ON item TO web")
    put_rule(lab.target.server, "host all web 127.0.0.1/32 scram-sha-256")
    assert blockers(lab.api.check(roles=True)) == ["password"]
    assert lab.target.rows("SELECT FROM pg_roles WHERE rolname = 'web'") == []
    lab.source.sql("SET password_encryption = 'scram-sha-256'; ALTER ROLE web PASSWORD 'one'")
    lab.api.migrate(roles=True)
    psycopg.connect(lab.target.server.conninfo(lab.target.name, "web"), password="one").close()


def test_without_a_superuser_passwords_must_be_accepted_and_a_providers_roles_stay(apart):
    lab = apart(16, 17)
    for db in lab.source, lab.target:
        db.sql(f"CREATE ROLE master LOGIN CREATEROLE CREATEDB REPLICATION; ALTER DATABASE {db.name} OWNER TO master")
        db.user = "master"
    lab.source.sql(
        """CREATE ROLE rdsadmin SUPERUSER LOGIN; CREATE ROLE rds_superuser IN ROLE pg_monitor ROLE master;
           ALTER TABLE item OWNER TO master; CREATE ROLE web LOGIN PASSWORD 'one' IN ROLE rds_superuser"""
    )
    assert blockers(lab.api.check(roles=True)) == ["password"]
    lab.api.migrate(roles=True, accept=["password"])
    assert lab.target.column("SELECT rolname FROM pg_roles WHERE oid > 16383 ORDER BY 1") == ["master", "web"]


@pytest.mark.parametrize("major", [13, 18])
def test_whoever_could_manage_a_role_still_can(apart, major):
    lab = apart(major)
    lab.source.sql(
        """CREATE ROLE payroll; CREATE ROLE lead LOGIN; CREATE ROLE bob; CREATE ROLE cay; CREATE ROLE hr LOGIN CREATEROLE;
           GRANT payroll TO lead WITH ADMIN OPTION; GRANT payroll TO pg_monitor""",
        "SET ROLE lead; GRANT payroll TO bob, cay",
        "SET ROLE hr; CREATE ROLE dan",
    )
    lab.start("--roles")
    lab.source.sql("REVOKE payroll FROM cay", user="lead")
    lab.api.cutover()
    members = "SELECT member::regrole::text FROM pg_auth_members WHERE roleid = 'payroll'::regrole AND inherit_option ORDER BY 1"
    assert lab.target.column(members) == ["bob", "lead", "pg_monitor"]
    lab.target.sql("REVOKE payroll FROM bob", user="lead")
    lab.target.sql("ALTER ROLE dan PASSWORD 'new'", user="hr")
    assert lab.target.column(members) == ["lead", "pg_monitor"]


def test_a_foreign_server_that_leads_home_leads_to_the_target_after_the_advice(lab):
    lab.source.sql(
        f"""{ITEM} CREATE EXTENSION postgres_fdw; CREATE SERVER home FOREIGN DATA WRAPPER postgres_fdw
            OPTIONS (host 'localhost', port '{lab.source.server.port}', dbname '{lab.source.name}')"""
    )
    assert blockers(lab.api.check()) == ["old_server"]
    (finding,) = (each for each in lab.api.migrate(accept=["old_server"]).warnings if each.accepted)
    lab.target.sql(re.findall(r"ALTER SERVER.*", finding.hint)[0])
    assert f"port={lab.target.server.port}" in lab.target.value("SELECT srvoptions FROM pg_foreign_server")


def test_no_database_stays_behind_unasked(apart):
    lab = apart()
    lab.source.sql("CREATE DATABASE seed IS_TEMPLATE true", "CREATE DATABASE shut ALLOW_CONNECTIONS false")
    lab.source.on(lab.source.server, "template1").sql(ITEM)
    ends = lab.source.conninfo, lab.target.conninfo
    assert blockers(pgsub.Subscriber(*ends, all_databases=True).check()) == ["database_left_out"] * 3
    found = pgsub.Subscriber(*ends, all_databases=True, exclude_databases=["seed", "sh*", "template1"]).check()
    assert found.ok and "no_match" not in [each.code for each in found.findings]


def test_a_source_that_is_read_only_stays_so_after_the_advice(lab):
    lab.source.sql(ITEM, f"ALTER DATABASE {lab.source.name} SET default_transaction_read_only = on")
    found = lab.api.check()
    assert blockers(found) == ["read_only"]
    follow(lab, found)
    assert lab.api.migrate().outcome == "done" and not takes_writes(lab.target)
    lab.target.sql(INSIST, "DELETE FROM item")


def test_a_unique_key_is_advised_before_full(lab):
    lab.source.sql("CREATE TABLE item (id int NOT NULL UNIQUE)")
    lab.source.sql(*(each.sql for each in lab.api.check().findings if each.level == "blocker"))
    assert lab.api.check().ok and lab.source.value("SELECT relreplident FROM pg_class WHERE relname = 'item'") == "i"


def test_the_question_names_both_servers_and_the_last_screen_says_done(lab):
    slot = f"warehouse_{lab.source.name}"
    lab.source.sql("".join(f"CREATE TABLE t{n} (v int);" for n in range(30)))
    lab.source.sql(f"SELECT pg_create_logical_replication_slot('{slot}', 'pgoutput')")
    keyboard, terminal = pty.openpty()
    os.write(keyboard, b"y\n")
    command = processes.command("migrate", "--set-replica-identity")
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    said = subprocess.run(command, env=lab.environment(), stdin=terminal, check=True, **output).stdout
    question = said.partition("The stream goes on meanwhile.")[2].partition("[y/N]")[0]
    assert all(str(word) in question for word in (slot, lab.source.server.port, lab.target.server.port))
    assert any(line.startswith("done") for line in said.splitlines()[-10:])
    assert f"the source ({lab.source.name} on" in lab.cli("drop", "--yes").stderr
    lab.source.sql(f"SELECT pg_drop_replication_slot('{slot}')")


def test_a_copy_of_a_stopped_server_is_a_clone_and_its_configuration_is_judged(apart):
    lab = apart(archive_mode="on", archive_command="test -n %f")
    source = lab.source.server
    lab.source.on(source, "postgres").sql("SELECT pg_create_logical_replication_slot('warehouse', 'pgoutput')")
    assert "same archive" in lab.cli("reserve").stderr
    lab.source.sql("INSERT INTO item VALUES (1)")
    source.stop()
    clone = Server(source.bin, {"synchronous_standby_names": "absent"})
    subprocess.run(["cp", "-a", source.data, clone.home], check=True)
    source.start()
    lab.source.sql("INSERT INTO item VALUES (2)")
    former = lab.target
    with clone:
        lab.target = lab.source.on(clone)
        found = lab.api.check(from_clone=True)
        assert blockers(found) == ["synchronous_standby", "wal_archive"]
        lab.target.psql(found.findings[0].sql)
        lab.api.migrate(from_clone=True, accept=["wal_archive"])
        assert (
            lab.target.column("TABLE item ORDER BY 1") == [1, 2] and lab.target.rows("TABLE pg_replication_slots") == []
        )
    lab.target = former


def test_a_service_files_host_counts_before_pghost(lab, tmp_path):
    lab.source.sql(ITEM)
    address = f"host=127.0.0.1\nport={lab.source.server.port}\nuser=postgres\ndbname={lab.source.name}\n"
    (tmp_path / "services").write_text(f"[old]\n{address}")
    lab.env |= {"PGSERVICEFILE": str(tmp_path / "services"), "PGHOST": "127.0.0.2"}
    assert lab.json("check", "--source", "service=old")["tables"] == 1


def test_a_server_moves_under_rules_and_renewed_passwords_for_each_database(apart, tmp_path):
    lab = apart()
    servers = lab.source.server, lab.target.server
    lab.both("CREATE ROLE mover SUPERUSER LOGIN")
    names = "postgres", lab.source.name, lab.target.name

    def renew(password):
        lines = (f"*:*:{name}:mover:{password}\n" for name in names)
        (tmp_path / "passwords").write_text("".join(lines))
        (tmp_path / "passwords").chmod(0o600)
        lab.both(f"ALTER ROLE mover PASSWORD '{password}'")

    renew("first")
    for server in servers:
        put_rule(server, f"host {','.join(names)} mover 127.0.0.1/32 scram-sha-256\nhost all mover 127.0.0.1/32 reject")
    lab.source.user = lab.target.user = "mover"
    lab.env["PGPASSFILE"] = str(tmp_path / "passwords")
    with held_at(lab, "prepared", "--all-databases", command="migrate") as (_, go_on):
        renew("second")
        lab.source.sql("CREATE VIEW late AS TABLE item")
        code, said = go_on()
    assert code == 0, said
    assert lab.source.on(lab.target.server).rows("TABLE late") == []


def test_an_encoding_that_python_lacks_moves(make_lab):
    lab = make_lab(database="TEMPLATE template0 ENCODING 'EUC_TW' LOCALE 'C'")
    word = "convert_from('\\xc4e3', 'EUC_TW')"
    with psycopg.connect(lab.source.conninfo, client_encoding="UTF8") as source:
        source.execute(f"CREATE TABLE word (text text PRIMARY KEY); INSERT INTO word VALUES ({word})")
    lab.cli("run", "--endpos", "now")
    with psycopg.connect(lab.target.conninfo, client_encoding="UTF8") as target:
        assert target.execute(f"SELECT text = {word} FROM word").fetchall() == [(True,)]


def test_a_role_setting_that_cannot_be_carried_stops_a_cutover_and_no_replica(apart):
    lab = apart()
    lab.both("CREATE ROLE app LOGIN")
    as_plain_role(lab, "mover")
    lab.source.sql("ALTER TABLE item OWNER TO mover; ALTER ROLE app SET search_path = live")
    lab.start("--follow-ddl")
    assert lab.api.verify().equal
    found = lab.api.check()
    assert blockers(found) == ["setting"] and "--accept setting" in lab.cli("cutover", "--yes", code=3).stderr
    follow(lab, found)
    lab.api.cutover()
    with lab.target.connect("app") as moved:
        assert moved.execute("SHOW search_path").fetchone() == ("live",)


def test_check_refuses_a_later_object_that_a_cutover_could_not_create(lab):
    lab.source.sql(ITEM)
    lab.start()
    lab.target.sql("CREATE TABLE late ()")
    lab.source.sql("CREATE TYPE late AS ENUM ()")
    assert blockers(lab.api.check()) == ["schema"]
    lab.cli("cutover", "--yes", code=3)


def test_a_grant_on_a_tablespace_is_brought(apart):
    lab = apart()
    for db in lab.source, lab.target:
        db.sql("SET allow_in_place_tablespaces = on", "CREATE TABLESPACE quick LOCATION ''")
    lab.source.sql("CREATE ROLE app LOGIN; GRANT CREATE ON TABLESPACE quick TO app")
    lab.api.migrate(roles=True)
    assert lab.target.value("SELECT has_tablespace_privilege('app', 'quick', 'CREATE')")


def test_a_role_that_has_created_tables_in_public_still_can(apart):
    lab = apart(14)
    lab.both("CREATE ROLE app LOGIN; CREATE ROLE other LOGIN")
    lab.source.sql("CREATE TABLE own (id int PRIMARY KEY)", user="app")
    lab.api.migrate()
    lab.target.sql("CREATE TABLE next ()", user="app")
    assert not lab.target.value("SELECT has_schema_privilege('other', 'public', 'CREATE')")


def test_a_unique_index_that_cannot_be_built_gets_advice_that_leads_on(lab):
    lab.source.sql(
        """CREATE TABLE person (id int PRIMARY KEY, mail text); INSERT INTO person VALUES (1, 'a'), (2, 'a');
           CREATE FUNCTION folded(text, int) RETURNS text IMMUTABLE LANGUAGE plpgsql AS 'BEGIN RETURN $1 || $2; END';
           CREATE UNIQUE INDEX one_mail ON person (folded(mail, id))""",
        "CREATE OR REPLACE FUNCTION folded(text, int) RETURNS text IMMUTABLE LANGUAGE plpgsql AS 'BEGIN RETURN $1; END'",
    )
    lab.run()
    assert "delete one of the rows on both sides" in lab.blocked().hint
    lab.both("DELETE FROM person WHERE id = 2")
    lab.source.sql("REINDEX INDEX one_mail")
    lab.assert_equal()


def test_the_settings_of_the_role_that_pgsub_logs_in_as_come_too(apart):
    lab = apart(16)
    lab.source.sql("ALTER ROLE postgres SET DateStyle = 'ISO, DMY'")
    lab.api.migrate()
    with psycopg.connect(lab.target.conninfo) as conn:
        assert conn.execute("SELECT extract(month FROM '03/04/2027'::date)::int").fetchone() == (4,)


def test_a_plain_role_finds_the_servers_settings_that_the_schema_reads(apart, monkeypatch):
    lab = apart(16, TimeZone="Asia/Tokyo", **{"app.region": "eu"})
    lab.source.sql("DROP TABLE item")
    as_plain_role(lab, "mover")
    lab.source.psql(
        f"{ITEM} CREATE FUNCTION region() RETURNS text LANGUAGE sql AS $$ SELECT current_setting('app.region') $$",
        "mover",
    )
    said = lab.cli("migrate", "--yes", "--json", code=3)
    blocked = json.loads(said.stdout)
    assert blocked["outcome"] == "blocked" and [each["code"] for each in blocked["findings"]] == ["setting"]
    assert "app.region" in said.stderr and "[setting]" in said.stderr


def test_a_role_of_the_target_may_have_no_more_rights_and_no_more_limits(apart):
    lab = apart()
    lab.source.sql("CREATE ROLE app LOGIN; GRANT ALL ON item TO app")
    lab.target.sql(
        "CREATE ROLE app LOGIN CREATEROLE CONNECTION LIMIT 0; ALTER ROLE app SET default_transaction_read_only = on"
    )
    found = lab.api.check()
    assert blockers(found) == ["read_only", "role", "role"]
    follow(lab, found)
    assert lab.api.check().ok


@pytest.mark.parametrize(
    ("old", "new", "code"),
    [
        ("all app all trust", "all app all scram-sha-256", "password"),
        ("all app all scram-sha-256", "all app all trust", "login"),
        ("all app all reject", "all app all scram-sha-256", "login"),
    ],
)
def test_the_targets_rules_let_in_whom_the_sources_do(apart, old, new, code):
    lab = apart()
    lab.source.sql("CREATE ROLE app LOGIN; GRANT ALL ON item TO app")
    for db, rule in ((lab.source, old), (lab.target, new)):
        (db.server.data / "pg_hba.conf").write_text(
            f"host {rule}\nhost all postgres all trust\nlocal all postgres trust\n"
        )
        db.sql("SELECT pg_reload_conf()")
    assert blockers(lab.api.check(roles=True)) == [code]


def test_a_rehearsal_refuses_a_switch_command_that_is_not_there(lab):
    lab.source.sql(ITEM)
    lab.start()
    with pytest.raises(pgsub.Blocked, match="not found"):
        lab.api.cutover(rehearse=True, switch_command="/no/such/script --now")
