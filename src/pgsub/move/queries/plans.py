"""Reads the JSON of EXPLAIN, and compares two plans. No I/O.

Costs of two servers are only roughly comparable. So a plan is worse only if it also takes another way to the rows.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

Node = dict[str, Any]
TableName = tuple[str, str]

_MOST_LINES = 200
# Versions add and drop these nodes freely, and they change little.
_INCIDENTAL = frozenset(
    ("Memoize", "Materialize", "Hash", "Result", "Gather", "Gather Merge", "Subquery Scan", "Bitmap Heap Scan")
)
_BUFFERS = ("Shared Hit Blocks", "Shared Read Blocks", "Temp Read Blocks", "Temp Written Blocks")
_ROWS = ("Actual Rows", "Rows Removed by Filter", "Rows Removed by Join Filter", "Rows Removed by Index Recheck")


@dataclass(frozen=True)
class Work:
    """What a run has taken. Unlike its time, these do not depend on the load or on a cold cache."""

    buffers: int
    rows: int  # that its nodes have handled

    def exceeds(self, other: "Work", factor: float) -> bool:
        has_more_buffers = self.buffers >= max(factor * other.buffers, other.buffers + 100)
        return has_more_buffers or self.rows >= max(2 * factor * other.rows, other.rows + 10_000)

    def __str__(self) -> str:
        return f"{self.buffers:,} buffers and {self.rows:,} rows"


class Plan:
    def __init__(self, explained: list[Node]) -> None:
        """A rule can make several plans of one statement, or none."""
        self._roots: list[Node] = [each["Plan"] for each in explained if "Plan" in each]
        self._nodes = [each for root in self._roots for each in _walk(root, 0)]
        self.cost: float = sum(root["Total Cost"] for root in self._roots)
        self.milliseconds: float = sum(each.get("Execution Time", 0) for each in explained if "Plan" in each)

    @cached_property
    def way(self) -> list[tuple[str, str]]:
        """Its steps, in which all kinds of scan of one index are the same."""
        return sorted(
            ("", node["Index Name"]) if "Index Name" in node else (node["Node Type"], node.get("Relation Name", ""))
            for _, node in self._nodes
            if node["Node Type"] not in _INCIDENTAL
        )

    @cached_property
    def tables(self) -> set[TableName]:
        return {_table(node) for _, node in self._nodes if "Relation Name" in node}

    @property
    def indexes(self) -> set[str]:
        return {node["Index Name"] for _, node in self._nodes if "Index Name" in node}

    @property
    def read_whole(self) -> set[TableName]:
        return {_table(node) for _, node in self._nodes if node["Node Type"] == "Seq Scan"}

    @property
    def read_by_index_only(self) -> set[TableName]:
        return {_table(node) for _, node in self._nodes if node["Node Type"] == "Index Only Scan"}

    def rows_from(self, table: TableName) -> float:
        """How many rows it expects from scanning a table."""
        scans = (node for _, node in self._nodes if "Relation Name" in node and _table(node) == table)
        return float(sum(node["Plan Rows"] for node in scans))

    def scans_cte(self, name: str) -> bool:
        return any(node.get("CTE Name") == name for _, node in self._nodes)

    @property
    def work(self) -> Work:
        """Heap fetches are left out, since the target is vacuumed only before the cutover."""
        buffers = sum(root.get(kind, 0) for root in self._roots for kind in _BUFFERS)
        fetches = sum(node.get("Heap Fetches", 0) for _, node in self._nodes)
        rows = sum(node.get(kind, 0) * node.get("Actual Loops", 0) for _, node in self._nodes for kind in _ROWS)
        return Work(max(1, buffers - fetches), round(rows))

    @property
    def lines(self) -> list[str]:
        """As EXPLAIN prints it, but with no conditions, since they may hold values."""
        return ["  " * depth + _line(node) for depth, node in self._nodes[:_MOST_LINES]]


def _walk(node: Node, depth: int) -> Iterator[tuple[int, Node]]:
    yield depth, node
    for child in node.get("Plans", ()):
        yield from _walk(child, depth + 1)


def _table(node: Node) -> TableName:
    return node.get("Schema", ""), node["Relation Name"]


def _line(node: Node) -> str:
    words = node.get("Operation") if node["Node Type"] == "ModifyTable" else node["Node Type"]
    index = f" using {node['Index Name']}" if "Index Name" in node else ""
    table = f" on {node['Relation Name']}" if "Relation Name" in node else ""
    return f"{words}{index}{table}  (cost={node['Total Cost']:.0f} rows={node['Plan Rows']:.0f})"
