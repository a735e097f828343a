"""Schedules: the order in which the stages of a chain are run, stored and reversed.

Stage i maps x_i to x_(i+1). To *reverse* a stage is to run its backward pass. The newest result is
*in hand*, and is lost at the next move unless it is stored. A schedule is a list of these moves:

    forward i    compute x_(i+1) from x_i, which must be in hand or stored
    record i     the same, but also keep what stage i's backward needs
    store i      keep x_i, which must be in hand
    free i       give a stored x_i up
    backward i   reverse stage i: it must be recorded, and every later stage reversed

`simulate` checks a schedule and follows its memory. Nothing here needs torch.

Every schedule here and in rotor.py comes from one choice, made over and over. To reverse stages
i..j, holding x_i, either *record* stage i and go on with i+1..j, or *run ahead* to some x_s,
reverse s..j, and then come back for i..s-1. `unfold` turns a rule for that choice into moves.

The rules in this file are for equal stages. The square-root rule (Chen et al., arXiv 1604.06174)
replays each stage at most once. Revolve (Griewank and Walther, 2000) makes the fewest forward
calls for a number of *slots*, each of which stores one x_i, if one stage is recorded at a time.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate, count, pairwise
from typing import NamedTuple, TypeVar

from sparsegrad_lab._internal import checks

MOST_STEPS, MOST_CALLS = 100_000, 5_000_000  # There are limits since a schedule lists every move.

State = TypeVar("State")


class Action(NamedTuple):
    """One move of a schedule."""

    kind: str
    stage: int


@dataclass(frozen=True)
class Stage:
    """Says what a stage costs. Sizes are in bytes, and leave the stage's input out."""

    cost: float = 1  # This is the work of one forward call.
    output: int = 1
    inner: int = 0  # This is kept for backward, besides the input and the output.
    keeps_input: bool = True
    keeps_output: bool = False
    forward_peak: int = 0  # It includes the output, and what is kept.
    backward_peak: int = 0  # It includes what was kept, and every gradient that the stage handles.
    gradients: int = 0  # These are its parameters' gradients, which stay to the end.


@dataclass(frozen=True)
class Chain:
    """Some stages in a row, and the loss that follows them."""

    stages: Sequence[Stage]
    loss_peak: int = 0  # It does not include the chain's output.
    loss_gradients: int = 0  # These belong to the weights that the loss itself uses.

    @property
    def held_twice(self) -> int:
        """Returns the output's bytes if the last stage keeps it, as the caller then does too."""
        return self.stages[-1].output * self.stages[-1].keeps_output

    def size(self, i: int) -> int:
        """Returns the bytes of x_i. The input was there before the step, and costs it nothing."""
        return self.stages[i - 1].output if i else 0

    def floors(self) -> list[int]:
        """Returns, for each stage, the bytes that the loss and the later stages leave behind."""
        left = accumulate((stage.gradients for stage in self.stages[:0:-1]), initial=0)
        return [total + self.loss_gradients + self.stages[-1].output for total in left][::-1]

    def waiting(self) -> list[int]:
        """Returns, for each stage, the bytes that wait while replays prepare its backward pass.

        Those are its floor and the gradient of its output. Nothing waits for the last stage.
        """
        return [*(floor + self.size(i + 1) for i, floor in enumerate(self.floors()[:-1])), 0]


@dataclass(frozen=True)
class Schedule:
    """The moves that take a chain through its forward and its backward pass."""

    actions: tuple[Action, ...]

    @property
    def runs(self) -> Counter[int]:
        """Returns how many times each stage is run, which includes its first run."""
        return Counter(i for kind, i in self.actions if kind in ("forward", "record"))

    @property
    def forward_calls(self) -> int:
        """Returns the number of runs of all stages."""
        return self.runs.total()

    def __repr__(self) -> str:
        steps = sum(action.kind == "backward" for action in self.actions)
        return f"Schedule({steps} stages, {self.forward_calls} forward calls)"


class IllegalMove(ValueError):
    """A move breaks the rules. The message says which one."""


