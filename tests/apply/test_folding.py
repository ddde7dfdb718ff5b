"""Folded equals ordered, on a real target."""

import json
import re

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from pgsub.apply.binding import Binding
from pgsub.apply.folded import FoldedWrite
from pgsub.apply.ordered import OrderedWriter
from pgsub.apply.pipeline import Pipeline
from pgsub.apply.policy import Policy, Rejection
from pgsub.apply.segments import Segment
from pgsub.apply.shares import Cut, Unfinished
from pgsub.core.errors import Blocked
from pgsub.model.reading import read_tables
from pgsub.pg.protocol import loop
from pgsub.pg.protocol import pgoutput as pg
from pgsub.pg.sessions import Endpoints
from pgsub.state.shares import Share
from pgsub.state.store import Rel
from pgsub.target.catalog import TableName
from pgsub.write.writer import Writer

keys = st.sampled_from([b"1", b"2", b"3", b"4", b"5", b"6"])
texts = st.sampled_from([None, b"", b"a", b"\\N\t\n"])
steps = st.lists(st.tuples(keys, st.sampled_from("UUUDTMN"), texts, texts, keys), max_size=12)
BEGIN = pg.encode_begin(pg.Begin(1, 0, 1))


def history(rows, steps, full):
    """Messages that a source with these rows could send, as it changes them. A step on a key that it lacks inserts it.

    T leaves a TOAST value out, M moves the row to a free key, and N does both.
    """
    for key, kind, a, b, other in steps:
        old = b"O" + pg.encode_row((key, *rows[key])) if full and key in rows else b""
        old_key = old or b"K" + pg.encode_row((key, None, None))
        if key not in rows:
            rows[key] = (a, b)
            yield b"I\0\0\0\1N" + pg.encode_row((key, a, b))
        elif kind == "D":
            del rows[key]
            yield b"D\0\0\0\1" + old_key
        else:
            toasted = kind in "TN" and rows[key][1] is not None
            new_key = other if kind in "MN" and other not in rows else key
            was = rows.pop(key)
            rows[new_key] = (a, was[1] if toasted else b)
            new = pg.encode_row((new_key, a, pg.UNCHANGED if toasted else b))
            yield b"U\0\0\0\1" + (old if new_key == key else old_key) + b"N" + new


@pytest.mark.parametrize(
    ("definition", "full"),
    [
        ("k int PRIMARY KEY, a text, b text, own text DEFAULT 'new'", False),
        ("k int PRIMARY KEY, a text, b text", True),
        ("k int GENERATED ALWAYS AS IDENTITY PRIMARY KEY, a text, b text, own text DEFAULT 'new'", False),
        ("k int, a text, b text", True),
    ],
)
def test_folded_equals_ordered(lab, definition, full, monkeypatch):
    monkeypatch.setattr("pgsub.apply.folded._SLICE_ROWS", 2)
    lab.target.sql(f"CREATE TABLE t ({definition})")
    with Writer(Endpoints(lab.source.conninfo, lab.target.conninfo, "test"), "test", "UTF8") as writer:
        rel = Rel(*read_tables(writer).values(), TableName("public", "t"), None, False, 0)
        attributes = tuple(pg.Attribute(full or name == b"k", name, 25, -1) for name in (b"k", b"a", b"b"))
        relation = pg.Relation(1, b"public", b"t", pg.Identity.FULL if full else pg.Identity.DEFAULT, attributes)
        binding, pipeline = Binding(writer, rel, relation, writer.describe([rel])[rel.target], False), Pipeline(writer)
        held = []
        moved = []

        def written(rows, write):
            """The table afterwards, or None if the write did not go through."""
            writer.run("BEGIN")
            for key, row in rows.items():
                values = [
                    value and value.decode() if value else value if value is None else "" for value in (key, *row)
                ]
                writer.run(
                    f"INSERT INTO public.t OVERRIDING SYSTEM VALUE VALUES ($1, $2, $3{', $1::int' * ('own' in definition)})",
                    *values,
                )
            try:
                return (
                    writer.rows("SELECT k, textsend(a) AS a, textsend(b) AS b, t::text FROM public.t ORDER BY 1, 4")
                    if write() is not False
                    else None
                )
            except (Blocked, Rejection):
                return None
            finally:
                pipeline.rollback()

        @settings(max_examples=250)
        @given(
            st.dictionaries(keys, st.tuples(texts, texts)), steps, st.sampled_from([None] * 3 + [b"1"]), st.booleans()
        )
        def check(rows, steps, diverged, by_copy):
            messages = list(history(outcome := dict(rows), steps, full))
            expected = None if diverged else sorted((int(k), a, b) for k, (a, b) in outcome.items())
            if diverged:  # the target has a row that the source lacks, or the other way round
                rows = (
                    {k: v for k, v in rows.items() if k != diverged}
                    if diverged in rows
                    else {**rows, diverged: (b"x", b"y")}
                )
            plan = FoldedWrite(0 if by_copy else 100)
            planned = plan.add(binding, messages, all(message.startswith(b"I") for message in messages))
            folded = written(rows, lambda: planned and plan.write(pipeline, []))
            ordered = written(rows, OrderedWriter(pipeline, "test", Policy(), [BEGIN, *messages], {1: binding}).write)
            assert diverged or [row[:3] for row in ordered] == expected
            staying, moving = loop.around_moves(messages, 3, [0])
            assert planned or not staying
            # A folded write that fails is repeated in order.
            assert folded == ordered or (folded is None and (diverged or not planned))
            held.append(folded is not None)
            moved.append(folded is not None and bool(moving))

        check()
        assert held.count(True) > 100
        assert moved.count(True) > 10


