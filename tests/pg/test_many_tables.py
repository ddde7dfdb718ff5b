"""What keeps the time and the memory in proportion where there are thousands of tables."""

import gc
import weakref

import pytest
from lab import Db

from pgsub.core.errors import Transient
from pgsub.pg.sessions import Session
from pgsub.target.catalog import TableName, describe


@pytest.fixture
def session(request, shared_server):
    db = Db(shared_server("target", 18), request.node.name[:40])
    with Session(db.conninfo, "target", "test") as session:
        yield session.pin()


def test_describing_does_not_scan_the_catalog_for_each_table(session):
    scans = "SELECT seq_scan FROM pg_stat_xact_sys_tables WHERE relname = 'pg_attribute'"
    names = [TableName("public", f"t{number}") for number in range(200)]
    with session.atomic(keep=False):  # so that nothing has analyzed the catalog
        session.run("; ".join(f"CREATE TABLE public.{name} (id serial PRIMARY KEY)" for _, name in names))
        before = session.value(scans)
        assert describe(session, names, replica=True).keys() == set(names)
        assert session.value(scans) - before < 10


def test_a_session_goes_on_after_a_row_fails_to_convert(session):
    with pytest.raises(ZeroDivisionError), session.atomic():
        session.converted(lambda row: 1 / row.n, "SELECT generate_series(-150, 100000) AS n")
    assert session.value("SELECT 1") == 1


def test_a_failed_connection_does_not_keep_its_callers_variables(session):
    def attempt():
        variable = set()
        try:
            Session(session.conninfo_of_scratch("absent"), "target", "test")
        except Transient:
            return weakref.ref(variable)

    gc.disable()
    try:
        assert attempt()() is None
    finally:
        gc.enable()
