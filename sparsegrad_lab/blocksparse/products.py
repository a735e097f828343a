"""A layer's three products. For the block W at output k and input c, with gate s:

    Y_k += s X_c Wᵀ        dX_c += s dY_k W        U = dY_kᵀ X_c

U is the block's gradient before its gate. `Blocks` does these from lookup tables, in plain torch
on any device, or with the kernels. `Whole` does them for an ordinary matrix.
"""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from sparsegrad_lab._internal.kernels import can_take, load
from sparsegrad_lab._internal.torch_private import transform_is_active
from sparsegrad_lab.meters.flops import add_flops

TINY = 50_000  # multiply-adds in a product; below this, compiling is not worth the wait
kernels = partial(load, "sparsegrad_lab.blocksparse.kernels")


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
    """x is (samples, in), g is (samples, out), weight is (blocks, b, b) and gate is (blocks,)."""

    def __init__(self, layout: np.ndarray) -> None:
        self.layout, (rows, columns) = layout.copy(), layout.nonzero()
        self.by_row = _table(rows, columns, layout.shape[0])
        self.by_column = _table(columns, rows, layout.shape[1])

    def __len__(self) -> int:
        return len(self.by_row.block)

    def forward(self, x: Tensor, weight: Tensor, gate: Tensor | None, bias: Any) -> Tensor:
        return self._multiply(self.by_row, x, weight, gate, bias, flipped=False)

    def input_gradient(self, g: Tensor, weight: Tensor, gate: Tensor | None) -> Tensor:
        return self._multiply(self.by_column, g, weight, gate, None, flipped=True)

    def _multiply(
        self, table: Table, x: Tensor, weight: Tensor, gate: Any, bias: Any, flipped: bool
    ) -> Tensor:
        if _use_kernel(x, weight, gate, bias):
            return kernels().multiply(table, x, weight, gate, bias, flipped)
        b, count = weight.shape[1], len(table.start) - 1
        slices = _slices(x, b)
        y = x.new_zeros(count, len(x), b, dtype=torch.promote_types(x.dtype, torch.float32))
        for block, source, target in self._chunks(table, gate, x.device):
            W = weight[block] if gate is None else weight[block] * gate[block, None, None]
            y = y.index_add(0, target, (slices[source] @ (W if flipped else W.mT)).to(y.dtype))
        result = y.transpose(0, 1).reshape(len(x), count * b).to(x.dtype)
        return result.clone() if bias is None else result + bias  # no view, so relu_ may follow

    def add_outer(
        self, U: Tensor | None, g: Tensor, x: Tensor, like: Tensor, wanted: Any
    ) -> Tensor:
        """U += gᵀx in place, in the blocks where `wanted` is not 0. None starts a U."""
        U = like.new_zeros(like.shape) if U is None else U
        wanted = None if wanted is None else wanted.to(U.dtype)
        if _use_kernel(x, U, wanted, g):
            kernels().add_outers(self.by_row, U, g, x, wanted)
            return U
        g, x = _slices(g, U.shape[1]), _slices(x, U.shape[1])
        for block, column, row in self._chunks(self.by_row, wanted, x.device):
            U.index_add_(0, block, (g[row].mT @ x[column]).to(U.dtype))
        return U

    def _chunks(self, table: Table, gate: Tensor | None, device: torch.device) -> Any:
        """The open blocks, so few at a time that their gathered inputs stay small."""
        entries = torch.from_numpy(np.stack(table[1:])).to(device)
        # If this product is to be differentiated, a closed gate's slope still counts.
        if gate is not None and not (
            torch.is_grad_enabled() or transform_is_active() or gate.is_meta
        ):
            entries = entries[:, gate[entries[0]] != 0]
        return entries.split(max(2 * max(self.layout.shape), 64), dim=1)


def _slices(x: Tensor, b: int) -> Tensor:
    return x.reshape(len(x), x.shape[1] // b, b).transpose(0, 1)


def _use_kernel(x: Tensor, weight: Tensor, gate: Tensor | None, other: Tensor | None) -> bool:
    """If so, the work is reported to the FLOP counter, which cannot see into a kernel."""
    if max(len(x), 8) * weight.numel() < TINY or not can_take(x, weight, gate, other):
        return False
    blocks = len(weight) if gate is None else np.count_nonzero(gate.numpy(force=True))
    add_flops(2 * len(x) * int(blocks) * weight.shape[1] ** 2)
    return True


class Whole:
    """The same three for `nn.Linear`: weight is (out, in), and there is no gate."""

    def forward(self, x: Tensor, weight: Tensor, gate: None, bias: Any) -> Tensor:
        return F.linear(x, weight, bias)

    def input_gradient(self, g: Tensor, weight: Tensor, gate: None) -> Tensor:
        return g @ weight

    def add_outer(
        self, U: Tensor | None, g: Tensor, x: Tensor, like: Tensor, wanted: None
    ) -> Tensor:
        if U is None:
            return (g.T @ x).to(like.dtype)
        return U.addmm_(g.T, x) if U.dtype == g.dtype else U.add_(g.T @ x)
