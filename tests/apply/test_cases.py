"""The black-box cases in cases/. docs/contributing.md gives their format."""

import re
import shlex
from pathlib import Path

import pytest

CASES, DDL_CASES = (sorted((Path(__file__).parents[1] / folder).glob("*.sql")) for folder in ("cases", "ddl"))
SECTION = re.compile(r"^-- (schema|source|target|start|after|check)$", re.MULTILINE)
OPTION = re.compile(r"^-- (needs|flags|database|compare): (.*)$", re.MULTILINE)

# A trigger that fires on the target makes every segment ordered.
FORCE_ORDERED = """
CREATE FUNCTION public.nothing() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NULL; END';
DO $$ DECLARE t regclass; BEGIN
  FOR t IN SELECT oid FROM pg_class WHERE relkind IN ('r', 'p') AND relnamespace = 'public'::regnamespace LOOP
    EXECUTE format('CREATE TRIGGER nothing AFTER INSERT ON %s EXECUTE FUNCTION public.nothing()', t);
    EXECUTE format('ALTER TABLE ONLY %s ENABLE ALWAYS TRIGGER nothing', t);
  END LOOP;
END $$"""


def pytest_generate_tests(metafunc):
    if "pair" in metafunc.fixturenames:
        first, *others = metafunc.config.getoption("pairs").split(",")
        metafunc.parametrize("pair", [first, *(pytest.param(each, marks=pytest.mark.again) for each in others)])


def play(make_lab, case, pair="18:18", *, before_start="", empty_target=False, env=None):
    text, versions = case.read_text(), [int(major) for major in pair.split(":")]
    options = dict(OPTION.findall(text))
    if int(options.get("needs", 0)) > min(versions):
        pytest.skip("needs a newer server")
    lab = make_lab(*versions, options.get("database", ""))
    lab.env |= env or {}
    _, *parts = SECTION.split(text)
    for section, body in zip(parts[::2], parts[1::2], strict=True):
        if section in ("schema", "source", "after"):
            lab.source.psql(body)
        if section == "target" or (section == "schema" and not empty_target):
            lab.target.psql(body)
        if section == "start":
            lab.target.psql(before_start)
            lab.run(*shlex.split(options.get("flags", "")))
        if section in ("start", "after"):
            lab.wait()
        if section == "check":
            assert set(lab.target.psql(body).splitlines()) == {"t"}
    if options.get("compare") != "no":
        lab.assert_equal()
    assert lab.problems() == ""
    return lab


@pytest.mark.parametrize("case", CASES + DDL_CASES, ids=lambda case: case.stem)
@pytest.mark.long
def test_case(make_lab, case, pair):
    """In an upgrade the target starts empty, where the case allows that."""
    text = case.read_text()
    empty = pair[:2] < pair[3:] and not any(part in text for part in ("-- target", "compare: no", "setval"))
    lab = play(make_lab, case, pair, empty_target=empty)
    assert not empty or lab.api.verify().equal


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.stem)
@pytest.mark.long
def test_case_ordered_and_in_python(make_lab, case):
    play(make_lab, case, before_start=FORCE_ORDERED, env={"PGSUB_PURE_PYTHON": "1"})
