"""The target is what a dump and restore of the source would give. pg_dump is the judge."""

import pytest
from lab import codes, until
from schema.test_schema import as_plain_role

import pgsub

pytestmark = pytest.mark.long

SHOP = """
CREATE SCHEMA sales; GRANT USAGE ON SCHEMA sales TO {app};
CREATE EXTENSION pgcrypto; REVOKE EXECUTE ON FUNCTION gen_salt(text) FROM PUBLIC;
CREATE EXTENSION postgres_fdw; CREATE SERVER archive FOREIGN DATA WRAPPER postgres_fdw OPTIONS (dbname 'old');
CREATE USER MAPPING FOR {app} SERVER archive OPTIONS (password 'sesame');
CREATE TYPE stage AS ENUM ('open', 'paid'); CREATE DOMAIN code AS varchar(9) CHECK (VALUE IN ('a', 'b'));
CREATE FUNCTION tax() RETURNS int LANGUAGE sql AS 'SELECT 19';
CREATE FUNCTION first_id() RETURNS int LANGUAGE sql AS 'SELECT 1';
CREATE FUNCTION keep() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NEW; END';
CREATE TABLE item (id serial PRIMARY KEY, seller name, price int CONSTRAINT cheap CHECK (price < 100), stage stage,
                   kind varchar(9) CHECK (kind IN ('x', 'y')), code code, rank int DEFAULT first_id(), sku text UNIQUE);
CREATE INDEX by_price ON item (price); CREATE INDEX by_kind ON item (id) WHERE kind IN ('x', 'y');
CREATE TABLE sales.event (id int PRIMARY KEY, item int REFERENCES item) PARTITION BY LIST (id);
CREATE TABLE sales.old PARTITION OF sales.event FOR VALUES IN (1); CREATE TABLE sales.rest PARTITION OF sales.event DEFAULT;
CREATE INDEX by_item ON sales.event (item); CREATE UNLOGGED TABLE cache (k int);
CREATE VIEW listed AS SELECT id, tax() FROM item WHERE kind IN ('x', 'y'); CREATE VIEW above AS TABLE listed;
CREATE VIEW grouped AS SELECT id, price FROM item GROUP BY id; CREATE VIEW gone AS TABLE sales.old;
CREATE TRIGGER keep BEFORE INSERT ON item FOR EACH ROW EXECUTE FUNCTION keep();
CREATE POLICY anyone ON item USING (true); CREATE PUBLICATION warehouse FOR TABLE item WITH (publish = 'insert');
GRANT SELECT, UPDATE ON item TO {app}; GRANT SELECT (id) ON sales.event TO {app}; GRANT ALL ON above TO {app};
ALTER DEFAULT PRIVILEGES IN SCHEMA sales GRANT SELECT ON TABLES TO {app}; COMMENT ON TABLE item IS 'for sale';
INSERT INTO item (price, sku) VALUES (1, 'one'); INSERT INTO sales.event VALUES (1, 1), (2, 1)"""
DEPLOYMENT = """
CREATE OR REPLACE FUNCTION tax() RETURNS int LANGUAGE sql AS 'SELECT 21'; ALTER FUNCTION keep RENAME TO pass;
ALTER TABLE item ALTER rank SET DEFAULT 2; DROP FUNCTION first_id;
ALTER TYPE stage ADD VALUE 'draft' BEFORE 'open'; ALTER DOMAIN code SET DEFAULT 'a'; ALTER SEQUENCE item_id_seq CACHE 5;
ALTER TABLE item DROP CONSTRAINT cheap, DROP CONSTRAINT item_sku_key, ADD CHECK (price > 0), ALTER price SET NOT NULL,
    SET (fillfactor = 70), ALTER seller SET STATISTICS 7, ADD note text DEFAULT 'none', ENABLE ROW LEVEL SECURITY,
    DISABLE TRIGGER keep, OWNER TO {app};
ALTER INDEX by_price RENAME TO by_cost; DROP INDEX sales.by_item; CREATE INDEX by_both ON sales.event (item, id);
DROP VIEW gone; DROP TABLE sales.old; CREATE TABLE sales.late (id int PRIMARY KEY REFERENCES item);
DROP VIEW above, listed; CREATE VIEW listed AS SELECT price FROM item; CREATE VIEW above AS TABLE listed;
ALTER TABLE cache ADD v text; CREATE MATERIALIZED VIEW total AS SELECT count(*) FROM item;
ALTER POLICY anyone ON item USING (seller = current_user); CREATE POLICY few ON item AS RESTRICTIVE USING (id < 9);
REVOKE SELECT (id) ON sales.event FROM {app}; REVOKE ALL ON FUNCTION tax FROM PUBLIC;
ALTER DEFAULT PRIVILEGES IN SCHEMA sales REVOKE SELECT ON TABLES FROM {app};
COMMENT ON TABLE item IS NULL; COMMENT ON COLUMN item.price IS 'in cents';
ALTER USER MAPPING FOR {app} SERVER archive OPTIONS (SET password 'open sesame')"""


