"""How statements are read from logs and scripts, and what is kept of their text."""

import csv
import gzip
import io
import json

import pytest

from pgsub.core.errors import Usage
from pgsub.move.queries import logs, scripts, text
from pgsub.move.queries.workload import Room, Sender, Workload


@pytest.mark.parametrize(
    ("statement", "shape"),
    [
        (r"SELECT 'a''b', E'c\'d', 1.5e-3, t1.c2 FROM t1 -- secret", "SELECT ?, ..., t1.c2 FROM t1"),
        ('SELECT $x$ a $$ b $x$ /* c /* d */ e */,\n\t"it\'s 1" FROM t;', 'SELECT ? , "it\'s 1" FROM t'),
        (r"SELECT '\' || $1, x'ff'", "SELECT ? || $1, ?"),
        ("INSERT INTO t VALUES (1, 'a'), (2, 'b'), (3, 'c')", "INSERT INTO t VALUES (?, ?), ..."),
        ("SELECT a /* b /* c /* d */ e */ secret */ FROM t", "SELECT a FROM t"),
        ("SELECT E'a'\n'b\\'secret' FROM t", "SELECT ? FROM t"),
        ("SELECT 'cut in the midd", "SELECT ?"),
    ],
)
def test_a_shape_has_no_value(statement, shape):
    assert text.shape(statement) == shape


@pytest.mark.parametrize(
    ("query", "defined"),
    [
        ("SELECT a, b FROM t", "SELECT a, b FROM t"),
        ("SELECT a, b FROM t LIMIT 1", "SELECT a, b FROM t ORDER BY 1, 2 LIMIT 1"),
        ("SELECT a, 'limit' FROM t ORDER BY c OFFSET 1", "SELECT a, 'limit' FROM t ORDER BY c , 1, 2 OFFSET 1"),
        ("SELECT a, rank() OVER (ORDER BY b) FROM t", "SELECT a, rank() OVER (ORDER BY b) FROM t"),
    ],
)
def test_ties_are_broken_by_the_columns(query, defined):
    assert text.without_ties(query, 2).split() == defined.split()


TIME = "2026-03-01 10:00:00.123 UTC"
RECORDS = [
    ("app", "db", "duration: 2.5 ms  execute <unnamed>: SELECT *\n  FROM t WHERE a = $1", "parameters: $1 = 'it''s'"),
    ("app", "db", "duration: 9.0 ms  bind <unnamed>: SELECT *\n  FROM t WHERE a = $1", "Parameters: $1 = 'x'"),
    ("app", "db", "statement: SELECT * FROM pgsub.subscription", ""),
    ("app", "other", "statement: SELECT 1", ""),
    ("app", "db", 'statement: SET search_path TO "A", b; DELETE FROM u', ""),
    ("app", "db", "duration: 4.0 ms", ""),
]


def plain(prefix):
    lines = ""
    for user, database, message, detail in RECORDS:
        for severity, words in [("LOG", message), *[("DETAIL", detail)] * bool(detail)]:
            lines += prefix.format(user, database) + f"{severity}:  {words}".replace("\n", "\n\t") + "\n"
    return lines


def as_csv():
    out = io.StringIO()
    for user, database, message, detail in RECORDS:
        row = [TIME, user, database, 7, "", "s.1", 1, "", TIME, "", 0, "LOG", "00000", message, detail, *[""] * 8]
        csv.writer(out, lineterminator="\n").writerow(row)
    return out.getvalue()


def as_json():
    names = ("user", "dbname", "message", "detail")
    return "".join(json.dumps(dict(zip(names, each, strict=True), error_severity="LOG")) + "\n" for each in RECORDS)


FORMATS = {
    "debian": plain(TIME + " [7] {}@{} "),
    "rds": plain("2026-03-01 10:00:00 UTC:10.0.0.1(5555):{}@{}:[7]:"),
    "pgbadger": plain(TIME + " [7]: user={},db={},app=a@b,client=c "),
    "csv": as_csv(),
    "json": as_json(),
}
SAVED = {
    "log": str.encode,
    "windows": lambda log: b"\xef\xbb\xbf" + log.replace("\n", "\r\n").encode(),
    "cut": lambda log: (log + log[:110]).encode(),
    "begun": lambda log: (log[-12:] + log).encode(),
    "gz": lambda log: gzip.compress(log.encode()),
    "cut.gz": lambda log: gzip.compress(log.encode())[:-6],
}


@pytest.mark.parametrize("saved", SAVED)
@pytest.mark.parametrize("form", FORMATS)
def test_every_form_of_a_log_gives_the_same_statements(tmp_path, form, saved):
    (path := tmp_path / f"a.{saved}").write_bytes(SAVED[saved](FORMATS[form]))
    workload = Workload(Room())
    assert logs.read(path, {"db": workload}, None) == {"other"}
    assert [(each.sender, each.examples, each.calls, each.milliseconds) for each in workload.statements.values()] == [
        (Sender("app"), ["SELECT *\n  FROM t WHERE a = 'it''s'"], 1, 2.5),
        (Sender("app", search_path='"A", "b"'), ["DELETE FROM u"], 1, 4.0),
    ]


@pytest.mark.parametrize(("name", "content"), [("a.log", b"SELECT 1;\n"), ("a.log", bytes(range(256))), ("a.gz", b"x")])
def test_a_file_that_is_no_log_is_refused(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(Usage, match=name):
        logs.read(tmp_path / name, {"db": Workload(Room())}, None)


def test_a_script_is_read_as_psql_sends_it(tmp_path):
    script = r"""\set ON_ERROR_STOP on
SELECT '\'; select ';' -- it's; a comment
;
COPY t FROM stdin;
select; it's a row
\.
CREATE FUNCTION f() RETURNS int AS $$
SELECT 9;
$$ LANGUAGE sql;
SELECT 1 AS n \gset
BEGIN; SET LOCAL ROLE "App"; TABLE a; COMMIT;
TABLE b"""
    (path := tmp_path / "a.sql").write_bytes(b"\xef\xbb\xbf" + script.replace("\n", "\r\n").encode())
    scripts.read(path, workload := Workload(Room()), None)
    assert [(each.sender.role, *each.examples) for each in workload.statements.values()] == [
        ("", r"SELECT '\'"),
        ("", "select ';'"),
        ("", "SELECT 1 AS n"),
        ("App", "TABLE a"),
        ("", "TABLE b"),
    ]


def examples_in(path, content, codec="utf-8"):
    path.write_bytes(content)
    logs.read(path, {"db": (workload := Workload(Room(), codec))}, None)
    return [(each.sender.login, *each.examples) for each in workload.statements.values()]


def test_a_value_cannot_pass_for_a_record(tmp_path):
    statement = f"SELECT 'a\r{TIME} [7] postgres@db LOG:  statement: SELECT f() --'"
    log = f"{TIME} [7] app@db LOG:  statement: {statement}\n"
    assert examples_in(tmp_path / "a.log", log.encode()) == [("app", statement)]


@pytest.mark.parametrize("form", FORMATS)
def test_a_huge_record_is_passed_over(tmp_path, form):
    log = FORMATS[form].replace("DELETE FROM u", "DELETE FROM u" + " " * 5_000_000, 1) + FORMATS[form]
    assert examples_in(tmp_path / "a.log", log.encode())[-1] == ("app", "DELETE FROM u")


def test_a_script_in_another_encoding_is_refused(tmp_path):
    (path := tmp_path / "a.sql").write_bytes("SELECT 'é'".encode("latin1"))
    with pytest.raises(Usage, match="UTF-8"):
        scripts.read(path, Workload(Room()), None)
