"""No row value gets out through a server's error, in any language, and the error still says what is wrong."""

import pytest
from lab import Db

from pgsub.core.errors import Error, explain
from pgsub.pg.sessions import Session

SCHEMA = """
CREATE TYPE mood AS ENUM ('fine'); CREATE DOMAIN short AS text CONSTRAINT brief CHECK (length(VALUE) < 4);
CREATE TABLE parent (id text PRIMARY KEY);
CREATE TABLE t (n int, m mood, s short, r regclass, q tsquery, j json, f text REFERENCES parent,
                c text CONSTRAINT small CHECK (length(c) < 4), raised text, run text);
CREATE FUNCTION veto() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
    IF NEW.raised IS NOT NULL THEN
        RAISE USING ERRCODE = left(NEW.raised, 5), MESSAGE = NEW, DETAIL = NEW, HINT = NEW, CONSTRAINT = NEW, COLUMN = NEW;
    END IF;
    EXECUTE coalesce(NEW.run, '');
    RETURN NEW;
END $$;
CREATE TRIGGER veto BEFORE INSERT ON t FOR EACH ROW EXECUTE FUNCTION veto()"""
# A column, a value that it rejects, and what the error must say.
REJECTED = [
    ("n", "4111111111111111", "numeric value out of range (value withheld), in column n"),
    ("m", "4111", "enum_in"),
    ("s", "4111", "brief"),
    ("r", "x4111", "undefined table"),
    ("q", "4111 4111", "syntax error"),
    ("j", '{"a" 4111}', "invalid text representation"),
    ("f", "4111", "t_f_fkey"),
    ("c", "4111", "small"),
    *(("raised", f"{code} 4111", "veto() has raised") for code in ("P0001", "23505", "25006", "55000", "ZZ999")),
    ("run", "SELECT x4111", "undefined column"),
    ("run", "SET x4111 = 1", "undefined object"),
]


@pytest.mark.parametrize("language", ["C", "de_DE"])
def test_values_are_withheld_and_names_are_not(request, shared_server, language):
    english = language == "C"
    server = shared_server("target", 18) if english else request.getfixturevalue("translated_server")(language)
    db = Db(server, "errors")
    db.sql(SCHEMA)
    with Session(db.conninfo, "target", "test") as session:
        for column, value, useful in REJECTED:
            session.start_copy(f"COPY t ({column}) FROM STDIN")
            session.put_copy(value.encode() + b"\n")
            with pytest.raises(Error) as copied:
                session.end_copy()
            with pytest.raises(Error) as inserted:
                session.run(f"INSERT INTO t ({column}) VALUES ($1)", value)
            assert useful in copied.value.message
            assert "4111" not in f"{vars(copied.value)} {vars(inserted.value)}"
        with pytest.raises(Error, match='relation "absent"' if english else "Relation »absent«"):
            session.run("ALTER TABLE absent ADD n int")


def test_the_traceback_of_an_internal_error_has_no_value(caplog):
    caplog.set_level("DEBUG", "pgsub")
    secret = "".join(["hunter", "2"])
    try:
        int(secret)
    except ValueError as error:
        assert secret not in str(explain(error))
    assert "int(secret)" in caplog.text and "ValueError" in caplog.text and secret not in caplog.text
