"""Lesson 06 asks what a schedule costs, and how many bytes it stores."""

import math
from collections.abc import Sequence
from itertools import accumulate

import torch

from sparsegrad_lab.checkpointing.schedule import revolve, square_root
from sparsegrad_lab.exercises.exercise import Exercise, between
from sparsegrad_lab.exercises.verdict import Function

Actions = Sequence[tuple[str, int]]
RANGE = "m goes from 1 to n − 1, which is range(1, n)."
X_0 = "The input x_0 is stored from the start."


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
        "There are two ends: one stage costs 1 with any slots, and more stages with no slot "
        "cannot be done. Test for the first one first.",
        'Return `float("inf")` for what cannot be done, and `min` will avoid it. m is 1 to n − 1.',
    ),
    mistakes={
        "The slots never run out. The far part has one slot less, and T(n, 0) is infinite.": (
            _T_but(far=0)
        ),
        "The near part gets all c slots back, since the far part is over by then.": _T_but(near=1),
        "Running m stages ahead costs m calls.": _T_but(ahead=lambda _: 0),
        "T(1, c) is 1: a stage must be recorded before it is reversed.": lambda n, c: T(n, c) - n,
        "That has one slot too few. Only c == 0 cannot be done, and one stage needs no spare "
        "slot, so test n == 1 before c == 0.": lambda n, c: T(n, c - 1),
        "That has one slot too many. The slot that holds x_0 is one of the c.": (
            lambda n, c: T(n, c + 1)
        ),
        f"It finds no way to reverse even two stages. {RANGE}": lambda n, c: T(n, 0),
    },
    errors={
        "RecursionError": f"Both parts must be shorter than n. {RANGE}",
        "empty": f"There was no m to choose. {RANGE} With n == 1, return 1 before you get there.",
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
        "Only two kinds of move change what is stored. Note the total after *every* move.",
        "Start from `sizes[0]`. `store` adds `sizes[i]`, and `free` takes it away.",
    ),
    mistakes={
        X_0: [
            lambda actions, sizes: [held - sizes[0] for held in stored_bytes(actions, sizes)],
            lambda actions, sizes: [max(n - sizes[0], 0) for n in stored_bytes(actions, sizes)],
            _bytes_but(starts=()),
        ],
        "x_0 is never given back. Its free move counts like any other.": lambda actions, sizes: [
            sizes[0] + held for held in _bytes_but(starts=())(actions, sizes)
        ],
        "Recorded stages are counted. Only a store move takes a slot.": [
            _bytes_but(starts=[0], stores=("store", "record")),
            lambda actions, sizes: stored_bytes(
                [("store" if kind == "record" else kind, i) for kind, i in actions], sizes
            ),
        ],
        "That lists only the moves that change the total. Note it after every move.": (
            lambda actions, sizes: stored_bytes(
                [action for action in actions if action[0] in ("store", "free")], sizes
            )
        ),
        "Nothing is ever given back. A free move does that.": lambda actions, sizes: list(
            accumulate((sizes[i] * (kind == "store") for kind, i in actions), initial=sizes[0])
        )[1:],
        "A free move gives back the slot of x_i, which need not be the newest.": _as_a_stack,
        "That counts slots, as Revolve does. Add up their sizes.": (
            lambda actions, sizes: stored_bytes(actions, [1] * len(sizes))
        ),
        "Those are the totals before each move. Note them after it.": (
            lambda actions, sizes: [sizes[0], *stored_bytes(actions, sizes)[:-1]]
        ),
    },
    errors=dict.fromkeys(
        ["KeyError: 0", "not in list"], f"{X_0} No move stores it, but one frees it."
    ),
)
