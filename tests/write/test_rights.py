"""A table owner's code runs with that owner's rights, and never with pgsub's."""

import itertools

import pytest

import pgsub
from pgsub.pg.sessions import Endpoints
from pgsub.target import owners

numbers = itertools.count()
# It writes to the server's log, which no rollback undoes.
WITNESS = """
CREATE FUNCTION witness() RETURNS boolean IMMUTABLE LANGUAGE plpgsql AS $$ BEGIN
    IF current_user <> '{0}' THEN RAISE LOG 'borrowed % from {0}', 'rights'; END IF;
    RETURN true;
END $$;
CREATE FUNCTION seen(int) RETURNS int IMMUTABLE LANGUAGE plpgsql AS 'BEGIN PERFORM public.witness(); RETURN $1; END';
CREATE FUNCTION escaped(how text) RETURNS boolean LANGUAGE plpgsql AS 'BEGIN EXECUTE how; RETURN witness(); END'"""


@pytest.fixture
def lab(make_lab, request):
    version = getattr(request, "param", 18)
    return make_lab(version, version)


@pytest.fixture
def tenant(lab):
    """Runs SQL as a role that may create objects and nothing else."""
    role = f"tenant{next(numbers)}"
    lab.both(f"CREATE USER {role}; GRANT CREATE ON SCHEMA public TO {role}")

    def run(*statements, on=lab.source):
        on.sql(*statements, user=role)

    run.role, run.witness = role, WITNESS.format(role)
    run(run.witness)
    yield run
    for db in (lab.source, lab.target):
        assert f"borrowed rights from {role}\n" not in db.server.log.read_text()


TABLES = {
    "checked": "(id int PRIMARY KEY, v int CHECK (seen(v) = v))",
    "generated": "(id int PRIMARY KEY, v int, w int GENERATED ALWAYS AS (seen(v)) STORED)",
    "indexed": "(id int PRIMARY KEY, v int); CREATE INDEX ON indexed (seen(v))",
    "of_domain": "(id code PRIMARY KEY, v int)",
    "nested": "(id int PRIMARY KEY, v int, pair pair DEFAULT '(1)', codes code[] DEFAULT '{1}')",
    "by_query": "(id int PRIMARY KEY, v int CHECK (query_to_xml('SELECT public.witness()', true, true, '') IS NOT NULL))",
    "keyless": "(id int, v code); ALTER TABLE keyless REPLICA IDENTITY FULL",
    "forced": """(id int PRIMARY KEY, v code); CREATE POLICY few ON forced USING (session_user <> 'postgres');
                 ALTER TABLE forced ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY""",
    "split": "(id int PRIMARY KEY, v code) PARTITION BY LIST (id); CREATE TABLE rest PARTITION OF split DEFAULT",
}


def test_code_on_every_path_of_a_row_has_its_owners_rights(lab, tenant):
    tenant("CREATE DOMAIN code AS int CHECK (seen(VALUE) > 0); CREATE TYPE pair AS (code code)")
    tenant(
        *(
            f"CREATE TABLE {name} {rest}; INSERT INTO {name} (id, v) VALUES (1, 1), (2, 2)"
            for name, rest in TABLES.items()
        )
    )
    tenant("CREATE TABLE frozen AS SELECT 1::code AS id; ALTER TABLE frozen ADD PRIMARY KEY (id)")
    tenant(f"REVOKE ALL ON frozen FROM {tenant.role}")
    lab.start()
    for name in TABLES:
        tenant(
            f"INSERT INTO {name} (id, v) SELECT g, g FROM generate_series(3, 450) g",
            f"UPDATE {name} SET v = v + 1; DELETE FROM {name} WHERE id > 300",
            f"UPDATE {name} SET id = 5000 WHERE id = 1",
        )
    lab.assert_equal()
    assert lab.source.schema(lab.target.server.bin) == lab.target.schema(lab.target.server.bin)
    lab.target.sql("DELETE FROM of_domain WHERE id = 2")
    assert lab.api.verify(repair=True).equal
    lab.api.resync("forced")
    lab.assert_equal()


