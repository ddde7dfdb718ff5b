"""What the source stops showing to a role, the target stops showing before any later row."""

import threading
from contextlib import contextmanager, suppress

import psycopg
import pytest
from lab import until

LETTERS = """CREATE TABLE letter (id int PRIMARY KEY, reader text, body text) {partitioned};
             INSERT INTO letter VALUES (1, '{ann}', 'for ann'); GRANT SELECT ON letter TO {ann};"""
PARTITIONED = "PARTITION BY HASH (id); CREATE TABLE part PARTITION OF letter FOR VALUES WITH (MODULUS 1, REMAINDER 0)"
OWN = "ALTER TABLE letter ENABLE ROW LEVEL SECURITY; CREATE POLICY own ON letter USING (reader = current_user);"
SECRET = "INSERT INTO letter VALUES (2, 'bob', 'for bob');"
CLOSINGS = {
    "revoke": ("", "REVOKE SELECT ON letter FROM {ann};", None),
    "to a column": ("", "REVOKE SELECT ON letter FROM {ann}; GRANT SELECT (id) ON letter TO {ann};", None),
    "row security": ("", OWN, ["for ann"]),
    "altered policy": (
        OWN.replace("reader = current_user", "true"),
        "ALTER POLICY own ON letter USING (id = 1);",
        ["for ann"],
    ),
    "restriction": (
        OWN.replace("reader = current_user", "true"),
        "CREATE POLICY few ON letter AS RESTRICTIVE USING (id = 1);",
        ["for ann"],
    ),
}
MODES = pytest.mark.parametrize("flags", [(), ("--follow-ddl",)], ids=["default", "followed"])


@pytest.fixture
def ann(lab):
    lab.both(f"CREATE ROLE ann_{lab.source.name} LOGIN")
    return f"ann_{lab.source.name}"


def reads(lab, role):
    with lab.target.connect(role) as conn, suppress(psycopg.errors.InsufficientPrivilege):
        return [body for (body,) in conn.execute("SELECT body FROM letter ORDER BY id")]
    return None


@contextmanager
def all_that_is_read(lab, role):
    seen, over = set(), threading.Event()

    def read():
        with lab.target.connect(role) as conn:
            while not over.wait(0.002):
                with suppress(psycopg.errors.InsufficientPrivilege):
                    seen.update(body for (body,) in conn.execute("SELECT body FROM letter", prepare=False))

    thread = threading.Thread(target=read)
    thread.start()
    try:
        yield seen
    finally:
        over.set()
        thread.join()


@MODES
@pytest.mark.parametrize("closing", CLOSINGS)
@pytest.mark.parametrize("partitioned", ["", PARTITIONED], ids=["plain", "partitioned"])
@pytest.mark.long
def test_a_row_written_after_its_table_was_closed_is_never_shown(lab, ann, partitioned, closing, flags):
    before, change, afterwards = CLOSINGS[closing]
    lab.source.sql(LETTERS.format(ann=ann, partitioned=partitioned) + before)
    lab.start(*flags)
    lab.source.sql("UPDATE letter SET id = id")  # so that the stream has described the table already
    lab.wait()
    with all_that_is_read(lab, ann) as seen:
        lab.source.sql(change.format(ann=ann) + SECRET)
        lab.wait()
    assert "for bob" not in seen
    assert reads(lab, ann) == afterwards
    assert lab.target.value("SELECT count(*) FROM letter") == 2


def test_a_grant_that_only_the_target_has_stays(lab, ann):
    lab.both(f"CREATE ROLE analyst_{ann} LOGIN")
    lab.source.sql(LETTERS.format(ann=ann, partitioned=""))
    lab.start()
    lab.target.sql(f"GRANT SELECT ON letter TO analyst_{ann}")
    lab.source.sql(f"REVOKE SELECT ON letter FROM {ann};" + SECRET)
    lab.wait()
    assert (reads(lab, ann), reads(lab, f"analyst_{ann}")) == (None, ["for ann", "for bob"])


def test_a_new_copy_is_not_shown_to_a_role_that_has_lost_its_grant(lab, ann):
    lab.source.sql(LETTERS.format(ann=ann, partitioned=""))
    lab.start()
    lab.stop()
    lab.source.sql(f"REVOKE SELECT ON letter FROM {ann};" + SECRET)
    lab.cli("resync", "letter", "--yes")
    with all_that_is_read(lab, ann) as seen:
        lab.start()
    assert "for bob" not in seen
    assert reads(lab, ann) is None


