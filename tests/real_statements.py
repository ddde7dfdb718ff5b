"""Records what real applications send to PostgreSQL 13, and checks it against 18 and an equal 13. `make statements` runs this.

SCRIPTS names psql scripts that serve as further applications, each in a database of its own, after the script SETUP.
"""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import procrastinate
import pytest
import real_migrations
from lab import until

import pgsub

RECORDING = {
    "shared_preload_libraries": "pg_stat_statements",
    "logging_collector": "on",
    "log_destination": "csvlog",
    "log_filename": "app.log",
    "log_rotation_size": 0,
}
SITE = """
from django.db.backends.postgresql.features import DatabaseFeatures
DatabaseFeatures.minimum_database_version = (13,)  # Django asks for 14, and works with 13.
ALLOWED_HOSTS, ROOT_URLCONF, WAGTAIL_SITE_NAME, WAGTAILADMIN_BASE_URL = ["*"], "site_urls", "site", "http://localhost"
MIDDLEWARE = ["django.contrib.sessions.middleware.SessionMiddleware", "django.contrib.auth.middleware.AuthenticationMiddleware",
              "django.contrib.messages.middleware.MessageMiddleware", "wagtail.contrib.redirects.middleware.RedirectMiddleware"]
TEMPLATES = [{"BACKEND": "django.template.backends.django.DjangoTemplates", "APP_DIRS": True, "OPTIONS": {"context_processors": [
    "django.template.context_processors.request", "django.contrib.auth.context_processors.auth"]}}]
"""
URLS = """
from django.urls import include, path
urlpatterns = [path("admin/", include("wagtail.admin.urls")), path("", include("wagtail.urls"))]
"""
VISIT = """
import django
django.setup()
from django.contrib.auth.models import User
from django.test import Client
from wagtail.models import Page
for number in range(5):
    Page.objects.get(depth=2).add_child(instance=Page(title=f"News {number}")).save_revision().publish()
client = Client()
client.force_login(User.objects.create_superuser("editor"))
admin = '''pages/ pages/2/ pages/3/edit/ pages/3/history/ pages/search/?q=news images/ documents/ users/ groups/ sites/
           redirects/ reports/site-history/ reports/aging-pages/ reports/locked/ reports/workflow/'''
for path in ("/", "/news-1/", "/admin/", *(f"/admin/{each}" for each in admin.split())):
    assert client.get(path).status_code == 200, path
"""
DROPS = re.compile(r"^drop\s[^;]*;", re.MULTILINE | re.IGNORECASE)


def wagtail(lab):
    real_migrations.wagtail(lab, SITE)
    (lab.folder / "site_urls.py").write_text(URLS)
    environment = {**os.environ, "PYTHONPATH": str(lab.folder), "DJANGO_SETTINGS_MODULE": "site_settings"}
    subprocess.run([sys.executable, "-c", VISIT], env=environment, check=True)


def jobs(lab):
    real_migrations.procrastinate(lab)
    app = procrastinate.App(connector=procrastinate.PsycopgConnector(conninfo=lab.source.conninfo))
    task = app.task(name="invert", retry=1)(lambda number: 1 / number)
    with app.open():
        for number in range(20):
            task.configure(lock=str(number % 3)).defer(number=number)
        app.job_manager.cancel_job_by_id(5)
        for listing in (app.job_manager.list_jobs, app.job_manager.list_queues, app.job_manager.list_tasks):
            list(listing())
    app.run_worker(wait=False, install_signal_handlers=False)


def pgbench(lab):
    for flags in ("-i -q --partitions 2", "-t 20", "-t 20 -M prepared", "-t 20 -M extended -S"):
        command = [lab.source.server.bin / "pgbench", *flags.split(), lab.source.conninfo]
        subprocess.run(command, check=True, capture_output=True)


def check(make_lab, lab, *sources):
    """Each of `sources` is a list of logs. With none, the statements come from pg_stat_statements."""
    alarms = []
    for major in (13, 18):
        move = make_lab(lab.source.server, major)
        move.source = lab.source
        for role in lab.source.column("SELECT quote_ident(rolname) FROM pg_roles WHERE oid >= 16384"):
            move.target.psql(f"CREATE ROLE {role}", strict=False)
        move.cli("run", "--endpos", "now", "--set-replica-identity", "--name", f"to{major}")
        for logs in sources:
            api = pgsub.Subscriber(move.source.conninfo, move.target.conninfo, name=f"to{major}")
            found = api.check_queries(logs=logs, show_values=True)
            print(f"\n{'log' if logs else 'pg_stat_statements'}, 13 to {major}: {found.coverage}")
            print(json.dumps({"untried": found.untried, "not_run": found.not_run}))
            for each in found.troubled:
                for problem in each.problems:
                    print(f"  [{each.code_of(problem)}] {problem.message} {problem.cause}\n    {problem.example!r}")
            alarms += found.troubled if major == 13 else []
    assert not alarms


def recorded(lab, application):
    """Returns the log. Neither it nor pg_stat_statements gets what pgsub sends afterwards."""
    lab.source.sql(f"ALTER DATABASE {lab.source.name} SET log_min_duration_statement = 0")
    application(lab)
    lab.source.sql(f"ALTER DATABASE {lab.source.name} RESET log_min_duration_statement", "SELECT 'the end'")
    lab.source.sql(f"ALTER DATABASE {lab.source.name} SET pg_stat_statements.track = none")
    log = Path(lab.source.value("SHOW data_directory"), "log", "app.csv")
    until(lambda: b"SELECT 'the end'" in log.read_bytes(), "the log's last line")
    return log


@pytest.fixture
def recording(own_server, make_lab):
    return make_lab(own_server(13, **RECORDING), 13)


@pytest.mark.parametrize("application", [wagtail, jobs, pgbench])
def test_an_application_raises_no_false_alarm(make_lab, recording, application):
    log = recorded(recording, application)
    with recording.source.server.connect() as conn:
        conn.execute("CREATE EXTENSION pg_stat_statements")
    check(make_lab, recording, [], [log])


@pytest.mark.parametrize(
    "path", [Path(each) for each in os.environ.get("SCRIPTS", "").split()], ids=lambda path: path.stem
)
def test_a_script_raises_no_false_alarm(make_lab, recording, path):
    if setup := os.environ.get("SETUP"):
        recording.source.psql(Path(setup).read_text())
    script = DROPS.sub("", path.read_text())
    check(make_lab, recording, [recorded(recording, lambda lab: lab.source.psql(script, strict=False))])