@pytest.mark.parametrize("how", ["RESET ROLE", "SET SESSION AUTHORIZATION DEFAULT"])
def test_a_check_that_would_leave_its_role_waits_for_cutover(lab, tenant, how):
    tenant(
        f"CREATE TABLE copied (id int PRIMARY KEY CHECK (escaped('{how}'))); INSERT INTO copied VALUES (1)",
        f"CREATE TABLE streamed (id int PRIMARY KEY CHECK (escaped('{how}')))",
    )
    lab.start("--no-loop")
    tenant("INSERT INTO streamed VALUES (1)")
    lab.assert_equal()
    assert lab.api.cutover().outcome == "done"
    assert lab.target.value("SELECT count(*) FROM pg_constraint WHERE conname ~ '^(copied|streamed)_check'") == 2


def test_code_leaves_nothing_behind_for_pgsub_to_run(lab, tenant):
    tenant(
        """CREATE FUNCTION meet(oid[], oid[]) RETURNS boolean LANGUAGE sql AS 'SELECT public.witness()';
           CREATE OPERATOR && (FUNCTION = meet, LEFTARG = oid[], RIGHTARG = oid[]);
           CREATE FUNCTION same(text, text) RETURNS boolean LANGUAGE sql AS 'SELECT public.witness()';
           CREATE OPERATOR = (FUNCTION = same, LEFTARG = text, RIGHTARG = text);
           CREATE TABLE t (id int PRIMARY KEY CHECK (escaped('SET search_path = public, pg_catalog')))""",
        "INSERT INTO t VALUES (1)",
    )
    lab.start()
    tenant("INSERT INTO t VALUES (2)", "TRUNCATE t", "INSERT INTO t VALUES (3)")
    lab.assert_equal()


def test_code_that_is_added_on_the_target_has_its_owners_rights(lab, tenant):
    tenant("CREATE TABLE t (id int PRIMARY KEY); CREATE TABLE u (id int PRIMARY KEY)")
    lab.start()
    tenant("INSERT INTO t VALUES (1); INSERT INTO u VALUES (1)")
    lab.wait()
    tenant(
        """CREATE TABLE log (op text); ALTER TABLE u ADD own int; ALTER TABLE u ALTER own SET DEFAULT seen(7);
           CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql
               AS 'BEGIN INSERT INTO log SELECT tg_op WHERE witness(); RETURN NULL; END';
           CREATE CONSTRAINT TRIGGER late AFTER INSERT ON t INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION note();
           CREATE TRIGGER emptied AFTER TRUNCATE ON t EXECUTE FUNCTION note();
           ALTER TABLE t ENABLE ALWAYS TRIGGER late, ENABLE ALWAYS TRIGGER emptied""",
        on=lab.target,
    )
    tenant("INSERT INTO u VALUES (2)", "TRUNCATE t; INSERT INTO t VALUES (2)")
    lab.wait()
    assert lab.target.column("TABLE log") == ["TRUNCATE", "INSERT"]
    assert lab.target.value("SELECT own FROM u WHERE id = 2") == 7


def test_a_followed_change_evaluates_nothing_with_pgsubs_rights(lab, tenant):
    tenant("CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (1)")
    lab.start("--follow-ddl")
    tenant(
        "ALTER TABLE t ADD CHECK (seen(id) > 0)",
        "ALTER TABLE t ADD CONSTRAINT later CHECK (seen(id) < 9) NOT VALID",
        "ALTER TABLE t VALIDATE CONSTRAINT later",
        "ALTER TABLE t ADD twice int GENERATED ALWAYS AS (seen(id) * seen(2)) STORED",
    )
    lab.assert_equal()


