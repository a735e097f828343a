"""The segment grid (pytorch/pytorch issue 11944): a checkpoint on each tile.

A checkpoint keeps a function's arguments and nothing else, and calls it again in
backward. So whatever differs from tile to tile must be an argument: a closure would
see the loop's last value.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


class Checkpoint(torch.autograd.Function):
    """`Checkpoint.apply(function, *tensors)`, for a function with no randomness.

    Only those tensors get a gradient, so a weight must be one of them.
    """

    @staticmethod
    def forward(ctx: Any, function: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
        ctx.function = function
        ctx.save_for_backward(*tensors)
        return function(*tensors)  # autograd is off in here, so nothing else is saved

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor | None, ...]:
        tensors = [tensor.detach().requires_grad_() for tensor in ctx.saved_tensors]
        with torch.enable_grad():
            output = ctx.function(*tensors)  # the replay
        return None, *torch.autograd.grad(output, tensors, g)


def grid_linear(x: Tensor, W: Tensor, b: Tensor, width: int, height: int) -> Tensor:
    """x @ W.T + b, for x of (samples, in) and W of (out, in), in tiles.

    This saves no memory, because one product has no intermediate results to forget.
    """
    outputs = []
    for row, y in zip(W.split(height), b.split(height), strict=True):
        for x_slice, tile in zip(x.split(width, 1), row.split(width, 1), strict=True):
            y = y + Checkpoint.apply(F.linear, x_slice, tile)
        outputs.append(y)
    return torch.cat(outputs, 1)


def grid_mlp(x: Tensor, U: Tensor, c: Tensor, D: Tensor, b: Tensor, n: int) -> Tensor:
    """gelu(x @ U.T + c) @ D.T + b, as a sum over slices of n hidden units.

    This does save memory, because only one slice of the hidden layer exists at a time.
    """

    def term(x: Tensor, U: Tensor, c: Tensor, D: Tensor) -> Tensor:
        return F.gelu(x @ U.T + c) @ D.T

    y = b
    for slices in zip(U.split(n), c.split(n), D.split(n, 1), strict=True):
        y = y + Checkpoint.apply(term, x, *slices)
    return y
