"""A schedule is plain data: the order in which a chain's stages run, are stored and are reversed.

Stage i maps x_i to x_(i+1). The newest result is *in hand*, and is lost at the next move unless
it is stored. The moves are:

    forward i    compute x_(i+1) from x_i, which must be in hand or stored
    record i     the same, but also keep what stage i's backward needs
    store i      keep x_i, which must be in hand
    free i       give a stored x_i up
    backward i   reverse stage i: it must be recorded, and every later stage reversed

`simulate` checks a schedule and follows its memory. Nothing here needs torch.

Schedules for equal stages: store all, the square-root rule, and Revolve.

Every schedule here and in `rotor` comes from one choice, made over and over. To reverse stages
i..j, holding x_i, either *record* stage i and go on with i+1..j, or *run ahead* to some x_s,
reverse s..j, and then come back for i..s-1.

Revolve (Griewank and Walther, 2000) makes the fewest forward calls when stages cost the same,
their results are the same size, and only one stage can be recorded at a time. The square-root
rule (Chen et al., arXiv 1604.06174) replays each stage at most once.
"""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

from sparsegrad_lab._internal import checks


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


MOST_STEPS, MOST_CALLS = 100_000, 5_000_000  # a schedule lists every move

# (i, j, state) -> (s, the state for s..j, the state for i..s-1). s = i means "record stage i",
# and then the first state is the one for i+1..j.
Choice = Callable[[int, int, Any], tuple[int, Any, Any]]


def unfold(steps: int, choose: Choice, state: Any = None) -> Schedule:
    """Write out the moves that a rule of choice leads to."""
    actions: list[Action] = []
    stored = {0}
    todo: list[Any] = [(0, steps - 1, state)]
    while todo:
        task = todo.pop()
        if isinstance(task, Action):
            actions.append(task)
            continue
        i, j, state = task
        s, ahead, behind = (i, None, None) if i == j else choose(i, j, state)
        if s == i:
            actions.append(Action("record", i))
            if i in stored:
                stored.remove(i)
                actions.append(Action("free", i))
            todo += [Action("backward", i), *([(i + 1, j, ahead)] if i < j else [])]
        else:
            if i not in stored:
                stored.add(i)
                actions.append(Action("store", i))
            actions += (Action("forward", k) for k in range(i, s))
            todo += [(i, s - 1, behind), (s, j, ahead)]
    return Schedule(tuple(actions))


def store_all(steps: int) -> Schedule:
    """What plain autograd does."""
    return square_root(steps, segments=1)


def square_root(steps: int, segments: int | None = None) -> Schedule:
    """√steps segments of nearly equal length. All but the last are replayed once."""
    steps = checks.integer("steps", steps, 1)
    count = round(math.sqrt(steps)) if segments is None else checks.integer("segments", segments, 1)
    starts = sorted({steps * k // count for k in range(count)})
    following = dict(pairwise(starts))
    return unfold(steps, lambda i, j, _: (s if (s := following.get(i, i)) <= j else i, None, None))


def fewest_calls(steps: int, slots: int) -> int:
    """Revolve's count: c slots and r replays of any stage reverse C(c + r, c) stages."""
    enough = 1  # search no further than needed, since these numbers soon get huge
    while math.comb(slots + enough, slots) < steps:
        enough *= 2
    r = bisect_left(range(enough), steps, key=lambda r: math.comb(slots + r, slots))
    return steps + r * steps - math.comb(slots + r, slots + 1)


def revolve(steps: int, slots: int) -> Schedule:
    """The schedule with the fewest forward calls for `steps` equal stages and `slots` slots.

    One slot holds the input. `.forward_calls` counts every forward, the recording ones included.
    """
    steps, slots = checks.integer("steps", steps, 1), checks.integer("slots", slots, 1)
    checks.at_most("steps", steps, MOST_STEPS, "group them into fewer stages")
    slots = min(slots, steps)
    what = f"the forward calls for steps={steps} and slots={slots}"
    checks.at_most(what, fewest_calls(steps, slots), MOST_CALLS, "give it more slots")

    def choose(i: int, j: int, slots: int) -> tuple[int, int, int]:
        n = j - i + 1
        if slots == 1:
            return j, 0, 1

        def calls(m: int) -> int:  # run m ahead, reverse the rest with a slot less, come back
            return m + fewest_calls(n - m, slots - 1) + fewest_calls(m, slots)

        m = 1 + bisect_left(range(1, n - 1), True, key=lambda m: calls(m + 1) >= calls(m))  # convex
        return i + m, slots - 1, slots

    return unfold(steps, choose, slots)
