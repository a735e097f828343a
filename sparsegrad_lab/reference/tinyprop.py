"""TinyProp (Rüb and others, arXiv 2308.09201): backward uses only the largest entries of g.

Forward is an ordinary linear layer. Backward gives each sample a number K, by how large its error
is, and then works with K rows of the weight in place of all of them.
"""

from typing import Any

import torch
from torch import Tensor, nn


class SparseBackward(torch.autograd.Function):
    """x is (samples, in), weight is (out, in), and the output's gradient g is (samples, out)."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, how_many: Any) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.how_many = how_many
        return x @ weight.T + bias

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        grad_x, grad_weight = torch.zeros_like(x), torch.zeros_like(weight)
        for i, K in enumerate(ctx.how_many(g)):
            kept = g[i].abs().argsort(descending=True, stable=True)[:K]
            grad_x[i] = g[i, kept] @ weight[kept]  # densely, g @ weight
            grad_weight[kept] += torch.outer(g[i, kept], x[i])  # densely, g.T @ x
        return grad_x, grad_weight, g.sum(0), None  # the bias needs no product, so it gets all


class TinyPropLinear(nn.Linear):
    """`depth` counts the layers between this one and the output."""

    def __init__(
        self, inputs: int, outputs: int, S_min: float, S_max: float, zeta: float, depth: int
    ) -> None:
        super().__init__(inputs, outputs)
        self.S_min, self.S_max, self.zeta, self.depth = S_min, S_max, zeta, depth
        self.Y_max = 0.0  # the largest error that this layer has seen

    def how_many(self, g: Tensor) -> list[int]:
        """Each sample's K."""
        Y, N = g.abs().sum(1), g.shape[1]
        self.Y_max = max(self.Y_max, Y.max().item())
        share = self.S_min + (self.S_max - self.S_min) * Y / (self.Y_max or 1)
        return (N * share * self.zeta**self.depth).round().clamp(1, N).long().tolist()

    def forward(self, x: Tensor) -> Tensor:
        return SparseBackward.apply(x, self.weight, self.bias, self.how_many)
