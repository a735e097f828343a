"""Per-sample gradients from one backward pass, and clipping that never builds them.

A linear layer's weight gradient, g.T @ x, is a sum of one outer product for each
sample. So backward only has to keep the two factors, and leave the sum out. The loss
must be a *sum* over the samples, and each layer must be called once.
"""

from typing import Any

import torch
from torch import Tensor, nn


class KeepFactors(torch.autograd.Function):
    """x is (samples, in), weight is (out, in), and g is (samples, out)."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, layer: Any) -> Any:
        ctx.save_for_backward(x, weight)
        ctx.layer = layer
        return x @ weight.T + bias

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        ctx.layer.g, ctx.layer.x = g, x.detach()
        return g @ weight, None, None, None  # the parameters get no gradient yet


class PerSampleLinear(nn.Linear):
    g: Tensor  # the factors, from the last backward pass
    x: Tensor

    def forward(self, x: Tensor) -> Tensor:
        return KeepFactors.apply(x, self.weight, self.bias, self)

    def gradients(self) -> tuple[Tensor, Tensor]:
        """The weight's, (samples, out, in), and the bias's, (samples, out)."""
        return self.g[:, :, None] * self.x[:, None, :], self.g

    def squared_norms(self) -> Tensor:
        """(samples,). The norm is |g| |x| for the weight, and |g| for the bias."""
        return self.g.square().sum(1) * (self.x.square().sum(1) + 1)


def clip(model: nn.Module, max_norm: float) -> Tensor:
    """After backward, put the sum of the clipped gradients in .grad.

    Returns each sample's norm from before the clipping.
    """
    layers = [m for m in model.modules() if isinstance(m, PerSampleLinear)]
    norms = torch.stack([layer.squared_norms() for layer in layers]).sum(0).sqrt()
    scale = (max_norm / norms).clamp(max=1)
    for layer in layers:
        g = scale[:, None] * layer.g  # which scales each sample's outer product
        layer.weight.grad, layer.bias.grad = g.T @ layer.x, g.sum(0)
    return norms