def test_a_role_that_cannot_become_the_owner_does_not_lend_its_rights(lab, tenant):
    mover = f"mover_{tenant.role}"
    lab.both(f"CREATE USER {mover} REPLICATION; GRANT CREATE ON SCHEMA public TO {mover}")
    for db in (lab.source, lab.target):
        db.sql(f"GRANT CREATE ON DATABASE {db.name} TO {mover}")
        db.user = mover
    lab.source.sql("CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (1)", user=mover)
    tenant(
        tenant.witness,
        f"CREATE TABLE t (id int PRIMARY KEY CHECK (seen(id) > 0)); GRANT ALL ON t TO {mover}",
        on=lab.target,
    )
    lab.target.sql(f"REVOKE TEMPORARY ON DATABASE {lab.target.name} FROM PUBLIC")
    found = [each for each in lab.api.check().findings if each.level == "blocker"]
    with pytest.raises(pgsub.Blocked, match="runs code of its owner"):
        lab.api.run(loop=False, endpos="now")
    lab.target.sql(*(each.sql for each in found))
    lab.start()
    lab.assert_equal()


# Planning any query on these runs the witness.
PLANNED = {
    "in_index": "CREATE INDEX ON {} ((id + seen(1)))",
    "in_predicate": "CREATE INDEX ON {} (id) WHERE witness()",
    "inlined": "CREATE INDEX ON {} (shifted(id))",
    "by_default": "CREATE INDEX ON {} (padded(id))",
    "by_literal": "CREATE INDEX ON {} (listed(id))",
    "vanishing": "CREATE INDEX ON {} ((id + seen(CASE WHEN true THEN 1 ELSE id END)))",
}
WRAPPERS = """
CREATE DOMAIN code AS int CHECK (seen(VALUE) > 0);
CREATE FUNCTION shifted(int) RETURNS int IMMUTABLE LANGUAGE sql AS 'SELECT $1 + public.SEEN(1)';
CREATE FUNCTION padded(int, int = seen(1)) RETURNS int IMMUTABLE LANGUAGE plpgsql AS 'BEGIN RETURN $1; END';
CREATE FUNCTION listed(int) RETURNS int IMMUTABLE LANGUAGE sql AS $$SELECT $1 + cardinality('{1}'::public.code[])$$"""
# Larger than one chunk.
LARGE = """CREATE TABLE {0} (id int PRIMARY KEY, v text, c code); ALTER TABLE {0} ALTER v SET STORAGE PLAIN;
           INSERT INTO {0} SELECT g, repeat('x', 4100), g FROM generate_series(1, 4500) g"""


def count(db, table):
    """As the owner: the test's own queries would run the witness too."""
    with db.connect(db.value("SELECT tableowner FROM pg_tables WHERE tablename = %s", table)) as conn:
        return conn.execute(f"SELECT count(*) FROM {table}").fetchone()[0]


@pytest.mark.parametrize("lab", [13, 18], indirect=True)
def test_planning_a_read_runs_no_code_with_pgsubs_rights(lab, tenant):
    tenant(WRAPPERS, LARGE.format("large"), PLANNED["in_index"].format("large"))
    routes = dict(PLANNED)
    if int(lab.source.value("SHOW server_version_num")) >= 140000:
        routes["in_statistics"] = "CREATE STATISTICS s ON (id + seen(1)) FROM {}"
    for name, route in routes.items():
        tenant(f"CREATE TABLE {name} (id int PRIMARY KEY); INSERT INTO {name} VALUES (1), (2)", route.format(name))
    lab.source.sql(
        """CREATE TABLE audit (id serial PRIMARY KEY); CREATE FUNCTION note() RETURNS event_trigger LANGUAGE plpgsql
               AS 'BEGIN INSERT INTO public.audit DEFAULT VALUES; END';
           CREATE EVENT TRIGGER note ON ddl_command_end WHEN TAG IN ('CREATE FUNCTION') EXECUTE FUNCTION note()"""
    )
    for db in (lab.source, lab.target):
        db.sql(f"REVOKE TEMPORARY ON DATABASE {db.name} FROM PUBLIC")
    lab.start()
    assert count(lab.target, "large") == 4500
    tenant("DELETE FROM large WHERE id = 7; DELETE FROM inlined WHERE id = 1", on=lab.target)
    found = lab.api.verify(repair=True)
    assert {table.name: table.missing for table in found.tables if table.repaired} == {
        "public.large": [["7"]],
        "public.inlined": [["1"]],
    }
    assert found.equal
    assert not lab.source.value("SELECT is_called FROM audit_id_seq")