def role(lab, name="app", options=""):
    lab.both(f"CREATE ROLE {name}_{lab.source.name} {options}")
    return f"{name}_{lab.source.name}"


def blockers(found):
    return "\n".join(str(each) for each in found if each.level == "blocker")


@pytest.mark.parametrize("source", [14, 18])
@pytest.mark.long
def test_run_restores_everything_and_cutover_carries_a_deployment(make_lab, source):
    lab = make_lab(source, 18)
    app = role(lab)
    lab.source.sql(SHOP.format(app=app))
    lab.target.sql(f"ALTER DEFAULT PRIVILEGES GRANT ALL ON TABLES TO {app}")
    assert lab.api.check().ok
    lab.start()
    lab.target.sql(f"ALTER DEFAULT PRIVILEGES REVOKE ALL ON TABLES FROM {app}")
    lab.assert_same_database()
    assert blockers(lab.api.verify().schema) == ""
    lab.source.psql(DEPLOYMENT.format(app=app))
    lab.source.sql(
        "INSERT INTO item (price, stage, sku) VALUES (500, 'draft', 'one'); INSERT INTO sales.late VALUES (1)"
    )
    said = lab.cli("cutover", "--yes")
    lab.assert_same_database()
    assert "sesame" not in said.stdout + said.stderr + lab.log + lab.target.server.log.read_text()
    assert lab.target.rows("SELECT FROM pg_database WHERE datname ~ 'scratch'") == []


def test_verifys_script_fixes_the_schema_and_leaves_the_targets_own_objects(lab):
    app = role(lab)
    lab.source.sql(SHOP.format(app=app))
    lab.start()
    lab.target.sql(
        f"""DROP FUNCTION tax CASCADE; DROP POLICY anyone ON item; ALTER TABLE item ALTER price SET DEFAULT 1 + (2 * 3);
            DROP INDEX sales.by_item; GRANT DELETE ON item TO {app}; ALTER TYPE stage OWNER TO {app};
            ALTER TABLE item ADD own int CHECK (own > 0); CREATE INDEX mine ON item (own)"""
    )
    lab.target.psql(lab.cli("verify", "--sql", code=3).stdout)
    assert [each.level for each in lab.api.cutover().warnings] == ["warning"] * 2
    lab.target.sql("DROP INDEX mine; ALTER TABLE item DROP CONSTRAINT item_own_check; ALTER TABLE item DROP own")
    lab.assert_same_database()


def test_a_role_without_a_scratch_database_raises_no_false_alarm_and_misses_nothing(make_lab):
    lab = make_lab(13, 18)
    as_plain_role(lab, mover := f"mover_{lab.source.name}")
    lab.source.sql(
        """CREATE TABLE t (id int PRIMARY KEY, kind varchar(9)); CREATE INDEX some_kinds ON t (id) WHERE kind IN ('x', 'y');
           CREATE VIEW v AS SELECT id FROM t WHERE kind IN ('x', 'y'); CREATE TABLE json_table (json text PRIMARY KEY)""",
        user=mover,
    )
    lab.cli("check")
    lab.start()
    lab.target.sql("CREATE OR REPLACE VIEW v AS SELECT id FROM t WHERE kind IN ('x')")
    assert [each.message for each in lab.api.verify().schema] == ["view public.v differs on the target"]
    assert codes(lab.api.cutover().warnings) == ["open_sessions"]
    lab.assert_same_database()


