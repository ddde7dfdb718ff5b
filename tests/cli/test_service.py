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

import psycopg
import pytest
from lab import SETTINGS, need, until

from pgsub import Subscriber, Usage
from pgsub.sandbox import processes
from pgsub.sandbox.server import Server, free_port

pytestmark = pytest.mark.long

ROOT = Path(__file__).parents[2]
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


def test_a_standby_that_saw_the_subscription_made_does_not_make_it_again(lab):
    lab.source.sql(TABLE)
    with lab.source.holding("LOCK t"):  # which keeps the first from storing it
        runners = [lab.run(), lab.run()]
        until(lambda: "waiting as a standby" in lab.log)
    lab.wait()
    lab.api.drop()
    assert [runner.wait(60) for runner in runners] == [0, 0]
    assert lab.slots() == []


@contextmanager
def standby_of(primary, database, **settings):
    standby = Server(primary.bin, SETTINGS | {"hot_standby_feedback": "on", **settings})
    address = primary.conninfo(database)
    standby.call("pg_basebackup", "-d", address, "-D", standby.data, "-R", "-C", "-S", "standby", "-c", "fast", "-N")
    with standby:
        yield standby


@contextmanager
def with_failover(make_lab, own_server):
    """A running lab, and the standby's database, once the main slot has been synchronized to it."""
    lab = make_lab(primary := own_server(), 18)
    lab.source.sql(TABLE)
    with standby_of(primary, lab.source.name, sync_replication_slots="on") as standby:
        new = lab.source.on(standby)
        (services := lab.folder / "services").write_text(
            f"[both]\nhost=127.0.0.1,127.0.0.1\nport={standby.port},{primary.port}\nuser=postgres\ndbname={new.name}\n"
        )
        lab.env["PGSERVICEFILE"] = str(services)
        lab.start("--failover", "--source", "service=both")

        def synced():
            lab.source.sql(INSERT, "SELECT pg_log_standby_snapshot()")
            lab.wait()
            return new.value(
                "SELECT count(*) FROM pg_replication_slots WHERE synced AND NOT temporary AND slot_name !~ 'sync'"
            )

        until(synced)
        until(lambda: new.digests() == lab.source.digests())
        yield lab, new
        lab.stop()


def test_failover_to_a_promoted_standby_that_the_source_has_waited_for(make_lab, own_server):
    with with_failover(make_lab, own_server) as (lab, new):
        lab.source.sql("ALTER SYSTEM SET synchronized_standby_slots = standby", "SELECT pg_reload_conf()")
        new.server.stop()
        lab.source.sql(INSERT)
        until(lambda: "the source says" in lab.log and "holds the stream back" in lab.problems())
        new.server.start()
        lab.assert_equal()
        lab.arm("datasync_stored", "pause")
        lab.api.resync("t")
        lab.hit("datasync_stored")
        os.kill(apply := lab.workers()["pgsub: default apply"], signal.SIGSTOP)  # so that tablesync gets there first
        lab.source.server.stop("immediate")
        new.sql("SELECT pg_promote()", *[INSERT] * 20)
        old, lab.source = lab.source, new
        lab.release("datasync_stored")
        until(lambda: "pgsub: default sync public.t" not in lab.workers() or lab.states()["public.t"] != "d")
        os.kill(apply, signal.SIGCONT)
        lab.assert_equal()
        lab.stop()
        old.server.start()
        said = lab.cli("run", "--no-loop", "--source", old.conninfo, code=3).stderr
        assert "former primary" in said and "drop" not in said


@pytest.mark.parametrize("lost", ["INSERT INTO t (v) SELECT generate_series(1, 9999)", "SELECT pg_switch_wal()"])
@pytest.mark.long
def test_a_position_past_the_fork_is_not_trusted(make_lab, own_server, lost):
    with with_failover(make_lab, own_server) as (lab, new):
        new.server.stop()
        lab.source.sql(lost)
        lab.wait()
        lab.stop()
        lab.source.server.stop("immediate")
        new.server.start()
        new.sql("SELECT pg_promote()", INSERT)
        lab.source = new
        lab.cli("wait", "--timeout", "0.5", code=1)
        assert "has failed over" in lab.problems()
        if lost.startswith("INSERT"):
            for command in (["run"], ["cutover", "--yes"]):
                assert "ahead of the source's new primary" in lab.cli(*command, code=3).stderr
        else:
            lab.cli("cutover", "--yes")
            assert lab.target.digests() == new.digests()


