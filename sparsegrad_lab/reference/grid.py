"""The segment grid (pytorch/pytorch issue 11944): a layer in tiles, with a checkpoint on each.

A checkpoint keeps a function's arguments and nothing else, and calls it again in backward. So
whatever differs from tile to tile must be an argument. A closure would see the loop's last value.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


class Checkpoint(torch.autograd.Function):
    """`Checkpoint.apply(function, *tensors)`, for a function that draws no random numbers."""

    @staticmethod
    def forward(ctx: Any, function: Callable[..., Tensor], *arguments: Tensor) -> Tensor:
        ctx.function = function
        ctx.save_for_backward(*arguments)
        return function(*arguments)  # autograd is off in here, so nothing else is saved

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor | None, ...]:
        arguments = [tensor.detach().requires_grad_() for tensor in ctx.saved_tensors]
        with torch.enable_grad():
            output = ctx.function(*arguments)  # the replay, whose graph lasts for this call only
        return None, *torch.autograd.grad(output, arguments, g)


def grid_linear(x: Tensor, weight: Tensor, bias: Tensor, width: int, height: int) -> Tensor:
    """x @ weight.T + bias, for x of (samples, in) and a weight of (out, in) in tiles.

    This saves no memory, because one product has no intermediate results to forget.
    """
    outputs = []
    for row, y in zip(weight.split(height), bias.split(height), strict=True):
        for x_slice, tile in zip(x.split(width, 1), row.split(width, 1), strict=True):
            y = y + Checkpoint.apply(F.linear, x_slice, tile)
        outputs.append(y)
    return torch.cat(outputs, 1)


def grid_mlp(x: Tensor, U: Tensor, c: Tensor, D: Tensor, b: Tensor, size: int) -> Tensor:
    """gelu(x @ U.T + c) @ D.T + b, as a sum over slices of `size` hidden units.

    This does save memory. Only one slice of the hidden layer exists at a time, in both passes.
    """

    def term(x: Tensor, U: Tensor, c: Tensor, D: Tensor) -> Tensor:
        return F.gelu(x @ U.T + c) @ D.T

    y = b
    for slices in zip(U.split(size), c.split(size), D.split(size, 1), strict=True):
        y = y + Checkpoint.apply(term, x, *slices)
    return y