def test_what_cannot_be_carried_stops_the_cutover_until_it_is_accepted(make_lab):
    lab = make_lab(14, 18)
    app = role(lab, options="LOGIN")
    lab.source.sql(
        f"""CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (1); GRANT SELECT ON t TO {app};
            ALTER TABLE t ENABLE ROW LEVEL SECURITY; CREATE POLICY anyone ON t USING (true); CREATE VIEW v AS SELECT 1 AS n"""
    )
    lab.start()
    lab.target.sql("CREATE VIEW mine AS TABLE v")
    lab.source.sql(
        """CREATE EXTENSION adminpack; CREATE POLICY hidden ON t AS RESTRICTIVE USING (pg_file_sync('base') IS NULL);
           DROP VIEW v; COMMENT ON TABLE t IS 'kept'"""
    )
    said = lab.cli("cutover", "--yes", code=3).stderr
    assert "extension adminpack" in said and "view public.mine on the target needs it" in said
    assert lab.target.value("SELECT obj_description('t'::regclass)") is None
    lab.source.sql("INSERT INTO t VALUES (2)")
    assert "adminpack" in lab.cli("cutover", "--yes", "--accept-differences").stdout
    assert lab.target.rows("SELECT n, obj_description('t'::regclass) FROM mine") == [(1, "kept")]
    assert lab.target.psql("SELECT count(*) FROM t", app) == "0"


def test_check_names_every_obstacle_and_skip_object_leaves_each_out(make_lab):
    lab = make_lab(13, 18)
    lab.source.sql(
        """CREATE TABLE t (id int PRIMARY KEY); CREATE VIEW fine AS TABLE t; CREATE VIEW report_a AS TABLE t;
           CREATE EXTENSION adminpack; CREATE VIEW upkeep AS SELECT pg_file_sync('base') IS NULL AS synced;
           CREATE AGGREGATE gather (anyarray) (SFUNC = array_cat, STYPE = anyarray);
           CREATE TYPE unwanted AS ENUM (); CREATE TABLE needs_it (id unwanted)"""
    )
    found = lab.api.check(exclude_tables=["needs_it"]).findings
    assert [each.message.split(":")[0] for each in found if each.level == "blocker"][:2] == [
        "cannot restore extension adminpack",
        "cannot restore aggregate public.gather(anyarray)",
    ]
    assert lab.target.value("SELECT count(*) FROM pg_class WHERE relnamespace = 'public'::regnamespace") == 0
    flags = [f"--skip-object={pattern}" for pattern in ("adminpack", "public.gath*", "unwanted", "typo")]
    lab.start(*flags, "--exclude-table", "report_*")
    assert all(part in lab.log for part in ("view public.upkeep", "table public.needs_it", "typo matches nothing"))
    assert lab.api.verify().equal and lab.api.cutover().outcome == "done"
    relations = "SELECT relname FROM pg_class WHERE relnamespace = 'public'::regnamespace ORDER BY 1"
    assert lab.target.column(relations) == ["fine", "t", "t_pkey"]


def test_check_rehearses_more_tables_than_the_target_can_lock(make_lab, own_server):
    lab = make_lab(18, own_server(max_locks_per_transaction=10, max_connections=20, max_prepared_transactions=0))
    lab.source.sql(
        "; ".join(f"CREATE TABLE t{n} (id serial PRIMARY KEY, v text)" for n in range(300)),
        'CREATE TABLE last (id text COLLATE "de-x-icu" PRIMARY KEY)',
    )
    lab.target.sql('DROP COLLATION pg_catalog."de-x-icu"')
    assert [each.message.split(":")[0] for each in lab.api.check().findings if each.level == "blocker"] == [
        "cannot restore table public.last"
    ]


def test_no_role_sees_a_hidden_row_at_any_moment(lab):
    ann = role(lab, "ann", "LOGIN")
    lab.source.sql(
        f"""CREATE TABLE letter (id int PRIMARY KEY); CREATE TABLE sealed (id int PRIMARY KEY); INSERT INTO sealed VALUES (2);
            INSERT INTO letter VALUES (1), (2); ALTER TABLE letter ENABLE ROW LEVEL SECURITY;
            CREATE POLICY anyone ON letter USING (true);
            CREATE POLICY unsealed ON letter AS RESTRICTIVE USING (id NOT IN (TABLE sealed));
            CREATE VIEW inbox AS TABLE letter EXCEPT TABLE sealed; GRANT SELECT ON letter, sealed, inbox TO {ann}"""
    )

    def seen():
        return lab.target.psql("TABLE letter; TABLE inbox", ann, strict=False).split()

    with lab.source.holding("LOCK sealed IN SHARE UPDATE EXCLUSIVE MODE"):  # which keeps it from being published
        lab.run()
        lab.reaches("letter", "r")
        assert seen() == []
    lab.wait()
    assert seen() == ["1", "1"]


