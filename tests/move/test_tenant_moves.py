"""A tenant's cutover and its way back stop and change that tenant's rows alone, on both sides."""

import psycopg
import pytest
from lab import Lab, kill_with_watchdog, until
from schema.test_schema import as_plain_role

SCHEMA = """CREATE TABLE plan (id int PRIMARY KEY, name text); INSERT INTO plan VALUES (1, 'free');
CREATE TABLE project (id serial PRIMARY KEY, org int NOT NULL, plan int REFERENCES plan, n int);
CREATE TABLE task (org int, id int, project int REFERENCES project, PRIMARY KEY (org, id))"""
ROWS = """INSERT INTO project (org, plan) SELECT g % 3, 1 FROM generate_series(1, 30) g;
INSERT INTO task SELECT org, id, id FROM project"""
ONE = "--tenant", "org=1"
TWO = "--tenant", "org=2"
OWN_OBJECTS = """SELECT nspname FROM pg_namespace WHERE nspname ~ '^pgsub'
                 UNION ALL SELECT tgname FROM pg_trigger WHERE tgname ~ '^pgsub'"""


def refused(db, *statements):
    """Those of the statements that a fence refuses. None takes effect."""
    found = []
    with db.connect() as conn:
        for statement in statements:
            try:
                with conn.transaction(force_rollback=True):
                    conn.execute(statement)
            except psycopg.errors.ReadOnlySqlTransaction:
                found.append(statement)
    return found


def open_tenants(db):
    return [org for org in range(4) if not refused(db, f"INSERT INTO task VALUES ({org}, -1)")]


def rows(db, where="true"):
    return [db.rows(f"SELECT * FROM {table} WHERE {where} ORDER BY 1, 2") for table in ("project", "task")]


@pytest.mark.parametrize("major", [18, pytest.param(13, marks=pytest.mark.long)])
def test_the_fence_holds_one_tenant_through_schema_changes_until_its_rows_are_deleted(make_lab, major):
    lab = make_lab(major)
    lab.source.sql(
        SCHEMA,
        ROWS,
        """CREATE TABLE event (org bigint, day int, PRIMARY KEY (org, day)) PARTITION BY LIST (day);
           CREATE TABLE event1 PARTITION OF event FOR VALUES IN (1); INSERT INTO event VALUES (1, 1), (2, 1);
           ALTER TABLE project ADD first_task int, ADD FOREIGN KEY (org, first_task) REFERENCES task;
           UPDATE project SET first_task = id; GRANT ALL ON ALL TABLES IN SCHEMA public TO pg_monitor""",
    )
    others = rows(lab.source, "org <> 1")
    with lab.source.connect() as older:
        older.execute("SET default_transaction_isolation = 'repeatable read'")
        older.execute("BEGIN; SELECT FROM plan")
        lab.cli("run", "--endpos", "now", *ONE)
        done = lab.json("cutover", "--yes", *ONE)
        with pytest.raises(psycopg.errors.ReadOnlySqlTransaction):
            older.execute("UPDATE project SET n = 1 WHERE id = 1")
    assert lab.json("cutover", "--yes")["deletions"] == done["deletions"]
    assert lab.target.column(OWN_OBJECTS) == ["pgsub"]
    lab.source.sql("CREATE TABLE event2 PARTITION OF event FOR VALUES IN (2)", "ALTER TABLE project RENAME org TO firm")
    closed = [
        "UPDATE project SET n = 1 WHERE id = 1",
        "INSERT INTO event2 VALUES (1, 2)",
        "UPDATE event SET day = 2",
        "UPDATE event SET org = 1, day = 2 WHERE org = 2",
        "TRUNCATE event",
        "SET LOCAL session_replication_role = replica; DELETE FROM event1",
        "SET LOCAL ROLE pg_monitor; DELETE FROM event",
    ]
    others_writes = [
        "SET LOCAL ROLE pg_monitor; UPDATE project SET n = 1 WHERE id = 2",
        "UPDATE event SET day = 2 WHERE org = 2",
        "UPDATE plan SET name = 'paid'",
    ]
    assert refused(lab.source, *closed, *others_writes) == closed
    lab.source.sql("ALTER TABLE project RENAME firm TO org")
    assert "--tenant org=1" in lab.cli("drop", "--yes").stderr
    lab.source.psql("\n".join(done["deletions"]))
    assert rows(lab.source) == others
    assert lab.source.rows("TABLE event") == [(2, 1)]
    assert open_tenants(lab.source) == [0, 2, 3]
    assert "--tenant" in lab.cli("drop", "--yes", "--lift-fence", code=3).stderr
    lab.cli("drop", "--yes", "--lift-fence", *ONE)
    assert lab.source.column(OWN_OBJECTS) == []


