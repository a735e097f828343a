"""Schedules for equal stages: store all, the square-root rule, and Revolve.

Every schedule here and in `rotor` comes from one choice, made over and over. To reverse stages
i..j, holding x_i, either *record* stage i and go on with i+1..j, or *run ahead* to some x_s,
reverse s..j, and then come back for i..s-1.

Revolve (Griewank and Walther, 2000) makes the fewest forward calls when stages cost the same,
their results are the same size, and only one stage can be recorded at a time. The square-root
rule (Chen et al., arXiv 1604.06174) replays each stage at most once.
"""

import math
from bisect import bisect_left
from collections.abc import Callable
from itertools import pairwise
from typing import Any

from sparsegrad_lab import _checks
from sparsegrad_lab.checkpointing.schedule import Action, Schedule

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
    steps = _checks.integer("steps", steps, 1)
    count = (
        round(math.sqrt(steps)) if segments is None else _checks.integer("segments", segments, 1)
    )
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
    steps, slots = _checks.integer("steps", steps, 1), _checks.integer("slots", slots, 1)
    _checks.at_most("steps", steps, MOST_STEPS, "group them into fewer stages")
    slots = min(slots, steps)
    what = f"the forward calls for steps={steps} and slots={slots}"
    _checks.at_most(what, fewest_calls(steps, slots), MOST_CALLS, "give it more slots")

    def choose(i: int, j: int, slots: int) -> tuple[int, int, int]:
        n = j - i + 1
        if slots == 1:
            return j, 0, 1

        def calls(m: int) -> int:  # run m ahead, reverse the rest with a slot less, come back
            return m + fewest_calls(n - m, slots - 1) + fewest_calls(m, slots)

        m = 1 + bisect_left(range(1, n - 1), True, key=lambda m: calls(m + 1) >= calls(m))  # convex
        return i + m, slots - 1, slots

    return unfold(steps, choose, slots)
