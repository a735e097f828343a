"""The backward passes: select a part of the gradient, multiply it, return.

`selection` decides what is kept, and a `Path` does the usual products with it. Every path gives
the same gradients, and they differ in how much of the dropped work they really skip.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sparsegrad_lab._internal.torch_private import inside_ddp
from sparsegrad_lab.sparse.geometry import Geometry
from sparsegrad_lab.sparse.observers import notify
from sparsegrad_lab.sparse.paths import Gradients, choose_path, choose_ranking, dense_products
from sparsegrad_lab.sparse.selection import Rule

__all__ = ["SparseConv", "SparseLinear", "dense_products"]  # copied lessons import the last


class SparseLinear(torch.autograd.Function):
    """x is (samples, in); the result and g are (samples, out). `Rule` explains `sequences`."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        rule: Rule,
        sparse_grad: bool,
        sequences: int,
    ) -> Tensor:
        needs_x, needs_weight = ctx.needs_input_grad[:2]
        ctx.save_for_backward(x if needs_weight else None, weight if needs_x else None)
        # A computed weight (normalised, say) passes its gradient on to ops that need it dense.
        # So does DistributedDataParallel, which expects sparse gradients from embeddings alone.
        row_sparse = sparse_grad and needs_weight and weight.is_leaf and not inside_ddp()
        ctx.settings = rule, sequences, weight.shape[1], weight.dtype if row_sparse else None
        return F.linear(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> Gradients:
        x, weight = ctx.saved_tensors
        rule, sequences, fan_in, row_dtype = ctx.settings
        if row_dtype and weight is not None:  # autocast has left the weight as it is
            weight = weight.to(g.dtype)

        ranking = choose_ranking(g, x, weight, fan_in)
        Y, grad_bias = ranking.survey(g, ctx.needs_input_grad[2])  # no product, so nothing to save
        kept = rule.choose(g, Y, ranking, sequences)
        path = choose_path(kept, ranking, fan_in)
        notify(rule, g, kept, path.name, fan_in * ((x is not None) + (weight is not None)))

        if row_dtype:
            return *path.row_sparse(kept, x, weight, row_dtype), grad_bias, None, None, None
        return *path.linear(kept, x, weight), grad_bias, None, None, None


class SparseConv(torch.autograd.Function):
    """x is (samples, in_channels, *positions); the result and g have out_channels."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, rule: Rule, geometry: Geometry
    ) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.settings = rule, geometry, weight.shape[1:].numel()
        return geometry.convolve(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> Gradients:
        (x, weight), needs = ctx.saved_tensors, ctx.needs_input_grad[:3]
        rule, geometry, fan_in = ctx.settings

        ranking = choose_ranking(g, x, weight, fan_in)
        kept = rule.choose(g, ranking.survey(g, False)[0], ranking)
        path = choose_path(kept, ranking, fan_in, weight.shape[1], geometry.groups)
        notify(rule, g, kept, path.name, fan_in * sum(needs[:2]))

        return *path.conv(kept, x, weight, geometry, needs), None, None
