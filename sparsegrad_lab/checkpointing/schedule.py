"""A schedule is plain data: the order in which a chain's stages run, are stored and are reversed.

Stage i maps x_i to x_(i+1). The newest result is *in hand*, and is lost at the next move unless
it is stored. The moves are:

    forward i    compute x_(i+1) from x_i, which must be in hand or stored
    record i     the same, but also keep what stage i's backward needs
    store i      keep x_i, which must be in hand
    free i       give a stored x_i up
    backward i   reverse stage i: it must be recorded, and every later stage reversed

`simulate` checks a schedule and follows its memory. Nothing here needs torch.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple


class Action(NamedTuple):
    kind: str
    stage: int


@dataclass(frozen=True)
class Stage:
    """What a stage costs. Sizes are in bytes and leave the stage's input out."""

    cost: float = 1  # of one forward call
    output: int = 1
    inner: int = 0  # kept for backward, besides the input and the output
    keeps_input: bool = True
    keeps_output: bool = False
    forward_peak: int = 0  # at its height, the output included
    record_peak: int = 0
    backward_peak: int = 0  # with what was kept, and with every gradient that it handles
    gradients: int = 0  # of its parameters: they stay to the end


@dataclass(frozen=True)
class Chain:
    stages: Sequence[Stage]
    loss_peak: int = 0  # above the chain's output
    loss_gradients: int = 0  # of the weights that the loss itself uses

    @property
    def held_twice(self) -> int:
        """The output's bytes, if the last stage keeps it. The caller is taken to keep it too."""
        return self.stages[-1].output * self.stages[-1].keeps_output

    def size(self, i: int) -> int:
        """Of x_i. The input was there before the step, and costs it nothing."""
        return self.stages[i - 1].output if i else 0

    def floors(self) -> list[int]:
        """For each j, what the reversed stages leave behind by the time stage j's turn comes."""
        left = accumulate((stage.gradients for stage in self.stages[:0:-1]), initial=0)
        return [total + self.loss_gradients + self.stages[-1].output for total in left][::-1]


@dataclass(frozen=True)
class Schedule:
    actions: tuple[Action, ...]

    @property
    def forward_calls(self) -> int:
        """Every run of a stage, the first included."""
        return sum(action.kind in ("forward", "record") for action in self.actions)

    def __repr__(self) -> str:
        steps = sum(action.kind == "backward" for action in self.actions)
        return f"Schedule({steps} stages, {self.forward_calls} forward calls)"


class IllegalMove(ValueError):
    pass


class Machine:
    """Plays moves one at a time, refusing the illegal ones. x_0 starts out stored."""

    def __init__(self, chain: Chain, slots: int | None = None) -> None:
        self.chain, self.slots, self._floors = chain, slots, chain.floors()
        self.stored, self.recorded = {0}, set[int]()
        self.in_hand: int | None = None
        self.next_backward = len(chain.stages) - 1
        self.peak, self.cost = 0, 0.0
        self.peak_turn = self.next_backward  # the stage whose backward was next at the peak

    def live(self) -> set[int]:
        """The x_i that take up memory: stored, in hand, or kept by a recorded stage."""
        stages = self.chain.stages
        kept = {i for i in self.recorded if stages[i].keeps_input}
        kept |= {i + 1 for i in self.recorded if stages[i].keeps_output}
        return self.stored | kept | ({self.in_hand} if self.in_hand else set())

    def _reach(self, extra: int, without: Iterable[int] = ()) -> None:
        chain = self.chain
        held = sum(map(chain.size, self.live().difference(without)))
        if (total := held + sum(chain.stages[i].inner for i in self.recorded) + extra) > self.peak:
            self.peak, self.peak_turn = total, self.next_backward

    def play(self, kind: str, i: int) -> None:
        stages, j = self.chain.stages, self.next_backward
        if not 0 <= i < len(stages):
            raise IllegalMove(f"there is no stage {i}: they run from 0 to {len(stages) - 1}")
        if kind in ("forward", "record"):
            if i != self.in_hand and i not in self.stored:
                raise IllegalMove(f"stage {i} needs x{i}, which is neither in hand nor stored")
            self.in_hand, stage = i, stages[i]
            waiting = self._floors[j] + stages[j].output if j < len(stages) - 1 else 0
            peak = stage.record_peak if kind == "record" else stage.forward_peak
            self._reach(waiting + max(peak, stage.output))
            self.in_hand, self.cost = i + 1, self.cost + stage.cost
            if kind == "record":
                self.recorded.add(i)
        elif kind == "store":
            if i in self.stored or i != self.in_hand:
                why = "stored already" if i in self.stored else "not in hand"
                raise IllegalMove(f"x{i} cannot be stored: it is {why}")
            if len(self.stored) == self.slots:
                raise IllegalMove(
                    f"all {self.slots} slots are taken: free one first, but not x0's"
                    if self.stored != {0}
                    else "the only slot holds x0, which every replay starts from"
                )
            self.stored.add(i)
        elif kind == "free":
            if i not in self.stored:
                raise IllegalMove(f"x{i} cannot be freed: it is not stored")
            self.stored.remove(i)
        elif kind == "backward":
            self._backward(i)
        else:
            raise IllegalMove(f"there is no move called {kind!r}")

    def _backward(self, i: int) -> None:
        stages = self.chain.stages
        if i != self.next_backward:
            why = "is reversed already" if i > self.next_backward else "has no gradient yet"
            then = f"stage {self.next_backward} is next" if self.next_backward >= 0 else "all are"
            raise IllegalMove(f"stage {i} {why}: {then}")
        if i not in self.recorded:
            raise IllegalMove(f"stage {i} was not recorded, so its backward has nothing to read")
        floor = self._floors[i]
        if i == len(stages) - 1:
            self._reach(self.chain.loss_peak)
            floor -= self.chain.held_twice
        self.in_hand = None
        self._reach(floor + stages[i].backward_peak - stages[i].inner, without=[i + 1])
        self.recorded.remove(i)
        self.next_backward -= 1


def simulate(schedule: Schedule, chain: Chain, slots: int | None = None) -> Machine:
    """Play a whole schedule. The machine that comes back has its `peak` and its `cost`."""
    machine = Machine(chain, slots)
    for action in schedule.actions:
        machine.play(*action)
    if machine.next_backward >= 0:
        raise IllegalMove(f"the schedule ends before stage {machine.next_backward} is reversed")
    return machine