@pytest.mark.parametrize("major", [16, 18])
def test_reading_from_a_standby(make_lab, own_server, major):
    lab = make_lab(own_server(major), 18)
    primary = lab.source
    primary.sql(TABLE, "CREATE PUBLICATION everything FOR ALL TABLES")
    with (
        standby_of(primary.server, primary.name) as standby,
        primary.writing("SELECT pg_log_standby_snapshot()", pause=0.1),
    ):
        lab.source = primary.on(standby)
        assert "--publication" in lab.cli("run", code=3).stderr
        lab.start("--publication", "everything")
        primary.sql(INSERT)
        until(lambda: lab.target.digests() == primary.digests())
        assert lab.api.verify().equal
        if major == 18:
            assert min(lab.slots()) in lab.cli("drop", "--yes", "--source", primary.conninfo).stderr
        else:
            lab.api.drop()
            assert lab.slots() == []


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
    assert urllib.request.urlopen(urllib.request.Request(f"http://{address}/health", method="HEAD")).status == 200
    os.kill(lab.workers()["pgsub: default apply"], signal.SIGKILL)
    lab.target.sql("INSERT INTO t VALUES (3)")
    lab.source.sql(INSERT)
    until(lambda: get("/health") == "503" and 'kind="duplicate_key",subscription="default"} 1.0' in get("/metrics"))
    scraped = get("/metrics")
    until(lambda: "(id)=(3)" in lab.problems())
    with pytest.raises(urllib.error.HTTPError) as unhealthy:
        urllib.request.urlopen(f"http://{address}/health")
    for answer in (unhealthy.value.read().decode(), scraped):  # anyone may ask
        assert "(id)" not in answer and "127.0.0.1" not in answer
    for part in (
        'pgsub_tables{state="ready",subscription="default"} 2.0',
        'worker="apply"} 1.0',
        "pgsub_lag_bytes",
        "pgsub_retained_wal_bytes",
    ):
        assert part in scraped
    assert all(json.loads(line)["message"] for line in lab.log.splitlines())
    assert "--jobs" in json.loads(lab.cli("run", "--jobs", "x", "--log-format", "json", code=2).stderr)["message"]
    assert "cannot serve metrics" in lab.cli("run", "--metrics", address, code=1).stderr

    need(promtool := shutil.which("promtool"), "promtool")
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
        "/CN=db.invalid",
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
    settings = {
        "host": "db.invalid",
        "hostaddr": "127.0.0.1",
        "port": server.port,
        "user": "postgres",
        "dbname": lab.source.name,
    }
    settings |= {"sslmode": "verify-full", "sslrootcert": server.data / "server.crt"}
    secrets = lab.folder / "secrets"
    secrets.touch(0o600)
    if how == "uri":
        source = f"postgresql://:s3cret%20word@?{'&'.join(f'{key}={value}' for key, value in settings.items())}"
    elif how == "pgpass":
        secrets.write_text("db.invalid:*:*:postgres:s3cret word\n")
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


@pytest.mark.parametrize("mode", ["transaction", "transaction\nserver_round_robin = 1", "statement", "session"])
@pytest.mark.long
def test_a_pooler_in_front_of_the_target(lab, mode):
    need(PGBOUNCER, "PgBouncer")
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
            pooled = f"{lab.target.conninfo} port={port}"
            if "robin" in mode:
                with psycopg.connect(pooled) as one, psycopg.connect(pooled) as two:
                    assert (
                        one.execute("SELECT pg_backend_pid()").fetchall()
                        != two.execute("SELECT pg_backend_pid()").fetchall()
                    )
            said = lab.cli("run", "--target", pooled, "--endpos", "now", code=0 if mode == "session" else 3).stderr
            assert ("pooler in transaction mode" in said) == (mode != "session")
            with psycopg.connect(pooled, autocommit=True) as other:
                assert other.execute("SHOW row_security").fetchall() == [("on",)]
        finally:
            pooler.kill()


