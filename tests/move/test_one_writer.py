"""At most one database takes the application's writes, and one does again with no person's help."""

import os
import re
import signal
import subprocess
import time

import psycopg
import pytest
from lab import INSIST, kill_with_watchdog, until
from move.test_fence import (
    INSERT,
    ON_MOVED_TABLES,
    ON_THE_REST,
    SHOP,
    accepted,
    held_at,
    killed_alone,
    shop,
    takes_writes,
)
from schema.test_schema import as_plain_role

import pgsub
from pgsub.sandbox import processes
from pgsub.sandbox.proxy import Proxy
from pgsub.subscription.merging import merged

SETTINGS = "SELECT unnest(setconfig) FROM pg_db_role_setting JOIN pg_database d ON d.oid = setdatabase WHERE datname = current_database()"


def refusal(db):
    with pytest.raises(psycopg.errors.ReadOnlySqlTransaction) as raised:
        db.sql("SET default_transaction_read_only = off", "DELETE FROM item")
    return raised.value.diag.message_hint


def test_the_target_is_fenced_during_the_pause_and_open_again_after_giving_up(lab):
    app = shop(lab)
    writes = [*ON_MOVED_TABLES[:-1], *ON_THE_REST]
    with held_at(lab, "drained") as (cutover, _):
        assert accepted(lab.target, writes, app) == [] and refusal(lab.target).endswith("Connect to the old one.")
        assert lab.api.status().paused_seconds > 0
        cutover.terminate()
        assert cutover.wait(60) > 0
    assert accepted(lab.target, writes, app) == writes and takes_writes(lab.source)
    lab.api.drop()
    assert lab.target.rows("SELECT FROM pg_namespace WHERE nspname ~ '^pgsub'") == []


def test_an_interrupted_cutover_says_that_it_is_undone_and_warns_of_no_slot(lab):
    shop(lab)
    with held_at(lab, "drained", "--reverse") as (cutover, _):
        cutover.send_signal(signal.SIGINT)
        said = cutover.communicate(timeout=60)[0]
    assert cutover.returncode == 130 and "is undone" in said and "keeps WAL wherever" not in said
    assert takes_writes(lab.source)


def test_the_database_that_is_left_is_read_only_and_says_where_to_go(lab):
    lab.source.sql(f"ALTER DATABASE {lab.source.name} SET default_transaction_read_only = off")
    shop(lab)
    lab.api.cutover(reverse=True)
    assert accepted(lab.source, ["SELECT nextval('ticket')", *ON_THE_REST]) == []
    assert refusal(lab.source).endswith("Connect to the new one.") and lab.target.column(SETTINGS) == []
    picky = pgsub.Subscriber(f"{lab.source.conninfo} target_session_attrs=read-write", lab.target.conninfo)
    with lab.source.connect() as reader:
        picky.rollback()
        with pytest.raises(psycopg.errors.AdminShutdown):  # or it would stay read-only
            reader.execute("SELECT")
    assert refusal(lab.target).endswith("Connect to the old one.")
    assert lab.source.column(SETTINGS) == ["default_transaction_read_only=off"]
    lab.api.drop(lift_fence=True)
    assert lab.target.column(SETTINGS) == []


def test_a_plain_role_that_leaves_a_table_behind_refuses_the_rows_of_a_new_partition(lab):
    as_plain_role(lab, role := "leaver")
    lab.source.sql(SHOP, "CREATE TABLE stay ()", user=role)
    lab.start("--exclude-table", "stay")
    lab.api.cutover()
    lab.source.sql("CREATE TABLE event_2 PARTITION OF event FOR VALUES IN (2)", user=role)
    assert accepted(lab.source, ["INSERT INTO event_2 VALUES (2)", "INSERT INTO event VALUES (2)"], role) == []
    lab.api.drop(lift_fence=True)
    assert lab.source.rows("SELECT FROM pg_trigger WHERE NOT tgisinternal") == []


