"""The schema on the target, and real databases."""

import pytest
from lab import DATASETS, until

needs_datasets = pytest.mark.skipif(not DATASETS.exists(), reason="the sample databases are not here")

PAGILA_WRITES = (
    """WITH rented AS (INSERT INTO rental (rental_date, inventory_id, customer_id, staff_id)
                       VALUES (clock_timestamp(), 1 + floor(random() * 4000), 1 + floor(random() * 500), 1) RETURNING *)
       INSERT INTO payment (customer_id, staff_id, rental_id, amount, payment_date)
       SELECT customer_id, 1, rental_id, 2.99, timestamptz '2022-01-02' + random() * interval '180 days' FROM rented""",
    "UPDATE film SET title = md5(random()::text) WHERE film_id = (SELECT 1 + floor(random() * 1000)::int)",
    "DELETE FROM payment WHERE payment_id = (SELECT 16050 + floor(random() * 9000)::int)",
)


def load_pagila(db, user="postgres"):
    for part in ("schema", "data"):
        script = (DATASETS / "pagila" / f"pagila-{part}.sql").read_text()
        db.psql(script.replace("OWNER TO postgres", f"OWNER TO {user}"), user)


@needs_datasets
def test_pagila_goes_from_14_to_18_under_live_writes(make_lab):
    lab = make_lab(14, 18)
    load_pagila(lab.source)
    with lab.source.writing(*PAGILA_WRITES):
        lab.run()
        lab.cli("wait", "--timeout", "60")
    lab.assert_equal()
    assert lab.json("status")["healthy"]
    for query in (
        "SELECT indexdef FROM pg_indexes WHERE schemaname = 'public'",
        """SELECT conrelid::regclass || pg_get_constraintdef(oid) FROM pg_constraint
           WHERE connamespace = 'public'::regnamespace AND contype <> 'n'""",
        "SELECT pg_get_triggerdef(oid) FROM pg_trigger WHERE NOT tgisinternal",
        "SELECT viewname FROM pg_views WHERE schemaname = 'public'",
        "SELECT indexrelid::regclass::text FROM pg_index WHERE NOT indisvalid",
    ):
        assert sorted(lab.target.column(query)) == sorted(lab.source.column(query))
    lab.cli("drop", code=2)
    lab.cli("drop", "--yes")
    assert lab.runners[0].wait(60) == 0
    assert lab.slots() == []
    assert lab.source.value("SELECT count(*) FROM pg_publication") == 0
    assert lab.target.value("SELECT to_regnamespace('pgsub')") is None


def as_plain_role(lab, role):
    for db in (lab.source, lab.target):
        db.sql(f"CREATE ROLE {role} LOGIN REPLICATION", f"ALTER DATABASE {db.name} OWNER TO {role}")
        db.user = role


@needs_datasets
@pytest.mark.parametrize("major", [14, 18])
def test_northwind_needs_no_superuser(make_lab, major):
    lab, role = make_lab(major, 18), f"northwind{major}"
    as_plain_role(lab, role)
    lab.source.psql((DATASETS / "northwind" / "northwind.sql").read_text(), role)
    lab.start()
    lab.source.sql("DELETE FROM order_details WHERE order_id = 10248; DELETE FROM orders WHERE order_id = 10248")
    lab.source.sql("UPDATE products SET unit_price = unit_price + 1")
    lab.assert_equal()
    assert lab.api.status().healthy
    assert "held back" in lab.log
    assert len([each for each in lab.api.drop().never_created if "FOREIGN KEY" in each]) == 13


def test_a_plain_role_is_refused_what_it_cannot_do_safely(lab):
    as_plain_role(lab, "plain")
    for db in (lab.source, lab.target):
        db.sql("CREATE TABLE a (id int PRIMARY KEY); CREATE TABLE b (id int PRIMARY KEY REFERENCES a)", user="plain")
    lab.source.sql("ALTER TABLE a ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY", "INSERT INTO a VALUES (1)")
    said = lab.cli("run", code=3).stderr
    assert "row security on the source would hide rows of public.a" in said
    assert "GRANT SET ON PARAMETER session_replication_role TO plain;" in said
    lab.source.sql("ALTER TABLE a NO FORCE ROW LEVEL SECURITY")
    lab.target.sql("GRANT SET ON PARAMETER session_replication_role TO plain")
    lab.start()
    lab.target.sql("ALTER TABLE a ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY")
    lab.source.sql("DELETE FROM a")
    assert "row-level security" in lab.blocked().message