@pytest.mark.long
def test_tenants_leave_under_one_name_and_each_comes_back_by_itself(make_lab):
    first, spare = make_lab(), make_lab()
    source = first.source
    second = Lab(source, spare.target, spare.folder, spare.forks)
    source.sql(SCHEMA, ROWS)
    second.target.sql(SCHEMA, "INSERT INTO project VALUES (500, 3); SELECT setval('project_id_seq', 500)")
    first.cli("migrate", "--yes", "--reverse", *ONE)
    triggers = source.value("SELECT count(*) FROM pg_trigger")
    assert "contradicts" in first.cli("run", *TWO, code=3).stderr
    assert "earlier move" in second.cli("migrate", "--yes", *ONE, code=3).stderr
    command = second.json("migrate", "--yes", "--reverse", *TWO)["reverse_command"]
    assert source.value("SELECT count(*) FROM pg_trigger") == triggers
    assert open_tenants(source) == [0, 3]
    for words in (["status"], ["wait"], ["verify"], ["check-queries"], ["rollback", "--yes"], ["drop", "--yes"]):
        assert "contradicts" in second.cli(*words, *ONE, code=3).stderr

    source.sql("ALTER TABLE plan ADD price int", "UPDATE project SET n = 5 WHERE org = 0")
    staying = rows(source, "org <> 2")
    second.target.sql(
        "TRUNCATE task",
        "INSERT INTO project (org) VALUES (2), (3); UPDATE plan SET name = 'changed'; INSERT INTO task VALUES (2, 7), (3, 7)",
    )
    swapped = "--source", second.target.conninfo, "--target", source.conninfo
    second.cli("run", "--endpos", "now", *swapped, *command.split()[-2:])
    assert second.json("status", code=3)["cutover"] == "done"  # it has no runner
    second.cli("rollback", "--yes", "--reverse")
    assert rows(source, "org <> 2") == staying
    assert rows(source, "org = 2") == rows(second.target, "org = 2")
    assert source.column("SELECT name FROM plan") == ["free"]
    assert source.value("SELECT nextval('project_id_seq')") > 501
    assert (open_tenants(source), open_tenants(second.target)) == ([0, 2, 3], [0, 1, 3])

    first.target.sql("UPDATE project SET n = 9")
    first.cli("rollback", "--yes")
    assert rows(source, "org = 1") == rows(first.target)
    first.cli("drop", "--yes")

    source.sql("ALTER TABLE plan DROP price", "UPDATE plan SET name = 'changed'; UPDATE project SET n = 8")
    second.cli("cutover", "--yes")
    assert rows(source, "org = 2") == rows(second.target, "org = 2")
    assert (open_tenants(source), open_tenants(second.target)) == ([0, 1, 3], [0, 1, 2, 3])
    second.cli("drop", "--yes", "--lift-fence")
    assert source.column(OWN_OBJECTS) == second.target.column(OWN_OBJECTS) == []


@pytest.mark.long
def test_other_tenants_write_on_both_sides_of_a_pause_that_ends_by_itself(lab):
    lab.both(SCHEMA)
    lab.source.sql(ROWS)
    lab.cli("run", "--endpos", "now", *ONE)
    assert "every tenant" in lab.cli("cutover", "--yes", "--pgbouncer", "", "--switch-command", "true", code=3).stderr
    lab.arm("cutover_drained", "pause")
    cutover = lab.spawn("cutover", "--yes", "--max-pause", "5")
    lab.hit("cutover_drained")
    kill_with_watchdog(cutover)
    assert open_tenants(lab.source) == open_tenants(lab.target) == [0, 2, 3]
    until(lambda: 1 in open_tenants(lab.source), "the end of the lease")
    lab.release("cutover_drained")
    lab.cli("rollback", "--yes")
    lab.cli("drop", "--yes")
    assert lab.source.column(OWN_OBJECTS) == lab.target.column(OWN_OBJECTS) == []