@pytest.mark.long
def test_large_objects_that_would_stay_open_must_be_accepted(make_lab):
    lab = make_lab(14)
    as_plain_role(lab, role := "archivist")
    lab.source.sql("SELECT lo_from_bytea(4242, 'old')", user=role)
    lab.start()
    assert "writes to large objects" in lab.cli("cutover", "--yes", code=3).stderr
    assert lab.api.cutover(accept_differences=True).outcome == "done"


def test_a_sequence_goes_back_only_from_a_value_that_the_source_has_had(lab):
    lab.source.sql(SHOP, "CREATE SEQUENCE drawn; CREATE SEQUENCE restarted; SELECT setval('ticket', 50)")
    lab.start()
    with held_at(lab, "prepared") as (cutover, _):
        cutover.terminate()
        cutover.wait(60)
    lab.source.sql("SELECT setval('ticket', 5), nextval('drawn'), nextval('restarted')")
    lab.target.sql("SELECT setval('drawn', 70); ALTER SEQUENCE restarted RESTART 900")
    lab.api.cutover()
    assert lab.target.rows("SELECT nextval('ticket'), nextval('drawn'), nextval('restarted')") == [(6, 71, 900)]


@pytest.mark.parametrize("point", ["finishing", "decided"])
def test_a_sequence_that_an_early_client_has_drawn_from_is_not_set_back(lab, point):
    shop(lab)
    with lab.source.connect() as late, held_at(lab, point) as (_, go_on):
        lab.target.sql("SELECT nextval('ticket') FROM generate_series(1, 3)")
        late.execute("SELECT nextval('ticket')")
        assert go_on()[0] == 0
    assert lab.target.value("SELECT nextval('ticket')") == 4


@pytest.mark.parametrize("survivor", ["runner", "watchdog", "next command"])
def test_any_survivor_finishes_a_decided_cutover(lab, survivor):
    held_back = """CREATE FUNCTION f() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NULL; END';
                   CREATE TRIGGER g AFTER INSERT ON item EXECUTE FUNCTION f(); ALTER TABLE item ENABLE ALWAYS TRIGGER g"""
    shop(lab, more=f"{held_back}; INSERT INTO cache VALUES (7); SELECT lo_from_bytea(4243, 'same')")
    with held_at(lab, "prepared") as (cutover, _):
        lab.source.sql(INSERT, "SELECT setval('ticket', 7), lo_put(4242, 0, 'new')")
        copied_by = lab.target.value("SELECT xmin::text FROM pg_largeobject WHERE loid = 4243")
        lab.arm("cutover_decided", "pause")
        lab.release("cutover_prepared")
        lab.hit("cutover_decided")
        decided_at = time.monotonic()
        if survivor != "runner":
            lab.stop(signal.SIGKILL)
        waited = time.monotonic() - decided_at
        cutover.kill() if survivor == "watchdog" else kill_with_watchdog(cutover)
    lab.release("cutover_decided")
    if survivor != "next command":
        until(lambda: takes_writes(lab.target) and lab.slots() == [])
    assert lab.json("cutover", "--yes")["pause_seconds"] > waited and not takes_writes(lab.source)
    facts = """SELECT nextval('ticket'), lo_get(4242), (TABLE cache), (SELECT count(*) FROM stock),
                      (SELECT array_agg(tgname::text) FROM pg_trigger WHERE NOT tgisinternal),
                      (SELECT xmin::text FROM pg_largeobject WHERE loid = 4243)"""
    assert lab.target.rows(facts) == [(8, b"new", 7, 2, ["g"], copied_by)]


@pytest.mark.long
def test_a_cutover_that_is_suspended_after_its_decision_is_finished_and_then_says_so(lab):
    shop(lab)
    with held_at(lab, "decided", "--max-pause", "4") as (cutover, go_on):
        cutover.send_signal(signal.SIGSTOP)
        until(lambda: takes_writes(lab.target), seconds=30)
        cutover.send_signal(signal.SIGCONT)
        code, said = go_on()
    assert code == 0 and "\ndone" in said


