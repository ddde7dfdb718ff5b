"""--widen-keys makes keys bigint on the target, and every command knows that the difference is meant."""

import pytest
from lab import codes

import pgsub

SCHEMA = """CREATE TABLE project (id serial PRIMARY KEY CHECK (id % 1000 <> 999), n int);
CREATE TABLE detail (project int PRIMARY KEY REFERENCES project);
CREATE TABLE "Note" (id smallint GENERATED ALWAYS AS IDENTITY PRIMARY KEY, "Detail" int REFERENCES detail, n int);
CREATE SEQUENCE ticket AS integer;
CREATE TABLE event (id int DEFAULT nextval('ticket') PRIMARY KEY, project int REFERENCES project CHECK (project > 0))
    PARTITION BY RANGE (id);
CREATE TABLE event_1 PARTITION OF event FOR VALUES FROM (1) TO (100) PARTITION BY HASH (id);
CREATE TABLE event_1a PARTITION OF event_1 FOR VALUES WITH (MODULUS 2, REMAINDER 0);
CREATE TABLE event_1b PARTITION OF event_1 FOR VALUES WITH (MODULUS 2, REMAINDER 1);
CREATE TABLE base (id bigserial PRIMARY KEY, parent int REFERENCES base);
CREATE TABLE child (n int, PRIMARY KEY (id)) INHERITS (base);
CREATE INDEX ON project ((id % 7)) WHERE id > 0;
CREATE VIEW newest AS SELECT coalesce(max(id), 0) AS id FROM project;
CREATE VIEW counts AS SELECT p.id, p.n, count(*) FROM project p JOIN detail ON project = id GROUP BY p.id;
CREATE VIEW above AS SELECT id FROM counts; GRANT SELECT ON counts TO PUBLIC;
INSERT INTO project (n) SELECT generate_series(1, 5); INSERT INTO detail SELECT id FROM project;
INSERT INTO "Note" ("Detail") VALUES (1); INSERT INTO event (project) SELECT id FROM project;
INSERT INTO child (n) VALUES (1)"""
UNCHANGED = ["Note.n", "child.n", "counts.n", "project.n"]
WIDEN = "--widen-keys"


def narrow(db):
    """The columns and sequences that are smallint or integer."""
    return sorted(
        db.column(
            """SELECT relname || '.' || attname FROM pg_attribute JOIN pg_class c ON c.oid = attrelid
               WHERE relnamespace = 'public'::regnamespace AND relkind IN ('r', 'p', 'v') AND atttypid IN (21, 23)
               UNION ALL SELECT sequencename::text FROM pg_sequences
               WHERE schemaname = 'public' AND max_value < 9223372036854775807"""
        )
    )


def messages(found, code):
    return [each.message for each in found.findings if each.code == code]


@pytest.mark.long
@pytest.mark.parametrize(("major", "flags"), [(13, []), (18, ["--follow-ddl"])])
def test_keys_are_widened_and_a_rollback_leaves_the_old_database_as_it_was(make_lab, major, flags):
    lab = make_lab(major, 18)
    lab.source.sql(SCHEMA)
    before = lab.source.definitions()
    lab.start(WIDEN, *flags)
    lab.source.sql("INSERT INTO project (n) VALUES (6); UPDATE event SET project = 6 WHERE id = 1")
    lab.assert_equal()
    assert narrow(lab.target) == UNCHANGED
    lab.cli("status")
    assert lab.json("verify")["schema"] == []
    assert lab.api.check().ok
    lab.cli("cutover", "--yes", "--reverse")
    assert narrow(lab.target) == UNCHANGED
    lab.stop()
    lab.run("--source", lab.target.conninfo, "--target", lab.source.conninfo)
    lab.target.sql("INSERT INTO project (n) VALUES (7); INSERT INTO event (project) VALUES (7)")
    assert "differs" not in lab.cli("rollback", "--yes").stderr
    assert lab.source.digests() == lab.target.digests()
    assert lab.source.definitions() == before
    assert lab.source.value("INSERT INTO project DEFAULT VALUES RETURNING id") == 8


@pytest.mark.long
@pytest.mark.parametrize("flags", [[], ["--follow-ddl"]])
def test_later_tables_and_referring_columns_are_widened(lab, flags):
    lab.source.sql(SCHEMA)
    lab.start(WIDEN, *flags)
    file = "SELECT pg_relation_filenode('detail')"
    was = lab.target.value(file)
    lab.source.sql(
        "CREATE TABLE later (id serial PRIMARY KEY, project int REFERENCES project); INSERT INTO later DEFAULT VALUES",
        "CREATE TABLE event_2 PARTITION OF event FOR VALUES FROM (100) TO (200)",
        "ALTER TABLE detail ADD other int REFERENCES project",
        "ALTER TABLE project ADD FOREIGN KEY (n) REFERENCES project",
        """ALTER TABLE "Note" DROP CONSTRAINT "Note_Detail_fkey";
           CREATE VIEW noted AS SELECT coalesce("Detail", 0) AS detail FROM "Note" """,
    )
    if flags:
        lab.assert_equal()
        assert lab.target.value(file) == was
        assert lab.json("verify")["schema"] == []
    lab.cli("cutover", "--yes")
    assert narrow(lab.target) == ["Note.n", "child.n"]
    assert lab.source.digests() == lab.target.digests()
    assert lab.target.value("SELECT has_table_privilege('public', 'counts', 'SELECT')")


