"""Lesson 08 asks for a block product, a gate's gradient, and weight gradients in groups."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from sparsegrad_lab.exercises.exercise import Case, Exercise, as_array, numbers
from sparsegrad_lab.exercises.verdict import Function, Wrong
from sparsegrad_lab.exercises.work import watch


def block_product(x: Tensor, weight: Tensor, layout: Tensor) -> Tensor:
    b = weight.shape[1]
    y = x.new_zeros(len(x), len(layout) * b)
    for W, (k, c) in zip(weight, layout.nonzero().tolist(), strict=True):
        y[:, k * b : (k + 1) * b] += x[:, c * b : (c + 1) * b] @ W.T
    return y


def _layers() -> list[Case]:
    square = torch.tensor([[True, True], [False, True]])
    with_an_empty_row = torch.tensor([[True, False, True], [False] * 3, [True, True, False]])
    return [
        (numbers(batch, layout.shape[1] * b), numbers(int(layout.sum()), b, b), layout)
        for batch, b, layout in [
            (2, 2, square),
            (3, 3, with_an_empty_row),
            (5, 4, (torch.rand(3, 5) < 0.5) | torch.eye(3, 5, dtype=torch.bool)),
            (1, 2, torch.tensor([[False, True, False], [False] * 3])),
        ]
    ]


def _last_block_of_each_row(x: Tensor, weight: Tensor, layout: Tensor) -> Tensor:
    last = layout & (layout.flip(1).cumsum(1).flip(1) == 1)
    return block_product(x, weight[last[layout]], last)


def _column_by_column(x: Tensor, weight: Tensor, layout: Tensor) -> Tensor:
    place = layout.T.flatten().cumsum(0).view(layout.T.shape).T - 1
    return block_product(x, weight[place[layout]], layout)


def _skips_missing_blocks(function: Function) -> None:
    """Puts NaN in a slice of x that no block meets. It spoils a product even with zeros."""
    layout, x = torch.eye(8, 9, dtype=torch.bool).roll(1, 1), numbers(2, 9 * 32)
    x[:, :32] = torch.nan
    work = watch(partial(function, x, numbers(8, 32, 32), layout))
    if np.isnan(as_array(work.result)).any() or work.written >= layout.numel() * 32 * 32:
        raise Wrong(
            "it fills in the missing blocks, as a dense product does, so it saves no work. "
            "Multiply each stored block by its own slice of x."
        )


BLOCK_PRODUCT = Exercise(
    solution=block_product,
    rule=_skips_missing_blocks,
    cases=_layers,
    hints=(
        "`layout.nonzero()` lists the row k and the column c of each block, in the same order as "
        "the blocks in `weight`.",
        "Start with an output of zeros. Each block W has b rows and b columns, and adds `x[:, c * "
        "b : (c + 1) * b] @ W.T` to slice k of the output.",
    ),
    mistakes={
        "A transpose is missing. Each block W has the shape (out, in), like the weight of "
        "nn.Linear, so multiply by W.T.": (
            lambda x, weight, layout: block_product(x, weight.mT, layout)
        ),
        "Each block's product overwrites the one before it in the same row. Add the products.": (
            _last_block_of_each_row
        ),
        "You read the blocks column by column, but `weight` stores them row by row.": (
            _column_by_column
        ),
        "Your output is too narrow. It needs a slice for every row of the layout, even for an "
        "empty one at the end.": (
            lambda x, W, layout: block_product(x, W, layout[: layout.nonzero()[-1, 0] + 1])
        ),
    },
    errors={
        "must match": "Check the indices: the layout's rows are the output's slices, and its "
        "columns are the input's slices."
    },
)


def gate_gradient(g: Tensor, x: Tensor, W: Tensor, gate: float) -> Tensor:
    U = g.T @ x  # the block's gradient before its gate
    return (U * W).sum()


GATE_GRADIENT = Exercise(
    solution=gate_gradient,
    cases=lambda: [
        (numbers(batch, b), numbers(batch, b), numbers(b, b), gate)
        for batch, b, gate in [(3, 2, 0.5), (4, 3, 0.0), (2, 5, 1.0), (6, 4, -2.0)]
    ],
    hints=(
        "The block's output is `gate * (x @ W.T)`. Its derivative with respect to the gate does "
        "not depend on the gate's value.",
        "Compute `U = g.T @ x`. Multiply U and W entry by entry, and sum all the entries.",
    ),
    mistakes={
        "Do not multiply by the gate. It is a factor in the gradient of W, but not in its own "
        "gradient. Otherwise a gate of 0 could never change.": (
            lambda g, x, W, gate: gate * gate_gradient(g, x, W, gate)
        ),
        "Your product of g and x is transposed. Use g.T @ x, and multiply it by W entry by "
        "entry.": lambda g, x, W, gate: gate_gradient(x, g, W, gate),
        "Multiply g.T @ x and W entry by entry (with *), and not as matrices (with @).": (
            lambda g, x, W, _: (g.T @ x @ W).sum()
        ),
        "W is missing. Multiply g.T @ x by W, entry by entry, before you take the sum.": (
            lambda g, x, W, _: (g.T @ x).sum()
        ),
        "You return a matrix, but a gate is one number. Sum all the entries of your matrix.": (
            lambda g, x, W, _: g.T @ x * W
        ),
    },
)


def grouped_gradient(pairs: list[tuple[Tensor, Tensor]], group_size: int) -> Tensor | int:
    total: Tensor | int = 0
    for first in range(0, len(pairs), group_size):
        gs, xs = zip(*pairs[first : first + group_size], strict=True)
        total = total + torch.cat(gs).T @ torch.cat(xs)
    return total


def _steps() -> list[Case]:
    return [
        ([(numbers(batch, out), numbers(batch, width)) for batch in batches], size)
        for batches, out, width, size in [
            ([1] * 4, 2, 3, 2),
            ([2] * 7, 4, 2, 3),
            ([3] * 3, 3, 3, 1),
            ([2, 1, 4, 3, 2], 5, 4, 4),
        ]
    ]


def _one_product_a_group(function: Function) -> None:
    for pairs, size in _steps():
        theirs, wanted = (
            sorted(watch(partial(answer, [*pairs], size)).products)
            for answer in (function, grouped_gradient)
        )
        if not theirs:
            raise Wrong(
                "it computes no matrix product in torch, and the check can count only those. Use "
                "torch's @ on tensors, once for each group."
            )
        if len(theirs) != len(wanted):
            raise Wrong(
                f"its number of matrix products is {len(theirs)}. For {len(pairs)} pairs in groups "
                f"of {size} it should be {len(wanted)}, one for each group."
            )
        if theirs != wanted:
            raise Wrong(
                "its groups have the wrong sizes. Each group must have group_size pairs, and only "
                "the last may have fewer."
            )


GROUPED_GRADIENT = Exercise(
    solution=grouped_gradient,
    rule=_one_product_a_group,
    cases=_steps,
    hints=(
        "Join a group's g into one tensor, and its x into another. Then one product `g.T @ x` "
        "gives the sum of the products of all the group's pairs.",
        "A group is `pairs[first : first + group_size]`. Join its g with `torch.cat`, and then its "
        "x. Add their product to the total.",
    ),
    mistakes={
        "The last group is missing when it has fewer than group_size pairs. Include it too.": (
            lambda pairs, size: grouped_gradient(pairs[: len(pairs) // size * size], size)
        ),
        "Each group's product replaces the total. Add it to the total instead.": (
            lambda pairs, size: grouped_gradient(pairs[(len(pairs) - 1) // size * size :], size)
        ),
        "Your result is transposed. The gradient of the weight is g.T @ x.": (
            lambda pairs, size: grouped_gradient([(x, g) for g, x in pairs], size)
        ),
    },
    errors={
        "stack expects": "The pairs may have different numbers of samples. Use torch.cat, and not "
        "torch.stack."
    },
)
