"""The backward passes: select a part of the gradient, multiply it, return.

`selection` decides what is kept, and a `Path` does the usual products with it. Every path gives
the same gradients, and they differ in how much of the dropped work they really skip.

Under autocast, these functions cast the weight themselves. So the float32 gradient that a kernel
has summed goes straight to the weight, with no detour through bfloat16.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sparsegrad_lab._internal.layers import autocast
from sparsegrad_lab._internal.torch_private import inside_ddp
from sparsegrad_lab.sparse.geometry import Geometry
from sparsegrad_lab.sparse.observers import notify
from sparsegrad_lab.sparse.paths import KERNEL, LayerGradients, choose_backend, choose_path, kernels
from sparsegrad_lab.sparse.selection import Selector
from sparsegrad_lab.updates import take_update


class SparseLinear(torch.autograd.Function):
    """F.linear with a sparse backward pass. x is (samples, in), and g is (samples, out).

    If x was flattened from (batch, tokens, in), `sequences` is that batch size, and otherwise 0.
    Under `step_in_backward` with plain SGD, the kernel adds to the weight's kept rows at once.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        layer: Selector,
        sparse_grad: bool,
        sequences: int,
    ) -> Tensor:
        needs_x, needs_weight = ctx.needs_input_grad[:2]
        (cast,) = autocast(weight)
        # Each is saved only for the other's gradient.
        uncast = weight if needs_x and cast is not weight else None
        ctx.save_for_backward(x if needs_weight else None, cast if needs_x else None, uncast)
        # A computed weight (normalised, say) passes its gradient on to ops that need it dense.
        # So does DistributedDataParallel, which expects sparse gradients from embeddings alone.
        ctx.row_sparse = sparse_grad and needs_weight and weight.is_leaf and not inside_ddp()
        ctx.layer, ctx.sequences = layer, sequences
        ctx.fan_in, ctx.weight_dtype = weight.shape[1], weight.dtype
        return F.linear(x, cast, bias)

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> LayerGradients:
        x, weight, uncast = ctx.saved_tensors
        if uncast is not None and torch.is_grad_enabled():  # a second derivative must reach it
            weight = uncast.to(weight.dtype)
        layer: Selector = ctx.layer
        fan_in, products = ctx.fan_in, sum(ctx.needs_input_grad[:2])

        backend = choose_backend(g, x, weight, fan_in)
        # The bias's gradient takes no product, so it is not masked: that would save nothing.
        Y, grad_bias = backend.errors_and_sum(g, ctx.needs_input_grad[2])
        kept = layer.select(g, Y, backend, ctx.sequences)
        path = choose_path(kept, backend, fan_in)
        notify(layer, g, kept, path.name, fan_in * products)

        # A kernel's update rounds as SGD's does only if it sums all the samples in one block.
        can_update = path is KERNEL and x is not None and len(x) <= kernels.TALL
        if can_update and (update := take_update(ctx)):
            grad_x, _ = kernels.linear_gradients(kept, x, weight, update=update)
            return grad_x, None, grad_bias, None, None, None
        if ctx.row_sparse:
            return *path.row_sparse(kept, x, weight, ctx.weight_dtype), grad_bias, None, None, None
        return *path.linear(kept, x, weight), grad_bias, None, None, None


class SparseConv(torch.autograd.Function):
    """A convolution with a sparse backward pass. x and g are (samples, channels, *positions)."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        layer: Selector,
        geometry: Geometry,
    ) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.layer, ctx.geometry, ctx.fan_in = layer, geometry, weight.shape[1:].numel()
        return geometry.convolve(x, autocast(weight)[0], bias)

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> LayerGradients:
        (x, weight), needs = ctx.saved_tensors, ctx.needs_input_grad[:3]
        layer: Selector = ctx.layer
        geometry, fan_in = ctx.geometry, ctx.fan_in

        backend = choose_backend(g, x, weight, fan_in)
        Y, _ = backend.errors_and_sum(g, False)
        kept = layer.select(g, Y, backend)
        path = choose_path(kept, backend, fan_in, weight.shape[1], geometry.groups)
        notify(layer, g, kept, path.name, fan_in * sum(needs[:2]))

        return *path.conv(kept, x, weight, geometry, needs), None, None
