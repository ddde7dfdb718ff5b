"""--exclude-table-data brings tables without their rows, and the old database keeps every one of those rows."""

import psycopg
import pytest
from lab import INSIST

import pgsub

TABLES = """
    CREATE TABLE account (id int PRIMARY KEY); INSERT INTO account VALUES (1), (2);
    CREATE TABLE audit (id serial, account int REFERENCES account, line text NOT NULL); CREATE INDEX ON audit (id);
    INSERT INTO audit (account, line) VALUES (1, 'old');
    CREATE UNLOGGED TABLE audit_cache AS SELECT 1 AS n;
    CREATE TABLE ev (id int PRIMARY KEY) PARTITION BY LIST (id); CREATE TABLE ev_new PARTITION OF ev FOR VALUES IN (9, 10);
    CREATE TABLE ev_old1 PARTITION OF ev FOR VALUES IN (1); CREATE TABLE ev_old2 PARTITION OF ev FOR VALUES IN (2);
    INSERT INTO ev VALUES (1), (2), (9)"""
WITHOUT = "--exclude-table-data", "audit*", "--exclude-table-data", "ev_old*"
FOLLOWING = pytest.mark.parametrize("following", [(), ("--follow-ddl",)])


@pytest.mark.long
@FOLLOWING
def test_the_tables_come_empty_as_they_are_at_the_cutover_and_are_fenced(lab, following):
    lab.source.sql(TABLES)
    lab.start(*WITHOUT, *following)
    lab.source.sql(
        "UPDATE audit SET line = 'changed'; INSERT INTO audit (line) VALUES ('later'); INSERT INTO ev VALUES (10)",
        "TRUNCATE account CASCADE; INSERT INTO account VALUES (3)",
    )
    lab.cli("verify")
    lab.source.sql(
        "ALTER TABLE audit RENAME line TO words; DROP TABLE ev_old2; CREATE TABLE ev_old3 PARTITION OF ev FOR VALUES IN (3)",
        "INSERT INTO ev VALUES (3); ALTER TABLE audit_cache RENAME TO audit_memo",
    )
    lab.api.cutover()
    assert lab.target.column("SELECT id FROM ev ORDER BY 1") == [9, 10]
    assert lab.target.rows("TABLE audit_memo") == []
    assert sorted(lab.target.definitions()) == sorted(lab.source.definitions())
    assert lab.target.psql("INSERT INTO audit (words) VALUES ('new'); TABLE audit") == "3||new"
    for write in ("DELETE FROM audit", "DELETE FROM ev_old1", "DELETE FROM audit_memo"):
        with pytest.raises(psycopg.errors.ReadOnlySqlTransaction):
            lab.source.sql(INSIST, write)


@pytest.mark.long
@FOLLOWING
def test_a_rollback_loses_no_row_that_has_stayed(lab, following):
    lab.source.sql(TABLES)
    lab.start(*WITHOUT, *following)
    assert "audit_account_fkey" in lab.cli("cutover", "--yes", "--reverse", code=3).stderr
    lab.api.cutover(reverse=True, accept=["crossing_key"])
    lab.target.sql(
        "TRUNCATE audit, ev, audit_cache; INSERT INTO audit (line) VALUES ('new'); INSERT INTO ev VALUES (1), (10)",
        "DELETE FROM account WHERE id = 1; ALTER TABLE audit ADD extra int",
    )
    name = "history" if following else "audit"
    if following:
        lab.target.sql("ALTER TABLE audit RENAME TO history")
    swapped = "--source", lab.target.conninfo, "--target", lab.source.conninfo
    lab.run(*swapped)
    pgsub.Subscriber(lab.target.conninfo, lab.source.conninfo).wait(90)
    assert "have not moved" in lab.cli("add", name, *swapped, code=3).stderr
    if not following:
        assert "differs on the target in its column extra" in lab.cli("rollback", "--yes", code=3).stderr
    lab.target.sql("DROP TABLE ev_old2; DROP TABLE audit_cache")
    warnings = " ".join(each.message for each in lab.api.rollback(accept_differences=True).warnings)
    assert "stay in the new database" in warnings and "break its foreign key" in warnings
    assert lab.source.column("SELECT id FROM ev ORDER BY 1") == [1, 2, 10]
    assert lab.source.rows("TABLE audit_cache") == [(1,)]
    lab.source.sql(f"INSERT INTO {name} (line) VALUES ('back')")
    assert lab.source.rows(f"SELECT id, line FROM {name} ORDER BY 1") == [(1, "old"), (3, "back")]
    assert len(lab.source.rows(f"TABLE {name}")[0]) == (4 if following else 3)


@pytest.mark.long
def test_a_column_that_only_the_target_has_stays(lab):
    lab.both("CREATE TABLE audit (id int); CREATE TABLE t (id int PRIMARY KEY)")
    lab.target.sql("ALTER TABLE audit ADD note text")
    lab.api.migrate(exclude_table_data=["audit"])
    assert lab.target.rows("SELECT note FROM audit") == []


def test_add_brings_the_rows_after_all(lab):
    lab.source.sql(TABLES)
    lab.start(*WITHOUT)
    assert set(lab.states()) == {"public.account", "public.ev_new"}
    lab.cli("resync", "audit", "--yes", code=2)
    assert "contradicts" in lab.cli("run", "--exclude-table-data", "account", code=3).stderr
    lab.api.add("ev_old1")
    lab.api.refresh()
    lab.wait()
    assert lab.target.column("SELECT id FROM ev ORDER BY 1") == [1, 9]


def test_a_foreign_key_to_rows_that_stay_is_refused_before_the_copy(lab):
    lab.source.sql(TABLES)

    def found(*patterns, **more):
        checked = lab.api.check(exclude_table_data=patterns, set_replica_identity=True, **more)
        return [each.code for each in checked.findings if each.level == "blocker" or each.code == "no_match"]

    assert found("account") == ["schema"]
    assert found("account", "audit", "nothing") == ["no_match"]
    assert found("account", skip_objects=["public.audit.audit_account_fkey"]) == []
    for other in ({"publications": ["p"]}, {"from_clone": True}, {"adopt": "s"}):
        with pytest.raises(pgsub.Usage):
            found("audit", **other)
