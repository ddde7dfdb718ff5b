"""What is not selected is never changed, fenced or deleted, on either side and in either direction."""

import pytest
from move.test_fence import accepted
from move.test_tenant_moves import OWN_OBJECTS, refused

CUSTOMER = """CREATE TABLE customer (id int PRIMARY KEY, city text, iban text);
              INSERT INTO customer SELECT n, 'Oslo', 'NO' || n FROM generate_series(1, 300) n;
              CREATE PUBLICATION no_iban FOR TABLE customer (id, city)"""
SHARED = """CREATE FUNCTION vat() RETURNS int LANGUAGE sql AS 'SELECT 19'; CREATE TABLE invoice (id int PRIMARY KEY, vat int DEFAULT vat());
            CREATE FUNCTION rebate() RETURNS int LANGUAGE sql AS 'SELECT 1'; CREATE TABLE moved (id int PRIMARY KEY DEFAULT rebate());
            CREATE FUNCTION unused() RETURNS int LANGUAGE sql AS 'SELECT 0'; CREATE FUNCTION obsolete() RETURNS int LANGUAGE sql AS 'SELECT 0'"""


def replaced(function, value):
    return f"CREATE OR REPLACE FUNCTION {function}() RETURNS int LANGUAGE sql AS 'SELECT {value}'"


def test_the_way_back_leaves_a_column_alone_that_has_not_moved(lab):
    lab.source.sql(CUSTOMER)
    lab.start("--publication", "no_iban")
    lab.api.cutover(reverse=True)
    lab.target.sql(
        "UPDATE customer SET city = 'Bergen'",
        "UPDATE customer SET id = 0 WHERE id = 1",
        "INSERT INTO customer VALUES (301, 'Bonn', 'DE1')",
    )
    swapped = "--source", lab.target.conninfo, "--target", lab.source.conninfo
    lab.cli("run", "--endpos", "now", *swapped)
    lab.cli("verify", *swapped)
    assert (
        "would empty the columns that have not moved: iban"
        in lab.cli("resync", "customer", "--yes", *swapped, code=3).stderr
    )
    assert "column iban of public.customer has not moved" in lab.cli("rollback", "--yes", code=3).stderr
    lab.target.sql("UPDATE customer SET iban = NULL")
    lab.api.rollback()
    assert lab.source.rows("SELECT city, count(*), count(iban), min(id) FROM customer GROUP BY 1 ORDER BY 1") == [
        ("Bergen", 300, 300, 0),
        ("Bonn", 1, 0, 301),
    ]


def test_a_row_filter_fences_its_rows_alone_and_one_outside_the_key_blocks_check(lab):
    lab.source.sql(
        """CREATE TABLE task (id int PRIMARY KEY, tenant int); CREATE PUBLICATION one FOR TABLE task WHERE (tenant = 1);
           CREATE TABLE note (id int PRIMARY KEY, line text); CREATE PUBLICATION lines FOR TABLE note (line)"""
    )
    assert "does not cover its replica identity" in lab.cli("check", "--publication", "lines", code=3).stdout
    (found,) = (each for each in lab.api.check(publications=["one"]).findings if each.level == "blocker")
    lab.source.sql(found.sql, "UPDATE task SET id = id")
    lab.start("--publication", "one")
    assert "row filter has left behind" in lab.cli("cutover", "--yes", "--reverse", code=3).stderr
    lab.api.cutover()
    lab.source.sql("INSERT INTO task VALUES (1, 2), (2, NULL)")
    closed = ["INSERT INTO task VALUES (3, 1)", "UPDATE task SET tenant = 1", "TRUNCATE task"]
    assert refused(lab.source, *closed) == closed
    lab.api.drop(lift_fence=True)
    assert lab.source.column(OWN_OBJECTS) == []