class Machine:
    """Plays moves one at a time, and refuses the illegal ones. At the start x_0 is stored."""

    def __init__(self, chain: Chain, slots: int | None = None) -> None:
        self.chain, self.slots = chain, slots
        self._floors, self._waiting = chain.floors(), chain.waiting()
        self.stored, self.recorded = {0}, set[int]()
        self.in_hand: int | None = None
        self.next_backward = len(chain.stages) - 1
        self.peak, self.cost = 0, 0.0
        self.peak_turn = self.next_backward  # This stage's backward was next at the peak.

    def _note_memory(self, extra: int, without: Iterable[int] = ()) -> None:
        """Raises the peak to what is held now plus `extra`, leaving out x_i for i in `without`."""
        stages = self.chain.stages
        live = self.stored | {i for i in self.recorded if stages[i].keeps_input}
        live |= {i + 1 for i in self.recorded if stages[i].keeps_output} | {self.in_hand or 0}
        held = sum(map(self.chain.size, live.difference(without)))
        if (total := held + sum(stages[i].inner for i in self.recorded) + extra) > self.peak:
            self.peak, self.peak_turn = total, self.next_backward

    def play(self, kind: str, i: int) -> None:
        """Makes one move, or raises `IllegalMove`."""
        if not 0 <= i < (length := len(self.chain.stages)):
            raise IllegalMove(f"there is no stage {i}: they run from 0 to {length - 1}")
        if kind in ("forward", "record"):
            self._forward(i, records=kind == "record")
        elif kind == "store":
            self._store(i)
        elif kind == "free":
            if i not in self.stored:
                raise IllegalMove(f"x{i} is not stored, and so cannot be freed")
            self.stored.remove(i)
        elif kind == "backward":
            self._backward(i)
        else:
            raise IllegalMove(f"there is no move called {kind!r}")

    def _forward(self, i: int, records: bool) -> None:
        if i != self.in_hand and i not in self.stored:
            raise IllegalMove(f"stage {i} needs x{i}, which is neither in hand nor stored")
        self.in_hand, stage = i, self.chain.stages[i]
        self._note_memory(self._waiting[self.next_backward] + max(stage.forward_peak, stage.output))
        self.in_hand, self.cost = i + 1, self.cost + stage.cost
        if records:
            self.recorded.add(i)

    def _store(self, i: int) -> None:
        if i in self.stored or i != self.in_hand:
            why = "stored already" if i in self.stored else "not in hand"
            raise IllegalMove(f"x{i} is {why}, and so cannot be stored")
        if self.slots == 1 and self.stored == {0}:
            raise IllegalMove("the only slot holds x0, which every replay starts from")
        if len(self.stored) == self.slots:
            raise IllegalMove(f"all {self.slots} slots are taken; free one first")
        self.stored.add(i)

    def _backward(self, i: int) -> None:
        if i != self.next_backward:
            why = "is reversed already" if i > self.next_backward else "has no gradient yet"
            then = f"stage {self.next_backward} is next" if self.next_backward >= 0 else "all are"
            raise IllegalMove(f"stage {i} {why}; {then}")
        if i not in self.recorded:
            raise IllegalMove(f"stage {i} was not recorded, so its backward has nothing to read")
        floor, stage = self._floors[i], self.chain.stages[i]
        if i == len(self.chain.stages) - 1:
            self._note_memory(self.chain.loss_peak)
            floor -= self.chain.held_twice
        self.in_hand = None
        self._note_memory(floor + stage.backward_peak - stage.inner, without=[i + 1])
        self.recorded.remove(i)
        self.next_backward -= 1


def simulate(schedule: Schedule, chain: Chain, slots: int | None = None) -> Machine:
    """Plays a whole schedule, and returns the machine, which has its `peak` and its `cost`."""
    machine = Machine(chain, slots)
    for action in schedule.actions:
        machine.play(*action)
    if machine.next_backward >= 0:
        raise IllegalMove(f"the schedule ends before stage {machine.next_backward} is reversed")
    return machine


def unfold(
    steps: int, choose: Callable[[int, int, State], tuple[int, State, State]], state: State
) -> Schedule:
    """Returns the schedule that a rule of choice leads to.

    `choose(i, j, state)` returns s, the state for stages s..j, and the state for i..s-1. If s is
    i, stage i is recorded, and the first state is for i+1..j. A state is whatever the rule has
    to remember, such as the number of free slots.
    """
    actions, stored = list[Action](), {0}
    todo: list[Action | tuple[int, int, State]] = [(0, steps - 1, state)]
    while todo:
        if isinstance(task := todo.pop(), Action):
            actions.append(task)
            continue
        i, j, state = task
        s, ahead, behind = (i, state, state) if i == j else choose(i, j, state)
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
    """Returns the schedule of plain autograd, which replays nothing."""
    return square_root(steps, segments=1)


def square_root(steps: int, segments: int | None = None) -> Schedule:
    """Returns a schedule of √steps nearly equal segments. All but the last are replayed once."""
    steps = checks.integer("steps", steps, 1)
    parts = round(math.sqrt(steps)) if segments is None else checks.integer("segments", segments, 1)
    next_start = dict(pairwise(sorted({steps * k // parts for k in range(parts)})))

    def choose(i: int, j: int, _: None) -> tuple[int, None, None]:
        s = next_start.get(i, i)
        return s if s <= j else i, None, None

    return unfold(steps, choose, None)


def _reach(slots: int, replays: int) -> int:
    """Returns the most stages that can be reversed with these slots and replays of each stage."""
    return math.comb(slots + replays, slots)


def _replays(steps: int, slots: int) -> int:
    """Returns the least number of replays with which the slots reach that many stages."""
    return next(replays for replays in count() if _reach(slots, replays) >= steps)


def fewest_calls(steps: int, slots: int) -> int:
    """Returns the number of forward calls that Revolve makes."""
    replays = _replays(steps, slots)
    return steps + replays * steps - _reach(slots + 1, replays - 1)


def revolve(steps: int, slots: int) -> Schedule:
    """Returns the schedule with the fewest forward calls for `steps` equal stages in `slots` slots.

    One slot holds the input. `.forward_calls` counts every forward, the recording ones included.
    """
    steps, slots = checks.integer("steps", steps, 1), checks.integer("slots", slots, 1)
    checks.at_most("steps", steps, MOST_STEPS, "group them into fewer stages")
    slots = min(slots, steps)
    what = f"the forward calls for steps={steps} and slots={slots}"
    checks.at_most(what, fewest_calls(steps, slots), MOST_CALLS, "give it more slots")

    def choose(i: int, j: int, slots: int) -> tuple[int, int, int]:
        length = j - i + 1
        replays = _replays(length, slots)
        # The stages ahead have a slot less, and must stay within its reach. The stages behind have
        # been run once, and should be enough to use all their other replays.
        distance = max(length - _reach(slots - 1, replays), _reach(slots, replays - 2), 1)
        return i + distance, slots - 1, slots

    return unfold(steps, choose, slots)