def test_a_policy_that_the_target_cannot_have_yet_keeps_the_table_closed_until_cutover(lab, ann):
    lab.source.sql(LETTERS.format(ann=ann, partitioned=""))
    lab.start()
    lab.source.sql("CREATE FUNCTION me() RETURNS text LANGUAGE sql STABLE AS 'SELECT current_user::text'")
    lab.source.sql(OWN.replace("current_user", "me()") + SECRET)
    lab.wait()
    assert reads(lab, ann) == []
    lab.cli("cutover", "--yes")
    assert reads(lab, ann) == ["for ann"]


def test_a_cutover_drops_what_was_carried_early_and_is_gone_since(lab, ann):
    lab.source.sql(LETTERS.format(ann=ann, partitioned=""))
    lab.start()
    lab.source.sql(OWN + SECRET)
    lab.wait()
    lab.source.sql("DROP POLICY own ON letter; ALTER TABLE letter DISABLE ROW LEVEL SECURITY")
    lab.cli("cutover", "--yes")
    assert reads(lab, ann) == ["for ann", "for bob"]
    assert lab.target.value("SELECT count(*) FROM pg_policy") == 0


@MODES
def test_a_table_is_closed_while_one_that_its_policy_reads_is_copied_again(lab, ann, flags):
    lab.source.sql(
        LETTERS.format(ann=ann, partitioned="") + SECRET,
        f"CREATE TABLE hidden (id int PRIMARY KEY); INSERT INTO hidden VALUES (2); GRANT SELECT ON hidden TO {ann}",
        OWN.replace("reader = current_user", "id NOT IN (TABLE hidden)"),
    )
    lab.start(*flags)
    lab.arm("datasync_stored", "pause")
    lab.cli("resync", "hidden", "--yes")
    lab.hit("datasync_stored")
    assert not reads(lab, ann)
    lab.release("datasync_stored")
    lab.wait()
    assert reads(lab, ann) == ["for ann"]


def test_a_policy_that_is_dropped_while_row_security_is_off_does_not_come_back(lab, ann):
    everything = "CREATE POLICY everything ON letter USING (true)"
    lab.source.sql(LETTERS.format(ann=ann, partitioned="") + OWN + everything)
    lab.start()
    lab.source.sql("ALTER TABLE letter DISABLE ROW LEVEL SECURITY; DROP POLICY everything ON letter")
    lab.source.sql("UPDATE letter SET id = id")
    lab.wait()
    lab.source.sql("ALTER TABLE letter ENABLE ROW LEVEL SECURITY;" + SECRET)
    lab.wait()
    assert reads(lab, ann) == ["for ann"]


def test_a_run_with_an_end_opens_what_it_has_closed(lab, ann):
    lab.source.sql(LETTERS.format(ann=ann, partitioned=""))
    lab.cli("run", "--endpos", "now")
    lab.source.sql(OWN + SECRET)
    with lab.source.writing("UPDATE letter SET id = id"):
        lab.cli("run", "--endpos", "now")
    assert reads(lab, ann) == ["for ann"]


def test_a_schemas_usage_is_revoked_without_any_row(lab, ann):
    lab.source.sql(LETTERS.format(ann=ann, partitioned=""))
    lab.start()
    lab.source.sql("REVOKE USAGE ON SCHEMA public FROM PUBLIC")
    until(lambda: not lab.target.value("SELECT has_schema_privilege(%s, 'public', 'USAGE')", ann))


MOVES = {
    "detached": (PARTITIONED, "ALTER TABLE letter DETACH PARTITION part;", "part", []),
    "disinherited": (
        "; CREATE TABLE heir (PRIMARY KEY (id)) INHERITS (letter)",
        "ALTER TABLE heir NO INHERIT letter;",
        "heir",
        ["for ann"],
    ),
    "private schema": ("", "CREATE SCHEMA vault; ALTER TABLE letter SET SCHEMA vault;", "vault.letter", None),
}


@pytest.mark.parametrize("move", MOVES)
@pytest.mark.parametrize("by_hand", [True, False], ids=["by hand", "by cutover"])
@pytest.mark.long
def test_a_table_that_has_moved_is_not_read_in_its_former_place(lab, ann, move, by_hand):
    partitioned, change, table, afterwards = MOVES[move]
    lab.source.sql(LETTERS.format(ann=ann, partitioned=partitioned))
    lab.start()
    lab.source.sql(change + SECRET.replace("letter", table))
    lab.cli("wait", code=3)
    until(lambda: lab.target.value("SELECT count(*) FROM letter") == 2)
    assert reads(lab, ann) is None
    if by_hand:
        lab.target.sql(change)
    else:
        lab.cli("cutover", "--yes")
    root = table if afterwards is None else "letter"
    until(lambda: lab.target.value("SELECT has_table_privilege(%s, %s, 'SELECT')", ann, root))
    assert afterwards is None or reads(lab, ann) == afterwards
