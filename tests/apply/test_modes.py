"""The engine's table of modes, with plain values."""

from pgsub.apply.batch_writer import SchemaChange
from pgsub.apply.binding import NeedsText
from pgsub.apply.modes import Mode, Modes, Shortcut
from pgsub.apply.policy import Rejection
from pgsub.pg.protocol.pgoutput import Begin
from pgsub.stream.sequencer import SilentAbort, TooEarly


def test_a_rejection_is_approached_taken_alone_and_then_cleared():
    modes = Modes().after(Rejection(None, Begin(50, 0, 1), None), stored=10)
    assert modes.next(10, 10, 99) == (Mode.ORDINARY, 50)
    assert modes.next(50, 50, 99) == (Mode.SUSPECT, 51)
    assert modes.next(58, 58, 99)[0] is Mode.CLEARED
    assert [each for each in Shortcut if modes.allows(each)] == [Shortcut.STREAMING]


def test_a_rejection_at_the_commit_makes_the_whole_batch_suspect():
    modes = Modes().after(Rejection(None, Begin(50, 0, 1), None, exact=False), stored=10)
    assert modes.next(10, 10, 30) == (Mode.SUSPECT, 30)


def test_a_schema_change_waits_for_the_limit():
    modes = Modes().after(SchemaChange(50), stored=10)
    assert modes.next(10, 10, 99) == (Mode.ORDINARY, 50)
    assert modes.next(50, 50, 50) == (Mode.ORDINARY, 50)
    assert modes.next(50, 50, 99) == (Mode.SCHEMA, 51)


def test_each_failure_gives_up_its_own_shortcut():
    for setback, shortcut in zip((NeedsText(), SilentAbort(), TooEarly()), Shortcut, strict=True):
        assert [each for each in Shortcut if not Modes().after(setback, 0).allows(each)] == [shortcut]