def test_the_fence_lets_through_what_only_passes_by_a_moved_table(lab):
    lab.source.sql(
        """CREATE TABLE ev (id int PRIMARY KEY, n int) PARTITION BY LIST (id); CREATE TABLE ev1 PARTITION OF ev FOR VALUES IN (1, 3);
           CREATE TABLE ev2 PARTITION OF ev DEFAULT; INSERT INTO ev VALUES (1), (2);
           CREATE TABLE owner (id int PRIMARY KEY); CREATE TABLE pet (id int PRIMARY KEY REFERENCES owner ON DELETE CASCADE);
           INSERT INTO owner VALUES (1), (2); INSERT INTO pet VALUES (1)"""
    )
    lab.start("--table", "ev1", "--table", "pet")
    assert "foreign key pet_id_fkey" in lab.cli("cutover", "--yes", "--reverse", code=3).stderr
    lab.api.cutover()
    staying = [
        "INSERT INTO ev VALUES (4)",
        "UPDATE ev SET n = 1 WHERE id = 2",
        "TRUNCATE ev2",
        "DELETE FROM owner WHERE id = 2",
    ]
    moved = [
        "INSERT INTO ev VALUES (3)",
        "UPDATE ev SET n = 1",
        "UPDATE ev SET id = 3 WHERE id = 2",
        "TRUNCATE ev",
        "DELETE FROM ev1",
        "DELETE FROM owner",
        "TRUNCATE pet",
    ]
    assert accepted(lab.source, [*staying, *moved]) == staying


@pytest.mark.parametrize("flags", [(), ("--follow-ddl",)])
@pytest.mark.long
def test_a_rollback_changes_nothing_that_the_tables_which_stayed_rely_on(lab, flags):
    lab.source.sql(SHARED)
    lab.start("--exclude-table", "invoice", *flags)
    lab.api.cutover(reverse=True)
    lab.source.sql(replaced("vat", 21), "REVOKE ALL ON FUNCTION vat FROM PUBLIC; DROP FUNCTION obsolete")
    lab.target.sql(replaced("vat", 7), replaced("rebate", 2), "DROP FUNCTION unused")
    assert "function public.vat" in lab.cli("rollback", "--yes", code=3).stderr
    lab.target.sql(replaced("vat", 19))
    lab.api.rollback()
    facts = "SELECT vat(), rebate(), unused(), to_regproc('obsolete'), has_function_privilege('pg_monitor', 'vat()', 'EXECUTE')"
    assert lab.source.rows(facts) == [(21, 2, 0, None, False)]


@pytest.mark.long
def test_rows_that_break_an_accepted_foreign_key_are_named_after_the_rollback(lab):
    lab.source.sql(
        """CREATE TABLE customer (id int PRIMARY KEY); INSERT INTO customer VALUES (1);
           CREATE TABLE invoice (id int PRIMARY KEY, customer int REFERENCES customer); INSERT INTO invoice VALUES (1, 1), (2, NULL)"""
    )
    lab.start("--exclude-table", "invoice")
    lab.api.cutover(reverse=True, accept_differences=True)
    lab.target.sql("DELETE FROM customer")
    (found,) = (each for each in lab.api.rollback().warnings if "invoice_customer_fkey" in each.message)
    assert lab.source.rows(found.hint.partition(": ")[2]) == [(1, 1)]


def test_a_rollback_spares_the_roles_of_another_database(make_lab, own_server):
    lab = make_lab(own_server(), own_server())
    lab.source.sql(
        "CREATE ROLE ours; CREATE ROLE theirs LOGIN; CREATE ROLE visitor LOGIN; CREATE ROLE shared LOGIN",
        "CREATE DATABASE other OWNER theirs",
        "GRANT theirs TO shared",
    )
    lab.start("--roles")
    lab.api.cutover(reverse=True)
    lab.target.sql("ALTER ROLE shared NOLOGIN; DROP ROLE ours, theirs, visitor")
    said = lab.cli("rollback", "--yes").stdout
    assert lab.source.rows("SELECT rolname, rolcanlogin FROM pg_roles WHERE oid > 16383 ORDER BY 1") == [
        ("shared", True),
        ("theirs", True),
        ("visitor", True),
    ]
    assert "the role shared keeps its LOGIN" in said and "the role theirs has been dropped" in said
