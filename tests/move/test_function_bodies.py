"""A function that only the old version accepts is named before the application finds it."""

import pytest

from pgsub.core.errors import Refused

pytestmark = pytest.mark.long

GONE = "checkpoints_timed FROM pg_stat_bgwriter"
SCHEMA = f"""
    CREATE TYPE mood AS ENUM ('ok'); CREATE TABLE item (id int PRIMARY KEY, m mood); CREATE SCHEMA "a.b";
    CREATE VIEW "An item" AS TABLE item; CREATE TABLE "a.b".own (id int PRIMARY KEY);
    CREATE FUNCTION bad_alone() RETURNS bigint LANGUAGE sql AS 'SELECT {GONE}';
    CREATE FUNCTION "a.b".bad_path() RETURNS bigint LANGUAGE sql SET search_path = "a.b" AS 'SELECT {GONE}, own';
    CREATE FUNCTION bad_view(mood) RETURNS bigint LANGUAGE sql AS 'SELECT {GONE}, "An item"';
    CREATE PROCEDURE bad_syntax(i item) LANGUAGE plpgsql AS 'BEGIN PERFORM 5 !; END';
    CREATE FUNCTION good() RETURNS SETOF item LANGUAGE sql AS 'SELECT * FROM item GROUP BY id';
    CREATE FUNCTION good_caller() RETURNS bigint LANGUAGE sql AS 'SELECT bad_alone()';
    CREATE FUNCTION good_trigger() RETURNS trigger LANGUAGE plpgsql AS 'DECLARE m item.m%TYPE; BEGIN RETURN NEW; END';
    SET check_function_bodies = off;
    CREATE FUNCTION never_worked() RETURNS int LANGUAGE sql AS 'SELECT nothing'"""
BAD = ["bad_alone", "bad_path", "bad_syntax", "bad_view"]


def named(findings):
    messages = [each.message for each in findings if each.code == "function_body" and each.level == "blocker"]
    return sorted(message.split("(")[0].split(".")[-1] for message in messages)


def test_check_and_cutover_name_the_same_functions(make_lab):
    lab = make_lab(13, 18)
    lab.source.sql(SCHEMA)
    empty = lab.target.definitions()
    assert named(lab.api.check().findings) == BAD
    assert lab.target.definitions() == empty
    lab.start()
    assert named(lab.api.check().findings) == BAD
    lab.source.sql(
        f"""CREATE OR REPLACE FUNCTION bad_alone() RETURNS bigint LANGUAGE sql AS 'SELECT 1::bigint';
            CREATE FUNCTION good_late() RETURNS int LANGUAGE sql AS 'SELECT 1';
            CREATE FUNCTION good_later() RETURNS int LANGUAGE sql AS 'SELECT good_late()';
            CREATE FUNCTION bad_late() RETURNS bigint LANGUAGE sql AS 'SELECT {GONE}'"""
    )
    now = ["bad_late", *BAD[1:]]
    assert named(lab.api.check().findings) == now
    for rehearse in (True, False):
        with pytest.raises(Refused) as refusal:
            lab.api.cutover(rehearse=rehearse)
        assert named(refusal.value.findings) == now
    lab.api.cutover(accept=["function_body"])


def test_a_literal_in_a_body_is_read_with_its_owners_rights(make_lab, own_server):
    lab = make_lab(own_server(13), own_server(18))
    lab.both("CREATE ROLE app; GRANT ALL ON SCHEMA public TO app")
    lab.source.sql(
        f"""SET ROLE app; CREATE TABLE item (id int PRIMARY KEY);
            CREATE FUNCTION tell() RETURNS bool LANGUAGE plpgsql
                AS $$ BEGIN RAISE LOG 'checked by %', current_user; RETURN true; END $$;
            CREATE DOMAIN told AS int CHECK (public.tell());
            CREATE FUNCTION bad() RETURNS bigint LANGUAGE sql AS $$ SELECT '{{1}}'::told[]; SELECT {GONE} $$"""
    )
    assert named(lab.api.check().findings) == ["bad"]
    for side in (lab.source, lab.target):
        log = "".join(path.read_text() for path in side.server.home.glob("*log"))
        assert "checked by app" in log
        assert "checked by postgres" not in log
