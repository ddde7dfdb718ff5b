"""The decoder, and the compiled row loop against the Python one."""

import os
import random
import struct

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pgsub.core.errors import ProtocolError, Usage
from pgsub.core.lsn import Lsn
from pgsub.pg.protocol import pgoutput as pg
from pgsub.pg.protocol import rows
from pgsub.pg.protocol.walsender import frame

if os.environ.get("CI"):
    import pgsub.pg.protocol._rows as compiled
else:
    compiled = pytest.importorskip("pgsub.pg.protocol._rows", reason="the row loop was not compiled")

WIDTH = 3
MESSAGES = {
    b"B" + struct.pack("!QqI", 5, 6, 7): pg.Begin(5, 6, 7),
    b"C\0" + struct.pack("!QQq", 5, 9, 6): pg.Commit(5, 9, 6),
    b"O" + struct.pack("!Q", 5) + b"node\0": pg.Origin(5, b"node"),
    b"Y\0\0\0\x09s\0mood\0": pg.Type(9, b"s", b"mood"),
    b"R\0\0\0\x09s\0t\0f\0\1\1id\0\0\0\0\x17\xff\xff\xff\xff": pg.Relation(
        9, b"s", b"t", pg.Identity.FULL, (pg.Attribute(True, b"id", 23, -1),)
    ),
    b"I\0\0\0\x09N\0\2nt\0\0\0\1x": pg.RowChange(pg.Kind.INSERT, 9, None, (None, b"x")),
    b"U\0\0\0\x09K\0\1b\0\0\0\0N\0\1u": pg.RowChange(pg.Kind.UPDATE, 9, (b"",), (pg.UNCHANGED,)),
    b"D\0\0\0\x09O\0\0": pg.RowChange(pg.Kind.DELETE, 9, (), None),
    b"T\0\0\0\2\2\0\0\0\x09\0\0\0\x0a": pg.Truncate((9, 10), False, True),
    b"M\1" + struct.pack("!Q", 5) + b"p\0\0\0\0\2hi": pg.Message(True, 5, b"p", b"hi"),
    b"S\0\0\0\7\1": pg.StreamStart(7, True),
    b"c\0\0\0\7\0" + struct.pack("!QQq", 5, 9, 6): pg.StreamCommit(7, pg.Commit(5, 9, 6)),
    b"A\0\0\0\7\0\0\0\x08": pg.StreamAbort(7, 8),
    b"k" + struct.pack("!Qq?", 5, 6, True): pg.Keepalive(5, 6, True),
}


@pytest.mark.parametrize(("data", "message"), MESSAGES.items(), ids=[chr(data[0]) for data in MESSAGES])
def test_a_message_decodes_only_when_whole(data, message):
    assert pg.decode(data) == message
    for damaged in (*(data[:end] for end in range(len(data))), data + b"\0"):
        with pytest.raises(ProtocolError):
            pg.decode(damaged)


def test_lsn():
    assert str(Lsn.parse("1a/00B3748")) == "1A/B3748"
    with pytest.raises(Usage):
        Lsn.parse("16B3748")


values = st.sampled_from([None, pg.UNCHANGED, b"", b"a\tb\\\n\r"]) | st.binary(max_size=4)
row = st.tuples(st.sampled_from([b"1", b"2", b"3"] * 9 + [None, pg.UNCHANGED]), values, values).map(pg.encode_row)
relid = st.sampled_from([1, 1, 2]).map(lambda n: n.to_bytes(4))
change = st.one_of(
    st.builds(lambda r, new: b"I" + r + b"N" + new, relid, row),
    st.builds(lambda r, new: b"U" + r + b"N" + new, relid, row),
    st.builds(lambda r, old, new: b"U" + r + b"O" + old + b"N" + new, relid, row, row),
    st.builds(lambda r, old: b"D" + r + b"K" + old, relid, row),
)


