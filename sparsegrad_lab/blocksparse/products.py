"""A layer's three products, and the autograd function that is made of them.

For the block W at output slice k and input slice c, with the gate s, the products are

    Y_k += s X_c Wᵀ        dX_c += s dY_k W        U = dY_kᵀ X_c

U is the block's gradient before its gate. `Blocks` computes these from lookup tables, in plain
torch on any device, or with the kernels. `Dense` computes them for an ordinary matrix, so that
`grouping` can treat both kinds of layer alike.

Here x is (samples, in), g is dY and (samples, out), weight is (blocks, b, b) and gate is (blocks,).
"""

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from sparsegrad_lab._internal.kernels import LazyModule, can_take
from sparsegrad_lab._internal.layers import autocast
from sparsegrad_lab._internal.torch_private import transform_is_active
from sparsegrad_lab.meters.flops import add_flops

if TYPE_CHECKING:
    from sparsegrad_lab.blocksparse import kernels
else:
    kernels = LazyModule("sparsegrad_lab.blocksparse.kernels")

TINY = 50_000  # multiply-adds in a product; below this, compiling is not worth the wait
Gate: TypeAlias = Tensor | None  # None if the blocks have no gates


class Table(NamedTuple):
    """Entries start[k] to start[k + 1] are the blocks that add to slice k of the result."""

    start: np.ndarray
    block: np.ndarray  # its place in the weight
    source: np.ndarray  # the slice that it reads
    target: np.ndarray  # the slice that it adds to


def _table(target: np.ndarray, source: np.ndarray, slices: int) -> Table:
    order = np.argsort(target, kind="stable")
    start = np.searchsorted(target[order], np.arange(slices + 1))
    return Table(start, order, source[order], target[order])


class Blocks:
    """The products for one layout. Forward goes through it by rows, and backward by columns."""

    def __init__(self, layout: np.ndarray) -> None:
        self.layout, (rows, columns) = layout.copy(), layout.nonzero()
        self.by_row = _table(rows, columns, layout.shape[0])
        self.by_column = _table(columns, rows, layout.shape[1])

    def __len__(self) -> int:
        return len(self.by_row.block)

    def multiply(
        self, x: Tensor, weight: Tensor, gate: Gate, bias: Tensor | None, flipped: bool = False
    ) -> Tensor:
        """Returns Y. If `flipped`, it takes g in place of x and returns dX."""
        if can_take(x, dtypes=[torch.bfloat16]):  # two casts take less time than torch's products
            bias = None if bias is None else bias.float()
            return self.multiply(x.float(), weight, gate, bias, flipped).to(x.dtype)
        table, b = self.by_column if flipped else self.by_row, weight.shape[1]
        weight, gate = _cast(weight, x), None if gate is None else _cast(gate, x)
        if _use_kernel(x, weight, gate, bias):
            return kernels.multiply(table, x, weight, gate, bias, flipped)
        slices, count = _slices(x, b), len(table.start) - 1
        y = x.new_zeros(count, len(x), b, dtype=torch.promote_types(x.dtype, torch.float32))
        for block, source, target in self._open_blocks(table, gate, x.device):
            W = weight[block] if gate is None else weight[block] * gate[block, None, None]
            y = y.index_add(0, target, (slices[source] @ (W if flipped else W.mT)).to(y.dtype))
        result = y.transpose(0, 1).reshape(len(x), count * b).to(x.dtype)
        return result.clone() if bias is None else result + bias  # no view, so relu_ may follow

    def add_to(self, U: Tensor | None, g: Tensor, x: Tensor, weight: Tensor, gate: Gate) -> Tensor:
        """Adds gᵀx to U in place, in the blocks whose gate is not 0, and returns U. None is 0."""
        U = weight.new_zeros(weight.shape) if U is None else U
        gate = None if gate is None else _cast(gate, U)
        if can_take(g, x, dtypes=[torch.bfloat16]):
            g, x = _cast(g, U), _cast(x, U)
        if _use_kernel(x, U, gate, g):
            kernels.add_weight_gradient(self.by_row, U, g, x, gate)
            return U
        g, x = _slices(g, U.shape[1]), _slices(x, U.shape[1])
        for block, column, row in self._open_blocks(self.by_row, gate, x.device):
            U.index_add_(0, block, (g[row].mT @ x[column]).to(U.dtype))
        return U

    def _open_blocks(self, table: Table, gate: Gate, device: torch.device) -> Sequence[Tensor]:
        """Returns (block, source, target) in pieces, so that the gathered inputs stay small."""
        entries = torch.from_numpy(np.stack(table[1:])).to(device)
        # If this product is to be differentiated, a closed gate still needs its gradient.
        is_differentiated = torch.is_grad_enabled() or transform_is_active()
        if gate is not None and not (is_differentiated or gate.is_meta):
            entries = entries[:, gate[entries[0]] != 0]
        return entries.split(max(2 * max(self.layout.shape), 64), dim=1)


