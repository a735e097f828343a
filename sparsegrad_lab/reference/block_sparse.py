"""A block-sparse layer with grouped gradients (Gray, Radford and Kingma, 2017).

Only the layout's blocks exist. The block in row k and column c joins slice c of the
input to slice k of the output. When the layer is used at many time steps, each use
leaves its pair (g, x) waiting, and a group of pairs is multiplied as one.
"""

from typing import Any

import torch
from torch import Tensor, nn


class BlockProduct(torch.autograd.Function):
    """x is (samples, columns, b), weight is (blocks, b, b), g is (samples, rows, b)."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, layer: Any) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.layer = layer
        y = x.new_zeros(len(x), layer.rows, layer.b)
        for W, (k, c) in zip(weight, layer.places, strict=True):
            y[:, k] += x[:, c] @ W.T
        return y

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), layer = ctx.saved_tensors, ctx.layer
        grad_x = torch.zeros_like(x)  # the step before needs it, so it cannot wait
        for W, (k, c) in zip(weight, layer.places, strict=True):
            grad_x[:, c] += g[:, k] @ W
        layer.waiting.append((g, x))
        if len(layer.waiting) == layer.group_size:
            layer.flush()
        return grad_x, None, None


class BlockLinear(nn.Module):
    """`layout` is boolean, (rows, columns), with blocks of b × b. There is no bias."""

    def __init__(self, layout: Tensor, b: int, group_size: int = 8) -> None:
        super().__init__()
        self.rows, self.b, self.group_size = len(layout), b, group_size
        self.places = layout.nonzero().tolist()  # the lookup table: each block's (k, c)
        fan_in = b * len(self.places) / self.rows
        self.weight = nn.Parameter(torch.randn(len(self.places), b, b) / fan_in**0.5)
        self.waiting: list[tuple[Tensor, Tensor]] = []

    def forward(self, x: Tensor) -> Tensor:
        slices = x.unflatten(1, (-1, self.b))
        return BlockProduct.apply(slices, self.weight, self).flatten(1)

    @torch.no_grad()
    def flush(self) -> None:
        """Multiply the waiting pairs. Call it after backward, for the last group."""
        if not self.waiting:
            return
        if self.weight.grad is None:
            self.weight.grad = torch.zeros_like(self.weight)
        # A sum of products is one product of the stacked factors.
        g, x = (torch.cat(factors) for factors in zip(*self.waiting, strict=True))
        for grad, (k, c) in zip(self.weight.grad, self.places, strict=True):
            grad += g[:, k].T @ x[:, c]
        self.waiting.clear()
