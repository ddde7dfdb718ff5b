"""Follows the real migrations of two applications from PyPI, under live writes. `make migrations` runs this."""

import os
import subprocess
import sys
import time
from importlib.resources import files

import pytest
from schema.test_schema import as_plain_role

SETTINGS = """
SECRET_KEY, USE_TZ, DEFAULT_AUTO_FIELD, STATIC_URL = "x", True, "django.db.models.AutoField", "/static/"
WAGTAIL = "contrib.forms contrib.redirects contrib.search_promotions embeds sites users snippets documents images search admin"
DJANGO = "admin auth contenttypes sessions messages staticfiles postgres"
INSTALLED_APPS = [f"wagtail.{app}" for app in WAGTAIL.split()] + ["wagtail", "modelcluster", "taggit"]
INSTALLED_APPS += [f"django.contrib.{app}" for app in DJANGO.split()]
DATABASES = {"default": {"ENGINE": "django.db.backends.postgresql", "NAME": %(dbname)r, "USER": %(user)r,
                         "HOST": %(host)r, "PORT": %(port)r, "PASSWORD": %(password)r}}
"""
# It writes to a table of the application from the moment that there is one, whatever columns that has by then.
WRITE = """DO $$ BEGIN INSERT INTO visits DEFAULT VALUES; {};
           EXCEPTION WHEN undefined_table OR undefined_column OR not_null_violation OR deadlock_detected THEN
           INSERT INTO visits DEFAULT VALUES; END $$"""


def procrastinate(lab):
    for script in sorted(
        path for path in map(str, files("procrastinate.sql.migrations").iterdir()) if path.endswith(".sql")
    ):
        lab.source.psql(f"\\i {script}", user=lab.source.user)


def wagtail(lab, more_settings=""):
    with lab.source.connect(lab.source.user) as conn:
        address = {name: getattr(conn.info, name) for name in ("dbname", "user", "host", "port", "password")}
    (lab.folder / "site_settings.py").write_text(SETTINGS % address + more_settings)
    environment = {**os.environ, "PYTHONPATH": str(lab.folder), "DJANGO_SETTINGS_MODULE": "site_settings"}
    subprocess.run([sys.executable, "-m", "django", "migrate", "--skip-checks", "-v0"], env=environment, check=True)


APPLICATIONS = {
    "procrastinate": (procrastinate, "INSERT INTO procrastinate_jobs (queue_name, task_name) VALUES ('q', 't')"),
    "wagtail": (wagtail, "INSERT INTO auth_group (name) VALUES (md5(random()::text))"),
}


@pytest.mark.parametrize("triggers", [True, False])
@pytest.mark.parametrize("application", APPLICATIONS)
def test_they_are_followed_with_no_statement_by_hand(lab, application, triggers):
    migrate, write = APPLICATIONS[application]
    if not triggers:
        as_plain_role(lab, application)
        lab.both(f"GRANT SET ON PARAMETER session_replication_role TO {application}")
    lab.source.sql("CREATE TABLE visits (id serial PRIMARY KEY)", user=lab.source.user)
    lab.start("--follow-ddl", "--set-replica-identity")
    with lab.source.writing(WRITE.format(write), pause=0.01):
        began = time.monotonic()
        migrate(lab)
        migrated = time.monotonic()
        lab.wait(300)
        took, behind = migrated - began, time.monotonic() - migrated
    lab.wait()
    lab.assert_same_database()
    assert lab.problems() == ""
    print(f"\n{application}, {triggers=}: migrated in {took:.1f} s, and followed {behind:.1f} s later", file=sys.stderr)