def test_a_superuser_writes_as_the_tables_owner(lab):
    lab.both("CREATE TABLE t (id int PRIMARY KEY)")
    lab.target.sql("CREATE ROLE tenant", "ALTER TABLE t ADD who text DEFAULT current_user, OWNER TO tenant")
    lab.source.sql("INSERT INTO t VALUES (0)")
    lab.start()
    lab.source.sql(
        "INSERT INTO t VALUES (1)", "INSERT INTO t SELECT generate_series(2, 5000)", "UPDATE t SET id = -1 WHERE id = 1"
    )
    lab.wait()
    assert lab.target.column("SELECT DISTINCT who FROM t") == ["tenant"]


RICH = """
CREATE SCHEMA "Other";
CREATE EXTENSION btree_gist;
CREATE TYPE "Other".mood AS ENUM ('ok');
CREATE FUNCTION touch() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN NEW.n := NEW.n + 1; RETURN NEW; END';
CREATE TABLE parts (id serial PRIMARY KEY, n int UNIQUE DEFERRABLE, m "Other".mood, span int4range,
                    EXCLUDE USING gist (id WITH =, span WITH &&)) WITH (fillfactor = 90);
CREATE TRIGGER touch BEFORE UPDATE ON parts FOR EACH ROW EXECUTE FUNCTION touch();
CREATE TABLE "Other".events (id int PRIMARY KEY, part int REFERENCES parts) PARTITION BY HASH (id);
CREATE TABLE "Other".events_0 PARTITION OF "Other".events FOR VALUES WITH (MODULUS 2, REMAINDER 0);
CREATE TABLE "Other".events_1 PARTITION OF "Other".events FOR VALUES WITH (MODULUS 2, REMAINDER 1);
CREATE INDEX ON "Other".events (part);
CREATE TABLE notes (id int NOT NULL, event int REFERENCES "Other".events);
CREATE UNIQUE INDEX notes_id ON notes (id);
ALTER TABLE notes REPLICA IDENTITY USING INDEX notes_id, ENABLE ROW LEVEL SECURITY, CLUSTER ON notes_id;
ALTER TABLE notes ADD CHECK (id > 0) NOT VALID;
CREATE POLICY mine ON notes USING (id > 0);
CREATE UNLOGGED TABLE scratch (id int PRIMARY KEY);
CREATE VIEW grouped AS SELECT id, n FROM parts GROUP BY id;
CREATE MATERIALIZED VIEW totals AS SELECT count(*) FROM "Other".events;
CREATE STATISTICS spread ON id, n FROM parts;
COMMENT ON TABLE parts IS 'it''s; here'; COMMENT ON INDEX notes_id IS 'i'; COMMENT ON CONSTRAINT parts_pkey ON parts IS 'c';
GRANT SELECT ON parts TO pg_monitor; GRANT UPDATE (n) ON parts TO pg_monitor;
ALTER DEFAULT PRIVILEGES GRANT SELECT ON TABLES TO pg_monitor;
INSERT INTO parts (n) VALUES (1); INSERT INTO "Other".events VALUES (1, 1), (2, 1), (3, 1); INSERT INTO notes VALUES (1, 1);
"""


def test_an_empty_target_gets_the_whole_schema(lab):
    lab.source.sql(RICH)
    lab.start()
    lab.source.sql("UPDATE parts SET n = 5")
    lab.assert_equal()
    assert lab.target.schema(lab.target.server.bin) == lab.source.schema(lab.target.server.bin)
    assert "public.scratch is unlogged, so its rows are not streamed, and come with cutover" in lab.log