@pytest.mark.long
def test_a_role_without_a_scratch_database_finds_the_schemas_equal(make_lab):
    lab = make_lab(12, 18)
    role = f"{lab.target.name}_owner"
    for db in lab.source, lab.target:
        db.sql(f"CREATE ROLE {role} LOGIN REPLICATION; ALTER DATABASE {db.name} OWNER TO {role}")
        db.sql(f"GRANT pg_read_all_settings TO {role}")
        db.user = role
    lab.target.sql(f"GRANT SET ON PARAMETER session_replication_role TO {role}")
    lab.source.sql(SCHEMA, user=role)
    lab.start(WIDEN)
    assert lab.json("verify")["schema"] == []
    assert narrow(lab.target) == UNCHANGED


@pytest.mark.long
def test_added_and_resynced_tables_are_wide(lab):
    lab.source.sql(SCHEMA)
    lab.start(WIDEN, "-t", "project")
    lab.cli("add", "detail", "event", '"Note"')
    lab.cli("resync", "project", "--yes")
    lab.wait()
    assert set(narrow(lab.target)) <= set(UNCHANGED)
    assert lab.target.value("SELECT count(*) FROM event JOIN detail USING (project)") == 5


@pytest.mark.long
def test_the_reverse_subscription_stops_at_a_value_that_does_not_fit(lab):
    lab.source.sql("CREATE TABLE t (id serial PRIMARY KEY); SELECT setval('t_id_seq', 2147483646)")
    lab.start(WIDEN, "--follow-ddl")
    lab.cli("cutover", "--yes", "--reverse")
    lab.stop()
    lab.run("--source", lab.target.conninfo, "--target", lab.source.conninfo)
    lab.target.sql("INSERT INTO t DEFAULT VALUES", "INSERT INTO t DEFAULT VALUES")
    with pytest.raises(pgsub.Blocked, match="2147483648") as raised:
        pgsub.Subscriber(lab.target.conninfo, lab.source.conninfo).wait(60)
    assert "--widen-keys" in raised.value.hint
    lab.cli("rollback", "--yes", code=3)
    assert lab.source.column("SELECT id FROM t") == [2147483647]
    assert narrow(lab.source) == ["t.id", "t_id_seq"]
    lab.target.sql("INSERT INTO t DEFAULT VALUES")


def test_check_says_how_full_keys_are_and_what_changes(lab):
    lab.source.sql(SCHEMA, "SELECT setval('project_id_seq', 2000000000), setval('base_id_seq', 1700000000)")
    assert messages(lab.api.check(), "keys") == [
        "the key public.project.id is 93% full",
        "the key public.base.id is 79% full",
    ]
    found = lab.api.check(widen_keys=True)
    assert found.ok
    assert len(listed := messages(found, "keys")) == 4
    assert listed[0] == (
        "the key public.project.id is 93% full. Widened on the target: "
        'columns public."Note"."Detail", public.detail.project, public.event.project, public.project.id; '
        "sequence public.project_id_seq; views public.above, public.counts, public.newest"
    )
    assert narrow(lab.target) == []


@pytest.mark.parametrize("major", [13, 18])
def test_what_stays_narrow_or_would_break_is_a_finding(make_lab, major):
    lab = make_lab(major, 18)
    lab.both("CREATE TABLE mine (id serial PRIMARY KEY)")
    lab.source.sql(
        """CREATE TABLE used (id serial PRIMARY KEY, twice bigint GENERATED ALWAYS AS (id * 2) STORED);
        CREATE DOMAIN number AS int; CREATE TABLE domained (id number PRIMARY KEY REFERENCES mine);
        CREATE TABLE parent (id serial PRIMARY KEY); CREATE TABLE both_ways (id int PRIMARY KEY) INHERITS (parent);
        CREATE SEQUENCE legacy MAXVALUE 2147483647; CREATE TABLE casting (id int PRIMARY KEY DEFAULT nextval('legacy')::int);
        CREATE FUNCTION ids() RETURNS SETOF int LANGUAGE plpgsql AS 'BEGIN RETURN QUERY SELECT id FROM mine; END';
        CREATE FUNCTION half(int) RETURNS int IMMUTABLE LANGUAGE sql AS 'SELECT $1 / 2'"""
    )
    found = lab.api.check(widen_keys=True)
    blockers = [each for each in found.findings if each.level == "blocker"]
    assert set(codes(blockers)) == {"narrow_key"}, list(map(str, blockers))
    expected = "used.id", "domained.id", "parent.id", "mine.id ", "mine_id_seq", "legacy", "casting.id", "ids()"
    assert [sum(name in each.message for each in blockers) for name in expected] == [1] * len(blockers)
    assert any("half(integer)" in message for message in messages(found, "keys"))
    assert lab.api.check(widen_keys=True, accept=["narrow_key"]).ok
    lab.target.sql(*(each.sql for each in blockers if each.side == "target"))
    assert narrow(lab.target) == []
    lab.source.sql("CREATE INDEX halves ON casting (half(id))")
    said = lab.cli("run", WIDEN, code=3).stderr
    assert "halves" in said
    assert "cutover will stop, since public.used.id cannot be widened" in said
    assert not lab.slots()


def test_it_needs_a_copy(lab):
    assert "--from-clone" in lab.cli("run", WIDEN, "--from-clone", code=2).stderr