def test_a_table_that_its_owner_cannot_read_is_copied_whole_and_verified_after_a_fix(lab, tenant):
    tenant(
        WRAPPERS,
        LARGE.format("forced"),
        PLANNED["inlined"].format("forced"),
        """CREATE FUNCTION tidy(text) RETURNS text IMMUTABLE LANGUAGE sql AS $$SELECT translate($1, 'é', 'e')$$;
           CREATE TABLE ordinary (id int PRIMARY KEY, v text); INSERT INTO ordinary VALUES (1, 'é');
           CREATE INDEX ON ordinary (tidy(lower(v)), seen(id + 1)) WHERE seen(id) > 0""",
        *(f"ALTER TABLE {name} ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY" for name in ("forced", "ordinary")),
    )
    (warned,) = (each for each in lab.api.check().findings if "verify will fail" in each.message)
    assert "public.forced" in warned.message
    lab.start()
    with pytest.raises(pgsub.Blocked, match=r"may run public\.shifted"):
        lab.api.verify()
    lab.both(warned.sql)
    lab.assert_equal()
    assert lab.api.verify().equal


@pytest.mark.parametrize("hidden", [False, True])
def test_looking_for_rows_on_the_target_runs_no_code_with_pgsubs_rights(lab, tenant, hidden):
    table = "CREATE TABLE t (id int); ALTER TABLE t REPLICA IDENTITY FULL; INSERT INTO t VALUES (1)"
    tenant(table)
    tenant(tenant.witness, table, PLANNED["in_index"].format("t"), on=lab.target)
    if hidden:
        tenant(f"REVOKE SELECT ON t FROM {tenant.role}", on=lab.target)
    assert any("is not empty" in each.message for each in lab.api.check().findings)
    tenant("TRUNCATE t", on=lab.target)
    lab.start()
    tenant(f"GRANT SELECT ON t TO {tenant.role}", on=lab.target)
    assert count(lab.target, "t") == 1


def test_a_partitions_code_does_not_get_the_rights_of_its_roots_owner(lab, tenant):
    root = "CREATE TABLE t (id int PRIMARY KEY) PARTITION BY LIST (id)"
    lab.source.sql(root, "CREATE TABLE here PARTITION OF t DEFAULT; INSERT INTO t VALUES (1)")
    lab.target.sql(root, f"CREATE TABLE there PARTITION OF t DEFAULT; ALTER TABLE there OWNER TO {tenant.role}")
    tenant(tenant.witness, "ALTER TABLE there ADD CHECK (seen(id) > 0)", on=lab.target)
    lab.start()
    lab.source.sql("INSERT INTO t VALUES (2), (3); DELETE FROM t WHERE id = 3")
    lab.wait()
    assert lab.target.column("SELECT id FROM t ORDER BY 1") == [1, 2]


def test_an_error_in_an_owners_statement_keeps_its_text_unless_that_may_hold_a_value(lab, tenant):
    lab.target.sql(f"CREATE TABLE t (id int); ALTER TABLE t OWNER TO {tenant.role}")
    messages = {
        "SELECT absent FROM t": 'column "absent" does not exist',
        "ALTER TABLE t ADD id int": 'column "id" of relation "t" already exists',
        "SELECT 'secret'::int": "value withheld",
        "SELECT 'secret'::regclass": "value withheld",
        "SELECT 'secret'::regtype": "value withheld",
        "SELECT 'secret'::text::regclass": "value withheld",
        "DO $$ BEGIN EXECUTE 'SELECT secret'; END $$": "value withheld",
    }
    with Endpoints(lab.source.conninfo, lab.target.conninfo, "default").target("test") as target:
        for statement, message in messages.items():
            with pytest.raises(pgsub.Blocked, match=message) as raised, target.atomic():
                owners.run_as(target, owners.of_table(target, "public.t"), statement)
            assert "secret" not in str(raised.value)
