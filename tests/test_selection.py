import re
from pathlib import Path

import selection


def test_every_test_that_a_guarantee_cites_exists():
    files = list(Path(__file__).parent.rglob("test_*.py"))
    names = {name for file in files for name in (file.name, *re.findall(r"def (test_\w+)", file.read_text()))}
    assert selection.cited()
    assert selection.cited() <= names
