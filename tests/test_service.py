"""pgsub as a service: standby runners, failover, metrics, connections and other names."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import urllib.error
import urllib.request
from contextlib import contextmanager
from pathlib import Path

import pytest
from lab import SETTINGS, Db, Lab, until

from pgsub.sandbox import processes
from pgsub.sandbox.server import Server, free_port

ROOT = Path(__file__).parents[1]
PGBOUNCER = shutil.which("pgbouncer", path=os.environ["PATH"] + ":/usr/sbin")
TABLE = "CREATE TABLE t (id serial PRIMARY KEY, v int); INSERT INTO t (v) VALUES (1)"
INSERT = "INSERT INTO t (v) VALUES (2)"


def test_a_second_runner_waits_and_takes_over(lab):
    lab.source.sql(TABLE)
    first = lab.start()
    second = lab.run()
    until(lambda: "waiting as a standby" in lab.log)
    with lab.source.writing(INSERT):
        os.killpg(first.pid, signal.SIGKILL)
        until(lambda: (runner := lab.api.status().runner) and runner.pid == second.pid)
    lab.assert_equal()


@contextmanager
def standby_of(primary, database, **settings):
    standby = Server(primary.bin, SETTINGS | {"hot_standby_feedback": "on", **settings})
    address = primary.conninfo(database)
    standby.call("pg_basebackup", "-d", address, "-D", standby.data, "-R", "-C", "-S", "standby", "-c", "fast", "-N")
    with standby:
        yield standby


def moved(db, server):
    there = Db.__new__(Db)
    vars(there).update(vars(db), server=server)
    return there


@pytest.mark.parametrize("ahead", [False, True])
def test_failover_to_a_promoted_standby(make_lab, own_server, ahead):
    lab = make_lab(primary := own_server(), 18)
    lab.source.sql(TABLE)
    with standby_of(primary, lab.source.name, sync_replication_slots="on") as standby:
        new = moved(lab.source, standby)
        both = f"host=127.0.0.1,127.0.0.1 port={primary.port},{standby.port} user=postgres dbname={new.name}"
        runner = lab.start("--failover", "--source", both)

        def synced():
            lab.source.sql(INSERT, "SELECT pg_log_standby_snapshot()")
            lab.wait()
            return new.value(
                "SELECT count(*) FROM pg_replication_slots WHERE synced AND NOT temporary AND slot_name !~ 'sync'"
            )

        until(synced, seconds=90)
        if ahead:
            standby.stop()
        lab.source.sql(INSERT)
        lab.wait()
        if not ahead:
            until(lambda: new.digests() == lab.source.digests())
        primary.stop("immediate")
        if ahead:
            standby.start()
        new.sql("SELECT pg_promote()", *[INSERT] * 20)
        lab.source = new
        if ahead:
            assert runner.wait(60) == 3
            assert "ahead of the source's new primary" in lab.problems()
        else:
            lab.assert_equal()
        lab.stop()


@pytest.mark.parametrize("major", [16, 18])
def test_reading_from_a_standby(make_lab, own_server, major):
    lab = make_lab(own_server(major), 18)
    primary = lab.source
    primary.sql(TABLE, "CREATE PUBLICATION everything FOR ALL TABLES")
    with (
        standby_of(primary.server, primary.name) as standby,
        primary.writing("SELECT pg_log_standby_snapshot()", pause=0.1),
    ):
        lab.source = moved(primary, standby)
        assert "--publication" in lab.cli("run", code=3).stderr
        lab.start("--publication", "everything")
        primary.sql(INSERT)
        until(lambda: lab.target.digests() == primary.digests())
        assert lab.api.verify().equal
        lab.api.drop()


def test_metrics_health_json_logs_and_readiness(lab):
    lab.source.sql(TABLE, 'CREATE TABLE "a""\\b" (id int PRIMARY KEY)')
    address = f"127.0.0.1:{free_port()}"

    def get(path):
        try:
            return urllib.request.urlopen(f"http://{address}{path}").read().decode()
        except urllib.error.HTTPError as error:
            return str(error.code)

    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(f"\0pgsub-test-{os.getpid()}")
        lab.env["NOTIFY_SOCKET"] = f"@pgsub-test-{os.getpid()}"
        lab.start("--metrics", address, "--log-format", "json")
        assert systemd.recv(99) == b"READY=1"
    lab.source.sql(INSERT, 'INSERT INTO "a""\\b" VALUES (1)')
    until(lambda: get("/metrics").count('pgsub_rows_total{operation="insert"') == 2)
    assert json.loads(get("/health"))["healthy"]
    os.kill(lab.workers()["pgsub: default apply"], signal.SIGKILL)
    lab.target.sql("INSERT INTO t VALUES (3)")
    lab.source.sql(INSERT)
    until(lambda: get("/health") == "503" and 'kind="duplicate_key",subscription="default"} 1.0' in get("/metrics"))
    scraped = get("/metrics")
    for part in (
        'pgsub_tables{state="ready",subscription="default"} 2.0',
        'worker="apply"} 1.0',
        "pgsub_lag_bytes",
        "pgsub_retained_wal_bytes",
    ):
        assert part in scraped
    assert all(json.loads(line)["message"] for line in lab.log.splitlines())
    assert "cannot serve metrics" in lab.cli("run", "--metrics", address, code=1).stderr

    if not (promtool := shutil.which("promtool")):
        pytest.skip("all has passed but for promtool, which is not installed")
    subprocess.run([promtool, "check", "metrics"], input=scraped.encode(), check=True)
    subprocess.run([promtool, "check", "rules", ROOT / "contrib" / "alerts.yml"], check=True)


@pytest.mark.parametrize("how", ["uri", "pgpass", "service"])
def test_tls_and_scram_with_no_password_in_any_arguments(make_lab, own_server, how):
    lab = make_lab(server := own_server(), 18)
    lab.source.sql(TABLE, "ALTER ROLE postgres PASSWORD 's3cret word'")
    server.call(
        "openssl",
        "req",
        "-new",
        "-x509",
        "-nodes",
        "-subj",
        "/CN=localhost",
        "-keyout",
        "data/server.key",
        "-out",
        "data/server.crt",
    )
    (server.data / "pg_hba.conf").write_text("local all all trust\nhostssl all all 127.0.0.1/32 scram-sha-256\n")
    lab.source.sql("ALTER SYSTEM SET ssl = on")
    server.stop()
    server.start()
    server.host = str(server.home)
    settings = {"host": "localhost", "port": server.port, "user": "postgres", "dbname": lab.source.name}
    settings |= {"sslmode": "verify-full", "sslrootcert": server.data / "server.crt"}
    secrets = lab.folder / "secrets"
    secrets.touch(0o600)
    if how == "uri":
        source = f"postgresql://:s3cret%20word@?{'&'.join(f'{key}={value}' for key, value in settings.items())}"
    elif how == "pgpass":
        secrets.write_text("localhost:*:*:postgres:s3cret word\n")
        source, lab.env["PGPASSFILE"] = " ".join(f"{key}={value}" for key, value in settings.items()), str(secrets)
    else:
        secrets.write_text(
            "[shop]\npassword=s3cret word\n" + "".join(f"{key}={value}\n" for key, value in settings.items())
        )
        source, lab.env["PGSERVICEFILE"] = "service=shop", str(secrets)
    with lab.source.holding("LOCK t"):  # which keeps pg_dump there to be seen
        runner = lab.run("--source", source)
        titles = until(
            lambda: [
                t
                for pid in processes.workers(runner.pid)
                for t in processes.workers(pid).values()
                if "--schema-only" in t
            ]
        )
        assert "s3cret" not in f"{titles} {lab.workers()} {Path(f'/proc/{runner.pid}/cmdline').read_text()}"
    lab.wait()
    lab.source.sql("INSERT INTO t (v) SELECT generate_series(1, 50000)")
    lab.assert_equal()
    assert "s3cret" not in lab.log


@pytest.mark.skipif(not PGBOUNCER, reason="PgBouncer is not installed")
@pytest.mark.parametrize("mode", ["transaction", "session"])
def test_a_pooler_in_front_of_the_target(lab, mode):
    lab.source.sql(TABLE)
    server, port = lab.target.server, free_port()
    (configuration := server.home / f"pgbouncer{port}.ini").write_text(
        f"[databases]\n* = host=127.0.0.1 port={server.port} user=postgres\n[pgbouncer]\nlisten_addr = 127.0.0.1\n"
        f"listen_port = {port}\nunix_socket_dir =\nauth_type = any\npool_mode = {mode}\n"
    )
    command = [
        PGBOUNCER,
        *["-u", "nobody"] * (os.geteuid() == 0),
        configuration,
    ]
    with subprocess.Popen(command, stderr=subprocess.PIPE) as pooler:
        try:
            assert any(b"process up" in line for line in pooler.stderr)
            flags = ("run", "--target", f"{lab.target.conninfo} port={port}", "--endpos", "now")
            said = lab.cli(*flags, code=3 if mode == "transaction" else 0).stderr
            assert ("pooler in transaction mode" in said) == (mode == "transaction")
        finally:
            pooler.kill()


def test_two_sources_feed_one_target_under_other_names(lab):
    other = Lab(Db(lab.source.server, lab.source.name + "_b"), lab.target, lab.folder)
    for source in (lab.source, other.source):
        source.sql(TABLE)
    lab.target.sql(
        'CREATE SCHEMA east; CREATE TABLE east.t (id serial PRIMARY KEY, v int); CREATE TABLE "West" (id serial PRIMARY KEY, v int)'
    )
    assert "no table nowhere.t" in lab.cli("check", "--map-schema", "public=nowhere", code=3).stdout
    lab.cli("run", "--map-table", "absent=t", code=2)
    lab.start("--map-schema", "public=east")
    other.cli("run", "--name", "west", "--map-table", 't="West"', "--endpos", "now")
    other.source.sql(INSERT, INSERT)
    lab.source.sql("TRUNCATE t", INSERT)
    lab.wait()
    lab.target.sql("UPDATE east.t SET v = 0")
    lab.cli("verify", "--repair", "--yes")
    lab.cli("resync", "t", "--yes")
    other.cli("cutover", "--name", "west", "--yes")
    lab.cli("cutover", "--reverse", "--yes")
    lab.target.sql("INSERT INTO east.t (v) VALUES (3)", 'INSERT INTO "West" (v) VALUES (3)')
    lab.cli("rollback", "--yes")
    assert lab.source.rows("TABLE t ORDER BY 1") == [(2, 2), (3, 3)]
    assert lab.target.column('SELECT id FROM "West" ORDER BY 1') == [1, 2, 3, 4]


def test_the_librarys_example(lab):
    lab.source.sql(TABLE)
    subprocess.run(
        [sys.executable, ROOT / "examples" / "migrate.py", lab.source.conninfo, lab.target.conninfo], check=True
    )
    assert lab.target.digests() == lab.source.digests()


def test_shell_completion(lab):
    lab.env |= {"_PGSUB_COMPLETE": "complete_bash", "COMP_WORDS": "pgsub run --on-", "COMP_CWORD": "2"}
    assert lab.cli().stdout.split() == ["--on-conflict", "--on-missing"]
