"""TinyProp (Rüb and others, arXiv 2308.09201): a backward pass that skips entries.

Forward is an ordinary linear layer. Backward gives each sample a number K, by how
large its error is, and then uses only the K largest entries of its output gradient.

As published, it expects batches of one size. A mean loss gives a short batch larger
gradients, which raise Y_max permanently. The library's layers correct for that.
"""

from typing import Any

import torch
from torch import Tensor, nn


class SparseBackward(torch.autograd.Function):
    """x is (samples, in), weight is (out, in), and g is (samples, out)."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, rule: Any) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.how_many = rule
        return x @ weight.T + bias

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        grad_x, grad_weight = torch.zeros_like(x), torch.zeros_like(weight)
        for i, K in enumerate(ctx.how_many(g)):
            kept = g[i].abs().argsort(descending=True, stable=True)[:K]
            grad_x[i] = g[i, kept] @ weight[kept]  # densely, g @ weight
            grad_weight[kept] += torch.outer(g[i, kept], x[i])  # densely, g.T @ x
        grad_bias = g.sum(0)  # no product, so there is nothing to save
        return grad_x, grad_weight, grad_bias, None


class TinyPropLinear(nn.Linear):
    """`depth` counts the layers between this one and the output."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        S_min: float,
        S_max: float,
        zeta: float,
        depth: int,
    ) -> None:
        super().__init__(in_features, out_features)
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