@st.composite
def stream(draw):
    messages = []
    for n, changes in enumerate(draw(st.lists(st.lists(change, max_size=4), max_size=4)), 1):
        messages += [
            pg.encode_begin(pg.Begin(n * 10, n, n)),
            *changes,
            pg.encode_commit(pg.Commit(n * 10, n * 10 + 5, n)),
        ]
    return b"".join(map(frame, messages + draw(st.lists(st.sampled_from(list(MESSAGES)), max_size=2))))


@st.composite
def damage(draw, strategy):
    data = bytearray(draw(strategy))
    for _ in range(draw(st.integers(0, 2))):
        at = draw(st.integers(0, len(data)))
        data[at : at + draw(st.integers(0, 3))] = draw(st.binary(max_size=3) | st.just(b"\xff" * 4))
    return bytes(data)


def outcome(function, *args):
    try:
        return function(*args)
    except ProtocolError:
        return "damaged"


@settings(max_examples=1000)
@given(damage(st.sampled_from(list(MESSAGES)) | change) | st.binary(max_size=40))
def test_damaged_bytes_give_an_error_or_a_message(data):
    assert isinstance(outcome(pg.decode, data), pg.Decoded | str)


@settings(max_examples=1000)
@given(st.lists(change, max_size=6) | st.lists(damage(change), max_size=3), st.sampled_from([[0], [0, 1], [2, 0], []]))
def test_compiled_equals_python_on_rows(messages, columns):
    for name, args in (
        ("census", ()),
        ("fold", (WIDTH, columns)),
        ("around_moves", (WIDTH, columns)),
        ("changes", ({1: (WIDTH, columns)},)),
        ("copy_data", (WIDTH, columns, False)),
        ("copy_data", (WIDTH, columns, True)),
        ("arrays", (WIDTH, columns, [25] * len(columns))),
    ):
        assert outcome(getattr(compiled, name), messages, *args) == outcome(getattr(rows, name), messages, *args)


@pytest.mark.parametrize("seed", range(40))
def test_compiled_fold_sorts_as_python_does(seed):
    """Long runs over keys that differ early, late, in length, or only in their second column."""
    dice = random.Random(seed)
    stems = [b"", dice.randbytes(3), dice.randbytes(20), dice.randbytes(20)][seed % 4 :]
    keys = [[dice.choice(stems) + dice.randbytes(dice.randint(1, 2)) for _ in range(2)] for _ in range(300)]
    present = {}
    messages = []
    for number in range(1500):
        key = dice.choice(keys)[0], dice.choice(keys[:2])[1]
        kind = dice.choice("UUD") if present.setdefault(key, dice.random() < 0.5) else "I"
        present[key] = kind != "D"
        row = pg.encode_insert(1, [*key, b"%d" % number])
        messages.append(kind.encode() + row[1:5] + (b"K" if kind == "D" else b"N") + row[6:])
    net = compiled.fold(messages, 3, [0, 1])
    assert net.updated
    assert net == rows.fold(messages, 3, [0, 1])


@settings(max_examples=600)
@given(damage(stream()), st.integers(0, 50), st.integers(0, 50), st.integers(0, 5))
def test_compiled_equals_python_on_blocks(block, since, limit, room):
    def route(module):
        state = rows.Route(0, limit, room, {1: (since, [])})
        return module.route(block, 0, state), state

    assert outcome(route, compiled) == outcome(route, rows)
    assert outcome(compiled.scan, block, 0) == outcome(rows.scan, block, 0)
    assert outcome(compiled.skip, block, 0, b"BIU") == outcome(rows.skip, block, 0, b"BIU")
    assert outcome(compiled.unstream, block[25:], 0) == outcome(rows.unstream, block[25:], 0)


@pytest.mark.parametrize("module", [rows, compiled])
def test_a_commit_exactly_at_the_handover_position_is_owned(module):
    insert = pg.encode_insert(1, [b"x"])
    block = b"".join(map(frame, [pg.encode_begin(pg.Begin(10, 0, 1)), insert, pg.encode_commit(pg.Commit(10, 15, 0))]))
    for since, expected in ((10, [insert]), (11, [])):
        state = rows.Route(0, 100, 1, {1: (since, [])})
        module.route(block, 0, state)
        assert (state.owned[1][1], state.position) == (expected, 15)
