"""--config reads a command's options from TOML."""

import shlex

import pytest


def test_one_file_serves_several_commands_and_the_command_line_wins(lab, tmp_path):
    lab.source.sql(*(f"CREATE TABLE {name} (id int PRIMARY KEY)" for name in ("a", "b", "c")))
    lab.env["PGSUB_NAME"] = None
    text = """Name = "shop"
              exclude_table = ["b", "c"]
              jobs = 2
              json = true

              [run]
              endpos = "now"
              no-loop = true"""
    (path := tmp_path / "move.toml").write_bytes(b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode())
    assert lab.json("check", "--config", path, "--exclude-table", "b")["tables"] == 2
    lab.cli("run", "--config", path)
    assert lab.target.rows("SELECT subscription, table_name FROM pgsub.subscription_rel") == [("shop", "public.a")]
    assert '"equal": true' in lab.cli("verify", "--config", path).stdout


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("max-rat = '5MB'", "no option max-rat\nHINT: Did you mean max-rate?"),
        ("[check]\nendpos = 'now'", "in [check]: there is no option endpos"),
        ("follow-ddl = 'yes'", "true or false"),
        ("name = ['a']", "text or a number"),
        ("max-rate = 50MB", "not TOML"),
        (None, "cannot read"),
    ],
)
def test_a_mistake_is_named(lab, tmp_path, text, words):
    if text:
        (tmp_path / "move.toml").write_text(text)
    assert words in lab.cli("check", "--config", tmp_path / "move.toml", code=2).stderr


@pytest.mark.long
def test_the_file_of_a_move_does_not_change_verify_or_the_way_back(lab, tmp_path):
    lab.source.sql("CREATE TABLE a (id int PRIMARY KEY, n int); CREATE PUBLICATION mine FOR TABLE a")
    (path := tmp_path / "move.toml").write_text('table = ["a"]')
    lab.cli("run", "--endpos", "now", "--config", path)
    lab.target.sql("ALTER TABLE a ALTER n SET DEFAULT 1")
    lab.cli("verify", "--config", path, code=3)
    lab.cli("drop", "--yes")
    lab.target.sql("DROP TABLE a")

    path.write_text('publication = ["mine"]\nreverse = true')
    lab.env["PGSUB_CONFIG"] = str(path)
    _, *way_back = shlex.split(lab.json("migrate", "--yes")["reverse_command"])
    lab.target.sql("INSERT INTO a VALUES (1)")
    lab.cli(*way_back, "--endpos", "now")
    assert lab.json("rollback", "--yes")["reverse_command"] is None
    assert lab.source.column("SELECT id FROM a") == [1]
