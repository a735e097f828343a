"""Lesson 06 asks what a schedule costs, and how many bytes it stores."""

import math
from collections.abc import Sequence
from itertools import accumulate

import torch

from sparsegrad_lab.checkpointing.schedule import revolve, square_root
from sparsegrad_lab.exercises.exercise import Exercise, between
from sparsegrad_lab.exercises.verdict import Function

Actions = Sequence[tuple[str, int]]
RANGE = "The number of stages that you run first, m, goes from 1 to n − 1, which is range(1, n)."
X_0 = "The input x_0 is stored from the start, so begin with its size, sizes[0]."


def T(n: int, c: int) -> float:
    if n == 1:
        return 1
    if c == 0:
        return float("inf")
    return min(m + T(n - m, c - 1) + T(m, c) for m in range(1, n))


def _T_but(far: int = 1, near: int = 0, ahead: Function = int) -> Function:
    """Returns `T` where the two parts lose `far` and `near` slots, and m stages cost `ahead(m)`."""

    def calls(n: int, c: int) -> float:
        if n == 1 or c == 0:
            return 1 if n == 1 else math.inf
        return min(ahead(m) + calls(n - m, c - far) + calls(m, c - near) for m in range(1, n))

    return calls


RECURRENCE = Exercise(
    solution=T,
    cases=lambda: [
        *[(1, 1), (3, 1), (5, 2), (4, 4)],
        *((between(6, 10), slots) for slots in range(1, 5)),
    ],
    hints=(
        "The recursion has two base cases. If `n == 1`, the result is 1 for any c. Otherwise, if "
        "`c == 0`, no schedule is possible. Test them in this order.",
        'Return `float("inf")` if no schedule is possible, so that `min` prefers any other choice. '
        "Take the minimum of the formula over m from 1 to n − 1.",
    ),
    mistakes={
        "Your number of slots never decreases. After you run m stages and store the result, the "
        "last n − m stages have one slot less: use T(n - m, c - 1).": _T_but(far=0),
        "The first m stages can use all c slots, because the later stages are finished by then. "
        "Use T(m, c), and not T(m, c - 1).": _T_but(near=1),
        "The term m is missing. Running the first m stages costs m calls, so add m.": (
            _T_but(ahead=lambda _: 0)
        ),
        "T(1, c) is 1, and not 0. A stage needs one forward call before its backward pass.": (
            lambda n, c: T(n, c) - n
        ),
        "Your result is for one slot too few. A schedule is impossible only if c == 0 and n > 1, "
        "so test n == 1 before c == 0.": lambda n, c: T(n, c - 1),
        "Your result is for one slot too many. The input x_0 already takes one of the c slots, so "
        "no schedule is possible if c == 0 and n > 1.": lambda n, c: T(n, c + 1),
        f"Your function finds no schedule, even for two stages. {RANGE}": lambda n, c: T(n, 0),
    },
    errors={
        "RecursionError": f"Both recursive calls must have fewer than n stages. {RANGE}",
        "empty": f"min() got no values. {RANGE} If n == 1, return 1 before you call min().",
    },
)


def stored_bytes(actions: Actions, sizes: list[int]) -> list[int]:
    held, after = sizes[0], []
    for kind, i in actions:
        if kind == "store":
            held += sizes[i]
        elif kind == "free":
            held -= sizes[i]
        after.append(held)
    return after


def _bytes_but(starts: Sequence[int], stores: Sequence[str] = ("store",)) -> Function:
    """Returns `stored_bytes` where the slots hold `starts` at first, and `stores` take a slot."""

    def totals(actions: Actions, sizes: list[int]) -> list[int]:
        slots, after = set(starts), []
        for kind, i in actions:
            if kind in stores:
                slots.add(i)
            elif kind == "free":
                slots.discard(i)
            after.append(sum(sizes[slot] for slot in slots))
        return after

    return totals


def _as_a_stack(actions: Actions, sizes: list[int]) -> list[int]:
    slots, moves = [0], []
    for kind, i in actions:
        slots += [i] * (kind == "store")
        moves.append((kind, slots.pop() if kind == "free" else i))
    return stored_bytes(moves, sizes)


# The planners' schedules always free the newest slot, and this start of one does not.
OLDER_FIRST = [("forward", 0), ("store", 1), ("forward", 1), ("store", 2), ("free", 1)]

STORED_BYTES = Exercise(
    solution=stored_bytes,
    cases=lambda: [
        *(
            (list(map(tuple, schedule.actions)), (10 * torch.randperm(n) + 10).tolist())
            for n, schedule in [(3, revolve(3, 2)), (6, revolve(6, 3)), (9, square_root(9))]
        ),
        (OLDER_FIRST, [30, 10, 20]),
    ],
    hints=(
        "Only `store` and `free` change what is stored. But append the total to your list after "
        "*every* move.",
        "Start from `sizes[0]`. `store` adds `sizes[i]` to the total, and `free` subtracts it.",
    ),
    mistakes={
        X_0: [
            lambda actions, sizes: [held - sizes[0] for held in stored_bytes(actions, sizes)],
            lambda actions, sizes: [max(n - sizes[0], 0) for n in stored_bytes(actions, sizes)],
            _bytes_but(starts=()),
        ],
        'x_0 is never released. Subtract sizes[0] at the move ("free", 0), as for any other '
        "free.": (
            lambda actions, sizes: [
                sizes[0] + held for held in _bytes_but(starts=())(actions, sizes)
            ]
        ),
        "You add bytes for a `record` move too. Add them only for a `store` move.": [
            _bytes_but(starts=[0], stores=("store", "record")),
            lambda actions, sizes: stored_bytes(
                [("store" if kind == "record" else kind, i) for kind, i in actions], sizes
            ),
        ],
        "You list a total only after `store` and `free`. Append one after every move.": (
            lambda actions, sizes: stored_bytes(
                [action for action in actions if action[0] in ("store", "free")], sizes
            )
        ),
        "Nothing is ever released. Subtract sizes[i] at each `free` move.": (
            lambda actions, sizes: list(
                accumulate((sizes[i] * (kind == "store") for kind, i in actions), initial=sizes[0])
            )[1:]
        ),
        'You always release the newest slot. The move ("free", i) releases x_i, which may be an '
        "older one, so subtract sizes[i].": _as_a_stack,
        "You count slots, as Revolve does. Add up their sizes in bytes instead.": (
            lambda actions, sizes: stored_bytes(actions, [1] * len(sizes))
        ),
        "Those are the totals before each move. Append the total after the move instead.": (
            lambda actions, sizes: [sizes[0], *stored_bytes(actions, sizes)[:-1]]
        ),
    },
    errors=dict.fromkeys(
        ["KeyError: 0", "not in list"], f"{X_0} It has a `free` move, but no `store` move."
    ),
)
