"""The copy slows while a standby of the target falls behind, and never for good."""

import math

import pytest
from cli.test_service import standby_of
from lab import until

from pgsub.pg.sessions import Endpoints
from pgsub.runner import standbys

MB = 1 << 20


def ceilings(lag_at, seconds):
    brake = standbys.Brake()
    found = []
    for at in range(0, seconds, 2):
        brake.look(at, {"near": 0, "far": lag_at(at)}, min(80 * MB, brake.ceiling))
        found.append(brake.ceiling / MB)
    return found


def test_it_slows_until_the_standby_gains_and_ends_once_that_has_caught_up():
    lags = [10, 70, 90, 80, 40, 10]
    assert ceilings(lambda at: lags[at // 2] * MB, 12) == [math.inf, 40, 20, 20, 20, math.inf]


@pytest.mark.parametrize("lag_at", [lambda at: (100 + at) * MB, lambda at: 100 * MB])
def test_a_standby_that_never_gains_costs_little(lag_at):
    found = ceilings(lag_at, 7200)
    assert min(found) == 10 and found.count(math.inf) > 0.89 * len(found)


@pytest.mark.long
def test_a_copy_slows_for_a_standby_and_says_so(make_lab, own_server):
    lab = make_lab(18, own_server())
    lab.source.sql(
        "CREATE TABLE big AS SELECT g AS id, repeat('x', 500) FROM generate_series(1, 40000) g; ALTER TABLE big ADD PRIMARY KEY (id)"
    )
    with standby_of(lab.target.server, lab.target.name) as server:
        standby = lab.target.on(server)
        standby.sql("SELECT pg_wal_replay_pause()")
        lab.run("--max-rate", "500kB")
        lab.reaches("big", "d")
        assert "reading is limited to 500 kB/s" in lab.cli("status").stdout
        lab.target.sql(*["SELECT pg_logical_emit_message(true, '', ''), pg_switch_wal()"] * 6)
        until(lambda: lab.api.status().progress.slowed_for_standby)
        assert "the copy slows for the target's standby standby (pid" in lab.cli("status").stdout

        lab.target.sql("CREATE ROLE plain LOGIN")
        with Endpoints("", lab.target.server.conninfo(lab.target.name, "plain"), "default").target("test") as session:
            assert [name.split()[0] for name in standbys.lags(session)] == ["standby"]

        standby.sql("SELECT pg_wal_replay_resume()")
        until(lambda: "no longer slows" in lab.log)
        lab.api.throttle(0)
        assert "reading is paused" in lab.cli("status").stdout
        lab.api.throttle("none")
        lab.assert_equal()