@pytest.mark.parametrize("key_type", ["int", "public.code"])
def test_updates_reach_their_rows_by_every_lookup(lab, key_type, monkeypatch):
    for name, value in {"SCANNED_ROWS": 5, "_RANGE_ROWS": 3, "_LIST_ROWS": 2, "_LIST_GAP": 3}.items():
        monkeypatch.setattr(f"pgsub.apply.lookups.{name}", value)
    lab.target.sql(f"CREATE DOMAIN code AS int; CREATE TABLE t (k {key_type} PRIMARY KEY, n int)")
    lab.target.sql("INSERT INTO t SELECT generate_series(-20, 40), -1")
    with Writer(Endpoints(lab.source.conninfo, lab.target.conninfo, "test"), "test", "UTF8") as writer:
        rel = Rel(*read_tables(writer).values(), TableName("public", "t"), None, False, 0)
        attributes = tuple(pg.Attribute(name == b"k", name, 23, -1) for name in (b"k", b"n"))
        relation = pg.Relation(1, b"public", b"t", pg.Identity.DEFAULT, attributes)
        binding, pipeline = Binding(writer, rel, relation, writer.describe([rel])[rel.target], True), Pipeline(writer)
        kinds = []

        @settings(max_examples=150)
        @given(st.lists(st.integers(-20, 41), min_size=15, max_size=60))
        def check(updated):
            rows = ([value.to_bytes(4, signed=True) for value in (k, n)] for n, k in enumerate(updated))
            plan = FoldedWrite(100)
            assert plan.add(binding, [b"U\0\0\0\1N" + pg.encode_row(row) for row in rows], False)
            writer.run("BEGIN")
            try:
                assert plan.write(pipeline, []) == (41 not in updated)  # which the target lacks
                expected = dict.fromkeys(range(-20, 41), -1) | {k: n for n, k in enumerate(updated) if k != 41}
                assert dict(writer.rows("TABLE public.t")) == expected
            finally:
                pipeline.rollback()
            kinds.append({re.search(rb">=|ANY \(+\w+", each.sql)[0] for each, count in plan.changes.steps if count})

        check()
        assert kinds.count({b">=", b"ANY ((SELECT", b"ANY (ARRAY"}) > 20


