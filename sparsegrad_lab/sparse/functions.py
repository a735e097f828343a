"""The backward passes: select a part of the gradient, multiply it, return.

`selection` decides what is kept, and a `Path` does the usual products with it. Every path gives
the same gradients, and they differ in how much of the dropped work they really skip.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sparsegrad_lab._torch_private import inside_ddp
from sparsegrad_lab.sparse.geometry import Geometry
from sparsegrad_lab.sparse.observers import notify
from sparsegrad_lab.sparse.paths import Gradients, choose_path, choose_ranking, dense_products
from sparsegrad_lab.sparse.selection import Rule

__all__ = ["SparseConv", "SparseLinear", "dense_products"]  # copied lessons import the last


class SparseLinear(torch.autograd.Function):
    """x is (samples, in); the result and g are (samples, out)."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, rule: Rule, sparse_grad: bool
    ) -> Tensor:
        needs_x, needs_weight = ctx.needs_input_grad[:2]
        ctx.save_for_backward(x if needs_weight else None, weight if needs_x else None)
        # A computed weight (normalised, say) passes its gradient on to ops that need it dense.
        # So does DistributedDataParallel, which expects sparse gradients from embeddings alone.
        ctx.row_sparse = sparse_grad and needs_weight and weight.is_leaf and not inside_ddp()
        ctx.rule, ctx.fan_in, ctx.dtype = rule, weight.shape[1], weight.dtype
        return F.linear(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> Gradients:
        x, weight = ctx.saved_tensors
        if weight is not None and weight.dtype != g.dtype:  # autocast, with a row-sparse gradient
            weight = weight.to(g.dtype)

        kept = ctx.rule.choose(g, choose_ranking(g, ctx.fan_in))
        path = choose_path(kept, x, weight, ctx.fan_in)
        notify(ctx.rule, g, kept, path.name)

        if ctx.row_sparse:
            grad_x, grad_weight = path.row_sparse(kept, x, weight, ctx.dtype)
        else:
            grad_x, grad_weight = path.linear(kept, x, weight)
        grad_bias = g.sum(0) if ctx.needs_input_grad[2] else None  # no product, so nothing to save
        return grad_x, grad_weight, grad_bias, None, None


class SparseConv(torch.autograd.Function):
    """x is (samples, in_channels, *positions); the result and g have out_channels."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, rule: Rule, geometry: Geometry
    ) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.rule, ctx.geometry, ctx.fan_in = rule, geometry, weight.shape[1:].numel()
        return geometry.convolve(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> Gradients:
        x, weight = ctx.saved_tensors

        kept = ctx.rule.choose(g, choose_ranking(g, ctx.fan_in))
        path = choose_path(kept, x, weight, ctx.fan_in, ctx.geometry.groups)
        notify(ctx.rule, g, kept, path.name)

        return *path.conv(kept, x, weight, ctx.geometry, ctx.needs_input_grad[:3]), None, None