class Dense:
    """The same products for `nn.Linear`, whose weight is (out, in) and has no gate."""

    def multiply(
        self, x: Tensor, weight: Tensor, gate: Gate, bias: Tensor | None, flipped: bool = False
    ) -> Tensor:
        return x @ _cast(weight, x) if flipped else F.linear(x, _cast(weight, x), bias)

    def add_to(self, U: Tensor | None, g: Tensor, x: Tensor, weight: Tensor, gate: Gate) -> Tensor:
        if U is None:
            return (g.T @ x).to(weight.dtype)
        return U.addmm_(g.T, x) if U.dtype == g.dtype else U.add_(g.T @ x)


def _cast(tensor: Tensor, like: Tensor) -> Tensor:
    return tensor if tensor.dtype == like.dtype else tensor.to(like.dtype)  # `to` alone is slower


def _slices(x: Tensor, b: int) -> Tensor:
    """Returns (samples, slices × b) as (slices, samples, b)."""
    return x.reshape(len(x), x.shape[1] // b, b).transpose(0, 1)


def _use_kernel(x: Tensor, weight: Tensor, gate: Gate, other: Tensor | None) -> bool:
    """Returns whether a kernel is to do this product. If so, it tells the FLOP counter the work."""
    if max(len(x), 8) * weight.numel() < TINY or not can_take(x, weight, gate, other):
        return False
    blocks = len(weight) if gate is None else np.count_nonzero(gate.numpy(force=True))
    add_flops(2 * len(x) * int(blocks) * weight.shape[1] ** 2)
    return True


Products: TypeAlias = Blocks | Dense
Gradients = tuple[Tensor | None, ...]


class Product(torch.autograd.Function):
    """A layer's forward and backward pass, for a matrix of samples."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, gate: Gate, bias: Tensor | None, products: Products
    ) -> Tensor:
        _, needs_weight, needs_gate = ctx.needs_input_grad[:3]
        ctx.save_for_backward(x if needs_weight or needs_gate else None, weight, gate)
        ctx.products = products
        return products.multiply(x, weight, gate, bias)

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> Gradients:
        x, weight, gate = ctx.saved_tensors
        return *gradients(ctx.products, g, x, weight, gate, ctx.needs_input_grad), None


def gradients(
    products: Products, g: Tensor, x: Tensor | None, weight: Tensor, gate: Gate, needs: list[bool]
) -> Gradients:
    """Returns the gradients of input, weight, gate and bias. Without x, the middle two are None."""
    needs_x, _, needs_gate, needs_bias = needs[:4]
    grad_x = grad_weight = grad_gate = None
    if needs_x:
        grad_x = products.multiply(g, weight, gate, None, flipped=True)
    if x is not None:
        U = products.add_to(None, g, x, weight, None if needs_gate else gate)
        grad_weight, grad_gate = through_gate(U, weight, gate, needs_gate)
    return grad_x, grad_weight, grad_gate, g.sum(0) if needs_bias else None


def through_gate(U: Tensor, weight: Tensor, gate: Gate, needs_gate: bool) -> Gradients:
    """Returns dW = s U and ds = sum(U ⊙ W). A closed gate gets a gradient too, so it can reopen."""
    if gate is None:
        return U, None
    grad_gate = torch.linalg.vecdot(U.flatten(1), weight.flatten(1)) if needs_gate else None
    scale = gate[:, None, None]
    return U * scale if torch.is_grad_enabled() else U.mul_(scale), grad_gate


def linear(
    products: Products,
    input: Tensor,
    weight: Tensor,
    gate: Gate,
    bias: Tensor | None,
    apply: Callable[..., Tensor] = Product.apply,
) -> Tensor:
    """Returns the output (*, out) for an input (*, in). `apply` is the autograd function to use.

    Under autocast, the products cast the weight themselves, so that no copy is kept for backward.
    """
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
        y = products.multiply(rows, weight, gate, bias)
    else:
        y = apply(rows, weight, gate, bias, products)
    return y if x.dim() == 2 else y.view(*leading, y.shape[1])