def test_what_is_not_streamed_is_the_tenants_alone(lab):
    lab.both(
        """CREATE TABLE file (id serial PRIMARY KEY, org char(4), region text, content oid);
           CREATE UNLOGGED TABLE visit (org char(4), region text); CREATE UNLOGGED TABLE cache (id int PRIMARY KEY, n int);
           CREATE MATERIALIZED VIEW total AS SELECT count(*) FROM file"""
    )
    lab.source.sql(
        """INSERT INTO file (org, region, content) VALUES ('a', 'eu', lo_from_bytea(1, 'ours')), ('a', 'us', lo_from_bytea(2, 'theirs'));
           INSERT INTO visit VALUES ('a', 'eu'), ('b', 'eu'); INSERT INTO cache VALUES (1, 1)"""
    )
    lab.target.sql(
        """INSERT INTO file VALUES (50, 'z', 'eu', lo_from_bytea(2, 'its own')); SELECT setval('file_id_seq', 50);
           INSERT INTO visit VALUES ('z', 'eu'); INSERT INTO cache VALUES (1, 0), (2, 2)"""
    )
    with lab.source.writing("INSERT INTO file (org) VALUES ('b')", pause=0.01):
        lab.cli("migrate", "--yes", "--tenant", "org=a", "--tenant", "region=eu")
    assert lab.target.rows("SELECT id, lo_get(content) FROM file ORDER BY 1") == [(1, b"ours"), (50, b"its own")]
    assert lab.target.column("SELECT org::text FROM visit ORDER BY 1") == ["a", "z"]
    assert lab.target.rows("TABLE cache ORDER BY 1") == [(1, 1), (2, 2)]
    assert lab.target.value("TABLE total") == 0
    assert lab.target.value("SELECT nextval('file_id_seq')") > 50
    closed = ["DELETE FROM visit WHERE org = 'a'", "DELETE FROM file WHERE id = 1"]
    assert refused(lab.source, *closed, "DELETE FROM file WHERE id = 2", "TRUNCATE cache") == closed


@pytest.mark.long
def test_a_plain_role_fences_a_tenant_in_the_partitions_of_an_old_source(make_lab, own_server):
    lab = make_lab(own_server(14))
    lab.source.sql("CREATE ROLE app LOGIN REPLICATION", f"GRANT CREATE ON DATABASE {lab.source.name} TO app")
    lab.source.sql(
        """CREATE TABLE task (org int, id int, PRIMARY KEY (org, id)) PARTITION BY LIST (id);
           CREATE TABLE early PARTITION OF task FOR VALUES IN (1); INSERT INTO task VALUES (1, 1), (2, 1)""",
        user="app",
    )
    as_app = "--source", lab.source.server.conninfo(lab.source.name, "app")
    lab.target.sql("CREATE TABLE task (org int, id int, PRIMARY KEY (org, id))")
    lab.cli("migrate", "--yes", "--accept-differences", *ONE, *as_app)
    lab.source.sql("CREATE TABLE late PARTITION OF task DEFAULT", user="app")
    assert open_tenants(lab.source) == [0, 2, 3]
    assert refused(lab.source, "DELETE FROM early") == ["DELETE FROM early"]
    lab.cli("drop", "--yes", "--lift-fence", *as_app)
    assert lab.source.column(OWN_OBJECTS) == []


@pytest.mark.long
def test_a_table_that_follows_the_way_back_is_fenced_for_its_tenant(lab):
    lab.source.sql(SCHEMA, ROWS)
    lab.cli("migrate", "--yes", "--reverse", "--follow-ddl", *ONE)
    lab.target.sql("CREATE TABLE note (org int PRIMARY KEY); INSERT INTO note VALUES (1)")
    way_back = Lab(lab.target, lab.source, lab.folder, lab.forks)
    way_back.runners = lab.runners
    way_back.start()
    assert refused(lab.source, "DELETE FROM note", "INSERT INTO note VALUES (2)") == ["DELETE FROM note"]
    lab.cli("rollback", "--yes")
    assert lab.source.column("DELETE FROM note RETURNING org") == [1]


@pytest.mark.long
def test_the_deletions_reach_no_row_that_has_not_moved(lab):
    lab.source.sql(
        """CREATE TABLE project (id int PRIMARY KEY, org int, parent int REFERENCES project ON DELETE SET NULL);
           CREATE TABLE "it's$$" (id int PRIMARY KEY, org int, project int REFERENCES project ON DELETE CASCADE) PARTITION BY LIST (id);
           CREATE TABLE part PARTITION OF "it's$$" DEFAULT;
           CREATE TABLE audit (id int PRIMARY KEY, org int, project int REFERENCES project ON DELETE CASCADE);
           INSERT INTO project VALUES (1, 1, NULL), (2, 2, NULL), (3, 1, 1); INSERT INTO part VALUES (1, 1, 1), (2, 2, 2)"""
    )
    deletions = lab.json("migrate", "--yes", "--exclude-table", "audit", *ONE)["deletions"]
    for row in (
        "project VALUES (9, 2, 1)",
        "part VALUES (9, 2, 1)",
        "part VALUES (9, NULL, 1)",
        "audit VALUES (9, 1, 1)",
    ):
        with lab.source.connect() as conn, pytest.raises(psycopg.errors.ForeignKeyViolation):
            conn.execute("".join([deletions[0], f"INSERT INTO {row};", *deletions[1:]]))
    lab.source.psql("\n".join(deletions))
    assert lab.source.column("SELECT id FROM project UNION ALL SELECT id FROM part") == [2, 2]


