"""Which tests `--quick` runs: the short ones, those that hold a guarantee, and a share of the rest that rotates."""

import re
import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[1]
TURNS = 8


def cited():
    """The names of the tests and of the files in docs/guarantees.md."""
    return set(re.findall(r"`(test_\w+(?:\.py)?)`", (ROOT / "docs" / "guarantees.md").read_text()))


def turn_of_the_commit():
    """It goes by the commit's contents, so a rebase that changes nothing keeps it. Outside a clone it is 0."""
    tree = subprocess.run("git rev-parse HEAD^{tree}", shell=True, cwd=ROOT, capture_output=True, text=True)
    return 0 if tree.returncode else int(tree.stdout, 16) % TURNS


def quick(items, turn):
    always = cited()
    rotating = [
        item
        for item in items
        if item.get_closest_marker("again")
        or (item.get_closest_marker("long") and always.isdisjoint({item.originalname, item.path.name}))
    ]
    left_out = set(rotating) - set(rotating[turn::TURNS])
    return [item for item in items if item not in left_out]