@pytest.mark.parametrize("second_index", ["", "UNIQUE"])
def test_any_committed_shares_and_then_the_rest_equal_ordered(lab, second_index):
    """The rest is written change by change and from segments that are cut elsewhere, as it may be after a crash."""
    lab.target.sql(f"CREATE TABLE t (k int PRIMARY KEY, a text {second_index}, b text)")
    with Writer(Endpoints(lab.source.conninfo, lab.target.conninfo, "test"), "test", "UTF8") as writer:
        rel = Rel(*read_tables(writer).values(), TableName("public", "t"), None, False, 0)
        attributes = tuple(
            pg.Attribute(name == b"k", name, 23 if name == b"k" else 25, -1) for name in (b"k", b"a", b"b")
        )
        relation = pg.Relation(1, b"public", b"t", pg.Identity.DEFAULT, attributes)
        binding, pipeline = Binding(writer, rel, relation, writer.describe([rel])[rel.target], False), Pipeline(writer)
        divided = []

        def in_order(messages):
            OrderedWriter(pipeline, "test", Policy(), [BEGIN, *messages], {1: binding}).write()

        def folded(messages):
            plan = FoldedWrite(100)
            if plan.add(binding, messages, False):
                assert plan.write(pipeline, [])
            else:
                in_order(messages)

        def written(*writes):
            """The table afterwards, or None if a write did not go through."""
            writer.run("BEGIN; INSERT INTO public.t SELECT generate_series(1, 4)")
            try:
                for write, messages in writes:
                    write(messages)
                return writer.rows("TABLE public.t ORDER BY k")
            except (Blocked, Rejection):
                return None
            finally:
                pipeline.rollback()

        values = st.sampled_from([None, b"a", b"b", b"c"])
        some_steps = st.lists(
            st.tuples(keys, st.sampled_from("UUUUUUUDDTM"), values, texts, keys), min_size=2, max_size=6
        )

        @settings(max_examples=400)
        @given(some_steps, st.integers(2, 4), st.sets(st.integers(0, 3), min_size=1), st.integers(0, 6))
        @example(
            [(b"1", "U", b"a", None, b"1"), (b"1", "U", b"b", None, b"1"), (b"2", "U", b"a", None, b"1")], 2, {0}, 0
        )
        def check(steps, writers, committed, cut_at):
            messages = list(history({b"%d" % k: (None, None) for k in range(1, 5)}, steps, False))
            expected = written((in_order, messages))
            cut = Cut(writers, "utf-8")
            parts = cut.divide(Segment([BEGIN, *messages], {1: messages}), {1: binding}, set(), is_whole_batch=True)
            shares = {number: part[1] for number, part in enumerate(parts) if part}
            if expected is None or any(written((folded, share)) is None for share in shares.values()):
                return  # No source could send this, or one writer would take it.
            stored = [Share(n, writers, json.loads(cut.encode()), [2, 1, 0, 2]) for n in shares.keys() & committed]
            if stored:
                segments = (
                    Segment([BEGIN, *part], {1: part}) for part in (messages[:cut_at], messages[cut_at:]) if part
                )
                rest = [Unfinished.of(stored).missing(each, {1: relation}, "utf-8", False).log[1:] for each in segments]
                done = [(folded, shares[each.number]) for each in stored]
                assert written(*done, *((in_order, part) for part in rest)) == expected
                divided.append(len(stored) < len(shares))

        check()
        assert divided.count(True) > 15


@pytest.mark.long
def test_rows_that_swap_unique_values_are_written_in_small_batches(lab):
    lab.both(
        "CREATE TABLE t (k int PRIMARY KEY, code int UNIQUE); INSERT INTO t SELECT g, g FROM generate_series(1, 10000) g"
    )
    lab.cli("run", "--no-copy-data", "--endpos", "now")
    swap = "UPDATE t SET code = 0 WHERE k = i; UPDATE t SET code = i WHERE k = i + 5000; UPDATE t SET code = i + 5000 WHERE k = i"
    lab.source.sql(f"DO $$ BEGIN FOR i IN 1..5000 LOOP {swap}; COMMIT; END LOOP; END $$")
    lab.cli("run", "--endpos", "now", "--writers", "2")
    assert lab.source.digests() == lab.target.digests()
    assert lab.target.value("SELECT count(DISTINCT xmin::text) FROM t") > 10