def test_leaving_out_what_a_restrictive_policy_reads_opens_no_rows(lab):
    ann = role(lab, "ann", "LOGIN")
    lab.source.sql(
        f"""CREATE TABLE letter (id int PRIMARY KEY); CREATE TABLE sealed (id int PRIMARY KEY); INSERT INTO letter VALUES (2);
            ALTER TABLE letter ENABLE ROW LEVEL SECURITY; CREATE POLICY anyone ON letter USING (true);
            CREATE POLICY unsealed ON letter AS RESTRICTIVE USING (id NOT IN (TABLE sealed)); GRANT SELECT ON letter TO {ann}"""
    )
    lab.start("--exclude-table", "sealed")
    lab.api.cutover()
    assert lab.target.psql("SELECT count(*) FROM letter", ann) == "0"


def test_what_acts_for_its_owner_is_not_left_with_pgsubs_role(lab):
    ann = role(lab, "ann")
    as_plain_role(lab, mover := f"mover_{lab.source.name}")
    lab.source.sql("CREATE TABLE t (id int PRIMARY KEY); CREATE VIEW inbox AS TABLE t", user=mover)
    lab.source.sql(f"ALTER VIEW inbox OWNER TO {ann}")
    (found,) = (each for each in lab.api.check().findings if each.level == "blocker")
    assert "view public.inbox" in found.message
    lab.target.sql(found.sql)
    lab.start()
    lab.assert_same_database()


def test_missing_roles_come_with_their_attributes_and_the_database_with_its_properties(lab):
    name = lab.source.name
    lab.source.sql(
        f"""CREATE ROLE readers_{name}; CREATE ROLE app_{name} LOGIN CONNECTION LIMIT 7 IN ROLE readers_{name};
            CREATE TABLE t (id int PRIMARY KEY, path text DEFAULT 'C:\\temp'); COMMENT ON DATABASE {name} IS 'the shop';
            REVOKE ALL ON DATABASE {name} FROM PUBLIC; GRANT CONNECT ON DATABASE {name} TO app_{name};
            ALTER DATABASE {name} CONNECTION LIMIT 40; ALTER DATABASE {name} SET standard_conforming_strings = off;
            ALTER DATABASE {name} SET work_mem = '7MB'; ALTER ROLE app_{name} IN DATABASE {name} SET app.key = hunter2"""
    )
    lab.target.psql(lab.cli("check", "--sql", code=3).stdout)
    lab.start()
    lab.source.sql(f"ALTER DATABASE {name} RESET work_mem")
    lab.api.cutover()
    for query in (
        f"SELECT rolcanlogin, rolconnlimit, pg_has_role(oid, 'readers_{name}', 'USAGE') FROM pg_roles WHERE rolname = 'app_{name}'",
        """SELECT datconnlimit, shobj_description(d.oid, 'pg_database'), datacl::text,
                  array_remove(setconfig, 'default_transaction_read_only=on')
           FROM pg_database d JOIN pg_db_role_setting ON setdatabase = d.oid WHERE datname = current_database() ORDER BY 4""",
    ):
        assert lab.target.rows(query) == lab.source.rows(query) != []
    assert lab.target.value("INSERT INTO t VALUES (1) RETURNING path") == "C:\\temp"