@pytest.mark.long
def test_a_whole_move_warns_of_a_tenant_that_has_left_and_takes_no_fence_along(make_lab):
    first, spare = make_lab(), make_lab()
    whole = Lab(first.source, spare.target, spare.folder, spare.forks)
    first.source.sql(SCHEMA, ROWS)
    first.cli("migrate", "--yes", *ONE)
    assert "stale copies" in whole.cli("run", "--endpos", "now").stderr
    assert "tenant" in [each["code"] for each in whole.json("cutover", "--yes")["warnings"]]
    assert whole.target.column(OWN_OBJECTS) == ["pgsub"]


@pytest.mark.long
def test_a_table_that_the_option_names_comes_back_from_another_schema(lab):
    lab.source.sql(
        """CREATE SCHEMA app; CREATE TABLE app.firm (id serial PRIMARY KEY, n int); INSERT INTO app.firm VALUES (1), (2);
           CREATE TABLE app.task (id serial PRIMARY KEY, org int REFERENCES app.firm)"""
    )
    lab.cli(
        "migrate", "--yes", "--reverse", "--widen-keys", "--map-schema", "app=one", *ONE, "--tenant", "app.firm.id=1"
    )
    lab.target.sql("UPDATE one.firm SET n = 1; INSERT INTO one.firm VALUES (2, 2); INSERT INTO one.task VALUES (1, 1)")
    lab.cli("rollback", "--yes", "--reverse")
    assert lab.source.rows("TABLE app.firm ORDER BY 1") == [(1, 1), (2, None)]
    assert lab.source.rows("TABLE app.task") == [(1, 1)]
    lab.source.sql("UPDATE app.firm SET n = 3")
    lab.cli("cutover", "--yes")
    assert lab.target.rows("TABLE one.firm ORDER BY 1") == [(1, 3), (2, 2)]


@pytest.mark.long
def test_a_row_that_refers_to_another_tenants_stops_the_cutover_and_is_named_on_the_way_back(lab):
    message = "rows of public.task break its foreign key task_project_fkey"
    lab.both(SCHEMA)
    lab.source.sql(ROWS, "INSERT INTO task VALUES (1, 100, 2)")
    assert "refer to rows that stay" in lab.cli("migrate", "--yes", "--reverse", *ONE, code=3).stderr
    assert not refused(lab.source, "UPDATE project SET n = 1")
    assert message in lab.cli("migrate", "--yes", "--reverse", "--accept", "crossing_key", *ONE).stderr
    lab.target.sql("INSERT INTO project VALUES (500, 3); UPDATE task SET project = 500 WHERE id = 100")
    assert message in lab.cli("rollback", "--yes").stderr


@pytest.mark.long
def test_a_reference_to_another_tenant_stops_a_move_whose_foreign_keys_are_held_back(lab):
    as_plain_role(lab, role := "tenant_mover")
    lab.source.sql(SCHEMA, ROWS, "INSERT INTO task VALUES (1, 100, 2)", user=role)
    assert "refer to rows that stay" in lab.cli("migrate", "--yes", *ONE, code=3).stderr
    lab.source.sql("DELETE FROM task WHERE id = 100")
    lab.cli("migrate", "--yes", *ONE)


@pytest.mark.long
def test_a_way_back_that_could_orphan_another_tenants_row_is_refused_and_then_names_it(lab):
    lab.source.sql(SCHEMA, ROWS, "INSERT INTO task VALUES (2, 100, 1)")
    assert "others refer to the tenant's" in lab.cli("migrate", "--yes", "--reverse", *ONE, code=3).stderr
    lab.cli("migrate", "--yes", "--reverse", "--accept", "crossing_key", *ONE)
    lab.target.sql("DELETE FROM task; DELETE FROM project")
    assert "break its foreign key task_project_fkey" in lab.cli("rollback", "--yes").stderr