def test_several_hosts_and_options_that_the_sources_own_pg_dump_does_not_know(make_lab):
    lab = make_lab(13, 18)
    lab.source.sql(TABLE)
    ports = free_port(), lab.source.server.port
    source = f"host=127.0.0.1,127.0.0.1 port={ports[0]},{ports[1]} dbname={lab.source.name} sslsni=0 require_auth=none"
    said = lab.cli("run", "--source", f"{source} user=stranger", code=1).stderr
    assert "Connection refused" in said and '"stranger" does not exist' in said
    lab.cli("run", "--source", f"{source} user=postgres", "--endpos", "now", "--no-loop")
    assert lab.target.digests() == lab.source.digests()


def test_the_librarys_example(lab):
    lab.source.sql(TABLE)
    subprocess.run(
        [sys.executable, ROOT / "examples" / "migrate.py", lab.source.conninfo, lab.target.conninfo], check=True
    )
    assert lab.target.digests() == lab.source.digests()


def test_the_librarys_workers_keep_none_of_the_callers_files_nor_hold_up_its_exit(lab):
    lab.source.sql(TABLE)
    program = """if True:
        import os, pgsub, threading
        subscriber = pgsub.Subscriber(os.environ["PGSUB_SOURCE"], os.environ["PGSUB_TARGET"])
        reading, writing = os.pipe()
        threading.Thread(target=subscriber.run, daemon=True).start()
        subscriber.wait(60)
        os.close(writing)
        os.set_blocking(reading, False)
        print(os.read(reading, 1), "Subscriber" in dir(pgsub))"""
    done = subprocess.run([sys.executable, "-c", program], env=lab.environment(), capture_output=True, timeout=90)
    assert done.stdout == b"b'' True\n"


def test_shell_completion(lab):
    lab.env |= {"_PGSUB_COMPLETE": "complete_bash", "COMP_WORDS": "pgsub run --on-", "COMP_CWORD": "2"}
    assert lab.cli().stdout.split() == ["--on-conflict", "--on-missing"]


def test_a_stop_that_reaches_the_worker_first_is_no_error(lab):
    lab.source.sql(TABLE)
    runner = lab.start()
    runner.send_signal(signal.SIGSTOP)
    os.killpg(runner.pid, signal.SIGTERM)
    until(lambda: not lab.source.value("SELECT bool_or(active) FROM pg_replication_slots WHERE database = current_database()"))  # fmt: skip
    runner.send_signal(signal.SIGCONT)
    assert runner.wait(60) == 0
    assert "ERROR" not in lab.log


def test_the_library_never_forks_its_caller(lab):
    lab.source.sql(TABLE)
    program = """if True:
        import logging, os, pathlib, sys, pgsub
        sys.path.append(pathlib.Path("elsewhere"))
        os.register_at_fork(before=lambda: print("forked"))
        logging.basicConfig(level="INFO")
        subscriber = pgsub.Subscriber(os.environ["PGSUB_SOURCE"], os.environ["PGSUB_TARGET"])
        subscriber.run(endpos="now", on_ready=lambda: print("ready"))
        print(subscriber.migrate().outcome)"""
    done = subprocess.run([sys.executable, "-c", program], env=lab.environment(), capture_output=True, timeout=90)
    assert done.stdout == b"ready\ndone\n" and b"created subscription" in done.stderr


def test_ctrl_c_does_not_reach_a_runner_that_is_still_loading(lab):
    lab.source.sql(TABLE)
    lab.cli("run", "--endpos", "now")
    (lab.folder / "sitecustomize.py").write_text(
        """if True:
        import signal, sys
        if "pgsub.runner.process" in sys.orig_argv:
            print("interrupted", file=sys.stderr)
            signal.raise_signal(signal.SIGINT)"""
    )
    lab.env["PYTHONPATH"] = str(lab.folder)
    assert "interrupted" in lab.cli("cutover", "--yes").stderr


@pytest.mark.parametrize("call", ["run", "migrate", "check", "verify"])
def test_the_library_without_a_target_does_not_take_the_default_database(lab, call):
    with pytest.raises(Usage, match="--target"):
        getattr(Subscriber(lab.source.conninfo), call)()