UNVALIDATED = """
CREATE TABLE plain (id int PRIMARY KEY, n int);
CREATE TABLE parted (id int PRIMARY KEY, n int) PARTITION BY LIST (id);
CREATE TABLE parted_1 PARTITION OF parted FOR VALUES IN (1); CREATE TABLE parted_2 PARTITION OF parted DEFAULT;
CREATE DOMAIN tiny AS int; CREATE TABLE typed (id int PRIMARY KEY, n tiny[]);
INSERT INTO plain VALUES (1, NULL), (2, -1); INSERT INTO parted VALUES (1, -1), (2, -1); INSERT INTO typed VALUES (1, '{9}');
ALTER TABLE plain ADD CONSTRAINT positive CHECK (n > 0) NOT VALID, ADD CONSTRAINT there NOT NULL n NOT VALID;
COMMENT ON CONSTRAINT positive ON plain IS 'it''s new';
ALTER TABLE parted ADD CHECK (n > 0) NOT VALID;
ALTER DOMAIN tiny ADD CHECK (VALUE < 5) NOT VALID"""


def test_old_rows_that_violate_a_not_valid_check_are_copied(lab):
    lab.source.sql(UNVALIDATED)
    lab.start()
    for table in ("plain", "parted_1", "typed"):
        lab.api.resync(table)
    lab.assert_equal()
    assert lab.target.schema(lab.target.server.bin) == lab.source.schema(lab.target.server.bin)


def test_a_not_valid_check_of_the_users_own_is_warned_of(lab):
    lab.both(UNVALIDATED)
    lab.target.sql("TRUNCATE plain, parted, typed")
    found = [finding for finding in lab.api.check().findings if "NOT VALID" in finding.message]
    assert len(found) == 4
    lab.target.sql(*(finding.sql for finding in found))
    lab.start()
    lab.target.sql(*(finding.hint.partition(": ")[2] for finding in found))
    assert lab.api.verify().equal


def test_a_selection_gets_what_it_needs_and_add_the_rest(lab):
    lab.source.sql(RICH)
    lab.start("--table", "parts")
    relations = "SELECT relname FROM pg_class WHERE relkind IN ('r', 'p', 'v', 'm') AND oid > 16384 AND relnamespace <> 'pgsub'::regnamespace"
    assert sorted(lab.target.column(relations)) == ["grouped", "parts"]
    assert lab.json("add", '"Other".events')["added"] == ['"Other".events_0', '"Other".events_1']
    lab.wait()
    assert lab.target.value('SELECT count(*) FROM "Other".events') == 3
    assert lab.target.value("SELECT bool_and(convalidated) FROM pg_constraint WHERE contype = 'f'")
    assert lab.target.value("SELECT bool_and(indisvalid) FROM pg_index")


def test_a_table_that_the_user_made_is_used_as_it_is(lab):
    lab.source.sql("CREATE TABLE mine (id int PRIMARY KEY, v text UNIQUE); CREATE TABLE theirs (id int PRIMARY KEY)")
    lab.target.sql("CREATE TABLE mine (v text, id int PRIMARY KEY)")
    lab.start()
    assert sorted(lab.target.column("SELECT indexname FROM pg_indexes WHERE schemaname = 'public'")) == [
        "mine_pkey",
        "theirs_pkey",
    ]


def test_indexes_come_after_the_rows_and_foreign_keys_after_the_handover(lab):
    lab.source.sql("CREATE TABLE t (id int PRIMARY KEY, up int REFERENCES t)", "INSERT INTO t VALUES (1, 1)")
    kinds = "SELECT contype::text FROM pg_constraint WHERE conrelid = 't'::regclass AND contype <> 'n' ORDER BY 1"
    lab.arm("finishedcopy_stored", "pause")
    lab.arm("syncwait", "pause")
    lab.run()
    lab.hit("finishedcopy_stored")
    assert lab.target.column(kinds) == []
    lab.release("finishedcopy_stored")
    lab.hit("syncwait")
    assert lab.target.column(kinds) == ["p"]
    lab.release("syncwait")
    until(lambda: lab.target.column(kinds) == ["f", "p"])


def test_a_trigger_that_would_fire_on_the_replica_is_held_back(lab):
    lab.source.sql(
        """CREATE TABLE t (id int PRIMARY KEY); CREATE TABLE audit (id int PRIMARY KEY);
           CREATE FUNCTION log() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN INSERT INTO audit VALUES (NEW.id); RETURN NULL; END';
           CREATE TRIGGER log AFTER INSERT ON t FOR EACH ROW EXECUTE FUNCTION log(); ALTER TABLE t ENABLE ALWAYS TRIGGER log"""
    )
    lab.start()
    lab.source.sql("INSERT INTO t VALUES (1)")
    lab.assert_equal()
