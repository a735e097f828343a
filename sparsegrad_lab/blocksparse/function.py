"""A block-sparse product for autograd: forward beside backward."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sparsegrad_lab._internal.layers import autocast
from sparsegrad_lab._internal.torch_private import transform_is_active


def through_gate(U: Tensor, weight: Tensor, gate: Tensor | None, needs_gate: bool) -> Any:
    """dW = s U and ds = sum(U ⊙ W). A closed gate gets its gradient too, so it can reopen."""
    if gate is None:
        return U, None
    grad_gate = torch.linalg.vecdot(U.flatten(1), weight.flatten(1)) if needs_gate else None
    scale = gate[:, None, None]
    return U * scale if torch.is_grad_enabled() else U.mul_(scale), grad_gate


def _as(dtype: torch.dtype, *tensors: Tensor | None) -> list[Any]:
    return [t if t is None or t.dtype == dtype else t.to(dtype) for t in tensors]


class Product(torch.autograd.Function):
    """x is (samples, in), and the result and g are (samples, out). `products` multiplies."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, gate: Any, bias: Any, products: Any) -> Tensor:
        _, needs_weight, needs_gate = ctx.needs_input_grad[:3]
        ctx.save_for_backward(x if needs_weight or needs_gate else None, weight, gate)
        ctx.products = products
        return multiply(x, weight, gate, bias, products)

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, gate = ctx.saved_tensors
        return *gradients(ctx.products, g, x, weight, gate, ctx.needs_input_grad), None


def multiply(x: Tensor, weight: Tensor, gate: Any, bias: Any, products: Any) -> Tensor:
    return products.forward(x, *_as(x.dtype, weight, gate), bias)


def gradients(
    products: Any, g: Tensor, x: Tensor | None, weight: Tensor, gate: Any, needs: tuple[bool, ...]
) -> tuple[Tensor | None, ...]:
    """Of the input, the weight, the gate and the bias. The middle two need x."""
    needs_x, _, needs_gate, needs_bias = needs[:4]
    grad_x = grad_weight = grad_gate = None
    if needs_x:
        grad_x = products.input_gradient(g, *_as(g.dtype, weight, gate))
    if x is not None:
        U = products.add_outer(None, g, x, weight, None if needs_gate else gate)
        grad_weight, grad_gate = through_gate(U, weight, gate, needs_gate)
    return grad_x, grad_weight, grad_gate, g.sum(0) if needs_bias else None


def linear(
    products: Any,
    input: Tensor,
    weight: Tensor,
    gate: Any,
    bias: Any,
    function: Callable[..., Tensor] = Product.apply,
) -> Tensor:
    """(*, in) to (*, out). Under autocast the weight is cast inside, so that no copy is kept."""
    x, bias = autocast(input, bias)
    fits = x.dtype == weight.dtype or x.dtype == autocast(weight[:0])[0].dtype
    if not fits or x.device != weight.device:
        raise RuntimeError(
            f"input must be {weight.dtype} on {weight.device}, as the weight is, "
            f"got {input.dtype} on {input.device}"
        )
    leading = x.shape[:-1]
    rows = x if x.dim() == 2 else x.reshape(math.prod(leading), x.shape[-1])
    if transform_is_active():  # torch.func differentiates the plain torch product by itself
        function = multiply
    y = function(rows, weight, gate, bias, products)
    return y if x.dim() == 2 else y.view(*leading, y.shape[1])
