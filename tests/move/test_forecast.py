"""`check` forecasts the copy from the source's sizes and its rate of WAL."""

import pytest
from schema.test_schema import as_plain_role

TABLES = """CREATE TABLE keyed AS SELECT g AS id, repeat('x', 100) AS pad FROM generate_series(1, 10000) g;
            CREATE TABLE keyless AS TABLE keyed; CREATE TABLE in_use AS TABLE keyed; CREATE TABLE tiny (id int);
            ALTER TABLE keyed ADD PRIMARY KEY (id); ALTER TABLE in_use ADD PRIMARY KEY (id);
            ALTER TABLE keyless REPLICA IDENTITY FULL; ALTER TABLE tiny REPLICA IDENTITY FULL"""
SIZES = """SELECT sum(pg_table_size(oid))::int8, sum(pg_total_relation_size(oid))::int8 FROM pg_class
           WHERE relkind = 'r' AND relnamespace = 'public'::regnamespace"""


@pytest.mark.parametrize("major", [13, 18])
def test_disk_time_wal_and_long_snapshots(make_lab, own_server, major):
    lab = make_lab(own_server(major, max_slot_wal_keep_size="1MB"), 18)
    as_plain_role(lab, role := f"forecaster{major}")
    lab.source.sql(TABLES, user=role)
    lab.target.sql("CREATE TABLE in_use (id int PRIMARY KEY, pad text); INSERT INTO in_use VALUES (0)", user=role)
    ((tables, whole),) = lab.source.rows(SIZES)
    found = lab.json("check", "--max-rate", "10kB", "--max-snapshot-age", "60", "--accept-differences")
    forecast = found["forecast"]
    assert (forecast["copy_bytes"], forecast["target_bytes"]) == (tables, whole)
    assert forecast["copy_seconds"] == round(tables / 10240, 1) and not forecast["rate_is_assumed"]
    assert {each["table"]: each["reason"] for each in forecast["long_snapshots"]} == {
        "public.keyless": "it has no key",
        "public.in_use": "its target has other rows, or triggers that fire",
    }
    assert forecast["wal_kept_bytes"] > forecast["wal_allowed_bytes"] == 1 << 20
    codes = [each["code"] for each in found["findings"]]
    assert (codes.count("long_snapshot"), codes.count("wal_retention")) == (2, 1)

    text = lab.cli("check", "--accept-differences").stdout
    assert "at an assumed 50 MB/s" in text and "long_snapshot" not in text and "wal_retention" not in text


def test_only_what_is_still_to_be_copied_counts(lab):
    lab.source.sql(TABLES)
    lab.cli("check", "--max-rate", "fast", code=2)
    assert lab.api.check(no_copy_data=True).forecast is None
    forecast = lab.api.check(exclude_table_data=["key*", "in_use"]).forecast
    assert forecast.copy_bytes == 0
    lab.start()
    assert lab.api.check().forecast is None


@pytest.mark.long
def test_the_databases_of_a_server_have_one_forecast(make_lab, own_server):
    lab = make_lab(own_server(), own_server())
    other = lab.source.on(lab.source.server, "postgres")
    for database in (lab.source, other):
        database.sql(TABLES, "CREATE TABLE audit AS TABLE keyed")
    options = "--max-rate", "10kB", "--max-snapshot-age", "60", "--exclude-table-data", "audit"
    forecast = lab.json("check", "--all-databases", *options)["forecast"]
    assert forecast["copy_bytes"] == 2 * (other.value(SIZES) - other.value("SELECT pg_table_size('audit')"))
    tables = {each["table"] for each in forecast["long_snapshots"]}
    assert tables == {"postgres.public.keyless", f"{lab.source.name}.public.keyless"}
