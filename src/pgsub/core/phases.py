"""The phases of a cutover, and what a command does about one that it finds unfinished.

A cutover's state has two parts. The target stores the phase, and the source holds the fence that decides.

    phase      fence     what has happened
    prepared   down      every table has a fence's trigger on both sides, which lets all writes through
    fenced     leased    the source refuses writes until a deadline on its own clock, and the target until `done`
    drained    leased    the target has every commit
    closed     leased    the apply worker applies nothing more
    reversed   leased    the slot of the reverse subscription exists
    (same)     decided   one commit on the source has made the fence permanent
    done       decided   one commit on the target has finished it, and has lifted the target's fence

A lease runs out by itself, so the fence may be found down in any phase. No target commits `done` before the decision,
so a lease may be lifted by anyone who reaches the source. After the decision only the target knows whether it is done.
"""

from enum import StrEnum, auto


class Phase(StrEnum):
    PREPARED = auto()
    FENCED = auto()  # stored before the fence is raised, so that no fence stands without it
    DRAINED = auto()
    CLOSED = auto()
    REVERSED = auto()
    DONE = auto()

    @property
    def closed(self) -> bool:
        return self in (Phase.CLOSED, Phase.REVERSED, Phase.DONE)


class Fence(StrEnum):
    DOWN = auto()
    LEASED = auto()
    DECIDED = auto()


class Standing(StrEnum):
    """What a phase and a fence mean together."""

    OPEN = auto()  # the source takes writes, and the stream runs
    ABANDONED = auto()  # nothing is decided: undo it, and start over
    DECIDED = auto()  # go forward. To undo it, first make sure on the target that no commit of `done` is on its way.
    DONE = auto()  # nothing undoes it
    FOREIGN = auto()  # the fence is that of an earlier move, and not this cutover's to lift


PAUSED = (Phase.FENCED, Phase.DRAINED, Phase.CLOSED, Phase.REVERSED)

# The phases from which each may be entered. None is no cutover, which undoing one leads back to.
ENTERED_FROM: dict[Phase | None, tuple[Phase | None, ...]] = {
    None: (None, Phase.PREPARED, *PAUSED),
    Phase.PREPARED: (None, Phase.PREPARED),
    Phase.FENCED: (Phase.PREPARED,),
    Phase.DRAINED: (Phase.FENCED,),
    Phase.CLOSED: (Phase.DRAINED,),
    Phase.REVERSED: (Phase.CLOSED,),
    Phase.DONE: (Phase.CLOSED, Phase.REVERSED),
}

_STANDINGS: dict[tuple[Phase | None, ...], dict[Fence, Standing]] = {
    (None, Phase.PREPARED): {
        Fence.DOWN: Standing.OPEN,
        Fence.LEASED: Standing.ABANDONED,
        Fence.DECIDED: Standing.FOREIGN,
    },
    PAUSED: {
        Fence.DOWN: Standing.ABANDONED,
        Fence.LEASED: Standing.ABANDONED,
        Fence.DECIDED: Standing.DECIDED,
    },
    (Phase.DONE,): dict.fromkeys(Fence, Standing.DONE),
}


def standing(phase: Phase | None, fence: Fence) -> Standing:
    return next(row[fence] for phases, row in _STANDINGS.items() if phase in phases)


def pause(reverse: bool) -> list[Phase]:
    """The phases between the raising of the fence and the decision, in order."""
    return [phase for phase in PAUSED if reverse or phase is not Phase.REVERSED]