def test_a_schema_that_the_user_has_restored_is_kept_up_and_so_is_the_way_back(make_lab):
    lab = make_lab(14, 18)
    lab.both(
        """CREATE TABLE t (id int PRIMARY KEY, kind varchar(9)); CREATE VIEW v AS SELECT id FROM t WHERE kind IN ('x', 'y');
           CREATE FUNCTION tax() RETURNS int LANGUAGE sql AS 'SELECT 19'; CREATE INDEX old ON t (kind)"""
    )
    lab.source.sql("CREATE FUNCTION adapted() RETURNS int LANGUAGE sql AS 'SELECT 1'")
    lab.target.sql("CREATE FUNCTION adapted() RETURNS int LANGUAGE sql AS 'SELECT 2'")
    lab.start()
    lab.source.sql("CREATE OR REPLACE FUNCTION tax() RETURNS int LANGUAGE sql AS 'SELECT 21'; DROP INDEX old")
    with pytest.raises(pgsub.Blocked, match=r"adapted\(\) differs on the target, where pgsub has not created it"):
        lab.api.cutover()
    lab.api.cutover(reverse=True, accept_differences=True)
    assert lab.target.rows("SELECT tax(), adapted(), to_regclass('old')") == [(21, 2, None)]
    lab.target.sql("DROP FUNCTION tax; ALTER TABLE t ENABLE ROW LEVEL SECURITY")
    lab.api.rollback()
    assert lab.source.rows("SELECT to_regproc('tax'), adapted(), relrowsecurity FROM pg_class WHERE relname = 't'") == [
        (None, 1, True)
    ]


def test_functions_may_need_the_search_path_and_a_check_may_read_other_rows(make_lab):
    lab = make_lab(14, 14)
    lab.source.sql(
        """CREATE FUNCTION trimmed(text) RETURNS text LANGUAGE sql IMMUTABLE AS 'SELECT btrim($1)';
           CREATE FUNCTION slug(text) RETURNS text LANGUAGE sql IMMUTABLE AS 'SELECT lower(trimmed($1))';
           CREATE TABLE place (id int PRIMARY KEY, name text, slug text GENERATED ALWAYS AS (slug(name)) STORED);
           CREATE INDEX by_slug ON place (slug(name)); INSERT INTO place VALUES (1, ' Quay ');
           CREATE FUNCTION known(int) RETURNS bool LANGUAGE sql AS 'SELECT $1 IN (SELECT id FROM place)';
           CREATE TABLE visit (place int PRIMARY KEY CHECK (known(place))); INSERT INTO visit VALUES (1)"""
    )
    with lab.source.holding("LOCK place IN SHARE UPDATE EXCLUSIVE MODE"):
        lab.run()
        until(lambda: lab.states().get("public.visit") == "r")
    lab.wait()
    lab.source.sql("INSERT INTO place VALUES (2, ' Mill '); INSERT INTO visit VALUES (2)")
    assert lab.api.verify().equal and lab.api.cutover().warnings == []
    assert lab.target.rows("SELECT slug FROM place JOIN visit ON place = id ORDER BY id") == [("quay",), ("mill",)]
    assert lab.target.definitions() == lab.source.definitions()


def test_statistics_that_fail_on_a_row_do_not_stop_the_move(lab):
    lab.source.sql(
        """CREATE TABLE t (id int PRIMARY KEY, v text); CREATE STATISTICS as_number ON (v::int) FROM t;
           INSERT INTO t VALUES (1, 'no number')"""
    )
    lab.start()
    assert "no statistics of public.t" in lab.log and "no number" not in lab.log
    lab.api.cutover()
    lab.assert_same_database()


def test_cutover_carries_a_new_type_under_a_view_and_a_policy(lab):
    app = role(lab)
    readers = f"""CREATE VIEW v AS TABLE t; GRANT SELECT ON v TO {app}; CREATE MATERIALIZED VIEW m AS TABLE v;
                  CREATE POLICY named ON t AS RESTRICTIVE USING (name <> '')"""
    lab.source.sql(
        f"""CREATE TABLE t (id int PRIMARY KEY, name varchar(3)); INSERT INTO t VALUES (1, 'one');
            ALTER TABLE t ENABLE ROW LEVEL SECURITY; CREATE POLICY anyone ON t USING (true); {readers}"""
    )
    lab.start()
    lab.source.sql(
        "DROP VIEW v CASCADE; DROP POLICY named ON t; ALTER TABLE t ALTER name TYPE text",
        f"INSERT INTO t VALUES (3, 'three'); {readers}",
    )
    lab.api.cutover()
    lab.assert_same_database()
    assert lab.target.value("SELECT count(*) FROM m") == 2