@pytest.mark.long
def test_a_target_that_stalls_after_the_decision_is_tried_again(lab):
    shop(lab)
    with Proxy(lab.target.server.port) as proxy:
        lab.stop()
        lab.env |= {"PGSUB_TARGET": f"{lab.target.conninfo} port={proxy.port} connect_timeout=2"}
        with held_at(lab, "decided") as (cutover, _):
            proxy.stalled = True
            lab.release("cutover_decided")
            assert "writes have been paused for" in lab.cli("status", code=1).stderr
            next(line for line in cutover.stdout if "writes have been paused for" in line)
            proxy.stalled = False
            assert cutover.wait(60) == 0 and takes_writes(lab.target)


@pytest.mark.long
def test_a_decided_cutover_that_cannot_be_finished_is_undone(lab):
    shop(lab)
    killed_alone(lab, "decided")
    with lab.target.holding("TABLE cache"):
        lab.run()
        until(lambda: takes_writes(lab.source))
    lab.source.sql(INSERT)
    lab.assert_equal()


def test_nothing_is_fenced_without_a_watchdog(lab):
    shop(lab)
    with held_at(lab, "prepared") as (cutover, go_on):
        (watchdog,) = processes.workers(cutover.pid)
        os.kill(watchdog, signal.SIGKILL)
        code, said = go_on()
    assert code == 1 and "watchdog cannot start" in said and "fencing" not in said


@pytest.mark.parametrize("command", [("run", "--set-replica-identity"), ("cutover", "--yes")])
@pytest.mark.long
def test_a_command_that_is_suspended_while_it_alters_a_table_does_not_keep_it_locked(lab, command):
    lab.source.sql("CREATE TABLE visit (page text)")
    if command[0] == "cutover":
        lab.start("--set-replica-identity")
    for mode in ("ROW EXCLUSIVE", "SHARE UPDATE EXCLUSIVE"):  # which keep it at its second lock, and at its first
        with lab.source.holding(f"LOCK visit IN {mode} MODE"):
            process = lab.spawn(*command)
            lab.runners.append(process)
            until(lambda: lab.source.rows("SELECT FROM pg_locks WHERE relation = 'visit'::regclass AND NOT granted"))
            os.killpg(process.pid, signal.SIGSTOP)
        lab.source.sql(
            "SET lock_timeout = '20s'; ALTER TABLE visit SET (fillfactor = 90); ALTER TABLE visit RESET (fillfactor); LOCK visit"
        )
        os.killpg(lab.runners.pop().pid, signal.SIGKILL)
        process.wait()
        lab.source.sql("DROP TRIGGER IF EXISTS pgsub_fence_default ON visit")
        if command[0] == "run":
            lab.api.drop()


@pytest.mark.parametrize("flags", [(), ("--follow-ddl",), ("--set-replica-identity",)])
@pytest.mark.long
def test_a_table_that_loses_its_key_takes_updates_and_is_equal_again_with_the_next(lab, flags):
    lab.source.sql("CREATE TABLE item (id int PRIMARY KEY, n int NOT NULL); INSERT INTO item VALUES (1, 1), (2, 2)")
    lab.start(*flags)
    lab.source.sql("ALTER TABLE item DROP CONSTRAINT item_pkey")

    def updates():
        return not subprocess.run(
            [lab.source.server.bin / "psql", "-Xc", "UPDATE item SET n = -n", lab.source.conninfo], capture_output=True
        ).returncode

    until(updates, seconds=30)
    if "--set-replica-identity" not in flags:
        until(lambda: "public.item has no replica identity" in lab.problems())
    lab.source.sql(
        "INSERT INTO item VALUES (3, 3)", "ALTER TABLE item ADD PRIMARY KEY (n)", "DELETE FROM item WHERE id = 1"
    )
    lab.assert_equal()
    assert lab.api.cutover().outcome == "done"
    lab.assert_same_database()


