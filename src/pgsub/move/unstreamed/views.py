"""Refreshes the target's materialized views, whose rows are not streamed.

All are refreshed before the fence, and the quick ones again during the pause. A refresh runs with the settings that the
application would have, since the result may depend on them.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from pgsub.core.codes import Code
from pgsub.core.errors import LOCK_NOT_AVAILABLE, Error
from pgsub.core.findings import Finding, warning
from pgsub.model.reading import USER_SCHEMA
from pgsub.move.unstreamed.attempts import attempt
from pgsub.pg.sessions import Session, set_config
from pgsub.source.mapping import Mapping

QUICK_SECONDS = 0.5

# Lists each materialized view with the materialized views that it reads, through other views too.
_LIST = f"""
    SELECT c.oid, nspname AS schema, relname AS name, c.oid::regclass::text AS label, relispopulated, ARRAY(
        WITH RECURSIVE read (oid) AS (
            SELECT c.oid UNION SELECT refobjid FROM read JOIN pg_rewrite r ON ev_class = read.oid AND ev_type = '1'
            JOIN pg_depend ON (classid, objid, refclassid) = (r.tableoid, r.oid, c.tableoid))
        SELECT m.oid FROM read JOIN pg_class m ON m.oid = read.oid
        WHERE m.relkind = 'm' AND m.oid <> c.oid ORDER BY 1) AS reads
    FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace WHERE relkind = 'm' AND {USER_SCHEMA} ORDER BY 1"""

# The settings that a query's result depends on, and that may differ between pgsub's session and the application's.
_SETTINGS = """SELECT name, {} AS value FROM pg_catalog.pg_settings WHERE name IN (
                   'TimeZone', 'DateStyle', 'IntervalStyle', 'extra_float_digits', 'bytea_output', 'lc_monetary',
                   'lc_numeric', 'lc_time', 'default_text_search_config', 'search_path', 'row_security')"""


class MaterializedViews:
    def __init__(
        self, source: Session, target: Session, mapping: Mapping, with_settings: bool, *, only_empty: bool = False
    ) -> None:
        """`with_settings` says that the target is to get the source's settings.

        `only_empty` spares the views that other tenants read there, since a refresh would keep them waiting.
        """
        self._target = target
        self._settings = dict((source if with_settings else target).rows(_SETTINGS.format("reset_val")))
        there = (view for view in target.rows(_LIST) if not (only_empty and view.relispopulated))
        present = {(view.schema, view.name): view.label for view in there}
        # A view comes after those that it reads. Otherwise the order is that of their creation on the source, since
        # no dependency says what a function reads.
        views = {view.oid: view for view in source.rows(_LIST)}
        order: dict[int, None] = {}
        for view in views.values():
            needed = sorted((oid for oid in view.reads if oid in views), key=lambda oid: len(views[oid].reads))
            order |= dict.fromkeys([*needed, view.oid])
        names = (mapping.of(views[oid].schema, views[oid].name) for oid in order if views[oid].relispopulated)
        self.labels = [present[name] for name in names if name in present]

    def refresh(self, *, to_be_undone: bool = False) -> list[Finding]:
        """Refresh the views, and keep for the next time only those that together are quick enough for the pause.

        This runs in the caller's transaction. If that is to be undone, a slow view stays empty. So no view after it is
        kept, since it may read the slow one.
        """
        if not self.labels:
            return []
        quick = []
        spent = 0.0
        findings: list[Finding] = []
        with self._as_the_application():
            for label in self.labels:
                if spent + (seconds := self._refresh(label)) > QUICK_SECONDS:
                    message = f"{label} took {seconds:.1f} s to refresh, so it is as of just before the pause"
                    findings.append(warning(Code.STALE_VIEW, message))
                elif not (to_be_undone and findings):
                    quick.append(label)
                    spent += seconds
        self.labels = quick
        return findings

    def refresh_one_by_one(self) -> None:
        """Give each view a transaction of its own, so that its readers wait for no other."""
        for label in self.labels:
            with self._target.atomic(), self._as_the_application():
                self._target.set_local(lock_timeout="5s")  # New readers queue behind this.
                self._refresh(label)

    def _refresh(self, label: str) -> float:
        began = time.monotonic()
        try:
            self._target.run(f"REFRESH MATERIALIZED VIEW {label}")
        except Error as error:
            hint = ""
            if error.sqlstate == LOCK_NOT_AVAILABLE:
                hint = "An open transaction has read it, or has locked what it reads. Try again once that has ended."
            elif error.sqlstate.startswith("42") and self._target.major >= 17:
                hint = "Since 17, a function that it calls must qualify its names, or have SET search_path."
            raise error.within(f"cannot refresh {label}", hint) from None
        return time.monotonic() - began

    @contextmanager
    def _as_the_application(self) -> Iterator[None]:
        ours = dict(self._target.rows(_SETTINGS.format("setting")))
        differing = {name: value for name, value in self._settings.items() if value != ours[name]}
        for name, value in differing.items():
            list(attempt(self._target, set_config({name: value}, local=True), name))  # the target may lack a locale
        yield
        if differing:
            self._target.set_local(**ours)
