"""Who may read and write pgsub's own schemas, and how an earlier format is opened."""

import subprocess
from importlib.resources import files

import pytest
from lab import until

TABLE = "CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (1)"
DEFAULTS = "; ".join(
    f"ALTER DEFAULT PRIVILEGES GRANT ALL ON {kind} TO {{0}}" for kind in ("SCHEMAS", "TABLES", "SEQUENCES")
)


def rights(db, role):
    """On the tables and sequences of the state and of the event triggers."""
    return db.column(
        """SELECT DISTINCT privilege FROM pg_class JOIN pg_namespace n ON n.oid = relnamespace,
               unnest('{SELECT,INSERT,UPDATE,DELETE,TRIGGER}'::text[]) privilege
           WHERE nspname ~ '^pgsub(_ddl_default)?$' AND relkind IN ('r', 'S', 'v')
             AND has_table_privilege(%s, pg_class.oid, privilege)""",
        role,
    )


def can_dump(db, role):
    command = [db.server.bin / "pg_dump", db.server.conninfo(db.name, role)]
    return subprocess.run(command, capture_output=True).returncode == 0


def test_only_an_owner_that_reads_every_table_reads_the_state(lab):
    lab.both("CREATE ROLE nightly LOGIN", "CREATE ROLE favoured", DEFAULTS.format("favoured"))
    for db in (lab.source, lab.target):
        db.sql(f"ALTER DATABASE {db.name} OWNER TO nightly")
    lab.source.sql(TABLE, user="nightly")
    lab.start("--follow-ddl")
    for db in (lab.source, lab.target):
        assert rights(db, "favoured") == [] and rights(db, "nightly") == ["SELECT"] and can_dump(db, "nightly")

    lab.source.sql("CREATE TABLE secret (id int PRIMARY KEY)")
    lab.wait()
    assert rights(lab.target, "nightly") == []
    lab.target.sql("GRANT SELECT ON secret TO nightly")
    until(lambda: rights(lab.target, "nightly"))
    lab.target.sql("ALTER TABLE secret ENABLE ROW LEVEL SECURITY")
    until(lambda: not rights(lab.target, "nightly"))

    lab.stop()
    lab.source.sql("GRANT ALL ON pgsub_ddl_default.changes_id_seq TO favoured")  # as the first release left it
    lab.start()
    assert rights(lab.source, "favoured") == []


def test_a_command_that_writes_migrates_the_state_and_closes_it(lab):
    lab.target.sql("CREATE ROLE early_reader", DEFAULTS.format("early_reader"), "CREATE SCHEMA pgsub")
    lab.target.sql((files("pgsub.state") / "format_1.sql").read_text(), "INSERT INTO pgsub.format VALUES (1)")
    assert rights(lab.target, "early_reader")
    assert "no subscription" in lab.cli("status", code=3).stderr
    lab.cli("check")
    assert lab.target.value("TABLE pgsub.format") == 1
    assert "no subscription" in lab.cli("refresh", code=3).stderr
    assert lab.target.value("TABLE pgsub.format") == 3 and rights(lab.target, "early_reader") == []


@pytest.mark.parametrize(
    ("side", "made"),
    [
        ("target", "CREATE SCHEMA pgsub; CREATE VIEW pgsub.format AS SELECT nextval('public.ran') AS version"),
        ("source", "CREATE SCHEMA pgsub_ddl_default"),
        ("source", "CREATE PUBLICATION pgsub_ddl_default"),
    ],
)
def test_what_another_role_has_made_under_pgsubs_names_is_refused(lab, side, made):
    db = getattr(lab, side)
    role = f"first_in_{db.name}"
    lab.source.sql(TABLE)
    db.sql(f"CREATE ROLE {role} LOGIN", f"ALTER DATABASE {db.name} OWNER TO {role}")
    db.sql("CREATE SEQUENCE ran", made, user=role)
    assert f"belongs to the role {role}" in lab.cli("run", "--follow-ddl", code=3).stderr
    assert not db.value("SELECT is_called FROM ran") and lab.slots() == []
