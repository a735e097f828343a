"""Revolve (Griewank and Walther, 2000): the fewest replays for a few slots.

Stage i turns x_i into x_(i+1). `plan` lists the moves, and `Scheduled` plays them.
"""

import math
from collections.abc import Iterator
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn


@cache
def best(n: int, slots: int) -> tuple[float, int]:
    """The fewest forward calls that reverse n stages, and how far to run ahead."""
    if n == 1 or slots == 0:
        return (1 if n == 1 else math.inf), 0
    ahead = range(1, n)
    return min((m + best(n - m, slots - 1)[0] + best(m, slots)[0], m) for m in ahead)


def plan(n: int, slots: int, first: int = 0) -> Iterator[tuple[str, int]]:
    """The moves that reverse n stages from `first` on, whose input takes one slot."""
    if n == 1:
        yield from [("record", first), ("backward", first)]
        return
    m = best(n, slots)[1]
    yield from (("forward", i) for i in range(first, first + m))
    far = plan(n - m, slots - 1, first + m)
    yield from far if n - m == 1 else [("store", first + m), *far, ("free", first + m)]
    yield from plan(m, slots, first)  # the near part, with all the slots again


class Scheduled(torch.autograd.Function):
    """Forward plays until the last stage is recorded, and backward plays the rest."""

    @staticmethod
    def play(ctx: Any) -> bool:
        """Make the moves up to the next "backward". False if there is none."""
        x: Any = None  # the value in hand
        for move, i in ctx.moves:
            x = ctx.stored.get(i, x)
            if move == "forward":
                x = ctx.stages[i](x)  # autograd is off, so the stage keeps nothing
            elif move == "store":
                ctx.stored[i] = x
            elif move == "free":
                del ctx.stored[i]
            elif move == "record":
                ctx.x = x.detach().requires_grad_()
                with torch.enable_grad():
                    ctx.y = ctx.stages[i](ctx.x)
            else:
                return True
        return False

    @staticmethod
    def forward(ctx: Any, x: Tensor, stages: Any, slots: int, anchor: Tensor) -> Tensor:
        ctx.stages, ctx.moves, ctx.stored = stages, plan(len(stages), slots), {0: x}
        Scheduled.play(ctx)
        return ctx.y.detach()

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor | None, ...]:
        while True:
            ctx.y.backward(g)  # one stage: this fills its parameters' .grad
            g = ctx.x.grad
            if not Scheduled.play(ctx):
                return g, None, None, None


def run(stages: nn.Sequential, x: Tensor, slots: int) -> Tensor:
    """`stages(x)` for a float x, with no randomness, buffers or in-place ops."""
    # Autograd calls backward only if some input needs a gradient, and x may not.
    anchor = torch.empty(0, requires_grad=True)
    return Scheduled.apply(x, stages, slots, anchor)