@pytest.mark.parametrize("flags", [("--no-copy-data",), pytest.param((), marks=pytest.mark.long)])
def test_a_lost_key_costs_the_target_none_of_its_own_rows_or_values(lab, flags):
    lab.source.sql("CREATE TABLE item (id int PRIMARY KEY)")
    lab.target.sql("CREATE TABLE item (id int PRIMARY KEY, note text); INSERT INTO item VALUES (-1, 'mine')")
    lab.start(*flags)
    lab.source.sql("INSERT INTO item VALUES (1)", "ALTER TABLE item DROP CONSTRAINT item_pkey")
    until(lambda: "has lost its key" in lab.log)
    lab.source.sql("UPDATE item SET id = 2", "ALTER TABLE item ADD PRIMARY KEY (id)", "INSERT INTO item VALUES (3)")
    lab.api.wait(60)
    assert lab.target.rows("TABLE item ORDER BY 1") == [(-1, "mine"), (2, None), (3, None)]


def test_dropping_an_earlier_move_leaves_the_fence_of_the_next(lab, make_lab):
    lab.source.sql("CREATE TABLE item (id int PRIMARY KEY)")
    lab.api.migrate(reverse=True)
    onward = pgsub.Subscriber(lab.target.conninfo, make_lab().target.conninfo)
    onward.migrate()
    lab.api.drop(lift_fence=True)
    assert takes_writes(lab.source) and not takes_writes(lab.target)
    onward.drop()


def test_drop_leaves_a_live_cutover_alone_and_finishes_a_decided_one(lab):
    shop(lab, more="INSERT INTO cache VALUES (7)")
    with held_at(lab, "decided") as (cutover, _):
        assert "is at work" in lab.cli("drop", "--yes", code=3).stderr
        lab.stop(signal.SIGKILL)
        kill_with_watchdog(cutover)
    assert lab.api.drop().fenced and lab.target.column("TABLE cache") == [7] and takes_writes(lab.target)


def test_clients_that_a_runner_could_not_switch_are_reported_until_they_are(lab):
    shop(lab)
    switch = "--switch-command", f"touch {lab.folder / 'switched'}"
    with held_at(lab, "decided", *switch) as (cutover, _):
        kill_with_watchdog(cutover)
    until(lambda: takes_writes(lab.target) and lab.slots() == [])
    lab.cli("cutover", "--rehearse", *switch)
    assert "have not been switched" in lab.problems() and not (lab.folder / "switched").exists()
    lab.cli("cutover", "--yes", *switch)
    assert lab.api.status().healthy and (lab.folder / "switched").exists()


def test_a_target_that_is_read_only_stops_the_move_until_the_advice_is_taken(lab):
    lab.source.sql("CREATE TABLE item (id int PRIMARY KEY)")
    lab.target.sql(f"ALTER DATABASE {lab.target.name} SET default_transaction_read_only = on")
    said = lab.cli("migrate", "--yes", code=3).stderr
    assert takes_writes(lab.source)
    lab.target.sql(INSIST, re.findall(r"Run on the target: (.*?;)", said)[-1])
    assert lab.api.migrate().outcome == "done" and takes_writes(lab.target)


def test_a_database_whose_tables_have_all_moved_under_other_names_is_closed(lab):
    lab.source.sql("CREATE TABLE item (id serial PRIMARY KEY)")
    lab.target.sql("CREATE SCHEMA s; CREATE TABLE s.item (id serial PRIMARY KEY)")
    lab.start("--map-schema", "public=s")
    lab.api.cutover()
    assert accepted(lab.source, ["SELECT nextval('item_id_seq')"]) == []


def test_a_rollback_spares_another_application_of_the_new_database(lab):
    lab.source.sql("CREATE TABLE item (id int PRIMARY KEY)")
    lab.target.sql("CREATE UNLOGGED TABLE theirs (id int); CREATE SEQUENCE their_ids; SELECT lo_from_bytea(777, 'own')")
    their_writes = ["INSERT INTO theirs VALUES (nextval('their_ids'))", "ALTER TABLE theirs ADD more int"]
    lab.start()
    with held_at(lab, "drained", "--reverse") as (_, go_on):
        assert accepted(lab.target, their_writes) == their_writes and go_on()[0] == 0
    assert lab.api.rollback().outcome == "done" and accepted(lab.target, their_writes) == their_writes
    assert lab.source.rows("SELECT FROM pg_largeobject_metadata") == [] and not takes_writes(lab.target)


