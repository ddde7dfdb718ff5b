"""pgsub's own SQL on the oldest servers. Most of it runs only in rare cases, so each query is prepared there."""

import ast
import importlib
import pkgutil
import re
from contextlib import suppress
from pathlib import Path

import psycopg
import pytest

import pgsub
from pgsub.pg import versions
from pgsub.pg.sessions import Session
from pgsub.sandbox.server import Server, find_programs

SOURCE = Path(pgsub.__file__).parent
QUERY = re.compile(r"\s*(--.*\n\s*)*(SELECT|WITH|INSERT|UPDATE|DELETE)\b")
# What only a query behind a test of the version may use.
GUARDED = re.compile(
    "pg_copy_logical_replication_slot|pg_replication_slot_advance|pg_parameter_acl|prqual|hashtextextended"
)


def texts():
    """Every text in the source that is known without running a command."""
    for found in pkgutil.walk_packages([str(SOURCE)], "pgsub."):
        if found.name.endswith("__main__") or ".sandbox" in found.name:
            continue
        module = importlib.import_module(found.name)
        yield from (value for value in vars(module).values() if isinstance(value, str))
        if module.__file__.endswith(".py"):
            for node in ast.walk(ast.parse(Path(module.__file__).read_text())):
                if isinstance(node, ast.Constant | ast.JoinedStr):
                    with suppress(NameError, AttributeError):
                        yield str(eval(ast.unparse(node), vars(module)))


def refusals(major, queries):
    with Server(find_programs(major)) as server, Session(server.conninfo(), "target", "test") as session:
        session.run("CREATE SCHEMA pgsub")
        for script in sorted((SOURCE / "state").glob("format_*.sql")):
            session.conn.execute(versions.filled(script.read_text(), major))
        answers = {query: session.pgconn.prepare(b"", versions.filled(query, major).encode()) for query in queries}
    # Only the caller's values give some parameters a type.
    return {
        query: answer.get_error_message()
        for query, answer in answers.items()
        if answer.status != psycopg.pq.ExecStatus.COMMAND_OK
    }


@pytest.mark.parametrize("major", [10, 12])
@pytest.mark.long
def test_every_query_is_understood(major):
    queries = {text for text in texts() if QUERY.match(text)}
    whole = queries - set(refusals(18, queries))  # The others are parts of queries.
    assert len(whole) > 300
    assert [why for why in refusals(major, whole).values() if not GUARDED.search(why)] == []


def test_no_list_of_values_holds_a_subquery():
    """Releases before 10.12, 11.7 and 12.2 can crash on one that has several rows."""
    row = r"\((?:[^()]|\((?:[^()]|\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\))*\))*\)"
    example = "VALUES (1), ((SELECT 2))"
    lists = [
        found[0] for text in (*texts(), example) for found in re.finditer(rf"\bVALUES\s*{row}(\s*,\s*{row})+", text)
    ]
    assert [values for values in lists if "SELECT" in versions.filled(values, 10)] == [example]


@pytest.mark.parametrize("sides", ["source", "target", "source target"])
@pytest.mark.long
def test_a_minor_release_that_keeps_an_option_on_every_column(make_lab, translated_server, sides):
    """Debian's build is of such a release. Fetched programs may be of an earlier one."""
    lab = make_lab(*(translated_server("en_US") if side in sides else 16 for side in ("source", "target")))
    lab.source.sql(
        """CREATE EXTENSION file_fdw; CREATE SERVER files FOREIGN DATA WRAPPER file_fdw; CREATE TYPE pair AS (a int, b int);
           CREATE FOREIGN TABLE file (line text) SERVER files OPTIONS (filename 'none');
           CREATE TABLE t (id int PRIMARY KEY, "odd "" SET (x=1);\n" int, n int, p pair); INSERT INTO t VALUES (1);
           ALTER TABLE t ALTER n SET (n_distinct = 5), ALTER id SET STATISTICS 7;
           CREATE TABLE root (id int PRIMARY KEY) PARTITION BY LIST (id); CREATE TABLE leaf PARTITION OF root DEFAULT;
           CREATE VIEW v AS SELECT id FROM t; CREATE MATERIALIZED VIEW m AS SELECT id FROM t"""
    )
    lab.start("--follow-ddl")
    lab.source.sql("ALTER TABLE t ADD later int, ALTER n TYPE int8, ALTER n SET (n_distinct_inherited = 2)")
    lab.source.sql("ALTER TABLE t ALTER n RESET (n_distinct)", "ALTER TYPE pair ADD ATTRIBUTE c int")
    lab.assert_equal()
    lab.cli("verify")
    lab.cli("cutover", "--yes")
    options = (
        """SELECT attname, o FROM pg_attribute, unnest(attoptions) o WHERE attrelid = 't'::regclass AND o !~ '^pg_'"""
    )
    assert lab.target.rows(options) == [("n", "n_distinct_inherited=2")]