def test_a_large_object_that_has_stayed_in_use_can_be_kept_by_a_rollback(lab):
    lab.source.sql("CREATE TABLE item (id int PRIMARY KEY); CREATE TABLE stay (); SELECT lo_from_bytea(7, 'old')")
    lab.api.migrate(exclude_tables=["stay"], reverse=True)
    lab.source.sql("SELECT lo_put(7, 0, 'new')")
    with pytest.raises(pgsub.Blocked, match="they differ: 7"):
        lab.api.rollback()
    assert lab.api.rollback(accept_differences=True).outcome == "done"
    assert lab.source.value("SELECT lo_get(7)") == b"new"


@pytest.mark.parametrize("major", [13, pytest.param(18, marks=pytest.mark.long)])
def test_a_plain_role_moves_with_a_way_back_and_refuses_a_partition_of_a_client_that_insists(make_lab, major):
    lab = make_lab(major, major)
    as_plain_role(lab, role := f"insisted_{major}")
    lab.source.sql(SHOP, "SELECT lo_unlink(4242)", user=role)
    assert lab.api.migrate(reverse=True).outcome == "done"
    late = "SET TRANSACTION READ WRITE; CREATE TABLE e2 PARTITION OF event FOR VALUES IN (2); INSERT INTO e2 VALUES (2)"
    assert accepted(lab.source, [late], role) == []


def test_a_circle_and_the_cutover_of_a_database_that_is_fed_are_refused(lab, make_lab):
    lab.source.sql("CREATE TABLE item (id int PRIMARY KEY)")
    lab.start()
    swapped = "--source", lab.target.conninfo, "--target", lab.source.conninfo
    for command in ("check", "run"):
        said = lab.cli(command, *swapped, "--name", "back", code=3)
        assert "round in a circle: public.item" in said.stdout + said.stderr
    onward = make_lab()
    onward.source, unused = lab.target, onward.source
    onward.start()
    assert "pgsub subscription default would write past the fence" in onward.cli("cutover", "--yes", code=3).stderr
    lab.api.cutover()
    assert onward.api.cutover().outcome == "done"
    onward.api.drop()
    onward.source = unused


@pytest.mark.long
def test_a_built_in_subscription_that_closes_a_circle_later_stops_the_runner(lab):
    lab.source.sql("CREATE TABLE item (id int PRIMARY KEY)")
    runner = lab.start()
    lab.target.sql("CREATE PUBLICATION back FOR TABLE item")
    slot = f"back_{lab.target.name}"
    lab.source.sql(
        f"CREATE SUBSCRIPTION {slot} CONNECTION '{lab.target.conninfo}' PUBLICATION back WITH (copy_data = false)"
    )
    try:
        assert runner.wait(60) == 3 and "round in a circle" in lab.log
        lab.cli("run", code=3)
    finally:
        lab.source.sql(f"DROP SUBSCRIPTION {slot}")


def test_a_source_is_cut_over_to_one_target_only(lab, make_lab):
    lab.source.sql("CREATE TABLE item (id int PRIMARY KEY)")
    lab.start()
    second = "--target", make_lab().target.conninfo, "--name", "second"
    lab.cli("run", "--endpos", "now", *second)
    lab.api.cutover()
    assert "fenced by the move named default" in lab.cli("cutover", "--yes", *second, code=3).stderr


@pytest.mark.parametrize(
    ("phases", "whole"),
    [
        (["done", "closed", "reversed"], "closed"),
        (["done", "reversed"], "reversed"),
        (["done", None], None),
        (["done", "done"], "done"),
    ],
)
def test_a_server_is_done_only_when_all_its_databases_are(phases, whole):
    assert (
        merged("default", {str(n): pgsub.Status("default", cutover=each) for n, each in enumerate(phases)}).cutover
        == whole
    )
